//! The evidence for the ticket, made from the journal alone.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    event::{describe, details, exposure},
    markup::{literal, section},
};
use crate::{
    change::{Change, Hold, Lifecycle, Member},
    journal::{Listing, format::Replay},
    model::{
        Admin, EntryId, Event, Field, Record, RunEnd, Value, Verification,
        range::{by_text, fold},
        text::{self, utc},
    },
};

pub fn render(replay: &Replay, listing: &Listing, verifies: &[Verification]) -> String {
    let Past { let_go, earlier } = Past::of(replay);
    let Replay { change, records, .. } = replay;
    let mut out = format!("# Change {} on {}\n\n", literal(&change.id), literal(&change.fleet));
    let repairs = || {
        records.iter().filter_map(|record| match record.event {
            Event::Repaired { exposure_ms, .. } => Some(exposure_ms),
            _ => None,
        })
    };
    let time = |record: Option<&Record>| record.map(|record| utc(record.at));
    let facts = [
        ("State", Some(change.phase().to_string())),
        (
            "Let go, and NOT restored",
            (!let_go.is_empty()).then(|| fold(let_go.iter().map(|member| &member.node.name))),
        ),
        (
            "Watched",
            change.holds().then(|| {
                listing
                    .holder
                    .as_ref()
                    .map_or("by NOBODY, so a hold may have lapsed unrecorded".into(), |holder| {
                        format!("by {holder}")
                    })
            }),
        ),
        (
            "Runbook",
            change
                .runbook
                .as_ref()
                .map(|it| format!("{} at {it}", if it.is_given_up { "GIVEN UP" } else { "NOT OVER," })),
        ),
        ("Operator", change.steps.first().map(|first| first.step.operator.clone())),
        ("Reason", Some(change.reason().to_owned()).filter(|reason| !reason.is_empty())),
        ("Opened", time(records.first())),
        ("Last record", time(records.last())),
        ("Last verified", change.verified.max(listing.verified).map(utc)),
        ("Last failed verify", listing.failed.last().map(|failed| utc(failed.at))),
        ("Drill", super::drill::Drill::of(records).map(|drill| drill.to_string())),
        ("Expires", change.expires().map(utc)),
        (
            "Repairs",
            repairs()
                .max()
                .map(|worst| format!("{}, longest exposure at most {}", repairs().count(), exposure(worst))),
        ),
    ];
    out.extend(
        facts
            .iter()
            .filter_map(|(name, value)| Some(format!("- **{name}:** {}\n", literal(value.as_ref()?)))),
    );

    out += &super::runbook::evidence(records);
    let mut in_a_job = false;
    let steps = records.iter().filter_map(|record| {
        in_a_job = matches!(record.event, Event::Job { .. })
            || (in_a_job && !matches!(record.event, Event::Closed { .. } | Event::Restored { .. }));
        let Event::Step { step } = &record.event else { return None };
        Some([
            step.number.to_string(),
            utc(record.at),
            step.operator.clone(),
            if in_a_job { step.to_string() } else { super::command_line::of_step(step, &change.id) },
            fold(step.nodes.iter().map(|node| &node.name)),
            step.reason.clone(),
        ])
    });
    section(&mut out, "Steps", ["Step", "Time", "Operator", "Command", "Nodes", "Reason"], steps);
    section(
        &mut out,
        "Rows before and after",
        ["Rows", "Nodes", "Before", "During", "After"],
        rows(replay, &earlier, &let_go),
    );
    let members = || change.members.values().chain(&earlier);
    let weights = members().flat_map(|member| {
        member.holds.of(Field::Weight).iter().map(move |(row, hold)| {
            let number = |value: Value| value.weight(hold.before.configured_weight).unwrap_or_default();
            (&member.node.name, (row, number(hold.baseline), number(hold.want), hold.lifecycle))
        })
    });
    let weights = by_text(weights).into_iter().map(|(nodes, (row, before, now, lifecycle))| {
        let after = match lifecycle {
            Lifecycle::Live | Lifecycle::Restoring => format!("{now} (held)"),
            Lifecycle::Left => "changed by somebody else, left".into(),
            Lifecycle::Restored | Lifecycle::Released => now.to_string(),
        };
        [row.to_string(), nodes, before.to_string(), after]
    });
    if members().any(|member| !member.holds.of(Field::Weight).is_empty()) {
        section(&mut out, "Weights", ["Row", "Nodes", "Before", "After"], weights);
    }
    let entries = members().flat_map(|member| {
        member.entries.0.iter().map(|(id, hold)| {
            let after = format!(
                "{} ({})",
                id.shown(&hold.want),
                if hold.is_live() { "held" } else { hold.lifecycle.into() }
            );
            (&member.node.name, (id, id.shown(&hold.baseline), after))
        })
    });
    let entries = by_text(entries);
    if !entries.is_empty() {
        let row = |(nodes, (id, before, after)): (_, (&EntryId, _, _))| {
            [id.table.clone(), id.key.clone(), nodes, before, after]
        };
        section(
            &mut out,
            "Entries",
            ["File", "Key", "Nodes", "Before", "After"],
            entries.into_iter().map(row),
        );
    }
    if !let_go.is_empty() {
        let left = |member: &Member| {
            let rows = member.holds.all().filter(|hold| hold.is_out()).count();
            let yes = |it: bool| if it { "YES" } else { "no" }.into();
            [
                member.node.name.to_string(),
                rows.to_string(),
                yes(member.outage.is_some()),
                yes(member.config_paused.is_some()),
            ]
        };
        section(
            &mut out,
            "Nodes released",
            ["Node", "Rows left out", "Left shut down", "Config management left paused"],
            let_go.iter().map(left),
        );
    }

    let verifies = Vec::from_iter(
        verifies.iter().map(|it| Record { at: it.at, event: Event::Verified { verification: it.clone() } }),
    );
    let mut records = Vec::from_iter(records.iter().chain(&verifies));
    records.sort_by_key(|record| record.at);
    let mut part = |title, wanted: fn(&Event) -> bool| {
        let line = |record: &Record| {
            let mut line = describe(&record.event)?.1;
            if let Event::Ended(summary) = &record.event {
                line.extend(details(summary).into_iter().map(|detail| format!("; {detail}")));
            }
            Some([utc(record.at), line])
        };
        section(
            &mut out,
            title,
            ["Time", "Event"],
            records.iter().copied().filter(|record| wanted(&record.event)).filter_map(line),
        );
    };
    use Event as E;
    part("Waves and runs", |event| {
        matches!(
            event,
            E::Taken { .. }
                | E::Step { .. }
                | E::Restore { .. }
                | E::Wave { .. }
                | E::Ended(_)
                | E::Closed { .. }
                | E::Restored { .. }
                | E::Runbook { .. }
                | E::RunbookStep { .. }
                | E::Roll { .. }
                | E::RunStarted { .. }
                | E::RunEnded { .. }
                | E::BatchDone { .. }
                | E::Intent { .. }
                | E::EntryIntent { .. }
                | E::GivenUp { .. }
                | E::PartRestored { .. }
                | E::Newcomer { .. }
                | E::Redefined { .. }
                | E::Forgotten { .. }
                | E::Departed { .. }
        )
    });
    part("Verifies", |event| matches!(event, E::Verified { .. }));
    part("Failures", |event| {
        matches!(
            event,
            E::Failed { .. }
                | E::Kept { .. }
                | E::Gate { passed: false, .. }
                | E::BatchFailed { .. }
                | E::ReloadFailed { .. }
                | E::Alarm { .. }
                | E::Verified { verification: Verification { found: Some(_), .. } }
                | E::RunEnded { end: RunEnd::Failed | RunEnd::Unknown, .. }
                | E::Repaired { .. }
                | E::Contested { .. }
        )
    });
    part("Overrides", |event| matches!(event, E::Override { .. }));
    part("Reloads, drift and repairs", |event| {
        matches!(
            event,
            E::Reloaded { .. }
                | E::ReloadFailed { .. }
                | E::Repaired { .. }
                | E::Contested { .. }
                | E::Left { .. }
                | E::MovedOn { .. }
        )
    });
    part("Blind times", |event| {
        matches!(event, E::Lost { .. } | E::Blind { .. } | E::Doubt { .. } | E::RuledOut { .. })
    });
    part("Nodes, hooks and notes", |event| {
        matches!(event, E::Milestone { .. } | E::Hook { .. } | E::Note { .. })
    });
    out
}

