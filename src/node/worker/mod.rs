//! The connection to one node's current worker. It lets go of a worker as soon as that one is
//! told to stop, and finds the next.

mod cheap;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::Instant;
use tracing::Instrument;

use super::{
    MayLand, NodeError, WriteError,
    fleet::WatchedEntries,
    history::{History, LastRead},
    span,
};
use crate::{
    events::{EventSink, NodeNews},
    haproxy::{Client, Exchange, ProtocolError},
    journal::Permit,
    latest::lock,
    model::{
        Admin, CLI_TIMEOUT, Cause, Command, Node, Observation, ProcessList, Reply, RowId, Snapshot,
        SocketDoubt, Worker,
    },
    transport::{NodeCommand, NodeTransport, Route},
};

/// A read that was answered this recently may be planned from. The write looks first anyway.
const RECENT: Duration = Duration::from_millis(250);
/// Reloads replace the socket, and it may refuse for a moment.
const SOCKET_GAP: Duration = Duration::from_millis(250);

type Slot = Option<(Client, Worker)>;

pub struct WorkerConnection {
    node: Node,
    transport: Arc<dyn NodeTransport>,
    timeout: Duration,
    sink: Arc<EventSink>,
    /// Taken out while in use, so that an exchange that is abandoned takes the stream with it.
    slot: tokio::sync::Mutex<Slot>,
    history: Mutex<History>,
    entries: WatchedEntries,
}

/// The node after a write.
pub struct Applied {
    pub snapshot: Arc<Snapshot>,
    /// Otherwise the worker that the commands were for had gone, and they are lost.
    pub arrived: bool,
    pub replies: Vec<Reply>,
    /// Each row's own state just before the commands, if that was asked for.
    pub found: BTreeMap<RowId, Admin>,
}

#[derive(Clone, Copy)]
struct Write<'a> {
    planned: &'a Snapshot,
    commands: &'a [Command],
    look_first: bool,
}

impl WorkerConnection {
    pub(super) fn new(
        node: Node,
        transport: Arc<dyn NodeTransport>,
        sink: Arc<EventSink>,
        timeout: Duration,
        entries: WatchedEntries,
    ) -> Self {
        Self { node, transport, timeout, sink, slot: None.into(), history: Mutex::default(), entries }
    }

    fn last_read(&self) -> Option<LastRead> {
        lock(&self.history).last.clone()
    }

    pub fn last(&self) -> Option<Arc<Snapshot>> {
        self.last_read().map(|read| read.snapshot)
    }

    pub fn how_it_went(&self, worker: Worker) -> Option<Cause> {
        lock(&self.history).how_it_went(worker)
    }

    fn goes(&self, worker: Worker, cause: Cause) {
        lock(&self.history).goes(worker, cause);
    }

    /// The last read if it has only just been answered, and was asked for after `since`; or a new one.
    pub async fn recent(&self, since: Option<Instant>) -> Result<Arc<Snapshot>, NodeError> {
        let wanted = self.entries.get();
        let will_do = |read: &LastRead| {
            let has_them =
                read.snapshot.tables.as_ref().map_or(wanted.is_empty(), |it| wanted.is_subset(&it.asked));
            !read.snapshot.is_partly_old && read.answered.elapsed() < RECENT && has_them
        };
        match self.last_read().filter(|read| will_do(read) && Some(read.asked) >= since) {
            Some(read) => Ok(read.snapshot),
            None => self.read().await,
        }
    }

    pub async fn read(&self) -> Result<Arc<Snapshot>, NodeError> {
        self.exchange(None).await.map(|applied| applied.snapshot).map_err(|failed| failed.error)
    }

    /// Sends commands that were planned from `planned`, and reads the node back.
    pub async fn apply(
        &self,
        _: &Permit<'_>,
        planned: &Snapshot,
        commands: &[Command],
        look_first: bool,
    ) -> Result<Applied, WriteError> {
        if !planned.admin_level {
            return Err(NodeError::NotAdmin.into());
        }
        self.exchange(Some(Write { planned, commands, look_first })).await
    }

