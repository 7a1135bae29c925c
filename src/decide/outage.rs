//! The commands that a node needs while it is out: closed frontends, and on its way back all that
//! the stop lost.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::pins;
use crate::{
    change::{Change, Member, Outage, OutageState},
    model::{
        Admin, Agent, Command, Config, Field, ProxyName, Reply, Row, RowId, RowSettings, RuntimeState,
        Snapshot, Value,
    },
};

/// What one worker has been told of its frontends. Their status is not enough: a `listen` with no
/// `bind` is always OPEN, and so is every frontend in HAProxy 2.6.0.
#[derive(Debug, Default)]
pub struct Frontends {
    closed: BTreeSet<ProxyName>,
    opened: BTreeSet<ProxyName>,
}

impl Frontends {
    pub fn sent(&mut self, commands: &[Command], replies: &[Reply]) {
        for command in commands {
            match command {
                Command::DisableFrontend(name) => {
                    self.opened.remove(name);
                    let closed = replies.iter().any(|reply| reply.command == *command && reply.says_closed());
                    self.closed.extend(closed.then(|| name.clone()));
                }
                Command::EnableFrontend(name) => {
                    self.closed.remove(name);
                    self.opened.insert(name.clone());
                }
                _ => {}
            }
        }
    }
}

/// What a stop would lose of each row. What one of `members` holds is a change's to set.
pub fn runtime_states(
    snapshot: &Snapshot,
    members: &[&Member],
    config: Option<&Config>,
) -> BTreeMap<RowId, RuntimeState> {
    let held = Vec::from_iter(members.iter().map(|member| &member.holds));
    let claimed = |id: &RowId| {
        members.iter().any(|it| it.holds.has_held(id, Field::State) || pins::stands_in(id, it, snapshot))
    };
    let state = |(id, row): (&RowId, &Row)| {
        let weighed =
            held.iter().find_map(|holds| holds.live(id, Field::Weight).or(holds.live(id, Field::Ramp)));
        let (own, config_disabled) = (row.bits.own(), row.bits.config_disabled());
        let is_enabled = config_disabled && own != Admin::Maint;
        let settings = RowSettings {
            admin: Some(own)
                .filter(|own| (is_enabled || (!config_disabled && *own != Admin::Ready)) && !claimed(id)),
            // An agent that sets the weight will do so again.
            weight: weighed
                .map_or(Some(row.weight), |hold| hold.baseline.weight(row.configured_weight))
                .filter(|weight| *weight != row.configured_weight && row.agent != Agent::Enabled),
            agent: Some(row.agent).filter(|agent| {
                *agent == Agent::Disabled && !held.iter().any(|holds| holds.live(id, Field::Agent).is_some())
            }),
            check_off: row.check_off,
            address: row.address().filter(|at| {
                config_disabled
                    && (is_enabled || claimed(id))
                    && config.is_none_or(|it| it.has_been_filled(id, *at, snapshot.worker))
            }),
        };
        let state = RuntimeState { settings, config_disabled, configured_weight: row.configured_weight };
        (settings != RowSettings::default()).then(|| (id.clone(), state))
    };
    snapshot.rows.iter().filter_map(state).collect()
}

/// What an earlier worker had, under what has been set on a later one.
pub fn laid_over(
    earlier: &BTreeMap<RowId, RuntimeState>,
    mut later: BTreeMap<RowId, RuntimeState>,
) -> BTreeMap<RowId, RuntimeState> {
    for (id, old) in earlier {
        let new = later.entry(id.clone()).or_insert(*old);
        if (new.config_disabled, new.configured_weight) == (old.config_disabled, old.configured_weight) {
            let (new, old) = (&mut new.settings, old.settings);
            (new.admin, new.weight, new.agent) =
                (new.admin.or(old.admin), new.weight.or(old.weight), new.agent.or(old.agent));
            (new.address, new.check_off) = (new.address.or(old.address), new.check_off || old.check_off);
        }
    }
    later
}

