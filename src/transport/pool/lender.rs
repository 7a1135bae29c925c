//! The pool's side: it answers each borrower from the connections that it keeps.

use std::{
    collections::{HashMap, HashSet},
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures::future::join_all;
use futures::{
    FutureExt, StreamExt,
    future::BoxFuture,
    stream::{BoxStream, FuturesUnordered},
};
use tokio_util::sync::CancellationToken;

use super::{
    Terms,
    wire::{Declined, HEARTBEAT, PROTOCOL, Reply, Request, Wire},
};
use super::{
    keeper::{self, Keeper},
    relay::Relay,
};
use crate::transport::Login;
use crate::{
    latest::lock,
    model::{Clock, Node, NodeName, Socket, Touch},
    transport::{Network, NodeTransport, Operator, Pipe, Route, TransportError},
};

/// The person who starts the pool. Once it is up nobody is there to ask, and a touch is for the
/// borrowers to show.
pub struct PoolOperator {
    starter: Arc<dyn Operator>,
    has_left: AtomicBool,
    touch: Mutex<Option<Touch>>,
}

impl PoolOperator {
    pub fn new(starter: Arc<dyn Operator>) -> Arc<Self> {
        Arc::new(Self { starter, has_left: false.into(), touch: Mutex::default() })
    }

    pub fn has_left(&self) -> bool {
        self.has_left.load(Relaxed)
    }

    pub fn leave(&self) {
        self.has_left.store(true, Relaxed);
    }
}

impl Operator for PoolOperator {
    fn touch(&self, touch: Option<Touch>) {
        *lock(&self.touch) = touch;
        self.starter.touch(touch);
    }

    fn ask(&self, question: String) -> BoxFuture<'_, Option<String>> {
        if self.has_left() { async { None }.boxed() } else { self.starter.ask(question) }
    }

    fn note(&self, text: String) {
        self.starter.note(text);
    }

    fn lend_terminal(&self) -> bool {
        !self.has_left() && self.starter.lend_terminal()
    }
}

pub struct Lender {
    terms: Mutex<Terms>,
    network: Arc<dyn Network>,
    operator: Arc<PoolOperator>,
    clock: Clock,
    nodes: HashMap<NodeName, Node>,
    /// Sockets that answered only through a relay, so that no borrower tries forwarding first.
    relayed: Mutex<HashSet<(NodeName, Socket)>>,
    keeper: Keeper,
    asked_to_stop: CancellationToken,
    /// Cancelled once the socket has been given up.
    closed: CancellationToken,
}

impl Lender {
    pub fn new(terms: Terms, network: Arc<dyn Network>, operator: Arc<PoolOperator>, clock: Clock) -> Self {
        let (relayed, asked_to_stop, closed) = Default::default();
        Self {
            nodes: terms.nodes.iter().map(|node| (node.name.clone(), node.clone())).collect(),
            keeper: Keeper::new(&terms.nodes),
            terms: Mutex::new(terms),
            network,
            operator,
            clock,
            relayed,
            asked_to_stop,
            closed,
        }
    }

    pub fn terms(&self) -> Terms {
        lock(&self.terms).clone()
    }

    pub fn has_missed(&self, nodes: Vec<NodeName>) {
        lock(&self.terms).missed = nodes;
    }

    /// Logs in to the node, and opens the relays that it needs.
    pub async fn warm_up(&self, node: &Node) -> Result<(), TransportError> {
        self.network.transport(node).log_in().await?;
        join_all(keeper::sockets(node).map(|socket| self.keeper.open(&*self.network, node, socket))).await;
        Ok(())
    }

    /// By the wall clock, which goes on while the machine sleeps.
    fn is_in_time(&self) -> bool {
        self.clock.now() < lock(&self.terms).until
    }

    pub fn stop(&self) {
        self.asked_to_stop.cancel();
    }

