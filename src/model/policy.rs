//! The inventory's rules for a run: guards, the built-in gate and shutdowns.

use serde::Deserialize;

use super::{Amount, Glob, Period};

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Guards {
    pub may_empty: Vec<Glob>,
    #[serde(deserialize_with = "growth")]
    pub max_share_growth: f64,
    pub min_nodes_up: Amount,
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
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gates {
    pub builtin: bool,
    /// Percentage points by which a backend's share of 5xx responses may rise.
    #[serde(deserialize_with = "points")]
    pub max_error_rise: f64,
    /// Fewer 5xx responses than this never fail the gate.
    pub min_errors: u64,
    /// Requests by which a backend's queue on one node may grow.
    pub max_queue_rise: u64,
    /// The shortest stretch of traffic that is judged.
    pub window: Period,
    /// How long the gate waits for more requests, where it has too few to judge by.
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

#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Shutdown {
    pub ignore_frontends: Vec<Glob>,
    pub quiet_for: Period,
}

impl Default for Shutdown {
    fn default() -> Self {
        Self { ignore_frontends: Vec::new(), quiet_for: Period::secs(10) }
    }
}
