//! Turns `-z`, `--role`, `--node` and patterns into filters. Every word must match something:
//! a typo that quietly selects less would end in a false "done".

use std::collections::BTreeSet;

use super::Inventory;
use crate::model::{Glob, Invalid, Node, NodeFilter, RowFilter, RowPattern, range, text};

#[derive(Debug, thiserror::Error)]
pub enum SelectError {
    #[error(transparent)]
    Invalid(#[from] Invalid),
    #[error("no {what} matches {typed:?}; the nearest are: {nearest}")]
    NoMatch { what: &'static str, typed: String, nearest: String },
    #[error("no node is in all of the zones, roles and names given")]
    Disjoint,
}

impl SelectError {
    pub fn no_match(
        what: &'static str,
        typed: &str,
        names: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Self {
        let nearest = text::nearest(&typed.replace('*', ""), names, 5);
        let nearest = match nearest.is_empty() {
            true => "(none)".into(),
            false => text::join(nearest.iter().map(|(_, name)| name.as_ref()), ", "),
        };
        Self::NoMatch { what, typed: typed.into(), nearest }
    }
}

impl Inventory {
    pub fn node_filter(
        &self,
        zones: &[String],
        roles: &[String],
        names: &[String],
    ) -> Result<NodeFilter, SelectError> {
        let known = |part: fn(&Node) -> &str| self.nodes.values().map(part).collect::<BTreeSet<_>>();
        let known_zones = known(|node| node.zone.as_ref());
        let zones: Vec<_> =
            zones.iter().map(|zone| full_zone(zone, &known_zones)).collect::<Result<_, _>>()?;
        // What is not a range, such as `lb-[ab]`, may still be a glob.
        let names: Vec<_> =
            names.iter().flat_map(|name| range::expand(name).unwrap_or(vec![name.clone()])).collect();
        let filter = NodeFilter {
            zones: globs("zone", &zones, &known_zones)?,
            roles: globs("role", roles, &known(|node| node.role.as_ref()))?,
            names: globs("node", &names, &known(|node| node.name.as_ref()))?,
        };
        if self.select(&filter).is_empty() {
            return Err(SelectError::Disjoint);
        }
        Ok(filter)
    }

    pub fn select(&self, filter: &NodeFilter) -> Vec<Node> {
        self.nodes.values().filter(|node| filter.matches(node)).cloned().collect()
    }

    /// A pattern, or the patterns of an `@group`.
    pub fn row_filter(&self, word: &str) -> Result<RowFilter, SelectError> {
        let Some(group) = word.strip_prefix('@') else {
            return Ok(RowFilter(vec![word.parse::<RowPattern>()?]));
        };
        let patterns = self.groups.get(group).ok_or_else(|| {
            let hint = text::did_you_mean(group, self.groups.keys());
            Invalid(format!("the inventory has no group `{group}`{hint}"))
        })?;
        Ok(RowFilter(patterns.clone()))
    }
}

/// `b` stands for the one zone that ends in `-b`, or in a digit and `b` as AWS zones do.
fn full_zone(typed: &str, known: &BTreeSet<&str>) -> Result<String, Invalid> {
    let abbreviates = |zone: &&&str| {
        zone.strip_suffix(typed).is_some_and(|head| {
            head.ends_with('-')
                || (head.ends_with(char::is_numeric) && typed.starts_with(char::is_alphabetic))
        })
    };
    match known.iter().filter(abbreviates).collect::<Vec<_>>()[..] {
        _ if known.contains(typed) => Ok(typed.into()),
        [] => Ok(typed.into()),
        [only] => Ok((*only).into()),
        ref several => Err(Invalid(format!("the zone {typed:?} could be {}", text::join(several, " or ")))),
    }
}

fn globs(what: &'static str, words: &[String], known: &BTreeSet<&str>) -> Result<Vec<Glob>, SelectError> {
    let checked = |word: &String| {
        let glob: Glob = word.parse()?;
        match known.contains(word.as_str()) || known.iter().any(|name| glob.matches(name)) {
            true => Ok(glob),
            false => Err(SelectError::no_match(what, word, known)),
        }
    };
    words.iter().map(checked).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zone_letter_must_name_exactly_one_zone() {
        let known = BTreeSet::from(["us-east1-b", "us-east1-c", "eu-west1-c", "us-east-2a"]);
        assert_eq!(full_zone("b", &known).unwrap(), "us-east1-b");
        assert_eq!(full_zone("a", &known).unwrap(), "us-east-2a");
        assert!(full_zone("c", &known).unwrap_err().0.contains("eu-west1-c or us-east1-c"));
    }
}
