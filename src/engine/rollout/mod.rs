//! Carries out a confirmed plan: takes the change, records the step, rolls the waves, and judges
//! the result by reading every node once more.

mod judge;
mod progress;
mod wave_checks;

use std::sync::Arc;

use progress::Rollout;
use tokio::time::Instant;

use super::{
    Context, Prepared, Refusal,
    pace::Pacer,
    prepare::{self, is_shutdown},
    session::ChangeSession,
};
use crate::{
    decide::intents,
    journal::Ledger,
    model::{Closure, Event, HolderRole, Node, Observation, Outcome, Record, Summary},
    plan::{self, StagePlan, guards::Findings},
    view::Activity,
};

pub async fn execute(cx: &Arc<Context>, prepared: Prepared) -> Result<Summary, Refusal> {
    let started = Instant::now();
    let Prepared { plan, change, .. } = &prepared;
    let ledger = cx
        .open_ledger(&change.id, HolderRole::Rollout)
        .await
        .map_err(|error| prepare::busy(change, error))?;
    if let Err(refusal) = ledger.exclusively(admit(cx, &ledger, &prepared)).await {
        let _ = ledger.close().await;
        return Err(refusal);
    }
    cx.sink.board(|board| {
        let title = |stage: &StagePlan| format!("{}: {}", stage.stage, stage.title);
        board.run.title = plan.stages.first().map(title).unwrap_or_default();
        board.run.wave = Some((0, plan.wave_count()));
        board.changes.insert(change.id.clone(), change.expires());
        board.nodes.retain(|name, _| change.members.contains_key(name));
        let selected = plan
            .stages
            .iter()
            .flat_map(|stage| stage.idle.iter().chain(stage.waves.iter().flat_map(|wave| &wave.nodes)));
        selected.for_each(|name| board.view(&change.members[name].node).activity = Activity::Waiting);
    });
    let mut tenure = ChangeSession::begin(
        cx,
        ledger,
        HolderRole::Rollout,
        prepared.only,
        plan.stages.first().map(|stage| &stage.options),
    );
    prepared.nodes.iter().for_each(|node| tenure.keep(node));
    let duty = tenure.duty.clone();

    let rollout = Rollout::new(&tenure, &prepared);
    let pacer = Pacer { work: &rollout, steering: &cx.steering, stop: &duty.halt, sink: &cx.sink };
    let halt_if_broken = async {
        duty.ledger.broken().await;
        duty.halt.cancel();
        std::future::pending().await
    };
    let rolled =
        tokio::select! { rolled = pacer.roll(&plan.stages) => rolled, never = halt_if_broken => never };
    let mut summary = rollout.judge(&prepared, rolled).await;
    summary.elapsed_ms = started.elapsed().as_millis() as u64;
    tenure.dismiss().await;
    let restored = duty.ledger.read(|change| change.restoring.is_some() && plan::stages(change).is_empty());
    if restored {
        duty.ledger.record(Event::Closed { how: Closure::Restored, operator: cx.operator.clone() });
    }
    duty.ledger.record(Event::Ended(summary.clone()));
    if let Err(error) = tenure.end().await {
        (summary.outcome, summary.stopped_by) = (Outcome::Incomplete, Some(error.to_string()));
        cx.sink
            .publish(Some(&change.id), Record { at: cx.clock.now(), event: Event::Ended(summary.clone()) });
    }
    cx.sink.board(|board| board.run.wave = None);
    Ok(summary)
}

/// Checks the claims again, now that no other change can start, and records ours.
async fn admit(cx: &Context, ledger: &Ledger, prepared: &Prepared) -> Result<(), Refusal> {
    let Prepared { plan, change, observations, .. } = prepared;
    if ledger.read(|change| change.revision) != prepared.revision {
        return Err(Refusal::Held(format!(
            "another run changed {} after this plan was made; run the command again",
            change.id
        )));
    }
    let others = cx.catalog.others(&cx.key(&change.id)).await.and_then(|others| others.all())?;
    prepare::no_conflict(&others, change, plan.stages.iter().map(|stage| stage.stage), observations)?;
    for stage in plan.stages.iter().filter(|stage| is_shutdown(change, stage.stage)) {
        let mut findings = Findings::default();
        let changes: Vec<_> = others.iter().map(AsRef::as_ref).chain([change]).collect();
        findings.check_shutdown(
            &cx.inventory(),
            &plan::nodes_of(change, stage.stage),
            &changes,
            observations,
        );
        findings.verdict(&stage.options.allow).map_err(Refusal::Impossible)?;
    }
    let overrides = plan
        .overrides
        .iter()
        .map(|finding| Event::Override { guard: finding.guard, detail: finding.to_string() });
    let warnings = plan.warnings.iter().map(|text| Event::Note { node: None, text: text.clone() });
    let mut left = Vec::new();
    if change.restoring.is_some() {
        // The plan may be minutes old, and a watcher may have been at work meanwhile.
        let suspect = |node: &&Node| {
            let snapshot = observations.get(&node.name).and_then(Observation::snapshot);
            snapshot.is_some_and(|it| !intents::changed_by_others(&change.members[&node.name], it).is_empty())
        };
        for (node, observation) in
            cx.fleet.survey(&Vec::from_iter(prepared.nodes.iter().filter(suspect).cloned())).await
        {
            let found = ledger.read(|change| {
                Some(intents::changed_by_others(change.members.get(&node)?, observation.snapshot()?))
            });
            left.extend(found.into_iter().flatten().map(|(row, found)| (node.clone(), row, found)));
        }
    }
    ledger.record_all(prepared.opening.clone().into_iter().chain(overrides).chain(warnings));
    ledger.record_all(left.into_iter().map(|(node, row, found)| Event::Left { node, row, found }));
    Ok(())
}
