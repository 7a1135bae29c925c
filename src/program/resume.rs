//! `resume`: the rest of whatever the change was doing.

use std::collections::BTreeSet;

use super::{Flags, NotPossible, Program, back, if_closed};
use crate::{
    change::{Change, JobProgress},
    model::{Ask, Event, Instruction, Options, Stage},
    plan,
};

/// The steps that have nodes left, each with its own options under the flags.
pub(super) fn finish(change: &Change, flags: Flags) -> Instruction {
    // A step that is done may find a new node.
    let live = change.live_steps().map(|it| it.step.number);
    let steps =
        BTreeSet::from_iter(plan::stages(change).into_iter().map(Stage::step).chain(live)).into_iter();
    Instruction::Finish {
        options: steps.map(|step| (step, flags(change.step(step).step.options.clone()))).collect(),
    }
}

pub fn resume(change: &Change, flags: Flags) -> Result<Program, NotPossible> {
    let program = if_closed(change).unwrap_or_else(|| {
        Ok(match (&change.job, change.restore_options()) {
            (Some(progress), _) => job(progress, flags),
            (None, Some(options)) => Program::of(back::let_go(
                change.part.as_ref().map(|(part, _)| part.clone()),
                "",
                flags(options.clone()),
            )),
            (None, None) => Program::of(finish(change, flags)),
        })
    })?;
    let is_left_half_way = change.job.is_none() && change.holds() && change.restore_options().is_none();
    let gives_up = change.rolled.as_ref().and_then(|rolled| match rolled.is_undone {
        true => Some("the roll has failed, and is undone"),
        false => is_left_half_way.then_some("a restore has given the roll up, and only another one ends it"),
    });
    let has_work =
        change.job.is_some() || change.restore_options().is_some() || !plan::stages(change).is_empty();
    let is_given_up = change.runbook.as_ref().is_some_and(|it| it.is_given_up && !has_work);
    let gives_up = is_given_up.then_some("the runbook has been given up").or(gives_up);
    Ok(Program { gives_up: gives_up.map(Into::into), ..program })
}

/// A job goes on from its latest move, so that no command runs on the word of an old verdict. One
/// that has a way back takes that.
fn job(JobProgress { job, position, .. }: &JobProgress, flags: Flags) -> Program {
    let all = &job.instructions;
    let gives_up = job.way_back().filter(|way_back| position < way_back);
    let next = gives_up
        .unwrap_or(position + usize::from(matches!(all.get(*position), Some(Instruction::Rest { .. }))));
    let start = all.iter().take(next + 1).rposition(Instruction::is_move).unwrap_or(0);
    let has_rests = all.iter().any(|it| matches!(it, Instruction::Rest { .. }));
    let flagged = |own: &Options| {
        let given = flags(own.clone());
        Options { interval: if has_rests { own.interval } else { given.interval }, ..given }
    };
    let mut instructions = all.clone();
    for (at, instruction) in instructions.iter_mut().enumerate() {
        match instruction {
            Instruction::Hold { asks } => {
                for Ask { options, .. } in asks {
                    let given = Options { soak: None, back_after: None, ramp: None, ..flagged(options) };
                    // A gate may well fail because the batch is out already.
                    *options = if (at, *position) == (0, 0) { given } else { given.without_gates() };
                }
            }
            Instruction::LetGo { options, .. } => **options = flagged(options).for_a_return(),
            Instruction::Rest { length } => {
                *length = flags(Options { interval: *length, ..Options::default() }).interval
            }
            _ => {}
        }
    }
    let opening = Vec::from_iter(gives_up.map(|_| Event::GivenUp { why: "its run had died".into() }));

    Program { instructions, start, opening, is_job: true, ..Program::default() }
}
