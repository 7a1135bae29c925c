//! When waves start and nodes are released. It knows nothing of what a visit does.

use std::time::Duration;

use futures::FutureExt;
use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::rate::Rate;
use crate::{
    engine::stage::Turn,
    events::{EventSink, RunNews},
    latest::Latest,
    model::{Control, NodeName, Options, Outcome, Period, Summary, range, text},
    plan::{StagePlan, Wave},
};

/// How long a live screen waits for `retry` before failures end the run.
const CHANCE_TO_RETRY: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Default)]
struct Pause {
    on: bool,
    /// How often the next wave has been called for.
    calls: u64,
    /// As many as when the pause began.
    earlier_calls: u64,
}

impl Pause {
    /// Whether a wave may start that has been waiting since there were `calls`.
    fn lets_through(&self, calls: u64) -> bool {
        !self.on || self.calls > calls.max(self.earlier_calls)
    }
}

/// The operator's hand on a rollout.
#[derive(Default)]
pub struct Steering {
    pause: Latest<Pause>,
    next: Notify,
    retry: Notify,
    /// Somebody is there to press a key.
    pub attended: std::sync::atomic::AtomicBool,
}

impl Steering {
    pub fn steer(&self, control: Control, sink: &EventSink) {
        match control {
            Control::TogglePause => {
                self.pause.edit(|pause| (pause.on, pause.earlier_calls) = (!pause.on, pause.calls))
            }
            Control::NextWave => {
                self.pause.edit(|pause| pause.calls += 1);
                self.next.notify_waiters();
            }
            Control::Retry => self.retry.notify_one(),
            Control::TerminalLost => self.attended.store(false, std::sync::atomic::Ordering::Relaxed),
            Control::Quit | Control::Interrupt => {}
        }
        sink.run(RunNews::Paused(self.is_paused()));
    }

    pub(super) fn unpause(&self, sink: &EventSink) {
        if self.is_paused() {
            self.steer(Control::TogglePause, sink);
        }
    }

    pub(super) async fn unpaused(&self) {
        self.pause.wait_for(|pause| !pause.on).await;
    }

    pub fn is_paused(&self) -> bool {
        self.pause.get().on
    }

    pub(super) async fn retry_asked(&self) {
        self.retry.notified().await;
    }
}

#[derive(Clone)]
pub enum Halt {
    Interrupted,
    Stopped(String),
    /// A gate has failed, and the run was asked to undo itself then.
    TurnBack(String),
    /// A verdict has found problems.
    NotDone,
}

impl Halt {
    /// The outcome of a run that it ends, and what stopped that early.
    pub fn ending(self) -> (Outcome, Option<String>) {
        match self {
            Self::Interrupted => (Outcome::Interrupted, None),
            Self::Stopped(why) | Self::TurnBack(why) => (Outcome::Incomplete, Some(why)),
            Self::NotDone => (Outcome::Incomplete, None),
        }
    }

    pub fn why(self, verdict: &Summary) -> String {
        match self {
            Self::Interrupted => Outcome::Interrupted.to_string(),
            Self::Stopped(why) | Self::TurnBack(why) => why,
            Self::NotDone => text::some_of(
                range::by_text(&verdict.problems).iter().map(|(nodes, why)| format!("{nodes}: {why}")),
                3,
            ),
        }
    }

    pub fn because(cause: impl std::error::Error) -> Self {
        Self::Stopped(cause.to_string())
    }
}

pub trait Work {
    /// Lets `length` pass before the stage, with the gates running.
    async fn pause(&self, _stage: &StagePlan, _length: Period) -> Result<(), Halt> {
        Ok(())
    }
    /// The gates and guards. The wave starts if this returns.
    async fn admit(&self, stage: &StagePlan, wave: &Wave) -> Result<(), Halt>;
    fn begin(&self, stage: &StagePlan, wave: &Wave);
    async fn apply_stage(&self, stage: &StagePlan, node: &NodeName, turn: Turn);
    /// What can be done for a lane's later waves beside its first.
    async fn prepare(&self, _stage: &StagePlan, _waves: &[Wave]) {}

