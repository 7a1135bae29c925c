//! The polling behind `status --live`.

use std::{collections::BTreeMap, time::Duration};

use super::Context;
use crate::{
    change::Change,
    decide::intents,
    events::{NodeNews, RunNews, Wanted},
    model::{Node, NodeName, Snapshot},
};

/// What the change wants of one of its nodes. While `rolling`, that includes what is yet to move.
pub(super) fn wanted(change: &Change, node: &NodeName, seen: Option<&Snapshot>, rolling: bool) -> NodeNews {
    let member = &change.members[node];
    let wanted = Wanted {
        states: intents::end_states(change, node, seen, rolling),
        weights: member
            .holds
            .weights()
            .filter(|(_, hold)| hold.is_confirmed())
            .filter_map(|(id, hold)| {
                let configured = seen
                    .and_then(|it| it.rows.get(id))
                    .map_or(hold.before.configured_weight, |row| row.configured_weight);
                Some((id.clone(), hold.weight(configured)?))
            })
            .collect(),
        entries: member
            .entries
            .live()
            .filter(|(_, it)| it.is_confirmed())
            .map(|(id, it)| (id.clone(), it.want.clone()))
            .collect(),
        shut_down: member.outage.is_some(),
    };
    NodeNews::Wanted(change.id.clone(), wanted)
}

/// Keeps the views current until the process is told to stop, showing the open changes' holds.
pub async fn observe(cx: &Context, nodes: &[Node]) {
    let every = cx.poll.max(Duration::from_secs(1));
    let poll = cx.fleet.each(nodes, |remote| async move {
        loop {
            let _ = remote.worker.read().await;
            tokio::time::sleep(every).await;
        }
    });
    let holds = async {
        loop {
            let known = cx.catalog.current(|key| key.fleet == cx.inventory().name).await;
            cx.sink.run(RunNews::StoreError(known.as_ref().err().map(ToString::to_string)));
            let mut open: Vec<_> = known
                .into_iter()
                .flatten()
                .filter_map(|known| known.change.ok())
                .filter(|change| change.is_open())
                .collect();
            cx.sink.run(RunNews::OpenChanges(open.iter().map(|it| (it.id.clone(), it.expires())).collect()));
            for node in nodes {
                let snapshot = cx.fleet.remote(node).worker.last();
                cx.sink.node(node, NodeNews::NothingWanted);
                // The last word on whether the node is shut down counts.
                open.sort_by_key(|it| {
                    it.members.get(&node.name).is_some_and(|member| member.outage.is_some())
                });
                for change in open.iter().filter(|change| change.members.contains_key(&node.name)) {
                    cx.sink.node(node, wanted(change, &node.name, snapshot.as_deref(), false));
                }
            }
            tokio::time::sleep(every).await;
        }
    };
    let _: Option<(BTreeMap<NodeName, ()>, ())> =
        cx.stop.run_until_cancelled(futures::future::join(poll, holds)).await;
}
