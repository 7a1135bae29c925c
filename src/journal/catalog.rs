//! Every change in a store, folded. Only what has been appended since the last look is read.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicBool},
};

use tokio::sync::Mutex;

use super::{
    Key, Listing, Store, StoreError,
    format::{self, Fold},
};
use crate::{change::Change, model::FleetName};

/// Holds the last two records of a closed change.
const TAIL: u64 = 4096;
/// A journal shorter than this is quicker to fold than to ask about.
const WORTH_SKIPPING: u64 = 64 << 10;

#[derive(Clone)]
pub struct Known {
    pub key: Key,
    pub listing: Listing,
    pub change: Result<Arc<Change>, StoreError>,
}

/// A fold that has reached its journal's end.
#[derive(Clone)]
pub(super) struct Read {
    pub fold: Fold,
    identity: u64,
    /// Where the volume began.
    pub start: u64,
    /// Where the journal ended, a torn tail included.
    pub length: u64,
}

enum Kept {
    Folded(Result<Read, StoreError>),
    /// Not folded, since it ends closed.
    Closed,
}

pub struct Catalog {
    pub store: Arc<dyn Store>,
    /// This process has been the writer of a change.
    pub has_written: AtomicBool,
    /// With the stamp at which each was read.
    kept: Mutex<BTreeMap<Key, (Option<u64>, Kept)>>,
}

/// The fleet's other changes that claim something.
pub struct Others {
    pub open: Vec<Arc<Change>>,
    /// Journals that cannot be read, and so might claim anything.
    pub unreadable: Vec<StoreError>,
}

impl Others {
    /// For a new claim, which must be checked against every other.
    pub fn all(self) -> Result<Vec<Arc<Change>>, StoreError> {
        self.unreadable.into_iter().next().map_or(Ok(self.open), Err)
    }
}

impl Catalog {
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self { store, has_written: AtomicBool::new(false), kept: Mutex::default() }
    }

    pub async fn replay(&self, key: &Key) -> Result<format::Replay, StoreError> {
        format::replay(&self.store.read_all(key).await?, key, &self.store.place(key))
    }

    /// Goes on from `before` a page at a time, and lets other tasks run in between.
    async fn read_on(&self, key: &Key, before: Option<Kept>) -> Result<Read, StoreError> {
        let mut read = match before {
            Some(Kept::Folded(Ok(read))) => Some(read),
            _ => None,
        };
        let (place, mut unfed) = (self.store.place(key), Vec::new());
        loop {
            let offset = read.as_ref().map(|read| read.fold.intact + unfed.len() as u64);
            let page = self.store.read(key, offset).await?;
            if read.as_ref().is_some_and(|read| read.identity != page.identity || offset > Some(page.length))
            {
                (read, unfed) = (None, Vec::new());
                continue;
            }
            let so_far = read.get_or_insert_with(|| Read {
                fold: Fold::new(key, page.offset),
                identity: page.identity,
                start: page.offset,
                length: 0,
            });
            so_far.length = page.offset + page.bytes.len() as u64;
            let at_end = so_far.length >= page.length;
            let lines_end = memchr::memrchr(b'\n', &page.bytes).map_or(0, |last| unfed.len() + last + 1);
            unfed.extend(page.bytes);
            if at_end {
                so_far.fold.feed(&unfed, true, &place, drop)?;
                return Ok(so_far.clone());
            }
            so_far.fold.feed(unfed.drain(..lines_end).as_slice(), false, &place, drop)?;
            tokio::task::yield_now().await;
        }
    }

    /// The journal as it is now, whatever a listing said.
    pub(super) async fn read(&self, key: &Key) -> Result<Read, StoreError> {
        let mut kept = self.kept.lock().await;
        let read = self.read_on(key, kept.remove(key).map(|(_, before)| before)).await?;
        kept.insert(key.clone(), (None, Kept::Folded(Ok(read.clone()))));
        Ok(read)
    }

    async fn ends_closed(&self, key: &Key, listing: &Listing) -> bool {
        listing.length > WORTH_SKIPPING
            && (self.store.read(key, Some(listing.length - TAIL)).await)
                .is_ok_and(|page| page.length == listing.length && format::ends_closed(&page.bytes))
    }

    async fn list(&self, wanted: impl Fn(&Key) -> bool, skip_closed: bool) -> Result<Vec<Known>, StoreError> {
        let mut kept = self.kept.lock().await;
        let mut all = Vec::new();
        for (key, listing) in self.store.list().await?.into_iter().filter(|(key, _)| wanted(key)) {
            let (stamp, before) = kept.remove(&key).unzip();
            let unchanged = stamp.flatten() == Some(listing.stamp);
            let now = match before {
                Some(same @ Kept::Folded(_)) if unchanged => same,
                Some(Kept::Closed) if unchanged && skip_closed => Kept::Closed,
                None if skip_closed && self.ends_closed(&key, &listing).await => Kept::Closed,
                before => match self.read_on(&key, before).await {
                    Err(error @ StoreError::Unavailable { .. }) => return Err(error),
                    read => Kept::Folded(read),
                },
            };
            let stamp = Some(listing.stamp);
            if let Kept::Folded(read) = &now {
                let change = read.as_ref().map(|read| read.fold.change.clone()).map_err(Clone::clone);
                // A run that died before its first step was recorded has left nothing to speak of.
                if listing.holder.is_some() || !change.as_ref().is_ok_and(|change| change.steps.is_empty()) {
                    all.push(Known { key: key.clone(), listing, change });
                }
            }
            kept.insert(key, (stamp, now));
        }
        Ok(all)
    }

    /// The changes whose keys are `wanted`. One damaged journal does not hide the others.
    pub async fn select(&self, wanted: impl Fn(&Key) -> bool) -> Result<Vec<Known>, StoreError> {
        self.list(wanted, false).await
    }

    /// As `select`, but closed changes may be left out, so that history costs little.
    pub async fn current(&self, wanted: impl Fn(&Key) -> bool) -> Result<Vec<Known>, StoreError> {
        self.list(wanted, true).await
    }

    pub async fn of_fleet(&self, fleet: &FleetName) -> Result<Vec<Known>, StoreError> {
        self.select(|key| key.fleet == *fleet).await
    }

    pub async fn others(&self, but: &Key) -> Result<Others, StoreError> {
        let mut others = Others { open: Vec::new(), unreadable: Vec::new() };
        for known in self.current(|key| key.fleet == but.fleet && key != but).await? {
            match known.change {
                Ok(change) => others.open.extend((change.is_open() || change.pauses()).then_some(change)),
                Err(error) => others.unreadable.push(error),
            }
        }
        Ok(others)
    }
}
