//! One connection to a socket of HAProxy's, byte by byte. The node's end is a task of its own, so
//! what is on its way arrives even when the sender has given up or died.

use crate::sim::haproxy::Worker;
use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use tokio::{
    io::AsyncWrite,
    sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel},
};
use tokio_util::{io::StreamReader, sync::CancellationToken};

use super::link::Wire;
use crate::model::Admin;
use crate::sim::haproxy::RowWrite;
use crate::{
    sim::{
        fault::Snag,
        haproxy::Request,
        process::Process,
        state::State,
        trace::{Deed, Happening},
    },
    transport::Pipe,
};

/// HAProxy's default `stats timeout`.
const IDLE: Duration = Duration::from_secs(10);

/// Bytes, and when they were sent.
type Sent = (Duration, Vec<u8>);

struct Reply {
    sent: Duration,
    text: String,
}

/// `None` if nothing listens.
pub async fn open(wire: Arc<Wire>, process: Arc<Process>, to_master: bool) -> Option<Pipe> {
    wire.cross().await;
    let accepted = NodeEnd::accept(&mut wire.sim.lock(), &wire, &process, to_master);
    let Some(end) = accepted else {
        wire.cross().await;
        return None;
    };
    let ((sent, incoming), (replies, outgoing)) = (unbounded_channel(), unbounded_channel());
    let (delivered, mut received) = unbounded_channel();
    tokio::spawn(end.serve(incoming, replies));
    tokio::spawn(deliver(wire.clone(), outgoing, delivered));
    let writer = Box::new(Sender { wire: wire.clone(), process, sent });
    wire.cross().await;
    let received = futures::stream::poll_fn(move |cx| received.poll_recv(cx));
    Some(Pipe { reader: Box::new(StreamReader::new(received)), writer })
}

struct Sender {
    wire: Arc<Wire>,
    process: Arc<Process>,
    sent: UnboundedSender<Sent>,
}

impl AsyncWrite for Sender {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if self.process.dead.is_cancelled() {
            return Poll::Pending;
        }
        let _ = self.sent.send((self.wire.sim.now(), bytes.into()));
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

async fn deliver(
    wire: Arc<Wire>,
    mut outgoing: UnboundedReceiver<Reply>,
    delivered: UnboundedSender<io::Result<Bytes>>,
) {
    let carry = async {
        while let Some(Reply { sent, text }) = outgoing.recv().await {
            wire.carry(sent).await;
            let _ = delivered.send(Ok(text.into()));
        }
        wire.cross().await;
    };
    tokio::select! {
        biased;
        () = carry => {}
        () = wire.broken.cancelled() => drop(delivered.send(Err(io::ErrorKind::ConnectionReset.into()))),
    }
}

struct NodeEnd {
    wire: Arc<Wire>,
    process: Arc<Process>,
    /// The worker's pid, and the connection's handle among its sessions. `None` on the master.
    worker: Option<(u32, u64)>,
    peer_life: CancellationToken,
    prompt: bool,
    idle: Duration,
    unread: Vec<u8>,
    /// When the bytes that came last were sent.
    last_sent: Duration,
    /// What a snag has held back.
    held_back: Option<Sent>,
}

impl NodeEnd {
    fn accept(state: &mut State, wire: &Arc<Wire>, process: &Arc<Process>, to_master: bool) -> Option<Self> {
        let (now, draw) = (state.now, state.random.usize(..));
        let machine = state.machine(wire.node);
        let handle = 0x5500_0000_0000 + u64::from(machine.new_number());
        let daemon = machine.daemon.as_mut()?;
        let peer_life = if to_master { &machine.master_life } else { &machine.life }.clone();
        let mut worker = None;
        if !to_master {
            let listening: Vec<_> =
                daemon.workers().filter(|it| it.listening(now)).map(|it| it.pid).collect();
            let pid = listening[draw % listening.len()];
            daemon.worker(pid)?.open_cli(handle, now);
            worker = Some((pid, handle));
        }
        (!peer_life.is_cancelled()).then(|| Self {
            wire: wire.clone(),
            process: process.clone(),
            worker,
            peer_life,
            prompt: false,
            idle: if to_master { Duration::from_secs(86_400) } else { IDLE },
            unread: Vec::new(),
            last_sent: now,
            held_back: None,
        })
    }

    async fn serve(mut self, mut incoming: UnboundedReceiver<Sent>, replies: UnboundedSender<Reply>) {
        let (wire, peer_life) = (self.wire.clone(), self.peer_life.clone());
        let mut heard = wire.sim.now();
        loop {
            let timed_out = heard + self.idle;
            let arrived = tokio::select! {
                biased;
                () = peer_life.cancelled() => None,
                bytes = self.receive(&mut incoming) => bytes,
                () = async { wire.sim.sleep_until(timed_out).await; awake(&wire).await } => None,
                // Half of the time the node does not learn of a break, and waits for the timeout.
                () = wire.broken.cancelled() => {
                    if wire.sim.lock().random.bool() && self.worker.is_some() {
                        wire.sim.sleep_until(timed_out).await;
                    }
                    None
                }
            };
            let Some(bytes) = arrived else { break };
            heard = if bytes.is_empty() { heard } else { wire.sim.now() };
            self.unread.extend(bytes);
            let mut reply = Reply { sent: wire.sim.now(), text: String::new() };
            let open = self.run_lines(&mut wire.sim.lock(), &mut reply);
            if !reply.text.is_empty() {
                let _ = replies.send(reply);
            }
            if !open {
                break;
            }
        }
        let mut state = wire.sim.lock();
        if let (Some(daemon), Some((pid, handle))) = (&mut state.machine(wire.node).daemon, self.worker) {
            daemon.worker(pid).map(|worker| worker.close(handle));
        }
    }

