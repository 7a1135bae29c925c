//! Whether a node is as a change wants it. `verify` and the end of every run judge by this.

use super::intents;
use crate::{
    change::{Change, OutageState, RowLifecycle, RowRecord},
    model::{Admin, Agent, Closure, Node, Observation, Row, RowId, Stage, StepKind, StepNo, text},
};

/// What is wrong with the node, judging only step `only` if one is given.
pub fn problem(
    change: &Change,
    node: &Node,
    observation: &Observation,
    only: Option<StepNo>,
) -> Option<String> {
    let member = change.members.get(&node.name)?;
    let in_scope = |step: StepNo| only.is_none_or(|only| only == step);
    let unfinished =
        change.live_steps().find(|it| in_scope(it.step.number) && it.pending.contains(&node.name));
    let snapshot = match (observation, &member.outage) {
        (Observation::Up(snapshot), _) => snapshot,
        (Observation::Stopped(_), Some(_)) if change.restoring.is_some() => {
            return Some("still shut down".into());
        }
        (Observation::Stopped(_), Some(outage)) => {
            return (outage.state != OutageState::Stopped).then(|| "its stop was never confirmed".into());
        }
        (Observation::Stopped(why) | Observation::Unknown(why), _) => return Some(format!("unknown: {why}")),
    };
    if let Some(progress) =
        unfinished.filter(|progress| !progress.reached.contains(&node.name) && member.outage.is_none())
    {
        return Some(format!("step {} has not reached it", progress.step.number));
    }
    if change.restoring.is_some() && !member.owed().is_empty() {
        return Some("not restored yet".into());
    }
    let mut shutdowns = change
        .live_steps()
        .filter(|it| it.step.kind == StepKind::Shutdown && it.reached.contains(&node.name));
    if member.outage.as_ref().is_some_and(|outage| in_scope(outage.step))
        || shutdowns.any(|it| in_scope(it.step.number))
    {
        return Some("HAProxy is running, but the change wants it stopped".into());
    }
    let judged = member.rows.iter().filter(|(_, entry)| {
        let let_go = entry.lifecycle == RowLifecycle::Released && change.closed != Some(Closure::Released);
        in_scope(entry.last_step) && (only.is_some() || !let_go)
    });
    let wrong = judged.filter_map(|(id, entry)| deviation(id, entry, snapshot.rows.get(id)?));
    let new = intents::newcomers(change, node, snapshot)
        .into_iter()
        .filter(|(step, _)| in_scope(*step))
        .flat_map(|(_, rows)| rows);
    let new = new.filter(|intent| snapshot.rows[&intent.row].bits.effective() < intent.to);
    let odd = change.live_steps().filter(|it| in_scope(it.step.number) && it.reached.contains(&node.name));
    let odd = odd.filter_map(|progress| unaddressable(&progress.step.rows, snapshot));
    let problems: Vec<_> =
        wrong.chain(new.map(|intent| format!("{} is new and not held", intent.row))).chain(odd).collect();
    match unfinished {
        _ if !problems.is_empty() => Some(text::some_of(problems, 3)),
        Some(progress) => Some(format!("step {} has not finished on it", progress.step.number)),
        None => None,
    }
}

fn deviation(id: &RowId, entry: &RowRecord, row: &Row) -> Option<String> {
    let (own, effective) = (row.bits.own(), row.bits.effective());
    let is = |now: Admin, want: Admin| format!("{id} is {}, not {}", now.label(), want.label());
    match entry.lifecycle {
        RowLifecycle::Restored => (own != entry.admin.baseline).then(|| is(own, entry.admin.baseline)),
        RowLifecycle::Left => (own != entry.admin.baseline)
            .then(|| format!("{}: somebody else changed it", is(own, entry.admin.baseline))),
        _ if entry.admin.want == Admin::Ready && own == Admin::Ready && effective != own => {
            let tracked = row.tracks.as_ref().map_or("another server".into(), ToString::to_string);
            Some(format!("ready has no effect on {id}: it tracks {tracked}, which is {}", effective.label()))
        }
        _ if effective < entry.admin.want
            || (entry.admin.want == Admin::Ready && own != entry.admin.want) =>
        {
            Some(is(effective, entry.admin.want))
        }
        _ if entry.is_held() && entry.agent.is_some() && row.agent == Agent::Enabled => {
            Some(format!("the agent check of {id} is on"))
        }
        _ => None,
    }
}

/// A complaint about selected rows that no command can name.
pub fn unaddressable(rows: &crate::model::RowFilter, snapshot: &crate::model::Snapshot) -> Option<String> {
    let odd = snapshot
        .odd_rows
        .iter()
        .find(|odd| odd.may_serve() && rows.matches_names(&odd.backend, &odd.server))?;
    Some(format!("{:?} is selected but cannot be addressed: {}", odd.to_string(), odd.why))
}

/// The state that each of the node's rows is to end in, for the screen. `rolling` includes what
/// the waves have yet to do.
pub fn wanted(change: &Change, node: &Node, observation: &Observation, rolling: bool) -> Vec<(RowId, Admin)> {
    let entries = change.members.get(&node.name).into_iter().flat_map(|member| &member.rows);
    let latest = change.last_step();
    let restoring = rolling && (change.restoring.is_some() || change.closed.is_some());
    let shown =
        entries.filter(|(_, entry)| entry.is_held() || (rolling && (restoring || entry.last_step == latest)));
    let mut wanted: std::collections::BTreeMap<_, _> = shown
        .map(|(id, entry)| (id.clone(), if restoring { entry.admin.baseline } else { entry.admin.want }))
        .collect();
    if let Some(snapshot) = observation.snapshot() {
        for progress in
            change.live_steps().filter(|progress| rolling && progress.pending.contains(&node.name))
        {
            let coming = intents::intents(change, Stage::Do(progress.step.number), node, snapshot);
            wanted.extend(coming.into_iter().map(|intent| (intent.row, intent.to)));
        }
        wanted.retain(|id, _| snapshot.rows.contains_key(id));
    }
    wanted.into_iter().collect()
}
