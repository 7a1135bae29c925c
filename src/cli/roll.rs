//! `roll` and `roll-nodes`, and their resumption.

use std::collections::BTreeMap;

use super::{
    args::{RollArgs, RollCommand, RollNodesArgs, StepArgs},
    exit::{Ending, Error, Exit},
    inspect,
    rollout::{self, Heading},
    wiring::{Nodes, Shell},
};
use crate::{
    change::Change,
    engine::{self, Context, Current, UnknownRun, UnknownRuns},
    inventory::Inventory,
    model::{
        Batch, ChangeId, Identity, Instruction, Options, Period, Roll, RollKind, RollOrder, WaveSizes, text,
    },
    program::{self, Program},
};

/// The change that was named, or a new one such as `roll-20260105-143000-k3v9`.
pub async fn own_change(cx: &Context, named: Option<&ChangeId>, prefix: &str) -> Result<Current, Error> {
    // Two pipelines may well start in the same second.
    let unique = String::from_iter(std::iter::repeat_with(|| fastrand::digit(36)).take(4));
    let new = || format!("{prefix}-{}-{unique}", cx.clock.now().strftime("%Y%m%d-%H%M%S")).parse();
    Ok(cx.current_or_new(&named.cloned().map_or_else(new, Ok)?).await?)
}

pub async fn machines(shell: &Shell, args: RollArgs) -> Ending {
    begin(shell, &args.rows.step, |inventory| order_of_machines(inventory, &args)).await
}

pub async fn nodes(shell: &Shell, args: RollNodesArgs) -> Ending {
    begin(shell, &args.step, |inventory| order_of_nodes(inventory, &args)).await
}

pub fn order_of_machines(inventory: &Inventory, args: &RollArgs) -> Result<RollOrder, Error> {
    let RollArgs { command, batch, by, drain, rows } = args;
    let usual = Options { wave: WaveSizes::all_at_once(), interval: Period::secs(0), ..Options::default() };
    let options =
        Options { wait: Some(*drain).filter(|it| !it.0.is_zero()), ..options_of(&rows.step, usual) };
    let mut roll = roll_of(inventory, RollKind::Machines, command, &rows.step, options)?;
    let words = inspect::resolve(inventory, &rows.patterns, &rows.addresses.at)?;
    let patterns = text::join(words.iter().map(|(word, _)| word), " ");
    roll.chosen_by = [("pattern", patterns), ("by", by.to_string()), ("batch", batch.to_string())]
        .map(|(name, value)| (name.into(), value))
        .into();
    Ok(RollOrder { roll, words, by: *by, batch: batch.clone(), check: None })
}

pub fn order_of_nodes(inventory: &Inventory, args: &RollNodesArgs) -> Result<RollOrder, Error> {
    let RollNodesArgs { command, check, reboot, in_rotation, wait, step } = args;
    let options = Options {
        wait: wait.or(Some(Options::SHUTDOWN_WAIT)),
        in_rotation: *in_rotation,
        ..options_of(step, Options::default())
    };
    let (kind, batch) = (if *reboot { RollKind::Reboots } else { RollKind::Nodes }, options.wave.clone());
    let roll = roll_of(inventory, kind, command, step, options)?;
    Ok(RollOrder { roll, words: Vec::new(), by: Identity::Name, batch, check: check.clone() })
}

/// Unless the flags say otherwise, a batch goes out again when its gates give up.
fn options_of(args: &StepArgs, usual: Options) -> Options {
    let back_after = Some(args.run.gate_timeout.unwrap_or(usual.gate_timeout));
    Options { pause_config: args.pause_config, ..args.run.over(Options { back_after, ..usual }) }
}

fn roll_of(
    inventory: &Inventory,
    kind: RollKind,
    command: &RollCommand,
    args: &StepArgs,
    options: Options,
) -> Result<Roll, Error> {
    Ok(Roll {
        kind,
        select: args.select.filter(inventory)?,
        batches: Vec::new(),
        run: command.command.clone(),
        run_timeout: command.run_timeout,
        options,
        reason: args.joining.reason.clone(),
        undo_run: command.undo_run.clone(),
        chosen_by: BTreeMap::new(),
    })
}

async fn begin(
    shell: &Shell,
    args: &StepArgs,
    order: impl FnOnce(&Inventory) -> Result<RollOrder, Error>,
) -> Ending {
    if args.run.watch || args.run.holding.length.is_some() {
        return Err(
            Exit::Usage.because("a roll holds nothing once it is over, so it takes no --watch or --for")
        );
    }
    let cx = &shell.wire(Nodes::Selected { dry_run: args.run.dry_run }).await?;
    let cut = engine::cut(cx, &order(&cx.inventory())?).await?;
    let (roll, current) = (cut.roll.clone(), own_change(cx, args.joining.change.as_ref(), "roll").await?);
    let check = cut.check.clone();
    let mut program = Program { check, ..program::roll::new(&current.change, cut)? };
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
        if change.unknown_runs().any(|run| run.boot.is_some()) {
            shell.console.remark("Its reboot may still come. Wait for that, or cancel it on the node.");
        }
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
