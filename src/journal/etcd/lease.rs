//! The one-writer lease in etcd. Every append is a transaction on the owner key's revision, so
//! a writer that has been replaced cannot add a record, whatever it believes.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use serde_json::{Value, json};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Etcd,
    api::{self, get, put, unchanged},
};
use crate::{
    journal::{Acquired, Key, Lease, Store, StoreError, may_displace},
    model::Holder,
};

const TTL: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
/// How long an answer from etcd stands in for the next one, so that a wave shares one.
const FRESH: Duration = Duration::from_millis(100);
/// How long a repair waits for etcd before it relies on the lease alone.
const CHECK_LIMIT: Duration = Duration::from_millis(500);
/// Far below etcd's 1.5 MiB a request.
const CHUNK: usize = 256 << 10;

/// A moment by both clocks: the steady one stops while a laptop sleeps, and the other can be set back.
#[derive(Clone, Copy)]
struct Moment(Instant, SystemTime);

impl Moment {
    fn now() -> Self {
        Self(Instant::now(), SystemTime::now())
    }

    fn age(self) -> Duration {
        self.0.elapsed().max(self.1.elapsed().unwrap_or_default())
    }
}

struct Held {
    etcd: Etcd,
    key: Key,
    id: u64,
    /// The revision at which we became the owner.
    fence: u64,
    /// When the last successful renewal was sent.
    renewed: Arc<Mutex<Moment>>,
    /// When we last had reason to think that we are the owner.
    asked: tokio::sync::Mutex<Moment>,
    length: tokio::sync::Mutex<usize>,
    _renewing: AbortOnDropHandle<()>,
}

pub async fn acquire(etcd: &Etcd, key: &Key, holder: &Holder) -> Result<Acquired, StoreError> {
    let (owner, granted) = (etcd.index(key, "owner"), Moment::now());
    let id = api::number(&etcd.api.call("lease/grant", json!({"TTL": TTL.as_secs()})).await?["ID"]);
    let claim = put(&owner, serde_json::to_vec(holder).unwrap_or_default(), id);
    let (mut seen, mut previous) = (0, None);
    let fence = loop {
        let found = match etcd
            .api
            .transact(&[unchanged(&owner, seen)], std::slice::from_ref(&claim), &[get(&owner)])
            .await?
        {
            Ok(revision) => break revision,
            Err(mut found) => found.pop().flatten(),
        };
        seen = found.as_ref().map_or(0, |pair| pair.revision);
        if found.as_ref().is_some_and(|pair| pair.lease == id) {
            break seen; // our own try, whose answer was lost
        }
        previous = found.and_then(|pair| serde_json::from_slice::<Holder>(&pair.value).ok());
        if let Some(current) = previous.as_ref().filter(|current| !may_displace(holder, current)) {
            let _ = etcd.api.call("lease/revoke", json!({"ID": id.to_string()})).await;
            return Err(StoreError::Busy(current.clone()));
        }
    };
    let renewed = Arc::new(Mutex::new(granted));
    let renewing = AbortOnDropHandle::new(tokio::spawn(renew(etcd.clone(), id, renewed.clone())));
    let bytes = etcd.read(key).await?;
    let held = Held {
        etcd: etcd.clone(),
        key: key.clone(),
        id,
        fence,
        renewed,
        asked: granted.into(),
        length: bytes.len().into(),
        _renewing: renewing,
    };
    Ok(Acquired { lease: Box::new(held), bytes, previous })
}

async fn renew(etcd: Etcd, id: u64, renewed: Arc<Mutex<Moment>>) {
    loop {
        tokio::time::sleep(RENEW_EVERY).await;
        let sent = Moment::now();
        let reply = etcd.api.call("lease/keepalive", json!({"ID": id.to_string()})).await;
        if reply.is_ok_and(|reply| api::number(&reply["result"]["TTL"]) > 0) {
            *renewed.lock().unwrap_or_else(PoisonError::into_inner) = sent;
        }
    }
}

impl Held {
    fn may_have_expired(&self) -> bool {
        self.renewed.lock().unwrap_or_else(PoisonError::into_inner).age() > TTL - Duration::from_secs(1)
    }

    fn still_owner(&self) -> Value {
        unchanged(&self.etcd.index(&self.key, "owner"), self.fence)
    }

    fn admission(&self) -> String {
        format!("{}/admission/{}", self.etcd.prefix, self.key.fleet)
    }

