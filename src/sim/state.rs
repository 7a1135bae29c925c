//! The one simulated world, which every task shares.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    fault::Fault,
    fleet::Fleet,
    judge::Judge,
    process::Process,
    scenario::{Scenario, SiteTrait},
    store::Journals,
    trace::Happening,
};
use crate::latest;

/// A task that touches the world this often while no time passes will never let it pass.
const SPINNING: u32 = 5_000_000;

/// An operator's machine.
#[derive(Default)]
pub struct Desk {
    pub process: Option<Arc<Process>>,
    pub clock_skew: i64,
    /// The text of the one that it has.
    pub runbook: String,
    /// How many records the current act has written, and the faults that await one.
    pub records: usize,
    pub at_record: Vec<(usize, Fault)>,
}

pub struct State {
    pub now: Duration,
    pub site: Vec<SiteTrait>,
    pub fleet: Fleet,
    pub journals: Journals,
    pub desks: Vec<Desk>,
    pub random: fastrand::Rng,
    pub gate_fails_until: Duration,
    pub inventory_broken_until: Duration,
    /// When the last fault that is under way will be over.
    pub calm_at: Duration,
    pub injected: BTreeMap<String, u64>,
    /// Those among them that struck while hafleet was running.
    pub injected_in_runs: u64,
    pub trace: Vec<(Duration, Happening)>,
    pub judge: Judge,
    /// `jobs` and `scale` have checks of their own, and keep only the ends of runs and commands in the trace.
    pub judged: bool,
    /// A colleague awaits the next drain, to put its row in MAINT between the read and the write.
    pub colleague_waits: bool,
    /// Where a pool that is running takes its borrowers.
    pub pool: Option<futures::channel::mpsc::UnboundedSender<crate::transport::Pipe>>,
    touches: u32,
}

impl State {
    pub fn nothing_to_repair(&self) -> bool {
        self.judge.nothing_to_repair(&self.fleet)
    }

    pub fn note(&mut self, happening: Happening) {
        if self.judged {
            self.judge.see(&happening, self.now, &self.fleet);
        }
        if self.judged || matches!(happening, Happening::Ended { .. } | Happening::CommandEnded { .. }) {
            self.trace.push((self.now, happening));
        }
    }
}

#[derive(Clone)]
pub struct Sim {
    began: Instant,
    state: Arc<Mutex<State>>,
}

impl Sim {
    pub fn new(scenario: &Scenario) -> Self {
        let state = State {
            now: Duration::ZERO,
            site: scenario.site.clone(),
            fleet: Fleet::new(scenario),
            journals: Journals::new(scenario.site.contains(&SiteTrait::Etcd)),
            desks: std::iter::repeat_with(Desk::default).take(scenario.operators.len() + 2).collect(),
            random: fastrand::Rng::with_seed(scenario.jitter),
            gate_fails_until: Duration::ZERO,
            inventory_broken_until: Duration::ZERO,
            calm_at: Duration::ZERO,
            injected: BTreeMap::new(),
            injected_in_runs: 0,
            trace: Vec::new(),
            judge: Judge::new(scenario),
            judged: true,
            colleague_waits: false,
            pool: None,
            touches: 0,
        };
        let sim = Self { began: Instant::now(), state: Arc::new(Mutex::new(state)) };
        scenario.nodes.iter().for_each(|node| sim.lock().start(node.id, None));
        sim
    }

    pub fn now(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        let (mut state, now) = (latest::lock(&self.state), self.now());
        state.touches = if state.now == now { state.touches + 1 } else { 0 };
        state.now = now;
        assert!(state.touches != SPINNING, "a task spins without waiting");
        state
    }

    pub async fn sleep_until(&self, time: Duration) {
        if time > self.now() {
            tokio::time::sleep_until(self.began + time).await;
        }
    }

    /// Does `act` after a pause.
    pub fn later(&self, pause: Duration, act: impl FnOnce(&mut State) + Send + 'static) {
        let sim = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(pause).await;
            act(&mut sim.lock());
        });
    }
}
