//! The one meaning of "done". `verify`, the end of every run and a watcher's alarms all ask here.

use std::collections::{BTreeMap, BTreeSet};

use super::{idle::Sessions, intents, weights};
use crate::{
    change::{Change, Member, OutageState, Phase, RowLifecycle, RowRecord},
    model::{
        Admin, Agent, ChangeId, Closure, NodeName, Observation, Outcome, Row, RowFilter, RowId, Snapshot,
        StepKind, StepNo, text,
    },
};

mod problem;
#[cfg(test)]
mod tests;
pub mod traffic;

pub use problem::Problem;

/// What a verdict is about: all of a change, but for these steps.
#[derive(Debug, Clone, Default)]
pub struct Scope {
    excused: BTreeSet<StepNo>,
    /// The steps that the run being judged has carried out.
    own: BTreeSet<StepNo>,
}

impl Scope {
    pub fn whole() -> Self {
        Self::default()
    }

    /// For a run that adds a step to `change`. It answers for the whole change, except for steps
    /// that are unfinished already and that it was not asked to finish. Adhoc steps are strangers
    /// to one another.
    pub fn of_next_step(change: &Change) -> Self {
        let excused =
            change.steps.iter().filter(|it| change.id.is_adhoc() || (!it.retired && !it.pending.is_empty()));
        Self { excused: excused.map(|it| it.step.number).collect(), own: [change.next_step()].into() }
    }

    /// For a restore of a part, which leaves the rest as unfinished as it is.
    pub fn of_a_part(change: &Change) -> Self {
        Self { excused: Self::of_the_rest(change).own, own: BTreeSet::new() }
    }

    /// For a run that finishes or unwinds `change`.
    pub fn of_the_rest(change: &Change) -> Self {
        let unfinished = change.live_steps().filter(|it| !it.pending.is_empty());
        Self { excused: BTreeSet::new(), own: unfinished.map(|it| it.step.number).collect() }
    }

    pub fn has(&self, step: StepNo) -> bool {
        !self.excused.contains(&step)
    }

    /// Whether there is anything to judge on the node.
    pub fn covers(&self, change: &Change, member: &Member) -> bool {
        self.excused.is_empty()
            || change.is_restoring(&member.node.name)
            || change.live_steps().any(|it| self.has(it.step.number) && it.includes(&member.node.name))
            || member.rows.values().any(|record| self.has(record.last_step))
            || member.weights.values().any(|record| self.has(record.last_step))
    }
}

/// What has just been seen of a node.
pub struct Observed {
    pub observation: Observation,
    /// The pins in its state files, but for those that another open change accounts for.
    pub pins: Result<Vec<(ChangeId, RowId)>, String>,
    /// A write that was given up has not been ruled out.
    pub in_doubt: bool,
    /// What is using rows that the run has drained and was to leave idle.
    pub in_use: Option<Sessions>,
}

impl Observed {
    /// For a judgement by the worker alone.
    pub fn of_worker(observation: Observation) -> Self {
        Self { observation, pins: Ok(Vec::new()), in_doubt: false, in_use: None }
    }
}

/// Every node that was judged, with what is wrong with it.
#[derive(Debug, Default)]
pub struct Verdict(pub BTreeMap<NodeName, Vec<Problem>>);

impl Verdict {
    /// The only source of `Done`, and so of exit 0, for a command that verifies or changes the fleet.
    pub fn outcome(&self) -> Outcome {
        if self.0.values().all(Vec::is_empty) { Outcome::Done } else { Outcome::Incomplete }
    }

    /// The nodes that are not as they should be, and why in a line.
    pub fn summary(&self) -> BTreeMap<NodeName, String> {
        let wrong = self.0.iter().filter(|(_, problems)| !problems.is_empty());
        wrong.map(|(node, problems)| (node.clone(), text::some_of(problems, 3))).collect()
    }
}

/// What is wrong with one node.
pub fn problems(change: &Change, scope: &Scope, member: &Member, found: &Observed) -> Vec<Problem> {
    let whole = Scope::whole();
    let scope = if change.is_restoring(&member.node.name) { &whole } else { scope };
    let mut problems = match &found.observation {
        Observation::Up(snapshot) => while_running(change, scope, member, snapshot),
        Observation::Stopped(_) if member.outage.is_some() => {
            Vec::from_iter(while_stopped(change, scope, member))
        }
        // A restore owes nothing to a node that the change never reached.
        _ if !member.is_touched() && !change.live_steps().any(|it| it.includes(&member.node.name)) => {
            return Vec::new();
        }
        Observation::Stopped(why) | Observation::Unknown(why) => return vec![Problem::Unknown(why.clone())],
    };
    match &found.pins {
        Ok(pins) => problems.extend(orphans(change, scope, member, pins)),
        Err(why) => problems.push(Problem::Unknown(why.clone())),
    }
    problems.extend(found.in_doubt.then_some(Problem::InDoubt));
    problems.extend(found.in_use.clone().map(Problem::InUse));
    problems
}

