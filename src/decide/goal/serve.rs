//! A node running again, fit to serve, and in rotation.

use std::{collections::BTreeSet, time::Duration};

use super::{Action, Awaited, Blocked, Facts, Goal, Obstacle};
use crate::{
    change::{Hold, Outage, OutageState},
    model::{Admin, Field, Hook, Milestone, Observation, ProxyName, RowId, Snapshot, text},
};
use crate::{
    decide::fitness,
    model::{Row, Worker},
};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unfit {
    #[error("HAProxy has not started")]
    NotStarted,
    #[error("{0}")]
    Unseen(String),
    #[error("{0} has not been checked yet")]
    Unchecked(RowId),
    #[error("no server passes its check in {}", text::some_of(.0, 4))]
    NoServer(BTreeSet<ProxyName>),
}

#[derive(Clone, Copy)]
enum Phase {
    Deciding,
    Leaving,
    Enabling,
    Starting,
    Checking { since: Option<Duration> },
    Joining,
    Confirming,
}

pub struct Serving {
    check_timeout: Duration,
    phase: Phase,
    /// The worker whose passes are known to be its own.
    checked_afresh: Option<Worker>,
    /// The fewest passes that have been missing.
    missing: usize,
    /// The goal ends once HAProxy runs.
    only_starts: bool,
    /// It joins even if a backend has no server by the end of the wait.
    may_be_empty: bool,
}

impl Serving {
    pub fn new(check_timeout: Duration) -> Self {
        Self {
            check_timeout,
            phase: Phase::Deciding,
            checked_afresh: None,
            missing: usize::MAX,
            only_starts: false,
            may_be_empty: false,
        }
    }

    pub fn even_if_empty(self, may_be_empty: bool) -> Self {
        Self { may_be_empty, ..self }
    }

    /// The node stays out of rotation, and its checks begin.
    pub fn only_started() -> Self {
        Self { only_starts: true, ..Self::new(Duration::ZERO) }
    }

    fn meets_a_new_worker(&mut self, outage: &Outage, facts: &Facts) -> Result<bool, Blocked> {
        let worker = facts
            .worker()?
            .snapshot()
            .map(|snapshot| snapshot.worker)
            .filter(|_| outage.state == OutageState::Returning);
        let has_served = !outage.has_left() || outage.stop.as_ref().is_none_or(|stop| stop.worker == worker);
        Ok(worker.is_some() && !has_served && std::mem::replace(&mut self.checked_afresh, worker) != worker)
    }

    fn has_come_nearer(&mut self, facts: &Facts) -> Result<bool, Blocked> {
        let Some(snapshot) = facts.worker()?.snapshot() else { return Ok(false) };
        let missing = fitness::checks_to_pass(&Vec::from_iter(unchecked(snapshot).cloned()), snapshot);
        let fewest = self.missing.min(missing);
        Ok(missing > 0 && fewest < std::mem::replace(&mut self.missing, fewest))
    }
}

