//! The durable record of each change, behind one small storage boundary.
//!
//! A store keeps bytes and knows who may append to them; [`format`] gives the bytes meaning,
//! and a [`Ledger`] is the one writer's view. A long journal is kept in volumes, each beginning
//! with the state so far, so that only the last has to be read.

mod catalog;
mod etcd;
mod files;
pub mod format;
mod format_1;
mod ledger;
pub mod prune;
mod stored;

use std::collections::BTreeSet;

use async_trait::async_trait;
pub use catalog::{Catalog, Known};
pub use etcd::Etcd;
pub use files::Files;
use jiff::Timestamp;
pub use ledger::{Ledger, Permit};

use crate::model::{ChangeId, FailedVerify, FleetName, Holder};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub fleet: FleetName,
    pub id: ChangeId,
}

#[derive(Debug, Clone, Default)]
pub struct Listing {
    /// Differs whenever the journal does.
    pub stamp: u64,
    /// The offset of the journal's end.
    pub length: u64,
    /// The live process that is writing the change.
    pub holder: Option<Holder>,
    /// Larger for a journal that was written later.
    pub recency: u64,
    pub verified: Option<Timestamp>,
    /// The latest few, oldest first.
    pub failed: Vec<FailedVerify>,
}

/// Which changes to list.
#[derive(Clone, Copy)]
pub enum Among<'a> {
    /// Those that have not been retired, which costs the same however many have.
    Current,
    Named(&'a ChangeId),
    /// At least those that have a record from this time on.
    Since(Timestamp),
    All,
}

/// Lines that are kept beside the journals, and that anybody may add to.
#[derive(Clone, Copy)]
pub enum List<'a> {
    /// Every `verify` of a change, as JSON. They are deleted with it.
    Verifies(&'a Key),
    /// The checksums of the plans that deleted or moved changes had applied.
    AppliedPlans(&'a FleetName),
}

/// A stretch of a journal.
pub struct Page {
    /// Differs once earlier offsets mean other bytes: the journal was replaced.
    pub identity: u64,
    pub offset: u64,
    pub bytes: Vec<u8>,
    /// The offset of the journal's end.
    pub length: u64,
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum StoreError {
    #[error("cannot use {place}: {cause}")]
    Unavailable { place: String, cause: String },
    #[error("the journal {place} is damaged at line {line} ({cause}); it has been left untouched")]
    Damaged { place: String, line: usize, cause: String },
    #[error("the journal {place} was written by a newer hafleet ({cause}); upgrade to open it")]
    Newer { place: String, cause: String },
    #[error("the journal {place} has been deleted, moved or cut short")]
    Gone { place: String },
    #[error("the change is locked by {0}")]
    Busy(Holder),
    #[error("another process has taken the change over")]
    Replaced,
}

/// In bytes.
pub struct Usage {
    pub used: u64,
    pub limit: u64,
}

/// A store that takes writes.
pub struct Condition {
    pub place: String,
    /// Each of etcd's members or the folder's disk, with its usage if that is known, or why it does not answer.
    pub members: Vec<(String, Result<Option<Usage>, String>)>,
}

pub struct Acquired {
    pub lease: Box<dyn Lease>,
    /// Who had it before, alive or dead, if they did not let go.
    pub previous: Option<Holder>,
}

#[async_trait]
pub trait Store: Send + Sync {
    /// Where a journal is, for people.
    fn place(&self, key: &Key) -> String;
    /// Fails if a write would. It makes none.
    async fn condition(&self) -> Result<Condition, StoreError>;
    async fn list(&self, among: Among<'_>) -> Result<Vec<(Key, Listing)>, StoreError>;

    /// Takes a change that claims nothing off the current list, unless somebody has it or has written to it since
    /// `listing`. Whoever acquires it puts it back.
    async fn retire(&self, key: &Key, listing: &Listing) -> Result<(), StoreError>;
    /// Puts an open change on the current list, if its journal has been replaced behind the store's back.
    fn recall(&self, _: &Key) {}

    /// A bounded page from `offset`, or from the start of the current volume. A journal that does
    /// not exist is empty.
    async fn read(&self, key: &Key, offset: Option<u64>) -> Result<Page, StoreError>;
    /// Every volume that is still kept, oldest first, as one stream.
    async fn read_all(&self, key: &Key) -> Result<Vec<u8>, StoreError>;
    /// Makes `holder` the one writer. A rollout displaces a watcher without its help.
    async fn acquire(&self, key: &Key, holder: &Holder) -> Result<Acquired, StoreError>;
    /// Kept beside the journal, which must not grow while nothing happens.
    async fn mark_verified(&self, key: &Key, at: Timestamp) -> Result<(), StoreError>;
    async fn mark_failed(&self, key: &Key, failed: &[FailedVerify]) -> Result<(), StoreError>;
    async fn add_to(&self, list: List<'_>, line: String) -> Result<(), StoreError>;
    async fn lines(&self, list: List<'_>) -> Result<BTreeSet<String>, StoreError>;
    /// Resolves when a listing may have changed, and at least every few seconds.
    async fn changed(&self);
}

#[async_trait]
pub trait Lease: Send + Sync {
    /// Appends at the journal's end, which is `at`. Durable on return, and refused once the lease is lost.
    async fn append(&self, at: u64, bytes: Vec<u8>) -> Result<(), StoreError>;
    /// Drops a torn tail.
    async fn truncate(&self, length: u64) -> Result<(), StoreError>;
    /// Ends the volume at `at`, and begins the next with `bytes`. Returns the journal's new end.
    async fn begin_volume(&self, at: u64, bytes: Vec<u8>) -> Result<u64, StoreError>;
    /// Asked before every write to HAProxy.
    async fn check(&self) -> Result<(), StoreError>;
    /// Enters the fleet's admission: while one change checks the others' claims and records
    /// its own, no other does.
    async fn lock_fleet(&self) -> Result<(), StoreError>;
    async fn unlock_fleet(&self) -> Result<(), StoreError>;
    /// Deletes the change with all its volumes.
    async fn delete(&self) -> Result<(), StoreError>;

    async fn release(&self);
}

/// Must be called before any HTTP client is built.
#[expect(deprecated, reason = "russh uses ring too, and the other back end is a large C build")]
pub fn use_ring_for_tls() {
    let _ = rustls::crypto::ring::default_provider().install_default();
}

pub fn may_displace(new: &Holder, current: &Holder) -> bool {
    use crate::model::HolderRole::{Rollout, Watch};
    (new.doing, current.doing) == (Rollout, Watch) || new.takes_over == Some(current.since)
}
