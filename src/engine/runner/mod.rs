//! Plays a program, from its admission to its last verdict, with one lock and one set of reconcilers.

mod command;
mod going_back;
mod loading;
mod output;
mod runbook;
mod unknown_runs;
mod watching;

pub use runbook::step_in_hand;
pub use unknown_runs::{UnknownRun, UnknownRuns};

use std::{collections::BTreeMap, ops::Range, rc::Rc, sync::Arc, time::Duration};

use futures::{FutureExt, future::LocalBoxFuture};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    Context, Refusal, Watched, admission,
    pace::Halt,
    prepare::{self, Prepared},
    reconcilers::Reconcilers,
    rollout::Rollout,
    session::ChangeSession,
    watch::TICK,
};
use crate::{
    change::Change,
    events::RunNews,
    journal::{Known, StoreError},
    model::{
        Batch, ChangeId, Closure, Event, HolderRole, Instruction, NodeName, Options, Outcome, Record,
        RollKind, Snapshot, Summary, text,
    },
    plan::{Plan, guards::Objection},
    program::Program,
};

/// How often a move that has to wait is planned again.
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(500);
const MOST_VERDICTS: usize = 5;

/// A change that no other run has, as a program is made from it.
pub struct Current {
    pub change: Change,
    pub is_watched: bool,
}

/// A program whose first write is next.
pub struct Planned {
    program: Program,
    first: Prepared,
}

impl Planned {
    pub fn plan(&self) -> &Plan {
        &self.first.plan
    }
}

pub struct Played {
    pub outcome: Outcome,
    /// For a program that ends in a watch.
    pub watched: Option<Watched>,
}

impl Context {
    /// The change of that name, which is empty if there is none.
    pub async fn current_or_new(&self, id: &ChangeId) -> Result<Current, Refusal> {
        match self.lookup(id).await? {
            Some(known) => self.unless_busy(known),
            None => Ok(Current {
                change: Change::new(id.clone(), self.inventory().name.clone()),
                is_watched: false,
            }),
        }
    }

    pub async fn current(&self, id: &ChangeId) -> Result<Current, Refusal> {
        self.unless_busy(self.find(id).await?)
    }

    fn unless_busy(&self, known: Known) -> Result<Current, Refusal> {
        let change = Arc::unwrap_or_clone(known.change?);
        match known.listing.holder {
            Some(holder)
                if holder.doing == HolderRole::Rollout && self.takes_over.get() != Some(holder.since) =>
            {
                Err(Refusal::busy(&change, StoreError::Busy(holder)))
            }
            holder => {
                Ok(Current { change, is_watched: holder.is_some_and(|it| it.doing == HolderRole::Watch) })
            }
        }
    }
}

/// Reads the fleet and plans. Nothing is written.
pub async fn plan(cx: &Context, current: Current, program: Program) -> Result<Planned, Refusal> {
    let first = Box::pin(async {
        super::namesakes::check_moves(cx, &current.change).await?;
        prepare::first_move(cx, current.change, &program, current.is_watched).await
    });
    let first = cx.stop.run_until_cancelled(first).await.ok_or(Refusal::Interrupted)??;
    Ok(Planned { program, first })
}

pub async fn play(cx: &Arc<Context>, planned: Planned) -> Result<Played, Refusal> {
    let (id, last) = (planned.plan().change.clone(), planned.program.instructions.last().cloned());
    if let Some((command, nodes)) = &planned.program.check {
        Box::pin(loading::check(cx, command, nodes)).await?;
    }
    let ran = cx.following_inventory(run(cx, planned)).await?;
    match last {
        Some(Instruction::Watch { length }) if !cx.stop.is_cancelled() => {
            Box::pin(watching::after(cx, &id, ran, length)).await
        }
        _ => Ok(Played { outcome: ran.summary.outcome, watched: None }),
    }
}

/// Plays a program that nobody is asked about.
pub(super) async fn play_unasked(
    cx: &Arc<Context>,
    current: Current,
    program: Program,
) -> Result<Summary, Refusal> {
    let planned = plan(cx, current, program).await?;
    if !planned.plan().refusals.is_empty() {
        return Err(Objection(planned.first.plan.refusals).into());
    }
    Ok(run(cx, planned).await?.summary)
}

/// What a run leaves for the watch that may follow it.
struct Ran {
    summary: Summary,
    /// Those of its last stage.
    options: Option<Options>,
    inverse: Option<Instruction>,
}

