//! Weights: what a stage means for them, the commands that they need, and their pins.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    change::{Change, Member, RowLifecycle},
    model::{
        Admin, Command, Intent, NodeName, Pin, Pins, Ramp, RampPoint, Row, RowId, Snapshot, Stage, StepKind,
        StepNo, Weighing,
    },
};

pub fn weighings(change: &Change, stage: Stage, node: &NodeName, snapshot: &Snapshot) -> Vec<Weighing> {
    let Some(member) = change.members.get(node) else { return Vec::new() };
    match stage {
        Stage::Undo(step) => {
            let owed =
                member.weights.iter().filter(|(_, record)| change.unweighed_with(node, record) == Some(step));
            Vec::from_iter(owed.map(|(row, record)| {
                let ((back_to, to), baseline) =
                    (record.earlier.filter(|_| !change.is_restoring(node)).unzip(), record.weight.baseline);
                Weighing {
                    row: row.clone(),
                    baseline,
                    configured: record.configured,
                    to: to.unwrap_or(baseline),
                    back_to,
                }
            }))
        }
        Stage::Do(step) => {
            let Some(weight) = change.step(step).step.weight else { return Vec::new() };
            let decided = |(id, row): &(&RowId, &Row)| {
                change.weigher(node, id, row.address()).is_some_and(|it| it.step.number == step)
            };
            Vec::from_iter(snapshot.rows.iter().filter(decided).map(|(id, row)| {
                let found =
                    (member.ramps.get(id).map_or(row.weight, |ramp| ramp.point.full), row.configured_weight);
                let live = member.weights.get(id).filter(|record| record.is_live());
                let (baseline, configured) =
                    live.map_or(found, |record| (record.weight.baseline, record.configured));
                Weighing {
                    row: id.clone(),
                    baseline,
                    configured,
                    to: weight.of(row.configured_weight),
                    back_to: None,
                }
            }))
        }
    }
}

/// Rows that have appeared since a weight step reached the node, by step.
pub fn new_rows(change: &Change, node: &NodeName, snapshot: &Snapshot) -> Vec<(StepNo, Vec<Weighing>)> {
    let Some(member) = change.members.get(node) else { return Vec::new() };
    let steps =
        change.live_steps().filter(|it| it.step.kind == StepKind::Weight && it.reached.contains(node));
    let unweighed = |step: StepNo| {
        let mut rows = weighings(change, Stage::Do(step), node, snapshot);
        // Adhoc forgets a weight that is at its baseline.
        rows.retain(|it| {
            member
                .weights
                .get(&it.row)
                .map_or(!change.id.is_adhoc() || it.to != it.baseline, |record| record.last_step < step)
        });
        (step, rows)
    };
    steps.map(|it| unweighed(it.step.number)).filter(|(_, rows)| !rows.is_empty()).collect()
}

/// Whether a share of the row's weight would be less than all of it, and could be set.
pub fn can_ramp(row: &Row) -> bool {
    row.weight > 1 && !row.fixed_weight
}

/// Where the rows that `intents` return begin their ramp.
pub fn first_points(
    ramp: &Ramp,
    member: &Member,
    intents: &[Intent],
    snapshot: &Snapshot,
) -> BTreeMap<RowId, RampPoint> {
    let first = |intent: &Intent| {
        let row = snapshot.rows.get(&intent.row).filter(|row| {
            intent.to == Admin::Ready && intent.from != Admin::Ready && row.bits.own() != Admin::Ready
        })?;
        let full = member
            .ramps
            .get(&intent.row)
            .map(|ramp| ramp.point.full)
            .or(can_ramp(row).then_some(row.weight))?;
        Some((intent.row.clone(), RampPoint { full, share: *ramp.shares.first()? }))
    };
    intents.iter().filter_map(first).collect()
}

/// The row's step, the weight that it should have now, and whether that has been read back.
fn wanted(member: &Member, id: &RowId, configured: u32) -> Option<(StepNo, u32, bool)> {
    let own = || {
        member
            .weights
            .get(id)
            .filter(|record| record.is_live())
            .map(|it| (it.last_step, it.target(configured), it.read_back))
    };
    member.ramps.get(id).map(|ramp| (ramp.step, ramp.point.weight(), ramp.read_back)).or_else(own)
}

/// The weights that have been read back, as the screen shows them.
pub fn in_place(member: &Member) -> Vec<(RowId, u32)> {
    let shown = |id: &RowId| {
        wanted(member, id, 0).filter(|(.., read_back)| *read_back).map(|(_, weight, _)| (id.clone(), weight))
    };
    BTreeSet::from_iter(member.weighed()).into_iter().filter_map(shown).collect()
}

/// Whether the weight was in place and no longer is.
pub fn has_lapsed(member: &Member, id: &RowId, row: &Row) -> bool {
    wanted(member, id, row.configured_weight)
        .is_some_and(|(_, weight, read_back)| read_back && weight != row.weight)
}

/// Whether the change is giving the weight up.
fn is_leaving(member: &Member, id: &RowId) -> bool {
    let kept = member.weights.get(id).is_some_and(|record| {
        record.lifecycle == RowLifecycle::Live && record.weight.want != record.weight.baseline
    });
    !kept && member.ramps.get(id).is_none_or(|ramp| ramp.point.share == RampPoint::END)
}

#[derive(Default)]
pub struct WeightMoves {
    pub commands: Vec<Command>,
    pub lapsed: Vec<RowId>,
    pub settled: Vec<RowId>,
}

pub fn moves(member: &Member, snapshot: &Snapshot, drives: impl Fn(&RowId, StepNo) -> bool) -> WeightMoves {
    let mut moves = WeightMoves::default();
    for id in BTreeSet::from_iter(member.weighed()) {
        let row = snapshot.rows.get(id);
        let Some((step, weight, read_back)) = wanted(member, id, row.map_or(0, |row| row.configured_weight))
        else {
            continue;
        };
        match row {
            _ if !drives(id, step) => {}
            Some(row) if row.weight != weight => {
                moves.commands.push(Command::SetWeight(id.clone(), weight));
                moves.lapsed.extend(read_back.then(|| id.clone()));
            }
            // A late write could undo the letting go, and nobody would repair that.
            _ if read_back
                || snapshot.odd(id).is_some()
                || (member.doubt.is_some() && is_leaving(member, id)) => {}
            _ => moves.settled.push(id.clone()),
        }
    }
    moves
}

/// Adds the weights to the pins of the states.
pub fn pin(member: &Member, snapshot: &Snapshot, pins: &mut Pins) {
    let mut held: BTreeMap<_, _> =
        std::mem::take(&mut pins.held).into_iter().map(|pin| (pin.row.clone(), pin)).collect();
    for id in member.weighed() {
        let row = snapshot.rows.get(id).filter(|_| !is_leaving(member, id));
        let Some((row, (_, weight, _))) =
            row.and_then(|row| Some((row, wanted(member, id, row.configured_weight)?)))
        else {
            pins.dropped.extend((!held.contains_key(id) && !pins.ready.contains(id)).then(|| id.clone()));
            continue;
        };
        let unheld =
            Pin { row: id.clone(), state: Admin::Ready, port: row.port, mute_agent: false, weight: None };
        held.entry(id.clone()).or_insert(unheld).weight = Some((weight, row.configured_weight));
        pins.dropped.remove(id);
    }
    pins.held = held.into_values().collect();
}
