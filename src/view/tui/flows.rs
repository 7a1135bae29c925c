//! Each backend's and server's traffic over the whole fleet, worked out once a second from the
//! counters of two reads of each node.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;

use super::layout::Scene;
use crate::model::{self, Admin, NodeName, Observation, ProxyName, Row, Sample, ServerName, Snapshot, text};

/// Over less, a single error would look like a flood.
const SHORTEST_WINDOW: Duration = Duration::from_millis(900);

/// Why a server takes no new requests on a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Out {
    /// Of a backend: none of its servers takes any.
    NoServer,
    Down,
    NoAddress,
    NoWeight,
    Held(Admin),
}

impl Out {
    fn of(row: &Row) -> Option<Self> {
        match row.bits.effective() {
            _ if row.usable() => None,
            held @ (Admin::Drain | Admin::Maint) => Some(Self::Held(held)),
            Admin::Ready if row.bits.unresolved() => Some(Self::NoAddress),
            Admin::Ready if row.health.takes_traffic() => Some(Self::NoWeight),
            Admin::Ready => Some(Self::Down),
        }
    }
}

#[derive(Debug, Default)]
pub struct Flow {
    pub nodes: usize,
    pub out: BTreeMap<Out, usize>,
    pub sessions: u64,
    /// A second.
    pub requests: f64,
    /// A second. `None` until some node has been read twice.
    pub errors: Option<f64>,
}

impl Flow {
    fn add(&mut self, out: Option<Out>, sessions: u64, requests: f64, errors: Option<f64>) {
        self.nodes += 1;
        out.into_iter().for_each(|out| *self.out.entry(out).or_default() += 1);
        self.sessions += sessions;
        self.requests += requests;
        errors.into_iter().for_each(|errors| *self.errors.get_or_insert(0.0) += errors);
    }

    pub fn is_failing(&self) -> bool {
        self.errors.is_some_and(|errors| errors > 0.0)
    }
}

#[derive(Debug, Default)]
pub struct Backend {
    pub whole: Flow,
    pub servers: BTreeMap<ServerName, Flow>,
}

fn moved_to(window: Sample, now: &Arc<Snapshot>) -> Sample {
    match window.later.worker != now.worker || text::between(window.later.at, now.at) >= SHORTEST_WINDOW {
        true => Sample::new(Some(window.later), now.clone()),
        false => window,
    }
}

#[derive(Default)]
pub struct Flows {
    sampled: Option<Timestamp>,
    windows: BTreeMap<NodeName, Sample>,
    /// Summed only while somebody looks.
    sums: Option<BTreeMap<ProxyName, Backend>>,
}

impl Flows {
    pub fn sample(&mut self, scene: &Scene) {
        if self.sampled.is_some_and(|at| text::between(at, scene.now).as_secs() == 0) {
            return;
        }
        (self.sampled, self.sums) = (Some(scene.now), None);
        let mut before = std::mem::take(&mut self.windows);
        for (_, name, view) in scene.nodes.iter().filter(|it| !scene.board.is_unknown(it.2, scene.now)) {
            let Some(now) = view.observation.as_ref().and_then(Observation::snapshot) else { continue };
            let window = before.remove(*name).unwrap_or_else(|| Sample::new(None, now.clone()));
            self.windows.insert((*name).clone(), moved_to(window, now));
        }
    }

    /// Of all servers. `None` until some node has been read twice.
    pub fn total(&self) -> Option<model::Flow> {
        let mut sampled = self.windows.values().filter(|it| it.has_two_reads()).peekable();
        sampled.peek()?;
        Some(sampled.flat_map(|it| it.later.rows.iter().map(|(id, row)| it.flow(id, row))).sum())
    }

    /// How many nodes the sums are of.
    pub fn nodes(&self) -> usize {
        self.windows.len()
    }

    pub fn backends(&mut self) -> &BTreeMap<ProxyName, Backend> {
        self.sums.get_or_insert_with(|| {
            let mut sums = BTreeMap::new();
            self.windows.values().for_each(|window| add_node(&mut sums, window));
            sums
        })
    }
}

fn add_node(sums: &mut BTreeMap<ProxyName, Backend>, window: &Sample) {
    for name in window.later.backends_with_servers() {
        let backend = sums.entry(name.clone()).or_default();
        let (mut out, mut sessions, mut requests, mut errors) = (Some(Out::NoServer), 0, 0.0, None);
        for (id, row) in window.later.backend(name) {
            let asked = window.rate(|it| Some(it.rows.get(id)?.total_sessions)).unwrap_or(row.rate as f64);
            let failed = window.rate(|it| Some(it.rows.get(id)?.answers.errors));
            backend.servers.entry(id.server.clone()).or_default().add(
                Out::of(row),
                row.sessions,
                asked,
                failed,
            );
            out = out.filter(|_| !row.usable());
            sessions += row.sessions;
            requests += asked;
            errors = failed.map(|failed| failed + errors.unwrap_or(0.0)).or(errors);
        }
        // HAProxy's own 503s reach no server, and a TCP backend counts no responses.
        let answered = window.rate(|it| Some(it.backends.get(name)?.responses)).unwrap_or(0.0);
        let refused = window.rate(|it| Some(it.backends.get(name)?.errors));
        let errors = errors.into_iter().chain(refused).reduce(f64::max);
        backend.whole.add(out, sessions, answered.max(requests), errors);
    }
}
