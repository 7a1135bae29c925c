//! What an operator should know before confirming, although no guard objects.

use std::collections::{BTreeMap, BTreeSet};

use super::{Inputs, nodes_of};
use crate::model::{Row, RowId, Weighting};
use crate::model::{Snapshot, Step};
use crate::{
    change::Change,
    decide::intents,
    model::{HoldId, Hook, NodeName, Observation, Options, Stage, StepKind, range, text},
};

pub fn of(inputs: &Inputs, stages: &[(Stage, Options)]) -> Vec<String> {
    let Inputs { site, change, observations, .. } = inputs;
    let hooks = site.hooks;
    let mut found = BTreeMap::<String, Vec<&NodeName>>::new();
    let mut warn = |applies: bool, node, text: &str| {
        if applies {
            found.entry(text.into()).or_default().push(node);
        }
    };
    for (stage, options) in stages {
        let kind = change.step(stage.step()).step.kind;
        let forward = matches!(stage, Stage::Do(_));
        let shutdown = forward && kind == StepKind::Shutdown;
        let stops = shutdown && !change.step(stage.step()).step.leaves_running();
        let pauses = forward && (options.pause_config || (stops && hooks.has(Hook::PauseConfig)));
        for node in nodes_of(change, *stage) {
            let name = &node.name;
            warn(
                shutdown && !options.in_rotation && !hooks.has(Hook::LeaveRotation),
                name,
                "there is no leave_rotation hook, so frontends are disabled: clients are refused until the outer balancer notices",
            );
            warn(
                stops && !hooks.has(Hook::PauseConfig),
                name,
                "there is no pause_config hook: config management may start HAProxy again",
            );
            warn(
                pauses && !hooks.has(Hook::ConfigIsPaused),
                name,
                "there is no config_is_paused hook: restore resumes config management even if somebody else had paused it",
            );
            warn(
                forward && options.wait.is_some() && !options.in_rotation && node.master_socket.is_none(),
                name,
                "there is no master_socket: sessions on old workers cannot be counted, so the wait lasts while one is seen running",
            );
            let snapshot = observations.get(name).and_then(Observation::snapshot);
            let pinned = forward && node.state_file.is_some();
            warn(
                pinned && kind == StepKind::Drain && snapshot.is_some_and(|it| it.release() < (2, 8)),
                name,
                "HAProxy before 2.8 cannot safely load a DRAIN pin, so it is pinned as MAINT: after a reload the row is MAINT until a watcher lowers it",
            );
            let is_stuck = |id: &RowId| {
                inputs
                    .configs
                    .get(name)
                    .and_then(|config| config.backend(&id.backend))
                    .is_some_and(|it| it.all_stick)
            };
            warn(
                (!forward || kind == StepKind::Ready)
                    && change.members[name].holds.states().keys().any(is_stuck),
                name,
                "a stick table keeps all clients on the server that has them now, so a returning one gets none until that goes",
            );
            let step = &change.step(stage.step()).step;
            for id in snapshot
                .filter(|_| forward && step.under_command)
                .iter()
                .flat_map(|it| other_names(step, name, it))
            {
                warn(
                    true,
                    name,
                    &format!(
                        "{id} has the same address and port, and stays in; --by address takes it out too"
                    ),
                );
            }
            let by_connections = |(id, row): (&RowId, &Row)| {
                row.weighting == Weighting::Connections
                    && change.step(stage.step()).step.selects(name, id, row.address())
            };
            warn(
                forward
                    && kind == StepKind::Weight
                    && snapshot.is_some_and(|it| it.rows.iter().any(by_connections)),
                name,
                "with `balance leastconn` the shares are of the open connections: while few are open, servers take turns whatever their weights",
            );
        }
    }
    for (name, step) in change.undone() {
        warn(
            true,
            name,
            &format!("step {step} was undone by the restore and is NOT held; repeat it too if it should be"),
        );
    }
    for (name, member) in &change.members {
        let Some(snapshot) = observations.get(name).and_then(Observation::snapshot) else { continue };
        let lapsed = member
            .holds
            .set_by_steps()
            .any(|(id, hold)| snapshot.rows.get(id).is_some_and(|row| hold.has_lapsed(row)));
        let theirs = if change.is_restoring(name) {
            intents::changed_by_others(member, snapshot, inputs.others)
        } else {
            Vec::new()
        };
        for (HoldId { row, .. }, found) in &theirs {
            warn(true, name, &format!("somebody else set {row} to {found}; it will be left"));
        }
        warn(
            lapsed && theirs.is_empty() && inputs.holds_everything,
            name,
            "earlier holds of this change have lapsed; they are repaired first",
        );
        warn(
            lapsed && !inputs.holds_everything,
            name,
            "earlier adhoc holds have lapsed; `hafleet resume adhoc` repairs those that this step does not touch",
        );
    }
    let on_nodes = found.into_iter().map(|(text, nodes)| format!("{text} ({})", range::fold(nodes)));
    split_job(inputs, stages).into_iter().chain(on_nodes).collect()
}

/// Other open changes that a step may have been meant to join.
fn split_job(inputs: &Inputs, stages: &[(Stage, Options)]) -> Vec<String> {
    let Inputs { change, others, observations, .. } = inputs;
    let new = change.steps.last().filter(|last| {
        last.reached.is_empty() && stages.iter().any(|(stage, _)| *stage == Stage::Do(last.step.number))
    });
    let Some(new) = new.filter(|it| !it.step.under_command && !it.step.options.at_once) else {
        return Vec::new();
    };
    let rows = new
        .pending
        .iter()
        .filter_map(|node| observations.get(node)?.snapshot())
        .flat_map(|snapshot| &snapshot.rows);
    let servers: BTreeSet<_> =
        rows.filter(|(id, row)| new.step.rows.matches(id, row.address())).map(|(id, _)| &id.server).collect();
    let warning = |other: &Change| {
        let shared: BTreeSet<_> =
            other.held().map(|(_, row, _)| &row.server).filter(|server| servers.contains(server)).collect();
        let [ours, theirs] = [&change.id, &other.id].map(|id| id.as_ref().to_lowercase());
        let alike = change.first_step().is_some_and(|first| first.step.number == new.step.number)
            && strsim::damerau_levenshtein(&ours, &theirs) <= (theirs.len() / 4).min(2);
        let why = match (shared.is_empty(), alike) {
            (false, _) => format!("holds servers of the same names ({})", text::some_of(shared, 2)),
            (true, true) => "has nearly the same id".into(),
            (true, false) => return None,
        };
        Some(format!("the open change {0} {why}; if this is one job, give --change {0}", other.id))
    };
    others.iter().filter_map(|other| warning(other)).collect()
}

/// The rows that lead to a machine of the step's under another name.
fn other_names<'a>(step: &Step, node: &NodeName, snapshot: &'a Snapshot) -> Vec<&'a RowId> {
    let is_selected = |(id, row): &(&RowId, &Row)| step.selects(node, id, row.address());
    let addresses =
        BTreeSet::from_iter(snapshot.rows.iter().filter(is_selected).filter_map(|(_, row)| row.address()));
    let leads_there = |(id, row): &(&RowId, &Row)| {
        row.would_serve()
            && row.address().is_some_and(|at| addresses.contains(&at))
            && !snapshot.chain(id).any(|it| is_selected(&it))
    };
    snapshot.rows.iter().filter(leads_there).map(|(id, _)| id).collect()
}
