//! Whether servers still get requests, whatever any change says of them.

use std::{collections::BTreeSet, time::Duration};

use super::Problem;
use crate::{
    decide::idle::{self, OldWorkers, Subject},
    model::{Admin, Row, RowId, Snapshot},
};

/// Whether the row is balanced to: it is usable, and no backup that is kept waiting.
pub fn is_active(id: &RowId, row: &Row, snapshot: &Snapshot) -> bool {
    row.usable()
        && !(row.backup && snapshot.backend(&id.backend).any(|(_, other)| other.usable() && !other.backup))
}

/// Sticky clients and `use-server` reach rows that are not balanced to. Only a second look shows that.
pub fn needs_second_look(rows: &BTreeSet<RowId>, snapshot: &Snapshot) -> bool {
    let just_used = |row: &Row| {
        row.bits.effective() != Admin::Maint
            && row.idle_for.is_some_and(|idle| idle < Duration::from_secs(10))
    };
    snapshot.rows.iter().any(|(id, row)| rows.contains(id) && just_used(row) && !is_active(id, row, snapshot))
}

/// What shows that `rows` get traffic, and those that get none now but are not held.
pub fn of_rows(
    rows: &BTreeSet<RowId>,
    earlier: &Snapshot,
    now: &Snapshot,
    old: &OldWorkers,
) -> (Vec<Problem>, Vec<RowId>) {
    let (mut problems, mut standing_by) = (Vec::new(), Vec::new());
    for id in idle::with_trackers(rows, now) {
        let Some(row) = now.rows.get(&id) else { continue };
        let subject = Subject::Rows([id.clone()].into());
        let new = if row.bits.effective() == Admin::Maint {
            0
        } else {
            subject.usage(now).arrived_since(&subject.usage(earlier))
        };
        let sessions = idle::Sessions { new, ..subject.sessions(now, Some(old)) };
        if is_active(&id, row, now) {
            problems.push(Problem::Serves(id));
        } else if !sessions.are_none() {
            problems.push(Problem::HasSessions { row: id, sessions });
        } else if row.bits.effective() == Admin::Ready && !row.bits.unresolved() {
            standing_by.push(id);
        }
    }
    (problems, standing_by)
}
