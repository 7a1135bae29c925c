//! A batch's command, run once for each of its machines or nodes while they are out.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{FutureExt, future::join_all};
use tokio_util::sync::CancellationToken;

use super::{loading::Before, output::Output};
use crate::{
    change::Lifecycle,
    decide::verdict,
    engine::{
        Failure, pace::Halt, reconciler::NodeReconciler, reconcilers::Reconcilers, session::ChangeSession,
        stage,
    },
    model::{
        Batch, Event, NodeName, Period, RollKind, Row, RowId, RunEnd, RunMark, ServerName, Snapshot, Target,
        text,
    },
    node::{NodeError, retry},
    transport::{self, TIMED_OUT, TransportError, deploy::DeployEnd, quote},
};

/// Succeeds if every command of the batch has, now or earlier. Returns what went on serving meanwhile.
pub async fn run(reconcilers: &Reconcilers, batch: &Batch) -> Result<Option<String>, Halt> {
    let ChangeSession { cx, ledger, .. } = &*reconcilers.session;
    if reconcilers.session.halt.get().is_cancelled() {
        return Err(Halt::Interrupted);
    }
    reconcilers.all().iter().for_each(|it| it.not_held.set(BTreeSet::new()));
    let to_run =
        || ledger.read(|change| Vec::from_iter(change.job.iter().flat_map(|job| job.to_run(batch)).cloned()));
    let run = async |(place, planned): (usize, Target)| {
        let (earlier, held) = ledger.read(|change| {
            (change.job.as_ref().and_then(|job| job.run_of(&planned)).cloned(), change.as_held(&planned))
        });
        let is_a_retry = earlier.is_some();
        // Only the operator can say what has become of such a command.
        if earlier.as_ref().is_some_and(|run| run.end == RunEnd::Unknown) {
            return;
        }
        // A machine that the roll's own command has taken out of every config still has to be undone.
        let has_dropped_out = || {
            let held_at = ledger.read(|change| {
                let holds = change.members.values().flat_map(|member| member.holds.states());
                let its = holds.filter(
                    |(id, _)| matches!(&planned, Target::Name { server, .. } if *server == id.server),
                );
                BTreeSet::from_iter(its.filter_map(|(_, hold)| hold.before.address))
            });
            // A server of another name on another port is another machine, unless it is a slot.
            let is_a_neighbour = |id: &RowId, row: &Row| {
                matches!(&planned, Target::Name { server, .. } if *server != id.server)
                    && row.name.is_none()
                    && !held_at.is_empty()
                    && row.address().is_some_and(|at| !held_at.contains(&at))
            };
            let is_there = |seen: &Arc<Snapshot>| {
                seen.rows.iter().filter(|(id, row)| !is_a_neighbour(id, row)).any(|(_, row)| {
                    row.address().is_some_and(|at| Some(at.ip().to_canonical()) == planned.address())
                })
            };
            ledger.read(|change| change.roll().is_some_and(|job| job.job.undoes))
                && !last_seen(reconcilers).values().any(is_there)
        };
        let unheld = || earlier.map(|run| run.target).or_else(|| has_dropped_out().then(|| planned.clone()));
        let Some(target) = held.or_else(|| unheld().filter(|it| !matches!(it, Target::Node { .. }))) else {
            return ledger.record(Event::RunEnded {
                target: planned,
                end: RunEnd::Skipped,
                output: "not run: it has left the fleet".into(),
            });
        };
        let ran = match &target {
            Target::Node { node } => on_node(&reconcilers.of(node), batch, &target, is_a_retry).await,
            Target::Step { .. } => return,
            Target::Name { server, .. } | Target::Address { server, .. } => {
                here(reconcilers, batch, place, server, &target).await
            }
        };
        match ran {
            Ok((end, output)) => {
                ledger.record(Event::RunEnded { target: target.clone(), end, output });
                if let (Target::Node { node }, RunEnd::Failed) = (&target, end)
                    && let Err(why) = Box::pin(reconcilers.of(node).stay_out_of_rotation()).await
                {
                    cx.sink.alarm(Some(node), format!("it may be in rotation: {why}"));
                }
            }
            Err(Failure::Interrupted) => {}
            Err(failure) => cx.sink.alarm(None, format!("{target}: the command has not run: {failure}")),
        }
    };
    to_its_end(reconcilers, join_all(to_run().into_iter().enumerate().map(run))).await;
    let not_held = reconcilers
        .all()
        .into_iter()
        .flat_map(|it| it.not_held.get().into_iter().map(move |row| format!("{row} on {}", it.name())));
    let not_held = name_not_held(not_held.collect());
    match to_run() {
        _ if cx.stop.is_cancelled() => Err(Halt::Interrupted),
        left if left.is_empty() => ledger.check().await.map(|()| not_held).map_err(Halt::because),
        left => Err(Halt::Stopped(format!("the command has not succeeded for {}", text::some_of(left, 6)))),
    }
}

