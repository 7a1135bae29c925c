//! The journals, in memory, with the leases of either real store.

use super::{haproxy::RowWrite, scenario::NodeId};
use crate::{
    journal::format,
    model::{Admin, Event, Record},
};
use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use jiff::Timestamp;
use tokio::sync::Notify;

use super::{
    inject::inject,
    process::Process,
    state::{Sim, State},
    trace::{Happening, Mark, Pid},
};
use crate::journal::{Among, List};
use crate::{
    journal::{Acquired, Key, Lease, Listing, Page, Store, StoreError, may_displace},
    model::{FailedVerify, Holder},
};

const ETCD_LEASE: Duration = Duration::from_secs(10);
const LOCK_PATIENCE: Duration = Duration::from_secs(15);
/// Small, so that journals of ordinary length take several.
const PAGE: usize = 16 << 10;

#[derive(Default)]
struct Journal {
    bytes: Vec<u8>,
    volume_start: u64,
    stamp: u64,
    owner: Option<(usize, Holder)>,
    verified: Option<Timestamp>,
    failed: Vec<FailedVerify>,
    is_retired: bool,
}

struct Grant {
    to: Pid,
    ends: Duration,
}

#[derive(Default)]
pub struct Journals {
    like_etcd: bool,
    all: BTreeMap<Key, Journal>,
    grants: Vec<Grant>,
    admission: Option<usize>,
    changed: Arc<Notify>,
    pub full_until: Duration,
    down_until: Duration,
    /// The process whose next write is torn, and the percentage that is kept.
    pub tear: Option<(Pid, u8)>,
}

impl Journals {
    pub fn new(like_etcd: bool) -> Self {
        Self { like_etcd, ..Self::default() }
    }

    pub fn contents(&self) -> Vec<u8> {
        self.all.values().flat_map(|journal| &journal.bytes).copied().collect()
    }

    fn latency(&self) -> Duration {
        Duration::from_millis(if self.like_etcd { 6 } else { 2 })
    }

    /// When a lease that nobody renews from `now` on is gone.
    fn lapses(&self, now: Duration) -> Duration {
        if self.like_etcd { now + ETCD_LEASE } else { now }
    }

    /// Returns whether any lease was shortened.
    pub fn end_leases(&mut self, of: Option<Pid>, at: Duration) -> bool {
        let theirs = |grant: &&mut Grant| of.is_none_or(|pid| grant.to == pid) && grant.ends > at;
        self.changed.notify_waiters();
        self.grants.iter_mut().filter(theirs).map(|grant| grant.ends = at).count() > 0
    }

    pub fn process_ended(&mut self, pid: Pid, now: Duration) {
        self.end_leases(Some(pid), self.lapses(now));
    }

    pub fn go_down(&mut self, now: Duration, until: Duration) {
        self.down_until = self.down_until.max(until);
        if self.like_etcd && until > now + ETCD_LEASE {
            self.end_leases(None, now + ETCD_LEASE);
        }
    }

    fn holder<'a>(&self, journal: &'a Journal, now: Duration) -> Option<&'a Holder> {
        journal.owner.as_ref().filter(|(grant, _)| self.grants[*grant].ends > now).map(|(_, holder)| holder)
    }

    fn edit(&mut self, key: &Key) -> &mut Journal {
        self.changed.notify_waiters();
        self.all.entry(key.clone()).or_default()
    }
}

fn unavailable(cause: &str) -> StoreError {
    StoreError::Unavailable { place: "the simulated store".into(), cause: cause.into() }
}

#[derive(Clone)]
pub struct SimStore {
    pub sim: Sim,
    pub process: Arc<Process>,
}

impl SimStore {
    /// The request takes effect at once, and the answer takes a while.
    async fn ask<T>(&self, act: impl FnOnce(&mut State) -> Result<T, StoreError>) -> Result<T, StoreError> {
        self.process.alive().await;
        let (answer, latency, due) = {
            let mut state = self.sim.lock();
            let down = state.now < state.journals.down_until;
            let answer = if down { Err(unavailable("it does not answer")) } else { act(&mut state) };
            let desk = &mut state.desks[self.process.desk];
            let records = desk.records;
            let due: Vec<_> = desk.at_record.extract_if(.., |(record, _)| *record <= records).collect();
            (answer, state.journals.latency(), due)
        };
        due.into_iter().for_each(|(_, fault)| inject(&self.sim, self.process.desk, &fault));
        tokio::time::sleep(latency).await;
        self.process.alive().await;
        answer
    }
}

#[async_trait]
impl Store for SimStore {
    async fn condition(&self) -> Result<crate::journal::Condition, StoreError> {
        unreachable!("`doctor` is not simulated")
    }

