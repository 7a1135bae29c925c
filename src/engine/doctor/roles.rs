//! Nodes that differ from most others of their role.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
};

use super::Seen;
use crate::model::{Node, NodeName, ProxyName, RowId, Severity, Snapshot, Topic, text};

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Contents {
    backends: BTreeSet<ProxyName>,
    /// With no address where that is each node's own: one from DNS, or on loopback.
    servers: BTreeMap<RowId, Option<SocketAddr>>,
}

impl Contents {
    fn of(snapshot: &Snapshot) -> Self {
        let servers = snapshot.rows.iter().map(|(id, row)| {
            (id.clone(), row.address().filter(|at| row.name.is_none() && !at.ip().is_loopback()))
        });
        Self { backends: snapshot.backends.keys().cloned().collect(), servers: servers.collect() }
    }

    /// The backends that `other` lacks, and the servers that it lacks in the rest.
    fn beyond(&self, other: &Self) -> Vec<String> {
        let is_new = |id: &&RowId| other.backends.contains(&id.backend) && !other.servers.contains_key(id);
        let backends = self.backends.difference(&other.backends).map(ProxyName::to_string);
        backends.chain(self.servers.keys().filter(is_new).map(RowId::to_string)).collect()
    }

    fn differences(&self, usual: &Self) -> Vec<String> {
        let moved = self.servers.iter().filter_map(|(id, at)| {
            let (at, usual) = at.zip(*usual.servers.get(id)?).filter(|(at, usual)| at != usual)?;
            Some(format!("has {id} at {at}, not {usual}"))
        });
        let lacking = usual.beyond(self).into_iter().map(|name| format!("lacks {name}"));
        lacking.chain(self.beyond(usual).into_iter().map(|name| format!("has {name}"))).chain(moved).collect()
    }
}

pub fn differences(
    nodes: &[Node],
    read: impl Fn(&NodeName) -> Option<Arc<Snapshot>>,
) -> Vec<(NodeName, Seen)> {
    let mut by_role = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for (node, snapshot) in nodes.iter().filter_map(|node| Some((node, read(&node.name)?))) {
        by_role.entry(&node.role).or_default().entry(Contents::of(&snapshot)).or_default().push(&node.name);
    }
    let mut found = Vec::new();
    for (role, alike) in by_role {
        let Some((usual, _)) = alike.iter().max_by_key(|(_, nodes)| nodes.len()) else { continue };
        let odd = alike.iter().map(|(contents, names)| (contents.differences(usual), names));
        for (differences, names) in odd.filter(|(differences, _)| !differences.is_empty()) {
            let finding = format!("differs from the other {role} nodes: {}", text::some_of(differences, 4));
            let fix = "check its role, and whether config management has run";
            let seen = (Severity::Warning, Topic::Backends, finding, fix);
            found.extend(names.iter().map(|name| ((*name).clone(), seen.clone())));
        }
    }
    found
}