/// What `verify --holding` adds: a change that is as it wants to be, but holds less than its steps asked for.
pub fn short_of_holding(change: &Change, node: &NodeName) -> Option<Problem> {
    match change.phase() {
        Phase::Holding => change.undone_on(node).map(Problem::Undone),
        phase => Some(Problem::NotHolding(phase)),
    }
}

fn while_stopped(change: &Change, scope: &Scope, member: &Member) -> Option<Problem> {
    let outage = member.outage.as_ref()?;
    let mut shutdowns =
        change.live_steps().filter(|it| it.step.kind == StepKind::Shutdown && it.includes(&member.node.name));
    let judged = !change.step(outage.step).step.leaves_running()
        && (scope.has(outage.step) || shutdowns.any(|it| scope.has(it.step.number)));
    match change.is_restoring(&member.node.name) || change.is_turning_back(outage.step) {
        true => Some(Problem::StillShutDown),
        false => (judged && (outage.state != OutageState::Stopped || outage.stopping_again))
            .then_some(Problem::StopUnconfirmed),
    }
}

fn while_running(change: &Change, scope: &Scope, member: &Member, snapshot: &Snapshot) -> Vec<Problem> {
    let node = &member.node.name;
    let steps = || change.live_steps().filter(|it| scope.has(it.step.number));
    let reached = || steps().filter(|it| it.reached.contains(node));
    let unfinished = steps().find(|it| it.pending.contains(node));
    if let Some(progress) = unfinished.filter(|it| !it.reached.contains(node) && member.outage.is_none()) {
        return vec![Problem::NotReached(progress.step.number)];
    }
    if !change.owed_now(member).is_empty() {
        return vec![Problem::NotRestored];
    }
    let mut shutdowns = steps()
        .filter(|it| it.step.kind == StepKind::Shutdown && !it.step.leaves_running() && it.includes(node));
    if member
        .outage
        .as_ref()
        .is_some_and(|outage| scope.has(outage.step) && !change.step(outage.step).step.leaves_running())
        || shutdowns.any(|it| member.outage.is_some() || it.reached.contains(node))
    {
        return vec![Problem::Running];
    }
    // A row that an adhoc `ready` let go is judged only by that run.
    let judged = member.rows.iter().filter(|(_, record)| {
        let let_go = record.lifecycle == RowLifecycle::Released && change.closed != Some(Closure::Released);
        scope.has(record.last_step) && (!let_go || scope.own.contains(&record.last_step))
    });
    let mut problems: Vec<_> =
        judged.filter_map(|(id, record)| row_problem(id, record, change, member, snapshot)).collect();
    let new = intents::new_rows(change, node, snapshot)
        .into_iter()
        .filter(|(step, _)| scope.has(*step))
        .flat_map(|(_, rows)| rows);
    problems.extend(
        new.filter(|intent| snapshot.rows[&intent.row].bits.effective() < intent.to)
            .map(|intent| Problem::New(intent.row)),
    );
    let vacated = intents::vacated(change, node, snapshot).into_iter().filter(|(step, _)| scope.has(*step));
    for (id, record) in member
        .weights
        .iter()
        .filter(|(id, record)| scope.has(record.last_step) && !member.ramps.contains_key(id))
    {
        let wrong = snapshot
            .rows
            .get(id)
            .map(|row| (row.weight, record.target(row.configured_weight)))
            .filter(|(is, wanted)| is != wanted);
        problems.extend(wrong.map(|(is, wanted)| Problem::Weighs { row: id.clone(), is, wanted }));
    }
    let unweighed = weights::new_rows(change, node, snapshot)
        .into_iter()
        .filter(|(step, _)| scope.has(*step))
        .flat_map(|(_, rows)| rows);
    problems
        .extend(unweighed.filter(|it| snapshot.rows[&it.row].weight != it.to).map(|it| Problem::New(it.row)));
    problems.extend(vacated.map(|(_, intent)| Problem::Vacated(intent.row)));
    problems.extend(reached().filter_map(|it| selected_odd_row(&it.step.rows, snapshot)));
    problems.dedup();
    if problems.is_empty() {
        problems.extend(unfinished.map(|it| Problem::Unfinished(it.step.number)));
    }
    problems
}

