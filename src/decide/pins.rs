//! Which pins belong in a node's state file.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    change::{RowLifecycle, RowRecord},
    model::{Admin, Pin, Pins, RowId, Snapshot},
};

/// A DRAIN line raises a warning, which `zero-warning` makes fatal, before HAProxy 2.8 and on a
/// tracker whose tracked server is drained too. With a weight of 0 it is dropped.
pub fn pinned_as(id: &RowId, record: &RowRecord, snapshot: &Snapshot) -> Admin {
    let awkward = || {
        snapshot.release() < (2, 8)
            || snapshot.rows.get(id).is_some_and(|row| row.tracks.is_some() || row.weight == 0)
    };
    match if record.admin.want == Admin::Ready { record.strictest() } else { record.admin.want } {
        Admin::Drain if awkward() => Admin::Maint,
        state => state,
    }
}

/// What the file should have of the change once `freeing` has gone.
pub fn wanted(records: &BTreeMap<RowId, RowRecord>, snapshot: &Snapshot, freeing: &BTreeSet<RowId>) -> Pins {
    let held = |id: &RowId| records.get(id).filter(|record| record.is_held() && !freeing.contains(id));
    let mut pins = Pins::default();
    for (id, record) in records {
        // A drained tracker inherits its hold from a pinned server, and needs no stricter pin.
        let inherits = record.admin.want == Admin::Drain
            && snapshot.chain(id).skip(1).any(|(tracked, _)| held(tracked).is_some());
        // A server that the config has dropped keeps its pin, in case it comes back.
        let port =
            snapshot.rows.get(id).map(|row| row.port).or(record.before.address.map(|address| address.port()));
        match port.filter(|_| held(id).is_some() && !inherits) {
            Some(port) => pins.held.push(Pin {
                row: id.clone(),
                state: pinned_as(id, record, snapshot),
                port,
                mute_agent: record.agent.is_some(),
                weight: None,
            }),
            None if freeing.contains(id) && record.admin.want == Admin::Ready => {
                pins.ready.extend([id.clone()])
            }
            None if record.is_live() || record.lifecycle == RowLifecycle::Left => {
                pins.dropped.extend([id.clone()])
            }
            None => {}
        }
    }
    pins
}
