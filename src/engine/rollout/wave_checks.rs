//! What has to pass before a wave may start: the gates, and the guards on fresh reads. The
//! built-in gate also has the last word.

use std::time::Duration;

use tokio::{task::JoinHandle, time::Instant};

use super::{Rollout, round::Round};
use crate::{
    decide::intents,
    engine::{gates, pace::Halt},
    model::{Event, NodeName, Observation, Options, Stage},
    plan::{self, StagePlan, Wave, guards::Findings},
    view::GateState,
};

/// How long a wave waits for its slowest node's fresh read. That node checks its own guards.
const STRAGGLER: Duration = Duration::from_secs(1);
const GATE_RETRY: Duration = Duration::from_secs(5);

impl Round<'_> {
    pub(super) async fn check_wave(&self, stage: &StagePlan, wave: &Wave) -> Result<(), Halt> {
        let (rollout, (number, of)) = (self.rollout, self.place_of(wave));
        let environment = [
            ("HAFLEET_CHANGE", rollout.session.key.id.to_string()),
            ("HAFLEET_WAVE", number.to_string()),
            ("HAFLEET_WAVES", of.to_string()),
            ("HAFLEET_ZONE", wave.zone.to_string()),
        ];
        let since =
            rollout.gates(&stage.options, &environment, &wave.nodes, format!("before wave {number}")).await?;
        let findings = match rollout.ledger().read(|change| plan::is_shutdown(change, stage.stage)) {
            true => rollout.shutdown_guards(stage.stage).await?,
            false => rollout.row_guards(stage.stage, &wave.nodes, since).await,
        };
        findings.unless_allowed(&stage.options.allow).map_err(Halt::because)
    }
}

impl Rollout<'_> {
    /// The last wave's traffic is judged too. A restore is not closed before that has passed.
    pub(super) async fn last_gate(&self) -> Result<(), Halt> {
        let restoring = self.ledger().read(|change| change.restore_options().cloned());
        let rolled = self.prepared.plan.stages.last().filter(|_| self.waves_begun.get() > 0);
        let Some(options) = restoring.or(rolled.map(|stage| stage.options.clone())) else { return Ok(()) };
        let built_in = options.without_gates();
        self.gates(&built_in, &[], &[], "after the last wave".into()).await.map(drop)
    }

    /// Starts reading the nodes, unless they have been read after `since`.
    fn refresh(&self, nodes: &[NodeName], since: Instant) -> Vec<JoinHandle<()>> {
        let remotes = nodes.iter().map(|name| self.reconcilers.of(name).remote.clone());
        remotes.map(|remote| tokio::spawn(async move { remote.worker.refresh(since).await })).collect()
    }

    /// Returns when the last gate began to look; the guards need reads of `next` from after that.
    async fn gates(
        &self,
        options: &Options,
        environment: &[(&str, String)],
        next: &[NodeName],
        when: String,
    ) -> Result<Instant, Halt> {
        let (cx, limits) = (self.cx(), self.cx().inventory().gates.clone());
        let followed = limits.builtin && !self.errors.lock().await.nodes().is_empty();
        if !followed && options.gates.is_empty() && options.gate_queries.is_empty() {
            return Ok(Instant::now());
        }
        cx.sink.board(|board| board.run.gate = GateState::Checking);
        let (started, mut failing) = (Instant::now(), false);
        loop {
            let check = async {
                gates::check(cx, options, environment).await?;
                let mut errors = self.errors.lock().await;
                tokio::time::sleep(errors.too_soon(limits.window.0, cx.clock.now()) * u32::from(followed))
                    .await;
                // The guards' reads share this round trip.
                let since = Instant::now();
                self.refresh(next, since);
                let mut nodes = if followed { errors.nodes() } else { Vec::new() };
                for node in &mut nodes {
                    self.reconcilers.get(&node.name).inspect(|reconciler| *node = reconciler.node().clone());
                }
                errors.judge(&limits, &cx.fleet.survey(&nodes).await).map(|()| since)
            };
            let why = match check.await {
                Ok(since) => {
                    cx.sink.board(|board| board.run.gate = GateState::Passed);
                    self.ledger().record(Event::Gate { passed: true, detail: when });
                    return Ok(since);
                }
                Err(why) => why,
            };
            cx.sink.board(|board| board.run.gate = GateState::Failing(why.clone()));
            if !std::mem::replace(&mut failing, true) {
                self.ledger().record(Event::Gate {
                    passed: false,
                    detail: format!("{why}; retrying for {}", options.gate_timeout),
                });
            }
            let left = options.gate_timeout.0.saturating_sub(started.elapsed());
            if left.is_zero() {
                return Err(Halt::Stopped(format!(
                    "a gate still fails after {}: {why}",
                    options.gate_timeout
                )));
            }
            tokio::time::sleep(
                (started.elapsed() / 2).clamp(Duration::from_millis(500), GATE_RETRY).min(left),
            )
            .await;
        }
    }

    async fn shutdown_guards(&self, stage: Stage) -> Result<Findings, Halt> {
        let (cx, change) = (self.cx(), self.ledger().read(Clone::clone));
        let leaving = plan::nodes_of(&change, stage);
        let mut peers = cx.with_peers(Vec::new(), leaving.iter().copied());
        peers.retain(|node| change.members.get(&node.name).is_none_or(|member| member.outage.is_none()));
        let observations = cx.fleet.survey(&peers).await;
        let others = self.session.others().await.map_err(Halt::because)?;
        let changes: Vec<_> = others.iter().map(AsRef::as_ref).chain([&change]).collect();
        let mut findings = Findings::default();
        findings.check_shutdown(&cx.inventory(), &leaving, &changes, &observations);
        // What a shutdown moves is the load on the nodes that stay.
        for node in peers.iter().filter(|node| self.reconcilers.get(&node.name).is_none()) {
            cx.fleet.remote(node).worker.rest().await;
            cx.sink.board(|board| board.nodes.remove(&node.name));
            if let Observation::Up(snapshot) = &observations[&node.name] {
                self.errors.lock().await.follow(node, snapshot.backends.clone(), snapshot.clone());
            }
        }
        Ok(findings)
    }

    async fn row_guards(&self, stage: Stage, nodes: &[NodeName], since: Instant) -> Findings {
        let _ = tokio::time::timeout(STRAGGLER, futures::future::join_all(self.refresh(nodes, since))).await;
        let mut findings = Findings::default();
        for name in nodes {
            let Some(snapshot) = self.reconcilers.of(name).remote.worker.last() else { continue };
            let intents = self.ledger().read(|change| intents::intents(change, stage, name, &snapshot));
            findings.check_rows(&self.cx().inventory().guards, stage, name, &snapshot, &intents);
        }
        findings
    }
}
