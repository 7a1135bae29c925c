//! The commands that change a worker. They are built from validated names only.

use std::fmt;

use crate::model::{Admin, ProxyName, RowId};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Command {
    SetState(RowId, Admin),
    /// Makes a server earn its way up through passed checks.
    MarkDown(RowId),
    DisableAgent(RowId),
    EnableAgent(RowId),
    CutSessions(RowId),
    DisableFrontend(ProxyName),
    EnableFrontend(ProxyName),
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SetState(row, state) => write!(f, "set server {row} state {state}"),
            Self::MarkDown(row) => write!(f, "set server {row} health down"),
            Self::DisableAgent(row) => write!(f, "disable agent {row}"),
            Self::EnableAgent(row) => write!(f, "enable agent {row}"),
            Self::CutSessions(row) => write!(f, "shutdown sessions server {row}"),
            Self::DisableFrontend(name) => write!(f, "disable frontend {name}"),
            Self::EnableFrontend(name) => write!(f, "enable frontend {name}"),
        }
    }
}
