//! A byte stream to a node's socket, or a command on the node: directly, through russh
//! connections of this process or of a pool, through the system's ssh client, or through a command of the operator's.

mod asking;
mod carrier;
mod command;
pub mod deploy;
mod exec;
mod openssh;
pub mod pool;
mod process;
mod relay;
mod ssh;

use std::{path::PathBuf, sync::Arc, time::Duration};

use async_trait::async_trait;
pub use carrier::Transports;
pub use command::{NodeCommand, RunTag, TIMED_OUT};
use futures::future::BoxFuture;
pub use process::{Exit, Output, quote, run_program};
pub use relay::Relay;
pub use ssh::KnownHosts;

use crate::{
    haproxy::{Reader, Writer},
    model::{Node, Period, Socket, Touch, keyword},
};

keyword!(Route { Direct = "direct", Forwarded = "forwarded", Relayed = "relayed" });

/// Differs once the connection to a node has been replaced.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Login(usize);

/// The way in to one node. The engine does no other I/O with a node.
#[async_trait]
pub trait NodeTransport: Send + Sync {
    /// For a pool: makes sure of a connection that a new login would make too, by the ssh config
    /// and known_hosts as they are now.
    async fn log_in(&self) -> Result<Login, TransportError> {
        Ok(Login::default())
    }
    /// Whether it can be reached with no new login, which may cost a touch.
    async fn is_logged_in(&self) -> bool {
        false
    }

    /// A stream to a socket on the node. [`TransportError::NotListening`] needs the machine's word.
    async fn open(&self, socket: &Socket) -> Result<(Pipe, Route), TransportError>;
    /// As `open`, for a socket on which HAProxy lets a silent connection live for ever. The node's
    /// end hangs up after `limit` instead, so that a write that is stuck on its way cannot land later.
    async fn open_with_idle_limit(
        &self,
        socket: &Socket,
        _limit: Duration,
    ) -> Result<(Pipe, Route), TransportError> {
        self.open(socket).await
    }
    /// HAProxy has answered on a stream, so its route is the one to take from now on.
    fn answered(&self, _socket: &Socket, _route: Route) {}
    /// The route on which HAProxy last answered.
    fn route(&self, _socket: &Socket) -> Option<Route> {
        None
    }
    /// Whether an sshd on the way may hold a small reply back until the one before is acknowledged.
    fn delays_replies(&self) -> bool {
        true
    }
    /// An error, or an output with no status, leaves open whether the command ran.
    /// What it prints goes to `printed` as it comes, if that is given, and the output then has only the end.
    async fn run_aloud(
        &self,
        command: &NodeCommand,
        limit: Duration,
        printed: Option<deploy::Printed<'_>>,
    ) -> Result<Output, TransportError>;

    async fn run(&self, command: &NodeCommand, limit: Duration) -> Result<Output, TransportError> {
        self.run_aloud(command, limit, None).await
    }
}

/// Everything that one process can reach.
#[async_trait]
pub trait Network: Send + Sync {
    fn transport(&self, node: &Node) -> Arc<dyn NodeTransport>;
    /// Runs an operator's shell command on this machine.
    async fn run_here(
        &self,
        line: &str,
        environment: &[(&str, String)],
        limit: Duration,
    ) -> Result<Output, TransportError>;
    /// Runs a roll's command on this machine, and passes on what it prints as it comes.
    async fn deploy_here(
        &self,
        line: &str,
        environment: &[(&str, String)],
        limit: Duration,
        printed: deploy::Printed<'_>,
    ) -> std::io::Result<deploy::DeployEnd> {
        let mut command = process::shell(line);
        command.envs(environment.iter().cloned());
        deploy::run(command, limit, printed).await
    }
    /// How many signatures the agent has given.
    fn signatures(&self) -> usize {
        0
    }
}

pub struct Pipe {
    pub reader: Reader,
    pub writer: Writer,
}

impl Pipe {
    pub fn of(stream: impl tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + 'static) -> Self {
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
    /// Something about a login that is worth knowing, and is no failure.
    fn note(&self, _text: String) {}
    /// Whether another program may ask a question on the terminal now.
    fn lend_terminal(&self) -> bool {
        false
    }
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
    /// Decides the pauses between tries of a login.
    pub seed: u64,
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
    /// The built-in client cannot do what the config or the server asks; the system's may.
    #[error("{host} needs the system's ssh: {cause}")]
    Unsupported { host: String, cause: String },
    #[error("`{program}` did not reach the node: {cause}")]
    Exec { program: String, cause: String },
    #[error("through {bastion}: {cause}")]
    Bastion { bastion: String, cause: Box<Self> },
    #[error("{0}")]
    Command(String),
}

impl TransportError {
    fn unsupported(&self) -> Option<&str> {
        match self {
            Self::Unsupported { cause, .. } => Some(cause),
            Self::Bastion { cause, .. } => cause.unsupported(),
            _ => None,
        }
    }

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
