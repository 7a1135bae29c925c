//! What a change wants of one node.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::{Entries, Hold, Holds, hold::Lifecycle};
use crate::model::{
    Doubt, Field, Milestone, Node, ProxyName, RowId, RowSettings, RuntimeState, Step, StepNo, Worker,
};

/// A node that a shutdown step has begun to take out.
#[derive(Debug, Clone)]
pub struct Outage {
    pub step: StepNo,
    /// Otherwise it leaves the rotation by disabling `frontends`.
    pub by_hook: bool,
    pub frontends: Vec<ProxyName>,
    /// Those that cannot be enabled again. They are left alone, and only a new process has them open.
    pub stuck_frontends: Vec<ProxyName>,
    /// Backends that must have a usable server again before the node returns.
    pub serving: Vec<ProxyName>,
    /// What the stop loses, and the return puts back.
    pub runtime: BTreeMap<RowId, RuntimeState>,
    /// Once a stop has been begun.
    pub stop: Option<Stop>,
    pub state: OutageState,
    /// It was found running after its stop, and the next stop is not confirmed yet.
    pub stopping_again: bool,
    /// The `disable_at_boot` hook may have run.
    pub disabled_at_boot: bool,
}

#[derive(Debug, Clone)]
pub struct Stop {
    /// The processes that it has to end.
    pub pids: Vec<u32>,
    /// The worker that `runtime` was read from.
    pub worker: Option<Worker>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OutageState {
    Leaving,
    /// The stop has been confirmed at least once.
    Stopped,
    /// A restore has begun to bring the node back.
    Returning,
    /// It has been found fit, and may be in rotation again.
    Joining,
}

impl Outage {
    /// Otherwise the node serves on under a roll's command.
    pub fn has_left(&self) -> bool {
        self.by_hook
            || !self.frontends.is_empty()
            || !self.stuck_frontends.is_empty()
            || self.state == OutageState::Stopped
    }

    pub fn is_ending(&self) -> bool {
        matches!(self.state, OutageState::Returning | OutageState::Joining)
    }
}

#[derive(Debug, Clone)]
pub struct Member {
    pub node: Node,
    pub holds: Holds,
    pub entries: Entries,
    /// Every state file that may have pins of the change, whatever the inventory says by now.
    pub state_files: BTreeSet<String>,
    /// The worker on which the holds were last confirmed, and when.
    pub worker: Option<(Worker, Timestamp)>,
    pub reloads: usize,
    /// The step that paused config management, if this change did.
    pub config_paused: Option<StepNo>,
    pub outage: Option<Outage>,
    /// The change has had the node out, and has put it back in rotation.
    pub returned: bool,
    /// With the time at which it last grew.
    pub doubt: Option<(Doubt, Timestamp)>,
}

impl Member {
    pub(super) fn new(node: &Node) -> Self {
        Self {
            node: node.clone(),
            holds: Holds::default(),
            entries: Entries::default(),
            returned: false,
            state_files: BTreeSet::new(),
            worker: None,
            reloads: 0,
            config_paused: None,
            outage: None,
            doubt: None,
        }
    }

    pub fn holds(&self) -> bool {
        self.outage.is_some() || self.holds.all().any(Hold::is_held) || self.entries.live().next().is_some()
    }

    /// Where each state, weight and entry stands that a step has set.
    pub fn standings(&self) -> impl Iterator<Item = Hold<(), ()>> {
        let rows = self.holds.set_by_steps().map(|(_, hold)| hold.standing());
        rows.chain(self.entries.0.values().map(Hold::standing))
    }

    /// Whether the change has ever taken charge of a row's state or weight.
    pub fn has_rows(&self) -> bool {
        !self.holds.is_empty()
    }

    pub fn is_ramping(&self, step: StepNo) -> bool {
        self.holds.of(Field::Ramp).values().any(|ramp| ramp.owner == step)
    }

    pub fn is_stopped(&self) -> bool {
        self.outage.as_ref().is_some_and(|outage| outage.state == OutageState::Stopped)
    }

    /// Whether the change is bringing the node back from an outage.
    pub fn is_coming_back(&self) -> bool {
        self.outage.as_ref().is_some_and(Outage::is_ending)
    }

    /// Rows that are somebody else's now may still have our pins, or their agents off.
    pub fn has_left_rows(&self) -> bool {
        self.holds.all().any(|hold| hold.lifecycle == Lifecycle::Left)
            || self.entries.0.values().any(|hold| hold.lifecycle == Lifecycle::Left)
    }

    pub fn may_have_pins(&self) -> bool {
        self.has_rows() && !self.state_files.is_empty()
    }

    /// Whether the change has ever begun to do anything to the node.
    pub fn is_touched(&self) -> bool {
        self.has_rows()
            || !self.entries.0.is_empty()
            || self.returned
            || self.outage.is_some()
            || self.config_paused.is_some()
            || self.doubt.is_some()
    }

