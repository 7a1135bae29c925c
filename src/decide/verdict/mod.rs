//! The one meaning of "done". `verify`, the end of every run and a watcher's alarms all ask here.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use super::{entries, idle::Sessions, intents, shares::Shifting, sharing};
use crate::{
    change::{Change, Hold, JobProgress, Lifecycle, Member, OutageState, Phase},
    model::{
        Admin, Agent, ChangeId, Closure, Field, Intent, NodeFilter, NodeName, Observation, Outcome, Row,
        RowFilter, RowId, RunEnd, ServerName, Snapshot, StepKind, StepNo, Target, Value, Weight, text,
    },
};

mod problem;
pub mod processes;
pub mod runbook;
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
    /// Steps before this are of a job's earlier batches, which its last verdict judges again.
    since: Option<StepNo>,
}

impl Scope {
    pub fn whole() -> Self {
        Self::default()
    }

    /// For a run that adds steps to `change`. It answers for the whole change, except for steps that
    /// are unfinished already. In adhoc, which many people share, it answers only for its own.
    pub fn of_next_steps(change: &Change, steps: usize) -> Self {
        let excused =
            change.steps.iter().filter(|it| change.id.is_adhoc() || (!it.ended && !it.pending.is_empty()));
        Self {
            excused: excused.map(|it| it.step.number).collect(),
            own: (change.next_step().0..).take(steps).map(StepNo).collect(),
            since: None,
        }
    }

    pub fn since(self, since: Option<StepNo>) -> Self {
        Self { since, ..self }
    }

    /// For a restore of a part, which leaves the rest as unfinished as it is.
    pub fn of_a_part(change: &Change) -> Self {
        Self { excused: Self::of_the_rest(change).own, ..Self::default() }
    }

    /// For a run that finishes or undoes `change`.
    pub fn of_the_rest(change: &Change) -> Self {
        let unfinished = change.live_steps().filter(|it| !it.pending.is_empty());
        Self { own: unfinished.map(|it| it.step.number).collect(), ..Self::default() }
    }

    pub fn has(&self, step: StepNo) -> bool {
        !self.excused.contains(&step) && Some(step) >= self.since
    }

    /// Whether a node that the inventory lacks might have to be held too.
    pub fn may_miss_a_node(&self, change: &Change, has_missed: impl Fn(&NodeFilter) -> bool) -> bool {
        let mut steps = change.live_steps().filter(|it| self.has(it.step.number));
        change.restore_options().is_none() && change.holds() && steps.any(|it| has_missed(&it.step.select))
    }

