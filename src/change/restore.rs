//! What a restore, of all of a change or of a part, has left to do.

use std::collections::BTreeSet;

use super::{Change, Hold, Member, hold::Lifecycle};
use crate::model::{Field, NodeName, Options, Part, StepNo};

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

    /// The step whose undoing moves the field in the restore that is under way.
    pub fn undone_with<V: Clone, C: Clone>(&self, node: &NodeName, hold: &Hold<V, C>) -> Option<StepNo> {
        if self.is_restoring(node) {
            return hold.is_live().then_some(hold.owner);
        }
        let still_moved = hold.is_live() || hold.lifecycle == Lifecycle::Released;
        Some(hold.last_step).filter(|step| still_moved && self.is_turning_back(*step))
    }

    /// The steps that the restore under way has yet to undo on the node.
    pub fn owed_now(&self, member: &Member) -> BTreeSet<StepNo> {
        let node = &member.node.name;
        let whole = member
            .config_paused
            .into_iter()
            .chain(member.outage.as_ref().map(|outage| outage.step))
            .chain(member.holds.of(Field::Ramp).values().map(|ramp| ramp.owner));
        member
            .standings()
            .filter_map(|hold| self.undone_with(node, &hold))
            .chain(whole.filter(|step| self.is_restoring(node) || self.is_turning_back(*step)))
            .collect()
    }

    /// Whether a restore of the whole change would have nothing to do, and no step has either.
    pub fn is_spent(&self) -> bool {
        self.members.values().all(|member| member.owed().is_empty())
            && self.live_steps().all(|it| it.pending.is_empty())
    }

    pub(super) fn begin_restore(&mut self, options: &Options, part: Option<&Part>) {
        if !matches!(part, Some(Part::Steps(_))) {
            let holds = self.members.values().flat_map(Member::standings).filter(Hold::is_live);
            let live = self.live_steps().filter(|it| !it.turned_back).map(|it| it.step.number);
            let undone: Vec<_> = holds
                .map(|hold| hold.last_step)
                .chain(live)
                .chain(self.members.values().flat_map(Member::owed))
                .collect();
            self.to_reapply.extend(undone);
        }
        let Some(part) = part else {
            if self.restoring.is_none() {
                self.end_steps();
            }
            (self.restoring, self.part) = (Some(options.clone()), None);
            return;
        };
        if self.part.replace((part.clone(), options.clone())).is_none_or(|(before, _)| before != *part) {
            self.revision += 1;
            self.load_before.clear();
        }
        for progress in self.steps.iter_mut().filter(|progress| !progress.ended) {
            let leaving: Vec<_> = match part {
                Part::Nodes(nodes) => nodes.iter().cloned().collect(),
                Part::Steps(steps) if steps.contains(&progress.step.number) => {
                    progress.turned_back = true;
                    progress.pending.union(&progress.reached).cloned().collect()
                }
                Part::Steps(_) => Vec::new(),
            };
            let place = |name: &NodeName| {
                self.members.get(name).map(|it| (it.node.zone.clone(), it.node.role.clone()))
            };
            let left =
                Vec::from_iter(leaving.iter().filter(|node| progress.includes(node)).filter_map(place));
            leaving.iter().for_each(|node| progress.forget(node));
            let held = BTreeSet::from_iter(progress.pending.union(&progress.reached).filter_map(place));
            progress.restored_in.extend(left.into_iter().filter(|it| !held.contains(it)));
        }
    }
}
