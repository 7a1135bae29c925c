//! The work behind the pacer for one plan: applies its stages to nodes, and keeps the score.

use std::time::Duration;
use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use super::Rollout;
use crate::engine::gates::Followed;
use crate::{
    decide::{
        goal::{Obstacle, Unfit},
        idle::Subject,
    },
    engine::{
        Failure,
        gates::GateContext,
        pace::{Halt, Work},
        reconciler::NodeReconciler,
        stage::{self, StageEnd, StageWork, Turn},
    },
    events::{Activity, RunNews},
    model::{Event, NodeName, Options, Period, Stage, StepKind, text},
    plan::{Plan, StagePlan, Wave},
};

const FIRST_WAVE_POLL: Duration = Duration::from_millis(100);

pub(super) struct Round<'a> {
    pub rollout: &'a Rollout<'a>,
    plan: &'a Plan,
    waves_before: usize,
    /// The last stage that has a wave for each node.
    last_stages: BTreeMap<&'a NodeName, Stage>,
    /// Nodes that wait for the next round.
    deferred: RefCell<BTreeSet<NodeName>>,
    /// Nodes whose servers are on a ramp, with how many rows have changed.
    ramping: RefCell<BTreeMap<NodeName, usize>>,
    /// A gate or guard that stopped one lane stops them all.
    halted: RefCell<Option<Halt>>,
}

impl<'a> Round<'a> {
    pub fn new(rollout: &'a Rollout<'a>, plan: &'a Plan) -> Self {
        let nodes_of =
            |it: &'a StagePlan| it.waves.iter().flat_map(|wave| &wave.nodes).map(|node| (node, it.stage));
        Self {
            last_stages: plan.stages.iter().flat_map(nodes_of).collect(),
            rollout,
            plan,
            waves_before: rollout.waves_begun.get(),
            deferred: RefCell::default(),
            ramping: RefCell::default(),
            halted: RefCell::default(),
        }
    }

    fn halt_every_lane(&self, halt: &Halt) {
        self.halted.borrow_mut().get_or_insert_with(|| halt.clone());
    }

    /// The wave's number in the run, and how many there are so far.
    pub fn place_of(&self, wave: &Wave) -> (usize, usize) {
        let place =
            self.plan.stages.iter().flat_map(|stage| &stage.waves).position(|it| std::ptr::eq(it, wave));
        (self.waves_before + place.unwrap_or(0) + 1, self.waves_before + self.plan.wave_count())
    }

    async fn done(&self, stage: Stage, reconciler: &NodeReconciler, changed: usize) {
        let (rollout, node, mark) = (self.rollout, reconciler.name(), reconciler.remote.worker.last());
        reconciler.counted_from.set(mark.clone());
        let taken_out = Subject::Rows(reconciler.member(|member| member.held_by(stage.step())));
        let sessions = mark.as_ref().map_or(0, |snapshot| taken_out.usage(snapshot).open);
        rollout.ledger().record(Event::Done { stage, node: node.clone(), changed, sessions });
        rollout.rows_changed.set(rollout.rows_changed.get() + changed);
        let mut later = self.plan.stages.iter().skip_while(|it| it.stage != stage).skip(1);
        let has_more = later.any(|it| self.last_stages.get(node) == Some(&it.stage));
        reconciler.show(if has_more { Activity::Waiting } else { Activity::Done });
        self.follow_traffic(stage, reconciler, changed).await;
    }

    /// From here on, the built-in gate judges what the node has moved.
    async fn follow_traffic(&self, stage: Stage, reconciler: &NodeReconciler, changed: usize) {
        let (rollout, node) = (self.rollout, reconciler.node());
        let Some(mark) = reconciler.remote.worker.last() else { return };
        let first = reconciler.first_read.get();
        let followed = rollout.ledger().read(|change| match (stage, change.step(stage.step()).step.kind) {
            (Stage::Undo(_), StepKind::Shutdown) => Some(Followed::returned(node, mark, first.as_ref())),
            _ => Followed::rows(change, node, mark, first.as_ref()).filter(|_| changed > 0),
        });
        if let Some(followed) = followed {
            rollout.gates.moved.set(Some(tokio::time::Instant::now()));
            rollout.gates.errors.lock().await.follow(followed);
        }
    }
}

