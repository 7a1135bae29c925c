//! Plays a runbook's steps one after another, and the instructions that only a runbook has.

use std::rc::Rc;

use tokio::time::Instant;

use super::{ASK_AGAIN_AFTER, Runner, command, loading};
use crate::{
    change::{Change, RunbookProgress},
    engine::{
        Context, Question, Refusal, headroom,
        pace::Halt,
        prepare::{self, Prepared},
        session::ChangeSession,
        verify,
    },
    events::RunNews,
    model::{Closure, Event, Outcome, Period, RunEnd, StepState, Target, Title, Words},
    plan::guards::Objection,
    program::{self, Flags, Program, runbook::Turn},
};

const MOST_TRIES: usize = 3;

/// The program of the step in hand, for a run that begins with it.
pub async fn step_in_hand(
    cx: &Context,
    change: &Change,
    flags: Flags<'_>,
    confirmed: Option<&Title>,
) -> Result<Option<Program>, Refusal> {
    program_of(cx, change, true, flags, confirmed).await
}

async fn program_of(
    cx: &Context,
    change: &Change,
    is_first: bool,
    flags: Flags<'_>,
    confirmed: Option<&Title>,
) -> Result<Option<Program>, Refusal> {
    let Some(progress) = change.runbook() else { return Ok(None) };
    let cut = match program::runbook::roll_to_cut(change, progress) {
        Some(order) => Some(prepare::cut(cx, order).await?),
        None => None,
    };
    let turn = Turn { now: cx.clock.now(), operator: &cx.operator, is_first, flags, confirmed, cut };
    Ok(Some(program::runbook::step(change, progress, turn)?))
}

/// A later step is held to all that it would be as a command of its own.
pub(super) async fn first_move(cx: &Context, change: Change, step: &Program) -> Result<Prepared, Refusal> {
    let prepared = prepare::first_move(cx, change, step, true).await?;
    if !prepared.plan.refusals.is_empty() {
        return Err(Objection(prepared.plan.refusals).into());
    }
    if let Some((command, nodes)) = &step.check {
        loading::check(cx, command, nodes).await?;
    }
    Ok(prepared)
}

pub(super) fn show_steps(ChangeSession { cx, ledger, .. }: &ChangeSession) {
    let Some(progress) = ledger.read(|change| change.runbook().cloned()) else { return };
    cx.sink.run(RunNews::Steps(
        progress.runbook.steps.iter().map(|it| it.name.clone()).collect(),
        progress.done,
    ));
    cx.sink.run(RunNews::Title(progress.in_hand().text.clone()));
}

