//! A byte stream to a node's socket, or a command on the node: directly, through pooled russh
//! connections, or through the system's ssh client.

mod openssh;
mod process;
mod reach;
mod ssh;

use std::{path::PathBuf, sync::Arc, time::Duration};

use futures::future::BoxFuture;
pub use process::{Output, quote, run_local};
pub use reach::{Reach, Route, Transports};
pub use ssh::KnownHosts;

use crate::{
    haproxy::{Reader, Writer},
    model::{Period, Touch},
};

pub struct Pipe {
    pub reader: Reader,
    pub writer: Writer,
}

impl Pipe {
    fn of(stream: impl tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + 'static) -> Self {
        let (reader, writer) = tokio::io::split(stream);
        Self { reader: Box::new(reader), writer: Box::new(writer) }
    }
}

/// The person at the terminal, if there is one.
pub trait Operator: Send + Sync {
    /// A signature is waiting for the hardware key; `None` when it no longer is.
    fn touch(&self, touch: Option<Touch>);
    /// `None` if nobody can be asked.
    fn ask(&self, question: String) -> BoxFuture<'_, Option<String>>;
}

#[derive(Clone)]
pub struct Settings {
    pub ssh_config: Option<PathBuf>,
    /// The lifetime of the session certificate, if one is to be used.
    pub session_certificate: Option<Duration>,
    pub agent_socket: Option<PathBuf>,
    pub home: PathBuf,
    pub local_user: String,
    pub timeout: Duration,
    pub operator: Arc<dyn Operator>,
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum TransportError {
    #[error("nothing listens on {0}; is HAProxy running?")]
    NotListening(String),
    #[error("cannot connect to {to}: {cause}")]
    Connect { to: String, cause: String },
    #[error("timed out: {what} took more than {after}")]
    TimedOut { what: String, after: Period },
    #[error("the ssh config for {host} is unusable: {cause}")]
    Config { host: String, cause: String },
    #[error("the host key of {host} {problem}")]
    HostKey { host: String, problem: String },
    #[error("cannot log in to {host}: {cause}")]
    Login { host: String, cause: String },
    #[error("through {bastion}: {cause}")]
    Bastion { bastion: String, cause: Box<Self> },
    #[error("{0}")]
    Command(String),
}

impl TransportError {
    fn connect(to: impl ToString, cause: impl ToString) -> Self {
        Self::Connect { to: to.to_string(), cause: cause.to_string() }
    }
}

async fn within<T>(
    limit: Duration,
    what: impl ToString,
    work: impl Future<Output = T>,
) -> Result<T, TransportError> {
    let late = |_| TransportError::TimedOut { what: what.to_string(), after: Period(limit) };
    tokio::time::timeout(limit, work).await.map_err(late)
}