impl Work for Round<'_> {
    async fn admit(&self, stage: &StagePlan, wave: &Wave) -> Result<(), Halt> {
        let admitted = self.check_wave(stage, wave).await;
        admitted.inspect_err(|halt| self.halt_every_lane(halt))
    }

    async fn pause(&self, StagePlan { stage, options, .. }: &StagePlan, length: Period) -> Result<(), Halt> {
        let rollout = self.rollout;
        if rollout.ledger().read(|change| !change.step(stage.step()).reached.is_empty()) {
            return Ok(());
        }
        rollout.cx().sink.progress(None, format!("next share in {length}"));
        let context = GateContext::new(&rollout.session.key.id, "between the shares");
        rollout.session.unless_halted(rollout.gates.hold_for(length, options, context)).await?.map(drop)
    }

    fn begin(&self, stage: &StagePlan, wave: &Wave) {
        let (rollout, (number, of)) = (self.rollout, self.place_of(wave));
        rollout.waves_begun.set(rollout.waves_begun.get() + 1);
        let sink = &rollout.cx().sink;
        sink.run(RunNews::Title(format!("{}: {}", stage.stage, stage.title)));
        sink.run(RunNews::Wave(Some((rollout.waves_begun.get(), of))));
        sink.run(RunNews::Interval(stage.options.interval.0));
        rollout.ledger().record(Event::Wave {
            stage: stage.stage,
            zone: wave.zone.clone(),
            number,
            of,
            nodes: wave.nodes.clone(),
        });
    }

    async fn apply_stage(&self, StagePlan { stage, options, .. }: &StagePlan, node: &NodeName, turn: Turn) {
        let rollout = self.rollout;
        // A node that has not finished one stage keeps what a later one would take away, such as its canary.
        if rollout.has_failed(node)
            || self.deferred.borrow().contains(node)
            || self.ramping.borrow().contains_key(node)
        {
            return;
        }
        let reconciler = rollout.reconcilers.of(node);
        reconciler.working("reading");
        match stage::apply_stage(
            &reconciler,
            &StageWork { stage: *stage, options, turn, has_rivals: rollout.has_rivals.get() },
        )
        .await
        {
            Ok(StageEnd::Done { changed }) => self.done(*stage, &reconciler, changed).await,
            Ok(StageEnd::Ramping { changed }) => {
                reconciler.working("ramping");
                self.follow_traffic(*stage, &reconciler, 1).await;
                self.ramping.borrow_mut().insert(node.clone(), changed);
            }
            Ok(StageEnd::NeedsWave) => {
                reconciler.show(Activity::Waiting);
                self.deferred.borrow_mut().insert(node.clone());
            }
            Err(Failure::Interrupted) => {}
            Err(failure) => rollout.fail(*stage, node, failure),
        }
    }

    /// A node that starts has to wait for its first checks, and all can do that at once. But whoever has put gates or pauses
    /// between the waves may want to stop with the later nodes untouched.
    async fn prepare(&self, StagePlan { stage, options, .. }: &StagePlan, waves: &[Wave]) {
        let (Stage::Undo(step), [first, later @ ..]) = (stage, waves) else { return };
        let is_a_shutdown =
            self.rollout.ledger().read(|change| change.step(*step).step.kind == StepKind::Shutdown);
        if later.is_empty() || !is_a_shutdown || options.has_gates() || !options.interval.0.is_zero() {
            return;
        }
        // A node that cannot be reached may be by the time of its wave.
        let start =
            async |node: &NodeName| match stage::start_ahead(&self.rollout.reconcilers.of(node), *step).await
            {
                Ok(()) | Err(Failure::Interrupted | Failure::Node(_)) => {}
                Err(failure) => self.rollout.fail(*stage, node, failure),
            };
        let runs = |node: &NodeName| self.rollout.reconcilers.of(node).remote.worker.last().is_some();
        let first_has_started = async {
            while !first.nodes.iter().all(|node| runs(node) || self.rollout.has_failed(node)) {
                tokio::time::sleep(FIRST_WAVE_POLL).await;
            }
            !first.nodes.iter().any(|node| self.rollout.has_failed(node))
        };
        let waited = self
            .rollout
            .session
            .unless_halted(tokio::time::timeout(options.check_timeout.0, first_has_started));
        if matches!(waited.await, Ok(Ok(true))) {
            futures::future::join_all(
                later
                    .iter()
                    .flat_map(|wave| &wave.nodes)
                    .filter(|node| !self.rollout.has_failed(node))
                    .map(start),
            )
            .await;
        }
    }

    async fn finish(&self, StagePlan { stage, options, .. }: &StagePlan, wave: &Wave) -> Result<(), Halt> {
        let rollout = self.rollout;
        loop {
            let ramping =
                Vec::from_iter(wave.nodes.iter().filter(|node| self.ramping.borrow().contains_key(*node)));
            let Some(ramp) = options.ramp.as_ref().filter(|_| !ramping.is_empty()) else { return Ok(()) };
            rollout.cx().sink.progress(None, format!("next share in {}", ramp.interval));
            let gates = rollout.gates.hold_for(
                ramp.interval,
                options,
                GateContext::new(&rollout.session.key.id, "in the ramp"),
            );
            rollout.session.unless_halted(gates).await?.inspect_err(|halt| self.halt_every_lane(halt))?;
            rollout.session.unless_halted(rollout.cx().steering.unpaused()).await?;
            self.halted.borrow().clone().map_or(Ok(()), Err)?;
            let advance = async |node: &NodeName| {
                let reconciler = rollout.reconcilers.of(node);
                let advanced = stage::ramp::advance(&reconciler, *stage, options).await;
                let changed = (!matches!(advanced, Ok(false)))
                    .then(|| self.ramping.borrow_mut().remove(node))
                    .flatten();
                match advanced {
                    Ok(true) => self.done(*stage, &reconciler, changed.unwrap_or(0)).await,
                    Ok(false) | Err(Failure::Interrupted) => {}
                    Err(failure) => rollout.fail(*stage, node, failure),
                }
            };
            futures::future::join_all(ramping.into_iter().map(advance)).await;
        }
    }

    fn blocked(&self, options: &Options) -> Option<Halt> {
        let failed = self.rollout.failed.borrow();
        let unsafe_node =
            failed.iter().find(|(_, (_, failure))| failure.stops_the_waves() && !options.at_once);
        let over = || {
            format!(
                "{} failed; --max-failures is {}",
                text::count(failed.len(), "node"),
                options.max_failures
            )
        };
        let why = unsafe_node
            .map(|(node, _)| format!("it is not safe to go on after {node}"))
            .or_else(|| (failed.len() > options.max_failures).then(over));
        // Its clients get 503s, as if it had failed the gate.
        let serves_badly = failed.iter().find_map(|(node, (_, failure))| match failure {
            Failure::Goal(Obstacle::UnfitInRotation(why @ Unfit::NoServer(_)))
                if options.in_rotation && options.back_after.is_some() =>
            {
                Some(Halt::TurnBack(format!("on {node}, {why}")))
            }
            _ => None,
        });
        self.halted.borrow().clone().or(serves_badly).or(why.map(Halt::Stopped))
    }

    async fn retry(&self) {
        let again = self.rollout.failed.take();
        let retry = |(node, (stage, _)): (_, &(Stage, _))| {
            Some(self.apply_stage(
                self.plan.stages.iter().find(|planned| planned.stage == *stage)?,
                node,
                Turn::Wave,
            ))
        };
        futures::future::join_all(again.iter().filter_map(retry)).await;
    }
}