    /// Why no further wave may start.
    fn blocked(&self, options: &Options) -> Option<Halt>;
    /// What follows once every node of the wave has been visited: the rest of a ramp.
    async fn finish(&self, stage: &StagePlan, wave: &Wave) -> Result<(), Halt>;
    /// Visits the nodes that failed again.
    async fn retry(&self);
}

pub struct Pacer<'a, W> {
    pub work: &'a W,
    pub steering: &'a Steering,
    pub stop: &'a CancellationToken,
    pub sink: &'a EventSink,
}

impl<W: Work> Pacer<'_, W> {
    /// If something has `moved` already, the first wave waits for the interval too.
    pub async fn roll(&self, stages: &[StagePlan], mut moved: bool) -> Result<(), Halt> {
        for stage in stages {
            self.unblocked(&stage.options).await?;
            if let Some(length) = stage.options.after.filter(|_| !stage.waves.is_empty()) {
                self.work.pause(stage, length).await?;
                moved = false;
            }
            join_all(stage.idle.iter().map(|node| self.work.apply_stage(stage, node, Turn::Idle))).await;
            // A lane that halts does not cut another's wave short; `blocked` stops that one next.
            join_all(stage.lanes().map(|lane| self.lane(stage, lane, moved)))
                .await
                .into_iter()
                .collect::<Result<(), _>>()?;
            moved |= !stage.waves.is_empty();
        }
        match stages.last() {
            Some(stage) => self.unblocked(&stage.options).await,
            None => Ok(()),
        }
    }

    async fn lane(&self, stage: &StagePlan, waves: &[Wave], mut moved: bool) -> Result<(), Halt> {
        let options = &stage.options;
        let rate = Rate::new(options.rate);
        for wave in waves {
            self.unblocked(options).await?;
            let calls = self.steering.pause.get().calls;
            // Counted from the end of the wave before, so that no backlog builds up while asleep.
            if std::mem::replace(&mut moved, true) {
                self.rest(options.interval).await?;
            }
            loop {
                self.attend(self.steering.pause.wait_for(|pause| pause.lets_through(calls))).await?;
                self.unblocked(options).await?;
                self.stop
                    .run_until_cancelled(self.work.admit(stage, wave))
                    .await
                    .ok_or(Halt::Interrupted)??;
                if self.steering.pause.get().lets_through(calls) {
                    break;
                }
            }
            self.unblocked(options).await?;
            self.work.begin(stage, wave);
            let released = tokio_stream::iter(&wave.nodes).then(async |node| {
                rate.next_turn().await;
                node
            });
            let mut released = std::pin::pin!(released.take_until(self.stop.cancelled()).fuse());
            let mut visits = FuturesUnordered::new();
            let ahead = async {
                if std::ptr::eq(wave, &waves[0]) {
                    self.work.prepare(stage, waves).await
                }
            };
            let mut ahead = std::pin::pin!(ahead.into_stream().fuse());
            loop {
                tokio::select! {
                    biased;
                    Some(node) = released.next() => visits.push(self.work.apply_stage(stage, node, Turn::Wave)),
                    Some(()) = visits.next() => {}
                    Some(()) = ahead.next() => {}
                    else => break,
                }
            }
            self.work.finish(stage, wave).await?;
        }
        Ok(())
    }

    async fn rest(&self, interval: Period) -> Result<(), Halt> {
        if !interval.0.is_zero() {
            self.sink.progress(None, format!("next wave in {interval}"));
        }
        self.sink.run(RunNews::NextWaveAt(Some(self.sink.clock.now() + interval.0)));
        let rested = self.attend(tokio::time::timeout(interval.0, self.steering.next.notified())).await;
        self.sink.run(RunNews::NextWaveAt(None));
        rested
    }

    /// Waits for `event`, retrying failed nodes whenever the operator asks.
    async fn attend<T>(&self, event: impl Future<Output = T>) -> Result<(), Halt> {
        let mut event = std::pin::pin!(event);
        loop {
            tokio::select! {
                biased;
                () = self.stop.cancelled() => return Err(Halt::Interrupted),
                () = self.steering.retry_asked() => self.work.retry().await,
                _ = &mut event => return Ok(()),
            }
        }
    }

    async fn unblocked(&self, options: &Options) -> Result<(), Halt> {
        loop {
            if self.stop.is_cancelled() {
                return Err(Halt::Interrupted);
            }
            let Some(reason) = self.work.blocked(options) else { return Ok(()) };
            if !self.steering.attended.load(std::sync::atomic::Ordering::Relaxed)
                || matches!(reason, Halt::TurnBack(_))
            {
                return Err(reason);
            }
            self.sink.run(RunNews::GivingUpAt(Some(self.sink.clock.now() + CHANCE_TO_RETRY)));
            let asked = self
                .stop
                .run_until_cancelled(tokio::time::timeout(CHANCE_TO_RETRY, self.steering.retry_asked()))
                .await;
            self.sink.run(RunNews::GivingUpAt(None));
            match asked {
                Some(Ok(())) => self.work.retry().await,
                _ => return Err(reason),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, collections::BTreeMap};

    use jiff::Timestamp;
    use tokio::time::Instant;

    use super::*;
    use crate::model::Ask;
    use crate::{
        change::Change,
        inventory::Inventory,
        model::{ChangeId, Event, Observation, Record, Stage, Step, StepKind, StepNo},
        plan::{Inputs, Plan},
        testing::{row, snapshot},
    };

    /// Notes when each node is visited; a visit takes 100 ms.
    struct Log {
        started: Instant,
        waves: RefCell<Vec<u64>>,
        visits: RefCell<Vec<Duration>>,
        blocked_after: usize,
    }

    impl Work for Log {
        async fn admit(&self, _: &StagePlan, _: &Wave) -> Result<(), Halt> {
            Ok(())
        }
        fn begin(&self, _: &StagePlan, _: &Wave) {
            self.waves.borrow_mut().push(self.started.elapsed().as_secs());
        }
        async fn apply_stage(&self, _: &StagePlan, _: &NodeName, _: Turn) {
            self.visits.borrow_mut().push(self.started.elapsed());
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        async fn finish(&self, _: &StagePlan, _: &Wave) -> Result<(), Halt> {
            Ok(())
        }
        fn blocked(&self, _: &Options) -> Option<Halt> {
            (self.visits.borrow().len() > self.blocked_after).then(|| Halt::Stopped(String::new()))
        }
        async fn retry(&self) {}
    }

    /// The plan of a maint on the example fleet.
    fn plan(zones: &[&str], options: Options) -> Plan {
        let inventory =
            Inventory::load(concat!(env!("CARGO_MANIFEST_DIR"), "/inventory/example-77.toml").as_ref())
                .unwrap();
        let select = inventory
            .node_filter(&Vec::from_iter(zones.iter().map(|zone| zone.to_string())), &[], &[])
            .unwrap();
        let nodes = inventory.select(&select);
        let observation = Observation::Up(snapshot([("w/a", row(1)), ("w/b", row(1))]).into());
        let observations: BTreeMap<_, _> =
            nodes.iter().map(|node| (node.name.clone(), observation.clone())).collect();
        let (number, rows) = (StepNo(1), inventory.row_filter("a").unwrap());
        let ask = Ask::new(StepKind::Maint, select, rows, options.clone(), String::new());
        let step = Step { number, operator: String::new(), nodes, ask };
        let mut change = Change::new(ChangeId::adhoc(), inventory.name.clone());
        change.apply(&Record { at: Timestamp::MIN, event: Event::Step { step: step.into() } });
        let inputs = Inputs {
            configs: &Default::default(),
            site: inventory.site(),
            change: &change,
            others: &[],
            observations: &observations,
            unreachable: BTreeMap::new(),
            holds_everything: true,
        };
        Plan::new(inputs, vec![(Stage::Do(number), options)]).unwrap()
    }

    async fn roll(
        plan: &Plan,
        blocked_after: usize,
        operator: impl AsyncFnOnce(&Steering, &EventSink),
    ) -> (Log, Duration) {
        let log = Log {
            started: Instant::now(),
            waves: RefCell::default(),
            visits: RefCell::default(),
            blocked_after,
        };
        let (sink, _) = EventSink::new(crate::model::Clock::new(Timestamp::default));
        let (steering, stop) = (Steering::default(), CancellationToken::new());
        let pacer = Pacer { work: &log, steering: &steering, stop: &stop, sink: &sink };
        let (rolled, ()) = tokio::join!(pacer.roll(&plan.stages, false), operator(&steering, &sink));
        assert_eq!(rolled.is_ok(), blocked_after == usize::MAX);
        let took = log.started.elapsed();
        (log, took)
    }

    #[tokio::test(start_paused = true)]
    async fn by_default_a_zone_of_23_takes_four_waves_and_three_minutes() {
        let plan = plan(&["b"], Options::default());
        let (log, took) = roll(&plan, usize::MAX, async |_, _| {}).await;
        assert_eq!((log.waves.take(), log.visits.take().len()), (vec![0, 60, 120, 180], 23));
        assert_eq!((took.as_secs(), plan.expected.0.as_secs()), (180, 180));
    }

    #[tokio::test(start_paused = true)]
    async fn zones_follow_one_another_unless_they_are_parallel() {
        for (parallel_zones, seconds) in [(false, 420), (true, 180)] {
            let plan = plan(&["b", "c"], Options { parallel_zones, ..Options::default() });
            let (log, took) = roll(&plan, usize::MAX, async |_, _| {}).await;
            assert_eq!(
                (log.waves.take().len(), took.as_secs() / 10 * 10, plan.expected.0.as_secs()),
                (8, seconds, seconds)
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_rate_limit_allows_no_burst() {
        let options =
            Options { wave: "100%".parse().unwrap(), rate: 2.try_into().unwrap(), ..Options::default() };
        let visits = roll(&plan(&["b"], options), usize::MAX, async |_, _| {}).await.0.visits.take();
        assert!(visits.windows(2).all(|pair| pair[1] - pair[0] >= Duration::from_millis(500)));
        assert_eq!(visits[22].as_secs(), 11);
    }

    #[tokio::test(start_paused = true)]
    async fn a_failure_finishes_its_wave_and_starts_no_other() {
        let (log, took) = roll(&plan(&["b"], Options::default()), 7, async |_, _| {}).await;
        assert_eq!((log.visits.take().len(), took.as_secs()), (12, 60));
    }

    #[tokio::test(start_paused = true)]
    async fn a_long_pause_is_followed_by_no_burst_and_the_next_wave_can_be_called_early() {
        let operator = async |steering: &Steering, sink: &EventSink| {
            for (after, control) in
                [(10, Control::TogglePause), (990, Control::TogglePause), (70, Control::NextWave)]
            {
                tokio::time::sleep(Duration::from_secs(after)).await;
                steering.steer(control, sink);
            }
        };
        let (log, _) = roll(&plan(&["b"], Options::default()), usize::MAX, operator).await;
        assert_eq!(log.waves.take(), [0, 1000, 1060, 1070]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_wave_that_is_called_during_a_pause_goes_alone_and_the_pause_stays() {
        let operator = async |steering: &Steering, sink: &EventSink| {
            let (pause, next) = (Control::TogglePause, Control::NextWave);
            for (after, control, paused) in
                [(10, pause, true), (10, next, true), (480, next, true), (500, pause, false)]
            {
                tokio::time::sleep(Duration::from_secs(after)).await;
                steering.steer(control, sink);
                assert_eq!(steering.is_paused(), paused);
            }
        };
        let (log, _) = roll(&plan(&["b"], Options::default()), usize::MAX, operator).await;
        assert_eq!(log.waves.take(), [0, 20, 500, 1000]);
    }
}
