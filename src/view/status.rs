//! The fleet's rows, grouped by the nodes that agree about them.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{ONE_SCREEN, table};
use crate::{
    change::Hold,
    journal::Known,
    model::{
        Admin, ChangeId, Field, FleetName, Health, Holder, Node, NodeName, Observation, Row, RowFilter,
        RowId, range,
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
    changes: Vec<OpenChange<'a>>,
}

#[derive(Serialize)]
struct OpenChange<'a> {
    id: &'a ChangeId,
    owner: &'a str,
    reason: &'a str,
    holder: Option<&'a Holder>,
}

#[derive(Serialize)]
struct RowStatus<'a> {
    row: &'a RowId,
    /// The largest first.
    groups: Vec<Group<'a>>,
}

#[derive(Serialize, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct State<'a> {
    admin: Admin,
    /// The tracked row that the state comes from.
    via: Option<&'a RowId>,
    /// `None` in MAINT, where checks do not run.
    health: Option<Health>,
    unresolved: bool,
    zero_weight: bool,
    /// If it is not the configured one.
    weight: Option<u32>,
    held_by: Option<&'a ChangeId>,
    /// That change wants it in a stricter state.
    lapsed: bool,
    /// Only if addresses were asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    address: Option<std::net::SocketAddr>,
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
    rows.filter(|(_, id, row)| filter.0.is_empty() || filter.matches(id, row.address()))
}

