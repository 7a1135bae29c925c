//! Who gets each backend's requests, now and after a set of moves.

use std::collections::BTreeMap;
use std::collections::BTreeSet;

use serde::Serialize;

use crate::model::Weighting;
use crate::model::{Admin, ProxyName, Row, RowId, ServerName, Snapshot, text};

/// States and weights that rows are about to be given.
#[derive(Clone, Default)]
pub struct Overlay<'a> {
    pub states: BTreeMap<&'a RowId, Admin>,
    pub weights: BTreeMap<&'a RowId, u32>,
    /// Rows whose checks failed before they were taken out.
    pub failing: BTreeSet<&'a RowId>,
}

impl Overlay<'_> {
    fn weight(&self, id: &RowId, row: &Row) -> u32 {
        self.weights.get(id).copied().unwrap_or(row.weight)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Split {
    /// Each usable server's share, from 0 to 1.
    pub shares: Vec<(ServerName, f64)>,
    /// No active server is usable.
    pub backups: bool,
    /// The one that comes first in the config.
    #[serde(skip)]
    first: Option<ServerName>,
    /// `balance first`.
    #[serde(skip)]
    fills_in_order: bool,
}

impl Split {
    /// As the plan shows it. The runtime API does not say whether a backend has `option allbackups`, and without
    /// that its first backup takes all.
    pub fn shown(&self, all_backups: Option<bool>) -> String {
        match (self.first.as_ref().filter(|_| self.shares.len() > 1), self.backups, all_backups) {
            (Some(_), true, None) => {
                format!("the backups ({})", text::some_of(self.shares.iter().map(|(server, _)| server), 4))
            }
            (Some(first), true, Some(false)) => format!("{first} 100%"),
            (Some(first), ..) if self.fills_in_order => format!("{first} 100%, up to its maxconn"),
            _ => self.to_string(),
        }
    }

    /// How much of `what` each of the backend's `rows` has once this split has followed `before`. What tips the
    /// balance now, such as a hash or sticky clients, is taken to go on.
    pub fn spread(
        &self,
        before: &Self,
        rows: &[(&RowId, &Row)],
        all_backups: bool,
        what: fn(&Row) -> f64,
    ) -> Vec<f64> {
        let total: f64 = rows.iter().map(|(_, row)| what(row)).sum();
        let part = |(id, row): &(&RowId, &Row)| match self.share_in_effect(&id.server, all_backups) {
            0.0 => 0.0,
            _ if self.fills_in_order => row.maxconn.unwrap_or(u64::MAX) as f64,
            share => (what(row) + total * (share - before.share_in_effect(&id.server, all_backups))).max(0.0),
        };
        let parts = Vec::from_iter(rows.iter().map(part));
        let sum = parts.iter().sum::<f64>().max(f64::MIN_POSITIVE);
        parts.iter().map(|part| part / sum * total).collect()
    }

    fn share_in_effect(&self, server: &ServerName, all_backups: bool) -> f64 {
        match self.backups && !all_backups {
            true => f64::from(self.first.as_ref() == Some(server)),
            false => self.share(server).unwrap_or(0.0),
        }
    }

    /// As the rows are.
    pub fn of(rows: &[(&RowId, &Row)]) -> Self {
        split(rows, &Overlay::default(), |_, row| row.usable())
    }

    pub fn share(&self, server: &ServerName) -> Option<f64> {
        self.shares.binary_search_by(|(name, _)| name.cmp(server)).ok().map(|at| self.shares[at].1)
    }
}

impl std::fmt::Display for Split {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut heaviest: Vec<_> = self.shares.iter().collect();
        heaviest.sort_by(|a, b| b.1.total_cmp(&a.1));
        let shown = heaviest.iter().take(4).map(|(server, share)| format!("{server} {}", percent(*share)));
        match heaviest.len() {
            0 => f.write_str("nobody"),
            1..=4 => f.write_str(&text::join(shown, " + ")),
            many => write!(f, "{} + {} more", text::join(shown, " + "), many - 4),
        }
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.*}%", usize::from(share < 0.01), share * 100.0)
}

pub struct Shift<'a> {
    pub backend: &'a ProxyName,
    pub rows: Vec<(&'a RowId, &'a Row)>,
    pub before: Split,
    pub after: Split,
}

/// The backends whose split the overlay changes, through `track` too.
pub fn shifts<'a>(snapshot: &'a Snapshot, overlay: &Overlay) -> Vec<Shift<'a>> {
    let rows: Vec<_> = snapshot.rows.iter().collect();
    let changed = |rows: &&[(&RowId, &Row)]| {
        rows.iter().any(|(id, row)| {
            usable_after(snapshot, overlay, id, row) != row.usable() || overlay.weight(id, row) != row.weight
        })
    };
    let shift = |rows: &[(&'a RowId, &'a Row)]| Shift {
        backend: &rows[0].0.backend,
        rows: rows.into(),
        before: Split::of(rows),
        after: split(rows, overlay, |id, row| usable_after(snapshot, overlay, id, row)),
    };
    rows.chunk_by(|a, b| a.0.backend == b.0.backend).filter(changed).map(shift).collect()
}

fn usable_after(snapshot: &Snapshot, overlay: &Overlay, id: &RowId, row: &Row) -> bool {
    let mut chain =
        std::iter::once((id, row)).chain(row.tracks.iter().flat_map(|tracked| snapshot.chain(tracked)));
    // A returning server is taken to be as well as it was: if it is not, the safe return keeps it out.
    overlay.weight(id, row) > 0
        && !row.bits.unresolved()
        && (row.health.takes_traffic()
            || (row.bits.effective() != Admin::Ready && !overlay.failing.contains(id)))
        && chain.all(|(id, row)| overlay.states.get(id).copied().unwrap_or(row.bits.own()) == Admin::Ready)
}

fn split(rows: &[(&RowId, &Row)], overlay: &Overlay, usable: impl Fn(&RowId, &Row) -> bool) -> Split {
    let (spare, active): (Vec<_>, Vec<_>) =
        rows.iter().filter(|(id, row)| usable(id, row)).partition(|(_, row)| row.backup);
    let backups = active.is_empty() && !spare.is_empty();
    let taking: Vec<&(&RowId, &Row)> = if backups { spare } else { active };
    let total: f64 = taking.iter().map(|(id, row)| f64::from(overlay.weight(id, row))).sum();
    Split {
        shares: taking
            .iter()
            .map(|(id, row)| (id.server.clone(), f64::from(overlay.weight(id, row)) / total))
            .collect(),
        backups,
        first: taking.iter().min_by_key(|(_, row)| row.place).map(|(id, _)| id.server.clone()),
        fills_in_order: taking.iter().any(|(_, row)| row.weighting == Weighting::First),
    }
}
