//! The only writer to a node. It carries out what `decide` returns, and nothing else.
//!
//! Others ask it for one of two things: a pass, which makes the rows and frontends what the journal
//! says they should be, or the pursuit of a goal for the whole node.

#![expect(clippy::disallowed_methods, reason = "this is the module that may write")]

mod account;
mod checks;
mod doubt;
mod entries;
mod hooks;
mod meanwhile;
mod old_pins;
mod old_workers;
mod pass;
mod pins;
mod pursue;
mod reloads;
mod side_effects;
mod state;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::{sync::Mutex, time::Instant};
use tokio_util::sync::CancellationToken;

use self::{reloads::MasterSignal, state::ReconcileState};
use super::{Failure, observe, session::ChangeSession};
use crate::decide::idle;
use crate::{
    change::Member,
    decide::{intents, verdict::Problem, weights},
    events::{Activity, NodeNews},
    latest::Latest,
    model::{
        EntryIntent, Event, Intent, Load, Node, NodeName, Observation, ProxyName, RowId, Snapshot, Stage,
        StepNo, text,
    },
    node::{PinError, RemoteNode, retry::Patience},
};

pub use entries::remove_entry_pins;
pub use pins::remove_pins;

const CHECK_POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    Fresh,
    Recent,
    /// Recent, and asked for after this time.
    Since(Instant),
    /// Fresh for the backends that the change touches, which is enough in a wait.
    Touched,
}

/// A node that needs no more commands for now.
pub struct Pass {
    pub snapshot: Arc<Snapshot>,
    /// Rows on their way back that have yet to pass a check.
    pub waiting: Vec<RowId>,
    pub contested: Vec<RowId>,
    /// Holds that have lapsed, and whose repair would empty a backend.
    pub withheld: Vec<RowId>,
    /// Why the holds are not pinned, on a node that should have pins.
    pub unpinned: Option<PinError>,
    pub in_doubt: bool,
    /// What has been let go is not settled yet, since a reload under way may have read its pin.
    pub awaits_reload: bool,
}

pub struct NodeReconciler {
    pub session: Arc<ChangeSession>,
    pub remote: Arc<RemoteNode>,
    /// Ends waits and reads, and never a write.
    pub halt: Latest<CancellationToken>,
    pub master: Latest<MasterSignal>,
    /// Whether the last poll's verdict on the node was good.
    pub in_order: Latest<bool>,
    /// Whether the last pass has left a lapsed hold as it is.
    pub has_given_up: Latest<bool>,
    /// Rows that have served against a hold for longer than a reload explains. A command clears and reads it.
    pub not_held: Latest<BTreeSet<RowId>>,
    /// The read after its latest stage, from which the requests to held rows are counted.
    pub counted_from: Latest<Option<Arc<Snapshot>>>,
    /// The run's first read, from which the traffic before a move is counted.
    pub first_read: Latest<Option<Arc<Snapshot>>>,
    /// Held while the node is being shut down or brought back.
    pub in_transit: Mutex<()>,
    /// Held for a whole pass, so that a node is never reconciled twice at once.
    state: Mutex<ReconcileState>,
}

impl NodeReconciler {
    pub fn new(session: Arc<ChangeSession>, remote: Arc<RemoteNode>) -> Self {
        let state =
            session.ledger.read(|change| ReconcileState::new(change, &change.members[&remote.node.name]));
        let reconciler = Self {
            halt: Latest::new(session.halt.get().child_token()),
            session,
            remote,
            master: Latest::default(),
            in_order: Latest::default(),
            has_given_up: Latest::default(),
            not_held: Latest::default(),
            counted_from: Latest::default(),
            first_read: Latest::default(),
            in_transit: Mutex::default(),
            state: Mutex::new(state),
        };
        reconciler.publish();
        reconciler
    }

    pub fn node(&self) -> &Node {
        &self.remote.node
    }

    pub fn name(&self) -> &NodeName {
        &self.node().name
    }

    pub fn member<T>(&self, look: impl FnOnce(&Member) -> T) -> T {
        self.session.ledger.read(|change| look(&change.members[self.name()]))
    }

    pub fn show(&self, activity: Activity) {
        self.session.cx.sink.node(self.node(), NodeNews::Doing(activity));
    }

    pub fn working(&self, on: impl ToString) {
        self.show(Activity::Working(on.to_string()));
    }

    /// Tells the views what the change wants of the node.
    fn publish(&self) {
        let (session, snapshot) = (&self.session, self.remote.worker.last());
        let wanted = session
            .ledger
            .read(|change| observe::wanted(change, self.name(), snapshot.as_deref(), session.is_rollout()));
        session.cx.sink.node(self.node(), wanted);
    }

    pub async fn unless_halted<T>(&self, work: impl Future<Output = T>) -> Result<T, Failure> {
        self.halt.get().run_until_cancelled(work).await.ok_or(Failure::Interrupted)
    }

    pub async fn sleep(&self, length: Duration) -> Result<(), Failure> {
        self.unless_halted(tokio::time::sleep(length)).await
    }

