//! Sends the same seeded commands and reloads to the model and to the first haproxy on PATH.

mod tables;
mod traffic;

use std::{
    collections::BTreeMap,
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    os::unix::net::UnixStream,
    sync::Arc,
    time::{Duration, Instant},
};

use super::*;
use crate::{
    lab::{self, Lab, LabNode, Shape},
    model::{Period, RowId},
};

const DEAD: Origin = Origin(1);
const SAYS_DOWN: Origin = Origin(2);
const SAYS_DRAIN: Origin = Origin(3);
/// Columns that count time or traffic, or that number things.
const UNCOMPARED: [&str; 15] = [
    "lastchg",
    "be_id",
    "srv_id",
    "srv_time_since_last_change",
    "srv_agent_port",
    "stot",
    "econ",
    "rate",
    "lastsess",
    "hrsp_1xx",
    "hrsp_2xx",
    "hrsp_3xx",
    "hrsp_4xx",
    "hrsp_5xx",
    "hrsp_other",
];

#[derive(Clone, Copy, PartialEq)]
enum Checks {
    /// One round at the start, so that what a command itself does stays to be seen.
    Once,
    /// So often that only where they lead can be compared.
    Often,
}

fn config(version: Version, port: u16, checks: Checks) -> Config {
    let inter = Period(Duration::from_millis(if checks == Checks::Once { 3_600_000 } else { 15 }));
    let check = Some(Timing { inter, rise: 2, fall: 3 });
    let plain = |row: &str| ServerLine::new(row.parse().unwrap(), Origin(0));
    let checked = |row| ServerLine { check, ..plain(row) };
    let tracker = |row, of: &str| ServerLine { track: of.parse().ok(), ..plain(row) };
    let mut web = vec![
        checked("web/up"),
        ServerLine { weight: 1, backup: true, ..plain("web/unchecked") },
        ServerLine { origin: Some(DEAD), ..checked("web/dead") },
        ServerLine { disabled: true, ..checked("web/parked") },
        ServerLine { check: Some(Timing { inter, rise: 1, fall: 1 }), ..plain("web/quick") },
        ServerLine { slot: true, ..checked("web/slot1") },
        ServerLine { slot: true, origin: None, ..checked("web/slot2") },
        ServerLine { fully_up: version == Version::V3_4, ..checked("web/eager") },
        ServerLine { agent: Some(inter), ..plain("web/agent") },
    ];
    // With one round, the outcome would hang on whether the check or the agent came first.
    if checks == Checks::Often {
        web.push(ServerLine { agent: Some(inter), origin: Some(SAYS_DOWN), ..checked("web/agent-down") });
        web.push(ServerLine { agent: Some(inter), origin: Some(SAYS_DRAIN), ..checked("web/agent-drain") });
    }
    let trackers = vec![
        tracker("echo/up", "web/up"),
        tracker("echo/dead", "web/dead"),
        tracker("echo/parked", "web/parked"),
    ];
    let backend = |name: &str, servers: Vec<ServerLine>| Backend {
        name: name.parse().unwrap(),
        disabled: name == "off",
        balance: Balance::RoundRobin,
        servers: servers.into_iter().map(Arc::new).collect(),
    };
    let backends = vec![backend("web", web), backend("echo", trackers), backend("off", vec![plain("off/a")])];
    // From 2.8 the model never enables `abns@` again, which the real program sometimes does.
    let side =
        if checks == Checks::Once && version == Version::V2_6 { Bind::Abstract } else { Bind::Nothing };
    Config { version, backends, port, grace: Duration::ZERO, side }
}

/// Origins that keep a connection until its client leaves, and their agents.
fn serve_origins(port: u16) {
    for (origin, says) in [(Origin(0), "up\n"), (SAYS_DOWN, "down\n"), (SAYS_DRAIN, "drain\n")] {
        let listen = |port| TcpListener::bind((origin.to_string(), port)).unwrap();
        let (server, agent) = (listen(port), listen(port + 1));
        std::thread::spawn(move || {
            for mut stream in server.incoming().flatten() {
                std::thread::spawn(move || io::copy(&mut stream, &mut io::sink()));
            }
        });
        std::thread::spawn(move || {
            agent.incoming().flatten().for_each(|mut stream| drop(stream.write_all(says.as_bytes())));
        });
    }
}