fn row_problem(
    id: &RowId,
    record: &RowRecord,
    change: &Change,
    member: &Member,
    snapshot: &Snapshot,
) -> Option<Problem> {
    let deviation = match snapshot.rows.get(id) {
        Some(row) => {
            deviation(id, record, row, change.live_steps().any(|it| it.step.number == record.last_step))
        }
        None => snapshot.odd(id).cloned().map(Problem::Odd),
    };
    deviation.or_else(|| moved(id, record, member, snapshot))
}

/// The row's last step is `live` until a restore overtakes it.
fn deviation(id: &RowId, record: &RowRecord, now: &Row, live: bool) -> Option<Problem> {
    let (own, effective, row) = (now.bits.own(), now.bits.effective(), id.clone());
    let (baseline, wanted) = (record.admin.baseline, record.admin.want);
    match (record.lifecycle, record.agent.map(|agent| agent.want), &now.tracks) {
        (RowLifecycle::Left, Some(_), _) if now.agent == Agent::Disabled => Some(Problem::AgentOff(row)),
        (RowLifecycle::Left, ..) => {
            let wanted = if live { wanted } else { baseline };
            (own != wanted).then_some(Problem::Left { row, is: own, wanted })
        }
        (RowLifecycle::Restored, ..) => {
            (own != baseline).then_some(Problem::Differs { row, is: own, wanted: baseline })
        }
        (_, _, Some(tracked)) if wanted == Admin::Ready && own == wanted && effective != own => {
            Some(Problem::Tracks { row, tracked: tracked.clone(), is: effective })
        }
        _ if effective < wanted || (wanted == Admin::Ready && own != wanted) => {
            Some(Problem::Differs { row, is: effective, wanted })
        }
        (RowLifecycle::Live, Some(Agent::Disabled), _) if now.agent == Agent::Enabled => {
            Some(Problem::AgentOn(row))
        }
        _ => None,
    }
}

/// DNS fills slots in any order, so after a reload a held machine may be in another row.
fn moved(id: &RowId, record: &RowRecord, member: &Member, snapshot: &Snapshot) -> Option<Problem> {
    let now = snapshot.rows.get(id).and_then(Row::address);
    let address = record
        .before
        .address
        .filter(|held| record.is_held() && !record.is_leaving() && now != Some(*held))?;
    let serves = |(other, row): &(&RowId, &Row)| {
        row.address() == Some(address)
            && row.bits.effective() == Admin::Ready
            && !member.rows.get(*other).is_some_and(RowRecord::is_live)
    };
    snapshot.backend(&id.backend).find(serves).map(|(other, _)| Problem::Moved {
        row: id.clone(),
        address,
        serves_as: other.clone(),
    })
}

/// A selected row that may be serving, and that no command can be trusted to reach.
pub fn selected_odd_row(rows: &RowFilter, snapshot: &Snapshot) -> Option<Problem> {
    let odd =
        snapshot.odd_rows.iter().find(|odd| odd.may_serve() && rows.matches_names(&odd.backend, &odd.server));
    odd.cloned().map(Problem::Odd)
}

/// Pins are evidence. One of ours that the journal does not know shows that it has lost records.
/// A stranger's matters on a row that we want in service and that is: the next reload takes it out.
fn orphans(change: &Change, scope: &Scope, member: &Member, pins: &[(ChangeId, RowId)]) -> Vec<Problem> {
    let going_forward = change.closed.is_none() && change.restore_options().is_none();
    name_orphans(pins.iter().filter(|(owner, row)| {
        let record = member.rows.get(row);
        let judged = record.filter(|record| scope.has(record.last_step));
        match *owner == change.id {
            true => {
                !change.has_row(&member.node.name, row)
                    && (judged.is_some() || !change.id.is_adhoc() || scope.excused.is_empty())
            }
            false => {
                going_forward
                    && judged.is_some_and(|record| {
                        record.last_step == change.last_step() && record.admin.want == Admin::Ready
                    })
            }
        }
    }))
}

pub fn name_orphans<'a>(pins: impl Iterator<Item = &'a (ChangeId, RowId)>) -> Vec<Problem> {
    let mut found = BTreeMap::<_, BTreeSet<_>>::new();
    for (owner, row) in pins {
        found.entry(owner).or_default().insert(row.clone());
    }
    found.into_iter().map(|(owner, rows)| Problem::Orphans { change: owner.clone(), rows }).collect()
}
