//! One node's task: it looks at the node, often and cheaply, and reconciles when it has to.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::{
    sync::{Mutex, watch},
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    master::{self, Signal},
    reconcile::{Freshness, ReconcileState},
    session::Duty,
};
use crate::{
    change::{Member, OutageState},
    decide::verdict,
    model::{Event, HolderRole, Node, Observation, text},
    node::{Failure, WorkerConnection},
    view::Activity,
};

/// Drift with no reload shows only in a full read.
const FULL_READ_EVERY: Duration = Duration::from_secs(2);
const LONGEST_BACKOFF: Duration = Duration::from_secs(5);
const REMIND_EVERY: Duration = Duration::from_secs(30);

pub struct NodeReconciler {
    pub duty: Arc<Duty>,
    pub link: Arc<WorkerConnection>,
    /// Held for a whole pass, so that a node is never reconciled twice at once.
    pub(super) memory: Mutex<ReconcileState>,
    pub(super) master: watch::Sender<Signal>,
    /// Held while a watcher shuts the node down.
    pub(super) leaving: Mutex<()>,
}

/// What the loop knows of its own sight of the node.
struct PollState {
    seen: Timestamp,
    lost: Option<Instant>,
    next_full: Instant,
    said: BTreeSet<String>,
    reminded: Instant,
}

impl NodeReconciler {
    pub fn new(duty: Arc<Duty>, link: Arc<WorkerConnection>) -> Self {
        let recorded = duty
            .ledger
            .read(|change| change.members.get(&link.node.name).filter(|member| member.holds())?.worker);
        let keeper = Self {
            duty,
            link,
            memory: Mutex::new(ReconcileState::new(recorded)),
            master: watch::Sender::default(),
            leaving: Mutex::default(),
        };
        keeper.publish();
        keeper
    }

    pub fn node(&self) -> &Node {
        &self.link.node
    }

    pub fn member<T: Default>(&self, look: impl FnOnce(&Member) -> T) -> T {
        self.duty.ledger.read(|change| change.members.get(&self.node().name).map(look).unwrap_or_default())
    }

    pub fn working(&self, on: impl Into<String>) {
        self.duty.cx.sink.view(self.node(), |view| view.activity = Activity::Working(on.into()));
    }

    /// Puts what the change wants of the node on the board.
    pub fn publish(&self) {
        let observation = self.link.last().map_or(Observation::Unknown(String::new()), Observation::Up);
        let rolling = self.duty.doing == HolderRole::Rollout;
        let wanted =
            self.duty.ledger.read(|change| verdict::wanted(change, self.node(), &observation, rolling));
        let outage = self.member(|member| member.outage.is_some());
        self.duty.cx.sink.view(self.node(), |view| {
            view.wanted.insert(self.duty.key.id.clone(), wanted);
            view.shut_down = outage;
            view.tally();
        });
    }

    pub async fn run(self: Arc<Self>) {
        let cx = &self.duty.cx;
        let mut signal = self.master.subscribe();
        let listen = master::listen(self.link.clone(), self.duty.clone(), self.master.clone());
        let _listener = AbortOnDropHandle::new(tokio::spawn(listen));
        let now = Instant::now();
        let mut vigil = PollState {
            seen: self.duty.cx.clock.now(),
            lost: None,
            next_full: now,
            said: BTreeSet::new(),
            reminded: now,
        };
        let mut look = Freshness::Recent;
        loop {
            let pause = match self.round(&mut vigil, std::mem::replace(&mut look, Freshness::Fresh)).await {
                Ok(pause) => pause,
                Err(_) => return, // halted, or the journal is broken, which ends the tenure
            };
            let hurry = signal.borrow_and_update().hurry(self.link.last().map(|snapshot| snapshot.worker));
            let pause =
                match hurry.filter(|_| vigil.lost.is_none_or(|since| since.elapsed() < FULL_READ_EVERY)) {
                    Some(soon) => soon.min(cx.poll),
                    None => pause,
                };
            tokio::select! {
                () = self.duty.halt.cancelled() => return,
                () = tokio::time::sleep(pause) => {}
                _ = signal.changed() => {}
            }
        }
    }

