//! Looks at the counters of every worker of a node. A state bit says where requests should go, and these where they do.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use crate::{
    decide::{
        idle::OldWorkers,
        verdict::{
            Problem,
            traffic::{self, Look},
        },
    },
    model::{Observation, Processes, RowId, Snapshot},
    node::RemoteNode,
};

/// Rows get no traffic if they have had none for this long.
pub const QUIET: Duration = Duration::from_secs(2);
/// How long a reload may take, with the time that its old worker goes on taking requests.
pub const LONGEST_RELOAD: Duration = Duration::from_secs(60);

/// Reads the node once no reload is under way, and its old workers if there is a master to ask or `in_any_case`.
pub async fn look_at_rest(remote: &RemoteNode, in_any_case: bool) -> (Observation, OldWorkers) {
    let began = Instant::now();
    loop {
        let (seen, master) = futures::future::join(remote.look(), remote.ask_master()).await;
        let Observation::Up(snapshot) = &seen else { return (seen, OldWorkers::Unknowable) };
        let master = master
            .ok()
            .flatten()
            .map(|(found, _)| found)
            .filter(|it| it.workers.contains(&snapshot.worker.pid));
        let (is_reloading, old) = match master {
            Some(master) if master.old_workers.is_empty() => (false, OldWorkers::none()),
            Some(_) => (false, remote.old_workers(snapshot.worker.pid).await),
            None => {
                let old = async {
                    let is_asked = in_any_case || remote.node.master_socket.is_some();
                    if is_asked {
                        remote.old_workers(snapshot.worker.pid).await
                    } else {
                        OldWorkers::Unknowable
                    }
                };
                let (is_reloading, old) =
                    futures::future::join(remote.is_changing_workers(snapshot), old).await;
                // The reload may have ended between the read and the list of processes.
                let is_replaced =
                    async || remote.worker.current_at(snapshot.worker, Duration::ZERO).await.is_none();
                (is_reloading == Some(true) || is_replaced().await, old)
            }
        };
        if !is_reloading {
            return (seen, old);
        }
        if began.elapsed() > LONGEST_RELOAD {
            return (Observation::Unknown("a reload is still under way".into()), old);
        }
        tokio::time::sleep(
            (began.elapsed() / 4).clamp(Duration::from_millis(20), Duration::from_millis(500)),
        )
        .await;
    }
}

/// What the master says, if there is one that answers.
pub async fn master(remote: &RemoteNode) -> Option<Processes> {
    Some(remote.ask_master().await.ok()??.0)
}

/// The look that follows `first` after the quiet time.
pub async fn second_look(remote: &RemoteNode, first: &Look, began: Instant) -> Result<Look, String> {
    tokio::time::sleep_until(began + QUIET).await;
    let old = async {
        if first.old.stats().is_empty() {
            first.old.clone()
        } else {
            remote.old_workers(first.current.worker.pid).await
        }
    };
    match futures::future::join(remote.look(), old).await {
        (Observation::Up(current), old) if current.worker == first.current.worker => {
            Ok(Look { current, old })
        }
        (Observation::Up(current), _) => {
            Ok(Look { old: remote.old_workers(current.worker.pid).await, current })
        }
        (Observation::Stopped(why) | Observation::Unknown(why), _) => Err(why),
    }
}

/// The rows that get requests although they are `kept` from clients. An old worker has `patience` to end.
/// Also returns the last read.
pub async fn reached(
    remote: &RemoteNode,
    kept: &BTreeMap<RowId, bool>,
    confirmed: Option<&Snapshot>,
    mut look: Look,
    patience: Duration,
) -> (Observation, Vec<Problem>) {
    let (began, mut found) = (Instant::now(), Vec::new());
    let mut is_in_doubt = traffic::is_in_doubt(kept, confirmed, &look);
    while is_in_doubt {
        let next = match second_look(remote, &look, Instant::now()).await {
            Ok(next) => next,
            Err(why) => return (Observation::Up(look.current), vec![Problem::Unknown(why)]),
        };
        found = traffic::reached(kept, &look, &next);
        let may_end = !found.is_empty()
            && found.iter().all(|it| matches!(it, Problem::OldWorkerServes(_) | Problem::OldClients(_)));
        is_in_doubt = (may_end || next.current.worker != look.current.worker) && began.elapsed() < patience;
        look = next;
    }
    (Observation::Up(Arc::clone(&look.current)), found)
}

/// DRAIN and a weight of 0 let sticky clients in. These are the rows in use to which all clients stick, or to which a rule sends new ones.
async fn stuck_on(remote: &RemoteNode, kept: &BTreeMap<RowId, bool>, now: &Snapshot) -> Vec<Problem> {
    let is_used = |(id, in_maint): &(&RowId, &bool)| {
        !**in_maint && now.rows.get(*id).is_some_and(|row| row.was_used_within(QUIET))
    };
    let used = Vec::from_iter(kept.iter().filter(is_used).map(|(id, _)| id.clone()));
    let config = if used.is_empty() { None } else { remote.config(now.worker).await.ok().flatten() };
    let backend = |id: &RowId| config.as_ref()?.backend(&id.backend);
    let (stuck, others): (Vec<_>, Vec<_>) =
        used.into_iter().partition(|id| backend(id).is_some_and(|it| it.all_stick));
    let mut named =
        Vec::from_iter(others.into_iter().filter(|id| backend(id).is_some_and(|it| it.may_name(&id.server))));
    if !named.is_empty() {
        tokio::time::sleep(QUIET).await;
        let later = remote.look().await;
        let total = |it: &Snapshot, id: &RowId| {
            it.rows.get(id).map(|row| row.total_sessions).filter(|total| *total > 0)
        };
        named.retain(|id| {
            later.snapshot().is_none_or(|later| total(later, id).is_some_and(|it| Some(it) != total(now, id)))
        });
    }
    stuck.into_iter().map(Problem::EveryoneSticks).chain(named.into_iter().map(Problem::Named)).collect()
}

/// A second HAProxy has states of its own, and gets a part of the clients.
pub async fn strays(remote: &RemoteNode, now: &Snapshot) -> Option<Problem> {
    remote.strays(now.worker, true).await.map(Problem::Strays)
}

/// What lets clients reach rows that are `kept` from them, although no counter of the worker's has to show it.
pub async fn ways_around(
    remote: &RemoteNode,
    kept: &BTreeMap<RowId, bool>,
    now: &Snapshot,
    afresh: bool,
) -> Vec<Problem> {
    if kept.is_empty() {
        return Vec::new();
    }
    let (stuck, strays) =
        futures::future::join(stuck_on(remote, kept, now), remote.strays(now.worker, afresh)).await;
    stuck.into_iter().chain(strays.map(Problem::Strays)).collect()
}
