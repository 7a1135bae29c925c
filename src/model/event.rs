//! Everything that happens in a run. What is serialized here is the JSON stream, so fields may be
//! added but never renamed or removed. `view::json` words the events that are skipped.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Admin, AppliedPlan, ChangeId, EntryCondition, EntryId, EntryIntent, FleetName, Guard, HoldId, Hook,
    Intent, Job, Load, Node, NodeName, Options, ProxyName, Roll, RowId, RunEnd, RunMark, Runbook,
    RuntimeState, Stage, Step, StepNo, StepState, Target, Title, Value, Values, Worker, Zone, keyword, text,
};

keyword!(
    /// What a process does with a change. A rollout can take it from a watcher, never the reverse.
    HolderRole { Rollout = "rollout", Watch = "watch" }
);

/// The process that may write a change.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub operator: String,
    pub pid: u32,
    pub doing: HolderRole,
    pub since: Timestamp,
    /// The `since` of a living holder that it is to displace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub takes_over: Option<Timestamp>,
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { operator, pid, doing, since, .. } = self;
        write!(f, "{operator} ({doing}, pid {pid}, since {})", text::utc(*since))
    }
}

keyword!(
    /// Why a worker was replaced, or a hold found broken.
    Cause {
        Reload = "reload",
        GraceReload = "grace-reload",
        Restart = "restart",
        Reboot = "reboot",
        /// A reload or restart while nobody could see the node.
        Unseen = "unseen-reload",
        /// The same worker: a person or another tool.
        Drift = "drift",
    }
);

keyword!(Closure { Restored = "restored", Released = "released" });

keyword!(#[derive(Default)] Outcome { Done = "done", #[default] Incomplete = "incomplete", Interrupted = "interrupted" });

/// A `verify` that did not pass. It is kept beside the journal, which only a holder may write.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct FailedVerify {
    pub at: Timestamp,
    pub operator: String,
    pub found: String,
}

/// The answer to one `verify`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Verification {
    pub at: Timestamp,
    pub operator: String,
    /// Its flags, as they are typed.
    pub asked: String,
    pub nodes: usize,
    /// What was wrong, unless it passed.
    pub found: Option<String>,
}

/// How a run ended.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Summary {
    pub outcome: Outcome,
    pub nodes: usize,
    pub rows_changed: usize,
    /// Sessions still open on rows that the run took out.
    pub sessions: u64,
    pub old_workers_counted: bool,
    pub elapsed_ms: u64,
    /// What stopped the waves early.
    pub stopped_by: Option<String>,
    /// That was a gate, and the run has turned back. The problems are those of the way back.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub turns_back: bool,
    /// Every node that is not as the change wants it, and why.
    pub problems: BTreeMap<NodeName, String>,
}

/// What a restore is limited to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Nodes(BTreeSet<NodeName>),
    /// Their rows go back to what the steps before them wanted.
    Steps(BTreeSet<StepNo>),
}

/// Writes to a node that were given up, or whose run died, and that may still land.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Doubt {
    pub socket: Option<SocketDoubt>,
    /// Runs whose hooks or edits of the state file may still be under way.
    pub commands: Vec<Holder>,
}

/// Commands may be on their way to this worker. None was sent after it reached this age.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct SocketDoubt {
    pub worker: Worker,
    pub uptime_ms: u64,
}

/// A point in the life of a whole node. Those in -ing are recorded before the act.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "phase", rename_all = "snake_case")]
pub enum Milestone {
    PausingConfig,
    /// Somebody else had paused it, so it is not ours to resume.
    ConfigFoundPaused,
    Leaving {
        /// It has had a request in the last ten seconds.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        in_use: bool,
        /// Otherwise by disabling `frontends`.
        by_hook: bool,
        frontends: Vec<ProxyName>,
        /// Backends that had a usable server, and must have one again before the node returns.
        serving: Vec<ProxyName>,
        /// Other people's runtime states, which the stop would lose.
        parked: BTreeMap<RowId, Admin>,
    },
    Stopping {
        pids: Vec<u32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        worker: Option<Worker>,
        /// Everything that the stop loses, as of now. It replaces `parked`.
        #[serde(skip_serializing_if = "Option::is_none")]
        runtime: Option<BTreeMap<RowId, RuntimeState>>,
    },
    /// HAProxy is kept from starting at the next boot, where it would serve without its holds.
    DisablingAtBoot,
    Stopped,
    FoundRunning,
    Starting,
    Joining,
    /// HAProxy cannot enable these frontends again, so it is restarted and they are left open.
    CannotReopen {
        frontends: Vec<ProxyName>,
    },
    InRotation,
    ConfigResumed,
    /// Another open change needs the pause, and will end it.
    ConfigLeftPaused,
}

