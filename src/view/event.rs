//! An event as one line for people: in the plain log, on the screen and in the report.

use std::time::Duration;

use crate::model::RampPoint;
use crate::model::{
    Cause, Event, Field, Hook, Milestone, NodeName, Outcome, RunEnd, StepState, Summary, Value, Verification,
    range,
    text::{self, count, some_of},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tone {
    Quiet,
    Plain,
    Good,
    Notable,
    Bad,
}

/// `None` for bookkeeping. The text is safe on a terminal.
pub fn describe(event: &Event) -> Option<(Tone, String)> {
    let on = |node: &Option<NodeName>| node.as_ref().map(|node| format!("{node}: ")).unwrap_or_default();
    let (tone, line) = match event {
        Event::Job { job } if job.undoes => {
            (Tone::Notable, "the roll is being undone, last batch first".into())
        }
        Event::Opened { .. }
        | Event::Job { .. }
        | Event::Position { .. }
        | Event::Settled { .. }
        | Event::EntryIntent { .. }
        | Event::EntrySettled { .. }
        | Event::EntryRebased { .. }
        | Event::Yielded { .. } => {
            return None;
        }
        Event::Taken { by, from: None } => (Tone::Quiet, format!("{} by {}", by.doing, by.operator)),
        Event::Taken { by, from: Some(from) } => {
            (Tone::Notable, format!("{} by {}, taken over from {from}", by.doing, by.operator))
        }
        Event::Step { step } => (Tone::Plain, format!("step {}: {step}", step.number)),
        Event::Restore { operator, reason, .. } => {
            (Tone::Plain, format!("restore by {operator} {reason}").trim_end().into())
        }
        Event::PartRestored { operator } => (Tone::Plain, format!("a part restored by {operator}")),
        Event::Intent { node, rows, .. } => {
            let shares = Vec::from_iter(
                rows.iter()
                    .filter_map(|it| if let Value::Ramp(point) = it.to { Some(point.share) } else { None }),
            );
            // A return with no ramp holds the whole weight only so as to prove the row without it.
            shares.iter().find(|share| **share < RampPoint::END || rows.len() == shares.len())?;
            (
                Tone::Plain,
                format!("{node}: {} to {}% of the weight", count(shares.len(), "row"), shares.iter().min()?),
            )
        }
        Event::Runbook { runbook, operator, plan } => {
            let approvers = text::join(plan.approvals.iter().map(|it| &it.principal), ", ");
            let approved =
                if approvers.is_empty() { approvers } else { format!(", approved by {approvers}") };
            (Tone::Plain, format!("runbook {} applied by {operator}{approved}", runbook.name))
        }
        Event::RunbookStep { number, of, name, text, state: StepState::Begun, .. } => {
            (Tone::Notable, format!("[{number}/{of}] {name}: {text}"))
        }
        Event::RunbookStep { number, of, name, .. } => {
            (Tone::Good, format!("[{number}/{of}] {name} is done"))
        }
        Event::Restored { operator } => {
            (Tone::Plain, format!("restored by {operator}; the runbook is not over"))
        }
        Event::GivenUp { why } => (Tone::Notable, format!("the rest is given up: {why}")),
        Event::Roll { roll } => (
            Tone::Plain,
            format!(
                "roll of {} in {} batches: {}",
                count(roll.batches.concat().len(), roll.kind.noun()),
                roll.batches.len(),
                roll.run
            ),
        ),
        Event::RunStarted { target, .. } => (Tone::Plain, format!("{target}: the command is running")),
        Event::RunEnded { target, end: RunEnd::Succeeded, .. } => {
            (Tone::Good, format!("{target}: the command succeeded"))
        }
        Event::RunEnded { target, end: RunEnd::Skipped, output } => {
            (Tone::Notable, format!("{target}: {output}"))
        }
        Event::RunEnded { target, end, output } => {
            let how =
                if *end == RunEnd::Failed { "the command FAILED" } else { "the command's end is UNKNOWN" };
            (Tone::Bad, format!("{target}: {how}: {output}"))
        }
        Event::BatchDone { number, of } => {
            (Tone::Good, format!("batch {number} of {of} has returned to service"))
        }
        Event::Override { guard, detail } => (Tone::Notable, format!("OVERRIDE {guard}: {detail}")),
        Event::Gate { unjudged: Some(why), detail, .. } => (Tone::Quiet, format!("{why} {detail}")),
        Event::BatchFailed { .. } => (Tone::Bad, "the batch has FAILED its gates".into()),
        Event::Gate { passed: true, detail, .. } => (Tone::Quiet, format!("gates passed {detail}")),
        Event::Gate { passed: false, detail, .. } => (Tone::Bad, format!("GATE FAILS: {detail}")),
        Event::Wave { zone, number, of, nodes, .. } => {
            (Tone::Plain, format!("wave {number} of {of} in {zone}: {}", range::fold(nodes)))
        }
        Event::Kept { node, rows } => {
            (Tone::Bad, format!("{node}: not safe to return, so still held: {}", some_of(rows, 4)))
        }
        Event::MovedOn { node, holds } => {
            let rows = holds.iter().map(|id| &id.row);
            (
                Tone::Notable,
                format!("{node}: no longer held, as the machine has left it: {}", some_of(rows, 4)),
            )
        }
        Event::Left { node, hold, found } => (
            Tone::Notable,
            format!(
                "{node}: {} is left {} {found}: somebody else changed it, or the config did",
                hold.row,
                if hold.field == Field::State { "in" } else { "at" }
            ),
        ),
        Event::EntryLeft { node, entry, found } => (
            Tone::Notable,
            format!("{node}: {entry} is left {}: somebody else changed it", entry.shown(found)),
        ),
        Event::Milestone { node, milestone, .. } => {
            let tone = if *milestone == Milestone::FoundRunning { Tone::Notable } else { Tone::Plain };
            (tone, format!("{node}: {}", passed(milestone)))
        }
        Event::Hook { node, hook: Hook::ConfigIsPaused, status: Some(status @ (0 | 1)), .. } => (
            Tone::Quiet,
            format!("{node}: config management is {}", if *status == 0 { "paused" } else { "running" }),
        ),
        Event::Hook { node, hook, status, output } => {
            let status = status.map_or("did not finish".into(), |status| format!("exited {status}"));
            (Tone::Quiet, format!("{node}: hook {hook} {status} {output}").trim_end().into())
        }
        Event::Done { node, changed, sessions, .. } => {
            let rows = if *changed > 0 {
                format!(", {} changed and read back", count(*changed, "row"))
            } else {
                String::new()
            };
            let open = if *sessions > 0 {
                format!(", {} still open", count(*sessions as usize, "session"))
            } else {
                String::new()
            };
            (Tone::Good, format!("{node}: done{rows}{open}"))
        }
        Event::Failed { node, error, .. } => (Tone::Bad, format!("{node}: FAILED: {error}")),
        Event::Redefined { node } => {
            (Tone::Notable, format!("{}: its entry in the inventory has changed", node.name))
        }
        Event::Doubt { node, .. } => (
            Tone::Notable,
            format!("{node}: an earlier write may still land; nothing is done until that is ruled out"),
        ),
        Event::RuledOut { node } => (Tone::Quiet, format!("{node}: no earlier write can land any more")),
        Event::Newcomer { step, node, .. } => {
            (Tone::Notable, format!("{}: new node, joins step {step}", node.name))
        }
        Event::Forgotten { node, operator } => (Tone::Notable, format!("{node}: released by {operator}")),
        Event::Departed { node } => {
            (Tone::Notable, format!("{node}: the pod is gone, and leaves the change"))
        }
        Event::Reloaded { node, cause, worker } => {
            (Tone::Notable, format!("{node}: {cause}, new worker {}", worker.pid))
        }
        Event::ReloadFailed { node } => {
            (Tone::Notable, format!("{node}: a reload failed; the worker and its holds are unchanged"))
        }
        Event::Repaired { node, cause, rows, entries, exposure_ms } => {
            let entries = entries.iter().map(ToString::to_string);
            let counted =
                (!rows.is_empty()).then(|| count(rows.len(), "row")).into_iter().chain(entries.clone());
            let exposure = format!("exposure at most {}", exposure(*exposure_ms));
            match cause {
                Cause::Drift => (
                    Tone::Bad,
                    format!(
                        "{node}: DRIFT with no reload (a person or a tool): REPAIRED {}, {exposure}",
                        some_of(rows.iter().map(ToString::to_string).chain(entries), 3)
                    ),
                ),
                _ => (
                    Tone::Notable,
                    format!("{node}: REPAIRED {} after {cause}, {exposure}", some_of(counted, 3)),
                ),
            }
        }
        Event::Verified { verification: Verification { operator, asked, nodes, found, .. } } => {
            let what = text::join(["verify", asked, "by", operator].iter().filter(|it| !it.is_empty()), " ");
            match found {
                None => (Tone::Good, format!("{what} passed on {}", count(*nodes, "node"))),
                Some(found) => (Tone::Bad, format!("{what} FAILED: {found}")),
            }
        }
        Event::Contested { node, row } => (
            Tone::Bad,
            format!(
                "{node}: ALARM {row} was changed by somebody else five times in a minute; no longer repairing it"
            ),
        ),
        Event::Lost { node, error } => (Tone::Bad, format!("{node}: LOST: {error}")),
        Event::Blind { node, from, to } => (
            Tone::Notable,
            format!(
                "{node}: seen again; blind for {} from {}",
                text::about(text::between(*from, *to)),
                from.strftime("%H:%M:%S")
            ),
        ),
        Event::Note { node, text } => (Tone::Plain, format!("{}{text}", on(node))),
        Event::Alarm { node, text } => (Tone::Bad, format!("{}ALARM {text}", on(node))),
        Event::Progress { node, text } => (Tone::Quiet, format!("{}{text}", on(node))),
        Event::Ended(summary) => {
            (if summary.outcome == Outcome::Done { Tone::Good } else { Tone::Bad }, headline(summary))
        }
        Event::Closed { how, operator } => (Tone::Plain, format!("{how} by {operator}")),
    };
    Some((tone, text::clean(&line)))
}

/// An upper bound stays one: it is rounded up.
pub fn exposure(millis: u64) -> String {
    let unit = match millis {
        0..1000 => 1,
        1000..10_000 => 100,
        _ => 1000,
    };
    text::about(Duration::from_millis(millis.div_ceil(unit).saturating_mul(unit)))
}

fn passed(milestone: &Milestone) -> &'static str {
    match milestone {
        Milestone::PausingConfig => "pausing config management",
        Milestone::ConfigFoundPaused => "config management is already paused, and not by us",
        Milestone::Leaving { by_hook: false, frontends, .. } if frontends.is_empty() => "staying in rotation",
        Milestone::Leaving { .. } => "leaving the rotation",
        Milestone::Stopping { pids, .. } if pids.is_empty() => "ready for its command",
        Milestone::Stopping { .. } => "stopping HAProxy",
        Milestone::DisablingAtBoot => "keeping HAProxy from starting at the next boot",
        Milestone::Stopped => "stopped, and confirmed",
        Milestone::FoundRunning => "FOUND RUNNING; taking it out again",
        Milestone::Starting => "returning to service",
        Milestone::Joining => "fit to serve",
        Milestone::CannotReopen { .. } => "a frontend cannot be enabled again, so HAProxy is restarted",
        Milestone::InRotation => "in rotation",
        Milestone::ConfigLeftPaused => "config management stays paused for another change",
        Milestone::ConfigResumed => "config management resumed",
    }
}

