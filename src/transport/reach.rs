//! One node's way in: its sockets and its shell, whichever transport carries them.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use super::{
    Output, Pipe, Settings, TransportError, openssh,
    process::{self, Exit, Terminal},
    quote, ssh, within,
};
use crate::model::{Node, Socket, Via, keyword};

keyword!(Route { Direct = "direct", Forwarded = "forwarded", Socat = "socat" });

/// The connections of one process. Each host is logged in to once.
pub struct Transports {
    pool: Arc<ssh::Pool>,
    clients: Arc<openssh::Clients>,
    timeout: Duration,
}

impl Transports {
    pub fn new(settings: Settings) -> Self {
        let clients = Arc::new(openssh::Clients::new(settings.ssh_config.clone()));
        Self { timeout: settings.timeout, pool: ssh::Pool::new(settings), clients }
    }

    pub fn reach(&self, node: &Node) -> Reach {
        let carrier = match node.via {
            Via::Direct => Carrier::Local,
            Via::Ssh => Carrier::Ssh(self.pool.host(node)),
            Via::Openssh => Carrier::Openssh(openssh::Client::new(self.clients.clone(), node).into()),
        };
        Reach { carrier, sudo: node.sudo, timeout: self.timeout, routes: Mutex::default() }
    }

    /// How many signatures the agent has given.
    pub fn signatures(&self) -> usize {
        self.pool.signatures()
    }
}

enum Carrier {
    Local,
    Ssh(ssh::Remote),
    Openssh(Box<openssh::Client>),
}

pub struct Reach {
    carrier: Carrier,
    sudo: bool,
    timeout: Duration,
    routes: Mutex<HashMap<Socket, Route>>,
}

impl Reach {
    /// What to put before a command that needs root.
    pub fn sudo(&self) -> &'static str {
        if self.sudo { "sudo -n " } else { "" }
    }

    /// The route on which HAProxy last answered.
    pub fn route(&self, socket: &Socket) -> Option<Route> {
        self.routes.lock().unwrap_or_else(PoisonError::into_inner).get(socket).copied()
    }

    pub fn answered(&self, socket: &Socket, route: Route) {
        self.routes.lock().unwrap_or_else(PoisonError::into_inner).insert(socket.clone(), route);
    }

    pub async fn open(&self, socket: &Socket) -> Result<(Pipe, Route), TransportError> {
        let known = self.route(socket);
        if let (Carrier::Ssh(remote), Some(_)) = (&self.carrier, known) {
            remote.hurry();
        }
        match &self.carrier {
            _ if known == Some(Route::Socat) => {}
            Carrier::Local => match within(self.timeout, "connecting", connect(socket)).await? {
                Ok(pipe) => return Ok((pipe, Route::Direct)),
                Err(error) => match error.kind() {
                    io::ErrorKind::PermissionDenied if self.sudo => {}
                    io::ErrorKind::ConnectionRefused | io::ErrorKind::NotFound => {
                        return Err(TransportError::NotListening(socket.to_string()));
                    }
                    _ => return Err(TransportError::connect(socket, error)),
                },
            },
            // sshd gives one answer for every reason that forwarding fails. If it has worked
            // before, the socket is the reason; otherwise socat either works or names the cause.
            Carrier::Ssh(remote) => match remote.forward(socket).await? {
                Some(pipe) => return Ok((pipe, Route::Forwarded)),
                None if known.is_some() => return Err(TransportError::NotListening(socket.to_string())),
                None => {}
            },
            Carrier::Openssh(_) => {}
        }
        // With a bare path socat would create a file there and report success.
        let address = match socket {
            Socket::Unix(path) => format!("UNIX-CONNECT:{}", socat_literal(path)),
            tcp => format!("TCP:{tcp}"),
        };
        let script = format!("exec {}socat -t0 STDIO {}", self.sudo(), quote(&address));
        Ok((self.spawn(&script).await?, Route::Socat))
    }

    /// Whether a stream's error proves that nothing listens on the socket.
    pub fn is_refusal(error: &io::Error) -> bool {
        Exit::of(error).is_some_and(Exit::refused)
    }

    async fn spawn(&self, script: &str) -> Result<Pipe, TransportError> {
        let line = process::marked(script);
        match &self.carrier {
            Carrier::Local => process::spawn(process::shell(&line), true, Terminal::Detached),
            Carrier::Ssh(remote) => remote.exec(&line).await,
            Carrier::Openssh(client) => client.exec(&line).await,
        }
    }

    /// Runs `script` in sh on the node.
    pub async fn run(&self, script: &str, input: &[u8], limit: Duration) -> Result<Output, TransportError> {
        process::finish(self.spawn(script).await?, input, limit).await
    }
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

/// socat reads `,` `:` `!!`, quotes and brackets in an address as syntax.
fn socat_literal(path: &str) -> String {
    path.chars().flat_map(|c| ",:!\\'\"()[]{}".contains(c).then_some('\\').into_iter().chain([c])).collect()
}
