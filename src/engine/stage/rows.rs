//! A step about rows, on one node.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    StageEnd, StageWork, Turn,
    claim::{claim, guard, propose},
    ramp,
};
use crate::change::Change;
use crate::{
    change::{
        Hold, Holds, Lifecycle,
        claims::{Against, Clashes},
    },
    decide::{
        goal::{ConfigPaused, Drained},
        intents,
        shares::Shifting,
        sharing::{self, Sharing},
        verdict::{self, Problem},
        weights,
    },
    engine::{
        Failure,
        reconciler::{Freshness, NodeReconciler},
    },
    model::{
        Admin, Field, Health, Intent, Options, RampPoint, Row, RowId, Snapshot, Stage, StepKind, StepNo,
    },
    plan::Proposal,
};

const ASK_AGAIN_AFTER: Duration = Duration::from_millis(200);

/// Another change's row passes through DRAIN and MAINT on its way back, and that must not become our baseline. So such a row
/// is read again once no other change is returning it. That holds without rivals too, since an evacuation may come at any time.
async fn with_true_baselines(
    reconciler: &NodeReconciler,
    work: &StageWork<'_>,
    seen: Arc<Snapshot>,
) -> Result<Arc<Snapshot>, Failure> {
    let (session, node, began) = (&reconciler.session, reconciler.name(), Instant::now());
    if work.options.at_once {
        return Ok(seen);
    }
    let mut doubted = propose(reconciler, work.stage, &seen).intents;
    doubted.retain(|it| {
        it.baseline.admin() != Admin::Ready && session.ledger.read(|change| Sharing::is_new(change, node, it))
    });
    if doubted.is_empty() {
        return Ok(seen);
    }
    let is_returning = |other: &Arc<Change>| {
        doubted
            .iter()
            .filter_map(|it| other.holds_on(node)?.get(&it.row, Field::State))
            .any(Hold::is_returning)
    };
    while session.others().await?.iter().any(is_returning) && began.elapsed() < session.check_timeout.get() {
        reconciler.sleep(ASK_AGAIN_AFTER).await?;
    }
    Ok(reconciler.converge(Freshness::Fresh).await?.snapshot)
}

/// Weights give no share while a server is throttled: a canary's 5% may be half of all requests.
async fn after_slow_starts(
    reconciler: &NodeReconciler,
    mut seen: Arc<Snapshot>,
) -> Result<Arc<Snapshot>, Failure> {
    let node = reconciler.name();
    while let Some(row) = reconciler.session.ledger.read(|change| {
        let mut steps = change.live_steps().filter(|it| it.includes(node));
        steps.find_map(|it| Shifting::of(change, &it.step, node, &seen)?.in_slow_start().cloned())
    }) {
        reconciler.working(format!("waiting for the slow start of {row}"));
        reconciler.sleep(Duration::from_secs(1)).await?;
        seen = reconciler.converge(Freshness::Fresh).await?.snapshot;
    }
    Ok(seen)
}

pub(super) async fn look(reconciler: &NodeReconciler) -> Result<Arc<Snapshot>, Failure> {
    match reconciler.converge(Freshness::Recent).await {
        // This stage may be what takes back the wish that HAProxy refuses.
        Err(Failure::NoEffect { .. }) => Ok(reconciler.remote.worker.read().await?),
        pass => pass.map(|pass| pass.snapshot),
    }
}

