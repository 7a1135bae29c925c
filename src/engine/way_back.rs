//! Runs that nobody is asked about: the undoing of a run whose gate has failed, and a drill's return.

use std::{collections::BTreeSet, sync::Arc};

use super::{Context, Refusal, Request, execute, prepare};
use crate::{
    model::{ChangeId, Options, Part, Purpose, Stage, Summary},
    plan::{Plan, guards::Objection},
};

/// Plans and carries out a request that follows from one that was confirmed.
pub async fn carry_on(
    cx: &Arc<Context>,
    id: &ChangeId,
    request: Request,
    flags: &dyn Fn(Options) -> Options,
) -> Result<Summary, Refusal> {
    let prepared = prepare(cx, id, request, flags).await?;
    if !prepared.plan.refusals.is_empty() {
        return Err(Objection(prepared.plan.refusals).into());
    }
    execute(cx, prepared).await
}

/// Undoes what the run of `plan` did: a rollout restores, and a restore goes back out.
pub async fn turn_back(cx: &Arc<Context>, plan: &Plan) -> Result<Summary, Refusal> {
    let change = cx.find(&plan.change).await?.change?;
    let pace = plan
        .stages
        .last()
        .map(|stage| &stage.options)
        .or(change.restore_options())
        .cloned()
        .unwrap_or_default();
    let request = match (&change.part, &change.restoring) {
        (Some((Part::Nodes(nodes), _)), _) => Request::Reapply { nodes: nodes.clone() },
        (None, Some(_)) => Request::Reapply { nodes: BTreeSet::new() },
        _ => {
            let steps =
                plan.stages.iter().filter(|it| matches!(it.stage, Stage::Do(_))).map(|it| it.stage.step());
            Request::Restore { reason: "a gate failed".into(), part: Some(Part::Steps(steps.collect())) }
        }
    };
    cx.sink.alarm(None, format!("turning back: what this run did to {} is being undone", plan.change));
    let flags = |base: Options| Options {
        wave: pace.wave.clone(),
        interval: pace.interval,
        rate: pace.rate,
        parallel_zones: pace.parallel_zones,
        max_failures: change.members.len(),
        allow: &base.allow | &pace.allow,
        wait: None,
        cut_sessions: false,
        ..base
    };
    carry_on(cx, &plan.change, request, &flags).await
}

/// Ends a drill, at the pace at which it went out and with no gate of the operator's.
pub async fn end_drill(cx: &Arc<Context>, id: &ChangeId) -> Result<Summary, Refusal> {
    let change = cx.find(id).await?.change?;
    let out = change.steps.last().map(|last| last.step.options.pace_only()).unwrap_or_default();
    let back = Options {
        wait: None,
        cut_sessions: false,
        pause_config: false,
        max_failures: change.members.len(),
        purpose: Some(Purpose::Drill),
        ..out
    };
    carry_on(cx, id, Request::Restore { reason: "the drill is over".into(), part: None }, &|_| back.clone())
        .await
}
