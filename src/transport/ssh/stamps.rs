//! Tells whether files have changed, without reading them.

use std::{os::unix::fs::MetadataExt, path::PathBuf};

use tokio::time::Instant;

/// Inode, length and the time of the last change; `None` for a file that is not there.
type Stamp = Option<(u64, u64, i64, i64)>;

#[derive(Debug, Clone, Default)]
pub struct Stamps {
    files: Vec<(PathBuf, Stamp)>,
    until: Option<Instant>,
}

fn stamp(path: &PathBuf) -> Stamp {
    std::fs::metadata(path).ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}

impl Stamps {
    /// For what depends on more than files, and so is current only until then.
    pub fn until(until: Instant) -> Self {
        Self { files: Vec::new(), until: Some(until) }
    }

    /// These and `paths`, as they are now.
    pub fn and<'a>(mut self, paths: impl IntoIterator<Item = &'a PathBuf>) -> Self {
        self.files.extend(paths.into_iter().map(|path| (path.clone(), stamp(path))));
        self
    }

    pub fn are_current(&self) -> bool {
        self.until.is_none_or(|until| Instant::now() < until)
            && self.files.iter().all(|(path, before)| stamp(path) == *before)
    }
}
