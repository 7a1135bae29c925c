//! The commands that change the fleet: make the program, show its plan, confirm, play it.

use std::sync::Arc;

use serde::Serialize;
use serde_json::json;

use super::{
    advice::advise,
    args::{EvacuateArgs, RestoreArgs, ResumeArgs, Rows, Run, StepArgs},
    exit::{Ending, Error, Exit},
    hold, inspect, roll, runbook,
    wiring::{Nodes, Shell},
};
use crate::{
    engine::{self, Context, Current, Played},
    inventory::Inventory,
    journal::Key,
    model::{
        AddressFilter, Ask, Batch, ChangeId, Options, Outcome, Part, Period, Ramp, Roll, RowFilter, StepKind,
        TrafficShare, Weight, Words, text,
    },
    plan::Plan,
    program::{self, Program},
    view::{self, drill::Drill},
};

pub enum Patterns {
    Typed(Vec<String>, Vec<AddressFilter>),
    Resolved(String, RowFilter),
}

/// Without its deadline, which counts from the time at which it is carried out.
pub fn ask(
    inventory: &Inventory,
    kind: StepKind,
    patterns: Patterns,
    args: &StepArgs,
    wait: Option<Period>,
) -> Result<(Ask, Words), Error> {
    if kind != StepKind::Ready && !args.run.ramp.is_empty() {
        return Err(
            Exit::Usage.because("--ramp is for servers that return: give it to ready, restore or roll")
        );
    }
    let words = match patterns {
        Patterns::Typed(words, addresses) => inspect::resolve(inventory, &words, &addresses)?,
        Patterns::Resolved(word, filter) => vec![(word, filter)],
    };
    let rows = RowFilter::joined(words.iter().map(|(_, filter)| filter));
    let options = Options { wait, pause_config: args.pause_config, ..args.run.over(Options::default()) };
    Ok((Ask::new(kind, args.select.filter(inventory)?, rows, options, args.joining.reason.clone()), words))
}

pub fn deadline(cx: &Context, args: &StepArgs) -> Option<jiff::Timestamp> {
    args.expires.map(|after| cx.clock.now() + after.0)
}

pub async fn step(
    shell: &Shell,
    kind: StepKind,
    patterns: Patterns,
    args: StepArgs,
    wait: Option<Period>,
    weight: Option<Weight>,
) -> Ending {
    let cx = shell.wire(Nodes::Selected { dry_run: args.run.dry_run }).await?;
    let (ask, words) = ask(&cx.inventory(), kind, patterns, &args, wait)?;
    let expires = deadline(&cx, &args);
    let current = cx.current_or_new(&args.joining.change.unwrap_or_else(ChangeId::adhoc)).await?;
    let program = program::step(&current.change, Ask { weight, expires, ..ask }, words)?;
    carry_out(shell, &cx, current, program, &args.run, Heading::Plan).await
}

pub async fn shift(
    shell: &Shell,
    shares: &[TrafficShare],
    Rows { patterns, addresses, step: args }: Rows,
) -> Ending {
    let cx = shell.wire(Nodes::Selected { dry_run: args.run.dry_run }).await?;
    let (ask, words) =
        ask(&cx.inventory(), StepKind::Weight, Patterns::Typed(patterns, addresses.at), &args, None)?;
    let (ask, apart) =
        (Ask { expires: deadline(&cx, &args), ..ask }, args.run.ramp_interval.unwrap_or(Ramp::INTERVAL));
    let current = cx.current_or_new(&args.joining.change.unwrap_or_else(ChangeId::adhoc)).await?;
    let program = program::shift(&current.change, ask, words, shares, apart)?;
    carry_out(shell, &cx, current, program, &args.run, Heading::Plan).await
}

pub async fn evacuate(shell: &Shell, args: EvacuateArgs) -> Ending {
    let EvacuateArgs { patterns, addresses, joining, expires, allow, dry_run, watch, select, holding } = args;
    let run = Run { dry_run, watch, holding, ..Run::default() };
    let args = StepArgs { joining, expires, select, run, pause_config: false };
    let cx = shell.wire(Nodes::Selected { dry_run }).await?;
    let (ask, words) =
        ask(&cx.inventory(), StepKind::Maint, Patterns::Typed(patterns, addresses.at), &args, None)?;
    let ask = Ask {
        options: Options::of_an_evacuation(allow.into_iter().collect()),
        expires: deadline(&cx, &args),
        ..ask
    };
    let current = roll::own_change(&cx, args.joining.change.as_ref(), "evacuate").await?;
    let program = program::evacuate::new(&current.change, ask, words)?;
    carry_out(shell, &cx, current, program, &args.run, Heading::Plan).await
}

