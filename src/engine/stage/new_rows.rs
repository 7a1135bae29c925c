//! Rows that have come to match a step since its wave, and slots that no longer do.

use super::claim::{claim, guard, propose};
use crate::{
    change::{Hold, Lifecycle, claims::Against},
    decide::{goal::ConfigPaused, intents},
    engine::{
        Failure,
        failure::Undone,
        reconciler::{Freshness, NodeReconciler},
    },
    model::{Event, HoldId, RowId, Snapshot, Stage, text},
    plan::Proposal,
};

/// Holds one step's new rows. Returns whether there were any.
pub async fn adopt_new_rows(reconciler: &NodeReconciler, snapshot: &Snapshot) -> Result<bool, Failure> {
    let (session, node) = (&reconciler.session, reconciler.name());
    let found = session.ledger.read(|change| intents::new_rows(change, node, snapshot));
    let Some((step, intents)) = found.into_iter().find(|(step, _)| session.drives(*step)) else {
        return Ok(false);
    };
    let options = session.ledger.read(|change| change.step(step).step.options.clone());
    let names = Vec::from_iter(intents.iter().map(|it| it.row.clone()));
    let proposal = Proposal { intents, ..propose(reconciler, Stage::Do(step), snapshot) };
    let held = async {
        guard(reconciler, &proposal, &options, true).await?;
        claim(reconciler, proposal, Against::Claims, true).await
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
pub async fn let_slots_go(reconciler: &NodeReconciler, snapshot: &Snapshot) -> Result<bool, Failure> {
    let (session, node) = (&reconciler.session, reconciler.name());
    let (mut leaving, back) = session.ledger.read(|change| {
        let is_back = |(_, hold): &(&RowId, &Hold)| {
            let progress = change.step(hold.last_step);
            hold.lifecycle == Lifecycle::Restored && !progress.ended && progress.includes(node)
        };
        let back = change.members[node]
            .holds
            .set_by_steps()
            .filter(is_back)
            .map(|(id, hold)| HoldId::new(id, hold.field()));
        (intents::left_by_their_machines(change, node, snapshot), Vec::from_iter(back))
    });
    leaving.retain(|(step, _)| session.drives(*step));
    let acted = !leaving.is_empty() || !back.is_empty();
    if !back.is_empty() {
        session.ledger.record(Event::MovedOn { node: node.clone(), holds: back });
    }
    for (step, intent) in leaving {
        let proposal = Proposal { intents: vec![intent], ..propose(reconciler, Stage::Undo(step), snapshot) };
        claim(reconciler, proposal, Against::Holds, true).await?;
    }
    Ok(acted)
}
