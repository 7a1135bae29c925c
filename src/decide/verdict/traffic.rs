//! Whether servers still get requests, whatever any change says of them.

use std::{collections::BTreeMap, sync::Arc};
use std::{collections::BTreeSet, time::Duration};

use super::Problem;
use crate::change::{Hold, Holds};
use crate::{
    decide::idle::{self, OldWorkers, Subject},
    model::{Admin, Row, RowId, Snapshot},
};

/// Whether the row is balanced to: it is usable, and no backup that is kept waiting.
pub fn is_active(id: &RowId, row: &Row, snapshot: &Snapshot) -> bool {
    row.usable()
        && !(row.backup && snapshot.backend(&id.backend).any(|(_, other)| other.usable() && !other.backup))
}

/// A request within this long is reason to look again.
const LATELY: Duration = Duration::from_secs(10);
/// HAProxy counts ages in whole seconds, so one may read this much too high.
const TICK: Duration = Duration::from_secs(1);

/// Every worker of a node, at about one moment.
#[derive(Clone)]
pub struct Look {
    pub current: Arc<Snapshot>,
    pub old: OldWorkers,
}

impl Look {
    /// The row on each worker that has it, with that worker's pid.
    fn row(&self, id: &RowId) -> impl Iterator<Item = (u32, &Row)> {
        let current = self.current.rows.get(id).map(|row| (self.current.worker.pid, row));
        Vec::from_iter(
            current
                .into_iter()
                .chain(self.old.stats().iter().filter_map(|stat| Some((stat.pid, stat.rows.get(id)?)))),
        )
        .into_iter()
    }

    /// The sessions that the row has had since `earlier`, on the current worker and on old ones.
    fn arrived_since(&self, earlier: &Self, id: &RowId) -> (u64, u64) {
        let arrived = |(pid, row): (u32, &Row)| {
            let before = earlier.row(id).find(|(it, _)| *it == pid).map(|(_, row)| row.total_sessions);
            // All of a worker's that has begun since are new, and of one that was not seen none are known to be.
            let unseen = if pid == self.current.worker.pid { 0 } else { row.total_sessions };
            (pid == self.current.worker.pid, row.total_sessions.saturating_sub(before.unwrap_or(unseen)))
        };
        let (current, old): (Vec<_>, Vec<_>) =
            self.row(id).map(arrived).partition(|(is_current, _)| *is_current);
        (current.iter().map(|it| it.1).sum(), old.iter().map(|it| it.1).sum())
    }

    fn clients_waiting_for(&self, id: &RowId) -> u64 {
        self.old.stats().iter().map(|stat| stat.clients_waiting_for(id)).sum()
    }

    fn is_used_on_an_old_worker(&self, id: &RowId) -> bool {
        self.row(id).any(|(pid, row)| pid != self.current.worker.pid && row.was_used_within(TICK * 2))
    }
}

/// `option persist` and `force-persist` send clients to a server in MAINT. Then its last session is younger than its MAINT.
fn has_served_in_maint(row: &Row, margin: Duration) -> bool {
    row.bits.effective() == Admin::Maint
        && row.idle_for.is_some_and(|idle| idle < LATELY && idle + margin < row.unchanged_for)
}

/// Sticky clients and `use-server` reach rows that are not balanced to, and old workers any row. Only a second look shows that.
pub fn needs_second_look(rows: &BTreeSet<RowId>, first: &Look) -> bool {
    idle::with_trackers(rows, &first.current).iter().any(|id| {
        let Some(row) = first.current.rows.get(id).filter(|row| !is_active(id, row, &first.current)) else {
            return false;
        };
        let is_in_doubt = match row.bits.effective() {
            Admin::Maint => row.was_used_within(TICK) || has_served_in_maint(row, Duration::ZERO),
            _ => row.was_used_within(LATELY - TICK),
        };
        is_in_doubt || first.is_used_on_an_old_worker(id)
    })
}

