//! What the inventory says that servers and nodes can carry.

use std::{collections::BTreeMap, fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error};

use super::{Glob, Invalid, serde_as_text};

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Capacity {
    /// The most requests for each server name or glob, summed over the nodes, such as `{ "web-*" = "4000/s" }`.
    #[schemars(with = "BTreeMap<String, Rate>")]
    pub servers: Limits,
    /// The most requests for each node of a role, such as `{ main = "9000/s" }`.
    #[schemars(with = "BTreeMap<String, Rate>")]
    pub nodes: Limits,
}

impl Capacity {
    pub fn has_limits(&self) -> bool {
        !self.servers.0.is_empty() || !self.nodes.0.is_empty()
    }
}

#[derive(Debug, Clone, Default)]
pub struct Limits(Vec<(Glob, Rate)>);

impl Limits {
    /// That of the name itself, or else the lowest of the globs that match.
    pub fn of(&self, name: &str) -> Option<f64> {
        let matching = || self.0.iter().filter(|(glob, _)| glob.matches(name));
        let own = matching().find(|(glob, _)| glob.to_string() == name);
        own.or_else(|| matching().min_by(|a, b| a.1.0.total_cmp(&b.1.0))).map(|(_, rate)| rate.0)
    }

    pub fn globs(&self) -> impl Iterator<Item = &Glob> {
        self.0.iter().map(|(glob, _)| glob)
    }
}

impl<'de> Deserialize<'de> for Limits {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let limit = |(glob, rate): (String, Rate)| Ok((glob.parse().map_err(D::Error::custom)?, rate));
        BTreeMap::deserialize(input)?.into_iter().map(limit).collect::<Result<_, _>>().map(Self)
    }
}

/// Requests a second.
#[derive(Debug, Clone, Copy)]
struct Rate(f64);

impl FromStr for Rate {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let number = text.trim().strip_suffix("/s").and_then(|number| number.trim().parse::<f64>().ok());
        let rate = number.filter(|it| it.is_finite() && *it > 0.0).map(Self);
        rate.ok_or_else(|| Invalid(format!("{text:?} is not a rate above 0, such as \"4000/s\"")))
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/s", self.0)
    }
}

serde_as_text!(Rate, {"type": "string", "pattern": "/s *$"});