type Cells = BTreeMap<String, String>;

/// Each cell under the name of its row and column.
fn table(reply: &str, between: char, names: [usize; 2]) -> Cells {
    let mut lines = reply.lines().skip_while(|line| !line.starts_with("# "));
    let header: Vec<_> = lines.next().unwrap_or("# ")[2..].split(between).collect();
    let mut cells = Cells::new();
    for line in lines.filter(|line| !line.is_empty()) {
        let fields: Vec<_> = line.split(between).collect();
        for (column, cell) in header.iter().zip(&fields).filter(|(column, _)| !UNCOMPARED.contains(column)) {
            // The lowest bit says that a probe is under way, which in the model takes no time.
            let at_rest =
                cell.parse::<u8>().ok().filter(|_| ["srv_check_state", "srv_agent_state"].contains(column));
            let cell = at_rest.map_or((*cell).into(), |bits| (bits & !1).to_string());
            cells.insert(format!("{}/{} {column}", fields[names[0]], fields[names[1]]), cell);
        }
    }
    cells
}

struct Pair {
    lab: Lab,
    model: Daemon,
    config: Arc<Config>,
    origins: Origins,
    checks: Checks,
    now: Duration,
    history: Vec<String>,
}

impl Pair {
    fn start(checks: Checks) -> Self {
        let banner =
            lab::run(std::process::Command::new(lab::program("haproxy").unwrap()).arg("-v")).unwrap();
        let version = match banner.split_whitespace().nth(2).unwrap() {
            number if number < "2.7" => Version::V2_6,
            number if number < "3.1" => Version::V2_8,
            _ => Version::V3_4,
        };
        let ports = Box::leak(Box::new(lab::Ports::default()));
        let taken: Vec<_> = (0..4).map(|_| ports.take().unwrap()).collect();
        let port = taken.windows(2).find(|pair| pair[0] + 1 == pair[1]).unwrap()[0];
        serve_origins(port);
        let config = Arc::new(config(version, port, checks));
        let (backends, global) = (Some(config.text()), "max-spread-checks 1ms".into());
        let lab = Lab::start(Shape { nodes: 1, pins: true, backends, global, ..Shape::default() }).unwrap();
        let agents = [(SAYS_DOWN, AgentSays::Down), (SAYS_DRAIN, AgentSays::Drain)].into();
        let (origins, now) = (Origins { dead: vec![DEAD], agents, ..Origins::default() }, Duration::ZERO);
        let model = Daemon::start(100, config.clone(), "1\n", now);
        let mut pair = Self { lab, model, config, origins, checks, now, history: Vec::new() };
        pair.run_checks(1);
        pair.compare();
        pair
    }

    fn real(&self) -> &LabNode {
        &self.lab.nodes[0]
    }

    fn run_checks(&mut self, rounds_if_once: u32) {
        self.now += match self.checks {
            Checks::Once => Duration::from_secs(3600) * rounds_if_once,
            Checks::Often => Duration::from_secs(1),
        };
        self.model.advance(Surroundings {
            now: self.now,
            origins: &self.origins,
            clients: false,
            turned_away: false,
        });
    }

    fn ask_model(&mut self, line: &str) -> String {
        let mut reply = String::new();
        match Request::parse(line) {
            request @ (Request::ShowProcesses | Request::ToWorker(..)) => {
                self.model.answer(&request, self.now, &mut reply);
            }
            request => self.model.current.answer(&request, self.now, &mut reply),
        }
        reply
    }

    fn send(&mut self, line: &str) {
        self.history.push(line.into());
        let (real, model) = (self.real().ask(line).unwrap(), self.ask_model(line));
        // The words in which HAProxy reports a new address differ between versions.
        if !line.contains(" addr ") {
            assert_eq!(real.trim(), model.trim(), "after {:#?}", self.history);
        }
        self.run_checks(0);
        self.compare();
    }

    fn reload(&mut self, state_file: &str) {
        self.history.push(format!("a reload with {state_file}"));
        fs::write(self.real().state_file(), state_file).unwrap();
        self.real().reload().unwrap();
        self.model.reload(self.model.current.pid + 1, self.config.clone(), state_file, self.now);
        self.run_checks(1);
        self.compare();
    }

