//! A command's side of the pool: each node through the pool for as long as that works, and by a
//! login of the command's own from then on.

use std::{
    collections::{HashMap, HashSet},
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;

use super::{
    PoolSocket,
    wire::{Declined, PROTOCOL, Reply, Request, Wire},
};
use crate::transport::deploy::DeployEnd;
use crate::transport::deploy::Printed;
use crate::{
    latest::lock,
    model::{Node, Socket, Touch, Via},
    transport::{Exit, Network, NodeCommand, NodeTransport, Operator, Output, Pipe, Route, TransportError},
};

pub struct Borrower {
    own: Arc<dyn Network>,
    pool: Arc<PoolClient>,
}

struct PoolClient {
    socket: Arc<dyn PoolSocket>,
    ssh_config: Option<PathBuf>,
    timeout: Duration,
    operator: Arc<dyn Operator>,
    /// What the operator has been told.
    told: Mutex<HashSet<Declined>>,
    touch: Mutex<Option<Touch>>,
}

impl Borrower {
    pub fn new(
        own: Arc<dyn Network>,
        socket: Arc<dyn PoolSocket>,
        ssh_config: Option<PathBuf>,
        timeout: Duration,
        operator: Arc<dyn Operator>,
    ) -> Self {
        let (told, touch) = Default::default();
        Self { own, pool: Arc::new(PoolClient { socket, ssh_config, timeout, operator, told, touch }) }
    }
}

#[async_trait]
impl Network for Borrower {
    fn transport(&self, node: &Node) -> Arc<dyn NodeTransport> {
        let own = self.own.transport(node);
        if node.via != Via::Ssh {
            return own;
        }
        let (was_lent, on_its_own, routes) = Default::default();
        Arc::new(Borrowed { node: node.clone(), pool: self.pool.clone(), own, was_lent, on_its_own, routes })
    }

    async fn run_here(
        &self,
        line: &str,
        environment: &[(&str, String)],
        limit: Duration,
    ) -> Result<Output, TransportError> {
        self.own.run_here(line, environment, limit).await
    }

    async fn deploy_here(
        &self,
        line: &str,
        environment: &[(&str, String)],
        limit: Duration,
        printed: Printed<'_>,
    ) -> std::io::Result<DeployEnd> {
        self.own.deploy_here(line, environment, limit, printed).await
    }

    fn signatures(&self) -> usize {
        self.own.signatures()
    }
}

impl PoolClient {
    async fn ask(&self, wire: &mut Wire, request: &Request, printed: Option<Printed<'_>>) -> Option<Reply> {
        let waited = AtomicBool::new(false);
        let show = |touch: Option<Touch>| {
            waited.fetch_or(touch.is_some(), Relaxed);
            if std::mem::replace(&mut *lock(&self.touch), touch) != touch {
                self.operator.touch(touch);
            }
        };
        let reply = wire.ask(request, self.timeout, &show, printed).await;
        if waited.load(Relaxed) {
            show(None);
        }
        reply.ok()
    }
}

struct Borrowed {
    node: Node,
    pool: Arc<PoolClient>,
    own: Arc<dyn NodeTransport>,
    was_lent: AtomicBool,
    on_its_own: Mutex<Option<Declined>>,
    /// Those through the pool. That its login may forward a socket says nothing of another login.
    routes: Mutex<HashMap<Socket, Route>>,
}

impl Borrowed {
    fn is_on_its_own(&self) -> bool {
        lock(&self.on_its_own).is_some()
    }

    /// A node that neither could log in to may only be rebooting, so the pool is asked first again.
    async fn by_itself<T>(
        &self,
        work: impl Future<Output = Result<T, TransportError>>,
    ) -> Result<T, TransportError> {
        work.await.inspect_err(|error| {
            let failed = !matches!(error, TransportError::NotListening(_));
            lock(&self.on_its_own).take_if(|why| failed && *why == Declined::NoLogin);
        })
    }

    async fn borrow(&self) -> Option<Wire> {
        if self.is_on_its_own() {
            return None;
        }
        let mut wire = match self.pool.socket.connect().await {
            Ok(Some(pipe)) => Wire::new(pipe),
            Ok(None) if !self.was_lent.load(Relaxed) => return self.give_up(Declined::NotPooled),
            Ok(None) | Err(_) => return self.give_up(Declined::Gone),
        };
        let (node, ssh_config) = (self.node.clone().into(), self.pool.ssh_config.clone());
        match self.pool.ask(&mut wire, &Request::Borrow { protocol: PROTOCOL, node, ssh_config }, None).await
        {
            Some(Reply::Lent) => self.was_lent.store(true, Relaxed),
            Some(Reply::Declined(why)) => return self.give_up(why),
            _ => return self.give_up(Declined::Gone),
        }
        Some(wire)
    }

    fn give_up<T>(&self, why: Declined) -> Option<T> {
        *lock(&self.on_its_own) = Some(why);
        if why != Declined::NotPooled && lock(&self.pool.told).insert(why) {
            self.pool.operator.note(format!(
                "logging in to {}, and any node like it, without the pool: {why}",
                self.node.name
            ));
        }
        None
    }

    /// `None` if the command has to try by itself.
    async fn open_pooled(
        &self,
        socket: &Socket,
        idle_limit: Option<Duration>,
    ) -> Option<Result<(Pipe, Route), TransportError>> {
        let mut wire = self.borrow().await?;
        let request = Request::Open { socket: socket.clone(), known: self.route(socket), idle_limit };
        match self.pool.ask(&mut wire, &request, None).await {
            Some(Reply::Opened(route)) => Some(Ok((wire.into_stream(), route))),
            Some(Reply::NotListening) => Some(Err(TransportError::NotListening(socket.to_string()))),
            // Its connection may have died unnoticed, while this machine slept.
            Some(_) => self.give_up(Declined::NoLogin),
            None => self.give_up(Declined::Gone),
        }
    }
}

#[async_trait]
impl NodeTransport for Borrowed {
    async fn open(&self, socket: &Socket) -> Result<(Pipe, Route), TransportError> {
        match self.open_pooled(socket, None).await {
            Some(opened) => opened,
            None => self.by_itself(self.own.open(socket)).await,
        }
    }

    async fn open_with_idle_limit(
        &self,
        socket: &Socket,
        limit: Duration,
    ) -> Result<(Pipe, Route), TransportError> {
        match self.open_pooled(socket, Some(limit)).await {
            Some(opened) => opened,
            None => self.by_itself(self.own.open_with_idle_limit(socket, limit)).await,
        }
    }

    fn delays_replies(&self) -> bool {
        self.is_on_its_own()
    }

    fn answered(&self, socket: &Socket, route: Route) {
        match self.is_on_its_own() {
            true => self.own.answered(socket, route),
            false => lock(&self.routes).extend([(socket.clone(), route)]),
        }
    }

    fn route(&self, socket: &Socket) -> Option<Route> {
        if self.is_on_its_own() { self.own.route(socket) } else { lock(&self.routes).get(socket).copied() }
    }

    async fn run_aloud(
        &self,
        command: &NodeCommand,
        limit: Duration,
        printed: Option<Printed<'_>>,
    ) -> Result<Output, TransportError> {
        let Some(mut wire) = self.borrow().await else {
            return self.by_itself(self.own.run_aloud(command, limit, printed)).await;
        };
        let request = Request::Run { command: command.clone(), limit, aloud: printed.is_some() };
        let (why, stderr) = match self.pool.ask(&mut wire, &request, printed).await {
            Some(Reply::Ran(output)) => return Ok(output),
            Some(Reply::TimedOut { what, after }) => {
                return Err(TransportError::TimedOut { what, after });
            }
            Some(Reply::Failed(cause)) => (Declined::NoLogin, cause),
            _ => (Declined::Gone, String::new()),
        };
        // It may have run, so only the engine can decide to run it again.
        self.give_up::<()>(why);
        Ok(Output { stdout: String::new(), failure: Some(Exit { status: None, stderr }) })
    }
}
