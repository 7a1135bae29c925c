//! How far a roll has come.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Change;
use crate::model::{Purpose, Roll, RunEnd, Target};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RollProgress {
    pub roll: Roll,
    /// How many batches are done.
    pub done: usize,
    /// For this batch, by target. A command that has started and not ended is `Unknown`.
    pub(super) runs: BTreeMap<String, (RunEnd, Option<String>)>,
}

impl RollProgress {
    pub fn new(roll: Roll) -> Self {
        Self { roll, done: 0, runs: BTreeMap::new() }
    }

    pub fn batch(&self) -> &[Target] {
        self.roll.batches.get(self.done).map_or(&[], Vec::as_slice)
    }

    pub fn end_of(&self, target: &Target) -> Option<RunEnd> {
        self.runs.get(&target.to_string()).map(|(end, _)| *end)
    }

    /// The node's boot id when its command started.
    pub fn boot_of(&self, target: &Target) -> Option<&str> {
        self.runs.get(&target.to_string())?.1.as_deref()
    }

    /// The batch's targets whose command has yet to succeed.
    pub fn to_run(&self) -> impl Iterator<Item = &Target> {
        self.batch().iter().filter(|target| self.end_of(target) != Some(RunEnd::Succeeded))
    }
}

impl Change {
    /// A drill that has not come all the way back.
    pub fn is_drill(&self) -> bool {
        self.closed.is_none()
            && self.steps.last().is_some_and(|last| last.step.options.purpose == Some(Purpose::Drill))
    }

    /// The batch's machines are in service again, and anybody's to change. The last stays on record.
    pub(super) fn end_batch(&mut self, number: usize, of: usize) {
        self.roll.iter_mut().for_each(|progress| (progress.done, progress.runs) = (number, BTreeMap::new()));
        self.restoring = None;
        self.unwound.clear();
        self.members.values_mut().filter(|_| number < of).for_each(|member| member.rows.clear());
    }
}
