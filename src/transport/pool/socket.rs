//! The pool's Unix socket. Whoever can open it can run commands on every node, so it lies in a
//! folder that only its user can enter, and each side checks the other's user id as well.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use async_trait::async_trait;
use futures::{StreamExt, stream::BoxStream};
use tokio::net::{UnixListener, UnixStream};

use super::PoolSocket;
use crate::{model::FleetName, transport::Pipe};

/// The shortest limit on a socket's path among Unix systems.
const LONGEST_PATH: usize = 103;
const LOOK_EVERY: Duration = Duration::from_millis(200);

pub struct UnixPoolSocket {
    folder: PathBuf,
    fleet: FleetName,
}

fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// Colleagues may share a state folder, so each has a folder in it.
fn own_folder(state_folder: &Path) -> PathBuf {
    state_folder.join(format!("pool-{}", user()))
}

fn is_ours(stream: &UnixStream) -> bool {
    stream.peer_cred().is_ok_and(|peer| peer.uid() == user())
}

impl UnixPoolSocket {
    pub fn new(state_folder: &Path, fleet: &FleetName) -> Self {
        Self { folder: own_folder(state_folder), fleet: fleet.clone() }
    }

    /// The fleets for which this user may have a pool.
    pub fn fleets_in(state_folder: &Path) -> Vec<FleetName> {
        let entries = own_folder(state_folder).read_dir().into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.strip_suffix(".sock")?.parse().ok()).collect()
    }

    fn file(&self, extension: &str) -> PathBuf {
        self.folder.join(format!("{}.{extension}", self.fleet))
    }

    /// The socket's path, good for as long as `folder` is open. Linux has a short one for any depth.
    fn address(&self, folder: &File) -> PathBuf {
        match self.file("sock") {
            path if path.as_os_str().len() <= LONGEST_PATH => path,
            _ => format!("/proc/self/fd/{}/{}.sock", folder.as_raw_fd(), self.fleet).into(),
        }
    }

    fn private_folder(&self) -> io::Result<File> {
        self.folder.parent().map(fs::create_dir_all).transpose()?;
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let folder = File::open(&self.folder)?;
        if folder.metadata()?.uid() != user() {
            return Err(io::Error::other(format!("{} belongs to another user", self.folder.display())));
        }
        folder.set_permissions(fs::Permissions::from_mode(0o700))?;
        Ok(folder)
    }
}

struct Listening {
    listener: UnixListener,
    path: PathBuf,
    inode: u64,
    _lock: File,
}

impl Listening {
    fn is_in_place(&self) -> bool {
        self.path.metadata().is_ok_and(|it| it.ino() == self.inode)
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        let _ = self.is_in_place().then(|| fs::remove_file(&self.path));
    }
}

#[async_trait]
impl PoolSocket for UnixPoolSocket {
    async fn connect(&self) -> io::Result<Option<Pipe>> {
        let Ok(folder) = File::open(&self.folder) else { return Ok(None) };
        match UnixStream::connect(self.address(&folder)).await {
            Ok(stream) if is_ours(&stream) => Ok(Some(Pipe::of(stream))),
            Ok(_) => Err(io::Error::other("its socket is another user's")),
            Err(error)
                if [io::ErrorKind::NotFound, io::ErrorKind::ConnectionRefused].contains(&error.kind()) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    fn listen(&self) -> io::Result<BoxStream<'static, Pipe>> {
        let folder = self.private_folder()?;
        let mut lock = File::options().create(true).append(true).open(self.file("lock"))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::ErrorKind::AddrInUse.into(),
            TryLockError::Error(error) => error,
        })?;
        lock.set_len(0)?;
        write!(lock, "{}", std::process::id())?;
        let path = self.file("sock");
        let _ = fs::remove_file(&path); // a killed pool's
        let listener = UnixListener::bind(self.address(&folder))?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
        let accept = async |listening: Listening| loop {
            let Ok(accepted) = tokio::time::timeout(LOOK_EVERY, listening.listener.accept()).await else {
                // Nobody could stop a pool that has no socket, and it would keep its logins for hours.
                if listening.is_in_place() { continue } else { return None }
            };
            match accepted {
                Ok((stream, _)) if is_ours(&stream) => return Some((Pipe::of(stream), listening)),
                Ok(_) => {}
                // Out of descriptors, until a borrower lets go of one.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        };
        let inode = path.metadata()?.ino();
        Ok(futures::stream::unfold(Listening { listener, path, inode, _lock: lock }, accept).boxed())
    }

    fn last_pid(&self) -> Option<u32> {
        fs::read_to_string(self.file("lock")).ok()?.parse().ok()
    }
}