pub async fn drill(
    shell: &Shell,
    Rows { patterns, addresses, step: args }: Rows,
    drain: Option<Period>,
) -> Ending {
    let run = &args.run;
    if run.watch || run.soak.is_some() || run.on_gate_failure.is_some() || !run.ramp.is_empty() {
        return Err(Exit::Usage.because(
            "a drill always restores its rows, so it takes no --watch, --soak, --ramp or --on-gate-failure",
        ));
    }
    let cx = shell.wire(Nodes::Selected { dry_run: run.dry_run }).await?;
    let (ask, words) =
        ask(&cx.inventory(), StepKind::Maint, Patterns::Typed(patterns, addresses.at), &args, drain)?;
    let (current, length) = (
        roll::own_change(&cx, args.joining.change.as_ref(), "drill").await?,
        run.holding.length.unwrap_or(Period::secs(0)),
    );
    let program = program::drill::new(
        &current.change,
        Ask { expires: deadline(&cx, &args), ..ask },
        words,
        length,
        run.gate_timeout,
    )?;
    carry_out(shell, &cx, current, program, run, Heading::Drill(length)).await
}

pub async fn resume(shell: &Shell, args: &ResumeArgs) -> Ending {
    let ResumeArgs { id, wait, unknown_run, confirm, folder, lock, run } = args;
    let cx = shell.wire(Nodes::Recorded).await?;
    shell.take_over(&cx, id, lock, run.dry_run).await?;
    let current = cx.current(id).await?;
    runbook::take_up(shell, &cx, &current.change, confirm.as_ref(), folder)?;
    let flags = |base: Options| Options { wait: wait.or(base.wait), ..run.over(base) };
    let mut program = match engine::step_in_hand(&cx, &current.change, &flags, confirm.as_ref()).await? {
        Some(step) => step,
        None => program::resume::resume(&current.change, &flags)?,
    };
    let heading = roll::say_where(shell, &current.change);
    if !run.dry_run {
        roll::settle_unknown_runs(shell, &cx, &current.change, *unknown_run, false, &mut program).await?;
    }
    carry_out(shell, &cx, current, program, run, heading).await
}

pub async fn restore(shell: &Shell, args: &RestoreArgs) -> Ending {
    let RestoreArgs { id, reason, unknown_run, no_undo, folder, lock, select, run } = args;
    let cx = shell.wire(Nodes::Recorded).await?;
    let mut part = None;
    if !select.is_everything() {
        // The words are matched against the change's own nodes, whether or not they are still listed.
        let (listed, mut members) = (cx.inventory(), Inventory::clone(&cx.inventory()));
        members.nodes = cx
            .find(id)
            .await?
            .change?
            .members
            .iter()
            .map(|(name, member)| (name.clone(), listed.nodes.get(name).unwrap_or(&member.node).clone()))
            .collect();
        part = Some(Part::Nodes(
            members.select(&select.filter(&members)?).into_iter().map(|node| node.name).collect(),
        ));
    }
    shell.take_over(&cx, id, lock, run.dry_run).await?;
    let (current, flags) = (cx.current(id).await?, |base| run.over(base));
    let (mut program, heading) = match program::roll::undo_and_give_up(&current.change, &flags)
        .filter(|_| part.is_none() && !no_undo)
    {
        Some(undo) => {
            current.change.runbook.iter().try_for_each(|it| runbook::enter(&cx, &it.runbook, folder))?;
            let heading = roll::say_what_is_undone(shell, &undo);
            (undo, heading)
        }
        None => (program::back::restore(&current.change, part, reason, &flags)?, Heading::Plan),
    };
    if !run.dry_run {
        roll::settle_unknown_runs(shell, &cx, &current.change, *unknown_run, true, &mut program).await?;
    }
    carry_out(shell, &cx, current, program, run, heading).await
}

pub async fn reapply(shell: &Shell, id: ChangeId, run: &Run) -> Ending {
    let cx = shell.wire(Nodes::Recorded).await?;
    let current = cx.current(&id).await?;
    let program = program::back::reapply(&current.change, &|base| run.over(base))?;
    carry_out(shell, &cx, current, program, run, Heading::Plan).await
}

