//! A worker's replies to `show`. `show stat` and `show info` have only the fields that a
//! controller has a use for, since the rest would be most of a simulation's time.

use std::{fmt::Write, time::Duration};

use super::{
    Config, Version, Worker,
    server::{DRAIN, INHERITED_MAINT, Server, UNRESOLVED},
};
use crate::sim::EPOCH;

const STATE_HEADER: &str = "1\n# be_id be_name srv_id srv_name srv_addr srv_op_state srv_admin_state srv_uweight \
    srv_iweight srv_time_since_last_change srv_check_status srv_check_result srv_check_health srv_check_state \
    srv_agent_state bk_f_forced_id srv_f_forced_id srv_fqdn srv_port srvrecord srv_use_ssl srv_check_port \
    srv_check_addr srv_agent_addr srv_agent_port\n";
const STAT_HEADER: &str = "# pxname,svname,type,status,qcur,scur,stot,rate,hrsp_1xx,hrsp_2xx,hrsp_3xx,hrsp_4xx,\
    hrsp_5xx,hrsp_other,bck,tracked,lastsess,check_status,check_health,check_rise,check_fall,agent_status,addr,econ,lastchg,\n";

impl Worker {
    pub(super) fn show_info(&self, now: Duration, out: &mut String) {
        let (age, start) = (now - self.started, EPOCH + self.started);
        let _ = writeln!(
            out,
            "Name: HAProxy\nVersion: {}\nPid: {}\nUptime_sec: {}.{:06}\nStopping: {}\nStart_time_sec: {}.{:06}",
            self.config.version,
            self.pid,
            age.as_secs(),
            age.subsec_micros(),
            u8::from(self.stopping.is_some()),
            start.as_secs(),
            start.subsec_micros(),
        );
    }

    pub fn show_servers_state(&self, only: Option<&str>, out: &mut String) {
        if only.is_some_and(|name| !self.config.backends.iter().any(|backend| backend.name.as_ref() == name))
        {
            return out.push_str("Can't find backend.\n");
        }
        out.push_str(STATE_HEADER);
        for server in &self.servers.all {
            let line = &server.line;
            if only.is_some_and(|name| name != line.row.backend.as_ref()) {
                continue;
            }
            let _ = write!(out, "3 {} 1 {} ", line.row.backend, line.row.server);
            let _ = match server.origin {
                Some(origin) => write!(out, "{origin}"),
                None => write!(out, "-"),
            };
            let configured = |has: bool| u8::from(has && !server.dormant) << 1;
            let _ = writeln!(
                out,
                " {} {} {} {} 0 {} {} {} {} 0 0 {} {} - 0 0 - - 0",
                if server.up { 2 } else { 0 },
                server.bits,
                server.weight,
                line.weight,
                server.last_check.map_or("1 0", |passed| if passed { "6 3" } else { "8 2" }),
                server.health,
                configured(line.check.is_some())
                    | u8::from(server.check_enabled) << 2
                    | u8::from(server.check_paused) << 3,
                (configured(line.agent.is_some()) * 9) | (u8::from(server.agent_enabled) << 2),
                if line.slot { "slot.invalid" } else { "-" },
                server.port,
            );
        }
    }

    pub(super) fn show_stat(&self, only: Option<&str>, kinds: u8, now: Duration, out: &mut String) {
        let wanted = |name: &str| only.is_none_or(|only| only == name);
        let mut names = self.config.backends.iter().map(|backend| backend.name.as_ref());
        if !names.any(wanted) && !Config::FRONTENDS.into_iter().any(wanted) {
            return out.push_str("No such proxy.\n");
        }
        out.push_str(STAT_HEADER);
        let mut open = vec![0_u32; self.servers.all.len()];
        self.sessions.iter().filter_map(|session| session.server).for_each(|at| open[at] += 1);
        for (at, name) in Config::FRONTENDS.into_iter().enumerate() {
            let status = match (self.listening(now), self.paused[at]) {
                (false, _) => "STOP",
                (true, true) => "PAUSED",
                (true, false) => "OPEN",
            };
            let (sessions, total) = if at == 0 { (open.iter().sum(), self.requests) } else { (0, 0) };
            if kinds & 1 != 0 && wanted(name) {
                let errors = self.turned_away.min(total);
                let good = total - errors;
                let _ = writeln!(
                    out,
                    "{name},FRONTEND,0,{status},,{sessions},{total},0,0,{good},0,0,{errors},0,,,,,,,,,,,,"
                );
            }
        }
        let mut next = 0;
        for (backend, answers) in self.config.backends.iter().zip(&self.answers) {
            let places = next..next + backend.servers.len();
            next = places.end;
            if backend.disabled || !wanted(backend.name.as_ref()) {
                continue;
            }
            for at in places.clone().filter(|_| kinds & 4 != 0) {
                self.server_row(&self.servers[at], open[at], now, out);
            }
            if kinds & 2 != 0 {
                let serving = self.servers.all[places.clone()].iter().any(Server::usable);
                let (name, status) = (&backend.name, if serving { "UP" } else { "DOWN" });
                let (sessions, total) = (open[places].iter().sum::<u32>(), answers.requests);
                let (good, errors) = (total.saturating_sub(answers.errors), answers.errors);
                let _ = writeln!(
                    out,
                    "{name},BACKEND,1,{status},0,{sessions},{total},0,0,{good},0,0,{errors},0,,,,,,,,,,,,"
                );
            }
        }
    }

