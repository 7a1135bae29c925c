//! Names that may stand for other machines than they did when a change was made: a node's, and that of an inventory
//! which is known by its file's.

use futures::future::join_all;

use super::{Context, Refusal};
use crate::{change::Change, inventory::Inventory, model::Node};

/// A change follows a node to a new address. It does not while the old one leads to another HAProxy, which has its holds.
pub(super) async fn check_moves(cx: &Context, change: &Change) -> Result<(), Refusal> {
    let is_another = async |new: Node| {
        let old = change.members.get(&new.name).filter(|it| it.holds() || !change.id.is_adhoc())?;
        let [here, there] =
            [&Some(&old.node).filter(|it| !it.is_reached_like(&new))?, &&new].map(|it| cx.fleet.apart(it));
        let workers = async {
            let mut seen = Vec::new();
            // The old way comes twice, since one HAProxy may reload in between.
            for remote in [&here, &there, &here] {
                seen.push(remote.worker.read().await.ok()?.worker);
            }
            Some(seen)
        };
        let seen = tokio::time::timeout(cx.fleet.timeout * 2, workers).await.ok()??;
        (seen[1] != seen[0] && seen[1] != seen[2]).then_some(new.name)
    };
    let nodes = Vec::from_iter(
        join_all(cx.redefined(change).into_iter().map(is_another)).await.into_iter().flatten(),
    );
    if nodes.is_empty() { Ok(()) } else { Err(Refusal::OtherMachines { id: change.id.clone(), nodes }) }
}

fn shares_a_node(inventory: &Inventory, change: &Change) -> bool {
    change.members.values().any(|it| inventory.leads_to(&it.node))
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