/// What the operator is shown and asked, beyond the plan of the first move.
pub enum Heading {
    Plan,
    Drill(Period),
    /// Nothing, since a runbook's whole plan has been confirmed.
    Confirmed,
    /// The batches that are left, and the roll if it is new.
    Roll(Vec<Batch>, Option<Box<Roll>>),
}

#[derive(Serialize)]
#[serde(tag = "event", rename = "plan")]
struct PlanEvent<'a> {
    #[serde(flatten)]
    plan: &'a Plan,
}

pub async fn carry_out(
    shell: &Shell,
    cx: &Arc<Context>,
    current: Current,
    mut program: Program,
    run: &Run,
    heading: Heading,
) -> Ending {
    if run.watch {
        program = program.then_watch(run.holding.length);
    } else if run.holding.length.is_some() && !matches!(heading, Heading::Drill(_)) {
        return Err(Exit::Usage.because("--for is how long to --watch; give both"));
    }
    shell.warn_of_local_changes(&cx.inventory()).await?;
    let _metrics = hold::serve_metrics(shell, run.holding.metrics.filter(|_| !run.dry_run)).await?;
    let (id, was_watched) = (current.change.id.clone(), current.is_watched);
    let is_in_a_runbook = program.is_in_a_runbook;
    let planned = engine::plan(cx, current, program).await?;
    if let Heading::Roll(_, Some(roll)) = &heading {
        shell.console.answer(&json!({"event": "roll_plan", "change": id, "roll": roll}), || {
            view::plan::roll(roll, shell.global.full)
        });
    }
    if !matches!(heading, Heading::Confirmed) || !planned.plan().refusals.is_empty() {
        show(shell, planned.plan(), run.dry_run)?;
    }
    if run.dry_run {
        return Ok(Exit::Done);
    }
    confirm(shell, planned.plan(), &heading).await?;

    shell.open_screen(cx, false).await;
    shell.signals.set_in_a_roll((is_in_a_runbook || matches!(heading, Heading::Roll(..))) && !run.watch);
    let Played { outcome, watched } = engine::play(cx, planned).await?;
    if let Some(watched) = watched {
        // What the watch finds last decides, since another terminal may have finished the rollout.
        let exit = hold::conclude(shell, cx, watched, outcome.into()).await?;
        let is_over =
            || async { cx.find(&id).await.is_ok_and(|it| it.change.is_ok_and(|it| it.runbook.is_none())) };
        let is_short = exit == Exit::Done && is_in_a_runbook && !is_over().await;
        return Ok(if is_short { Exit::Incomplete } else { exit });
    }
    shell.console.close_screen().await;
    if matches!(heading, Heading::Drill(_)) {
        let replay = cx.catalog.replay(&Key { fleet: cx.inventory().name.clone(), id: id.clone() }).await;
        if let Some(drill) = replay.ok().and_then(|replay| Drill::of(&replay.records)) {
            shell.console.answer(&drill, || text::clean(&format!("the drill {drill}")) + "\n");
        }
    }
    let exit = shell.signals.received().filter(|_| outcome == Outcome::Interrupted).unwrap_or(outcome.into());
    advise(shell, cx, &id, exit, was_watched).await;
    Ok(exit)
}

/// Prints the plan, or fails with what the guards say.
fn show(shell: &Shell, plan: &Plan, dry_run: bool) -> Result<(), Error> {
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

async fn confirm(shell: &Shell, plan: &Plan, heading: &Heading) -> Result<(), Error> {
    let headline = view::plan::headline(plan);
    match heading {
        Heading::Roll(batches, _) if !batches.is_empty() => {
            let (left, noun) = (batches.iter().map(|it| it.targets.len()).sum(), batches[0].kind.noun());
            let action = format!(
                "About to roll {} of fleet {}, change {}, running: {}",
                text::count(left, noun),
                plan.fleet,
                plan.change,
                batches[0].command
            );
            shell.confirm(&action, &format!("{noun}s"), left).await
        }
        Heading::Confirmed => Ok(()),
        Heading::Drill(length) => {
            shell.confirm(&format!("A drill of {length}. {headline}"), "nodes", plan.nodes.len()).await
        }
        Heading::Plan | Heading::Roll(..) => shell.confirm(&headline, "nodes", plan.nodes.len()).await,
    }
}
