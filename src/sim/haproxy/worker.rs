//! One worker process: its servers, frontends and sessions, and what commands do to them.

use super::traffic::Answers;
use std::{fmt::Write, sync::Arc, time::Duration};

use super::{
    Bind, Config, Lines, Origins, Request, RowState, RowWrite, TABLE_FILES, Table, Version,
    checks::ROUNDS_TO_SETTLE,
    server::{INHERITED_MAINT, Servers, UNRESOLVED},
};
use crate::model::RowId;

/// Clients make one short request to each backend this often, on a quiet site and on a busy one.
const BETWEEN_REQUESTS: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(2)];

/// What a worker meets outside itself.
#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    pub now: Duration,
    pub origins: &'a Origins,
    /// The outer balancer sends clients to this node.
    pub clients: bool,
    /// The frontend answers them with a 503.
    pub turned_away: bool,
}

#[derive(Debug)]
pub struct Session {
    pub handle: u64,
    /// The server that it is on; `None` for a connection to the admin socket.
    pub server: Option<usize>,
    pub opened: Duration,
    pub ends: Duration,
}

#[derive(Debug)]
pub struct Worker {
    pub pid: u32,
    pub config: Arc<Config>,
    pub started: Duration,
    /// When it was told to stop.
    pub stopping: Option<Duration>,
    pub servers: Servers,
    pub sessions: Vec<Session>,
    pub tables: [Table; 2],
    /// For each of [`Config::FRONTENDS`].
    pub paused: [bool; 3],
    pub requests: u64,
    /// Those among them that the frontend has answered with a 503.
    pub turned_away: u64,
    /// For each backend of the config.
    pub answers: Vec<Answers>,
    /// Rows whose state an agent has changed, for the caller to take.
    pub moved_by_agents: Vec<(RowId, RowState)>,
    advanced: Duration,
    /// Checks cannot change anything after this.
    settled: Duration,
    longest_inter: Duration,
}

impl Worker {
    pub fn start(pid: u32, config: Arc<Config>, state_file: &str, now: Duration) -> Self {
        let mut servers = Servers::new(&config);
        servers.load(state_file);
        for at in 0..servers.all.len() {
            // Even if the state file has enabled the tracked server.
            if servers[at].tracks.is_some_and(|tracked| servers[tracked].line.disabled) {
                servers.set_flag(at, INHERITED_MAINT);
            }
            if servers[at].origin.is_none() && !servers[at].dormant {
                servers.set_flag(at, UNRESOLVED);
            }
        }
        let inters = config.lines().flat_map(|line| [line.check.map(|check| check.inter), line.agent]);
        let longest_inter = inters.flatten().map(|inter| inter.0).max().unwrap_or_default();
        let mut worker = Self {
            pid,
            answers: vec![Answers::default(); config.backends.len()],
            config,
            started: now,
            stopping: None,
            servers,
            sessions: Vec::new(),
            tables: TABLE_FILES.map(|(_, text)| Table::load(text)),
            paused: [false; 3],
            requests: 0,
            turned_away: 0,
            moved_by_agents: Vec::new(),
            advanced: now,
            settled: now,
            longest_inter,
        };
        worker.unsettle();
        worker
    }

    /// Something has changed that checks may react to.
    pub fn unsettle(&mut self) {
        self.settled = self.advanced + self.longest_inter * ROUNDS_TO_SETTLE;
        for server in &mut self.servers.all {
            server.in_maint = server.in_maintenance().then(|| server.in_maint.unwrap_or((self.advanced, 0)));
        }
    }

    pub fn listening(&self, now: Duration) -> bool {
        self.stopping.is_none_or(|since| now < since + self.config.grace)
    }

    pub fn takes_clients(&self, around: Surroundings) -> bool {
        around.clients && !self.paused[0] && self.listening(around.now)
    }

