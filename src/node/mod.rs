//! One node as the engine sees it: its current worker, its old ones, its state files and its hooks.
//! Whatever changes the node takes a [`Permit`], which only the reconciler asks for.

mod error;
mod fleet;
mod history;
mod master;
pub mod retry;
mod state_file;
mod tables;
mod worker;

use tokio::time::Instant;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::model::Strays;
use crate::model::{Config, Worker};
use crate::transport::deploy::Printed;
use crate::{
    events::EventSink,
    journal::Permit,
    model::{Hook, Node, Observation, ProcessList, SocketDoubt},
    transport::{NodeCommand, NodeTransport, Output, RunTag},
};

pub use error::{NodeError, observation};
pub use fleet::Fleet;
pub use state_file::PinError;
pub use worker::{Applied, WorkerConnection};

/// So that a roll does not list the processes for every batch.
const STRAYS_KEPT: Duration = Duration::from_secs(10);

pub struct RemoteNode {
    pub node: Node,
    pub transport: Arc<dyn NodeTransport>,
    pub timeout: Duration,
    pub worker: WorkerConnection,
    /// By path, as last seen.
    state_files: tokio::sync::Mutex<BTreeMap<String, state_file::StateFile>>,
    /// As it was when that worker was first asked about.
    config: tokio::sync::Mutex<Option<(Worker, Option<Arc<Config>>)>>,
    /// The last look for a second HAProxy beside that worker.
    strays: tokio::sync::Mutex<Option<(Instant, Worker, Option<Strays>)>>,
}

/// A write that did not get its answer.
#[derive(Debug)]
pub struct WriteError {
    pub error: NodeError,
    pub may_land: MayLand,
}

#[derive(Debug, Clone, Copy)]
pub enum MayLand {
    No,
    OnSocket(SocketDoubt),
    AsCommand,
}

impl From<NodeError> for WriteError {
    fn from(error: NodeError) -> Self {
        Self { error, may_land: MayLand::No }
    }
}

/// Names the node in diagnostics.
fn span(node: &Node) -> tracing::Span {
    tracing::debug_span!("node", name = %node.name)
}

impl RemoteNode {
    fn new(
        node: Node,
        transport: Arc<dyn NodeTransport>,
        sink: Arc<EventSink>,
        timeout: Duration,
        entries: fleet::WatchedEntries,
    ) -> Self {
        let worker = WorkerConnection::new(node.clone(), transport.clone(), sink, timeout, entries);
        Self {
            node,
            transport,
            timeout,
            worker,
            state_files: Default::default(),
            config: Default::default(),
            strays: Default::default(),
        }
    }

    /// A read with brief retries, as a result for people.
    pub async fn look(&self) -> Observation {
        observation(&retry::briefly(self.timeout, || self.worker.read()).await)
    }

    async fn run(&self, command: &NodeCommand, limit: Duration) -> Result<Output, NodeError> {
        self.run_aloud(command, limit, None).await
    }

    /// Runs a command to its end. One that was cut off is an error that may pass.
    async fn run_aloud(
        &self,
        command: &NodeCommand,
        limit: Duration,
        printed: Option<Printed<'_>>,
    ) -> Result<Output, NodeError> {
        tracing::trace!("{}: $ {command}", self.node.name);
        let output = self.transport.run_aloud(command, limit, printed).await?;
        tracing::debug!("{}: {command}: exit status {:?}", self.node.name, output.status());
        match output.status() {
            None => Err(NodeError::CutOff),
            // The system's ssh exits so when its connection is lost.
            Some(255) if self.node.via == crate::model::Via::Openssh => Err(NodeError::CutOff),
            // So does a write whose input was cut short, or killed itself because none came.
            Some(143 | 255) if self.node.via == crate::model::Via::Exec => Err(NodeError::CutOff),
            Some(_) => Ok(output),
        }
    }

