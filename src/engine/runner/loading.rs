//! What a roll of nodes asks of their configs: `--check` before it, and after each command that HAProxy has loaded them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::{join, join3};
use tokio::time::Instant;

use crate::{
    decide::verdict::Problem,
    engine::{Context, Refusal, counters},
    model::{Config, Node, Processes, Worker},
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
    config: Option<Config>,
    /// What the worker has read, if this process has seen that. An undo may put it back.
    loaded: Option<Arc<Config>>,
    /// The command has failed here before, and may have left a config that it now finds in place.
    is_a_retry: bool,
}

/// Why HAProxy is not as a command that has exited 0 should have left it.
#[derive(Debug, thiserror::Error)]
pub enum NotLoaded {
    #[error("the reload has failed, and the old worker serves on")]
    ReloadFailed,
    #[error("the config has changed, and HAProxy has not loaded it")]
    Unread,
    #[error(transparent)]
    Second(Problem),
}

async fn config(remote: &RemoteNode, worker: Worker) -> Option<Config> {
    remote.read_config(worker).await.ok()?
}

impl Before {
    pub async fn of(remote: &RemoteNode, is_a_retry: bool) -> Self {
        let Some(worker) = remote.worker.last().map(|snapshot| snapshot.worker) else {
            return Self { worker: None, master: None, config: None, loaded: None, is_a_retry };
        };
        let (master, config) = join(counters::master(remote), config(remote, worker)).await;
        let loaded = remote.config(worker).await.ok().flatten().filter(|it| it.was_read_by(worker));
        Self { worker: Some(worker), master, config, loaded, is_a_retry }
    }

    pub async fn not_loaded(&self, remote: &RemoteNode) -> Option<NotLoaded> {
        let began = Instant::now();
        loop {
            match self.look(remote).await? {
                NotLoaded::Unread | NotLoaded::Second(_) if began.elapsed() < RELOAD_BEGINS => {
                    tokio::time::sleep(RELOAD_BEGINS / 8).await
                }
                found => return Some(found),
            }
        }
    }

    async fn look(&self, remote: &RemoteNode) -> Option<NotLoaded> {
        let now = counters::look_at_rest(remote, false).await.0.snapshot()?.clone();
        let (master, config, second) =
            join3(counters::master(remote), config(remote, now.worker), counters::strays(remote, &now)).await;
        let is_the_old_worker = self.worker == Some(now.worker);
        let is_loaded = |it: &Config| {
            is_the_old_worker && self.loaded.as_ref().is_some_and(|then| it.is_the_same_as(then))
        };
        let config = config.filter(|it| !is_loaded(it));
        let is_edited =
            self.config.as_ref().zip(config.as_ref()).is_some_and(|(then, it)| !it.is_the_same_as(then));
        // A file that was copied with its time may have one from the future.
        let present = Duration::from_micros(now.worker.started_us) + now.uptime + Duration::from_secs(1);
        let is_newer = config.is_some_and(|it| !it.was_read_by(now.worker) && it.written < present);
        let has_failed = |master: Processes| {
            let is_news = self
                .master
                .as_ref()
                .is_some_and(|it| (it.master, it.reloads) != (master.master, master.reloads));
            master.failed && master.has(now.worker.pid) && (is_news || is_newer)
        };
        if master.is_some_and(has_failed) {
            return Some(NotLoaded::ReloadFailed);
        }
        let is_unread = (is_edited && is_the_old_worker) || (is_newer && (is_edited || self.is_a_retry));
        is_unread.then_some(NotLoaded::Unread).or(second.map(NotLoaded::Second))
    }
}
