//! What a stage means for each row of one node, given what is there now.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{shares::Shifting, weights};
use crate::model::Weight;
use crate::{
    change::{Change, Hold, Holds, Lifecycle, Member, StepProgress},
    model::{
        Admin, Agent, Field, HoldId, Intent, NodeName, Row, RowCondition, RowId, Snapshot, Stage, StepKind,
        StepNo, Value,
    },
};

pub fn intents(change: &Change, stage: Stage, node: &NodeName, snapshot: &Snapshot) -> Vec<Intent> {
    let Some(holds) = change.holds_on(node) else { return Vec::new() };
    let step = stage.step();
    if stage == Stage::Undo(step) {
        let undo = |(row, hold): (&RowId, &Hold)| {
            let (back_to, to) = hold
                .earlier
                .filter(|(step, _)| !change.is_restoring(node) && !change.is_turning_back(*step))
                .unzip();
            let home = to_baseline(row, hold, snapshot);
            Intent { to: to.unwrap_or(home.to), back_to, passes: false, ..home }
        };
        return holds
            .set_by_steps()
            .filter(|(_, hold)| change.undone_with(node, hold) == Some(step))
            .map(undo)
            .collect();
    }
    if let Some(shifting) = Shifting::of(change, &change.step(step).step, node, snapshot) {
        let (ours, weights) = (shifting.rows(), shifting.weights().into_iter());
        let weigh = |(id, weight)| {
            let row = &snapshot.rows[id];
            forward(id, row, row.condition(), holds, Value::Weight(Weight::Exactly(weight)))
        };
        return weights.filter(|(id, _)| ours.contains(id)).map(weigh).collect();
    }
    let Some(value) = change.step(step).step.value() else { return Vec::new() };
    let decides = decides(change, step, node, snapshot);
    let rows: Vec<_> = snapshot.rows.iter().collect();
    let active = |row: &Row| if row.usable() && !row.backup { u64::from(row.weight) } else { 0 };
    let mut all = Vec::new();
    for backend in rows.chunk_by(|a, b| a.0.backend == b.0.backend) {
        let total = backend.iter().map(|(_, row)| active(row)).sum::<u64>().max(1);
        for (id, row) in backend.iter().filter(|(id, row)| decides(id, row)) {
            let now = RowCondition { share: (active(row) * 100 / total) as u8, ..row.condition() };
            let mut intent = forward(id, row, now, holds, value);
            // In adhoc the baseline's weight would end the hold, and a reload would then undo the step.
            let is_as_found =
                value.weight(row.configured_weight) == Some(row.weight) && !holds.has_held(id, Field::Weight);
            if change.id.is_adhoc() && is_as_found {
                intent.baseline = Value::Weight(Weight::CONFIGURED);
            }
            all.push(intent);
        }
    }
    // A row that the config has dropped during its drain may come back, and has to be in MAINT then.
    let is_half_way = |(id, hold): &(&RowId, &Hold)| {
        hold.last_step == step
            && hold.is_out()
            && !hold.is_leaving()
            && hold.want.admin() < value.admin()
            && !snapshot.rows.contains_key(id)
    };
    let half_way = holds.states().iter().filter(is_half_way);
    all.extend(half_way.map(|(id, hold)| Intent { to: value, ..hold.as_intent(id).1 }));
    all
}

/// Whether a row is the step's to set. A machine that is under a command is followed to any slot.
fn decides<'a>(
    change: &'a Change,
    number: StepNo,
    node: &'a NodeName,
    snapshot: &'a Snapshot,
) -> impl Fn(&RowId, &Row) -> bool + use<'a> {
    let step = &change.step(number).step;
    let shifted = Shifting::of(change, step, node, snapshot).map(|it| it.rows()).unwrap_or_default();
    let has_moved = |(id, hold): (&RowId, &Hold)| {
        let held = hold.before.address.filter(|_| hold.last_step == number && hold.is_out())?;
        (snapshot.rows.get(id).and_then(Row::address) != Some(held)).then_some(held)
    };
    let followed = change.holds_on(node).filter(|_| step.under_command && !step.rows.is_by_address());
    let moved = BTreeSet::from_iter(followed.into_iter().flat_map(Holds::states).filter_map(has_moved));
    move |id, row| {
        let decider = step.value().and_then(|value| change.decider(node, id, value.field(), row.address()));
        decider.is_some_and(|it| it.step.number == number)
            || shifted.contains(id)
            || row.address().is_some_and(|at| moved.contains(&at))
    }
}

