//! Weights as they are asked for and as they are recorded.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Invalid, Period, RowId, StepNo, serde_as_text};

/// HAProxy's largest weight.
const HEAVIEST: u32 = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Weight {
    Exactly(u32),
    /// A percentage of the configured weight.
    Share(u32),
}

impl Weight {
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

/// What is about to be done to one row's weight.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Weighing {
    pub row: RowId,
    pub baseline: u32,
    /// The config's weight when the baseline was read.
    pub configured: u32,
    pub to: u32,
    /// As in an intent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub back_to: Option<StepNo>,
}

/// The shares of its weight that a returning server takes first.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ramp {
    /// Percentages, rising, and below 100.
    pub shares: Vec<u32>,
    pub interval: Period,
}

/// Where a row is on its ramp.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RampPoint {
    pub full: u32,
    pub share: u32,
}

impl RampPoint {
    pub const END: u32 = 100;

    /// Never 0, or the server would not have returned.
    pub fn weight(self) -> u32 {
        (self.full * self.share / Self::END).max(1).min(self.full)
    }
}