    /// The rows that are out of service by the word of `step`.
    pub fn held_by(&self, step: StepNo) -> BTreeSet<RowId> {
        let held = self
            .holds
            .states()
            .iter()
            .filter(|(_, hold)| hold.last_step == step && hold.is_out() && !hold.is_leaving());
        held.map(|(id, _)| id.clone()).collect()
    }

    /// The same, and those of its rows that a later step keeps out.
    pub fn out_since(&self, step: &Step) -> BTreeSet<RowId> {
        let kept_out = self.holds.states().iter().filter(|(id, hold)| {
            hold.last_step > step.number
                && hold.is_out()
                && !hold.is_leaving()
                && step.selects(&self.node.name, id, hold.before.address)
        });
        kept_out.map(|(id, _)| id.clone()).chain(self.held_by(step.number)).collect()
    }

    /// The steps that a restore has to undo on this node.
    pub fn owed(&self) -> BTreeSet<StepNo> {
        let live = self.holds.all().filter(|hold| hold.is_live() && hold.field() != Field::Agent);
        live.map(|hold| hold.owner)
            .chain(self.entries.live().map(|(_, hold)| hold.owner))
            .chain(self.config_paused)
            .chain(self.outage.as_ref().map(|outage| outage.step))
            .collect()
    }

    pub(super) fn define(&mut self, node: &Node) {
        if !self.has_rows() {
            self.state_files.clear();
        }
        self.state_files.extend(node.state_file.clone());
        self.node = node.clone();
    }

    pub(super) fn add_doubt(&mut self, new: &Doubt, at: Timestamp) {
        let (doubt, since) = self.doubt.get_or_insert_default();
        // Commands for an earlier worker are refused by now, so only the latest counts.
        doubt.socket = new.socket.or(doubt.socket);
        doubt.commands.retain(|run| !new.commands.contains(run));
        doubt.commands.extend(new.commands.iter().cloned());
        *since = at;
    }

    pub(super) fn pass(&mut self, step: StepNo, milestone: &Milestone) {
        match (milestone, &mut self.outage) {
            (Milestone::PausingConfig, _) => self.config_paused = self.config_paused.or(Some(step)),
            (Milestone::ConfigResumed | Milestone::ConfigLeftPaused, _) => self.config_paused = None,
            (Milestone::ConfigFoundPaused | Milestone::FoundRunning, _) => {}
            (Milestone::Leaving { by_hook, frontends, serving, parked, .. }, None) => {
                let parked = parked.iter().map(|(row, admin)| {
                    let settings = RowSettings { admin: Some(*admin), ..RowSettings::default() };
                    (row.clone(), RuntimeState { settings, ..RuntimeState::default() })
                });
                self.outage = Some(Outage {
                    step,
                    by_hook: *by_hook,
                    frontends: frontends.clone(),
                    stuck_frontends: Vec::new(),
                    serving: serving.clone(),
                    runtime: parked.collect(),
                    stop: None,
                    state: OutageState::Leaving,
                    stopping_again: false,
                    disabled_at_boot: false,
                });
            }
            (Milestone::Leaving { by_hook, frontends, .. }, Some(outage)) => {
                if !outage.has_left() {
                    (outage.by_hook, outage.frontends) = (*by_hook, frontends.clone());
                }
                outage.state = OutageState::Leaving;
            }
            (Milestone::Stopping { pids, worker, runtime }, Some(outage)) => {
                outage.stopping_again = outage.state == OutageState::Stopped;
                let read_from =
                    outage.stop.take().filter(|_| runtime.is_none()).map_or(*worker, |stop| stop.worker);
                outage.stop = Some(Stop { pids: pids.clone(), worker: read_from });
                runtime.iter().for_each(|runtime| outage.runtime = runtime.clone());
            }
            (Milestone::DisablingAtBoot, Some(outage)) => outage.disabled_at_boot = true,
            (Milestone::Stopped, Some(outage)) => {
                (outage.state, outage.stopping_again) = (OutageState::Stopped, false)
            }
            (Milestone::Starting, Some(outage)) => {
                // It was found stopped, by no stop of ours, so only what it had on leaving is known.
                if outage.state == OutageState::Stopped {
                    outage.stop.get_or_insert(Stop { pids: Vec::new(), worker: None });
                }
                outage.state = OutageState::Returning;
            }
            (Milestone::Joining, Some(outage)) => outage.state = OutageState::Joining,
            (Milestone::CannotReopen { frontends }, Some(outage)) => outage
                .stuck_frontends
                .extend(outage.frontends.extract_if(.., |name| frontends.contains(name))),
            (Milestone::InRotation, outage) => (*outage, self.returned) = (None, true),
            (
                Milestone::Stopping { .. }
                | Milestone::DisablingAtBoot
                | Milestone::Stopped
                | Milestone::Starting
                | Milestone::Joining
                | Milestone::CannotReopen { .. },
                None,
            ) => {}
        }
    }
}