fn forward(id: &RowId, row: &Row, mut now: RowCondition, holds: &Holds, value: Value) -> Intent {
    let (hold, live) = (holds.get(id, value.field()), holds.live(id, value.field()));
    // Going back out after a restore: a server that has died since was not failing "before".
    if let Some(ended) = hold.filter(|hold| hold.lifecycle == Lifecycle::Restored) {
        now.failing &= ended.before.failing;
        now.share = now.share.max(ended.before.share);
    }
    let before = live.map_or(now, |hold| RowCondition {
        // The address is that of the machine that this step holds.
        address: now.address.or(hold.before.address),
        configured_weight: now.configured_weight,
        ..hold.before
    });
    let Value::State(target) = value else {
        let baseline = live.map_or(Value::Weight(weights::whole(id, row, holds)), |hold| hold.baseline);
        return Intent::new(id, before, baseline, Value::of(Field::Weight, row), value);
    };
    let own = row.bits.own();
    let baseline = live.map_or(own, |hold| hold.baseline.admin());
    let theirs = baseline == Admin::Maint && live.is_none_or(|hold| hold.want.admin() == Admin::Maint);
    let to = if target == Admin::Drain && theirs { Admin::Maint } else { target };
    let ours = live.map_or(Admin::Ready, Hold::strictest);
    let from = ours.max(if target == Admin::Ready { own } else { own.min(to) });
    Intent::new(id, before, Value::State(baseline), Value::State(from), Value::State(to))
}

/// Adds what the intents mean for agents: one is off for as long as its row is held out, or has a held weight.
pub fn with_agents(
    mut intents: Vec<Intent>,
    stage: Stage,
    holds: &Holds,
    snapshot: &Snapshot,
) -> Vec<Intent> {
    let given = BTreeSet::from_iter(intents.iter().filter(|it| it.field() == Field::Agent).map(|it| &it.row));
    let set = intents.iter().filter(|it| it.field().is_set_by_steps() && !given.contains(&it.row));
    let next = BTreeMap::from_iter(set.clone().map(|it| ((&it.row, it.field()), it)));
    let needs_it_off = |row: &RowId, field| {
        let earlier = holds.get(row, field);
        let hold =
            next.get(&(row, field)).map(|intent| Hold::intended(stage, intent, earlier)).or(earlier.cloned());
        hold.is_some_and(|hold| {
            hold.is_live() && !hold.is_leaving() && (field == Field::Weight || hold.is_out())
        })
    };
    let follows = |intent: &Intent| {
        let stays_off = needs_it_off(&intent.row, Field::State) || needs_it_off(&intent.row, Field::Weight);
        let is_on = snapshot.rows.get(&intent.row).is_some_and(|row| row.agent == Agent::Enabled);
        (holds.live(&intent.row, Field::Agent).is_some() || (stays_off && is_on)).then(|| Intent {
            passes: intent.passes && !stays_off,
            ..agent(intent, if stays_off { Agent::Disabled } else { Agent::Enabled })
        })
    };
    let agents = Vec::from_iter(set.filter_map(follows));
    intents.extend(agents);
    intents
}

pub fn agent(state: &Intent, to: Agent) -> Intent {
    let on = Value::Agent(Agent::Enabled);
    Intent { baseline: on, from: on, to: Value::Agent(to), ..state.clone() }
}

/// Whether the intent changes the row.
pub fn moves(intent: &Intent, row: &Row) -> bool {
    match intent.to.weight(row.configured_weight) {
        Some(weight) => weight != row.weight,
        None => moves_from(intent, row.bits.own()),
    }
}

/// Whether the intent changes a row that is in state `now`.
pub fn moves_from(intent: &Intent, now: Admin) -> bool {
    let (from, to) = (intent.from.admin(), intent.to.admin());
    (now < to && !intent.passes) || (now > to && from > to)
}

