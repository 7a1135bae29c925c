//! The one-writer lease in etcd. Every append is a transaction on the owner key's revision, so
//! a writer that has been replaced cannot add a record, whatever it believes.

use std::{
    sync::{Arc, Mutex, PoisonError, atomic::Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use serde_json::{Value, json};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{
    CHUNK, Etcd,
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
    /// The journal has a head, which must not disappear.
    begun: std::sync::atomic::AtomicBool,
    _renewing: AbortOnDropHandle<()>,
}

pub async fn acquire(etcd: &Etcd, key: &Key, holder: &Holder) -> Result<Acquired, StoreError> {
    let (owner, granted) = (etcd.index(key, "owner"), Moment::now());
    let id = api::number(&etcd.api.call("lease/grant", json!({"TTL": TTL.as_secs()})).await?["ID"]);
    let claim = put(&owner, serde_json::to_vec(holder).unwrap_or_default(), id);
    let (retired, head) = (etcd.retired(key), etcd.index(key, "head"));
    let (mut seen, mut previous, mut steps, mut retired_at) = (0, None, vec![claim.clone()], 0);
    let fence = loop {
        let compare = [unchanged(&owner, seen), unchanged(&retired, retired_at)];
        let mut found =
            match etcd.api.transact(&compare, &steps, &[get(&retired), get(&head), get(&owner)]).await? {
                Ok(revision) => break revision,
                Err(found) => found,
            };
        retired_at = found[0].as_ref().map_or(0, |pair| pair.revision);
        steps = found[0]
            .iter()
            .flat_map(|pair| etcd.revival(key, pair, found[1].is_some()))
            .chain([claim.clone()])
            .collect();
        let found = found.pop().flatten();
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
    let held = Held {
        etcd: etcd.clone(),
        key: key.clone(),
        id,
        fence,
        renewed,
        asked: granted.into(),
        begun: false.into(),
        _renewing: renewing,
    };
    Ok(Acquired { lease: Box::new(held), previous })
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

    fn admission(&self) -> String {
        format!("{}/admission/{}", self.etcd.prefix, self.key.fleet)
    }

    /// Carries out `steps` if we are the owner and the journal is still there. With no step at all
    /// etcd would answer from one member, without a quorum.
    async fn as_owner(&self, steps: &[Value]) -> Result<(), StoreError> {
        let (owner, head) = (self.etcd.index(&self.key, "owner"), self.etcd.index(&self.key, "head"));
        let mut compare = vec![unchanged(&owner, self.fence)];
        if self.begun.load(Relaxed) {
            compare.push(
                json!({"key": api::b64(&head), "target": "VERSION", "result": "GREATER", "version": "0"}),
            );
        }
        match self
            .etcd
            .api
            .transact(&compare, steps, &[get(&head), get(&self.etcd.retired(&self.key))])
            .await?
        {
            Ok(_) => Ok(()),
            Err(found) if compare.len() > 1 && found.iter().all(Option::is_none) => {
                Err(StoreError::Gone { place: self.etcd.place(&self.key) })
            }
            Err(_) => Err(StoreError::Replaced),
        }
    }

    /// `writes` are the same when repeated, so they are tried until the lease may be gone.
    async fn fenced(&self, writes: &[Value]) -> Result<(), StoreError> {
        loop {
            match self.as_owner(writes).await {
                Err(StoreError::Unavailable { cause, .. })
                    if !self.may_have_expired() && !cause.contains("space exceeded") =>
                {
                    tokio::time::sleep(Duration::from_millis(200)).await;
                }
                outcome => return outcome,
            }
        }
    }

    fn head(&self, length: u64) -> Value {
        put(&self.etcd.index(&self.key, "head"), length.to_string(), 0)
    }
}

#[async_trait]
impl Lease for Held {
    async fn append(&self, mut at: u64, bytes: Vec<u8>) -> Result<(), StoreError> {
        for chunk in bytes.chunks(CHUNK as usize) {
            self.begun.store(at > 0, Relaxed);
            let writes = [put(&self.etcd.chunk(&self.key, at), chunk, 0), self.head(at + chunk.len() as u64)];
            let sent = Moment::now();
            let written = tokio::time::timeout(TTL * 2, self.fenced(&writes)).await;
            written.map_err(|_| self.etcd.api.unavailable("it does not accept the write"))??;
            at += chunk.len() as u64;
            self.begun.store(true, Relaxed);
            if let Ok(mut asked) = self.asked.try_lock() {
                *asked = sent;
            }
        }
        Ok(())
    }

    async fn truncate(&self, keep: u64) -> Result<(), StoreError> {
        let log = self.etcd.log(&self.key);
        let from = self.etcd.chunk(&self.key, keep);
        let mut writes = vec![
            json!({"request_delete_range": {"key": api::b64(&from), "range_end": api::end_of(&log)}}),
            self.head(keep),
        ];
        let earlier = self.etcd.chunk(&self.key, keep.saturating_sub(CHUNK));
        let before = json!({"key": api::b64(earlier), "range_end": api::b64(&from)});
        if let Some(cut) = api::pairs(&self.etcd.api.call("kv/range", before).await?).last() {
            let kept = keep - super::decimal(&cut.key.as_bytes()[log.len()..]);
            writes.push(put(&cut.key, cut.value.get(..kept as usize).unwrap_or(&cut.value), 0));
        }
        self.fenced(&writes).await
    }

    async fn begin_volume(&self, at: u64, bytes: Vec<u8>) -> Result<u64, StoreError> {
        let end = at + bytes.len() as u64;
        self.append(at, bytes).await?;
        self.fenced(&[put(&self.etcd.index(&self.key, "start"), at.to_string(), 0)]).await.map(|()| end)
    }

    async fn check(&self) -> Result<(), StoreError> {
        let mut asked = self.asked.lock().await;
        if asked.age() < FRESH && !self.may_have_expired() {
            return Ok(());
        }
        let (sent, read) = (Moment::now(), [get(&self.etcd.index(&self.key, "owner"))]);
        match tokio::time::timeout(CHECK_LIMIT, self.as_owner(&read)).await {
            Ok(Ok(())) if sent.age() < CHECK_LIMIT * 2 => *asked = sent,
            Ok(Err(lost @ (StoreError::Replaced | StoreError::Gone { .. }))) => return Err(lost),
            // Silence right after a pause of ours says nothing about who owns the change now.
            _ if sent.age() >= CHECK_LIMIT * 2 || asked.age() > RENEW_EVERY || self.may_have_expired() => {
                let sent = Moment::now();
                self.as_owner(&read).await?;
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

    async fn unlock_fleet(&self) -> Result<(), StoreError> {
        let key = api::b64(self.admission());
        let ours = json!({"key": key, "target": "LEASE", "result": "EQUAL", "lease": self.id.to_string()});
        self.etcd.api.transact(&[ours], &[api::delete(&self.admission())], &[]).await.map(drop)
    }

    async fn delete(&self) -> Result<(), StoreError> {
        let leaves = ["head", "start", "verified", "failed"]
            .map(|leaf| api::delete(&self.etcd.index(&self.key, leaf)));
        let folders =
            [self.etcd.log(&self.key), self.etcd.list_folder(crate::journal::List::Verifies(&self.key))];
        self.fenced(&[&leaves[..], &folders.map(|folder| api::delete_under(&folder))].concat()).await
    }

    async fn release(&self) {
        // If this fails the lease runs out by itself.
        let _ = self.etcd.api.call("lease/revoke", json!({"ID": self.id.to_string()})).await;
    }
}
