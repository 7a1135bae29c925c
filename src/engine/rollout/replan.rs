//! Plans what is left after a round: nodes that have joined the inventory, rows that a watcher
//! adopted after the plan was made, and nodes that turned out to need a wave.

use std::collections::BTreeMap;

use super::Rollout;
use crate::{
    engine::{pace::Halt, prepare},
    model::{Event, Options, Stage},
    plan::{self, Inputs, Plan, guards::Objection},
};

impl Rollout<'_> {
    pub(super) fn options_of(&self, stage: Stage) -> Options {
        let planned = &self.plan.stages;
        let given = self.draft.given.iter().find(|(step, _)| *step == stage.step()).map(|(_, it)| it);
        match planned.iter().find(|it| it.stage == stage).map(|it| &it.options).or(given) {
            Some(options) => options.clone(),
            None => self
                .ledger()
                .read(|change| prepare::options_beside(change, stage, planned.last().map(|it| &it.options))),
        }
    }

    /// `None` if nothing is left but nodes that have failed.
    pub(super) async fn replan(&self) -> Result<Option<Plan>, Halt> {
        let (cx, ledger, scope) = (self.cx(), self.ledger(), &self.draft.scope);
        cx.refresh_inventory(false).await;
        self.reconcilers.follow_inventory(scope, true).await;
        let change = ledger.read(Clone::clone);
        let stages: Vec<_> = prepare::stages_left(&change, scope)
            .into_iter()
            .map(|stage| (stage, self.options_of(stage)))
            .collect();
        let left = || stages.iter().flat_map(|(stage, _)| plan::nodes_of(&change, *stage));
        let nodes: Vec<_> = left().filter(|node| !self.has_failed(&node.name)).cloned().collect();
        if nodes.is_empty() {
            return Ok(None);
        }
        let shutdowns = stages.iter().filter(|(stage, _)| plan::is_shutdown(&change, *stage));
        let observations = cx
            .fleet
            .survey(&cx.with_peers(nodes, shutdowns.flat_map(|(stage, _)| plan::nodes_of(&change, *stage))))
            .await;
        let others = self.session.others().await.map_err(Halt::because)?;
        self.has_rivals.set(!others.is_empty());

        let mut unreachable = BTreeMap::new();
        for name in left().map(|node| &node.name) {
            let why = match self.failed.borrow().get(name) {
                Some((_, failure)) => Some(failure.to_string()),
                None => prepare::obstacle(&change, &stages, name, &observations[name], Ok(Vec::new())),
            };
            unreachable.extend(why.map(|why| (name.clone(), why)));
        }
        let (inventory, holds_everything) = (cx.inventory(), self.draft.only.is_none());
        let inputs = Inputs {
            site: inventory.site(),
            change: &change,
            others: &others,
            observations: &observations,
            configs: &BTreeMap::new(),
            unreachable,
            holds_everything,
        };
        let plan = Plan::new(inputs, stages).map_err(Halt::because)?;
        if !plan.refusals.is_empty() {
            return Err(Halt::because(Objection(plan.refusals)));
        }
        ledger.record_all(
            plan.overrides
                .iter()
                .map(|finding| Event::Override { guard: finding.guard, detail: finding.to_string() }),
        );
        Ok(Some(plan))
    }
}
