//! The gates: the operator's commands and Prometheus queries, and the built-in one.

mod absent;
mod built_in;
mod deserted;
mod earlier;
mod errors;
mod followed;
mod mute;
mod query;
mod usual;

use std::sync::Arc;
use std::{cell::Cell, collections::BTreeMap, time::Duration};

use tokio::{sync::Mutex, time::Instant};

use self::absent::Returning;
use self::built_in::{ErrorGate, Judged};
use self::deserted::{Clients, Peers};
use super::{Context, pace::Halt};
use crate::model::range;
use crate::{
    change::{Change, JobProgress},
    events::{GateState, RunNews},
    model::{ChangeId, Event, Guard, NodeName, Observation, Options, Period, Snapshot, Target, text},
};

pub use self::{
    absent::absent_machines,
    followed::{Followed, is_in_use},
    query::{claims, is_answered},
    usual::stand_in,
};

const LONGEST_TRY: Duration = Duration::from_secs(60);
const LEAST_WAIT: Duration = Duration::from_millis(100);
const RETRY_EVERY: Duration = Duration::from_secs(5);
const PAUSE_POLL: Duration = Duration::from_secs(2);
/// Errors that begin when a roll takes its batch out, and last this long, bring the batch back. An earlier batch has as long to recover.
const BATCH_IS_MISSED: Period = Period::secs(10);

#[derive(Debug, Clone, thiserror::Error)]
#[error("{why}")]
pub struct GateFailure {
    why: String,
    kind: Kind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// Its data is from before the move, and newer is due.
    Early,
    /// It could not be evaluated, which is no reason to turn back.
    Unknown,
    Definite,
    /// Clients are getting errors.
    Errors,
    /// A machine of an earlier batch has gone bad, which taking this one out would not mend.
    Earlier,
}

impl Kind {
    fn definite_if(is_definite: bool) -> Self {
        if is_definite { Self::Definite } else { Self::Unknown }
    }
}

impl From<String> for GateFailure {
    fn from(why: String) -> Self {
        Self { why, kind: Kind::Unknown }
    }
}

impl GateFailure {
    fn worded(self, reword: impl FnOnce(String) -> String) -> Self {
        Self { why: reword(self.why), ..self }
    }
}

struct Passed {
    /// When the last gate began to look.
    since: Instant,
    unjudged: Option<String>,
}

/// Where in a run the gates are asked.
pub struct GateContext<'a> {
    pub when: String,
    pub environment: Vec<(&'static str, String)>,
    /// Called as the last gate begins to look, so that other reads can share its round trip.
    pub meanwhile: &'a (dyn Fn(Instant) + Sync),
}

impl GateContext<'_> {
    pub fn new(change: &ChangeId, when: impl Into<String>) -> Self {
        Self {
            when: when.into(),
            environment: vec![("HAFLEET_CHANGE", change.to_string())],
            meanwhile: &|_| {},
        }
    }
}

pub struct Gates<'a> {
    cx: &'a Context,
    tell: Box<dyn Fn(Event) + 'a>,
    pub errors: Mutex<ErrorGate>,
    /// When a node was last changed. Older samples say nothing of that.
    pub moved: Cell<Option<Instant>>,
    /// A roll's batch is on its way out, and can still return as it was.
    may_return_batch: bool,
    returning: Returning,
    /// Requests have failed the built-in gate.
    pub has_seen_errors: Cell<bool>,
}

