//! `roll` and `roll-nodes`, and their resumption.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    args::{Joining, RollArgs, RollCommand, RollNodesArgs, StepArgs},
    exit::{Ending, Error, Exit},
    inspect,
    rollout::{self, Heading},
    wiring::{Nodes, Shell},
};
use crate::{
    change::Change,
    engine::{Context, Current, Refusal, UnknownRun, UnknownRuns},
    model::{
        Batch, Instruction, Node, NodeFilter, Options, Period, Roll, RollKind, RowFilter, Target, WaveSizes,
        text,
    },
    plan::{self, guards::Findings},
    program::{self, Program},
};

/// The change that was named, or a new one such as `roll-20260105-143000-k3v9`.
pub async fn own_change(cx: &Context, joining: &Joining, prefix: &str) -> Result<Current, Error> {
    // Two pipelines may well start in the same second.
    let unique = String::from_iter(std::iter::repeat_with(|| fastrand::digit(36)).take(4));
    let new = || format!("{prefix}-{}-{unique}", cx.clock.now().strftime("%Y%m%d-%H%M%S")).parse();
    Ok(cx.current_or_new(&joining.change.clone().map_or_else(new, Ok)?).await?)
}

pub async fn machines(shell: &Shell, RollArgs { command, batch, by, drain, rows }: RollArgs) -> Ending {
    let (args, cx) = (&rows.step, shell.wire(Nodes::Selected { dry_run: rows.step.run.dry_run }).await?);
    let inventory = cx.inventory();
    let (select, words) =
        (args.select.filter(&inventory)?, inspect::resolve(&inventory, &rows.patterns, &rows.addresses.at)?);
    let (observations, _) = inspect::survey(shell, &cx, &inventory.select(&select), &words).await?;
    let (batches, findings) = plan::roll::machines(
        &RowFilter::joined(words.iter().map(|(_, filter)| filter)),
        by,
        &batch,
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
    let options = Options { wait: Some(drain).filter(|it| !it.0.is_zero()), ..options_of(args, usual) };
    let patterns = text::join(words.iter().map(|(word, _)| word), " ");
    let chosen_by = [("pattern", patterns), ("by", by.to_string()), ("batch", batch.to_string())]
        .map(|(name, value)| (name.into(), value))
        .into();
    let roll = Roll { chosen_by, ..roll_of(RollKind::Machines, command, args, select, batches, options) };
    begin(shell, &cx, args, roll, findings, None).await
}

pub async fn nodes(
    shell: &Shell,
    RollNodesArgs { command, check, reboot, in_rotation, wait, step: args }: RollNodesArgs,
) -> Ending {
    let cx = shell.wire(Nodes::Selected { dry_run: args.run.dry_run }).await?;
    let (inventory, kind) = (cx.inventory(), if reboot { RollKind::Reboots } else { RollKind::Nodes });
    let options = Options {
        wait: wait.or(Some(Options::SHUTDOWN_WAIT)),
        in_rotation,
        ..options_of(&args, Options::default())
    };
    let select = args.select.filter(&inventory)?;
    let nodes = inventory.select(&select);
    let roll = roll_of(kind, command, &args, select, plan::roll::nodes(&nodes, &options.wave), options);
    begin(shell, &cx, &args, roll, Findings::default(), check.map(|check| (check, nodes))).await
}

/// Unless the flags say otherwise, a batch goes out again when its gates give up.
fn options_of(args: &StepArgs, usual: Options) -> Options {
    let back_after = Some(args.run.gate_timeout.unwrap_or(usual.gate_timeout));
    Options { pause_config: args.pause_config, ..args.run.over(Options { back_after, ..usual }) }
}

fn roll_of(
    kind: RollKind,
    command: RollCommand,
    args: &StepArgs,
    select: NodeFilter,
    batches: Vec<Vec<Target>>,
    options: Options,
) -> Roll {
    let (RollCommand { command: run, undo_run, run_timeout }, reason) =
        (command, args.joining.reason.clone());
    Roll { kind, select, batches, run, run_timeout, options, reason, undo_run, chosen_by: BTreeMap::new() }
}

async fn begin(
    shell: &Shell,
    cx: &Arc<Context>,
    args: &StepArgs,
    roll: Roll,
    findings: Findings,
    check: Option<(String, Vec<Node>)>,
) -> Ending {
    if args.run.watch || args.run.holding.length.is_some() {
        return Err(
            Exit::Usage.because("a roll holds nothing once it is over, so it takes no --watch or --for")
        );
    }
    let current = own_change(cx, &args.joining, "roll").await?;
    let mut program = Program { check, ..program::roll::new(&current.change, roll.clone(), findings)? };
    if current.change.roll().is_some() {
        let heading = say_where(shell, &current.change);
        if !args.run.dry_run {
            settle_unknown_runs(shell, cx, &current.change, None, false, &mut program).await?;
        }
        return rollout::carry_out(shell, cx, current, program, &args.run, heading).await;
    }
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

pub fn say_what_is_undone(shell: &Shell, undo: &Program) -> Heading {
    let batches = Vec::from_iter(undo.instructions.iter().filter_map(Instruction::batch).cloned());
    let (targets, command) =
        (batches.iter().flat_map(|it| &it.targets), batches.first().map_or("", |it| &it.command));
    shell.console.remark(&format!("The roll is undone for {}, by: {command}", text::some_of(targets, 6)));
    Heading::Roll(batches, None)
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
                    .choose(
                        question,
                        &["again", "done"],
                        "`resume` with --unknown-run again or --unknown-run done",
                    )
                    .await?
            }
        };
        word = Some(answer.parse()?);
    }
    unknown.settle(word, program);
    Ok(())
}
