//! Every command that changes the fleet, as a pure function from the change to a list of
//! instructions. The engine plays them. Nothing here writes, or decides that anything is done.

pub mod back;
pub mod drill;
pub mod evacuate;
pub mod resume;
pub mod roll;
pub mod runbook;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use crate::{
    change::Change,
    model::{
        Ask, ChangeId, Closure, Event, Footprint, Instruction, Job, JobKind, Node, Options, Period, StepKind,
        TrafficShare, Words, text,
    },
    plan::{StagePlan, guards::Findings},
};

/// Lays the command line over the options that something was started with.
pub type Flags<'a> = &'a dyn Fn(Options) -> Options;

#[derive(Default)]
pub struct Program {
    pub instructions: Vec<Instruction>,
    /// Where to begin, which is always at a move.
    pub start: usize,
    /// Recorded before anything else.
    pub opening: Vec<Event>,
    /// It is the change's job, so the journal follows its position.
    pub is_job: bool,
    /// It is the step in hand of the change's runbook, and the next step follows it.
    pub is_in_a_runbook: bool,
    /// It asks for something new, and no approved plan has.
    pub is_unapproved: bool,
    /// Each has to match a row.
    pub words: Words,
    /// A saved plan has promised that its first move reaches all this.
    pub planned: Option<Footprint>,
    /// What guards have found while the program was made.
    pub findings: Findings,
    /// A command that has to succeed on these nodes before the first write.
    pub check: Option<(String, Vec<Node>)>,
    /// Why the run is not done, however well this goes: it takes back what was asked for.
    pub gives_up: Option<String>,
}

/// Why there is no such program for this change.
#[derive(Debug, thiserror::Error)]
pub enum NotPossible {
    #[error(
        "a roll, a drill or an evacuation needs a change of its own, and {0} is in use: resume or restore it, or give another --change"
    )]
    InUse(ChangeId),
    #[error(
        "{id} is an unfinished roll with other arguments: {}\nGive the same ones or `resume {id}` to go on, or restore it.",
        text::join(differences, "; ")
    )]
    AnotherRoll { id: ChangeId, differences: Vec<String> },
    #[error("{0} has been released, so it is closed")]
    Released(ChangeId),
    #[error("a runbook needs a change with a name, and not adhoc")]
    Adhoc,
    #[error(
        "{id} is at {step} of a runbook: `resume {id}` goes on with that, and `restore {id}` gives it up"
    )]
    InARunbook { id: ChangeId, step: String },
    #[error(
        "a roll ends by restoring its whole change, and that has steps that no restore has ended, as a `ready` does not. Put a `restore` before the roll, or give those steps another change"
    )]
    RollWhileHolding,
    #[error("none of those nodes is in the change")]
    NoSuchMember,
}

impl Program {
    /// One move, its gates and its verdict.
    pub fn of(first: Instruction) -> Self {
        Self { instructions: checked(first).into(), ..Self::default() }
    }

    /// A job ends by restoring its whole change, so it cannot share one.
    fn job(change: &Change, kind: JobKind, instructions: Vec<Instruction>) -> Result<Self, NotPossible> {
        if change.is_open() || change.id.is_adhoc() {
            return Err(NotPossible::InUse(change.id.clone()));
        }
        Ok(Self { is_unapproved: true, ..Self::of_a_job(kind, instructions) })
    }

    fn of_a_job(kind: JobKind, instructions: Vec<Instruction>) -> Self {
        let job = Arc::new(Job { kind, instructions: instructions.clone(), undoes: false });
        Self { instructions, opening: vec![Event::Job { job }], is_job: true, ..Self::default() }
    }

    /// The move that undoes the one at `at`, given the change as it is just before that one's first write.
    /// A batch goes out again whole, however much of it this run has brought back.
    pub fn inverse(&self, at: usize, change: &Change, stages: &[StagePlan]) -> Option<Instruction> {
        let took_out =
            |it: &Instruction| if let Instruction::Hold { asks } = it { Some(asks.clone()) } else { None };
        match self.instructions[..at]
            .iter()
            .rev()
            .find_map(took_out)
            .filter(|_| change.restore_options().is_some())
        {
            Some(asks) => Some(Instruction::Hold {
                asks: asks.into_iter().map(|ask| Ask { options: ask.options.pace_only(), ..ask }).collect(),
            }),
            None => back::inverse(change, stages),
        }
    }

    pub fn then_watch(mut self, length: Option<Period>) -> Self {
        self.instructions.push(Instruction::Watch { length });
        self
    }
}

fn checked(a_move: Instruction) -> [Instruction; 3] {
    [a_move, Instruction::Gate, Instruction::Verify { ends_batch: None }]
}

/// `drain`, `maint`, `ready`, `weight` and `shutdown`.
pub fn step(change: &Change, mut ask: Ask, words: Words) -> Result<Program, NotPossible> {
    if change.roll().is_some() || change.is_drill() {
        return Err(NotPossible::InUse(change.id.clone()));
    }
    // Going back out in mid-restore pauses again what the restore has resumed.
    ask.options.pause_config |=
        change.restore_options().is_some() && ask.kind != StepKind::Ready && change.pauses();
    Ok(Program { words, is_unapproved: true, ..Program::of(Instruction::Hold { asks: vec![ask] }) })
}

/// A step for each share. All are on record from the start, so a `resume` climbs on.
pub fn shift(
    change: &Change,
    ask: Ask,
    words: Words,
    shares: &[TrafficShare],
    apart: Period,
) -> Result<Program, NotPossible> {
    let share = |(at, share): (usize, &TrafficShare)| Ask {
        shift: Some(*share),
        options: Options { after: (at > 0).then_some(apart), ..ask.options.clone() },
        ..ask.clone()
    };
    let instructions =
        checked(Instruction::Hold { asks: shares.iter().enumerate().map(share).collect() }).into();
    Ok(Program { instructions, ..step(change, ask, words)? })
}

/// What a restore records first, if the change is in the middle of a job or a runbook.
fn giving_up(change: &Change) -> Vec<Event> {
    let is_at_work = change.job.is_some() || change.runbook().is_some();
    Vec::from_iter(is_at_work.then(|| Event::GivenUp { why: "it was restored".into() }))
}

/// What is left to do to a change that is closed: one that was restored is only judged again.
fn if_closed(change: &Change) -> Option<Result<Program, NotPossible>> {
    Some(match change.closed? {
        Closure::Released => Err(NotPossible::Released(change.id.clone())),
        Closure::Restored => Ok(Program::of(Instruction::Finish { options: Vec::new() })),
    })
}
