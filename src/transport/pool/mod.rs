//! `hafleet pool`: one process keeps the ssh connections, and later commands borrow them.
//!
//! The pool lends streams and runs commands, and knows nothing of changes. To a command it is one
//! more link that can break, and whatever it does not lend, the command logs in to by itself.

mod borrower;
mod keeper;
mod lender;
mod relay;
mod socket;
mod wire;

use std::{io, path::PathBuf, time::Duration};

use async_trait::async_trait;
pub use borrower::Borrower;
use futures::stream::BoxStream;
use jiff::Timestamp;
pub use lender::{Lender, PoolOperator};
use serde::{Deserialize, Serialize};
pub use socket::UnixPoolSocket;

use self::wire::{Reply, Request, Wire};
use super::Pipe;
use crate::model::{Node, NodeName};

/// Where one user's pool for one fleet listens.
#[async_trait]
pub trait PoolSocket: Send + Sync {
    /// `None` if no pool is running.
    async fn connect(&self) -> io::Result<Option<Pipe>>;
    /// Fails with `AddrInUse` if another pool is running. Dropping the stream frees the place, and the
    /// stream ends if the place is deleted.
    fn listen(&self) -> io::Result<BoxStream<'static, Pipe>>;
    /// The process that last listened, for a person who has to end it.
    fn last_pid(&self) -> Option<u32>;
}

/// What a pool was started with.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Terms {
    pub pid: u32,
    pub until: Timestamp,
    #[serde(default)]
    pub inventory: PathBuf,
    pub ssh_config: Option<PathBuf>,
    pub nodes: Vec<Node>,
    /// Those among them that it could not log in to at its start.
    pub missed: Vec<NodeName>,
}

#[derive(Debug, thiserror::Error)]
#[error("the pool{} does not answer: {cause}", pid.map(|pid| format!(" (pid {pid})")).unwrap_or_default())]
pub struct NoAnswer {
    pub pid: Option<u32>,
    cause: io::Error,
}

/// The running pool's terms, if there is one.
pub async fn describe(socket: &dyn PoolSocket, timeout: Duration) -> Result<Option<Terms>, NoAnswer> {
    ask(socket, Request::Describe, timeout).await
}

/// Ends the running pool, if there is one. Another can be started as soon as this returns.
pub async fn stop(socket: &dyn PoolSocket, timeout: Duration) -> Result<Option<Terms>, NoAnswer> {
    ask(socket, Request::Stop, timeout).await
}

async fn ask(
    socket: &dyn PoolSocket,
    request: Request,
    timeout: Duration,
) -> Result<Option<Terms>, NoAnswer> {
    let asked = async {
        let Some(pipe) = socket.connect().await? else { return Ok(None) };
        match Wire::new(pipe).ask(&request, timeout, |_| {}, None).await? {
            Reply::Terms(terms) => Ok(Some(terms)),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    };
    asked.await.map_err(|cause| NoAnswer { pid: socket.last_pid(), cause })
}
