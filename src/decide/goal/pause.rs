//! Config management paused, and resumed. Changes share a pause, and the last to be restored ends it.

use super::{Action, Blocked, Facts, Goal, Obstacle, Probe, known};
use crate::model::{Hook, Milestone};

fn shared(facts: &Facts, probe: Probe) -> Result<bool, Blocked> {
    let mut others = known(&facts.seen.others, probe)?
        .iter()
        .filter_map(|other| other.members.get(&facts.member.node.name));
    Ok(others.any(|member| member.config_paused.is_some()))
}

/// Another change's resume may cross a pause, and its pause a resume. So a hook's failure is believed only the second time.
const TRIES: u8 = 2;

/// Whether it is known not to be as a hook should have left it.
fn differs(facts: &Facts, is_paused: bool) -> Result<bool, Blocked> {
    Ok(facts.hooks.has(Hook::ConfigIsPaused)
        && *known(&facts.seen.config_is_paused, Probe::ConfigIsPaused)? != is_paused)
}

#[derive(Default)]
pub struct ConfigPaused {
    finished: bool,
    tries: u8,
}

impl Goal for ConfigPaused {
    fn next(&mut self, facts: &Facts) -> Result<Action, Blocked> {
        let hooks = facts.hooks;
        if self.finished || !hooks.has(Hook::PauseConfig) {
            return Ok(Action::Done);
        }
        // Once it is recorded as ours, finding it paused only means that our pause worked.
        if facts.member.config_paused.is_some() {
            if self.tries > 0 && !differs(facts, true)? {
                return Ok(Action::Done);
            }
            if self.tries == TRIES {
                return Err(Obstacle::NotPaused.into());
            }
            self.tries += 1;
            return Ok(Action::Run(Hook::PauseConfig));
        }
        // The others are asked first: one that resumes meanwhile must not pass for a stranger.
        self.finished = !shared(facts, Probe::OtherChanges)?
            && hooks.has(Hook::ConfigIsPaused)
            && *known(&facts.seen.config_is_paused, Probe::ConfigIsPaused)?;
        Ok(Action::Record(if self.finished {
            Milestone::ConfigFoundPaused
        } else {
            Milestone::PausingConfig
        }))
    }
}

#[derive(Default)]
pub struct ConfigResumed {
    /// The last hook that was run is the one that resumes.
    resumed: bool,
    failures: u8,
    has_paused: bool,
}

impl Goal for ConfigResumed {
    fn next(&mut self, facts: &Facts) -> Result<Action, Blocked> {
        if facts.member.config_paused.is_none() {
            return Ok(Action::Done);
        }
        facts.require(Hook::ResumeConfig)?;
        let is_still_paused = self.resumed && differs(facts, false)?;
        // A run that was killed may have resumed it under another change.
        let has_lapsed = !self.resumed && !self.has_paused && differs(facts, true)?;
        // Exclusively, or two restores would each leave the pause to the other.
        let action = match (shared(facts, Probe::OtherChangesExclusively)?, self.resumed) {
            (true, false) if has_lapsed => {
                self.has_paused = true;
                return Ok(Action::Run(Hook::PauseConfig));
            }
            (true, false) => return Ok(Action::Record(Milestone::ConfigLeftPaused)),
            (false, true) if is_still_paused => {
                self.failures += 1;
                return match self.failures {
                    TRIES => Err(Obstacle::StillPaused.into()),
                    _ => Ok(Action::Run(Hook::ResumeConfig)),
                };
            }
            (false, true) => return Ok(Action::Record(Milestone::ConfigResumed)),
            (false, false) => Action::Run(Hook::ResumeConfig),
            // Another change has joined the pause while it was being ended.
            (true, true) => Action::Run(Hook::PauseConfig),
        };
        self.resumed = !self.resumed;
        Ok(action)
    }
}