impl Runner<'_> {
    fn progress(&self) -> Option<RunbookProgress> {
        self.session().ledger.read(|change| change.runbook().cloned())
    }

    pub(super) async fn play_runbook(&mut self) -> Result<(), Halt> {
        let session = self.session();
        while let Some(progress) = self.progress() {
            self.play_program().await?;
            let done = program::runbook::record(&progress, StepState::Done, &session.cx.operator);
            if progress.is_at_its_last() {
                self.end_runbook(done);
                break;
            }
            // Nothing may write for a change that is on record as restored.
            if self.closing.iter().any(|it| matches!(it, Event::Restored { .. })) {
                self.reconcilers.stop().await;
            }
            session.ledger.record_all(std::mem::take(&mut self.closing).into_iter().chain([done]));
            self.begin_next_step().await?;
        }
        Ok(())
    }

    /// A change that has nothing left to restore is closed with its runbook.
    fn end_runbook(&mut self, done: Event) {
        let is_restored = self.closing.pop_if(|it| matches!(it, Event::Restored { .. })).is_some()
            || self.session().ledger.read(|change| change.closed.is_some() || change.steps.is_empty());
        let closed = Event::Closed { how: Closure::Restored, operator: self.session().cx.operator.clone() };
        self.closing.extend([done].into_iter().chain(is_restored.then_some(closed)));
    }

    async fn begin_next_step(&mut self) -> Result<(), Halt> {
        let session @ ChangeSession { cx, ledger, .. } = self.session();
        ledger.sync().await.map_err(Halt::because)?;
        show_steps(session);
        (self.inverse, self.has_failed) = (None, false);
        // An operator who has paused the waves wants nothing more to begin.
        self.holding(cx.steering.unpaused()).await?;
        if cx.wind_down.is_cancelled() {
            return Err(Halt::Interrupted);
        }
        // The last step may have added nodes.
        session.unless_halted(cx.refresh_inventory(true)).await?;
        // The gates compare with the traffic just before the step, and not with that of hours ago.
        self.reconcilers.all().iter().for_each(|it| it.first_read.set(None));
        let change = ledger.read(Clone::clone);
        // The next step may reopen it with other nodes.
        if change.closed.is_some() {
            self.reconcilers.stop().await;
        }
        let program = session.unless_halted(program_of(cx, &change, false, &|own| own, None)).await?;
        let program = program.map_err(|refusal| Halt::Stopped(refusal.cause()))?.unwrap_or_default();
        if !program.instructions.first().is_some_and(|it| it.is_move()) {
            ledger.record_all(program.opening.iter().cloned());
        }
        self.program = Rc::new(program);
        Ok(())
    }

    /// Says where a runbook has stopped.
    pub(super) fn name_the_step(&mut self) {
        if let Some(progress) = self.progress().filter(|_| self.summary.outcome == Outcome::Incomplete) {
            let why = self.summary.stopped_by.take().map(|why| format!(": {why}")).unwrap_or_default();
            self.summary.stopped_by = Some(format!("at {progress}{why}"));
        }
    }

    /// Keeps the holds while `work` goes on. No earlier verdict stands after that.
    async fn holding<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Halt> {
        self.is_judged = false;
        self.watching(self.session().unless_halted(work)).await
    }

    async fn watching<T>(&self, work: impl Future<Output = T>) -> T {
        let ChangeSession { cx, ledger, .. } = self.session();
        let headroom = Box::pin(headroom::keep_watch(cx, || vec![ledger.read(Clone::clone).into()]));
        tokio::select! { biased; done = self.attending(true, work) => done, never = headroom => never }
    }

    /// A reload fails a verify until it has been repaired, so that gets as long as any fault that may pass.
    pub(super) async fn check(&mut self, holding: bool, no_traffic: &Words) -> Result<(), Halt> {
        let ChangeSession { cx, ledger, .. } = self.session();
        if self.progress().is_some_and(|it| it.has_run_its_command()) {
            return Ok(());
        }
        let ask = async {
            let began = Instant::now();
            loop {
                let change = Some(ledger.read(Clone::clone).into());
                let question = Question { change, holding, no_traffic: no_traffic.clone() };
                let verdict = verify::look(cx, &question).await?.verdict;
                if verdict.outcome() == Outcome::Done || began.elapsed() > cx.fleet.timeout * 2 {
                    return Ok(question.answered(cx, &verdict));
                }
                tokio::time::sleep(ASK_AGAIN_AFTER).await;
            }
        };
        let verification =
            self.holding(ask).await?.map_err(|refusal: Refusal| Halt::Stopped(refusal.cause()))?;
        let found = verification.found.clone();
        ledger.record(Event::Verified { verification });
        found.map_or(Ok(()), |found| Err(Halt::Stopped(format!("NOT VERIFIED: {found}"))))
    }

    pub(super) async fn command(
        &mut self,
        step: &Title,
        line: &str,
        timeout: Option<Period>,
    ) -> Result<(), Halt> {
        let session @ ChangeSession { cx, ledger, key, .. } = self.session();
        let Some(progress) = self.progress().filter(|it| !it.has_run_its_command()) else { return Ok(()) };
        if session.halt.get().is_cancelled() {
            return Err(Halt::Interrupted);
        }
        let (target, place) = (Target::Step { step: step.clone() }, format!("step-{}", progress.done + 1));
        let environment = [("HAFLEET_CHANGE", key.id.to_string()), ("HAFLEET_STEP", step.to_string())];
        let limit = timeout.unwrap_or(Period(Period::LONGEST));
        let run = command::on_this_machine(session, &target, &place, line, &environment, limit);
        self.is_judged = false;
        let ran = self.watching(command::to_its_end(self.reconcilers, run)).await;
        let (end, output) =
            ran.map_err(|failure| Halt::Stopped(format!("the command has not run: {failure}")))?;
        ledger.record(Event::RunEnded { target, end, output: output.clone() });
        match end {
            _ if cx.stop.is_cancelled() => Err(Halt::Interrupted),
            RunEnd::Succeeded => ledger.check().await.map_err(Halt::because),
            _ => Err(Halt::Stopped(format!("the command has failed: {output}"))),
        }
    }

    pub(super) async fn confirm(&mut self, step: &Title, question: &str) -> Result<(), Halt> {
        let ChangeSession { cx, ledger, .. } = self.session();
        let ask = async {
            ledger.sync().await.ok()?;
            cx.asked.forget_typing();
            for _ in 0..MOST_TRIES {
                let text = format!("{step}: {question} Type yes or no: ");
                let typed = cx.asked.answer(text, &["yes", "y", "no", "n"]).await?;
                match &typed.trim().to_lowercase()[..] {
                    "yes" | "y" => return Some(true),
                    "no" | "n" => return Some(false),
                    _ => {}
                }
            }
            None
        };
        match self.holding(ask).await? {
            Some(true) => Ok(()),
            Some(false) => Err(Halt::Stopped(format!("the answer is no: {question}"))),
            None => Err(Halt::Stopped(format!("nobody has answered: {question}"))),
        }
    }

    pub(super) async fn wait(&mut self, length: Period) -> Result<(), Halt> {
        let cx = &self.session().cx;
        cx.sink.run(RunNews::Until(Some(cx.clock.now() + length.0)));
        self.holding(tokio::time::sleep(length.0)).await
    }
}
