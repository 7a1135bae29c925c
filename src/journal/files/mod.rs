//! Changes as files: `changes/FLEET/ID.jsonl` in the state folder.
//!
//! The writer is whoever's file is at `ID.owner`, and it is alive while it holds that file's
//! lock, which the kernel drops when a process dies. Taking over is a rename onto that name, so
//! it needs no help from the one replaced. The journal's own lock makes "am I the owner, then
//! append" one step. Earlier volumes are `ID.jsonl.1`, `.2` and so on.

mod index;
mod lease;

use std::{
    collections::BTreeSet,
    fs::{self, File, TryLockError},
    io::{self, Read, Seek, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use async_trait::async_trait;
use jiff::Timestamp;
use rustix::fs::Access;

use self::{index::Index, lease::Held};
use super::{Acquired, Condition, Key, Listing, Page, Store, StoreError, Usage, may_displace};
use super::{Among, List, format};
use crate::{
    model::{FailedVerify, FleetName, Holder},
    private,
};

const LOCK_PATIENCE: Duration = Duration::from_secs(15);
const PAGE: u64 = 256 << 10;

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

    fn list_file(&self, list: List) -> PathBuf {
        match list {
            List::Verifies(key) => self.path(key, "verifies"),
            List::AppliedPlans(fleet) => self.root.join(fleet.as_ref()).join("applied.plans"),
        }
    }

    fn index(&self, key: &Key) -> Index {
        Index(self.root.join(key.fleet.as_ref()))
    }

    /// Renames a journal so that it is no longer a change, once another store has it.
    pub fn set_aside(&self, key: &Key) -> Result<PathBuf, StoreError> {
        let (from, to) = (self.path(key, "jsonl"), self.path(key, "moved"));
        fs::rename(&from, &to).and_then(|()| self.index(key).remove(&key.id)).map(|()| to).map_err(at(&from))
    }

    fn mark(&self, key: &Key, kind: &str, text: String) -> Result<(), StoreError> {
        let path = self.path(key, kind);
        let write = |mut file: File| file.set_len(0).and_then(|()| file.write_all(text.as_bytes()));
        self.index(key).knowing(|| private::file(&path)).and_then(write).map_err(at(&path))
    }

    fn listing(&self, key: Key) -> Option<(Key, Listing)> {
        let metadata = self.path(&key, "jsonl").metadata().ok()?;
        let listing = Listing {
            stamp: metadata.len() ^ (metadata.mtime_nsec().unsigned_abs() << 32),
            length: metadata.len(),
            recency: metadata.mtime().unsigned_abs() * 1_000_000
                + metadata.mtime_nsec().unsigned_abs() / 1000,
            holder: owner(&self.path(&key, "owner")).and_then(|(holder, alive)| alive.then_some(holder)),
            verified: fs::read_to_string(self.path(&key, "verified")).ok().and_then(|time| time.parse().ok()),
            failed: fs::read(self.path(&key, "failed"))
                .ok()
                .and_then(|json| serde_json::from_slice(&json).ok())
                .unwrap_or_default(),
        };
        Some((key, listing))
    }
}

/// The earlier volumes of the journal at `path` by number, without one that a crash left as a
/// second name of the current one.
fn volumes(path: &Path) -> Result<Vec<(u32, PathBuf)>, StoreError> {
    // The folder may be long, and most journals have one volume.
    let mut start = Vec::new();
    File::open(path).and_then(|file| file.take(64).read_to_end(&mut start)).map_err(at(path))?;
    if !format::is_carried(&start) {
        return Ok(Vec::new());
    }
    let inode = |path: &Path| path.metadata().ok().map(|metadata| metadata.ino());
    let numbered = |other: PathBuf| {
        let number = other.extension()?.to_str()?.parse().ok()?;
        (other.with_extension("") == path && inode(&other) != inode(path)).then_some((number, other))
    };
    let mut found: Vec<_> =
        entries(path.parent().unwrap_or(path))?.into_iter().filter_map(numbered).collect();
    found.sort();
    Ok(found)
}

/// Whether `path` still names the open file.
fn is_at(file: &File, path: &Path) -> io::Result<bool> {
    let ours = file.metadata()?.ino();
    Ok(path.metadata().is_ok_and(|current| current.ino() == ours))
}

fn at(path: &Path) -> impl Fn(io::Error) -> StoreError {
    move |error| StoreError::Unavailable { place: path.display().to_string(), cause: error.to_string() }
}

fn remove(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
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

/// A copy from a backup has a new time and old records, so the last record has a say too.
fn written_since(folder: &Path, time: jiff::Timestamp) -> io::Result<Vec<PathBuf>> {
    /// Files get their times from a coarser clock, or from a server's.
    const MARGIN: i64 = 300;
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let is_a_journal = entry.file_name().as_encoded_bytes().ends_with(b".jsonl");
        let Some(metadata) = is_a_journal.then(|| entry.metadata().ok()).flatten() else { continue };
        let last = || format::last_time(&index::tail(&entry.path(), metadata.len()).ok()?);
        if metadata.mtime() + MARGIN >= time.as_second() && last().is_none_or(|last| last >= time) {
            found.push(entry.path());
        }
    }
    Ok(found)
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

    async fn condition(&self) -> Result<Condition, StoreError> {
        let root = std::path::absolute(&self.root).map_err(at(&self.root))?;
        let nearest = root.ancestors().find(|it| it.exists()).unwrap_or(&root);
        for folder in entries(&root)?.iter().filter(|it| it.is_dir()).map(PathBuf::as_path).chain([nearest]) {
            let access = rustix::fs::access(folder, Access::WRITE_OK | Access::EXEC_OK);
            access.map_err(|error| at(folder)(error.into()))?;
        }
        let disk = rustix::fs::statvfs(nearest).map_err(|error| at(nearest)(error.into()))?;
        let (limit, free) = (disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize);
        let usage = (limit > 0).then(|| Usage { used: limit.saturating_sub(free), limit });
        Ok(Condition { place: root.display().to_string(), members: vec![("its disk".into(), Ok(usage))] })
    }

    async fn list(&self, among: Among<'_>) -> Result<Vec<(Key, Listing)>, StoreError> {
        let mut all = Vec::new();
        for folder in entries(&self.root)?.into_iter().filter(|path| path.is_dir()) {
            let Some(fleet) = folder.file_name().and_then(|name| name.to_str()?.parse::<FleetName>().ok())
            else {
                continue;
            };
            let id_of = |path: &PathBuf| path.file_name()?.to_str()?.strip_suffix(".jsonl")?.parse().ok();
            let ids = match among {
                Among::Named(id) => [id.clone()].into(),
                Among::All => entries(&folder)?.iter().filter_map(id_of).collect(),
                Among::Since(time) => {
                    written_since(&folder, time).map_err(at(&folder))?.iter().filter_map(id_of).collect()
                }
                Among::Current => match Index(folder.clone()).current() {
                    Some(ids) => ids,
                    None => blocking(move || Index(folder.clone()).scan().map_err(at(&folder))).await?,
                },
            };
            all.extend(ids.into_iter().filter_map(|id| self.listing(Key { fleet: fleet.clone(), id })));
        }
        all.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(all)
    }

    async fn retire(&self, key: &Key, listing: &Listing) -> Result<(), StoreError> {
        let path = self.path(key, "jsonl");
        let retire = || {
            // Nobody can acquire it while this is locked.
            let journal = File::open(&path)?;
            journal.try_lock()?;
            let is_as_listed = self
                .listing(key.clone())
                .is_some_and(|(_, now)| now.stamp == listing.stamp && now.holder.is_none());
            if is_as_listed && is_at(&journal, &path)? { self.index(key).remove(&key.id) } else { Ok(()) }
        };
        retire().map_err(at(&path))
    }

    fn recall(&self, key: &Key) {
        // If this fails, the index is not used.
        let _ = self.index(key).add([&key.id]);
    }

    async fn read(&self, key: &Key, offset: Option<u64>) -> Result<Page, StoreError> {
        let path = self.path(key, "jsonl");
        let mut page = Page { identity: 0, offset: offset.unwrap_or(0), bytes: Vec::new(), length: 0 };
        let mut read = || {
            let mut file = File::open(&path)?;
            file.seek(io::SeekFrom::Start(page.offset))?;
            let metadata = file.metadata()?;
            // Inode numbers are used again at once, so the time of birth counts too.
            let born =
                metadata.created().ok().and_then(|born| born.duration_since(std::time::UNIX_EPOCH).ok());
            page.identity = metadata.ino() ^ (u64::from(born.unwrap_or_default().subsec_nanos()) << 32);
            page.length = metadata.len();
            file.take(PAGE).read_to_end(&mut page.bytes)
        };
        match read() {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(at(&path)(error)),
            _ => Ok(page),
        }
    }

    async fn read_all(&self, key: &Key) -> Result<Vec<u8>, StoreError> {
        let path = self.path(key, "jsonl");
        let mut bytes = Vec::new();
        for volume in volumes(&path)?.iter().map(|(_, volume)| volume).chain([&path]) {
            File::open(volume).and_then(|mut file| file.read_to_end(&mut bytes)).map_err(at(volume))?;
        }
        Ok(bytes)
    }

    async fn acquire(&self, key: &Key, holder: &Holder) -> Result<Acquired, StoreError> {
        let (path, owner_path, holder) = (self.path(key, "jsonl"), self.path(key, "owner"), holder.clone());
        let (index, id) = (self.index(key), key.id.clone());
        let folder = index.0.clone();
        blocking(move || {
            let take = || {
                private::folder(&folder)?;
                let journal = loop {
                    let journal = index.knowing(|| private::file(&path))?;
                    lock(&journal)?;
                    // The writer may have begun a new volume while we waited.
                    if is_at(&journal, &path)? {
                        break journal;
                    }
                };
                let previous = owner(&owner_path);
                if let Some((current, true)) =
                    previous.as_ref().filter(|(current, _)| !may_displace(&holder, current))
                {
                    return Ok(Err(StoreError::Busy(current.clone())));
                }
                let claim = || {
                    let mut claim = private::temporary(&folder)?;
                    claim.write_all(&serde_json::to_vec(&holder)?)?;
                    claim.as_file().lock()?;
                    Ok::<_, io::Error>(claim.persist(&owner_path)?)
                };
                // With no mark, the broken seal has readers find the change.
                let claim = if index.add([&id]).is_ok() { index.knowing(claim) } else { claim() }?;
                journal.unlock()?;
                if journal.metadata()?.len() == 0 {
                    // A new file is durable only once the folders above it are.
                    let above = folder.ancestors().take(3).filter(|it| !it.as_os_str().is_empty());
                    above.map(File::open).try_for_each(|folder| folder?.sync_all())?;
                }
                let admission = index.knowing(|| private::file(&folder.join("admission.lock")))?;
                let held = Held {
                    path: path.clone(),
                    owner_path: owner_path.clone(),
                    journal: Mutex::new(journal),
                    claim,
                    admission,
                    index,
                    id,
                };
                Ok(Ok(Acquired {
                    lease: Box::new(Arc::new(held)),
                    previous: previous.map(|(holder, _)| holder),
                }))
            };
            take().map_err(at(&path))?
        })
        .await
    }

    async fn mark_verified(&self, key: &Key, time: Timestamp) -> Result<(), StoreError> {
        self.mark(key, "verified", time.to_string())
    }

    async fn mark_failed(&self, key: &Key, failed: &[FailedVerify]) -> Result<(), StoreError> {
        self.mark(key, "failed", serde_json::json!(failed).to_string())
    }

    async fn add_to(&self, list: List<'_>, line: String) -> Result<(), StoreError> {
        let path = self.list_file(list);
        // The first newline ends a line that a crash has cut short.
        let add =
            |mut file: File| file.write_all(format!("\n{line}\n").as_bytes()).and_then(|()| file.sync_data());
        Index(path.with_file_name("")).knowing(|| private::file(&path)).and_then(add).map_err(at(&path))
    }

    async fn lines(&self, list: List<'_>) -> Result<BTreeSet<String>, StoreError> {
        let path = self.list_file(list);
        let bytes = if path.exists() { fs::read(&path).map_err(at(&path))? } else { Vec::new() };
        Ok(String::from_utf8_lossy(&bytes)
            .lines()
            .filter(|line| !line.is_empty())
            .map(String::from)
            .collect())
    }

    async fn changed(&self) {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}
