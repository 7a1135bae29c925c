//! An inventory with no `name` is known by its file's. Two such files may be taken for one fleet, and a renamed one for two.

use super::{Context, Refusal};
use crate::{change::Change, inventory::Inventory};

fn shares_a_node(inventory: &Inventory, change: &Change) -> bool {
    change.members.values().any(|it| inventory.nodes.values().any(|node| node.is_reached_like(&it.node)))
}

/// Why a change of this fleet's name may be another file's. Discovery may replace every node, so it proves nothing.
pub(super) fn doubt(inventory: &Inventory, change: &Change) -> Option<Refusal> {
    let is_foreign = inventory.is_named_by_file
        && inventory.discovery.is_none()
        && change.is_open()
        && !change.members.is_empty()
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
