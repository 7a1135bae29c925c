//! Waits for health checks: how long they may last, and what follows when one has not passed.

use std::{collections::BTreeSet, time::Duration};

use super::{Freshness, NodeReconciler, state::ReconcileState};
use crate::{
    decide::fitness,
    engine::failure::Failure,
    model::{Command, Event, Field, Guard, Options, RowId, Snapshot, Stage, text},
};

/// A check that is due has this long to give its answer.
const CHECK_TAKES: Duration = Duration::from_secs(5);
const LONGEST_INTERVAL: Duration = Duration::from_secs(600);

impl NodeReconciler {
    /// Whether the rows have gone too long without a pass. Unless the operator has asked for less than the
    /// default, that is never before their next check is due.
    pub async fn checks_are_overdue(&self, waited: Duration, rows: &[RowId], snapshot: &Snapshot) -> bool {
        let limit = self.session.check_timeout.get();
        if waited <= limit || limit < Options::CHECK_TIMEOUT.0 {
            return waited > limit;
        }
        let config = self.remote.config(snapshot.worker).await.ok().flatten();
        let servers = rows.iter().filter_map(|row| config.as_ref()?.server(row));
        let longest =
            servers.filter_map(|server| server.inter.max(server.down_inter)).max().unwrap_or_default();
        waited > longest.min(LONGEST_INTERVAL) + CHECK_TAKES
    }

    /// The rows stay out, so a step that was done is so no longer; unless they may return as they are.
    pub(super) fn give_up_on_checks(&self, state: &mut ReconcileState, rows: Vec<RowId>) {
        let (ledger, node) = (&self.session.ledger, self.name());
        if self.session.allows(Guard::FailingCheck) && state.evidence.excuse(&rows) {
            let detail = format!("{} on {node} may return while down", text::some_of(rows, 4));
            return ledger.record(Event::Override { guard: Guard::FailingCheck, detail });
        }
        let undone = ledger.read(|change| {
            let holds = rows
                .iter()
                .filter_map(|row| change.holds_on(node)?.get(row, Field::State))
                .filter(|hold| hold.enables());
            BTreeSet::from_iter(
                holds.map(|hold| hold.last_step).filter(|step| !change.step(*step).pending.contains(node)),
            )
        });
        let error = Failure::Kept { rows: rows.clone(), limit: self.session.check_timeout.get() }.to_string();
        ledger.record(Event::Kept { node: node.clone(), rows });
        ledger.record_all(undone.into_iter().map(|step| Event::Failed {
            stage: Stage::Do(step),
            node: node.clone(),
            error: error.clone(),
        }));
    }

    /// Has the servers of a node that is out of rotation rise again, where their passes may be from a dump.
    pub(super) async fn check_afresh(&self) -> Result<(), Failure> {
        loop {
            let saved = crate::node::retry::briefly(self.remote.timeout, || self.remote.saved()).await?;
            let snapshot = self.converge(Freshness::Recent).await?.snapshot;
            let commands =
                Vec::from_iter(fitness::passed_in_a_dump(&snapshot, &saved).cloned().map(Command::MarkDown));
            if commands.is_empty() {
                return Ok(());
            }
            match self.send(&mut *self.state.lock().await, &snapshot, &commands).await {
                Ok(applied) if applied.arrived => return Ok(()),
                Err(failure) if !matches!(&failure, Failure::Node(error) if error.may_pass()) => {
                    return Err(failure);
                }
                _ => {}
            }
            self.sleep(super::CHECK_POLL).await?;
        }
    }
}
