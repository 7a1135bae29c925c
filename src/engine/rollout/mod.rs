//! One move of a program: rolls the waves, plans again for whatever has come up meanwhile, and
//! gives the verdict when it is asked for.

mod judge;
mod replan;
mod round;
mod wave_checks;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
};

use tokio::time::Instant;

use self::round::Round;
use super::{
    Context, Failure,
    gates::{self, GateContext, Gates},
    pace::{Halt, Pacer},
    prepare::{Draft, Prepared},
    reconcilers::Reconcilers,
    session::ChangeSession,
};
use crate::model::Guard;
use crate::model::Period;
use crate::{
    decide::verdict::Problem,
    events::{Activity, RunNews},
    journal::Ledger,
    model::{Event, NodeName, Observation, Stage},
    plan::{self, Plan},
};

/// Each round after the first takes up what changed during the one before.
const MOST_ROUNDS: usize = 5;

/// What lasts from one round of waves to the next.
pub struct Rollout<'a> {
    session: &'a ChangeSession,
    reconcilers: &'a Reconcilers,
    pub plan: Plan,
    pub draft: Draft,
    has_rivals: Cell<bool>,
    waves_begun: Cell<usize>,
    pub rows_changed: Cell<usize>,
    failed: RefCell<BTreeMap<NodeName, (Stage, Failure)>>,
    gates: Gates<'a>,
    /// Its reads came after every write, so they can serve the verdict too.
    last_gate_looked: Cell<Option<Instant>>,
}

impl<'a> Rollout<'a> {
    /// For a move that has just been admitted.
    pub fn begin(
        reconcilers: &'a Reconcilers,
        Prepared { plan, draft, observations }: Prepared,
        has_rivals: bool,
    ) -> Self {
        let (session, change) = (&*reconcilers.session, &draft.change);
        let sink = &session.cx.sink;
        plan.stages.first().inspect(|it| sink.run(RunNews::Title(format!("{}: {}", it.stage, it.title))));
        sink.run(RunNews::Took {
            change: change.id.clone(),
            expires: change.expires(),
            nodes: change.members.keys().cloned().collect(),
        });
        session.only.set(draft.only);
        session.allowed.set(plan.stages.iter().flat_map(|it| it.options.allow.clone()).collect());
        plan.stages.first().inspect(|it| session.check_timeout.set(it.options.check_timeout.0));
        let takes_out = plan.stages.iter().flat_map(|it| &it.moves).any(|it| it.to > it.from);
        for reconciler in draft.nodes().iter().map(|node| reconcilers.of(&node.name)) {
            let read = observations.get(reconciler.name()).and_then(Observation::snapshot).cloned();
            // The verdict will want this, and it can be found out beside the waves.
            if let Some(worker) = read.as_ref().map(|it| it.worker).filter(|_| takes_out) {
                let remote = reconciler.remote.clone();
                tokio::spawn(async move { remote.strays(worker, false).await });
            }
            let stand_in = || gates::stand_in(&session.cx, change, reconciler.node(), &observations);
            reconciler.first_read.set(reconciler.first_read.get().or_else(stand_in).or(read));
        }
        let mut gates = Gates::new(&session.cx, change, &observations, |event| session.ledger.record(event));
        if change.roll().is_some() && !session.allows(Guard::FailedGate) {
            gates.errors.get_mut().shared_traffic = session.in_use.get();
        }
        Self {
            gates,
            session,
            reconcilers,
            plan,
            draft,
            has_rivals: has_rivals.into(),
            waves_begun: Cell::new(0),
            rows_changed: Cell::new(0),
            failed: RefCell::default(),
            last_gate_looked: Cell::new(None),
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

    pub async fn roll(&self) -> Result<(), Halt> {
        self.roll_round(&self.plan).await?;
        for _ in 1..MOST_ROUNDS {
            let Some(plan) = self.session.unless_halted(self.replan()).await?? else { break };
            self.roll_round(&plan).await?;
        }
        Ok(())
    }

    pub async fn gate(&self) -> Result<(), Halt> {
        self.last_gate_looked.set(self.session.unless_halted(self.last_gate()).await??);
        Ok(())
    }

    pub fn has_seen_errors(&self) -> bool {
        self.gates.has_seen_errors.get()
    }

    /// Lets `length` pass after the move, unless what it has moved goes bad.
    pub async fn rest(&self, length: Period) -> Result<(), Halt> {
        let options = self.plan.stages.last().map(|it| it.options.clone()).unwrap_or_default();
        self.gates.keep_watch(length, &options, GateContext::new(&self.session.key.id, "in the pause")).await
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
        Pacer { work: &round, steering: &cx.steering, stop: &self.session.halt.get(), sink: &cx.sink }
            .roll(&plan.stages, begun > 0)
            .await
    }
}
