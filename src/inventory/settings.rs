//! The inventory's sections other than its nodes, with their defaults.

use std::{num::NonZeroUsize, path::PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Field, Format};
use crate::model::Period;

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SshSettings {
    /// An ssh config file, as for `ssh -F`. Default: your own.
    pub config: Option<PathBuf>,
    /// Sign one certificate with the first key in your agent, and log in everywhere with that.
    pub session_certificate: bool,
    /// How long that certificate is valid.
    pub certificate_lifetime: Period,
}

impl Default for SshSettings {
    fn default() -> Self {
        Self { config: None, session_certificate: false, certificate_lifetime: Period::secs(8 * 3600) }
    }
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Discovery {
    /// The command, as a list of words. It runs in the inventory's folder.
    pub command: Vec<String>,
    /// What the command prints.
    pub format: Format,
    /// How often it runs during a watch.
    #[serde(default = "a_minute")]
    pub every: Period,
    /// How long it may take.
    #[serde(default = "a_minute")]
    pub timeout: Period,
    /// Where each node's zone is: a dotted path, a `/pattern/` on its name, or `=value`.
    pub zone_from: Option<Field>,
    /// The same for its role.
    pub role_from: Option<Field>,
    /// The same for its host.
    pub host_from: Option<Field>,
}

fn a_minute() -> Period {
    Period::secs(60)
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StoreSettings {
    /// The URLs of etcd's members.
    pub etcd: Vec<String>,
    /// The prefix of all keys. Default: `/hafleet`.
    pub prefix: Option<String>,
    /// A PEM file of the authorities to trust. Default: the system's.
    pub ca: Option<PathBuf>,
    /// A PEM file with a client certificate. It needs `key`.
    pub cert: Option<PathBuf>,
    /// A PEM file with its key.
    pub key: Option<PathBuf>,
    /// An etcd user. The password comes from `HAFLEET_ETCD_PASSWORD`.
    pub user: Option<String>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Approvals {
    /// An `allowed_signers` file, as in ssh-keygen(1).
    pub signers: PathBuf,
    /// How many different people must approve a plan.
    #[serde(default = "one")]
    pub required: NonZeroUsize,
}

fn one() -> NonZeroUsize {
    NonZeroUsize::MIN
}
