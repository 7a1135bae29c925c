//! One line of the runtime API, understood.

use std::time::Duration;

use super::{Origin, TableRequest};
use crate::model::{Admin, RowId};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RowWrite {
    State(Admin),
    Health { up: bool },
    AgentHealth { up: bool },
    Weight(u32),
    WeightShare(u32),
    Address(Origin, Option<u16>),
    Agent { enabled: bool },
    Check { enabled: bool },
    CutSessions,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Request {
    Nothing,
    Prompt,
    Quit,
    SetTimeout(Duration),
    ShowLevel,
    ShowInfo,
    ShowServersState(Option<String>),
    /// `kinds` is HAProxy's mask: 1 frontends, 2 backends, 4 servers.
    ShowStat {
        proxy: Option<String>,
        kinds: u8,
    },
    ShowSessions,
    ShowProcesses,
    Row(RowId, RowWrite),
    /// These two have a place in `TABLE_FILES`.
    ListTables(usize),
    Table(usize, TableRequest),
    Frontend {
        name: String,
        enabled: bool,
    },
    CutSession(u64),
    /// `@!PID ...` on the master socket.
    ToWorker(u32, Box<Request>),
    /// The model does not know it, whether or not HAProxy does.
    Unknown(String),
}

impl Request {
    pub fn parse(line: &str) -> Self {
        let words: Vec<_> = line.split_whitespace().collect();
        Self::of(&words).unwrap_or_else(|| Self::Unknown(line.into()))
    }

    fn of(words: &[&str]) -> Option<Self> {
        let row = |row: &str, write| Some(Self::Row(row.parse().ok()?, write));
        Some(match *words {
            [] => Self::Nothing,
            ["prompt"] => Self::Prompt,
            ["quit"] => Self::Quit,
            ["set", "timeout", "cli", seconds] => {
                Self::SetTimeout(Duration::from_secs(seconds.parse().ok()?))
            }
            ["show", "cli", "level"] => Self::ShowLevel,
            ["show", "info"] | ["show", "info", "float"] => Self::ShowInfo,
            ["show", "servers", "state"] => Self::ShowServersState(None),
            ["show", "servers", "state", backend] => Self::ShowServersState(Some(backend.into())),
            ["show", "stat"] => Self::ShowStat { proxy: None, kinds: 7 },
            ["show", "stat", proxy, kinds, "-1"] => Self::ShowStat {
                proxy: (proxy != "-1").then(|| proxy.into()),
                kinds: kinds.parse::<i8>().ok()?.cast_unsigned(),
            },
            ["show", kind @ ("map" | "acl")] => Self::ListTables(usize::from(kind == "acl")),
            [_, "map" | "acl", ..] => TableRequest::of(words).map(|(table, it)| Self::Table(table, it))?,
            ["show", "sess"] => Self::ShowSessions,
            ["show", "proc"] => Self::ShowProcesses,
            ["set", "server", id, "state", state] => row(id, RowWrite::State(state.parse().ok()?))?,
            ["set", "server", id, "health", to @ ("up" | "down")] => {
                row(id, RowWrite::Health { up: to == "up" })?
            }
            ["set", "server", id, "agent", to @ ("up" | "down")] => {
                row(id, RowWrite::AgentHealth { up: to == "up" })?
            }
            ["set", "server", id, "weight", weight] | ["set", "weight", id, weight] => {
                match weight.strip_suffix('%') {
                    Some(share) => row(id, RowWrite::WeightShare(share.parse().ok()?))?,
                    None => row(id, RowWrite::Weight(weight.parse().ok()?))?,
                }
            }
            ["set", "server", id, "addr", address] => row(id, RowWrite::Address(Origin::at(address)?, None))?,
            ["set", "server", id, "addr", address, "port", port] => {
                row(id, RowWrite::Address(Origin::at(address)?, Some(port.parse().ok()?)))?
            }
            [verb @ ("enable" | "disable"), what, name] => {
                let enabled = verb == "enable";
                match what {
                    "agent" => row(name, RowWrite::Agent { enabled })?,
                    "health" => row(name, RowWrite::Check { enabled })?,
                    "frontend" => Self::Frontend { name: name.into(), enabled },
                    _ => return None,
                }
            }
            ["shutdown", "sessions", "server", id] => row(id, RowWrite::CutSessions)?,
            ["shutdown", "session", handle] => {
                Self::CutSession(u64::from_str_radix(handle.strip_prefix("0x")?, 16).ok()?)
            }
            [target, ref rest @ ..] => {
                Self::ToWorker(target.strip_prefix("@!")?.parse().ok()?, Box::new(Self::of(rest)?))
            }
        })
    }

    pub fn writes(&self) -> bool {
        match self {
            Self::Row(..) | Self::Frontend { .. } | Self::CutSession(_) => true,
            Self::Table(_, request) => request.writes(),
            Self::ToWorker(_, inner) => inner.writes(),
            _ => false,
        }
    }
}