fn headline(summary: &Summary) -> String {
    let Summary { outcome, nodes, problems, .. } = summary;
    let (rows, took) =
        (count(summary.rows_changed, "row"), text::about(Duration::from_millis(summary.elapsed_ms)));
    match outcome {
        Outcome::Done => format!("done: {} verified, {rows} changed, in {took}", count(*nodes, "node")),
        _ if problems.is_empty() => {
            format!(
                "{}: the run has stopped early, {rows} changed, in {took}",
                outcome.to_string().to_uppercase()
            )
        }
        _ => format!(
            "{}: {} of {} not done, {rows} changed, in {took}",
            outcome.to_string().to_uppercase(),
            problems.len(),
            count(*nodes, "node")
        ),
    }
}

/// The lines under a run's last one: every node that is not done, and why.
pub fn details(summary: &Summary) -> Vec<String> {
    let mut lines = Vec::from_iter(summary.stopped_by.iter().map(|why| format!("stopped: {why}")));
    lines.extend(range::by_text(&summary.problems).into_iter().map(|(nodes, why)| format!("{nodes}: {why}")));
    if summary.sessions > 0 {
        lines.push(format!(
            "{} still open on the rows taken out",
            count(summary.sessions as usize, "session")
        ));
    }
    if !summary.old_workers_counted && summary.outcome != Outcome::Interrupted {
        lines
            .push("sessions on old workers are unknown: they are not counted without an answer from the master socket".into());
    }
    lines.iter().map(|line| text::clean(line)).collect()
}
