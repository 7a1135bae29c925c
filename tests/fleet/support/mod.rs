//! Runs the real binary against a lab, and judges by the lab's sockets and origins.

pub mod agent;
pub mod clients;
pub mod dns;
mod haproxy;
pub mod machines;
pub mod maps;
pub mod runbooks;
pub mod servers;
pub mod soak;
pub mod terminal;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::{self, Read, Write},
    net::TcpStream,
    ops::Deref,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

pub use hafleet::unstable::lab::{self, Lab, LabNode, Origin, Shape};
pub use haproxy::*;

pub const HAFLEET: &str = env!("CARGO_BIN_EXE_hafleet");
/// The zone's servers and the canary, on the zone's nodes.
pub const ZONE_B: &str = "@canary *-us-east1-b* -z b";
pub const AT_ONCE: &str = "--wave 100% --interval 0 --yes";
pub const ONE_BY_ONE: &str = "--wave 1 --interval 0 --yes";
/// Two equal servers, so that either can go.
pub const PAIR: &str = "backend web\n server a {b} check\n server b {c} check\n";

pub type States = BTreeMap<String, BTreeMap<String, u8>>;

/// Four equal machines, each at an address of its own. Nothing listens there, and nothing checks.
pub const FOUR: &str = "backend web\n default-server weight 100\n server a 127.0.1.1:80\n server b 127.0.1.2:80\n server c 127.0.1.3:80\n server d 127.0.1.4:80\n";

pub struct Rig(pub Lab);

impl Deref for Rig {
    type Target = Lab;
    fn deref(&self) -> &Lab {
        &self.0
    }
}

/// Polls until `holds`, and fails by name if it never does.
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    lab::eventually(|| holds().then_some(()).ok_or_else(|| io::Error::other(what))).unwrap();
}

pub fn edit(path: &Path, edit: impl FnOnce(String) -> String) {
    let (text, new) = (edit(fs::read_to_string(path).unwrap()), path.with_extension("new"));
    fs::write(&new, text).unwrap();
    fs::rename(new, path).unwrap();
}

pub fn sh(folder: &Path, script: &str) -> String {
    lab::run(Command::new("sh").args(["-ec", script]).current_dir(folder)).unwrap()
}

/// A command that knows nothing of the user's home, agent or settings.
pub fn isolated(program: impl AsRef<std::ffi::OsStr>, home: &Path) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("PATH", std::env::var_os("PATH").unwrap())
        .env("HOME", home)
        .env("USER", "tester");
    command.current_dir(home).stdin(Stdio::null());
    command
}

pub fn in_the_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn words(line: &str) -> Vec<String> {
    shlex::split(line).unwrap()
}

impl Rig {
    pub fn new(shape: Shape) -> Self {
        Self(Lab::start(shape).unwrap())
    }

    pub fn direct(nodes: usize) -> Self {
        Self::new(Shape { nodes, ..Shape::default() })
    }

    pub fn ssh(nodes: usize) -> Self {
        Self::new(Shape { nodes, ssh: true, ..Shape::default() })
    }

    pub fn with(nodes: usize, backends: &str) -> Self {
        Self::new(Shape { nodes, backends: Some(backends.into()), ..Shape::default() })
    }

    pub fn pinned(nodes: usize, backends: &str) -> Self {
        Self::new(Shape { nodes, pins: true, backends: Some(backends.into()), ..Shape::default() })
    }

    /// Nodes with `PAIR`, behind an sshd whose PATH has only these programs, in the lab's `bin`.
    pub fn with_only(programs: &str, shape: Shape) -> Self {
        let sshd = shape.sshd.clone() + "\nForceCommand PATH={lab}/bin; eval \"$SSH_ORIGINAL_COMMAND\"";
        let rig = Self::new(Shape { ssh: true, backends: Some(PAIR.into()), sshd, ..shape });
        sh(&rig.folder, &format!("mkdir bin; for p in {programs}; do ln -s $(which $p) bin; done"));
        rig
    }

