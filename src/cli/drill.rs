//! `drill`: out, the gates for a time, and back whatever happens.

use super::{
    args::Rows,
    exit::{Ending, Exit},
    inspect, roll, rollout,
    wiring::{Nodes, Shell},
};
use crate::{
    engine::{self, Request, StepRequest},
    journal::Key,
    model::{Options, Outcome, Period, Purpose, StepKind, text},
    view::{self, drill::Drill},
};

pub async fn run(shell: &Shell, rows: Rows, drain: Option<Period>) -> Ending {
    let (args, run) = (&rows.step, &rows.step.run);
    if run.watch || run.soak.is_some() || run.on_gate_failure.is_some() || !run.ramp.is_empty() {
        return Err(Exit::Usage.because(
            "a drill always comes back, so it takes no --watch, --soak, --ramp or --on-gate-failure",
        ));
    }
    let cx = shell.wire(Nodes::Selected { dry_run: run.dry_run }).await?;
    let (inventory, id, length) = (
        cx.inventory(),
        roll::own_change(&cx, &args.joining, "drill")?,
        run.holding.length.unwrap_or(Period::secs(0)),
    );
    let words = inspect::resolve(&inventory, &rows.patterns, &rows.addresses.at)?;
    let request = StepRequest {
        expires: args.expires,
        ..StepRequest::new(
            StepKind::Maint,
            args.select.filter(&inventory)?,
            words,
            args.joining.reason.clone(),
        )
    };
    let flags = |base| {
        let given = run.over(base);
        Options {
            wait: drain,
            pause_config: args.pause_config,
            soak: Some(length),
            back_after: run.gate_timeout.or(Some(Period::secs(0))),
            // A gate that cannot be evaluated must not keep the zone out for longer than was asked.
            gate_timeout: given.gate_timeout.min(length),
            purpose: Some(Purpose::Drill),
            ..given
        }
    };
    let _metrics = rollout::begin(shell, &cx, run).await?;
    let prepared = engine::prepare(&cx, &id, Request::Step(request.into()), &flags).await?;
    rollout::show(shell, &prepared.plan, run.dry_run)?;
    if run.dry_run {
        return Ok(Exit::Done);
    }
    shell
        .confirm(
            &format!("A drill of {length}. {}", view::plan::headline(&prepared.plan)),
            "nodes",
            prepared.plan.nodes.len(),
        )
        .await?;
    shell.open_screen(&cx, false).await;
    let out = rollout::following_inventory(&cx, engine::execute(&cx, prepared)).await?.outcome;

    let cx = shell.wire_again(&cx)?;
    let back = engine::way_back::end_drill(&cx, &id).await;
    if let Err(refusal) = &back {
        cx.sink.alarm(None, format!("NOT back: {refusal}"));
    }
    let exit = match (out, back.map(|summary| summary.outcome)) {
        (Outcome::Done, Ok(back)) => back.into(),
        _ => Exit::Incomplete,
    };
    shell.console.close_screen().await;
    let replay = cx.catalog.replay(&Key { fleet: inventory.name.clone(), id: id.clone() }).await;
    if let Some(drill) = replay.ok().and_then(|replay| Drill::of(&replay.records)) {
        shell.console.answer(&drill, || text::clean(&format!("the drill {drill}")) + "\n");
    }
    Ok(rollout::finish(shell, &cx, &id, exit, false).await)
}