pub async fn move_rows(
    reconciler: &NodeReconciler,
    work: &StageWork<'_>,
    kind: StepKind,
) -> Result<StageEnd, Failure> {
    let StageWork { stage, options, has_rivals, .. } = *work;
    let (step, forward) = (stage.step(), matches!(stage, Stage::Do(_)));
    let is_ramping = || reconciler.member(|member| member.is_ramping(step));
    let mut before = look(reconciler).await?;
    if forward && options.pause_config && !propose(reconciler, stage, &before).intents.is_empty() {
        reconciler.pursue(step, ConfigPaused::default()).await?;
        before = look(reconciler).await?;
    }

    if work.turn == Turn::Wave {
        before = with_checked_stand_ins(reconciler, work, before).await?;
    }
    if forward && work.turn == Turn::Wave && kind == StepKind::Weight {
        before = after_slow_starts(reconciler, before).await?;
    }
    let proposal = propose(reconciler, stage, &before);
    let cuts = forward && options.cut_sessions && options.wait.is_some();
    let moves =
        |intent: &Intent| cuts || before.rows.get(&intent.row).is_some_and(|row| intents::moves(intent, row));
    if work.turn == Turn::Idle
        && (is_ramping() || moves_something(reconciler, work, &proposal, moves).await?)
    {
        return Ok(StageEnd::NeedsWave);
    }
    guard(reconciler, &proposal, options, has_rivals).await?;

    let rows = BTreeSet::from_iter(proposal.intents.into_iter().map(|it| it.row));
    let mut after = before.clone();
    if forward && kind == StepKind::Maint && options.wait.is_some() && !rows.is_empty() {
        carry_out(reconciler, work, kind, after, |intents| intents::draining_first(&intents)).await?;
        await_idleness(reconciler, step, options).await?;
        after = look(reconciler).await?;
    }
    after = carry_out(reconciler, work, kind, after, |intents| intents).await?;
    let is_for_a_command = reconciler.session.ledger.read(|change| change.step(step).step.under_command);
    if options.at_once || (forward && has_rivals && is_for_a_command) {
        after = outlast_other_runs(reconciler, &rows).await?.unwrap_or(after);
    }
    if forward && matches!(kind, StepKind::Weight | StepKind::Ready) {
        after = after_slow_starts(reconciler, after).await?;
    }
    if forward && kind == StepKind::Drain {
        await_idleness(reconciler, step, options).await?;
    }

    // A ramp that was cut short ends here, unless this run is to go on with it.
    let out = reconciler.member(|member| {
        let ramping = member.holds.of(Field::Ramp).keys();
        BTreeSet::from_iter(
            ramping.filter(|id| member.holds.get(id, Field::State).is_some_and(Hold::is_out)).cloned(),
        )
    });
    let next = |id: &RowId, ramp_step, share| match out.contains(id) || options.ramp.is_none() {
        true => (ramp_step == step || rows.contains(id)).then_some(RampPoint::END),
        false => (ramp_step != step && rows.contains(id)).then_some(share),
    };
    ramp::move_on(reconciler, step, &after, next).await?;

    let state = |snapshot: &Snapshot, id| snapshot.rows.get(id).map(|row| (row.bits.own(), row.weight));
    let changed = rows.iter().filter(|id| state(&before, *id) != state(&after, *id)).count();
    Ok(if is_ramping() { StageEnd::Ramping { changed } } else { StageEnd::Done { changed } })
}

/// A run that was returning or draining a row that is now shared may have a write under way, or have given one up. It looks at
/// the other changes before its next, and then leaves the row. Returns the node after that, if there was such a run.
async fn outlast_other_runs(
    reconciler: &NodeReconciler,
    rows: &BTreeSet<RowId>,
) -> Result<Option<Arc<Snapshot>>, Failure> {
    let (session, node, began) = (&reconciler.session, reconciler.name(), Instant::now());
    session.ledger.sync().await?;
    let has = |other: &Change, kind: fn(&Hold) -> bool| {
        let holds = other.holds_on(node).map(Holds::states);
        holds.is_some_and(|it| rows.iter().filter_map(|row| it.get(row)).any(kind))
    };
    let may_lower = |hold: &Hold| hold.is_live() && !hold.is_confirmed() && hold.want.admin() < Admin::Maint;
    let mut has_waited = false;
    loop {
        let others = session.others().await?;
        let moving = Vec::from_iter(others.iter().filter(|it| has(it, may_lower)).cloned());
        let Some(other) = session.with_a_holder(moving.clone()).await? else {
            let is_in_doubt = |it: &Arc<Change>| {
                has(it, |_| true)
                    && it.members[node].doubt.as_ref().is_some_and(|(it, _)| it.socket.is_some())
            };
            if !moving.is_empty() || others.iter().any(is_in_doubt) {
                reconciler.doubt_the_socket(&reconciler.converge(Freshness::Recent).await?.snapshot);
                has_waited = true;
            }
            break;
        };
        if began.elapsed() > session.check_timeout.get() {
            return Err(Problem::BeingReturned(other).into());
        }
        has_waited = true;
        reconciler.sleep(ASK_AGAIN_AFTER / 4).await?;
    }
    Ok(if has_waited { Some(reconciler.settle(Freshness::Fresh).await?.snapshot) } else { None })
}

/// After a reload a server reads as up before its first check. If the guards pass only thanks to
/// such servers, this waits for their checks, and after `--check-timeout` takes them as down.
async fn with_checked_stand_ins(
    reconciler: &NodeReconciler,
    work: &StageWork<'_>,
    mut seen: Arc<Snapshot>,
) -> Result<Arc<Snapshot>, Failure> {
    let began = Instant::now();
    loop {
        let proposal = propose(reconciler, work.stage, &seen);
        let moved = BTreeSet::from_iter(proposal.intents.iter().map(|it| &it.row));
        let is_unproven = |id: &RowId, row: &Row| {
            row.usable() && row.check.is_some_and(|it| it.last_passed != Some(true)) && !moved.contains(id)
        };
        let unproven = Vec::from_iter(
            seen.rows.iter().filter(|(id, row)| is_unproven(id, row)).map(|(id, _)| id.clone()),
        );
        if unproven.is_empty() {
            return Ok(seen);
        }
        let mut doubting = Snapshot::clone(&seen);
        doubting
            .rows
            .iter_mut()
            .filter(|(id, row)| is_unproven(id, row))
            .for_each(|(_, row)| row.health = Health::Down);
        match guard(reconciler, &Proposal { snapshot: &doubting, ..proposal }, work.options, work.has_rivals)
            .await
        {
            Err(Failure::Guard(_))
                if !reconciler.checks_are_overdue(began.elapsed(), &unproven, &seen).await =>
            {
                reconciler.working("awaiting first checks")
            }
            guarded => return guarded.map(|()| seen),
        }
        reconciler.sleep(ASK_AGAIN_AFTER).await?;
        seen = look(reconciler).await?;
    }
}

