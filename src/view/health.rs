//! `status --health`: how each server is doing over all nodes, the worst first.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{ONE_SCREEN, shorten, table};
use crate::{
    model::{
        Admin, FleetName, Flow, NodeName, Observation, Period, ProxyName, Row, RowFilter, RowId, Sample,
        ServerName, Zone, range, text,
    },
    plan::{
        Site,
        capacity::{Burdens, Carrier, Part},
    },
};

/// A server is slow if it takes this many times as long as its backend's usual one, and this much longer.
const SLOW: (f64, f64) = (2.0, 20.0);
const LITTLE_HEADROOM: f64 = 0.1;

#[derive(Serialize)]
pub struct Health<'a> {
    fleet: &'a FleetName,
    sample: Period,
    nodes_read: usize,
    servers: Vec<Server<'a>>,
    zones: BTreeMap<&'a Zone, ZoneHealth<'a>>,
    /// Requests a second that HAProxy has answered with an error, with no server to blame.
    unserved: BTreeMap<&'a ProxyName, f64>,
    /// Nodes that have reloaded too often for their errors to be counted.
    reloading: Vec<&'a NodeName>,
    /// Nodes that could not be read, and why. They are in no sum.
    unknown: BTreeMap<&'a NodeName, &'a str>,
}

#[derive(Serialize)]
struct Server<'a> {
    row: &'a RowId,
    backend: &'a ProxyName,
    server: &'a ServerName,
    #[serde(flatten)]
    all: Figures,
    nodes: usize,
    /// On how many of them it fails its check, and on how many it is in DRAIN or MAINT.
    down: usize,
    out: usize,
    /// Of `down`: its machine serves in another backend.
    #[serde(skip)]
    in_another_role: usize,
    slow: bool,
    zones: BTreeMap<&'a Zone, Figures>,
}

#[derive(Serialize, Default)]
struct ZoneHealth<'a> {
    #[serde(flatten)]
    all: Figures,
    nodes: usize,
    worst: Option<&'a RowId>,
}

#[derive(Serialize, Default, Clone, Copy)]
#[serde(into = "Shown")]
struct Figures {
    flow: Flow,
    queue: u64,
    headroom: Option<f64>,
}

#[derive(Serialize)]
struct Shown {
    requests_per_second: f64,
    errors_per_second: f64,
    error_ratio: f64,
    latency_ms: Option<f64>,
    queue: u64,
    headroom: Option<f64>,
}

impl From<Figures> for Shown {
    fn from(Figures { flow, queue, headroom }: Figures) -> Self {
        let round = |number: f64| (number * 1000.0).round() / 1000.0;
        Self {
            requests_per_second: round(flow.requests),
            errors_per_second: round(flow.errors),
            error_ratio: round(flow.error_share()),
            latency_ms: flow.latency_ms().map(f64::round),
            queue,
            headroom: headroom.map(round),
        }
    }
}

impl Figures {
    fn add(&mut self, other: Self) {
        self.flow += other.flow;
        self.queue += other.queue;
        self.headroom = self.headroom.into_iter().chain(other.headroom).reduce(f64::min);
    }

    /// From 0 to 1, on a scale where a share of errors counts as itself.
    fn trouble(self) -> f64 {
        let is_full = self.queue > 0 || self.headroom.is_some_and(|it| it < LITTLE_HEADROOM);
        self.flow.error_share().max(if is_full { 0.04 } else { 0.0 })
    }

    fn cells(self) -> [String; 5] {
        let or_dash = |cell: Option<String>| cell.unwrap_or("-".into());
        let Self { flow, queue, headroom } = self;
        [
            format!("{:.*}", usize::from(flow.requests < 10.0), flow.requests),
            or_dash((flow.responses > 0.0).then(|| format!("{:.1}%", flow.error_share() * 100.0))),
            or_dash(flow.latency_ms().map(|it| format!("{it:.0}ms"))),
            queue.to_string(),
            or_dash(headroom.map(|it| format!("{:.0}%", it * 100.0))),
        ]
    }
}

