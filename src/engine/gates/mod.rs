//! The gates: the operator's commands and Prometheus queries, and the built-in one.

mod built_in;
mod query;

use std::{cell::Cell, collections::BTreeMap, time::Duration};

use tokio::{sync::Mutex, time::Instant};

use self::built_in::ErrorGate;
use super::{Context, pace::Halt};
use crate::{
    change::Change,
    events::{GateState, RunNews},
    model::{ChangeId, Event, NodeName, Observation, Options, Period},
};

pub use self::query::claims;

const LONGEST_TRY: Duration = Duration::from_secs(60);
const RETRY_EVERY: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, thiserror::Error)]
#[error("{why}")]
pub struct GateFailure {
    why: String,
    /// Otherwise the gate could not be evaluated, which is no reason to turn back.
    is_definite: bool,
}

impl From<String> for GateFailure {
    fn from(why: String) -> Self {
        Self { why, is_definite: false }
    }
}

impl GateFailure {
    fn worded(self, reword: impl FnOnce(String) -> String) -> Self {
        Self { why: reword(self.why), ..self }
    }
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
        for (name, before) in &change.load_before {
            if let Some((member, Observation::Up(mark))) =
                change.members.get(name).zip(observations.get(name))
            {
                errors.follow(&member.node, before.clone(), mark.clone());
            }
        }
        Self { cx, tell: Box::new(tell), errors: errors.into() }
    }

    async fn follows_traffic(&self) -> bool {
        self.cx.inventory().gates.builtin && !self.errors.lock().await.nodes().is_empty()
    }

    /// Every gate, once. Returns when the last began to look.
    async fn check(&self, options: &Options, context: &GateContext<'_>) -> Result<Instant, GateFailure> {
        let (cx, inventory, followed) = (self.cx, self.cx.inventory(), self.follows_traffic().await);
        let limit = options.gate_timeout.0.clamp(Duration::from_secs(1), LONGEST_TRY);
        for command in &options.gates {
            let run =
                cx.fleet.network.run_here(command, &context.environment, options.gate_timeout.0.max(limit));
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
                    is_definite: output.status().is_some_and(|it| it < 126),
                });
            }
        }
        for query in &options.gate_queries {
            query::check(cx, query, limit)
                .await
                .map_err(|failure| failure.worded(|why| format!("the query `{query}` {why}")))?;
        }
        let mut errors = self.errors.lock().await;
        if followed {
            tokio::time::sleep(errors.too_soon(inventory.gates.window.0, cx.clock.now())).await;
        }
        let since = Instant::now();
        (context.meanwhile)(since);
        let nodes = errors
            .nodes()
            .into_iter()
            .filter(|_| followed)
            .map(|node| inventory.nodes.get(&node.name).cloned().unwrap_or(node));
        errors.judge(&inventory.gates, &cx.fleet.survey(&Vec::from_iter(nodes)).await).map(|()| since)
    }

    /// Tries until they pass, or it is time to give up or to turn back. Also returns whether one failed at first.
    async fn retry(&self, options: &Options, context: &GateContext<'_>) -> Result<(Instant, bool), Halt> {
        let show = |state| self.cx.sink.run(RunNews::Gate(state));
        let (started, mut failing) = (Instant::now(), false);
        loop {
            let failure = match self.check(options, context).await {
                Ok(since) => {
                    show(GateState::Passed);
                    return Ok((since, failing));
                }
                Err(failure) => failure,
            };
            show(GateState::Failing(failure.to_string()));
            let turns_back = options.back_after.filter(|_| failure.is_definite);
            let patience = turns_back.unwrap_or(options.gate_timeout);
            if !std::mem::replace(&mut failing, true) {
                let retrying =
                    if patience.0.is_zero() { String::new() } else { format!("; retrying for {patience}") };
                (self.tell)(Event::Gate { passed: false, detail: format!("{failure}{retrying}") });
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

    /// Goes on checking for `length`, and once more at its end.
    pub async fn hold_for(
        &self,
        length: Period,
        options: &Options,
        context: GateContext<'_>,
    ) -> Result<Option<Instant>, Halt> {
        let began = Instant::now();
        if !self.follows_traffic().await && options.gates.is_empty() && options.gate_queries.is_empty() {
            tokio::time::sleep(length.0).await;
            return Ok(None);
        }
        self.cx.sink.run(RunNews::Gate(GateState::Checking));
        loop {
            let is_last = began.elapsed() >= length.0;
            let (since, had_failed) = self.retry(options, &context).await?;
            if is_last || had_failed {
                (self.tell)(Event::Gate { passed: true, detail: context.when.clone() });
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
