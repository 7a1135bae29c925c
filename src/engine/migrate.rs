//! Moves a change from files to the shared store.

use super::{Context, Refusal};
use crate::{
    journal::{Files, List, Store, StoreError, format},
    model::{ChangeId, HolderRole},
};

/// Copies a journal from files into the context's store, byte for byte, then sets the file
/// aside. Returns where the file went. One that was interrupted can be run again.
pub async fn migrate(cx: &Context, files: &Files, id: &ChangeId) -> Result<std::path::PathBuf, Refusal> {
    let (key, holder, store) = (cx.key(id), cx.holder(HolderRole::Rollout), &cx.catalog.store);
    files.read_all(&key).await?;
    let from = files.acquire(&key, &holder).await?;
    let bytes = files.read_all(&key).await?;
    let replay = format::replay(&bytes, &key, &files.place(&key))?;
    let whole = &bytes[..replay.intact];
    let to = store.acquire(&key, &holder).await?;
    let copy = async {
        let copied = store.read_all(&key).await?;
        let rest = whole.strip_prefix(&copied[..]).ok_or_else(|| {
            Refusal::Impossible(format!("{} already holds another {id}", store.place(&key)))
        })?;
        to.lease.lock_fleet().await?;
        if replay.change.is_open() {
            let others = cx.catalog.others(&key).await?.all()?;
            replay.change.check_beside(&others)?;
        }
        to.lease.append(copied.len() as u64, rest.into()).await?;
        if store.read_all(&key).await? != whole {
            return Err(StoreError::Unavailable {
                place: store.place(&key),
                cause: "the copy differs from the file".into(),
            }
            .into());
        }
        for line in files.lines(List::Verifies(&key)).await? {
            store.add_to(List::Verifies(&key), line).await?;
        }
        for plan in &replay.change.plans {
            files.add_to(List::AppliedPlans(&key.fleet), plan.clone()).await?;
        }
        Ok(files.set_aside(&key)?)
    };
    let moved = copy.await;
    let moved = to.lease.unlock_fleet().await.map_err(Refusal::from).and(moved);
    to.lease.release().await;
    from.lease.release().await;
    moved
}
