//! A returning server's weight, raised share by share.

use super::end_pause;
use crate::{
    change::RampRecord,
    engine::{
        Failure,
        reconciler::{Freshness, NodeReconciler},
    },
    model::{Options, RampPoint, RowId, Stage, StepNo},
};

/// Moves each of the ramps that `next_share` picks, and reads the weights back.
pub(super) async fn move_on(
    reconciler: &NodeReconciler,
    step: StepNo,
    next_share: impl Fn(&RowId, &RampRecord) -> Option<u32>,
) -> Result<(), Failure> {
    let next = |(id, ramp): (&RowId, &RampRecord)| {
        Some((id.clone(), RampPoint { share: next_share(id, ramp)?, ..ramp.point }))
    };
    let points: std::collections::BTreeMap<_, _> =
        reconciler.member(|member| member.ramps.iter().filter_map(next).collect());
    if points.is_empty() {
        return Ok(());
    }
    reconciler.ramp(step, points);
    reconciler.settle(Freshness::Recent).await?.unpinned.map_or(Ok(()), |cause| Err(cause.into()))
}

pub(super) fn is_under_way(reconciler: &NodeReconciler, step: StepNo) -> bool {
    reconciler.member(|member| member.ramps.values().any(|ramp| ramp.step == step))
}

/// Takes the stage's ramps to their next share. Returns whether they are over.
pub async fn advance(reconciler: &NodeReconciler, stage: Stage, options: &Options) -> Result<bool, Failure> {
    let shares = || options.ramp.iter().flat_map(|ramp| ramp.shares.iter().copied());
    let next = |_: &RowId, ramp: &RampRecord| {
        (ramp.step == stage.step())
            .then(|| shares().find(|share| *share > ramp.point.share).unwrap_or(RampPoint::END))
    };
    move_on(reconciler, stage.step(), next).await?;
    if is_under_way(reconciler, stage.step()) {
        return Ok(false);
    }
    end_pause(reconciler, stage).await.map(|()| true)
}
