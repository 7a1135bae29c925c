//! A node's master socket, the only view of its old workers.

use super::{Failure, WorkerConnection, connection::diagnose};
use crate::haproxy::{Master, parse::Stat};

impl WorkerConnection {
    /// `None` if the node has no master socket.
    pub async fn master(&self) -> Result<Option<Master>, Failure> {
        let Some(socket) = &self.node.master_socket else { return Ok(None) };
        let (pipe, route) = self.transport.open(socket).await?;
        let master = Master::open(pipe.reader, pipe.writer, self.timeout)
            .await
            .map_err(|error| diagnose(socket, error))?;
        self.transport.answered(socket, route);
        Ok(Some(master))
    }

    /// `None` if they cannot be counted.
    pub async fn old_workers(&self) -> Result<Option<Vec<Stat>>, Failure> {
        let count = || async {
            match self.master().await? {
                Some(mut master) => {
                    Ok(Some(master.old_workers(self.last().map(|snapshot| snapshot.worker.pid)).await?))
                }
                None => Ok(None),
            }
        };
        self.patiently(count).await
    }
}
