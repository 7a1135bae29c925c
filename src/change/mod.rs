//! A change, folded from its journal: what it wants of every node and row right now.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use crate::model::{
    Admin, Baseline, ChangeId, Closure, Event, FleetName, Intent, Load, Milestone, Node, NodeName, Options,
    Outcome, ProxyName, Record, RowId, Stage, Step, StepKind, StepNo, Worker, keyword,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum RowLifecycle {
    Live,
    /// On its way to the baseline; `Restored` once that is read back.
    Restoring,
    Restored,
    Left,
    /// Let go as it was, by `release` or by an adhoc `ready`.
    Released,
}

/// One row that a change has touched.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct RowRecord {
    pub before: Baseline,
    /// The step whose unwinding restores the row: the first that touched it.
    pub first_step: StepNo,
    pub last_step: StepNo,
    pub want: Admin,
    /// Where the row is coming from, until `want` has been read back.
    pub from: Option<Admin>,
    pub mute_agent: bool,
    pub lifecycle: RowLifecycle,
}

impl RowRecord {
    pub fn is_live(&self) -> bool {
        matches!(self.lifecycle, RowLifecycle::Live | RowLifecycle::Restoring)
    }

    /// The strictest state that this change may have put the row in.
    pub fn strictest(&self) -> Admin {
        self.want.max(self.from.unwrap_or(Admin::Ready))
    }

    pub fn is_held(&self) -> bool {
        self.is_live() && self.strictest() != Admin::Ready
    }
}

/// A node that a shutdown step has begun to take out.
#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Outage {
    pub step: StepNo,
    pub by_hook: bool,
    pub frontends: Vec<ProxyName>,
    pub serving: Vec<ProxyName>,
    pub parked: BTreeMap<RowId, Admin>,
    /// The processes that the stop has to end.
    pub pids: Vec<u32>,
    pub state: OutageState,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum OutageState {
    Leaving,
    /// The stop has been confirmed at least once.
    Stopped,
    /// A restore has begun to bring the node back.
    Returning,
}

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Member {
    pub node: Node,
    pub rows: BTreeMap<RowId, RowRecord>,
    /// The worker on which the holds were last confirmed, and when.
    pub worker: Option<(Worker, Timestamp)>,
    pub reloads: usize,
    /// The step that paused config management, if this change did.
    pub config_paused: Option<StepNo>,
    pub outage: Option<Outage>,
}

impl Member {
    pub fn holds(&self) -> bool {
        self.outage.is_some() || self.rows.values().any(RowRecord::is_held)
    }

    /// The steps that a restore has to unwind on this node.
    pub fn owed(&self) -> BTreeSet<StepNo> {
        let rows = self.rows.values().filter(|entry| entry.is_live()).map(|entry| entry.first_step);
        rows.chain(self.config_paused).chain(self.outage.as_ref().map(|outage| outage.step)).collect()
    }
}

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct StepProgress {
    pub step: Step,
    pub at: Timestamp,
    /// Nodes that the rollout has yet to finish.
    pub pending: BTreeSet<NodeName>,
    /// Nodes whose wave has come, and newcomers.
    pub reached: BTreeSet<NodeName>,
    /// Nodes that were let go, and are no newcomers to this step.
    pub forgotten: BTreeSet<NodeName>,
    /// A restore or release has overtaken the step, so it reaches no more nodes or rows.
    pub retired: bool,
}

keyword!(Phase {
    Unfinished = "unfinished",
    Holding = "holding",
    Restoring = "restoring",
    Idle = "idle",
    Restored = "restored",
    Released = "released",
});

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Change {
    pub id: ChangeId,
    pub fleet: FleetName,
    pub steps: Vec<StepProgress>,
    pub members: BTreeMap<NodeName, Member>,
    /// The options of a restore that has begun and not ended.
    pub restoring: Option<Options>,
    pub closed: Option<Closure>,
    /// Each moved backend's load before the current rollout or restore moved it.
    pub load_before: BTreeMap<NodeName, BTreeMap<ProxyName, Load>>,
    pub verified: Option<Timestamp>,
    /// Counts the commands given and the nodes gained, so that a plan can tell that it has been overtaken.
    pub revision: usize,
}

