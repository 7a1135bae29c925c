//! The polling behind `status --live`.

use std::{collections::BTreeMap, time::Duration};

use super::Context;
use crate::{
    decide::{intents, weights},
    model::{Node, NodeName, Observation},
};

/// Keeps the board current until the process is told to stop, showing the open changes' holds.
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
                    let snapshot = view.observation.as_ref().and_then(Observation::snapshot).cloned();
                    view.wanted = open
                        .iter()
                        .map(|change| {
                            (
                                change.id.clone(),
                                intents::end_states(change, &node.name, snapshot.as_deref(), false),
                            )
                        })
                        .collect();
                    view.weights = open
                        .iter()
                        .filter_map(|change| {
                            Some((change.id.clone(), weights::in_place(change.members.get(&node.name)?)))
                        })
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
