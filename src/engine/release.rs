//! Ends a change, or moves it to another store, without changing any row.

use std::collections::{BTreeMap, BTreeSet};

use super::{Context, Refusal, prepare};
use crate::{
    change::Change,
    journal::{Files, Store, StoreError, format},
    model::{ChangeId, Closure, Event, HolderRole, NodeName},
};

/// Closes the change, or lets only the nodes in `gone` go. Returns the nodes whose pins remain.
pub async fn release(
    cx: &Context,
    change: &Change,
    gone: &[NodeName],
) -> Result<BTreeMap<NodeName, String>, Refusal> {
    let mut pinned = cx.members(change);
    pinned.retain(|node| {
        node.state_file.is_some()
            && !change.members[&node.name].rows.is_empty()
            && (gone.is_empty() || gone.contains(&node.name))
    });
    let reading = cx.fleet.each(&pinned, |link| async move { link.read_state_file().await.map(drop) });
    let mut stuck = failures(cx.stop.run_until_cancelled(reading).await.ok_or(Refusal::Interrupted)?);
    if gone.is_empty() && !stuck.is_empty() {
        let advice = "Their pins would stay. Nothing was changed; `release ID --node NAME` lets go of a node that is gone for good.";
        return Err(Refusal::Preflight { nodes: stuck, advice });
    }
    let ledger = cx
        .open_ledger(&change.id, HolderRole::Rollout)
        .await
        .map_err(|error| prepare::busy(change, error))?;
    if ledger.read(|now| now.revision) != change.revision {
        ledger.close().await?;
        return Err(Refusal::Held(format!(
            "another run changed {} meanwhile; run the command again",
            change.id
        )));
    }
    let unpin = |link: std::sync::Arc<crate::node::WorkerConnection>| {
        let (id, holder) = (change.id.clone(), ledger.holder.clone());
        async move { link.pin(&holder, &id, &[], &BTreeSet::new()).await.map(drop) }
    };
    let reachable: Vec<_> = pinned.iter().filter(|node| !stuck.contains_key(&node.name)).collect();
    stuck.extend(failures(cx.fleet.each(reachable, unpin).await));
    let operator = || cx.operator.clone();
    ledger.record_all(gone.iter().map(|node| Event::Forgotten { node: node.clone(), operator: operator() }));
    if gone.is_empty() && stuck.is_empty() {
        ledger.record(Event::Closed { how: Closure::Released, operator: operator() });
    }
    ledger.close().await?;
    Ok(stuck)
}

fn failures(results: BTreeMap<NodeName, Result<(), crate::node::Failure>>) -> BTreeMap<NodeName, String> {
    results.into_iter().filter_map(|(node, result)| Some((node, result.err()?.to_string()))).collect()
}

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
        for other in cx
            .catalog
            .others(&key)
            .await
            .and_then(|others| others.all())?
            .iter()
            .filter(|_| replay.change.is_open())
        {
            let stopped: BTreeSet<_> = other.claimed_nodes().map(|node| &node.name).collect();
            let overlaps = |member: &&crate::change::Member| {
                (member.outage.is_some() && stopped.contains(&member.node.name))
                    || member
                        .rows
                        .iter()
                        .any(|(row, entry)| entry.is_held() && other.claims_row(&member.node.name, row))
            };
            if let Some(member) = replay.change.members.values().find(overlaps) {
                return Err(Refusal::Held(format!(
                    "{id} overlaps the open change {} on {}",
                    other.id, member.node.name
                )));
            }
        }
        to.lease.append(copied.len() as u64, rest.into()).await?;
        if store.read_all(&key).await? != whole {
            return Err(StoreError::Unavailable {
                place: store.place(&key),
                cause: "the copy differs from the file".into(),
            }
            .into());
        }
        Ok(files.set_aside(&key)?)
    };
    let moved = copy.await;
    let moved = to.lease.unlock_fleet().await.map_err(Refusal::from).and(moved);
    to.lease.release().await;
    from.lease.release().await;
    moved
}
