//! The commands that roll waves: plan, confirm, run, and say how to go on.

use std::sync::Arc;

use serde::Serialize;

use super::{
    args::{Run, StepArgs},
    console::json_line,
    exit::{Ending, Exit},
    hold,
    wiring::{Nodes, Shell},
};
use crate::{
    change::Phase,
    engine::{self, Context, Request, StepRequest},
    model::{ChangeId, Options, Period, RowFilter, StepKind},
    plan::Plan,
    view,
};

pub enum Patterns {
    Typed(Vec<String>),
    Resolved(String, RowFilter),
}

pub async fn step(
    shell: &Shell,
    kind: StepKind,
    patterns: Patterns,
    args: StepArgs,
    wait: Option<Period>,
) -> Ending {
    let cx = shell.wire(Nodes::Selected { dry_run: args.run.dry_run }).await?;
    let inventory = cx.inventory();
    let words = match patterns {
        Patterns::Typed(words) => super::inspect::resolve(&inventory, &words)?,
        Patterns::Resolved(word, filter) => vec![(word, filter)],
    };
    let request = StepRequest {
        kind,
        select: args.select.filter(&inventory)?,
        words,
        reason: args.joining.reason,
        expires: args.expires,
    };
    let flags = |base| Options { wait, pause_config: args.pause_config, ..args.run.over(base) };
    roll(
        shell,
        &cx,
        args.joining.change.unwrap_or_else(ChangeId::adhoc),
        Request::Step(request),
        &args.run,
        &flags,
    )
    .await
}

/// `resume` and `restore`.
pub async fn go_on(shell: &Shell, id: ChangeId, request: Request, run: &Run, wait: Option<Period>) -> Ending {
    let cx = shell.wire(Nodes::Recorded).await?;
    roll(shell, &cx, id, request, run, &|base: Options| Options {
        wait: wait.or(base.wait),
        ..run.over(base)
    })
    .await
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
    let console = &shell.console;
    if run.holding.length.is_some() && !run.watch {
        return Err(Exit::Usage.because("--for is how long to --watch; give both"));
    }
    shell.warn_of_local_changes(&cx.inventory()).await?;
    let _metrics = hold::serve_metrics(cx, run.holding.metrics.filter(|_| !run.dry_run)).await?;
    let prepared = engine::prepare(cx, &id, request, flags).await?;
    let plan = &prepared.plan;
    if !plan.refusals.is_empty() {
        if console.json || run.dry_run {
            console.answer(&PlanEvent { plan }, || view::plan::render(plan));
        }
        return Err(Exit::Refused.because(view::plan::refusals(plan)));
    }
    console.out(if console.json { json_line(&PlanEvent { plan }) } else { view::plan::render(plan) });
    if run.dry_run {
        return Ok(Exit::Done);
    }
    if console.json && !shell.global.yes {
        console.remark(&view::plan::render(plan));
    }
    shell.confirm("the number of nodes", &plan.nodes.len().to_string()).await?;

    shell.open_screen(cx, false).await;
    let summary = tokio::select! {
        biased;
        summary = engine::execute(cx, prepared) => summary?,
        never = cx.follow_inventory() => match never {},
    };
    let mut exit = Exit::from(summary.outcome);
    if run.watch && !cx.stop.is_cancelled() {
        if exit != Exit::Done {
            cx.sink.alarm(
                None,
                format!("the rollout is INCOMPLETE; holding what it reached. `resume {id}` goes on"),
            );
        }
        // What the watch finds last decides, since another terminal may have finished the rollout.
        return hold::keep(shell, cx, Some(&id), false, run.holding.length, exit).await;
    }
    console.close_screen().await;
    if let (Exit::Interrupted, Some(signal)) = (exit, shell.signals.received()) {
        exit = signal;
    }
    advise(shell, cx, &id, exit).await;
    Ok(exit)
}

/// Says what is left open, and the ways on and back.
pub async fn advise(shell: &Shell, cx: &Arc<Context>, id: &ChangeId, exit: Exit) {
    let known = cx.find(id).await.ok();
    let watched = known.as_ref().is_some_and(|known| known.listing.holder.is_some());
    let phase = known.and_then(|known| known.change.ok()).map(|change| change.phase());
    let hafleet = shell.invocation();
    let (go_on, go_back) =
        (format!("  to go on:    {hafleet} resume {id}"), format!("  to go back:  {hafleet} restore {id}"));
    let watch = format!("  to hold:     {hafleet} watch {id}");
    let lines = match phase {
        Some(Phase::Restored | Phase::Released | Phase::Idle) => return,
        Some(Phase::Restoring) => {
            vec![go_on, watch, format!("  to go out again: repeat the step with --change {id}")]
        }
        Some(Phase::Holding) if exit != Exit::Incomplete => vec![watch, go_back],
        _ => vec![go_on, go_back, watch],
    };
    let attended = if watched {
        "A watcher has it."
    } else {
        "Unless a watcher is standing by, its holds are no longer being repaired."
    };
    shell.console.remark(&format!("{id} is open. {attended}\n{}", lines.join("\n")));
}
