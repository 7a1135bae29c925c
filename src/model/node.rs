//! One HAProxy instance, and how to reach it.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Argv, Host, Invalid, NodeName, Role, Zone, keyword, serde_as_text};

keyword!(Via { Ssh = "ssh", Openssh = "openssh", Direct = "direct", Exec = "exec" });

keyword!(
    /// A command from the inventory's `[hooks]`.
    Hook {
        ConfigIsPaused = "config_is_paused",
        PauseConfig = "pause_config",
        ResumeConfig = "resume_config",
        LeaveRotation = "leave_rotation",
        JoinRotation = "join_rotation",
        Stop = "stop",
        Start = "start",
        DisableAtBoot = "disable_at_boot",
        EnableAtBoot = "enable_at_boot",
        /// The command of `roll-nodes`, which is not in the inventory.
        Run = "run",
    }
);

/// Where HAProxy listens, as seen from the node.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Socket {
    Unix(String),
    Tcp { host: Host, port: u16 },
}

impl FromStr for Socket {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        if let Some((host, port)) = text.rsplit_once(':').filter(|_| !text.contains('/')) {
            let port = port.parse().map_err(|_| Invalid(format!("{port:?} is not a port")))?;
            return Ok(Self::Tcp { host: host.trim_matches(['[', ']']).parse()?, port });
        }
        if text.is_empty() || text.contains(char::is_control) {
            return Err(Invalid(format!("{text:?} is neither a socket's path nor host:port")));
        }
        Ok(Self::Unix(text.into()))
    }
}

impl fmt::Display for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => f.write_str(path),
            Self::Tcp { host, port } if host.as_ref().contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
        }
    }
}

serde_as_text!(Socket);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub name: NodeName,
    pub zone: Zone,
    pub role: Role,
    pub via: Via,
    /// With `via = "exec"`: what runs a command on the node, with its name and host filled in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exec: Option<Argv>,
    pub host: Host,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<Host>,
    pub socket: Socket,
    pub sudo: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub master_socket: Option<Socket>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state_file: Option<String>,
    /// Held entries are written to their maps' and ACLs' files too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pin_maps: bool,
    /// A pod that discovery has found. When it has ended, nothing of it is left to hold or restore.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ephemeral: bool,
    /// Of such a pod, if kubectl has found it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<PodId>,
}

/// Pods in different clusters may have the same names, and contexts of the same name may lead to them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodId {
    /// Its cluster and its namespace.
    pub place: String,
    pub uid: Option<String>,
}

impl PodId {
    /// Two operators' entries for one cluster may differ. Then only the same pod shows that it is one.
    pub fn is_beside(&self, other: &Self) -> bool {
        self.place == other.place || (self.uid.is_some() && self.uid == other.uid)
    }
}

impl Node {
    /// What to put before a command that needs root.
    pub fn sudo_prefix(&self) -> &'static str {
        if self.sudo { "sudo -n " } else { "" }
    }

    /// Whatever they are called, both lead to one socket in one way.
    pub fn is_reached_like(&self, other: &Self) -> bool {
        let way = |it: &Self| match it.via {
            Via::Direct => (None, None),
            Via::Exec => (None, it.exec.clone()),
            Via::Ssh | Via::Openssh => (Some((it.host.clone(), it.port)), None),
        };
        self.socket == other.socket && way(self) == way(other)
    }

    /// It has no admin socket, so the master passes every command on to the worker.
    pub fn is_master_only(&self) -> bool {
        self.master_socket.as_ref() == Some(&self.socket)
    }

    /// Hooks and pins need a shell on the node, which a bare TCP socket does not give.
    pub fn has_shell(&self) -> bool {
        self.via != Via::Direct || matches!(self.socket, Socket::Unix(_))
    }
}
