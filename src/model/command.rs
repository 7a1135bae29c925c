//! The commands that change a worker. They are built from validated names and escaped text only.

use std::{fmt, net::SocketAddr, time::Duration};

use crate::model::{Admin, ProxyName, RowId, entry::EntryWrite};

/// An open connection keeps a replaced worker alive, and can carry a write that was given up. So
/// HAProxy is told to close one that stays silent this long. Polls come more often than this.
pub const CLI_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Command {
    SetState(RowId, Admin),
    /// Makes a server earn its way up through passed checks.
    MarkDown(RowId),
    MarkUp(RowId),
    /// The same, until its agent says `up`.
    MarkAgentDown(RowId),
    SetWeight(RowId, u32),
    SetAddress(RowId, SocketAddr),
    DisableCheck(RowId),
    DisableAgent(RowId),
    EnableAgent(RowId),
    CutSessions(RowId),
    DisableFrontend(ProxyName),
    EnableFrontend(ProxyName),
    Entry(EntryWrite),
}

impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SetState(row, state) => write!(f, "set server {row} state {state}"),
            Self::MarkDown(row) => write!(f, "set server {row} health down"),
            Self::MarkUp(row) => write!(f, "set server {row} health up"),
            Self::MarkAgentDown(row) => write!(f, "set server {row} agent down"),
            Self::SetWeight(row, weight) => write!(f, "set server {row} weight {weight}"),
            Self::SetAddress(row, to) => write!(f, "set server {row} addr {} port {}", to.ip(), to.port()),
            Self::DisableCheck(row) => write!(f, "disable health {row}"),
            Self::DisableAgent(row) => write!(f, "disable agent {row}"),
            Self::EnableAgent(row) => write!(f, "enable agent {row}"),
            Self::CutSessions(row) => write!(f, "shutdown sessions server {row}"),
            Self::DisableFrontend(name) => write!(f, "disable frontend {name}"),
            Self::EnableFrontend(name) => write!(f, "enable frontend {name}"),
            Self::Entry(write) => write.fmt(f),
        }
    }
}

/// What HAProxy said to a command. Silence proves nothing; the read that follows does.
#[derive(Debug, Clone, thiserror::Error)]
#[error("`{command}`: {message}")]
pub struct Reply {
    pub command: Command,
    pub message: String,
}

impl Reply {
    pub fn refuses_weights(&self) -> bool {
        self.message.contains("static LB algorithm")
    }

    /// The frontend has no socket that accepts, whatever its status says.
    pub fn says_closed(&self) -> bool {
        self.message.contains("already disabled")
    }
}
