//! A step about rows, on one node: check the guards and the claims, and record what is desired.

use std::{collections::BTreeSet, sync::Arc};

use super::{StageEnd, StageWork, Turn, ramp};
use crate::{
    change::claims::{Against, Wanted},
    decide::{
        goal::{ConfigPaused, Drained},
        intents, verdict, weights,
    },
    engine::{
        Failure,
        reconciler::{Freshness, NodeReconciler},
    },
    model::{Admin, Intent, Options, RampPoint, RowId, Snapshot, Stage, StepKind, StepNo},
    plan::{Proposal, guards::Findings},
};

pub(super) fn propose<'a>(
    reconciler: &'a NodeReconciler,
    stage: Stage,
    options: &Options,
    snapshot: &'a Snapshot,
) -> Proposal<'a> {
    reconciler.session.ledger.read(|change| Proposal::of(change, stage, options, reconciler.name(), snapshot))
}

pub(super) fn guard(
    reconciler: &NodeReconciler,
    proposal: &Proposal,
    options: &Options,
) -> Result<(), Failure> {
    let mut findings = Findings::default();
    findings.check(&reconciler.session.cx.inventory().guards, proposal);
    Ok(findings.unless_allowed(&options.allow)?)
}

/// Records the proposal, unless another change has one of its rows that we do not hold already.
pub(super) async fn claim(
    reconciler: &NodeReconciler,
    proposal: Proposal<'_>,
    options: &Options,
    against: Option<Against>,
) -> Result<(), Failure> {
    let (session, Proposal { stage, node, snapshot, intents, weighings, .. }) =
        (&reconciler.session, proposal);
    let moved =
        intents.iter().filter(|intent| intent.to.max(intent.from) != Admin::Ready).map(|intent| &intent.row);
    let new = session.ledger.read(|change| {
        let new = moved.chain(weighings.iter().map(|it| &it.row)).filter(|row| !change.holds_row(node, row));
        let placed =
            |row: &RowId| (node.clone(), row.clone(), snapshot.rows.get(row).and_then(|it| it.address()));
        Wanted { rows: new.map(placed).collect(), nodes: Vec::new() }
    });
    let record = || {
        let ramp = options
            .ramp
            .as_ref()
            .map(|ramp| reconciler.member(|member| weights::first_points(ramp, member, &intents, snapshot)));
        reconciler.ramp(stage.step(), ramp.unwrap_or_default());
        match weighings.is_empty() {
            true => reconciler.intend(stage, snapshot, intents),
            false => reconciler.weigh(stage, snapshot, weighings),
        }
    };
    let Some(against) = against.filter(|_| !new.rows.is_empty()) else {
        record();
        return Ok(());
    };
    let checked = async {
        new.check(session.others().await?.iter().map(AsRef::as_ref), against)?;
        record();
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
    let (step, forward) = (stage.step(), matches!(stage, Stage::Do(_)));
    let look = async || match reconciler.converge(Freshness::Recent).await {
        // This stage may be what takes back the wish that HAProxy refuses.
        Err(Failure::NoEffect { .. }) => Ok(reconciler.remote.worker.read().await?),
        pass => pass.map(|pass| pass.snapshot),
    };
    let mut before = look().await?;
    if forward && options.pause_config && !propose(reconciler, stage, options, &before).is_empty() {
        reconciler.pursue(step, ConfigPaused::default()).await?;
        before = look().await?;
    }
    let proposal = propose(reconciler, stage, options, &before);
    let cuts = forward && options.cut_sessions && options.wait.is_some();
    let moves = |intent: &Intent| {
        cuts || before.rows.get(&intent.row).is_some_and(|row| intents::moves(intent, row.bits.own()))
    };
    if work.turn == Turn::Idle
        && (proposal.intents.iter().any(moves)
            || proposal.reweighed().next().is_some()
            || ramp::is_under_way(reconciler, step))
    {
        return Ok(StageEnd::NeedsWave);
    }
    guard(reconciler, &proposal, options)?;
    let rows: BTreeSet<_> = proposal
        .intents
        .iter()
        .map(|it| &it.row)
        .chain(proposal.weighings.iter().map(|it| &it.row))
        .cloned()
        .collect();
    let after = if forward && kind == StepKind::Maint && options.wait.is_some() && !rows.is_empty() {
        carry_out(
            reconciler,
            work,
            kind,
            Proposal { intents: intents::draining_first(&proposal.intents), ..proposal },
        )
        .await?;
        await_idleness(reconciler, step, options).await?;
        carry_out(reconciler, work, kind, propose(reconciler, stage, options, &*look().await?)).await?
    } else {
        carry_out(reconciler, work, kind, proposal).await?
    };
    if forward && kind == StepKind::Drain {
        await_idleness(reconciler, step, options).await?;
    }
    // A ramp that was cut short ends here, unless this run is to go on with it.
    let held = reconciler.member(|member| {
        BTreeSet::from_iter(
            member.rows.iter().filter(|(_, record)| record.is_held()).map(|(id, _)| id.clone()),
        )
    });
    let ours = |id: &RowId, ramp_step| ramp_step == step || rows.contains(id);
    ramp::move_on(reconciler, step, |id, ramp| match held.contains(id) || options.ramp.is_none() {
        true => ours(id, ramp.step).then_some(RampPoint::END),
        false => (ramp.step != step && rows.contains(id)).then_some(ramp.point.share),
    })
    .await?;
    let state = |snapshot: &Snapshot, id| snapshot.rows.get(id).map(|row| (row.bits.own(), row.weight));
    let changed = rows.iter().filter(|id| state(&before, *id) != state(&after, *id)).count();
    Ok(if ramp::is_under_way(reconciler, step) {
        StageEnd::Ramping { changed }
    } else {
        StageEnd::Done { changed }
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

/// Records the proposal, and returns the snapshot that shows it fulfilled.
async fn carry_out(
    reconciler: &NodeReconciler,
    work: &StageWork<'_>,
    kind: StepKind,
    proposal: Proposal<'_>,
) -> Result<Arc<Snapshot>, Failure> {
    let (session, stage) = (&reconciler.session, work.stage);
    if let Stage::Do(step) = stage {
        session
            .ledger
            .read(|change| verdict::selected_odd_row(&change.step(step).step.rows, proposal.snapshot))
            .map_or(Ok(()), Err)?;
    }
    // A holding step has claimed its rows ever since it began, so only an older change can have one.
    // A `ready` claims nothing before it gets here.
    let against = match (stage, kind) {
        (Stage::Do(_), StepKind::Ready) | (Stage::Undo(_), _) => Some(Against::Claims),
        (Stage::Do(_), _) => work.has_rivals.then_some(Against::Holds),
    };
    reconciler.working("writing");
    let returning = Vec::from_iter(
        proposal.intents.iter().filter(|intent| intent.to == Admin::Ready).map(|intent| intent.row.clone()),
    );
    claim(reconciler, proposal, work.options, against).await?;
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
