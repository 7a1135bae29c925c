//! The engine's one outlet: a stream of updates, which the views fold. Nothing here waits, so no
//! view can slow a repair.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::model::{
    Admin, ChangeId, Clock, EntryId, Event, Node, NodeName, Notice, Observation, Record, Role, RowId, Title,
    Values, Zone,
};

/// Something that has happened, or a new fact about what is going on.
pub enum Update {
    Notice(Box<Notice>),
    Node { name: NodeName, zone: Zone, role: Role, news: NodeNews },
    Run(RunNews),
}

pub enum NodeNews {
    Doing(Activity),
    /// It has answered, and nothing is new.
    Answered(Timestamp),
    Observed(Observation, Timestamp),
    Wanted(ChangeId, Wanted),
    NothingWanted,
    Alarm(Option<String>),
    /// It was only read in passing.
    NotInvolved,
}

/// What one change wants of a node.
pub struct Wanted {
    pub states: Vec<(RowId, Admin)>,
    pub weights: Vec<(RowId, u32)>,
    pub entries: Vec<(EntryId, Values)>,
    pub shut_down: bool,
}

pub enum RunNews {
    Title(String),
    /// A run has taken the change, and is about these nodes only.
    Took {
        change: ChangeId,
        expires: Option<Timestamp>,
        nodes: BTreeSet<NodeName>,
    },
    /// Waves begun, and waves in all.
    Wave(Option<(usize, usize)>),
    Interval(Duration),
    NextWaveAt(Option<Timestamp>),
    GivingUpAt(Option<Timestamp>),
    Until(Option<Timestamp>),
    Gate(GateState),
    Paused(bool),
    /// Batches done, and batches in all.
    Batches(usize, usize),
    /// A runbook's steps, and how many of them are done.
    Steps(Vec<Title>, usize),
    Watching,
    /// The least share of a limit that is free among what stands in for the holds.
    Headroom(Option<f64>),
    /// With their deadlines.
    OpenChanges(BTreeMap<ChangeId, Option<Timestamp>>),
    StoppedWatching(ChangeId),
    StoreError(Option<String>),
}

/// What the run is doing with a node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Activity {
    /// Not part of a rollout: only held or looked at.
    Watched,
    Waiting,
    Working(String),
    Done,
    Failed(String),
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum GateState {
    #[default]
    Idle,
    Checking,
    Passed,
    Failing(String),
}

pub type Updates = UnboundedReceiverStream<Update>;

pub struct EventSink {
    pub clock: Clock,
    updates: mpsc::UnboundedSender<Update>,
}

impl EventSink {
    pub fn new(clock: Clock) -> (Self, Updates) {
        let (updates, received) = mpsc::unbounded_channel();
        (Self { clock, updates }, Updates::new(received))
    }

    /// The engine goes on when nobody listens.
    fn send(&self, update: Update) {
        let _ = self.updates.send(update);
    }

    pub fn run(&self, news: RunNews) {
        self.send(Update::Run(news));
    }

    pub fn node(&self, node: &Node, news: NodeNews) {
        let (name, zone, role) = (node.name.clone(), node.zone.clone(), node.role.clone());
        self.send(Update::Node { name, zone, role, news });
    }

    pub fn publish(&self, change: Option<&ChangeId>, record: Record) {
        self.send(Update::Notice(Notice { change: change.cloned(), record }.into()));
    }

    /// Shows an event without recording it.
    pub fn show(&self, event: Event) {
        self.publish(None, Record { at: self.clock.now(), event });
    }

    pub fn progress(&self, node: Option<&NodeName>, text: impl Into<String>) {
        self.show(Event::Progress { node: node.cloned(), text: text.into() });
    }

    pub fn alarm(&self, node: Option<&NodeName>, text: impl Into<String>) {
        self.show(Event::Alarm { node: node.cloned(), text: text.into() });
    }
}
