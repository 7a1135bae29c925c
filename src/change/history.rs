//! What a journal's next volume has to carry over, and what is only history.

use std::collections::BTreeSet;

use super::{Change, Hold, StepProgress, hold::Lifecycle};
use crate::model::{StepKind, StepNo};

impl Change {
    /// The steps that the nodes' records name.
    fn named_steps(&self) -> BTreeSet<StepNo> {
        let holds =
            self.members.values().flat_map(|it| it.holds.all().map(Hold::standing).chain(it.standings()));
        holds
            .flat_map(|hold| {
                [hold.owner, hold.last_step].into_iter().chain(hold.earlier.map(|(step, _)| step))
            })
            .chain(self.to_reapply.iter().copied())
            .chain(self.members.values().flat_map(|member| member.owed()))
            .collect()
    }

    /// Whether it is safe to fold on from a change that was read from a journal.
    pub fn is_whole(&self) -> bool {
        let enrolled = |it: &StepProgress| {
            it.ended || it.pending.iter().chain(&it.reached).all(|node| self.members.contains_key(node))
        };
        self.steps.is_sorted_by(|a, b| a.step.number < b.step.number && a.ended >= b.ended)
            && self.steps.iter().all(enrolled)
            && self.runbook.as_ref().is_none_or(|it| it.done < it.runbook.steps.len())
            && self.named_steps().into_iter().all(|step| self.has_step(step))
    }

    /// The same wishes for every node and row, without the steps and rows that adhoc is done with.
    pub fn without_history(mut self) -> Self {
        let adhoc = self.id.is_adhoc();
        let deciding: BTreeSet<_> =
            (self.members.values().flat_map(|it| it.holds.all().map(Hold::standing).chain(it.standings())))
                .filter(Hold::is_live)
                .flat_map(|hold| [hold.owner, hold.last_step])
                .collect();
        let holding = |it: &&StepProgress| {
            it.step.kind == StepKind::Shutdown || !it.pending.is_empty() || deciding.contains(&it.step.number)
        };
        let holding: Vec<_> = self.live_steps().filter(holding).map(|it| it.step.clone()).collect();
        // A row that a `ready` let go is remembered while an earlier step would take it for a new one.
        for member in self.members.values_mut().filter(|_| adhoc) {
            member.holds.retain(|id, hold| {
                hold.lifecycle != Lifecycle::Released
                    || holding.iter().any(|step| step.rows.matches(id, hold.before.address))
            });
        }
        let mut kept = self.named_steps();
        kept.extend(holding.iter().map(|step| step.number).chain([self.last_step()]));
        let last_with =
            |has: fn(&StepProgress) -> bool| self.steps.iter().rfind(|it| has(it)).map(|it| it.step.number);
        kept.extend(
            last_with(|it| it.step.expires.is_some())
                .into_iter()
                .chain(last_with(|it| !it.step.reason.is_empty())),
        );
        self.steps.retain(|it| kept.contains(&it.step.number) || !(adhoc || it.ended));
        self
    }
}
