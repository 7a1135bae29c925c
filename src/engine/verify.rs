//! Looks that change nothing: `verify`, and the polling behind `status --live`.

use std::{collections::BTreeMap, time::Duration};

use super::Context;
use crate::{
    change::Change,
    decide::verdict,
    model::{Event, Node, NodeName, Record, StepKind, StepNo},
};

/// Nodes that the inventory has gained since a holding step selected its own.
pub(super) fn newcomers(cx: &Context, change: &Change) -> Vec<(StepNo, Node)> {
    let inventory = cx.inventory();
    let mut found = Vec::new();
    for progress in change.live_steps() {
        let known = |name| {
            progress.pending.contains(name)
                || progress.reached.contains(name)
                || progress.forgotten.contains(name)
        };
        let new =
            inventory.nodes.values().filter(|node| !known(&node.name) && progress.step.select.matches(node));
        found.extend(new.map(|node| (progress.step.number, node.clone())));
    }
    // A `ready` matters to a newcomer only in that it ends an earlier step's claim.
    let holding: Vec<_> = found
        .iter()
        .filter(|(step, _)| change.step(*step).step.kind != StepKind::Ready)
        .map(|(_, node)| node.name.clone())
        .collect();
    found.retain(|(_, node)| holding.contains(&node.name));
    found
}

/// Every node of the change, with what is wrong with it, if anything.
pub async fn verify(cx: &Context, change: &Change) -> BTreeMap<NodeName, Option<String>> {
    let mut change = change.clone();
    for (step, node) in newcomers(cx, &change) {
        change.apply(&Record { at: cx.clock.now(), event: Event::Newcomer { step, node, paced: false } });
    }
    let nodes = cx.members(&change);
    let observations = cx.fleet.survey(&nodes).await;
    let judge =
        |node: &Node| (node.name.clone(), verdict::problem(&change, node, &observations[&node.name], None));
    let verdicts: BTreeMap<_, _> = nodes.iter().map(judge).collect();
    if verdicts.values().all(Option::is_none) {
        // Only a courtesy to the next shift; the answer stands without it.
        let _ = cx.catalog.store.mark_verified(&cx.key(&change.id), cx.clock.now()).await;
    }
    verdicts
}

/// Keeps the board current until the process is told to stop, showing the open changes' holds.
pub async fn observe(cx: &Context, nodes: &[Node]) {
    let every = cx.poll.max(Duration::from_secs(1));
    let poll = cx.fleet.each(nodes, |link| async move {
        loop {
            let _ = link.read().await;
            tokio::time::sleep(every).await;
        }
    });
    let holds = async {
        loop {
            let known = cx.catalog.of_fleet(&cx.inventory().name).await;
            cx.sink.board(|board| board.store_error = known.as_ref().err().map(ToString::to_string));
            let open: Vec<_> = known
                .into_iter()
                .flatten()
                .filter_map(|known| known.change.ok())
                .filter(|change| change.is_open())
                .collect();
            cx.sink.board(|board| {
                board.changes = open.iter().map(|change| (change.id.clone(), change.expires())).collect()
            });
            for node in nodes {
                cx.sink.view(node, |view| {
                    let observation =
                        view.observation.clone().unwrap_or(crate::model::Observation::Unknown(String::new()));
                    view.wanted = open
                        .iter()
                        .map(|change| (change.id.clone(), verdict::wanted(change, node, &observation, false)))
                        .collect();
                    view.shut_down = open.iter().any(|change| {
                        change.members.get(&node.name).is_some_and(|member| member.outage.is_some())
                    });
                    view.tally();
                });
            }
            tokio::time::sleep(every).await;
        }
    };
    let _: Option<(BTreeMap<NodeName, ()>, ())> =
        cx.stop.run_until_cancelled(futures::future::join(poll, holds)).await;
}
