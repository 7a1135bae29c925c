//! What happened, as the nodes, the store and the operators saw it.

use super::haproxy::Origin;
use crate::model::{Event, NodeName, Part, ProxyName, RunEnd, Step, StepState, Target};
use std::{fmt, time::Duration};

use super::{
    command::Command,
    fault::Fault,
    haproxy::{RowState, RowWrite},
    scenario::NodeId,
};
use crate::model::{ChangeId, Hook, RowId};

/// A simulated hafleet process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pid(pub u32);

/// Journal records that say which requests were taken on, and when a run made up its mind. What
/// the journal says of the fleet is never used.
#[derive(Debug, Clone)]
pub enum Mark {
    Step(Box<Step>),
    Restore(Option<Part>),
    Wave,
    /// A stage is over on one node.
    Done,
    BatchDone,
    BatchFailed,
    GivenUp,
    /// The roll of the undo command begins.
    Undoes,
    Forgotten(NodeName),
    Runbook,
    RunbookStep(usize, StepState),
    /// The command of the runbook's step in hand has succeeded.
    ScriptSucceeded,
    Ended,
    Closed,
}

impl Mark {
    pub fn of(event: Event) -> Option<Self> {
        Some(match event {
            Event::Step { step } => Self::Step(step),
            Event::Restore { part, .. } => Self::Restore(part),
            Event::Wave { .. } => Self::Wave,
            Event::Done { .. } | Event::Failed { .. } => Self::Done,
            Event::BatchDone { .. } => Self::BatchDone,
            Event::BatchFailed { .. } => Self::BatchFailed,
            Event::GivenUp { .. } => Self::GivenUp,
            Event::Job { job } if job.undoes => Self::Undoes,
            Event::Forgotten { node, .. } => Self::Forgotten(node),
            Event::Ended(_) => Self::Ended,
            Event::Runbook { .. } => Self::Runbook,
            Event::RunbookStep { number, state, .. } => Self::RunbookStep(number, state),
            Event::RunEnded { target: Target::Step { .. }, end: RunEnd::Succeeded, .. } => {
                Self::ScriptSucceeded
            }
            Event::Closed { .. } | Event::Restored { .. } => Self::Closed,
            _ => return None,
        })
    }
}

/// What a command is run for.
#[derive(Debug, Clone, PartialEq)]
pub enum Subject {
    /// The server's name, and the address that the command was given.
    Machine(String, Option<Origin>),
    Node(NodeId),
    /// A runbook's step, by its name.
    Step(String),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Machine(name, _) | Self::Step(name) => name.fmt(f),
            Self::Node(node) => node.fmt(f),
        }
    }
}

/// Something that a run did to a node.
#[derive(Debug, Clone, PartialEq)]
pub enum Deed {
    Row {
        row: RowId,
        write: RowWrite,
        before: RowState,
        after: RowState,
        /// The backends that had a usable server before it, and have none now.
        emptied: Vec<ProxyName>,
        sent: Duration,
        /// The next command, which has arrived with it, makes the row READY.
        in_passing: bool,
    },
    Frontend {
        name: String,
        enabled: bool,
    },
    Hook(Hook),
    /// The lines of the map or the ACL.
    Table {
        table: usize,
        in_file: bool,
        before: Vec<(String, String)>,
        after: Vec<(String, String)>,
    },
    /// The pins in the state file, before and after.
    Pins {
        before: Vec<(ChangeId, RowId)>,
        after: Vec<(ChangeId, RowId)>,
    },
}

#[derive(Debug, Clone)]
pub enum Happening {
    Fault(Fault),
    Began(Pid, Command),
    /// With no exit code, it crashed.
    Ended {
        run: Pid,
        exit: Option<u8>,
        printed: String,
    },
    Recorded(Pid, ChangeId, Mark),
    Gate {
        run: Pid,
        passed: bool,
    },
    Did(Pid, NodeId, Deed),
    CommandBegan(Pid, Subject),
    CommandEnded {
        run: Pid,
        subject: Subject,
        failed: bool,
    },
    /// A colleague or an agent has changed a row.
    Moved {
        node: NodeId,
        row: RowId,
        to: RowState,
        by_agent: bool,
    },
    WorkerStarted {
        node: NodeId,
        by: Option<Pid>,
        read_its_files: Duration,
    },
    Stopped {
        node: NodeId,
        by: Option<Pid>,
    },
    FaultsEnded,
    /// The watcher has had its time to repair what the faults left.
    WatcherHadTime,
    /// Restores of the change have been tried, with nothing going wrong, and it is still open.
    Stuck(ChangeId),
    /// Every change has been restored or released, and no write is on its way.
    Over,
}

impl fmt::Display for Pid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "run {}", self.0)
    }
}

impl fmt::Display for Happening {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whose = |by: &Option<Pid>| by.map_or(String::new(), |run| format!(" by {run}"));
        match self {
            Self::Fault(fault) => {
                write!(f, "fault: {}", serde_json::to_string(fault).map_err(|_| fmt::Error)?)
            }
            Self::Began(run, command) => {
                write!(f, "{run}: hafleet {}", command.line())?;
                command
                    .runbook()
                    .lines()
                    .skip(3)
                    .step_by(3)
                    .try_for_each(|step| write!(f, "\n          > {step}"))
            }
            Self::Ended { run, exit: None, .. } => write!(f, "{run} is dead"),
            Self::Ended { run, exit: Some(exit), printed } => {
                write!(f, "{run} exits {exit}")?;
                printed.lines().try_for_each(|line| write!(f, "\n          | {line}"))
            }
            Self::CommandBegan(run, subject) => write!(f, "{run} begins its command for {subject:?}"),
            Self::CommandEnded { run, subject, failed } => {
                write!(f, "the command of {run} for {subject} {}", if *failed { "fails" } else { "succeeds" })
            }
            Self::Recorded(run, change, Mark::Step(step)) => {
                write!(f, "{run} records step {} in {change}: {step}", step.number)
            }
            Self::Recorded(run, change, mark) => write!(f, "{run} records {mark:?} in {change}"),
            Self::Gate { run, passed } => {
                write!(f, "{run}: the gate {}", if *passed { "passes" } else { "fails" })
            }
            Self::Did(run, node, Deed::Row { row, write, .. }) => {
                write!(f, "{run} on {node}: {row} {write:?}")
            }
            Self::Did(run, node, Deed::Pins { after, .. }) => {
                write!(f, "{run} on {node}: the pins are")?;
                after.iter().try_for_each(|(change, row)| write!(f, " {change}:{row}"))
            }
            Self::Did(run, node, deed) => write!(f, "{run} on {node}: {deed:?}"),
            Self::Moved { node, row, to, by_agent } => {
                write!(
                    f,
                    "{node}: {} makes {row} {to:?}",
                    if *by_agent { "its agent" } else { "a colleague" }
                )
            }
            Self::WorkerStarted { node, by, .. } => write!(f, "{node}: a worker is started{}", whose(by)),
            Self::Stopped { node, by } => write!(f, "{node}: HAProxy is stopped{}", whose(by)),
            Self::FaultsEnded => write!(f, "faults have ended"),
            Self::WatcherHadTime => write!(f, "the watcher has had its time"),
            Self::Stuck(change) => write!(f, "{change} is still open"),
            Self::Over => write!(f, "all is over"),
        }
    }
}
