//! A runbook, step by step. Each step is what its command would be, and is made from the change as it is at that step's turn.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;

use super::{Flags, NotPossible, Program, back, checked, if_closed, resume, roll};
use crate::{
    change::{Change, RunbookProgress},
    model::{
        Action, AppliedPlan, Ask, Event, Footprint, Guard, Instruction, JobKind, NodeFilter, Options, Part,
        Period, Record, Release, RollOrder, Runbook, RunbookStep, StepKind, StepState, Title, text,
    },
    plan::roll::Cut,
};

/// What a step is made from, beside the change.
pub struct Turn<'a> {
    pub now: Timestamp,
    pub operator: &'a str,
    /// The run begins with this step.
    pub is_first: bool,
    pub flags: Flags<'a>,
    /// The step whose question the operator has answered already.
    pub confirmed: Option<&'a Title>,
    /// The batches of `roll_to_cut`.
    pub cut: Option<Cut>,
}

/// The record with which a runbook begins, and the change once it has that.
pub fn begin(
    change: &Change,
    runbook: Arc<Runbook>,
    plan: AppliedPlan,
    operator: &str,
) -> Result<(Event, Change), NotPossible> {
    if change.id.is_adhoc() {
        return Err(NotPossible::Adhoc);
    }
    if let Some(progress) = change.runbook() {
        return Err(NotPossible::InARunbook { id: change.id.clone(), step: progress.to_string() });
    }
    if change.roll().is_some() || change.is_drill() || change.restore_options().is_some() {
        return Err(NotPossible::InUse(change.id.clone()));
    }
    let (at, mut change) = (plan.made, change.clone());
    let event = Event::Runbook { runbook, operator: operator.into(), plan: plan.into() };
    change.apply(&Record { at, event: event.clone() });
    Ok((event, change))
}

/// The record that the step in hand has begun, or is done.
pub fn record(progress: &RunbookProgress, state: StepState, operator: &str) -> Event {
    let (step, of) = (progress.in_hand().clone(), progress.runbook.steps.len());
    Event::RunbookStep {
        number: progress.done + 1,
        of,
        name: step.name,
        text: step.text,
        state,
        operator: operator.into(),
    }
}

/// The roll that the step in hand has to begin, if any.
pub fn roll_to_cut<'a>(change: &Change, progress: &'a RunbookProgress) -> Option<&'a RollOrder> {
    let Action::Roll { order } = &progress.in_hand().action else { return None };
    let is_through = change.rolled.as_ref().is_some_and(|it| {
        !it.is_undone && it.with(Release::Unsure).is_empty() && !it.with(Release::New).is_empty()
    });
    // One that has been undone begins again.
    let goes_on = progress.began.is_some() && (change.roll().is_some() || is_through);
    (!goes_on).then_some(order)
}

/// The step in hand. One that was begun before is played again whole, gates and all, but for commands that have succeeded.
pub fn step(change: &Change, progress: &RunbookProgress, turn: Turn) -> Result<Program, NotPossible> {
    let flags: Flags = &|own| with_its_gates(&own, (turn.flags)(own.clone()));
    let dropped_gates = progress.in_hand().action.options().and_then(|own| {
        let (given, all) = (flags(own.clone()), own.gates.iter().chain(&own.gate_queries));
        let dropped = all.filter(|it| !given.gates.contains(it) && !given.gate_queries.contains(it));
        let detail = format!(
            "{} goes on without its gates: {}",
            progress.in_hand().name,
            text::join(dropped.clone(), ", ")
        );
        (dropped.count() > 0).then_some(Event::Override { guard: Guard::FailedGate, detail })
    });
    let mut program = match (&progress.in_hand().action, turn.cut) {
        (Action::Hold { ask, words, expires }, _) => {
            let (options, expires) = (flags(ask.options.clone()), expires.map(|after| turn.now + after.0));
            let step = super::step(change, Ask { options, expires, ..Ask::clone(ask) }, words.clone())?;
            Program { planned: promised(progress), ..step }
        }
        (Action::Restore { select, reason, options }, _) => if_closed(change).unwrap_or_else(|| {
            let part = select.as_ref().map(|select| part(change, select)).transpose()?;
            Ok(Program::of(back::let_go(part, reason, flags(Options::clone(options)))))
        })?,
        (Action::Roll { .. }, None) => resume::resume(change, flags)?,
        (Action::Roll { .. }, Some(_)) if change.roll().is_none() && !change.is_spent() => {
            return Err(NotPossible::RollWhileHolding);
        }
        (Action::Roll { .. }, Some(mut cut)) => {
            cut.roll.options = flags(cut.roll.options);
            let job = Program::of_a_job(JobKind::Roll, roll::instructions(&cut.roll));
            Program { planned: promised(progress), ..roll::with_its_roll(job, cut) }
        }
        (Action::Only { instruction }, _) => {
            let own = match instruction {
                Instruction::Confirm { step, .. } if turn.confirmed == Some(step) => None,
                Instruction::Wait { length } => {
                    let passed =
                        progress.began.map(|began| text::between(began, turn.now)).unwrap_or_default();
                    Some(Instruction::Wait { length: Period(length.0.saturating_sub(passed)) })
                }
                other => Some(other.clone()),
            };
            between_verdicts(change, progress, own, turn.is_first, flags)
        }
    };
    program
        .opening
        .extend([record(progress, StepState::Begun, turn.operator)].into_iter().chain(dropped_gates));
    Ok(Program { is_in_a_runbook: true, is_unapproved: false, ..program })
}

