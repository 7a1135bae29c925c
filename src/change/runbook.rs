//! How far a runbook has come.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;

use super::{Change, Run};
use crate::model::{Action, Instruction, RunEnd, Runbook, RunbookStep, Step, StepNo, StepState};

#[derive(Debug, Clone)]
pub struct RunbookProgress {
    pub runbook: Arc<Runbook>,
    /// How many steps are. The next is the step in hand.
    pub done: usize,
    /// When that first began.
    pub began: Option<Timestamp>,
    /// Its command, once that has been started.
    pub run: Option<Run>,
    /// The change's writer is playing it.
    pub is_playing: bool,
    /// The steps that operators have added to the change while it was stopped.
    pub by_hand: BTreeSet<StepNo>,
    pub is_given_up: bool,
}

impl RunbookProgress {
    pub fn new(runbook: Arc<Runbook>) -> Self {
        Self {
            runbook,
            done: 0,
            began: None,
            run: None,
            is_playing: false,
            by_hand: BTreeSet::new(),
            is_given_up: false,
        }
    }

    pub fn in_hand(&self) -> &RunbookStep {
        &self.runbook.steps[self.done]
    }

    pub fn is_at_its_last(&self) -> bool {
        self.done + 1 == self.runbook.steps.len()
    }

    pub fn has_run_its_command(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.end == RunEnd::Succeeded)
    }

    pub fn owes_a_command(&self) -> bool {
        matches!(self.in_hand().action, Action::Only { instruction: Instruction::Command { .. } })
            && !self.has_run_its_command()
    }

    /// Whether the step in hand has yet to take something out.
    pub fn owes_a_move(&self) -> bool {
        matches!(self.in_hand().action, Action::Hold { .. } | Action::Roll { .. })
    }
}

impl std::fmt::Display for RunbookProgress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "step {} of {} ({})", self.done + 1, self.runbook.steps.len(), self.in_hand().name)
    }
}

impl Change {
    /// Until its last step is done, or a restore or a release gives it up.
    pub fn runbook(&self) -> Option<&RunbookProgress> {
        self.runbook.as_ref().filter(|it| !it.is_given_up)
    }

    pub(super) fn note_runbook_step(&mut self, number: usize, state: StepState, at: Timestamp) {
        let Some(progress) = &mut self.runbook else { return };
        match state {
            StepState::Begun => (progress.began, progress.is_playing) = (progress.began.or(Some(at)), true),
            StepState::Done if number >= progress.runbook.steps.len() => self.runbook = None,
            StepState::Done => (progress.done, progress.began, progress.run) = (number, None, None),
        }
        self.revision += 1;
    }

    /// New work has nothing to do with a runbook that was given up, but a repeat of its steps has.
    pub(super) fn note_step_beside_runbook(&mut self, step: &Step) {
        self.runbook.take_if(|it| it.is_given_up && step.repeats.is_none());
        self.runbook.iter_mut().filter(|it| !it.is_playing).for_each(|it| _ = it.by_hand.insert(step.number));
    }

    pub(super) fn give_runbook_up(&mut self) {
        self.runbook.iter_mut().for_each(|it| it.is_given_up = true);
    }
}