    /// Every cell that the model prints must come to be the real one.
    fn compare(&mut self) {
        let states = ["show servers state", "show servers state web"].map(|line| (line, ' ', [1, 3]));
        let stats = ["show stat", "show stat web 6 -1"].map(|line| (line, ',', [0, 1]));
        for (line, between, names) in states.into_iter().chain(stats) {
            let mut model = table(&self.ask_model(line), between, names);
            model.retain(|cell, _| {
                !cell.contains("/BACKEND ") || cell.ends_with("status") || cell.ends_with("scur")
            });
            // The model does not tell the agent's last word from its verdict.
            model.retain(|cell, _| !cell.ends_with(" agent_status"));
            // A server that is not being checked has a score, which means nothing.
            let servers = self.model.current.servers.all.iter();
            for server in servers.filter(|server| server.line.check.is_none() || server.check_paused) {
                model.remove(&format!("{} srv_check_health", server.line.row));
            }
            let started = Instant::now();
            loop {
                let real = table(&self.real().ask(line).unwrap(), between, names);
                let rows = |table: &Cells| table.keys().filter(|cell| cell.ends_with("name")).count();
                let wrong: Vec<_> = (model.iter().filter(|(cell, value)| real.get(*cell) != Some(value)))
                    .map(|(cell, value)| format!("{cell}: {value:?}, really {:?}", real.get(cell)))
                    .collect();
                let all_rows = rows(&real) == rows(&table(&self.ask_model(line), between, names));
                if wrong.is_empty() && all_rows {
                    break;
                }
                let last = &self.history[self.history.len().saturating_sub(12)..];
                assert!(started.elapsed().as_secs() < 10, "{line}: {wrong:#?} after {last:#?}");
                std::thread::sleep(Duration::from_millis(5));
            }
        }
    }

    fn random_command(&self, random: &mut fastrand::Rng) -> String {
        let rows: Vec<_> = self.config.lines().map(|line| line.row.to_string()).collect();
        let rows: Vec<_> = rows.iter().map(String::as_str).chain(["web/nobody", "nowhere/up"]).collect();
        let row = random.choice(rows).unwrap();
        let (switch, health) = (["enable", "disable"][random.usize(..2)], ["up", "down"][random.usize(..2)]);
        match random.u8(..14) {
            0 => format!("set server {row} health {health}"),
            1 => format!("set server {row} agent {health}"),
            2 => format!("set server {row} weight {}", random.choice([0, 1, 50, 256, 257]).unwrap()),
            3 => format!("set weight {row} {}%", random.choice([0, 10, 99, 100, 300]).unwrap()),
            4 => format!("{switch} agent {row}"),
            5 if row.ends_with("web/up") || row.ends_with("web/dead") => format!("{switch} health {row}"),
            6 => {
                format!("{switch} frontend {}", random.choice(["http", "health", "side", "nowhere"]).unwrap())
            }
            7 if row.contains("slot") => format!("set server {row} addr {}", Origin(random.u8(..2))),
            8 => format!("shutdown sessions server {row}"),
            _ => format!("set server {row} state {}", random.choice(["ready", "drain", "maint"]).unwrap()),
        }
    }

    fn random_state_file(&mut self, random: &mut fastrand::Rng) -> String {
        let mut file = String::from("1\n");
        for line in self.config.lines().filter(|_| random.u8(..3) == 0).collect::<Vec<_>>() {
            let (admin, agent) = (random.choice([0, 1, 8]).unwrap(), random.choice([0, 18]).unwrap());
            let (health, age) = if admin == 0 && line.check.is_some() { (1, 86_400) } else { (2, 0) };
            let (row, port) = (&line.row, self.config.port);
            let pin = format!(
                "0 {} 0 {} - {health} {admin} 1 1 {age} 1 0 0 0 {agent} 0 0 - {port} -",
                row.backend, row.server
            );
            file += &format!("# hafleet A\n{pin}\n");
        }
        match random.u8(..6) {
            0 => file + "nonsense\n",
            1 | 2 => file + &self.real().ask("show servers state").unwrap()[2..],
            _ => file,
        }
    }
}

