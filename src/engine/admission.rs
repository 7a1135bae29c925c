//! The moment at which a plan becomes a run.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::prepare::Prepared;
use crate::{
    change::Change,
    decide::intents,
    engine::{Context, Refusal},
    journal::Ledger,
    model::{Event, Observation},
    plan::guards::Objection,
};

/// Checks the claims and the guards again, now that no other change can start, and records the move.
/// Returns whether any other change is open.
pub async fn admit(cx: &Context, ledger: &Ledger, prepared: &Prepared) -> Result<bool, Refusal> {
    let Prepared { plan, draft, observations } = prepared;
    let admit = async {
        if ledger.read(|change| change.revision) != draft.revision {
            return Err(Refusal::ChangedMeanwhile(plan.change.clone()));
        }
        let others = cx.catalog.others(&cx.key(&plan.change)).await?;
        let others = if draft.adds_steps { others.all()? } else { others.open };
        let mut overrides = plan.overrides.clone();
        if !others.is_empty() {
            let again = draft.plan(cx, observations, &BTreeMap::new(), &others, plan.unreachable.clone())?;
            if !again.refusals.is_empty() {
                return Err(Objection(again.refusals).into());
            }
            overrides.extend(again.overrides.into_iter().filter(|it| !plan.overrides.contains(it)));
        }
        let overrides = overrides
            .iter()
            .map(|finding| Event::Override { guard: finding.guard, detail: finding.to_string() });
        let warnings = plan.warnings.iter().map(|text| Event::Note { node: None, text: text.clone() });
        let left = left_to_others(cx, ledger, prepared, &others).await;
        ledger.record_all(draft.opening.iter().cloned().chain(overrides).chain(warnings).chain(left));
        Ok(!others.is_empty())
    };
    ledger.exclusively(admit).await
}

/// What a restore leaves. The plan may be minutes old, and a watcher may have been at work meanwhile.
async fn left_to_others(
    cx: &Context,
    ledger: &Ledger,
    prepared: &Prepared,
    others: &[Arc<Change>],
) -> Vec<Event> {
    let suspects = prepared.draft.change.members.values().filter(|member| {
        let snapshot = prepared.observations.get(&member.node.name).and_then(Observation::snapshot);
        prepared.draft.change.is_restoring(&member.node.name)
            && snapshot.is_some_and(|it| !intents::changed_by_others(member, it, others).is_empty())
    });
    let mut left = Vec::new();
    for (node, observation) in
        cx.fleet.survey(&Vec::from_iter(suspects.map(|member| member.node.clone()))).await
    {
        let found = ledger.read(|change| {
            Some(intents::changed_by_others(change.members.get(&node)?, observation.snapshot()?, others))
        });
        left.extend(found.into_iter().flatten().map(|(hold, found)| Event::Left {
            node: node.clone(),
            hold,
            found,
        }));
    }
    left
}
