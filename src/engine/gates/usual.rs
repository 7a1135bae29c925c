//! What a rolled node is compared with, where an earlier run has given it its command. Its own counters are the new release's.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    change::Change,
    engine::Context,
    model::{Node, NodeName, Observation, Release, Snapshot, Target},
};

/// The node with the counts of its busiest peer, of those with the old release if there are any. With no peer, it has no errors.
/// `None` for a node that can be compared with itself.
pub fn stand_in(
    cx: &Context,
    change: &Change,
    node: &Node,
    observations: &BTreeMap<NodeName, Observation>,
) -> Option<Arc<Snapshot>> {
    let (rolled, batch) = change.rolled.as_ref().zip(change.roll()?.batch())?;
    let target = |name: &NodeName| Target::Node { node: name.clone() };
    if rolled.release_of(&target(&node.name)) == Release::Old {
        return None;
    }
    let (inventory, responses) =
        (cx.inventory(), |it: &Snapshot| it.frontends.values().map(|it| it.answers.responses).sum::<u64>());
    let peers = observations.iter().filter(|(name, _)| {
        inventory.nodes.get(*name).is_some_and(|peer| peer.role == node.role)
            && **name != node.name
            && !batch.targets.contains(&target(name))
    });
    let busiest = peers
        .filter_map(|(name, seen)| Some((name, seen.snapshot().filter(|it| responses(it) > 0)?)))
        .max_by_key(|(name, seen)| (rolled.release_of(&target(name)) == Release::Old, responses(seen)));
    let mut own = Snapshot::clone(observations.get(&node.name)?.snapshot()?);
    for (name, frontend) in &mut own.frontends {
        match busiest.and_then(|(_, peer)| peer.frontends.get(name)) {
            Some(peers) => (frontend.answers, frontend.refusals) = (peers.answers, peers.refusals),
            None => (frontend.answers.errors, frontend.refusals) = (0, 0),
        }
    }
    for (name, load) in &mut own.backends {
        match busiest.and_then(|(_, peer)| peer.backends.get(name)) {
            Some(peers) => (load.responses, load.errors) = (peers.responses, peers.errors),
            None => load.errors = 0,
        }
    }
    Some(own.into())
}
