//! The durable record of each change, behind one small storage boundary.
//!
//! A store keeps bytes and knows who may append to them; [`format`] gives the bytes meaning,
//! and a [`Ledger`] is the one writer's view.

mod catalog;
mod etcd;
mod files;
pub mod format;
mod ledger;

use async_trait::async_trait;
pub use catalog::{Catalog, Known};
pub use etcd::Etcd;
pub use files::Files;
use jiff::Timestamp;
pub use ledger::Ledger;

use crate::model::{ChangeId, FleetName, Holder};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub fleet: FleetName,
    pub id: ChangeId,
}

#[derive(Debug, Clone, Default)]
pub struct Listing {
    /// Differs whenever the journal does.
    pub stamp: u64,
    /// The live process that is writing the change.
    pub holder: Option<Holder>,
    pub verified: Option<Timestamp>,
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum StoreError {
    #[error("cannot use {place}: {cause}")]
    Unavailable { place: String, cause: String },
    #[error("the journal {place} is damaged at line {line} ({cause}); it has been left untouched")]
    Damaged { place: String, line: usize, cause: String },
    #[error("the journal {place} was written by a newer hafleet ({cause}); upgrade to open it")]
    Newer { place: String, cause: String },
    #[error("the change is in the hands of {0}")]
    Busy(Holder),
    #[error("another process has taken the change over")]
    Replaced,
}

pub struct Acquired {
    pub lease: Box<dyn Lease>,
    /// The journal as it stood once nobody else could append to it.
    pub bytes: Vec<u8>,
    /// Who had it before, alive or dead, if they did not let go.
    pub previous: Option<Holder>,
}

#[async_trait]
pub trait Store: Send + Sync {
    /// Where a journal is, for people.
    fn place(&self, key: &Key) -> String;
    async fn list(&self) -> Result<Vec<(Key, Listing)>, StoreError>;
    async fn read(&self, key: &Key) -> Result<Vec<u8>, StoreError>;
    /// Makes `holder` the one writer. A rollout displaces a watcher without its help.
    async fn acquire(&self, key: &Key, holder: &Holder) -> Result<Acquired, StoreError>;
    /// Kept beside the journal, which must not grow while nothing happens.
    async fn mark_verified(&self, key: &Key) -> Result<(), StoreError>;
    /// Resolves when a listing may have changed, and at least every few seconds.
    async fn changed(&self);
}

#[async_trait]
pub trait Lease: Send + Sync {
    /// Durable on return, and refused once the lease is lost.
    async fn append(&self, bytes: Vec<u8>) -> Result<(), StoreError>;
    /// Drops a torn tail.
    async fn truncate(&self, length: usize) -> Result<(), StoreError>;
    /// Asked before every write to HAProxy.
    async fn check(&self) -> Result<(), StoreError>;
    /// Enters the fleet's admission: while one change checks the others' claims and records
    /// its own, no other does.
    async fn lock_fleet(&self) -> Result<(), StoreError>;
    async fn unlock_fleet(&self);
    async fn release(&self);
}

/// Must be called before any HTTP client is built.
#[expect(deprecated, reason = "russh uses ring too, and the other back end is a large C build")]
pub fn use_ring_for_tls() {
    let _ = rustls::crypto::ring::default_provider().install_default();
}

fn may_displace(new: &Holder, current: &Holder) -> bool {
    use crate::model::HolderRole::{Rollout, Watch};
    (new.doing, current.doing) == (Rollout, Watch)
}
