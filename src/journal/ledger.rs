//! The one writer's view of a change. Recording folds at once and queues the bytes; a task
//! appends whatever has queued in one sync, and only then passes the records on to the views.

use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::{mpsc, watch};

use super::{Acquired, Key, Lease, Store, StoreError, format};
use crate::{
    change::Change,
    model::{Event, Holder, Record},
};

struct Folded {
    change: Change,
    queued: u64,
    /// The last queued record that a write to a node may depend on.
    barrier: u64,
    /// Written with the first record, so that a run that is refused leaves no trace.
    preface: Vec<Event>,
}

pub struct Ledger {
    pub holder: Holder,
    folded: Mutex<Folded>,
    queue: mpsc::UnboundedSender<Record>,
    /// How many records are durable. After one failure nothing more is appended.
    written: watch::Sender<Result<u64, StoreError>>,
    lease: Arc<dyn Lease>,
    /// The fleet's lock belongs to the lease, so it does not keep our own tasks apart.
    admitting: tokio::sync::Mutex<()>,
}

impl Ledger {
    pub async fn open(
        store: &dyn Store,
        key: &Key,
        by: Holder,
        announce: impl Fn(Record) + Send + 'static,
    ) -> Result<Self, StoreError> {
        let Acquired { lease, bytes, previous } = store.acquire(key, &by).await?;
        let lease: Arc<dyn Lease> = lease.into();
        let ready = async {
            let replay = format::replay(&bytes, key, &store.place(key))?;
            if replay.intact < bytes.len() {
                lease.truncate(replay.intact).await?;
            } else if bytes.last().is_some_and(|byte| *byte != b'\n') {
                lease.append(b"\n".into()).await?;
            }
            Ok(replay)
        };
        let replay = match ready.await {
            Ok(replay) => replay,
            Err(error) => {
                lease.release().await;
                return Err(error);
            }
        };
        let opened = Event::Opened { format: format::VERSION, id: key.id.clone(), fleet: key.fleet.clone() };
        let preface = replay
            .records
            .is_empty()
            .then_some(opened)
            .into_iter()
            .chain([Event::Taken { by: by.clone(), from: previous }]);
        let (queue, queued) = mpsc::unbounded_channel();
        let written = watch::Sender::new(Ok(0));
        tokio::spawn(write(queued, lease.clone(), written.clone(), announce));
        let folded = Folded { change: replay.change, queued: 0, barrier: 0, preface: preface.collect() };
        Ok(Self { holder: by, folded: Mutex::new(folded), queue, written, lease, admitting: ().into() })
    }

    fn folded(&self) -> std::sync::MutexGuard<'_, Folded> {
        self.folded.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn read<T>(&self, look: impl FnOnce(&Change) -> T) -> T {
        look(&self.folded().change)
    }

    pub fn record_all(&self, events: impl IntoIterator<Item = Event>) {
        let mut folded = self.folded();
        for event in std::mem::take(&mut folded.preface).into_iter().chain(events) {
            folded.queued += 1;
            if matches!(event, Event::Intent { .. } | Event::Milestone { .. } | Event::Kept { .. }) {
                folded.barrier = folded.queued;
            }
            let record = Record::now(event);
            folded.change.apply(&record);
            let _ = self.queue.send(record);
        }
    }

    pub fn record(&self, event: Event) {
        self.record_all([event]);
    }

    async fn durable(&self, count: u64) -> Result<(), StoreError> {
        let mut written = self.written.subscribe();
        let reached =
            written.wait_for(|written| written.as_ref().map_or(true, |written| *written >= count)).await;
        reached.map_err(|_| StoreError::Replaced)?.clone().map(drop)
    }

    /// Waits until everything recorded so far is durable.
    pub async fn sync(&self) -> Result<(), StoreError> {
        let queued = self.folded().queued;
        self.durable(queued).await
    }

    /// Permission to change a node: every intent is durable, and the change is still ours.
    pub async fn permit(&self) -> Result<(), StoreError> {
        let barrier = self.folded().barrier;
        self.durable(barrier).await?;
        self.lease.check().await.inspect_err(|error| drop(self.written.send_replace(Err(error.clone()))))
    }

    /// Resolves when the journal can no longer be written.
    pub async fn broken(&self) -> StoreError {
        self.durable(u64::MAX).await.err().unwrap_or(StoreError::Replaced)
    }

    /// Runs `admit` while no other change of the fleet can record a claim, and makes what it
    /// recorded durable before another may.
    pub async fn exclusively<T, E: From<StoreError>>(
        &self,
        admit: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let _turn = self.admitting.lock().await;
        self.lease.lock_fleet().await?;
        let admitted = admit.await;
        let synced = self.sync().await;
        self.lease.unlock_fleet().await;
        synced?;
        admitted
    }

    pub async fn close(&self) -> Result<(), StoreError> {
        let synced = self.sync().await;
        self.lease.release().await;
        synced
    }
}

async fn write(
    mut queue: mpsc::UnboundedReceiver<Record>,
    lease: Arc<dyn Lease>,
    written: watch::Sender<Result<u64, StoreError>>,
    announce: impl Fn(Record),
) {
    let mut batch = Vec::new();
    while queue.recv_many(&mut batch, 4096).await > 0 {
        let mut bytes = Vec::new();
        batch.iter().for_each(|record| format::encode(record, &mut bytes));
        let before = written.borrow().clone();
        let after = match before {
            Ok(count) => lease.append(bytes).await.map(|()| count + batch.len() as u64),
            broken => broken,
        };
        // An event that was not recorded is not shown as if it had been.
        batch.drain(..).filter(|_| after.is_ok()).for_each(&announce);
        written.send_modify(|written| {
            if written.is_ok() {
                *written = after;
            }
        });
    }
}
