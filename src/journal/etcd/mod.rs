//! Changes in etcd. Under the prefix:
//!
//! - `log/FLEET/ID/OFFSET`: the same bytes as a journal file, in chunks
//! - `index/FLEET/ID/head`, `owner` and `verified`: what a listing needs
//! - `admission/FLEET`: held while a change records a claim

mod api;
mod lease;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use api::{Api, Pair};
use async_trait::async_trait;
use jiff::Timestamp;

use super::{Acquired, Key, Listing, Store, StoreError};
use crate::{inventory::StoreSettings, model::Holder};

#[derive(Clone)]
pub struct Etcd {
    api: Arc<Api>,
    prefix: String,
}

impl Etcd {
    pub fn new(settings: &StoreSettings, password: Option<String>) -> Result<Self, StoreError> {
        let prefix = settings.prefix.as_deref().unwrap_or("/hafleet").trim_end_matches('/').into();
        Ok(Self { api: Arc::new(Api::new(settings, password)?), prefix })
    }

    fn index(&self, key: &Key, leaf: &str) -> String {
        format!("{}/index/{}/{}/{leaf}", self.prefix, key.fleet, key.id)
    }

    fn log(&self, key: &Key) -> String {
        format!("{}/log/{}/{}/", self.prefix, key.fleet, key.id)
    }

    fn chunk(&self, key: &Key, offset: usize) -> String {
        format!("{}{offset:016}", self.log(key))
    }
}

#[async_trait]
impl Store for Etcd {
    fn place(&self, key: &Key) -> String {
        format!("etcd:{}", self.log(key))
    }

    async fn list(&self) -> Result<Vec<(Key, Listing)>, StoreError> {
        let folder = format!("{}/index/", self.prefix);
        let mut all = BTreeMap::<Key, Listing>::new();
        for Pair { key, value, revision, .. } in self.api.under(&folder).await? {
            let [fleet, id, leaf] = key[folder.len()..].split('/').collect::<Vec<_>>()[..] else { continue };
            let (Ok(fleet), Ok(id)) = (fleet.parse(), id.parse()) else { continue };
            let listing = all.entry(Key { fleet, id }).or_default();
            match leaf {
                "head" => listing.stamp = revision,
                "owner" => listing.holder = serde_json::from_slice(&value).ok(),
                "verified" => listing.verified = String::from_utf8_lossy(&value).parse().ok(),
                _ => {}
            }
        }
        Ok(all.into_iter().collect())
    }

    async fn read(&self, key: &Key) -> Result<Vec<u8>, StoreError> {
        let mut bytes = Vec::new();
        for chunk in self.api.under(&self.log(key)).await? {
            if chunk.key != self.chunk(key, bytes.len()) {
                let line = memchr::memchr_iter(b'\n', &bytes).count() + 1;
                return Err(StoreError::Damaged {
                    place: self.place(key),
                    line,
                    cause: "a chunk is missing".into(),
                });
            }
            bytes.extend(chunk.value);
        }
        Ok(bytes)
    }

    async fn acquire(&self, key: &Key, holder: &Holder) -> Result<Acquired, StoreError> {
        lease::acquire(self, key, holder).await
    }

    async fn mark_verified(&self, key: &Key) -> Result<(), StoreError> {
        let now = api::put(&self.index(key, "verified"), Timestamp::now().to_string(), 0);
        self.api.transact(&[], &[now], &[]).await.map(drop)
    }

    async fn changed(&self) {
        // The pause spares etcd during a rollout; the limit covers what the pause and a broken
        // watch would miss.
        tokio::time::sleep(Duration::from_millis(100)).await;
        let _ =
            tokio::time::timeout(Duration::from_secs(1), self.api.watch(&format!("{}/index/", self.prefix)))
                .await;
    }
}
