//! A change, folded from its journal: what it wants of every node and row right now.

pub mod claims;
mod entries;
mod fold;
mod history;
mod hold;
mod job;
mod member;
mod restore;
mod rolled;
mod runbook;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
};

use jiff::Timestamp;

use crate::model::Guard;
use crate::model::{
    ChangeId, Closure, Field, FleetName, Holder, Load, Node, NodeName, Options, Part, ProxyName, Role, RowId,
    Stage, Step, StepKind, StepNo, Zone, keyword, text,
};

pub use entries::{Entries, EntryHold};
pub use hold::{Hold, Holds, Lifecycle};
pub use job::{JobProgress, Run};
pub use member::{Member, Outage, OutageState, Stop};
pub use rolled::Rolled;
pub use runbook::RunbookProgress;

#[derive(Debug, Clone)]
pub struct StepProgress {
    pub step: Arc<Step>,
    pub at: Timestamp,
    /// Nodes that the rollout has yet to finish.
    pub pending: BTreeSet<NodeName>,
    /// Nodes whose wave has come, and newcomers.
    pub reached: BTreeSet<NodeName>,
    /// Nodes that were let go, and are no newcomers to this step.
    pub forgotten: BTreeSet<NodeName>,
    /// Those of them that `release --node` has let go.
    pub released: BTreeSet<NodeName>,
    /// A restore has returned all of its nodes that have this zone and role. Their successors are no newcomers either.
    pub restored_in: BTreeSet<(Zone, Role)>,
    /// A restore or release has ended the step, so it reaches no more nodes or rows.
    pub ended: bool,
    /// It has been undone by itself, and asks for nothing any more.
    pub turned_back: bool,
}

impl StepProgress {
    fn forget(&mut self, node: &NodeName) {
        self.pending.remove(node);
        self.reached.remove(node);
        self.forgotten.insert(node.clone());
    }

    pub fn includes(&self, node: &NodeName) -> bool {
        self.pending.contains(node) || self.reached.contains(node)
    }
}

keyword!(Phase {
    Unfinished = "unfinished",
    Holding = "holding",
    Restoring = "restoring",
    Idle = "idle",
    Restored = "restored",
    Released = "released",
});

#[derive(Debug, Clone)]
pub struct Change {
    pub id: ChangeId,
    pub fleet: FleetName,
    /// In order. A later volume leaves out those that no longer matter, but never the last.
    pub steps: Vec<StepProgress>,
    pub members: BTreeMap<NodeName, Member>,
    /// The options of a restore that has begun and not ended.
    pub restoring: Option<Options>,
    /// A restore of a part, which goes before that.
    pub part: Option<(Part, Options)>,
    /// The steps that the latest restores have undone, until they are repeated.
    pub to_reapply: BTreeSet<StepNo>,
    pub job: Option<JobProgress>,
    /// The latest roll, until a step that is not its own.
    pub rolled: Option<Rolled>,
    /// The latest step was a job's.
    pub was_a_job: bool,
    /// One that was given up stays until the next new step.
    pub runbook: Option<RunbookProgress>,
    /// The checksums of the saved plans that have been applied.
    pub plans: BTreeSet<String>,
    /// A runbook may go on after this, so `is_closed` tells whether the change is over.
    pub closed: Option<Closure>,
    /// Each moved backend's load before the current rollout or restore moved it.
    pub load_before: BTreeMap<NodeName, BTreeMap<ProxyName, Load>>,
    pub verified: Option<Timestamp>,
    /// Counts the commands given and the nodes gained, so that a plan can tell that it is out of date.
    pub revision: usize,
    /// The writer that has taken the change and not let go.
    pub writer: Option<Holder>,
    /// Earlier writers that died or were displaced, perhaps in the middle of a write.
    pub cut_short: Vec<Holder>,
}

impl Change {
    pub fn new(id: ChangeId, fleet: FleetName) -> Self {
        Self {
            id,
            fleet,
            steps: Vec::new(),
            members: BTreeMap::new(),
            restoring: None,
            part: None,
            job: None,
            rolled: None,
            was_a_job: false,
            to_reapply: BTreeSet::new(),
            runbook: None,
            plans: BTreeSet::new(),
            closed: None,
            load_before: BTreeMap::new(),
            verified: None,
            revision: 0,
            writer: None,
            cut_short: Vec::new(),
        }
    }

