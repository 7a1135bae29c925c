//! The inventory's hooks, run on a node, and the pausing of config management built on them.

use super::keeper::NodeReconciler;
use crate::{
    inventory::Hooks,
    model::{Event, Hook, Milestone, StepNo},
    node::Failure,
    transport::{NodeCommand, RunTag},
};

impl NodeReconciler {
    /// Records a milestone, and waits until the act that follows may happen.
    pub(super) async fn pass(&self, step: StepNo, milestone: Milestone) -> Result<(), Failure> {
        self.duty.ledger.record(Event::Milestone { step, node: self.node().name.clone(), milestone });
        self.publish();
        Ok(self.duty.ledger.check().await?)
    }

    /// The hook's exit status and what it said; `None` if the inventory has no such hook.
    async fn try_hook(&self, hook: Hook) -> Result<Option<(Option<i32>, String)>, Failure> {
        let inventory = self.duty.cx.inventory();
        let Some(script) = inventory.hooks.script(hook) else { return Ok(None) };
        self.working(format!("hook {hook}"));
        let sudo = self.link.node.sudo_prefix();
        // Hooks run as the login user and say sudo themselves; only the defaults are ours to complete.
        let prefix = if Hooks::default().script(hook) == Some(script) { sudo } else { "" };
        let reason = self.duty.ledger.read(|change| change.reason().to_owned());
        let variables = vec![
            ("HAFLEET_NODE", self.node().name.to_string()),
            ("HAFLEET_CHANGE", self.duty.key.id.to_string()),
            ("HAFLEET_REASON", reason),
            ("HAFLEET_SUDO", sudo.trim().into()),
        ];
        self.duty.ledger.permit().await?;
        let by = RunTag::new(&self.duty.ledger.holder, &self.node().name);
        let command = NodeCommand::Hook { hook, script: format!("{prefix}{script}"), variables, by };
        let (status, output) = match self.link.transport.run(&command, inventory.hooks.timeout.0).await {
            Ok(output) => (output.status(), output.tail()),
            Err(error) => (None, error.to_string()),
        };
        self.duty.ledger.record(Event::Hook {
            node: self.node().name.clone(),
            hook,
            status,
            output: output.clone(),
        });
        Ok(Some((status, output)))
    }

    pub(super) async fn hook(&self, hook: Hook) -> Result<(), Failure> {
        match self.try_hook(hook).await? {
            None | Some((Some(0), _)) => Ok(()),
            Some((status, output)) => Err(failed(hook, status, &output)),
        }
    }

    /// Changes share a pause, and the last to be restored ends it.
    async fn paused_by_another_change(&self) -> Result<bool, Failure> {
        let others = self.duty.cx.catalog.others(&self.duty.key).await.and_then(|others| others.all())?;
        Ok(others
            .iter()
            .filter_map(|other| other.members.get(&self.node().name))
            .any(|member| member.config_paused.is_some()))
    }

    pub(super) async fn pause_config(&self, step: StepNo) -> Result<(), Failure> {
        if !self.duty.cx.inventory().hooks.has(Hook::PauseConfig) {
            return Ok(());
        }
        // Once it is recorded as ours, finding it paused only means that our pause worked.
        if self.member(|member| member.config_paused.is_none()) {
            match self.try_hook(Hook::ConfigIsPaused).await? {
                Some((Some(0), _)) if !self.paused_by_another_change().await? => {
                    return self.pass(step, Milestone::ConfigFoundPaused).await;
                }
                None | Some((Some(0 | 1), _)) => self.pass(step, Milestone::PausingConfig).await?,
                Some((status, output)) => return Err(failed(Hook::ConfigIsPaused, status, &output)),
            }
        }
        self.hook(Hook::PauseConfig).await
    }

    pub(super) async fn resume_config(&self, step: StepNo) -> Result<(), Failure> {
        if !self.duty.cx.inventory().hooks.has(Hook::ResumeConfig) {
            return Err(Failure::Hook {
                hook: Hook::ResumeConfig,
                cause: "the inventory no longer has it".into(),
            });
        }
        if self.paused_by_another_change().await? {
            return self.pass(step, Milestone::ConfigLeftPaused).await;
        }
        self.hook(Hook::ResumeConfig).await?;
        self.pass(step, Milestone::ConfigResumed).await
    }
}

fn failed(hook: Hook, status: Option<i32>, output: &str) -> Failure {
    let said = output.lines().last().unwrap_or("no output");
    let cause = status.map_or_else(|| said.into(), |status| format!("exit status {status}: {said}"));
    Failure::Hook { hook, cause }
}
