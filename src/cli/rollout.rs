//! The commands that roll waves: plan, confirm, run, and say how to go on.

use std::{collections::BTreeSet, sync::Arc};

use serde::Serialize;

use super::{
    advice::advise,
    args::{Lock, Run, Select, StepArgs},
    console::json_line,
    exit::{Ending, Exit},
    hold,
    wiring::{Nodes, Shell},
};
use crate::{
    engine::{self, Context, Request, StepRequest},
    inventory::Inventory,
    model::{AddressFilter, ChangeId, Options, Part, Period, RowFilter, StepKind},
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
) -> Ending {
    let cx = shell.wire(Nodes::Selected { dry_run: args.run.dry_run }).await?;
    let inventory = cx.inventory();
    let words = match patterns {
        Patterns::Typed(words, addresses) => super::inspect::resolve(&inventory, &words, &addresses)?,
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

pub async fn resume(shell: &Shell, id: ChangeId, lock: &Lock, run: &Run, wait: Option<Period>) -> Ending {
    let cx = shell.wire(Nodes::Recorded).await?;
    shell.take_over(&cx, &id, lock, run.dry_run).await?;
    roll(shell, &cx, id, Request::Resume, run, &|base: Options| Options {
        wait: wait.or(base.wait),
        ..run.over(base)
    })
    .await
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
            console.answer(&PlanEvent { plan }, || view::plan::render(plan, shell.global.full));
        }
        return Err(Exit::Refused.because(view::plan::refusals(plan, shell.global.full)));
    }
    console.out(if console.json {
        json_line(&PlanEvent { plan })
    } else {
        view::plan::render(plan, shell.global.full)
    });
    if run.dry_run {
        return Ok(Exit::Done);
    }
    if console.json && !shell.global.yes {
        console.remark(&view::plan::render(plan, shell.global.full));
    }
    shell.confirm(&view::plan::headline(plan), "nodes", plan.nodes.len()).await?;
    let was_watched = prepared.was_watched;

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
    advise(shell, cx, &id, exit, was_watched).await;
    Ok(exit)
}