    fn place_of(&self, number: StepNo) -> Option<usize> {
        self.steps.binary_search_by_key(&number, |progress| progress.step.number).ok()
    }

    pub fn has_step(&self, number: StepNo) -> bool {
        self.place_of(number).is_some()
    }

    pub fn step(&self, number: StepNo) -> &StepProgress {
        &self.steps[self.place_of(number).expect("a journal that names a missing step is refused as damaged")]
    }

    pub fn last_step(&self) -> StepNo {
        self.steps.last().map_or(StepNo(0), |progress| progress.step.number)
    }

    pub fn next_step(&self) -> StepNo {
        StepNo(self.last_step().0.saturating_add(1))
    }

    /// Steps end all at once, so the live ones are the last.
    pub fn live_steps(&self) -> std::slice::Iter<'_, StepProgress> {
        self.steps[self.steps.partition_point(|progress| progress.ended)..].iter()
    }

    /// The step that decides a row's state or weight: the last live one that selects it.
    pub fn decider(
        &self,
        node: &NodeName,
        row: &RowId,
        field: Field,
        address: Option<SocketAddr>,
    ) -> Option<&StepProgress> {
        self.live_steps().rfind(|it| {
            it.step.field() == Some(field) && it.includes(node) && it.step.selects(node, row, address)
        })
    }

    pub fn holds(&self) -> bool {
        self.members.values().any(Member::holds)
    }

    /// Whether it keeps machines out by their addresses. Just now it may have none of their slots.
    pub fn follows_machines(&self) -> bool {
        let steps = || self.live_steps().map(|it| &it.step);
        self.closed.is_none()
            && !self.id.is_adhoc()
            && steps().any(|it| it.rows.is_by_address())
            && steps().all(|it| it.kind != StepKind::Ready)
    }

    pub fn accepts_persistent_clients(&self, hold: &Hold) -> bool {
        self.step(hold.last_step).step.options.allow.contains(&Guard::PersistentClients)
    }

    /// Whether the stage takes an evacuation to its nodes.
    pub fn evacuates(&self, stage: Stage) -> bool {
        matches!(stage, Stage::Do(step) if self.step(step).step.options.at_once)
    }

    pub fn pauses(&self) -> bool {
        self.members.values().any(|member| member.config_paused.is_some())
    }

    /// The step for which config management has to stay paused on the node, whoever has paused it.
    pub fn needs_pause(&self, member: &Member) -> Option<StepNo> {
        let asks = |number: &StepNo| {
            let step = &self.step(*number).step;
            member.config_paused == Some(*number)
                || step.options.pause_config
                || (step.kind == StepKind::Shutdown && !step.leaves_running())
        };
        let is_returning = self.restore_options().is_some() || self.closed.is_some();
        member.owed().into_iter().find(asks).filter(|_| !is_returning)
    }

    pub fn hook_variables(&self, node: &Node) -> Vec<(String, String)> {
        let variables = [
            ("HAFLEET_NODE", node.name.to_string()),
            ("HAFLEET_CHANGE", self.id.to_string()),
            ("HAFLEET_REASON", self.reason().into()),
            ("HAFLEET_SUDO", node.sudo_prefix().trim().into()),
        ];
        variables.map(|(name, value)| (name.into(), value)).into()
    }

    pub fn phase(&self) -> Phase {
        match self.closed {
            Some(_) if self.runbook().is_some() => Phase::Unfinished,
            Some(Closure::Restored) => Phase::Restored,
            Some(Closure::Released) => Phase::Released,
            None if self.restore_options().is_some() => Phase::Restoring,
            None if self.roll().is_some()
                || self.runbook().is_some_and(|it| it.owes_a_move() || !self.holds())
                || self.live_steps().any(|progress| !progress.pending.is_empty()) =>
            {
                Phase::Unfinished
            }
            None if self.holds() => Phase::Holding,
            None => Phase::Idle,
        }
    }

    pub fn is_open(&self) -> bool {
        self.holds() || matches!(self.phase(), Phase::Unfinished | Phase::Restoring)
    }

    pub fn is_closed(&self) -> bool {
        self.closed.is_some() && self.runbook().is_none()
    }

    /// Whether nothing was ever asked of it.
    pub fn is_blank(&self) -> bool {
        self.steps.is_empty() && self.runbook.is_none() && self.closed.is_none()
    }

    /// The shutdown step that keeps the node stopped, now that no wave of it is still to come.
    pub fn keeps_stopped(&self, node: &NodeName) -> Option<StepNo> {
        let outage = self.members.get(node)?.outage.as_ref();
        let step = self
            .live_steps()
            .rfind(|it| it.step.kind == StepKind::Shutdown && !it.step.leaves_running() && it.includes(node));
        match (outage, step) {
            (Some(outage), _) if outage.state == OutageState::Stopped => Some(outage.step),
            // A newcomer, which follows when the waves are over.
            (_, Some(progress)) if progress.pending.is_empty() => Some(progress.step.number),
            _ => None,
        }
    }

    /// Those of `listed` that a holding step would have selected, had the inventory had them.
    pub fn newcomers<'a>(&self, listed: impl Iterator<Item = &'a Node> + Clone) -> Vec<(StepNo, &'a Node)> {
        let (mut found, mut to_hold) = (Vec::new(), BTreeSet::new());
        for progress in self.live_steps().filter(|it| !it.turned_back) {
            let is_known = |node: &Node| {
                progress.includes(&node.name)
                    || progress.forgotten.contains(&node.name)
                    || progress
                        .restored_in
                        .iter()
                        .any(|(zone, role)| (zone, role) == (&node.zone, &node.role))
            };
            for node in listed.clone().filter(|node| !is_known(node) && progress.step.select.matches(node)) {
                to_hold.extend((progress.step.kind != StepKind::Ready).then_some(&node.name));
                // A `ready` matters to a newcomer only in that it ends an earlier step's claim.
                found.extend(to_hold.contains(&node.name).then_some((progress.step.number, node)));
            }
        }
        found
    }

    /// The nodes that a `release` has taken from a step, and that no later step of the same words has held again.
    pub fn let_go(&self) -> impl Iterator<Item = &NodeName> {
        self.live_steps().filter(|it| !it.turned_back).flat_map(move |earlier| {
            let words =
                |it: &StepProgress| (it.step.kind, text::join(&it.step.rows.0, " "), it.step.entry.clone());
            let is_held_again = move |node: &NodeName| {
                self.live_steps().any(|it| it.includes(node) && words(it) == words(earlier))
            };
            earlier.released.iter().filter(move |node| !is_held_again(node))
        })
    }

    /// Nodes on which a restore that was given up has undone rows that no step holds again.
    pub fn undone(&self) -> impl Iterator<Item = (&NodeName, StepNo)> {
        self.members.keys().filter_map(|name| Some((name, self.undone_on(name)?)))
    }

    pub fn undone_on(&self, name: &NodeName) -> Option<StepNo> {
        let going_back = self.roll().is_some() || self.restore_options().is_some() || self.closed.is_some();
        let member = self.members.get(name).filter(|_| !going_back)?;
        let undone = |(id, hold): &(&RowId, &Hold)| {
            hold.lifecycle == Lifecycle::Restored
                && self.decider(name, id, hold.field(), hold.before.address).is_none()
                && !self.step(hold.last_step).turned_back
        };
        let undone_entry = member.entries.0.iter().find(|(id, hold)| {
            hold.lifecycle == Lifecycle::Restored
                && self.entry_decider(name, id).is_none()
                && !self.step(hold.last_step).turned_back
        });
        member
            .holds
            .set_by_steps()
            .find(undone)
            .map(|(_, it)| it.owner)
            .or(undone_entry.map(|(_, it)| it.owner))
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

    /// The step that began what the change is doing now.
    pub fn first_step(&self) -> Option<&StepProgress> {
        self.live_steps().next().or(self.steps.first())
    }
}
