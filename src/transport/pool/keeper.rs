//! Keeps a relay open to each socket that cannot be forwarded, so that a warm command starts no process on its node.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use tokio::time::Instant;

use super::relay::Relay;
use crate::{
    latest::lock,
    model::{CLI_TIMEOUT, Node, NodeName, Socket},
    transport::{Login, Network, NodeCommand, NodeTransport, Output, Route, TransportError},
};

/// An old worker lives for up to this much longer because of a relay.
const CHECK_EVERY: Duration = Duration::from_secs(2);
const ANSWERS_WITHIN: Duration = Duration::from_secs(2);
/// A relay stays on its worker when a second HAProxy takes the socket's path, so that is looked for this often.
const RIVALS_EVERY: Duration = Duration::from_secs(10);
/// How often a relay that has ended is opened again in vain, before that is left to a borrower.
const MOST_TRIES: u32 = 5;

type Slot = tokio::sync::Mutex<Option<Relay>>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Question {
    Rivals,
    Config,
}

pub struct Keeper {
    slots: HashMap<(NodeName, Socket), Slot>,
    /// What each node has last printed for a question, and about which worker.
    known: Mutex<HashMap<(NodeName, Question), (u32, String)>>,
}

pub fn sockets(node: &Node) -> impl Iterator<Item = &Socket> {
    [&node.socket].into_iter().chain(node.master_socket.iter().filter(|_| !node.is_master_only()))
}

/// A master that carries the commands hangs up on nobody, so its relay has to.
fn idle_limit(node: &Node) -> Option<Duration> {
    node.is_master_only().then_some(CLI_TIMEOUT)
}

impl Keeper {
    pub fn new(nodes: &[Node]) -> Self {
        let places =
            nodes.iter().flat_map(|node| sockets(node).map(|socket| (node.name.clone(), socket.clone())));
        Self { slots: places.map(|place| (place, Slot::default())).collect(), known: Mutex::default() }
    }

    fn slot(&self, node: &Node, socket: &Socket, limit: Option<Duration>) -> Option<&Slot> {
        self.slots.get(&(node.name.clone(), socket.clone())).filter(|_| limit == idle_limit(node))
    }

    pub async fn take(
        &self,
        node: &Node,
        socket: &Socket,
        limit: Option<Duration>,
        login: Login,
    ) -> Option<Relay> {
        let mut relay = self.slot(node, socket, limit)?.lock().await.take()?;
        (relay.login == login && relay.is_quiet()).then_some(relay)
    }

    pub async fn take_back(&self, node: &Node, socket: &Socket, limit: Option<Duration>, relay: Relay) {
        if let Some(slot) = self.slot(node, socket, limit) {
            let mut slot = slot.lock().await;
            *slot = relay.at_rest(ANSWERS_WITHIN).await.or(slot.take());
        }
    }

    /// Runs a command, unless its answer is known.
    pub async fn run(
        &self,
        node: &Node,
        command: &NodeCommand,
        run: impl Future<Output = Result<Output, TransportError>>,
    ) -> Result<Output, TransportError> {
        let (question, worker, afresh) = match *command {
            NodeCommand::ListRivals { worker, afresh, .. } => (Question::Rivals, worker, afresh),
            NodeCommand::ReadConfig { pid, afresh } => (Question::Config, pid, afresh),
            _ => return run.await,
        };
        let key = (node.name.clone(), question);
        if let Some((_, stdout)) =
            lock(&self.known).get(&key).filter(|(about, _)| !afresh && *about == worker)
        {
            return Ok(Output { stdout: stdout.clone(), failure: None });
        }
        let ran = run.await;
        // A rival may go at any time.
        let lasts = ran
            .as_ref()
            .ok()
            .filter(|it| it.failure.is_none() && (question == Question::Config || it.stdout.is_empty()));
        let mut known = lock(&self.known);
        known.remove(&key);
        known.extend(lasts.map(|it| (key, (worker, it.stdout.clone()))));
        ran
    }

    /// Returns whether the socket needs a relay, or may.
    pub async fn open(&self, network: &dyn Network, node: &Node, socket: &Socket) -> bool {
        let (transport, limit) = (network.transport(node), idle_limit(node));
        if !transport.is_logged_in().await {
            return false;
        }
        let open = async {
            let login = transport.log_in().await?;
            let opened = match limit {
                Some(limit) => transport.open_with_idle_limit(socket, limit).await,
                None => transport.open(socket).await,
            };
            opened.map(|(pipe, route)| (route == Route::Relayed).then(|| Relay::new(pipe, login)))
        };
        let Ok(relay) = open.await else { return false };
        let (Some(relay), Some(slot)) = (relay, self.slot(node, socket, limit)) else { return false };
        if let Some(relay) = relay.check(ANSWERS_WITHIN * 2).await {
            let worker = relay.talk.worker;
            slot.lock().await.get_or_insert(relay);
            self.look_for_rivals(&*transport, node, worker).await;
        }
        true
    }

    /// Returns whether the worker was alone, and is no longer.
    async fn look_for_rivals(&self, transport: &dyn NodeTransport, node: &Node, worker: Option<u32>) -> bool {
        let Some(worker) = worker else { return false };
        let command = NodeCommand::ListRivals { socket: node.socket.clone(), worker, afresh: true };
        let was_alone = lock(&self.known)
            .get(&(node.name.clone(), Question::Rivals))
            .is_some_and(|(about, _)| *about == worker);
        self.run(node, &command, transport.run(&command, CLI_TIMEOUT))
            .await
            .is_ok_and(|it| was_alone && !it.stdout.is_empty())
    }

    /// Checks the socket's relay while nobody has it, and opens another when it has ended, as it does in every reload.
    pub async fn tend(&self, network: &dyn Network, node: &Node, socket: &Socket) {
        let Some(slot) = self.slot(node, socket, idle_limit(node)) else { return };
        let (mut tries_left, mut looked) = (0, Instant::now());
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            let mut kept = slot.lock().await;
            if let Some(relay) = kept.take() {
                (*kept, tries_left) = (relay.check(ANSWERS_WITHIN).await, MOST_TRIES);
            } else if tries_left == MOST_TRIES {
                // A borrower has it.
                continue;
            }
            let worker = kept.as_ref().map(|relay| relay.talk.worker);
            drop(kept);
            match worker {
                Some(worker) if looked.elapsed() > RIVALS_EVERY => {
                    looked = Instant::now();
                    if self.look_for_rivals(&*network.transport(node), node, worker).await {
                        *slot.lock().await = None;
                    }
                }
                None if tries_left > 0 => {
                    tries_left = if self.open(network, node, socket).await { tries_left - 1 } else { 0 }
                }
                _ => {}
            }
        }
    }
}
