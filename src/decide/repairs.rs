//! Repairs that need more than a write: one that would empty a backend, and a row to enable again.

use std::{cell::LazyCell, collections::BTreeSet};

use super::pins;
use crate::{
    change::{Change, Hold, Holds, Member},
    model::{Admin, Agent, Command, Field, Glob, Guard, Guards, Intent, Row, RowId, Snapshot, Stage, Value},
};

/// Rows that are to be out and are all that serves their backends now, although the plan left those serving. A new
/// config can do that between a guard and its write too, unless this run `may_empty` them.
pub fn withheld(
    change: &Change,
    member: &Member,
    snapshot: &Snapshot,
    limits: &Guards,
    may_empty: bool,
    drives: impl Fn(&Hold) -> bool,
) -> BTreeSet<RowId> {
    let takes_out = |hold: &Hold, row: &Row| {
        !hold.is_leaving()
            && (hold.is_out() || (hold.is_live() && hold.weight(row.configured_weight) == Some(0)))
    };
    let stays = |(id, row): (&RowId, &Row)| {
        let holds = [member.holds.get(id, Field::State), member.holds.get(id, Field::Weight)];
        row.usable() && !holds.into_iter().flatten().any(|hold| takes_out(hold, row) && drives(hold))
    };
    let kept = LazyCell::new(|| {
        BTreeSet::from_iter(snapshot.rows.iter().filter(|it| stays(*it)).map(|(id, _)| &id.backend))
    });
    let would_empty = |(id, hold): &(&RowId, &Hold)| {
        // A config that has enabled the row since may count on it.
        let was_in_service = hold.baseline.admin() == Admin::Ready || hold.before.config_disabled;
        snapshot.rows.get(*id).is_some_and(|row| {
            let has_recovered = !hold.is_confirmed() && row.looks_passed();
            was_in_service
                && (!hold.before.failing || has_recovered)
                && (hold.has_lapsed(row) || (!hold.is_confirmed() && !may_empty))
                && takes_out(hold, row)
                && row.usable()
        }) && !kept.contains(&id.backend)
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

/// Rows that were being passed to another change when the run ended, and that a new worker has as the pin that was
/// left behind. If that change has returned them meanwhile, nobody else will.
pub fn passed_but_pinned(member: &Member, snapshot: &Snapshot) -> Vec<(Stage, Intent)> {
    let again = |(id, hold): (&RowId, &Hold)| {
        let row = snapshot.rows.get(id).filter(|_| hold.passes && hold.is_out() && member.may_have_pins())?;
        let ((stage, intent), own) = (hold.as_intent(id), row.bits.own());
        let is_pinned = own == pins::pinned_as(id, hold, snapshot) && snapshot.has_loaded(row);
        (is_pinned && own > hold.baseline.admin() && !hold.finds_newly_disabled(row)).then_some((
            stage,
            Intent { from: Value::State(own), to: hold.baseline, passes: false, ..intent },
        ))
    };
    member.holds.states().iter().filter_map(again).collect()
}

/// Whether a new worker has the field as a pin had it, before `hold` was let go or loosened.
pub fn came_from_an_old_pin(hold: &Hold, row: &Row) -> bool {
    match hold.field() {
        Field::State if hold.disables_again() => {
            !hold.passes && row.bits.config_disabled() && row.bits.own() == Admin::Ready
        }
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

/// The commands that give an `old` worker the change's rows as the `current` one has them. Rows return first,
/// so that no backend is empty in between.
pub fn to_match(holds: &Holds, current: &Snapshot, old: &Snapshot) -> Vec<Command> {
    let (mut first, mut last) = (Vec::new(), Vec::new());
    for (id, hold) in holds.iter() {
        let Some((now, was)) = current.rows.get(id).zip(old.rows.get(id)) else { continue };
        // A slot may be another machine on the old worker.
        let at = |(_, row): &(&RowId, &Row)| row.ip == was.ip && row.name.is_some();
        let now = if now.ip == was.ip {
            now
        } else {
            current.backend(&id.backend).find(at).map_or(now, |(_, row)| row)
        };
        // A row that is still proving itself would take sticky clients.
        let state = if hold.is_returning() && now.bits.own() == Admin::Drain {
            was.bits.own()
        } else {
            now.bits.own()
        };
        let (command, returns) = match hold.field() {
            Field::State if state != was.bits.own() => {
                (Command::SetState(id.clone(), state), state < was.bits.own())
            }
            Field::Weight | Field::Ramp if now.weight != was.weight => {
                (Command::SetWeight(id.clone(), now.weight), now.weight > was.weight)
            }
            Field::Agent if (now.agent, was.agent) == (Agent::Disabled, Agent::Enabled) => {
                (Command::DisableAgent(id.clone()), true)
            }
            _ => continue,
        };
        if returns { &mut first } else { &mut last }.push(command);
    }
    [first, last].concat()
}
