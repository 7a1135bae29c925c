//! The one writer's view of a change. Recording folds at once and queues the bytes; a task
//! appends whatever has queued in one sync, and only then passes the records on to the views.

use std::sync::{Arc, Mutex};

use tokio::sync::mpsc;

use super::{Acquired, Catalog, Key, Lease, StoreError, catalog::Read, format};
use crate::{
    change::Change,
    latest::{Latest, lock},
    model::{Clock, Event, Holder, Record},
};

/// A writer that finds a volume longer than this begins the next.
const LONG_VOLUME: u64 = 2 << 20;

/// How many records are durable. After one failure nothing more is appended.
type Written = Latest<Result<u64, StoreError>>;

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
    clock: Clock,
    folded: Mutex<Folded>,
    queue: mpsc::UnboundedSender<Record>,
    written: Arc<Written>,
    lease: Arc<dyn Lease>,
    /// The fleet's lock belongs to the lease, so it does not keep our own tasks apart.
    admitting: tokio::sync::Mutex<()>,
}

/// Proof that the change is ours and that what is about to be done to a node is on record. Every
/// write to a node takes one.
pub struct Permit<'a> {
    ledger: &'a Ledger,
}

impl Permit<'_> {
    pub fn holder(&self) -> &Holder {
        &self.ledger.holder
    }

    /// For a write that has had to wait since the permit was given.
    pub async fn still_stands(&self) -> bool {
        self.ledger.check().await.is_ok()
    }
}

/// Leaves the journal ready for the next record. Returns the change, and the journal's end.
async fn make_ready(lease: &dyn Lease, read: Read) -> Result<(Change, u64), StoreError> {
    let Read { fold, start, length, .. } = read;
    let (change, mut end) = (Arc::unwrap_or_clone(fold.change), fold.intact);
    if end < length {
        lease.truncate(end).await?;
    }
    if fold.unterminated {
        lease.append(end, b"\n".into()).await?;
        end += 1;
    }
    // A volume has one format.
    if fold.format < format::VERSION {
        return Ok((change.clone(), lease.begin_volume(end, format::carry(change)).await?));
    }
    if end - start > LONG_VOLUME {
        let carried = change.clone().without_history();
        let bytes = format::carry(carried.clone());
        if end - start > 4 * bytes.len() as u64 {
            return Ok((carried, lease.begin_volume(end, bytes).await?));
        }
    }
    Ok((change, end))
}

impl Ledger {
    pub async fn open(
        catalog: &Catalog,
        key: &Key,
        by: Holder,
        clock: Clock,
        announce: impl Fn(Record) + Send + 'static,
    ) -> Result<Self, StoreError> {
        let Acquired { lease, previous } = catalog.store.acquire(key, &by).await?;
        tracing::debug!("took {} as {by}", catalog.store.place(key));
        let lease: Arc<dyn Lease> = lease.into();
        let ready = async {
            let read = catalog.read(key).await?;
            Ok((read.fold.records == 0, make_ready(&*lease, read).await?))
        };
        let (is_new, (change, end)) = match ready.await {
            Ok(ready) => ready,
            Err(error) => {
                lease.release().await;
                return Err(error);
            }
        };
        catalog.has_written.store(true, std::sync::atomic::Ordering::Relaxed);
        let opened = Event::Opened { format: format::VERSION, id: key.id.clone(), fleet: key.fleet.clone() };
        let preface =
            is_new.then_some(opened).into_iter().chain([Event::Taken { by: by.clone(), from: previous }]);
        let (queue, queued) = mpsc::unbounded_channel();
        let written = Arc::new(Latest::new(Ok(0)));
        tokio::spawn(write(queued, lease.clone(), end, written.clone(), announce));
        let folded = Folded { change, queued: 0, barrier: 0, preface: preface.collect() };
        Ok(Self {
            holder: by,
            clock,
            folded: Mutex::new(folded),
            queue,
            written,
            lease,
            admitting: ().into(),
        })
    }

    pub fn read<T>(&self, look: impl FnOnce(&Change) -> T) -> T {
        look(&lock(&self.folded).change)
    }

