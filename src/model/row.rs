//! One server of one backend, as a worker has it.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use serde::Serialize;

use super::{Answers, RowId, keyword};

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

    /// With a DRAIN added: its own, or one that it inherits.
    pub fn drained(self, inherited: bool) -> Self {
        Self(self.0 | if inherited { 0x10 } else { 0x08 })
    }

    /// With these states in place of its own and its inherited one.
    pub fn with(self, own: Admin, inherited: Admin) -> Self {
        let bits = |state| match state {
            Admin::Ready => 0,
            Admin::Drain => 0x08,
            Admin::Maint => 0x01,
        };
        Self(self.0 & !0x1b | bits(own) | bits(inherited) << 1)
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

keyword!(Agent { None = "none", Enabled = "enabled", Disabled = "disabled" });

/// The last thing that an enabled agent said. It outlives a time with the agent switched off.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AgentWord {
    NotAskedYet,
    /// `up` or `down`.
    Health,
    /// Only a weight or a state, or no answer. HAProxy leaves the server's health as it is.
    Other,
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

/// What a row's weight does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Weighting {
    /// It sets the share of the requests, as far as is known.
    Requests,
    /// `leastconn`: the share of the open connections.
    Connections,
    /// A hash: the share of the keys.
    Keys,
    /// The backend takes only all of the weight or none.
    Static,
    /// `balance first` asks only whether it is 0.
    First,
    /// Each answer from DNS sets it again.
    SrvRecord,
}

impl Weighting {
    /// Why a weight other than the configured one would do nothing, if so.
    pub fn objection(self, weight: u32) -> Option<&'static str> {
        match self {
            Self::SrvRecord => Some("its SRV record sets the weight again"),
            Self::Static if weight > 0 => {
                Some("its backend balances statically, and takes only all of the weight or none")
            }
            Self::First if weight > 0 => {
                Some("its backend has `balance first`, which ignores any weight but 0")
            }
            _ => None,
        }
    }
}

/// The name from which a row has its address.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DnsName {
    pub host: Option<String>,
    pub srv_record: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Row {
    pub bits: AdminBits,
    pub health: Health,
    /// The status column, for people only.
    pub status: Arc<str>,
    pub weight: u32,
    /// What it is balanced by in a slow start, if that is less.
    pub throttled_weight: Option<u32>,
    pub configured_weight: u32,
    pub weighting: Weighting,
    /// Where it comes in the config, among the rows of one read.
    pub place: u32,
    pub backup: bool,
    pub tracks: Option<RowId>,
    pub check: Option<Check>,
    /// It has a check, which somebody has switched off.
    pub check_off: bool,
    pub agent: Agent,
    pub agent_word: AgentWord,
    pub name: Option<Arc<DnsName>>,
    pub ip: Option<IpAddr>,
    pub port: u16,
    /// Open and queued sessions.
    pub sessions: u64,
    pub queued: u64,
    pub maxconn: Option<u64>,
    /// To connect and to get the response's headers: HAProxy's moving average.
    pub latency_ms: u64,
    pub total_sessions: u64,
    /// Since the worker started. The errors are 5xx responses, failed connections, broken responses and requests that
    /// were sent elsewhere after a failure.
    pub answers: Answers,
    /// Its 4xx responses.
    pub refusals: u64,
    /// In a TCP backend: the bytes that its ended sessions have sent it, and that it has sent them.
    pub bytes: Option<(u64, u64)>,
    /// Since its last session, and since its state or health last changed. Both count the clock's whole seconds.
    pub idle_for: Option<Duration>,
    pub unchanged_for: Duration,
    /// Sessions in the last second.
    pub rate: u64,
    /// The same from two reads. `rate` is a whole number, and far off below a few a second.
    pub measured_rate: Option<f64>,
}

impl Row {
    pub fn requests_a_second(&self) -> f64 {
        self.measured_rate.unwrap_or(self.rate as f64)
    }

    /// Whether it looks as if a check had passed since the server left MAINT or the worker started.
    ///
    /// Both events set the score to `rise` and call the server up, and only a pass lifts it higher.
    /// With `fall 1` or `init-state fully-up` it looks so at once, which the safe return allows for.
    pub fn looks_passed(&self) -> bool {
        self.health.takes_traffic()
            && self.check.is_none_or(|check| {
                check.last_passed == Some(true) && (check.score > check.rise || check.fall == 1)
            })
    }

    /// Whether its last check has failed.
    pub fn has_failed(&self) -> bool {
        self.check.is_some_and(|check| check.last_passed == Some(false))
    }

    /// Whether it has had a session within about that long.
    pub fn was_used_within(&self, length: Duration) -> bool {
        self.idle_for.is_some_and(|idle| idle <= length)
    }

    /// Where its requests go.
    pub fn address(&self) -> Option<SocketAddr> {
        self.ip.filter(|_| !self.bits.unresolved()).map(|ip| SocketAddr::new(ip, self.port))
    }

    /// Whether it is given requests if its checks pass.
    pub fn would_serve(&self) -> bool {
        self.weight > 0 && self.bits.effective() == Admin::Ready && !self.bits.unresolved()
    }

    /// Somebody has marked it down, and no check, agent or tracked server will bring it up.
    pub fn is_marked_down(&self) -> bool {
        let has_a_judge = self.check.is_some() || self.tracks.is_some() || self.agent != Agent::None;
        self.would_serve() && self.health == Health::Down && !has_a_judge
    }

    pub fn usable(&self) -> bool {
        self.would_serve() && self.health.takes_traffic()
    }

    pub fn condition(&self) -> RowCondition {
        RowCondition {
            failing: self.bits.effective() != Admin::Maint && !self.health.takes_traffic(),
            config_disabled: self.bits.config_disabled(),
            share: 0,
            address: self.address(),
            configured_weight: self.configured_weight,
        }
    }
}

/// What was true of a row, and is not for a change to set.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct RowCondition {
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub failing: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub config_disabled: bool,
    /// Its percentage of the backend's requests.
    pub share: u8,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<SocketAddr>,
    #[serde(skip)]
    pub configured_weight: u32,
}

impl RowCondition {
    /// It was a machine, and not an empty slot.
    pub fn had_address(&self) -> bool {
        self.address.is_some() || self.share > 0
    }
}
