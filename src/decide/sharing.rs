//! Intents beside other changes' holds. A roll or an evacuation shares a held row, the strictest state stands, and
//! the row returns when the last change lets go. Any other overlap is a clash.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::intents;
use super::pins;
use super::shares::Shifting;
use crate::{
    change::{
        Change, Hold, JobProgress, Lifecycle, Member,
        claims::{Against, Clashes},
    },
    model::{
        Admin, Agent, Event, Field, Intent, NodeName, Record, Row, RowCondition, RowId, Snapshot, Stage,
        Value,
    },
};

/// One change's place on one node, beside the other open changes.
pub struct Sharing<'a> {
    pub change: &'a Change,
    pub stage: Stage,
    pub node: &'a NodeName,
    pub others: &'a [Arc<Change>],
    pub against: Against,
}

/// Whether another change may join its holds: nothing of it is on the move.
fn is_at_rest(other: &Change) -> bool {
    other.restore_options().is_none()
        && other.live_steps().all(|it| it.pending.is_empty())
        && other.roll().is_none_or(JobProgress::has_failed)
}

/// Whether the change keeps the row out by an evacuation.
pub fn has_evacuated(other: &Change, node: &NodeName, row: &RowId) -> bool {
    let hold = other.holds_on(node).and_then(|holds| holds.live(row, Field::State));
    hold.is_some_and(|it| !it.is_leaving() && other.evacuates(Stage::Do(it.last_step)))
}

/// What becomes of holds that are about to loosen a row that has been evacuated meanwhile.
pub enum Yielding {
    Intend(Stage, Intent),
    /// It was to serve, and now cannot.
    Keep(RowId),
}

pub fn is_about_to_drain(hold: &Hold) -> bool {
    hold.lifecycle == Lifecycle::Live && hold.from.is_some() && hold.want.admin() == Admin::Drain
}

pub fn yield_to_evacuations(member: &Member, others: &[Arc<Change>]) -> Vec<Yielding> {
    let node = &member.node.name;
    let yielding = |(row, hold): (&RowId, &Hold)| {
        let evacuation = others.iter().find(|other| has_evacuated(other, node, row))?;
        let ((stage, mut intent), maint) = (hold.as_intent(row), Value::State(Admin::Maint));
        Some(match stage {
            _ if !hold.is_loosening() => {
                join(&mut intent, evacuation.holds_on(node)?.live(row, Field::State)?);
                Yielding::Intend(stage, Intent { to: maint, ..intent })
            }
            Stage::Undo(_) => {
                Yielding::Intend(stage, Intent { from: maint, to: maint, passes: true, ..intent })
            }
            Stage::Do(_) if hold.is_returning() => Yielding::Keep(row.clone()),
            Stage::Do(_) => Yielding::Intend(stage, Intent { from: hold.want, ..intent }),
        })
    };
    member
        .holds
        .states()
        .iter()
        .filter(|(_, hold)| hold.is_loosening() || is_about_to_drain(hold))
        .filter_map(yielding)
        .collect()
}

/// The state that the change keeps the row in, or is on its way to for a command.
pub fn kept_in(other: &Change, node: &NodeName, row: &RowId) -> Admin {
    match other.holds_on(node).and_then(|holds| holds.live(row, Field::State)) {
        Some(hold) if hold.is_leaving() => Admin::Ready,
        Some(hold) if other.step(hold.last_step).step.under_command => Admin::Maint,
        hold => hold.map_or(Admin::Ready, |hold| hold.want.admin()),
    }
}

/// The state that the change wants the row in just now.
pub fn held_in(other: &Change, node: &NodeName, row: &RowId) -> Admin {
    let hold = other.holds_on(node).and_then(|holds| holds.live(row, Field::State));
    hold.filter(|it| !it.is_leaving()).map_or(Admin::Ready, |it| it.want.admin())
}

/// The strictest state in which these records pass each of the node's rows on.
pub fn passed_on(records: &[Record], node: &NodeName) -> BTreeMap<RowId, Admin> {
    let intents = records.iter().flat_map(|record| match &record.event {
        Event::Intent { node: on, rows, .. } if on == node => rows.as_slice(),
        _ => &[],
    });
    let mut passed = BTreeMap::new();
    for intent in intents.filter(|it| it.passes) {
        let state = passed.entry(intent.row.clone()).or_insert(Admin::Ready);
        *state = intent.from.admin().max(*state);
    }
    passed
}

pub fn is_out_in(other: &Change, node: &NodeName, row: &RowId) -> bool {
    other.holds_on(node).and_then(|holds| holds.get(row, Field::State)).is_some_and(Hold::is_out)
}

