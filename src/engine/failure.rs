//! The two ways things go wrong: a run is refused before it changes anything, or one node fails.

use std::collections::BTreeMap;

use crate::{
    haproxy::ProtocolError,
    inventory::{SelectError, range},
    journal::StoreError,
    model::{ChangeId, FleetName, Hook, NodeName, text},
    transport::TransportError,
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

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Transport(#[from] TransportError),
    #[error(transparent)]
    Protocol(#[from] ProtocolError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("only a stopping worker answers on the socket")]
    Stopping,
    #[error("the socket is below admin level; give it `level admin`")]
    NotAdmin,
    #[error("the write did not take effect: {0}")]
    NoEffect(String),
    #[error("cannot update the state file {file}: {cause}")]
    Pins { file: String, cause: String },
    #[error("the {hook} hook failed: {cause}")]
    Hook { hook: Hook, cause: String },
    /// A guard or a failed check: the same would happen on the next node, so the waves stop.
    #[error("{0}")]
    Unsafe(String),
    #[error("{0}")]
    Incomplete(String),
    #[error("interrupted")]
    Interrupted,
}

impl Failure {
    /// The machine answered, and HAProxy did not.
    pub fn is_stopped(&self) -> bool {
        matches!(self, Self::Transport(TransportError::NotListening(_)))
    }

    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Transport(_) | Self::Protocol(_) | Self::Stopping)
    }
}
