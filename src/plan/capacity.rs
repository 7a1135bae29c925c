//! What each server and node carries now and would carry after a move, beside what it can.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde::Serialize;

use super::{
    Proposal, Site,
    guards::Findings,
    traffic::{self, Split},
};
use crate::model::{Config, Guard, NodeName, ProxyName, Row, RowId, ServerName, Snapshot};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Carrier {
    /// Its requests a second, over all nodes.
    Server(ServerName),
    On(NodeName, Part),
}

/// What is counted on one node.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    /// A second.
    Requests,
    Connections,
    Frontend(ProxyName),
    Row(RowId),
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Burden {
    pub before: f64,
    pub after: f64,
    pub limit: Option<f64>,
}

impl Burden {
    /// The share of the limit that is free now, which is below 0 past it.
    pub fn headroom(self) -> Option<f64> {
        Some(1.0 - self.before / self.limit?)
    }
}

impl Carrier {
    pub fn node(&self) -> Option<&NodeName> {
        if let Self::On(node, _) = self { Some(node) } else { None }
    }

    /// That much of what it carries, beside its limit.
    pub fn amount(&self, carried: f64, limit: f64) -> String {
        match self {
            Self::Server(_) | Self::On(_, Part::Requests) => {
                format!("{carried:.0} requests a second, and its limit is {limit}")
            }
            Self::On(..) => format!("{} connections, and its maxconn is {limit}", carried.ceil()),
        }
    }
}

/// Without the node.
impl fmt::Display for Carrier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Server(name) => name.fmt(f),
            Self::On(_, Part::Row(id)) => id.fmt(f),
            Self::On(_, Part::Frontend(name)) => write!(f, "the frontend {name}"),
            Self::On(_, Part::Requests | Part::Connections) => f.write_str("the node"),
        }
    }
}

/// The requests a second of a server or a node that a move changes.
#[derive(Debug, Clone, Serialize)]
pub struct RateShift {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub server: Option<ServerName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<NodeName>,
    #[serde(flatten)]
    pub burden: Burden,
}

#[derive(Default)]
pub struct Burdens(pub BTreeMap<Carrier, Burden>);

pub fn carries_anything(snapshot: &Snapshot) -> bool {
    snapshot.rows.values().any(|row| row.sessions > 0 || row.requests_a_second() > 0.0)
        || snapshot.frontends.values().any(|it| it.sessions > 0)
}

/// The requests a second and the sessions that the rows of the moved backends will have. `announced` is the proposal's
/// node with what other changes are about to do.
pub fn after_move(
    proposal: &Proposal,
    announced: &Snapshot,
    config: Option<&Config>,
) -> Vec<(RowId, f64, f64)> {
    let mut all = Vec::new();
    for shift in traffic::shifts(announced, &proposal.overlay()) {
        let rows = Vec::from_iter(proposal.snapshot.backend(shift.backend));
        let all_backups = config.and_then(|it| it.backend(shift.backend)).is_some_and(|it| it.all_backups);
        let spread = |what| shift.after.spread(&Split::of(&rows), &rows, all_backups, what);
        let both = spread(Row::requests_a_second).into_iter().zip(spread(|row| row.sessions as f64));
        all.extend(rows.iter().zip(both).map(|((id, _), (rate, sessions))| ((*id).clone(), rate, sessions)));
    }
    all
}

