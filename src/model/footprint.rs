//! What makes a saved plan stale.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{EntryId, Node, NodeName, Row, RowId};

/// The nodes, rows and addresses that a step would touch, each in words and with the nodes that have it.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Footprint {
    nodes: BTreeMap<String, BTreeSet<NodeName>>,
    rows: BTreeMap<String, BTreeSet<NodeName>>,
}

impl Footprint {
    pub fn add_node(&mut self, Node { name, zone, role, host, port, socket, .. }: &Node) {
        let host = if host.as_ref() == name.as_ref() { String::new() } else { format!(", host {host}") };
        let port = port.map(|port| format!(", port {port}")).unwrap_or_default();
        let what = format!("a {role} node in {zone}{host}{port}, socket {socket}");
        self.nodes.entry(what).or_default().insert(name.clone());
    }

    pub fn add_row(&mut self, node: &NodeName, id: &RowId, row: &Row) {
        let what = match (row.address(), row.name.is_some()) {
            // A plain reload may fill a template's slots in another order.
            (Some(address), true) => format!("a server of {} at {address}", id.backend),
            (None, true) => return,
            (Some(address), false) => format!("{id} at {address}"),
            (None, false) => id.to_string(),
        };
        self.rows.entry(what).or_default().insert(node.clone());
    }

    pub fn add_entry(&mut self, node: &NodeName, id: &EntryId) {
        self.rows.entry(format!("{:?} in {}", id.key, id.table)).or_default().insert(node.clone());
    }

    pub fn without_rows(self) -> Self {
        Self { rows: BTreeMap::new(), ..self }
    }

    pub fn node_names(&self) -> impl Iterator<Item = &NodeName> {
        self.nodes.values().chain(self.rows.values()).flatten()
    }

    /// What it has and `other` has not, with the nodes.
    pub fn beyond<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = (&'a String, Vec<&'a NodeName>)> {
        let both = [(&self.nodes, &other.nodes), (&self.rows, &other.rows)];
        let all = both.into_iter().flat_map(|(ours, theirs)| {
            ours.iter().map(|(what, nodes)| {
                let only_here =
                    nodes.iter().filter(|node| theirs.get(what).is_none_or(|it| !it.contains(node)));
                (what, Vec::from_iter(only_here))
            })
        });
        all.filter(|(_, nodes)| !nodes.is_empty())
    }
}
