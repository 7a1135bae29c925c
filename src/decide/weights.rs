//! The commands that weights and ramps need.

use super::rows::{Moves, Situation};
use crate::{
    change::{Hold, Holds},
    model::{
        Admin, Command, Field, HoldId, Intent, Ramp, RampPoint, Row, RowCondition, RowId, Snapshot, StepNo,
        Value, Weight,
    },
};

/// The weight that the row has when it is on no ramp.
pub fn whole(id: &RowId, row: &Row, holds: &Holds) -> Weight {
    match holds.weight_of(id).map(|hold| hold.want) {
        Some(Value::Ramp(point)) => point.full,
        Some(Value::Weight(held)) => held,
        _ => Weight::found(row),
    }
}

/// Takes a row's ramp to `share`.
pub fn ramp_to(row: &RowId, before: RowCondition, full: Weight, share: u32) -> Intent {
    let at = |share| Value::Ramp(RampPoint { full, share });
    Intent::new(row, before, at(RampPoint::END), at(share), at(share))
}

/// Where the rows that `intents` return begin their ramp. A weight of 1 has no share that is less.
pub fn first_points(ramp: &Ramp, holds: &Holds, intents: &[Intent], snapshot: &Snapshot) -> Vec<Intent> {
    let first = |intent: &Intent| {
        let (id, row) = snapshot
            .rows
            .get_key_value(&intent.row)
            .filter(|(_, row)| intent.returns() && row.bits.own() != Admin::Ready)?;
        let (full, before) = (
            whole(id, row, holds),
            RowCondition { configured_weight: row.configured_weight, ..intent.before },
        );
        (full.of(row.configured_weight) > 1 && !row.fixed_weight).then_some(ramp_to(
            id,
            before,
            full,
            *ramp.shares.first()?,
        ))
    };
    intents.iter().filter_map(first).collect()
}

/// Moves each ramp for which `next` has a share. It is given the ramp's step and its share now.
pub fn next_points(holds: &Holds, next: impl Fn(&RowId, StepNo, u32) -> Option<u32>) -> Vec<Intent> {
    let moved = |(id, hold): (&RowId, &Hold)| {
        let Value::Ramp(point) = hold.want else { return None };
        Some(ramp_to(id, hold.before, point.full, next(id, hold.owner, point.share)?))
    };
    holds.of(Field::Ramp).iter().filter_map(moved).collect()
}

/// Adds the weights' commands to `moves`. They go first: a server has its first weight before it serves.
pub fn add_moves(situation: &Situation, moves: &mut Moves) {
    let Situation { holds, snapshot, drives, new_worker, in_doubt, .. } = situation;
    let mut commands = Vec::new();
    for (id, hold) in holds.weights().filter(|(id, hold)| drives(id, hold)) {
        let hold_id = || HoldId::new(id, hold.field());
        match snapshot.rows.get(id).and_then(|row| Some((row, hold.weight(row.configured_weight)?))) {
            // Somebody has taken the row out, which is as much theirs to end as a stricter state.
            Some((row, _)) if row.weight == 0 && hold.has_lapsed(row) && !new_worker && !in_doubt => {
                moves.left.extend(
                    (hold.field() == Field::Ramp).then(|| (hold_id(), Value::of(Field::Weight, row))),
                );
            }
            Some((row, weight)) if row.weight != weight => {
                commands.push(Command::SetWeight(id.clone(), weight));
                moves.lapsed.extend(hold.is_confirmed().then(|| id.clone()));
            }
            // A late write could undo the letting go, and nobody would repair that.
            _ if hold.is_confirmed() || snapshot.odd(id).is_some() || (*in_doubt && hold.is_leaving()) => {}
            _ => moves.settled.push(hold_id()),
        }
    }
    moves.commands.splice(..0, commands);
}
