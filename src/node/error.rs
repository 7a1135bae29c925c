//! Why a node could not be read or written.

use std::sync::Arc;

use super::PinError;
use crate::{
    haproxy::ProtocolError,
    model::{Observation, Snapshot, Socket},
    transport::{Exit, TransportError},
};

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error(transparent)]
    Transport(#[from] TransportError),
    #[error(transparent)]
    Protocol(#[from] ProtocolError),
    #[error(transparent)]
    Pins(#[from] PinError),
    #[error("only a stopping worker answers on the socket")]
    Stopping,
    #[error("HAProxy is running, but its master socket does not answer; it may be in a long reload")]
    MasterAway,
    #[error("the master socket belongs to another HAProxy than the admin socket")]
    OtherMaster,
    #[error("the socket is below admin level; give it `level admin`")]
    NotAdmin,
    #[error("the connection was lost while a command ran on the node")]
    CutOff,
    #[error("the change was lost while a write waited for its turn")]
    PermitLapsed,
    #[error("{0}")]
    NoProcessList(String),
}

impl NodeError {
    /// Through a relay, "nothing listens" arrives as the end of the stream.
    pub(super) fn on(socket: &Socket, error: ProtocolError) -> Self {
        match error {
            ProtocolError::Io(error) if Exit::is_refusal(&error) => {
                TransportError::NotListening(socket.to_string()).into()
            }
            other => other.into(),
        }
    }

    /// The machine answered, and HAProxy did not.
    pub fn is_stopped(&self) -> bool {
        matches!(self, Self::Transport(TransportError::NotListening(_)))
    }

    pub fn is_silence(&self) -> bool {
        matches!(
            self,
            Self::Transport(TransportError::TimedOut { .. }) | Self::Protocol(ProtocolError::Silent(_))
        )
    }

    pub fn may_pass(&self) -> bool {
        matches!(
            self,
            Self::Transport(_)
                | Self::Protocol(_)
                | Self::Stopping
                | Self::MasterAway
                | Self::CutOff
                | Self::PermitLapsed
        )
    }

    /// It passes only when a person corrects a key or a config, so a run does not wait for it.
    pub fn needs_a_person(&self) -> bool {
        matches!(self, Self::Transport(TransportError::Config { .. } | TransportError::HostKey { .. }))
    }

    pub fn observation(&self) -> Observation {
        match self.is_stopped() {
            true => Observation::Stopped(self.to_string()),
            false => Observation::Unknown(self.to_string()),
        }
    }
}

pub fn observation(read: &Result<Arc<Snapshot>, NodeError>) -> Observation {
    read.as_ref().map_or_else(NodeError::observation, |snapshot| Observation::Up(snapshot.clone()))
}
