//! Every change in a store, folded. A journal is read again only when it has changed.

use std::{collections::BTreeMap, sync::Arc};

use tokio::sync::Mutex;

use super::{Key, Listing, Store, StoreError, format};
use crate::{change::Change, model::FleetName};

#[derive(Clone)]
pub struct Known {
    pub key: Key,
    pub listing: Listing,
    pub change: Result<Arc<Change>, StoreError>,
}

pub struct Catalog {
    pub store: Arc<dyn Store>,
    folded: Mutex<BTreeMap<Key, Known>>,
}

impl Catalog {
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self { store, folded: Mutex::default() }
    }

    pub async fn replay(&self, key: &Key) -> Result<format::Replay, StoreError> {
        format::replay(&self.store.read(key).await?, key, &self.store.place(key))
    }

    /// The changes whose keys are `wanted`. One damaged journal does not hide the others.
    pub async fn select(&self, wanted: impl Fn(&Key) -> bool) -> Result<Vec<Known>, StoreError> {
        let mut folded = self.folded.lock().await;
        let mut all = Vec::new();
        for (key, listing) in self.store.list().await?.into_iter().filter(|(key, _)| wanted(key)) {
            let change = match folded.get(&key).filter(|known| known.listing.stamp == listing.stamp) {
                Some(known) => known.change.clone(),
                None => match self.replay(&key).await {
                    Err(error @ StoreError::Unavailable { .. }) => return Err(error),
                    replay => replay.map(|replay| Arc::new(replay.change)),
                },
            };
            let known = Known { key: key.clone(), listing, change };
            folded.insert(key, known.clone());
            // A run that died before its first step was recorded has left nothing to speak of.
            if known.listing.holder.is_some()
                || !known.change.as_ref().is_ok_and(|change| change.steps.is_empty())
            {
                all.push(known);
            }
        }
        Ok(all)
    }

    pub async fn of_fleet(&self, fleet: &FleetName) -> Result<Vec<Known>, StoreError> {
        self.select(|key| key.fleet == *fleet).await
    }

    /// The fleet's open changes but one. A journal that cannot be read might claim anything.
    pub async fn others(&self, but: &Key) -> Result<Vec<Arc<Change>>, StoreError> {
        let known = self.select(|key| key.fleet == but.fleet && key != but).await?;
        known
            .into_iter()
            .map(|known| known.change)
            .filter(|it| it.as_ref().map_or(true, |it| it.is_open()))
            .collect()
    }
}
