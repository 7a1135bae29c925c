//! What the operators have asked of each change, and what its runs have promised.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{
    model::{Admin, ChangeId, RowId},
    sim::{
        command::{Command, Verb},
        haproxy::Origin,
        scenario::{NodeId, NodeSpec},
        trace::Pid,
    },
};

pub struct Run {
    pub command: Command,
    pub began: Duration,
    /// The nodes in the inventory then.
    pub listed: BTreeSet<NodeId>,
    /// When its waves last advanced. Its last look at every node has to come after this.
    pub advanced: Duration,
    pub waves_ended: Option<Duration>,
    pub ended: Option<(Duration, Option<u8>)>,
    /// The journal has its step.
    pub taken_on: bool,
    pub wrote: bool,
    pub gates_passed: usize,
    pub gate_is_failing: bool,
    pub waves: usize,
    /// The nodes on which it has done what only a wave may do.
    pub moved: BTreeSet<NodeId>,
    /// Rows on which it has lowered a colleague's state, and when.
    pub lowered: Vec<(NodeId, RowId, Duration)>,
    /// How many faults had been injected when it began.
    pub faults_before: usize,
}

impl Run {
    pub fn new(command: Command, began: Duration, listed: BTreeSet<NodeId>, faults_before: usize) -> Self {
        Self {
            command,
            began,
            listed,
            advanced: began,
            waves_ended: None,
            ended: None,
            taken_on: false,
            wrote: false,
            gates_passed: 0,
            gate_is_failing: false,
            waves: 0,
            moved: BTreeSet::new(),
            lowered: Vec::new(),
            faults_before,
        }
    }

    pub fn acts_for(&self, change: &ChangeId) -> bool {
        self.command.verb == Verb::WatchForever || self.command.change == *change
    }
}

/// A step that was taken on.
pub struct Ask {
    pub command: Command,
    pub run: Pid,
    pub began: Duration,
    /// The nodes that it selected then.
    pub nodes: BTreeSet<NodeId>,
}

impl Ask {
    pub fn selects(&self, node: &NodeSpec, row: &RowId) -> bool {
        self.command.selects_node(node) && self.command.selects_row(row)
    }

    pub fn stops(&self, node: &NodeSpec) -> bool {
        self.command.verb == Verb::Shutdown && self.command.selects_node(node)
    }
}

/// A hold that an exit 0 has vouched for, and that nobody has asked to end.
pub struct Hold {
    pub level: Admin,
    pub since: Duration,
    /// When its step began.
    pub asked: Duration,
    /// The machine that it held, unless that changed under the step.
    pub origin: Option<Origin>,
    pub pinned: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Open,
    Restoring,
    Restored,
    Released,
}

#[derive(Default)]
pub struct Account {
    pub asks: Vec<Ask>,
    /// The first ask since the change was last closed, and the first that no restore has overtaken.
    opened: usize,
    live: usize,
    pub phase: Phase,
    /// The latest step, restore or closing.
    pub turned: Option<(Pid, Duration)>,
    /// A step has followed an unfinished restore, so some baselines were taken afresh.
    pub went_back_out: bool,
    pub ever_released: bool,
    /// When a `reapply` began on the closed change. A row that the restore had left has a new baseline then.
    pub reopened: Vec<Duration>,
    /// When each row was first written or pinned.
    pub touched: BTreeMap<(NodeId, RowId), Duration>,
    pub holds: BTreeMap<(NodeId, RowId), Hold>,
    /// Nodes whose stop an exit 0 has vouched for.
    pub stops: BTreeSet<NodeId>,
    /// The holds that a restore has ended, and that `reapply` has to put back. A step empties it.
    pub undone: BTreeMap<(NodeId, RowId), Hold>,
}

impl Account {
    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Restoring)
    }

    pub fn since_opened(&self) -> &[Ask] {
        &self.asks[self.opened..]
    }

    pub fn live(&self) -> &[Ask] {
        &self.asks[self.live..]
    }

    pub fn add(&mut self, ask: Ask) {
        if !self.is_open() {
            (self.opened, self.went_back_out) = (self.asks.len(), false);
            self.touched.clear();
            self.reopened.clear();
        }
        self.went_back_out |= self.phase == Phase::Restoring;
        self.phase = Phase::Open;
        self.undone.clear();
        self.asks.push(ask);
    }

    /// The change is open again with its first baselines, or stays open without some of its nodes.
    /// Which steps still reach where is the engine's to say, so only the vouched holds are judged.
    pub fn rearrange(&mut self) {
        (self.phase, self.live, self.went_back_out) = (Phase::Open, self.asks.len(), true);
    }

    /// No step counts any more.
    pub fn wind_up(&mut self, phase: Phase) {
        (self.phase, self.live) = (phase, self.asks.len());
        self.ever_released |= phase == Phase::Released;
        self.undone.append(&mut self.holds);
        self.stops.clear();
    }
}