/// What is wanted of the rows of a node that is coming back, besides the change's own holds.
fn wanted_on_return(
    member: &Member,
    others: &[Arc<Change>],
    snapshot: &Snapshot,
    is_new_worker: bool,
) -> BTreeMap<RowId, RowSettings> {
    let mut wanted = BTreeMap::<RowId, RowSettings>::new();
    let restarted = member
        .outage
        .iter()
        .filter(|outage| outage.stop.as_ref().is_some_and(|stop| stop.worker != Some(snapshot.worker)));
    // `leave_rotation` may have set one of these, as on a dummy server that a health check counts. `join_rotation` undoes that.
    let is_set_already =
        |outage: &&Outage| outage.by_hook && outage.state == OutageState::Joining && !is_new_worker;
    for (id, state) in restarted.filter(|it| !is_set_already(it)).flat_map(|outage| &outage.runtime) {
        let Some(row) = snapshot.rows.get(id) else { continue };
        let (mut settings, own) = (state.settings, row.bits.own());
        let still_disabled = state.config_disabled && row.bits.config_disabled();
        let ours = member.holds.live(id, Field::State).map_or(Admin::Ready, |hold| hold.want.admin());
        settings.admin =
            settings.admin.map(|admin| if still_disabled { admin.max(ours) } else { admin.max(own) });
        settings.weight = settings.weight.filter(|_| {
            state.configured_weight == row.configured_weight && member.holds.weight_of(id).is_none()
        });
        let has_resolved = row.address().is_some()
            && row.name.as_ref().is_some_and(|it| it.host.as_deref() != Some("localhost"));
        settings.address = settings.address.filter(|_| still_disabled && !has_resolved);
        wanted.insert(id.clone(), settings);
    }
    for theirs in others.iter().filter_map(|other| other.holds_on(&member.node.name)) {
        let held = theirs
            .states()
            .iter()
            .filter(|(_, hold)| hold.is_held())
            .chain(theirs.of(Field::Agent))
            .chain(theirs.weights());
        for (id, hold) in held.filter(|(_, hold)| hold.is_live() && !hold.is_leaving()) {
            let Some(row) = snapshot.rows.get(id) else { continue };
            let settings = wanted.entry(id.clone()).or_default();
            match hold.want {
                Value::State(_) if hold.enables() && hold.is_confirmed() && row.bits.config_disabled() => {
                    settings.admin = settings.admin.or(Some(Admin::Ready))
                }
                Value::State(want) => {
                    // A move that is under way is left to its change, which would take ours for a colleague's.
                    let confirmed = hold.from.map_or(want, |from| from.admin().min(want));
                    settings.admin = Some(settings.admin.unwrap_or(row.bits.own()).max(confirmed));
                }
                Value::Agent(want) => settings.agent = Some(want),
                Value::Weight(_) | Value::Ramp(_) => settings.weight = hold.weight(row.configured_weight),
            }
        }
    }
    // A node that has stayed in rotation has no check ahead of it that would find a backend empty.
    for backend in member.outage.iter().filter(|it| !it.has_left()).flat_map(|it| &it.serving) {
        let usable = || snapshot.backend(backend).filter(|(_, row)| row.usable()).map(|(id, _)| id);
        let goes = |it: &RowSettings| it.admin > Some(Admin::Ready) || it.weight == Some(0);
        if usable().all(|id| wanted.get(id).is_some_and(goes)) {
            usable().for_each(|id| _ = wanted.remove(id));
        }
    }
    wanted
}

/// The state comes last, so that a row serves only once all else is right.
fn commands_for(id: &RowId, wanted: RowSettings, row: &Row) -> impl Iterator<Item = Command> {
    let RowSettings { admin, weight, agent, check_off, address } = wanted;
    [
        address
            .filter(|it| Some(*it) != row.address())
            .map(|address| Command::SetAddress(id.clone(), address)),
        weight.filter(|it| *it != row.weight).map(|weight| Command::SetWeight(id.clone(), weight)),
        (check_off && row.check.is_some()).then(|| Command::DisableCheck(id.clone())),
        (agent == Some(Agent::Disabled) && row.agent == Agent::Enabled)
            .then(|| Command::DisableAgent(id.clone())),
        admin.filter(|it| *it != row.bits.own()).map(|admin| Command::SetState(id.clone(), admin)),
    ]
    .into_iter()
    .flatten()
}

/// The commands that go before the change's own rows, and those that go after them.
pub fn commands(
    member: &Member,
    others: &[Arc<Change>],
    snapshot: &Snapshot,
    told: &Frontends,
    is_new_worker: bool,
) -> (Vec<Command>, Vec<Command>) {
    let Some(outage) = &member.outage else { return Default::default() };
    let present = || outage.frontends.iter().filter_map(|name| snapshot.frontends.get_key_value(name));
    let (mut before, mut after) = (Vec::new(), Vec::new());
    if outage.state == OutageState::Joining {
        after.extend(
            present()
                .filter(|(name, _)| !told.opened.contains(name))
                .map(|(name, _)| Command::EnableFrontend(name.clone())),
        );
    } else {
        let open = present().filter(|(name, frontend)| frontend.open && !told.closed.contains(name));
        before.extend(open.map(|(name, _)| Command::DisableFrontend(name.clone())));
    }
    if outage.is_ending() {
        for (id, wanted) in wanted_on_return(member, others, snapshot, is_new_worker) {
            before.extend(commands_for(&id, wanted, &snapshot.rows[&id]));
        }
    }
    (before, after)
}