    /// One look and whatever follows from it. Returns how long to wait for the next.
    async fn round(&self, vigil: &mut PollState, look: Freshness) -> Result<Duration, Failure> {
        let poll = self.duty.cx.poll;
        let asked = self.duty.cx.clock.now();
        let cheap = Instant::now() < vigil.next_full
            && vigil.lost.is_none()
            && self.duty.unless_halted(self.unchanged()).await?;
        let result = if cheap { Ok(None) } else { self.reconcile(look).await.map(Some) };
        let outage = self.member(|member| member.outage.as_ref().map(|outage| outage.state));
        let name = || self.node().name.clone();
        let pass = match result {
            Err(failure @ (Failure::Interrupted | Failure::Store(_))) => return Err(failure),
            Err(failure) if failure.is_stopped() && outage.is_some() => {
                self.saw(vigil, asked);
                self.alarm(vigil, Vec::new());
                return Ok(poll.max(Duration::from_secs(1)));
            }
            Err(failure) if failure.may_pass() => {
                if vigil.lost.is_none() {
                    self.duty.ledger.record(Event::Lost { node: name(), error: failure.to_string() });
                }
                // A HAProxy that is starting again serves at once, so it is asked more often.
                let ceiling = if failure.is_stopped() { Duration::from_secs(1) } else { LONGEST_BACKOFF };
                let lost_for = vigil.lost.get_or_insert_with(Instant::now).elapsed();
                return Ok((lost_for / 8).clamp(Duration::from_millis(20), ceiling));
            }
            Err(failure) => Some(Err(failure)),
            Ok(pass) => pass.map(Ok),
        };
        self.saw(vigil, asked);
        if let Some(pass) = pass {
            vigil.next_full = Instant::now() + FULL_READ_EVERY;
            let mut alarms = Vec::new();
            match pass {
                Ok(pass) => {
                    if !pass.waiting.is_empty() {
                        vigil.next_full = Instant::now();
                    }
                    alarms.extend(
                        pass.contested
                            .iter()
                            .map(|row| format!("{row} is NOT held: something keeps changing it")),
                    );
                    alarms.extend(pass.unpinned);
                    let follow_up = match outage {
                        Some(OutageState::Stopped) => self.take_out_again().await,
                        _ => self.adopt(&pass.snapshot).await,
                    };
                    alarms.extend(
                        follow_up
                            .err()
                            .filter(|it| !matches!(it, Failure::Interrupted))
                            .map(|failure| failure.to_string()),
                    );
                    vigil.seen = self.duty.cx.clock.now();
                }
                Err(failure) => alarms.push(failure.to_string()),
            }
            self.alarm(vigil, alarms);
        }
        // All nodes look at the same instants, so that their packets share the bastion's writes.
        let into_period =
            self.duty.cx.clock.now().as_duration().unsigned_abs().as_micros() % poll.as_micros();
        Ok(poll.saturating_sub(Duration::from_micros(into_period as u64)))
    }

    /// Records the time since the last look as blind if it was: a lost node, or a sleeping laptop.
    fn saw(&self, vigil: &mut PollState, asked: Timestamp) {
        let now = self.duty.cx.clock.now();
        let from = std::mem::replace(&mut vigil.seen, asked.max(now - LONGEST_BACKOFF / 5));
        if vigil.lost.take().is_some() || text::between(from, now) > self.duty.cx.poll + LONGEST_BACKOFF {
            self.duty.ledger.record(Event::Blind { node: self.node().name.clone(), from, to: now });
        }
    }

    /// Records each trouble once, and repeats it on the screen for as long as it lasts.
    fn alarm(&self, vigil: &mut PollState, alarms: Vec<String>) {
        let remind = vigil.reminded.elapsed() > REMIND_EVERY;
        for text in &alarms {
            if !vigil.said.contains(text) {
                self.duty
                    .ledger
                    .record(Event::Alarm { node: Some(self.node().name.clone()), text: text.clone() });
            } else if remind {
                self.duty.cx.sink.alarm(Some(&self.node().name), text);
            }
        }
        if remind {
            vigil.reminded = Instant::now();
        }
        if !(alarms.is_empty() && vigil.said.is_empty()) {
            self.duty.cx.sink.view(self.node(), |view| view.alarm = alarms.first().cloned());
        }
        vigil.said = alarms.into_iter().collect();
    }
}
