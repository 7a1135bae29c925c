//! The inventory's hooks, run on a node.

use std::time::Duration;

use super::NodeReconciler;
use crate::transport::deploy::Printed;
use crate::{
    change::Outage,
    decide::goal::Obstacle,
    engine::{Failure, counters, evidence, pauses::NeededPause},
    model::{Event, Hook},
    node::{
        NodeError,
        retry::{self, Patience},
    },
    transport::{Output, TransportError, deploy::GRACE},
};

impl NodeReconciler {
    fn variables(&self) -> Vec<(String, String)> {
        self.session.ledger.read(|change| change.hook_variables(self.node()))
    }

    pub fn needed_pause(&self) -> Option<NeededPause> {
        self.session
            .ledger
            .read(|change| NeededPause::of(&self.session.cx, change, &change.members[self.name()]))
    }

    /// Runs a roll's command, with `started` on record first. It is not safe to repeat, so it is run only once.
    pub async fn run_once(
        &self,
        script: &str,
        batch: usize,
        limit: Duration,
        started: Event,
        printed: Printed<'_>,
    ) -> Result<Result<Output, NodeError>, Failure> {
        self.await_earlier_commands().await?;
        self.session.ledger.record(started);
        let permit = self.session.ledger.permit().await?;
        let variables = [
            self.variables(),
            vec![
                ("HAFLEET_BATCH".into(), batch.to_string()),
                ("HAFLEET_RUN_TIMEOUT".into(), limit.as_millis().div_ceil(1000).to_string()),
            ],
        ]
        .concat();
        Ok(self
            .remote
            .run_hook(
                &permit,
                Hook::Run,
                script.into(),
                variables,
                limit + GRACE + self.remote.timeout,
                Some(printed),
            )
            .await
            .map_err(|failed| self.given_up(failed)))
    }

    /// Another change's `resume_config` may still be running, even if its run is dead, and would end a new pause.
    pub(super) async fn await_others_resumes(&self) -> Result<(), Failure> {
        for other in self.session.others().await?.iter().filter(|it| it.restore_options().is_some()) {
            if let Some(member) = other.members.get(self.name()).filter(|it| it.config_paused.is_some()) {
                let writers = Vec::from_iter(other.writer.iter().chain(&other.cut_short).cloned());
                self.unless_halted(evidence::await_commands(&self.session.cx, member, &writers)).await?;
            }
        }
        Ok(())
    }

    /// Runs the hook, if the inventory has it.
    pub(super) async fn run_hook(&self, hook: Hook) -> Result<(), Failure> {
        let output = self.output_of(hook).await?;
        if output.status() == Some(0) { Ok(()) } else { Err(Failure::of_hook(hook, &output)) }
    }

    /// A hook may end before the reload that it has asked for, and has no effect if that fails.
    pub(super) async fn run_hook_and_its_reload(&self, hook: Hook) -> Result<(), Failure> {
        let before = self.unless_halted(counters::master(&self.remote)).await?;
        self.run_hook(hook).await?;
        let (seen, _) = self.unless_halted(counters::look_at_rest(&self.remote, false)).await?;
        let Some(before) = before.filter(|_| seen.snapshot().is_some()) else { return Ok(()) };
        // After a failed reload the master is away for a moment, although nothing else shows a reload.
        let after =
            self.unless_halted(retry::briefly(self.remote.timeout, || self.remote.ask_master())).await?;
        match after.ok().flatten() {
            Some((after, _)) if after.has_failed_since(&before) => Err(Failure::HooksReload(hook)),
            _ => Ok(()),
        }
    }

    /// A restart ends whatever `leave_rotation` has set through the admin socket.
    pub async fn stay_out_of_rotation(&self) -> Result<(), Failure> {
        let now = self.observe().await?.snapshot().map(|it| it.worker);
        let is_replaced = |outage: &Outage| {
            outage.by_hook && now.is_some() && outage.stop.as_ref().is_some_and(|stop| stop.worker != now)
        };
        if self.member(|member| member.outage.as_ref().is_some_and(is_replaced)) {
            self.run_hook_and_its_reload(Hook::LeaveRotation).await?;
        }
        Ok(())
    }

    /// Hooks are safe to repeat, so one that was cut off is run again once it has ended.
    pub(super) async fn output_of(&self, hook: Hook) -> Result<Output, Failure> {
        let (inventory, ledger) = (self.session.cx.inventory(), &self.session.ledger);
        let Some(script) = inventory.hooks.script(hook) else {
            return Ok(Output { stdout: String::new(), failure: None });
        };
        let variables = self.variables();
        let record =
            |status, output| ledger.record(Event::Hook { node: self.name().clone(), hook, status, output });
        let mut patience = Patience::new(self.remote.timeout);
        let worker = || self.remote.worker.last().map(|snapshot| snapshot.worker);
        let drained = worker();
        loop {
            self.await_earlier_commands().await?;
            // A worker that has come up during the wait may have let clients in.
            if hook == Hook::Stop && worker().is_some_and(|now| Some(now) != drained) {
                return Err(Obstacle::Replaced.into());
            }
            self.working(format!("hook {hook}"));
            let permit = ledger.permit().await?;
            let ran = self.remote.run_hook(
                &permit,
                hook,
                script.into(),
                variables.clone(),
                inventory.hooks.timeout.0,
                None,
            );
            let failed = match ran.await {
                Ok(output) => {
                    record(Some(output.status().unwrap_or(-1)), output.tail());
                    return Ok(output);
                }
                Err(failed) => failed,
            };
            record(None, failed.error.to_string());
            let cause = self.given_up(failed);
            match patience
                .after(&cause)
                .filter(|_| !matches!(cause, NodeError::Transport(TransportError::TimedOut { .. })))
            {
                Some(pause) => self.sleep(pause).await?,
                None => return Err(Failure::HookUnfinished { hook, cause }),
            }
        }
    }
}