/// A command is never cut short, so the holds have to be kept after an interruption too.
pub async fn to_its_end<T>(reconcilers: &Reconcilers, command: impl Future<Output = T>) -> T {
    let (session, over) = (&reconcilers.session, CancellationToken::new());
    let halt = session.halt.get();
    let go_on_repairing = async {
        if over.run_until_cancelled(halt.cancelled()).await.is_some() && session.cx.stop.is_cancelled() {
            reconcilers.outlast_interruptions().await;
        }
    };
    futures::future::join(command.inspect(|_| over.cancel()), go_on_repairing).await.0
}

/// Each node as it was last read.
pub fn last_seen(reconcilers: &Reconcilers) -> BTreeMap<NodeName, Arc<Snapshot>> {
    reconcilers.all().iter().filter_map(|it| Some((it.name().clone(), it.remote.worker.last()?))).collect()
}

/// Rows of the batch in hand that somebody has returned, or that have had requests since `before`
/// whoever has repaired them since.
pub fn served_since(reconcilers: &Reconcilers, before: &BTreeMap<NodeName, Arc<Snapshot>>) -> Option<String> {
    let now = last_seen(reconcilers);
    let has_had_requests = |node: &NodeName, row: &RowId| {
        let (before, now) =
            before.get(node).zip(now.get(node)).filter(|(before, now)| before.worker == now.worker)?;
        Some(before.rows.get(row)?.total_sessions < now.rows.get(row)?.total_sessions)
    };
    reconcilers.session.ledger.read(|change| {
        let began = change.roll()?.batch_began;
        let states = change
            .members
            .iter()
            .flat_map(|(node, it)| it.holds.states().iter().map(move |(row, hold)| (node, row, hold)));
        let served = states.filter(|(node, row, hold)| {
            hold.last_step >= began
                && (hold.lifecycle == Lifecycle::Left
                    || (hold.is_out()
                        && !change.accepts_persistent_clients(hold)
                        && has_had_requests(node, row) == Some(true)))
        });
        name_not_held(served.map(|(node, row, _)| format!("{row} on {node}")).collect())
    })
}

fn name_not_held(rows: Vec<String>) -> Option<String> {
    (!rows.is_empty()).then(|| format!("NOT held while the command ran: {}", text::some_of(rows, 4)))
}

fn end_of(end: DeployEnd, limit: Period) -> (RunEnd, String) {
    match end {
        DeployEnd::Exited(0) => (RunEnd::Succeeded, String::new()),
        DeployEnd::Exited(status) => (RunEnd::Failed, format!("exit status {status}")),
        DeployEnd::Killed => (RunEnd::Failed, "ended by a signal".into()),
        DeployEnd::WantedTerminal => (
            RunEnd::Failed,
            "it has tried to use the terminal, as for a password, and cannot have that".into(),
        ),
        DeployEnd::TimedOut => (RunEnd::Failed, format!("it timed out after {limit}")),
    }
}

async fn here(
    reconcilers: &Reconcilers,
    batch: &Batch,
    place: usize,
    server: &ServerName,
    target: &Target,
) -> Result<(RunEnd, String), Failure> {
    let ChangeSession { ledger, key, .. } = &*reconcilers.session;
    for reconciler in reconcilers.all().into_iter().filter(|_| matches!(target, Target::Name { .. })) {
        let seen = reconciler.remote.worker.last();
        seen.and_then(|seen| ledger.read(|change| verdict::serves_under_another_name(change, server, &seen)))
            .map_or(Ok(()), Err)?;
    }
    let (ports, backends) = ledger.read(|change| change.places_of(target));
    let environment = [
        ("HAFLEET_PORT", ports.first().map(u16::to_string).unwrap_or_default()),
        ("HAFLEET_BACKENDS", text::join(backends, " ")),
        ("HAFLEET_SERVER", server.to_string()),
        ("HAFLEET_ADDRESS", target.address().map(|address| address.to_string()).unwrap_or_default()),
        ("HAFLEET_CHANGE", key.id.to_string()),
        ("HAFLEET_BATCH", batch.number.to_string()),
    ];
    let place = format!("{}-{place}", batch.number);
    on_this_machine(&reconcilers.session, target, &place, &batch.command, &environment, batch.timeout).await
}

