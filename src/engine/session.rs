//! The time during which this process is the one writer of a change.

use std::collections::BTreeSet;
use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::StreamExt;
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use super::{Context, pace::Halt};
use crate::model::Guard;
use crate::{
    change::Change,
    journal::{Key, Ledger, StoreError},
    latest::Latest,
    model::{ChangeId, Event, HolderRole, NodeName, Record, StepNo},
};

/// What the reconcilers of one change share.
pub struct ChangeSession {
    pub cx: Arc<Context>,
    pub key: Key,
    pub ledger: Ledger,
    /// Move only the rows of this step and later ones: an adhoc step is no reason to enforce unrelated adhoc holds.
    pub only: Latest<Option<StepNo>>,
    pub check_timeout: Latest<Duration>,
    /// The guards that the move in hand overrides.
    pub allowed: Latest<BTreeSet<Guard>>,
    /// The nodes that were in use when the latest wave was about to leave the rotation.
    pub in_use: Latest<BTreeSet<NodeName>>,
    /// Ends the waits of everything in the session. One that has to go on after that gets a new one.
    pub halt: Latest<CancellationToken>,
    listings_begun: AtomicU64,
    /// The other changes, with the number of the listing that they are from.
    latest_listing: tokio::sync::Mutex<(u64, Vec<Arc<Change>>)>,
}

impl Context {
    pub(super) async fn open_ledger(&self, id: &ChangeId, doing: HolderRole) -> Result<Ledger, StoreError> {
        let (sink, named) = (self.sink.clone(), id.clone());
        let announce = move |record: Record| sink.publish(Some(&named), record);
        Ledger::open(&self.catalog, &self.key(id), self.holder(doing), self.clock.clone(), announce).await
    }
}

impl ChangeSession {
    pub fn begin(cx: &Arc<Context>, ledger: Ledger) -> Arc<Self> {
        cx.fleet.watch_entries(ledger.read(Change::entries));
        let (key, check_timeout) = ledger.read(|change| {
            let options =
                change.restore_options().or(change.steps.last().map(|progress| &progress.step.options));
            (cx.key(&change.id), options.cloned().unwrap_or_default().check_timeout.0)
        });
        Arc::new(Self {
            cx: cx.clone(),
            key,
            ledger,
            only: Latest::default(),
            allowed: Latest::default(),
            in_use: Latest::default(),
            check_timeout: Latest::new(check_timeout),
            halt: Latest::new(cx.stop.child_token()),
            listings_begun: AtomicU64::default(),
            latest_listing: Default::default(),
        })
    }

    pub fn is_rollout(&self) -> bool {
        self.ledger.holder.doing == HolderRole::Rollout
    }

    pub fn allows(&self, guard: Guard) -> bool {
        self.allowed.get().contains(&guard)
    }

    pub fn drives(&self, step: StepNo) -> bool {
        self.only.get().is_none_or(|first| step >= first)
    }

    pub async fn unless_halted<T>(&self, work: impl Future<Output = T>) -> Result<T, Halt> {
        self.halt.get().run_until_cancelled(work).await.ok_or(Halt::Interrupted)
    }

    /// Whether another change is locked by a run, which may get out of our way.
    pub async fn has_a_running_rival(&self) -> bool {
        let others = self.cx.catalog.current(|key| key.fleet == self.key.fleet && *key != self.key).await;
        others
            .unwrap_or_default()
            .iter()
            .filter_map(|it| it.listing.holder.as_ref())
            .any(|it| it.doing == HolderRole::Rollout)
    }

    pub fn note(&self, node: &NodeName, text: impl ToString) {
        self.ledger.record(Event::Note { node: Some(node.clone()), text: text.to_string() });
    }

    /// One of these changes that is locked by a live process.
    pub async fn with_a_holder(&self, changes: Vec<Arc<Change>>) -> Result<Option<ChangeId>, StoreError> {
        if changes.is_empty() {
            return Ok(None);
        }
        let is_one = |key: &Key| key.fleet == self.key.fleet && changes.iter().any(|it| it.id == key.id);
        let known = self.cx.catalog.current(is_one).await?;
        Ok(known.into_iter().find(|it| it.listing.holder.is_some()).map(|it| it.key.id))
    }

    /// What the fleet's other changes have recorded from `time` on, whether or not they are over.
    pub async fn others_records_since(&self, time: Timestamp) -> Result<Vec<Record>, StoreError> {
        let is_another = |key: &Key| key.fleet == self.key.fleet && *key != self.key;
        let mut records = Vec::new();
        for replay in self.cx.catalog.replays_since(time, is_another).await?.collect::<Vec<_>>().await {
            match replay {
                Ok(replay) => records.extend(replay.records.into_iter().filter(|it| it.at >= time)),
                Err(error @ StoreError::Unavailable { .. }) => return Err(error),
                Err(_) => {}
            }
        }
        Ok(records)
    }

    /// The other open changes that can be read. Only a new step is refused over one that cannot. All who ask during
    /// one listing share the next.
    pub async fn others(&self) -> Result<Vec<Arc<Change>>, StoreError> {
        let begun_before = self.listings_begun.load(Relaxed);
        let mut latest = self.latest_listing.lock().await;
        if latest.0 <= begun_before {
            let number = self.listings_begun.fetch_add(1, Relaxed) + 1;
            *latest = (number, self.cx.catalog.others(&self.key).await?.open);
        }
        Ok(latest.1.clone())
    }
}
