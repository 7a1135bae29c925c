//! Looks at a worker that cost less than a read of all of it. Whenever one cannot tell, the caller reads.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::Instant;
use tracing::Instrument;

use super::{Slot, WorkerConnection};
use crate::{
    decide::reads,
    events::NodeNews,
    haproxy::{
        ProtocolError,
        narrow::{Backends, Glance},
        parse::Info,
    },
    latest::lock,
    model::{Cause, Observation, ProxyName, Snapshot, Worker},
    node::{NodeError, span},
};

struct Peek {
    at: Timestamp,
    replies: Vec<String>,
    info: Info,
}

impl WorkerConnection {
    /// Asks `worker`, if it is still the current one and we are connected to it.
    async fn peek(&self, slot: &mut Slot, worker: Worker, lines: &str) -> Option<Peek> {
        let (mut client, connected) = slot.take()?;
        let at = self.sink.clock.now();
        match client.info_after(lines).instrument(span(&self.node)).await {
            Ok((replies, info)) if !info.stopping => {
                *slot = Some((client, connected));
                self.sink.node(&self.node, NodeNews::Answered(at));
                return (info.worker == worker).then_some(Peek { at, replies, info });
            }
            Ok(_) => {
                *slot = Some((client, connected));
                self.goes(connected, Cause::Reload);
            }
            Err(ProtocolError::Silent(_)) => self.goes(connected, Cause::Unseen),
            Err(_) => self.goes(connected, Cause::Restart),
        }
        None
    }

    /// The replies to `lines`, which only look, from the current worker.
    pub async fn ask(&self, lines: &str) -> Result<Vec<String>, NodeError> {
        let worker = self.recent(None).await?.worker;
        Ok(self.peek(&mut *self.slot.lock().await, worker, lines).await.ok_or(NodeError::Stopping)?.replies)
    }

    /// A time at which `worker` was still the current one. A read answered `lately` will do.
    pub async fn current_at(&self, worker: Worker, lately: Duration) -> Option<Timestamp> {
        let mut slot = self.slot.lock().await;
        if let Some(read) = self.last_read().filter(|read| read.answered.elapsed() < lately) {
            return (read.snapshot.worker == worker).then_some(read.snapshot.at);
        }
        Some(self.peek(&mut slot, worker, "").await?.at)
    }

    /// A time at which the servers of `backends`, or else all, were still as in `before`.
    pub async fn unchanged_at(
        &self,
        before: &Snapshot,
        backends: Option<&BTreeSet<ProxyName>>,
    ) -> Option<Timestamp> {
        let glance = Glance(backends);
        let peek = self.peek(&mut *self.slot.lock().await, before.worker, &glance.lines()).await?;
        glance.agrees(before, &peek.replies).then_some(peek.at)
    }

    /// Reads the backends that `choose` names, and takes the rest from the last whole read while that
    /// is young enough.
    pub async fn read_some(
        &self,
        choose: impl FnOnce(&Snapshot) -> Option<BTreeSet<ProxyName>>,
    ) -> Result<Arc<Snapshot>, NodeError> {
        let some = async {
            let mut slot = self.slot.lock().await;
            let (last, asked) = (self.last_read()?, Instant::now());
            let (before, worker) = (&last.snapshot, last.snapshot.worker);
            if last.whole_asked.elapsed() > reads::whole_every(before)
                || lock(&self.history).only_whole == Some(worker)
            {
                return None;
            }
            let names = choose(before)?;
            let Peek { at, replies, info } = self.peek(&mut slot, worker, &Backends(&names).lines()).await?;
            let Some(now) = Backends(&names).over(before, &replies, &info, at).map(Arc::new) else {
                lock(&self.history).only_whole = Some(worker);
                return None;
            };
            self.remember(Observation::Up(now.clone()), asked, last.whole_asked);
            Some(now)
        };
        match some.await {
            Some(snapshot) => Ok(snapshot),
            None => self.read().await,
        }
    }
}