    /// Changes what is desired of rows, and so of their agents. The next pass carries it out.
    pub fn intend(&self, stage: Stage, snapshot: &Snapshot, rows: Vec<Intent>) {
        let rows = self.member(|member| intents::with_agents(rows, stage, &member.holds, snapshot));
        let load = load_of(snapshot, self.first_read.get().as_deref(), rows.iter().map(|intent| &intent.row));
        self.session.ledger.record(Event::Intent {
            stage,
            node: self.name().clone(),
            worker: snapshot.worker,
            rows,
            load,
        });
    }

    /// The same for entries. They may send requests to any backend that has servers; one without answers as it is meant to.
    pub fn intend_entries(&self, stage: Stage, snapshot: &Snapshot, entries: Vec<EntryIntent>) {
        let rows = snapshot.rows.keys().filter(|_| !entries.is_empty());
        let (node, load) = (self.name().clone(), load_of(snapshot, self.first_read.get().as_deref(), rows));
        self.session.ledger.record(Event::EntryIntent {
            stage,
            node,
            worker: snapshot.worker,
            entries,
            load,
        });
    }

    /// Moves each ramp for which `next` has a share, under `step`. Returns whether there was one.
    pub fn move_ramps(
        &self,
        step: StepNo,
        snapshot: &Snapshot,
        next: impl Fn(&RowId, StepNo, u32) -> Option<u32>,
    ) -> bool {
        let points = self.member(|member| weights::next_points(&member.holds, next));

        (!points.is_empty()).then(|| self.intend(Stage::Do(step), snapshot, points)).is_some()
    }

    /// A pass, tried again through faults that may pass. A node that the change has taken out may
    /// well be stopped, so that is not waited for.
    pub async fn converge(&self, freshness: Freshness) -> Result<Pass, Failure> {
        let mut patience = Patience::new(self.remote.timeout);
        loop {
            let error = match Box::pin(self.reconcile(freshness)).await {
                Err(Failure::Node(error)) => error,
                result => return result,
            };
            let expected = error.is_stopped() && self.member(|member| member.outage.is_some());
            match patience.after(&error).filter(|_| !expected) {
                Some(pause) => self.sleep(pause).await?,
                None => return Err(error.into()),
            }
        }
    }

    /// Converges until no row waits for a check or a reload, and no earlier write can still land.
    pub async fn settle(&self, freshness: Freshness) -> Result<Pass, Failure> {
        let (mut pass, mut doubted, mut reloading) = (self.converge(freshness).await?, None, None);
        while pass.in_doubt || pass.awaits_reload || !pass.waiting.is_empty() {
            if pass.awaits_reload {
                self.await_reload(&mut reloading).await?;
            } else if pass.waiting.is_empty() {
                self.await_doubt(&mut doubted).await?;
            } else {
                self.working(format!("checking {}", text::count(pass.waiting.len(), "row")));
                self.sleep(CHECK_POLL).await?;
            }
            pass = self
                .converge(if pass.in_doubt || pass.awaits_reload {
                    Freshness::Fresh
                } else {
                    Freshness::Touched
                })
                .await?;
            if pass.snapshot.is_partly_old && pass.waiting.is_empty() {
                pass = self.converge(Freshness::Fresh).await?;
            }
        }
        Ok(pass)
    }

    /// The node once it has converged, with no answer as one more thing that can be seen.
    pub async fn observe(&self) -> Result<Observation, Failure> {
        self.observe_as(Freshness::Fresh).await
    }

    async fn observe_as(&self, freshness: Freshness) -> Result<Observation, Failure> {
        match self.converge(freshness).await {
            Ok(pass) => Ok(Observation::Up(pass.snapshot)),
            Err(Failure::Node(error)) if error.may_pass() => Ok(error.observation()),
            Err(failure) => Err(failure),
        }
    }

    async fn await_reload(&self, began: &mut Option<Instant>) -> Result<(), Failure> {
        let waited = began.get_or_insert_with(Instant::now).elapsed();
        if waited > reloads::LONGEST_RELOAD * 2 {
            return Err(Problem::Reloading.into());
        }
        self.working("awaiting a reload");
        self.sleep((waited / 4).clamp(Duration::from_millis(10), CHECK_POLL * 5)).await
    }

    /// One pause in a wait, unless that has lasted too long.
    async fn await_doubt(&self, began: &mut Option<Instant>) -> Result<(), Failure> {
        let since = *began.get_or_insert_with(|| {
            self.session
                .cx
                .sink
                .progress(Some(self.name()), "waiting until an earlier write can no longer land");
            Instant::now()
        });
        if since.elapsed() > self.longest_doubt() {
            return Err(Problem::InDoubt.into());
        }
        self.working("ruling out an earlier write");
        self.sleep((since.elapsed() / 4).clamp(CHECK_POLL, Duration::from_secs(1))).await
    }
}

fn load_of<'a>(
    snapshot: &Snapshot,
    first: Option<&Snapshot>,
    rows: impl Iterator<Item = &'a RowId>,
) -> BTreeMap<ProxyName, Load> {
    let first = first.filter(|first| first.worker == snapshot.worker);
    let load = |backend: &ProxyName| {
        let now = *snapshot.backends.get(backend)?;
        let lately = first
            .and_then(|first| first.backends.get(backend))
            .map(|first| now.answers().since(first.answers()));
        Some((backend.clone(), Load { lately: lately.filter(|it| it.responses > 0), ..now }))
    };
    idle::with_trackers(&rows.cloned().collect(), snapshot)
        .iter()
        .filter_map(|row| load(&row.backend))
        .collect()
}
