//! What the operators have asked of each change, and what its runs have promised.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{Judged, history::Sample};
use crate::{
    model::{Admin, ChangeId, Field, Part, RowId, StepNo, Value},
    sim::{
        command::{Command, Flag, Verb},
        haproxy::Origin,
        scenario::{NodeId, NodeSpec},
        trace::Pid,
    },
};

#[derive(Default)]
pub struct Waves {
    pub gates_passed: usize,
    pub gate_is_failing: bool,
    pub begun: usize,
    /// The nodes on which the run has done what only a wave may do.
    pub moved: BTreeSet<NodeId>,
}

/// In a runbook, each step is one.
pub struct Run {
    pub typed: Verb,
    pub is_in_a_runbook: bool,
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
    /// It has taken a batch out, and not seen it back.
    pub is_in_a_batch: bool,
    /// How many steps and restores it has recorded.
    pub moves: usize,
    pub waves: Waves,
    /// The part that its latest move undoes.
    pub part: Option<Part>,
    /// The change as it was before its first move, and when it began to undo that.
    pub found: Option<Account>,
    pub turned_back: Option<Duration>,
    pub has_failed_a_gate: bool,
    /// The change as it was each time that another run turned it, and how this one's promise stood then.
    pub overtaken: Vec<(Account, Judged)>,
    /// What is wrong if it exits 0, from earlier in the run.
    pub owes: Judged,
    /// Rows on which it has lowered a colleague's state, and when.
    pub lowered: Vec<(NodeId, RowId, Duration)>,
    /// How many faults had been injected when it began.
    pub faults_before: usize,
}

impl Run {
    pub fn new(command: Command, began: Duration, listed: BTreeSet<NodeId>, faults_before: usize) -> Self {
        Self {
            typed: command.verb,
            is_in_a_runbook: false,
            command,
            began,
            listed,
            advanced: began,
            waves_ended: None,
            ended: None,
            taken_on: false,
            wrote: false,
            is_in_a_batch: false,
            moves: 0,
            waves: Waves::default(),
            part: None,
            found: None,
            turned_back: None,
            has_failed_a_gate: false,
            overtaken: Vec::new(),
            owes: Ok(()),
            lowered: Vec::new(),
            faults_before,
        }
    }

    pub fn acts_for(&self, change: &ChangeId) -> bool {
        self.command.verb == Verb::WatchForever || self.command.change == *change
    }
}

/// A step that was taken on. A job's has the command that would have made it.
#[derive(Clone)]
pub struct Ask {
    pub command: Command,
    pub number: StepNo,
    pub run: Pid,
    pub began: Duration,
    /// The nodes that it selected then.
    pub nodes: BTreeSet<NodeId>,
    /// The nodes that it has been taken back from, and the rows that it passes over.
    pub gone: BTreeSet<NodeId>,
    pub passed_over: BTreeSet<(NodeId, RowId)>,
    pub turned_back: bool,
    pub under_command: bool,
    /// The machines that it follows to any slot, and the slots that they have had.
    pub follows: Vec<Origin>,
    pub slots: BTreeSet<(NodeId, RowId)>,
}

impl Ask {
    /// Whether it may have touched the row.
    pub fn selects(&self, node: &NodeSpec, row: &RowId) -> bool {
        self.command.selects_node(node)
            && (self.command.selects_row(row) || self.slots.contains(&(node.id, row.clone())))
    }

    /// Whether it still asks something of that field.
    pub fn decides(&self, node: &NodeSpec, row: &RowId, field: Field) -> bool {
        self.command.field() == Some(field)
            && self.reaches(node)
            && self.selects(node, row)
            && !self.passed_over.contains(&(node.id, row.clone()))
    }

    /// Whether it holds a row together with other changes.
    pub fn shares(&self) -> bool {
        self.under_command || self.command.has(&Flag::AtOnce)
    }

    pub fn reaches(&self, node: &NodeSpec) -> bool {
        self.command.selects_node(node) && !self.turned_back && !self.gone.contains(&node.id)
    }

