//! Why work on one node failed.

use std::time::Duration;

use crate::{
    change::claims::Conflict,
    decide::{goal::Obstacle, verdict::Problem},
    journal::StoreError,
    model::{Command, Hook, Reply, RowId, text},
    node::{NodeError, PinError},
    plan::guards::Objection,
    transport::Output,
};

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Node(#[from] NodeError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Goal(#[from] Obstacle),
    #[error(transparent)]
    Guard(#[from] Objection),
    #[error(transparent)]
    Claimed(#[from] Box<Conflict>),
    #[error(transparent)]
    Found(#[from] Problem),
    #[error("the write did not take effect: {}", no_effect(command, replies))]
    NoEffect { command: Command, replies: Vec<Reply> },
    #[error("HAProxy keeps reloading, faster than it can be written to")]
    KeepsReloading,
    #[error("the {hook} hook failed: exit status {status}: {}", output.lines().last().unwrap_or("no output"))]
    Hook { hook: Hook, status: i32, output: String },
    #[error("the {0} hook has reloaded HAProxy, and that has failed")]
    HooksReload(Hook),
    #[error("the {hook} hook failed: {cause}")]
    HookUnfinished { hook: Hook, cause: NodeError },
    #[error(
        "still held, because a server has come no nearer to passing its checks in {} or a heavier one has not returned: {}; --allow failing-check lets them return while down",
        text::about(*limit), text::some_of(rows, 4)
    )]
    Kept { rows: Vec<RowId>, limit: Duration },
    #[error("{what}: {cause}")]
    Undone { what: Undone, cause: Box<Self> },
    #[error("interrupted")]
    Interrupted,
}

/// What has appeared since a step's wave, and could not be made to follow it.
#[derive(Debug, thiserror::Error)]
pub enum Undone {
    #[error("new and NOT held: {}", text::some_of(.0, 4))]
    NewRows(Vec<RowId>),
    #[error("new in the zone and NOT shut down")]
    NewNode,
}

fn no_effect(command: &Command, replies: &[Reply]) -> String {
    if replies.is_empty() {
        format!("something keeps undoing `{command}`")
    } else {
        text::some_of(replies, 2)
    }
}

impl From<PinError> for Failure {
    fn from(error: PinError) -> Self {
        NodeError::from(error).into()
    }
}

impl Failure {
    pub(super) fn of_hook(hook: Hook, output: &Output) -> Self {
        Self::Hook { hook, status: output.status().unwrap_or(-1), output: output.tail() }
    }

    pub fn leaves(self, what: Undone) -> Self {
        match self {
            Self::Interrupted | Self::Store(_) => self,
            cause => Self::Undone { what, cause: cause.into() },
        }
    }

    /// The same would happen on the next node.
    pub fn stops_the_waves(&self) -> bool {
        matches!(
            self,
            Self::Guard(_)
                | Self::Claimed(_)
                | Self::Kept { .. }
                | Self::Store(_)
                | Self::Goal(Obstacle::Unfit(_) | Obstacle::UnfitInRotation(_))
        )
    }
}
