//! Which journals in a fleet's folder are current, so that the others cost nothing.
//!
//! A writer puts an empty file at `current/ID` before its first record. Journals that come in any other way, from a
//! backup or an older hafleet, change the folder's time. So that time is sealed with a fixed fraction of a second, and
//! the folder is scanned again whenever the seal is broken or `current/.scanned` is missing.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read, Seek},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use crate::{journal::format, model::ChangeId, private};

const SEAL_NANOSECONDS: u32 = 31_415;
/// The kernel's clock for files is coarse, so a folder that has changed this lately can change again with no new time.
const TICK: Duration = Duration::from_millis(20);

pub struct Index(pub PathBuf);

fn ids_in(folder: &Path) -> io::Result<BTreeSet<ChangeId>> {
    let names = fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    Ok(names.iter().filter_map(|name| name.to_str()?.parse().ok()).collect())
}

pub(super) fn tail(journal: &Path, length: u64) -> io::Result<Vec<u8>> {
    let (mut file, mut tail) = (File::open(journal)?, Vec::with_capacity(format::TAIL as usize));
    file.seek(io::SeekFrom::Start(length.saturating_sub(format::TAIL)))?;
    file.read_to_end(&mut tail)?;
    Ok(tail)
}

impl Index {
    fn marks(&self) -> PathBuf {
        self.0.join("current")
    }

    /// Its time is that at which the last scan began.
    fn scanned(&self) -> PathBuf {
        self.marks().join(".scanned")
    }

    fn is_sealed(&self) -> bool {
        self.0.metadata().is_ok_and(|it| it.mtime_nsec() == i64::from(SEAL_NANOSECONDS))
    }

    fn seal(&self) -> io::Result<()> {
        let folder = File::open(&self.0)?;
        folder.set_modified(
            UNIX_EPOCH + Duration::new(folder.metadata()?.mtime().unsigned_abs(), SEAL_NANOSECONDS),
        )
    }

    /// Adds or removes names in the folder, in a way that the marks account for.
    pub fn knowing<T>(&self, edit: impl FnOnce() -> T) -> T {
        let (was_sealed, edited) = (self.is_sealed(), edit());
        if was_sealed && !self.is_sealed() {
            // If this fails, the folder is scanned again.
            let _ = self.seal();
        }
        edited
    }

    /// Durable on return.
    pub fn add<'a>(&self, ids: impl IntoIterator<Item = &'a ChangeId>) -> io::Result<()> {
        private::folder(&self.marks())?;
        let new = Vec::from_iter(
            ids.into_iter().map(|id| self.marks().join(id.as_ref())).filter(|mark| !mark.exists()),
        );
        new.iter().try_for_each(|mark| private::file(mark).map(drop))?;
        if new.is_empty() { Ok(()) } else { File::open(self.marks())?.sync_all() }
    }

    pub fn remove(&self, id: &ChangeId) -> io::Result<()> {
        super::remove(&self.marks().join(id.as_ref()))
    }

    /// `None` if it takes a scan to tell.
    pub fn current(&self) -> Option<BTreeSet<ChangeId>> {
        (self.is_sealed() && self.scanned().exists()).then(|| ids_in(&self.marks()).ok())?
    }

    /// Where the index cannot be written, every listing is a scan.
    pub fn scan(&self) -> io::Result<BTreeSet<ChangeId>> {
        let _ = self.add([]);
        let folder_time = || self.0.metadata()?.modified();
        let before = folder_time()?;
        std::thread::sleep(TICK.saturating_sub(before.elapsed().unwrap_or_default()));
        let (began, marked) = (SystemTime::now(), ids_in(&self.marks()));
        let since =
            self.scanned().metadata().ok().filter(|_| marked.is_ok()).map_or(i64::MIN, |it| it.mtime() - 1);
        let mut found = BTreeSet::new();
        for entry in fs::read_dir(&self.0)? {
            let path = entry?.path();
            let may_be_open = match path.extension().and_then(|it| it.to_str()) {
                Some("owner") => true,
                Some("jsonl") => path.metadata().is_ok_and(|it| {
                    it.ctime() >= since && !tail(&path, it.len()).is_ok_and(|it| format::ends_closed(&it))
                }),
                _ => false,
            };
            found.extend(path.file_stem().filter(|_| may_be_open).and_then(|id| id.to_str()?.parse().ok()));
        }
        let _ = self.add(&found).and_then(|()| {
            private::file(&self.scanned())?.set_modified(began)?;
            if folder_time()? == before { self.seal() } else { Ok(()) }
        });
        Ok(&found | &marked.unwrap_or_default())
    }
}
