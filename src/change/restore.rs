//! What a restore, of all of a change or of a part, has left to do.

use std::collections::BTreeSet;

use super::{Change, Member, RowLifecycle, RowRecord, WeightRecord};
use crate::model::{NodeName, Options, Part, Purpose, StepNo};

impl Change {
    /// Those of the restore that is under way, if one is.
    pub fn restore_options(&self) -> Option<&Options> {
        self.part.as_ref().map(|(_, options)| options).or(self.restoring.as_ref())
    }

    /// Whether everything that the change has on the node is to be undone now.
    pub fn is_restoring(&self, node: &NodeName) -> bool {
        match &self.part {
            Some((Part::Nodes(nodes), _)) => nodes.contains(node),
            Some((Part::Steps(_), _)) => false,
            None => self.restoring.is_some(),
        }
    }

    /// Whether the step is being undone by itself.
    pub fn is_turning_back(&self, step: StepNo) -> bool {
        matches!(&self.part, Some((Part::Steps(steps), _)) if steps.contains(&step))
    }

    /// The step whose undoing moves the row in the restore that is under way.
    pub fn undone_with(&self, node: &NodeName, record: &RowRecord) -> Option<StepNo> {
        if self.is_restoring(node) {
            return record.is_live().then_some(record.admin.owner);
        }
        let still_moved = record.is_live() || record.lifecycle == RowLifecycle::Released;
        Some(record.last_step).filter(|step| still_moved && self.is_turning_back(*step))
    }

    /// The same for a weight.
    pub fn unweighed_with(&self, node: &NodeName, record: &WeightRecord) -> Option<StepNo> {
        let alone = Some(record.last_step).filter(|step| self.is_turning_back(*step));
        if self.is_restoring(node) { Some(record.weight.owner) } else { alone }.filter(|_| record.is_live())
    }

    /// The steps that the restore under way has yet to unwind on the node.
    pub fn owed_now(&self, member: &Member) -> BTreeSet<StepNo> {
        let node = &member.node.name;
        let whole = member
            .config_paused
            .into_iter()
            .chain(member.outage.as_ref().map(|outage| outage.step))
            .chain(member.ramps.values().map(|ramp| ramp.step));
        let weights = member.weights.values().filter_map(|record| self.unweighed_with(node, record));
        let rows = member.rows.values().filter_map(|record| self.undone_with(node, record));
        rows.chain(weights)
            .chain(whole.filter(|step| self.is_restoring(node) || self.is_turning_back(*step)))
            .collect()
    }

    /// Whether a restore of the whole change would have nothing to do, and no step has either.
    pub fn is_spent(&self) -> bool {
        self.members.values().all(|member| member.owed().is_empty())
            && self.live_steps().all(|it| it.pending.is_empty())
    }

    pub(super) fn begin_restore(&mut self, options: &Options, part: Option<&Part>) {
        self.roll.take_if(|_| options.purpose != Some(Purpose::Roll));
        if !matches!(part, Some(Part::Steps(_))) {
            let records = self
                .members
                .values()
                .flat_map(|member| member.rows.values())
                .filter(|record| record.is_live());
            let live = self.live_steps().filter(|it| !it.turned_back).map(|it| it.step.number);
            let unwound: Vec<_> = records
                .map(|record| record.last_step)
                .chain(live)
                .chain(self.members.values().flat_map(Member::owed))
                .collect();
            self.unwound.extend(unwound);
        }
        let Some(part) = part else {
            if self.restoring.is_none() {
                self.overtake();
            }
            (self.restoring, self.part) = (Some(options.clone()), None);
            return;
        };
        if self.part.replace((part.clone(), options.clone())).is_none_or(|(before, _)| before != *part) {
            self.revision += 1;
            self.load_before.clear();
        }
        for progress in self.steps.iter_mut().filter(|progress| !progress.retired) {
            let leaving: Vec<_> = match part {
                Part::Nodes(nodes) => nodes.iter().cloned().collect(),
                Part::Steps(steps) if steps.contains(&progress.step.number) => {
                    progress.turned_back = true;
                    progress.pending.union(&progress.reached).cloned().collect()
                }
                Part::Steps(_) => Vec::new(),
            };
            leaving.iter().for_each(|node| progress.forget(node));
        }
    }
}
