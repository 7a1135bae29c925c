//! Deletes closed changes. Nothing else ever deletes one.

use futures::{StreamExt, TryFutureExt};
use jiff::Timestamp;

use super::{Catalog, Key, List, Listing, StoreError, catalog::AT_ONCE};
use crate::model::Holder;

/// The changes that were read, and the reason for each that could not be.
#[derive(Default)]
pub struct Outcome {
    pub changes: Vec<(Key, Listing)>,
    pub errors: Vec<StoreError>,
}

async fn each<F: Future<Output = Result<bool, StoreError>>>(
    listed: &[(Key, Listing)],
    counts: impl Fn(Key, u64) -> F,
) -> Outcome {
    let done = futures::stream::iter(listed)
        .map(|(key, listing)| counts(key.clone(), listing.length))
        .buffered(AT_ONCE);
    let mut outcome = Outcome::default();
    for (change, done) in listed.iter().zip(done.collect::<Vec<_>>().await) {
        match done {
            Ok(counts) => outcome.changes.extend(counts.then(|| change.clone())),
            Err(error) => outcome.errors.push(error),
        }
    }
    outcome
}

/// Those that are closed, and have no record from `cutoff` on. Each is read whole.
pub async fn closed_before(catalog: &Catalog, listed: &[(Key, Listing)], cutoff: Timestamp) -> Outcome {
    each(listed, |key, _| async move {
        let replay = catalog.replay(&key).await?;
        Ok(replay.change.is_closed() && replay.records.last().is_some_and(|last| last.at < cutoff))
    })
    .await
}

/// Passes over one that somebody has, or has written to since it was listed.
pub async fn delete(catalog: &Catalog, closed: &[(Key, Listing)], by: &Holder) -> Outcome {
    each(closed, |key, length| async move {
        let lease = match catalog.store.acquire(&key, by).await {
            Err(StoreError::Busy(_)) => return Ok(false),
            acquired => acquired?.lease,
        };
        let deleted = match catalog.store.read(&key, Some(length)).await {
            Ok(page) if page.length == length => {
                keep_its_plans(catalog, &key).and_then(|()| lease.delete()).await.map(|()| true)
            }
            other => other.map(|_| false),
        };
        lease.release().await;
        deleted
    })
    .await
}

/// A plan runs once, also after its change is gone.
async fn keep_its_plans(catalog: &Catalog, key: &Key) -> Result<(), StoreError> {
    for plan in &catalog.replay(key).await?.change.plans {
        catalog.store.add_to(List::AppliedPlans(&key.fleet), plan.clone()).await?;
    }
    Ok(())
}
