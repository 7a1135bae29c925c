//! Rows with no sessions.

use std::{collections::BTreeSet, time::Duration};

use super::{Action, Awaited, Blocked, Facts, Goal, NotIdle, Obstacle, Probe, Remark, known};
use crate::{
    decide::idle::{self, Quiet, Subject},
    model::{Observation, Period, RowId},
};

/// A sticky client's session is rarely caught open, so rows count as idle only after this long
/// without a new one.
const QUIET: Duration = Duration::from_secs(2);

/// One wait for a subject to be idle.
pub(super) struct IdleWait {
    subject: Subject,
    limit: Period,
    needed: Duration,
    began: Option<Duration>,
    quiet: Quiet,
}

pub(super) enum Waited {
    Idle,
    GoesOn(Awaited),
    RanOut(NotIdle),
}

impl IdleWait {
    pub fn new(subject: Subject, limit: Period, needed: Duration) -> Self {
        Self { subject, limit, needed, began: None, quiet: Quiet::default() }
    }

    pub fn look(&mut self, facts: &Facts) -> Result<Waited, Blocked> {
        let worker = facts.worker()?;
        let over = facts.now - *self.began.get_or_insert(facts.now) >= self.limit.0;
        let snapshot = match worker {
            Observation::Up(snapshot) => snapshot,
            Observation::Stopped(why) | Observation::Unknown(why) if over => {
                return Err(Obstacle::Unseen(why.clone()).into());
            }
            Observation::Stopped(_) | Observation::Unknown(_) => return Ok(Waited::GoesOn(Awaited::Sight)),
        };
        let usage = self.subject.usage(snapshot);
        // Old workers cost a look each, and decide nothing while the current one is busy.
        let old = (usage.open == 0 || over)
            .then(|| known(&facts.seen.old_workers, Probe::OldWorkers))
            .transpose()?;
        let on_old_workers = old.is_some_and(|old| self.subject.is_used_on(old, snapshot, self.needed));
        let disturbed = self.quiet.disturbed(usage, facts.now, self.needed).or(on_old_workers.then_some(1));
        let sessions = idle::Sessions { new: disturbed.unwrap_or(0), ..self.subject.sessions(snapshot, old) };
        Ok(match sessions {
            none if none.are_none() && disturbed.is_none() => Waited::Idle,
            sessions if over => Waited::RanOut(NotIdle { limit: self.limit, sessions }),
            sessions => Waited::GoesOn(Awaited::Idleness(sessions)),
        })
    }
}

enum Phase {
    Waiting,
    Cutting,
    AfterCut,
    Over,
}

pub struct Drained {
    rows: BTreeSet<RowId>,
    cut: bool,
    /// Whether sessions that remain fail the goal, or are only told of.
    required: bool,
    wait: IdleWait,
    phase: Phase,
}

impl Drained {
    pub fn new(rows: BTreeSet<RowId>, limit: Period, cut: bool, required: bool) -> Self {
        let wait = IdleWait::new(Subject::Rows(rows.clone()), limit, QUIET.min(limit.0 / 2));
        Self { rows, cut, required, wait, phase: Phase::Waiting }
    }
}

impl Goal for Drained {
    const ONLY_ABOUT_ITS_ROWS: bool = true;

    fn next(&mut self, facts: &Facts) -> Result<Action, Blocked> {
        let cut_already = match self.phase {
            Phase::Over => return Ok(Action::Done),
            Phase::Cutting => {
                let rows = facts.running()?.map(|snapshot| idle::with_trackers(&self.rows, snapshot));
                // Cutting ends what is open; it does not stop sticky clients from coming back to a DRAIN.
                self.wait =
                    IdleWait::new(Subject::Rows(self.rows.clone()), Period::secs(3), Duration::from_secs(1));
                self.phase = Phase::AfterCut;
                return Ok(Action::CutSessions(rows.unwrap_or_default()));
            }
            Phase::Waiting => false,
            Phase::AfterCut => true,
        };
        match self.wait.look(facts)? {
            Waited::Idle => Ok(Action::Done),
            Waited::GoesOn(awaited) => Ok(Action::Wait(awaited)),
            Waited::RanOut(busy) if self.cut && !cut_already => {
                self.phase = Phase::Cutting;
                Ok(Action::Note(Remark::Cutting(busy)))
            }
            Waited::RanOut(busy) if self.required && cut_already => Err(Obstacle::BusyAfterCut(busy).into()),
            Waited::RanOut(busy) if self.required => Err(Obstacle::NotIdle(busy).into()),
            Waited::RanOut(busy) => {
                self.phase = Phase::Over;
                Ok(Action::Note(Remark::NotIdle(busy)))
            }
        }
    }
}
