//! Carries out a confirmed plan: takes the change, records the step, rolls the waves, plans again
//! for whatever has come up meanwhile, and ends with the verdict.

mod admission;
mod judge;
mod replan;
mod round;
mod wave_checks;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    sync::Arc,
};

use tokio::time::Instant;

use self::round::Round;
use super::{
    Context, Failure, Prepared, Refusal,
    gates::Gates,
    pace::{Halt, Pacer},
    reconcilers::Reconcilers,
    session::ChangeSession,
};
use crate::{
    change::Change,
    decide::verdict::Problem,
    events::{Activity, RunNews},
    journal::Ledger,
    model::{Closure, Event, HolderRole, NodeName, Observation, Outcome, Record, Stage, Summary},
    plan::{self, Plan},
};

/// Each round after the first takes up what changed during the one before.
const MOST_ROUNDS: usize = 5;

/// What lasts from one round of waves to the next.
struct Rollout<'a> {
    session: &'a ChangeSession,
    reconcilers: &'a Reconcilers,
    prepared: &'a Prepared,
    has_rivals: Cell<bool>,
    waves_begun: Cell<usize>,
    rows_changed: Cell<usize>,
    failed: RefCell<BTreeMap<NodeName, (Stage, Failure)>>,
    gates: Gates<'a>,
    /// Its reads came after every write, so they can serve the verdict too.
    last_gate_looked: Cell<Option<Instant>>,
}

pub async fn execute(cx: &Arc<Context>, prepared: Prepared) -> Result<Summary, Refusal> {
    // Every caller would otherwise carry a copy of this large future on its stack.
    Box::pin(run(cx, prepared)).await
}

async fn run(cx: &Arc<Context>, mut prepared: Prepared) -> Result<Summary, Refusal> {
    let started = Instant::now();
    let Prepared { plan, change, .. } = &prepared;
    let ledger = cx
        .open_ledger(&change.id, HolderRole::Rollout)
        .await
        .map_err(|error| Refusal::busy(change, error))?;
    let has_rivals = match ledger.exclusively(admission::admit(cx, &ledger, &prepared)).await {
        Ok(others) => !others.is_empty(),
        Err(refusal) => {
            let _ = ledger.close().await;
            return Err(refusal);
        }
    };
    plan.stages.first().inspect(|it| cx.sink.run(RunNews::Title(format!("{}: {}", it.stage, it.title))));
    let nodes = change.members.keys().cloned().collect();
    cx.sink.run(RunNews::Took { change: change.id.clone(), expires: change.expires(), nodes });
    let session =
        ChangeSession::begin(cx, ledger, prepared.only, plan.stages.first().map(|stage| &stage.options));
    let reconcilers = Reconcilers::new(session.clone());
    prepared.nodes.iter().for_each(|node| drop(reconcilers.of(node)));

    let observations = std::mem::take(&mut prepared.observations);
    let change = &prepared.change;
    let rollout = Rollout::new(&reconcilers, &prepared, observations, has_rivals);
    let run = async {
        let rolled = Box::pin(rollout.roll()).await;
        Box::pin(rollout.judge(rolled)).await
    };
    let halt_if_broken = async {
        session.ledger.broken().await;
        session.halt.cancel();
        std::future::pending().await
    };
    let (mut summary, restored) =
        tokio::select! { biased; never = halt_if_broken => never, judged = run => judged };
    drop(rollout);
    summary.elapsed_ms = started.elapsed().as_millis() as u64;
    let last_words = |session: &ChangeSession| {
        let closed = session
            .ledger
            .read(|change| if restored { end_of_restore(change, &cx.operator) } else { Vec::new() });
        session.ledger.record_all(closed.into_iter().chain([Event::Ended(summary.clone())]));
    };
    if let Err(error) = reconcilers.end(last_words).await {
        (summary.outcome, summary.stopped_by) = (Outcome::Incomplete, Some(error.to_string()));
        cx.sink
            .publish(Some(&change.id), Record { at: cx.clock.now(), event: Event::Ended(summary.clone()) });
    }
    cx.sink.run(RunNews::Wave(None));
    cx.sink.run(RunNews::Until(None));
    Ok(summary)
}

