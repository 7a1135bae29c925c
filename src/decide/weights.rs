//! The commands that weights and ramps need.

use std::collections::BTreeSet;

use super::rows::{Moves, Situation};
use crate::model::Agent;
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
        (full.of(row.configured_weight) > 1 && row.weighting.objection(1).is_none()).then_some(ramp_to(
            id,
            before,
            full,
            *ramp.shares.first()?,
        ))
    };
    intents.iter().filter_map(first).collect()
}

/// `on-marked-up shutdown-backup-sessions` fires as soon as a server with a weight leaves MAINT. So where backups
/// have sessions, a returning row's weight is held too, and is 0 until the row has proved itself.
pub fn for_proving(holds: &Holds, intents: &[Intent], snapshot: &Snapshot) -> Vec<Intent> {
    let on_backups = BTreeSet::from_iter(
        snapshot.rows.iter().filter(|(_, row)| row.backup && row.sessions > 0).map(|(id, _)| &id.backend),
    );
    let weighed = BTreeSet::from_iter(
        intents.iter().filter(|it| it.field().claimed_as() == Field::Weight).map(|it| &it.row),
    );
    let proves = |intent: &Intent| {
        let (id, row) = snapshot
            .rows
            .get_key_value(&intent.row)
            .filter(|(id, _)| intent.returns() && on_backups.contains(&id.backend))?;
        let before = RowCondition { configured_weight: row.configured_weight, ..intent.before };
        let is_plain = !row.backup
            && row.check.is_some()
            && row.agent == Agent::None
            && row.weighting.objection(0).is_none();
        (is_plain
            && row.bits.own() == Admin::Maint
            && !weighed.contains(id)
            && holds.live(id, Field::Ramp).is_none())
        .then(|| ramp_to(id, before, whole(id, row, holds), RampPoint::END))
    };
    intents.iter().filter_map(proves).collect()
}

/// Moves each ramp for which `next` has a share. It is given the ramp's step and its share now.
pub fn next_points(holds: &Holds, next: impl Fn(&RowId, StepNo, u32) -> Option<u32>) -> Vec<Intent> {
    let moved = |(id, hold): (&RowId, &Hold)| {
        let Value::Ramp(point) = hold.want else { return None };
        Some(ramp_to(id, hold.before, point.full, next(id, hold.owner, point.share)?))
    };
    holds.of(Field::Ramp).iter().filter_map(moved).collect()
}

/// Adds the weights' commands to `moves`, and their agents'. They go first: a server has its first weight before it serves.
pub fn add_moves(situation: &Situation, moves: &mut Moves) {
    let Situation { holds, snapshot, drives, new_worker, in_doubt, .. } = situation;
    let (mut commands, waiting) = (Vec::new(), BTreeSet::from_iter(moves.waiting.iter().cloned()));
    for (id, hold) in holds.weights().filter(|(id, hold)| drives(id, hold)) {
        let hold_id = || HoldId::new(id, hold.field());
        match snapshot.rows.get(id).and_then(|row| Some((row, hold.weight(row.configured_weight)?))) {
            Some((row, _)) if is_weightless(id, hold, row, holds) && waiting.contains(id) => {
                commands.extend((row.weight > 0).then(|| Command::SetWeight(id.clone(), 0)));
            }
            // Somebody has taken the row out, which is as much theirs to end as a stricter state.
            Some((row, _))
                if row.weight == 0
                    && hold.has_lapsed(row)
                    && !new_worker
                    && !in_doubt
                    && !is_proving(id, row, holds) =>
            {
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
    // Weights rise before others fall, so that no backend is without one in between.
    commands.sort_by_key(|it| matches!(it, Command::SetWeight(id, to) if *to < snapshot.rows[id].weight));
    moves.commands.splice(..0, commands);
    for (id, hold) in holds
        .of(Field::Agent)
        .iter()
        .filter(|(id, hold)| drives(id, hold) && hold.is_live() && holds.live(id, Field::State).is_none())
    {
        match (snapshot.rows.get(id).map(|row| row.agent), hold.is_leaving()) {
            (Some(Agent::Enabled), false) => moves.commands.insert(0, Command::DisableAgent(id.clone())),
            (Some(Agent::Disabled), true) => moves.commands.push(Command::EnableAgent(id.clone())),
            (_, leaving) if hold.is_confirmed() || (leaving && *in_doubt) => {}
            _ => moves.settled.push(HoldId::new(id, Field::Agent)),
        }
    }
}

/// Whether the row's weight is 0 for as long as it waits for its checks.
pub fn is_weightless(id: &RowId, hold: &Hold, row: &Row, holds: &Holds) -> bool {
    hold.field() == Field::Ramp
        && !hold.is_confirmed()
        && row.agent == Agent::None
        && is_proving(id, row, holds)
}

fn is_proving(id: &RowId, row: &Row, holds: &Holds) -> bool {
    row.bits.own() != Admin::Ready && holds.get(id, Field::State).is_some_and(Hold::is_returning)
}
