//! An inventory's keys as they are written. Their comments are the manual's reference.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::{Alertmanager, Approvals, Discovery, Notify, Prometheus, SshSettings, StoreSettings};
use crate::model::{
    Argv, Capacity, FleetName, Gates, Guards, Hooks, Host, Role, RowPattern, Shutdown, Socket, Via, Zone,
};

/// The value of `socket`.
#[derive(Debug, Clone, Deserialize)]
#[serde(from = "Socket")]
pub enum AdminSocket {
    Own(Socket),
    Master,
}

impl From<Socket> for AdminSocket {
    fn from(socket: Socket) -> Self {
        match socket {
            Socket::Unix(word) if word.eq_ignore_ascii_case("master") => Self::Master,
            own => Self::Own(own),
        }
    }
}

/// A `[[nodes]]` entry, or `[defaults]`.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NodeKeys {
    /// A name, or ranges such as `lb-[01-04,09]`. Default: the `host`. With neither, the node is this machine, and is named `local`.
    #[schemars(with = "Option<String>")]
    pub name: Option<Spanned<String>>,
    /// Where the node is. Give it for every node or for none. Default: `default`.
    pub zone: Option<Zone>,
    /// What the node does. Waves and the `min-nodes` guard go by role. Default: `default`.
    pub role: Option<Role>,
    /// The host for ssh: one, or a range as long as the name's. Default: the `name`.
    #[schemars(with = "Option<String>")]
    pub host: Option<Spanned<String>>,
    /// The port for ssh. Default: your ssh config's.
    pub port: Option<u16>,
    /// The user for ssh. Default: your ssh config's.
    pub user: Option<Host>,
    /// How the node is reached. `ssh` is built in, and `openssh` is the system's client. Default: `ssh`, or `direct` for this machine.
    pub via: Option<Via>,
    /// With `via = "exec"`: the command that reaches the node, as a list of words.
    pub exec: Option<Argv>,
    /// The admin socket: a path, `host:port` as seen from the node, or `master`. Default: `/run/haproxy/admin.sock`.
    #[schemars(with = "Option<String>")]
    pub socket: Option<AdminSocket>,
    /// Reach the sockets and the state file with `sudo -n`. Default: `false`.
    pub sudo: Option<bool>,
    /// HAProxy's master socket. It shows reloads at once, and the sessions of old workers.
    pub master_socket: Option<Socket>,
    /// HAProxy's `server-state-file`, in which holds are pinned.
    pub state_file: Option<String>,
    /// Also write held entries into the files of maps and ACLs. Default: `false`.
    pub pin_maps: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "hafleet inventory")]
pub struct File {
    /// The fleet's name. A change belongs to one fleet. Default: the file's name, without `.toml`.
    pub name: Option<FleetName>,
    /// Any key of `[[nodes]]` but `name`, for every node that does not give it.
    #[serde(default)]
    pub defaults: NodeKeys,
    /// How hafleet logs in.
    #[serde(default)]
    pub ssh: SshSettings,
    /// Lists of patterns by name, such as `canary = ["*-cny-*"]`. Use one as `@canary`.
    #[serde(default)]
    pub groups: BTreeMap<String, Vec<RowPattern>>,
    /// The limits of the guards.
    #[serde(default)]
    pub guards: Guards,
    /// What servers and nodes can carry, beside HAProxy's own `maxconn`.
    #[serde(default)]
    pub capacity: Capacity,
    /// The built-in gate.
    #[serde(default)]
    pub gates: Gates,
    /// Commands for sh, which run on a node.
    #[schemars(with = "Option<Hooks>")]
    pub hooks: Option<Spanned<Hooks>>,
    /// When a node counts as idle.
    #[serde(default)]
    pub shutdown: Shutdown,
    /// A command that lists the nodes.
    #[schemars(with = "Option<Discovery>")]
    pub discovery: Option<Spanned<Discovery>>,
    /// The Prometheus that `--gate-query` asks.
    pub prometheus: Option<Prometheus>,
    /// Keep changes in etcd, and not in files.
    #[schemars(with = "Option<StoreSettings>")]
    pub store: Option<Spanned<StoreSettings>>,
    /// Who is told of changes.
    pub notify: Option<Notify>,
    /// Silence the alerts of nodes that are shut down.
    pub alertmanager: Option<Alertmanager>,
    /// Take traffic away only by signed plans.
    pub approvals: Option<Approvals>,
    /// One node, or a range of them.
    #[serde(default)]
    #[schemars(with = "Vec<NodeKeys>")]
    pub nodes: Vec<Spanned<NodeKeys>>,
}
