//! Which pins belong in a node's state file.

use std::collections::BTreeSet;

use crate::{
    change::{Hold, Holds, Lifecycle},
    model::{Admin, Field, Pin, Pins, RowId, Snapshot},
};

/// A DRAIN line raises a warning, which `zero-warning` makes fatal, before HAProxy 2.8 and on a
/// tracker whose tracked server is drained too.
pub fn pinned_as(id: &RowId, hold: &Hold, snapshot: &Snapshot) -> Admin {
    let awkward =
        || snapshot.release() < (2, 8) || snapshot.rows.get(id).is_some_and(|row| row.tracks.is_some());
    match if hold.want.admin() == Admin::Ready { hold.strictest() } else { hold.want.admin() } {
        Admin::Drain if awkward() => Admin::Maint,
        state => state,
    }
}

/// What the file should have of the change once the rows in `letting_go` have gone. A hold that is
/// `withheld` would empty its backend, and has no pin either.
pub fn wanted(
    holds: &Holds,
    snapshot: &Snapshot,
    letting_go: &BTreeSet<RowId>,
    withheld: &BTreeSet<RowId>,
) -> Pins {
    let out =
        |id: &RowId| holds.get(id, Field::State).filter(|hold| hold.is_out() && !letting_go.contains(id));
    let ours = holds.iter().filter(|(_, hold)| hold.is_live() || hold.lifecycle == Lifecycle::Left);
    let mut pins = Pins::default();
    for id in BTreeSet::from_iter(ours.map(|(id, _)| id)) {
        let (row, state) = (snapshot.rows.get(id), holds.get(id, Field::State));
        // A drained tracker inherits its hold from a pinned server, and needs no stricter pin.
        let inherits = |hold: &&Hold| {
            hold.want.admin() == Admin::Drain && snapshot.chain(id).skip(1).any(|(it, _)| out(it).is_some())
        };
        let held_out = out(id).filter(|hold| !inherits(hold));
        let enables = held_out.is_none()
            && state.zip(row).is_some_and(|(hold, row)| {
                hold.enables() && (row.bits.own() == Admin::Ready || letting_go.contains(id))
            });
        let weighed = [Field::Ramp, Field::Weight]
            .into_iter()
            .filter_map(|it| holds.live(id, it))
            .find(|hold| !hold.is_leaving());
        let weight = weighed
            .zip(row)
            .and_then(|(hold, row)| Some((hold.weight(row.configured_weight)?, row.configured_weight)));
        // A server that the config has dropped keeps its pin, in case it comes back.
        let port = row.map(|row| row.port).or(state.and_then(|hold| hold.before.address).map(|it| it.port()));
        let returns = letting_go.contains(id) && state.is_some_and(|hold| hold.want.admin() == Admin::Ready);
        match port.filter(|_| (held_out.is_some() || enables || weight.is_some()) && !withheld.contains(id)) {
            Some(port) => pins.held.push(Pin {
                row: id.clone(),
                state: held_out.map_or(Admin::Ready, |hold| pinned_as(id, hold, snapshot)),
                port,
                mute_agent: held_out.and(holds.live(id, Field::Agent)).is_some(),
                enables,
                weight,
            }),
            None => pins.dropped.extend((!returns).then(|| id.clone())),
        }
        pins.ready.extend(returns.then(|| id.clone()));
    }
    pins
}
