//! A node as it will be once other changes have done what they have announced.

use std::{borrow::Cow, sync::Arc};

use crate::{
    change::{Change, Holds},
    decide::{idle, intents},
    model::{Admin, Field, NodeName, Row, RowId, Snapshot, Stage},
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
            let Some(row) = projected.rows.get(&id) else { continue };
            let weight = value.weight(row.configured_weight).unwrap_or(row.weight).min(row.weight);
            let goes_out = value.admin() != Admin::Ready && row.bits.own() == Admin::Ready;
            if goes_out || weight < row.weight {
                let affected = idle::with_trackers(&[id.clone()].into(), snapshot);
                for (it, row) in projected.to_mut().rows.iter_mut().filter(|(it, _)| affected.contains(it)) {
                    if goes_out {
                        row.bits = row.bits.drained(*it != id)
                    } else if *it == id {
                        row.weight = weight
                    }
                }
            }
        }
    }
    projected
}

/// Whether another roll has the row out, or is about to. It is in service, only not just now.
pub fn is_being_rolled(id: &RowId, row: &Row, node: &NodeName, others: &[Arc<Change>]) -> bool {
    others.iter().filter(|other| other.roll().is_some()).any(|other| {
        let hold = other.holds_on(node).and_then(|holds| holds.live(id, Field::State));
        other.claims(node, id, Field::State, row.address())
            && hold.is_none_or(|hold| hold.baseline.admin() == Admin::Ready)
    })
}
