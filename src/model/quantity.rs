//! Durations, counts and shares as users type them.

use std::{fmt, str::FromStr, time::Duration};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

use super::{Invalid, serde_as_text};

/// A length of time such as `90s` or `1h30m`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Period(pub Duration);

impl Period {
    pub const LONGEST: Duration = Duration::from_secs(366 * 86_400);

    pub const fn secs(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl FromStr for Period {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text == "0" {
            return Ok(Self(Duration::ZERO));
        }
        let days = jiff::SpanRelativeTo::days_are_24_hours();
        (text.to_ascii_lowercase().parse::<jiff::Span>().ok())
            .and_then(|span| span.to_duration(days).ok())
            .and_then(|signed| Duration::try_from(signed).ok())
            .filter(|length| *length <= Self::LONGEST)
            .map(Self)
            .ok_or_else(|| {
                Invalid(format!("{text:?} is not a duration of up to a year, such as 200ms, 90s, 5m or 6h"))
            })
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (seconds, millis) = (self.0.as_secs(), u64::from(self.0.subsec_millis()));
        let parts = [(seconds / 3600, "h"), (seconds / 60 % 60, "m"), (seconds % 60, "s"), (millis, "ms")];
        let mut shown = parts.iter().filter(|(count, _)| *count > 0).peekable();
        if shown.peek().is_none() {
            return f.write_str("0s");
        }
        shown.try_for_each(|(count, unit)| write!(f, "{count}{unit}"))
    }
}

serde_as_text!(Period, {"type": "string", "title": "time", "pattern": "^ *[0-9Pp]"});

/// A count, or a share of a total.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Amount {
    Count(usize),
    Percent(f64),
}

impl Amount {
    /// Shares round up.
    pub fn of(self, total: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(share) => (total as f64 * share / 100.0).ceil() as usize,
        }
    }

    /// How many of `total` have to stay. A share of less than all lets at least one of several go.
    pub fn to_stay_of(self, total: usize) -> usize {
        match self {
            Self::Percent(share) if share < 100.0 && total > 1 => self.of(total).min(total - 1),
            _ => self.of(total),
        }
    }
}

impl FromStr for Amount {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parsed = match text.strip_suffix('%') {
            Some(share) => {
                (share.trim().parse().ok()).filter(|share| (0.0..=100.0).contains(share)).map(Self::Percent)
            }
            None => text.parse().ok().map(Self::Count),
        };
        parsed.ok_or_else(|| Invalid(format!("{text:?} is not a count or a share from 0% to 100%")))
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => write!(f, "{count}"),
            Self::Percent(share) => write!(f, "{share}%"),
        }
    }
}

impl Serialize for Amount {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Amount {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a count such as 3, or a share such as \"60%\"")]
        enum Written {
            Count(usize),
            Text(String),
        }
        match Written::deserialize(input)? {
            Written::Count(count) => Ok(Self::Count(count)),
            Written::Text(text) => text.trim().parse().map_err(D::Error::custom),
        }
    }
}

/// The size of each wave; the last entry repeats. Never empty, and no entry is zero.
#[derive(Debug, Clone, PartialEq)]
pub struct WaveSizes(Vec<Amount>);

impl WaveSizes {
    pub fn all_at_once() -> Self {
        Self(vec![Amount::Percent(100.0)])
    }

    pub fn single_nodes() -> Self {
        Self(vec![Amount::Count(1)])
    }

    pub fn nth(&self, wave: usize, zone_size: usize) -> usize {
        self.0[wave.min(self.0.len() - 1)].of(zone_size).max(1)
    }
}

impl Default for WaveSizes {
    fn default() -> Self {
        Self(vec![Amount::Percent(25.0)])
    }
}

impl FromStr for WaveSizes {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let sizes: Vec<Amount> = text.split(',').map(|s| s.trim().parse()).collect::<Result<_, _>>()?;
        if sizes.iter().any(|size| size.of(1) == 0) {
            return Err(Invalid("a wave of zero nodes would never finish".into()));
        }
        Ok(Self(sizes))
    }
}

impl fmt::Display for WaveSizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&super::text::join(&self.0, ","))
    }
}

serde_as_text!(WaveSizes);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_operators_mean_them() {
        for (text, millis) in
            [("5M", 300_000), ("1h30m", 5_400_000), ("1.5s", 1500), ("1d", 86_400_000), ("0", 0)]
        {
            let period: Period = text.parse().unwrap();
            assert_eq!(period.0.as_millis(), millis, "{text}");
            assert_eq!(period.to_string().parse(), Ok(period));
        }
        for bad in ["-5s", "5", "soon", "5s ago", "400d"] {
            assert!(bad.parse::<Period>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_wave_is_never_empty() {
        for bad in ["0", "0%", "1,0", "", "101%", "NaN%"] {
            assert!(bad.parse::<WaveSizes>().is_err(), "{bad}");
        }
    }
}