    /// Catches up with the time that has passed. It must be called before `around` changes.
    pub fn advance(&mut self, around: Surroundings) {
        let (from, now) = (self.advanced, around.now);
        if now == from {
            return;
        }
        self.advanced = now;
        self.sessions.retain(|session| session.ends > now);
        if from < self.settled && self.stopping.is_none() {
            for at in 0..self.servers.all.len() {
                let before = self.servers[at].state();
                self.servers.run_checks(at, from - self.started, now - self.started, around.origins);
                let server = &self.servers[at];
                if server.state() != before {
                    self.moved_by_agents.push((server.line.row.clone(), server.state()));
                    self.unsettle();
                }
            }
        }
        let ticks = |time: Duration| {
            (time.as_millis() / BETWEEN_REQUESTS[usize::from(around.origins.busy)].as_millis()) as u64
        };
        match if self.takes_clients(around) { ticks(now) - ticks(from) } else { 0 } {
            0 => {}
            new if around.turned_away => {
                (self.requests, self.turned_away) = (self.requests + new, self.turned_away + new)
            }
            new => self.balance(new, around.origins, now),
        }
    }

    pub(super) fn balance(&mut self, requests: u64, origins: &Origins, now: Duration) {
        self.requests += requests;
        let mut rest = &mut self.servers.all[..];
        for (backend, answers) in self.config.backends.iter().zip(&mut self.answers) {
            let servers;
            (servers, rest) = rest.split_at_mut(backend.servers.len());
            answers.balance(backend.balance, servers, requests, origins, now);
        }
    }

    /// A sticky client opens a long session, if the server lets it in.
    pub fn open_session(&mut self, row: &RowId, handle: u64, length: Duration, around: Surroundings) -> bool {
        let at =
            self.servers.find(row).filter(|at| self.servers[*at].reachable() && self.takes_clients(around));
        let Some(at) = at else { return false };
        let server = &mut self.servers.all[at];
        server.total_sessions += 1;
        server.last_session = Some(around.now);
        self.requests += 1;
        self.sessions.push(Session {
            handle,
            server: Some(at),
            opened: around.now,
            ends: around.now + length,
        });
        true
    }

    pub fn open_cli(&mut self, handle: u64, now: Duration) {
        self.sessions.push(Session { handle, server: None, opened: now, ends: Duration::MAX });
    }

    pub fn close(&mut self, handle: u64) -> bool {
        let before = self.sessions.len();
        self.sessions.retain(|session| session.handle != handle);
        self.sessions.len() < before
    }

    pub fn load_tables(&mut self, files: &[String; 2]) {
        self.tables = files.each_ref().map(|text| Table::load(text));
    }

    pub fn lines(&self) -> Lines {
        self.tables.each_ref().map(Table::lines)
    }

    pub fn state_of(&self, row: &RowId) -> Option<RowState> {
        self.servers.find(row).map(|at| self.servers[at].state())
    }

    /// Appends the reply, without the empty line that ends it.
    pub fn answer(&mut self, request: &Request, now: Duration, out: &mut String) {
        match request {
            Request::Nothing | Request::Prompt | Request::Quit | Request::SetTimeout(_) => {}
            Request::ShowLevel => out.push_str("admin\n"),
            Request::ShowInfo => self.show_info(now, out),
            Request::ShowServersState(backend) => self.show_servers_state(backend.as_deref(), out),
            Request::ShowStat { proxy, kinds } => self.show_stat(proxy.as_deref(), *kinds, now, out),
            Request::ShowSessions => self.show_sessions(now, out),
            Request::Row(row, write) => {
                if let Err(said) = self.write_row(row, write, now) {
                    let _ = writeln!(out, "{said}");
                }
                self.unsettle();
            }
            Request::ListTables(table) => self.tables[*table].list(*table, out),
            Request::Table(table, request) => self.tables[*table].answer(*table == 0, request, out),
            Request::Frontend { name, enabled } => out.push_str(self.switch_frontend(name, *enabled, now)),
            Request::CutSession(handle) if self.close(*handle) => {}
            Request::CutSession(_) => out.push_str("No such session (use 'show sess').\n"),
            Request::ShowProcesses | Request::ToWorker(..) | Request::Unknown(_) => {
                out.push_str("Unknown command\n");
            }
        }
    }

