//! The real transports: a node's sockets and its shell, whichever carrier takes us there.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use async_trait::async_trait;
use tokio::sync::Semaphore;

use super::Login;
use super::deploy::Printed;
use super::{
    Network, NodeCommand, NodeTransport, Output, Pipe, Route, Settings, TransportError,
    asking::Launcher,
    exec, openssh,
    process::{self, Start, Terminal},
    relay, ssh, within,
};
use crate::model::{Node, Socket, Via};

/// The connections of one process. Each host is logged in to once.
pub struct Transports {
    pool: Arc<ssh::Pool>,
    clients: Arc<openssh::Clients>,
    exec_starts: Arc<Semaphore>,
    timeout: Duration,
}

impl Transports {
    pub fn new(settings: Settings) -> Self {
        let launcher = Arc::new(Launcher::new(settings.operator.clone()));
        let clients = Arc::new(openssh::Clients::new(settings.clone(), launcher.clone()));
        let exec_starts = Arc::new(Semaphore::new(exec::STARTING_AT_ONCE));
        Self { timeout: settings.timeout, pool: ssh::Pool::new(settings, launcher), clients, exec_starts }
    }
}

#[async_trait]
impl Network for Transports {
    fn transport(&self, node: &Node) -> Arc<dyn NodeTransport> {
        let system = || Box::new(openssh::Client::new(self.clients.clone(), node));
        let carrier = match node.via {
            Via::Direct => Carrier::Local,
            Via::Ssh => Carrier::Ssh(self.pool.host(node), system()),
            Via::Openssh => Carrier::Openssh(system()),
            Via::Exec => Carrier::Exec(node.exec.clone().map(|argv| exec::Client {
                argv,
                starts: self.exec_starts.clone(),
                start_limit: self.timeout * 3,
            })),
        };
        Arc::new(Carried {
            carrier,
            sudo: node.sudo_prefix(),
            timeout: self.timeout,
            routes: Mutex::default(),
        })
    }

    async fn run_here(
        &self,
        line: &str,
        environment: &[(&str, String)],
        limit: Duration,
    ) -> Result<Output, TransportError> {
        let mut command = process::shell(line);
        command.envs(environment.iter().cloned());
        process::finish(process::spawn(command, false, Terminal::Detached)?, Start::AtOnce, b"", limit, None)
            .await
    }

    fn signatures(&self) -> usize {
        self.pool.signatures()
    }
}

enum Carrier {
    Local,
    /// The built-in client, and the system's for what that cannot do.
    Ssh(ssh::Remote, Box<openssh::Client>),
    Openssh(Box<openssh::Client>),
    /// `None` if a journal has the node without its command.
    Exec(Option<exec::Client>),
}

struct Carried {
    carrier: Carrier,
    sudo: &'static str,
    timeout: Duration,
    routes: Mutex<HashMap<Socket, Route>>,
}

#[async_trait]
impl NodeTransport for Carried {
    async fn log_in(&self) -> Result<Login, TransportError> {
        let Carrier::Ssh(remote, _) = &self.carrier else { return Ok(Login::default()) };
        let login = remote.log_in().await?;
        remote.prime().await;
        Ok(login)
    }

    async fn is_logged_in(&self) -> bool {
        matches!(&self.carrier, Carrier::Ssh(remote, _) if remote.is_logged_in().await)
    }

    fn route(&self, socket: &Socket) -> Option<Route> {
        self.routes.lock().unwrap_or_else(PoisonError::into_inner).get(socket).copied()
    }

    fn answered(&self, socket: &Socket, route: Route) {
        self.routes.lock().unwrap_or_else(PoisonError::into_inner).insert(socket.clone(), route);
    }

    async fn open(&self, socket: &Socket) -> Result<(Pipe, Route), TransportError> {
        self.reach(socket, None).await
    }

    async fn open_with_idle_limit(
        &self,
        socket: &Socket,
        limit: Duration,
    ) -> Result<(Pipe, Route), TransportError> {
        self.reach(socket, Some(limit)).await
    }