fn follow_seeds(checks: Checks, seeds: std::ops::Range<u64>, commands: usize) {
    let mut pair = Pair::start(checks);
    for seed in seeds {
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..commands {
            let command = pair.random_command(&mut random);
            pair.send(&command);
        }
        let file = pair.random_state_file(&mut random);
        pair.reload(&file);
    }
}

#[test]
fn commands_and_reloads_do_the_same_at_once() {
    follow_seeds(Checks::Once, 0..40, 50);
}

#[test]
fn checks_and_agents_lead_to_the_same_states() {
    follow_seeds(Checks::Often, 100..112, 25);
}

#[test]
fn an_old_worker_lives_for_its_sessions_and_is_reached_only_through_the_master() {
    let mut pair = Pair::start(Checks::Once);
    let row = "echo/up".parse().unwrap();
    let mut client = TcpStream::connect(("127.0.0.1", pair.real().port)).unwrap();
    client.write_all(b"GET / HTTP/1.1\r\nhost: x\r\nx-backend: echo\r\n\r\n").unwrap();
    let around = Surroundings { now: pair.now, origins: &pair.origins, clients: true, turned_away: false };
    assert!(pair.model.current.open_session(&row, 0x10, Duration::from_secs(1 << 30), around));
    pair.compare();
    pair.send("set server web/up state maint");

    let (real_pid, model_pid) = (pair.real().worker().unwrap(), pair.model.current.pid);
    pair.reload("1\n");
    let both = |pair: &mut Pair, line: &str| {
        let real = pair.real().ask_master(&line.replace("PID", &real_pid.to_string())).unwrap();
        [real, pair.ask_model(&line.replace("PID", &model_pid.to_string()))]
    };
    let old_workers = |reply: String| crate::haproxy::parse::processes(&reply).unwrap().old_workers.len();
    assert_eq!(both(&mut pair, "show proc").map(old_workers), [1, 1]);
    for reply in both(&mut pair, "@!PID shutdown sessions server echo/up") {
        assert_eq!(reply.trim(), "Proxy is disabled.");
    }
    for reply in both(&mut pair, "@!PID show stat") {
        let cells = table(&reply, ',', [0, 1]);
        assert_eq!((&*cells["echo/up scur"], &*cells["http/FRONTEND status"]), ("1", "STOP"), "{reply}");
    }
    let listing = both(&mut pair, "@!PID show sess");
    let [real, model] = listing.map(|reply| crate::haproxy::parse::sessions(&reply).next().unwrap());
    assert_eq!(real.1, model.1);
    pair.real().ask_master(&format!("@!{real_pid} shutdown session {:#x}", real.0)).unwrap();
    pair.ask_model(&format!("@!{model_pid} shutdown session {:#x}", model.0));
    pair.now += Duration::from_secs(1);
    pair.run_checks(0);
    let mut gone = || (both(&mut pair, "show proc").map(old_workers) == [0, 0]).then_some(());
    lab::eventually(|| gone().ok_or(io::Error::other("an old worker is left"))).unwrap();
}

#[test]
fn an_idle_admin_connection_is_listed_until_its_timeout_closes_it() {
    let mut pair = Pair::start(Checks::Once);
    let mut idle = BufReader::new(UnixStream::connect(pair.real().folder.join("admin.sock")).unwrap());
    idle.get_mut().write_all(b"prompt\nset timeout cli 3\nshow cli level\n").unwrap();
    while !idle.by_ref().lines().next().unwrap().unwrap().ends_with("admin") {}
    pair.model.current.open_cli(0x10, pair.now);
    std::thread::sleep(Duration::from_millis(1200));
    pair.now += Duration::from_millis(1200);

    // The connection that asks is listed too.
    pair.model.current.open_cli(0x20, pair.now);
    let listed = |reply: String| -> Vec<_> {
        let wanted = |word: &&str| ["proto=", "fe=", "be=", "srv="].iter().any(|key| word.starts_with(key));
        let line =
            |line: &str| (line.split(' ').filter(wanted).collect::<String>(), line.contains(" age=0s "));
        reply.lines().filter(|line| !line.is_empty()).map(line).collect()
    };
    assert_eq!(listed(pair.real().ask("show sess").unwrap()), listed(pair.ask_model("show sess")));

    idle.get_mut().set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    idle.read_to_end(&mut Vec::new()).expect("HAProxy closes the connection");
}
