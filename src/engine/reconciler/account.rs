//! The record of reloads and repairs, with how long requests may have leaked.

use std::time::Duration;

use super::{NodeReconciler, state::ReconcileState};
use crate::model::{Cause, Event, Snapshot, Worker, text};

impl NodeReconciler {
    /// Records a reload and a repair, if there was one. Returns whether holds of rows had lapsed.
    pub(super) async fn account(&self, state: &mut ReconcileState, snapshot: &Snapshot) -> bool {
        let (node, now) = (self.name().clone(), self.session.cx.clock.now());
        let replaced = state.worker.filter(|known| *known != snapshot.worker);
        let (cause, exposure) = match replaced {
            // The new worker serves a moment before the old one is told to stop, so its own age
            // counts too. Workers that came and went unseen fall within the first figure.
            Some(gone) => {
                let unseen = text::between(state.current_at, now);
                (self.cause(gone, unseen).await, unseen.max(snapshot.uptime))
            }
            None => {
                let (cause, since) = state.withheld_since.unwrap_or((Cause::Drift, state.read_at));
                (cause, text::between(since, now))
            }
        };
        state.withheld_since = (!state.withheld.is_empty()).then(|| (cause, now - exposure));
        let rows = Vec::from_iter(std::mem::take(&mut state.lapsed));
        let (leaked, entries) = (!rows.is_empty(), Vec::from_iter(std::mem::take(&mut state.entries.lapsed)));
        self.not_held
            .edit(|not_held| not_held.extend(rows.iter().filter(|_| cause == Cause::Drift).cloned()));
        let reloaded =
            replaced.map(|_| Event::Reloaded { node: node.clone(), cause, worker: snapshot.worker });
        let repaired = (leaked || !entries.is_empty()).then(|| Event::Repaired {
            node,
            cause,
            rows,
            entries,
            exposure_ms: exposure.as_millis() as u64 + 1,
        });
        reloaded.into_iter().chain(repaired).for_each(|event| self.session.ledger.record(event));
        state.worker = Some(snapshot.worker);
        (state.current_at, state.read_at) = (state.current_at.max(snapshot.at), snapshot.at);
        leaked
    }

    async fn cause(&self, gone: Worker, unseen: Duration) -> Cause {
        let seen = self.remote.worker.how_it_went(gone).unwrap_or(Cause::Unseen);
        if matches!(seen, Cause::Reload | Cause::GraceReload)
            || unseen < Duration::from_secs(2)
            || !self.node().has_shell()
        {
            return seen;
        }
        after_a_gap(seen, unseen, self.remote.uptime().await)
    }
}

/// Why a worker was replaced while the node could not be seen.
fn after_a_gap(seen: Cause, unseen: Duration, machine_uptime: Option<Duration>) -> Cause {
    if machine_uptime.is_some_and(|uptime| uptime < unseen) { Cause::Reboot } else { seen }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_younger_than_the_gap_has_rebooted() {
        let after = |seen, uptime: Option<u64>| {
            after_a_gap(seen, Duration::from_secs(90), uptime.map(Duration::from_secs))
        };
        assert_eq!(after(Cause::Restart, Some(41)), Cause::Reboot);
        assert_eq!(after(Cause::Restart, Some(86_400)), Cause::Restart);
        assert_eq!(after(Cause::Unseen, None), Cause::Unseen);
    }
}
