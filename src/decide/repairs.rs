//! Repairs that need more than a write: one that would empty a backend, and a row to enable again.

use std::collections::BTreeSet;

use crate::{
    change::{Change, Hold, Member},
    model::{Admin, Agent, Field, Glob, Guard, Guards, Intent, Row, RowId, Snapshot, Stage},
};

/// Lapsed rows that are all that serves their backends now, although the plan left those serving.
pub fn withheld(change: &Change, member: &Member, snapshot: &Snapshot, limits: &Guards) -> BTreeSet<RowId> {
    let takes_out = |hold: &Hold, row: &Row| {
        !hold.is_leaving()
            && (hold.is_out() || (hold.is_live() && hold.weight(row.configured_weight) == Some(0)))
    };
    let stays = |(id, row): (&RowId, &Row)| {
        let holds = [member.holds.get(id, Field::State), member.holds.get(id, Field::Weight)];
        row.usable() && !holds.into_iter().flatten().any(|hold| takes_out(hold, row))
    };
    let would_empty =
        |(id, hold): &(&RowId, &Hold)| {
            let was_serving = !hold.before.failing && hold.baseline.admin() == Admin::Ready;
            snapshot.rows.get(*id).is_some_and(|row| {
                was_serving && hold.has_lapsed(row) && takes_out(hold, row) && row.usable()
            }) && !snapshot.backend(&id.backend).any(stays)
                && !Glob::any(&limits.may_empty, &id.backend)
                && ![hold.owner, hold.last_step]
                    .iter()
                    .any(|it| change.step(*it).step.options.allow.contains(&Guard::EmptyBackend))
        };
    member.holds.set_by_steps().filter(would_empty).map(|(id, _)| id.clone()).collect()
}

/// Rows that the change has enabled, and that a new worker has disabled as its config says. They
/// return through their checks again, unless they are other machines by now.
pub fn to_enable_again(member: &Member, snapshot: &Snapshot) -> Vec<(Stage, Intent)> {
    let again = |(id, hold): (&RowId, &Hold)| {
        let row = snapshot.rows.get(id).filter(|row| hold.enables() && hold.has_lapsed(row))?;
        let (stage, intent) = hold.as_intent(id);
        (row.bits.config_disabled() && row.address() == hold.before.address)
            .then_some((stage, Intent { from: hold.baseline, ..intent }))
    };
    member.holds.states().iter().filter_map(again).collect()
}

/// Whether a new worker has the field as a pin had it, before `hold` was let go or loosened.
pub fn came_from_an_old_pin(hold: &Hold, row: &Row) -> bool {
    match hold.field() {
        Field::State => {
            !hold.passes
                && row.bits.own() > hold.want.admin()
                && (!row.bits.config_disabled() || hold.before.config_disabled)
        }
        Field::Weight | Field::Ramp => {
            ![hold.weight(row.configured_weight), Some(row.configured_weight)].contains(&Some(row.weight))
        }
        Field::Agent => !hold.passes && row.agent == Agent::Disabled,
    }
}
