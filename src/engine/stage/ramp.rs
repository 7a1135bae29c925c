//! A returning server's weight, raised share by share.

use super::end_pause;
use crate::{
    engine::{
        Failure,
        reconciler::{Freshness, NodeReconciler},
    },
    model::{Options, RampPoint, RowId, Snapshot, Stage, StepNo},
};

/// Moves each ramp for which `next` has a share, and reads the weights back.
pub(super) async fn move_on(
    reconciler: &NodeReconciler,
    step: StepNo,
    snapshot: &Snapshot,
    next: impl Fn(&RowId, StepNo, u32) -> Option<u32>,
) -> Result<(), Failure> {
    if !reconciler.move_ramps(step, snapshot, next) {
        return Ok(());
    }
    reconciler.settle(Freshness::Recent).await?.unpinned.map_or(Ok(()), |cause| Err(cause.into()))
}

/// Takes the stage's ramps to their next share. Returns whether they are over.
pub async fn advance(reconciler: &NodeReconciler, stage: Stage, options: &Options) -> Result<bool, Failure> {
    let shares = || options.ramp.iter().flat_map(|ramp| ramp.shares.iter().copied());
    let next = |_: &RowId, step, now| {
        (step == stage.step()).then(|| shares().find(|share| *share > now).unwrap_or(RampPoint::END))
    };
    move_on(reconciler, stage.step(), &reconciler.converge(Freshness::Recent).await?.snapshot, next).await?;
    if reconciler.member(|member| member.is_ramping(stage.step())) {
        return Ok(false);
    }
    end_pause(reconciler, stage).await.map(|()| true)
}
