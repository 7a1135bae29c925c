//! What a reconciler remembers from one pass to the next, beyond what the journal has.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use tokio::time::Instant;

use super::{doubt::EarlierWriters, pins::Pinned};
use crate::{
    change::{Change, Hold, Member},
    decide::{fitness::Evidence, outage::Frontends},
    model::{Cause, Command, HoldId, RowId, Worker},
};

const MOST_STRIKES: usize = 5;
const STRIKE_WINDOW: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct ReconcileState {
    /// The worker on which the holds were last confirmed.
    pub worker: Option<Worker>,
    /// When that worker was last known to be the current one.
    pub current_at: Timestamp,
    /// When the holds were last read on it.
    pub read_at: Timestamp,
    /// When commands were last sent.
    pub wrote: Option<Instant>,
    /// Rows found unheld since then; kept if a pass fails, so that the next accounts for them.
    pub lapsed: BTreeSet<RowId>,
    pub entries: super::entries::EntryState,
    pub pinned: Option<Pinned>,
    pub pin_failure_told: bool,
    /// What has been let go or loosened, as it was held. A reload that was under way brings it back.
    pub just_let_go: BTreeMap<HoldId, (Instant, Hold)>,
    /// Rows whose repair would empty their backends, and why and when the first of them lapsed.
    pub withheld: BTreeSet<RowId>,
    pub withheld_since: Option<(Cause, Timestamp)>,
    /// How many passes the waiting rows still needed, and since when no fewer.
    pub returning: Option<(usize, Instant)>,
    pub strikes: BTreeMap<RowId, Vec<Instant>>,
    pub contested: BTreeSet<RowId>,
    pub earlier_writers: Option<EarlierWriters>,
    /// Other people's states that a write of ours has lowered.
    pub put_back: Vec<Command>,
    /// A doubt has been recorded over another change's return of the node, and nothing has settled since.
    pub has_doubted_a_return: bool,
    /// The worker that the fields below are about.
    told: Option<Worker>,

    /// The ports that its pins keep rows from, once that has been looked into.
    pub masked_ports: Option<BTreeMap<RowId, u16>>,
    /// No worker before it accepts clients any more.
    pub grace_is_over: bool,
    pub evidence: Evidence,
    pub frontends: Frontends,
}

impl ReconcileState {
    pub fn new(change: &Change, member: &Member) -> Self {
        let (worker, at) = member.worker.filter(|_| member.holds()).unzip();
        let at = at.unwrap_or_default();
        Self {
            worker,
            current_at: at,
            read_at: at,
            earlier_writers: EarlierWriters::of(change, member),
            ..Self::default()
        }
    }

    pub fn is_new(&self, worker: Worker) -> bool {
        self.worker.is_some_and(|known| known != worker)
    }

    /// What was said to one worker means nothing to the next.
    pub fn turn_to(&mut self, worker: Worker) {
        if self.told.replace(worker) != Some(worker) {
            (self.evidence, self.frontends, self.put_back, self.masked_ports, self.grace_is_over) =
                Default::default();
        }
    }

    /// Counts drift against each row. Returns those that we stop fighting over, if any.
    pub fn strike(&mut self, drifted: &[RowId]) -> Vec<RowId> {
        self.strikes.retain(|_, strikes| {
            strikes.retain(|at| at.elapsed() < STRIKE_WINDOW);
            !strikes.is_empty()
        });
        let lost = |row: &&RowId| self.strikes.get(*row).is_some_and(|strikes| strikes.len() >= MOST_STRIKES);
        let lost: Vec<_> = drifted.iter().filter(lost).cloned().collect();
        for row in drifted.iter().filter(|_| lost.is_empty()) {
            self.strikes.entry(row.clone()).or_default().push(Instant::now());
        }
        self.lapsed.retain(|row| !lost.contains(row));
        self.contested.extend(lost.iter().cloned());
        lost
    }

    /// How long it is since the waiting rows came nearer to their return.
    pub fn stalled_for(&mut self, waiting: usize) -> Duration {
        self.returning.take_if(|(before, _)| waiting == 0 || waiting < *before);
        if waiting == 0 {
            return Duration::ZERO;
        }
        self.returning.get_or_insert_with(|| (waiting, Instant::now())).1.elapsed()
    }
}
