//! A step about rows, on one node: check the guards and the claims, and record the intent.

use std::sync::Arc;

use super::{StageEnd, StageWork, Turn};
use crate::{
    change::{
        RowLifecycle, RowRecord,
        claims::{Against, Wanted},
    },
    decide::{
        goal::{ConfigPaused, Drained},
        intents, verdict,
    },
    engine::{
        Failure,
        failure::Undone,
        reconciler::{Freshness, NodeReconciler},
    },
    model::{Admin, Event, Intent, Options, RowId, Snapshot, Stage, StepKind, StepNo, text},
    plan::guards::Findings,
};

fn guard(
    reconciler: &NodeReconciler,
    stage: Stage,
    snapshot: &Snapshot,
    intents: &[Intent],
    options: &Options,
) -> Result<(), Failure> {
    let mut findings = Findings::default();
    findings.check_rows(
        &reconciler.session.cx.inventory().guards,
        stage,
        reconciler.name(),
        snapshot,
        intents,
    );
    Ok(findings.unless_allowed(&options.allow)?)
}

/// Records the intents, unless another change has one of their rows that we do not hold already.
async fn claim(
    reconciler: &NodeReconciler,
    stage: Stage,
    snapshot: &Snapshot,
    intents: Vec<Intent>,
    against: Option<Against>,
) -> Result<(), Failure> {
    let (session, node) = (&reconciler.session, reconciler.name());
    let stakes_a_claim = |intent: &&Intent| intent.to.max(intent.from) != Admin::Ready;
    let new = session.ledger.read(|change| {
        let new = intents.iter().filter(stakes_a_claim).filter(|intent| !change.holds_row(node, &intent.row));
        Wanted {
            rows: new
                .map(|intent| (node.clone(), intent.row.clone(), intent.before.condition.address))
                .collect(),
            nodes: Vec::new(),
        }
    });
    let Some(against) = against.filter(|_| !new.rows.is_empty()) else {
        reconciler.intend(stage, snapshot, intents);
        return Ok(());
    };
    let checked = async {
        new.check(session.others().await?.iter().map(AsRef::as_ref), against)?;
        reconciler.intend(stage, snapshot, intents);
        Ok(())
    };
    session.ledger.exclusively(checked).await
}

pub async fn move_rows(
    reconciler: &NodeReconciler,
    work: &StageWork<'_>,
    kind: StepKind,
) -> Result<StageEnd, Failure> {
    let StageWork { stage, options, .. } = *work;
    let (ledger, step) = (&reconciler.session.ledger, stage.step());
    let forward = stage == Stage::Do(step);
    let look = async || {
        let snapshot = reconciler.converge(Freshness::Recent).await?.snapshot;
        let intents = ledger.read(|change| intents::intents(change, stage, reconciler.name(), &snapshot));
        Ok::<_, Failure>((snapshot, intents))
    };
    let (mut snapshot, mut intents) = look().await?;
    if forward && options.pause_config && !intents.is_empty() {
        reconciler.pursue(step, ConfigPaused::default()).await?;
        (snapshot, intents) = look().await?;
    }
    let own = |snapshot: &Snapshot, intent: &Intent| snapshot.rows.get(&intent.row).map(|row| row.bits.own());
    let cuts = forward && options.cut_sessions && options.wait.is_some();
    if work.turn == Turn::Idle
        && intents
            .iter()
            .any(|intent| cuts || own(&snapshot, intent).is_some_and(|now| intents::moves(intent, now)))
    {
        return Ok(StageEnd::NeedsWave);
    }
    guard(reconciler, stage, &snapshot, &intents, options)?;
    let before = snapshot.clone();
    if forward && kind == StepKind::Maint && options.wait.is_some() && !intents.is_empty() {
        carry_out(reconciler, work, kind, &snapshot, intents::draining_first(&intents)).await?;
        await_idleness(reconciler, step, options).await?;
        (snapshot, intents) = look().await?;
    }
    let after = carry_out(reconciler, work, kind, &snapshot, intents.clone()).await?;
    if forward && kind == StepKind::Drain {
        await_idleness(reconciler, step, options).await?;
    }
    Ok(StageEnd::Done {
        changed: intents.iter().filter(|intent| own(&before, intent) != own(&after, intent)).count(),
    })
}

/// Waits for the sessions on the step's rows, if the options ask for it. Those that remain fail a
/// drain, whose purpose that was; a maint goes on.
pub async fn await_idleness(
    reconciler: &NodeReconciler,
    step: StepNo,
    options: &Options,
) -> Result<(), Failure> {
    let rows = reconciler.member(|member| member.held_by(step));
    let Some(limit) = options.wait.filter(|_| !rows.is_empty()) else { return Ok(()) };
    let required = reconciler.session.ledger.read(|change| change.step(step).step.kind == StepKind::Drain);
    reconciler.pursue(step, Drained::new(rows, limit, options.cut_sessions, required)).await
}

/// Records the intents, and returns the snapshot that shows them fulfilled.
async fn carry_out(
    reconciler: &NodeReconciler,
    work: &StageWork<'_>,
    kind: StepKind,
    snapshot: &Snapshot,
    intents: Vec<Intent>,
) -> Result<Arc<Snapshot>, Failure> {
    let (session, stage) = (&reconciler.session, work.stage);
    if let Stage::Do(step) = stage {
        session
            .ledger
            .read(|change| verdict::selected_odd_row(&change.step(step).step.rows, snapshot))
            .map_or(Ok(()), Err)?;
    }
    // A holding step has claimed its rows ever since it began, so only an older change can have one.
    // A `ready` claims nothing before it gets here.
    let against = match (stage, kind) {
        (Stage::Do(_), StepKind::Ready) | (Stage::Undo(_), _) => Some(Against::Claims),
        (Stage::Do(_), _) => work.has_rivals.then_some(Against::Holds),
    };
    reconciler.working("writing");
    let returning: Vec<_> =
        intents.iter().filter(|intent| intent.to == Admin::Ready).map(|intent| intent.row.clone()).collect();
    claim(reconciler, stage, snapshot, intents, against).await?;
    let pass = reconciler.settle(Freshness::Recent).await?;
    let rows: Vec<_> = reconciler.member(|member| {
        returning
            .into_iter()
            .filter(|id| member.rows.get(id).is_some_and(|record| record.admin.want != Admin::Ready))
            .collect()
    });
    if !rows.is_empty() {
        return Err(Failure::Kept { rows, limit: session.check_timeout });
    }
    pass.unpinned.map_or(Ok(pass.snapshot), |cause| Err(cause.into()))
}

/// Holds rows that match a step but were not there when it reached the node. Returns whether there were any.
pub async fn adopt_new_rows(reconciler: &NodeReconciler, snapshot: &Snapshot) -> Result<bool, Failure> {
    let session = &reconciler.session;
    let found = session.ledger.read(|change| intents::new_rows(change, reconciler.name(), snapshot));
    let Some((step, rows)) = found.into_iter().find(|(step, _)| session.drives(*step)) else {
        return Ok(false);
    };
    let options = session.ledger.read(|change| change.step(step).step.options.clone());
    let names: Vec<_> = rows.iter().map(|intent| intent.row.clone()).collect();
    let held = async {
        guard(reconciler, Stage::Do(step), snapshot, &rows, &options)?;
        claim(reconciler, Stage::Do(step), snapshot, rows, Some(Against::Claims)).await
    };
    held.await.map_err(|cause| cause.leaves(Undone::NewRows(names.clone())))?;
    session
        .note(reconciler.name(), format!("holding new rows under step {step}: {}", text::some_of(names, 4)));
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