/// A row that is passed on to another change stays as it is.
async fn moves_something(
    reconciler: &NodeReconciler,
    work: &StageWork<'_>,
    proposal: &Proposal<'_>,
    moves: impl Fn(&Intent) -> bool,
) -> Result<bool, Failure> {
    let Proposal { stage, node, snapshot, .. } = *proposal;
    let others = &if work.has_rivals { reconciler.session.others().await? } else { Vec::new() };
    let fitted = reconciler.session.ledger.read(|change| {
        Sharing { change, stage, node, others, against: Against::Claims }.fit(
            proposal.intents.clone(),
            snapshot,
            &mut Clashes::default(),
        )
    });
    Ok(fitted.iter().any(moves))
}

/// Waits for the sessions on the step's rows, if the options ask for it. Those that remain fail a
/// drain, whose purpose that was; a maint goes on.
pub async fn await_idleness(
    reconciler: &NodeReconciler,
    step: StepNo,
    options: &Options,
) -> Result<(), Failure> {
    let asked = reconciler.session.ledger.read(|change| change.step(step).step.clone());
    let rows = reconciler.member(|member| member.out_since(&asked));
    let Some(limit) = options.wait.filter(|_| !rows.is_empty()) else { return Ok(()) };
    let required = asked.kind == StepKind::Drain;
    reconciler.pursue(step, Drained::new(rows, limit, options.cut_sessions, required)).await
}

/// Records the stage's intents, as `shape` has them, and returns the snapshot that shows them fulfilled.
async fn carry_out(
    reconciler: &NodeReconciler,
    work: &StageWork<'_>,
    kind: StepKind,
    mut snapshot: Arc<Snapshot>,
    shape: fn(Vec<Intent>) -> Vec<Intent>,
) -> Result<Arc<Snapshot>, Failure> {
    let (session, stage, began) = (&reconciler.session, work.stage, Instant::now());
    if let Stage::Do(step) = stage {
        session
            .ledger
            .read(|change| verdict::selected_odd_row(&change.step(step).step.rows, &snapshot))
            .map_or(Ok(()), Err)?;
    }
    // A holding step has claimed its rows ever since it began. A `ready` claims nothing before it gets here.
    let against = if matches!(stage, Stage::Do(_)) && kind != StepKind::Ready {
        Against::Holds
    } else {
        Against::Claims
    };
    reconciler.working("writing");
    let returning = loop {
        snapshot = with_true_baselines(reconciler, work, snapshot).await?;
        let mut proposal = propose(reconciler, stage, &snapshot);
        proposal.intents = shape(proposal.intents);
        let returning = Vec::from_iter(
            proposal.states().filter(|it| it.to.admin() == Admin::Ready).map(|it| it.row.clone()),
        );
        if let Some(ramp) = &work.options.ramp {
            let first = reconciler
                .member(|member| weights::first_points(ramp, &member.holds, &proposal.intents, &snapshot));
            proposal.intents.extend(first);
        }
        let proving =
            reconciler.member(|member| weights::for_proving(&member.holds, &proposal.intents, &snapshot));
        proposal.intents.extend(proving);
        match claim(reconciler, proposal, against, work.has_rivals).await {
            Err(Failure::Claimed(conflict))
                if conflict.will_pass && began.elapsed() < session.check_timeout.get() =>
            {
                reconciler.sleep(ASK_AGAIN_AFTER).await?
            }
            claimed => break claimed.map(|()| returning)?,
        }
        snapshot = look(reconciler).await?;
    };
    let pass = reconciler.settle(Freshness::Recent).await?;
    let is_kept = |hold: &Hold| hold.lifecycle == Lifecycle::Live && hold.want.admin() != Admin::Ready;
    let rows: Vec<_> = reconciler.member(|member| {
        returning.into_iter().filter(|id| member.holds.get(id, Field::State).is_some_and(is_kept)).collect()
    });
    if !rows.is_empty() {
        let others = session.others().await?;
        let evacuated = |row: &RowId| {
            let by = others.iter().find(|other| sharing::has_evacuated(other, reconciler.name(), row))?;
            Some(Problem::Evacuated { row: row.clone(), by: by.id.clone() })
        };
        rows.iter().find_map(evacuated).map_or(Ok(()), Err)?;
        return Err(Failure::Kept { rows, limit: session.check_timeout.get() });
    }
    pass.unpinned.map_or(Ok(pass.snapshot), |cause| Err(cause.into()))
}
