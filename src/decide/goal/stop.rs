//! A node out of rotation, idle, and with HAProxy stopped.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    Action, Awaited, Blocked, Facts, Goal, Obstacle, Probe, Remark,
    drain::{IdleWait, Waited},
    known,
};
use crate::{
    change::OutageState,
    decide::{idle::Subject, outage},
    model::{Hook, Milestone, Observation, Options, RowId, RuntimeState, Shutdown, Snapshot, Worker},
};

/// A service manager that restarts HAProxy does so within this time.
const STAYS_DOWN: Duration = Duration::from_secs(1);
/// The hook itself may start a reload each time.
const MOST_DEPARTURES: u32 = 3;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum StillThere {
    #[error("HAProxy still answers")]
    Answers,
    #[error("its master still answers")]
    Master,
    #[error("its processes are still running")]
    Processes,
    #[error("cannot run ps: {0}")]
    NoProcessList(String),
    #[error("{0}")]
    Unseen(String),
}

enum Phase {
    Departing,
    Leaving,
    Draining,
    Listing { remarked: bool },
    Stopping,
    Confirming { began: Option<Duration>, down_since: Option<Duration> },
    Confirmed,
}

pub struct Stopped {
    wait: IdleWait,
    cut: bool,
    in_rotation: bool,
    /// The worker that was found idle, which says nothing of the next.
    idle: Option<Worker>,
    /// When it had left the rotation, and how often it has left again for a newer worker.
    left: (Option<Duration>, u32),
    was_found_stopped: bool,
    /// The goal ends short of the stop.
    leaves_running: bool,
    /// What the last look found that a stop would lose.
    runtime: BTreeMap<RowId, RuntimeState>,
    /// The same before it left, since the hook may reload HAProxy, and the worker that the hook has left.
    before: Option<(Worker, BTreeMap<RowId, RuntimeState>)>,
    after_the_hook: Option<Worker>,
    phase: Phase,
}

impl Stopped {
    pub fn new(options: &Options, shutdown: &Shutdown) -> Self {
        let clients = Subject::FrontendsBut(shutdown.ignore_frontends.clone());
        let wait =
            IdleWait::new(clients, options.wait.unwrap_or(Options::SHUTDOWN_WAIT), shutdown.quiet_for.0);
        Self {
            wait,
            cut: options.cut_sessions,
            in_rotation: options.in_rotation,
            idle: None,
            left: (None, 0),
            was_found_stopped: false,
            leaves_running: false,
            runtime: BTreeMap::new(),
            before: None,
            after_the_hook: None,
            phase: Phase::Departing,
        }
    }

    pub fn leaving_it_running(self, leaves_running: bool) -> Self {
        Self { leaves_running, ..self }
    }

    fn runtime_states(
        &self,
        facts: &Facts,
        now: &Snapshot,
    ) -> Result<BTreeMap<RowId, RuntimeState>, Blocked> {
        let found = runtime_states(facts, now)?;
        Ok(match &self.before {
            Some((worker, lost)) if *worker != now.worker && self.after_the_hook == Some(now.worker) => {
                outage::laid_over(lost, found)
            }
            _ => found,
        })
    }

    fn then(&mut self, phase: Phase, action: Action) -> Result<Action, Blocked> {
        self.phase = phase;
        Ok(action)
    }

    fn go_to(&mut self, phase: Phase, facts: &Facts) -> Result<Action, Blocked> {
        self.phase = phase;
        self.next(facts)
    }
}

