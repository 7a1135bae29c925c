//! The list of changes.

use jiff::Timestamp;
use serde::Serialize;

use super::table;
use crate::{
    change::Phase,
    journal::Known,
    model::{ChangeId, FailedVerify, FleetName, Holder, Target, Title, text},
};

#[derive(Serialize)]
pub struct Overview<'a> {
    id: &'a ChangeId,
    fleet: &'a FleetName,
    /// `None` if the journal cannot be read; `error` then says why.
    phase: Option<Phase>,
    error: Option<String>,
    owner: &'a str,
    reason: &'a str,
    opened: Option<Timestamp>,
    steps: usize,
    rows_held: usize,
    weights_held: usize,
    entries_held: usize,
    /// Of a roll: the number of the batch in hand, how many there are, and its machines or nodes.
    batch: Option<(usize, usize, &'a [Target])>,
    /// Of a runbook: the number of the step in hand, how many there are, and its name.
    runbook_step: Option<(usize, usize, &'a Title)>,
    nodes_down: usize,
    config_paused: usize,
    holder: Option<&'a Holder>,
    verified: Option<Timestamp>,
    /// The latest `verify`, if it failed.
    failed_verify: Option<&'a FailedVerify>,
    expires: Option<Timestamp>,
    overdue: bool,
}

impl<'a> Overview<'a> {
    pub fn new(known: &'a Known, now: Timestamp) -> Self {
        let change = known.change.as_deref().ok();
        let members = || change.into_iter().flat_map(|change| change.members.values());
        let first = change.and_then(|change| change.first_step());
        let verified = known.listing.verified.max(change.and_then(|change| change.verified));
        Self {
            id: &known.key.id,
            fleet: &known.key.fleet,
            phase: change.map(|change| change.phase()),
            error: known.change.as_ref().err().map(ToString::to_string),
            owner: first.map_or("", |first| &first.step.operator),
            reason: change.map_or("", |change| change.reason()),
            opened: first.map(|first| first.at),
            steps: change.map_or(0, |change| change.last_step().0),
            rows_held: members()
                .flat_map(|member| member.holds.states().values())
                .filter(|hold| hold.is_held())
                .count(),
            weights_held: members().map(|member| member.holds.weights().count()).sum(),
            entries_held: members().map(|member| member.entries.live().count()).sum(),
            batch: change
                .and_then(|change| change.roll()?.batch())
                .map(|it| (it.number, it.of, &it.targets[..])),
            runbook_step: change
                .and_then(|change| change.runbook())
                .map(|it| (it.done + 1, it.runbook.steps.len(), &it.in_hand().name)),
            nodes_down: members().filter(|member| member.outage.is_some()).count(),
            config_paused: members().filter(|member| member.config_paused.is_some()).count(),
            holder: known.listing.holder.as_ref(),
            verified,
            failed_verify: known.listing.failed.last().filter(|failed| Some(failed.at) > verified),
            expires: change.and_then(|change| change.expires()),
            // A drill that nobody runs will not come back by itself.
            overdue: change.is_some_and(|change| {
                change.overdue(now) || (change.is_drill() && known.listing.holder.is_none())
            }),
        }
    }
}

pub fn render(all: &[Overview], now: Timestamp) -> String {
    if all.is_empty() {
        return "no changes\n".into();
    }
    let ago = |time: Option<Timestamp>| {
        time.map_or("never".into(), |time| format!("{} ago", text::about(text::between(time, now))))
    };
    let line = |it: &Overview| {
        let holds = [
            (it.rows_held, "row"),
            (it.weights_held, "weight"),
            (it.entries_held, "key"),
            (it.nodes_down, "node"),
            (it.config_paused, "config pause"),
        ]
        .into_iter()
        .filter(|(number, _)| *number > 0);
        let holds = text::join(holds.map(|(number, noun)| text::count(number, noun)), ", ");
        let unattended = if holds.is_empty() { "-" } else { "NOBODY" };
        [
            it.id.to_string(),
            it.fleet.to_string(),
            it.phase.map_or("UNREADABLE".into(), |phase| phase.to_string())
                + &it
                    .runbook_step
                    .map(|(number, of, name)| format!(", step {number} of {of} ({name})"))
                    .unwrap_or_default()
                + &it
                    .batch
                    .map(|(number, of, targets)| {
                        format!(", batch {number} of {of} ({})", text::some_of(targets, 2))
                    })
                    .unwrap_or_default()
                + if it.overdue { ", OVERDUE" } else { "" },
            if holds.is_empty() { "-".into() } else { holds.clone() },
            it.owner.into(),
            ago(it.opened),
            it.holder.map_or(unattended.into(), |holder| format!("{} ({})", holder.operator, holder.doing)),
            it.failed_verify.map_or(ago(it.verified), |failed| format!("FAILED {}", ago(Some(failed.at)))),
            it.error.clone().unwrap_or(it.reason.into()),
        ]
    };
    table(
        ["CHANGE", "FLEET", "PHASE", "HOLDS", "OWNER", "OPENED", "ATTENDED BY", "VERIFIED", "REASON"],
        all.iter().map(line),
    )
}
