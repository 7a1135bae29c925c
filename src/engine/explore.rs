//! Read only: finds out how a machine's HAProxy can be controlled.

use std::sync::Arc;

use super::doctor;
use crate::{
    model::{Node, ProcessList, Snapshot, Socket, Via, text},
    node::{Fleet, NodeError},
    transport::NodeCommand,
};

/// Where distributions put it, for a config that cannot be read.
const USUAL_SOCKETS: [&str; 3] = ["/run/haproxy/admin.sock", "/var/lib/haproxy/stats", "/run/haproxy.sock"];

#[derive(Debug, thiserror::Error)]
pub enum NotFound {
    #[error(transparent)]
    Node(#[from] NodeError),
    #[error("no HAProxy is running; start it, or name its admin socket with --socket")]
    NotRunning,
    #[error("{0} HAProxy instances are running; name one's admin socket with --socket")]
    Several(usize),
    #[error(
        "HAProxy has no admin socket; add `stats socket /run/haproxy/admin.sock mode 660 level admin` to \
         the global section of its config, and reload it"
    )]
    NoSocket,
    #[error("{}", text::join(.0.iter().map(|(socket, why)| format!("{socket}: {why}")), "; "))]
    Unusable(Vec<(Socket, String)>),
}

pub struct Explored {
    pub node: Node,
    pub snapshot: Arc<Snapshot>,
}

/// `start` says how to reach the machine. Every other key of the result has been tried.
pub async fn explore(fleet: &Fleet, start: Node, socket: Option<Socket>) -> Result<Explored, NotFound> {
    let processes = match fleet.remote(&start).processes().await {
        Err(NodeError::NoProcessList(_)) => None,
        listed => Some(listed?),
    };
    let candidates = match socket {
        Some(socket) => vec![Node { socket, ..start }],
        None => candidates(fleet, start, processes.as_ref()).await?,
    };
    let Explored { mut node, snapshot } = first_that_answers(fleet, candidates).await?;
    let masters =
        processes.iter().flat_map(|it| it.master_sockets(snapshot.worker.pid)).filter_map(socket_at);
    for master in Vec::from_iter(masters.filter(|_| !node.is_master_only())) {
        for tried in with_and_without_sudo(Node { master_socket: Some(master), ..node.clone() }) {
            if node.master_socket.is_none() && fleet.remote(&tried).ask_master().await.is_ok() {
                node = tried;
            }
        }
    }
    let config = fleet.remote(&node).config(snapshot.worker).await?;
    let file =
        config.as_ref().and_then(|it| it.state_file.as_ref()?.to_str()).filter(|it| it.starts_with('/'));
    for tried in file
        .into_iter()
        .flat_map(|it| with_and_without_sudo(Node { state_file: Some(it.into()), ..node.clone() }))
        .collect::<Vec<_>>()
    {
        if node.state_file.is_none() && doctor::can_pin(&fleet.remote(&tried), &snapshot).await {
            node = tried;
        }
    }
    Ok(Explored { node, snapshot })
}

/// The node with each socket that may be its admin socket, the likeliest first.
async fn candidates(
    fleet: &Fleet,
    start: Node,
    processes: Option<&ProcessList>,
) -> Result<Vec<Node>, NotFound> {
    let (mut sockets, mut masters) =
        (Vec::from_iter(USUAL_SOCKETS.into_iter().filter_map(socket_at)), Vec::new());
    if let Some(processes) = processes {
        let pid = match processes.instances()[..] {
            [] => return Err(NotFound::NotRunning),
            [pid] => pid,
            ref several => return Err(NotFound::Several(several.len())),
        };
        let read = NodeCommand::ReadConfig { pid, afresh: true };
        let printed =
            fleet.remote(&start).transport.run(&read, fleet.timeout * 2).await.map_err(NodeError::from)?;
        if let Some(config) = crate::haproxy::config::read(&printed.stdout) {
            let admins = config.sockets.iter().filter(|(_, is_admin)| *is_admin);
            sockets = admins.filter_map(|(address, _)| socket_at(address)).collect();
            // Only a path gives a node on this machine its hooks and pins.
            sockets.sort_by_key(|socket| matches!(socket, Socket::Tcp { .. }));
        }
        masters.extend(processes.master_sockets(pid).into_iter().filter_map(socket_at));
    }
    let own = sockets.into_iter().map(|socket| Node { socket, ..start.clone() });
    let through_master =
        masters.into_iter().map(|it| Node { socket: it.clone(), master_socket: Some(it), ..start.clone() });
    Some(Vec::from_iter(own.chain(through_master))).filter(|all| !all.is_empty()).ok_or(NotFound::NoSocket)
}

/// An address as HAProxy's config has it. `None` if it takes a variable or a working folder to tell.
fn socket_at(address: &str) -> Option<Socket> {
    let address =
        ["unix@", "ipv4@", "ipv6@"].iter().find_map(|it| address.strip_prefix(it)).unwrap_or(address);
    let address = match address.rsplit_once(':') {
        Some(("" | "*" | "0.0.0.0", port)) => format!("127.0.0.1:{port}"),
        _ => address.into(),
    };
    let is_clear = |socket: &Socket| !matches!(socket, Socket::Unix(path) if !path.starts_with('/'));
    address.parse().ok().filter(|socket| is_clear(socket) && !address.contains(['$', '@']))
}

fn with_and_without_sudo(node: Node) -> Vec<Node> {
    let may_help = !node.sudo && (node.via != Via::Direct || !rustix::process::geteuid().is_root());
    let with = may_help.then(|| Node { sudo: true, ..node.clone() });
    [node].into_iter().chain(with).collect()
}

async fn first_that_answers(fleet: &Fleet, candidates: Vec<Node>) -> Result<Explored, NotFound> {
    let mut failures = Vec::new();
    for candidate in candidates {
        let (socket, mut causes) = (candidate.socket.clone(), Vec::new());
        for node in with_and_without_sudo(candidate) {
            let error = match fleet.remote(&node).worker.read().await {
                Ok(snapshot) if snapshot.admin_level => return Ok(Explored { node, snapshot }),
                Ok(_) => NodeError::NotAdmin,
                Err(error) => error,
            };
            causes.push(format!("{}{error}", if node.sudo { "with sudo, " } else { "" }));
            if error.is_stopped() || matches!(error, NodeError::NotAdmin) {
                break;
            }
        }
        failures.push((socket, causes.join("; ")));
    }
    Err(NotFound::Unusable(failures))
}
