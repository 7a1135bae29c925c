//! Which nodes and which rows a step is about. A step stores these, so that nodes and rows
//! that appear later are judged by the same rule.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
    sync::Arc,
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Invalid, Node, RowId, serde_as_text};

/// A whole name or a glob over whole names; never a substring.
#[derive(Debug, Clone)]
pub struct Glob {
    text: String,
    matcher: Option<Arc<globset::GlobMatcher>>,
}

impl Glob {
    pub fn matches(&self, name: impl AsRef<str>) -> bool {
        match &self.matcher {
            Some(matcher) => matcher.is_match(name.as_ref()),
            None => self.text == name.as_ref(),
        }
    }

    pub fn any(globs: &[Self], name: impl AsRef<str>) -> bool {
        globs.iter().any(|glob| glob.matches(&name))
    }
}

impl FromStr for Glob {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.is_empty() {
            return Err(Invalid("a pattern is empty".into()));
        }
        let compile = || globset::Glob::new(text).map(|glob| Arc::new(glob.compile_matcher()));
        let matcher = text.contains(['*', '?', '[', '{']).then(compile).transpose();
        Ok(Self { text: text.into(), matcher: matcher.map_err(|e| Invalid(e.to_string()))? })
    }
}

impl fmt::Display for Glob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

serde_as_text!(Glob);

/// Nodes that match one entry of every list that is not empty.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct NodeFilter {
    pub zones: Vec<Glob>,
    pub roles: Vec<Glob>,
    pub names: Vec<Glob>,
}

impl NodeFilter {
    /// Whether it has names, and none with a wildcard.
    pub fn names_its_nodes(&self) -> bool {
        !self.names.is_empty() && self.names.iter().all(|it| it.matcher.is_none())
    }

    pub fn matches(&self, node: &Node) -> bool {
        let fits = |globs: &[Glob], name: &str| globs.is_empty() || Glob::any(globs, name);
        fits(&self.zones, node.zone.as_ref())
            && fits(&self.roles, node.role.as_ref())
            && fits(&self.names, node.name.as_ref())
    }
}

/// `IP`, `IP:PORT` or a CIDR block.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AddressFilter {
    Block(IpNet),
    Port(SocketAddr),
}

impl AddressFilter {
    fn matches(self, address: SocketAddr) -> bool {
        let ip = address.ip().to_canonical();
        match self {
            Self::Block(block) => block.contains(&ip),
            Self::Port(only) => (only.ip().to_canonical(), only.port()) == (ip, address.port()),
        }
    }
}

impl From<IpAddr> for AddressFilter {
    fn from(ip: IpAddr) -> Self {
        Self::Block(ip.to_canonical().into())
    }
}

impl FromStr for AddressFilter {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let bare =
            text.trim().strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(text.trim());
        (bare.parse::<IpAddr>().map(Self::from).ok())
            .or_else(|| bare.parse().map(Self::Port).ok())
            .or_else(|| bare.parse().map(Self::Block).ok())
            .ok_or_else(|| {
                Invalid(format!(
                    "{text:?} is not an IP address, IP:PORT ([IP]:PORT for IPv6) or a CIDR block"
                ))
            })
    }
}

impl fmt::Display for AddressFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Block(block) if block.prefix_len() == block.max_prefix_len() => block.addr().fmt(f),
            Self::Block(block) => block.fmt(f),
            Self::Port(address) => address.fmt(f),
        }
    }
}

#[derive(Debug, Clone)]
pub enum RowPattern {
    /// `SERVER` or `BACKEND/SERVER`.
    Names { backend: Option<Glob>, server: Glob },
    /// The old scripts' unanchored match on `backend/server`, stored as `~FILTER`.
    Unanchored(regex::Regex),
    /// `--address`, stored as `=ADDRESS`. It narrows the other patterns.
    At(AddressFilter),
}

impl RowPattern {
    pub fn unanchored(filter: &str) -> Result<Self, Invalid> {
        regex::Regex::new(filter).map(Self::Unanchored).map_err(|e| Invalid(e.to_string()))
    }

    pub fn matches(&self, backend: &str, server: &str) -> bool {
        match self {
            Self::Names { backend: within, server: named } => {
                named.matches(server) && within.as_ref().is_none_or(|glob| glob.matches(backend))
            }
            Self::Unanchored(filter) => filter.is_match(&format!("{backend}/{server}")),
            Self::At(_) => false,
        }
    }
}