impl Goal for Stopped {
    fn next(&mut self, facts: &Facts) -> Result<Action, Blocked> {
        let outage = facts.member.outage.as_ref();
        if matches!(self.phase, Phase::Draining) && self.left.0.is_none() {
            self.after_the_hook = facts.worker()?.snapshot().map(|it| it.worker);
            self.left.0 = Some(facts.now);
        }
        if matches!(self.phase, Phase::Draining) && matches!(facts.worker()?, Observation::Up(_)) {
            self.was_found_stopped = false;
        }
        match self.phase {
            // Taking a node out again leaves it recorded as stopped, so that a watcher keeps trying.
            Phase::Departing
                if outage.is_some_and(|it| !it.is_ending() && (it.has_left() || self.in_rotation)) =>
            {
                self.go_to(Phase::Leaving, facts)
            }
            Phase::Departing => {
                let departure = departure(facts, self.in_rotation)?;
                if let Some(seen) = facts.worker()?.snapshot().filter(|_| outage.is_none()) {
                    self.before = Some((seen.worker, runtime_states(facts, seen)?));
                }
                self.then(Phase::Leaving, Action::Record(departure))
            }
            Phase::Leaving if self.in_rotation => self.go_to(Phase::Listing { remarked: true }, facts),
            Phase::Leaving => {
                self.left.0 = None;
                self.then(Phase::Draining, Action::Run(Hook::LeaveRotation))
            }
            // It may have rebooted since it left, and a command is about to start it.
            Phase::Draining if matches!(facts.worker()?, Observation::Stopped(_)) => {
                let leaves_again =
                    self.leaves_running && !std::mem::replace(&mut self.was_found_stopped, true);
                self.go_to(if leaves_again { Phase::Leaving } else { Phase::Stopping }, facts)
            }
            Phase::Draining => match self.wait.look(facts)? {
                Waited::Idle => {
                    let running = facts.running()?;
                    self.idle = running.map(|snapshot| snapshot.worker);
                    // A reboot may have lost whatever keeps the node out of rotation.
                    let is_newer =
                        running.zip(self.left.0).is_some_and(|(it, left)| it.uptime < facts.now - left);
                    let leaves_again = is_newer && self.left.1 < MOST_DEPARTURES;
                    self.left.1 += u32::from(leaves_again);
                    self.go_to(
                        if leaves_again { Phase::Leaving } else { Phase::Listing { remarked: false } },
                        facts,
                    )
                }
                Waited::GoesOn(awaited) => Ok(Action::Wait(awaited)),
                Waited::RanOut(busy) if self.cut => {
                    self.then(Phase::Listing { remarked: false }, Action::Note(Remark::StoppingAnyway(busy)))
                }
                Waited::RanOut(busy) => Err(Obstacle::LeftRunning(busy).into()),
            },
            Phase::Listing { remarked } => {
                let Some(snapshot) = facts.running()? else { return self.go_to(Phase::Stopping, facts) };
                if self.idle.take_if(|idle| *idle != snapshot.worker).is_some() {
                    return self.go_to(Phase::Leaving, facts);
                }
                let listed = known(&facts.seen.processes, Probe::Processes)?.as_ref();
                let pid = snapshot.worker.pid;
                let pids = match listed.map_err(|why| Obstacle::NoProcessList(why.clone()))?.relatives(pid) {
                    Some((master, old)) => master.into_iter().chain(old).chain([pid]).collect(),
                    None if remarked => vec![pid],
                    None => {
                        return self
                            .then(Phase::Listing { remarked: true }, Action::Note(Remark::Invisible(pid)));
                    }
                };
                // Only the worker that served before the first stop has the states that are to come back.
                let first = outage.is_some_and(|outage| {
                    outage.state != OutageState::Stopped
                        && outage.stop.as_ref().is_none_or(|stop| stop.worker == Some(snapshot.worker))
                });
                let runtime = first.then(|| self.runtime_states(facts, snapshot)).transpose()?;
                // A change may have let go of a row between the look at the node and that at the journals.
                if let Some(found) = runtime.as_ref().filter(|found| **found != self.runtime) {
                    self.runtime = found.clone();
                    return Ok(Action::Wait(Awaited::Sight));
                }
                let pids = if self.leaves_running { Vec::new() } else { pids };
                self.then(
                    Phase::Stopping,
                    Action::Record(Milestone::Stopping {
                        pids,
                        worker: first.then_some(snapshot.worker),
                        runtime,
                    }),
                )
            }
            Phase::Stopping if self.leaves_running => Ok(Action::Done),
            Phase::Stopping => {
                self.then(Phase::Confirming { began: None, down_since: None }, Action::Run(Hook::Stop))
            }
            Phase::Confirming { began, down_since } => {
                let (objection, began) =
                    (still_there(facts, down_since.is_some())?, began.unwrap_or(facts.now));
                let waiting = |down_since| Phase::Confirming { began: Some(began), down_since };
                match (objection, down_since) {
                    (Some(StillThere::Answers), Some(_)) => Err(Obstacle::Restarted.into()),
                    (Some(why), _) if facts.now - began > facts.hooks.timeout.0 => {
                        Err(Obstacle::StopUnconfirmed(why).into())
                    }
                    (Some(_), _) => self.then(waiting(None), Action::Wait(Awaited::Stop)),
                    (None, Some(since)) if facts.now - since >= STAYS_DOWN => {
                        self.then(Phase::Confirmed, Action::Record(Milestone::Stopped))
                    }
                    (None, since) => {
                        self.then(waiting(since.or(Some(facts.now))), Action::Wait(Awaited::Stop))
                    }
                }
            }
            Phase::Confirmed => Ok(Action::Done),
        }
    }
}

