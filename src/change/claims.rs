//! What a change keeps for itself, so that no other change may touch it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::SocketAddr,
    sync::Arc,
};

use jiff::Timestamp;

use super::{Change, Hold, Holds, StepProgress};
use crate::model::{ChangeId, EntryId, Field, Node, NodeName, RowId, StepKind, range, text};

/// Which of another change's rows stand in the way.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Against {
    /// For a new step: what they hold, and what their waves have yet to reach.
    Claims,
    /// In the middle of a run, where two steps that both wait for a row would block each other.
    Holds,
}

impl Change {
    pub fn holds_on(&self, node: &NodeName) -> Option<&Holds> {
        self.members.get(node).map(|member| &member.holds)
    }

    /// Whether the row is in the change's charge, held or not.
    pub fn has_row(&self, node: &NodeName, row: &RowId) -> bool {
        self.holds_on(node).is_some_and(|it| it.weight_of(row).or(it.live(row, Field::State)).is_some())
    }

    pub fn holds_field(&self, node: &NodeName, row: &RowId, field: Field) -> bool {
        self.holds_on(node).is_some_and(|holds| holds.has_held(row, field))
    }

    /// Whether the change holds this field, or is on its way to.
    pub fn claims(&self, node: &NodeName, row: &RowId, field: Field, address: Option<SocketAddr>) -> bool {
        let is_coming = |it: &StepProgress| it.step.kind != StepKind::Ready && it.pending.contains(node);
        self.holds_field(node, row, field)
            || self.decider(node, row, field.claimed_as(), address).is_some_and(is_coming)
    }

    /// Whether the change has shut the node down, or is on its way to.
    pub fn claims_node(&self, node: &NodeName) -> bool {
        self.members.get(node).is_some_and(|member| member.outage.is_some())
            || self.live_steps().any(|it| it.step.kind == StepKind::Shutdown && it.pending.contains(node))
    }

    pub fn claimed_nodes(&self) -> impl Iterator<Item = &Node> {
        self.members.values().map(|member| &member.node).filter(|node| self.claims_node(&node.name))
    }

    /// Every hold that a reload could undo.
    pub fn held(&self) -> impl Iterator<Item = (&NodeName, &RowId, &Hold)> {
        let all = self
            .members
            .iter()
            .flat_map(|(node, it)| it.holds.iter().map(move |(row, hold)| (node, row, hold)));
        all.filter(|(.., hold)| hold.is_held())
    }

    /// Refuses if one of `others` claims something that this change has.
    pub fn check_beside(&self, others: &[Arc<Change>]) -> Result<(), Box<Conflict>> {
        let mut clashes = Clashes::default();
        self.claimed_nodes().for_each(|node| clashes.check_node(&node.name, others));
        for (node, row, hold) in self.held() {
            let claiming = others.iter().filter(|it| it.claims(node, row, hold.field(), hold.before.address));
            claiming.for_each(|other| clashes.add(other, node, Some(row)));
        }
        for (node, member) in &self.members {
            member.entries.live().for_each(|(id, hold)| {
                clashes.check_entry(node, id, hold.before.is_displaced_by(&hold.want), others)
            });
        }
        clashes.into_result()
    }
}

/// Another open change has what was wanted.
#[derive(Debug)]
pub struct Conflict {
    pub change: ChangeId,
    /// Its operator, and when it began.
    opened: Option<(String, Timestamp)>,
    reason: String,
    nodes: BTreeSet<NodeName>,
    /// Rows and entries; none if the nodes are shut down.
    rows: BTreeSet<String>,
    /// It is letting one of the rows go, so this will pass.
    pub will_pass: bool,
}

/// Gathers what is in the way, change by change. Nodes that are shut down are named first.
#[derive(Default)]
pub struct Clashes(BTreeMap<(ChangeId, bool), Conflict>);

impl Clashes {
    fn note(&mut self, other: &Change, node: &NodeName, what: Option<String>) -> &mut Conflict {
        let conflict = self.0.entry((other.id.clone(), what.is_some())).or_insert_with(|| Conflict {
            change: other.id.clone(),
            opened: other.first_step().map(|first| (first.step.operator.clone(), first.at)),
            reason: other.reason().into(),
            nodes: BTreeSet::new(),
            rows: BTreeSet::new(),
            will_pass: false,
        });
        conflict.nodes.insert(node.clone());
        conflict.rows.extend(what);
        conflict
    }

    /// A line returns to its place only among the lines that it left, so a change that takes one out of a
    /// first-match map has that map to itself, until the line is back.
    pub fn check_entry(
        &mut self,
        node: &NodeName,
        id: &EntryId,
        leaves_a_place: bool,
        others: &[Arc<Change>],
    ) {
        for other in others {
            let mut theirs = other.members.get(node).into_iter().flat_map(|it| it.entries.live());
            if other.claims_entry(node, id) {
                self.note(other, node, Some(id.to_string()));
            } else if theirs.any(|(held, hold)| {
                let mut values = hold.from.iter().chain([&hold.want]);
                held.table == id.table && (leaves_a_place || values.any(|it| hold.before.is_displaced_by(it)))
            }) {
                self.note(other, node, Some(format!("the order of {}", id.table)));
            }
        }
    }

    pub fn add(&mut self, other: &Change, node: &NodeName, row: Option<&RowId>) {
        self.note(other, node, row.map(ToString::to_string)).will_pass |=
            row.and_then(|row| other.holds_on(node)?.live(row, Field::State)).is_some_and(Hold::is_leaving);
    }

    pub fn check_node(&mut self, node: &NodeName, others: &[Arc<Change>]) {
        others.iter().filter(|other| other.claims_node(node)).for_each(|other| self.add(other, node, None));
    }

    pub fn into_result(self) -> Result<(), Box<Conflict>> {
        self.0.into_values().next().map_or(Ok(()), |conflict| Err(conflict.into()))
    }
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the open change {}", self.change)?;
        self.opened
            .iter()
            .try_for_each(|(operator, at)| write!(f, " ({operator}, since {})", text::utc(*at)))?;
        match range::fold(&self.nodes) {
            nodes if self.rows.is_empty() => write!(f, " holds {nodes} shut down")?,
            nodes => write!(f, " holds {} on {nodes}", text::some_of(&self.rows, 3))?,
        }
        f.write_str(&text::because(&self.reason))
    }
}

impl std::error::Error for Conflict {}
