//! Changes in etcd. Under the prefix:
//!
//! - `log/FLEET/ID/OFFSET`: the same bytes as a journal file, in chunks
//! - `index/FLEET/ID/head`, `owner`, `verified` and `failed`: what a listing needs
//! - `index/FLEET/ID/start`: the offset of the current volume, if it is not the first
//! - `verifies/FLEET/ID/HASH` and `applied/FLEET/HASH`: one line of a list
//! - `retired/ID/FLEET`: those of a change that claims nothing any more, as one value
//! - `admission/FLEET`: held while a change records a claim

mod api;
mod lease;
mod retired;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use api::{Api, Pair};
use async_trait::async_trait;
use jiff::Timestamp;
use serde_json::Value;
use serde_json::json;

use super::{Acquired, Condition, Key, Listing, Page, Store, StoreError};
use super::{Among, List};
use crate::{
    inventory::StoreSettings,
    model::{FailedVerify, Holder, text},
};

/// Far below etcd's 1.5 MiB a request.
const CHUNK: u64 = 256 << 10;

fn decimal(value: &[u8]) -> u64 {
    String::from_utf8_lossy(value).parse().unwrap_or(0)
}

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

    fn list_folder(&self, list: List) -> String {
        match list {
            List::Verifies(key) => format!("{}/verifies/{}/{}/", self.prefix, key.fleet, key.id),
            List::AppliedPlans(fleet) => format!("{}/applied/{fleet}/", self.prefix),
        }
    }

    fn chunk(&self, key: &Key, offset: u64) -> String {
        format!("{}{offset:016}", self.log(key))
    }
}

#[async_trait]
impl Store for Etcd {
    fn place(&self, key: &Key) -> String {
        format!("etcd:{}", self.log(key))
    }

    async fn condition(&self) -> Result<Condition, StoreError> {
        // etcd checks the permission and the quota of a write that it then does not make.
        let key = format!("{}/admission/", self.prefix);
        let (never, write) = ([api::unchanged(&key, i64::MAX.unsigned_abs())], [api::put(&key, "", 0)]);
        let (written, members) =
            futures::future::join(self.api.transact(&never, &write, &[]), self.api.members()).await;
        written.map(|_| Condition { place: self.api.place(), members })
    }

    async fn list(&self, among: Among<'_>) -> Result<Vec<(Key, Listing)>, StoreError> {
        let [index, retired] = ["index", "retired"].map(|folder| format!("{}/{folder}/", self.prefix));
        let (current, past) = match among {
            Among::Current => (self.api.under(&index).await?, Vec::new()),
            Among::All => (self.api.under(&index).await?, self.api.under(&retired).await?),
            Among::Since(time) => (self.api.under(&index).await?, self.retired_since(time).await?),
            Among::Named(id) => match self
                .api
                .read([api::get_under(&index), api::get_under(&format!("{retired}{id}/"))])
                .await?
            {
                [current, past] if current["more"] == true => {
                    (self.api.under(&index).await?, api::pairs(&past))
                }
                [current, past] => (api::pairs(&current), api::pairs(&past)),
            },
        };
        let mut all = BTreeMap::<Key, Listing>::new();
        let mut add = |fleet: &str, id: &str, leaf: &str, value: &[u8], revision| {
            let (Ok(fleet), Ok(id)) = (fleet.parse(), id.parse()) else { return };
            let listing = all.entry(Key { fleet, id }).or_default();
            match leaf {
                "head" => {
                    (listing.stamp, listing.recency, listing.length) = (revision, revision, decimal(value))
                }
                "owner" => listing.holder = serde_json::from_slice(value).ok(),
                "verified" => listing.verified = String::from_utf8_lossy(value).parse().ok(),
                "failed" => listing.failed = serde_json::from_slice(value).unwrap_or_default(),
                retired::RECENCY => listing.recency = decimal(value),
                _ => {}
            }
        };
        for pair in &past {
            let Some((id, fleet)) = pair.key[retired.len()..].split_once('/') else { continue };
            retired::leaves(pair)
                .iter()
                .for_each(|(leaf, value)| add(fleet, id, leaf, value.as_bytes(), pair.revision));
        }
        for Pair { key, value, revision, .. } in &current {
            let [fleet, id, leaf] = key[index.len()..].split('/').collect::<Vec<_>>()[..] else { continue };
            add(fleet, id, leaf, value, *revision);
        }
        Ok(all.into_iter().filter(|(key, _)| !matches!(among, Among::Named(id) if key.id != *id)).collect())
    }

