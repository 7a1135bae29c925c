//! One command inside a change, with everything needed to finish it later.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::SocketAddr,
    num::NonZeroU32,
    ops::Deref,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Admin, EntryAsk, Field, Node, NodeFilter, NodeName, Period, Ramp, RowFilter, RowId, TrafficShare, Value,
    WaveSizes, Weight, keyword, text,
};

keyword!(StepKind { Drain = "drain", Maint = "maint", Ready = "ready", Shutdown = "shutdown", Weight = "weight", Entry = "entry" });

impl StepKind {
    /// The state that the step's rows should reach, if it sets one.
    pub fn target(self) -> Option<Admin> {
        match self {
            Self::Drain => Some(Admin::Drain),
            Self::Maint => Some(Admin::Maint),
            Self::Ready => Some(Admin::Ready),
            Self::Shutdown | Self::Weight | Self::Entry => None,
        }
    }
}

impl From<Admin> for StepKind {
    fn from(target: Admin) -> Self {
        match target {
            Admin::Ready => Self::Ready,
            Admin::Drain => Self::Drain,
            Admin::Maint => Self::Maint,
        }
    }
}

keyword!(Guard {
    EmptyBackend = "empty-backend",
    Concentration = "concentration",
    AgentManaged = "agent-managed",
    ConfigDisabled = "config-disabled",
    MinNodes = "min-nodes",
    SecondZone = "second-zone",
    MinServers = "min-servers",
    ZeroWeight = "zero-weight",
    DifferentMachines = "different-machines",
    FailingCheck = "failing-check",
    LosesState = "loses-state",
    PersistentClients = "persistent-clients",
    FailedGate = "failed-gate",
    Unapproved = "unapproved",
    StalePlan = "stale-plan",
    Capacity = "capacity",
    NoWayBack = "no-way-back",
    RebootLeak = "reboot-leak",
});

/// A step's place in its change, from 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StepNo(pub usize);

impl fmt::Display for StepNo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A step being rolled out or undone.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Do(StepNo),
    Undo(StepNo),
}

impl Stage {
    pub fn step(self) -> StepNo {
        let (Self::Do(step) | Self::Undo(step)) = self;
        step
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Do(step) => write!(f, "step {step}"),
            Self::Undo(step) => write!(f, "undo of step {step}"),
        }
    }
}

/// How a rollout or restore is paced, gated and guarded.
#[derive(Debug, Clone, Serialize)]
pub struct Options {
    pub wave: WaveSizes,
    pub interval: Period,
    pub rate: NonZeroU32,
    pub parallel_zones: bool,
    pub max_failures: usize,
    /// `--drain` on a maint, `--wait` on a drain or shutdown.
    pub wait: Option<Period>,
    pub cut_sessions: bool,
    pub check_timeout: Period,
    pub gates: Vec<String>,
    pub gate_queries: Vec<String>,
    pub gate_timeout: Period,
    pub pause_config: bool,
    pub allow: BTreeSet<Guard>,
    /// How long the gates go on after the last wave.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub soak: Option<Period>,
    /// The run is undone once a gate has failed for this long.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub back_after: Option<Period>,

    #[serde(skip_serializing_if = "Option::is_none")]
    pub ramp: Option<Ramp>,
    /// In a shift that climbs: how long the share before lasts, with the gates running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<Period>,
    /// A roll's nodes go on serving while their command runs.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub in_rotation: bool,
    /// A roll's command reboots its nodes.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub reboots: bool,
    /// An evacuation: nothing but a node itself holds up the write to it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub at_once: bool,
}

impl Options {
    pub const CHECK_TIMEOUT: Period = Period::secs(30);
    pub const SHUTDOWN_WAIT: Period = Period::secs(600);

    /// For a way back, which goes on past every node that fails.
    pub const ANY_FAILURES: usize = u32::MAX as usize;

    pub fn of_an_evacuation(allow: BTreeSet<Guard>) -> Self {
        Self {
            wave: WaveSizes::all_at_once(),
            interval: Period::secs(0),
            rate: const { NonZeroU32::new(1_000_000).unwrap() },
            parallel_zones: true,
            max_failures: Self::ANY_FAILURES,
            allow,
            at_once: true,
            ..Self::default()
        }
    }

    pub fn has_gates(&self) -> bool {
        !self.gates.is_empty() || !self.gate_queries.is_empty()
    }

    pub fn without_gates(&self) -> Self {
        Self { gates: Vec::new(), gate_queries: Vec::new(), ..self.clone() }
    }

    /// With the gates of `other` too, which go first.
    pub fn behind_the_gates_of(self, other: &Self) -> Self {
        let both = |first: &[String], added: &[String]| {
            first.iter().chain(added.iter().filter(|it| !first.contains(it))).cloned().collect()
        };
        Self {
            gates: both(&other.gates, &self.gates),
            gate_queries: both(&other.gate_queries, &self.gate_queries),
            ..self
        }
    }

