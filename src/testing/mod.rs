//! What unit tests share.

pub mod story;

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use proptest::test_runner::{Config, RngSeed};

use crate::model::{AdminBits, Agent, AgentWord, Health, Node, Row, Snapshot, Socket, Via, Worker};

pub const VERSIONS: [&str; 3] = ["2.6.12", "2.8.0", "3.4.0"];

/// A reply captured from that version of HAProxy.
pub fn reply(version: &str, name: &str) -> String {
    std::fs::read_to_string(format!("{}/tests/fixtures/replies/{version}/{name}", env!("CARGO_MANIFEST_DIR")))
        .unwrap()
}

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(2025), failure_persistence: None, ..Config::default() }
}

pub fn node(name: &str, zone: &str, role: &str) -> Node {
    Node {
        name: name.parse().unwrap(),
        zone: zone.parse().unwrap(),
        role: role.parse().unwrap(),
        via: Via::Direct,
        exec: None,
        host: name.parse().unwrap(),
        port: None,
        user: None,
        socket: Socket::Unix("/nonexistent".into()),
        sudo: false,
        master_socket: None,
        state_file: None,
        pin_maps: false,
        ephemeral: false,
        pod: None,
    }
}

/// A healthy, unchecked, active server.
pub fn row(weight: u32) -> Row {
    Row {
        throttled_weight: None,
        bits: AdminBits(0),
        health: Health::Up,
        status: "UP".into(),
        weight,
        configured_weight: weight,
        check_off: false,
        weighting: crate::model::Weighting::Requests,
        place: 0,
        name: None,
        unchanged_for: Duration::ZERO,
        agent_word: AgentWord::Other,
        ip: None,
        backup: false,
        tracks: None,
        check: None,
        agent: Agent::None,
        port: 80,
        sessions: 0,
        queued: 0,
        maxconn: None,
        latency_ms: 0,
        measured_rate: None,
        total_sessions: 0,
        answers: Default::default(),
        refusals: 0,
        bytes: None,
        idle_for: None,
        rate: 0,
    }
}

pub fn snapshot(rows: impl IntoIterator<Item = (&'static str, Row)>) -> Snapshot {
    Snapshot {
        tables: None,
        is_partly_old: false,
        unpublished: Vec::new(),
        logs_received: 0,
        process: (1, 1),
        at: Timestamp::UNIX_EPOCH,
        worker: Worker { pid: 1, started_us: 1 },
        uptime: Duration::ZERO,
        version: "2.8.0".into(),
        admin_level: true,
        maxconn: None,
        rows: rows.into_iter().map(|(id, row)| (id.parse().unwrap(), row)).collect(),
        odd_rows: Vec::new(),
        backends: BTreeMap::new(),
        frontends: BTreeMap::new(),
    }
}
