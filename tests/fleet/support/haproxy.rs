//! Configs and direct looks at HAProxy that several tests share.

use std::{
    io::{self, Write},
    net::TcpStream,
    process::Command,
};

use super::{LabNode, lab};

/// Sends `a`'s sticky clients to `a`, DRAIN or not.
pub const STICKY_PAIR: &str =
    "backend web\n cookie S insert\n server a {b} check cookie a\n server b {c} check cookie b\n";
/// One node a wave, and every wave but the first waits until the file `go` exists.
pub const UNTIL_GO: &str = "--wave 1 --interval 0 --gate 'test $HAFLEET_WAVE = 1 || test -e go' --yes";

/// An agent check's other end, which says whatever it was last told to.
pub struct CheckAgent {
    pub port: u16,
    pub says: std::sync::Arc<std::sync::Mutex<&'static str>>,
}

impl CheckAgent {
    pub fn start(first: &'static str) -> Self {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let agent =
            Self { port: listener.local_addr().unwrap().port(), says: std::sync::Arc::new(first.into()) };
        let says = agent.says.clone();
        std::thread::spawn(move || {
            listener
                .incoming()
                .flatten()
                .for_each(|mut asked| drop(writeln!(asked, "{}", says.lock().unwrap())))
        });
        agent
    }
}

/// A column of the row's line in `show servers state`.
pub fn state_column(node: &LabNode, row: &str, column: &str) -> String {
    let (backend, server) = row.split_once('/').unwrap();
    let reply = node.ask(&format!("show servers state {backend}")).unwrap();
    let mut lines =
        reply.lines().skip(1).map(|line| Vec::from_iter(line.trim_start_matches("# ").split(' ')));
    let at = lines.next().unwrap().iter().position(|name| *name == column).unwrap();
    lines.find(|fields| fields.get(3) == Some(&server)).unwrap()[at].into()
}

pub fn agent_is_on(node: &LabNode, row: &str) -> bool {
    state_column(node, row, "srv_agent_state").parse::<u8>().unwrap() & 4 != 0
}

pub fn is_open(request: &TcpStream) -> bool {
    request.set_nonblocking(true).unwrap();
    request.peek(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}

pub fn reconfigure(node: &LabNode, from: &str, to: &str) {
    node.edit_config(|config| config.replace(from, to)).and_then(|()| node.reload()).unwrap();
}

/// Major and minor version of the haproxy that the lab runs.
pub fn haproxy_version() -> (u32, u32) {
    let printed = lab::run(Command::new(lab::program("haproxy").unwrap()).arg("-v")).unwrap();
    let mut numbers =
        printed.split(' ').nth(2).unwrap().split(['.', '-']).map(|number| number.parse().unwrap());
    (numbers.next().unwrap(), numbers.next().unwrap())
}

/// Gives two addresses to each other's servers, and reloads.
pub fn swap_addresses(node: &LabNode, one: &str, other: &str) {
    let swapped = |config: String| config.replace(one, "FIRST").replace(other, one).replace("FIRST", other);
    node.edit_config(swapped).and_then(|()| node.reload()).unwrap();
}

/// Three equal servers, each at an origin of its own.
pub const TRIO: &str = "backend web\n server a {b} check\n server b {c} check\n server c {d} check\n";
