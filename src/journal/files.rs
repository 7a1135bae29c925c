//! Changes as files: `changes/FLEET/ID.jsonl` in the state folder.
//!
//! The writer is whoever's file is at `ID.owner`, and it is alive while it holds that file's
//! lock, which the kernel drops when a process dies. Taking over is a rename onto that name, so
//! it needs no help from the one replaced. The journal's own lock makes "am I the owner, then
//! append" one step.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use async_trait::async_trait;
use jiff::Timestamp;

use super::{Acquired, Key, Lease, Listing, Store, StoreError, may_displace};
use crate::model::Holder;

const LOCK_PATIENCE: Duration = Duration::from_secs(15);

pub struct Files {
    root: PathBuf,
}

impl Files {
    pub fn new(state_folder: &Path) -> Self {
        Self { root: state_folder.join("changes") }
    }

    fn path(&self, key: &Key, kind: &str) -> PathBuf {
        self.root.join(key.fleet.as_ref()).join(format!("{}.{kind}", key.id))
    }

    /// Renames a journal so that it is no longer a change, once another store has it.
    pub fn set_aside(&self, key: &Key) -> Result<PathBuf, StoreError> {
        let (from, to) = (self.path(key, "jsonl"), self.path(key, "moved"));
        fs::rename(&from, &to).map(|()| to).map_err(at(&from))
    }

    fn listing(&self, path: &Path) -> Option<(Key, Listing)> {
        let id = path.file_name()?.to_str()?.strip_suffix(".jsonl")?.parse().ok()?;
        let key = Key { fleet: path.parent()?.file_name()?.to_str()?.parse().ok()?, id };
        let metadata = path.metadata().ok()?;
        let listing = Listing {
            stamp: metadata.len() ^ (metadata.mtime_nsec().unsigned_abs() << 32),
            holder: owner(&self.path(&key, "owner")).and_then(|(holder, alive)| alive.then_some(holder)),
            verified: fs::read_to_string(self.path(&key, "verified")).ok().and_then(|time| time.parse().ok()),
        };
        Some((key, listing))
    }
}

fn at(path: &Path) -> impl Fn(io::Error) -> StoreError {
    move |error| StoreError::Unavailable { place: path.display().to_string(), cause: error.to_string() }
}

fn open_private(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).mode(0o600).open(path)
}

/// The last owner, and whether it is alive.
fn owner(path: &Path) -> Option<(Holder, bool)> {
    let file = File::open(path).ok()?;
    let alive = matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
    Some((serde_json::from_reader(io::BufReader::new(file)).ok()?, alive))
}

fn lock(file: &File) -> io::Result<()> {
    let started = Instant::now();
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) if started.elapsed() < LOCK_PATIENCE => {
                std::thread::sleep(Duration::from_millis(2))
            }
            Err(TryLockError::WouldBlock) => {
                return Err(io::Error::other(
                    "another hafleet is frozen in the middle of a write; continue or kill it",
                ));
            }
            locked => return Ok(locked?),
        }
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>, StoreError> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        listed => listed.and_then(|all| all.map(|entry| Ok(entry?.path())).collect()).map_err(at(folder)),
    }
}

#[async_trait]
impl Store for Files {
    fn place(&self, key: &Key) -> String {
        self.path(key, "jsonl").display().to_string()
    }

    async fn list(&self) -> Result<Vec<(Key, Listing)>, StoreError> {
        let mut all = Vec::new();
        for fleet in entries(&self.root)?.iter().filter(|path| path.is_dir()) {
            all.extend(entries(fleet)?.iter().filter_map(|path| self.listing(path)));
        }
        all.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(all)
    }

    async fn read(&self, key: &Key) -> Result<Vec<u8>, StoreError> {
        let path = self.path(key, "jsonl");
        fs::read(&path).map_err(at(&path))
    }

