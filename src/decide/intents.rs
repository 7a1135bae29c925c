//! What a stage means for each row of one node, given what is there now.

use crate::{
    change::{Change, Member, RowLifecycle, RowRecord},
    model::{Admin, Agent, Baseline, Intent, Node, Row, RowId, Snapshot, Stage, StepKind, StepNo},
};

pub fn intents(change: &Change, stage: Stage, node: &Node, snapshot: &Snapshot) -> Vec<Intent> {
    let entries = change.members.get(&node.name).map(|member| &member.rows);
    match stage {
        Stage::Undo(step) => {
            let owed = entries
                .into_iter()
                .flatten()
                .filter(|(_, entry)| entry.is_live() && entry.admin.owner == step);
            let undo = |(row, entry): (&RowId, &RowRecord)| Intent {
                row: row.clone(),
                before: entry.baseline(),
                from: entry.strictest(),
                to: entry.admin.baseline,
                mute_agent: entry.agent.is_some(),
            };
            owed.map(undo).collect()
        }
        Stage::Do(step) => {
            let Some(target) = change.step(step).step.kind.target() else { return Vec::new() };
            let decided = |id: &RowId| {
                change.decider(&node.name, id).is_some_and(|decider| decider.step.number == step)
            };
            let rows: Vec<_> = snapshot.rows.iter().collect();
            let active = |row: &Row| if row.usable() && !row.backup { u64::from(row.weight) } else { 0 };
            let mut all = Vec::new();
            for backend in rows.chunk_by(|a, b| a.0.backend == b.0.backend) {
                let total = backend.iter().map(|(_, row)| active(row)).sum::<u64>().max(1);
                for (id, row) in backend.iter().filter(|(id, _)| decided(id)) {
                    let mut now = row.baseline();
                    now.condition.share = (active(row) * 100 / total) as u8;
                    all.push(forward(id, row, now, entries.and_then(|entries| entries.get(id)), target));
                }
            }
            all
        }
    }
}

fn forward(id: &RowId, row: &Row, now: Baseline, entry: Option<&RowRecord>, target: Admin) -> Intent {
    let live = entry.filter(|entry| entry.is_live());
    let before = match (live, entry) {
        (Some(entry), _) => entry.baseline(),
        // Going back out after a restore: a server that has died since was not failing "before".
        (None, Some(ended)) if ended.lifecycle == RowLifecycle::Restored => Baseline {
            condition: crate::model::RowCondition {
                failing: ended.before.failing && now.condition.failing,
                ..now.condition
            },
            ..now
        },
        _ => now,
    };
    let theirs = before.admin == Admin::Maint && live.is_none_or(|entry| entry.admin.want == Admin::Maint);
    let to = if target == Admin::Drain && theirs { Admin::Maint } else { target };
    let ours = live.map_or(Admin::Ready, RowRecord::strictest);
    let from = match target {
        Admin::Ready => ours.max(row.bits.own()),
        _ => ours.max(row.bits.own().min(to)),
    };
    let mute_agent = live.is_some_and(|entry| entry.agent.is_some())
        || (to != Admin::Ready && row.agent == Agent::Enabled);
    Intent { row: id.clone(), before, from, to, mute_agent }
}

/// The first half of `maint --drain`: rows that still serve go to DRAIN.
pub fn draining_first(intents: &[Intent]) -> Vec<Intent> {
    let soften = |intent: &Intent| Intent { to: intent.from.max(Admin::Drain), ..intent.clone() };
    intents.iter().map(soften).collect()
}

/// Rows that have appeared since a holding step reached the node, by step.
pub fn newcomers(change: &Change, node: &Node, snapshot: &Snapshot) -> Vec<(StepNo, Vec<Intent>)> {
    let Some(member) = change.members.get(&node.name) else { return Vec::new() };
    let holding = change.live_steps().filter(|progress| {
        matches!(progress.step.kind, StepKind::Drain | StepKind::Maint)
            && progress.reached.contains(&node.name)
    });
    let unheld = |step: StepNo| {
        let mut rows = intents(change, Stage::Do(step), node, snapshot);
        rows.retain(|intent| member.rows.get(&intent.row).is_none_or(|entry| entry.last_step < step));
        (step, rows)
    };
    holding.map(|progress| unheld(progress.step.number)).filter(|(_, rows)| !rows.is_empty()).collect()
}

/// Rows that differ from what the change last read back although the worker is the same, so
/// that a person or another tool has changed them.
pub fn changed_by_others(member: &Member, snapshot: &Snapshot) -> Vec<(RowId, Admin)> {
    if member.worker.is_none_or(|(worker, _)| worker != snapshot.worker) {
        return Vec::new();
    }
    let confirmed = member.rows.iter().filter(|(_, entry)| entry.is_live() && entry.from.is_none());
    let differs = |(id, entry): (&RowId, &RowRecord)| {
        let found = snapshot.rows.get(id)?.bits.own();
        // A muted agent has to be switched on again, so that row takes the usual way back.
        (found != entry.admin.want && !(entry.agent.is_some() && found == entry.admin.baseline))
            .then(|| (id.clone(), found))
    };
    confirmed.filter_map(differs).collect()
}
