//! What a node's current worker said about itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use serde::Serialize;

use super::{ProxyName, RowId, Tables, keyword};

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

/// One generation of HAProxy. Pids repeat, and so do start times in whole seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Worker {
    pub pid: u32,
    pub started_us: u64,
}

/// Requests that have been answered, and the errors among them. In TCP a request is a connection.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Answers {
    pub responses: u64,
    pub errors: u64,
}

impl Answers {
    pub fn since(self, earlier: Self) -> Self {
        let responses = self.responses.saturating_sub(earlier.responses);
        Self { responses, errors: self.errors.saturating_sub(earlier.errors).min(responses) }
    }

    /// In percent.
    pub fn error_share(self) -> f64 {
        100.0 * self.errors as f64 / self.responses.max(1) as f64
    }
}

impl std::ops::Add for Answers {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self {
            responses: self.responses.saturating_add(other.responses),
            errors: self.errors.saturating_add(other.errors),
        }
    }
}

impl std::iter::Sum for Answers {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), std::ops::Add::add)
    }
}

/// A backend's answers since the worker started, and its queue now.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Load {
    pub responses: u64,
    pub errors: u64,
    pub queue: u64,
    /// In the record of a step: the part that came in the moments before it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lately: Option<Answers>,
}

impl Load {
    pub fn answers(self) -> Answers {
        Answers { responses: self.responses, errors: self.errors }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Frontend {
    pub open: bool,
    pub sessions: u64,
    pub maxconn: Option<u64>,
    pub total_sessions: u64,
    pub rate: u64,
    pub answers: Answers,
    /// Its 4xx responses.
    pub refusals: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Oddity {
    #[error("its name is repeated or unsafe")]
    Name,
    #[error("HAProxy's replies disagree about it")]
    Disputed,
    /// It takes no traffic, and refuses every command.
    #[error("its backend is disabled in the config")]
    DisabledBackend,
}

/// A server that is not among a snapshot's rows. It matters only if it is selected.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OddRow {
    pub backend: String,
    pub server: String,
    pub why: Oddity,
}

impl OddRow {
    pub fn is(&self, id: &RowId) -> bool {
        self.backend == id.backend.as_ref() && self.server == id.server.as_ref()
    }

    pub fn may_serve(&self) -> bool {
        self.why != Oddity::DisabledBackend
    }
}

impl std::fmt::Display for OddRow {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.backend, self.server)
    }
}

/// `show stat`. Its rows lack what only `show servers state` knows.
#[derive(Debug, Default)]
pub struct Stat {
    /// Of an old worker.
    pub pid: u32,
    pub unpublished: Vec<ProxyName>,
    pub rows: BTreeMap<RowId, Row>,
    pub odd_rows: Vec<OddRow>,
    pub backends: BTreeMap<ProxyName, Load>,
    pub frontends: BTreeMap<ProxyName, Frontend>,
}

impl Stat {
    /// The connections that have no server yet, if the row can be chosen for them. An old worker gives each one more request.
    pub fn clients_waiting_for(&self, id: &RowId) -> u64 {
        let is_balanced_to =
            |row: &Row| row.weight > 0 && ["UP", "no check"].iter().any(|it| row.status.starts_with(it));
        let clients: u64 = self.frontends.values().map(|it| it.sessions).sum();
        match self.rows.get(id).is_some_and(is_balanced_to) {
            true => clients.saturating_sub(self.rows.values().map(|row| row.sessions).sum()),
            false => 0,
        }
    }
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
    /// Of the whole process.
    pub maxconn: Option<u64>,
    pub rows: BTreeMap<RowId, Row>,
    pub odd_rows: Vec<OddRow>,
    pub backends: BTreeMap<ProxyName, Load>,
    pub frontends: BTreeMap<ProxyName, Frontend>,
    /// Backends that `unpublish backend` keeps traffic from.
    pub unpublished: Vec<ProxyName>,
    /// By `log-forward` sections, whose clients are in no frontend's row.
    pub logs_received: u64,
    /// With `nbproc`: the process's number from 1, and how many there are.
    pub process: (u32, u32),
    /// Only if entries of maps or ACLs are of interest.
    pub tables: Option<Arc<Tables>>,
    /// Only some backends were read at that time, and the rest earlier. No plan or verdict rests on it.
    pub is_partly_old: bool,
}

impl Snapshot {
    /// The odd row that stands where `id` should, and may be serving.
    pub fn odd(&self, id: &RowId) -> Option<&OddRow> {
        self.odd_rows.iter().find(|odd| odd.may_serve() && odd.is(id))
    }

    /// The servers of one backend.
    pub fn backend<'a>(&'a self, name: &'a ProxyName) -> impl Iterator<Item = (&'a RowId, &'a Row)> + Clone {
        self.rows.range(RowId::first_of(name)..).take_while(move |(id, _)| id.backend == *name)
    }

    pub fn backends_with_servers(&self) -> impl Iterator<Item = &ProxyName> {
        let mut last = None;
        self.rows.keys().map(|id| &id.backend).filter(move |name| last.replace(*name) != Some(name))
    }

    /// The rows that fail their check while their machine passes one elsewhere, as a database's primary among replicas.
    pub fn in_another_role(&self) -> BTreeSet<&RowId> {
        let passing = self.rows.iter().filter(|(_, row)| row.check.is_some() && row.usable());
        let passing = BTreeMap::from_iter(passing.map(|(id, row)| (row.address(), &id.backend)));
        let failing = self.rows.iter().filter(|(_, row)| row.has_failed() && !row.usable());
        failing
            .filter(|(id, row)| passing.get(&row.address()).is_some_and(|it| **it != id.backend))
            .map(|(id, _)| id)
            .collect()
    }

    /// The row, the one that it tracks, and so on.
    pub fn chain<'a>(&'a self, id: &RowId) -> impl Iterator<Item = (&'a RowId, &'a Row)> + use<'a> {
        const LONGEST: usize = 16;
        let tracked = |(_, row): &(&RowId, &Row)| self.rows.get_key_value(row.tracks.as_ref()?);
        std::iter::successors(self.rows.get_key_value(id), tracked).take(LONGEST)
    }

    /// Whether the row has been as it is for longer than the worker has run, and so is as a state file has it.
    pub fn has_loaded(&self, row: &Row) -> bool {
        row.unchanged_for > self.uptime + Duration::from_secs(2)
    }

    /// Major and minor version.
    pub fn release(&self) -> (u32, u32) {
        release_of(&self.version)
    }
}

/// The major and minor number of HAProxy's `Version`.
pub fn release_of(version: &str) -> (u32, u32) {
    let mut numbers = version.split(['.', '-']).map(|part| part.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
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
