//! The moment at which a plan becomes a run.

use std::sync::Arc;

use crate::{
    change::Change,
    decide::intents,
    engine::{Context, Prepared, Refusal, prepare},
    journal::Ledger,
    model::{Event, Observation},
    plan::{self, guards::Findings},
};

/// Checks the claims again, now that no other change can start, and records ours. Returns the
/// other open changes.
pub async fn admit(cx: &Context, ledger: &Ledger, prepared: &Prepared) -> Result<Vec<Arc<Change>>, Refusal> {
    let Prepared { plan, change, observations, .. } = prepared;
    if ledger.read(|change| change.revision) != prepared.revision {
        return Err(Refusal::Overtaken(change.id.clone()));
    }
    let others = cx.catalog.others(&cx.key(&change.id)).await?;
    let others = if prepared.adds_steps { others.all()? } else { others.open };
    prepare::no_conflict(&others, change, plan.stages.iter().map(|stage| stage.stage), observations)?;
    for stage in plan.stages.iter().filter(|stage| plan::is_shutdown(change, stage.stage)) {
        let mut findings = Findings::default();
        let changes: Vec<_> = others.iter().map(AsRef::as_ref).chain([change]).collect();
        findings.check_shutdown(
            cx.inventory().site(),
            &plan::nodes_of(change, stage.stage),
            &changes,
            observations,
        );
        findings.unless_allowed(&stage.options.allow)?;
    }
    let overrides = plan
        .overrides
        .iter()
        .map(|finding| Event::Override { guard: finding.guard, detail: finding.to_string() });
    let warnings = plan.warnings.iter().map(|text| Event::Note { node: None, text: text.clone() });
    let left = left_to_others(cx, ledger, prepared).await;
    ledger.record_all(prepared.opening.iter().cloned().chain(overrides).chain(warnings).chain(left));
    Ok(others)
}

/// The rows that a restore leaves. The plan may be minutes old, and a watcher may have been at work meanwhile.
async fn left_to_others(cx: &Context, ledger: &Ledger, prepared: &Prepared) -> Vec<Event> {
    let suspects = prepared.change.members.values().filter(|member| {
        let snapshot = prepared.observations.get(&member.node.name).and_then(Observation::snapshot);
        prepared.change.is_restoring(&member.node.name)
            && snapshot.is_some_and(|it| !intents::changed_by_others(member, it).is_empty())
    });
    let mut left = Vec::new();
    for (node, observation) in
        cx.fleet.survey(&Vec::from_iter(suspects.map(|member| member.node.clone()))).await
    {
        let found = ledger.read(|change| {
            Some(intents::changed_by_others(change.members.get(&node)?, observation.snapshot()?))
        });
        left.extend(found.into_iter().flatten().map(|(row, found)| Event::Left {
            node: node.clone(),
            row,
            found,
        }));
    }
    left
}
