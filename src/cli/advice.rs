//! The last lines of a run: what is left open, and the commands that go on or back.

use std::{collections::BTreeSet, time::Duration};

use super::{exit::Exit, wiring::Shell};
use crate::model::Target;
use crate::{
    change::{Change, Outage, Phase, Rolled},
    engine::{self, Context},
    model::{Action, ChangeId, HolderRole, Instruction, Release, range, text},
    transport::quote,
};

/// How long a watcher that gave way to the run may take to have the change again.
const HANDBACK: Duration = Duration::from_secs(2);

pub async fn advise(shell: &Shell, cx: &Context, id: &ChangeId, exit: Exit, was_watched: bool) {
    let find = async || {
        let known = cx.find(id).await.ok()?;
        Some((known.change.ok()?, known.listing.holder.map(|it| it.doing)))
    };
    let handed_back = async {
        while was_watched && find().await.is_some_and(|(change, holder)| change.holds() && holder.is_none()) {
            cx.catalog.store.changed().await;
        }
    };
    let _ = tokio::time::timeout(HANDBACK, handed_back).await;
    let Some((change, holder)) = find().await else { return };
    let hafleet = shell.invocation();
    let line = |purpose: &str, verb: &str, rest: &str| {
        format!("\n  {:<17}{hafleet} {verb} {id}{rest}", format!("{purpose}:"))
    };
    let (go_on, go_back, go_out) = (
        line("to go on", "resume", ""),
        line("to restore", "restore", ""),
        line("to go out again", "reapply", ""),
    );
    let hold = if holder.is_some() || !change.holds() { String::new() } else { line("to hold", "watch", "") };
    let attended = match holder {
        _ if !change.holds() => "",
        Some(HolderRole::Watch) => " A watcher has it.",
        Some(HolderRole::Rollout) => " Another run has it.",
        None => " Only a running watcher repairs its holds.",
    };
    let absent = cx.stop.run_until_cancelled(engine::absent_machines(cx, &change)).await;
    let absent = Vec::from_iter(absent.into_iter().flatten().map(ToString::to_string));
    let releases = change.rolled.as_ref().map(|it| releases(it, &absent)).unwrap_or_default();
    let mut lines = match (change.runbook(), change.phase()) {
        (Some(progress), _) => {
            let answer = match &progress.in_hand().action {
                Action::Only { instruction: Instruction::Confirm { step, .. } } => {
                    line("to say yes", "resume", &format!(" --confirm {}", quote(&step.to_string())))
                }
                _ => go_on,
            };
            format!("{id} is not over, but at {progress}.{attended}{releases}{answer}{go_back}{hold}")
        }
        (_, Phase::Released | Phase::Idle) if exit == Exit::Done => return,
        (_, Phase::Released | Phase::Idle) => {
            format!("{id} holds nothing.{}", line("the evidence", "report", ""))
        }
        (_, Phase::Restored) if change.steps.is_empty() => {
            format!("{id} is over.{}", line("the evidence", "report", ""))
        }
        (_, Phase::Restored) if change.was_a_job => {
            let back =
                if exit == Exit::Done && absent.is_empty() { ", and everything has returned" } else { "" };
            format!("{id} is over{back}.{releases}{}", line("the evidence", "report", ""))
        }
        _ if change.roll().is_some() => {
            let is_out = |target: &&Target| match target {
                Target::Node { node } => change
                    .members
                    .get(node)
                    .is_some_and(|it| it.outage.as_ref().is_some_and(Outage::has_left)),
                machine => !change.places_of(machine).1.is_empty(),
            };
            let out = Vec::from_iter(
                change.rolled.iter().flat_map(|it| it.roll.batches.iter().flatten()).filter(is_out),
            );
            let out = (!out.is_empty()).then(|| format!(" Still out: {}.", text::some_of(out, 6)));
            format!(
                "{id} is not over.{}{attended}{releases}{go_on}{}{hold}",
                out.unwrap_or_default(),
                match change.rolled.as_ref().is_some_and(|it| it.roll.undo_run.is_some()) {
                    true => line("to undo it", "restore", ""),
                    false => line("to give it up", "restore", ""),
                }
            )
        }
        (_, Phase::Restored) if exit == Exit::Incomplete => {
            format!("{id} is closed, and not all is as it was.{}{go_out}", line("the evidence", "report", ""))
        }
        (_, Phase::Restored) => format!("{id} is restored.{}{go_out}", line("the evidence", "report", "")),
        (_, Phase::Restoring) => format!("{id} is open, and partly restored.{attended}{go_on}{go_out}{hold}"),
        (_, Phase::Holding) if exit != Exit::Incomplete && change.undone().next().is_some() => {
            format!(
                "{id} is open, and holds the rest.{attended}{}{go_out}{hold}",
                line("the rest", "restore", "")
            )
        }
        (_, Phase::Holding) if exit != Exit::Incomplete => format!(
            "{id} is open, and holding.{attended}{hold}{}{go_back}",
            line("to check", "verify", " --holding")
        ),
        (_, Phase::Holding | Phase::Unfinished) => {
            format!("{id} is open, and not done.{attended}{go_on}{go_back}{hold}")
        }
    };
    if change.phase() == Phase::Restored {
        let others = cx.catalog.current(|key| key.fleet == change.fleet).await.unwrap_or_default();
        lines.extend(
            others
                .iter()
                .filter_map(|known| known.change.as_deref().ok())
                .filter(|other| other.holds())
                .map(still_held),
        );
    }
    shell.console.remark(&lines);
}

fn releases(rolled: &Rolled, absent: &[String]) -> String {
    let with = |release| Vec::from_iter(rolled.with(release).into_iter().map(ToString::to_string));
    let unjudged = with(Release::New).into_iter().filter(|it| rolled.unjudged.contains(it)).collect();
    let lines = [
        ("new version:", with(Release::New)),
        ("not judged:", unjudged),
        ("not sure:", with(Release::Unsure)),
        ("old version:", with(Release::Old)),
        ("in no config:", absent.to_vec()),
    ];
    let lines = lines.into_iter().filter(|(_, names)| !names.is_empty());
    lines.map(|(label, names)| format!("\n  {label:<16} {}", range::fold(names))).collect()
}

fn still_held(other: &Change) -> String {
    let (servers, nodes) =
        (BTreeSet::from_iter(other.held().map(|(_, row, _)| &row.server)), other.claimed_nodes().count());
    let entries = other.members.values().flat_map(|it| it.entries.live()).map(|(id, _)| id.to_string());
    let entries = BTreeSet::from_iter(entries);
    let what = [
        (!servers.is_empty()).then(|| text::some_of(&servers, 3)),
        (!entries.is_empty()).then(|| text::some_of(&entries, 3)),
        (nodes > 0).then(|| format!("{} being rolled or shut down", text::count(nodes, "node"))),
    ];
    format!(
        "\nSTILL HELD by the open change {}: {}",
        other.id,
        text::join(what.into_iter().flatten(), ", and ")
    )
}