    fn place(&self, key: &Key) -> String {
        format!("sim:{}", key.id)
    }

    async fn list(&self, among: Among<'_>) -> Result<Vec<(Key, Listing)>, StoreError> {
        self.ask(|State { journals, now, .. }| {
            let listing = |journal: &Journal| Listing {
                stamp: journal.stamp,
                recency: journal.stamp,
                length: journal.bytes.len() as u64,
                holder: journals.holder(journal, *now).cloned(),
                verified: journal.verified,
                failed: journal.failed.clone(),
            };
            let listed = journals.all.iter().filter(|(key, journal)| match among {
                Among::Current => !journal.is_retired,
                Among::Named(id) => key.id == *id,
                Among::All | Among::Since(_) => true,
            });
            Ok(listed.map(|(key, journal)| (key.clone(), listing(journal))).collect())
        })
        .await
    }

    async fn retire(&self, key: &Key, listing: &Listing) -> Result<(), StoreError> {
        self.ask(|State { journals, now, .. }| {
            let is_as_listed = journals
                .all
                .get(key)
                .is_some_and(|it| it.stamp == listing.stamp && journals.holder(it, *now).is_none());
            journals.all.entry(key.clone()).and_modify(|journal| journal.is_retired |= is_as_listed);
            Ok(())
        })
        .await
    }

    async fn read(&self, key: &Key, offset: Option<u64>) -> Result<Page, StoreError> {
        self.ask(|state| {
            let none = Journal::default();
            let journal = state.journals.all.get(key).unwrap_or(&none);
            let offset = offset.unwrap_or(journal.volume_start);
            let rest = journal.bytes.get(offset as usize..).unwrap_or_default();
            let bytes = rest[..rest.len().min(PAGE)].to_vec();
            Ok(Page { identity: 1, offset, bytes, length: journal.bytes.len() as u64 })
        })
        .await
    }

    async fn read_all(&self, key: &Key) -> Result<Vec<u8>, StoreError> {
        self.ask(|state| {
            Ok(state.journals.all.get(key).map(|journal| journal.bytes.clone()).unwrap_or_default())
        })
        .await
    }

    async fn acquire(&self, key: &Key, holder: &Holder) -> Result<Acquired, StoreError> {
        let take = |State { journals, now, .. }: &mut State| {
            if *now < journals.full_until {
                return Err(unavailable("No space left on device"));
            }
            let current = journals.all.get(key).and_then(|journal| journals.holder(journal, *now));
            if let Some(current) = current.filter(|current| !may_displace(holder, current)) {
                return Err(StoreError::Busy(current.clone()));
            }
            // etcd forgets an owner whose lease has run out.
            let remembered = current.is_some() || !journals.like_etcd;
            let grant = journals.grants.len();
            journals.grants.push(Grant { to: self.process.pid, ends: Duration::MAX });
            journals.edit(key).is_retired = false;
            let previous = journals.edit(key).owner.replace((grant, holder.clone()));
            Ok((grant, previous.filter(|_| remembered).map(|(_, holder)| holder)))
        };
        let (grant, previous) = self.ask(take).await?;
        Ok(Acquired { lease: Box::new(SimLease { store: self.clone(), key: key.clone(), grant }), previous })
    }

    async fn mark_verified(&self, key: &Key, at: Timestamp) -> Result<(), StoreError> {
        self.ask(|state| {
            state.journals.all.entry(key.clone()).and_modify(|journal| journal.verified = Some(at));
            Ok(())
        })
        .await
    }

    async fn mark_failed(&self, key: &Key, failed: &[FailedVerify]) -> Result<(), StoreError> {
        self.ask(|state| {
            state.journals.all.entry(key.clone()).and_modify(|journal| journal.failed = failed.into());
            Ok(())
        })
        .await
    }

    /// Only `report` reads what these hold, and nothing here is pruned.
    async fn add_to(&self, _: List<'_>, _: String) -> Result<(), StoreError> {
        self.ask(|_| Ok(())).await
    }

    async fn lines(&self, _: List<'_>) -> Result<std::collections::BTreeSet<String>, StoreError> {
        self.ask(|_| Ok(Default::default())).await
    }

