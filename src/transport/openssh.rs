//! The system's ssh client: one master connection a node, and every command multiplexed on it.

use std::{
    collections::HashSet,
    ffi::OsString,
    path::Path,
    sync::{Arc, PoisonError},
    time::Duration,
};

use futures::FutureExt;
use tokio::{
    io::AsyncReadExt,
    process::Command,
    sync::{Mutex, Semaphore},
    time::Instant,
};

use super::{
    Pipe, Settings, TransportError,
    asking::{Launcher, Program, TYPING_LIMIT},
    process::{self, NotStarted, Terminal},
};
use crate::model::Node;

const RETRY_AFTER: Duration = Duration::from_secs(10);

pub struct Clients {
    settings: Settings,
    launcher: Arc<Launcher>,
    /// Each login may also log in to a bastion, so this keeps under its MaxStartups.
    logins: Semaphore,
    /// The reasons for standing in that the operator has been told.
    noted: std::sync::Mutex<HashSet<String>>,
}

impl Clients {
    pub fn new(settings: Settings, launcher: Arc<Launcher>) -> Self {
        Self { settings, launcher, logins: Semaphore::new(8), noted: Default::default() }
    }
}

struct Master {
    folder: tempfile::TempDir,
    /// The master runs `cat` on this, so it ends when we do, however we end.
    pipe: Pipe,
}

impl Master {
    fn is_alive(&mut self) -> bool {
        self.pipe.reader.read_u8().now_or_never().is_none()
    }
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

    /// Tells the operator, once for each reason, why this client replaces the built-in one.
    pub fn note_standing_in(&self, reason: &str) {
        if self.shared.noted.lock().unwrap_or_else(PoisonError::into_inner).insert(reason.into()) {
            self.shared.settings.operator.note(format!(
                "{}, and any node like it, is reached with the system's ssh, which logs in by itself: {reason}",
                self.node.name
            ));
        }
    }

    pub async fn is_logged_in(&self) -> bool {
        self.master.lock().await.as_mut().is_some_and(|master| master.as_mut().is_ok_and(Master::is_alive))
    }

    fn arguments(&self, control: &Path, options: &[&str], line: &str) -> Vec<OsString> {
        let mut words = vec!["-T".into(), "-S".into(), control.join("s").into()];
        words.extend(self.shared.settings.ssh_config.iter().flat_map(|config| ["-F".into(), config.into()]));
        let options =
            options.iter().chain(&["ClearAllForwardings=yes", "RemoteCommand=none", "ControlPersist=no"]);
        words.extend(options.flat_map(|option| ["-o".into(), option.into()]));
        words.extend(super::ssh::destination(&self.node).into_iter().chain([line.into()]).map(Into::into));
        words
    }

    async fn log_in(&self) -> Result<Master, TransportError> {
        let host = self.node.host.as_ref();
        let failed = |cause: String| TransportError::Login { host: host.into(), cause };
        let _turn = self.shared.logins.acquire().await;
        let folder =
            tempfile::Builder::new().prefix("hafleet").tempdir().map_err(|e| failed(e.to_string()))?;
        let options =
            ["ControlMaster=yes", "ServerAliveInterval=5", "ServerAliveCountMax=3", "ConnectTimeout=20"];
        let mut arguments = self.arguments(folder.path(), &options, &process::marked("echo; exec cat"));
        arguments.insert(0, "ssh".into());
        // Even with no question on the terminal, it may be waiting for a touch.
        let program = Program { host, arguments, marked: true, limit: TYPING_LIMIT };
        let first_byte = |mut pipe: Pipe| async move { pipe.reader.read_u8().await.map(|_| pipe) };
        let pipe = self.shared.launcher.start(program, first_byte).await?.map_err(|error| {
            failed(error.downcast::<NotStarted>().map_or_else(|other| other.to_string(), |ssh| ssh.said))
        })?;
        Ok(Master { folder, pipe })
    }

    pub async fn exec(&self, line: &str) -> Result<Pipe, TransportError> {
        let mut slot = self.master.lock().await;
        let usable = match &mut *slot {
            Some(Ok(master)) => master.is_alive(),
            Some(Err((at, _))) => at.elapsed() < RETRY_AFTER,
            None => false,
        };
        let master = match slot.take().filter(|_| usable) {
            Some(kept) => kept,
            None => self.log_in().await.map_err(|error| (Instant::now(), error)),
        };
        let master = slot.insert(master).as_ref().map_err(|(_, error)| error.clone())?;
        // Without a ProxyCommand that fails, ssh would quietly log in again if the master died.
        let mut command = Command::new("ssh");
        command.args(self.arguments(master.folder.path(), &["ControlMaster=no", "ProxyCommand=false"], line));
        process::spawn(command, true, Terminal::Detached)
    }
}
