//! One node's task: it looks at the node, often and cheaply, and has it reconciled when that is needed.

mod alarms;

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use jiff::Timestamp;
use tokio::time::Instant;

use self::alarms::Alarms;
use super::{
    Failure,
    failure::Undone,
    reconciler::{Freshness, NodeReconciler, Pass},
    stage,
};
use crate::{
    decide::{
        reads::{self, DRIFT_EVERY},
        verdict::{self, Observed, Problem, Scope},
    },
    events::Activity,
    latest::Latest,
    model::{Event, Observation, Snapshot, text},
};

const LONGEST_BACKOFF: Duration = Duration::from_secs(5);
/// A new node's guards read its whole role.
const RETRY_NEW_NODE_AFTER: Duration = Duration::from_secs(30);
/// A hook may take seconds of a node's time, as Puppet's does.
const ASK_ABOUT_THE_PAUSE_EVERY: Duration = Duration::from_secs(60);

/// What the loop knows of its own sight of the node.
struct PollState<'a> {
    reconciler: &'a NodeReconciler,
    seen: Timestamp,
    lost: Option<Instant>,
    next_full: Instant,
    /// A read after which nothing was left to do, and when. For a while a glance that agrees with it is enough.
    at_rest: Option<(Arc<Snapshot>, Instant)>,
    /// Why a new node is not shut down, and when that was tried.
    refused: Option<(Instant, String)>,
    /// What was last found wrong with the pause of config management.
    pause: &'a Latest<Option<Problem>>,
    alarms: Alarms,
}

/// Runs until the reconciler is halted, or the journal breaks.
pub async fn run(reconciler: Arc<NodeReconciler>) {
    let pause = Latest::default();
    let mut state = PollState {
        pause: &pause,
        reconciler: &reconciler,
        seen: reconciler.session.cx.clock.now(),
        lost: None,
        next_full: Instant::now(),
        at_rest: None,
        refused: None,
        alarms: Alarms::new(),
    };
    tokio::select! {
        biased;
        _ = state.rounds() => {}
        never = reconciler.listen_for_reloads() => match never {},
        never = Box::pin(follow_the_pause(&reconciler, &pause)) => match never {},
    }
}

/// A rollout asks at its end.
async fn follow_the_pause(reconciler: &NodeReconciler, found: &Latest<Option<Problem>>) -> Infallible {
    if reconciler.session.is_rollout() {
        return std::future::pending().await;
    }
    loop {
        // A node that cannot be reached has an alarm of its own.
        if let Some(pause) = reconciler.needed_pause()
            && let Ok(problem) = pause.problem(&reconciler.session.cx).await
        {
            found.set(problem);
        }
        tokio::time::sleep(ASK_ABOUT_THE_PAUSE_EVERY).await;
    }
}

