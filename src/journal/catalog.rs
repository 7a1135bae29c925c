//! A store's changes, folded. Only what has been appended since the last look is read, and a change that claims nothing
//! is retired, so that nobody reads it again without asking for it.

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicBool},
};

use futures::StreamExt;
use tokio::sync::Mutex;

use super::{Among, List};
use super::{
    Key, Listing, Store, StoreError,
    format::{self, Fold},
};
use crate::change::Change;
use crate::model::{ChangeId, FailedVerify, Verification};

/// How many journals are read side by side.
pub(super) const AT_ONCE: usize = 32;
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

/// With the stamp at which it was read.
type Kept = (Option<u64>, Result<Read, StoreError>);

pub struct Catalog {
    pub store: Arc<dyn Store>,
    /// This process has been the writer of a change.
    pub has_written: AtomicBool,
    kept: Mutex<BTreeMap<Key, Kept>>,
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

/// `adhoc` is never over, since the next step goes on with it.
fn is_over(listing: &Listing, read: &Result<Read, StoreError>) -> bool {
    let claims_nothing =
        |it: &Change| !it.is_open() && !it.pauses() && !it.follows_machines() && !it.id.is_adhoc();
    listing.holder.is_none() && read.as_ref().is_ok_and(|read| claims_nothing(&read.fold.change))
}

impl Catalog {
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self { store, has_written: AtomicBool::new(false), kept: Mutex::default() }
    }

    pub async fn replay(&self, key: &Key) -> Result<format::Replay, StoreError> {
        format::replay(&self.store.read_all(key).await?, key, &self.store.place(key))
    }

    /// The verifies that were made from outside the change's runs, oldest first.
    pub async fn verifies(&self, known: &Known) -> Result<Vec<Verification>, StoreError> {
        let lines = self.store.lines(List::Verifies(&known.key)).await?;
        let mut all: Vec<Verification> =
            lines.iter().filter_map(|line| serde_json::from_str(line).ok()).collect();
        // A change that is older than that list has only its latest failures.
        for FailedVerify { at, operator, found } in known.listing.failed.iter().cloned() {
            if all.iter().all(|it| it.at != at) {
                all.push(Verification { at, operator, asked: String::new(), nodes: 0, found: Some(found) });
            }
        }
        all.sort();
        Ok(all)
    }

    /// Goes on from `before` a page at a time, and lets other tasks run in between.
    async fn read_on(&self, key: &Key, before: Option<Kept>) -> Result<Read, StoreError> {
        let mut read = before.and_then(|(_, read)| read.ok());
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
        let read = self.read_on(key, kept.remove(key)).await?;
        kept.insert(key.clone(), (None, Ok(read.clone())));
        Ok(read)
    }

    async fn ends_closed(&self, key: &Key, listing: &Listing) -> bool {
        listing.length > WORTH_SKIPPING
            && (self.store.read(key, Some(listing.length - format::TAIL)).await)
                .is_ok_and(|page| page.length == listing.length && format::ends_closed(&page.bytes))
    }

    /// Folds what is listed. One damaged journal does not hide the others. With `retires`, a change that is over is left out.
    async fn fold(
        &self,
        kept: &mut BTreeMap<Key, Kept>,
        listed: Vec<(Key, Listing)>,
        retires: bool,
    ) -> Result<Vec<Known>, StoreError> {
        let listed =
            Vec::from_iter(listed.into_iter().map(|(key, listing)| (kept.remove(&key), key, listing)));
        let folds =
            listed.into_iter().map(|(before, key, listing)| self.fold_one(before, key, listing, retires));
        let mut folds = futures::stream::iter(Vec::from_iter(folds)).buffered(AT_ONCE);
        let mut all = Vec::new();
        while let Some(folded) = folds.next().await {
            let Some((key, listing, read)) = folded? else { continue };
            let change = read.as_ref().map(|read| read.fold.change.clone()).map_err(Clone::clone);
            if !retires && change.as_ref().is_ok_and(|it| it.is_open()) {
                self.store.recall(&key);
            }
            if !is_over(&listing, &read) {
                kept.insert(key.clone(), (Some(listing.stamp), read));
            }
            // A run that died before its first step was recorded has left nothing to speak of.
            if listing.holder.is_some() || !change.as_ref().is_ok_and(|change| change.is_blank()) {
                all.push(Known { key, listing, change });
            }
        }
        Ok(all)
    }

    async fn fold_one(
        &self,
        before: Option<Kept>,
        key: Key,
        listing: Listing,
        retires: bool,
    ) -> Result<Option<(Key, Listing, Result<Read, StoreError>)>, StoreError> {
        let read = match before {
            Some((stamp, same)) if stamp == Some(listing.stamp) => Some(same),
            None if retires && listing.holder.is_none() && self.ends_closed(&key, &listing).await => None,
            before => match self.read_on(&key, before).await {
                Err(error @ StoreError::Unavailable { .. }) => return Err(error),
                read => Some(read),
            },
        };
        let read = read.filter(|read| !(retires && is_over(&listing, read)));
        if read.is_none() {
            // If this fails, the next listing has it again.
            let _ = self.store.retire(&key, &listing).await;
        }
        Ok(read.map(|read| (key, listing, read)))
    }

    /// The changes that may claim something, of those whose keys are `wanted`.
    pub async fn current(&self, wanted: impl Fn(&Key) -> bool) -> Result<Vec<Known>, StoreError> {
        let mut kept = self.kept.lock().await;
        let mut listed = self.store.list(Among::Current).await?;
        listed.retain(|(key, _)| wanted(key));
        kept.retain(|key, _| !wanted(key) || listed.binary_search_by(|(it, _)| it.cmp(key)).is_ok());
        self.fold(&mut kept, listed, true).await
    }

    /// Each fleet's change of that name, whether or not it is over.
    pub async fn named(&self, id: &ChangeId) -> Result<Vec<Known>, StoreError> {
        let mut kept = self.kept.lock().await;
        self.fold(&mut kept, self.store.list(Among::Named(id)).await?, false).await
    }

    /// Every change whose key is `wanted`, the latest first. None of them is read.
    pub async fn history(&self, wanted: impl Fn(&Key) -> bool) -> Result<Vec<(Key, Listing)>, StoreError> {
        let mut listed = self.store.list(Among::All).await?;
        listed.retain(|(key, listing)| wanted(key) && listing.length > 0);
        listed.sort_by_key(|(_, listing)| std::cmp::Reverse(listing.recency));
        Ok(listed)
    }

    /// The journals that may have records from `time` on, each read whole.
    pub async fn replays_since(
        &self,
        time: jiff::Timestamp,
        wanted: impl Fn(&Key) -> bool,
    ) -> Result<impl futures::Stream<Item = Result<format::Replay, StoreError>>, StoreError> {
        let mut listed = self.store.list(Among::Since(time)).await?;
        listed.retain(|(key, listing)| wanted(key) && listing.length > 0);
        let replay = move |(key, _)| async move { self.replay(&key).await };
        Ok(futures::stream::iter(listed).map(replay).buffered(AT_ONCE))
    }

    pub async fn known(&self, listed: Vec<(Key, Listing)>) -> Result<Vec<Known>, StoreError> {
        self.fold(&mut *self.kept.lock().await, listed, false).await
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