impl<'a> Gates<'a> {
    /// The built-in gate begins with what the change has moved already.
    pub fn new(
        cx: &'a Context,
        change: &Change,
        observations: &BTreeMap<NodeName, Observation>,
        tell: impl Fn(Event) + 'a,
    ) -> Self {
        let mut errors = ErrorGate::default();
        let returning =
            change.roll().filter(|_| change.restore_options().is_some()).and_then(JobProgress::batch);
        errors.wants_evidence = returning.is_some();
        errors.is_undoing = change.roll().is_some_and(|job| job.job.undoes);
        // A gate may fail because the batch is out, so earlier ones are judged once it is back.
        let accepts = |options: &Options| {
            options.allow.contains(&Guard::FailedGate) || options.allow.contains(&Guard::FailingCheck)
        };
        errors.ignores_earlier = change.restore_options().is_none_or(accepts);
        errors.is_restoring = change.restore_options().is_some() && change.roll().is_none();
        errors.in_rotation = change.restore_options().is_some_and(|options| options.in_rotation);
        if let Some((rolled, options)) =
            change.rolled.as_ref().zip(change.restore_options()).filter(|_| returning.is_some())
        {
            errors.had_traffic = rolled.had_traffic;
            errors.has_failed = rolled.failed_gate.is_some()
                && !rolled.is_undone
                && !options.allow.contains(&Guard::FailedGate);
        }
        for (name, member) in &change.members {
            let Some(mark) = observations.get(name).and_then(Observation::snapshot) else { continue };
            Followed::rows(change, &member.node, mark.clone(), None)
                .into_iter()
                .for_each(|it| errors.follow(it));
            let is_back = member.outage.is_none()
                && returning
                    .is_some_and(|batch| batch.targets.contains(&Target::Node { node: name.clone() }));
            if is_back {
                let usual = stand_in(cx, change, &member.node, observations);
                errors.follow(Followed::returned(&member.node, mark.clone(), usual.as_ref()));
            }
        }
        let may_return_batch = change.restore_options().is_none()
            && change.has_an_untouched_batch()
            && change.rolled.as_ref().is_some_and(|it| it.roll.options.back_after.is_some());
        let moved = Cell::new((!errors.nodes().is_empty()).then(Instant::now));
        let returning = Returning::of(change);
        errors.machines = returning.machines.clone();
        Self {
            cx,
            tell: Box::new(tell),
            errors: errors.into(),
            moved,
            may_return_batch,
            returning,
            has_seen_errors: false.into(),
        }
    }

    async fn follows_traffic(&self) -> bool {
        self.cx.inventory().gates.builtin && !self.errors.lock().await.nodes().is_empty()
    }

    /// Where there have been errors, it lets a window pass after the `first` reads, so that those of the moment can be told from older ones.
    pub async fn await_baseline(&self, first: impl Iterator<Item = Arc<Snapshot>>) {
        let limits = &self.cx.inventory().gates;
        let has_errors = |it: &Snapshot, backend: &_| {
            it.backends.get(backend).is_some_and(|load| load.errors >= limits.min_errors)
        };
        let newest = first
            .filter(|it| limits.builtin && is_in_use(it, |backend| has_errors(it, backend)))
            .map(|it| it.at)
            .max();
        if let Some(at) = newest {
            tokio::time::sleep(limits.window.0.saturating_sub(text::between(at, self.cx.clock.now()))).await;
        }
    }

    /// Every gate, once.
    async fn check(&self, options: &Options, context: &GateContext<'_>) -> Result<Passed, GateFailure> {
        let (cx, mut passed) = (self.cx, None);
        // Errors that clients get do not wait for a slow gate of the operator's.
        if self.errors.lock().await.wants_evidence {
            passed = Some(self.check_traffic(context).await?).filter(|_| !options.has_gates());
        }
        let limit = options.gate_timeout.0.clamp(Duration::from_secs(1), LONGEST_TRY);
        for command in &options.gates {
            let line = cx.setting.get().here(command);
            let run =
                cx.fleet.network.run_here(&line, &context.environment, options.gate_timeout.0.max(limit));
            let output = run.await.map_err(|error| format!("`{command}`: {error}"))?;
            if output.status() != Some(0) {
                let status =
                    output.status().map_or("a signal".into(), |status| format!("exit status {status}"));
                let why = format!(
                    "`{command}` ended with {status} {}",
                    output.tail().lines().last().unwrap_or_default()
                );
                // From 126 on, a status is the shell's word that the command could not run, or was killed.
                return Err(GateFailure {
                    why: why.trim_end().into(),
                    kind: Kind::definite_if(output.status().is_some_and(|it| it < 126)),
                });
            }
        }
        for query in &options.gate_queries {
            query::check(cx, query, limit, self.moved.get())
                .await
                .map_err(|failure| failure.worded(|why| format!("the query `{query}` {why}")))?;
        }
        match passed {
            Some(passed) => Ok(passed),
            None => self.check_traffic(context).await,
        }
    }