impl Server<'_> {
    fn add(&mut self, row: &Row, is_in_another_role: bool) {
        let is_out = row.bits.effective() != Admin::Ready;
        self.nodes += 1;
        self.out += usize::from(is_out);
        self.down += usize::from(!is_out && !row.health.takes_traffic());
        self.in_another_role += usize::from(!is_out && is_in_another_role);
    }

    /// One that is down hurts nobody any more, so it comes after one that fails many requests or is slow.
    fn badness(&self, figures: Figures) -> (f64, f64, f64) {
        let down = if self.down > self.in_another_role { 0.03 } else { 0.0 };
        let slow = if self.slow { 0.05 } else { 0.0 };
        let latency = figures.flow.latency_ms().unwrap_or(-1.0);
        (figures.trouble().max(down).max(slow), latency, figures.flow.requests)
    }

    fn note(&self) -> String {
        let on = |what, nodes| (nodes > 0).then(|| format!("{what} on {nodes} of {}", self.nodes));
        let failing = Vec::from_iter(self.zones.iter().filter(|(_, it)| it.flow.errors > 0.0).map(|it| it.0));
        let only_from = (!failing.is_empty() && failing.len() < self.zones.len())
            .then(|| format!("errors only from {}", text::some_of(failing, 3)));
        let notes = [on("DOWN", self.down), on("out", self.out), self.slow.then(|| "slow".into()), only_from];
        text::join(notes.into_iter().flatten(), ", ")
    }
}

fn by_badness(a: (f64, f64, f64), b: (f64, f64, f64)) -> std::cmp::Ordering {
    a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)).then(a.2.total_cmp(&b.2))
}

impl<'a> Health<'a> {
    pub fn new(
        fleet: &'a FleetName,
        site: Site<'a>,
        samples: &'a BTreeMap<NodeName, Result<Sample, Observation>>,
        filter: &RowFilter,
        length: Period,
    ) -> Self {
        let read = Vec::from_iter(samples.iter().filter_map(|(name, it)| Some((name, it.as_ref().ok()?))));
        let measured = Vec::from_iter(read.iter().map(|(name, it)| (*name, it.measured())));
        let mut burdens = Burdens::of(site, measured.iter().map(|(name, it)| (*name, it)));
        // A server's limit is for all the nodes together.
        burdens.0.retain(|it, _| it.node().is_some() || samples.len() == site.nodes.len());
        let headroom = |carriers: [Carrier; 2]| {
            carriers.iter().filter_map(|it| burdens.0.get(it)?.headroom()).reduce(f64::min)
        };
        let (mut servers, mut zones) = (BTreeMap::new(), BTreeMap::<_, ZoneHealth>::new());
        let mut unserved = BTreeMap::new();
        let is_shown = |(id, row): &(&RowId, &Row)| filter.0.is_empty() || filter.matches(id, row.address());
        for (name, sample) in &read {
            let (zone, on) = (&site.nodes[*name].zone, |part| Carrier::On((*name).clone(), part));
            let (of_zone, in_another_role) = (zones.entry(zone).or_default(), sample.later.in_another_role());
            of_zone.nodes += 1;
            of_zone.all.add(Figures {
                headroom: headroom([Part::Requests, Part::Connections].map(on)),
                ..Figures::default()
            });
            let rows = sample.later.rows.iter().filter(|(_, row)| !row.bits.unresolved());
            for (id, row) in rows.filter(is_shown) {
                // Requests that wait in the backend's queue wait for every server that is full.
                let is_full = row.usable() && row.maxconn.is_some_and(|limit| row.sessions >= limit);
                let waiting =
                    sample.later.backends.get(&id.backend).filter(|_| is_full).map_or(0, |it| it.queue);
                let (flow, queue) = (sample.flow(id, row), row.queued);
                of_zone.all.add(Figures { flow, queue, headroom: None });
                let headroom = headroom([Carrier::Server(id.server.clone()), on(Part::Row(id.clone()))]);
                let figures = Figures { flow, queue: queue + waiting, headroom };
                let server = servers.entry(id).or_insert_with(|| Server {
                    row: id,
                    backend: &id.backend,
                    server: &id.server,
                    all: Figures::default(),
                    nodes: 0,
                    down: 0,
                    out: 0,
                    in_another_role: 0,
                    slow: false,
                    zones: BTreeMap::new(),
                });
                server.add(row, in_another_role.contains(id));
                server.all.add(figures);
                server.zones.entry(zone).or_default().add(figures);
            }
            for (backend, load) in &sample.later.backends {
                let rows = || sample.later.backend(backend);
                if rows().any(|it| is_shown(&it)) {
                    of_zone.all.queue += load.queue;
                    let refused = sample.rate(|it| Some(it.backends.get(backend)?.errors));
                    let refused = refused.filter(|it| *it > 0.0 && rows().all(|(_, row)| !row.usable()));
                    refused.into_iter().for_each(|rate| *unserved.entry(backend).or_default() += rate);
                }
            }
        }
        let mut servers = Vec::from_iter(servers.into_values());
        servers.chunk_by_mut(|a, b| a.backend == b.backend).for_each(mark_the_slow);
        servers.sort_by(|a, b| by_badness(b.badness(b.all), a.badness(a.all)));
        for (zone, health) in &mut zones {
            let troubled = servers.iter().filter_map(|it| Some((it.badness(*it.zones.get(zone)?), it.row)));
            health.worst =
                troubled.filter(|it| it.0.0 > 0.0).max_by(|a, b| by_badness(a.0, b.0)).map(|it| it.1);
        }
        Self {
            fleet,
            sample: length,
            nodes_read: read.len(),
            servers,
            zones,
            unserved,
            reloading: read.iter().filter(|(_, it)| !it.has_two_reads()).map(|it| it.0).collect(),
            unknown: samples
                .iter()
                .filter_map(|(name, it)| Some((name, it.as_ref().err()?.problem()?)))
                .collect(),
        }
    }

