//! Why a run is refused before it changes anything.

use std::collections::BTreeMap;

use crate::{
    change::{Change, claims::Conflict},
    inventory::SelectError,
    journal::StoreError,
    model::{ChangeId, FleetName, Holder, NodeName, Target, range, text},
    plan::guards::Objection,
    program::NotPossible,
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
    #[error(
        "the open change {id} of the fleet {fleet} has none of this inventory's nodes, so it may come from another file of the same name.\n\
         Begin this file with name = \"{fleet}\" if it is that fleet, or else with a `name` of its own."
    )]
    Namesake { id: ChangeId, fleet: FleetName },
    #[error(
        "{id} was made on another HAProxy than this inventory has for {}, and that one is still there.\n\
         Use the inventory or context that {id} was made with. If the node has been replaced, `release {id} --node NODE` lets it go.",
        range::fold(nodes)
    )]
    OtherMachines { id: ChangeId, nodes: Vec<NodeName> },
    #[error(
        "{0} was made in another cluster or namespace than discovery now finds, and none of its pods is there.\n\
         Use the kubeconfig and context that {0} was made with. If that cluster is gone, `release {0}` closes the change."
    )]
    OtherCluster(ChangeId),
    #[error(
        "discovery's list is incomplete, so the roll would miss nodes. Correct it, or name each node with --node"
    )]
    Unlisted,
    #[error(
        "{ours} is held by the open change {id}, which knows it as the node {theirs} of the fleet {fleet}.\n\
         Use the inventory that {id} was made with, until {id} is restored or released."
    )]
    OtherName { id: ChangeId, fleet: FleetName, theirs: NodeName, ours: NodeName },
    #[error("{0}\nJoin it with --change {id}, or restore or release it first.", id = .0.change)]
    Claimed(#[from] Box<Conflict>),
    #[error(
        "{id} is locked by {holder}{}\nIf that process hangs, `resume`, `restore` and `release` take --take-over.",
        text::because(reason)
    )]
    Busy { id: ChangeId, holder: Holder, reason: String },
    #[error("another run changed {0} after this plan was made; run the command again")]
    ChangedMeanwhile(ChangeId),
    #[error(transparent)]
    NotPossible(#[from] NotPossible),
    #[error("the command is still running for {}, so nothing is moved. Wait for it to end, or end it", text::some_of(.0, 6))]
    StillRunning(Vec<Target>),
    #[error(transparent)]
    Guard(#[from] Objection),
    #[error("{} cannot be controlled:{}\n{advice}", text::count(nodes.len(), "node"), by_cause(nodes))]
    Preflight { nodes: BTreeMap<NodeName, String>, advice: &'static str },
    #[error("{0}")]
    Impossible(String),
    /// No refusal in truth, since pins have gone.
    #[error("the pins were removed, but that is not recorded, so a watcher writes them again: {0}")]
    Unrecorded(StoreError),
    #[error("interrupted")]
    Interrupted,
}

impl Refusal {
    /// Without the advice, which is for a run that has not begun.
    pub(super) fn cause(&self) -> String {
        match self {
            Self::Claimed(conflict) => conflict.to_string(),
            Self::Preflight { nodes, .. } => text::join(
                range::by_text(nodes)
                    .iter()
                    .map(|(nodes, cause)| format!("{nodes} cannot be controlled: {cause}")),
                "; ",
            ),
            other => other.to_string(),
        }
    }

    /// Says who has the change and why, if that is what `error` is about.
    pub(super) fn busy(change: &Change, error: StoreError) -> Self {
        match error {
            StoreError::Busy(holder) => {
                Self::Busy { id: change.id.clone(), holder, reason: change.reason().into() }
            }
            other => other.into(),
        }
    }
}

fn by_cause(nodes: &BTreeMap<NodeName, String>) -> String {
    range::by_text(nodes).iter().map(|(nodes, cause)| format!("\n  {nodes}: {cause}")).collect()
}