    /// Whether there is anything to judge on the node.
    pub fn covers(&self, change: &Change, member: &Member) -> bool {
        self.excused.is_empty()
            || change.is_restoring(&member.node.name)
            || change.live_steps().any(|it| self.has(it.step.number) && it.includes(&member.node.name))
            || member.holds.all().any(|hold| self.has(hold.last_step))
            || member.entries.0.values().any(|hold| self.has(hold.last_step))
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
    /// What further looks have found: at the counters, at old workers, at the config.
    pub beneath: Vec<Problem>,
}

impl Observed {
    /// For a judgement by the worker alone.
    pub fn of_worker(observation: Observation) -> Self {
        Self { observation, pins: Ok(Vec::new()), in_doubt: false, in_use: None, beneath: Vec::new() }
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

    /// Drops what is amiss only because another change has taken what this one has let go.
    pub fn excuse(&mut self, change: &Change, others: &[Arc<Change>]) {
        for (node, problems) in &mut self.0 {
            let Some(member) = change.members.get(node) else { continue };
            let is_theirs = |row: &RowId, field| {
                member.holds.get(row, field).is_none_or(|hold| hold.lifecycle == Lifecycle::Restored)
                    && others.iter().any(|other| other.holds_field(node, row, field))
            };
            problems.retain(|problem| match problem {
                Problem::Differs { row, is, wanted } => {
                    let has_lapsed =
                        |other: &Arc<Change>| *is < sharing::held_in(other, node, row).min(*wanted);
                    !is_theirs(row, Field::State) || others.iter().any(has_lapsed)
                }
                Problem::Weighs { row, .. } => !is_theirs(row, Field::Weight),
                Problem::Tracks { tracked, .. } => !is_theirs(tracked, Field::State),
                Problem::Unknown(_) => {
                    member.holds() || !member.returned || !others.iter().any(|other| other.claims_node(node))
                }
                _ => true,
            });
        }
    }

    pub fn add(&mut self, found: impl IntoIterator<Item = (NodeName, Problem)>) {
        found.into_iter().for_each(|(node, problem)| self.0.entry(node).or_default().push(problem));
    }

    /// Discovery stands for the nodes that it has not listed.
    pub fn add_unlisted(&mut self) {
        self.add("discovery".parse().ok().zip(Some(Problem::Unlisted)));
    }

    /// The nodes that are not as they should be, and why in a line.
    pub fn summary(&self) -> BTreeMap<NodeName, String> {
        let wrong = self.0.iter().filter(|(_, problems)| !problems.is_empty());
        wrong.map(|(node, problems)| (node.clone(), text::some_of(problems, 3))).collect()
    }
}

/// What is wrong with one node.
pub fn problems(change: &Change, scope: &Scope, member: &Member, found: &Observed) -> Vec<Problem> {
    let whole = Scope::whole().since(scope.since);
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
    problems.extend(found.beneath.iter().cloned());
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
    let judged = member.holds.iter().filter(|(id, hold)| {
        let let_go = hold.lifecycle == Lifecycle::Released && change.closed != Some(Closure::Released);
        let is_on_a_ramp = hold.field() == Field::Weight && member.holds.live(id, Field::Ramp).is_some();
        scope.has(hold.last_step) && (!let_go || scope.own.contains(&hold.last_step)) && !is_on_a_ramp
    });
    let mut problems: Vec<_> =
        judged.filter_map(|(id, hold)| row_problem(id, hold, change, member, snapshot)).collect();
    let new = intents::new_rows(change, node, snapshot).into_iter().filter(|(step, _)| scope.has(*step));
    let is_unheld = |intent: &Intent| match (&snapshot.rows[&intent.row], intent.to) {
        (row, Value::State(to)) => row.bits.effective() < to,
        (row, _) => intents::moves(intent, row),
    };
    problems.extend(new.flat_map(|(_, rows)| rows).filter(is_unheld).map(|intent| Problem::New(intent.row)));
    let left = intents::left_by_their_machines(change, node, snapshot)
        .into_iter()
        .filter(|(step, _)| scope.has(*step));
    problems.extend(left.map(|(_, intent)| Problem::OtherMachine(intent.row)));
    problems.extend(reached().filter_map(|it| selected_odd_row(&it.step.rows, snapshot)));
    problems.extend(entries::problems(change, scope, member, snapshot, |hold| {
        let let_go = hold.lifecycle == Lifecycle::Released && change.closed != Some(Closure::Released);
        scope.has(hold.last_step) && (!let_go || scope.own.contains(&hold.last_step))
    }));
    problems.dedup();
    if problems.is_empty() {
        let shifts = reached().filter_map(|it| Shifting::of(change, &it.step, node, snapshot));
        problems.extend(shifts.flat_map(|it| it.misses()).map(Problem::Unsteered));
        problems.extend(unfinished.map(|it| Problem::Unfinished(it.step.number)));
    }
    problems
}

fn row_problem(
    id: &RowId,
    hold: &Hold,
    change: &Change,
    member: &Member,
    snapshot: &Snapshot,
) -> Option<Problem> {
    // The other change answers for a row that was passed to it, but not for a state that it had before both.
    if hold.passes {
        let (is, wanted) = (snapshot.rows.get(id)?.bits.own(), hold.baseline.admin());
        return (is < wanted).then(|| Problem::Differs { row: id.clone(), is, wanted });
    }
    let deviation = match snapshot.rows.get(id) {
        Some(row) => {
            let step = change.step(hold.last_step);
            deviation(id, hold, row, !step.ended && step.includes(&member.node.name))
        }
        None => snapshot.odd(id).cloned().map(Problem::Odd),
    };
    // A later step may well hold what an earlier one's tracker follows.
    let is_asked_for = |problem: &Problem| matches!(problem, Problem::Tracks { tracked, .. } if member.holds.live(tracked, Field::State).is_some_and(|it| it.last_step > hold.last_step));
    deviation.filter(|it| !is_asked_for(it)).or_else(|| moved(id, hold, member, snapshot))
}

/// The hold's last step is `live` until a restore ends it.
fn deviation(id: &RowId, hold: &Hold, now: &Row, live: bool) -> Option<Problem> {
    let (own, effective, row) = (now.bits.own(), now.bits.effective(), id.clone());
    if hold.lifecycle == Lifecycle::Left {
        let (is, wanted) = (Value::of(hold.field(), now), if live { hold.want } else { hold.baseline });
        let wanted =
            wanted.weight(now.configured_weight).map_or(wanted, |it| Value::Weight(Weight::Exactly(it)));
        return (is != wanted).then_some(Problem::Left { row, is, wanted });
    }
    match (hold.want, &now.tracks) {
        (Value::Weight(_) | Value::Ramp(_), _) => match hold.weight(now.configured_weight)? {
            wanted if wanted != now.weight => Some(Problem::Weighs { row, is: now.weight, wanted }),
            held if held != now.configured_weight && hold.is_live() && !hold.is_leaving() => {
                now.weighting.objection(held).map(|why| Problem::Weightless { row, why })
            }
            _ => None,
        },
        (Value::Agent(Agent::Enabled), _) => (now.agent == Agent::Disabled).then_some(Problem::AgentOff(row)),
        (Value::Agent(_), _) => {
            (hold.is_live() && now.agent == Agent::Enabled).then_some(Problem::AgentOn(row))
        }
        (Value::State(wanted), _) if hold.lifecycle == Lifecycle::Restored => {
            (own != wanted).then_some(Problem::Differs { row, is: own, wanted })
        }
        (Value::State(Admin::Ready), Some(tracked)) if own == Admin::Ready && effective != own => {
            Some(Problem::Tracks { row, tracked: tracked.clone(), is: effective })
        }
        (Value::State(wanted), _) => (effective < wanted || (wanted == Admin::Ready && own != wanted))
            .then_some(Problem::Differs { row, is: effective, wanted }),
    }
}

/// DNS fills slots in any order, so after a reload a held machine may be in another row.
fn moved(id: &RowId, hold: &Hold, member: &Member, snapshot: &Snapshot) -> Option<Problem> {
    let now = snapshot.rows.get(id).and_then(Row::address);
    let address =
        hold.before.address.filter(|held| hold.is_out() && !hold.is_leaving() && now != Some(*held))?;
    // The config may have moved every slot to another port too.
    let port =
        snapshot.rows.get(id).filter(|_| now.is_none_or(|now| now.ip() != address.ip())).map(|row| row.port);
    let is_at = |row: &Row| {
        row.address().is_some_and(|at| at == address || (at.ip() == address.ip() && Some(at.port()) == port))
    };
    let serves = |(other, row): &(&RowId, &Row)| {
        is_at(row) && row.bits.effective() == Admin::Ready && member.holds.live(other, Field::State).is_none()
    };
    // A backend that has gone may have been renamed.
    let is_gone = snapshot.backend(&id.backend).next().is_none();
    snapshot
        .backend(&id.backend)
        .chain(snapshot.rows.iter().take_while(|_| is_gone))
        .find(serves)
        .map(|(other, _)| Problem::Moved { row: id.clone(), address, serves_as: other.clone() })
}

/// Nodes fill their slots differently, so the machine that a name means on one node may be in another slot here.
pub fn serves_under_another_name(
    change: &Change,
    server: &ServerName,
    snapshot: &Snapshot,
) -> Option<Problem> {
    let held = change.held().filter(|(_, id, _)| id.server == *server);
    BTreeSet::from_iter(held.filter_map(|(_, id, hold)| Some((id, hold.before.address?))))
        .into_iter()
        .find_map(|(id, address)| {
            // A new config may have moved the whole template to another port.
            let named = snapshot.rows.get(id);
            let is_at = |row: &Row| {
                row.address().is_some_and(|at| {
                    at.ip() == address.ip()
                        && (at.port() == address.port() || named.is_some_and(|it| it.port == at.port()))
                })
            };
            // A pin keeps its slot at the address, even where another slot has that too.
            named.is_none_or(|it| !is_at(it) || it.name.is_some()).then_some(())?;
            let (other, _) = snapshot
                .backend(&id.backend)
                .find(|(_, row)| is_at(row) && row.bits.effective() != Admin::Maint)?;
            Some(Problem::Moved { row: id.clone(), address, serves_as: other.clone() })
        })
}

/// A roll's machines that are in the fleet, and whose address no command was given: names have moved.
pub fn missed_by(job: &JobProgress, snapshot: &Snapshot) -> Vec<Problem> {
    let given = BTreeSet::from_iter(job.runs_that(RunEnd::Succeeded).filter_map(|run| run.target.address()));
    let planned = job.job.batches().flat_map(|batch| &batch.targets).filter_map(Target::address);
    let is_there =
        |ip: &IpAddr| snapshot.rows.values().any(|row| row.address().is_some_and(|at| at.ip() == *ip));
    BTreeSet::from_iter(planned).difference(&given).copied().filter(is_there).map(Problem::Missed).collect()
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
        let hold = member.holds.get(row, Field::State);
        let judged = hold.filter(|hold| scope.has(hold.last_step));
        match *owner == change.id {
            true => {
                !change.has_row(&member.node.name, row)
                    && (judged.is_some() || !change.id.is_adhoc() || scope.excused.is_empty())
            }
            false => {
                going_forward
                    && judged.is_some_and(|hold| {
                        hold.last_step == change.last_step() && hold.want.admin() == Admin::Ready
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
