//! The roll's command, run once for each machine or node of a batch while the change is held.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;

use crate::{
    change::RollProgress,
    decide::roll::{self, Next},
    engine::{
        Context, Failure, Refusal, reconciler::NodeReconciler, reconcilers::Reconcilers,
        session::ChangeSession,
    },
    model::{ChangeId, Event, HolderRole, Outcome, RollKind, RunEnd, Target, keyword},
    node::{NodeError, retry},
    transport::{Output, TransportError},
};

keyword!(
    /// What to make of a command whose end is not known.
    UnknownRun { Again = "again", Done = "done" }
);

/// The targets about which the operator has to be asked. A node with a new boot id has rebooted.
pub async fn unknown_runs(cx: &Context, id: &ChangeId) -> Result<Vec<Target>, Refusal> {
    let (change, mut unknown) = (cx.find(id).await?.change?, Vec::new());
    let Some(progress) = &change.roll else { return Ok(unknown) };
    for target in progress.batch().iter().filter(|target| progress.end_of(target) == Some(RunEnd::Unknown)) {
        let rebooted = match (target, progress.boot_of(target)) {
            (Target::Node { node }, Some(before)) => match change.members.get(node) {
                Some(member) => cx.fleet.remote(&member.node).boot_id().await.is_ok_and(|now| now != before),
                None => false,
            },
            _ => false,
        };
        unknown.extend((!rebooted).then(|| target.clone()));
    }
    Ok(unknown)
}

/// `Done` if every command of the batch has now succeeded.
pub async fn run_batch(
    cx: &Arc<Context>,
    id: &ChangeId,
    done: usize,
    unknown: Option<UnknownRun>,
) -> Result<Outcome, Refusal> {
    let ledger = cx.open_ledger(id, HolderRole::Rollout).await?;
    let progress = ledger.read(|change| {
        change.roll.clone().filter(|progress| progress.done == done && roll::next(change) == Next::Run)
    });
    let Some(progress) = progress else {
        ledger.close().await?;
        return Err(Refusal::Overtaken(id.clone()));
    };
    ledger.record_all([]);
    let session = ChangeSession::begin(cx, ledger, None, None);
    let reconcilers = Reconcilers::new(session.clone());
    let holding = session.ledger.read(|change| {
        Vec::from_iter(
            change.members.iter().filter(|(_, member)| member.holds()).map(|(name, _)| name.clone()),
        )
    });
    holding.iter().for_each(|name| drop(reconcilers.of(name)));

    let run = async |target: &Target| {
        let is_member = |node| session.ledger.read(|change| change.members.contains_key(node));
        let ran = match target {
            Target::Node { node } if is_member(node) => {
                on_node(&reconcilers.of(node), &progress, target, unknown).await
            }
            Target::Node { .. } => Ok(Some((RunEnd::Succeeded, "not run: the node has been let go".into()))),
            Target::Name { .. } | Target::Address { .. } => here(&session, &progress, target, unknown).await,
        };
        match ran {
            Ok(Some((end, output))) => {
                session.ledger.record(Event::RunEnded { target: target.clone(), end, output })
            }
            Ok(None) | Err(Failure::Interrupted) => {}
            Err(failure) => cx.sink.alarm(None, format!("{target}: the command has not run: {failure}")),
        }
    };
    join_all(progress.to_run().map(run)).await;
    let finished = session.ledger.read(|change| roll::next(change) == Next::BringBack);
    reconcilers
        .end(|session| session.ledger.record(Event::Yielded { operator: cx.operator.clone() }))
        .await?;
    Ok(match finished {
        true => Outcome::Done,
        false if cx.stop.is_cancelled() => Outcome::Interrupted,
        false => Outcome::Incomplete,
    })
}

type Ended = Result<Option<(RunEnd, String)>, Failure>;

