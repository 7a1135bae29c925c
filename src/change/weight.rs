//! What a change wants of a row's weight.

use serde::{Deserialize, Serialize};

use super::{RowLifecycle, record::Setting};
use crate::model::{RampPoint, Stage, StepNo, Weighing};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct WeightRecord {
    pub weight: Setting<u32>,
    /// The config's weight when the baseline was read.
    pub configured: u32,
    pub last_step: StepNo,
    /// The step that had the weight before that one, and what it wanted.
    pub earlier: Option<(StepNo, u32)>,
    pub read_back: bool,
    pub lifecycle: RowLifecycle,
}

/// A weight that stands in for the row's own while it returns.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RampRecord {
    pub step: StepNo,
    pub point: RampPoint,
    pub read_back: bool,
}

impl WeightRecord {
    pub(super) fn intended(stage: Stage, weighing: &Weighing, earlier: Option<&Self>) -> Self {
        let (stage, live) =
            (weighing.back_to.map_or(stage, Stage::Do), earlier.filter(|record| record.is_live()));
        let (step, forward) = (stage.step(), matches!(stage, Stage::Do(_)));
        let before = |record: &Self| {
            if record.last_step == step {
                record.earlier
            } else {
                Some((record.last_step, record.weight.want))
            }
        };
        Self {
            weight: Setting {
                baseline: weighing.baseline,
                want: weighing.to,
                owner: live.map_or(step, |record| record.weight.owner),
            },
            configured: weighing.configured,
            last_step: step,
            earlier: live.filter(|_| forward && weighing.back_to.is_none()).and_then(before),
            read_back: false,
            lifecycle: if forward { RowLifecycle::Live } else { RowLifecycle::Restoring },
        }
    }

    pub fn is_live(&self) -> bool {
        matches!(self.lifecycle, RowLifecycle::Live | RowLifecycle::Restoring)
    }

    /// A baseline that was the config's follows the config.
    pub fn target(&self, configured_now: u32) -> u32 {
        let to_baseline = matches!(self.lifecycle, RowLifecycle::Restoring | RowLifecycle::Restored);
        if to_baseline && self.weight.baseline == self.configured { configured_now } else { self.weight.want }
    }
}
