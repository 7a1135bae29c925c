//! Files and folders that only the state folder's owner may read.
//!
//! What root makes in another user's folder goes to that user. Otherwise a watcher's account could not read a change
//! that was made with sudo.

use std::{
    fs::{DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown},
    path::Path,
};

use rustix::fs::OFlags;
use tempfile::NamedTempFile;

/// Only for what has just been made, since anything older may be a link to a file of root's.
fn hand_over(made: &File, path: &Path) -> io::Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Ok(());
    }
    let folder = std::path::absolute(path)?.with_file_name(".").metadata()?;
    if folder.uid() == 0 { Ok(()) } else { fchown(made, Some(folder.uid()), Some(folder.gid())) }
}

/// Makes it if it is missing, with those above it.
pub fn folder(path: &Path) -> io::Result<()> {
    if path.as_os_str().is_empty() || path.is_dir() {
        return Ok(());
    }
    path.parent().map(folder).transpose()?;
    match DirBuilder::new().mode(0o700).create(path) {
        Err(_) if path.is_dir() => Ok(()),
        made => {
            let flags = (OFlags::NOFOLLOW | OFlags::DIRECTORY).bits().cast_signed();
            made.and_then(|()| hand_over(&File::options().read(true).custom_flags(flags).open(path)?, path))
        }
    }
}

/// Opens it for appending, and makes it if it is missing.
pub fn file(path: &Path) -> io::Result<File> {
    match File::options().create_new(true).append(true).mode(0o600).open(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            File::options().create(true).append(true).mode(0o600).open(path)
        }
        made => made.and_then(|made| hand_over(&made, path).map(|()| made)),
    }
}

/// For appending.
pub fn temporary(folder: &Path) -> io::Result<NamedTempFile> {
    let made = tempfile::Builder::new().append(true).tempfile_in(folder)?;
    hand_over(made.as_file(), made.path()).map(|()| made)
}
