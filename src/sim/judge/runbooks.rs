//! A runbook is judged as its commands would be, one after another: the end of each step promises what its exit 0 would.

use super::{Judge, Judged, account::Run, listed};
use crate::{
    model::{ChangeId, StepState},
    sim::{
        command::{Command, Verb},
        fleet::Fleet,
        trace::{Mark, Pid},
    },
};

#[derive(Clone, Default)]
pub struct Applied {
    steps: Vec<Command>,
    done: usize,
    /// That of the step in hand.
    script_has_succeeded: bool,
}

impl Judge {
    pub(super) fn follow_runbook(
        &mut self,
        pid: Pid,
        change: &ChangeId,
        mark: &Mark,
        fleet: &Fleet,
    ) -> Judged {
        let (run, account) =
            (&mut self.runs[pid.0 as usize - 1], self.accounts.entry(change.clone()).or_default());
        let (number, state) = match *mark {
            Mark::RunbookStep(number, state) => (number, state),
            Mark::Runbook => {
                account.runbook = Applied { steps: run.command.steps.clone(), ..Applied::default() };
                run.is_in_a_runbook = true;
                return Ok(());
            }
            _ => {
                account.runbook.script_has_succeeded |= matches!(mark, Mark::ScriptSucceeded);
                return Ok(());
            }
        };
        let (next, rolls_on) = (account.runbook.done + 1, account.job.is_some() && account.is_open());
        let (step, is_last) =
            (account.runbook.steps[number - 1].clone(), number == account.runbook.steps.len());
        let has_a_verdict = !matches!(step.verb, Verb::Script | Verb::Question | Verb::Pause);
        let moves = has_a_verdict && step.verb != Verb::Verify;
        // What only keeps the holds, or goes on with a roll, may write and promise what `resume` does.
        let like_resume = run.command.then(Verb::Resume);
        match state {
            StepState::Begun if !moves || (step.verb.is_job() && rolls_on) => {
                run.command = like_resume.clone()
            }
            StepState::Begun => run.command = step,
            StepState::Done => (account.runbook.done, account.runbook.script_has_succeeded) = (number, false),
        }
        run.is_in_a_runbook = true;
        require!(
            self,
            StepsInOrder,
            number == next,
            "{pid} is at step {number} of its runbook, and {next} is next"
        );
        if state == StepState::Done && !is_last {
            if has_a_verdict {
                self.done(pid, fleet)?;
            }
            self.end_step(pid, change, Run::new(like_resume, self.now, listed(fleet), self.faults));
        }
        Ok(())
    }

    /// The step becomes a run that has exited 0, under a pid that no process has.
    fn end_step(&mut self, pid: Pid, change: &ChangeId, next: Run) {
        let (past, &Run { typed, wrote, .. }) = (self.next_pid(), self.run(pid));
        let step = std::mem::replace(self.run_mut(pid), Run { typed, wrote, is_in_a_runbook: true, ..next });
        self.runs.push(Run { typed: step.command.verb, ended: Some((self.now, Some(0))), ..step });
        let account = self.accounts.entry(change.clone()).or_default();
        let its_own =
            account.asks.iter_mut().map(|ask| &mut ask.run).chain(account.turned.as_mut().map(|(by, _)| by));
        its_own.filter(|it| **it == pid).for_each(|it| *it = past);
    }

    /// Every hold has been in place since the step's turn came.
    pub(super) fn script_began(&mut self, pid: Pid, fleet: &Fleet) -> Judged {
        let account = &self.accounts[&self.run(pid).command.change];
        require!(
            self,
            StepsInOrder,
            !account.runbook.script_has_succeeded,
            "{pid} runs a command that has succeeded"
        );
        self.done(pid, fleet)
    }

    pub(super) fn runbook_is_over(&self, pid: Pid) -> Judged {
        let run = self.run(pid);
        if run.is_in_a_runbook || run.typed == Verb::Apply {
            let is_over = |it: &Applied| run.is_in_a_runbook && it.done == it.steps.len();
            let is_over = self.accounts.get(&run.command.change).is_some_and(|it| is_over(&it.runbook));
            require!(self, StepsInOrder, is_over, "{pid} exited 0 in the middle of its runbook");
        }
        Ok(())
    }
}