    /// Lends until it expires or is stopped. Streams are then cut, and commands on nodes may end.
    pub async fn serve(&self, mut borrowers: BoxStream<'static, Pipe>) {
        let places = Vec::from_iter(
            self.nodes.values().flat_map(|node| keeper::sockets(node).map(move |socket| (node, socket))),
        );
        let mut tending = FuturesUnordered::from_iter(
            places.into_iter().map(|(node, socket)| self.keeper.tend(&*self.network, node, socket)),
        );
        let expiry = async {
            while self.is_in_time() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        let (mut expiry, mut serving) = (std::pin::pin!(expiry), FuturesUnordered::new());
        loop {
            tokio::select! {
                biased;
                () = self.asked_to_stop.cancelled() => break,
                () = &mut expiry => break,
                pipe = borrowers.next() => match pipe.filter(|_| self.is_in_time()) {
                    Some(pipe) => serving.push(Box::pin(self.answer(Wire::new(pipe)))),
                    None => break,
                },
                Some(_) = serving.next() => {}
                Some(()) = tending.next() => {}
            }
        }
        drop(tending);
        drop(borrowers);
        self.closed.cancel();
        while serving.next().await.is_some() {}
    }

    async fn unless_closed<T>(&self, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
        self.closed.run_until_cancelled(work).await.ok_or(io::ErrorKind::Interrupted)?
    }

    async fn answer(&self, mut wire: Wire) -> io::Result<()> {
        let node = match self.unless_closed(wire.incoming.receive()).await {
            Ok(Request::Describe) => return wire.outgoing.send(&Reply::Terms(self.terms())).await,
            Ok(Request::Stop) => {
                self.stop();
                self.closed.cancelled().await;
                return wire.outgoing.send(&Reply::Terms(self.terms())).await;
            }
            Ok(Request::Borrow { protocol: PROTOCOL, node, ssh_config }) => {
                match self.nodes.get(&node.name) {
                    Some(ours) if *ours == *node && ssh_config == lock(&self.terms).ssh_config => Ok(ours),
                    Some(_) => Err(Declined::EntryChanged),
                    None => Err(Declined::NotPooled),
                }
            }
            Err(error) if error.kind() != io::ErrorKind::InvalidData => return Err(error),
            Ok(_) | Err(_) => Err(Declined::OtherVersion),
        };
        match node {
            Ok(node) => self.lend(node, wire).await,
            Err(why) => wire.outgoing.send(&Reply::Declined(why)).await,
        }
    }

    async fn lend(&self, node: &Node, mut wire: Wire) -> io::Result<()> {
        // A new one each time, since what one borrower has learnt of routes may be hours old for the next.
        let transport = self.network.transport(node);
        let login = match self.unless_closed(self.work(&mut wire, transport.log_in())).await? {
            Ok(login) => login,
            Err(error) => {
                tracing::debug!("{}: {error}", node.name);
                return wire.outgoing.send(&Reply::Declined(Declined::NoLogin)).await;
            }
        };
        wire.outgoing.send(&Reply::Lent).await?;
        match self.unless_closed(wire.incoming.receive()).await? {
            Request::Open { socket, known, idle_limit } => {
                known.into_iter().for_each(|route| transport.answered(&socket, route));
                self.unless_closed(self.open(node, &*transport, socket, idle_limit, login, wire)).await
            }
            Request::Run { command, limit, aloud } => {
                let unsent = Mutex::new(Vec::new());
                let mut keep = |bytes: &[u8]| lock(&unsent).extend(bytes);
                let run = self.keeper.run(
                    node,
                    &command,
                    transport.run_aloud(&command, limit, aloud.then_some(&mut keep)),
                );
                let ran = self.work_aloud(&mut wire, &unsent, run).await?;
                wire.outgoing.send_printed(&unsent).await?;
                wire.outgoing.send(&ran.map_or_else(failure, Reply::Ran)).await
            }
            Request::Describe | Request::Stop | Request::Borrow { .. } => Ok(()),
        }
    }

    async fn open(
        &self,
        node: &Node,
        transport: &dyn NodeTransport,
        socket: Socket,
        idle_limit: Option<Duration>,
        login: Login,
        mut wire: Wire,
    ) -> io::Result<()> {
        let place = (node.name.clone(), socket.clone());
        // The hint stays only if HAProxy answers again.
        if lock(&self.relayed).remove(&place) && transport.route(&socket).is_none() {
            transport.answered(&socket, Route::Relayed);
        }
        let opening = async {
            if let Some(relay) = self.keeper.take(node, &socket, idle_limit, login).await {
                return Ok((relay, Route::Relayed));
            }
            let opened = match idle_limit {
                Some(limit) => transport.open_with_idle_limit(&socket, limit).await,
                None => transport.open(&socket).await,
            };
            opened.map(|(pipe, route)| (Relay::new(pipe, login), route))
        };
        let (mut relay, route) = match self.work(&mut wire, opening).await? {
            Ok(opened) => opened,
            Err(error) => return wire.outgoing.send(&failure(error)).await,
        };
        wire.outgoing.send(&Reply::Opened(route)).await?;
        let is_open = wire.carry(&mut relay.pipe, &mut relay.talk).await.unwrap_or(true);
        if route == Route::Relayed && relay.talk.has_answered() {
            lock(&self.relayed).insert(place);
            if is_open {
                self.keeper.take_back(node, &socket, idle_limit, relay).await;
            }
        }
        Ok(())
    }

    async fn work<T>(&self, wire: &mut Wire, work: impl Future<Output = T>) -> io::Result<T> {
        self.work_aloud(wire, &Mutex::default(), work).await
    }

    /// Does `work` for as long as the borrower waits for it. That is looked at first, so that a pool
    /// that was frozen starts nothing that has been given up meanwhile.
    async fn work_aloud<T>(
        &self,
        wire: &mut Wire,
        printed: &Mutex<Vec<u8>>,
        work: impl Future<Output = T>,
    ) -> io::Result<T> {
        let Wire { incoming, outgoing } = wire;
        let heartbeat = async {
            loop {
                tokio::time::sleep(HEARTBEAT).await;
                let touch = *lock(&self.operator.touch);
                outgoing.send(&Reply::Working(touch)).await?;
                outgoing.send_printed(printed).await?;
            }
        };
        tokio::select! {
            biased;
            () = incoming.closed() => Err(io::ErrorKind::BrokenPipe.into()),
            done = work => Ok(done),
            failed = heartbeat => failed,
        }
    }
}

fn failure(error: TransportError) -> Reply {
    match error {
        TransportError::NotListening(_) => Reply::NotListening,
        TransportError::TimedOut { what, after } => Reply::TimedOut { what, after },
        other => Reply::Failed(other.to_string()),
    }
}