    /// Carries out `writes` if we are the owner. They are the same when repeated, so they are
    /// tried until the lease may be gone.
    async fn fenced(&self, writes: &[Value]) -> Result<(), StoreError> {
        loop {
            match self.etcd.api.transact(&[self.still_owner()], writes, &[]).await {
                Ok(outcome) => return outcome.map(drop).map_err(|_| StoreError::Replaced),
                Err(error) if self.may_have_expired() || error.to_string().contains("space exceeded") => {
                    return Err(error);
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(200)).await,
            }
        }
    }

    fn head(&self, length: usize) -> Value {
        put(&self.etcd.index(&self.key, "head"), length.to_string(), 0)
    }
}

#[async_trait]
impl Lease for Held {
    async fn append(&self, bytes: Vec<u8>) -> Result<(), StoreError> {
        let mut length = self.length.lock().await;
        for chunk in bytes.chunks(CHUNK) {
            let writes =
                [put(&self.etcd.chunk(&self.key, *length), chunk, 0), self.head(*length + chunk.len())];
            let sent = Moment::now();
            let written = tokio::time::timeout(TTL * 2, self.fenced(&writes)).await;
            written.map_err(|_| self.etcd.api.unavailable("it does not accept the write"))??;
            *length += chunk.len();
            if let Ok(mut asked) = self.asked.try_lock() {
                *asked = sent;
            }
        }
        Ok(())
    }

    async fn truncate(&self, keep: usize) -> Result<(), StoreError> {
        let mut length = self.length.lock().await;
        let log = self.etcd.log(&self.key);
        let from = self.etcd.chunk(&self.key, keep);
        let mut writes = vec![
            json!({"request_delete_range": {"key": api::b64(&from), "range_end": api::end_of(&log)}}),
            self.head(keep),
        ];
        let before: Vec<_> =
            self.etcd.api.under(&log).await?.into_iter().filter(|chunk| chunk.key < from).collect();
        if let Some((cut, whole)) = before.split_last() {
            let offset: usize = whole.iter().map(|chunk| chunk.value.len()).sum();
            writes.push(put(&cut.key, &cut.value[..keep - offset], 0));
        }
        self.fenced(&writes).await?;
        *length = keep;
        Ok(())
    }

    async fn check(&self) -> Result<(), StoreError> {
        let mut asked = self.asked.lock().await;
        if asked.age() < FRESH && !self.may_have_expired() {
            return Ok(());
        }
        let (sent, compare) = (Moment::now(), [self.still_owner()]);
        match tokio::time::timeout(CHECK_LIMIT, self.etcd.api.transact(&compare, &[], &[])).await {
            Ok(Ok(Ok(_))) if sent.age() < CHECK_LIMIT * 2 => *asked = sent,
            Ok(Ok(Err(_))) => return Err(StoreError::Replaced),
            // Silence right after a pause of ours says nothing about who owns the change now.
            _ if sent.age() >= CHECK_LIMIT * 2 || asked.age() > RENEW_EVERY || self.may_have_expired() => {
                let sent = Moment::now();
                self.etcd.api.transact(&compare, &[], &[]).await?.map_err(|_| StoreError::Replaced)?;
                *asked = sent;
            }
            _ => *asked = Moment::now(),
        }
        Ok(())
    }

    async fn lock_fleet(&self) -> Result<(), StoreError> {
        let (lock, started) = (self.admission(), Instant::now());
        while started.elapsed() < TTL * 2 {
            match self
                .etcd
                .api
                .transact(&[unchanged(&lock, 0)], &[put(&lock, self.key.id.as_ref(), self.id)], &[get(&lock)])
                .await?
            {
                Err(found) if !found.iter().flatten().any(|pair| pair.lease == self.id) => {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
                _ => return Ok(()),
            }
        }
        Err(self.etcd.api.unavailable("another change has been starting for too long"))
    }

    async fn unlock_fleet(&self) {
        let key = api::b64(self.admission());
        let ours = json!({"key": key, "target": "LEASE", "result": "EQUAL", "lease": self.id.to_string()});
        let _ = self.etcd.api.transact(&[ours], &[json!({"request_delete_range": {"key": key}})], &[]).await;
    }

    async fn release(&self) {
        // If this fails the lease runs out by itself.
        let _ = self.etcd.api.call("lease/revoke", json!({"ID": self.id.to_string()})).await;
    }
}
