//! The checks between a proposal and its record: the guards, and other changes' claims.

use crate::{
    change::claims::{Against, Clashes},
    decide::{
        intents,
        sharing::{self, Sharing},
    },
    engine::{
        Failure,
        reconciler::{Freshness, NodeReconciler},
    },
    model::{Admin, Intent, Options, Snapshot, Stage},
    plan::{Proposal, guards::Findings},
};

pub fn propose<'a>(reconciler: &'a NodeReconciler, stage: Stage, snapshot: &'a Snapshot) -> Proposal<'a> {
    reconciler.session.ledger.read(|change| Proposal::of(change, stage, reconciler.name(), snapshot))
}

pub async fn guard(
    reconciler: &NodeReconciler,
    proposal: &Proposal<'_>,
    options: &Options,
    has_rivals: bool,
) -> Result<(), Failure> {
    let others = if has_rivals { reconciler.session.others().await? } else { Vec::new() };
    let mut findings = Findings::default();
    findings.check(&reconciler.session.cx.inventory().guards, proposal, &others);
    Ok(findings.unless_allowed(&options.allow)?)
}

/// Records the proposal, as it has to be beside other changes. With no rivals, only a field that
/// was not claimed when the run began can be another's.
pub async fn claim(
    reconciler: &NodeReconciler,
    proposal: Proposal<'_>,
    against: Against,
    has_rivals: bool,
) -> Result<(), Failure> {
    let (session, Proposal { stage, node, snapshot, mut intents, .. }) = (&reconciler.session, proposal);
    let is_unclaimed = |intent: &Intent| {
        against == Against::Claims && session.ledger.read(|change| Sharing::is_new(change, node, intent))
    };
    // An evacuation may have taken the row out, or the pin of another change's weight of 0, and that is no baseline.
    let may_stand_in = |intent: &Intent| {
        snapshot
            .rows
            .get(&intent.row)
            .is_some_and(|row| row.bits.own() != Admin::Ready && !row.bits.config_disabled())
            && session.ledger.read(|change| Sharing::is_new(change, node, intent))
    };
    if intents.is_empty() || !(has_rivals || intents.iter().any(|it| is_unclaimed(it) || may_stand_in(it))) {
        reconciler.intend(stage, snapshot, intents);
        return Ok(());
    }
    let evacuates = session.ledger.read(|change| change.evacuates(stage));
    let fitted = async {
        let (others, mut clashes) = (&session.others().await?, Clashes::default());
        // A change that has returned a row since the read holds it no more, and an evacuation has not waited for that.
        let mut again = None;
        let is_doubted = |it: &Intent| {
            may_stand_in(it) && (evacuates || sharing::is_stricter_than_held(others, node, &it.row, snapshot))
        };
        if intents.iter().any(is_doubted) {
            let now = again.insert(Box::pin(reconciler.converge(Freshness::Fresh)).await?.snapshot);
            intents.iter_mut().filter(|it| may_stand_in(it)).for_each(|it| intents::follow_a_return(it, now));
        }
        let intents = session.ledger.read(|change| {
            Sharing { change, stage, node, others, against }.fit(
                intents,
                again.as_deref().unwrap_or(snapshot),
                &mut clashes,
            )
        });
        clashes.into_result()?;
        reconciler.intend(stage, snapshot, intents);
        Ok(())
    };
    // An evacuation clashes with nothing, so it need not keep others from claiming meanwhile.
    match evacuates {
        true => fitted.await,
        false => session.ledger.exclusively(fitted).await,
    }
}