/// `place` tells it from the other commands of the run.
pub async fn on_this_machine(
    ChangeSession { cx, ledger, .. }: &ChangeSession,
    target: &Target,
    place: &str,
    command: &str,
    environment: &[(&str, String)],
    limit: Period,
) -> Result<(RunEnd, String), Failure> {
    let word = format!("hafleet-command-{}-{}-{place}.", cx.pid, ledger.holder.since.as_millisecond());
    // The shell has to stay, with the word in its arguments, for as long as the command runs.
    let line = format!(": {word}; (eval {}); exit $?", quote(&cx.setting.get().here(command)));
    ledger.record(Event::RunStarted {
        target: target.clone(),
        boot: None,
        mark: Some(RunMark { host: cx.host.clone(), word }),
    });
    ledger.check().await?;
    let mut output = Output::new(&cx.sink, target);
    Ok(
        match cx
            .fleet
            .network
            .deploy_here(&line, environment, limit.0, &mut |bytes| output.print(bytes))
            .await
        {
            Ok(end) => end_of(end, limit),
            Err(error) => (RunEnd::Failed, format!("it cannot be started: {error}")),
        },
    )
}

async fn on_node(
    reconciler: &NodeReconciler,
    batch: &Batch,
    target: &Target,
    is_a_retry: bool,
) -> Result<(RunEnd, String), Failure> {
    let (remote, halt) = (&reconciler.remote, reconciler.session.halt.get());
    stage::make_sure_it_is_out(reconciler).await?;
    let (mut boot, mut before) = (None, None);
    // All this takes time on a slow link, so the look at the node comes last. A node that has had to leave again
    // has another boot or worker to compare with.
    for _ in 0..2 {
        reconciler.await_earlier_commands().await?;
        if batch.kind == RollKind::Reboots {
            Box::pin(stage::make_it_safe_to_reboot(reconciler)).await?;
            boot = Some(retry::briefly(remote.timeout, || remote.boot_id()).await?);
        } else {
            before = Some(Before::of(remote, is_a_retry).await);
        }
        if !stage::make_sure_it_is_out(reconciler).await? {
            break;
        }
    }
    reconciler.working("running the command");
    let deadline = tokio::time::Instant::now() + batch.timeout.0;
    let started = Event::RunStarted { target: target.clone(), boot: boot.clone(), mark: None };
    let run = async {
        let mut output = Output::new(&reconciler.session.cx.sink, target);
        let command = reconciler.session.cx.setting.get().on_a_node(&batch.command);
        reconciler
            .run_once(&command, batch.number, batch.timeout.0, started, &mut |bytes| output.print(bytes))
            .await
    };
    let ended = |ran: Result<transport::Output, NodeError>| match ran {
        Ok(ran) => {
            let end = match ran.status() {
                Some(TIMED_OUT) if tokio::time::Instant::now() >= deadline => DeployEnd::TimedOut,
                status => status.map_or(DeployEnd::Killed, DeployEnd::Exited),
            };
            end_of(end, batch.timeout)
        }
        Err(error @ NodeError::Transport(TransportError::TimedOut { .. })) => {
            (RunEnd::Unknown, format!("{error}, and may still be running"))
        }
        Err(error) => (RunEnd::Unknown, error.to_string()),
    };
    if let Some(before) = before {
        let (end, output) = ended(run.await?);
        let failed = if end == RunEnd::Succeeded { before.not_loaded(remote).await } else { None };
        return Ok(failed.map_or((end, output), |why| (RunEnd::Failed, why.to_string())));
    }

    // The old boot may go on answering for a while, and the connection may hang when it goes.
    let rebooted = async {
        while !remote.boot_id().await.is_ok_and(|now| Some(now) != boot) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    let failed = async {
        let (end, output) = ended(run.await?);
        if end != RunEnd::Failed {
            reconciler.working("awaiting a new boot");
            halt.run_until_cancelled(tokio::time::sleep_until(deadline)).await.ok_or(Failure::Interrupted)?;
            return Ok((RunEnd::Unknown, format!("no new boot in {}", batch.timeout)));
        }
        Ok((end, output))
    };
    tokio::select! { biased; ended = failed => ended, () = rebooted => Ok((RunEnd::Succeeded, "it has rebooted".into())) }
}