fn run(cx: &Arc<Context>, Planned { program, first }: Planned) -> LocalBoxFuture<'_, Result<Ran, Refusal>> {
    Box::pin(async move {
        let (started, id) = (Instant::now(), first.plan.change.clone());
        let ledger = cx
            .open_ledger(&id, HolderRole::Rollout)
            .await
            .map_err(|error| Refusal::busy(&first.draft.change, error))?;
        let has_rivals = match admission::admit(cx, &ledger, &first).await {
            Ok(has_rivals) => has_rivals,
            Err(refusal) => {
                let _ = ledger.close().await;
                return Err(refusal);
            }
        };
        let session = ChangeSession::begin(cx, ledger);
        runbook::show_steps(&session);
        let reconcilers = Reconcilers::new(session.clone());
        let mut runner = Runner {
            inverse: program.inverse(program.start, &first.draft.change, &first.plan.stages),
            rollout: Rollout::begin(&reconcilers, first, has_rivals),
            program: Rc::new(program),
            is_admitted: true,
            has_failed: false,
            reconcilers: &reconcilers,
            is_judged: false,
            before_command: None,
            went_wrong: None,
            summary: Summary::default(),
            rows_changed: 0,
            closing: Vec::new(),
        };
        let halt_if_broken = async {
            if cx.wind_down.run_until_cancelled(session.ledger.broken()).await.is_none() {
                match session.ledger.read(|change| change.runbook().is_some() && change.roll().is_none()) {
                    true => cx.stop.cancel(),
                    false => {
                        cx.sink.progress(None, "finishing the current batch; a second signal stops at once")
                    }
                }
            }
            session.ledger.broken().await;
            session.halt.get().cancel();
            std::future::pending().await
        };
        tokio::select! { biased; never = halt_if_broken => never, () = Box::pin(runner.play()) => {} }

        let Runner { mut summary, closing, inverse, rollout, rows_changed, .. } = runner;
        summary.rows_changed = rows_changed + rollout.rows_changed.get();
        summary.elapsed_ms = started.elapsed().as_millis() as u64;
        let options = rollout.plan.stages.last().map(|stage| stage.options.clone());
        drop(rollout);
        let last_words = closing.into_iter().chain([Event::Ended(summary.clone())]);
        if let Err(error) = reconcilers.end(last_words).await {
            (summary.outcome, summary.stopped_by) = (Outcome::Incomplete, Some(error.to_string()));
            cx.sink.publish(Some(&id), Record { at: cx.clock.now(), event: Event::Ended(summary.clone()) });
        }
        cx.sink.run(RunNews::Wave(None));
        cx.sink.run(RunNews::Until(None));
        Ok(Ran { summary, options, inverse })
    })
}

struct Runner<'a> {
    program: Rc<Program>,
    /// Whether the next move is on record already, as a run's first is.
    is_admitted: bool,
    /// A roll's command or gate has failed.
    has_failed: bool,
    reconcilers: &'a Reconcilers,
    /// The latest move, what undoes it, and whether it has had its verdict.
    rollout: Rollout<'a>,
    inverse: Option<Instruction>,
    is_judged: bool,
    /// The nodes as they were when the latest command began, until the move after it.
    before_command: Option<BTreeMap<NodeName, Arc<Snapshot>>>,
    /// What is to stop the job once its batch is back.
    went_wrong: Option<String>,
    /// The latest verdict.
    summary: Summary,
    /// By the moves before the latest.
    rows_changed: usize,
    /// Recorded with the end of the run, when nothing writes any more.
    closing: Vec<Event>,
}

