//! The simulated nodes, and the way to them.

mod connection;
mod deploys;
mod link;
mod machine;
mod network;
mod shell;

use std::collections::{BTreeMap, BTreeSet};

use super::{
    haproxy::Origins,
    scenario::{NodeId, NodeSpec, Scenario, SiteTrait},
};

pub use machine::Machine;
pub use network::SimNetwork;

pub struct Fleet {
    pub machines: BTreeMap<NodeId, Machine>,
    pub origins: Origins,
    /// The lines of the rolls' commands that are running on operators' machines, with the desk.
    pub deploys: Vec<(usize, String)>,
    /// What a flaky command has failed for already.
    pub flaked: BTreeSet<String>,
}

impl Fleet {
    pub fn new(scenario: &Scenario) -> Self {
        let machine = |spec: &NodeSpec| Machine::new(spec.clone(), scenario.backends.clone());
        let machines = scenario.nodes.iter().map(|spec| (spec.id, machine(spec))).collect();
        Self {
            machines,
            deploys: Vec::new(),
            flaked: BTreeSet::new(),
            origins: Origins { busy: scenario.site.contains(&SiteTrait::Busy), ..Origins::default() },
        }
    }
}
