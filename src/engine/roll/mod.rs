//! A roll, batch by batch. Out and back are a step and a restore like any other; only the command
//! in between is its own.

mod command;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{Context, Prepared, Refusal, Request, StepRequest, execute, prepare, way_back};
use crate::{
    change::RollProgress,
    decide::roll::{self, Next},
    events::RunNews,
    model::{Admin, ChangeId, NodeName, Options, Outcome, Roll, RollKind, RowId, text},
    plan::guards::Objection,
};

pub use command::{UnknownRun, unknown_runs};

/// Rows that other changes have taken out and confirmed. A roll passes over them, and they stay out.
async fn out_already(cx: &Context, id: &ChangeId) -> Result<BTreeMap<NodeName, BTreeSet<RowId>>, Refusal> {
    let mut out = BTreeMap::<_, BTreeSet<_>>::new();
    for other in cx
        .catalog
        .others(&cx.key(id))
        .await?
        .all()?
        .iter()
        .filter(|other| other.restore_options().is_none() && other.roll.is_none())
    {
        for (node, member) in &other.members {
            let held = member.rows.iter().filter(|(_, record)| record.is_held() && record.from.is_none());
            out.entry(node.clone()).or_default().extend(held.map(|(row, _)| row.clone()));
        }
    }
    Ok(out)
}

/// Plans the step that takes the current batch out.
async fn plan_out(
    cx: &Context,
    id: &ChangeId,
    progress: &RollProgress,
    options: &Options,
    begins: bool,
) -> Result<Prepared, Refusal> {
    let (kind, select, rows) = roll::step_out(progress);
    let (mut spared, mut words) = (BTreeMap::new(), Vec::new());
    if progress.roll.kind == RollKind::Machines {
        spared = out_already(cx, id).await?;
        let nodes = cx.inventory().select(&select);
        let observations = cx
            .fleet
            .survey(&Vec::from_iter(nodes.into_iter().filter(|node| spared.contains_key(&node.name))))
            .await;
        spared.retain(|node, held| {
            let seen = |id: &RowId| observations.get(node)?.snapshot()?.rows.get(id);
            held.retain(|id| {
                seen(id).is_some_and(|row| {
                    rows.matches(id, row.address()) && row.bits.effective() != Admin::Ready
                })
            });
            !held.is_empty()
        });
        // Each machine has to be found, or its command would run while it serves under another name.
        words.extend(
            progress
                .batch()
                .iter()
                .zip(rows.0)
                .map(|(target, pattern)| (target.to_string(), crate::model::RowFilter(vec![pattern]))),
        );
    }
    let request = StepRequest {
        spared,
        roll: begins.then(|| progress.roll.clone().into()),
        ..StepRequest::new(kind, select, words, progress.roll.reason.clone())
    };
    prepare(cx, id, Request::Step(request.into()), &|_| roll::options_out(progress, options)).await
}

/// Plans a new roll's first batch.
pub async fn plan(cx: &Context, id: &ChangeId, roll: &Roll) -> Result<Prepared, Refusal> {
    plan_out(cx, id, &RollProgress::new(roll.clone()), &roll.options, true).await
}

/// Goes on until the roll is over or something stops it. `flags` lays the command line over the
/// roll's options, and `just_out` says that this process has just taken the batch out.
pub async fn go_on(
    cx: &Arc<Context>,
    id: &ChangeId,
    flags: &dyn Fn(Options) -> Options,
    unknown: Option<UnknownRun>,
    mut just_out: bool,
) -> Result<Outcome, Refusal> {
    let mut rested = true;
    loop {
        let change = cx.find(id).await?.change?;
        // Somebody has restored or released it.
        let Some(progress) = &change.roll else { return Ok(Outcome::Incomplete) };
        let (options, next) = (flags(progress.roll.options.clone()), roll::next(&change));
        cx.sink.run(RunNews::Batches(progress.done, progress.roll.batches.len()));
        if cx.stop.is_cancelled() {
            return Ok(Outcome::Interrupted);
        }
        let returning = change.restore_options().is_some() || next == Next::BringBack;
        let within = |_| {
            if returning {
                roll::options_back(progress, &options)
            } else {
                roll::options_out(progress, &options)
            }
        };
        let prepared = match next {
            Next::TakeOut if !std::mem::replace(&mut rested, true) && !options.interval.0.is_zero() => {
                cx.sink.progress(None, format!("next batch in {}", options.interval));
                cx.stop.run_until_cancelled(tokio::time::sleep(options.interval.0)).await;
                continue;
            }
            Next::TakeOut => {
                let batch = text::some_of(progress.batch(), 6);
                cx.sink.progress(
                    None,
                    format!("batch {} of {}: {batch}", progress.done + 1, progress.roll.batches.len()),
                );
                plan_out(cx, id, progress, &options, false).await?
            }
            // A machine's command runs only on a verdict that has just shown it out.
            Next::Run if just_out || progress.roll.kind != RollKind::Machines => {
                match command::run_batch(cx, id, progress.done, unknown).await? {
                    Outcome::Done => continue,
                    stopped => return Ok(stopped),
                }
            }
            Next::Run | Next::Finish | Next::Nothing => prepare(cx, id, Request::Resume, &within).await?,
            Next::BringBack => {
                prepare(cx, id, Request::Restore { reason: String::new(), part: None }, &within).await?
            }
        };
        if !prepared.plan.refusals.is_empty() {
            return Err(Objection(prepared.plan.refusals).into());
        }
        let plan = prepared.plan.clone();
        let summary = execute(cx, prepared).await?;
        if summary.turns_back {
            way_back::turn_back(cx, &plan).await?;
        }
        let was_last = returning && progress.done + 1 >= progress.roll.batches.len();
        if summary.outcome != Outcome::Done || was_last {
            return Ok(summary.outcome);
        }
        (just_out, rested) = (!returning, !returning);
    }
}