impl Change {
    pub fn new(id: ChangeId, fleet: FleetName) -> Self {
        Self {
            id,
            fleet,
            steps: Vec::new(),
            members: BTreeMap::new(),
            restoring: None,
            closed: None,
            load_before: BTreeMap::new(),
            verified: None,
            revision: 0,
        }
    }

    pub fn step(&self, number: StepNo) -> &StepProgress {
        &self.steps[number.0 - 1]
    }

    pub fn next_step(&self) -> StepNo {
        StepNo(self.steps.len() + 1)
    }
    pub fn has_step(&self, step: StepNo) -> bool {
        (1..=self.steps.len()).contains(&step.0)
    }
    pub fn is_whole(&self) -> bool {
        true
    }
    pub fn without_history(self) -> Self {
        self
    }
    pub fn pauses(&self) -> bool {
        self.members.values().any(|member| member.config_paused.is_some())
    }

    pub fn live_steps(&self) -> impl DoubleEndedIterator<Item = &StepProgress> {
        self.steps.iter().filter(|progress| !progress.retired)
    }

    /// The step that decides a row: the last live one that selects it.
    pub fn decider(&self, node: &Node, row: &RowId) -> Option<&StepProgress> {
        let selects = |progress: &&StepProgress| {
            let on_node = progress.reached.contains(&node.name) || progress.pending.contains(&node.name);
            on_node && progress.step.rows.matches(row)
        };
        self.live_steps().rev().find(selects)
    }

    pub fn holds(&self) -> bool {
        self.members.values().any(Member::holds)
    }

    pub fn phase(&self) -> Phase {
        match self.closed {
            Some(Closure::Restored) => Phase::Restored,
            Some(Closure::Released) => Phase::Released,
            None if self.restoring.is_some() => Phase::Restoring,
            None if self.live_steps().any(|progress| !progress.pending.is_empty()) => Phase::Unfinished,
            None if self.holds() => Phase::Holding,
            None => Phase::Idle,
        }
    }

    pub fn is_open(&self) -> bool {
        matches!(self.phase(), Phase::Unfinished | Phase::Holding | Phase::Restoring)
    }

    /// Nodes on which a restore that was given up has undone rows that no step holds again.
    pub fn undone(&self) -> impl Iterator<Item = (&NodeName, StepNo)> {
        let going_back = self.restoring.is_some() || self.closed.is_some();
        self.members.iter().filter(move |_| !going_back).filter_map(|(name, member)| {
            let undone = |(id, entry): &(&RowId, &RowRecord)| {
                entry.lifecycle == RowLifecycle::Restored && self.decider(&member.node, id).is_none()
            };
            Some((name, member.rows.iter().find(undone)?.1.first_step))
        })
    }

    /// The deadline of the latest step that set one.
    pub fn expires(&self) -> Option<Timestamp> {
        self.steps.iter().rev().find_map(|progress| progress.step.expires).filter(|_| self.is_open())
    }

    pub fn overdue(&self, now: Timestamp) -> bool {
        self.expires().is_some_and(|deadline| deadline < now)
    }

    /// The latest reason given.
    pub fn reason(&self) -> &str {
        let mut reasons = self.steps.iter().rev().map(|progress| progress.step.reason.as_str());
        reasons.find(|reason| !reason.is_empty()).unwrap_or_default()
    }

    /// Whether the change holds this row, or is on its way to.
    pub fn claims_row(&self, node: &Node, row: &RowId) -> bool {
        let entry = self.members.get(&node.name).and_then(|member| member.rows.get(row));
        entry.is_some_and(RowRecord::is_held)
            || self.decider(node, row).is_some_and(|progress| {
                progress.step.kind != StepKind::Ready && progress.pending.contains(&node.name)
            })
    }

