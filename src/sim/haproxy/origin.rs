//! The machines behind HAProxy, as its checks and agent checks find them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Origin(pub u8);

impl Origin {
    pub fn at(address: &str) -> Option<Self> {
        address.strip_prefix("127.0.1.")?.parse::<u8>().ok()?.checked_sub(1).map(Self)
    }
}

/// Its address, which is on loopback so that a real HAProxy can be given the same one.
impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "127.0.1.{}", u16::from(self.0) + 1)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum AgentSays {
    #[default]
    Up,
    Down,
    Ready,
    Drain,
    Maint,
}

/// An origin that is not named is alive, and its agent says `up`.
#[derive(Debug, Default)]
pub struct Origins {
    pub dead: Vec<Origin>,
    pub agents: BTreeMap<Origin, AgentSays>,
    /// Those whose release answers 500.
    pub bad: BTreeSet<Origin>,
    /// The primary is the second machine, and not the first.
    pub failed_over: bool,
    pub busy: bool,
    /// Picks the one request in a hundred that fails on a good release too.
    pub noise: Option<std::sync::Mutex<fastrand::Rng>>,
}

impl Origins {
    pub fn passes_check(&self, origin: Origin, as_primary: Option<bool>) -> bool {
        let primary = Origin(1 + u8::from(self.failed_over));
        !self.dead.contains(&origin) && as_primary.is_none_or(|wanted| wanted == (origin == primary))
    }
}
