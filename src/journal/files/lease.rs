//! The writer's side of a change's files.

use std::{
    fs::{self, File},
    io::Write,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;

use super::{at, blocking, index::Index, is_at, lock, remove, volumes};
use crate::{
    journal::{Lease, StoreError},
    latest,
    model::ChangeId,
    private,
};

pub(super) struct Held {
    pub path: PathBuf,
    pub owner_path: PathBuf,
    /// A file lock does not keep this process's own threads apart.
    pub journal: Mutex<File>,
    pub claim: File,
    pub admission: File,
    pub index: Index,
    pub id: ChangeId,
}

impl Held {
    fn is_owner(&self) -> Result<(), StoreError> {
        is_at(&self.claim, &self.owner_path)
            .map_err(at(&self.owner_path))?
            .then_some(())
            .ok_or(StoreError::Replaced)
    }

    fn gone(&self) -> StoreError {
        StoreError::Gone { place: self.path.display().to_string() }
    }

    fn as_owner<T>(&self, act: impl FnOnce(&mut File) -> Result<T, StoreError>) -> Result<T, StoreError> {
        let mut journal = latest::lock(&self.journal);
        lock(&journal).map_err(at(&self.path))?;
        let done = self.is_owner().and_then(|()| act(&mut journal));
        journal.unlock().map_err(at(&self.path))?;
        done
    }

    fn append(&self, end: u64, bytes: &[u8]) -> Result<(), StoreError> {
        let write = |journal: &mut File| {
            if !is_at(journal, &self.path)? || journal.metadata()?.len() != end {
                return Ok(None);
            }
            journal.write_all(bytes).and_then(|()| journal.try_clone()).map(Some)
        };
        let written = self.as_owner(|journal| write(journal).map_err(at(&self.path)))?;
        written.ok_or_else(|| self.gone())?.sync_data().map_err(at(&self.path))
    }

    /// The journal has its name at every moment, so no reader ever misses the change.
    fn begin_volume(&self, bytes: &[u8]) -> Result<(), StoreError> {
        let number = volumes(&self.path)?.last().map_or(1, |(last, _)| last + 1);
        let (folder, earlier) =
            (self.path.parent().unwrap_or(&self.path), self.path.with_extension(format!("jsonl.{number}")));
        let switch = |journal: &mut File| {
            let mut next = private::temporary(folder)?;
            next.write_all(bytes).and_then(|()| next.as_file().sync_all())?;
            if !is_at(journal, &earlier)? {
                fs::hard_link(&self.path, &earlier)?;
            }
            *journal = next.persist(&self.path)?;
            File::open(folder)?.sync_all()
        };
        self.as_owner(|journal| switch(journal).map_err(at(&self.path)))
    }
}

#[async_trait]
impl Lease for Arc<Held> {
    async fn append(&self, at: u64, bytes: Vec<u8>) -> Result<(), StoreError> {
        let held = self.clone();
        blocking(move || Held::append(&held, at, &bytes)).await
    }

    async fn truncate(&self, length: u64) -> Result<(), StoreError> {
        let held = self.clone();
        blocking(move || held.as_owner(|journal| journal.set_len(length).map_err(at(&held.path)))).await
    }

    async fn begin_volume(&self, _: u64, bytes: Vec<u8>) -> Result<u64, StoreError> {
        let held = self.clone();
        blocking(move || Held::begin_volume(&held, &bytes).map(|()| bytes.len() as u64)).await
    }

    async fn check(&self) -> Result<(), StoreError> {
        // The lock is busy only while an append makes the same check.
        let in_place = self.journal.try_lock().map_or(Ok(true), |journal| is_at(&journal, &self.path));
        match (self.is_owner(), in_place.map_err(at(&self.path))?) {
            (Ok(()), false) => Err(self.gone()),
            (Err(_), _) if !self.path.exists() => Err(self.gone()),
            (owner, _) => owner,
        }
    }

    async fn lock_fleet(&self) -> Result<(), StoreError> {
        let held = self.clone();
        blocking(move || lock(&held.admission).map_err(at(&held.path))).await
    }

    async fn unlock_fleet(&self) -> Result<(), StoreError> {
        self.admission.unlock().map_err(at(&self.path))
    }

    async fn delete(&self) -> Result<(), StoreError> {
        let held = self.clone();
        // The journal goes last, so that a crash leaves a change that can be read and deleted again.
        let delete = move || {
            held.as_owner(|_| {
                let earlier = volumes(&held.path)?.into_iter().map(|(_, volume)| volume);
                let mut all = earlier.chain(
                    ["verified", "failed", "verifies", "jsonl"].map(|kind| held.path.with_extension(kind)),
                );
                held.index
                    .knowing(|| all.try_for_each(|path| remove(&path)))
                    .and_then(|()| held.index.remove(&held.id))
                    .map_err(at(&held.path))
            })
        };
        blocking(delete).await
    }

    async fn release(&self) {
        let held = self.clone();
        // If this fails the claim stays, and its lock ends with the process.
        let _ = blocking(move || {
            held.as_owner(|_| {
                held.index.knowing(|| fs::remove_file(&held.owner_path)).map_err(at(&held.owner_path))
            })
        })
        .await;
    }
}
