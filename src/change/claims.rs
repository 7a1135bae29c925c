//! What a change keeps for itself, so that no other change may touch it.

use std::{collections::BTreeSet, fmt, net::SocketAddr};

use jiff::Timestamp;

use super::{Change, Member, RowRecord};
use crate::model::{ChangeId, Node, NodeName, RowId, StepKind, range, text};

impl Change {
    /// Whether the row is in the change's charge, held or not.
    pub fn has_row(&self, node: &NodeName, row: &RowId) -> bool {
        self.members
            .get(node)
            .is_some_and(|member| member.weighs(row) || member.rows.get(row).is_some_and(RowRecord::is_live))
    }

    pub fn holds_row(&self, node: &NodeName, row: &RowId) -> bool {
        self.members
            .get(node)
            .is_some_and(|member| member.weighs(row) || member.rows.get(row).is_some_and(RowRecord::is_held))
    }

    /// Whether the change holds this row, or is on its way to.
    pub fn claims_row(&self, node: &NodeName, row: &RowId, address: Option<SocketAddr>) -> bool {
        self.holds_row(node, row)
            || self.weigher(node, row, address).is_some_and(|it| it.pending.contains(node))
            || self
                .decider(node, row, address)
                .is_some_and(|it| it.step.kind != StepKind::Ready && it.pending.contains(node))
    }

    fn claims_node(&self, member: &Member) -> bool {
        member.outage.is_some()
            || self
                .live_steps()
                .any(|it| it.step.kind == StepKind::Shutdown && it.pending.contains(&member.node.name))
    }

    /// The nodes that the change has shut down, or is on its way to.
    pub fn claimed_nodes(&self) -> impl Iterator<Item = &Node> {
        self.members.values().filter(|member| self.claims_node(member)).map(|member| &member.node)
    }

    /// All that the change has now, as another change's claims have to be checked against it.
    pub fn held(&self) -> Wanted {
        let rows = self.members.iter().flat_map(|(node, member)| {
            member
                .rows
                .iter()
                .filter(|(_, record)| record.is_held())
                .map(|(row, record)| (node.clone(), row.clone(), record.before.address))
                .chain(member.weighed().map(|row| (node.clone(), row.clone(), None)))
        });
        let down = self.members.iter().filter(|(_, member)| member.outage.is_some());
        Wanted { rows: rows.collect(), nodes: down.map(|(node, _)| node.clone()).collect() }
    }
}

/// What a change is about to touch.
#[derive(Debug, Default)]
pub struct Wanted {
    pub rows: Vec<(NodeName, RowId, Option<SocketAddr>)>,
    /// Nodes as a whole.
    pub nodes: Vec<NodeName>,
}

/// Which of another change's rows stand in the way.
#[derive(Clone, Copy)]
pub enum Against {
    /// For a new step: what they hold, and what their waves have yet to reach.
    Claims,
    /// In the middle of a run, where two steps that both wait for a row would block each other.
    Holds,
}

/// Another open change has what was wanted.
#[derive(Debug)]
pub struct Conflict {
    pub change: ChangeId,
    /// Its operator, and when it began.
    opened: Option<(String, Timestamp)>,
    reason: String,
    pub nodes: BTreeSet<NodeName>,
    /// Empty if the nodes are shut down.
    pub rows: BTreeSet<RowId>,
}

impl Wanted {
    pub fn check<'a>(
        &self,
        others: impl IntoIterator<Item = &'a Change>,
        against: Against,
    ) -> Result<(), Box<Conflict>> {
        for other in others {
            let stopped =
                |node: &&NodeName| other.members.get(node).is_some_and(|member| other.claims_node(member));
            let taken = |(node, row, address): &&(NodeName, RowId, _)| match against {
                Against::Claims => other.claims_row(node, row, *address),
                Against::Holds => other.holds_row(node, row),
            };
            let (nodes, rows) = match BTreeSet::from_iter(self.nodes.iter().filter(stopped).cloned()) {
                none if none.is_empty() => {
                    self.rows.iter().filter(taken).map(|(node, row, _)| (node.clone(), row.clone())).unzip()
                }
                stopped => (stopped, BTreeSet::new()),
            };
            if !nodes.is_empty() {
                let opened = other.first_step().map(|first| (first.step.operator.clone(), first.at));
                return Err(Conflict {
                    change: other.id.clone(),
                    opened,
                    reason: other.reason().into(),
                    nodes,
                    rows,
                }
                .into());
            }
        }
        Ok(())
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
