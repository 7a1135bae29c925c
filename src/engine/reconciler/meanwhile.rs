//! Rows that somebody else has changed since they were read.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{NodeReconciler, state::ReconcileState};
use crate::{
    change::{Change, Hold, Member},
    decide::{
        intents::{self, ChangedMeanwhile},
        sharing,
    },
    engine::Failure,
    model::{Admin, Command, Field, Intent, RowId, Snapshot, Stage},
};

/// How far another operator's clock may be behind ours.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

impl NodeReconciler {
    /// The holds for which it matters what the commands find.
    pub(super) fn moved_by(&self, commands: &[Command]) -> Vec<(RowId, Hold)> {
        let under_way = |command: &Command, member: &Member| match command {
            // A repair to DRAIN may meet another change's repair to MAINT.
            Command::SetState(id, to) => member
                .holds
                .get(id, Field::State)
                .filter(|hold| hold.from.is_some() || *to == Admin::Drain)
                .map(|hold| (id.clone(), hold.clone())),
            _ => None,
        };
        self.member(|member| commands.iter().filter_map(|command| under_way(command, member)).collect())
    }

    /// Rows that were somebody's before the change, and that they have lifted, each with its new baseline.
    pub(super) fn lifted_by_their_owners(
        &self,
        state: &ReconcileState,
        snapshot: &Snapshot,
    ) -> Vec<(Stage, Intent)> {
        let lifted = |(id, hold): (&RowId, &Hold)| {
            let row = snapshot.rows.get(id).filter(|row| hold.has_lapsed(row))?;
            let intent = intents::lifted_by_its_owner(id, hold, row)?;
            (self.session.drives(hold.last_step) && !state.withheld.contains(id))
                .then_some((Stage::Do(hold.last_step), intent))
        };
        self.member(|member| match member.doubt.is_some() || state.is_new(snapshot.worker) {
            true => Vec::new(),
            false => member.holds.states().iter().filter_map(lifted).collect(),
        })
    }

    /// Reads the node in place of sending the commands, and notes what they would have found.
    pub(super) async fn read_before_writing(
        &self,
        planned: &Snapshot,
        commands: &[Command],
    ) -> Result<Arc<Snapshot>, Failure> {
        let now = self.remote.worker.read().await?;
        if now.worker == planned.worker {
            let found = now.rows.iter().map(|(id, row)| (id.clone(), row.bits.own())).collect();
            self.follow_others(self.moved_by(commands), planned, &found).await?;
        }
        Ok(now)
    }

    /// Records the new baselines of rows that are not `found` as `planned`. Returns the commands that put back
    /// what a write has lowered.
    pub(super) async fn follow_others(
        &self,
        moving: Vec<(RowId, Hold)>,
        planned: &Snapshot,
        found: &BTreeMap<RowId, Admin>,
    ) -> Result<Vec<Command>, Failure> {
        let (in_doubt, mut put_back) = (self.member(|member| member.doubt.is_some()), Vec::new());
        let mut passed_on = None;
        for (id, hold) in moving {
            let Some((row, &found)) = planned.rows.get(&id).zip(found.get(&id)) else { continue };
            if in_doubt && found <= hold.strictest() {
                continue; // an earlier write of ours may have done it
            }
            match intents::changed_meanwhile(&id, &hold, row.bits.own(), found) {
                Some(ChangedMeanwhile::NewBaseline(mut intent)) => {
                    // Another change's state is no baseline.
                    if found != Admin::Ready
                        && (self.is_held_by_another(&id, &hold, found).await?
                            || self.passed_on(&mut passed_on, planned).await?.get(&id) >= Some(&found))
                    {
                        intent = Intent { baseline: hold.baseline, ..intent };
                    }
                    self.intend(Stage::Do(hold.last_step), planned, vec![intent])
                }
                Some(ChangedMeanwhile::PutBack) => put_back.push(Command::SetState(id, found)),
                None => {}
            }
        }
        Ok(put_back)
    }

    async fn is_held_by_another(&self, id: &RowId, ours: &Hold, found: Admin) -> Result<bool, Failure> {
        // One that brings the node back gives it our own holds too.
        let gives_ours = |other: &Change| {
            found <= ours.strictest() && other.members.get(self.name()).is_some_and(Member::is_coming_back)
        };
        let others = self.session.others().await?;
        Ok(others.iter().any(|other| sharing::kept_in(other, self.name(), id) >= found || gives_ours(other)))
    }

    /// The states in which other changes have passed rows on since the read. Those changes may be over by now.
    async fn passed_on<'a>(
        &self,
        known: &'a mut Option<BTreeMap<RowId, Admin>>,
        planned: &Snapshot,
    ) -> Result<&'a BTreeMap<RowId, Admin>, Failure> {
        let passed = match known.take() {
            Some(passed) => passed,
            None => {
                let records = self.session.others_records_since(planned.at - CLOCK_SKEW).await?;
                sharing::passed_on(&records, self.name())
            }
        };
        Ok(known.insert(passed))
    }
}
