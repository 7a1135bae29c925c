//! What a change wants of one row, and what it found there.

use serde::{Deserialize, Serialize};

use crate::model::{Admin, Agent, Baseline, Intent, RowCondition, Stage, StepNo};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RowLifecycle {
    Live,
    /// On its way to the baseline; `Restored` once that is read back.
    Restoring,
    Restored,
    /// Somebody else changed it, so a restore has left it.
    Left,
    /// Let go as it was, by `release` or by an adhoc `ready`.
    Released,
}

/// One field of a row that a change has taken charge of.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Setting<T> {
    pub baseline: T,
    pub want: T,
    /// The step whose unwinding restores the field: the first that touched it.
    pub owner: StepNo,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowRecord {
    pub admin: Setting<Admin>,
    /// From the hold that switches the agent off until it is read back as on.
    pub agent: Option<Setting<Agent>>,
    pub before: RowCondition,
    pub last_step: StepNo,
    /// The step that had the row before that one, and what it wanted.
    #[serde(default)]
    pub earlier: Option<(StepNo, Admin)>,
    /// Where the row is coming from, until what is wanted has been read back.
    pub from: Option<Admin>,
    pub lifecycle: RowLifecycle,
}

impl RowRecord {
    pub(super) fn intended(stage: Stage, intent: &Intent, earlier: Option<&Self>) -> Self {
        let stage = intent.back_to.map_or(stage, Stage::Do);
        let (live, step) = (earlier.filter(|record| record.is_live()), stage.step());
        let lifecycle = match stage {
            Stage::Do(_) => RowLifecycle::Live,
            Stage::Undo(_) => RowLifecycle::Restoring,
        };
        let held = lifecycle == RowLifecycle::Live && intent.to != Admin::Ready;
        let agent = Setting {
            baseline: Agent::Enabled,
            want: if held { Agent::Disabled } else { Agent::Enabled },
            owner: live.and_then(|record| record.agent).map_or(step, |agent| agent.owner),
        };
        Self {
            admin: Setting {
                baseline: intent.before.admin,
                want: intent.to,
                owner: live.map_or(step, |record| record.admin.owner),
            },
            agent: intent.mute_agent.then_some(agent),
            before: intent.before.condition,
            last_step: step,
            earlier: live.filter(|_| intent.back_to.is_none() && lifecycle == RowLifecycle::Live).and_then(
                |record| match record.last_step == step {
                    true => record.earlier,
                    false => Some((record.last_step, record.admin.want)),
                },
            ),
            from: Some(intent.from),
            lifecycle,
        }
    }

    pub fn baseline(&self) -> Baseline {
        Baseline { admin: self.admin.baseline, condition: self.before }
    }

    pub fn is_live(&self) -> bool {
        matches!(self.lifecycle, RowLifecycle::Live | RowLifecycle::Restoring)
    }

    /// The strictest state that this change may have put the row in.
    pub fn strictest(&self) -> Admin {
        self.admin.want.max(self.from.unwrap_or(Admin::Ready))
    }

    pub fn is_held(&self) -> bool {
        self.is_live() && self.strictest() != Admin::Ready
    }

    /// On its way back into service, which takes fresh evidence of its health.
    pub fn is_returning(&self) -> bool {
        self.is_held() && self.admin.want == Admin::Ready
    }

    /// The change is letting the row go, into service or to a baseline that is not.
    pub fn is_leaving(&self) -> bool {
        self.is_returning() || self.lifecycle == RowLifecycle::Restoring
    }

    /// What is wanted has been read back.
    pub(super) fn settle(&mut self, ready_ends_it: bool) {
        self.from = None;
        self.agent.take_if(|agent| agent.want == agent.baseline);
        self.lifecycle = match self.lifecycle {
            RowLifecycle::Restoring => RowLifecycle::Restored,
            RowLifecycle::Live if ready_ends_it && self.admin.want == Admin::Ready => RowLifecycle::Released,
            same => same,
        };
    }

    /// Turns a row that was on its way back into a hold, still to be read back.
    pub(super) fn hold_again(&mut self) {
        let held = self.from.unwrap_or(self.admin.want);
        (self.admin.want, self.from, self.lifecycle) = (held, Some(held), RowLifecycle::Live);
        self.agent.iter_mut().filter(|_| held != Admin::Ready).for_each(|agent| agent.want = Agent::Disabled);
    }

    /// Its state is somebody else's now. Its agent is still ours to switch on.
    pub(super) fn leave(&mut self) {
        self.lifecycle = RowLifecycle::Left;
        self.agent.iter_mut().for_each(|agent| agent.want = agent.baseline);
    }
}