impl Goal for Serving {
    fn next(&mut self, facts: &Facts) -> Result<Action, Blocked> {
        let Some(outage) = &facts.member.outage else { return Ok(Action::Done) };
        // A late write could stop HAProxy or close a frontend again, and nobody would undo that.
        if facts.member.doubt.is_some() {
            return Ok(Action::RuleOutDoubt);
        }
        let current = self.phase;
        let (phase, action) = match current {
            Phase::Deciding => {
                outage.by_hook.then(|| facts.require(Hook::JoinRotation)).transpose()?;
                outage.disabled_at_boot.then(|| facts.require(Hook::EnableAtBoot)).transpose()?;
                // One that may be serving already is not taken out to be checked again.
                match outage.state == OutageState::Joining && facts.running()?.is_some() {
                    true => (Phase::Checking { since: None }, Action::Wait(Awaited::Checks)),
                    false => (Phase::Leaving, Action::Record(Milestone::Starting)),
                }
            }
            // A reboot may have lost whatever keeps the node out of rotation.
            Phase::Leaving if outage.by_hook => (Phase::Enabling, Action::Run(Hook::LeaveRotation)),
            Phase::Leaving | Phase::Enabling if outage.disabled_at_boot => {
                (Phase::Starting, Action::Run(Hook::EnableAtBoot))
            }
            Phase::Leaving | Phase::Enabling | Phase::Starting => match facts.running()? {
                Some(_) => (Phase::Checking { since: None }, Action::Wait(Awaited::Checks)),
                None => (Phase::Checking { since: None }, Action::Run(Hook::Start)),
            },

            Phase::Checking { .. } if self.only_starts => (current, Action::Done),
            Phase::Checking { .. } if self.meets_a_new_worker(outage, facts)? => {
                (current, Action::CheckAfresh)
            }
            Phase::Checking { since: Some(_) } if self.has_come_nearer(facts)? => {
                (Phase::Checking { since: None }, Action::Wait(Awaited::Checks))
            }
            Phase::Checking { since } => match (unfit(outage, facts)?, since.unwrap_or(facts.now)) {
                (None, _) => (Phase::Joining, Action::Record(Milestone::Joining)),
                (Some(Unfit::NoServer(_)), since)
                    if self.may_be_empty && facts.now - since > self.check_timeout =>
                {
                    (Phase::Joining, Action::Record(Milestone::Joining))
                }
                (Some(why), since) if facts.now - since > self.check_timeout => {
                    let obstacle =
                        if outage.has_left() { Obstacle::Unfit } else { Obstacle::UnfitInRotation };
                    return Err(obstacle(why).into());
                }
                (Some(_), since) => (Phase::Checking { since: Some(since) }, Action::Wait(Awaited::Checks)),
            },
            Phase::Joining if outage.by_hook => (Phase::Confirming, Action::Run(Hook::JoinRotation)),
            Phase::Joining | Phase::Confirming => {
                let Some(snapshot) = facts.running()? else {
                    return Err(Obstacle::Unfit(Unfit::NotStarted).into());
                };
                let closed =
                    |name: &&ProxyName| snapshot.frontends.get(*name).is_some_and(|frontend| !frontend.open);
                match Vec::from_iter(
                    outage.frontends.iter().chain(&outage.stuck_frontends).filter(closed).cloned(),
                ) {
                    none if none.is_empty() => (Phase::Confirming, Action::Record(Milestone::InRotation)),
                    closed => return Err(Obstacle::CannotReopen(closed).into()),
                }
            }
        };
        self.phase = phase;
        Ok(action)
    }
}

/// A server that has not been checked yet reads as up, unless `init-state` says otherwise, and one that is
/// rising has no verdict yet either.
fn unchecked(snapshot: &Snapshot) -> impl Iterator<Item = &RowId> {
    let has_no_verdict = |row: &Row| {
        row.check.is_some_and(|check| {
            check
                .last_passed
                .is_none_or(|passed| passed && !row.health.takes_traffic() && check.score < check.rise)
        })
    };

    snapshot.rows.iter().filter(move |(_, row)| row.would_serve() && has_no_verdict(row)).map(|(id, _)| id)
}

fn unfit(outage: &Outage, facts: &Facts) -> Result<Option<Unfit>, Blocked> {
    let snapshot = match facts.worker()? {
        Observation::Up(snapshot) => snapshot,
        Observation::Stopped(_) => return Ok(Some(Unfit::NotStarted)),
        Observation::Unknown(why) => return Ok(Some(Unfit::Unseen(why.clone()))),
    };
    if let Some(id) = unchecked(snapshot).next() {
        return Ok(Some(Unfit::Unchecked(id.clone())));
    }
    // Rows that the change itself holds return after the node, through their own checks.
    let ours = |backend| {
        let mut rows = snapshot.backend(backend);
        rows.clone().all(|(_, row)| row.bits.effective() != Admin::Ready)
            && rows.any(|(id, _)| facts.member.holds.get(id, Field::State).is_some_and(Hold::is_out))
    };
    let dead: BTreeSet<_> = outage
        .serving
        .iter()
        .filter(|backend| is_dead(backend, snapshot) && !ours(backend))
        .cloned()
        .collect();
    Ok((!dead.is_empty()).then_some(Unfit::NoServer(dead)))
}

/// A backend that has left the config, or whose servers somebody holds, is not waited for. One
/// that is empty for any other reason would answer 503.
fn is_dead(backend: &ProxyName, snapshot: &Snapshot) -> bool {
    let rows = || snapshot.backend(backend).map(|(_, row)| row).filter(|row| !row.bits.unresolved());
    let is_out = |row: &Row| {
        row.bits.effective() != Admin::Ready
            || (row.weight == 0 && row.configured_weight > 0)
            || row.is_marked_down()
    };
    let in_service = rows().any(|row| !is_out(row));
    let held =
        rows().any(|row| is_out(row) && !(row.bits.config_disabled() && row.bits.own() == Admin::Maint));
    snapshot.backends.contains_key(backend)
        && (in_service || !held)
        && !rows().any(|row| row.usable() && row.looks_passed())
}
