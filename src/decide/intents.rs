//! What a stage means for each row of one node, given what is there now.

use crate::{
    change::{Change, Member, RowLifecycle, RowRecord},
    model::{Admin, Agent, Baseline, Intent, NodeName, Row, RowId, Snapshot, Stage, StepKind, StepNo},
};

pub fn intents(change: &Change, stage: Stage, node: &NodeName, snapshot: &Snapshot) -> Vec<Intent> {
    let records = change.members.get(node).map(|member| &member.rows);
    match stage {
        Stage::Undo(step) => {
            let owed = records
                .into_iter()
                .flatten()
                .filter(|(_, record)| change.undone_with(node, record) == Some(step));
            let undo = |(row, record): (&RowId, &RowRecord)| {
                let (back_to, to) = record.earlier.filter(|_| !change.is_restoring(node)).unzip();
                Intent { to: to.unwrap_or(record.admin.baseline), back_to, ..as_recorded(row, record) }
            };
            owed.map(undo).collect()
        }
        Stage::Do(step) => {
            let Some(target) = change.step(step).step.kind.target() else { return Vec::new() };
            let decided = |id: &RowId, row: &Row| {
                change.decider(node, id, row.address()).is_some_and(|decider| decider.step.number == step)
            };
            let rows: Vec<_> = snapshot.rows.iter().collect();
            let active = |row: &Row| if row.usable() && !row.backup { u64::from(row.weight) } else { 0 };
            let mut all = Vec::new();
            for backend in rows.chunk_by(|a, b| a.0.backend == b.0.backend) {
                let total = backend.iter().map(|(_, row)| active(row)).sum::<u64>().max(1);
                for (id, row) in backend.iter().filter(|(id, row)| decided(id, row)) {
                    let mut now = row.baseline();
                    now.condition.share = (active(row) * 100 / total) as u8;
                    all.push(forward(id, row, now, records.and_then(|records| records.get(id)), target));
                }
            }
            all
        }
    }
}

/// The intent that would make the record again, still to be read back.
pub fn as_recorded(row: &RowId, record: &RowRecord) -> Intent {
    Intent {
        row: row.clone(),
        before: record.baseline(),
        from: record.strictest(),
        to: record.admin.want,
        mute_agent: record.agent.is_some(),
        back_to: None,
    }
}

fn forward(id: &RowId, row: &Row, mut now: Baseline, record: Option<&RowRecord>, target: Admin) -> Intent {
    let live = record.filter(|record| record.is_live());
    // Going back out after a restore: a server that has died since was not failing "before".
    if let Some(ended) = record.filter(|record| record.lifecycle == RowLifecycle::Restored) {
        now.condition.failing &= ended.before.failing;
        now.condition.share = now.condition.share.max(ended.before.share);
    }
    let mut before = live.map_or(now, RowRecord::baseline);
    // The address is that of the machine that this step holds.
    before.condition.address = now.condition.address.or(before.condition.address);
    let theirs = before.admin == Admin::Maint && live.is_none_or(|record| record.admin.want == Admin::Maint);
    let to = if target == Admin::Drain && theirs { Admin::Maint } else { target };
    let ours = live.map_or(Admin::Ready, RowRecord::strictest);
    let from = match target {
        Admin::Ready => ours.max(row.bits.own()),
        _ => ours.max(row.bits.own().min(to)),
    };
    let mute_agent = record
        .is_some_and(|record| record.agent.is_some() && record.lifecycle != RowLifecycle::Released)
        || (to != Admin::Ready && row.agent == Agent::Enabled);
    Intent { row: id.clone(), before, from, to, mute_agent, back_to: None }
}

/// Whether the intent changes a row that is in state `now`.
pub fn moves(intent: &Intent, now: Admin) -> bool {
    now < intent.to || (now > intent.to && intent.from > intent.to)
}

/// The first half of `maint --drain`: rows that still serve go to DRAIN.
pub fn draining_first(intents: &[Intent]) -> Vec<Intent> {
    let soften = |intent: &Intent| Intent { to: intent.from.max(Admin::Drain), ..intent.clone() };
    intents.iter().map(soften).collect()
}

/// Rows that have appeared since a holding step reached the node, by step. One that is in MAINT
/// is left until it comes out: `add server` makes it so, and that is no baseline to return to.
pub fn new_rows(change: &Change, node: &NodeName, snapshot: &Snapshot) -> Vec<(StepNo, Vec<Intent>)> {
    let Some(member) = change.members.get(node) else { return Vec::new() };
    let holding = change
        .live_steps()
        .filter(|it| matches!(it.step.kind, StepKind::Drain | StepKind::Maint) && it.reached.contains(node));
    let is_new = |id: &RowId, step| {
        member.rows.get(id).is_none_or(|record| record.last_step < step)
            && snapshot.rows[id].bits.own() != Admin::Maint
    };
    let unheld = |step: StepNo| {
        let selecting = &change.step(step).step;
        let any = snapshot
            .rows
            .iter()
            .any(|(id, row)| is_new(id, step) && selecting.selects(node, id, row.address()));
        let mut rows = if any { intents(change, Stage::Do(step), node, snapshot) } else { Vec::new() };
        rows.retain(|intent| is_new(&intent.row, step));
        (step, rows)
    };
    holding.map(|progress| unheld(progress.step.number)).filter(|(_, rows)| !rows.is_empty()).collect()
}

