//! What a node's current worker said about itself.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{ProxyName, RowId, keyword};

keyword!(
    /// An administrative state, ordered from loose to strict.
    Admin { Ready = "ready", Drain = "drain", Maint = "maint" }
);

impl Admin {
    /// The state as HAProxy's own status column spells it.
    pub fn label(self) -> &'static str {
        match self {
            Self::Ready => "READY",
            Self::Drain => "DRAIN",
            Self::Maint => "MAINT",
        }
    }
}

/// `srv_admin_state`. The status text hides some of these bits, so they are the only truth.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AdminBits(pub u8);

impl AdminBits {
    fn state(self, maint: u8, drain: u8) -> Admin {
        match (self.0 & maint, self.0 & drain) {
            (0, 0) => Admin::Ready,
            (0, _) => Admin::Drain,
            _ => Admin::Maint,
        }
    }

    /// What `set server ... state` sets and clears.
    pub fn own(self) -> Admin {
        self.state(0x01, 0x08)
    }

    /// What comes from a tracked server.
    pub fn inherited(self) -> Admin {
        self.state(0x02, 0x10)
    }

    pub fn effective(self) -> Admin {
        self.own().max(self.inherited())
    }

    /// The config says `disabled`. Only a marker: with no other bit the server is serving.
    pub fn config_disabled(self) -> bool {
        self.0 & 0x04 != 0
    }

    /// No address: failed DNS, or an empty `server-template` slot.
    pub fn unresolved(self) -> bool {
        self.0 & 0x20 != 0
    }
}

keyword!(
    /// `srv_op_state`. A server in MAINT always reads as down.
    Health { Up = "up", Starting = "starting", Stopping = "nolb", Down = "down", Unknown = "unknown" }
);

impl Health {
    pub fn takes_traffic(self) -> bool {
        matches!(self, Self::Up | Self::Starting)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Agent {
    None,
    Enabled,
    Disabled,
}

/// A server's own health check.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Check {
    /// The last result, which outlives a MAINT; `None` before the first check.
    pub last_passed: Option<bool>,
    pub score: u32,
    pub rise: u32,
    pub fall: u32,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Row {
    pub bits: AdminBits,
    pub health: Health,
    /// The status column, for people only.
    pub status: Arc<str>,
    pub weight: u32,
    pub backup: bool,
    pub tracks: Option<RowId>,
    pub check: Option<Check>,
    pub agent: Agent,
    pub port: u16,
    /// Open and queued sessions.
    pub sessions: u64,
    pub total_sessions: u64,
    pub idle_for: Option<Duration>,
    /// Sessions in the last second.
    pub rate: u64,
}

impl Row {
    /// Whether a check has passed since the server last left MAINT or the worker started.
    ///
    /// Both events set the score to `rise` and call the server up, and only a pass lifts it
    /// higher. With `fall 1` it cannot go higher, so the planner marks such a server down first.
    pub fn freshly_passed(&self) -> bool {
        self.health.takes_traffic()
            && self.check.is_none_or(|check| {
                check.last_passed == Some(true) && (check.score > check.rise || check.fall == 1)
            })
    }

    pub fn usable(&self) -> bool {
        self.weight > 0
            && self.bits.effective() == Admin::Ready
            && !self.bits.unresolved()
            && self.health.takes_traffic()
    }

    pub fn baseline(&self) -> Baseline {
        Baseline {
            admin: self.bits.own(),
            failing: self.bits.effective() != Admin::Maint && !self.health.takes_traffic(),
            config_disabled: self.bits.config_disabled(),
            share: 0,
        }
    }
}

/// A row as it was before a change touched it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Baseline {
    pub admin: Admin,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub failing: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub config_disabled: bool,
    /// Its percentage of the backend's requests.
    pub share: u8,
}

/// One generation of HAProxy. Pids repeat, and so do start times in whole seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Worker {
    pub pid: u32,
    pub started_us: u64,
}

/// A backend's HTTP responses since the worker started, and its queue now.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub responses: u64,
    pub errors: u64,
    pub queue: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Frontend {
    pub open: bool,
    pub sessions: u64,
    pub total_sessions: u64,
    pub rate: u64,
}

/// One complete read of a node, all from one worker.
#[derive(Debug, Clone)]
pub struct Snapshot {
    /// When the read was asked for: the data is no older than this.
    pub at: Timestamp,
    pub worker: Worker,
    pub uptime: Duration,
    pub version: String,
    pub admin_level: bool,
    pub rows: BTreeMap<RowId, Row>,
    /// Backend and server of rows that no command can address: unsafe or repeated names.
    pub unaddressable: Vec<(String, String)>,
    pub backends: BTreeMap<ProxyName, Load>,
    pub frontends: BTreeMap<ProxyName, Frontend>,
}

impl Snapshot {
    /// Major and minor version.
    pub fn release(&self) -> (u32, u32) {
        let mut numbers = self.version.split(['.', '-']).map(|part| part.parse().unwrap_or(0));
        (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
    }
}

/// The result of looking at a node.
#[derive(Debug, Clone)]
pub enum Observation {
    Up(Arc<Snapshot>),
    /// The machine answered, and nothing listens on the socket.
    Stopped(String),
    Unknown(String),
}

impl Observation {
    pub fn snapshot(&self) -> Option<&Arc<Snapshot>> {
        match self {
            Self::Up(snapshot) => Some(snapshot),
            _ => None,
        }
    }

    pub fn problem(&self) -> Option<&str> {
        match self {
            Self::Up(_) => None,
            Self::Stopped(why) | Self::Unknown(why) => Some(why),
        }
    }
}
