//! `roll` and `roll-nodes`: batch by batch, out, the command, and back.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::{Flags, NotPossible, Program, back::let_go, checked, giving_up, resume::resume};
use crate::{
    change::{Change, JobProgress},
    model::{
        Ask, Batch, Event, Instruction, Job, JobKind, NodeFilter, Options, Period, Release, Roll, RollKind,
        RowFilter, StepKind, Target, WaveSizes,
    },
    plan::roll::Cut,
};

/// The same roll again goes on with the first, as a CI job's retry needs.
pub fn new(change: &Change, cut: Cut) -> Result<Program, NotPossible> {
    if let Some(progress) = change.runbook() {
        return Err(NotPossible::InARunbook { id: change.id.clone(), step: progress.to_string() });
    }
    if let Some(earlier) = change.roll().and(change.rolled.as_ref()) {
        return match differences(&earlier.roll, &cut.roll) {
            none if none.is_empty() => resume(change, &|own| own),
            differences => Err(NotPossible::AnotherRoll { id: change.id.clone(), differences }),
        };
    }
    Ok(with_its_roll(Program::job(change, JobKind::Roll, instructions(&cut.roll))?, cut))
}

pub(super) fn with_its_roll(mut job: Program, Cut { roll, findings, check }: Cut) -> Program {
    job.opening.insert(0, Event::Roll { roll: roll.into() });
    Program { findings, check, ..job }
}

/// What is asked differently. The batches follow the fleet, and a reason is only a remark.
fn differences(earlier: &Roll, now: &Roll) -> Vec<String> {
    let arguments = |roll: &Roll| {
        let mut all = BTreeMap::new();
        for (name, value) in json!(roll)
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(name, _)| !["batches", "reason"].contains(&name.as_str()))
        {
            all.extend(
                value
                    .as_object()
                    .cloned()
                    .unwrap_or_else(|| [(name.clone(), value.clone())].into_iter().collect()),
            );
        }
        all
    };
    let (earlier, now) = (arguments(earlier), arguments(now));
    let names = BTreeSet::from_iter(earlier.keys().chain(now.keys()))
        .into_iter()
        .filter(|name| earlier.get(*name) != now.get(*name));
    let shown = |value: Option<&serde_json::Value>| value.map_or("not given".into(), ToString::to_string);
    names
        .map(|name| {
            format!(
                "{} was {}, and is {}",
                name.replace('_', "-"),
                shown(earlier.get(name)),
                shown(now.get(name))
            )
        })
        .collect()
}

/// A roll of the undo command over all that the change's roll has reached, last batch first. `None` if there is nothing to run.
pub fn undo(change: &Change, flags: Flags) -> Option<Program> {
    let rolled = change.rolled.as_ref().filter(|_| change.is_open() && change.closed.is_none())?;
    let reached = |batch: &Vec<Target>| {
        Vec::from_iter(batch.iter().filter(|it| rolled.release_of(it) != Release::Old).cloned())
    };
    let batches =
        Vec::from_iter(rolled.roll.batches.iter().rev().map(reached).filter(|batch| !batch.is_empty()));
    // The operator's gates may go on failing until the last machine is undone.
    let options = flags(Options {
        soak: None,
        ramp: None,
        interval: Period::secs(0),
        ..rolled.roll.options.without_gates()
    });
    let in_hand = change.roll().and_then(JobProgress::batch);
    // An earlier undo may have stopped in the return with which it began.
    let is_before_its_batches = |it: &JobProgress| {
        it.job.undoes
            && !it
                .job
                .instructions
                .iter()
                .take(it.position + 1)
                .any(|it| matches!(it, Instruction::Hold { .. }))
    };
    let is_out_for_nothing = change.holds()
        && (change.roll().is_some_and(is_before_its_batches)
            || in_hand.is_none_or(|batch| reached(&batch.targets).is_empty()));
    let back = let_go(None, "", Options { wave: WaveSizes::all_at_once(), ..options.clone().for_a_return() });
    let undo = Roll {
        run: rolled.roll.undo_run.clone().filter(|_| !batches.is_empty())?,
        batches,
        options,
        ..Roll::clone(&rolled.roll)
    };
    let instructions =
        Vec::from_iter(checked(back).into_iter().filter(|_| is_out_for_nothing).chain(instructions(&undo)));
    let job = Job { kind: JobKind::Roll, instructions: instructions.clone(), undoes: true }.into();
    Some(Program { instructions, opening: vec![Event::Job { job }], is_job: true, ..Program::default() })
}

/// The same for `restore`, which also gives up the runbook that the roll is a step of.
pub fn undo_and_give_up(change: &Change, flags: Flags) -> Option<Program> {
    let mut program = undo(change, flags)?;
    program.opening.splice(..0, giving_up(change).into_iter().filter(|_| change.runbook().is_some()));
    Some(program)
}

pub fn instructions(roll: &Roll) -> Vec<Instruction> {
    let wave =
        if roll.kind == RollKind::Machines { roll.options.wave.clone() } else { WaveSizes::all_at_once() };
    let within = Options { wave, interval: Period::secs(0), parallel_zones: true, ..roll.options.clone() };
    let first_out = Options { soak: None, back_after: None, ramp: None, ..within.clone() };
    let back = Options { soak: within.soak.or(Some(Period::secs(0))), ..within }.for_a_return();
    let (mut all, of) = (Vec::new(), roll.batches.len());
    for (targets, number) in roll.batches.iter().zip(1..) {
        // Before every batch but the first, the gates have just passed.
        let out = if number == 1 { first_out.clone() } else { first_out.without_gates() };
        let (kind, command, timeout) = (roll.kind, roll.run.clone(), roll.run_timeout);
        all.extend(checked(Instruction::Hold { asks: vec![take_out(roll, targets, out)] }));
        all.extend([
            Instruction::Run {
                batch: Batch { number, of, kind, targets: targets.clone(), command, timeout },
            },
            // A gate may well fail because the batch is out, so the gates come after its return.
            Instruction::LetGo {
                part: None,
                reason: String::new(),
                options: back.clone().into(),
                gates_waves: false,
            },
            Instruction::Gate,
            Instruction::Verify { ends_batch: Some((number, of)) },
        ]);
        all.extend((number < of).then_some(Instruction::Rest { length: roll.options.interval }));
    }
    all
}

fn take_out(roll: &Roll, targets: &[Target], options: Options) -> Ask {
    let (kind, select) = match roll.kind {
        RollKind::Machines => (StepKind::Maint, roll.select.clone()),
        RollKind::Nodes | RollKind::Reboots => {
            let names = targets.iter().filter_map(|node| node.to_string().parse().ok()).collect();
            (StepKind::Shutdown, NodeFilter { names, ..NodeFilter::default() })
        }
    };
    let rows = RowFilter(targets.iter().filter_map(Target::pattern).collect());
    let options = Options { reboots: roll.kind == RollKind::Reboots, ..options };
    Ask { under_command: true, ..Ask::new(kind, select, rows, options, roll.reason.clone()) }
}
