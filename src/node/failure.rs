//! Why work on one node failed.

use crate::{haproxy::ProtocolError, journal::StoreError, model::Hook, transport::TransportError};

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