/// The first half of `maint --drain`: rows that still serve go to DRAIN.
pub fn draining_first(intents: &[Intent]) -> Vec<Intent> {
    let soften = |intent: &Intent| Intent {
        to: Value::State(intent.from.admin().max(Admin::Drain)),
        ..intent.clone()
    };
    intents.iter().map(soften).collect()
}

/// Rows that have appeared since a holding step reached the node, by step. One that is in MAINT
/// is left until it comes out: `add server` makes it so, and that is no baseline to return to.
pub fn new_rows(change: &Change, node: &NodeName, snapshot: &Snapshot) -> Vec<(StepNo, Vec<Intent>)> {
    let unheld = |progress: &StepProgress| {
        let (step, field) = (progress.step.number, progress.step.field()?);
        let (holds, decides) = (change.holds_on(node)?, decides(change, step, node, snapshot));
        let is_new = |id: &RowId, row: &Row| {
            // A later step that has been turned back no longer keeps the row from this one.
            let is_given_back = |hold: &Hold| hold.last_step > step && hold.lifecycle == Lifecycle::Restored;
            holds.get(id, field).is_none_or(|hold| hold.last_step < step || is_given_back(hold))
                && (field != Field::State || row.bits.own() != Admin::Maint)
        };
        snapshot.rows.iter().find(|(id, row)| is_new(id, row) && decides(id, row))?;
        let mut rows = intents(change, Stage::Do(step), node, snapshot);
        rows.retain(|intent| snapshot.rows.get(&intent.row).is_some_and(|row| is_new(&intent.row, row)));
        (!rows.is_empty()).then_some((step, rows))
    };
    change
        .live_steps()
        .filter(|it| it.step.kind != StepKind::Ready && it.reached.contains(node))
        .filter_map(unheld)
        .collect()
}

/// Slots that are held for their address, and have another machine's by now. They are to be let go.
pub fn left_by_their_machines(
    change: &Change,
    node: &NodeName,
    snapshot: &Snapshot,
) -> Vec<(StepNo, Intent)> {
    let to_let_go = |(id, hold): (&RowId, &Hold)| {
        let (progress, now) = (change.step(hold.last_step), snapshot.rows.get(id)?.address()?);
        let by_address = !progress.ended
            && progress.includes(node)
            && progress.step.rows.is_by_address()
            && progress.step.shift.is_none();
        let stays = || {
            hold.lifecycle != Lifecycle::Live
                || !hold.is_held()
                || change.decider(node, id, hold.field(), Some(now)).is_some()
        };
        (by_address && !stays()).then(|| {
            let home = to_baseline(id, hold, snapshot);
            (hold.owner, Intent { before: RowCondition { address: Some(now), ..home.before }, ..home })
        })
    };
    change.holds_on(node).into_iter().flat_map(Holds::set_by_steps).filter_map(to_let_go).collect()
}

/// Fields that differ from what the change last read back although the worker is the same, and
/// that no other change holds. So a person or another tool has changed them.
pub fn changed_by_others(
    member: &Member,
    snapshot: &Snapshot,
    others: &[Arc<Change>],
) -> Vec<(HoldId, Value)> {
    // A write of our own that was given up may be the cause.
    let is_as_we_left_it =
        member.doubt.is_none() && member.worker.is_some_and(|(it, _)| it == snapshot.worker);
    let differs = |(id, hold): (&RowId, &Hold)| {
        let (row, field) = (snapshot.rows.get(id).filter(|_| hold.is_confirmed())?, hold.field());
        let differs =
            if field == Field::State { row.bits.own() != hold.want.admin() } else { hold.has_lapsed(row) };
        let is_shared = || others.iter().any(|other| other.holds_field(&member.node.name, id, field));
        // A lapse that was left for its backend's sake is nobody's doing.
        let is_all_that_serves = || {
            row.usable()
                && hold.is_out()
                && snapshot.backend(&id.backend).all(|(it, other)| it == id || !other.usable())
        };
        // A change that shares the row has found it so, and will leave it so.
        let was_found_stricter = || {
            let theirs = others.iter().filter_map(|it| it.holds_on(&member.node.name)?.live(id, field));
            let found = theirs.filter(|it| it.is_out()).map(|it| it.baseline.admin()).max();
            hold.is_out() && found > Some(hold.want.admin().max(hold.baseline.admin()))
        };
        (differs && ((is_as_we_left_it && !is_shared() && !is_all_that_serves()) || was_found_stricter()))
            .then(|| (HoldId::new(id, field), Value::of(field, row)))
    };
    member.holds.states().iter().chain(member.holds.weights()).filter_map(differs).collect()
}

