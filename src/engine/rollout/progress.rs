//! The work behind the pacer: visits nodes, and keeps the score.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
};

use crate::{
    engine::{
        Context, Prepared,
        apply_stage::Visited,
        error_gate::ErrorGate,
        keeper::NodeReconciler,
        pace::{Halt, Work},
        session::ChangeSession,
    },
    journal::Ledger,
    model::{Event, NodeName, Observation, Options, Stage, StepKind, text},
    node::Failure,
    plan::{self, Plan, StagePlan, Wave},
    view::Activity,
};

pub(super) struct Failed<'a> {
    stage: &'a StagePlan,
    pub(super) why: String,
    stops_the_waves: bool,
}

pub(super) struct Rollout<'a> {
    pub(super) tenure: &'a ChangeSession,
    pub(super) plan: &'a Plan,
    waves_begun: Cell<usize>,
    pub(super) failed: RefCell<BTreeMap<NodeName, Failed<'a>>>,
    /// A gate or guard that stopped one lane stops them all.
    halted: RefCell<Option<String>>,
    pub(super) visited: RefCell<Vec<(&'a NodeReconciler, Visited)>>,
    pub(super) errors: tokio::sync::Mutex<ErrorGate>,
}

impl<'a> Rollout<'a> {
    pub(super) fn new(tenure: &'a ChangeSession, prepared: &'a Prepared) -> Self {
        let mut errors = ErrorGate::default();
        // A resumed run answers for what the interrupted one moved.
        for (name, before) in &prepared.change.load_before {
            if let (Some(keeper), Some(Observation::Up(mark))) =
                (tenure.keepers.get(name), prepared.observations.get(name))
            {
                errors.follow(keeper.node(), before.clone(), mark.clone());
            }
        }
        let rollout = Self {
            tenure,
            plan: &prepared.plan,
            waves_begun: Cell::new(0),
            failed: RefCell::default(),
            halted: RefCell::default(),
            visited: RefCell::default(),
            errors: errors.into(),
        };
        for (name, why) in &prepared.plan.unreachable {
            let has_work = |stage: &&StagePlan| {
                plan::nodes_of(&prepared.change, stage.stage).iter().any(|node| node.name == *name)
            };
            if let Some(stage) = prepared.plan.stages.iter().find(has_work) {
                rollout.fail(stage, name, Failure::Incomplete(why.clone()));
            }
        }
        rollout
    }

    pub(super) fn cx(&self) -> &Context {
        &self.tenure.duty.cx
    }

    pub(super) fn ledger(&self) -> &Ledger {
        &self.tenure.duty.ledger
    }

    fn fail(&self, stage: &StagePlan, node: &NodeName, failure: Failure) {
        let Some(stage) = self.plan.stages.iter().find(|planned| planned.stage == stage.stage) else {
            return;
        };
        self.ledger().record(Event::Failed {
            stage: stage.stage,
            node: node.clone(),
            error: failure.to_string(),
        });
        self.cx().sink.view(self.tenure.keepers[node].node(), |view| {
            view.activity = Activity::Failed(failure.to_string())
        });
        let stops_the_waves = matches!(failure, Failure::Unsafe(_) | Failure::Store(_));
        self.failed
            .borrow_mut()
            .insert(node.clone(), Failed { stage, why: failure.to_string(), stops_the_waves });
    }

    pub(super) fn number(&self, wave: &Wave) -> usize {
        self.plan
            .stages
            .iter()
            .flat_map(|stage| &stage.waves)
            .position(|it| std::ptr::eq(it, wave))
            .unwrap_or(0)
            + 1
    }
}

impl Work for Rollout<'_> {
    async fn admit(&self, stage: &StagePlan, wave: &Wave) -> Result<(), Halt> {
        let admitted = async {
            let since = self.gates(&stage.options, wave).await?;
            self.guards(stage, wave, since).await
        };
        admitted.await.map_err(|why| Halt::Stopped(self.halted.borrow_mut().insert(why).clone()))
    }

    fn begin(&self, stage: &StagePlan, wave: &Wave) {
        let of = self.plan.wave_count();
        self.waves_begun.set(self.waves_begun.get() + 1);
        self.cx().sink.board(|board| {
            board.run.title = format!("{}: {}", stage.stage, stage.title);
            board.run.wave = Some((self.waves_begun.get(), of));
            board.run.interval = stage.options.interval.0;
        });
        self.ledger().record(Event::Wave {
            stage: stage.stage,
            zone: wave.zone.clone(),
            number: self.number(wave),
            of,
            nodes: wave.nodes.clone(),
        });
    }

    async fn apply_stage(&self, stage: &StagePlan, node: &NodeName) {
        // A node that failed one stage keeps what a later one would take away, such as its canary.
        if self.failed.borrow().contains_key(node) {
            return;
        }
        let keeper = &self.tenure.keepers[node];
        keeper.working("reading");
        match keeper.apply_stage(stage.stage, &stage.options).await {
            Ok(visited) => {
                let (changed, sessions) = (visited.changed, keeper.sessions(&visited.taken_out));
                self.ledger().record(Event::Done {
                    stage: stage.stage,
                    node: node.clone(),
                    changed,
                    sessions,
                });
                let mut later = self
                    .plan
                    .stages
                    .iter()
                    .skip_while(|it| it.stage != stage.stage)
                    .skip(1)
                    .flat_map(|it| &it.waves);
                let activity = if later.any(|wave| wave.nodes.contains(node)) {
                    Activity::Waiting
                } else {
                    Activity::Done
                };
                self.cx().sink.view(keeper.node(), |view| view.activity = activity);
                self.visited.borrow_mut().push((keeper, visited));
                let Some(mark) = keeper.link.last() else { return };
                let before = self.ledger().read(|change| {
                    match (stage.stage, change.step(stage.stage.step()).step.kind) {
                        (Stage::Undo(_), StepKind::Shutdown) => Some(mark.backends.clone()),
                        _ => change.load_before.get(node).filter(|_| changed > 0).cloned(),
                    }
                });
                if let Some(before) = before {
                    self.errors.lock().await.follow(keeper.node(), before, mark);
                }
            }
            Err(Failure::Interrupted) => {}
            Err(failure) => self.fail(stage, node, failure),
        }
    }

    fn blocked(&self, options: &Options) -> Option<String> {
        let failed = self.failed.borrow();
        let unsafe_node = failed
            .iter()
            .find(|(_, failed)| failed.stops_the_waves)
            .map(|(node, _)| format!("it is not safe to go on after {node}"));
        let over = || {
            format!(
                "{} failed; --max-failures is {}",
                text::count(failed.len(), "node"),
                options.max_failures
            )
        };
        self.halted
            .borrow()
            .clone()
            .or(unsafe_node)
            .or_else(|| (failed.len() > options.max_failures).then(over))
    }

    async fn retry(&self) {
        let again = self.failed.take();
        futures::future::join_all(again.iter().map(|(node, failed)| self.apply_stage(failed.stage, node)))
            .await;
    }
}
