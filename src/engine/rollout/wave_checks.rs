//! What has to pass before a wave may start: the gates, and the guards on fresh reads.

use std::time::Duration;

use jiff::Timestamp;
use tokio::{task::JoinHandle, time::Instant};

use super::progress::Rollout;
use crate::{
    engine::{
        gates,
        prepare::{self, is_shutdown},
    },
    model::{Event, Observation, Options},
    plan::{self, StagePlan, Wave, guards::Findings},
    view::GateState,
};

/// How long a wave waits for its slowest node's fresh read. That node checks its own guards.
const STRAGGLER: Duration = Duration::from_secs(1);
const GATE_RETRY: Duration = Duration::from_secs(5);

impl Rollout<'_> {
    /// Starts reading the wave's nodes, unless they have been read after `since`.
    fn refresh(&self, wave: &Wave, since: Timestamp) -> Vec<JoinHandle<()>> {
        let links = wave.nodes.iter().map(|name| self.tenure.keepers[name].link.clone());
        links.map(|link| tokio::spawn(async move { link.refresh(since).await })).collect()
    }

    /// Returns when the last gate began to look; the guards need reads from after that.
    pub(super) async fn gates(&self, options: &Options, wave: &Wave) -> Result<Timestamp, String> {
        let (cx, limits) = (self.cx(), self.cx().inventory().gates.clone());
        let environment = [
            ("HAFLEET_CHANGE", self.plan.change.to_string()),
            ("HAFLEET_WAVE", self.number(wave).to_string()),
            ("HAFLEET_WAVES", self.plan.wave_count().to_string()),
            ("HAFLEET_ZONE", wave.zone.to_string()),
        ];
        let followed = limits.builtin && !self.errors.lock().await.nodes().is_empty();
        if !followed && options.gates.is_empty() && options.gate_queries.is_empty() {
            return Ok(cx.clock.now());
        }
        cx.sink.board(|board| board.run.gate = GateState::Checking);
        let (started, mut failing) = (Instant::now(), false);
        loop {
            let check = async {
                gates::check(cx, options, &environment).await?;
                let mut errors = self.errors.lock().await;
                tokio::time::sleep(errors.too_soon(limits.window.0, cx.clock.now()) * u32::from(followed))
                    .await;
                // The guards' reads share this round trip.
                let since = cx.clock.now();
                self.refresh(wave, since);
                let observations = cx.fleet.survey(&if followed { errors.nodes() } else { Vec::new() }).await;
                errors.judge(&limits, &observations).map(|()| since)
            };
            let checked = check.await;
            let Err(why) = checked else {
                cx.sink.board(|board| board.run.gate = GateState::Passed);
                self.ledger().record(Event::Gate {
                    passed: true,
                    detail: format!("before wave {}", self.number(wave)),
                });
                return checked;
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
                return Err(format!("a gate still fails after {}: {why}", options.gate_timeout));
            }
            tokio::time::sleep(
                (started.elapsed() / 2).clamp(Duration::from_millis(500), GATE_RETRY).min(left),
            )
            .await;
        }
    }

    pub(super) async fn guards(
        &self,
        stage: &StagePlan,
        wave: &Wave,
        since: Timestamp,
    ) -> Result<(), String> {
        let (cx, inventory) = (self.cx(), self.cx().inventory());
        let mut findings = Findings::default();
        if self.ledger().read(|change| is_shutdown(change, stage.stage)) {
            let change = self.ledger().read(Clone::clone);
            let leaving = plan::nodes_of(&change, stage.stage);
            let mut peers = prepare::with_peers(cx, Vec::new(), leaving.iter().copied());
            peers.retain(|node| change.members.get(&node.name).is_none_or(|member| member.outage.is_none()));
            let observations = cx.fleet.survey(&peers).await;
            let others = cx
                .catalog
                .others(&self.tenure.duty.key)
                .await
                .and_then(|others| others.all())
                .map_err(|error| error.to_string())?;
            let changes: Vec<_> = others.iter().map(AsRef::as_ref).chain([&change]).collect();
            findings.check_shutdown(&inventory, &leaving, &changes, &observations);
            // What a shutdown moves is the load on the nodes that stay.
            for node in peers.iter().filter(|node| !self.tenure.keepers.contains_key(&node.name)) {
                cx.fleet.link(node).rest().await;
                cx.sink.board(|board| board.nodes.remove(&node.name));
                if let Observation::Up(snapshot) = &observations[&node.name] {
                    self.errors.lock().await.follow(node, snapshot.backends.clone(), snapshot.clone());
                }
            }
        } else {
            let keepers = || wave.nodes.iter().map(|name| &self.tenure.keepers[name]);
            let reads = self.refresh(wave, since);
            let _ = tokio::time::timeout(STRAGGLER, futures::future::join_all(reads)).await;
            for keeper in keepers() {
                let Some(snapshot) = keeper.link.last() else { continue };
                findings.check_rows(
                    &inventory.guards,
                    stage.stage,
                    &keeper.node().name,
                    &snapshot,
                    &keeper.intents(stage.stage, &snapshot),
                );
            }
        }
        findings.verdict(&stage.options.allow)
    }
}
