//! Acts a scenario out: the operators and their faults, then a calm in which all is restored.

use super::played::Played;
use std::{
    cell::RefCell,
    collections::BTreeMap,
    panic::{self, AssertUnwindSafe},
    sync::Once,
    time::Duration,
};

use futures::future::{join, join_all};
use tokio::time::{sleep, timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    command::{Command, Flag, Verb},
    inject::inject,
    judge::{Invariant, Violation},
    process,
    scenario::{Act, Scenario, When},
    state::Sim,
    trace::{Happening, Pid},
};
use crate::model::{ChangeId, Period};

/// No scenario asks for a run nearly this long.
const LONGEST_RUN: Duration = Duration::from_secs(20 * 60);
/// Longer than a lease, a watcher's backoff and a node's stop together.
const WATCHERS_TIME: Duration = Duration::from_secs(120);
/// Longer than any write can be on its way.
const LATEST_WRITE: Duration = Duration::from_secs(60);
const RESTORES_IN_CALM: usize = 3;

/// What has been counted, in one scenario or in many.
#[derive(Debug, Default)]
#[cfg_attr(not(feature = "sim"), expect(dead_code, reason = "only a campaign prints it all"))]
pub struct Tally {
    pub faults: BTreeMap<String, u64>,
    pub faults_in_runs: u64,
    pub exits: BTreeMap<(Verb, Option<u8>), u64>,
    pub tested: BTreeMap<Invariant, u64>,
    pub instructions: BTreeMap<String, u64>,
    pub simulated: Duration,
}

pub struct Outcome {
    pub violation: Option<Violation>,
    pub tally: Tally,
    pub journals: Vec<u8>,
    pub trace: Vec<(Duration, Happening)>,
}

impl Outcome {
    pub fn story(&self) -> String {
        self.trace.iter().map(|(at, happening)| format!("{:9.3} {happening}\n", at.as_secs_f64())).collect()
    }
}

thread_local! {
    /// The panics of the scenario that this thread is playing, if it is playing one.
    static PANICS: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

/// tokio swallows the panic of a task, where the real program aborts.
fn collect_panics() {
    static HOOKED: Once = Once::new();
    HOOKED.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if PANICS.with_borrow_mut(|all| all.as_mut().map(|all| all.push(panic.to_string()))).is_none() {
                usual(panic);
            }
        }));
    });
    PANICS.set(Some(Vec::new()));
}

pub fn play(scenario: &Scenario) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let runtime = runtime.expect("a runtime with no I/O can always be built");
    let sim = runtime.block_on(async { Sim::new(scenario) });
    let broken = runtime.block_on(async { sim.lock().judge.broken.clone() });
    collect_panics();
    let played = Played::default();
    let _counting = played.count();
    let stage = Stage { sim: &sim, timers: TaskTracker::new(), closing: CancellationToken::new() };
    let _ = panic::catch_unwind(AssertUnwindSafe(|| {
        runtime.block_on(broken.run_until_cancelled(stage.play(scenario)))
    }));
    let panics = PANICS.take().unwrap_or_default();
    runtime.block_on(async {
        let state = &mut *sim.lock();
        let mut exits = BTreeMap::new();
        state.judge.exits().for_each(|exit| *exits.entry(exit).or_default() += 1);
        let panicked = panics
            .into_iter()
            .next()
            .map(|detail| Violation { invariant: Invariant::NoInternalError, detail });
        let tally = Tally {
            faults: std::mem::take(&mut state.injected),
            faults_in_runs: state.injected_in_runs,
            exits,
            tested: state.judge.tested.take(),
            instructions: played.take(),
            simulated: state.now,
        };
        let violation = panicked.or(state.judge.violation.take());
        Outcome {
            violation,
            tally,
            journals: state.journals.contents(),
            trace: std::mem::take(&mut state.trace),
        }
    })
}

struct Stage<'a> {
    sim: &'a Sim,
    /// Faults that wait for their time.
    timers: TaskTracker,
    closing: CancellationToken,
}