    async fn run_aloud(
        &self,
        command: &NodeCommand,
        limit: Duration,
        mut printed: Option<Printed<'_>>,
    ) -> Result<Output, TransportError> {
        let script = command.script(self.sudo);
        let is_exec = matches!(self.carrier, Carrier::Exec(_));
        let pipe = self.spawn(&if is_exec { exec::with_end_mark(&script.line) } else { script.line }).await?;
        let start = if script.awaits_go { Start::OnceRunning(self.timeout * 2) } else { Start::AtOnce };
        let mut unmarked =
            printed.as_mut().map(|printed| move |bytes: &[u8]| printed(exec::before_end_mark(bytes)));
        let printed = unmarked.as_mut().map(|it| it as Printed);
        let output = process::finish(pipe, start, script.input.as_bytes(), limit, printed).await?;
        Ok(if is_exec { exec::by_end_mark(output) } else { output })
    }
}

impl Carried {
    async fn reach(
        &self,
        socket: &Socket,
        idle_limit: Option<Duration>,
    ) -> Result<(Pipe, Route), TransportError> {
        let known = self.route(socket);
        if let (Carrier::Ssh(remote, _), Some(_)) = (&self.carrier, known) {
            remote.hurry();
        }
        match &self.carrier {
            _ if known == Some(Route::Relayed) => {}
            Carrier::Local => match within(self.timeout, "connecting", connect(socket)).await? {
                Ok(pipe) => return Ok((pipe, Route::Direct)),
                Err(error) => match error.kind() {
                    io::ErrorKind::PermissionDenied if !self.sudo.is_empty() => {}
                    io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound => {
                        return Err(TransportError::NotListening(socket.to_string()));
                    }
                    _ => return Err(TransportError::connect(socket, error)),
                },
            },
            // sshd has no limit for a forwarded socket.
            Carrier::Ssh(..) if idle_limit.is_some() => {}
            // sshd gives one answer for every reason that forwarding fails. If it has worked
            // before, the socket is the reason; otherwise the relay either works or names the cause.
            Carrier::Ssh(remote, system) => match built_in(system, remote.forward(socket)).await? {
                Some(Some(pipe)) => return Ok((pipe, Route::Forwarded)),
                Some(None) if known.is_some() => {
                    return Err(TransportError::NotListening(socket.to_string()));
                }
                Some(None) | None => {}
            },
            Carrier::Openssh(_) | Carrier::Exec(_) => {}
        }
        Ok((self.spawn(&relay::script(socket, self.sudo, idle_limit)).await?, Route::Relayed))
    }

    async fn spawn(&self, script: &str) -> Result<Pipe, TransportError> {
        let line = process::marked(script);
        match &self.carrier {
            Carrier::Local => process::spawn(process::shell(&line), true, Terminal::Detached),
            Carrier::Ssh(remote, system) => match built_in(system, remote.exec(&line)).await? {
                Some(pipe) => Ok(pipe),
                None => system.exec(&line).await,
            },
            Carrier::Openssh(client) => client.exec(&line).await,
            Carrier::Exec(Some(client)) => client.start(script).await,
            Carrier::Exec(None) => Err(TransportError::Command("the node has no `exec` command".into())),
        }
    }
}

/// The built-in client's `work`, or `None` if the system's client has to do it.
async fn built_in<T>(
    system: &openssh::Client,
    work: impl Future<Output = Result<T, TransportError>>,
) -> Result<Option<T>, TransportError> {
    if system.is_logged_in().await {
        return Ok(None);
    }
    work.await.map(Some).or_else(|error| {
        system.note_standing_in(error.unsupported().ok_or_else(|| error.clone())?);
        Ok(None)
    })
}

async fn connect(socket: &Socket) -> io::Result<Pipe> {
    Ok(match socket {
        Socket::Unix(path) => Pipe::of(tokio::net::UnixStream::connect(path).await?),
        Socket::Tcp { host, port } => {
            let stream = tokio::net::TcpStream::connect((host.as_ref(), *port)).await?;
            stream.set_nodelay(true)?;
            Pipe::of(stream)
        }
    })
}