    /// `program` with this lab's inventory and state folder in its environment.
    pub fn program(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = isolated(program, &self.folder);
        command.env("HAFLEET_INVENTORY", self.inventory()).env("HAFLEET_STATE_DIR", self.state_folder());
        command
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = self.program(HAFLEET);
        command.args(words(line));
        command
    }

    pub fn spawn(&self, line: &str) -> Running {
        Running::start(&mut self.command(line))
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> Ran {
        self.spawn(line).finish()
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> Ran {
        self.run(line).exits(0)
    }

    /// Starts a watcher, and waits until it has seen every hold in place.
    pub fn watcher(&self, id: &str, flags: &str) -> Running {
        let mark = self.journal(id).with_extension("verified");
        let _ = fs::remove_file(&mark);
        let watcher = self.spawn(&format!("watch {id} {flags}"));
        until("the watcher has verified the change", || mark.exists());
        watcher
    }

    pub fn states(&self) -> States {
        self.nodes
            .iter()
            .map(|node| (node.name.clone(), lab::eventually(|| node.states()).unwrap()))
            .collect()
    }

    /// The row's admin bits on each node.
    pub fn bits(&self, row: &str) -> Vec<u8> {
        self.nodes.iter().map(|node| lab::eventually(|| node.states()).unwrap()[row]).collect()
    }

    pub fn weights(&self, row: &str) -> Vec<u32> {
        self.nodes.iter().map(|node| state_column(node, row, "srv_uweight").parse().unwrap()).collect()
    }

    /// Starts a roll that logs each machine, and returns once the command for `pauses_at` is waiting for the file `go`.
    pub fn roll_until(&self, pauses_at: &str, rest: &str) -> Running {
        let wait =
            format!("[ $HAFLEET_SERVER != {pauses_at} ] || until [ -e go -o ! -e log ]; do sleep 0.02; done");
        let roll = self.spawn(&format!("roll {rest} --run 'echo $HAFLEET_SERVER >> log; {wait}' --yes"));
        until("the command is running", || self.logged().iter().any(|name| name == pauses_at));
        roll
    }

    /// `baseline` with `ZONE_B`'s rows in MAINT.
    pub fn zone_b_held(&self, baseline: &States) -> States {
        let mut held = baseline.clone();
        for node in self.zone("b") {
            let rows = held.get_mut(&node.name).unwrap().iter_mut();
            rows.filter(|(row, _)| row.contains("-cny-") || row.contains("-us-east1-b"))
                .for_each(|(_, bits)| *bits |= 1);
        }
        held
    }

    pub fn journal(&self, id: &str) -> PathBuf {
        self.state_folder().join(format!("changes/lab/{id}.jsonl"))
    }

    pub fn edit_inventory(&self, change: impl FnOnce(String) -> String) {
        edit(&self.inventory(), change);
    }

    /// The lines that a test's commands have added to the file `log`.
    pub fn logged(&self) -> Vec<String> {
        fs::read_to_string(self.folder.join("log")).unwrap_or_default().lines().map(String::from).collect()
    }

    /// Writes a shell script into the lab's folder.
    pub fn script(&self, name: &str, text: &str) {
        fs::write(self.folder.join("script"), format!("#!/bin/sh\n{text}\n")).unwrap();
        // Copied by another process: a file that this one has open for writing cannot be run.
        sh(&self.folder, &format!("install script {name}"));
    }

    pub fn go(&self) {
        fs::write(self.folder.join("go"), "").unwrap();
    }

    /// Takes the last node out of the inventory. Returns the text that has it.
    pub fn unlist_last_node(&self) -> String {
        let whole = fs::read_to_string(self.inventory()).unwrap();
        self.edit_inventory(|text| text.rsplit_once("[[nodes]]").unwrap().0.into());
        whole
    }

    pub fn has_no_pins(&self) -> bool {
        self.nodes.iter().all(|node| !fs::read_to_string(node.state_file()).unwrap().contains("hafleet"))
    }

    pub fn without_keys(&self, names: &[&str]) {
        self.edit_inventory(|text| {
            text.lines()
                .filter(|line| !names.iter().any(|name| line.starts_with(name)))
                .map(|line| format!("{line}\n"))
                .collect()
        });
    }

    /// Puts lines first in the ssh config, where they win.
    pub fn prefer_in_ssh_config(&self, lines: &str) {
        edit(&self.folder.join("ssh_config"), |text| format!("{lines}\n{text}"));
    }

    /// Opens a request that stays open until the origins release it.
    pub fn hold_request(&self, port: u16, headers: &str) -> TcpStream {
        let before = self.origins.held();
        let stream = send(port, "/hold", headers);
        until("the request has arrived", || self.origins.held() > before);
        stream
    }

    pub fn nodes_with_file(&self, name: &str) -> BTreeSet<&str> {
        self.nodes
            .iter()
            .filter(|node| node.folder.join(name).exists())
            .map(|node| node.name.as_str())
            .collect()
    }
}

pub fn send(port: u16, path: &str, headers: &str) -> TcpStream {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).unwrap();
    write!(stream, "GET {path} HTTP/1.1\r\nhost: lab\r\nconnection: close\r\n{headers}\r\n").unwrap();
    stream
}

pub fn response(mut stream: TcpStream) -> String {
    let mut text = String::new();
    let _ = stream.read_to_string(&mut text); // a cut connection is an answer too
    text
}

pub fn kill(pid: u32, signal: &str) {
    sh(Path::new("/"), &format!("kill -{signal} {pid}"));
}

/// Puts lines first in the node's sshd_config, and waits until they count.
pub fn reconfigure_sshd(node: &LabNode, lines: &str) {
    edit(&node.folder.join("sshd_config"), |text| format!("{lines}\n{text}"));
    sh(&node.folder, "pid=$(cat sshd.pid); rm sshd.pid; kill -HUP $pid");
    until("sshd has read its config", || node.folder.join("sshd.pid").exists());
}

pub struct Running {
    pub child: Child,
    files: [tempfile::NamedTempFile; 2],
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let files = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let child =
            command.stdout(files[0].reopen().unwrap()).stderr(files[1].reopen().unwrap()).spawn().unwrap();
        Self { child, files }
    }

