//! What is desired of a node as a whole, beyond its rows: config management paused or not, HAProxy
//! stopped or serving, no sessions. A goal is asked for its next action again and again, and the
//! reconciler carries each out. Every action is safe to repeat, so after a crash a goal simply
//! starts from the top.

mod drain;
mod pause;
mod reboot;
mod serve;
mod stop;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{
    idle::{OldWorkers, Sessions},
    reboot::Exposed,
};
use crate::{
    change::{Change, Member},
    model::{
        Config, Hook, Hooks, Milestone, Observation, Period, ProcessList, Processes, ProxyName, RowId,
        Snapshot, text,
    },
};

pub use drain::Drained;
pub use pause::{ConfigPaused, ConfigResumed};
pub use reboot::SafeToReboot;
pub use serve::{Serving, Unfit};
pub use stop::{StillThere, Stopped};

pub trait Goal: Send {
    /// Whether the backends that the change touches are all that it needs to see.
    const ONLY_ABOUT_ITS_ROWS: bool = false;

    fn next(&mut self, facts: &Facts) -> Result<Action, Blocked>;
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Record(Milestone),
    /// Runs the hook, if the inventory has it.
    Run(Hook),
    /// Ends the rows' sessions, on old workers too.
    CutSessions(BTreeSet<RowId>),
    /// Has the servers rise again whose passes may be from a dump.
    CheckAfresh,
    Note(Remark),
    /// Waits until no write that was given up can land.
    RuleOutDoubt,
    /// Looks again soon.
    Wait(Awaited),
    Done,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Blocked {
    Needs(Probe),
    Failed(Obstacle),
}

/// A look at the node or the fleet. What it finds holds until the next action.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Probe {
    /// The current worker, once all that is wanted of its rows and frontends is in place.
    Worker,
    /// The same, with nothing written and no connection kept that would keep a worker alive.
    WorkerInPassing,
    OldWorkers,
    Processes,
    Master,
    Config,
    OtherChanges,
    /// No other change records anything until the action that follows is on record.
    OtherChangesExclusively,
    ConfigIsPaused,
}

#[derive(Debug, Default)]
pub struct Seen {
    pub worker: Option<Observation>,
    pub old_workers: Option<OldWorkers>,
    pub processes: Option<Result<ProcessList, String>>,
    /// The inner `None` if there is no master socket, or nothing listens on it.
    pub master: Option<Option<Processes>>,
    /// The inner `None` if it cannot be read.
    pub config: Option<Option<Arc<Config>>>,
    pub others: Option<Vec<Arc<Change>>>,
    pub config_is_paused: Option<bool>,
}

pub struct Facts<'a> {
    pub member: &'a Member,
    pub hooks: &'a Hooks,
    pub seen: &'a Seen,
    /// The time since the goal was taken up.
    pub now: Duration,
}

fn known<T>(fact: &Option<T>, probe: Probe) -> Result<&T, Blocked> {
    fact.as_ref().ok_or(Blocked::Needs(probe))
}

impl Facts<'_> {
    fn worker(&self) -> Result<&Observation, Blocked> {
        known(&self.seen.worker, Probe::Worker)
    }

    /// `None` if HAProxy is stopped. A node that cannot be seen fails the goal.
    fn running(&self) -> Result<Option<&Snapshot>, Blocked> {
        match self.worker()? {
            Observation::Up(snapshot) => Ok(Some(snapshot)),
            Observation::Stopped(_) => Ok(None),
            Observation::Unknown(why) => Err(Obstacle::Unseen(why.clone()).into()),
        }
    }

    /// The node as each open change has it.
    fn in_every_change(&self) -> Result<Vec<&Member>, Blocked> {
        let others = known(&self.seen.others, Probe::OtherChanges)?;
        let theirs = others.iter().filter_map(|other| other.members.get(&self.member.node.name));
        Ok(theirs.chain([self.member]).collect())
    }

    /// A hook that undoes what another did must still be there.
    fn require(&self, hook: Hook) -> Result<(), Blocked> {
        if self.hooks.has(hook) { Ok(()) } else { Err(Obstacle::HookGone(hook).into()) }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Awaited {
    #[error("draining: {0}")]
    Idleness(Sessions),
    #[error("draining: unseen")]
    Sight,
    #[error("confirming the stop")]
    Stop,
    #[error("awaiting checks")]
    Checks,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("not idle after {limit}: {sessions}")]
pub struct NotIdle {
    pub limit: Period,
    pub sessions: Sessions,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Remark {
    #[error("{0}")]
    NotIdle(NotIdle),
    #[error("{0}; cutting them")]
    Cutting(NotIdle),
    #[error("{0}; stopping anyway")]
    StoppingAnyway(NotIdle),
    #[error("ps does not show HAProxy (pid {0}), so only its sockets can confirm the stop")]
    Invisible(u32),
}

/// Why a goal cannot be reached.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error("{0}")]
    Unseen(String),
    #[error("the {0} hook failed: the inventory no longer has it")]
    HookGone(Hook),
    #[error("pause_config has run, but config_is_paused says that config management is not paused")]
    NotPaused,
    #[error("resume_config has run, but config_is_paused says that config management is still paused")]
    StillPaused,
    #[error("{0}")]
    NotIdle(NotIdle),
    #[error("sessions were cut, but the rows are {0}")]
    BusyAfterCut(NotIdle),
    #[error("left running and out of rotation: {0}")]
    LeftRunning(NotIdle),
    #[error("left running and out of rotation: a stop could not be confirmed, as ps fails: {0}")]
    NoProcessList(String),
    #[error("{0}; --allow reboot-leak overrides")]
    WouldLeak(Exposed),
    #[error("the stop is not confirmed: {0}")]
    StopUnconfirmed(StillThere),
    #[error("HAProxy stopped, and something started it again")]
    Restarted,
    #[error("left running: a new worker has started since the node was found idle")]
    Replaced,
    #[error("left out of rotation: {0}")]
    Unfit(Unfit),
    #[error("unfit to serve: {0}")]
    UnfitInRotation(Unfit),
    #[error("HAProxy cannot enable {} again; its log has the cause", text::join(.0, ", "))]
    CannotReopen(Vec<ProxyName>),
}

impl From<Obstacle> for Blocked {
    fn from(obstacle: Obstacle) -> Self {
        Self::Failed(obstacle)
    }
}