/// What is to be recorded instead of running the command, if it is not to be run.
fn instead(
    progress: &RollProgress,
    target: &Target,
    unknown: Option<UnknownRun>,
) -> Option<Option<(RunEnd, String)>> {
    match (progress.end_of(target), unknown) {
        (Some(RunEnd::Unknown), None) => Some(None),
        (Some(RunEnd::Unknown), Some(UnknownRun::Done)) => {
            Some(Some((RunEnd::Succeeded, "by the operator's word".into())))
        }
        _ => None,
    }
}

fn end_of(output: &Output) -> (RunEnd, String) {
    match output.status() {
        Some(0) => (RunEnd::Succeeded, output.tail()),
        Some(status) => (RunEnd::Failed, format!("exit status {status}: {}", output.tail())),
        None => (RunEnd::Failed, format!("ended by a signal: {}", output.tail())),
    }
}

async fn here(
    session: &ChangeSession,
    progress: &RollProgress,
    target: &Target,
    unknown: Option<UnknownRun>,
) -> Ended {
    if let Some(ended) = instead(progress, target, unknown) {
        return Ok(ended);
    }
    let (server, address) = match target {
        Target::Name { server, address } => (server, *address),
        Target::Address { address, server } => (server, Some(*address)),
        Target::Node { .. } => return Ok(None),
    };
    let environment = [
        ("HAFLEET_SERVER", server.to_string()),
        ("HAFLEET_ADDRESS", address.map(|address| address.to_string()).unwrap_or_default()),
        ("HAFLEET_CHANGE", session.key.id.to_string()),
        ("HAFLEET_BATCH", (progress.done + 1).to_string()),
    ];
    session.ledger.record(Event::RunStarted { target: target.clone(), boot: None });
    session.ledger.check().await?;
    Ok(Some(
        match session
            .cx
            .fleet
            .network
            .run_here(&progress.roll.run, &environment, progress.roll.run_timeout.0)
            .await
        {
            Ok(output) => end_of(&output),
            Err(error) => (RunEnd::Failed, error.to_string()),
        },
    ))
}

async fn on_node(
    reconciler: &NodeReconciler,
    progress: &RollProgress,
    target: &Target,
    unknown: Option<UnknownRun>,
) -> Ended {
    let (roll, remote) = (&progress.roll, &reconciler.remote);
    let mut boot = None;
    if roll.kind == RollKind::Reboots {
        boot = Some(retry::briefly(remote.timeout, || remote.boot_id()).await?);
        if progress.boot_of(target).is_some_and(|before| Some(before) != boot.as_deref())
            && progress.end_of(target) == Some(RunEnd::Unknown)
        {
            return Ok(Some((RunEnd::Succeeded, "it has rebooted".into())));
        }
    }
    if let Some(ended) = instead(progress, target, unknown) {
        return Ok(ended);
    }
    reconciler.working("running the command");
    let deadline = tokio::time::Instant::now() + roll.run_timeout.0;
    let started = Event::RunStarted { target: target.clone(), boot: boot.clone() };
    let run = reconciler.run_once(&roll.run, progress.done + 1, roll.run_timeout.0, started);
    let ended = |ran: Result<Output, NodeError>| match ran {
        Ok(output) => end_of(&output),
        Err(error @ NodeError::Transport(TransportError::TimedOut { .. })) => {
            (RunEnd::Unknown, format!("{error}, and may still be running"))
        }
        Err(error) => (RunEnd::Unknown, error.to_string()),
    };
    let Some(before) = boot else { return Ok(Some(ended(run.await?))) };
    // The old boot may go on answering for a while, and the connection may hang when it goes.
    let rebooted = async {
        while !remote.boot_id().await.is_ok_and(|now| now != before) {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    let failed = async {
        let (end, output) = ended(run.await?);
        if end != RunEnd::Failed {
            reconciler.working("awaiting a new boot");
            reconciler.unless_halted(tokio::time::sleep_until(deadline)).await?;
            return Ok(Some((RunEnd::Unknown, format!("no new boot in {}", roll.run_timeout))));
        }
        Ok(Some((end, output)))
    };
    tokio::select! { biased; ended = failed => ended, () = rebooted => Ok(Some((RunEnd::Succeeded, "it has rebooted".into()))) }
}