    async fn check_traffic(&self, context: &GateContext<'_>) -> Result<Passed, GateFailure> {
        let (cx, inventory) = (self.cx, self.cx.inventory());
        let (mut errors, limits, mut began) = (self.errors.lock().await, &inventory.gates, Instant::now());
        let (mut has_waited, mut peers) = (false, Peers::default());
        loop {
            if !errors.has_passed && self.returning.is_awaited(cx) {
                self.returning.await_all(cx).await?;
                began = Instant::now();
            }
            self.returning.follow(cx, &mut errors);
            let followed = limits.builtin && !errors.nodes().is_empty();
            if followed {
                let least = if has_waited { limits.window.0.max(LEAST_WAIT) } else { Duration::ZERO };
                tokio::time::sleep(errors.too_soon(limits.window.0, cx.clock.now()).max(least)).await;
            }
            let since = Instant::now();
            (context.meanwhile)(since);
            let nodes = errors
                .nodes()
                .into_iter()
                .filter(|_| followed)
                .map(|node| inventory.nodes.get(&node.name).cloned().unwrap_or(node));
            let observations = cx.fleet.survey(&Vec::from_iter(nodes)).await;

            let mut judged = errors
                .judge(limits, &inventory.shutdown.ignore_frontends, &observations, began.elapsed())
                .inspect_err(|failure| {
                    self.has_seen_errors.update(|seen| seen || failure.kind == Kind::Errors)
                })?;
            self.returning.check_earlier(cx)?;
            let deserted = errors.deserted();
            if !deserted.is_empty() && followed {
                let names = range::fold(deserted.iter().map(|node| &node.name));
                match (
                    peers.look(cx, &deserted, &errors.shared_traffic).await,
                    began.elapsed() < limits.max_wait.0,
                ) {
                    (Clients::Few | Clients::Many, true) => judged = Judged::Wanting(names),
                    (Clients::Many, false) => {
                        let why = format!(
                            "{names} had a share of the clients, and has had none in the {} since its return; --allow failed-gate accepts that",
                            limits.max_wait
                        );
                        return Err(GateFailure { why, kind: Kind::Errors });
                    }
                    _ => {}
                }
            }
            let absent = if errors.has_passed { Vec::new() } else { self.returning.absent(cx) };
            let unjudged = match judged {
                _ if !errors.has_passed && self.returning.is_awaited(cx) => continue,
                Judged::Wanting(what) => {
                    if !std::mem::replace(&mut has_waited, true) {
                        cx.sink.progress(
                            None,
                            format!("waiting up to {} for requests to judge {what} by", limits.max_wait),
                        );
                    }
                    continue;
                }
                _ if !absent.is_empty() => Some(format!("no node has {} to judge", text::some_of(absent, 3))),
                Judged::Passed => None,
                Judged::NoTraffic => followed.then(|| "no traffic to judge by".into()),
                Judged::TooLittle(what) => Some(format!("too little traffic to judge {what} by")),
            };
            return Ok(Passed { since, unjudged });
        }
    }

    /// Tries until they pass, or it is time to give up or to turn back. Also returns whether one failed at first.
    async fn retry(&self, options: &Options, context: &GateContext<'_>) -> Result<(Passed, bool), Halt> {
        let show = |state| self.cx.sink.run(RunNews::Gate(state));
        let (started, mut failing, mut is_early) = (Instant::now(), false, false);
        loop {
            let failure = match self.check(options, context).await {
                Ok(passed) => {
                    show(GateState::Passed);
                    return Ok((passed, failing));
                }
                Err(failure) => failure,
            };
            let turns_back = match failure.kind {
                Kind::Early | Kind::Unknown | Kind::Earlier => None,
                Kind::Errors if self.errors.lock().await.wants_evidence => {
                    options.back_after.map(|_| Period::secs(0))
                }
                Kind::Errors if self.may_return_batch => Some(options.gate_timeout.min(BATCH_IS_MISSED)),
                Kind::Definite | Kind::Errors => options.back_after,
            };
            let longest = if failure.kind == Kind::Earlier { BATCH_IS_MISSED } else { options.gate_timeout };
            let patience = turns_back.unwrap_or(longest.min(options.gate_timeout));
            if failure.kind == Kind::Early && started.elapsed() < patience.0 {
                if !std::mem::replace(&mut is_early, true) {
                    self.cx.sink.progress(None, format!("waiting for a new sample: {failure}"));
                }
            } else {
                show(GateState::Failing(failure.to_string()));
                if !std::mem::replace(&mut failing, true) {
                    let retrying = if patience.0 <= started.elapsed() {
                        String::new()
                    } else {
                        format!("; retrying for {patience}")
                    };
                    (self.tell)(Event::Gate {
                        passed: false,
                        detail: format!("{failure}{retrying}"),
                        unjudged: None,
                    });
                }
            }
            let left = patience.0.saturating_sub(started.elapsed());
            match turns_back {
                Some(_) if left.is_zero() => return Err(Halt::TurnBack(format!("a gate fails: {failure}"))),
                None if left.is_zero() => {
                    return Err(Halt::Stopped(format!("a gate still fails after {patience}: {failure}")));
                }
                _ => {
                    tokio::time::sleep(
                        (started.elapsed() / 2).clamp(Duration::from_millis(500), RETRY_EVERY).min(left),
                    )
                    .await
                }
            }
        }
    }