    fn read(&self, which: usize) -> String {
        String::from_utf8_lossy(&fs::read(&self.files[which]).unwrap()).into()
    }

    pub fn output(&self) -> String {
        self.read(0) + &self.read(1)
    }

    #[track_caller]
    pub fn wait_for_many(&self, text: &str, times: usize) -> &Self {
        let said = || {
            (self.output().matches(text).count() >= times)
                .then_some(())
                .ok_or_else(|| io::Error::other(self.output()))
        };
        lab::eventually(said).unwrap_or_else(|output| panic!("no {times} of {text:?} in:\n{output}"));
        self
    }

    #[track_caller]
    pub fn wait_for(&self, text: &str) -> &Self {
        self.wait_for_many(text, 1)
    }

    pub fn signal(&self, name: &str) {
        kill(self.child.id(), name);
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn finish(mut self) -> Ran {
        let started = Instant::now();
        while self.is_running() {
            assert!(started.elapsed() < Duration::from_secs(180), "it does not end:\n{}", self.output());
            std::thread::sleep(Duration::from_millis(5));
        }
        Ran { code: self.child.wait().unwrap().code(), stdout: self.read(0), all: self.output() }
    }

    #[track_caller]
    pub fn stop(self, signal: &str) -> Ran {
        self.signal(signal);
        self.finish()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Ran {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub all: String,
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}", self.all);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.all.contains(text), "no {text:?} in:\n{}", self.all);
        self
    }

    #[track_caller]
    pub fn never_says(self, text: &str) -> Self {
        assert!(!self.all.contains(text), "{text:?} in:\n{}", self.all);
        self
    }

    /// Every line of the output as JSON.
    pub fn json(&self) -> Vec<serde_json::Value> {
        self.stdout
            .lines()
            .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}")))
            .collect()
    }

    pub fn events(&self, kind: &str) -> Vec<serde_json::Value> {
        self.json().into_iter().filter(|event| event["event"] == kind).collect()
    }
}