impl FromStr for RowPattern {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        if let Some(filter) = text.strip_prefix('~') {
            return Self::unanchored(filter);
        }
        if let Some(address) = text.strip_prefix('=') {
            return address.parse().map(Self::At);
        }
        let allowed = |c: char| c.is_ascii_alphanumeric() || "_.:-*?[]!{},/".contains(c);
        if let Some(odd) = text.chars().find(|c| !allowed(*c)) {
            return Err(Invalid(format!("the pattern {text:?} holds {odd:?}, which no HAProxy name can")));
        }
        Ok(match text.split_once('/') {
            Some((backend, server)) => {
                Self::Names { backend: Some(backend.parse()?), server: server.parse()? }
            }
            None => Self::Names { backend: None, server: text.parse()? },
        })
    }
}

impl fmt::Display for RowPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Names { backend: Some(backend), server } => write!(f, "{backend}/{server}"),
            Self::Names { backend: None, server } => write!(f, "{server}"),
            Self::Unanchored(filter) => write!(f, "~{filter}"),
            Self::At(address) => write!(f, "={address}"),
        }
    }
}

serde_as_text!(RowPattern);

/// Rows that match any of the names and any of the addresses; with neither, no row.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RowFilter(pub Vec<RowPattern>);

impl RowFilter {
    /// Each pattern of the filters, once.
    pub fn joined<'a>(filters: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut seen = std::collections::BTreeSet::new();
        Self(
            filters
                .into_iter()
                .flat_map(|filter| &filter.0)
                .filter(|it| seen.insert(it.to_string()))
                .cloned()
                .collect(),
        )
    }

    fn names(&self) -> impl Iterator<Item = &RowPattern> {
        self.0.iter().filter(|pattern| !matches!(pattern, RowPattern::At(_)))
    }

    fn addresses(&self) -> impl Iterator<Item = AddressFilter> {
        self.0
            .iter()
            .filter_map(|pattern| if let RowPattern::At(address) = pattern { Some(*address) } else { None })
    }

    pub fn is_by_address(&self) -> bool {
        self.addresses().next().is_some()
    }

    pub fn matches(&self, row: &RowId, address: Option<SocketAddr>) -> bool {
        let named = || self.matches_names(row.backend.as_ref(), row.server.as_ref());
        match self.is_by_address() {
            true => {
                address.is_some_and(|at| self.addresses().any(|it| it.matches(at)))
                    && (self.names().next().is_none() || named())
            }
            false => named(),
        }
    }

    /// Whether it has each of `other`'s patterns, and so selects all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        let has_all = |a: &Self, b: &Self| {
            b.0.iter().all(|theirs| a.0.iter().any(|ours| ours.to_string() == theirs.to_string()))
        };
        has_all(self, other) && (!self.is_by_address() || has_all(other, self))
    }

    /// By the names alone.
    pub fn matches_names(&self, backend: &str, server: &str) -> bool {
        self.0.iter().any(|pattern| pattern.matches(backend, server))
    }

    /// As a command line has it.
    pub fn words(&self) -> Vec<String> {
        self.names()
            .map(ToString::to_string)
            .chain(self.addresses().flat_map(|it| ["--address".into(), it.to_string()]))
            .collect()
    }
}

/// Each pattern or group as typed, with what it stands for.
pub type Words = Vec<(String, RowFilter)>;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_narrow_the_names_or_stand_alone() {
        for (patterns, address, selected) in [
            ("=10.0.0.1", "10.0.0.1:80", true),
            ("=10.0.0.1", "10.0.0.11:80", false),
            ("=10.0.0.1", "[::ffff:10.0.0.1]:80", true),
            ("=10.0.0.1:81", "10.0.0.1:80", false),
            ("=10.0.0.9/24 =10.9.0.1", "10.0.0.1:80", true),
            ("=[2001:db8::1]:80", "[2001:DB8:0::1]:80", true),
            ("=[2001:db8::1]", "[2001:db8::1]:81", true),
            ("=2001:db8::/32", "[2001:db9::1]:80", false),
            ("a =10.0.0.1", "10.0.0.1:80", true),
            ("b =10.0.0.1", "10.0.0.1:80", false),
        ] {
            let filter = RowFilter(patterns.split(' ').map(|word| word.parse().unwrap()).collect());
            assert_eq!(
                filter.matches(&"w/a".parse().unwrap(), address.parse().ok()),
                selected,
                "{patterns} {address}"
            );
            assert!(!filter.matches(&"w/a".parse().unwrap(), None));
        }
    }
}
