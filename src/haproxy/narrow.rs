//! Reads of a part of a worker, which only make sense beside an earlier read of all of it.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::parse::{self, Info};
use crate::model::{ProxyName, Snapshot};

/// The states of some backends' servers, or of all, without the statistics that are most of a read.
pub struct Glance<'a>(pub Option<&'a BTreeSet<ProxyName>>);

impl Glance<'_> {
    pub fn lines(&self) -> String {
        match self.0 {
            Some(backends) => backends.iter().map(|name| format!("show servers state {name}\n")).collect(),
            None => "show servers state\n".into(),
        }
    }

    /// Whether the replies have the same servers as `before`, in the same states.
    pub fn agrees(&self, before: &Snapshot, replies: &[String]) -> bool {
        let expected = match self.0 {
            Some(backends) => backends.iter().map(|name| before.backend(name).count()).sum(),
            None => before.rows.len(),
        };
        replies.iter().map(|reply| parse::rows_as_in(before, reply)).sum::<Option<usize>>() == Some(expected)
    }
}

/// All about some backends.
pub struct Backends<'a>(pub &'a BTreeSet<ProxyName>);

impl Backends<'_> {
    pub fn lines(&self) -> String {
        self.0.iter().map(|name| format!("show servers state {name}\nshow stat {name} 6 -1\n")).collect()
    }

    /// `before` with these backends as they are now. `None` if one has other servers than it had, which
    /// is also how it shows that `show stat` has taken its name for a frontend's.
    pub fn over(
        &self,
        before: &Snapshot,
        replies: &[String],
        info: &Info,
        at: Timestamp,
    ) -> Option<Snapshot> {
        let mut now = Snapshot { at, uptime: info.uptime, is_partly_old: true, ..before.clone() };
        for (name, replies) in self.0.iter().zip(replies.chunks_exact(2)) {
            let part =
                parse::snapshot(at, info.clone(), before.admin_level, &replies[0], &replies[1]).ok()?;
            if !part.odd_rows.is_empty() || !part.rows.keys().eq(before.backend(name).map(|(id, _)| id)) {
                return None;
            }
            now.rows.extend(part.rows);
            now.backends.extend(part.backends);
        }
        Some(now)
    }
}