    /// Without what only makes sense on the way out.
    pub fn for_a_return(self) -> Self {
        Self { wait: None, cut_sessions: false, pause_config: false, ..self }
    }

    /// For a run that undoes this one, or repeats it after its undoing: nothing may hold that up or turn it back.
    pub fn pace_only(&self) -> Self {
        Self {
            soak: None,
            back_after: None,
            ramp: None,
            after: None,
            in_rotation: false,
            ..self.without_gates()
        }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            wave: WaveSizes::default(),
            interval: Period::secs(60),
            rate: const { NonZeroU32::new(100).unwrap() },
            parallel_zones: false,
            max_failures: 0,
            wait: None,
            cut_sessions: false,
            check_timeout: Self::CHECK_TIMEOUT,
            gates: Vec::new(),
            gate_queries: Vec::new(),
            gate_timeout: Period::secs(300),
            pause_config: false,
            allow: BTreeSet::new(),
            soak: None,
            back_after: None,

            ramp: None,
            after: None,
            in_rotation: false,
            reboots: false,
            at_once: false,
        }
    }
}

/// What a step asks for, before it has a place in a change.
#[derive(Debug, Clone, Serialize)]
pub struct Ask {
    pub kind: StepKind,
    pub select: NodeFilter,
    pub rows: RowFilter,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<Weight>,
    /// The share of their backends' traffic that the rows get, by their weights and their neighbours'.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shift: Option<TrafficShare>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entry: Option<EntryAsk>,
    pub options: Options,
    pub reason: String,
    pub expires: Option<Timestamp>,
    /// It goes back out after a restore, as this step did before.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeats: Option<StepNo>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub except_nodes: BTreeSet<NodeName>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub except_rows: BTreeMap<NodeName, BTreeSet<RowId>>,
    /// A command will run on what it takes out. It shares other changes' holds, and stops no HAProxy.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub under_command: bool,
}

impl Ask {
    pub fn new(
        kind: StepKind,
        select: NodeFilter,
        rows: RowFilter,
        options: Options,
        reason: String,
    ) -> Self {
        Self {
            kind,
            select,
            rows,
            weight: None,
            shift: None,
            entry: None,
            options,
            reason,
            expires: None,
            repeats: None,
            except_nodes: BTreeSet::new(),
            except_rows: BTreeMap::new(),
            under_command: false,
        }
    }

    /// A shutdown has no rows.
    pub fn field(&self) -> Option<Field> {
        self.value().map(Value::field).or(self.shift.map(|_| Field::Weight))
    }

    /// What its rows are to be, if that is the same for all.
    pub fn value(&self) -> Option<Value> {
        self.kind.target().map(Value::State).or(self.weight.map(Value::Weight))
    }

    /// The words of the command that asks for it, up to the patterns.
    pub fn verb(&self) -> Vec<String> {
        match (&self.entry, self.shift, self.weight) {
            (Some(entry), ..) => entry.words().into_iter().map(String::from).collect(),
            (_, Some(share), _) => vec!["shift".into(), share.to_string()],
            (.., Some(weight)) => vec!["weight".into(), weight.to_string()],
            _ if self.options.at_once => vec!["evacuate".into()],
            _ => vec![self.kind.to_string()],
        }
    }

    /// Its nodes leave the rotation as in a shutdown, and are not stopped.
    pub fn leaves_running(&self) -> bool {
        self.kind == StepKind::Shutdown && self.under_command
    }

    /// Whether it asks again for all that an earlier step did.
    pub fn repeats_whole(&self) -> bool {
        self.repeats.is_some() && self.except_nodes.is_empty() && self.except_rows.is_empty()
    }

    pub fn selects(&self, node: &NodeName, row: &RowId, address: Option<SocketAddr>) -> bool {
        self.rows.matches(row, address) && !self.except_rows.get(node).is_some_and(|rows| rows.contains(row))
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Step {
    pub number: StepNo,
    pub operator: String,
    /// Whole definitions, so that an inventory that shrinks cannot shrink the change.
    pub nodes: Vec<Node>,
    #[serde(flatten)]
    pub ask: Ask,
}

impl Deref for Step {
    type Target = Ask;

    fn deref(&self) -> &Ask {
        &self.ask
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}",
            match (self.leaves_running(), self.options.in_rotation) {
                (true, true) => "stay in rotation".into(),
                (true, false) => "out of rotation".into(),
                (false, _) => self.verb().join(" "),
            }
        )?;
        self.rows.words().iter().try_for_each(|pattern| write!(f, " {pattern}"))?;
        let NodeFilter { zones, roles, names } = &self.select;
        for (flag, globs) in [("-z", zones), ("--role", roles), ("--node", names)] {
            if !globs.is_empty() {
                write!(f, " {flag} {}", text::some_of(globs, 3))?;
            }
        }
        Ok(())
    }
}
