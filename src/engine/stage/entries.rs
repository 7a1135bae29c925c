//! A step about a map's or an ACL's entry, on one node.

use super::{StageEnd, StageWork, Turn};
use crate::{
    change::claims::Clashes,
    decide::{entries, goal::ConfigPaused, verdict::Problem},
    engine::{
        Failure,
        reconciler::{Freshness, NodeReconciler},
    },
    model::{EntryId, EntryIntent, Snapshot, Stage},
};

pub async fn move_entries(reconciler: &NodeReconciler, work: &StageWork<'_>) -> Result<StageEnd, Failure> {
    let (&StageWork { stage, options, turn, .. }, node) = (work, reconciler.name());
    if options.pause_config && matches!(stage, Stage::Do(_)) {
        reconciler.pursue(stage.step(), ConfigPaused::default()).await?;
    }
    let seen = super::rows::look(reconciler).await?;
    let intents = reconciler.session.ledger.read(|change| entries::intents(change, stage, node, &seen));
    let changed = intents.iter().filter(|it| entries::moves(it, stage)).count();
    if turn == Turn::Idle && changed > 0 {
        return Ok(StageEnd::NeedsWave);
    }
    // The worker is written to first, so a file that cannot take a pin has to show before that.
    for EntryId { kind, table, .. } in
        intents.iter().filter(|it| it.before.pinned && matches!(stage, Stage::Do(_))).map(|it| &it.row)
    {
        reconciler
            .remote
            .has_entry_pins((*kind, table), &reconciler.session.key.id, &Default::default())
            .await?;
    }
    reconciler.working("writing");
    claim(reconciler, stage, &seen, intents).await?;
    let pass = reconciler.settle(Freshness::Recent).await?;
    pass.unpinned.map_or(Ok(StageEnd::Done { changed }), |cause| Err(cause.into()))
}

/// Holds what a step has asked for in a table that the node has had only since. Returns whether there was any.
pub async fn adopt_new_entries(reconciler: &NodeReconciler, seen: &Snapshot) -> Result<bool, Failure> {
    let session = &reconciler.session;
    let found = session.ledger.read(|change| entries::new_entries(change, reconciler.name(), seen));
    let Some((step, intents)) = found.into_iter().find(|(step, _)| session.drives(*step)) else {
        return Ok(false);
    };
    claim(reconciler, Stage::Do(step), seen, intents).await?;
    reconciler.converge(Freshness::Recent).await.map(|_| true)
}

async fn claim(
    reconciler: &NodeReconciler,
    stage: Stage,
    seen: &Snapshot,
    intents: Vec<EntryIntent>,
) -> Result<(), Failure> {
    let (session, node) = (&reconciler.session, reconciler.name());
    if let Stage::Do(step) = stage {
        let obstacle =
            session.ledger.read(|change| entries::obstacle(change, step, &change.members[node], seen));
        obstacle.map_or(Ok(()), |why| Err(Problem::Failed(why)))?;
        let (others, mut clashes) = (session.others().await?, Clashes::default());
        intents
            .iter()
            .for_each(|it| clashes.check_entry(node, &it.row, it.before.is_displaced_by(&it.to), &others));
        clashes.into_result()?;
    }
    reconciler.intend_entries(stage, seen, intents);
    Ok(())
}