    pub fn record_all(&self, events: impl IntoIterator<Item = Event>) {
        let mut folded = lock(&self.folded);
        for event in std::mem::take(&mut folded.preface).into_iter().chain(events) {
            folded.queued += 1;
            if matches!(
                event,
                Event::Intent { .. }
                    | Event::EntryIntent { .. }
                    | Event::EntryRebased { .. }
                    | Event::RunStarted { .. }
                    | Event::Milestone { .. }
                    | Event::Kept { .. }
                    | Event::Redefined { .. }
                    | Event::Doubt { .. }
            ) {
                folded.barrier = folded.queued;
            }
            let record = Record { at: self.clock.now(), event };
            folded.change.apply(&record);
            let _ = self.queue.send(record);
        }
    }

    pub fn record(&self, event: Event) {
        self.record_all([event]);
    }

    async fn durable(&self, count: u64) -> Result<(), StoreError> {
        let reached =
            self.written.wait_for(|written| written.as_ref().map_or(true, |written| *written >= count));
        reached.await.map(drop)
    }

    /// A lease that has failed once is not trusted again.
    fn breaks_on(&self, result: Result<(), StoreError>) -> Result<(), StoreError> {
        result.inspect_err(|error| self.written.set(Err(error.clone())))
    }

    /// Waits until everything recorded so far is durable.
    pub async fn sync(&self) -> Result<(), StoreError> {
        let queued = lock(&self.folded).queued;
        self.durable(queued).await
    }

    /// Fails once the change is no longer ours, or its journal can no longer be written.
    pub async fn check(&self) -> Result<(), StoreError> {
        let barrier = lock(&self.folded).barrier;
        self.durable(barrier).await?;
        self.breaks_on(self.lease.check().await)
    }

    /// Permission to change a node: every intent is durable, and the change is still ours.
    pub async fn permit(&self) -> Result<Permit<'_>, StoreError> {
        self.check().await.map(|()| Permit { ledger: self })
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
        // A lock that stays would stop every other change, so the lease goes, and the lock with it.
        self.breaks_on(self.lease.unlock_fleet().await).and(synced)?;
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
    mut end: u64,
    written: Arc<Written>,
    announce: impl Fn(Record),
) {
    let mut batch = Vec::new();
    while queue.recv_many(&mut batch, 4096).await > 0 {
        let mut bytes = Vec::new();
        batch.iter().for_each(|record| format::encode(record, &mut bytes));
        let at = end;
        end += bytes.len() as u64;
        let after = match written.get() {
            Ok(count) => lease.append(at, bytes).await.map(|()| count + batch.len() as u64),
            broken => broken,
        };
        // An event that was not recorded is not shown as if it had been.
        batch.drain(..).filter(|_| after.is_ok()).for_each(&announce);
        written.edit(|written| {
            if written.is_ok() {
                *written = after;
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes the fleet's lock, and cannot give it back.
    struct Stuck;

    #[async_trait::async_trait]
    impl Lease for Stuck {
        async fn append(&self, _: u64, _: Vec<u8>) -> Result<(), StoreError> {
            Ok(())
        }
        async fn truncate(&self, _: u64) -> Result<(), StoreError> {
            Ok(())
        }
        async fn begin_volume(&self, at: u64, _: Vec<u8>) -> Result<u64, StoreError> {
            Ok(at)
        }
        async fn check(&self) -> Result<(), StoreError> {
            Ok(())
        }
        async fn lock_fleet(&self) -> Result<(), StoreError> {
            Ok(())
        }
        async fn unlock_fleet(&self) -> Result<(), StoreError> {
            Err(StoreError::Unavailable { place: "etcd".into(), cause: "no leader".into() })
        }
        async fn delete(&self) -> Result<(), StoreError> {
            Ok(())
        }
        async fn release(&self) {}
    }

    #[tokio::test]
    async fn a_failed_unlock_is_an_error_and_ends_the_right_to_write() {
        let change = crate::testing::story::Story::told("C", &[]).change;
        let ledger = Ledger {
            holder: Holder {
                operator: String::new(),
                pid: 1,
                doing: crate::model::HolderRole::Rollout,
                since: Default::default(),
                takes_over: None,
            },
            clock: Clock::new(Default::default),
            folded: Mutex::new(Folded { change, queued: 0, barrier: 0, preface: Vec::new() }),
            queue: mpsc::unbounded_channel().0,
            written: Arc::new(Latest::new(Ok(0))),
            lease: Arc::new(Stuck),
            admitting: ().into(),
        };
        assert!(ledger.check().await.is_ok());
        assert!(ledger.exclusively(async { Ok::<_, StoreError>(()) }).await.is_err());
        assert!(ledger.check().await.is_err());
    }
}
