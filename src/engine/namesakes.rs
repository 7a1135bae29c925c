//! Names that may stand for other machines than they did when a change was made: a node's, and that of an inventory
//! which is known by its file's.

use std::sync::Arc;

use futures::future::join_all;

use super::{Context, Refusal};
use crate::{
    change::Change,
    haproxy::ProtocolError,
    inventory::Inventory,
    model::{Node, NodeName, Step, Via},
    node::{NodeError, RemoteNode},
};

/// Each node of the change that the inventory reaches in another way, as it was and as it is.
pub(super) fn moves(cx: &Context, change: &Change) -> Vec<(Node, Node)> {
    let moved = |new: Node| {
        let old = change.members.get(&new.name).filter(|it| it.holds() || !change.id.is_adhoc())?;
        (!old.node.is_reached_like(&new)).then(|| (old.node.clone(), new))
    };
    cx.redefined(change).into_iter().filter_map(moved).collect()
}

/// A change follows a node to a new address. It does not while the old one leads to another HAProxy, which has its holds.
pub(super) async fn not_to_follow(cx: &Context, moves: &[(Node, Node)]) -> Vec<NodeName> {
    let is_another = async |(old, new): &(Node, Node)| {
        let (here, there) = (cx.fleet.apart(old), cx.fleet.apart(new));
        let read = async |remote: &RemoteNode| remote.worker.read().await.map(|it| it.worker);
        let is_another = match read(&here).await {
            // The old way comes twice, since one HAProxy may reload in between.
            Ok(first) => match read(&there).await {
                Ok(theirs) => theirs != first && read(&here).await.is_ok_and(|again| again != theirs),
                Err(_) => false,
            },
            // It has taken the connection, so it only hangs.
            Err(NodeError::Protocol(ProtocolError::Silent(_)))
                if matches!(old.via, Via::Direct | Via::Ssh) =>
            {
                true
            }
            Err(why) => {
                let text = format!("its old address is given up, with any holds that it has: {why}");
                cx.sink.progress(Some(&new.name), text);
                false
            }
        };
        is_another.then(|| new.name.clone())
    };
    join_all(moves.iter().map(is_another)).await.into_iter().flatten().collect()
}

/// A list from another cluster would show the change's pods as gone, and strangers as their successors.
pub(super) fn check_cluster(inventory: &Inventory, change: &Change) -> Result<(), Refusal> {
    let members =
        change.members.values().filter(|it| it.holds() || (change.is_open() && !change.id.is_adhoc()));
    let theirs = Vec::from_iter(members.filter_map(|it| it.node.pod.as_ref()));
    let listed = Vec::from_iter(inventory.nodes.values().filter_map(|it| it.pod.as_ref()));
    let is_the_same = theirs.is_empty()
        || listed.is_empty()
        || theirs.iter().any(|pod| listed.iter().any(|it| it.is_beside(pod)));
    if is_the_same { Ok(()) } else { Err(Refusal::OtherCluster(change.id.clone())) }
}

pub(super) async fn check_moves(cx: &Context, change: &Change) -> Result<(), Refusal> {
    check_cluster(&cx.inventory(), change)?;
    let nodes = not_to_follow(cx, &moves(cx, change)).await;
    if nodes.is_empty() { Ok(()) } else { Err(Refusal::OtherMachines { id: change.id.clone(), nodes }) }
}

fn shares_a_node(inventory: &Inventory, change: &Change) -> bool {
    change.members.values().any(|it| inventory.leading_to(&it.node).next().is_some())
}

/// Why a change of this fleet's name may be another file's. Discovery may replace every node, but by others of new names.
pub(super) fn doubt(inventory: &Inventory, change: &Change) -> Option<Refusal> {
    let is_foreign = inventory.is_named_by_file
        && change.is_open()
        && change
            .members
            .keys()
            .any(|name| inventory.discovery.is_none() || inventory.nodes.contains_key(name))
        && !shares_a_node(inventory, change);
    is_foreign.then(|| Refusal::Namesake { id: change.id.clone(), fleet: inventory.name.clone() })
}

/// Claims go by the names of fleet and node. So a new step is refused where an open change has its rows under other names.
pub(super) async fn check_steps(
    cx: &Context,
    steps: &[&Step],
    others: &[Arc<Change>],
) -> Result<(), Refusal> {
    let inventory = cx.inventory();
    let mut others = others.to_vec();
    // Fleets with a `name` may have the same addresses in different networks.
    if inventory.is_named_by_file && !steps.is_empty() {
        let foreign = cx.catalog.current(|key| key.fleet != inventory.name).await?;
        others.extend(foreign.into_iter().filter_map(|it| it.change.ok()));
    }
    for other in others {
        let is_ours = other.fleet == inventory.name;
        for member in other.members.values().filter(|it| it.holds()) {
            let theirs = &member.node;
            if is_ours && inventory.nodes.contains_key(&theirs.name) {
                continue;
            }
            let meets = |step: &&Step, ours: &Node| {
                let mut held = member.holds.iter().filter(|(_, hold)| hold.is_held());
                step.nodes.iter().any(|it| it.name == ours.name)
                    && (step.field().is_none()
                        || member.outage.is_some()
                        || held.any(|(row, hold)| step.selects(&ours.name, row, hold.before.address)))
            };
            if let Some(ours) =
                inventory.leading_to(theirs).find(|ours| steps.iter().any(|it| meets(it, ours)))
            {
                let (id, fleet) = (other.id.clone(), other.fleet.clone());
                return Err(Refusal::OtherName {
                    id,
                    fleet,
                    theirs: theirs.name.clone(),
                    ours: ours.name.clone(),
                });
            }
        }
    }
    Ok(())
}

/// Refuses while the fleet's name is in doubt. Returns warnings of open changes that have its nodes under another name.
pub async fn check(cx: &Context) -> Result<Vec<String>, Refusal> {
    let (inventory, mut warnings) = (cx.inventory(), Vec::new());
    if !inventory.is_named_by_file {
        return Ok(warnings);
    }
    // A store that fails is told of by whatever needs it.
    for known in cx.catalog.current(|_| true).await.unwrap_or_default() {
        let (Ok(change), theirs) = (known.change, known.key.fleet) else { continue };
        if theirs == inventory.name {
            doubt(&inventory, &change).map_or(Ok(()), Err)?;
        } else if change.is_open() && shares_a_node(&inventory, &change) {
            warnings.push(format!(
                "the change {} of the fleet {theirs} is open on these nodes; if this file was renamed, begin it with name = \"{theirs}\"",
                change.id
            ));
        }
    }
    Ok(warnings)
}
