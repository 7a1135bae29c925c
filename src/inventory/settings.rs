//! The inventory's sections other than its nodes, with their defaults.

use std::{num::NonZeroUsize, path::PathBuf};

use serde::Deserialize;

use super::{Field, Format};
use crate::model::Period;

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SshSettings {
    pub config: Option<PathBuf>,
    pub session_certificate: bool,
    pub certificate_lifetime: Period,
}

impl Default for SshSettings {
    fn default() -> Self {
        Self { config: None, session_certificate: false, certificate_lifetime: Period::secs(8 * 3600) }
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Discovery {
    pub command: Vec<String>,
    pub format: Format,
    #[serde(default = "a_minute")]
    pub every: Period,
    #[serde(default = "a_minute")]
    pub timeout: Period,
    pub zone_from: Option<Field>,
    pub role_from: Option<Field>,
    pub host_from: Option<Field>,
}

fn a_minute() -> Period {
    Period::secs(60)
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Prometheus {
    pub url: String,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StoreSettings {
    pub etcd: Vec<String>,
    pub prefix: Option<String>,
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub user: Option<String>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Approvals {
    /// An `allowed_signers` file of OpenSSH's.
    pub signers: PathBuf,
    #[serde(default = "one")]
    pub required: NonZeroUsize,
}

fn one() -> NonZeroUsize {
    NonZeroUsize::MIN
}