    async fn acquire(&self, key: &Key, holder: &Holder) -> Result<Acquired, StoreError> {
        let (path, owner_path, holder) = (self.path(key, "jsonl"), self.path(key, "owner"), holder.clone());
        let folder = self.root.join(key.fleet.as_ref());
        blocking(move || {
            let take = || {
                DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
                let journal = open_private(&path)?;
                lock(&journal)?;
                let previous = owner(&owner_path);
                if let Some((current, true)) =
                    previous.as_ref().filter(|(current, _)| !may_displace(&holder, current))
                {
                    return Ok(Err(StoreError::Busy(current.clone())));
                }
                let mut claim = tempfile::NamedTempFile::new_in(&folder)?;
                claim.write_all(&serde_json::to_vec(&holder)?)?;
                claim.as_file().lock()?;
                let claim = claim.persist(&owner_path)?;
                let bytes = fs::read(&path)?;
                journal.unlock()?;
                if bytes.is_empty() {
                    // A new file is durable only once the folders above it are.
                    let above = folder.ancestors().take(3).filter(|it| !it.as_os_str().is_empty());
                    above.map(File::open).try_for_each(|folder| folder?.sync_all())?;
                }
                let admission = open_private(&folder.join("admission.lock"))?;
                let held = Held {
                    path: path.clone(),
                    owner_path: owner_path.clone(),
                    journal,
                    claim,
                    admission,
                    writing: Mutex::new(()),
                };
                Ok(Ok(Acquired {
                    lease: Box::new(Arc::new(held)),
                    bytes,
                    previous: previous.map(|(holder, _)| holder),
                }))
            };
            take().map_err(at(&path))?
        })
        .await
    }

    async fn mark_verified(&self, key: &Key) -> Result<(), StoreError> {
        let path = self.path(key, "verified");
        let write = |mut file: File| file.set_len(0).and_then(|()| write!(file, "{}", Timestamp::now()));
        open_private(&path).and_then(write).map_err(at(&path))
    }

    async fn changed(&self) {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

struct Held {
    path: PathBuf,
    owner_path: PathBuf,
    journal: File,
    claim: File,
    admission: File,
    /// A file lock does not keep this process's own threads apart.
    writing: Mutex<()>,
}

impl Held {
    fn is_owner(&self) -> Result<(), StoreError> {
        let ours = self.claim.metadata().map_err(at(&self.owner_path))?.ino();
        self.owner_path
            .metadata()
            .is_ok_and(|current| current.ino() == ours)
            .then_some(())
            .ok_or(StoreError::Replaced)
    }

    fn as_owner(&self, act: impl FnOnce(&File) -> io::Result<()>) -> Result<(), StoreError> {
        let _writing = self.writing.lock().unwrap_or_else(PoisonError::into_inner);
        lock(&self.journal).map_err(at(&self.path))?;
        let done = self.is_owner().and_then(|()| act(&self.journal).map_err(at(&self.path)));
        self.journal.unlock().map_err(at(&self.path))?;
        done
    }
}

#[async_trait]
impl Lease for Arc<Held> {
    async fn append(&self, bytes: Vec<u8>) -> Result<(), StoreError> {
        let held = self.clone();
        blocking(move || {
            held.as_owner(|mut journal| journal.write_all(&bytes))?;
            held.journal.sync_data().map_err(at(&held.path))
        })
        .await
    }

    async fn truncate(&self, length: usize) -> Result<(), StoreError> {
        let held = self.clone();
        blocking(move || held.as_owner(|journal| journal.set_len(length as u64))).await
    }

    async fn check(&self) -> Result<(), StoreError> {
        self.is_owner()
    }

    async fn lock_fleet(&self) -> Result<(), StoreError> {
        let held = self.clone();
        blocking(move || lock(&held.admission).map_err(at(&held.path))).await
    }

    async fn unlock_fleet(&self) {
        let _ = self.admission.unlock();
    }

    async fn release(&self) {
        let held = self.clone();
        // If this fails the claim stays, and its lock ends with the process.
        let _ = blocking(move || held.as_owner(|_| fs::remove_file(&held.owner_path))).await;
    }
}
