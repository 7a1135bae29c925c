//! Which nodes and which rows a step is about. A step stores these, so that nodes and rows
//! that appear later are judged by the same rule.

use std::{fmt, str::FromStr, sync::Arc};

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
    pub fn matches(&self, node: &Node) -> bool {
        let fits = |globs: &[Glob], name: &str| globs.is_empty() || Glob::any(globs, name);
        fits(&self.zones, node.zone.as_ref())
            && fits(&self.roles, node.role.as_ref())
            && fits(&self.names, node.name.as_ref())
    }
}

#[derive(Debug, Clone)]
pub enum RowPattern {
    /// `SERVER` or `BACKEND/SERVER`.
    Names { backend: Option<Glob>, server: Glob },
    /// The old scripts' unanchored match on `backend/server`, stored as `~FILTER`.
    Unanchored(regex::Regex),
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
        }
    }
}

impl FromStr for RowPattern {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        if let Some(filter) = text.strip_prefix('~') {
            return Self::unanchored(filter);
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
        }
    }
}

serde_as_text!(RowPattern);

/// Rows that match any of the patterns; with none, no row.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RowFilter(pub Vec<RowPattern>);

impl RowFilter {
    pub fn matches(&self, row: &RowId) -> bool {
        self.matches_names(row.backend.as_ref(), row.server.as_ref())
    }

    /// Whether it has each of `other`'s patterns, and so selects all that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|theirs| self.0.iter().any(|ours| ours.to_string() == theirs.to_string()))
    }

    pub fn matches_names(&self, backend: &str, server: &str) -> bool {
        self.0.iter().any(|pattern| pattern.matches(backend, server))
    }
}