    /// The nodes that the change has shut down, or is on its way to.
    pub fn claimed_nodes(&self) -> impl Iterator<Item = &Node> {
        let claimed = |member: &&Member| {
            member.outage.is_some()
                || self.live_steps().any(|progress| {
                    progress.step.kind == StepKind::Shutdown && progress.pending.contains(&member.node.name)
                })
        };
        self.members.values().filter(claimed).map(|member| &member.node)
    }

    pub fn apply(&mut self, record: &Record) {
        match &record.event {
            Event::Step { step } => self.add_step(step, record.at),
            Event::Restore { options, .. } => {
                if self.restoring.is_none() {
                    self.overtake();
                }
                self.restoring = Some(options.clone());
            }
            Event::Intent { stage, node, worker, rows, load } => {
                self.reach(*stage, node);
                let known = self.load_before.entry(node.clone()).or_default();
                for (backend, load) in load {
                    known.entry(backend.clone()).or_insert(*load);
                }
                if let Some(member) = self.members.get_mut(node) {
                    if !member.holds() {
                        member.worker = Some((*worker, record.at));
                    }
                    rows.iter().for_each(|intent| intend(member, *stage, intent));
                }
            }
            Event::Settled { node, rows } => {
                let adhoc = self.id.is_adhoc();
                self.edit(node, rows, |entry| {
                    entry.from = None;
                    if entry.lifecycle == RowLifecycle::Restoring {
                        entry.lifecycle = RowLifecycle::Restored;
                    } else if adhoc && entry.want == Admin::Ready {
                        entry.lifecycle = RowLifecycle::Released;
                    }
                });
            }
            Event::Kept { node, rows } => self.edit(node, rows, hold_again),
            Event::Left { node, row, .. } => {
                self.edit(node, std::slice::from_ref(row), |entry| entry.lifecycle = RowLifecycle::Left);
            }
            Event::Milestone { step, node, milestone } => self.pass(*step, node, milestone),
            Event::Done { stage: Stage::Do(step), node, .. } => {
                self.reach(Stage::Do(*step), node);
                self.steps[step.0 - 1].pending.remove(node);
            }
            Event::Newcomer { step, node } => {
                self.revision += 1;
                self.enroll(node);
                self.reach(Stage::Do(*step), &node.name);
            }
            Event::Forgotten { node, .. } => {
                self.revision += 1;
                self.members.remove(node);
                for progress in &mut self.steps {
                    progress.pending.remove(node);
                    progress.reached.remove(node);
                    progress.forgotten.insert(node.clone());
                }
            }
            Event::Reloaded { node, worker, .. } => {
                if let Some(member) = self.members.get_mut(node) {
                    member.worker = Some((*worker, record.at));
                    member.reloads += 1;
                }
            }
            Event::Ended(summary) if summary.outcome == Outcome::Done => self.verified = Some(record.at),
            Event::Closed { how, .. } => self.close(*how),
            _ => {}
        }
    }

    fn add_step(&mut self, step: &Step, at: Timestamp) {
        // What came before a close, or before adhoc last let go of everything, is history.
        let spent = self.id.is_adhoc() && !self.is_open();
        if self.closed.take().is_some() || spent {
            self.overtake();
            self.steps.iter_mut().for_each(|progress| progress.step.expires = None);
            self.members.retain(|_, member| member.config_paused.is_some());
            self.members.values_mut().for_each(|member| member.rows.clear());
        }
        if self.restoring.take().is_some() {
            let entries = self.members.values_mut().flat_map(|member| member.rows.values_mut());
            entries.filter(|entry| entry.lifecycle == RowLifecycle::Restoring).for_each(hold_again);
        }
        self.revision += 1;
        self.load_before.clear();
        step.nodes.iter().for_each(|node| self.enroll(node));
        self.steps.push(StepProgress {
            step: step.clone(),
            at,
            pending: step.nodes.iter().map(|node| node.name.clone()).collect(),
            reached: BTreeSet::new(),
            forgotten: BTreeSet::new(),
            retired: false,
        });
    }

