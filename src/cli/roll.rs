//! `roll` and `roll-nodes`, and their resumption.

use std::sync::Arc;

use super::{
    args::{Joining, RollCommand, Rows, StepArgs},
    exit::{Ending, Error, Exit},
    inspect,
    rollout::{self, Heading},
    wiring::{Nodes, Shell},
};
use crate::{
    change::Change,
    engine::{Context, Current, Refusal, UnknownRun, UnknownRuns},
    model::{Amount, Batch, Instruction, Options, Period, Roll, RollKind, RowFilter, WaveSizes, text},
    plan::{self, guards::Findings, roll::Identity},
    program::{self, Program},
};

/// The change that was named, or a new one such as `roll-20260105-143000-k3v9`.
pub async fn own_change(cx: &Context, joining: &Joining, prefix: &str) -> Result<Current, Error> {
    // Two pipelines may well start in the same second.
    let unique = String::from_iter(std::iter::repeat_with(|| fastrand::digit(36)).take(4));
    let new = || format!("{prefix}-{}-{unique}", cx.clock.now().strftime("%Y%m%d-%H%M%S")).parse();
    Ok(cx.current_or_new(&joining.change.clone().map_or_else(new, Ok)?).await?)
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
    let current = own_change(cx, &args.joining, "roll").await?;
    let program = program::roll::new(&current.change, roll.clone(), findings)?;
    let heading = Heading::Roll(
        program.instructions.iter().filter_map(Instruction::batch).cloned().collect(),
        Some(roll.into()),
    );
    rollout::carry_out(shell, cx, current, program, &args.run, heading).await
}

/// For a change that is resumed: says how far its roll has come, if it has one.
pub fn say_where(shell: &Shell, change: &Change) -> Heading {
    let Some(progress) = change.roll() else { return Heading::Plan };
    if let Some(Batch { number, of, targets, command, .. }) = progress.batch() {
        shell.console.remark(&format!(
            "{} is at batch {number} of {of}: {}. Its command: {command}",
            change.id,
            text::some_of(targets, 6)
        ));
    }
    Heading::Roll(progress.job.batches().skip(progress.batches_done).cloned().collect(), None)
}

/// Asks what has become of commands whose end is unknown, unless `word` says.
pub async fn settle_unknown_runs(
    shell: &Shell,
    cx: &Context,
    change: &Change,
    mut word: Option<UnknownRun>,
    gives_up: bool,
    program: &mut Program,
) -> Result<(), Error> {
    let unknown = UnknownRuns::of(cx, change).await?;
    let asked_about = unknown.to_ask_about(gives_up);
    if word.is_none() && !asked_about.is_empty() {
        shell.console.remark(&format!(
            "The command began for {}, and its end is unknown. It may still be running.",
            text::join(asked_about, ", ")
        ));
        let answer = match gives_up {
            true => {
                shell
                    .choose("Type `done` if you have seen that it has ended", &["done"], "--unknown-run done")
                    .await?
            }
            false => {
                let question = "Type `again` to run it again, or `done` if you have seen that it finished";
                shell
                    .choose(question, &["again", "done"], "--unknown-run again or --unknown-run done")
                    .await?
            }
        };
        word = Some(answer.parse()?);
    }
    unknown.settle(word, program);
    Ok(())
}
