//! Workers that a reload has replaced. During `grace` they take clients as before, and commands too.

use super::{NodeReconciler, reloads::MasterSignal, state::ReconcileState};
use crate::{
    decide::{idle::OldWorkers, repairs},
    engine::failure::Failure,
    model::Snapshot,
};

impl NodeReconciler {
    pub async fn old_workers(&self) -> OldWorkers {
        match self.remote.worker.last().map(|snapshot| snapshot.worker.pid) {
            // Until the next reload, old workers only go.
            Some(current) if self.master.get().shows_only(current) => OldWorkers::none(),
            Some(current) => self.remote.old_workers(current).await,
            None => OldWorkers::Unseen("the current worker has gone".into()),
        }
    }

    /// Gives those that still accept clients the change's rows as the `current` worker has them.
    pub(super) async fn steer_old_workers(
        &self,
        state: &mut ReconcileState,
        current: &Snapshot,
    ) -> Result<(), Failure> {
        let may_be_some = matches!(self.master.get(), signal @ MasterSignal::Running(..) if !signal.shows_only(current.worker.pid));
        if may_be_some && !state.grace_is_over && self.member(|member| member.has_rows()) {
            let decide =
                |old: &Snapshot| self.member(|member| repairs::to_match(&member.holds, current, old));
            let permit = self.session.ledger.permit().await?;
            state.grace_is_over =
                !self.unless_halted(self.remote.steer_old_workers(&permit, current, decide)).await??;
        }
        Ok(())
    }

    /// The same before a verdict, which cannot wait for the next pass.
    pub async fn settle_old_workers(&self, current: &Snapshot) -> Result<(), Failure> {
        let state = &mut *self.state.lock().await;
        let latest = self.remote.worker.last().filter(|it| it.worker == current.worker);
        self.steer_old_workers(state, latest.as_deref().unwrap_or(current)).await
    }
}
