//! What a node's worker said about itself.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use serde::Serialize;

use super::{Answers, Load, ProxyName, Row, RowId, Tables};

/// One generation of HAProxy. Pids repeat, and so do start times in whole seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Worker {
    pub pid: u32,
    pub started_us: u64,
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
