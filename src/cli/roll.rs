//! `roll` and `roll-nodes`, and their resumption.

use std::sync::Arc;

use serde_json::json;

use super::{
    args::{Joining, RollCommand, Rows, Run, StepArgs},
    exit::{Ending, Error, Exit},
    inspect, rollout,
    wiring::{Nodes, Shell},
};
use crate::{
    change::RollProgress,
    engine::{self, Context, Refusal, roll::UnknownRun},
    model::{Amount, ChangeId, Options, Outcome, Period, Roll, RollKind, RowFilter, WaveSizes, text},
    plan::{self, guards::Findings, roll::Identity},
    view,
};

/// The change that was named, or a new one such as `roll-20260105-143000`.
pub fn own_change(cx: &Context, joining: &Joining, prefix: &str) -> Result<ChangeId, Error> {
    match &joining.change {
        Some(id) => Ok(id.clone()),
        None => Ok(format!("{prefix}-{}", cx.clock.now().strftime("%Y%m%d-%H%M%S")).parse()?),
    }
}

pub async fn machines(
    shell: &Shell,
    command: RollCommand,
    size: Amount,
    by: Identity,
    drain: Option<Period>,
    rows: Rows,
) -> Ending {
    let (args, cx) = (&rows.step, shell.wire(Nodes::Selected { dry_run: rows.step.run.dry_run }).await?);
    let inventory = cx.inventory();
    let (select, words) =
        (args.select.filter(&inventory)?, inspect::resolve(&inventory, &rows.patterns, &rows.addresses.at)?);
    let (observations, _) = inspect::survey(shell, &cx, &inventory.select(&select), &words).await?;
    let (batches, findings) = plan::roll::machines(
        &RowFilter::joined(words.iter().map(|(_, filter)| filter)),
        by,
        size,
        &observations,
    );
    let unread = observations
        .iter()
        .filter_map(|(node, seen)| Some((node.clone(), seen.problem()?.to_owned())))
        .collect();
    if batches.is_empty() {
        let advice = "No machine was found: the rows that match are empty slots, or on those nodes.";
        return Err(Refusal::Preflight { nodes: unread, advice }.into());
    }
    let usual = Options { wave: WaveSizes::all_at_once(), interval: Period::secs(0), ..Options::default() };
    let options = Options { wait: drain, pause_config: args.pause_config, ..args.run.over(usual) };
    let (run, run_timeout, reason) = (command.command, command.run_timeout, args.joining.reason.clone());
    begin(
        shell,
        &cx,
        args,
        Roll { kind: RollKind::Machines, select, batches, run, run_timeout, options, reason },
        findings,
    )
    .await
}

pub async fn nodes(
    shell: &Shell,
    command: RollCommand,
    reboot: bool,
    wait: Option<Period>,
    args: StepArgs,
) -> Ending {
    let cx = shell.wire(Nodes::Selected { dry_run: args.run.dry_run }).await?;
    let (inventory, kind) = (cx.inventory(), if reboot { RollKind::Reboots } else { RollKind::Nodes });
    let options = Options {
        wait: wait.or(Some(Options::SHUTDOWN_WAIT)),
        pause_config: args.pause_config,
        ..args.run.over(Options::default())
    };
    let select = args.select.filter(&inventory)?;
    let batches = plan::roll::nodes(&inventory.select(&select), &options.wave);
    let (run, run_timeout, reason) = (command.command, command.run_timeout, args.joining.reason.clone());
    begin(
        shell,
        &cx,
        &args,
        Roll { kind, select, batches, run, run_timeout, options, reason },
        Findings::default(),
    )
    .await
}

