//! What can be set on a row at run time.

use std::net::SocketAddr;

use serde::Serialize;

use super::{Admin, Agent};

/// What is wanted of a row. Nothing is wanted of a field that is `None`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct RowSettings {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub admin: Option<Admin>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<Agent>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub check_off: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<SocketAddr>,
}

/// What a stop would lose of a row, and the config that it departed from. Where the config has
/// changed by the time the node returns, the config wins.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct RuntimeState {
    #[serde(flatten)]
    pub settings: RowSettings,
    pub config_disabled: bool,
    pub configured_weight: u32,
}
