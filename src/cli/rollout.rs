//! The commands that roll waves: plan, confirm, run, and say how to go on.

use std::{cell::Cell, collections::BTreeSet, pin::pin, sync::Arc};

use futures::{FutureExt, future::FusedFuture};
use serde::Serialize;
use tokio_util::task::AbortOnDropHandle;

use super::{
    advice::advise,
    args::{Lock, Run, Select, StepArgs},
    exit::{Ending, Error, Exit},
    hold,
    wiring::{Nodes, Shell},
};
use crate::{
    engine::{self, Context, Request, StepRequest, roll::UnknownRun},
    events::GateState,
    inventory::Inventory,
    model::{AddressFilter, ChangeId, Options, Part, Period, RowFilter, StepKind, Weight},
    plan::Plan,
    view,
};

pub enum Patterns {
    Typed(Vec<String>, Vec<AddressFilter>),
    Resolved(String, RowFilter),
}

pub async fn step(
    shell: &Shell,
    kind: StepKind,
    patterns: Patterns,
    args: StepArgs,
    wait: Option<Period>,
    weight: Option<Weight>,
) -> Ending {
    if kind != StepKind::Ready && !args.run.ramp.is_empty() {
        return Err(
            Exit::Usage.because("--ramp is for servers that return: give it to ready, restore or roll")
        );
    }
    let cx = shell.wire(Nodes::Selected { dry_run: args.run.dry_run }).await?;
    let inventory = cx.inventory();
    let words = match patterns {
        Patterns::Typed(words, addresses) => super::inspect::resolve(&inventory, &words, &addresses)?,
        Patterns::Resolved(word, filter) => vec![(word, filter)],
    };
    let request = StepRequest {
        expires: args.expires,
        weight,
        ..StepRequest::new(kind, args.select.filter(&inventory)?, words, args.joining.reason)
    };
    let flags = |base| Options { wait, pause_config: args.pause_config, ..args.run.over(base) };
    roll(
        shell,
        &cx,
        args.joining.change.unwrap_or_else(ChangeId::adhoc),
        Request::Step(request.into()),
        &args.run,
        &flags,
    )
    .await
}

pub async fn resume(
    shell: &Shell,
    id: ChangeId,
    lock: &Lock,
    run: &Run,
    wait: Option<Period>,
    unknown: Option<UnknownRun>,
) -> Ending {
    let cx = shell.wire(Nodes::Recorded).await?;
    shell.take_over(&cx, &id, lock, run.dry_run).await?;
    let (change, flags) =
        (cx.find(&id).await?.change?, |base: Options| Options { wait: wait.or(base.wait), ..run.over(base) });
    match &change.roll {
        Some(progress) => super::roll::resume(shell, &cx, &id, progress, run, &flags, unknown).await,
        None if change.is_drill() && change.restoring.is_none() => {
            let pace = change.steps.last().map(|last| last.step.options.clone()).unwrap_or_default();
            let request = Request::Restore { reason: "the drill is over".into(), part: None };
            roll(shell, &cx, id, request, run, &|_| {
                run.over(Options { wait: None, cut_sessions: false, pause_config: false, ..pace.pace_only() })
            })
            .await
        }
        None => roll(shell, &cx, id, Request::Resume, run, &flags).await,
    }
}

pub async fn restore(
    shell: &Shell,
    id: ChangeId,
    reason: String,
    lock: &Lock,
    select: &Select,
    run: &Run,
) -> Ending {
    let cx = shell.wire(Nodes::Recorded).await?;
    let mut part = None;
    if !select.is_everything() {
        // The words are matched against the change's own nodes, whether or not they are still listed.
        let mut members = Inventory::clone(&cx.inventory());
        members.nodes = cx
            .find(&id)
            .await?
            .change?
            .members
            .iter()
            .map(|(name, member)| (name.clone(), member.node.clone()))
            .collect();
        part = Some(Part::Nodes(
            members.select(&select.filter(&members)?).into_iter().map(|node| node.name).collect(),
        ));
    }
    shell.take_over(&cx, &id, lock, run.dry_run).await?;
    roll(shell, &cx, id, Request::Restore { reason, part }, run, &|base| run.over(base)).await
}

pub async fn reapply(shell: &Shell, id: ChangeId, run: &Run) -> Ending {
    let cx = shell.wire(Nodes::Recorded).await?;
    roll(shell, &cx, id, Request::Reapply { nodes: BTreeSet::new() }, run, &|base| run.over(base)).await
}

#[derive(Serialize)]
#[serde(tag = "event", rename = "plan")]
struct PlanEvent<'a> {
    #[serde(flatten)]
    plan: &'a Plan,
}

