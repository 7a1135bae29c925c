//! What a change wants of one node's map and ACL entries.

use std::collections::{BTreeMap, BTreeSet};

use super::{Change, Hold, Lifecycle};
use crate::model::{Action, EntryCondition, EntryId, EntryIntent, NodeName, Stage, StepNo, Values};

pub type EntryHold = Hold<Values, EntryCondition>;

#[derive(Debug, Clone, Default)]
pub struct Entries(pub BTreeMap<EntryId, EntryHold>);

impl Entries {
    pub fn live(&self) -> impl Iterator<Item = (&EntryId, &EntryHold)> + Clone {
        self.0.iter().filter(|(_, hold)| hold.is_live())
    }

    pub fn may_have_pins(&self) -> bool {
        self.0.values().any(|hold| hold.before.pinned)
    }

    pub(super) fn intend(&mut self, stage: Stage, intent: &EntryIntent) {
        let lets_go = matches!(stage, Stage::Undo(_)) && intent.back_to.is_none();
        let hold = Hold::following(stage, intent, self.0.get(&intent.row).filter(|it| it.is_live()), lets_go);
        self.0.insert(intent.row.clone(), hold);
    }

    pub(super) fn edit(&mut self, id: &EntryId, edit: impl FnOnce(&mut EntryHold)) {
        self.0.get_mut(id).map(edit);
    }

    pub(super) fn rebase(&mut self, id: &EntryId, baseline: &Values, before: &EntryCondition) {
        self.edit(id, |hold| {
            (hold.baseline, hold.before) = (baseline.clone(), before.clone());
            if hold.lifecycle == Lifecycle::Restoring {
                hold.want = baseline.clone();
            }
        })
    }

    pub(super) fn release(&mut self) {
        self.0.values_mut().filter(|it| it.is_live()).for_each(|hold| hold.lifecycle = Lifecycle::Released);
    }
}

impl Change {
    /// All that have to be read to plan, repair or judge it.
    pub fn entries(&self) -> BTreeSet<EntryId> {
        let to_come =
            self.runbook().into_iter().flat_map(|it| &it.runbook.steps).filter_map(|it| match &it.action {
                Action::Hold { ask, .. } => ask.entry.as_ref(),
                _ => None,
            });
        let asked = self.live_steps().filter_map(|it| it.step.entry.as_ref()).chain(to_come).map(|it| &it.id);
        asked.chain(self.members.values().flat_map(|it| it.entries.0.keys())).cloned().collect()
    }

    /// The last live step that names the entry on the node.
    pub fn entry_decider(&self, node: &NodeName, id: &EntryId) -> Option<StepNo> {
        let mut steps = self.live_steps().filter(|it| it.includes(node));
        steps.rfind(|it| it.step.entry.as_ref().is_some_and(|ask| ask.id.may_be(id))).map(|it| it.step.number)
    }

    /// Whether the change holds the entry, or is on its way to.
    pub fn claims_entry(&self, node: &NodeName, id: &EntryId) -> bool {
        self.members.get(node).is_some_and(|it| it.entries.live().any(|(held, _)| held == id))
            || self.entry_decider(node, id).is_some_and(|step| self.step(step).pending.contains(node))
    }
}
