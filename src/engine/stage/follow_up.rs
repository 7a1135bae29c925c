//! What a step still has to do on a node after its wave: hold rows that are new, and stop a
//! HAProxy that has been started, or that is new in the zone.

use super::{
    entries::adopt_new_entries,
    new_rows::{adopt_new_rows, let_slots_go},
    shut_down,
};
use crate::{
    change::{Change, OutageState, claims::Clashes},
    decide::outage,
    engine::{
        Failure,
        failure::Undone,
        reconciler::{Freshness, NodeReconciler},
    },
    model::{Milestone, Snapshot, StepNo, text},
    plan::guards::Findings,
};

/// Returns whether there was anything to do. Every node's poll has room for this future, so what is rare is boxed.
pub async fn follow_up(reconciler: &NodeReconciler, snapshot: &Snapshot) -> Result<bool, Failure> {
    Box::pin(keep_runtime_current(reconciler, snapshot)).await?;
    let released = Box::pin(let_slots_go(reconciler, snapshot)).await?;
    let mut acted = match Box::pin(adopt_new_rows(reconciler, snapshot)).await {
        // The guards may allow it once the old slot is back.
        Err(Failure::Undone { .. }) if released => return Ok(true),
        adopted => adopted?,
    };
    let mut more = acted;
    while more {
        let snapshot = reconciler.converge(Freshness::Recent).await?.snapshot;
        more = Box::pin(adopt_new_rows(reconciler, &snapshot)).await?;
    }
    acted |= Box::pin(adopt_new_entries(reconciler, snapshot)).await?;
    if let Some(step) = to_be_stopped(reconciler)
        && let Ok(_turn) = reconciler.in_transit.try_lock()
    {
        Box::pin(stop(reconciler, step)).await?;
        acted = true;
    }
    Ok(acted || released)
}

/// Sees a stop through that no wave has made, on a node that no longer answers: its processes may still be there.
pub async fn confirm_stop(reconciler: &NodeReconciler) -> Result<(), Failure> {
    let unconfirmed = || {
        let again = reconciler.member(|member| {
            member.outage.as_ref().is_some_and(|it| it.stopping_again || it.state == OutageState::Leaving)
        });
        again.then(|| to_be_stopped(reconciler)).flatten()
    };
    if unconfirmed().is_none() {
        return Ok(());
    }
    let _turn = reconciler.unless_halted(reconciler.in_transit.lock()).await?;
    let Some(step) = unconfirmed() else { return Ok(()) };
    let options = reconciler.session.ledger.read(|change| change.step(step).step.options.clone());
    Box::pin(shut_down(reconciler, step, &options)).await
}

/// A roll's node runs on until its command restarts it, and people may change its rows until then.
async fn keep_runtime_current(reconciler: &NodeReconciler, snapshot: &Snapshot) -> Result<(), Failure> {
    let (session, node) = (&reconciler.session, reconciler.name());
    let runs_on = |change: &Change| {
        let outage = change.members[node].outage.as_ref().filter(|it| it.state == OutageState::Leaving)?;
        let worker = outage.stop.as_ref()?.worker;
        change.step(outage.step).step.leaves_running().then(|| (outage.step, worker, outage.runtime.clone()))
    };
    let Some(recorded @ (step, worker, _)) = &session.ledger.read(runs_on) else { return Ok(()) };
    let others = session.others().await?;
    let held = Vec::from_iter(others.iter().filter_map(|other| other.members.get(node)));
    let config = reconciler.unless_halted(reconciler.remote.config(snapshot.worker)).await??;
    let began = session.ledger.read(|change| change.step(*step).at);
    let runtime_of = |seen: &Snapshot| {
        let now = outage::runtime_states(seen, &held, config.as_deref());
        // A worker that the rotation's hook has started lacks what its forerunner had.
        let has_served = Some(seen.worker) == *worker && seen.uptime > text::between(began, seen.at);
        if has_served { now } else { outage::laid_over(&recorded.2, now) }
    };
    let now = runtime_of(snapshot);
    // A change may have let go of a row between the look at the node and that at the journals.
    if now != recorded.2
        && reconciler.remote.worker.read().await.is_ok_and(|again| runtime_of(&again) == now)
        && session.ledger.read(runs_on).as_ref() == Some(recorded)
    {
        reconciler
            .record(*step, Milestone::Stopping { pids: Vec::new(), worker: *worker, runtime: Some(now) });
    }
    Ok(())
}

fn to_be_stopped(reconciler: &NodeReconciler) -> Option<StepNo> {
    let (session, node) = (&reconciler.session, reconciler.name());
    session.ledger.read(|change| {
        let awaits_a_wave = !change.owed_now(&change.members[node]).is_empty()
            || change.live_steps().any(|it| it.pending.contains(node));
        change
            .keeps_stopped(node)
            .filter(|step| session.drives(*step) && !(session.is_rollout() && awaits_a_wave))
    })
}

async fn stop(reconciler: &NodeReconciler, step: StepNo) -> Result<(), Failure> {
    let options = reconciler.session.ledger.read(|change| change.step(step).step.options.clone());
    if reconciler.member(|member| member.outage.is_some()) {
        // The read that showed it running may be from before the last stop.
        if reconciler.observe().await?.snapshot().is_none() {
            return Ok(());
        }
        reconciler.record(step, Milestone::FoundRunning);
        return shut_down(reconciler, step, &options).await;
    }
    let newcomer = async {
        let (session, node) = (&reconciler.session, reconciler.node());
        let observations = reconciler
            .unless_halted(session.cx.fleet.survey(&session.cx.with_peers(Vec::new(), [node])))
            .await?;
        let (change, others) = (session.ledger.read(Clone::clone), session.others().await?);
        let mut clashes = Clashes::default();
        clashes.check_node(&node.name, &others);
        clashes.into_result()?;
        let mut findings = Findings::default();
        findings.check_shutdown(
            session.cx.inventory().site(),
            &[node],
            &Vec::from_iter(others.iter().map(AsRef::as_ref).chain([&change])),
            &observations,
        );
        findings.unless_allowed(&options.allow)?;
        shut_down(reconciler, step, &options).await
    };
    newcomer.await.map_err(|cause| cause.leaves(Undone::NewNode))
}
