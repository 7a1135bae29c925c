//! Where a roll has left its machines or nodes. It outlasts the roll's job, and the job that undoes it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::model::{Release, Roll, Target};

#[derive(Debug, Clone)]
pub struct Rolled {
    pub roll: Arc<Roll>,
    /// By the target's name. One that is missing has the old release.
    pub releases: BTreeMap<String, Release>,
    /// Why the batch in hand has failed its gates.
    pub failed_gate: Option<String>,
    /// The targets that have returned with too little traffic to judge them by.
    pub unjudged: BTreeSet<String>,
    /// One of its nodes was in use when its turn came, or requests have failed a batch.
    pub had_traffic: bool,
    pub is_undone: bool,
}

impl Rolled {
    pub fn new(roll: &Roll) -> Self {
        Self {
            roll: Arc::new(roll.clone()),
            releases: BTreeMap::new(),
            failed_gate: None,
            unjudged: BTreeSet::new(),
            had_traffic: false,
            is_undone: false,
        }
    }

    pub fn release_of(&self, target: &Target) -> Release {
        self.releases.get(&target.to_string()).copied().unwrap_or(Release::Old)
    }

    /// Those whose command has begun, also if it has been undone since.
    pub fn reached(&self) -> Vec<&Target> {
        self.roll.batches.iter().flatten().filter(|it| self.releases.contains_key(&it.to_string())).collect()
    }

    pub fn with(&self, release: Release) -> Vec<&Target> {
        self.roll.batches.iter().flatten().filter(|target| self.release_of(target) == release).collect()
    }
}
