//! The connection to one node's current worker. It lets go of a worker as soon as that one is
//! told to stop, and finds the next.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use jiff::Timestamp;
use tokio::time::Instant;

use super::Failure;
use crate::{
    haproxy::{Client, Command, ProtocolError, Reading},
    model::{Cause, Node, Observation, Snapshot, Socket, Worker, text},
    transport::{Exit, NodeTransport, TransportError},
    view::EventSink,
};

/// A snapshot younger than this may be planned from; the write is read back anyway.
const RECENT: Duration = Duration::from_millis(1500);
/// Reloads replace the socket, and it may refuse for a moment.
const SOCKET_GAP: Duration = Duration::from_millis(250);

const JUST_READ: Duration = Duration::from_millis(20);

pub struct WorkerConnection {
    pub node: Node,
    pub transport: Arc<dyn NodeTransport>,
    pub timeout: Duration,
    pub state_file: tokio::sync::Mutex<Option<super::pins::StateFile>>,
    sink: Arc<EventSink>,
    /// Taken out while in use, so that an exchange that is abandoned takes the stream with it.
    connection: tokio::sync::Mutex<Option<(Client, Worker)>>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// The last read, while nothing has cast doubt on it.
    snapshot: Option<Arc<Snapshot>>,
    answered: Option<Instant>,
    /// The last few workers that we saw go, newest first, and how each went.
    farewells: VecDeque<(Worker, Cause)>,
}

impl WorkerConnection {
    pub fn new(
        node: Node,
        transport: Arc<dyn NodeTransport>,
        sink: Arc<EventSink>,
        timeout: Duration,
    ) -> Self {
        Self {
            node,
            transport,
            timeout,
            state_file: None.into(),
            sink,
            connection: None.into(),
            known: Mutex::default(),
        }
    }

    fn known(&self) -> std::sync::MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn last(&self) -> Option<Arc<Snapshot>> {
        self.known().snapshot.clone()
    }

    pub fn how_it_went(&self, worker: Worker) -> Option<Cause> {
        self.known().farewells.iter().find(|(gone, _)| *gone == worker).map(|(_, cause)| *cause)
    }

    fn goes(&self, worker: Worker, cause: Cause) {
        let mut known = self.known();
        known.snapshot = None;
        known.farewells.truncate(16);
        known.farewells.push_front((worker, cause));
    }

    /// A read with bounded retries, as a result for people.
    pub async fn look(&self) -> Observation {
        observation(&self.patiently(|| self.read()).await)
    }

