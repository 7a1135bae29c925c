//! A node as it will be once other changes have done what they have announced.

use std::{borrow::Cow, collections::BTreeSet, sync::Arc};

use crate::{
    change::{Change, Holds},
    decide::{idle, intents},
    model::{Admin, Field, Intent, NodeName, Row, RowId, Snapshot, Stage, Value},
};

/// Only what takes traffic away counts. A row that is announced to return may never pass its check.
pub fn project<'a>(snapshot: &'a Snapshot, node: &NodeName, others: &[Arc<Change>]) -> Cow<'a, Snapshot> {
    let mut projected = Cow::Borrowed(snapshot);
    for other in others {
        let held =
            other.holds_on(node).into_iter().flat_map(Holds::set_by_steps).filter(|(_, hold)| hold.is_live());
        let pending = other.live_steps().filter(|it| it.pending.contains(node));
        let coming =
            pending.flat_map(|it| intents::intents(other, Stage::Do(it.step.number), node, snapshot));
        for (id, value) in
            held.map(|(id, hold)| (id.clone(), hold.want)).chain(coming.map(|it| (it.row, it.to)))
        {
            take_away(&mut projected, &id, value);
        }
    }
    projected
}

/// The node once the change's own lapsed holds are back, which is before a wave. The rows that `moves` are left out.
pub fn repaired<'a>(snapshot: &'a Snapshot, holds: &Holds, moves: &[Intent]) -> Cow<'a, Snapshot> {
    let (mut projected, moved) =
        (Cow::Borrowed(snapshot), BTreeSet::from_iter(moves.iter().map(|it| &it.row)));
    for (id, hold) in holds.set_by_steps().filter(|(id, _)| !moved.contains(id)) {
        if snapshot.rows.get(id).is_some_and(|row| hold.has_lapsed(row)) {
            take_away(&mut projected, id, hold.want);
        }
    }
    projected
}

fn take_away(projected: &mut Cow<Snapshot>, id: &RowId, value: Value) {
    let Some(row) = projected.rows.get(id) else { return };
    let weight = value.weight(row.configured_weight).unwrap_or(row.weight).min(row.weight);
    let goes_out = value.admin() != Admin::Ready && row.bits.own() == Admin::Ready;
    if goes_out || weight < row.weight {
        let affected = idle::with_trackers(&[id.clone()].into(), projected);
        for (it, row) in projected.to_mut().rows.iter_mut().filter(|(it, _)| affected.contains(it)) {
            if goes_out {
                row.bits = row.bits.drained(it != id)
            } else if it == id {
                row.weight = weight
            }
        }
    }
}

/// Whether another roll has the row out, or is about to. It is in service, only not just now.
pub fn is_being_rolled(id: &RowId, row: &Row, node: &NodeName, others: &[Arc<Change>]) -> bool {
    others.iter().filter(|other| other.roll().is_some()).any(|other| {
        let hold = other.holds_on(node).and_then(|holds| holds.live(id, Field::State));
        other.claims(node, id, Field::State, row.address())
            && hold.is_none_or(|hold| hold.baseline.admin() == Admin::Ready)
    })
}
