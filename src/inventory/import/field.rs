//! Where a value is in another tool's record of a node.

use std::{fmt, str::FromStr};

use serde_json::Value;

use crate::model::{Invalid, serde_as_text};

#[derive(Debug, Clone)]
pub enum Field {
    /// `labels.zone`: a dotted path into the record.
    Path(String),
    /// `/-(\w+)-\d+$/`: the first group of a regular expression on the node's name.
    Pattern(regex::Regex),
    /// `=us-east1-b`: the same for every node.
    Fixed(String),
}

impl Field {
    pub(super) fn pick(&self, name: &str, record: &Value) -> Option<String> {
        match self {
            Self::Path(path) => {
                at(record, path).or_else(|| path.eq_ignore_ascii_case("name").then(|| name.into()))
            }
            Self::Pattern(pattern) => {
                let groups = pattern.captures(name)?;
                Some(groups.get(1).or(groups.get(0))?.as_str().into())
            }
            Self::Fixed(value) => Some(value.clone()),
        }
    }
}

/// The text at a dotted path. Keys match in any letter case and may hold dots themselves; a
/// list stands for its first item.
pub(super) fn at(value: &Value, path: &str) -> Option<String> {
    match value {
        Value::Array(items) => {
            let (head, rest) = path.split_once('.').unwrap_or((path, ""));
            match head.parse::<usize>() {
                Ok(index) => at(items.get(index)?, rest),
                Err(_) => at(items.first()?, path),
            }
        }
        Value::Object(members) => members.iter().find_map(|(key, inner)| {
            let rest = path.get(key.len()..).filter(|_| path[..key.len()].eq_ignore_ascii_case(key))?;
            at(inner, if rest.is_empty() { rest } else { rest.strip_prefix('.')? })
        }),
        Value::String(text) if path.is_empty() => {
            Some(text.trim().to_owned()).filter(|text| !text.is_empty())
        }
        Value::Number(number) if path.is_empty() => Some(number.to_string()),
        _ => None,
    }
}

impl FromStr for Field {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        if let Some(pattern) = text.strip_prefix('/').and_then(|rest| rest.strip_suffix('/')) {
            return regex::Regex::new(pattern).map(Self::Pattern).map_err(|error| Invalid(error.to_string()));
        }
        Ok(text.strip_prefix('=').map_or_else(|| Self::Path(text.into()), |value| Self::Fixed(value.into())))
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => f.write_str(path),
            Self::Pattern(pattern) => write!(f, "/{pattern}/"),
            Self::Fixed(value) => write!(f, "={value}"),
        }
    }
}

serde_as_text!(Field);
