//! The rates that `[capacity]` is checked against. A server's limit is for all nodes together, so all are read.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    engine::{Context, sampling},
    events::NodeNews,
    model::{NodeName, Observation, range},
    plan::capacity,
};

const SAMPLE: Duration = Duration::from_secs(1);

/// Puts measured reads of the whole fleet into `seen`. Returns warnings.
pub async fn measure(cx: &Context, seen: &mut BTreeMap<NodeName, Observation>) -> Vec<String> {
    let inventory = cx.inventory();
    let may_answer = |name: &NodeName| seen.get(name).is_none_or(|it| it.snapshot().is_some());
    let nodes = Vec::from_iter(inventory.nodes.values().filter(|it| may_answer(&it.name)).cloned());
    let mut samples = sampling::take(cx, &nodes, SAMPLE).await;
    let mut uncounted = Vec::new();
    for node in &nodes {
        if !seen.contains_key(&node.name) {
            sampling::let_go(cx, node);
            cx.sink.node(node, NodeNews::NotInvolved);
        }
        match samples.remove(&node.name) {
            Some(Ok(sample)) => {
                drop(seen.insert(node.name.clone(), Observation::Up(sample.measured().into())))
            }
            Some(Err(Observation::Unknown(_))) if !seen.contains_key(&node.name) => {
                uncounted.push(&node.name)
            }
            _ => {}
        }
    }
    let snapshots = Vec::from_iter(seen.values().filter_map(|it| Some(&**it.snapshot()?)));
    let mut warnings = capacity::idle_limits(inventory.site(), &snapshots);
    warnings.extend((!uncounted.is_empty()).then(|| {
        format!("the load is higher than shown, since these do not answer: {}", range::fold(uncounted))
    }));
    warnings
}
