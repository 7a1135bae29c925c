//! `log`: what people and watchers have done, over all changes.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::Serialize;

use super::{
    event::{describe, details},
    table,
};
use crate::{
    journal::format::Replay,
    model::{ChangeId, Event, FleetName, Record, RowFilter, RowId, StepState, text},
};

#[derive(Serialize)]
pub struct Entry {
    pub at: Timestamp,
    fleet: FleetName,
    change: ChangeId,
    operator: String,
    what: String,
    reason: String,
}

fn is_news(event: &Event) -> bool {
    use Event as E;
    match event {
        E::Taken { from, .. } => from.is_some(),
        E::RunbookStep { state, .. } => *state == StepState::Begun,
        E::Job { job } => job.undoes,
        E::Gate { passed, .. } => !passed,
        E::Step { .. }
        | E::Restore { .. }
        | E::Roll { .. }
        | E::Runbook { .. }
        | E::RunEnded { .. }
        | E::Override { .. }
        | E::Repaired { .. }
        | E::Contested { .. }
        | E::Left { .. }
        | E::EntryLeft { .. }
        | E::Alarm { .. }
        | E::GivenUp { .. }
        | E::Forgotten { .. }
        | E::Ended(_)
        | E::Closed { .. } => true,
        _ => false,
    }
}

/// Whether the record is about a row that `filter` has. `None` if it names no row.
fn is_about(event: &Event, filter: &RowFilter) -> Option<bool> {
    let has = |row: &RowId| filter.matches(row, None);
    Some(match event {
        Event::Intent { rows, .. } => rows.iter().any(|it| filter.matches(&it.row, it.before.address)),
        Event::Repaired { rows, .. } => rows.iter().any(has),
        Event::Contested { row, .. } => has(row),
        Event::Left { hold, .. } => has(&hold.row),
        _ => return None,
    })
}

/// With a `filter`: the steps and repairs of its rows, and the rest of the runs that have moved one.
pub fn entries(
    Replay { change, records, .. }: &Replay,
    since: Timestamp,
    filter: Option<&RowFilter>,
) -> Vec<Entry> {
    let is_about = |record: &Record| filter.map_or(Some(true), |it| is_about(&record.event, it));
    let about = || records.iter().filter(|it| is_about(it) == Some(true));
    let (steps, has_any) =
        (BTreeSet::from_iter(about().filter_map(|it| it.event.step())), about().next().is_some());
    let (mut all, mut operator, mut reason) = (Vec::new(), "", "");
    for run in records.chunk_by(|_, next| !matches!(next.event, Event::Taken { .. })) {
        let has_moved_one = run.iter().any(|it| is_about(it) == Some(true));
        for record @ Record { at, event } in run {
            match event {
                Event::Taken { by, .. } => (operator, reason) = (&by.operator, ""),
                Event::Step { step } => reason = &step.reason,
                Event::Restore { reason: given, .. } => reason = given,
                Event::Roll { roll } => reason = &roll.reason,
                _ => {}
            }
            let is_wanted = match event {
                Event::Step { step } if filter.is_some() => steps.contains(&step.number),
                Event::Closed { .. } | Event::Forgotten { .. } => has_any,
                _ => is_about(record).unwrap_or(has_moved_one),
            };
            let Some((_, line)) =
                (*at >= since && is_wanted && is_news(event)).then(|| describe(event)).flatten()
            else {
                continue;
            };
            let what = match event {
                Event::Step { step } => format!("{step} on {}", text::count(step.nodes.len(), "node")),
                Event::Restore { part: None, .. } => "restore".into(),
                Event::Restore { .. } => "restore of a part".into(),
                Event::Ended(summary) if !summary.problems.is_empty() || summary.stopped_by.is_some() => {
                    format!("{line}; {}", text::some_of(details(summary), 1))
                }
                _ => line,
            };
            let gives_its_reason = matches!(
                event,
                Event::Step { .. } | Event::Restore { .. } | Event::Roll { .. } | Event::Override { .. }
            );
            all.push(Entry {
                at: *at,
                fleet: change.fleet.clone(),
                change: change.id.clone(),
                operator: operator.into(),
                what,
                reason: if gives_its_reason { reason.into() } else { String::new() },
            });
        }
    }
    all
}

pub fn render(entries: &[Entry], since: Timestamp) -> String {
    if entries.is_empty() {
        return format!("nothing since {}\n", text::utc(since));
    }
    let line = |it: &Entry| {
        [
            text::utc(it.at),
            it.operator.clone(),
            it.change.to_string(),
            it.what.clone() + &text::because(&it.reason),
        ]
    };
    table(["WHEN", "WHO", "CHANGE", "WHAT AND WHY"], entries.iter().map(line))
}