/// A command is there to change things, so after one only the nodes are still held to the plan.
fn promised(progress: &RunbookProgress) -> Option<Footprint> {
    let is_a_command = |step: &RunbookStep| {
        matches!(step.action, Action::Roll { .. } | Action::Only { instruction: Instruction::Command { .. } })
    };
    let planned = progress.in_hand().planned.clone().filter(|_| progress.began.is_none())?;
    Some(if progress.runbook.steps[..progress.done].iter().any(is_a_command) {
        planned.without_rows()
    } else {
        planned
    })
}

/// The gates that a `resume` gives come on top of those that were planned, unless it overrides them.
fn with_its_gates(own: &Options, given: Options) -> Options {
    if given.allow.contains(&Guard::FailedGate) { given } else { given.behind_the_gates_of(own) }
}

fn part(change: &Change, select: &NodeFilter) -> Result<Part, NotPossible> {
    let members = change.members.iter().filter(|(_, member)| select.matches(&member.node));
    let nodes = BTreeSet::from_iter(members.map(|(name, _)| name.clone()));
    if nodes.is_empty() { Err(NotPossible::NoSuchMember) } else { Ok(Part::Nodes(nodes)) }
}

/// No run begins or ends, and no command starts, on the word of an old verdict.
fn between_verdicts(
    change: &Change,
    progress: &RunbookProgress,
    own: Option<Instruction>,
    is_first: bool,
    flags: Flags,
) -> Program {
    let is_a_command = matches!(own, Some(Instruction::Command { .. }));
    let mut instructions = Vec::new();
    if is_first || is_a_command {
        instructions.extend(checked(resume::finish(change, flags)));
    }
    instructions.extend(old_checks(progress, is_first).into_iter().filter(|_| is_a_command));
    let ends_the_runbook = progress.is_at_its_last() && own.is_some();
    instructions.extend(own);
    if ends_the_runbook {
        instructions.extend(checked(Instruction::Finish { options: Vec::new() }));
    }
    Program { instructions, ..Program::default() }
}

/// The verifies since the latest step that could return something, but for those that this run has only just passed.
fn old_checks(progress: &RunbookProgress, is_first: bool) -> Vec<Instruction> {
    let earlier = progress.runbook.steps[..progress.done].iter().rev().map_while(|step| match &step.action {
        Action::Only { instruction: check @ Instruction::Check { .. } } => Some(Some(check.clone())),
        Action::Only { instruction: Instruction::Confirm { .. } | Instruction::Wait { .. } } => Some(None),
        Action::Hold { ask, .. }
            if !matches!(ask.kind, StepKind::Ready | StepKind::Weight | StepKind::Entry) =>
        {
            Some(None)
        }
        _ => None,
    });
    earlier.skip_while(|check| !is_first && check.is_some()).flatten().collect()
}
