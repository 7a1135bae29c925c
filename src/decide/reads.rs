//! How much of a large node is worth reading, and how often.

use std::{collections::BTreeSet, time::Duration};

use crate::{
    change::Member,
    model::{ProxyName, Snapshot},
};

/// Drift with no reload is looked for this often.
pub const DRIFT_EVERY: Duration = Duration::from_secs(2);
/// The time between whole reads grows with the node, so that their cost does not.
const PER_ROW: Duration = Duration::from_millis(10);
const LONGEST: Duration = Duration::from_secs(30);
/// A backend that is asked for by itself has headers as long as this many rows.
const HEADERS: usize = 5;

pub fn whole_every(snapshot: &Snapshot) -> Duration {
    (PER_ROW * snapshot.rows.len().try_into().unwrap_or(u32::MAX)).clamp(DRIFT_EVERY, LONGEST)
}

/// The backends that have rows of the change, or are tied to one by `track`. `None` where it is as
/// cheap to read the whole node, or its frontends matter too.
pub fn touched(member: &Member, snapshot: &Snapshot) -> Option<BTreeSet<ProxyName>> {
    if whole_every(snapshot) == DRIFT_EVERY || member.outage.is_some() || !member.entries.0.is_empty() {
        return None;
    }
    let ours = BTreeSet::from_iter(member.holds.iter().map(|(id, _)| id));
    let mut backends = BTreeSet::from_iter(ours.iter().map(|id| &id.backend));
    for (tracker, _) in snapshot.rows.iter().filter(|(_, row)| row.tracks.is_some()) {
        if snapshot.chain(tracker).any(|(id, _)| ours.contains(id)) {
            backends.extend(snapshot.chain(tracker).map(|(id, _)| &id.backend));
        }
    }
    backends.retain(|name| snapshot.backends.contains_key(*name));
    let cost: usize = backends.iter().map(|name| HEADERS + snapshot.backend(name).count()).sum();
    (cost * 2 < snapshot.rows.len()).then(|| backends.into_iter().cloned().collect())
}
