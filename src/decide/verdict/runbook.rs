//! What keeps a runbook from going on, although the fleet is as its change wants it.

use super::Problem;
use crate::{
    change::{Change, Hold},
    model::{NodeName, RowId, Value},
};

/// What its steps have asked for, and operators have taken back since: by a step of their own, or by letting go of a
/// node that `is_listed` all the same.
pub fn undercut(change: &Change, is_listed: impl Fn(&NodeName) -> bool) -> Vec<(NodeName, Problem)> {
    let Some(progress) = change.runbook().filter(|it| it.is_playing && change.restore_options().is_none())
    else {
        return Vec::new();
    };
    let own = || {
        change.live_steps().filter(|it| !progress.by_hand.contains(&it.step.number) && !it.step.under_command)
    };
    let loosened = |node: &NodeName, row: &RowId, hold: &Hold| {
        let deciding =
            own().filter(|it| it.includes(node) && it.step.selects(node, row, hold.before.address));
        let shifted = hold
            .earlier
            .filter(|(step, _)| own().any(|it| it.step.number == *step && it.step.shift.is_some()));
        let asked = deciding.filter_map(|it| it.step.value()).rfind(|it| it.field() == hold.field());
        let asked = shifted.map(|(_, weight)| weight).or(asked)?;
        let is_looser =
            if let Value::State(state) = asked { hold.want.admin() < state } else { hold.want != asked };
        is_looser.then(|| (node.clone(), Problem::Undercut { row: row.clone(), is: hold.want, asked }))
    };
    let by_hand = change.members.iter().flat_map(|(node, member)| {
        let holds = member
            .holds
            .set_by_steps()
            .filter(|(_, it)| it.is_live() && progress.by_hand.contains(&it.last_step));
        holds.filter_map(|(row, hold)| loosened(node, row, hold))
    });
    let entries = change.members.iter().flat_map(|(node, member)| {
        let by_hand = member.entries.live().filter(|(_, it)| progress.by_hand.contains(&it.last_step));
        by_hand.filter_map(move |(id, hold)| {
            let asks = own().filter(|it| it.includes(node)).filter_map(|it| it.step.entry.as_ref());
            let wanted = asks.into_iter().rfind(|it| it.id.may_be(id))?.values();
            let differs =
                Problem::EntryDiffers { entry: id.clone(), is: hold.want.clone(), wanted: wanted.clone() };
            (hold.want != wanted).then(|| (node.clone(), differs))
        })
    });
    let let_go = own().filter(|it| !it.turned_back).flat_map(|it| &it.forgotten);
    let let_go = let_go.filter(|node| !change.members.contains_key(node) && is_listed(node));
    by_hand
        .chain(entries)
        .chain(
            std::collections::BTreeSet::from_iter(let_go)
                .into_iter()
                .map(|node| (node.clone(), Problem::LetGo)),
        )
        .collect()
}