/// What the change itself no longer has.
#[derive(Default)]
struct Past {
    /// The nodes that `release --node` has let go, as they were then.
    let_go: Vec<Member>,
    /// The nodes as each restore left them that a new step has followed.
    earlier: Vec<Member>,
}

impl Past {
    fn of(replay: &Replay) -> Self {
        let (mut change, mut past) =
            (Change::new(replay.change.id.clone(), replay.change.fleet.clone()), Self::default());
        // A journal whose first volumes are missing cannot be folded from its records.
        for record in
            replay.records.iter().take_while(|_| matches!(replay.records[0].event, Event::Opened { .. }))
        {
            match &record.event {
                Event::Forgotten { node, .. } => {
                    past.let_go.extend(change.members.get(node).filter(|it| it.is_touched()).cloned())
                }
                Event::Step { step } if change.closed.is_some() && step.repeats.is_none() => {
                    past.earlier.extend(change.members.values().cloned())
                }
                _ => {}
            }
            change.apply(record);
        }
        past
    }
}

fn rows(replay: &Replay, earlier: &[Member], let_go: &[Member]) -> Vec<[String; 5]> {
    let (mut during, mut found) = (BTreeMap::new(), BTreeMap::new());
    for record in &replay.records {
        match &record.event {
            Event::Intent { stage: crate::model::Stage::Do(_), node, rows, .. } => during.extend(
                rows.iter()
                    .filter(|it| it.field() == Field::State)
                    .map(|it| ((node, &it.row), it.to.admin())),
            ),
            Event::Left { node, hold, found: Value::State(state) } => {
                found.extend([((node, &hold.row), *state)])
            }
            _ => {}
        }
    }
    let mut by_row = BTreeMap::<_, BTreeSet<_>>::new();
    for (member, is_gone) in replay
        .change
        .members
        .values()
        .chain(earlier)
        .map(|member| (member, false))
        .chain(let_go.iter().map(|member| (member, true)))
    {
        let node = &member.node.name;
        for (row, entry) in member.holds.states() {
            let before = entry.baseline.admin().label().to_owned()
                + if entry.before.config_disabled { " (disabled in config)" } else { "" };
            let states = (
                before,
                during.get(&(node, row)).map_or("", |state| state.label()),
                if is_gone && entry.is_held() {
                    format!("{} (no longer held)", entry.strictest().label())
                } else {
                    after(entry, found.get(&(node, row)))
                },
            );
            by_row.entry((states, row)).or_default().insert(node);
        }
    }
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for ((states, row), nodes) in by_row {
        alike.entry((fold(nodes), states)).or_default().push(row);
    }
    alike
        .into_iter()
        .map(|((nodes, (before, during, after)), rows)| {
            [text::join(rows, ", "), nodes, before, during.into(), after]
        })
        .collect()
}

fn after(entry: &Hold, found: Option<&Admin>) -> String {
    let want = entry.want.admin().label();
    match entry.lifecycle {
        Lifecycle::Left => {
            format!("{} (changed by somebody else, left)", found.map_or("unknown", |state| state.label()))
        }
        Lifecycle::Restored if entry.passes => format!("{want} (passed to another change)"),
        Lifecycle::Restored => format!("{want} (restored)"),
        _ if entry.from.is_some() => format!("unknown ({want} was not read back)"),
        Lifecycle::Released => format!("{want} (released)"),
        _ if entry.is_held() => format!("{want} (held)"),
        _ => want.into(),
    }
}
