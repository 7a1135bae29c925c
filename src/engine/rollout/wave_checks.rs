//! What has to pass before a wave may start: the gates, and the guards on fresh reads. The
//! built-in gate also has the last word.

use std::{sync::Arc, time::Duration};

use tokio::{task::JoinHandle, time::Instant};

use super::{Rollout, round::Round};
use crate::engine::gates;
use crate::{
    engine::{
        gates::{Followed, GateContext},
        pace::Halt,
    },
    events::{NodeNews, RunNews},
    model::{Observation, Stage},
    node::RemoteNode,
    plan::{self, Proposal, StagePlan, Wave, guards::Findings},
};

/// How long a wave waits for its slowest node's fresh read. That node checks its own guards.
const STRAGGLER: Duration = Duration::from_secs(1);

impl Round<'_> {
    pub(super) async fn check_wave(&self, stage: &StagePlan, wave: &Wave) -> Result<(), Halt> {
        let (rollout, (number, of)) = (self.rollout, self.place_of(wave));
        if stage.options.at_once {
            return Ok(());
        }
        let remotes =
            Vec::from_iter(wave.nodes.iter().map(|name| rollout.reconcilers.of(name).remote.clone()));
        let meanwhile = |since| drop(refresh(&remotes, Some(since)));
        let mut context = GateContext {
            meanwhile: &meanwhile,
            ..GateContext::new(&rollout.session.key.id, format!("before wave {number}"))
        };
        context.environment.extend([
            ("HAFLEET_WAVE", number.to_string()),
            ("HAFLEET_WAVES", of.to_string()),
            ("HAFLEET_ZONE", wave.zone.to_string()),
        ]);
        let options = if rollout.draft.gates_waves { &stage.options } else { &stage.options.without_gates() };
        rollout
            .gates
            .await_baseline(
                wave.nodes.iter().filter_map(|name| rollout.reconcilers.of(name).first_read.get()),
            )
            .await;
        let since = rollout.gates.pass(options, context).await?;
        let findings = match rollout.ledger().read(|change| plan::is_shutdown(change, stage.stage)) {
            true if stage.options.in_rotation => Findings::default(),
            true => rollout.shutdown_guards(stage.stage).await?,
            false => rollout.row_guards(stage.stage, &remotes, since).await?,
        };
        findings.unless_allowed(&stage.options.allow).map_err(Halt::because)
    }
}

impl Rollout<'_> {
    /// The last wave's traffic is judged too. A restore is not closed before that has passed.
    /// Returns when the last gate began to look, if there was one.
    pub(super) async fn last_gate(&self) -> Result<Option<Instant>, Halt> {
        let restoring = self.ledger().read(|change| change.restore_options().cloned());
        let rolled = self.plan.stages.last().filter(|stage| {
            !stage.options.at_once && (self.waves_begun.get() > 0 || stage.options.soak.is_some())
        });
        let Some(options) = restoring.or(rolled.map(|stage| stage.options.clone())) else { return Ok(None) };
        let change = &self.session.key.id;
        match options.soak {
            Some(soak) => {
                (!soak.0.is_zero()).then(|| {
                    self.cx().sink.progress(None, format!("the waves are over; the gates go on for {soak}"))
                });
                self.cx().sink.run(RunNews::Until(Some(self.cx().clock.now() + soak.0)));
                self.gates.hold_for(soak, &options, GateContext::new(change, "after the last wave")).await
            }
            None => {
                self.gates
                    .pass(&options.without_gates(), GateContext::new(change, "after the last wave"))
                    .await
            }
        }
    }

    async fn shutdown_guards(&self, stage: Stage) -> Result<Findings, Halt> {
        let (cx, change) = (self.cx(), self.ledger().read(Clone::clone));
        let leaving = plan::nodes_of(&change, stage);
        let mut peers = cx.with_peers(Vec::new(), leaving.iter().copied());
        peers.retain(|node| change.members.get(&node.name).is_none_or(|member| member.outage.is_none()));
        let observations = cx.fleet.survey(&peers).await;
        let in_use = observations
            .iter()
            .filter(|(_, seen)| seen.snapshot().is_some_and(|it| gates::is_in_use(it, |_| true)));
        self.session.in_use.set(in_use.map(|(name, _)| name.clone()).collect());
        let others = self.session.others().await.map_err(Halt::because)?;
        let changes: Vec<_> = others.iter().map(AsRef::as_ref).chain([&change]).collect();
        let mut findings = Findings::default();
        findings.check_shutdown(cx.inventory().site(), &leaving, &changes, &observations);
        // What a shutdown moves is the load on the nodes that stay.
        for node in peers.iter().filter(|node| self.reconcilers.get(&node.name).is_none()) {
            cx.fleet.remote(node).worker.rest().await;
            cx.sink.node(node, NodeNews::NotInvolved);
            if let Observation::Up(snapshot) = &observations[&node.name] {
                self.gates.errors.lock().await.follow(Followed::whole(node, snapshot.clone()));
            }
        }
        Ok(findings)
    }

    async fn row_guards(
        &self,
        stage: Stage,
        remotes: &[Arc<RemoteNode>],
        since: Option<Instant>,
    ) -> Result<Findings, Halt> {
        let _ = tokio::time::timeout(STRAGGLER, futures::future::join_all(refresh(remotes, since))).await;
        let others = if self.has_rivals.get() {
            self.session.others().await.map_err(Halt::because)?
        } else {
            Vec::new()
        };
        let (mut findings, limits) = (Findings::default(), &self.cx().inventory().guards);
        for remote in remotes {
            let Some(snapshot) = remote.worker.last() else { continue };
            self.ledger().read(|change| {
                findings.check(limits, &Proposal::of(change, stage, &remote.node.name, &snapshot), &others)
            });
        }
        Ok(findings)
    }
}

/// Starts reading the nodes, unless they have been read after `since`, or with no such time just now.
fn refresh(remotes: &[Arc<RemoteNode>], since: Option<Instant>) -> Vec<JoinHandle<()>> {
    remotes
        .iter()
        .cloned()
        .map(|remote| tokio::spawn(async move { remote.worker.refresh(since).await }))
        .collect()
}