    async fn retire(&self, key: &Key, listing: &Listing) -> Result<(), StoreError> {
        self.move_to_retired(key, listing).await
    }

    async fn read(&self, key: &Key, offset: Option<u64>) -> Result<Page, StoreError> {
        let leaf = |name: &str, current: &Value, past: &Value| {
            let past = || Some(retired::leaves(api::pairs(past).first()?).remove(name)?.into_bytes());
            api::pairs(current).pop().map(|it| it.value).or_else(past).map_or(0, |value| decimal(&value))
        };
        let offset = match offset {
            Some(offset) => offset,
            None => {
                let [start, past] = self
                    .api
                    .read([api::get(&self.index(key, "start")), api::get(&self.retired(key))])
                    .await?;
                leaf("start", &start, &past)
            }
        };
        let chunks = |from: u64, to: u64| json!({"key": api::b64(self.chunk(key, from)), "range_end": api::b64(self.chunk(key, to))});
        // The chunk that holds the offset begins at most one chunk's length before it.
        let mut holding = chunks(offset.saturating_sub(CHUNK), offset + 1);
        (holding["sort_order"], holding["sort_target"], holding["limit"]) =
            ("DESCEND".into(), "KEY".into(), 1.into());
        let reads = [
            api::get(&self.index(key, "head")),
            api::get(&self.retired(key)),
            json!({"request_range": holding}),
            json!({"request_range": chunks(offset + 1, offset + CHUNK)}),
        ];
        let [head, past, holding, following] = &self.api.read(reads).await?;
        let missing = || StoreError::Damaged {
            place: self.place(key),
            line: 1,
            cause: format!("a chunk after byte {offset} is missing"),
        };
        let mut bytes = Vec::new();
        for chunk in api::pairs(holding).into_iter().chain(api::pairs(following)) {
            let begins = decimal(&chunk.key.as_bytes()[self.log(key).len()..]);
            let known = (offset + bytes.len() as u64).checked_sub(begins).ok_or_else(missing)?;
            bytes.extend(chunk.value.get(known as usize..).unwrap_or_default());
        }
        let length = leaf("head", head, past);
        if bytes.is_empty() && length > offset {
            return Err(missing());
        }
        Ok(Page { identity: api::number(&head["kvs"][0]["create_revision"]), offset, bytes, length })
    }

    async fn read_all(&self, key: &Key) -> Result<Vec<u8>, StoreError> {
        let mut bytes = Vec::new();
        loop {
            let page = self.read(key, Some(bytes.len() as u64)).await?;
            bytes.extend(page.bytes);
            if bytes.len() as u64 >= page.length {
                return Ok(bytes);
            }
        }
    }

    async fn acquire(&self, key: &Key, holder: &Holder) -> Result<Acquired, StoreError> {
        lease::acquire(self, key, holder).await
    }

    async fn mark_verified(&self, key: &Key, at: Timestamp) -> Result<(), StoreError> {
        let now = api::put(&self.index(key, "verified"), at.to_string(), 0);
        self.api.transact(&[], &[now], &[]).await.map(drop)
    }

    async fn mark_failed(&self, key: &Key, failed: &[FailedVerify]) -> Result<(), StoreError> {
        let latest = api::put(&self.index(key, "failed"), serde_json::json!(failed).to_string(), 0);
        self.api.transact(&[], &[latest], &[]).await.map(drop)
    }

    async fn add_to(&self, list: List<'_>, line: String) -> Result<(), StoreError> {
        let new = api::put(&(self.list_folder(list) + &text::sha256(&line)), line, 0);
        self.api.transact(&[], &[new], &[]).await.map(drop)
    }

    async fn lines(&self, list: List<'_>) -> Result<BTreeSet<String>, StoreError> {
        let pairs = self.api.under(&self.list_folder(list)).await?;
        Ok(pairs.iter().map(|pair| String::from_utf8_lossy(&pair.value).into()).collect())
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
