//! A procedure of several commands, with its parameters filled in and its words understood.

use std::{collections::BTreeMap, fmt, str::FromStr};

use jiff::Timestamp;
use serde::Serialize;

use super::{
    Ask, Footprint, Identity, Instruction, Invalid, NodeFilter, Options, Period, Roll, RollKind, StepKind,
    WaveSizes, Words, keyword, serde_as_text, text,
};

const LONGEST_NAME: usize = 80;

/// What a runbook, or one of its steps, is called.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Title(String);

impl FromStr for Title {
    type Err = Invalid;
    fn from_str(name: &str) -> Result<Self, Invalid> {
        let is_fit = (1..=LONGEST_NAME).contains(&name.chars().count()) && text::clean(name) == name;
        let unfit = || Invalid(format!("a name is one line of 1 to {LONGEST_NAME} characters"));
        is_fit.then(|| Self(name.into())).ok_or_else(unfit)
    }
}

impl fmt::Display for Title {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

serde_as_text!(Title);

#[derive(Debug, Clone, Serialize)]
pub struct Runbook {
    pub name: Title,
    /// Where its commands run, on the operator's machine.
    pub folder: String,
    pub params: BTreeMap<String, String>,
    pub steps: Vec<RunbookStep>,
}

impl Runbook {
    /// The environment variable in which commands find a parameter.
    pub fn variable(param: &str) -> String {
        format!("HAFLEET_PARAM_{}", param.to_ascii_uppercase().replace('-', "_"))
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct RunbookStep {
    pub name: Title,
    /// What it does, for people.
    pub text: String,
    #[serde(skip)]
    pub action: Action,
    /// What the saved plan has said that it would touch.
    #[serde(skip)]
    pub planned: Option<Footprint>,
}

/// Whatever depends on the fleet or on the time is left open until the step's turn.
#[derive(Debug, Clone)]
pub enum Action {
    Hold {
        ask: Box<Ask>,
        words: Words,
        expires: Option<Period>,
    },
    Restore {
        select: Option<NodeFilter>,
        reason: String,
        options: Box<Options>,
    },
    Roll {
        order: Box<RollOrder>,
    },
    /// It moves nothing.
    Only {
        instruction: Instruction,
    },
}

impl Action {
    /// The nodes that it adds to the change, and whether it takes them out whole.
    pub fn selection(&self) -> Option<(&NodeFilter, bool)> {
        match self {
            Self::Hold { ask, .. } => Some((&ask.select, ask.kind == StepKind::Shutdown)),
            Self::Roll { order } => Some((&order.roll.select, order.roll.kind != RollKind::Machines)),
            Self::Restore { .. } | Self::Only { .. } => None,
        }
    }

    pub fn options(&self) -> Option<&Options> {
        match self {
            Self::Hold { ask, .. } => Some(&ask.options),
            Self::Restore { options, .. } => Some(options),
            Self::Roll { order } => Some(&order.roll.options),
            Self::Only { .. } => None,
        }
    }

    /// The commands that it runs on the operator's machine.
    pub fn commands_here(&self) -> Vec<&String> {
        let own = match self {
            Self::Only { instruction: Instruction::Command { command, .. } } => vec![command],
            Self::Roll { order } if order.roll.kind == RollKind::Machines => order.commands(),
            _ => Vec::new(),
        };
        own.into_iter().chain(self.options().into_iter().flat_map(|it| &it.gates)).collect()
    }
}

/// A roll whose batches have yet to be cut.
#[derive(Debug, Clone)]
pub struct RollOrder {
    pub roll: Roll,
    /// These two choose and group machines.
    pub words: Words,
    pub by: Identity,
    pub batch: WaveSizes,
    /// A command that has to succeed on every node first.
    pub check: Option<String>,
}

impl RollOrder {
    pub fn commands(&self) -> Vec<&String> {
        [&self.roll.run].into_iter().chain(&self.roll.undo_run).chain(&self.check).collect()
    }
}

/// The plan by which a runbook is applied.
#[derive(Debug, Clone, Serialize)]
pub struct AppliedPlan {
    /// That of its file, if it was saved.
    pub sha256: Option<String>,
    pub author: String,
    pub made: Timestamp,
    /// As its readers saw it.
    pub shown: Vec<String>,
    pub approvals: Vec<Approval>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Approval {
    pub principal: String,
    /// Its fingerprint.
    pub key: String,
}

keyword!(StepState { Begun = "begun", Done = "done" });