fn runtime_states(facts: &Facts, snapshot: &Snapshot) -> Result<BTreeMap<RowId, RuntimeState>, Blocked> {
    let config = known(&facts.seen.config, Probe::Config)?.as_deref();
    Ok(outage::runtime_states(snapshot, &facts.in_every_change()?, config))
}

fn departure(facts: &Facts, in_rotation: bool) -> Result<Milestone, Blocked> {
    let by_hook = facts.hooks.has(Hook::LeaveRotation) && !in_rotation;
    let snapshot = match (facts.worker()?, &facts.member.outage) {
        // A node that turns back on its way in keeps the record of how it first left.
        (_, Some(outage)) if in_rotation || outage.has_left() => {
            let (frontends, serving) = (outage.frontends.clone(), outage.serving.clone());
            return Ok(Milestone::Leaving {
                in_use: false,
                by_hook: outage.by_hook,
                frontends,
                serving,
                parked: Default::default(),
            });
        }
        (Observation::Up(snapshot), _) => snapshot,
        (Observation::Stopped(why) | Observation::Unknown(why), _) => {
            return Err(Obstacle::Unseen(why.clone()).into());
        }
    };
    let serving: BTreeSet<_> =
        snapshot.rows.iter().filter(|(_, row)| row.usable()).map(|(id, _)| id.backend.clone()).collect();
    let parked = runtime_states(facts, snapshot)?.into_iter().filter(|(_, state)| !state.config_disabled);
    Ok(Milestone::Leaving {
        in_use: snapshot.rows.values().any(|row| row.was_used_within(Duration::from_secs(10))),
        by_hook,
        // With no hook the probes' frontends close too, or the outer balancer would never notice.
        frontends: snapshot
            .frontends
            .iter()
            .filter(|(_, it)| it.open && !by_hook && !in_rotation)
            .map(|(name, _)| name.clone())
            .collect(),
        serving: serving.into_iter().collect(),
        parked: parked.filter_map(|(id, state)| Some((id, state.settings.admin?))).collect(),
    })
}

/// A lost connection proves nothing. The machine must answer that nothing listens and that the
/// processes are gone, since one that is stopping softly no longer listens.
fn still_there(facts: &Facts, seen_gone: bool) -> Result<Option<StillThere>, Blocked> {
    let stop = facts.member.outage.as_ref().and_then(|outage| outage.stop.as_ref());
    let pids = stop.map_or(&[][..], |stop| &stop.pids);
    Ok(match known(&facts.seen.worker, Probe::WorkerInPassing)? {
        Observation::Up(_) => Some(StillThere::Answers),
        Observation::Unknown(why) => Some(StillThere::Unseen(why.clone())),
        Observation::Stopped(_) if seen_gone || pids.is_empty() => None,
        Observation::Stopped(_) => match known(&facts.seen.processes, Probe::Processes)? {
            Err(why) => Some(StillThere::NoProcessList(why.clone())),
            Ok(listed) if pids.iter().any(|pid| listed.runs_haproxy(*pid)) => Some(StillThere::Processes),
            Ok(_) => known(&facts.seen.master, Probe::Master)?.as_ref().map(|_| StillThere::Master),
        },
    })
}
