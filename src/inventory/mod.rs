//! The fleet as its operators describe it: loading, ranges, selection, import and discovery.

mod discover;
mod import;
mod keys;
pub mod kubectl;
mod load;
mod neighbours;
pub mod placeholders;
mod select;
mod settings;

use std::{collections::BTreeMap, path::PathBuf};

use crate::{
    model::{
        Capacity, FleetName, Gates, Guards, Hooks, Node, NodeFilter, NodeName, RowPattern, Shutdown, Socket,
        Via,
    },
    plan::Site,
};

pub use discover::{Discovered, discover};
pub use import::{Field, Format, Mapping, find, write};
pub use keys::File as Keys;
pub use load::{LARGEST_INPUT, LoadError, read_text, with_hint};
pub use neighbours::{Access, Alertmanager, Notify, Prometheus, SecretUrl};
pub use select::SelectError;
pub use settings::{Approvals, Discovery, SshSettings, StoreSettings};

#[derive(Debug, Clone)]
pub struct Inventory {
    pub path: PathBuf,
    pub name: FleetName,
    /// It has no `name`, so another file of the same name may stand for other machines.
    pub is_named_by_file: bool,
    pub nodes: BTreeMap<NodeName, Node>,
    pub groups: BTreeMap<String, Vec<RowPattern>>,
    pub ssh: SshSettings,
    pub guards: Guards,
    pub capacity: Capacity,
    pub gates: Gates,
    pub hooks: Hooks,
    pub shutdown: Shutdown,
    pub discovery: Option<Discovery>,
    pub prometheus: Option<Prometheus>,
    pub store: Option<StoreSettings>,
    pub notify: Option<Notify>,
    pub alertmanager: Option<Alertmanager>,
    pub approvals: Option<Approvals>,
    /// Discovery has just listed the pods, so one that is not among the nodes has ended.
    pub lists_every_pod: bool,
    /// Discovery has printed something that could not be made a node.
    has_left_out: bool,
    /// It could not look up the zones of some nodes.
    lacks_zones: bool,
    defaults: keys::NodeKeys,
}

impl Inventory {
    /// Those of its nodes that are reached as `node` is, under any name.
    pub fn leading_to<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = &'a Node> {
        let file = |it: &Node| match (it.via, &it.socket) {
            (Via::Direct, Socket::Unix(path)) => std::fs::canonicalize(path).ok(),
            _ => None,
        };
        let theirs = file(node);
        self.nodes
            .values()
            .filter(move |ours| ours.is_reached_like(node) || (theirs.is_some() && file(ours) == theirs))
    }

    /// Whether discovery is known to have missed nodes that `select` may mean.
    pub fn has_missed(&self, select: &NodeFilter) -> bool {
        !select.names_its_nodes() && (self.has_left_out || (self.lacks_zones && !select.zones.is_empty()))
    }

    /// Machines are as an old answer has them. Pods are not.
    pub fn may_lack_nodes(&self) -> bool {
        let has_pods = self.discovery.as_ref().is_some_and(|it| it.format == Format::Pods);
        self.has_left_out || (has_pods && !self.lists_every_pod)
    }

    pub fn site(&self) -> Site<'_> {
        Site { nodes: &self.nodes, guards: &self.guards, capacity: &self.capacity, hooks: &self.hooks }
    }
}
