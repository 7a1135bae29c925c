//! Servers and the rules by which their states change and spread to their trackers.

use std::{collections::BTreeMap, ops::Index, sync::Arc, time::Duration};

use super::{Config, Origin, ServerLine};
use crate::model::{Admin, ProxyName, RowId};

pub const FORCED_MAINT: u8 = 0x01;
pub const INHERITED_MAINT: u8 = 0x02;
pub const CONFIG_DISABLED: u8 = 0x04;
pub const FORCED_DRAIN: u8 = 0x08;
pub const INHERITED_DRAIN: u8 = 0x10;
pub const UNRESOLVED: u8 = 0x20;
pub const MAINT: u8 = FORCED_MAINT | INHERITED_MAINT | UNRESOLVED;
pub const DRAIN: u8 = FORCED_DRAIN | INHERITED_DRAIN;

/// What an operator can set on a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RowState {
    pub admin: Admin,
    pub weight: u32,
    pub agent_muted: bool,
}

#[derive(Debug)]
pub struct Server {
    pub line: Arc<ServerLine>,
    pub origin: Option<Origin>,
    pub port: u16,
    pub bits: u8,
    pub up: bool,
    pub weight: u32,
    pub check_enabled: bool,
    pub check_paused: bool,
    pub health: u32,
    pub last_check: Option<bool>,
    pub agent_enabled: bool,
    pub agent_up: bool,
    pub agent_heard: bool,
    pub tracks: Option<usize>,
    pub trackers: Vec<usize>,
    /// It is in a disabled backend.
    pub dormant: bool,
    pub total_sessions: u64,
    pub answered_500: u64,
    pub refused: u64,
    /// The part of a request that the balancer owes it, in weights.
    pub credit: u64,
    pub last_session: Option<Duration>,
    /// When it entered MAINT, and how many requests it has had since.
    pub in_maint: Option<(Duration, u64)>,
    /// The age that a state file has given its state, until that changes.
    pub loaded_age: u64,
}

impl Server {
    fn new(line: &Arc<ServerLine>, port: u16, dormant: bool) -> Self {
        let (rise, fall) = line.rise_and_fall();
        Self {
            line: line.clone(),
            origin: line.origin,
            port,
            bits: if line.disabled { FORCED_MAINT | CONFIG_DISABLED } else { 0 },
            up: !line.disabled,
            weight: line.weight,
            check_enabled: line.check.is_some() && !dormant,
            check_paused: line.disabled,
            health: match (line.disabled, line.fully_up) {
                (true, _) => 0,
                (false, true) => rise + fall - 1,
                (false, false) => rise,
            },
            last_check: None,
            agent_enabled: line.agent.is_some() && !dormant,
            agent_up: true,
            agent_heard: false,
            tracks: None,
            trackers: Vec::new(),
            dormant,
            total_sessions: 0,
            answered_500: 0,
            refused: 0,
            credit: 0,
            last_session: None,
            in_maint: None,
            loaded_age: 0,
        }
    }

    pub fn state(&self) -> RowState {
        let admin = match (self.bits & FORCED_MAINT, self.bits & FORCED_DRAIN) {
            (0, 0) => Admin::Ready,
            (0, _) => Admin::Drain,
            _ => Admin::Maint,
        };
        RowState { admin, weight: self.weight, agent_muted: self.line.agent.is_some() && !self.agent_enabled }
    }

    /// Its state with what it inherits.
    pub fn effective(&self) -> Admin {
        match (self.bits & MAINT, self.bits & DRAIN) {
            (0, 0) => Admin::Ready,
            (0, _) => Admin::Drain,
            _ => Admin::Maint,
        }
    }

    pub fn in_maintenance(&self) -> bool {
        self.bits & MAINT != 0
    }

    /// A sticky client would get through.
    pub fn reachable(&self) -> bool {
        self.up && !self.in_maintenance() && !self.dormant
    }

    /// The balancer would choose it.
    pub fn usable(&self) -> bool {
        self.reachable() && self.bits & DRAIN == 0 && self.weight > 0
    }

    pub fn full_health(&self) -> u32 {
        let (rise, fall) = self.line.rise_and_fall();
        rise + fall - 1
    }
}

#[derive(Debug)]
pub struct Servers {
    pub all: Vec<Server>,
    places: BTreeMap<RowId, usize>,
}

