//! What a wave does on one node. It only says what is desired, and when; the reconciler acts.

mod claim;
mod entries;
mod follow_up;
mod new_rows;
pub mod ramp;
mod rows;

pub use follow_up::{confirm_stop, follow_up};
pub use rows::await_idleness;

use std::collections::BTreeMap;

use super::{Failure, pauses::NeededPause, prepare, reconciler::NodeReconciler};
use crate::model::Guard;
use crate::{
    change::Member,
    decide::goal::{ConfigPaused, ConfigResumed, Obstacle, SafeToReboot, Serving, Stopped},
    model::{Milestone, Options, Stage, StepKind, StepNo},
};

/// What lets a node be worked on now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    /// Its wave has passed the gates.
    Wave,
    /// The plan found nothing to move on it.
    Idle,
}

pub struct StageWork<'a> {
    pub stage: Stage,
    pub options: &'a Options,
    pub turn: Turn,
    /// Another change was open when this one's claims were checked.
    pub has_rivals: bool,
}

pub enum StageEnd {
    Done {
        changed: usize,
    },
    /// Its servers are back at a share of their weight.
    Ramping {
        changed: usize,
    },
    /// It has something to move after all.
    NeedsWave,
}

pub async fn apply_stage(reconciler: &NodeReconciler, work: &StageWork<'_>) -> Result<StageEnd, Failure> {
    let (session, step) = (&reconciler.session, work.stage.step());
    let kind = session.ledger.read(|change| change.step(step).step.kind);
    let end = match (work.stage, kind) {
        (stage, StepKind::Shutdown) => {
            let _turn = reconciler.in_transit.lock().await;
            match stage {
                Stage::Do(_) => shut_down(reconciler, step, work.options).await?,
                Stage::Undo(_) => bring_back(reconciler, step, work.options).await?,
            }
            StageEnd::Done { changed: 0 }
        }
        // Its rows are held already, and are checked when it runs again.
        (Stage::Do(_), _) if reconciler.member(Member::is_stopped) => StageEnd::Done { changed: 0 },
        (_, StepKind::Entry) => Box::pin(entries::move_entries(reconciler, work)).await?,
        (_, StepKind::Drain | StepKind::Maint | StepKind::Ready | StepKind::Weight) => {
            rows::move_rows(reconciler, work, kind).await?
        }
    };
    if matches!(end, StageEnd::Done { .. }) {
        end_pause(reconciler, work.stage).await?;
    }
    Ok(end)
}

/// Resumes config management, if the pause ends with this stage.
async fn end_pause(reconciler: &NodeReconciler, stage: Stage) -> Result<(), Failure> {
    let (session, step) = (&reconciler.session, stage.step());
    let lets_go = session.ledger.read(|change| {
        matches!(change.step(step).step.kind, StepKind::Ready | StepKind::Weight | StepKind::Entry)
    });
    let ends_the_pause = reconciler.member(|member| match stage {
        Stage::Undo(_) => member.config_paused == Some(step),
        // Nobody restores adhoc, so its pause ends with its last hold on the node.
        Stage::Do(_) => lets_go && session.key.id.is_adhoc() && !member.holds(),
    });
    if ends_the_pause {
        reconciler.pursue(step, ConfigResumed::default()).await?;
    }
    Ok(())
}

/// Pauses config management again, if somebody has lifted a pause that the change needs.
pub async fn renew_pause(reconciler: &NodeReconciler, pause: &NeededPause) -> Result<(), Failure> {
    match reconciler.unless_halted(pause.problem(&reconciler.session.cx)).await? {
        Ok(None) => Ok(()),
        _ => reconciler.pursue(pause.step, ConfigPaused::default()).await,
    }
}

/// A reboot puts a node back in rotation, so one that has not the worker that was found idle leaves again.
/// Returns whether it had to.
pub async fn make_sure_it_is_out(reconciler: &NodeReconciler) -> Result<bool, Failure> {
    let now = reconciler.observe().await?.snapshot().map(|snapshot| snapshot.worker);
    let again = reconciler.session.ledger.read(|change| {
        let outage = change.members[reconciler.name()].outage.as_ref()?;
        let is_the_same = now.is_some() && outage.stop.as_ref().is_some_and(|stop| stop.worker == now);
        (!is_the_same).then(|| (outage.step, change.step(outage.step).step.options.clone()))
    });
    let Some((step, options)) = again else { return Ok(false) };
    Box::pin(shut_down(reconciler, step, &options)).await.map(|()| true)
}

pub async fn make_it_safe_to_reboot(reconciler: &NodeReconciler) -> Result<(), Failure> {
    let Some(step) = reconciler.member(|member| Some(member.outage.as_ref()?.step)) else { return Ok(()) };
    reconciler
        .pursue(step, SafeToReboot::new(reconciler.session.allowed.get().contains(&Guard::RebootLeak)))
        .await
}

async fn shut_down(reconciler: &NodeReconciler, step: StepNo, options: &Options) -> Result<(), Failure> {
    let leaves_running = reconciler.session.ledger.read(|change| change.step(step).step.leaves_running());
    // People may have changed the node since the plan.
    if reconciler.member(|member| member.outage.is_none()) && !reconciler.session.allows(Guard::LosesState) {
        let (cx, node) = (&reconciler.session.cx, reconciler.node());
        let seen = BTreeMap::from([(node.name.clone(), reconciler.observe().await?)]);
        let lost = Box::pin(prepare::lost_by_restarts(cx, vec![node], &seen));
        reconciler.unless_halted(lost).await?.0.unless_allowed(&options.allow)?;
    }
    if options.pause_config || !leaves_running {
        reconciler.pursue(step, ConfigPaused::default()).await?;
    }
    reconciler
        .pursue(
            step,
            Stopped::new(options, &reconciler.session.cx.inventory().shutdown)
                .leaving_it_running(leaves_running),
        )
        .await
}

/// Starts HAProxy on a node that a hook keeps out of rotation.
pub async fn start_ahead(reconciler: &NodeReconciler, step: StepNo) -> Result<(), Failure> {
    let _turn = reconciler.in_transit.lock().await;
    let is_out = |member: &Member| {
        member.is_stopped() && member.outage.as_ref().is_some_and(|it| it.by_hook && it.step == step)
    };
    if !reconciler.member(is_out) {
        return Ok(());
    }
    reconciler.await_earlier_commands().await?;
    reconciler.pursue(step, Serving::only_started()).await
}

async fn bring_back(reconciler: &NodeReconciler, step: StepNo, options: &Options) -> Result<(), Failure> {
    let serving = || {
        Serving::new(reconciler.session.check_timeout.get())
            .even_if_empty(options.allow.contains(&Guard::EmptyBackend))
    };
    // A roll's command may have outlived its run.
    reconciler.await_earlier_commands().await?;
    match reconciler.pursue(step, serving()).await {
        // Some listeners cannot be enabled again, and only a new process has them open.
        Err(Failure::Goal(Obstacle::CannotReopen(frontends))) => {
            reconciler.record(step, Milestone::CannotReopen { frontends });
            reconciler
                .pursue(
                    step,
                    Stopped::new(
                        &Options { in_rotation: false, ..options.clone() },
                        &reconciler.session.cx.inventory().shutdown,
                    ),
                )
                .await?;
            reconciler.pursue(step, serving()).await
        }
        result => result,
    }
}