    fn switch_frontend(&mut self, name: &str, enabled: bool, now: Duration) -> &'static str {
        let Some(at) = Config::FRONTENDS.iter().position(|frontend| *frontend == name) else {
            return "No such frontend.\n";
        };
        let bind = if name == Config::FRONTENDS[2] { self.config.side } else { Bind::Port };
        match (self.listening(now), enabled, self.paused[at]) {
            (false, true, _) => "Frontend was previously shut down, cannot enable.\n",
            (false, false, _) => "Frontend was previously shut down, cannot disable.\n",
            (true, true, false) => "All sockets are already enabled.\n",
            (true, false, true) => "All sockets are already disabled.\n",
            (true, false, false) if bind == Bind::Nothing => "All sockets are already disabled.\n",
            (true, true, true) if bind == Bind::Abstract && self.config.version > Version::V2_6 => {
                "Failed to resume frontend, check logs for precise cause (port conflict?).\n"
            }
            (true, _, paused) => {
                self.paused[at] = !paused;
                ""
            }
        }
    }

    /// `Err` is whatever HAProxy says, which for an address it does even on success.
    fn write_row(&mut self, row: &RowId, write: &RowWrite, now: Duration) -> Result<(), String> {
        if !self.config.backends.iter().any(|backend| backend.name == row.backend) {
            return Err("No such backend.".into());
        }
        let at = self.servers.find(row).ok_or("No such server.")?;
        if self.servers[at].dormant || !self.listening(now) {
            return Err("Proxy is disabled.".into());
        }
        let server = &mut self.servers.all[at];
        match *write {
            RowWrite::State(admin) => self.servers.set_admin(at, admin),
            RowWrite::Health { .. } if server.tracks.is_some() => {
                return Err("cannot change health on a tracking server.".into());
            }
            RowWrite::Health { up } => {
                server.health = if up { server.full_health() } else { 0 };
                self.servers.set_up(at, up);
            }
            RowWrite::AgentHealth { .. } if !server.agent_enabled => {
                return Err("agent checks are not enabled on this server.".into());
            }
            RowWrite::AgentHealth { up } => {
                server.agent_up = up;
                self.servers.set_up(at, up);
            }
            RowWrite::Weight(257..) => {
                return Err("Absolute weight can only be between 0 and 256 inclusive.".into());
            }
            RowWrite::Weight(weight) => server.weight = weight,
            RowWrite::WeightShare(share) => {
                server.weight = (server.line.weight * share.min(25_600) / 100).min(256)
            }
            RowWrite::Address(origin, port) => {
                // A slot with no address cannot be given one, yet before 3.4 it leaves its maintenance.
                server.origin = server.origin.and(Some(origin));
                server.port = port.filter(|_| server.origin.is_some()).unwrap_or(server.port);
                if self.config.version < Version::V3_4 {
                    self.servers.clear_flag(at, UNRESOLVED);
                }
                return Err(format!("IP changed to '{origin}'"));
            }
            RowWrite::Agent { enabled: true } if server.line.agent.is_none() => {
                return Err("Agent was not configured on this server, cannot enable.".into());
            }
            RowWrite::Agent { enabled } => server.agent_enabled = enabled,
            RowWrite::Check { enabled: true } if server.line.check.is_none() => {
                if self.config.version > Version::V2_6 {
                    return Err("Health check was not configured on this server, cannot enable.".into());
                }
            }
            RowWrite::Check { enabled } => server.check_enabled = enabled,
            RowWrite::CutSessions => self.sessions.retain(|session| session.server != Some(at)),
        }
        Ok(())
    }
}
