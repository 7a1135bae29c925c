//! Whether the servers that a change takes out are still active on nodes that it leaves alone.

use std::{collections::BTreeSet, pin::pin, time::Duration};

use futures::{StreamExt, future::Either, stream::FuturesUnordered};

use super::Context;
use crate::{
    change::Change,
    decide::verdict::traffic,
    events::NodeNews,
    model::{Node, StepKind, StepNo, range, text},
};

/// Each node costs a login. Of more than this, one for each zone and role is read.
const FEW: usize = 12;
/// How long the answer may keep the real work waiting.
const GRACE: Duration = Duration::from_secs(2);

/// Looks while `work` goes on. Returns its result, and a sentence if they are.
pub async fn look<T>(
    cx: &Context,
    change: &Change,
    steps: Vec<StepNo>,
    work: impl Future<Output = T>,
) -> (T, Option<String>) {
    let takes_out = |kind| matches!(kind, StepKind::Drain | StepKind::Maint);
    let steps: Vec<_> = steps
        .into_iter()
        .map(|number| &change.step(number).step)
        .filter(|step| takes_out(step.kind))
        .collect();
    let roles: BTreeSet<_> = steps.iter().flat_map(|step| &step.nodes).map(|node| &node.role).collect();
    let inventory = cx.inventory();
    let is_outside =
        |node: &&Node| roles.contains(&node.role) && !change.live_steps().any(|it| it.includes(&node.name));
    let mut outside: Vec<_> = inventory.nodes.values().filter(is_outside).collect();
    let (all, mut kinds) = (outside.len(), BTreeSet::new());
    outside.retain(|node| kinds.insert((&node.zone, &node.role)) || all <= FEW);

    let read = async |node: &Node| {
        let remote = cx.fleet.remote(node);
        let snapshot = remote.worker.read().await;
        remote.worker.rest().await;
        (node.name.clone(), snapshot)
    };
    let (mut servers, mut nodes) = (BTreeSet::new(), Vec::new());
    let done = {
        let gather = outside.iter().copied().map(read).collect::<FuturesUnordered<_>>().for_each(
            |(name, snapshot)| {
                for snapshot in snapshot.iter() {
                    let active = snapshot.rows.iter().filter(|(id, row)| {
                        steps.iter().any(|step| step.rows.matches(id, row.address()))
                            && traffic::is_active(id, row, snapshot)
                    });
                    active.for_each(|(id, _)| {
                        servers.insert(id.server.clone());
                        nodes.push(name.clone());
                    });
                }
                std::future::ready(())
            },
        );
        match futures::future::select(pin!(work), pin!(gather)).await {
            Either::Left((done, gather)) => {
                let _ = tokio::time::timeout(GRACE, gather).await;
                done
            }
            Either::Right(((), work)) => work.await,
        }
    };
    outside.iter().for_each(|node| cx.sink.node(node, NodeNews::NotInvolved));
    let sampled = if outside.len() < all { " (one node of each zone and role was read)" } else { "" };
    let found = (!nodes.is_empty()).then(|| {
        format!(
            "still ACTIVE outside this change, on {}{sampled}: {}",
            range::fold(BTreeSet::from_iter(nodes)),
            text::some_of(servers, 3)
        )
    });
    (done, found)
}
