//! The engine's transport traits, over simulated links.

use super::deploys;
use crate::sim::{command::Deploy, haproxy::Origin};
use std::{sync::Arc, time::Duration};

use async_trait::async_trait;

use super::{connection, link::Wire, shell};
use crate::transport::deploy::{DeployEnd, Printed};
use crate::{
    model::{Node, Period, Socket},
    sim::{
        inventory::MASTER_SOCKET,
        process::Process,
        scenario::NodeId,
        state::Sim,
        trace::{Happening, Subject},
    },
    transport::{Network, NodeCommand, NodeTransport, Output, Pipe, Route, TransportError},
};

#[derive(Clone)]
pub struct SimNetwork {
    pub sim: Sim,
    pub process: Arc<Process>,
    pub timeout: Duration,
}

#[async_trait]
impl Network for SimNetwork {
    fn transport(&self, node: &Node) -> Arc<dyn NodeTransport> {
        let id = NodeId::named(&node.name);
        Arc::new(SimTransport { network: self.clone(), node: id, host: node.host.to_string() })
    }

    async fn deploy_here(
        &self,
        line: &str,
        environment: &[(&str, String)],
        _: Duration,
        _: Printed<'_>,
    ) -> std::io::Result<DeployEnd> {
        let given = |name| environment.iter().find(|it| it.0 == name).map(|it| &it.1[..]);
        let origin = given("HAFLEET_ADDRESS").and_then(Origin::at);
        let machine = given("HAFLEET_SERVER").map(|server| Subject::Machine(server.into(), origin));
        let subject = machine.or(given("HAFLEET_STEP").map(|step| Subject::Step(step.into())));
        let (deploy, subject) = Deploy::within(line).zip(subject).expect("a command is a deploy");
        self.process.alive().await;
        let output = deploys::here(&self.sim, &self.process, line, deploy, subject).await;
        self.process.alive().await;
        Ok(output.status().map_or(DeployEnd::Killed, DeployEnd::Exited))
    }

    /// The search for the command of an earlier run, a plan's search for programs, or the gate.
    async fn run_here(
        &self,
        _: &str,
        environment: &[(&str, String)],
        _: Duration,
    ) -> Result<Output, TransportError> {
        let given = |name| environment.iter().find(|it| it.0 == name).map(|it| &it.1[..]);
        self.process.alive().await;

        tokio::time::sleep(Duration::from_millis(20)).await;
        self.process.alive().await;
        let mut state = self.sim.lock();
        if let Some(word) = given("HAFLEET_WORD") {
            let found = state
                .fleet
                .deploys
                .iter()
                .any(|(desk, line)| *desk == self.process.desk && line.contains(word));
            return Ok(shell::exits(i32::from(!found), ""));
        }
        if given("HAFLEET_CHANGE").is_none() {
            return Ok(shell::exits(0, ""));
        }
        let passed = state.now >= state.gate_fails_until;
        state.note(Happening::Gate { run: self.process.pid, passed });
        Ok(shell::exits(i32::from(!passed), ""))
    }
}

struct SimTransport {
    network: SimNetwork,
    node: NodeId,
    host: String,
}

impl SimTransport {
    /// Does `work` on a new wire, unless that breaks first.
    async fn over_wire<T, Work: Future<Output = Result<T, TransportError>>>(
        &self,
        work: impl FnOnce(Arc<Wire>) -> Work,
    ) -> Result<T, TransportError> {
        let SimNetwork { sim, process, .. } = &self.network;
        let failed = |cause: &str| TransportError::Connect { to: self.host.clone(), cause: cause.into() };
        process.alive().await;
        let reachable = {
            let state = sim.lock();
            let machine = &state.fleet.machines[&self.node];
            state.now >= machine.link.down_until && machine.host() == self.host
        };
        if !reachable {
            tokio::time::sleep(Duration::from_millis(30)).await;
            return Err(failed("No route to host"));
        }
        let wire = Arc::new(Wire::new(sim, self.node));
        let done = tokio::select! {
            biased;
            () = wire.broken.cancelled() => Err(failed("Connection reset by peer")),
            done = work(wire.clone()) => done,
        };
        process.alive().await;
        done
    }
}

pub async fn within<T>(
    limit: Duration,
    what: &str,
    work: impl Future<Output = T>,
) -> Result<T, TransportError> {
    let late = |_| TransportError::TimedOut { what: what.into(), after: Period(limit) };
    tokio::time::timeout(limit, work).await.map_err(late)
}

#[async_trait]
impl NodeTransport for SimTransport {
    async fn open(&self, socket: &Socket) -> Result<(Pipe, Route), TransportError> {
        let SimNetwork { process, timeout, .. } = &self.network;
        let to_master = matches!(socket, Socket::Unix(path) if path == MASTER_SOCKET);
        let open =
            |wire| within(*timeout, "opening a socket", connection::open(wire, process.clone(), to_master));
        let pipe = self.over_wire(open).await?;
        Ok((pipe.ok_or_else(|| TransportError::NotListening(socket.to_string()))?, Route::Forwarded))
    }

    async fn run_aloud(
        &self,
        command: &NodeCommand,
        limit: Duration,
        _: Option<Printed<'_>>,
    ) -> Result<Output, TransportError> {
        self.over_wire(|wire| shell::run(wire, &self.network, command, limit)).await
    }
}