/// The rows whose weights the change's shifts have yet to set. They include neighbours, which no step names.
fn to_be_shifted<'a>(other: &'a Change, node: &'a NodeName, snapshot: &'a Snapshot) -> BTreeSet<&'a RowId> {
    let coming = other.live_steps().filter(|it| it.pending.contains(node));
    coming.filter_map(|it| Shifting::of(other, &it.step, node, snapshot)).flat_map(|it| it.rows()).collect()
}

/// Whether other changes only drain the row, and somebody else or a new config has put it in MAINT since.
pub fn is_stricter_than_held(
    others: &[Arc<Change>],
    node: &NodeName,
    id: &RowId,
    snapshot: &Snapshot,
) -> bool {
    let Some(row) = snapshot.rows.get(id).filter(|row| row.bits.own() == Admin::Maint) else { return false };
    let only_drains = |(member, hold): (&Member, &Hold)| {
        let is_new = snapshot.has_loaded(row) || member.worker.is_none_or(|(it, _)| it != snapshot.worker);
        let may_be_its_pin =
            member.may_have_pins() && is_new && pins::pinned_as(id, hold, snapshot) == Admin::Maint;
        hold.is_confirmed()
            && hold.want.admin() == Admin::Drain
            && member.doubt.is_none()
            && (!may_be_its_pin || hold.finds_newly_disabled(row))
    };
    let members = others.iter().filter_map(|other| other.members.get(node));
    let mut holds = members.filter_map(|it| Some((it, it.holds.live(id, Field::State)?))).peekable();
    holds.peek().is_some()
        && holds.all(only_drains)
        && others.iter().all(|other| kept_in(other, node, id) < Admin::Maint)
}