impl Index<usize> for Servers {
    type Output = Server;
    fn index(&self, at: usize) -> &Server {
        &self.all[at]
    }
}

impl Servers {
    pub fn new(config: &Config) -> Self {
        let mut all = Vec::new();
        for backend in &config.backends {
            all.extend(backend.servers.iter().map(|line| Server::new(line, config.port, backend.disabled)));
        }
        let places = all.iter().enumerate().map(|(at, server)| (server.line.row.clone(), at)).collect();
        let mut servers = Self { all, places };
        for at in 0..servers.all.len() {
            if let Some(tracked) = servers[at].line.track.as_ref().and_then(|row| servers.find(row)) {
                servers.all[at].tracks = Some(tracked);
                servers.all[tracked].trackers.push(at);
            }
        }
        servers
    }

    pub fn find(&self, row: &RowId) -> Option<usize> {
        self.places.get(row).copied()
    }

    /// The server at `at` and all that track it.
    pub fn with_trackers(&self, at: usize) -> Vec<usize> {
        self[at].trackers.iter().flat_map(|tracker| self.with_trackers(*tracker)).chain([at]).collect()
    }

    /// Of the backends of `row` and its trackers, those that have a usable server.
    pub fn serving_beside(&self, row: &RowId) -> Vec<ProxyName> {
        let backends = self
            .find(row)
            .into_iter()
            .flat_map(|at| self.with_trackers(at))
            .map(|at| &self[at].line.row.backend);
        backends.filter(|name| self.of(name).any(Server::usable)).cloned().collect()
    }

    pub fn of<'a>(&'a self, backend: &'a ProxyName) -> impl Iterator<Item = &'a Server> {
        self.places
            .range(RowId::first_of(backend)..)
            .take_while(move |(row, _)| row.backend == *backend)
            .map(|(_, at)| &self[*at])
    }

    pub fn set_admin(&mut self, at: usize, admin: Admin) {
        match admin {
            Admin::Ready => {
                self.clear_flag(at, FORCED_DRAIN);
                self.clear_flag(at, FORCED_MAINT);
            }
            Admin::Drain => {
                self.set_flag(at, FORCED_DRAIN);
                self.clear_flag(at, FORCED_MAINT);
            }
            Admin::Maint => {
                self.set_flag(at, FORCED_MAINT);
                self.clear_flag(at, FORCED_DRAIN);
            }
        }
    }

    pub fn set_flag(&mut self, at: usize, flag: u8) {
        let (kind, inherited) = kind_of(flag);
        let server = &mut self.all[at];
        let already = server.bits & kind != 0;
        server.bits |= flag;
        if already {
            return;
        }
        server.loaded_age = 0;
        if kind == MAINT {
            server.check_paused |= server.check_enabled;
            if server.check_enabled || server.up {
                server.health = 0;
            }
            server.up = false;
        }
        for tracker in server.trackers.clone() {
            self.set_flag(tracker, inherited);
        }
    }

    pub fn clear_flag(&mut self, at: usize, flag: u8) {
        let (kind, inherited) = kind_of(flag);
        let tracked_is_up = self[at].tracks.is_none_or(|tracked| self[tracked].up);
        let server = &mut self.all[at];
        let had = server.bits & flag != 0;
        server.bits &= !flag;
        if !had || server.bits & kind != 0 {
            return;
        }
        server.loaded_age = 0;
        if kind == MAINT {
            if server.check_enabled {
                server.check_paused = false;
                server.health = server.line.rise_and_fall().0;
            }
            if !server.line.fully_up {
                server.up = tracked_is_up && (!server.agent_enabled || server.agent_up);
            } else if !server.line.disabled {
                (server.up, server.health) = (true, server.full_health());
            }
        }
        for tracker in server.trackers.clone() {
            self.clear_flag(tracker, inherited);
        }
    }

    pub fn set_up(&mut self, at: usize, up: bool) {
        let server = &mut self.all[at];
        if server.in_maintenance() || server.up == up {
            return;
        }
        server.up = up;
        for tracker in server.trackers.clone() {
            self.set_up(tracker, up);
        }
    }
}

/// The flags of the same kind as `flag`, and the one that trackers get.
fn kind_of(flag: u8) -> (u8, u8) {
    if flag & MAINT != 0 { (MAINT, INHERITED_MAINT) } else { (DRAIN, INHERITED_DRAIN) }
}