impl Burdens {
    pub fn of<'a>(site: Site, nodes: impl IntoIterator<Item = (&'a NodeName, &'a Snapshot)>) -> Self {
        let (mut all, mut servers) = (Self::default(), BTreeMap::<_, f64>::new());
        for (name, snapshot) in nodes {
            let on = |part| Carrier::On(name.clone(), part);
            let mut has_maxconn = |part: &dyn Fn() -> Part, open: u64, maxconn: Option<u64>| {
                maxconn.into_iter().for_each(|limit| all.set(on(part()), open as f64, Some(limit as f64)));
            };
            let clients = snapshot.frontends.values().map(|it| it.sessions).sum();
            has_maxconn(&|| Part::Connections, clients, snapshot.maxconn);
            for (name, it) in snapshot.frontends.iter().filter(|(_, it)| it.maxconn != snapshot.maxconn) {
                has_maxconn(&|| Part::Frontend(name.clone()), it.sessions, it.maxconn);
            }
            for (id, row) in &snapshot.rows {
                has_maxconn(&|| Part::Row(id.clone()), row.sessions, row.maxconn);
                *servers.entry(&id.server).or_default() += row.requests_a_second();
            }
            let limit = site.nodes.get(name).and_then(|node| site.capacity.nodes.of(node.role.as_ref()));
            all.set(on(Part::Requests), snapshot.rows.values().map(Row::requests_a_second).sum(), limit);
        }
        for (name, rate) in servers {
            all.set(Carrier::Server(name.clone()), rate, site.capacity.servers.of(name.as_ref()));
        }
        all
    }

    fn set(&mut self, carrier: Carrier, before: f64, limit: Option<f64>) {
        self.0.insert(carrier, Burden { before, after: before, limit });
    }

    fn add(&mut self, carrier: Carrier, more: f64) {
        self.0.entry(carrier).and_modify(|it| it.after += more);
    }

    pub fn move_rows(&mut self, proposal: &Proposal, announced: &Snapshot, config: Option<&Config>) {
        for (id, rate, sessions) in after_move(proposal, announced, config) {
            let row = &proposal.snapshot.rows[&id];
            self.add(Carrier::Server(id.server.clone()), rate - row.requests_a_second());
            self.add(Carrier::On(proposal.node.clone(), Part::Row(id)), sessions - row.sessions as f64);
        }
    }

    /// The outer balancer is taken to spread the clients of nodes that leave evenly.
    pub fn move_nodes(&mut self, leaving: &BTreeSet<&NodeName>, staying: &[&NodeName]) {
        let mut moved = BTreeMap::<_, f64>::new();
        for (carrier, burden) in &mut self.0 {
            if let Carrier::On(node, part) = carrier
                && leaving.contains(node)
            {
                *moved.entry(part.clone()).or_default() += std::mem::take(&mut burden.after);
            }
        }
        for (part, amount) in moved {
            for node in staying {
                self.add(Carrier::On((*node).clone(), part.clone()), amount / staying.len() as f64);
            }
        }
    }

    /// What is overloaded already is no reason to refuse a move that adds nothing to it. A server's finding is
    /// put on the nodes that `move`.
    pub fn findings(&self, moving: &BTreeSet<NodeName>) -> Findings {
        const ROUNDING: f64 = 1e-6;
        let mut findings = Findings::default();
        for (carrier, Burden { before, after, limit }) in &self.0 {
            let Some(limit) = limit.filter(|limit| after - ROUNDING > limit.max(*before)) else { continue };
            let detail = format!("{carrier} would have {}", carrier.amount(*after - ROUNDING, limit));
            match carrier.node() {
                Some(node) => findings.add(Guard::Capacity, detail, node),
                None => moving.iter().for_each(|node| findings.add(Guard::Capacity, detail.clone(), node)),
            }
        }
        findings
    }

    pub fn rate_shifts(&self) -> Vec<RateShift> {
        let shift = |(carrier, burden): (&Carrier, &Burden)| match carrier {
            Carrier::Server(name) => {
                Some(RateShift { server: Some(name.clone()), node: None, burden: *burden })
            }
            Carrier::On(node, Part::Requests) => {
                Some(RateShift { server: None, node: Some(node.clone()), burden: *burden })
            }
            Carrier::On(..) => None,
        };
        self.0.iter().filter(|(_, it)| (it.after - it.before).abs() >= 0.5).filter_map(shift).collect()
    }
}

/// The keys of `[capacity]` that match nothing, and so guard nothing.
pub fn idle_limits(site: Site, nodes: &[&Snapshot]) -> Vec<String> {
    let has_server = |glob: &&crate::model::Glob| {
        nodes.iter().flat_map(|it| it.rows.keys()).any(|id| glob.matches(&id.server))
    };
    let servers = site.capacity.servers.globs().filter(|it| !has_server(it)).map(|it| (it, "server"));
    let roles =
        site.capacity.nodes.globs().filter(|it| !site.nodes.values().any(|node| it.matches(&node.role)));
    let idle = servers.chain(roles.map(|it| (it, "role")));
    idle.map(|(glob, noun)| format!("the limit for `{glob}` in [capacity] matches no {noun}")).collect()
}