#[derive(Debug, Clone, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Opened {
        format: u32,
        id: ChangeId,
        fleet: FleetName,
    },
    Taken {
        by: Holder,
        from: Option<Holder>,
    },
    Step {
        step: Box<Step>,
    },
    Restore {
        operator: String,
        reason: String,
        options: Options,
        #[serde(skip_serializing_if = "Option::is_none")]
        part: Option<Part>,
    },
    /// That part is back, and the change goes on with the rest.
    PartRestored {
        operator: String,
    },
    Override {
        guard: Guard,
        detail: String,
    },
    Gate {
        passed: bool,
        detail: String,
        /// Why the built-in gate has let the run go on without a verdict.
        #[serde(skip_serializing_if = "Option::is_none")]
        unjudged: Option<String>,
    },
    /// The batch in hand has failed a gate on its way back.
    BatchFailed {
        why: String,
        /// It was clients' requests that failed.
        #[serde(skip)]
        by_traffic: bool,
    },
    Wave {
        stage: Stage,
        zone: Zone,
        number: usize,
        of: usize,
        nodes: Vec<NodeName>,
    },
    #[serde(skip)]
    Intent {
        stage: Stage,
        node: NodeName,
        worker: Worker,
        rows: Vec<Intent>,
        load: BTreeMap<ProxyName, Load>,
    },
    /// These were read back as intended.
    #[serde(skip)]
    Settled {
        node: NodeName,
        holds: Vec<HoldId>,
    },
    #[serde(skip)]
    EntryIntent {
        stage: Stage,
        node: NodeName,
        worker: Worker,
        entries: Vec<EntryIntent>,
        load: BTreeMap<ProxyName, Load>,
    },
    EntrySettled {
        node: NodeName,
        entry: EntryId,
    },
    /// Its file has said something else since, which is what a restore goes back to.
    EntryRebased {
        node: NodeName,
        entry: EntryId,
        baseline: Values,
        #[serde(skip)]
        before: EntryCondition,
    },
    /// Somebody else changed it, so the change leaves it.
    EntryLeft {
        node: NodeName,
        entry: EntryId,
        found: Values,
    },
    /// These rows could not return safely, and stay held.
    Kept {
        node: NodeName,
        rows: Vec<RowId>,
    },
    /// These slots are back at their baseline, and no longer the change's: the machine has moved on.
    #[serde(skip)]
    MovedOn {
        node: NodeName,
        holds: Vec<HoldId>,
    },
    /// Somebody else changed this, so the change leaves it.
    #[serde(skip)]
    Left {
        node: NodeName,
        hold: HoldId,
        found: Value,
    },
    /// What a roll's program was made from.
    Roll {
        roll: Box<Roll>,
    },
    #[serde(skip)]
    Job {
        job: Arc<Job>,
    },
    /// The instruction of the job that is next.
    #[serde(skip)]
    Position {
        next: usize,
    },
    Runbook {
        runbook: Arc<Runbook>,
        operator: String,
        plan: Box<AppliedPlan>,
    },
    /// A step begins again with each run that takes it up.
    RunbookStep {
        number: usize,
        of: usize,
        name: Title,
        text: String,
        state: StepState,
        operator: String,
    },
    /// The whole change is back, and would be closed if its runbook were over.
    Restored {
        operator: String,
    },
    /// Nothing more of the runbook is played, and of the job only its way back, if it has one.
    GivenUp {
        why: String,
    },
    RunStarted {
        target: Target,
        /// A node's boot id, if it is to reboot.
        #[serde(skip_serializing_if = "Option::is_none")]
        boot: Option<String>,
        #[serde(skip)]
        mark: Option<RunMark>,
    },
    RunEnded {
        target: Target,
        end: RunEnd,
        output: String,
    },
    /// A roll's batch has returned to service, and has passed the gates.
    BatchDone {
        number: usize,
        of: usize,
    },
    Milestone {
        step: StepNo,
        node: NodeName,
        #[serde(flatten)]
        milestone: Milestone,
    },
    Hook {
        node: NodeName,
        hook: Hook,
        status: Option<i32>,
        output: String,
    },
    Done {
        stage: Stage,
        node: NodeName,
        changed: usize,
        sessions: u64,
    },
    Failed {
        stage: Stage,
        node: NodeName,
        error: String,
    },
    Newcomer {
        step: StepNo,
        node: Node,
        /// It waits for a wave, instead of being held at once.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        paced: bool,
    },
    /// The inventory now says this of a node of the change.
    Redefined {
        node: Node,
    },
    Doubt {
        node: NodeName,
        #[serde(flatten)]
        doubt: Doubt,
    },
    /// No earlier write to the node can land any more.
    RuledOut {
        node: NodeName,
    },
    /// A writer that is not a run has let go, with no write under way.
    Yielded {
        operator: String,
    },
    Forgotten {
        node: NodeName,
        operator: String,
    },
    /// A pod has ended. One that comes under the same name is a newcomer.
    Departed {
        node: NodeName,
    },
    /// A new worker has been read, and every hold is in place on it.
    Reloaded {
        node: NodeName,
        cause: Cause,
        worker: Worker,
    },
    ReloadFailed {
        node: NodeName,
    },
    Verified {
        verification: Verification,
    },
    Repaired {
        node: NodeName,
        cause: Cause,
        rows: Vec<RowId>,
        #[serde(skip_serializing_if = "Vec::is_empty")]
        entries: Vec<EntryId>,
        exposure_ms: u64,
    },
    Contested {
        node: NodeName,
        row: RowId,
    },
    Lost {
        node: NodeName,
        error: String,
    },
    Blind {
        node: NodeName,
        from: Timestamp,
        to: Timestamp,
    },
    Note {
        node: Option<NodeName>,
        text: String,
    },
    Alarm {
        node: Option<NodeName>,
        text: String,
    },
    /// Shown, never journaled.
    Progress {
        node: Option<NodeName>,
        text: String,
    },
    /// A run is over, and every node has been read once more.
    Ended(Summary),
    Closed {
        how: Closure,
        operator: String,
    },
}

#[derive(Debug, Clone)]
pub struct Record {
    pub at: Timestamp,
    pub event: Event,
}

impl Event {
    /// The step that the fold looks up for this event.
    pub fn step(&self) -> Option<StepNo> {
        match self {
            Self::Intent { stage, .. }
            | Self::EntryIntent { stage, .. }
            | Self::Done { stage, .. }
            | Self::Failed { stage, .. } => Some(stage.step()),
            Self::Milestone { step, .. } | Self::Newcomer { step, .. } => Some(*step),
            _ => None,
        }
    }
}

/// A record on its way to the views.
#[derive(Debug, Clone)]
pub struct Notice {
    pub change: Option<ChangeId>,
    pub record: Record,
}