    pub fn render(&self, full: bool) -> String {
        let of_server = |it: &Server| {
            let [requests, errors, latency, queue, headroom] = it.all.cells();
            [it.row.to_string(), requests, errors, latency, queue, headroom, it.note()]
        };
        let of_zone = |(zone, it): (&&Zone, &ZoneHealth)| {
            let [requests, errors, latency, queue, headroom] = it.all.cells();
            let worst = it.worst.map(ToString::to_string).unwrap_or_default();
            [zone.to_string(), requests, errors, latency, queue, headroom, worst]
        };
        let header = |first, last| [first, "REQ/S", "ERRORS", "LATENCY", "QUEUE", "HEADROOM", last];
        let mut rest = Vec::from_iter(
            table(header("NODES IN", "WORST"), self.zones.iter().map(of_zone)).lines().map(String::from),
        );
        rest.extend(
            self.unserved
                .iter()
                .map(|(name, rate)| format!("NO SERVER in {name}: {rate:.0} errors a second")),
        );
        let reloading = range::fold(BTreeSet::from_iter(&self.reloading));
        rest.extend(
            (!reloading.is_empty()).then(|| format!("reloading, so errors are NOT counted: {reloading}")),
        );
        rest.extend(
            range::by_text(&self.unknown).iter().map(|(nodes, why)| format!("UNKNOWN {nodes}: {why}")),
        );
        let servers = table(header("SERVER", "NOTE"), self.servers.iter().map(of_server));
        let mut lines = Vec::from_iter(servers.lines().map(String::from));
        shorten(
            &mut lines,
            if full { usize::MAX } else { ONE_SCREEN.saturating_sub(rest.len() + 2).max(10) },
        );
        let title =
            format!("Fleet {}: {} over {}", self.fleet, text::count(self.nodes_read, "node"), self.sample);
        [vec![title], lines, vec![String::new()], rest]
            .concat()
            .iter()
            .map(|line| text::clean(line) + "\n")
            .collect()
    }
}

/// Of one backend's servers. Of two, the quicker is the usual one.
fn mark_the_slow(servers: &mut [Server]) {
    let mut latencies = Vec::from_iter(servers.iter().filter_map(|it| it.all.flow.latency_ms()));
    latencies.sort_by(f64::total_cmp);
    let Some(usual) = latencies.get(latencies.len().saturating_sub(1) / 2) else { return };
    for server in servers {
        server.slow =
            server.all.flow.latency_ms().is_some_and(|it| it > (usual * SLOW.0).max(usual + SLOW.1));
    }
}