    async fn changed(&self) {
        let changed = self.sim.lock().journals.changed.clone();
        let _ = tokio::time::timeout(Duration::from_secs(2), changed.notified()).await;
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

struct SimLease {
    store: SimStore,
    key: Key,
    grant: usize,
}

impl SimLease {
    fn owns(&self, State { journals, now, .. }: &State) -> Result<(), StoreError> {
        let named = journals.all[&self.key].owner.as_ref().is_some_and(|(grant, _)| *grant == self.grant);
        (named && journals.grants[self.grant].ends > *now).then_some(()).ok_or(StoreError::Replaced)
    }

    /// Returns how many of the bytes were written, with the outcome.
    fn write(&self, state: &mut State, at: u64, bytes: &[u8]) -> (usize, Result<(), StoreError>) {
        if let Err(lost) = self.owns(state) {
            return (0, Err(lost));
        }
        if state.journals.all[&self.key].bytes.len() as u64 != at {
            return (0, Err(StoreError::Gone { place: self.store.place(&self.key) }));
        }
        let process = &self.store.process;
        let (kept, outcome) = match state.journals.tear.take_if(|(pid, _)| *pid == process.pid) {
            Some((_, percent)) => {
                process.dead.cancel();
                (bytes.len() * usize::from(percent) / 100, Ok(()))
            }
            None if state.now < state.journals.full_until => {
                (state.random.usize(..=bytes.len()), Err(unavailable("No space left on device")))
            }
            None => (bytes.len(), Ok(())),
        };
        let journal = state.journals.edit(&self.key);
        journal.bytes.extend(&bytes[..kept]);
        journal.stamp += 1;
        (kept, outcome)
    }
}

#[async_trait]
impl Lease for SimLease {
    async fn append(&self, at: u64, bytes: Vec<u8>) -> Result<(), StoreError> {
        let process = &self.store.process;
        let append = |state: &mut State| {
            let (kept, outcome) = self.write(state, at, &bytes);
            for record in bytes[..kept].split_inclusive(|byte| *byte == b'\n') {
                state.desks[process.desk].records += 1;
                let Some(Record { event, .. }) = format::decode(record) else { continue };
                if let Event::Intent { node, rows, .. } = &event
                    && let Some(drain) = rows.iter().find(|it| it.to.admin() == Admin::Drain)
                    && std::mem::take(&mut state.colleague_waits)
                {
                    state.colleague(NodeId::named(node), &drain.row, RowWrite::State(Admin::Maint));
                }
                Mark::of(event)
                    .into_iter()
                    .for_each(|mark| state.note(Happening::Recorded(process.pid, self.key.id.clone(), mark)));
            }
            outcome
        };
        self.store.ask(append).await
    }

    async fn truncate(&self, length: u64) -> Result<(), StoreError> {
        let truncate = |state: &mut State| {
            self.owns(state)?;
            let journal = state.journals.edit(&self.key);
            journal.bytes.truncate(length as usize);
            journal.stamp += 1;
            Ok(())
        };
        self.store.ask(truncate).await
    }

    async fn begin_volume(&self, at: u64, bytes: Vec<u8>) -> Result<u64, StoreError> {
        let begin = |state: &mut State| {
            let (kept, outcome) = self.write(state, at, &bytes);
            if outcome.is_ok() && kept == bytes.len() {
                state.journals.edit(&self.key).volume_start = at;
            }
            outcome.map(|()| at + kept as u64)
        };
        self.store.ask(begin).await
    }

    async fn check(&self) -> Result<(), StoreError> {
        self.store.ask(|state| self.owns(state)).await
    }

    async fn lock_fleet(&self) -> Result<(), StoreError> {
        let enter = |State { journals, now, .. }: &mut State| {
            let free = journals
                .admission
                .is_none_or(|grant| grant == self.grant || journals.grants[grant].ends <= *now);
            journals.admission = if free { Some(self.grant) } else { journals.admission };
            Ok(free)
        };
        let began = self.store.sim.now();
        while !self.store.ask(enter).await? {
            if self.store.sim.now() > began + LOCK_PATIENCE {
                return Err(unavailable("another change has been starting for too long"));
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    async fn unlock_fleet(&self) -> Result<(), StoreError> {
        self.store
            .ask(|state| Ok(state.journals.admission.take_if(|grant| *grant == self.grant)))
            .await
            .map(drop)
    }

    async fn delete(&self) -> Result<(), StoreError> {
        self.store
            .ask(|state| self.owns(state).map(|()| *state.journals.edit(&self.key) = Journal::default()))
            .await
    }

    async fn release(&self) {
        let release = |state: &mut State| {
            state.journals.edit(&self.key).owner.take_if(|(grant, _)| *grant == self.grant);
            state.journals.grants[self.grant].ends = Duration::ZERO;
            Ok(())
        };
        let _ = self.store.ask(release).await;
    }
}

impl Drop for SimLease {
    fn drop(&mut self) {
        let mut state = self.store.sim.lock();
        let lapses = state.journals.lapses(state.now);
        let grant = &mut state.journals.grants[self.grant];
        grant.ends = grant.ends.min(lapses);
    }
}
