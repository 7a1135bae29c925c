//! What a run does when it cannot go on: it undoes its roll, turns its latest move back, or just gives its verdict.

use super::Runner;
use crate::{
    change::Change,
    engine::pace::Halt,
    model::{Event, Instruction, Outcome, RunEnd},
    program::{self, Program},
};

impl Runner<'_> {
    pub(super) fn note_failure(&mut self, at: usize, halt: &Halt) {
        let ledger = &self.session().ledger;
        let (is_returning, has_failed) = ledger.read(|change| {
            change.roll().map_or((false, false), |job| (change.restore_options().is_some(), job.has_failed()))
        });
        let failed_gate = match (&self.program.instructions[at], halt) {
            (_, Halt::TurnBack(why)) | (Instruction::Gate, Halt::Stopped(why)) if is_returning => {
                Some(why.clone())
            }
            (Instruction::Rest { .. }, Halt::TurnBack(why) | Halt::Stopped(why))
                if ledger.read(|change| change.roll().is_some()) =>
            {
                Some(why.clone())
            }
            _ => None,
        };
        // A release whose checks never pass has failed too.
        let stays_out = is_returning && ledger.read(Change::holds);
        self.has_failed = failed_gate.is_some()
            || matches!(halt, Halt::TurnBack(_))
            || (!matches!(halt, Halt::Interrupted) && (has_failed || stays_out));
        let by_traffic = self.rollout.has_seen_errors();
        ledger.record_all(failed_gate.map(|why| Event::BatchFailed { why, by_traffic }));
    }

    /// What takes back a roll that has failed, unless a command may still be running.
    pub(super) fn undo(&self) -> Option<Program> {
        self.session().ledger.read(|change| {
            let job = change.roll().filter(|job| self.has_failed && !job.job.undoes)?;
            job.runs_that(RunEnd::Unknown)
                .next()
                .is_none()
                .then(|| program::roll::undo(change, &|own| own))?
        })
    }

    pub(super) async fn stop(&mut self, halt: Halt) {
        let inverse = self.inverse.take().filter(|_| matches!(halt, Halt::TurnBack(_)));
        let turns_back = inverse.is_some();
        if let Some(inverse) = inverse {
            self.turn_back(&inverse).await;
        }
        if !self.is_judged {
            self.summary = Box::pin(self.rollout.judge(Err(halt.clone()), false)).await.0;
        }
        (self.summary.outcome, self.summary.stopped_by) = halt.ending();
        self.summary.turns_back = turns_back;
    }

    pub(super) async fn turn_back(&mut self, inverse: &Instruction) {
        let (session, sink) = (self.session(), &self.session().cx.sink);
        sink.alarm(None, format!("turning back: undoing what this run did to {}", session.key.id));
        let played = async {
            self.admit(inverse, None).await?;
            let rolled = async {
                self.rollout.roll().await?;
                self.rollout.gate().await
            };
            let restored;
            (self.summary, restored) = Box::pin(self.rollout.judge(Box::pin(rolled).await, false)).await;
            self.is_judged = true;
            self.closing.extend(restored.then(|| self.end_of_restore()));
            match (self.summary.outcome, self.summary.stopped_by.clone()) {
                (Outcome::Done, _) => Ok(()),
                (Outcome::Interrupted, _) => Err(Halt::Interrupted),
                (Outcome::Incomplete, why) => Err(why.map_or(Halt::NotDone, Halt::Stopped)),
            }
        };
        match played.await {
            Ok(()) => sink.progress(None, "the run is undone"),
            Err(halt) => sink.alarm(None, format!("NOT undone: {}", halt.why(&self.summary))),
        }
    }
}
