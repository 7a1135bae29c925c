//! What a new worker has that the change had put right: a pin that it loaded just before that was
//! removed, and a server that the config disables.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::{NodeReconciler, reloads::LONGEST_RELOAD, state::ReconcileState};
use crate::{
    change::Hold,
    decide::{repairs, rows::Moves},
    engine::Failure,
    model::{Field, HoldId, Intent, Snapshot, Stage},
};

/// How long after reading the state file a reload may still bring up its worker.
const REMEMBERED_FOR: Duration = Duration::from_secs(120);

impl NodeReconciler {
    /// Of the holds that settle now, those whose pins have gone, or have gone from MAINT to DRAIN.
    pub(super) fn unpinned(&self, moves: &Moves) -> Vec<(HoldId, Hold)> {
        self.member(|member| {
            let loosened = |id: &HoldId| {
                let hold = member
                    .holds
                    .get(&id.row, id.field)
                    .filter(|hold| hold.is_held() && member.may_have_pins())?;
                (hold.is_leaving() || hold.strictest() > hold.want.admin())
                    .then(|| (id.clone(), hold.clone()))
            };
            moves.settled.iter().filter_map(loosened).collect()
        })
    }

    /// Word of a reload may reach us late, so they are remembered for a while.
    pub(super) fn remember(state: &mut ReconcileState, unpinned: Vec<(HoldId, Hold)>) {
        state.just_let_go.retain(|_, (at, _)| at.elapsed() < REMEMBERED_FOR);
        state.just_let_go.extend(unpinned.into_iter().map(|(id, hold)| (id, (Instant::now(), hold))));
    }

    /// Takes charge of those fields again. One that another change has claimed since is that change's.
    pub(super) async fn take_back(
        &self,
        state: &mut ReconcileState,
        snapshot: &Snapshot,
    ) -> Result<(), Failure> {
        let mut found = self.member(|member| repairs::to_enable_again(member, snapshot));
        found.retain(|(stage, _)| self.session.drives(stage.step()));
        state.lapsed.extend(found.iter().map(|(_, intent)| intent.row.clone()));
        let passed = self.member(|member| repairs::passed_but_pinned(member, snapshot));
        found.extend(passed.into_iter().filter(|(stage, _)| self.session.drives(stage.step())));
        found.extend(self.loaded_from_old_pins(state, snapshot));
        if found.is_empty() {
            return Ok(());
        }
        let unless_claimed = async {
            let others = self.session.others().await?;
            for (stage, intent) in found {
                if !others
                    .iter()
                    .any(|it| it.claims(self.name(), &intent.row, intent.field(), intent.before.address))
                {
                    self.intend(stage, snapshot, vec![intent]);
                }
            }
            Ok(())
        };
        self.session.ledger.exclusively(unless_claimed).await
    }

    fn loaded_from_old_pins(&self, state: &mut ReconcileState, snapshot: &Snapshot) -> Vec<(Stage, Intent)> {
        self.member(|member| {
            state.just_let_go.retain(|id, (at, held)| {
                let unchanged =
                    |now: &Hold| (now.last_step, now.want, now.from) == (held.last_step, held.want, None);
                let is_held_again = id.field != Field::State && member.holds.has_held(&id.row, id.field);
                at.elapsed() < REMEMBERED_FOR
                    && !is_held_again
                    && member.holds.get(&id.row, id.field).is_none_or(unchanged)
            });
        });
        // A reload that began after the row was let go has a reason of its own to hold it.
        let is_loaded = |(id, (at, held)): &(HoldId, (Instant, Hold))| {
            at.elapsed() < snapshot.uptime + LONGEST_RELOAD
                && snapshot.rows.get(&id.row).is_some_and(|row| repairs::came_from_an_old_pin(held, row))
        };
        let loaded: BTreeMap<_, _>;
        (loaded, state.just_let_go) = std::mem::take(&mut state.just_let_go).into_iter().partition(is_loaded);
        loaded.iter().map(|(id, (_, held))| held.as_intent(&id.row)).collect()
    }
}
