//! The system's ssh client: one master connection a node, and every command multiplexed on it.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio::{
    io::AsyncReadExt,
    process::Command,
    sync::{Mutex, Semaphore},
    time::Instant,
};

use super::{
    Pipe, TransportError,
    process::{self, Terminal},
    within,
};
use crate::model::Node;

/// A login may be waiting for a touch or a passphrase.
const LOGIN_LIMIT: Duration = Duration::from_secs(110);
const RETRY_AFTER: Duration = Duration::from_secs(10);

pub struct Clients {
    config: Option<PathBuf>,
    /// Each login may also log in to a bastion, so this keeps under its MaxStartups.
    logins: Semaphore,
}

impl Clients {
    pub fn new(config: Option<PathBuf>) -> Self {
        Self { config, logins: Semaphore::new(8) }
    }
}

struct Master {
    folder: tempfile::TempDir,
    /// The master runs `cat` on this, so it ends when we do, however we end.
    pipe: Pipe,
}

pub struct Client {
    shared: Arc<Clients>,
    node: Node,
    master: Mutex<Option<Result<Master, (Instant, TransportError)>>>,
}

impl Client {
    pub fn new(shared: Arc<Clients>, node: &Node) -> Self {
        Self { shared, node: node.clone(), master: Mutex::default() }
    }

    fn command(&self, control: &std::path::Path, options: &[&str], line: &str) -> Command {
        // ssh leaves ignored signals ignored, so Ctrl-C does not cut a write in flight.
        let mut command = process::shell("trap '' INT HUP; exec ssh \"$@\"");
        command.args(["ssh", "-T", "-S"]).arg(control.join("s"));
        if let Some(config) = &self.shared.config {
            command.arg("-F").arg(config);
        }
        for option in
            options.iter().chain(&["ClearAllForwardings=yes", "RemoteCommand=none", "ControlPersist=no"])
        {
            command.args(["-o", option]);
        }
        command.args(super::ssh::destination(&self.node)).arg(line);
        command
    }

    async fn log_in(&self) -> Result<Master, TransportError> {
        let failed = |cause: String| TransportError::Login { host: self.node.host.to_string(), cause };
        let _turn = self.shared.logins.acquire().await;
        let folder =
            tempfile::Builder::new().prefix("hafleet").tempdir().map_err(|e| failed(e.to_string()))?;
        let options =
            ["ControlMaster=yes", "ServerAliveInterval=5", "ServerAliveCountMax=3", "ConnectTimeout=20"];
        let command = self.command(folder.path(), &options, &process::marked("echo; exec cat"));
        let mut pipe = process::spawn(command, true, Terminal::Shared)?;
        within(LOGIN_LIMIT, "the login", pipe.reader.read_u8()).await?.map_err(|e| failed(e.to_string()))?;
        Ok(Master { folder, pipe })
    }

    pub async fn exec(&self, line: &str) -> Result<Pipe, TransportError> {
        use futures::FutureExt;
        let mut slot = self.master.lock().await;
        let usable = match &mut *slot {
            Some(Ok(master)) => master.pipe.reader.read_u8().now_or_never().is_none(),
            Some(Err((at, _))) => at.elapsed() < RETRY_AFTER,
            None => false,
        };
        let master = match slot.take().filter(|_| usable) {
            Some(kept) => kept,
            None => self.log_in().await.map_err(|error| (Instant::now(), error)),
        };
        let master = slot.insert(master).as_ref().map_err(|(_, error)| error.clone())?;
        // Without a ProxyCommand that fails, ssh would quietly log in again if the master died.
        let command = self.command(master.folder.path(), &["ControlMaster=no", "ProxyCommand=false"], line);
        process::spawn(command, true, Terminal::Detached)
    }
}
