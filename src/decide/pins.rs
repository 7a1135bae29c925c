//! Which pins belong in a node's state file.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    change::{Hold, Holds, Lifecycle, Member},
    model::{
        Admin, Config, Field, Intent, LetGo, Pin, Pins, ProxyName, Row, RowCondition, RowId, Snapshot, Stage,
        StartsAs, Value, Weighting,
    },
};

/// A DRAIN line raises a warning, which `zero-warning` makes fatal, before HAProxy 2.8 and on a
/// tracker whose tracked server is drained too.
pub fn safest(state: Admin, id: &RowId, snapshot: &Snapshot) -> Admin {
    let awkward =
        || snapshot.release() < (2, 8) || snapshot.rows.get(id).is_some_and(|row| row.tracks.is_some());
    if state == Admin::Drain && awkward() { Admin::Maint } else { state }
}

pub fn pinned_as(id: &RowId, hold: &Hold, snapshot: &Snapshot) -> Admin {
    safest(if hold.want.admin() == Admin::Ready { hold.strictest() } else { hold.want.admin() }, id, snapshot)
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
        let weight = row.and_then(|row| Some((pinned_weight(id, row, holds)?, row.configured_weight)));
        // HAProxy drops a line's weight when the configured one changes, so a weight of 0 is pinned as a DRAIN too.
        let unweighed = if matches!(weight, Some((0, 1..))) && !enables {
            safest(Admin::Drain, id, snapshot)
        } else {
            Admin::Ready
        };
        let pinned = held_out.map_or(unweighed, |hold| pinned_as(id, hold, snapshot));
        // A server that the config has dropped keeps its pin, in case it comes back.
        let port = row.map(|row| row.port).or(state.and_then(|hold| hold.before.address).map(|it| it.port()));
        match port {
            _ if (held_out.is_none() && !enables && weight.is_none()) || withheld.contains(id) => {
                pins.dropped.insert(id.clone());
            }
            Some(port) => pins.held.push(Pin {
                state: pinned,
                stands_in: pinned > held_out.map_or(Admin::Ready, Hold::strictest),
                mute_agent: holds
                    .live(id, Field::Agent)
                    .is_some_and(|it| held_out.is_some() || !it.is_leaving()),
                enables,
                weight,
                ..Pin::new(id.clone(), port)
            }),
            // Only its line still knows the port of an empty slot, so that stays as it is.
            None => {}
        }
        let leaving = |field| holds.live(id, field).filter(|hold| hold.is_leaving() && !hold.passes);
        let let_go = LetGo {
            state: leaving(Field::State).filter(|_| letting_go.contains(id)).map(|hold| hold.want.admin()),
            weight: leaving(Field::Ramp)
                .or(leaving(Field::Weight))
                .zip(row)
                .and_then(|(hold, row)| hold.weight(row.configured_weight)),
            agent: leaving(Field::Agent).is_some(),
            is_down: false,
        };
        let is_down = row.is_some_and(|row| row.has_failed() && !row.health.takes_traffic());
        pins.let_go.extend((let_go != LetGo::default()).then(|| (id.clone(), LetGo { is_down, ..let_go })));
    }
    keep_slots(&mut pins, snapshot);
    pins
}

/// A static hash refuses a weight, and would show one from the file without using it. So a step's weight is
/// pinned only once the worker has taken it.
fn pinned_weight(id: &RowId, row: &Row, holds: &Holds) -> Option<u32> {
    let hold = [Field::Ramp, Field::Weight]
        .into_iter()
        .filter_map(|it| holds.live(id, it))
        .find(|hold| !hold.is_leaving())?;
    let wanted = hold.weight(row.configured_weight)?;
    match hold.is_confirmed() || hold.field() == Field::Ramp || [0, row.weight].contains(&wanted) {
        true => Some(wanted),
        false => hold.earlier.and_then(|(_, earlier)| earlier.weight(row.configured_weight)),
    }
}

/// The rows of the backend that DNS fills with different machines.
fn slots<'a>(backend: &'a ProxyName, snapshot: &'a Snapshot) -> BTreeMap<&'a RowId, &'a Row> {
    let mut templates = BTreeMap::<_, Vec<_>>::new();
    for (id, row) in snapshot.backend(backend) {
        row.name.iter().for_each(|name| {
            templates.entry(name.srv_record.as_ref().or(name.host.as_ref())).or_default().push((id, row))
        });
    }
    templates
        .into_values()
        .filter(|rows| {
            rows.iter().any(|(_, row)| {
                row.address() != rows[0].1.address()
                    && (row.ip != rows[0].1.ip || row.weighting == Weighting::SrvRecord)
            })
        })
        .flatten()
        .collect()
}

