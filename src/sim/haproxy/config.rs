//! What haproxy.cfg says.

use std::{fmt, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::Origin;
use crate::{
    model::{Period, ProxyName, RowId},
    sim::is_default,
};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Version {
    V2_6,
    #[default]
    V2_8,
    V3_4,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V2_6 => "2.6.12",
            Self::V2_8 => "2.8.0",
            Self::V3_4 => "3.4.0",
        })
    }
}

#[derive(Debug, Clone)]
pub struct Config {
    pub version: Version,
    pub backends: Vec<Backend>,
    /// Every server's port. Agents listen on the next one.
    pub port: u16,
    pub grace: Duration,
    /// Where the last of [`Self::FRONTENDS`] listens.
    pub side: Bind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bind {
    Port,
    /// From HAProxy 2.8 it cannot be enabled again.
    Abstract,
    /// It is always OPEN.
    Nothing,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Backend {
    pub name: ProxyName,
    #[serde(default, skip_serializing_if = "is_default")]
    pub disabled: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub balance: Balance,
    pub servers: Vec<Arc<ServerLine>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Balance {
    #[default]
    RoundRobin,
    First,
    /// Round robin, but every tenth request has a cookie for the first server.
    Cookie,
    /// The same with `option persist`.
    Persist,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    pub inter: Period,
    pub rise: u32,
    pub fall: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ServerLine {
    pub row: RowId,
    /// `None` for a DNS slot that has no address.
    pub origin: Option<Origin>,
    /// The address comes from a name, so `init-addr last` applies.
    #[serde(default, skip_serializing_if = "is_default")]
    pub slot: bool,
    pub weight: u32,
    #[serde(default, skip_serializing_if = "is_default")]
    pub backup: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub disabled: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub check: Option<Timing>,
    /// The `agent-inter` of its agent check.
    #[serde(default, skip_serializing_if = "is_default")]
    pub agent: Option<Period>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub track: Option<RowId>,
    /// `init-state fully-up`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fully_up: bool,
    /// Its check passes only while its machine is the primary, or only while it is not.
    #[serde(default, skip_serializing_if = "is_default")]
    pub as_primary: Option<bool>,
}

impl ServerLine {
    pub fn new(row: RowId, origin: Origin) -> Self {
        Self {
            row,
            origin: Some(origin),
            slot: false,
            weight: 100,
            backup: false,
            disabled: false,
            check: None,
            agent: None,
            track: None,
            fully_up: false,
            as_primary: None,
        }
    }

    /// Rise and fall, which a server has even without a check.
    pub fn rise_and_fall(&self) -> (u32, u32) {
        self.check.map_or((2, 3), |check| (check.rise, check.fall))
    }
}

impl Config {
    pub const FRONTENDS: [&str; 3] = ["http", "health", "side"];

    /// Its side frontend and its backends, as the real program reads them.
    pub fn text(&self) -> String {
        let mut out = String::from_iter(
            (!self.grace.is_zero()).then(|| format!("global\n grace {}\n", self.grace.as_millis())),
        );
        out += "frontend side\n";
        out.extend(
            (self.side == Bind::Abstract).then(|| format!(" bind abns@hafleet-model-{}\n", self.port)),
        );
        for backend in &self.backends {
            out += &format!("backend {}\n option tcp-check\n", backend.name);
            out.extend(backend.disabled.then_some(" disabled\n"));
            for line in &backend.servers {
                let address = line.origin.map_or("none".into(), |origin| origin.to_string());
                let host = if line.slot { "slot.invalid" } else { &address };
                out += &format!(" server {} {host}:{} weight {}", line.row.server, self.port, line.weight);
                out.extend(line.slot.then(|| format!(" init-addr last,{address}")));
                out.extend(line.backup.then_some(" backup"));
                out.extend(line.disabled.then_some(" disabled"));
                out.extend(line.fully_up.then_some(" init-state fully-up"));
                out.extend(line.track.as_ref().map(|row| format!(" track {row}")));
                out.extend(line.check.map(|Timing { inter, rise, fall }| {
                    format!(" check inter {0} downinter {0} rise {rise} fall {fall}", inter.0.as_millis())
                }));
                out.extend(line.agent.map(|inter| {
                    format!(" agent-check agent-inter {} agent-port {}", inter.0.as_millis(), self.port + 1)
                }));
                out += "\n";
            }
        }
        out
    }

    pub fn lines(&self) -> impl Iterator<Item = &Arc<ServerLine>> {
        self.backends.iter().flat_map(|backend| &backend.servers)
    }
}
