//! A node's master socket, and its old workers.

use std::time::Duration;

use tracing::Instrument;

use super::{NodeError, RemoteNode, retry, span};
use crate::model::{Command, Snapshot};
use crate::{
    decide::idle::OldWorkers,
    haproxy::Master,
    journal::Permit,
    model::{ProcessList, Processes, RowId, Stat},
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
            let current = self.worker.last().map(|snapshot| snapshot.worker);
            let Some(mut master) = self.master().await? else { return Ok(None) };
            let listed = master.processes().instrument(span(&self.node)).await?;
            // It was the current worker both before and after the list.
            if let Some(unlisted) = current.filter(|it| !listed.has(it.pid))
                && self.worker.current_at(unlisted, Duration::ZERO).await.is_some()
            {
                return Err(NodeError::OtherMaster);
            }
            let stats = master.old_workers(listed, current.map(|it| it.pid));
            Ok(Some(stats.instrument(span(&self.node)).await?))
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

    /// Whether the process list shows a reload under way: a process that is to take over from the worker, or
    /// an old one that may still take requests and cannot be asked. `None` if the look was cut off.
    pub async fn is_changing_workers(&self, seen: &Snapshot) -> Option<bool> {
        if !self.node.has_shell() {
            return Some(false);
        }
        let is_replaced = |running: &ProcessList| running.is_being_replaced(seen.worker.pid, seen.release());
        // ps lists the pids first and reads their arguments later. If a reload ends in between, it misses the
        // new worker and finds the master at rest. The next list has the new worker.
        let running = match self.processes().await {
            Ok(first) if !is_replaced(&first) => self.processes().await,
            first => first,
        };
        let running = match running {
            Ok(running) if is_replaced(&running) => return Some(true),
            Ok(running) => running,
            Err(error) => return (!error.may_pass()).then_some(false),
        };
        if self.node.master_socket.is_some()
            || running.relatives(seen.worker.pid).is_none_or(|(_, old)| old.is_empty())
        {
            return Some(false);
        }
        match self.config(seen.worker).await {
            Ok(config) => {
                Some(config.is_some_and(|it| seen.uptime < it.grace.saturating_add(it.close_spread)))
            }
            Err(error) => (!error.may_pass()).then_some(false),
        }
    }

    /// Gives each old worker that still accepts clients the commands that `decide` has for it. Returns
    /// whether there is such a worker.
    pub async fn steer_old_workers(
        &self,
        _: &Permit<'_>,
        current: &Snapshot,
        decide: impl Fn(&Snapshot) -> Vec<Command>,
    ) -> Result<bool, NodeError> {
        let Some(mut master) = self.master().await? else { return Ok(false) };
        let steer = async {
            let listed = master.processes().await?;
            if !listed.has(current.worker.pid) {
                return Ok(false);
            }
            let mut listening = master.old_workers(listed, Some(current.worker.pid)).await?;
            listening.retain(|stat| stat.frontends.values().any(|frontend| frontend.open));
            for Stat { pid, .. } in &listening {
                let commands = master.on_old_worker(*pid, &[], current.at).await?.map(|old| decide(&old));
                if let Some(commands) = commands.filter(|it| !it.is_empty()) {
                    master.on_old_worker(*pid, &commands, current.at).await?;
                }
            }
            Ok(!listening.is_empty())
        };
        steer.instrument(span(&self.node)).await
    }

    pub async fn cut_old_sessions(&self, _: &Permit<'_>, rows: &[RowId]) -> Result<(), NodeError> {
        let Some(mut master) = self.master().await? else { return Ok(()) };
        let current = self.worker.last().map(|snapshot| snapshot.worker.pid);
        Ok(master.cut_old_sessions(current, rows).instrument(span(&self.node)).await?)
    }
}
