//! Everything that can be wrong with a node.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use crate::model::NodeName;
use crate::model::Strays;
use crate::{
    change::Phase,
    decide::{idle::Sessions, shares::Unsteerable},
    model::{Admin, ChangeId, EntryId, OddRow, RowId, StepNo, Value, Values, text},
};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    #[error("unknown: {0}")]
    Unknown(String),
    #[error("unknown: its list is old or incomplete, so others may be serving")]
    Unlisted,
    #[error("unknown: an earlier write may still land")]
    InDoubt,
    #[error("{0}")]
    Failed(String),
    #[error("step {0} has not reached it")]
    NotReached(StepNo),
    #[error("step {0} has not finished on it")]
    Unfinished(StepNo),
    #[error("not restored yet")]
    NotRestored,
    #[error("still shut down")]
    StillShutDown,
    #[error("its stop was never confirmed")]
    StopUnconfirmed,
    #[error("HAProxy is running, but the change wants it stopped")]
    Running,
    #[error("config management is not paused any more; `resume` pauses it again")]
    PauseLifted,
    #[error("{row} is {}, not {}", is.label(), wanted.label())]
    Differs { row: RowId, is: Admin, wanted: Admin },
    #[error("{row} is {is}, not {wanted}: somebody else changed it, or the config did")]
    Left { row: RowId, is: Value, wanted: Value },
    #[error("ready has no effect on {row}: it tracks {tracked}, which is {}", is.label())]
    Tracks { row: RowId, tracked: RowId, is: Admin },
    #[error("{row} has weight {is}, not {wanted}")]
    Weighs { row: RowId, is: u32, wanted: u32 },
    #[error("that weight would do nothing for {row}: {why}")]
    Weightless { row: RowId, why: &'static str },
    #[error(
        "{0} is in MAINT and still gets requests, as with `option persist` or `force-persist`; --allow persistent-clients accepts that"
    )]
    Persists(RowId),
    #[error("the stick table of its backend keeps every client on {0}, which only `maint` moves")]
    EveryoneSticks(RowId),
    #[error("an old worker still sends requests to {0}")]
    OldWorkerServes(RowId),
    #[error(
        "an old worker has idle clients, whose next request it may send to {0}; --allow persistent-clients accepts that"
    )]
    OldClients(RowId),
    #[error("a `use-server` rule still sends requests to {0}, which only `maint` stops")]
    Named(RowId),
    #[error("a pin keeps {row} at its old port, and the config has {port}")]
    OldPort { row: RowId, port: u16 },
    #[error(
        "it is the same HAProxy process as {0}; list it once, and under the name that its open changes know"
    )]
    SameProcess(NodeName),
    #[error(
        "it is one of {0} processes (nbproc), each with states of its own; list a socket of each as a node, and select them all"
    )]
    OneOfSeveral(u32),
    #[error("a second HAProxy runs with the same config or socket, and may take requests ({0})")]
    Strays(Strays),
    #[error("a run of {0} is returning the rows, and has not seen the evacuation; end that run")]
    BeingReturned(ChangeId),
    #[error("{row} has been evacuated by {by}, and stays out")]
    Evacuated { row: RowId, by: ChangeId },
    #[error(transparent)]
    Unsteered(Unsteerable),
    #[error("{entry} is {}, not {}", entry.shown(is), entry.shown(wanted))]
    EntryDiffers { entry: EntryId, is: Values, wanted: Values },
    #[error("{0} is never looked at, since {1:?} comes first and matches it")]
    Shadowed(EntryId, String),
    #[error("the pins in {0} are not as the change wants them, so a reload would undo it")]
    Unpinned(String),
    #[error("the roll is not over")]
    Rolling,
    #[error("the runbook's {0} is not done")]
    Unplayed(String),
    #[error(
        "{row} was set to {is} by hand, and the runbook has asked for {asked}; set it to that again, or restore"
    )]
    Undercut { row: RowId, is: Value, asked: Value },
    #[error("{0} never got the command: its server's name changed during the roll")]
    Missed(IpAddr),
    #[error("unknown: a reload is still under way")]
    Reloading,
    #[error("the agent check of {0} is on")]
    AgentOn(RowId),
    #[error("the agent check of {0} is still off")]
    AgentOff(RowId),
    #[error("{0} is held, but is another machine by now")]
    OtherMachine(RowId),
    #[error("{0} is new and not held")]
    New(RowId),
    #[error("the machine of {row}, {address}, now serves as {serves_as}, which is not held")]
    Moved { row: RowId, address: SocketAddr, serves_as: RowId },
    #[error("{:?} is selected but cannot be addressed: {}", .0.to_string(), .0.why)]
    Odd(OddRow),
    #[error(
        "pins of {change} that no journal accounts for will hold {} at the next reload; unless another state folder has it open, `hafleet unpin {change}` removes them",
        text::some_of(rows, 3)
    )]
    Orphans { change: ChangeId, rows: BTreeSet<RowId> },
    #[error("in use again: {0}")]
    InUse(Sessions),
    #[error("the change is {0}, and not holding")]
    NotHolding(Phase),
    #[error("step {0} was undone by a restore and is NOT held")]
    Undone(StepNo),
    #[error("it has been released, so the steps before that hold nothing on it")]
    LetGo,
    #[error("{0} takes new requests")]
    Serves(RowId),
    #[error("{row}: {sessions}")]
    HasSessions { row: RowId, sessions: Sessions },
}

impl Problem {
    pub fn rows(&self) -> Vec<&RowId> {
        match self {
            Self::Weighs { row, .. }
            | Self::Weightless { row, .. }
            | Self::Persists(row)
            | Self::EveryoneSticks(row)
            | Self::OldWorkerServes(row)
            | Self::OldClients(row)
            | Self::Named(row)
            | Self::OldPort { row, .. }
            | Self::Differs { row, .. }
            | Self::Left { row, .. }
            | Self::Tracks { row, .. }
            | Self::Moved { row, .. }
            | Self::HasSessions { row, .. }
            | Self::AgentOn(row)
            | Self::AgentOff(row)
            | Self::New(row)
            | Self::OtherMachine(row)
            | Self::Serves(row) => vec![row],
            Self::Orphans { rows, .. } => rows.iter().collect(),
            _ => Vec::new(),
        }
    }

    /// Work that is still to be done, as opposed to work that has come undone.
    pub fn is_outstanding(&self) -> bool {
        matches!(
            self,
            Self::NotReached(_)
                | Self::Unfinished(_)
                | Self::NotRestored
                | Self::StillShutDown
                | Self::StopUnconfirmed
        )
    }

    /// A restore can do nothing more about it, and closes the change all the same.
    pub fn is_beyond_restore(&self) -> bool {
        matches!(
            self,
            Self::Missed(_)
                | Self::EntryDiffers { .. }
                | Self::Weighs { .. }
                | Self::Differs { .. }
                | Self::Left { .. }
                | Self::Tracks { .. }
        )
    }
}