fn keep_slots(pins: &mut Pins, snapshot: &Snapshot) {
    let backends = BTreeSet::from_iter(pins.held.iter().map(|pin| pin.row.backend.clone()));
    let mut all = BTreeMap::from_iter(backends.iter().flat_map(|backend| slots(backend, snapshot)));
    let slot = |row: &Row| row.address().map(|at| at.ip()).zip(row.name.clone());
    let mut has_a_pin = BTreeSet::new();
    for pin in &mut pins.held {
        if let Some(row) = all.remove(&pin.row) {
            pin.slot = slot(row);
            has_a_pin.insert(pin.row.backend.clone());
        }
    }
    let neighbours =
        all.into_iter().filter(|(id, row)| has_a_pin.contains(&id.backend) && row.address().is_some());
    pins.neighbours =
        neighbours.map(|(id, row)| Pin { slot: slot(row), ..Pin::new(id.clone(), row.port) }).collect();
}

/// Whether the lines depend on the config, which is from HAProxy 2.8 for a server that serves, and from 3.1 for all.
pub fn need_the_config(pins: &Pins, snapshot: &Snapshot) -> bool {
    let since = |pin: &Pin| if pin.state == Admin::Ready { (2, 8) } else { (3, 1) };
    pins.held.iter().chain(&pins.neighbours).any(|pin| snapshot.release() >= since(pin))
}

/// Gives each line the health that its server would start with anyway, as far as HAProxy lets that pass in silence.
pub fn set_health(pins: &mut Pins, snapshot: &Snapshot, config: Option<&Config>) {
    // A later config may disable the server, and then only "up" raises no warning.
    let may_be_unchecked = snapshot.release() < (2, 8) || config.is_some_and(|config| !config.zero_warning);
    for pin in pins.held.iter_mut().chain(&mut pins.neighbours) {
        let is_checked = snapshot.rows.get(&pin.row).is_none_or(|row| row.check.is_some());
        pin.starts_as = match config.and_then(|config| config.server(&pin.row)) {
            Some(server) if server.starts_down && is_checked => StartsAs::Down,
            _ if pin.state == Admin::Ready && !pin.enables && is_checked && may_be_unchecked => {
                StartsAs::Unchecked
            }
            _ => StartsAs::Up,
        };
    }
}

/// Rows that a line of ours has kept at a port that the config no longer gives them, with the port that it does.
pub fn masked_ports(holds: &Holds, snapshot: &Snapshot, config: &Config) -> BTreeMap<RowId, u16> {
    let ours = BTreeSet::from_iter(holds.iter().map(|(id, _)| id));
    let backends = BTreeSet::from_iter(ours.iter().map(|id| &id.backend));
    let neighbours = backends.into_iter().flat_map(|backend| slots(backend, snapshot).into_keys());
    let masked = |id: &RowId| {
        let (row, server) = snapshot.rows.get(id).zip(config.server(id))?;
        let is_the_configs = server.ip.map_or(row.name.is_some(), |ip| row.ip == Some(ip));
        Some((id.clone(), server.port.filter(|port| *port != row.port && is_the_configs)?))
    };
    ours.iter().copied().chain(neighbours).filter_map(masked).collect()
}

/// Whether the row is out of service as the pin of a weight of 0 would have it.
pub fn looks_unweighed(id: &RowId, holds: &Holds, snapshot: &Snapshot) -> bool {
    let is_zero = |hold: &Hold, row: &Row| {
        // A reload that was under way may have read the pin of a weight that has been replaced since.
        let may_linger = hold.from.is_some() || snapshot.has_loaded(row);
        let values =
            [Some(hold.want), hold.from, hold.earlier.map(|(_, earlier)| earlier).filter(|_| may_linger)];
        values.into_iter().flatten().any(|value| value.weight(row.configured_weight) == Some(0))
    };
    holds.live(id, Field::Weight).zip(snapshot.rows.get(id)).is_some_and(|(hold, row)| {
        is_zero(hold, row)
            && row.bits.own() == safest(Admin::Drain, id, snapshot)
            && !row.bits.config_disabled()
            && !holds.has_held(id, Field::State)
            // A change of health hides the line's age, and a new configured weight hides its weight.
            && (snapshot.has_loaded(row) || (row.weight == 0 && hold.from != Some(hold.baseline)))
    })
}

/// How such a row returns if it has a weight by now, and has had no check since its worker started. It counts as one
/// that was failing, since no step has asked to keep it out: if it shows no pass, it is let go marked down.
pub fn checked_return(id: &RowId, holds: &Holds, snapshot: &Snapshot) -> Option<(Stage, Intent)> {
    let row = snapshot.rows.get(id)?;
    let is_unchecked = row.bits.own() == Admin::Maint && row.check.is_some() && row.weight > 0;
    let (stage, weight) = holds.live(id, Field::Weight).filter(|_| is_unchecked)?.as_intent(id);
    let (before, ready) = (RowCondition { failing: true, ..weight.before }, Value::State(Admin::Ready));
    let intent = Intent::new(id, before, ready, Value::State(Admin::Maint), ready);
    holds.live(id, Field::State).is_none().then_some((stage, intent))
}

/// Whether it `looks_unweighed` on a worker that the change has yet to put right.
pub fn stands_in(id: &RowId, member: &Member, snapshot: &Snapshot) -> bool {
    member.may_have_pins()
        && member.worker.is_some_and(|(worker, _)| worker != snapshot.worker)
        && looks_unweighed(id, &member.holds, snapshot)
}
