//! What a roll of nodes asks of their configs: `--check` before it, and after each command that no reload has failed.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use crate::{
    engine::{Context, Refusal, counters},
    model::{Node, Processes, Worker},
    node::RemoteNode,
    transport::{NodeCommand, quote},
};

/// A command may end before the reload that it has asked for begins.
const RELOAD_BEGINS: Duration = Duration::from_secs(2);

pub async fn check(cx: &Context, command: &str, nodes: &[Node]) -> Result<(), Refusal> {
    let limit = cx.inventory().hooks.timeout.0;
    let command = quote(&cx.setting.get().on_a_node(command));
    let ran = cx.fleet.each(nodes, |remote| {
        let (name, sudo) = (quote(remote.node.name.as_ref()), quote(remote.node.sudo_prefix().trim()));
        let script = format!("HAFLEET_NODE={name} HAFLEET_SUDO={sudo} sh -c {command} check </dev/null 2>&1");
        async move {
            match remote.transport.run(&NodeCommand::Inspect(script), limit).await {
                Ok(output) if output.status() == Some(0) => None,
                Ok(output) => Some(format!(
                    "--check has failed: {}",
                    output.tail().lines().last().unwrap_or("it printed nothing")
                )),
                Err(error) => Some(format!("--check could not run: {error}")),
            }
        }
    });
    let ran = cx.stop.run_until_cancelled(ran).await.ok_or(Refusal::Interrupted)?;
    match BTreeMap::from_iter(ran.into_iter().filter_map(|(name, failure)| Some((name, failure?)))) {
        none if none.is_empty() => Ok(()),
        nodes => Err(Refusal::Preflight { nodes, advice: "Nothing was changed." }),
    }
}

/// A node as it was before its command.
pub struct Before {
    worker: Option<Worker>,
    master: Option<Processes>,
    config_written: Option<u64>,
}

async fn master(remote: &RemoteNode) -> Option<Processes> {
    Some(remote.ask_master().await.ok()??.0)
}

async fn config_written(remote: &RemoteNode, worker: Worker) -> Option<u64> {
    Some(remote.read_config(worker).await.ok()??.written)
}

impl Before {
    pub async fn of(remote: &RemoteNode) -> Self {
        let Some(worker) = remote.worker.last().map(|snapshot| snapshot.worker) else {
            return Self { worker: None, master: None, config_written: None };
        };
        let (master, config_written) =
            futures::future::join(master(remote), config_written(remote, worker)).await;
        Self { worker: Some(worker), master, config_written }
    }

    /// Why the worker from before still runs, if it should not.
    pub async fn failed_reload(&self, remote: &RemoteNode) -> Option<&'static str> {
        let (worker, began) = (self.worker?, Instant::now());
        loop {
            counters::look_at_rest(remote, false).await.0.snapshot().filter(|now| now.worker == worker)?;
            let masters = self.master.as_ref().zip(master(remote).await);
            if masters.is_some_and(|(before, now)| now.has_failed_since(before)) {
                return Some("the reload has failed, and the old worker serves on");
            }
            self.config_written
                .zip(config_written(remote, worker).await)
                .filter(|(before, now)| before != now)?;
            if began.elapsed() > RELOAD_BEGINS {
                return Some("the config has changed, and HAProxy has not loaded it");
            }
            tokio::time::sleep(RELOAD_BEGINS / 8).await;
        }
    }
}
