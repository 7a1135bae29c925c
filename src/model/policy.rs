//! The inventory's rules for a run: guards, the built-in gate and shutdowns.

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Amount, Glob, Period};

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Guards {
    /// Backends that a step may leave with no usable server. Globs work.
    pub may_empty: Vec<Glob>,
    /// How many times its present share of a backend's traffic a step may give one server.
    #[serde(deserialize_with = "growth")]
    #[schemars(range(min = 1))]
    pub max_share_growth: f64,
    /// How many nodes of each role must serve during a shutdown: a count or a share.
    #[schemars(with = "String", extend("type" = ["integer", "string"]))]
    pub min_nodes_up: Amount,
    /// How many servers of each backend must be up during a roll: a count or a share.
    #[schemars(with = "String", extend("type" = ["integer", "string"]))]
    pub min_servers_up: Amount,
}

impl Default for Guards {
    fn default() -> Self {
        Self {
            may_empty: Vec::new(),
            max_share_growth: 4.0,
            min_nodes_up: Amount::Percent(60.0),
            min_servers_up: Amount::Percent(50.0),
        }
    }
}

fn growth<'de, D: serde::Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    let factor = Some(f64::deserialize(input)?).filter(|factor| *factor >= 1.0);
    factor.ok_or_else(|| serde::de::Error::custom("max_share_growth is a factor of 1 or more"))
}

/// Thresholds of the built-in gate.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Gates {
    /// Whether the built-in gate runs.
    pub builtin: bool,
    /// The percentage points by which the share of errors may rise.
    #[serde(deserialize_with = "points")]
    #[schemars(with = "String", pattern("% *$"), extend("default" = format!("{}%", Gates::default().max_error_rise)))]
    pub max_error_rise: f64,
    /// Fewer errors than this do not fail the gate.
    pub min_errors: u64,
    /// The requests by which a backend's queue on one node may grow.
    pub max_queue_rise: u64,
    /// The shortest time of traffic that the gate judges.
    pub window: Period,
    /// How long the gate waits for more requests when it has too few to judge by.
    pub max_wait: Period,
}

impl Default for Gates {
    fn default() -> Self {
        Self {
            builtin: true,
            max_error_rise: 5.0,
            min_errors: 3,
            max_queue_rise: 20,
            window: Period::secs(1),
            max_wait: Period::secs(60),
        }
    }
}

fn points<'de, D: serde::Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    match Amount::deserialize(input)? {
        Amount::Percent(points) => Ok(points),
        Amount::Count(_) => Err(serde::de::Error::custom("expected a share such as \"5%\"")),
    }
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Shutdown {
    /// Frontends whose sessions are not clients, such as health probes. Globs work.
    pub ignore_frontends: Vec<Glob>,
    /// How long a node must have no client before it counts as idle.
    pub quiet_for: Period,
}

impl Default for Shutdown {
    fn default() -> Self {
        Self { ignore_frontends: Vec::new(), quiet_for: Period::secs(10) }
    }
}