fn end_of_restore(change: &Change, operator: &str) -> Vec<Event> {
    let closed = Event::Closed { how: Closure::Restored, operator: operator.into() };
    match &change.roll {
        Some(progress) => {
            let (number, of) = (progress.done + 1, progress.roll.batches.len());
            (number <= of)
                .then_some(Event::BatchDone { number, of })
                .into_iter()
                .chain((number >= of).then_some(closed))
                .collect()
        }
        None if change.part.is_some() && !change.is_spent() => {
            vec![Event::PartRestored { operator: operator.into() }]
        }
        None => vec![closed],
    }
}

impl<'a> Rollout<'a> {
    fn new(
        reconcilers: &'a Reconcilers,
        prepared: &'a Prepared,
        observations: BTreeMap<NodeName, Observation>,
        has_rivals: bool,
    ) -> Self {
        let session = &reconcilers.session;
        Self {
            session,
            reconcilers,
            prepared,
            has_rivals: has_rivals.into(),
            waves_begun: Cell::new(0),
            rows_changed: Cell::new(0),
            failed: RefCell::default(),
            last_gate_looked: Cell::new(None),
            gates: Gates::new(&session.cx, &prepared.change, &observations, |event| {
                session.ledger.record(event)
            }),
        }
    }

    fn cx(&self) -> &Context {
        &self.session.cx
    }

    fn ledger(&self) -> &Ledger {
        &self.session.ledger
    }

    fn has_failed(&self, node: &NodeName) -> bool {
        self.failed.borrow().contains_key(node)
    }

    fn fail(&self, stage: Stage, node: &NodeName, failure: Failure) {
        self.ledger().record(Event::Failed { stage, node: node.clone(), error: failure.to_string() });
        self.reconcilers.of(node).show(Activity::Failed(failure.to_string()));
        self.failed.borrow_mut().insert(node.clone(), (stage, failure));
    }

    async fn roll(&self) -> Result<(), Halt> {
        self.roll_round(&self.prepared.plan).await?;
        for _ in 1..MOST_ROUNDS {
            let Some(plan) = self.unless_halted(self.replan()).await?? else { break };
            self.roll_round(&plan).await?;
        }
        self.last_gate_looked.set(self.unless_halted(self.last_gate()).await??);
        Ok(())
    }

    async fn unless_halted<T>(&self, work: impl Future<Output = T>) -> Result<T, Halt> {
        self.session.halt.run_until_cancelled(work).await.ok_or(Halt::Interrupted)
    }

    async fn roll_round(&self, plan: &Plan) -> Result<(), Halt> {
        let (cx, begun) = (self.cx(), self.waves_begun.get());
        cx.sink.run(RunNews::Wave(Some((begun, begun + plan.wave_count()))));
        for stage in &plan.stages {
            let selected = stage.idle.iter().chain(stage.waves.iter().flat_map(|wave| &wave.nodes));
            selected.for_each(|name| self.reconcilers.of(name).show(Activity::Waiting));
        }
        for (name, why) in plan.unreachable.iter().filter(|(name, _)| !self.has_failed(name)) {
            let has_work = |stage: &Stage| {
                self.ledger()
                    .read(|change| plan::nodes_of(change, *stage).iter().any(|node| node.name == *name))
            };
            if let Some(stage) = plan.stages.iter().map(|stage| stage.stage).find(has_work) {
                self.fail(stage, name, Problem::Failed(why.clone()).into());
            }
        }
        let round = Round::new(self, plan);
        Pacer { work: &round, steering: &cx.steering, stop: &self.session.halt, sink: &cx.sink }
            .roll(&plan.stages, begun > 0)
            .await
    }
}