impl<'a> Status<'a> {
    /// An empty filter shows every row.
    pub fn new(
        fleet: &'a FleetName,
        observations: &'a BTreeMap<NodeName, Observation>,
        filter: &RowFilter,
        known: &'a [Known],
        addresses: bool,
    ) -> Self {
        let open = Vec::from_iter(known.iter().filter_map(|known| {
            Some((
                known.change.as_deref().ok().filter(|change| change.holds())?,
                known.listing.holder.as_ref(),
            ))
        }));
        let mut rows = BTreeMap::<_, BTreeMap<_, (bool, u64, Vec<_>)>>::new();
        for (node, id, row) in selected(observations, filter) {
            let hold = open
                .iter()
                .find(|(change, _)| {
                    [Field::State, Field::Weight].into_iter().any(|field| change.holds_field(node, id, field))
                })
                .map(|(change, _)| (&change.id, &change.members[node]));
            let state = State {
                address: row.address().filter(|_| addresses),
                held_by: hold.map(|(id, _)| id),
                lapsed: hold.is_some_and(|(_, member)| {
                    let is_inherited =
                        |hold: &Hold| hold.is_out() && row.bits.effective() >= hold.want.admin();
                    let state = member.holds.get(id, Field::State).filter(|hold| !is_inherited(hold));
                    state.into_iter().chain(member.holds.weight_of(id)).any(|hold| hold.has_lapsed(row))
                }),
                admin: row.bits.effective(),
                via: row.tracks.as_ref().filter(|_| row.bits.inherited() > row.bits.own()),
                health: (row.bits.effective() != Admin::Maint).then_some(row.health),

                unresolved: row.bits.unresolved(),
                zero_weight: row.weight == 0,
                weight: Some(row.weight).filter(|weight| *weight != row.configured_weight),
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
            changes: Vec::from_iter(open.into_iter().map(|(change, holder)| OpenChange {
                id: &change.id,
                owner: change.first_step().map_or("", |first| &first.step.operator),
                reason: change.reason(),
                holder,
            })),
        }
    }

    fn groups(&self) -> impl Iterator<Item = (&'a RowId, &Group<'a>)> {
        self.rows.iter().flat_map(|it| it.groups.iter().map(|group| (it.row, group)))
    }

    fn row_by_row(&self) -> Vec<Line> {
        let mut lines = Vec::new();
        for RowStatus { row, groups } in &self.rows {
            for (at, group) in groups.iter().enumerate() {
                let majority =
                    at == 0 && groups.get(1).is_none_or(|next| next.nodes.len() < group.nodes.len());
                lines.push(line(if at == 0 { row.to_string() } else { String::new() }, &[group], !majority));
            }
        }
        lines
    }

    /// One line for the rows that have the same state and the same `key`, those that need a look first.
    fn folded<K: Ord>(&self, key: impl Fn(&'a RowId) -> K) -> Vec<Line> {
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for (row, group) in self.groups() {
            // A line that names nodes has to be true of each of its rows on each of them.
            let nodes = Some(&group.nodes).filter(|_| !group.state.is_plain());
            alike
                .entry((!group.state.lapsed, group.state.is_plain(), key(row), group.state, nodes))
                .or_default()
                .push((row, group));
        }
        let fold = |rows: Vec<(&RowId, &Group)>| {
            let servers: BTreeSet<_> = rows.iter().map(|(row, _)| &row.server).collect();
            let name = match (&rows[..], servers.len()) {
                ([(row, _)], _) => row.to_string(),
                (_, 1) => format!("{} in {}", rows[0].0.server, count(rows.len(), "backend")),
                (_, many) if rows[0].1.state.is_plain() => count(many, "server"),
                _ => text::some_of(servers, 1),
            };
            line(name, &Vec::from_iter(rows.iter().map(|(_, group)| *group)), !rows[0].1.state.is_plain())
        };
        alike.into_values().map(fold).collect()
    }

    fn footer(&self) -> Vec<String> {
        let rows_in = |admin| {
            self.groups()
                .filter(|(_, it)| it.state.admin == admin)
                .map(|(_, it)| it.nodes.len())
                .sum::<usize>()
        };
        let [ready, drain, maint] = [Admin::Ready, Admin::Drain, Admin::Maint].map(rows_in);
        let totals = format!(
            "{}: {} of {} read; {}: {ready} READY, {drain} DRAIN, {maint} MAINT",
            self.fleet,
            self.nodes_read,
            count(self.nodes_read + self.unknown.len(), "node"),
            count(ready + drain + maint, "row"),
        );
        let unknown =
            range::by_text(&self.unknown).into_iter().map(|(nodes, why)| format!("UNKNOWN {nodes}: {why}"));
        let changes = self.changes.iter().map(|OpenChange { id, owner, reason, holder }| {
            let attended = holder.map_or("NOBODY is watching it".into(), |holder| {
                format!("it is with {} ({})", holder.operator, holder.doing)
            });
            let lapsed = self.groups().any(|(_, it)| it.state.lapsed && it.state.held_by == Some(id));
            let lapsed = if lapsed {
                format!("; holds have LAPSED, and `hafleet resume {id}` repairs them")
            } else {
                String::new()
            };
            format!("{id} was opened by {owner}{}; {attended}{lapsed}", text::because(reason))
        });
        let odd = range::by_text(&self.unaddressable).into_iter();
        let odd = odd.map(|(nodes, rows)| {
            format!("not shown (disabled backends, or repeated or unsafe names) on {nodes}: {rows}")
        });
        [String::new(), totals].into_iter().chain(changes).chain(unknown).chain(odd).collect()
    }

    pub fn render(&self, full: bool) -> String {
        let (mut lines, mut footer) = (self.row_by_row(), self.footer());
        if !full {
            super::shorten(&mut footer, ONE_SCREEN / 2);
            let room = ONE_SCREEN - footer.len() - 2;
            if lines.len() > room {
                lines = Some(self.folded(|row| &row.server))
                    .filter(|lines| lines.len() <= room)
                    .unwrap_or_else(|| self.folded(|_| ()));
                let more = lines.split_off(room.min(lines.len())).len();
                footer.push(if more > 0 {
                    format!("{more} more lines; --full prints every row")
                } else {
                    "Like rows are folded; --full prints every row".into()
                });
            }
        }
        table(["ROW", "NODES", "ADMIN", "HEALTH", "SESSIONS", "WHICH"], lines)
            + &footer.iter().map(|line| text::clean(line) + "\n").collect::<String>()
    }
}

type Line = [String; 6];

impl State<'_> {
    fn is_plain(&self) -> bool {
        self.admin == Admin::Ready
            && self.health == Some(Health::Up)
            && self.held_by.is_none()
            && !self.zero_weight
            && self.weight.is_none()
    }
}

/// `groups` have the same state.
fn line(name: String, groups: &[&Group], name_the_nodes: bool) -> Line {
    let state = groups[0].state;
    let nodes: BTreeSet<_> = groups.iter().flat_map(|group| &group.nodes).collect();
    let health = match state.health {
        _ if state.unresolved => "no address".into(),
        None => "-".into(),
        Some(Health::Up) if !groups.iter().any(|group| group.checked) => "no check".into(),
        Some(health) => health.to_string(),
    };
    let via = state.via.map(|via| format!(" (via {via})")).unwrap_or_default();
    let hold = state
        .held_by
        .map(|id| if state.lapsed { format!(", LAPSED from {id}") } else { format!(", held by {id}") });
    [
        name + &state.address.map(|address| format!(" at {address}")).unwrap_or_default(),
        nodes.len().to_string(),
        format!("{}{via}{}", state.admin.label(), hold.unwrap_or_default()),
        health
            + &state
                .weight
                .or(state.zero_weight.then_some(0))
                .map(|weight| format!(", weight {weight}"))
                .unwrap_or_default(),
        groups.iter().map(|group| group.sessions).sum::<u64>().to_string(),
        if name_the_nodes { range::fold(nodes) } else { String::new() },
    ]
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