async fn roll(
    shell: &Shell,
    cx: &Arc<Context>,
    id: ChangeId,
    request: Request,
    run: &Run,
    flags: &dyn Fn(Options) -> Options,
) -> Ending {
    if run.holding.length.is_some() && !run.watch {
        return Err(Exit::Usage.because("--for is how long to --watch; give both"));
    }
    let _metrics = begin(shell, cx, run).await?;
    let prepared = engine::prepare(cx, &id, request, flags).await?;
    let (plan, was_watched) = (prepared.plan.clone(), prepared.was_watched);
    show(shell, &plan, run.dry_run)?;
    if run.dry_run {
        return Ok(Exit::Done);
    }
    shell.confirm(&view::plan::headline(&plan), "nodes", plan.nodes.len()).await?;

    shell.open_screen(cx, false).await;
    let summary = following_inventory(cx, engine::execute(cx, prepared)).await?;
    let exit = Exit::from(summary.outcome);
    if summary.turns_back {
        turn_back(cx, &plan).await;
    }
    if run.watch && !cx.stop.is_cancelled() {
        if exit != Exit::Done && !summary.turns_back {
            cx.sink.alarm(
                None,
                format!("the rollout is INCOMPLETE; holding what it reached. `resume {id}` goes on"),
            );
        }
        // What the watch finds last decides, since another terminal may have finished the rollout.
        let watch = hold::keep(shell, cx, Some(&id), false, run.holding.length, exit);
        let gated = plan.stages.last().filter(|_| exit == Exit::Done);
        let turned_back = Cell::new(summary.turns_back);
        let gates = async {
            if let (Ok(Ok(change)), Some(stage)) = (cx.find(&id).await.map(|known| known.change), gated) {
                engine::keep_checking(cx, &change, &stage.options).await;
                turned_back.set(true);
                turn_back(cx, &plan).await;
            }
        };
        let (mut watch, mut gates) = (pin!(watch), pin!(gates.fuse()));
        let ending = loop {
            tokio::select! { biased; ending = &mut watch => break ending, () = &mut gates => {} }
        };
        // The watch ends as soon as nothing is held, which is before the way back has been judged.
        if turned_back.get() && !gates.is_terminated() {
            gates.await;
        }
        let gate_fails = shell
            .console
            .board()
            .is_some_and(|board| matches!(crate::latest::lock(board).run.gate, GateState::Failing(_)));
        return ending.map(|exit| {
            if exit == Exit::Done && (turned_back.get() || (gate_fails && gated.is_some())) {
                Exit::Incomplete
            } else {
                exit
            }
        });
    }
    Ok(finish(shell, cx, &id, exit, was_watched).await)
}

async fn turn_back(cx: &Arc<Context>, plan: &Plan) {
    if let Err(refusal) = engine::way_back::turn_back(cx, plan).await {
        cx.sink.alarm(None, format!("NOT turned back: {refusal}"));
    }
}

/// What every run does first. The metrics are served for as long as the handle is kept.
pub async fn begin(
    shell: &Shell,
    cx: &Arc<Context>,
    run: &Run,
) -> Result<Option<AbortOnDropHandle<()>>, Error> {
    shell.warn_of_local_changes(&cx.inventory()).await?;
    hold::serve_metrics(shell, run.holding.metrics.filter(|_| !run.dry_run)).await
}

/// Prints the plan, or fails with what the guards say.
pub fn show(shell: &Shell, plan: &Plan, dry_run: bool) -> Result<(), Error> {
    let (console, full) = (&shell.console, shell.global.full);
    if plan.refusals.is_empty() || console.json || dry_run {
        console.answer(&PlanEvent { plan }, || view::plan::render(plan, full));
    }
    if !plan.refusals.is_empty() {
        return Err(Exit::Refused.because(view::plan::refusals(plan, full)));
    }
    if console.json && !shell.global.yes && !dry_run {
        console.remark(&view::plan::render(plan, full));
    }
    Ok(())
}

pub async fn following_inventory<T>(cx: &Context, work: impl Future<Output = T>) -> T {
    tokio::select! { biased; done = work => done, never = cx.follow_inventory() => match never {} }
}

/// Gives the terminal back, and says how to go on.
pub async fn finish(shell: &Shell, cx: &Context, id: &ChangeId, exit: Exit, was_watched: bool) -> Exit {
    shell.console.close_screen().await;
    let exit = shell.signals.received().filter(|_| exit == Exit::Interrupted).unwrap_or(exit);
    advise(shell, cx, id, exit, was_watched).await;
    exit
}