    /// Returns when the last gate began to look, once all have passed; `None` if there is no gate.
    pub async fn pass(&self, options: &Options, context: GateContext<'_>) -> Result<Option<Instant>, Halt> {
        self.hold_for(Period::secs(0), options, context).await
    }

    /// The built-in gate in the pause after a batch that has passed.
    pub async fn keep_watch(
        &self,
        length: Period,
        options: &Options,
        context: GateContext<'_>,
    ) -> Result<(), Halt> {
        let (until, options) = (Instant::now() + length.0, options.without_gates());
        {
            let mut errors = self.errors.lock().await;
            (errors.has_passed, errors.shared_traffic) = (true, Default::default());
        }
        while self.follows_traffic().await && Instant::now() < until {
            tokio::time::sleep_until(until.min(Instant::now() + PAUSE_POLL)).await;
            self.retry(&options, &context).await?;
        }
        tokio::time::sleep_until(until).await;
        Ok(())
    }

    /// Goes on checking for `length`, and once more at its end.
    pub async fn hold_for(
        &self,
        length: Period,
        options: &Options,
        context: GateContext<'_>,
    ) -> Result<Option<Instant>, Halt> {
        let began = Instant::now();
        self.returning.follow(self.cx, &mut *self.errors.lock().await);
        if !self.follows_traffic().await && !options.has_gates() && self.returning.are_all_listed(self.cx) {
            tokio::time::sleep(length.0).await;
            return Ok(None);
        }
        self.cx.sink.run(RunNews::Gate(GateState::Checking));
        loop {
            let is_last = began.elapsed() >= length.0;
            let (Passed { since, unjudged }, had_failed) = self.retry(options, &context).await?;
            if is_last || had_failed {
                let unjudged = unjudged.map(|why| {
                    if options.has_gates() { format!("your gates hold, with {why}") } else { why }
                });
                (self.tell)(Event::Gate { passed: true, detail: context.when.clone(), unjudged });
            }
            if is_last {
                return Ok(Some(since));
            }
            // Closely at first, when a bad move shows.
            let pause = (began.elapsed() / 4).clamp(Duration::from_millis(250), RETRY_EVERY);
            tokio::time::sleep(pause.min(length.0.saturating_sub(began.elapsed()))).await;
        }
    }
}

/// The gates during `--watch`. One that fails is an alarm; this returns only if it is time to turn back.
pub async fn keep_checking(cx: &Context, change: &Change, options: &Options, is_failing: &Cell<bool>) {
    let moved = change.load_before.keys().filter_map(|name| Some(change.members.get(name)?.node.clone()));
    let gates = Gates::new(cx, change, &cx.fleet.survey(&Vec::from_iter(moved)).await, |event| {
        if let Event::Gate { passed, .. } = event {
            is_failing.set(!passed);
        }
        cx.sink.show(event)
    });
    loop {
        match gates
            .hold_for(Period::secs(86_400), options, GateContext::new(&change.id, "during the watch"))
            .await
        {
            Err(Halt::TurnBack(_)) => return,
            Err(Halt::Stopped(why)) => {
                cx.sink.alarm(None, why);
                tokio::time::sleep(RETRY_EVERY).await;
                // One that passes at its first try says so only in a check that has an end.
                if let Err(Halt::TurnBack(_)) =
                    gates.pass(options, GateContext::new(&change.id, "during the watch")).await
                {
                    return;
                }
            }
            Ok(_) | Err(Halt::Interrupted | Halt::NotDone) => {}
        }
    }
}