async fn begin(shell: &Shell, cx: &Arc<Context>, args: &StepArgs, roll: Roll, findings: Findings) -> Ending {
    if args.run.watch || args.run.holding.length.is_some() {
        return Err(
            Exit::Usage.because("a roll holds nothing once it is over, so it takes no --watch or --for")
        );
    }
    let (id, _metrics) =
        (own_change(cx, &args.joining, "roll")?, rollout::begin(shell, cx, &args.run).await?);
    let mut prepared = engine::roll::plan(cx, &id, &roll).await?;
    let (allowed, refused): (Vec<_>, Vec<_>) =
        findings.into_vec().into_iter().partition(|it| roll.options.allow.contains(&it.guard));
    prepared.plan.overrides.extend(allowed);
    prepared.plan.refusals.splice(..0, refused);
    shell.console.answer(&json!({"event": "roll_plan", "change": id, "roll": roll}), || {
        view::plan::roll(&roll, shell.global.full)
    });
    rollout::show(shell, &prepared.plan, args.run.dry_run)?;
    if args.run.dry_run {
        return Ok(Exit::Done);
    }
    confirm(shell, cx, &id, &RollProgress::new(roll)).await?;
    shell.open_screen(cx, false).await;
    let outcome = match rollout::following_inventory(cx, engine::execute(cx, prepared)).await?.outcome {
        Outcome::Done => {
            rollout::following_inventory(cx, engine::roll::go_on(cx, &id, &|options| options, None, true))
                .await
        }
        stopped => Ok(stopped),
    };
    end(shell, cx, &id, outcome).await
}

async fn confirm(
    shell: &Shell,
    cx: &Context,
    id: &ChangeId,
    RollProgress { roll, done, .. }: &RollProgress,
) -> Result<(), Error> {
    let (left, noun) = (roll.batches.iter().skip(*done).map(Vec::len).sum(), roll.kind.noun());
    let action = format!(
        "About to roll {} of fleet {}, change {id}, running: {}",
        text::count(left, noun),
        cx.inventory().name,
        roll.run
    );
    shell.confirm(&action, &format!("{noun}s"), left).await
}

pub async fn resume(
    shell: &Shell,
    cx: &Arc<Context>,
    id: &ChangeId,
    progress: &RollProgress,
    run: &Run,
    flags: &dyn Fn(Options) -> Options,
    mut unknown: Option<UnknownRun>,
) -> Ending {
    let _metrics = rollout::begin(shell, cx, run).await?;
    if let Some(holder) =
        cx.find(id).await?.listing.holder.filter(|it| {
            it.doing == crate::model::HolderRole::Rollout && cx.takes_over.get() != Some(it.since)
        })
    {
        return Err(Refusal::Busy { id: id.clone(), holder, reason: progress.roll.reason.clone() }.into());
    }
    let (number, of) = (progress.done + 1, progress.roll.batches.len());
    shell.console.remark(&format!(
        "{id} is at batch {number} of {of}: {}. Its command: {}",
        text::some_of(progress.batch(), 6),
        progress.roll.run
    ));
    if run.dry_run {
        return Ok(Exit::Done);
    }
    let asked_about = engine::roll::unknown_runs(cx, id).await?;
    if unknown.is_none() && !asked_about.is_empty() {
        shell.console.remark(&format!(
            "The command began for {}, and its end is unknown. It may still be running.",
            text::join(asked_about, ", ")
        ));
        let question = "Type `again` to run it again, or `done` if you have seen that it finished";
        unknown = Some(
            shell
                .choose(question, &["again", "done"], "--unknown-run again or --unknown-run done")
                .await?
                .parse()?,
        );
    }
    confirm(shell, cx, id, progress).await?;
    shell.open_screen(cx, false).await;
    end(
        shell,
        cx,
        id,
        rollout::following_inventory(cx, engine::roll::go_on(cx, id, flags, unknown, false)).await,
    )
    .await
}

/// In the middle of a roll, nothing is a refusal any more.
async fn end(shell: &Shell, cx: &Context, id: &ChangeId, outcome: Result<Outcome, Refusal>) -> Ending {
    let exit = match &outcome {
        Ok(outcome) => Exit::from(*outcome),
        Err(Refusal::Interrupted) => Exit::Interrupted,
        Err(_) => Exit::Incomplete,
    };
    let exit = rollout::finish(shell, cx, id, exit, false).await;
    outcome.map(|_| exit).map_err(|refusal| exit.because(format!("the roll has stopped: {refusal}")))
}