impl Stage<'_> {
    async fn play(&self, scenario: &Scenario) {
        let (watchers_desk, last_desk) = (scenario.operators.len(), scenario.operators.len() + 1);
        let watched = CancellationToken::new();
        let watch = async {
            if let Some(act) = &scenario.watcher {
                self.keep_watching(watchers_desk, act).await;
            }
            watched.cancel();
        };
        let work = async {
            join_all(scenario.operators.iter().enumerate().map(|(desk, acts)| self.operate(desk, acts)))
                .await;
            self.end_faults().await;
            if scenario.watcher.is_some() {
                self.let_watcher_repair().await;
            }
            self.restore_all(last_desk).await;
            self.closing.cancel();
            self.sim.lock().desks[watchers_desk].process.iter().for_each(|it| it.interrupt.cancel());
            if timeout(WATCHERS_TIME, watched.cancelled()).await.is_err() {
                self.never_ends("the watcher does not end when it is told to".into());
            }
        };
        join(watch, work).await;
        sleep(LATEST_WRITE).await;
        self.announce(Happening::Over);
    }

    fn announce(&self, happening: Happening) {
        let mut state = self.sim.lock();
        state.advance_all();
        state.note(happening);
    }

    fn never_ends(&self, detail: String) {
        self.sim.lock().judge.condemn(Violation { invariant: Invariant::EverythingEnds, detail });
    }

    async fn run(&self, desk: usize, command: &Command) -> (Pid, Option<u8>) {
        match timeout(LONGEST_RUN, process::run(self.sim, desk, command)).await {
            Ok(ended) => ended,
            Err(_) => {
                self.never_ends(format!("`{}` does not end", command.line()));
                std::future::pending().await
            }
        }
    }

    async fn begin(&self, desk: usize, act: &Act) {
        // Nothing but the start of the fleet happens at time zero.
        sleep(act.after.0.max(Duration::from_millis(1))).await;
        let mut at_record = Vec::new();
        for (when, fault) in act.faults.iter().cloned() {
            let sim = self.sim.clone();
            match when {
                When::Record(number) => at_record.push((number, fault)),
                When::After(pause) => drop(self.timers.spawn(async move {
                    sleep(pause.0).await;
                    inject(&sim, desk, &fault);
                })),
            }
        }
        let desk = &mut self.sim.lock().desks[desk];
        (desk.records, desk.at_record) = (0, at_record);
    }

    async fn operate(&self, desk: usize, acts: &[Act]) {
        for act in acts {
            self.begin(desk, act).await;
            let mut command = act.command.clone();
            for tries in 0..=act.retries {
                sleep(Duration::from_secs(3 * u64::from(tries))).await;
                match self.run(desk, &command).await {
                    (_, Some(0)) => break,
                    (pid, _) if self.sim.lock().judge.took_on(pid) => command = command.then(Verb::Resume),
                    _ => {}
                }
            }
        }
    }

    async fn keep_watching(&self, desk: usize, act: &Act) {
        self.begin(desk, act).await;
        while !self.closing.is_cancelled() {
            process::run(self.sim, desk, &act.command).await;
            sleep(Duration::from_secs(1)).await;
        }
    }

    async fn end_faults(&self) {
        self.timers.close();
        self.timers.wait().await;
        let calm_at = self.sim.lock().disarm();
        self.sim.sleep_until(calm_at + Duration::from_millis(1)).await;
        self.announce(Happening::FaultsEnded);
    }

    async fn let_watcher_repair(&self) {
        let until = self.sim.now() + WATCHERS_TIME;
        while self.sim.now() < until && !self.sim.lock().nothing_to_repair() {
            sleep(Duration::from_secs(1)).await;
        }
        self.announce(Happening::WatcherHadTime);
    }

    /// Each change gets several tries, since it may have to wait for another, or for a dead run's
    /// lease and writes to lapse.
    async fn restore_all(&self, desk: usize) {
        let open = || self.sim.lock().judge.open_changes();
        let command = |verb, change: &ChangeId, flags| Command::new(verb, change, Vec::new(), flags);
        for tries in 0..RESTORES_IN_CALM {
            for change in open() {
                sleep(LATEST_WRITE / 3 * tries as u32).await;
                // A command that has outlived its run may have left a bad release since.
                self.sim.lock().mend_releases();
                let unhindered =
                    [Flag::Interval(Period::secs(0)), Flag::Wave(100), Flag::AllowAnyShare, Flag::TakeOver];
                let quick = [Flag::Poll(Period::secs(1)), Flag::CheckTimeout(Period::secs(12))];
                self.run(
                    desk,
                    &command(Verb::Restore, &change, unhindered.into_iter().chain(quick).collect()),
                )
                .await;
            }
        }
        open().into_iter().for_each(|change| self.announce(Happening::Stuck(change)));
        // Of two changes that share a row, the roll has to go first.
        for is_last in [false, true] {
            for change in open() {
                if self.run(desk, &command(Verb::Release, &change, vec![Flag::TakeOver])).await.1 != Some(0)
                    && is_last
                {
                    self.never_ends(format!("{change} can be neither restored nor released"));
                }
            }
        }
    }
}
