//! A command that is run for each batch of machines or nodes while they are out of service.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use serde::Serialize;

use super::{NodeFilter, NodeName, Options, Period, Row, RowId, RowPattern, ServerName, Title, keyword};

keyword!(RollKind { Machines = "machines", Nodes = "nodes", Reboots = "reboots" });

impl RollKind {
    pub fn noun(self) -> &'static str {
        if self == Self::Machines { "machine" } else { "node" }
    }
}

keyword!(
    /// What makes rows one machine.
    Identity { Name = "name", Address = "address" }
);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(tag = "by", rename_all = "snake_case")]
pub enum Target {
    /// The rows of one server name.
    Name {
        server: ServerName,
        address: Option<IpAddr>,
    },
    /// The rows that point at one address. `server` is one of their names.
    Address {
        address: IpAddr,
        server: ServerName,
    },
    Node {
        node: NodeName,
    },
    /// A runbook's `run`.
    Step {
        step: Title,
    },
}

impl Target {
    pub fn address(&self) -> Option<IpAddr> {
        match self {
            Self::Name { address, .. } => *address,
            Self::Address { address, .. } => Some(*address),
            Self::Node { .. } | Self::Step { .. } => None,
        }
    }

    /// Whether the row leads to the machine. DNS may have put it in any slot, whatever its name was.
    pub fn is_in(&self, id: &RowId, row: &Row) -> bool {
        let is_there = row.address().is_some_and(|at| Some(at.ip().to_canonical()) == self.address());
        match self {
            Self::Name { server, .. } => {
                (id.server == *server && !row.bits.unresolved()) || (is_there && row.name.is_some())
            }
            Self::Address { .. } => is_there,
            Self::Node { .. } | Self::Step { .. } => false,
        }
    }

    /// What selects a machine's rows.
    pub fn pattern(&self) -> Option<RowPattern> {
        match self {
            Self::Name { server, .. } => server.as_ref().parse().ok(),
            Self::Address { address, .. } => Some(RowPattern::At((*address).into())),
            Self::Node { .. } | Self::Step { .. } => None,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name { server, .. } => server.fmt(f),
            Self::Address { address, .. } => address.fmt(f),
            Self::Node { node } => node.fmt(f),
            Self::Step { step } => step.fmt(f),
        }
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Roll {
    pub kind: RollKind,
    /// The nodes on which a machine is taken out.
    pub select: NodeFilter,
    pub batches: Vec<Vec<Target>>,
    pub run: String,
    pub run_timeout: Period,
    /// Their interval is the pause between batches.
    pub options: Options,
    pub reason: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub undo_run: Option<String>,
    /// The arguments from which the batches were made, by their names.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub chosen_by: BTreeMap<String, String>,
}

keyword!(
    /// What a machine or node has, as far as its roll knows.
    Release { Old = "old", New = "new", Unsure = "unsure" }
);

keyword!(RunEnd {
    Succeeded = "succeeded",
    Failed = "failed",
    Unknown = "unknown",
    /// The machine or node had left the fleet when its turn came.
    Skipped = "skipped",
});

/// How to tell whether a command on an operator's machine is still running.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RunMark {
    pub host: String,
    /// It is in that machine's process list for as long as the command is.
    pub word: String,
}