    pub async fn processes(&self) -> Result<ProcessList, NodeError> {
        let listed = self.run(&NodeCommand::ListProcesses, self.timeout * 2).await?.success();
        let listed = listed.map_err(|error| NodeError::NoProcessList(error.to_string()))?;
        ProcessList::parse(&listed).map_err(|error| NodeError::NoProcessList(error.0))
    }

    /// A second HAProxy beside the worker. A pool may answer from its last look, unless it is to look `afresh`.
    pub async fn strays(&self, worker: Worker, afresh: bool) -> Option<Strays> {
        let mut known = self.strays.lock().await;
        known.take_if(|(at, beside, found)| {
            *beside != worker || at.elapsed() > STRAYS_KEPT || (afresh && found.is_some())
        });
        if known.is_none() && self.node.has_shell() {
            let command =
                NodeCommand::ListRivals { socket: self.node.socket.clone(), worker: worker.pid, afresh };
            let listed = self.run(&command, self.timeout * 2).await.ok();
            let found =
                listed.map(|it| ProcessList::parse(&it.stdout).ok().and_then(|list| list.strays(worker.pid)));
            *known = found.map(|found| (Instant::now(), worker, found));
        }
        known.as_ref().and_then(|(.., found)| found.clone())
    }

    /// What the worker's config files say. `None` where the login user cannot find or read them.
    pub async fn config(&self, worker: Worker) -> Result<Option<Arc<Config>>, NodeError> {
        let mut known = self.config.lock().await;
        if known.as_ref().is_none_or(|(of, _)| *of != worker) {
            *known = Some((worker, self.read_config(worker).await?.map(Arc::new)));
        }
        Ok(known.as_ref().and_then(|(_, config)| config.clone()))
    }

    /// The same as the files are now.
    pub async fn read_config(&self, worker: Worker) -> Result<Option<Config>, NodeError> {
        self.ask_for_config(worker, true).await
    }

    /// The same as they were at some time in the worker's life, which is enough to show a plan by.
    pub async fn any_config(&self, worker: Worker) -> Result<Option<Config>, NodeError> {
        self.ask_for_config(worker, false).await
    }

    async fn ask_for_config(&self, worker: Worker, afresh: bool) -> Result<Option<Config>, NodeError> {
        if !self.node.has_shell() {
            return Ok(None);
        }
        let printed =
            self.run(&NodeCommand::ReadConfig { pid: worker.pid, afresh }, self.timeout * 2).await?.stdout;
        Ok(crate::haproxy::config::read(&printed))
    }

    /// How long ago the machine booted, if it will say.
    pub async fn uptime(&self) -> Option<Duration> {
        let printed = self.run(&NodeCommand::Uptime, self.timeout).await.ok()?.stdout;
        Duration::try_from_secs_f64(printed.split(' ').next()?.trim().parse().ok()?).ok()
    }

    pub async fn boot_id(&self) -> Result<String, NodeError> {
        Ok(self.run(&NodeCommand::BootId, self.timeout).await?.success()?.trim().into())
    }

    /// Runs a hook that changes nothing.
    pub async fn ask_hook(
        &self,
        hook: Hook,
        script: &str,
        variables: &[(String, String)],
        limit: Duration,
    ) -> Result<Output, NodeError> {
        let command = NodeCommand::AskHook { hook, script: script.into(), variables: variables.into() };
        retry::briefly(self.timeout, || self.run(&command, limit)).await
    }

    pub async fn run_hook(
        &self,
        permit: &Permit<'_>,
        hook: Hook,
        script: String,
        variables: Vec<(String, String)>,
        limit: Duration,
        printed: Option<Printed<'_>>,
    ) -> Result<Output, WriteError> {
        let by = RunTag::new(permit.holder(), &self.node.name);
        let ran = self.run_aloud(&NodeCommand::Hook { hook, script, variables, by }, limit, printed).await;
        ran.map_err(|error| WriteError { error, may_land: MayLand::AsCommand })
    }
}
