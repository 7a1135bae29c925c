//! A node running again, fit to serve, and in rotation.

use std::{collections::BTreeSet, time::Duration};

use super::{Action, Awaited, Blocked, Facts, Goal, Obstacle};
use crate::{
    change::{Hold, Outage, OutageState},
    model::{Admin, Field, Hook, Milestone, Observation, ProxyName, RowId, Snapshot, text},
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
    Starting,
    Checking { since: Option<Duration> },
    Joining,
    Confirming,
}

pub struct Serving {
    check_timeout: Duration,
    phase: Phase,
}

impl Serving {
    pub fn new(check_timeout: Duration) -> Self {
        Self { check_timeout, phase: Phase::Deciding }
    }
}

impl Goal for Serving {
    fn next(&mut self, facts: &Facts) -> Result<Action, Blocked> {
        let Some(outage) = &facts.member.outage else { return Ok(Action::Done) };
        // A late write could stop HAProxy or close a frontend again, and nobody would undo that.
        if facts.member.doubt.is_some() {
            return Ok(Action::RuleOutDoubt);
        }
        let (phase, action) = match self.phase {
            Phase::Deciding => {
                outage.by_hook.then(|| facts.require(Hook::JoinRotation)).transpose()?;
                // One that may be serving already is not taken out to be checked again.
                match outage.state == OutageState::Joining && facts.running()?.is_some() {
                    true => (Phase::Checking { since: None }, Action::Wait(Awaited::Checks)),
                    false => (Phase::Leaving, Action::Record(Milestone::Starting)),
                }
            }
            // A reboot may have lost whatever keeps the node out of rotation.
            Phase::Leaving if outage.by_hook => (Phase::Starting, Action::Run(Hook::LeaveRotation)),
            Phase::Leaving | Phase::Starting => match facts.running()? {
                Some(_) => (Phase::Checking { since: None }, Action::Wait(Awaited::Checks)),
                None => (Phase::Checking { since: None }, Action::Run(Hook::Start)),
            },

            Phase::Checking { since } => match (unfit(outage, facts)?, since.unwrap_or(facts.now)) {
                (None, _) => (Phase::Joining, Action::Record(Milestone::Joining)),
                (Some(why), since) if facts.now - since > self.check_timeout => {
                    return Err(Obstacle::Unfit(why).into());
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

fn unfit(outage: &Outage, facts: &Facts) -> Result<Option<Unfit>, Blocked> {
    let snapshot = match facts.worker()? {
        Observation::Up(snapshot) => snapshot,
        Observation::Stopped(_) => return Ok(Some(Unfit::NotStarted)),
        Observation::Unknown(why) => return Ok(Some(Unfit::Unseen(why.clone()))),
    };
    // A server that has not been checked yet reads as up.
    let unchecked = snapshot
        .rows
        .iter()
        .find(|(_, row)| row.usable() && row.check.is_some_and(|check| check.last_passed.is_none()));
    if let Some((id, _)) = unchecked {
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
    let in_service = rows().any(|row| row.bits.effective() == Admin::Ready);
    let held = rows().any(|row| {
        row.bits.effective() != Admin::Ready
            && !(row.bits.config_disabled() && row.bits.own() == Admin::Maint)
    });
    snapshot.backends.contains_key(backend)
        && (in_service || !held)
        && !rows().any(|row| row.usable() && row.looks_passed())
}