    /// The next bytes to reach HAProxy; `None` once the client has closed.
    async fn receive(&mut self, incoming: &mut UnboundedReceiver<Sent>) -> Option<Vec<u8>> {
        let next = match self.held_back.take() {
            Some(rest) => Some(rest),
            None => tokio::select! {
                biased;
                sent = incoming.recv() => sent,
                () = self.process.dead.cancelled() => None,
            },
        };
        let Some((sent, mut bytes)) = next else {
            self.wire.cross().await;
            awake(&self.wire).await;
            return None;
        };
        self.wire.carry(sent).await;
        self.last_sent = sent;
        let writes = || String::from_utf8_lossy(&bytes).lines().any(|line| Request::parse(line).writes());
        let on_the_wire = |snag: &mut Snag| !matches!(snag, Snag::Sluggish(_)) && writes();
        let snag = self.wire.sim.lock().machine(self.wire.node).link.snag.take_if(on_the_wire);
        let share = |percent: u8| bytes.len() * usize::from(percent) / 100;
        match snag {
            Some(Snag::Late(percent, delay)) => {
                self.held_back = Some((sent, bytes.split_off(share(percent))));
                self.wire.stall(delay.0);
            }
            Some(Snag::Broken(percent)) => {
                bytes.truncate(share(percent));
                self.wire.broken.cancel();
            }
            Some(Snag::Sluggish(_)) | None => {}
        }
        awake(&self.wire).await;
        Some(bytes)
    }

    /// Runs every whole line. Returns whether the connection stays open.
    fn run_lines(&mut self, state: &mut State, reply: &mut Reply) -> bool {
        let whole = memchr::memrchr(b'\n', &self.unread).map_or(0, |last| last + 1);
        let lines: Vec<_> = self.unread.drain(..whole).collect();
        let lines = String::from_utf8_lossy(&lines);
        let mut requests = lines.lines().map(|line| (line, Request::parse(line))).peekable();
        while let Some((line, request)) = requests.next() {
            match request {
                Request::Prompt => self.prompt = !self.prompt,
                Request::SetTimeout(idle) => self.idle = idle,
                Request::Unknown(_) => panic!("the simulated HAProxy does not know `{line}`"),
                _ => {}
            }
            let Some(prompt) = self.run(state, &request, requests.peek().map(|(_, next)| next), reply) else {
                return false;
            };
            reply.text.push('\n');
            if !self.prompt || request == Request::Quit {
                return false;
            }
            reply.text.push_str(prompt);
        }
        true
    }

    /// Returns the prompt that follows, or `None` if the connection has been ended.
    fn run(
        &self,
        state: &mut State,
        request: &Request,
        next: Option<&Request>,
        reply: &mut Reply,
    ) -> Option<&'static str> {
        let (node, now) = (self.wire.node, state.now);
        let daemon = state.machine(node).daemon.as_mut()?;
        let Some((pid, handle)) = self.worker else {
            daemon.answer(request, now, &mut reply.text);
            return Some(daemon.prompt());
        };
        let is_current = daemon.current.pid == pid;
        let worker = daemon.worker(pid).filter(|it| it.sessions.iter().any(|open| open.handle == handle))?;
        let before = if let Request::Row(row, _) = request { worker.state_of(row) } else { None };
        let serving = |worker: &Worker| match request {
            Request::Row(row, _) => worker.servers.serving_beside(row),
            _ => Vec::new(),
        };
        let mut emptied = serving(worker);
        let lines =
            if let Request::Table(table, _) = request { worker.tables[*table].lines() } else { Vec::new() };
        worker.answer(request, now, &mut reply.text);
        emptied.retain(|backend| !serving(worker).contains(backend));
        let is_readied_next =
            |row| matches!(next, Some(Request::Row(it, RowWrite::State(Admin::Ready))) if it == row);
        let deed = match request {
            _ if !is_current => None,
            Request::Row(row, write) => (before.zip(worker.state_of(row))).map(|(before, after)| Deed::Row {
                row: row.clone(),
                write: write.clone(),
                before,
                after,
                emptied,
                sent: self.last_sent,
                in_passing: is_readied_next(row),
            }),
            &Request::Table(table, ref request) if request.writes() => Some(Deed::Table {
                table,
                in_file: false,
                before: lines,
                after: worker.tables[table].lines(),
            }),
            Request::Frontend { name, enabled } => {
                Some(Deed::Frontend { name: name.clone(), enabled: *enabled })
            }
            _ => None,
        };
        deed.into_iter().for_each(|deed| state.note(Happening::Did(self.process.pid, node, deed)));
        Some("> ")
    }
}

/// Resolves once HAProxy does not hang.
async fn awake(wire: &Wire) {
    loop {
        let until = wire.sim.lock().fleet.machines[&wire.node].hung_until;
        if until <= wire.sim.now() {
            return;
        }
        wire.sim.sleep_until(until).await;
    }
}