/// Slots that are held for their address, and have another machine's by now. They are to be let go.
pub fn vacated(change: &Change, node: &NodeName, snapshot: &Snapshot) -> Vec<(StepNo, Intent)> {
    let records = change.members.get(node).into_iter().flat_map(|member| &member.rows);
    let vacated = |(id, record): (&RowId, &RowRecord)| {
        let (progress, now) = (change.step(record.last_step), snapshot.rows.get(id)?.address()?);
        let by_address = !progress.retired && progress.includes(node) && progress.step.rows.is_by_address();
        let stays = record.lifecycle != RowLifecycle::Live
            || !record.is_held()
            || change.decider(node, id, Some(now)).is_some();
        let mut intent = Intent { to: record.admin.baseline, ..as_recorded(id, record) };
        intent.before.condition.address = Some(now);
        (by_address && !stays).then_some((record.admin.owner, intent))
    };
    records.filter_map(vacated).collect()
}

/// Rows that differ from what the change last read back although the worker is the same, so
/// that a person or another tool has changed them.
pub fn changed_by_others(member: &Member, snapshot: &Snapshot) -> Vec<(RowId, Admin)> {
    // A write of our own that was given up may be the cause.
    if member.doubt.is_some() || member.worker.is_none_or(|(worker, _)| worker != snapshot.worker) {
        return Vec::new();
    }
    let confirmed = member.rows.iter().filter(|(_, record)| record.is_live() && record.from.is_none());
    let differs = |(id, record): (&RowId, &RowRecord)| {
        Some(snapshot.rows.get(id)?.bits.own())
            .filter(|found| *found != record.admin.want)
            .map(|found| (id.clone(), found))
    };
    confirmed.filter_map(differs).collect()
}

/// What to do when somebody has changed a row between our read and our write.
#[derive(Debug, PartialEq, Eq)]
pub enum Overtaken {
    /// Theirs is the state to come back to.
    NewBaseline(Intent),
    /// We have lowered a state that is not ours.
    PutBack,
}

/// The row was `planned` at our read, and `found` at our write.
pub fn overtaken(id: &RowId, record: &RowRecord, planned: Admin, found: Admin) -> Option<Overtaken> {
    let first_write =
        record.lifecycle == RowLifecycle::Live && record.from.is_some() && planned == record.admin.baseline;
    if found == planned {
        None
    } else if first_write && record.admin.want != Admin::Ready {
        let mut intent = as_recorded(id, record);
        (intent.before.admin, intent.to) = (found, intent.to.max(found));
        Some(Overtaken::NewBaseline(intent))
    } else {
        (found > record.strictest()).then_some(Overtaken::PutBack)
    }
}

/// A held row that was somebody's to begin with, and that they have lifted, returns as they left it.
pub fn lifted_by_its_owner(id: &RowId, record: &RowRecord, found: Admin) -> Option<Intent> {
    let mut intent = as_recorded(id, record);
    intent.before.admin = found;
    (record.lifecycle == RowLifecycle::Live && found < record.admin.baseline).then_some(intent)
}

/// The states that the node's rows are heading for, as the screen shows them. While `rolling`, that
/// includes rows whose wave has not come and rows that are being let go.
pub fn end_states(
    change: &Change,
    node: &NodeName,
    snapshot: Option<&Snapshot>,
    rolling: bool,
) -> Vec<(RowId, Admin)> {
    let records = change.members.get(node).into_iter().flat_map(|member| &member.rows);
    let restoring = rolling && (change.is_restoring(node) || change.closed.is_some());
    let shown = records.filter(|(_, record)| {
        record.is_held() || restoring || (rolling && record.last_step == change.last_step())
    });
    let mut wanted: std::collections::BTreeMap<_, _> = shown
        .map(|(id, record)| (id.clone(), if restoring { record.admin.baseline } else { record.admin.want }))
        .collect();
    if let Some(snapshot) = snapshot {
        for progress in change.live_steps().filter(|progress| rolling && progress.pending.contains(node)) {
            let coming = intents(change, Stage::Do(progress.step.number), node, snapshot);
            wanted.extend(coming.into_iter().map(|intent| (intent.row, intent.to)));
        }
        wanted.retain(|id, _| snapshot.rows.contains_key(id));
    }
    wanted.into_iter().collect()
}