    fn overtake(&mut self) {
        self.revision += 1;
        self.load_before.clear();
        self.steps.iter_mut().for_each(|progress| progress.retired = true);
    }

    fn close(&mut self, how: Closure) {
        self.overtake();
        self.restoring = None;
        self.closed = Some(how);
        for member in self.members.values_mut() {
            (member.outage, member.config_paused) = (None, None);
            for entry in member.rows.values_mut().filter(|entry| entry.is_live()) {
                entry.lifecycle = RowLifecycle::Released;
            }
        }
    }

    fn enroll(&mut self, node: &Node) {
        let member = self.members.entry(node.name.clone()).or_insert_with(|| Member {
            node: node.clone(),
            rows: BTreeMap::new(),
            worker: None,
            reloads: 0,
            config_paused: None,
            outage: None,
        });
        member.node = node.clone();
    }

    fn reach(&mut self, stage: Stage, node: &NodeName) {
        if let Stage::Do(step) = stage {
            self.steps[step.0 - 1].reached.insert(node.clone());
        }
    }

    fn edit(&mut self, node: &NodeName, rows: &[RowId], edit: impl Fn(&mut RowRecord)) {
        if let Some(member) = self.members.get_mut(node) {
            for row in rows {
                member.rows.get_mut(row).map(&edit);
            }
        }
    }

    fn pass(&mut self, step: StepNo, node: &NodeName, milestone: &Milestone) {
        let Some(member) = self.members.get_mut(node) else { return };
        match milestone {
            Milestone::PausingConfig => member.config_paused = member.config_paused.or(Some(step)),
            Milestone::ConfigResumed | Milestone::ConfigLeftPaused => member.config_paused = None,
            Milestone::Leaving { by_hook, frontends, serving, parked } => {
                let outage = member.outage.get_or_insert_with(|| Outage {
                    step,
                    by_hook: *by_hook,
                    frontends: frontends.clone(),
                    serving: serving.clone(),
                    parked: parked.clone(),
                    pids: Vec::new(),
                    state: OutageState::Leaving,
                });
                outage.state = OutageState::Leaving;
            }
            Milestone::Stopping { pids } => member.outage.iter_mut().for_each(|it| it.pids = pids.clone()),
            Milestone::Stopped => member.outage.iter_mut().for_each(|it| it.state = OutageState::Stopped),
            Milestone::Starting => member.outage.iter_mut().for_each(|it| it.state = OutageState::Returning),
            Milestone::InRotation => member.outage = None,
            Milestone::ConfigFoundPaused | Milestone::FoundRunning => {}
        }
    }
}

fn intend(member: &mut Member, stage: Stage, intent: &Intent) {
    let live = member.rows.get(&intent.row).filter(|entry| entry.is_live());
    let entry = RowRecord {
        before: intent.before,
        first_step: live.map_or(stage.step(), |entry| entry.first_step),
        last_step: stage.step(),
        want: intent.to,
        from: Some(intent.from),
        mute_agent: intent.mute_agent,
        lifecycle: match stage {
            Stage::Do(_) => RowLifecycle::Live,
            Stage::Undo(_) => RowLifecycle::Restoring,
        },
    };
    member.rows.insert(intent.row.clone(), entry);
}

/// Turns a row that was on its way back into a hold, still to be read back.
fn hold_again(entry: &mut RowRecord) {
    let held = entry.from.unwrap_or(entry.want);
    (entry.want, entry.from, entry.lifecycle) = (held, Some(held), RowLifecycle::Live);
}