/// What shows that `rows` get traffic, and those that get none now but are not held.
pub fn of_rows(rows: &BTreeSet<RowId>, earlier: &Look, now: &Look) -> (Vec<Problem>, Vec<RowId>) {
    let (mut problems, mut standing_by) = (Vec::new(), Vec::new());
    for id in idle::with_trackers(rows, &now.current) {
        let Some(row) = now.current.rows.get(&id) else { continue };
        let (current, old) = now.arrived_since(earlier, &id);
        let new = (current + old).max(has_served_in_maint(row, TICK).into());
        let sessions = idle::Sessions {
            new,
            ..Subject::Rows([id.clone()].into()).sessions(&now.current, Some(&now.old))
        };
        if is_active(&id, row, &now.current) {
            problems.push(Problem::Serves(id));
        } else if !sessions.are_none() {
            problems.push(Problem::HasSessions { row: id, sessions });
        } else if row.bits.effective() == Admin::Ready && !row.bits.unresolved() {
            standing_by.push(id);
        }
    }
    (problems, standing_by)
}

/// The rows that the holds keep from new clients, each with whether that goes for sticky ones too.
pub fn kept_from_clients(
    holds: &Holds,
    snapshot: &Snapshot,
    judged: impl Fn(&Hold) -> bool,
) -> BTreeMap<RowId, bool> {
    let kept = holds.set_by_steps().filter(|(_, hold)| {
        hold.is_confirmed()
            && judged(hold)
            && (hold.is_out() || hold.weight(1.max(hold.before.configured_weight)) == Some(0))
    });
    let in_maint = BTreeSet::from_iter(
        kept.clone().filter(|(_, hold)| hold.want.admin() == Admin::Maint).map(|(id, _)| id.clone()),
    );
    let in_maint = idle::with_trackers(&in_maint, snapshot);
    kept.map(|(id, _)| (id.clone(), false)).chain(in_maint.into_iter().map(|id| (id, true))).collect()
}

/// Whether a row that is `kept` from clients may be getting some. `confirmed` is the read that found it held.
pub fn is_in_doubt(kept: &BTreeMap<RowId, bool>, confirmed: Option<&Snapshot>, now: &Look) -> bool {
    kept.iter().any(|(id, in_maint)| {
        let Some(row) = now.current.rows.get(id) else { return false };
        let then = confirmed
            .filter(|it| it.worker == now.current.worker)
            .and_then(|it| it.rows.get(id))
            .filter(|it| it.bits.effective() == Admin::Maint);
        let has_moved =
            then.map_or(row.was_used_within(TICK), |then| then.total_sessions < row.total_sessions);
        (*in_maint
            && row.bits.effective() == Admin::Maint
            && (has_moved || has_served_in_maint(row, Duration::ZERO)))
            || now.is_used_on_an_old_worker(id)
            || now.clients_waiting_for(id) > 0
    })
}

/// Those that have got some between two looks.
pub fn reached(kept: &BTreeMap<RowId, bool>, earlier: &Look, now: &Look) -> Vec<Problem> {
    let problem = |(id, in_maint): (&RowId, &bool)| {
        let (row, (current, old)) = (now.current.rows.get(id)?, now.arrived_since(earlier, id));
        let stayed = earlier.current.worker == now.current.worker
            && [earlier, now]
                .iter()
                .all(|look| look.current.rows.get(id).is_some_and(|it| it.bits.effective() == Admin::Maint));
        // An old worker that has the row in DRAIN lets sticky clients in, as the current one does.
        let is_unheld = now.row(id).any(|(pid, it)| {
            pid != now.current.worker.pid && !it.status.starts_with("DRAIN") && it.weight > 0
        });
        match *in_maint && stayed && (current > 0 || has_served_in_maint(row, TICK)) {
            true => Some(Problem::Persists(id.clone())),
            false if old > 0 && (*in_maint || is_unheld) => Some(Problem::OldWorkerServes(id.clone())),
            false => (now.clients_waiting_for(id) > 0).then(|| Problem::OldClients(id.clone())),
        }
    };
    kept.iter().filter_map(problem).collect()
}