    /// As `recent`, but a read that is under way may answer first.
    pub async fn refresh(&self, since: Option<Instant>) {
        drop(self.slot.lock().await);
        let _ = self.recent(since).await;
    }

    /// Whether ours is the only connection to `worker`'s admin sockets. A master does not list its own.
    pub async fn is_alone_on(&self, worker: Worker) -> bool {
        if self.node.is_master_only() {
            return false;
        }
        let mut slot = self.slot.lock().await;
        let Some((mut client, connected)) = slot.take() else { return false };
        let Ok(connections) = client.admin_connections().instrument(span(&self.node)).await else {
            return false;
        };
        *slot = Some((client, connected));
        connected == worker && connections == 1
    }

    /// Closes the admin connection, which would keep a worker alive through a reload.
    pub async fn rest(&self) {
        *self.slot.lock().await = None;
        lock(&self.history).last = None;
    }

    async fn exchange(&self, write: Option<Write<'_>>) -> Result<Applied, WriteError> {
        let mut slot = self.slot.lock().await;
        let asked = Instant::now();
        let result = self.exchange_on(&mut slot, write).instrument(span(&self.node)).await;
        if let Err(failed) = &result {
            tracing::debug!("{}: {}", self.node.name, failed.error);
        }
        let observation = match &result {
            Ok(applied) => Observation::Up(applied.snapshot.clone()),
            Err(failed) => failed.error.observation(),
        };
        self.remember(observation, asked, asked);
        result
    }

    fn remember(&self, observation: Observation, asked: Instant, whole_asked: Instant) {
        lock(&self.history).last = observation.snapshot().map(|snapshot| LastRead {
            snapshot: snapshot.clone(),
            asked,
            answered: Instant::now(),
            whole_asked,
        });
        self.sink.node(&self.node, NodeNews::Observed(observation, self.sink.clock.now()));
    }

    async fn exchange_on(&self, slot: &mut Slot, write: Option<Write<'_>>) -> Result<Applied, WriteError> {
        let mut leaving = None;
        if let Some((mut client, worker)) = slot.take() {
            let write = write.filter(|write| write.planned.worker == worker);
            let doubt = write.map(|write| self.doubt(write.planned));
            let (look_first, commands) =
                write.map_or((false, &[][..]), |write| (write.look_first, write.commands));
            let exchanged = match self.how_it_went(worker) {
                Some(Cause::Reload) => Ok(None),
                _ => {
                    client
                        .exchange_with(self.entries.get(), look_first, commands, self.sink.clock.now())
                        .await
                }
            };
            match exchanged {
                Ok(Some(Exchange { snapshot, replies, found })) => {
                    *slot = Some((client, snapshot.worker));
                    return Ok(Applied { snapshot, arrived: write.is_some(), replies, found });
                }
                Ok(None) => {
                    self.goes(worker, Cause::Reload);
                    leaving = Some((client, worker));
                }
                Err(error) => {
                    let closed = matches!(error, ProtocolError::Closed | ProtocolError::Io(_));
                    if closed {
                        self.goes(worker, Cause::Restart);
                    }
                    if doubt.is_some() || !closed {
                        return Err(WriteError {
                            error: error.into(),
                            may_land: doubt.map_or(MayLand::No, MayLand::OnSocket),
                        });
                    }
                }
            }
        }
        let reloading = leaving.is_some();
        let see_off = async {
            if let Some((mut client, worker)) = leaving
                && let Ok(Ok(true)) = tokio::time::timeout(SOCKET_GAP, client.still_listening()).await
            {
                self.goes(worker, Cause::GraceReload);
            }
        };
        let (client, snapshot) = futures::future::join(see_off, self.connect(reloading)).await.1?;
        if client.came_from_a_reload() {
            lock(&self.history).found_reloaded(snapshot.worker);
        }
        lock(&self.history).found_again(snapshot.worker);
        *slot = Some((client, snapshot.worker));
        Ok(Applied { snapshot, arrived: false, replies: Vec::new(), found: BTreeMap::new() })
    }