impl PollState<'_> {
    async fn rounds(&mut self) -> Result<(), Failure> {
        let (reconciler, mut freshness) = (self.reconciler, Freshness::Recent);
        loop {
            let pause = self.round(std::mem::replace(&mut freshness, Freshness::Fresh)).await?;
            let pause = match reconciler
                .reloading_for()
                .filter(|_| self.lost.is_none_or(|since| since.elapsed() < DRIFT_EVERY))
            {
                Some(reloading) => (reloading / 16).clamp(
                    Duration::from_millis(1),
                    reconciler.session.cx.poll.max(Duration::from_millis(1)),
                ),
                None => pause,
            };
            let _ =
                reconciler.unless_halted(tokio::time::timeout(pause, reconciler.master.changed())).await?;
        }
    }

    /// One look and whatever follows from it. Returns how long to wait for the next.
    async fn round(&mut self, freshness: Freshness) -> Result<Duration, Failure> {
        let (reconciler, cx) = (self.reconciler, &self.reconciler.session.cx);
        let asked = cx.clock.now();
        let cheap = self.lost.is_none() && reconciler.unless_halted(self.nothing_is_new()).await?;
        self.at_rest.take_if(|_| !cheap);
        let result = if cheap { Ok(None) } else { Box::pin(reconciler.reconcile(freshness)).await.map(Some) };
        match result {
            Err(failure @ (Failure::Interrupted | Failure::Store(_))) => return Err(failure),
            Err(Failure::Node(error))
                if error.is_stopped() && reconciler.member(|member| member.outage.is_some()) =>
            {
                self.saw(asked);
                let troubles = match stage::confirm_stop(reconciler).await {
                    Err(Failure::Interrupted) => return Err(Failure::Interrupted),
                    confirmed => Vec::from_iter(confirmed.err().map(|failure| failure.to_string())),
                };
                self.judge(error.observation(), troubles);
                return Ok(cx.poll.max(Duration::from_secs(1)));
            }
            Err(Failure::Node(error)) if error.may_pass() => {
                reconciler.in_order.set(false);
                if self.lost.is_none() {
                    reconciler
                        .session
                        .ledger
                        .record(Event::Lost { node: reconciler.name().clone(), error: error.to_string() });
                }
                // A HAProxy that is starting again serves at once, so it is asked more often.
                let ceiling = if error.is_stopped() { Duration::from_secs(1) } else { LONGEST_BACKOFF };
                return Ok((self.lost.get_or_insert_with(Instant::now).elapsed() / 8)
                    .clamp(Duration::from_millis(20), ceiling));
            }
            Err(failure) => {
                self.saw(asked);
                self.next_full = Instant::now() + DRIFT_EVERY;
                reconciler.in_order.set(false);
                self.alarms.raise(reconciler, vec![failure.to_string()]);
            }
            Ok(pass) => {
                self.saw(asked);
                if let Some(pass) = pass {
                    self.follow_up(pass).await?;
                    self.seen = cx.clock.now();
                }
            }
        }
        // All nodes look at the same instants, so that their packets share the bastion's writes.
        let into_period = cx.clock.now().as_duration().unsigned_abs().as_micros() % cx.poll.as_micros();
        Ok(cx.poll.saturating_sub(Duration::from_micros(into_period as u64)))
    }

    async fn nothing_is_new(&mut self) -> bool {
        let (reconciler, now) = (self.reconciler, Instant::now());
        if now < self.next_full {
            return reconciler.unchanged().await;
        }
        // A live screen shows the traffic, and a doubt is ended only by a pass.
        let needs_all = reconciler.session.cx.steering.attended.load(Relaxed)
            || reconciler.member(|member| member.doubt.is_some() || member.outage.is_some())
            || self.pause.get().is_some();
        let is_young = |(passed, then): &&(Arc<Snapshot>, Instant)| now < *then + reads::whole_every(passed);
        let Some((passed, then)) = self.at_rest.as_ref().filter(is_young).filter(|_| !needs_all) else {
            return false;
        };
        let same = reconciler.still_as_in(passed, *then).await;
        self.next_full = if same { now + DRIFT_EVERY } else { now };
        same
    }

    async fn follow_up(&mut self, pass: Pass) -> Result<(), Failure> {
        let reconciler = self.reconciler;
        let now = Instant::now();
        self.next_full = now
            + if pass.waiting.is_empty() && pass.withheld.is_empty() { DRIFT_EVERY } else { Duration::ZERO };
        let mut troubles = Vec::from_iter(
            pass.contested.iter().map(|row| format!("{row} is NOT held: something keeps changing it")),
        );
        troubles.extend(
            pass.withheld.iter().map(|row| format!("{row} is NOT held: nothing else serves its backend now")),
        );
        troubles.extend(pass.unpinned.map(|cause| cause.to_string()));
        let mut not_held = [&pass.contested[..], &pass.withheld].concat();
        self.refused.take_if(|(at, _)| at.elapsed() > RETRY_NEW_NODE_AFTER);
        let followed = match &self.refused {
            Some(_) => Ok(false),
            None => stage::follow_up(reconciler, &pass.snapshot).await,
        };
        if let Err(Failure::Undone { what: Undone::NewRows(rows), .. }) = &followed {
            not_held.extend(rows.clone());
        }
        reconciler.not_held.edit(|rows| rows.extend(not_held));
        if !matches!(followed, Ok(false)) && !reconciler.session.is_rollout() {
            reconciler.show(Activity::Watched);
        }
        match followed {
            Ok(true) => {
                self.next_full = Instant::now();
                return Ok(());
            }
            Ok(false) => {}
            Err(Failure::Interrupted) => return Err(Failure::Interrupted),
            Err(failure @ Failure::Undone { what: Undone::NewNode, .. }) => {
                self.refused = Some((Instant::now(), failure.to_string()))
            }
            Err(failure) => troubles.push(failure.to_string()),
        }
        troubles.extend(self.refused.iter().map(|(_, why)| why.clone()));
        if pass.waiting.is_empty() {
            self.judge(Observation::Up(pass.snapshot.clone()), troubles);
            self.at_rest = (!pass.in_doubt && self.alarms.is_silent()).then_some((pass.snapshot, now));
        }
        Ok(())
    }

    /// Raises `troubles` that the reconciler has met, or else whatever the verdict finds. A rollout
    /// has rows on the move, and is judged at its end.
    fn judge(&mut self, observation: Observation, mut troubles: Vec<String>) {
        let (reconciler, session) = (self.reconciler, &self.reconciler.session);
        if !session.is_rollout() {
            let mut problems = session.ledger.read(|change| {
                let member = &change.members[reconciler.name()];
                let observed =
                    Observed { in_doubt: member.doubt.is_some(), ..Observed::of_worker(observation) };
                verdict::problems(change, &Scope::whole(), member, &observed)
            });
            problems.extend(self.pause.get());
            reconciler.in_order.set(problems.is_empty() && troubles.is_empty());
            if troubles.is_empty() {
                troubles.extend(
                    problems
                        .iter()
                        .filter(|it| !it.is_outstanding() && **it != Problem::InDoubt)
                        .take(3)
                        .map(ToString::to_string),
                );
            }
        }
        self.alarms.raise(reconciler, troubles);
    }

    /// Records the time since the last look as blind if it was: a lost node, or a sleeping laptop.
    fn saw(&mut self, asked: Timestamp) {
        let session = &self.reconciler.session;
        let now = session.cx.clock.now();
        let from = std::mem::replace(&mut self.seen, asked.max(now - LONGEST_BACKOFF / 5));
        if self.lost.take().is_some() || text::between(from, now) > session.cx.poll + LONGEST_BACKOFF {
            session.ledger.record(Event::Blind { node: self.reconciler.name().clone(), from, to: now });
        }
    }
}