    pub async fn patiently<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        work: impl Fn() -> F,
    ) -> Result<T, Failure> {
        let started = Instant::now();
        for pause in [100, 300, 600] {
            match work().await {
                Err(failure) if failure.may_pass() && started.elapsed() < self.timeout => {
                    tokio::time::sleep(Duration::from_millis(pause)).await;
                }
                result => return result,
            }
        }
        work().await
    }

    pub async fn recent(&self) -> Result<Arc<Snapshot>, Failure> {
        match self.last().filter(|snapshot| text::between(snapshot.at, self.sink.clock.now()) < RECENT) {
            Some(snapshot) => Ok(snapshot),
            None => self.read().await,
        }
    }

    pub async fn read(&self) -> Result<Arc<Snapshot>, Failure> {
        Ok(self.exchange(None).await?.0)
    }

    /// Sends commands that were planned from `planned`, and reads the node back. If that worker
    /// has gone they are lost, and the snapshot shows it.
    pub async fn apply(
        &self,
        planned: &Snapshot,
        commands: &[Command],
    ) -> Result<(Arc<Snapshot>, Vec<String>), Failure> {
        if !planned.admin_level {
            return Err(Failure::NotAdmin);
        }
        self.exchange(Some((planned.worker, commands))).await
    }

    /// Reads the node, unless a read that was asked for after `since` answers first.
    pub async fn refresh(&self, since: Timestamp) {
        drop(self.connection.lock().await);
        if self.last().is_none_or(|snapshot| snapshot.at < since) {
            let _ = self.read().await;
        }
    }

    /// The cheap look: a time at which `worker` was still the current one. If none, read the node.
    pub async fn current_at(&self, worker: Worker) -> Option<Timestamp> {
        let mut slot = self.connection.lock().await;
        // Right after somebody's read a poll learns nothing, and would delay the write that follows.
        if self.known().answered.is_some_and(|at| at.elapsed() < JUST_READ) {
            return self.last().filter(|snapshot| snapshot.worker == worker).map(|snapshot| snapshot.at);
        }
        let (mut client, connected) = slot.take()?;
        let asked = self.sink.clock.now();
        match client.info().await {
            Ok(info) if !info.stopping => {
                *slot = Some((client, connected));
                self.sink.view(&self.node, |view| view.seen = Some(asked));
                return (info.worker == worker).then_some(asked);
            }
            Ok(_) => {
                *slot = Some((client, connected));
                self.goes(connected, Cause::Reload);
            }
            Err(ProtocolError::Silent(_)) => self.goes(connected, Cause::Unseen),
            Err(_) => self.goes(connected, Cause::Restart),
        }
        None
    }

    /// Closes the admin connection, which would keep a worker alive through a reload.
    pub async fn rest(&self) {
        *self.connection.lock().await = None;
        self.known().snapshot = None;
    }

    async fn exchange(
        &self,
        write: Option<(Worker, &[Command])>,
    ) -> Result<(Arc<Snapshot>, Vec<String>), Failure> {
        let mut slot = self.connection.lock().await;
        let result = self.exchange_on(&mut slot, write).await;
        let read = result.as_ref().map(|(snapshot, _)| snapshot.clone());
        self.known().snapshot = read.as_ref().ok().cloned();
        self.known().answered = Some(Instant::now());
        self.sink.view(&self.node, |view| {
            view.seen = match view.observation.insert(observation(&read)) {
                Observation::Up(snapshot) => Some(snapshot.at),
                Observation::Stopped(_) => Some(self.sink.clock.now()),
                Observation::Unknown(_) => view.seen,
            };
            view.tally();
        });
        result
    }

    async fn exchange_on(
        &self,
        slot: &mut Option<(Client, Worker)>,
        write: Option<(Worker, &[Command])>,
    ) -> Result<(Arc<Snapshot>, Vec<String>), Failure> {
        let mut leaving = None;
        if let Some((mut client, worker)) = slot.take() {
            let commands =
                write.filter(|(planned, _)| *planned == worker).map_or(&[][..], |(_, commands)| commands);
            let reading = match self.how_it_went(worker) {
                Some(Cause::Reload) => Ok(Reading::Stopping),
                _ => client.apply(commands, self.sink.clock.now()).await,
            };
            match reading {
                Ok(Reading::Current { snapshot, complaints }) => {
                    *slot = Some((client, snapshot.worker));
                    return Ok((snapshot.into(), complaints));
                }
                Ok(Reading::Stopping) => {
                    self.goes(worker, Cause::Reload);
                    leaving = Some((client, worker));
                }
                Err(ProtocolError::Closed | ProtocolError::Io(_)) => self.goes(worker, Cause::Restart),
                Err(error) => return Err(error.into()),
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
        let (client, snapshot) = tokio::join!(see_off, self.connect(reloading)).1?;
        // The same worker after all: only the connection had gone.
        self.known().farewells.retain(|(gone, _)| *gone != snapshot.worker);
        *slot = Some((client, snapshot.worker));
        Ok((snapshot.into(), Vec::new()))
    }

    /// During `grace` both workers accept on the socket, so it may take several tries.
    async fn connect(&self, reloading: bool) -> Result<(Client, Snapshot), Failure> {
        let (started, socket) = (Instant::now(), &self.node.socket);
        loop {
            let attempt = async {
                let (pipe, route) = self.transport.open(socket).await?;
                let mut client = Client::new(pipe.reader, pipe.writer, self.timeout);
                let reading = client
                    .apply(&[], self.sink.clock.now())
                    .await
                    .map_err(|error| diagnose(socket, error))?;
                self.transport.answered(socket, route);
                match reading {
                    Reading::Current { snapshot, .. } => Ok((client, snapshot)),
                    Reading::Stopping => Err(Failure::Stopping),
                }
            };
            match attempt.await {
                Err(Failure::Stopping | Failure::Protocol(ProtocolError::Closed))
                    if started.elapsed() < SOCKET_GAP => {}
                Err(Failure::Stopping) if started.elapsed() < self.timeout => {}
                Err(failure) if failure.is_stopped() && reloading && started.elapsed() < SOCKET_GAP => {}
                Err(failure) if failure.is_stopped() => {
                    self.known()
                        .farewells
                        .front_mut()
                        .into_iter()
                        .for_each(|(_, cause)| *cause = Cause::Restart);
                    return Err(failure);
                }
                result => return result,
            }
            tokio::time::sleep(started.elapsed() / 8).await;
        }
    }
}

/// Through socat, "nothing listens" arrives as the end of the stream.
pub fn diagnose(socket: &Socket, error: ProtocolError) -> Failure {
    match error {
        ProtocolError::Io(error) if Exit::is_refusal(&error) => {
            TransportError::NotListening(socket.to_string()).into()
        }
        other => other.into(),
    }
}

pub fn observation(read: &Result<Arc<Snapshot>, impl std::borrow::Borrow<Failure>>) -> Observation {
    match read.as_ref().map_err(|failure| failure.borrow()) {
        Ok(snapshot) => Observation::Up(snapshot.clone()),
        Err(failure) if failure.is_stopped() => Observation::Stopped(failure.to_string()),
        Err(failure) => Observation::Unknown(failure.to_string()),
    }
}
