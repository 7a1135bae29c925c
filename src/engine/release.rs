//! Ends a change, or removes its pins, without changing any row.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;

use super::{Context, Refusal, evidence, reconciler};
use crate::{
    change::{Change, Hold, Member, claims::Clashes},
    decide::verdict::{Problem, Scope, Verdict},
    journal::Ledger,
    model::{ChangeId, Closure, Event, HolderRole, Node, NodeName, Outcome, RowId},
};

/// One node's pins that are to go, or why its files cannot be read.
pub struct Pinned {
    node: Node,
    paths: BTreeSet<String>,
    pub rows: Result<BTreeSet<RowId>, String>,
}

/// The pins of a change that its journal does not account for.
pub struct Orphans {
    change: Change,
    pub nodes: BTreeMap<NodeName, Pinned>,
}

pub struct Released {
    /// The nodes whose pins remain.
    pub verdict: Verdict,
    /// Such a node stays in the change, unless it is gone for good: it was named, and has not answered at all.
    pub is_done: bool,
}

/// Leaves out the nodes that have none.
async fn find_pins(
    cx: &Context,
    id: &ChangeId,
    files: impl Iterator<Item = (Node, BTreeSet<String>)>,
    goes: impl Fn(&NodeName, &RowId) -> bool,
) -> Result<BTreeMap<NodeName, Pinned>, Refusal> {
    let read = async |(node, paths): (Node, BTreeSet<String>)| {
        let pins = cx.fleet.remote(&node).pins(&paths).await.map_err(|error| error.to_string());
        let rows = pins.map(|pins| {
            pins.into_iter()
                .filter(|(owner, row)| owner == id && goes(&node.name, row))
                .map(|(_, row)| row)
                .collect()
        });
        (node.name.clone(), Pinned { node, paths, rows })
    };
    let found = cx.stop.run_until_cancelled(join_all(files.map(read))).await.ok_or(Refusal::Interrupted)?;
    Ok(found.into_iter().filter(|(_, it)| !it.rows.as_ref().is_ok_and(BTreeSet::is_empty)).collect())
}

/// Takes the change, as it was when the operator was asked.
async fn take(cx: &Context, change: &Change) -> Result<Ledger, Refusal> {
    let ledger = cx
        .open_ledger(&change.id, HolderRole::Rollout)
        .await
        .map_err(|error| Refusal::busy(change, error))?;
    if ledger.read(|now| now.revision) != change.revision {
        ledger.close().await?;
        return Err(Refusal::ChangedMeanwhile(change.id.clone()));
    }
    Ok(ledger)
}

async fn remove(cx: &Context, ledger: &Ledger, nodes: BTreeMap<NodeName, Pinned>) -> Verdict {
    let remove = async |(name, Pinned { node, paths, rows })| {
        let left = match rows {
            Ok(rows) => reconciler::remove_pins(ledger, &cx.fleet.remote(&node), &paths, rows)
                .await
                .err()
                .map(|failure| failure.to_string()),
            Err(why) => Some(why),
        };
        (name, Vec::from_iter(left.map(Problem::Failed)))
    };
    Verdict(join_all(nodes.into_iter().map(remove)).await.into_iter().collect())
}

