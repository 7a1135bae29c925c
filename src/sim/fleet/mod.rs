//! The simulated nodes, and the way to them.

mod connection;
mod link;
mod machine;
mod network;
mod shell;

use std::collections::BTreeMap;

pub use machine::Machine;
pub use network::SimNetwork;

use super::{
    haproxy::Origins,
    scenario::{NodeId, NodeSpec, Scenario},
};

pub struct Fleet {
    pub machines: BTreeMap<NodeId, Machine>,
    pub origins: Origins,
}

impl Fleet {
    pub fn new(scenario: &Scenario) -> Self {
        let machine = |spec: &NodeSpec| Machine::new(spec.clone(), scenario.backends.clone());
        let machines = scenario.nodes.iter().map(|spec| (spec.id, machine(spec))).collect();
        Self { machines, origins: Origins::default() }
    }
}
