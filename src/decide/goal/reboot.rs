//! A node that will serve no held row when it boots.

use super::{Action, Blocked, Facts, Goal, Obstacle, Probe, known};
use crate::{
    decide::reboot::Exposed,
    model::{Hook, Milestone},
};

pub struct SafeToReboot {
    may_leak: bool,
    finished: bool,
}

impl SafeToReboot {
    pub fn new(may_leak: bool) -> Self {
        Self { may_leak, finished: false }
    }
}

impl Goal for SafeToReboot {
    fn next(&mut self, facts: &Facts) -> Result<Action, Blocked> {
        let Some(outage) = facts.member.outage.as_ref().filter(|_| !self.finished) else {
            return Ok(Action::Done);
        };
        if outage.disabled_at_boot {
            self.finished = true;
            return Ok(Action::Run(Hook::DisableAtBoot));
        }
        let config = known(&facts.seen.config, Probe::Config)?.as_deref();
        match Exposed::of(&facts.in_every_change()?, &outage.runtime, config) {
            Some(rows) if !Exposed::is_covered_by(facts.hooks) && !self.may_leak => {
                Err(Obstacle::WouldLeak(rows).into())
            }
            Some(_) if facts.hooks.has(Hook::DisableAtBoot) => Ok(Action::Record(Milestone::DisablingAtBoot)),
            _ => Ok(Action::Done),
        }
    }
}