    fn server_row(&self, server: &Server, open: u32, now: Duration, out: &mut String) {
        let line = &server.line;
        let _ = write!(out, "{},{},2,", line.row.backend, line.row.server);
        self.status(server, out);
        let idle = server.last_session.map_or(-1, |last| (now.as_secs() - last.as_secs()).cast_signed());
        let rate = if idle == 0 { 10 } else { 0 };
        let _ = write!(
            out,
            ",0,{open},{},{rate},0,{},0,0,{},0,{},",
            server.total_sessions,
            server.total_sessions.saturating_sub(server.answered_500 + server.refused),
            server.answered_500,
            u8::from(line.backup)
        );
        let _ = line.track.as_ref().map(|tracked| write!(out, "{tracked}"));
        let _ = write!(out, ",{idle},");
        if server.check_enabled && !server.check_paused {
            let (rise, fall) = line.rise_and_fall();
            let last = server.last_check.map_or("INI", |passed| if passed { "L4OK" } else { "L4CON" });
            let _ = write!(out, "{last},{},{rise},{fall},", server.health);
        } else {
            out.push_str(",,,,");
        }
        out.push_str(match (server.agent_enabled, server.agent_heard, server.agent_up) {
            (false, ..) => ",",
            (true, false, _) => "INI,",
            (true, true, true) => "L7OK,",
            (true, true, false) => "L7STS,",
        });
        let _ = server.origin.map(|origin| write!(out, "{origin}:{}", server.port));
        let changed = server.in_maint.map_or(self.started, |(since, _)| since);
        let _ =
            writeln!(out, ",{},{},", server.refused, now.as_secs() - changed.as_secs() + server.loaded_age);
    }

    fn status(&self, server: &Server, out: &mut String) {
        let checked = std::iter::successors(Some(server), |server| Some(&self.servers[server.tracks?]));
        let checked = checked.last().unwrap_or(server);
        let (rise, fall) = checked.line.rise_and_fall();
        let score = |word: &str, out: &mut String| {
            let health = i64::from(checked.health);
            let (at, of) = if checked.up { (health - i64::from(rise) + 1, fall) } else { (health, rise) };
            let _ = write!(out, "{word} {at}/{of}");
        };
        let wavering = checked.check_enabled && checked.health < checked.full_health();
        let draining = server.bits & DRAIN != 0;
        match &server.line.track {
            _ if server.bits & UNRESOLVED != 0 => out.push_str("MAINT (resolution)"),
            Some(tracked) if server.bits & INHERITED_MAINT != 0 => {
                let _ = write!(out, "MAINT (via {tracked})");
            }
            _ if server.in_maintenance() => out.push_str("MAINT"),
            _ if !server.up && checked.agent_enabled && !checked.agent_up => out.push_str("DOWN (agent)"),
            _ if !server.up && checked.check_enabled && checked.health == 0 => out.push_str("DOWN"),
            _ if !server.up && (checked.agent_enabled || checked.check_enabled) => score("DOWN", out),
            _ if !server.up => out.push_str("DOWN"),
            _ if draining && checked.agent_enabled => out.push_str("DRAIN (agent)"),
            _ if wavering => score(if draining { "DRAIN" } else { "UP" }, out),
            _ if draining => out.push_str("DRAIN"),
            _ if checked.check_enabled => out.push_str("UP"),
            _ => out.push_str("no check"),
        }
    }

    pub(super) fn show_sessions(&self, now: Duration, out: &mut String) {
        for session in &self.sessions {
            let _ = write!(out, "{:#x}: ", session.handle);
            let _ = match session.server.map(|at| &self.servers[at].line.row) {
                Some(row) => {
                    write!(
                        out,
                        "proto=tcpv4 src=127.0.0.1:40000 fe=http be={} srv={}",
                        row.backend, row.server
                    )
                }
                None => write!(out, "proto=unix_stream src=unix:1 fe=GLOBAL be=<NONE> srv=<none>"),
            };
            let _ = writeln!(out, " ts=00 epoch=0 age={} calls=1 rate=0", human(now - session.opened));
        }
    }
}

/// The two largest units of a time, as HAProxy prints an age.
fn human(time: Duration) -> String {
    let seconds = time.as_secs();
    let units =
        [(seconds / 86_400, 'd'), (seconds / 3600 % 24, 'h'), (seconds / 60 % 60, 'm'), (seconds % 60, 's')];
    let shown = units.into_iter().filter(|(count, _)| *count > 0).take(2);
    let text: String = shown.map(|(count, unit)| format!("{count}{unit}")).collect();
    if text.is_empty() { "0s".into() } else { text }
}

pub(super) fn process_row(pid: u32, kind: &str, reloads: &str, age: Duration, version: Version) -> String {
    let seconds = age.as_secs();
    let age = format!(
        "{}d{:02}h{:02}m{:02}s",
        seconds / 86_400,
        seconds / 3600 % 24,
        seconds / 60 % 60,
        seconds % 60
    );
    format!("{pid:<15} {kind:<15} {reloads:<15} {age:<15} {version}\n")
}