    /// For a write that is sent now. Part of it may arrive as late as we wait for its answer.
    pub fn doubt(&self, planned: &Snapshot) -> SocketDoubt {
        let age = self
            .last_read()
            .map_or(planned.uptime + self.timeout, |read| read.snapshot.uptime + read.asked.elapsed());
        SocketDoubt { worker: planned.worker, uptime_ms: (age + self.timeout).as_millis() as u64 }
    }

    async fn open(&self) -> Result<(Client, Route), NodeError> {
        let socket = &self.node.socket;
        let (mut client, route) = if self.node.is_master_only() {
            let (pipe, route) = self.transport.open_with_idle_limit(socket, CLI_TIMEOUT).await?;
            (Client::through_master(pipe.reader, pipe.writer, self.timeout), route)
        } else {
            let (pipe, route) = self.transport.open(socket).await?;
            (Client::new(pipe.reader, pipe.writer, self.timeout), route)
        };
        if self.transport.delays_replies() {
            client.nudge();
        }
        Ok((client, route))
    }

    /// A master's socket refuses while it reloads, and its worker serves all that time. So a refusal
    /// means a stop only if the process list agrees, where there is one.
    async fn master_is_away(&self, seen_alive: &mut Option<Instant>) -> Result<bool, NodeError> {
        if !self.node.is_master_only() {
            return Ok(false);
        }
        if seen_alive.is_some_and(|at| at.elapsed() < SOCKET_GAP) {
            return Ok(true);
        }
        if !self.node.has_shell() {
            return Ok(false);
        }
        let listed = self.transport.run(&NodeCommand::ListProcesses, self.timeout * 2).await?;
        listed.status().ok_or(NodeError::CutOff)?;
        let running = ProcessList::parse(&listed.stdout);
        let alive = running.is_ok_and(|running| running.has_master_on(&self.node.socket.to_string()));
        *seen_alive = alive.then(Instant::now);
        Ok(alive)
    }

    /// During `grace` both workers accept on the socket, so it may take several tries.
    async fn connect(&self, reloading: bool) -> Result<(Client, Arc<Snapshot>), NodeError> {
        let (started, socket) = (Instant::now(), &self.node.socket);
        let mut seen_alive = lock(&self.history).went;
        loop {
            let attempt = async {
                let (mut client, route) = self.open().await?;
                let read = client
                    .exchange_with(self.entries.get(), false, &[], self.sink.clock.now())
                    .await
                    .map_err(|error| NodeError::on(socket, error))?;
                self.transport.answered(socket, route);
                tracing::debug!("connected to {socket} ({route}) after {:.0?}", started.elapsed());
                read.map(|read| (client, read.snapshot)).ok_or(NodeError::Stopping)
            };
            match attempt.await {
                Err(NodeError::Protocol(ProtocolError::Closed)) if started.elapsed() < SOCKET_GAP => {}
                Err(NodeError::Stopping) if started.elapsed() < self.timeout.max(SOCKET_GAP) => {}
                Err(error) if error.is_stopped() && reloading && started.elapsed() < SOCKET_GAP => {}
                Err(NodeError::Protocol(ProtocolError::Io(error)))
                    if self.node.is_master_only() && is_hang_up(&error) && started.elapsed() < SOCKET_GAP => {
                }
                Err(error) if error.is_stopped() && self.master_is_away(&mut seen_alive).await? => {
                    if started.elapsed() > self.timeout {
                        return Err(NodeError::MasterAway);
                    }
                }
                Err(error) if error.is_stopped() => {
                    lock(&self.history).found_stopped();
                    return Err(error);
                }
                result => return result,
            }
            tokio::time::sleep((started.elapsed() / 8).max(Duration::from_millis(1))).await;
        }
    }
}

/// A master that starts again drops the connections that it has not answered yet.
fn is_hang_up(error: &std::io::Error) -> bool {
    error.kind() == std::io::ErrorKind::ConnectionReset
}
