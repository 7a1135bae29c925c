//! Reads nodes twice, for the traffic in between.

use std::{cell::Cell, collections::BTreeMap, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};

use super::Context;
use crate::model::{Node, NodeName, Observation, Sample};

/// After a reload between the reads, the new worker is sampled for this long.
const AFTER_A_RELOAD: Duration = Duration::from_millis(400);
/// Up to one node in this many is not waited for, if it has said nothing by the time that all others are done.
const FEW: usize = 10;

pub async fn take(
    cx: &Context,
    nodes: &[Node],
    length: Duration,
) -> BTreeMap<NodeName, Result<Sample, Observation>> {
    let silent = Cell::new(nodes.len());
    let sample = async |node: &Node| {
        let remote = cx.fleet.remote(node);
        let read = async || remote.worker.read().await.map_err(|error| error.observation());
        let first = read().await;
        silent.set(silent.get() - 1);
        let mut sample = Sample::new(None, first?);
        for pause in [length, AFTER_A_RELOAD.min(length)] {
            if !sample.has_two_reads() {
                tokio::time::sleep(pause).await;
                sample = Sample::new(Some(sample.later), read().await?);
            }
        }
        Ok(sample)
    };
    let mut reads =
        FuturesUnordered::from_iter(nodes.iter().map(async |it| (it.name.clone(), sample(it).await)));
    let no_answer = || Err(Observation::Unknown("no answer while all the others were sampled".into()));
    let mut all = BTreeMap::from_iter(nodes.iter().map(|node| (node.name.clone(), no_answer())));
    let mut has_any = false;
    while let Some((name, sample)) = reads.next().await {
        has_any |= sample.is_ok();
        all.insert(name, sample);
        if has_any && reads.len() == silent.get() && silent.get() <= nodes.len().div_ceil(FEW) {
            break;
        }
    }
    all
}

/// For a node that was only read in passing. Its connection would keep a worker alive through a reload.
pub fn let_go(cx: &Context, node: &Node) {
    let remote = cx.fleet.remote(node);
    tokio::spawn(async move { remote.worker.rest().await });
}
