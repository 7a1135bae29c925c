//! Rows that have come to match a step since its wave, and slots that no longer do.

use super::rows::{claim, guard, propose};
use crate::{
    change::{RowLifecycle, RowRecord, claims::Against},
    decide::{goal::ConfigPaused, intents, weights},
    engine::{
        Failure,
        failure::Undone,
        reconciler::{Freshness, NodeReconciler},
    },
    model::{Event, RowId, Snapshot, Stage, text},
    plan::Proposal,
};

/// Holds one step's new rows. Returns whether there were any.
pub async fn adopt_new_rows(reconciler: &NodeReconciler, snapshot: &Snapshot) -> Result<bool, Failure> {
    let (session, node) = (&reconciler.session, reconciler.name());
    let found = session.ledger.read(|change| {
        let unheld = intents::new_rows(change, node, snapshot)
            .into_iter()
            .map(|(step, rows)| (step, rows, Vec::new()));
        let unweighed = weights::new_rows(change, node, snapshot)
            .into_iter()
            .map(|(step, rows)| (step, Vec::new(), rows));
        unheld.chain(unweighed).find(|(step, ..)| session.drives(*step))
    });
    let Some((step, intents, weighings)) = found else { return Ok(false) };
    let options = session.ledger.read(|change| change.step(step).step.options.clone());
    let names =
        Vec::from_iter(intents.iter().map(|it| &it.row).chain(weighings.iter().map(|it| &it.row)).cloned());
    let proposal =
        Proposal { intents, weighings, ..propose(reconciler, Stage::Do(step), &options, snapshot) };
    let held = async {
        guard(reconciler, &proposal, &options)?;
        claim(reconciler, proposal, &options, Some(Against::Claims)).await
    };
    held.await.map_err(|cause| cause.leaves(Undone::NewRows(names.clone())))?;
    session.note(node, format!("holding new rows under step {step}: {}", text::some_of(names, 4)));
    reconciler.converge(Freshness::Recent).await?;
    if options.pause_config && reconciler.member(|member| member.config_paused.is_none()) {
        reconciler.pursue(step, ConfigPaused::default()).await?;
    }
    Ok(true)
}

/// Lets go of slots that a held machine has left. Returns whether that has begun or ended for any.
pub fn release_vacated(reconciler: &NodeReconciler, snapshot: &Snapshot) -> bool {
    let (session, node) = (&reconciler.session, reconciler.name());
    let (mut leaving, back) = session.ledger.read(|change| {
        let is_back = |(_, record): &(&RowId, &RowRecord)| {
            let progress = change.step(record.last_step);
            record.lifecycle == RowLifecycle::Restored && !progress.retired && progress.includes(node)
        };
        (
            intents::vacated(change, node, snapshot),
            Vec::from_iter(change.members[node].rows.iter().filter(is_back).map(|(id, _)| id.clone())),
        )
    });
    leaving.retain(|(step, _)| session.drives(*step));
    let acted = !leaving.is_empty() || !back.is_empty();
    leaving
        .into_iter()
        .for_each(|(step, intent)| reconciler.intend(Stage::Undo(step), snapshot, vec![intent]));
    if !back.is_empty() {
        session.ledger.record(Event::Vacated { node: node.clone(), rows: back });
    }
    acted
}