impl Sharing<'_> {
    /// Whether the intent has a field in hand that the change does not hold yet.
    pub fn is_new(change: &Change, node: &NodeName, intent: &Intent) -> bool {
        let in_service = Value::State(Admin::Ready);
        (intent.from, intent.to) != (in_service, in_service)
            && !change.holds_field(node, &intent.row, intent.field())
    }

    /// The intents as they have to be beside the others. What cannot be is added to `clashes`.
    pub fn fit(&self, intents: Vec<Intent>, snapshot: &Snapshot, clashes: &mut Clashes) -> Vec<Intent> {
        let mut fitted = Vec::new();
        let shifted =
            Vec::from_iter(self.others.iter().map(|other| to_be_shifted(other, self.node, snapshot)));
        for mut intent in intents {
            let (row, field) = (intent.row.clone(), intent.field());
            let address = snapshot.rows.get(&row).and_then(Row::address);
            let in_the_way = self.others.iter().zip(&shifted).filter(|(other, shifted)| match self.against {
                Against::Claims => {
                    other.claims(self.node, &row, field, address)
                        || (field.claimed_as() == Field::Weight && shifted.contains(&row))
                }
                Against::Holds => other.holds_field(self.node, &row, field),
            });
            let in_the_way = Vec::from_iter(in_the_way.map(|(other, _)| other));
            // The weight is theirs to decide, so the row returns without a ramp.
            if field == Field::Ramp && !in_the_way.is_empty() {
                continue;
            }
            for other in &in_the_way {
                if !self.share(&mut intent, other) {
                    clashes.add(other, self.node, Some(&row));
                }
            }
            if matches!(self.stage, Stage::Do(_))
                && Self::is_new(self.change, self.node, &intent)
                && field.is_set_by_steps()
            {
                self.fit_to_other_fields(&mut intent, snapshot, clashes);
                if field == Field::State && is_stricter_than_held(self.others, self.node, &row, snapshot) {
                    let maint = Value::State(Admin::Maint);
                    (intent.baseline, intent.from, intent.to) = (maint, maint, maint);
                    intent.before.config_disabled = snapshot.rows[&row].bits.config_disabled();
                }
            }
            let is_muted = |other: &&Arc<Change>| {
                other
                    .holds_on(self.node)
                    .and_then(|it| it.live(&row, Field::Agent))
                    .is_some_and(|it| !it.is_leaving() || self.change.evacuates(self.stage))
            };
            if intent.to.admin() != Admin::Ready && in_the_way.iter().any(is_muted) {
                fitted.push(intents::agent(&intent, Agent::Disabled));
            } else if intent.passes && self.is_alone_with_the_agent(&row) {
                fitted.push(Intent { passes: false, ..intents::agent(&intent, Agent::Enabled) });
            }
            fitted.push(intent);
        }
        fitted
    }

    /// Whether only this change's hold of the row's state keeps its agent off, so that nobody else would switch it on.
    fn is_alone_with_the_agent(&self, row: &RowId) -> bool {
        let has = |change: &Change, field| {
            change.holds_on(self.node).is_some_and(|it| it.live(row, field).is_some())
        };
        has(self.change, Field::Agent)
            && !has(self.change, Field::Weight)
            && !self.others.iter().any(|other| has(other, Field::Agent))
    }

    /// Another change may hold the row's weight beside its state, or the reverse.
    fn fit_to_other_fields(&self, intent: &mut Intent, snapshot: &Snapshot, clashes: &mut Clashes) {
        let (row, field) = (intent.row.clone(), intent.field());
        for (other, member) in
            self.others.iter().filter_map(|other| Some((other, other.members.get(self.node)?)))
        {
            // Whichever let go first would switch the agent on under the other.
            if member.holds.live(&row, Field::Agent).is_some()
                && !member.holds.has_held(&row, field)
                && !self.change.evacuates(self.stage)
            {
                clashes.add(other, self.node, Some(&row));
            }

            let is_shared = || self.others.iter().any(|other| is_out_in(other, self.node, &row));
            if field == Field::State && pins::stands_in(&row, member, snapshot) && !is_shared() {
                intent.baseline = Value::State(Admin::Ready);
            }
        }
    }

    /// Returns whether the intent can stand beside `other`, which has its field too.
    fn share(&self, intent: &mut Intent, other: &Change) -> bool {
        let ours = self.change.holds_on(self.node).and_then(|it| it.live(&intent.row, intent.field()));
        let live = other.holds_on(self.node).and_then(|it| it.live(&intent.row, Field::State));
        let theirs = live.filter(|it| it.is_out());
        let is_undo = matches!(self.stage, Stage::Undo(_));
        let under_command = self.change.step(self.stage.step()).step.under_command;
        let (from, to) = (intent.from.admin(), intent.to.admin());
        match (ours.filter(|it| it.is_out()), theirs) {
            _ if intent.field() != Field::State => ours.is_some(),
            // Undoing a `ready` that found the row ready writes nothing, whoever has the row now.
            (_, theirs) if is_undo && from.max(to) == Admin::Ready => {
                intent.passes |= theirs.is_some() && intent.back_to.is_none();
                true
            }
            // It has passed the row on, and writes no more.
            (_, Some(theirs)) if theirs.passes && theirs.strictest() == theirs.want.admin() => true,
            (None, theirs) if self.change.evacuates(self.stage) => {
                theirs.inspect(|theirs| join(intent, theirs));
                // Its restore is on its way, and will find the row as the config has it.
                let is_to_be_disabled =
                    |it: &&Hold| it.enables() && other.undone_with(self.node, *it).is_some();
                live.filter(is_to_be_disabled).inspect(|it| intent.baseline = it.baseline);
                true
            }
            (Some(_), _) if self.change.evacuates(self.stage) => true,
            (_, Some(theirs)) if theirs.is_leaving() => false,
            (Some(_), Some(theirs)) if is_undo => {
                intent.to = Value::State(to.max(theirs.want.admin().min(from)));
                intent.passes = intent.back_to.is_none();
                true
            }
            (Some(ours), _) => is_undo || to >= ours.want.admin(),
            (None, _) if is_undo => false,
            // An evacuation has come while the step was on its way, and need not stop it.
            (None, Some(theirs))
                if to != Admin::Ready
                    && has_evacuated(other, self.node, &intent.row)
                    && (under_command || self.against == Against::Holds) =>
            {
                join(intent, theirs);
                true
            }
            (None, _) if !under_command => false,
            (None, theirs) => {
                theirs.inspect(|theirs| join(intent, theirs));
                is_at_rest(other)
            }
        }
    }
}

/// The row's way back is the one that the earlier hold knows.
fn join(intent: &mut Intent, theirs: &Hold) {
    let is_going_home = theirs.lifecycle == Lifecycle::Restoring && !theirs.passes;
    intent.baseline = if is_going_home { theirs.want } else { theirs.baseline };
    intent.to = Value::State(intent.to.admin().max(theirs.want.admin()));
    intent.before = RowCondition { address: intent.before.address, ..theirs.before };
}

/// Whether a drained row is not in DRAIN, so that what is to be done depends on who else holds it.
pub fn has_to_ask(member: &Member, snapshot: &Snapshot) -> bool {
    let differs = |(id, hold): (&RowId, &Hold)| {
        let is_off = |own| own == Admin::Maint || (own == Admin::Ready && hold.is_confirmed());
        hold.is_live()
            && hold.want.admin() == Admin::Drain
            && snapshot.rows.get(id).is_some_and(|row| is_off(row.bits.own()))
    };
    member.holds.states().iter().any(differs)
}