    /// Whether it may have taken the node out.
    pub fn stops(&self, node: &NodeSpec) -> bool {
        matches!(self.command.verb, Verb::Shutdown | Verb::RollNodes) && self.command.selects_node(node)
    }
}

pub type HoldKey = (NodeId, RowId, Field);

/// What an ask wants of a row. In an account, one that has been vouched for and that nobody has asked to end.
#[derive(Clone)]
pub struct Hold {
    pub want: Value,
    /// It is about the row only while that has one of these machines, if any are named.
    pub addresses: Vec<Origin>,
    pub since: Duration,
    /// When its step began.
    pub asked: Duration,
    /// The machine that it held, unless that changed under the step.
    pub origin: Option<Origin>,
    pub pinned: bool,
}

impl Hold {
    pub fn stands(&self, row: Sample) -> bool {
        let is_another =
            !self.addresses.is_empty() && row.origin.is_none_or(|it| !self.addresses.contains(&it));
        is_another
            || match self.want {
                Value::State(Admin::Ready) => row.own.admin == Admin::Ready,
                Value::State(level) => row.effective >= level,
                weight => weight.weight(row.configured) == Some(row.own.weight),
            }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Open,
    Restoring,
    Restored,
    Released,
}

#[derive(Clone, Default)]
pub struct Account {
    pub asks: Vec<Ask>,
    /// The first ask since the change was last closed, and the first that no restore has overtaken.
    opened: usize,
    live: usize,
    pub phase: Phase,
    /// The roll or drill that it is the change of, and what that has run its command for with success.
    pub job: Option<(Command, Duration)>,
    pub deployed: Vec<(String, Option<Origin>)>,
    /// One that a restore has given up, and that a later one may still undo.
    pub given_up: Option<(Command, Duration)>,
    pub is_undoing: bool,
    pub runbook: super::runbooks::Applied,
    /// The latest step, restore or closing.
    pub turned: Option<(Pid, Duration)>,
    /// When a step followed a restore. A row that the restore had finished with has a new baseline then.
    pub went_back_out: Vec<Duration>,
    pub released: BTreeSet<NodeId>,
    /// When each field was first written or pinned.
    pub touched: BTreeMap<HoldKey, Duration>,
    pub holds: BTreeMap<HoldKey, Hold>,
    /// Nodes whose stop an exit 0 has vouched for.
    pub stops: BTreeSet<NodeId>,
    /// The holds that a restore has ended, and that `reapply` has to put back. A new step empties it.
    pub undone: BTreeMap<HoldKey, Hold>,
}

impl Account {
    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open | Phase::Restoring) && !self.asks.is_empty()
    }

    pub fn since_opened(&self) -> &[Ask] {
        &self.asks[self.opened..]
    }

    pub fn live(&self) -> &[Ask] {
        &self.asks[self.live..]
    }

    pub fn add(&mut self, ask: Ask, repeats: bool, now: Duration) {
        let follows_a_part = self.live().last().is_some_and(|ask| !ask.gone.is_empty());
        if !self.is_open() && !repeats {
            self.opened = self.asks.len();
            (self.touched, self.went_back_out) = Default::default();
        } else if self.phase != Phase::Open || repeats || follows_a_part || !self.undone.is_empty() {
            self.went_back_out.push(now);
        }
        self.phase = Phase::Open;
        self.undone.retain(|_, _| repeats);
        self.asks.push(ask);
    }

    /// No live step asks anything of these nodes any more.
    pub fn take_back_from(&mut self, nodes: &BTreeSet<NodeId>) {
        self.asks[self.live..].iter_mut().for_each(|ask| ask.gone.extend(nodes));
        let undone: BTreeMap<_, _>;
        (undone, self.holds) =
            std::mem::take(&mut self.holds).into_iter().partition(|((node, ..), _)| nodes.contains(node));
        self.undone.extend(undone);
        self.stops.retain(|node| !nodes.contains(node));
    }

    /// No step counts any more.
    pub fn wind_up(&mut self, phase: Phase) {
        (self.phase, self.live) = (phase, self.asks.len());
        self.undone.append(&mut self.holds);
        self.stops.clear();
    }
}
