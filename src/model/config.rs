//! What a node's haproxy.cfg says that the runtime API does not.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use super::{ProxyName, RowId, ServerName, Worker};

/// Whether a backend reads the global state file.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Loads {
    Yes,
    #[default]
    No,
    /// It hangs on an `.if` or a variable, or the backend is not in the text.
    Unknown,
}

#[derive(Debug, Default)]
pub struct Config {
    /// When its newest file was written, since 1970.
    pub written: Duration,
    /// Of its files, in order. None where the node has no `cksum`.
    pub checksums: Vec<u32>,
    /// `server-state-file`, under `server-state-base`.
    pub state_file: Option<PathBuf>,
    /// That is under an `.if`, so HAProxy may read another file, or none.
    pub is_state_file_conditional: bool,
    /// The addresses of its `stats socket` lines, each with whether it has `level admin`.
    pub sockets: Vec<(String, bool)>,
    pub zero_warning: bool,
    /// What `use_backend` rules work a name out from.
    pub routes: Vec<String>,
    /// How long an old worker accepts clients, and how long it then keeps their connections.
    pub grace: Duration,
    pub close_spread: Duration,
    pub backends: BTreeMap<String, BackendConfig>,
}

#[derive(Debug, Clone, Default)]
pub struct BackendConfig {
    pub loads: Loads,
    pub all_backups: bool,
    /// `stick on dst` keeps every client on one server, as Galera's writers need.
    pub all_stick: bool,
    /// The servers that `use-server` rules name.
    pub named: Vec<String>,
    /// Which servers it has hangs on an `.if` or a variable.
    pub is_conditional: bool,
    pub default_server: ServerConfig,
    pub servers: BTreeMap<String, ServerConfig>,
}

impl BackendConfig {
    /// A rule may work the name out for each request.
    pub fn may_name(&self, server: &ServerName) -> bool {
        self.named.iter().any(|name| name == server.as_ref() || name.contains(['%', '$']))
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ServerConfig {
    /// Unless it is given by a name or a variable.
    pub ip: Option<IpAddr>,
    pub port: Option<u16>,
    /// `init-state down` or `fully-down`.
    pub starts_down: bool,
    pub inter: Option<Duration>,
    pub down_inter: Option<Duration>,
}

impl Config {
    pub fn backend(&self, name: &ProxyName) -> Option<&BackendConfig> {
        self.backends.get(name.as_ref())
    }

    pub fn server(&self, row: &RowId) -> Option<&ServerConfig> {
        self.backend(&row.backend)?.servers.get(row.server.as_ref())
    }

    /// Whether a row that it disables can have got its address only at run time.
    ///
    /// After an edit, the address that the worker has read is unknown. Then only a slot's address counts as set at run
    /// time: the config gives a slot the same address as its neighbours, or one that is no other machine's.
    pub fn has_been_filled(&self, row: &RowId, at: SocketAddr, worker: Worker) -> bool {
        let Some((backend, server)) = self.backend(&row.backend).zip(self.server(row)) else { return true };
        let Some(ip) = server.ip else { return true };
        let alike = backend.servers.values().filter(|it| (it.ip, it.port) == (server.ip, server.port));
        let is_a_slot =
            alike.count() > 1 || ip.is_unspecified() || (ip.is_loopback() && !at.ip().is_loopback());
        let differs = ip != at.ip() || server.port != Some(at.port());
        differs && (is_a_slot || self.was_read_by(worker))
    }

    pub fn is_the_same_as(&self, other: &Self) -> bool {
        self.checksums == other.checksums && (!self.checksums.is_empty() || self.written == other.written)
    }

    /// Whether it is what the worker has read, and not an edit that waits for a reload.
    pub fn was_read_by(&self, worker: Worker) -> bool {
        // Some versions give the start in whole seconds.
        let rounding = if worker.started_us.is_multiple_of(1_000_000) { 1000 } else { 10 };
        self.written < Duration::from_micros(worker.started_us) + Duration::from_millis(rounding)
    }
}