impl<'a> Runner<'a> {
    fn session(&self) -> &'a ChangeSession {
        &self.reconcilers.session
    }

    async fn play(&mut self) {
        let is_in_a_runbook = self.program.is_in_a_runbook;
        let mut played =
            if is_in_a_runbook { Box::pin(self.play_runbook()).await } else { self.play_program().await };
        if let Err(halt) = &played
            && let Some(undo) = self.undo()
        {
            let gives_up = Some(format!("{}; the roll is undone", halt.clone().why(&self.summary)));
            (self.program, self.went_wrong, self.before_command) =
                (Rc::new(Program { gives_up, ..undo }), None, None);
            played = Box::pin(self.play_program()).await;
        }
        if let Err(halt) = played {
            self.stop(halt).await;
            self.name_the_step();
        }
    }

    async fn play_program(&mut self) -> Result<(), Halt> {
        let program = self.program.clone();
        let (all, start) = (&program.instructions, program.start);
        let way_back = (start..all.len()).find(|at| matches!(all[*at], Instruction::Always));
        let mut played = self.play_part(start..way_back.unwrap_or(all.len())).await;
        if let Some(way_back) = way_back {
            let given_up = played.err().map(|halt| halt.why(&self.summary));
            self.session().ledger.record_all(given_up.clone().map(|why| Event::GivenUp { why }));
            played = self.play_part(way_back..all.len()).await;
            played = played.and(given_up.map_or(Ok(()), |why| Err(Halt::Stopped(why))));
        }
        played.and(program.gives_up.clone().map_or(Ok(()), |why| Err(Halt::Stopped(why))))
    }

    async fn play_part(&mut self, part: Range<usize>) -> Result<(), Halt> {
        for at in part {
            let played = self.play_one(at).await;
            played.inspect_err(|halt| self.note_failure(at, halt))?;
            // A verdict that ends a batch has moved the position on with it.
            if self.program.is_job
                && !matches!(self.program.instructions[at], Instruction::Verify { ends_batch: Some(_) })
                && self.closing.is_empty()
            {
                self.session().ledger.record(Event::Position { next: at + 1 });
            }
        }
        Ok(())
    }

    async fn play_one(&mut self, at: usize) -> Result<(), Halt> {
        let (session, program) = (self.session(), self.program.clone());
        let instruction = &program.instructions[at];
        tracing::debug!(target: "hafleet::instruction", "{}", <&str>::from(instruction));
        match instruction {
            a_move @ (Instruction::Hold { .. } | Instruction::LetGo { .. } | Instruction::Finish { .. }) => {
                if at != program.start
                    && matches!(a_move, Instruction::Hold { .. })
                    && session.cx.wind_down.is_cancelled()
                {
                    return Err(Halt::Interrupted);
                }
                if self.is_admitted || at != program.start {
                    self.announce_batch(a_move).await?;
                }
                if !std::mem::take(&mut self.is_admitted) {
                    self.admit(a_move, Some(&*program).filter(|_| at == program.start)).await?;
                    if at == program.start && program.is_in_a_runbook {
                        self.announce_batch(a_move).await?;
                    }
                    let served = self
                        .before_command
                        .take()
                        .and_then(|before| command::served_since(self.reconcilers, &before));
                    self.went_wrong = self.went_wrong.take().or(served);
                    self.inverse =
                        self.program.inverse(at, &self.rollout.draft.change, &self.rollout.plan.stages);
                }
                Box::pin(self.rollout.roll()).await
            }
            Instruction::Gate => self.attending(true, Box::pin(self.rollout.gate())).await,
            Instruction::Verify { ends_batch } => self.verify(at, *ends_batch).await,
            Instruction::Run { batch } => {
                self.before_command = Some(command::last_seen(self.reconcilers));
                let run = Box::pin(command::run(self.reconcilers, batch));
                self.went_wrong = self.attending(batch.kind == RollKind::Machines, run).await?;
                Ok(())
            }
            Instruction::Rest { length } if length.0.is_zero() => Ok(()),
            Instruction::Rest { length } => {
                session.cx.sink.progress(None, format!("next batch in {length}"));
                let rest = session.cx.wind_down.run_until_cancelled(Box::pin(self.rollout.rest(*length)));
                let rested = self.attending(true, session.unless_halted(rest)).await?;
                rested.unwrap_or(Ok(())).inspect_err(|_| self.is_judged = false)
            }
            Instruction::Check { holding, no_traffic } => Box::pin(self.check(*holding, no_traffic)).await,
            Instruction::Command { step, command, timeout } => {
                Box::pin(self.command(step, command, *timeout)).await
            }
            Instruction::Confirm { step, question } => Box::pin(self.confirm(step, question)).await,
            Instruction::Wait { length } => Box::pin(self.wait(*length)).await,
            Instruction::Always => {
                session.cx.steering.unpause(&session.cx.sink);
                self.reconcilers.outlast_interruptions().await;
                Ok(())
            }
            Instruction::Watch { .. } => Ok(()),
        }
    }

    async fn announce_batch(&self, a_move: &Instruction) -> Result<(), Halt> {
        let ChangeSession { cx, ledger, .. } = self.session();
        let Some(Batch { number, of, targets, .. }) = ledger.read(|change| change.roll()?.batch().cloned())
        else {
            return Ok(());
        };
        // Records are shown once they are durable, and those of the batch before go first.
        ledger.sync().await.map_err(Halt::because)?;
        cx.sink.run(RunNews::Batches(number - 1, of));
        if matches!(a_move, Instruction::Hold { .. }) {
            cx.sink.progress(None, format!("batch {number} of {of}: {}", text::some_of(targets, 6)));
        }
        Ok(())
    }

    /// Plans and records a later move, which may be the one that `begins` another program. It waits for a node as a
    /// wave does, and for another run that is in its way as a gate does.
    async fn admit(&mut self, a_move: &Instruction, begins: Option<&Program>) -> Result<(), Halt> {
        let (session, began, mut said) = (self.session(), Instant::now(), false);
        let patience = if let Instruction::Hold { asks } = a_move {
            asks.first().map(|ask| ask.options.gate_timeout.0)
        } else {
            None
        };
        let mut first_fault = None;
        let (prepared, has_rivals) = loop {
            let admitted = async {
                let (cx, change) = (&session.cx, session.ledger.read(Clone::clone));
                let prepared = match begins {
                    Some(step) if step.is_in_a_runbook => runbook::first_move(cx, change, step).boxed_local(),
                    _ => {
                        let opening = begins.map(|it| it.opening.clone()).unwrap_or_default();
                        prepare::next_move(cx, change, opening, a_move).boxed_local()
                    }
                };
                let prepared = session.unless_halted(prepared).await.map_err(|_| Refusal::Interrupted)??;
                admission::admit(&session.cx, &session.ledger, &prepared)
                    .await
                    .map(|has_rivals| (prepared, has_rivals))
            };
            match admitted.await {
                Ok(admitted) => break admitted,
                Err(Refusal::Interrupted) => return Err(Halt::Interrupted),
                Err(Refusal::Preflight { .. })
                    if first_fault.get_or_insert_with(Instant::now).elapsed()
                        < session.cx.fleet.timeout * 2 => {}
                Err(refusal @ (Refusal::Claimed(_) | Refusal::Guard(_)))
                    if began.elapsed() < patience.unwrap_or(session.check_timeout.get())
                        && session.has_a_running_rival().await =>
                {
                    if !std::mem::replace(&mut said, true) {
                        session
                            .cx
                            .sink
                            .progress(None, format!("waiting for another run: {}", refusal.cause()));
                    }
                }
                Err(refusal) => return Err(Halt::Stopped(refusal.cause())),
            }
            session.unless_halted(tokio::time::sleep(ASK_AGAIN_AFTER)).await?;
        };
        let before =
            std::mem::replace(&mut self.rollout, Rollout::begin(self.reconcilers, prepared, has_rivals));
        self.rows_changed += before.rows_changed.get();
        self.is_judged = false;
        Ok(())
    }

    async fn verify(&mut self, at: usize, ends_batch: Option<(usize, usize)>) -> Result<(), Halt> {
        let (session, is_last) =
            (self.session(), !self.program.instructions[at..].iter().any(Instruction::is_move));
        let mut restored;
        (self.summary, restored) = Box::pin(self.rollout.judge(Ok(()), is_last)).await;
        // A node that reloads during the verdict may have rows to return again.
        let mut more = 0..MOST_VERDICTS;
        while restored
            && session.ledger.read(|change| change.held().any(|(.., hold)| hold.is_returning()))
            && more.next().is_some()
        {
            session.unless_halted(tokio::time::sleep(ASK_AGAIN_AFTER)).await?;
            (self.summary, restored) = Box::pin(self.rollout.judge(Ok(()), is_last)).await;
        }
        self.is_judged = true;
        let batch_done = ends_batch.map(|(number, of)| Event::BatchDone { number, of });
        if restored && is_last {
            self.closing = batch_done.into_iter().chain([self.end_of_restore()]).collect();
        } else if restored {
            session.ledger.record_all(batch_done.into_iter().chain([Event::Position { next: at + 1 }]));
        }
        match self.summary.outcome {
            Outcome::Done => self.went_wrong.take().map_or(Ok(()), |why| Err(Halt::Stopped(why))),
            Outcome::Incomplete => Err(Halt::NotDone),
            Outcome::Interrupted => Err(Halt::Interrupted),
        }
    }

    fn end_of_restore(&self) -> Event {
        let operator = self.session().cx.operator.clone();
        self.session().ledger.read(|change| match change.runbook() {
            _ if change.part.is_some() && (!change.is_spent() || change.roll().is_some()) => {
                Event::PartRestored { operator }
            }
            Some(_) => Event::Restored { operator },
            None => Event::Closed { how: Closure::Restored, operator },
        })
    }

    /// Keeps the holds as a watcher does while `work` goes on. The reconcilers repair by themselves.
    async fn attending<T>(&self, follows_inventory: bool, work: impl Future<Output = T>) -> T {
        let (session, over) = (self.session(), CancellationToken::new());
        let attend = async {
            let mut followed = None;
            while over.run_until_cancelled(tokio::time::sleep(TICK)).await.is_some() {
                if let Err(error) = session.ledger.check().await {
                    return session.cx.sink.alarm(
                        None,
                        format!("the holds of {} are NOT being repaired: {error}", session.key.id),
                    );
                }
                if follows_inventory && session.cx.has_new_inventory(&mut followed) {
                    self.reconcilers.follow_inventory(&self.rollout.draft.scope, false).await;
                }
            }
        };
        futures::future::join(work.inspect(|_| over.cancel()), attend).await.0
    }
}
