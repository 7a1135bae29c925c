//! A node's master socket, and its old workers.

use tracing::Instrument;

use super::{NodeError, RemoteNode, retry, span};
use crate::{
    decide::idle::OldWorkers,
    haproxy::Master,
    journal::Permit,
    model::{Processes, RowId, Stat},
};

impl RemoteNode {
    async fn master(&self) -> Result<Option<Master>, NodeError> {
        let Some(socket) = &self.node.master_socket else { return Ok(None) };
        let (pipe, route) = self.transport.open(socket).await?;
        let master = Master::open(pipe.reader, pipe.writer, self.timeout)
            .instrument(span(&self.node))
            .await
            .map_err(|error| NodeError::on(socket, error))?;
        self.transport.answered(socket, route);
        Ok(Some(master))
    }

    /// What the master says of its workers, and a wait for it to hang up, which it does first in
    /// every reload. `None` if the node has no master socket.
    pub async fn ask_master(
        &self,
    ) -> Result<Option<(Processes, impl Future<Output = ()> + use<>)>, NodeError> {
        let Some(mut master) = self.master().await? else { return Ok(None) };
        Ok(Some((
            master.processes().instrument(span(&self.node)).await?,
            async move { master.closed().await },
        )))
    }

    /// `None` if the node has no master socket.
    pub async fn old_worker_stats(&self) -> Result<Option<Vec<Stat>>, NodeError> {
        let count = || async {
            let Some(mut master) = self.master().await? else { return Ok(None) };
            Ok(Some(
                master
                    .old_workers(self.worker.last().map(|snapshot| snapshot.worker.pid))
                    .instrument(span(&self.node))
                    .await?,
            ))
        };
        retry::briefly(self.timeout, count).await
    }

    /// Through the master if there is one. The process list can at least show that there are none.
    pub async fn old_workers(&self, current: u32) -> OldWorkers {
        match self.old_worker_stats().await {
            // HAProxy 2.4 leaves a stopping worker's proxies out of its statistics.
            Ok(Some(stats)) if stats.iter().any(|stat| stat.rows.is_empty()) => {
                OldWorkers::Uncounted(stats.len())
            }
            Ok(Some(stats)) => OldWorkers::Counted(stats.into()),
            Err(error) => OldWorkers::Unseen(error.to_string()),
            Ok(None) if !self.node.has_shell() => OldWorkers::Unknowable,
            Ok(None) => match retry::briefly(self.timeout, || self.processes())
                .await
                .map(|list| list.relatives(current))
            {
                Ok(Some((_, old))) if old.is_empty() => OldWorkers::none(),
                Ok(Some((_, old))) => OldWorkers::Uncounted(old.len()),
                Err(error) if error.may_pass() => OldWorkers::Unseen(error.to_string()),
                Ok(None) | Err(_) => OldWorkers::Unknowable,
            },
        }
    }

    pub async fn cut_old_sessions(&self, _: &Permit<'_>, rows: &[RowId]) -> Result<(), NodeError> {
        let Some(mut master) = self.master().await? else { return Ok(()) };
        Ok(master.cut_old_sessions(rows).instrument(span(&self.node)).await?)
    }
}
