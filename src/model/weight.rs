//! Weights as they are asked for and as they are recorded.

use std::{fmt, str::FromStr};

use serde::Serialize;

use super::{Invalid, Period, Row, serde_as_text};

/// HAProxy's largest weight.
pub const HEAVIEST: u32 = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Weight {
    Exactly(u32),
    /// A percentage of the configured weight.
    Share(u32),
}

impl Weight {
    pub const CONFIGURED: Self = Self::Share(100);

    /// The row's weight as one to come back to. If it is the config's, it follows the config.
    pub fn found(row: &Row) -> Self {
        if row.weight == row.configured_weight { Self::CONFIGURED } else { Self::Exactly(row.weight) }
    }

    /// Rounded down and capped, as HAProxy does it.
    pub fn of(self, configured: u32) -> u32 {
        match self {
            Self::Exactly(weight) => weight,
            Self::Share(percent) => (configured.saturating_mul(percent) / 100).min(HEAVIEST),
        }
    }
}

impl FromStr for Weight {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parsed = match text.trim().strip_suffix('%') {
            Some(share) => {
                share.trim().parse().ok().filter(|share| *share <= HEAVIEST * 100).map(Self::Share)
            }
            None => text.trim().parse().ok().filter(|weight| *weight <= HEAVIEST).map(Self::Exactly),
        };
        parsed.ok_or_else(|| {
            Invalid(format!("{text:?} is not a weight from 0 to {HEAVIEST}, or a whole share such as 50%"))
        })
    }
}

impl fmt::Display for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Exactly(weight) => weight.fmt(f),
            Self::Share(percent) => write!(f, "{percent}%"),
        }
    }
}

serde_as_text!(Weight);

/// The shares of its weight that a returning server takes first.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Ramp {
    /// Percentages, rising, and below 100.
    pub shares: Vec<u32>,
    pub interval: Period,
}

impl Ramp {
    pub const INTERVAL: Period = Period::secs(60);
}

/// Where a row is on its ramp.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RampPoint {
    pub full: Weight,
    pub share: u32,
}

impl RampPoint {
    pub const END: u32 = 100;

    /// Never 0, or the server would not have returned.
    pub fn weight(self, configured: u32) -> u32 {
        let full = self.full.of(configured);
        (full * self.share / Self::END).max(1).min(full)
    }
}

/// A share of a backend's traffic, in hundredths of a percent.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TrafficShare(u16);

impl TrafficShare {
    /// The nearest to a number from 0 to 1.
    pub fn near(fraction: f64) -> Self {
        Self((fraction * 10_000.0).round() as u16)
    }

    pub fn fraction(self) -> f64 {
        f64::from(self.0) / 10_000.0
    }
}

impl FromStr for TrafficShare {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let percent = text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
        let share = percent.filter(|it| *it == 0.0 || (0.01..=100.0).contains(it));
        share.map(|percent| Self::near(percent / 100.0)).ok_or_else(|| {
            Invalid(format!("{text:?} is not a share from 0% to 100%, with the sign, such as 25% or 0.5%"))
        })
    }
}

impl fmt::Display for TrafficShare {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", f64::from(self.0) / 100.0)
    }
}

serde_as_text!(TrafficShare);
