//! Why a run is refused before it changes anything.

use std::collections::BTreeMap;

use crate::{
    inventory::{SelectError, range},
    journal::StoreError,
    model::{ChangeId, FleetName, NodeName, text},
};

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Select(#[from] SelectError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("there is no change {id}; the known ones are: {known}")]
    UnknownChange { id: ChangeId, known: String },
    #[error("the change {id} belongs to the fleet {theirs}, not to {ours}")]
    OtherFleet { id: ChangeId, theirs: FleetName, ours: FleetName },
    /// Another change or another run has the rows.
    #[error("{0}")]
    Held(String),
    #[error("{} cannot be controlled:{}\n{advice}", text::count(nodes.len(), "node"), by_cause(nodes))]
    Preflight { nodes: BTreeMap<NodeName, String>, advice: &'static str },
    #[error("{0}")]
    Impossible(String),
    #[error("interrupted")]
    Interrupted,
}

fn by_cause(nodes: &BTreeMap<NodeName, String>) -> String {
    range::by_text(nodes).iter().map(|(nodes, cause)| format!("\n  {nodes}: {cause}")).collect()
}