/// What to do when somebody has changed a row between our read and our write.
#[derive(Debug, PartialEq, Eq)]
pub enum ChangedMeanwhile {
    /// Theirs is the state to come back to.
    NewBaseline(Intent),
    /// We have lowered a state that is not ours.
    PutBack,
}

/// The row was `planned` at our read, and `found` at our write.
pub fn changed_meanwhile(id: &RowId, hold: &Hold, planned: Admin, found: Admin) -> Option<ChangedMeanwhile> {
    let first_write =
        hold.lifecycle == Lifecycle::Live && hold.from.is_some() && planned == hold.baseline.admin();
    if found == planned {
        None
    } else if first_write && hold.want.admin() != Admin::Ready {
        let (baseline, to) = (Value::State(found), Value::State(hold.want.admin().max(found)));
        Some(ChangedMeanwhile::NewBaseline(Intent { baseline, to, ..hold.as_intent(id).1 }))
    } else {
        (found > hold.strictest()).then_some(ChangedMeanwhile::PutBack)
    }
}

/// A row that is looser `now` than a first intent has found it returns as it is now.
pub fn follow_a_return(intent: &mut Intent, now: &Snapshot) {
    let own = now.rows.get(&intent.row).map(|row| row.bits.own());
    if let Some(own) = own.filter(|own| *own < intent.baseline.admin()) {
        (intent.baseline, intent.from) = (Value::State(own), Value::State(own));
    }
}

/// A held row that was somebody's to begin with, and that they have lifted, returns as they left it.
/// If a new config has, a later one may disable it again.
pub fn lifted_by_its_owner(id: &RowId, hold: &Hold, row: &Row) -> Option<Intent> {
    let (found, config_disabled) =
        (row.bits.own(), hold.before.config_disabled && row.bits.config_disabled());
    let before = RowCondition { config_disabled, ..hold.before };
    (hold.is_out() && !hold.is_leaving() && found < hold.baseline.admin()).then(|| Intent {
        baseline: Value::State(found),
        before,
        ..hold.as_intent(id).1
    })
}

/// The states that the node's rows are heading for, as the screen shows them. While `rolling`, that
/// includes rows whose wave has not come and rows that are being let go.
pub fn end_states(
    change: &Change,
    node: &NodeName,
    snapshot: Option<&Snapshot>,
    rolling: bool,
) -> Vec<(RowId, Admin)> {
    let holds = change.holds_on(node).into_iter().flat_map(Holds::states);
    let restoring = rolling && (change.is_restoring(node) || change.closed.is_some());
    let shown = holds
        .filter(|(_, hold)| hold.is_held() || restoring || (rolling && hold.last_step == change.last_step()));
    let end = |hold: &Hold| if restoring && !hold.passes { hold.baseline } else { hold.want }.admin();
    let mut wanted = BTreeMap::from_iter(shown.map(|(id, hold)| (id.clone(), end(hold))));
    if let Some(snapshot) = snapshot {
        for progress in change.live_steps().filter(|progress| rolling && progress.pending.contains(node)) {
            let coming = intents(change, Stage::Do(progress.step.number), node, snapshot).into_iter();
            wanted.extend(coming.filter(|it| it.field() == Field::State).map(|it| (it.row, it.to.admin())));
        }
        wanted.retain(|id, _| snapshot.rows.contains_key(id));
    }
    wanted.into_iter().collect()
}

/// A MAINT that was only the config's follows the config. From then on the row counts as one that was enabled, so
/// it stays out if the config disables it again.
fn to_baseline(id: &RowId, hold: &Hold, snapshot: &Snapshot) -> Intent {
    let mut intent = hold.as_intent(id).1;
    let is_enabled_now =
        hold.before.config_disabled && snapshot.rows.get(id).is_some_and(|it| !it.bits.config_disabled());
    if is_enabled_now && hold.field() == Field::State {
        (intent.baseline, intent.before.config_disabled) = (Value::State(Admin::Ready), false);
    }
    Intent { to: intent.baseline, ..intent }
}
