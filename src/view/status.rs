//! The fleet's rows, grouped by the nodes that agree about them.

use std::collections::BTreeMap;

use serde::Serialize;

use super::table;
use crate::{
    inventory::range,
    model::{
        Admin, FleetName, Health, Node, NodeName, Observation, Row, RowFilter, RowId,
        text::{self, count},
    },
};

#[derive(Serialize)]
pub struct Status<'a> {
    fleet: &'a FleetName,
    nodes_read: usize,
    rows: Vec<RowStatus<'a>>,
    /// Nodes that could not be read, and why. Their rows are not in `rows`.
    unknown: BTreeMap<&'a NodeName, &'a str>,
    unaddressable: BTreeMap<&'a NodeName, String>,
}

#[derive(Serialize)]
struct RowStatus<'a> {
    row: &'a RowId,
    /// The largest first.
    groups: Vec<Group<'a>>,
}

#[derive(Serialize, PartialEq, Eq, PartialOrd, Ord)]
struct State<'a> {
    admin: Admin,
    /// The tracked row that the state comes from.
    via: Option<&'a RowId>,
    /// `None` in MAINT, where checks do not run.
    health: Option<Health>,
    unresolved: bool,
    zero_weight: bool,
}

#[derive(Serialize)]
struct Group<'a> {
    #[serde(flatten)]
    state: State<'a>,
    /// Whether any of these nodes checks the server.
    checked: bool,
    sessions: u64,
    nodes: Vec<&'a NodeName>,
}

fn selected<'a>(
    observations: &'a BTreeMap<NodeName, Observation>,
    filter: &RowFilter,
) -> impl Iterator<Item = (&'a NodeName, &'a RowId, &'a Row)> {
    let snapshots =
        observations.iter().filter_map(|(node, observation)| Some((node, observation.snapshot()?)));
    let rows =
        snapshots.flat_map(|(node, snapshot)| snapshot.rows.iter().map(move |(id, row)| (node, id, row)));
    rows.filter(|(_, id, _)| filter.0.is_empty() || filter.matches(id))
}

impl<'a> Status<'a> {
    /// An empty filter shows every row.
    pub fn new(
        fleet: &'a FleetName,
        observations: &'a BTreeMap<NodeName, Observation>,
        filter: &RowFilter,
    ) -> Self {
        let mut rows = BTreeMap::<_, BTreeMap<_, (bool, u64, Vec<_>)>>::new();
        for (node, id, row) in selected(observations, filter) {
            let state = State {
                admin: row.bits.effective(),
                via: row.tracks.as_ref().filter(|_| row.bits.inherited() > row.bits.own()),
                health: (row.bits.effective() != Admin::Maint).then_some(row.health),

                unresolved: row.bits.unresolved(),
                zero_weight: row.weight == 0,
            };
            let (checked, sessions, nodes) = rows.entry(id).or_default().entry(state).or_default();
            *checked |= row.check.is_some() || row.tracks.is_some();
            *sessions += row.sessions;
            nodes.push(node);
        }
        let grouped = |(row, states): (_, BTreeMap<_, _>)| {
            let mut groups: Vec<_> = states
                .into_iter()
                .map(|(state, (checked, sessions, nodes))| Group { state, checked, sessions, nodes })
                .collect();
            groups.sort_by_key(|group| std::cmp::Reverse(group.nodes.len()));
            RowStatus { row, groups }
        };
        let unknown: BTreeMap<_, _> = observations
            .iter()
            .filter_map(|(node, observation)| Some((node, observation.problem()?)))
            .collect();
        let odd = |(node, observation): (_, &Observation)| {
            let names = &observation.snapshot()?.odd_rows;
            (!names.is_empty()).then(|| (node, text::some_of(names, 5)))
        };
        Self {
            fleet,
            nodes_read: observations.len() - unknown.len(),
            rows: rows.into_iter().map(grouped).collect(),
            unknown,
            unaddressable: observations.iter().filter_map(odd).collect(),
        }
    }

    pub fn render(&self) -> String {
        let mut lines = Vec::new();
        for RowStatus { row, groups } in &self.rows {
            for (at, Group { state, checked, sessions, nodes }) in groups.iter().enumerate() {
                let majority = at == 0 && groups.get(1).is_none_or(|next| next.nodes.len() < nodes.len());
                let health = match state.health {
                    _ if state.unresolved => "no address".into(),
                    None => "-".into(),
                    Some(Health::Up) if !checked => "no check".into(),
                    Some(health) => health.to_string(),
                };
                lines.push([
                    if at == 0 { row.to_string() } else { String::new() },
                    nodes.len().to_string(),
                    state.via.map_or(state.admin.label().into(), |via| {
                        format!("{} (via {via})", state.admin.label())
                    }),
                    health + if state.zero_weight { ", weight 0" } else { "" },
                    sessions.to_string(),
                    if majority { String::new() } else { range::fold(nodes) },
                ]);
            }
        }
        let groups = || self.rows.iter().flat_map(|row| &row.groups);
        let rows_in = |admin| {
            groups().filter(|group| group.state.admin == admin).map(|group| group.nodes.len()).sum::<usize>()
        };
        let [ready, drain, maint] = [Admin::Ready, Admin::Drain, Admin::Maint].map(rows_in);
        let mut out = table(["ROW", "NODES", "ADMIN", "HEALTH", "SESSIONS", "WHICH"], lines);
        out += &format!(
            "\n{}: {} of {} read; {}: {ready} READY, {drain} DRAIN, {maint} MAINT\n",
            self.fleet,
            self.nodes_read,
            count(self.nodes_read + self.unknown.len(), "node"),
            count(ready + drain + maint, "row"),
        );
        let unknown =
            range::by_text(&self.unknown).into_iter().map(|(nodes, why)| format!("UNKNOWN {nodes}: {why}"));
        let odd = range::by_text(&self.unaddressable).into_iter().map(|(nodes, rows)| {
            format!("not shown (disabled backends, or repeated or unsafe names) on {nodes}: {rows}")
        });
        out.extend(unknown.chain(odd).map(|line| text::clean(&line) + "\n"));
        out
    }
}

/// The old script's lines: `COUNT ROLE BACKEND/SERVER: STATUS`, one space apart.
pub fn counted(nodes: &[Node], observations: &BTreeMap<NodeName, Observation>, filter: &RowFilter) -> String {
    let roles: BTreeMap<_, _> = nodes.iter().map(|node| (&node.name, &node.role)).collect();
    let mut counts = BTreeMap::<_, usize>::new();
    for (node, id, row) in selected(observations, filter) {
        *counts.entry(format!("{} {id}: {}", roles[node], text::clean(&row.status))).or_default() += 1;
    }
    counts.iter().map(|(line, count)| format!("{count} {line}\n")).collect()
}
