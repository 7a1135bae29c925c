//! What an operator should know before confirming, although no guard objects.

use std::collections::BTreeMap;

use super::{Inputs, nodes_of};
use crate::{
    decide::intents,
    inventory::range,
    model::{Admin, Hook, NodeName, Observation, Options, Stage, StepKind},
};

pub fn of(inputs: &Inputs, stages: &[(Stage, Options)]) -> Vec<String> {
    let Inputs { inventory, change, observations, .. } = inputs;
    let hooks = &inventory.hooks;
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
        let pauses = forward && (options.pause_config || (shutdown && hooks.has(Hook::PauseConfig)));
        for node in nodes_of(change, *stage) {
            let name = &node.name;
            warn(
                shutdown && !hooks.has(Hook::LeaveRotation),
                name,
                "there is no leave_rotation hook, so frontends are disabled: clients are refused until the outer balancer notices",
            );
            warn(
                shutdown && !hooks.has(Hook::PauseConfig),
                name,
                "there is no pause_config hook: config management may start HAProxy again",
            );
            warn(
                pauses && !hooks.has(Hook::ConfigIsPaused),
                name,
                "there is no config_is_paused hook: restore resumes config management even if somebody else had paused it",
            );
            warn(
                forward && options.wait.is_some() && node.master_socket.is_none(),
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
            warn(
                (!forward || kind == StepKind::Ready)
                    && node.state_file.is_some()
                    && change.members[name].reloads + usize::from(replaced(inputs, name)) > 0,
                name,
                "HAProxy was reloaded during the hold, and a pin keeps a server's old port: if a port changed in the config, reload once more after this",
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
        let mut confirmed = member
            .rows
            .iter()
            .filter(|(_, entry)| entry.is_held() && entry.from.is_none() && entry.admin.want != Admin::Ready);
        let lapsed = confirmed
            .any(|(id, entry)| snapshot.rows.get(id).is_some_and(|row| row.bits.own() < entry.admin.want));
        let theirs = if change.restoring.is_some() {
            intents::changed_by_others(member, snapshot)
        } else {
            Vec::new()
        };
        for (row, found) in &theirs {
            warn(true, name, &format!("somebody else set {row} to {}; it will be left", found.label()));
        }
        warn(
            lapsed && theirs.is_empty() && inputs.holds_everything,
            name,
            "earlier holds of this change have lapsed; they are put back first",
        );
        warn(
            lapsed && !inputs.holds_everything,
            name,
            "earlier adhoc holds have lapsed; `hafleet resume adhoc` puts back those that this step does not touch",
        );
    }
    found.into_iter().map(|(text, nodes)| format!("{text} ({})", range::fold(nodes))).collect()
}

fn replaced(inputs: &Inputs, node: &NodeName) -> bool {
    let known = inputs.change.members[node].worker;
    known
        .zip(inputs.observations.get(node).and_then(Observation::snapshot))
        .is_some_and(|((worker, _), now)| worker != now.worker)
}