/// Closes the change, or lets only the nodes in `gone` go.
pub async fn release(cx: &Context, change: &Change, gone: &[NodeName]) -> Result<Released, Refusal> {
    // A roll or an evacuation would return a row that it shares to a baseline that it has from this change.
    let shares = |it: &Change| it.roll().is_some() || it.live_steps().any(|it| it.step.options.at_once);
    let mut shared = Clashes::default();
    for other in cx
        .catalog
        .others(&cx.key(&change.id))
        .await?
        .open
        .iter()
        .filter(|it| shares(it) && gone.is_empty() && !shares(change))
    {
        let is_shared = |(node, row, hold): &(&NodeName, &RowId, &Hold)| {
            !hold.passes && other.holds_field(node, row, hold.field())
        };
        change.held().filter(is_shared).for_each(|(node, row, _)| shared.add(other, node, Some(row)));
    }
    shared.into_result()?;
    let find = async |change: Change| {
        let members =
            cx.without_departed(cx.up_to_date(change.clone(), &Scope::whole())).await.members.into_values();
        // A node that has left the change and come back may have pins, and no rows. But nothing waits for it.
        let leaving = members.filter(|member| {
            (member.has_rows() || member.node.state_file.is_some())
                && (gone.is_empty() || gone.contains(&member.node.name))
        });
        let mut found =
            find_pins(cx, &change.id, leaving.map(|member| (member.node, member.state_files)), |_, _| true)
                .await?;
        found.retain(|name, it| it.rows.is_ok() || change.members[name].has_rows());
        Ok::<_, Refusal>(found)
    };
    let unread =
        find(change.clone()).await?.into_iter().filter_map(|(name, it)| Some((name, it.rows.err()?)));
    let unread: BTreeMap<_, _> = unread.collect();
    if gone.is_empty() && !unread.is_empty() {
        let advice = "Their pins would stay. Nothing was changed; `release ID --node NAME` releases a node that is gone for good.";
        return Err(Refusal::Preflight { nodes: unread, advice });
    }
    let ledger = take(cx, change).await?;
    // A watcher may have pinned more until now.
    ledger.record_all([]);
    let mut now = cx.up_to_date(ledger.read(Clone::clone), &Scope::whole());
    let earlier = now.cut_short.clone();
    now.members.retain(|name, _| !unread.contains_key(name));
    let quiet = async |member: &Member| {
        let has_pins = member.may_have_pins() || member.entries.may_have_pins();
        let leaves = has_pins && (gone.is_empty() || gone.contains(&member.node.name));
        (leaves && !evidence::await_commands(cx, member, &earlier).await).then(|| member.node.name.clone())
    };
    let waited = cx.stop.run_until_cancelled(join_all(now.members.values().map(quiet))).await;
    let leaving = now.members.values().filter(|it| gone.is_empty() || gone.contains(&it.node.name));
    let with_entries = Vec::from_iter(leaving.filter(|it| !it.entries.0.is_empty()).cloned());
    let found = async {
        let in_doubt = waited.ok_or(Refusal::Interrupted)?;
        Ok((in_doubt, find(now).await?))
    };
    let (in_doubt, mut verdict) = match found.await {
        Ok((in_doubt, pinned)) => (in_doubt, remove(cx, &ledger, pinned).await),
        Err(refusal) => return ledger.close().await.map_err(Refusal::from).and(Err(refusal)),
    };
    let unpin = async |member: &Member| {
        let failure =
            reconciler::remove_entry_pins(&ledger, &cx.fleet.remote(&member.node), member).await.err()?;
        Some((member.node.name.clone(), Problem::Failed(failure.to_string())))
    };
    verdict.add(join_all(with_entries.iter().map(unpin)).await.into_iter().flatten());
    verdict.0.extend(in_doubt.into_iter().flatten().map(|name| (name, vec![Problem::InDoubt])));
    let kept = BTreeSet::from_iter(verdict.summary().into_keys());
    verdict.0.extend(unread.into_iter().map(|(name, why)| (name, vec![Problem::Failed(why)])));
    let operator = || cx.operator.clone();
    ledger.record_all(
        gone.iter()
            .filter(|node| !kept.contains(*node))
            .map(|node| Event::Forgotten { node: node.clone(), operator: operator() }),
    );
    ledger.record(match verdict.outcome() {
        Outcome::Done if gone.is_empty() => Event::Closed { how: Closure::Released, operator: operator() },
        _ => Event::Yielded { operator: operator() },
    });
    match ledger.close().await {
        Err(error) if verdict.0.is_empty() => return Err(error.into()),
        Err(error) if !gone.is_empty() => return Err(Refusal::Unrecorded(error)),
        // Pins have gone, so this is no refusal.
        Err(error) => verdict.0.values_mut().for_each(|problems| {
            problems.push(Problem::Failed(format!(
                "the release is not recorded, so a watcher writes them again: {error}"
            )))
        }),
        Ok(()) => return Ok(Released { verdict, is_done: kept.is_empty() }),
    }
    Ok(Released { verdict, is_done: false })
}

/// Looks on `nodes` for pins of `id` whose rows its journal, if it has one, does not have.
pub async fn orphans(cx: &Context, id: &ChangeId, nodes: Vec<Node>) -> Result<Orphans, Refusal> {
    let change = match cx.lookup(id).await? {
        Some(known) => Change::clone(&*known.change?),
        None => Change::new(id.clone(), cx.inventory().name.clone()),
    };
    let files = |node: Node| {
        let recorded =
            change.members.get(&node.name).into_iter().flat_map(|member| member.state_files.clone());
        let paths = recorded.chain(node.state_file.clone()).collect();
        (node, paths)
    };
    let nodes =
        find_pins(cx, id, nodes.into_iter().map(files), |node, row| !change.has_row(node, row)).await?;
    Ok(Orphans { change, nodes })
}

/// The verdict has the nodes on which orphans remain.
pub async fn unpin(cx: &Context, Orphans { change, mut nodes }: Orphans) -> Result<Verdict, Refusal> {
    let ledger = take(cx, &change).await?;
    for (name, pinned) in &mut nodes {
        ledger.read(|now| pinned.rows.iter_mut().for_each(|rows| rows.retain(|row| !now.has_row(name, row))));
    }
    let verdict = remove(cx, &ledger, nodes).await;
    // The journal has no part in orphans, and the verdict has every node that a lost lease has cost.
    let _ = ledger.close().await;
    Ok(verdict)
}
