//! One command inside a change, with everything needed to finish it later.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::SocketAddr,
    num::NonZeroU32,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Admin, Node, NodeFilter, NodeName, Period, Ramp, RowFilter, RowId, WaveSizes, Weight, keyword, text,
};

keyword!(StepKind { Drain = "drain", Maint = "maint", Ready = "ready", Shutdown = "shutdown", Weight = "weight" });

impl StepKind {
    /// The state that the step's rows should reach, if it sets one.
    pub fn target(self) -> Option<Admin> {
        match self {
            Self::Drain => Some(Admin::Drain),
            Self::Maint => Some(Admin::Maint),
            Self::Ready => Some(Admin::Ready),
            Self::Shutdown | Self::Weight => None,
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
});

/// A step's place in its change, from 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StepNo(pub usize);

impl fmt::Display for StepNo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A step being rolled out or unwound.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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

keyword!(
    /// The larger job that a step or restore is a part of.
    Purpose { Roll = "roll", Drill = "drill" }
);

/// How a rollout or restore is paced, gated and guarded.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(default)]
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
    /// The operator's gates run in a ramp and after the last wave, but not before a wave.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub ungated_waves: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ramp: Option<Ramp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub purpose: Option<Purpose>,
}

impl Options {
    pub const SHUTDOWN_WAIT: Period = Period::secs(600);

    pub fn without_gates(&self) -> Self {
        Self { gates: Vec::new(), gate_queries: Vec::new(), ..self.clone() }
    }

    /// For a run that undoes this one, or repeats it after its undoing: nothing may hold that up or turn it back.
    pub fn pace_only(&self) -> Self {
        Self { soak: None, back_after: None, ramp: None, ..self.without_gates() }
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
            check_timeout: Period::secs(30),
            gates: Vec::new(),
            gate_queries: Vec::new(),
            gate_timeout: Period::secs(300),
            pause_config: false,
            allow: BTreeSet::new(),
            soak: None,
            back_after: None,
            ungated_waves: false,
            ramp: None,
            purpose: None,
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Step {
    pub number: StepNo,
    pub kind: StepKind,
    pub select: NodeFilter,
    pub rows: RowFilter,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight: Option<Weight>,
    /// Whole definitions, so that an inventory that shrinks cannot shrink the change.
    pub nodes: Vec<Node>,
    pub options: Options,
    pub operator: String,
    pub reason: String,
    pub expires: Option<Timestamp>,
    /// It goes back out after a restore, as this step did before.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repeats: Option<StepNo>,
    /// Rows that it passes over, since other changes have them out already.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub spared: BTreeMap<NodeName, BTreeSet<RowId>>,
}

impl Step {
    /// A roll's nodes leave the rotation as in a shutdown, and are not stopped.
    pub fn leaves_running(&self) -> bool {
        self.kind == StepKind::Shutdown && self.options.purpose == Some(Purpose::Roll)
    }

    pub fn selects(&self, node: &NodeName, row: &RowId, address: Option<SocketAddr>) -> bool {
        self.rows.matches(row, address) && !self.spared.get(node).is_some_and(|rows| rows.contains(row))
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}",
            if self.leaves_running() { "out of rotation".into() } else { self.kind.to_string() }
        )?;
        self.weight.iter().try_for_each(|weight| write!(f, " {weight}"))?;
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
