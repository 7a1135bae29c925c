//! Whether what a run begins on a node could be undone, and whether the node's holds would outlast a reboot.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::{join, join_all};

use super::{Draft, Survey};
use crate::{
    change::Member,
    decide::{outage, reboot::Exposed},
    engine::{Context, programs},
    model::{Guard, Hook, NodeName, Options, Snapshot, Stage, Step, StepKind},
    node::RemoteNode,
    plan::nodes_of,
    transport::{NodeCommand, Relay, Route},
};

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Found {
    Refusal(Guard, String),
    Warning(String),
}

/// What is found on the nodes that the drafts' steps have not taken out yet.
pub async fn check(cx: &Context, drafts: Vec<&Draft>, survey: &Survey) -> BTreeMap<Found, Vec<NodeName>> {
    let mut work = BTreeMap::new();
    for Draft { change, stages, .. } in drafts {
        for (stage, _) in stages.iter().filter(|(stage, _)| matches!(stage, Stage::Do(_))) {
            for node in nodes_of(change, *stage).into_iter().filter(|node| node.has_shell()) {
                let (member, step) = (&change.members[&node.name], &*change.step(stage.step()).step);
                let seen = survey.observations.get(&node.name).and_then(|it| it.snapshot());
                let runs_hooks = step.kind == StepKind::Shutdown || step.options.pause_config;
                let seen = seen.filter(|_| runs_hooks && member.outage.is_none());
                work.extend(seen.map(|seen| (&node.name, (member, step, seen))));
            }
        }
    }
    let of_one = async |(name, (member, step, seen)): (&NodeName, (&Member, &Step, &Arc<Snapshot>))| {
        let theirs = survey.others.iter().filter_map(|other| other.members.get(name));
        let members = Vec::from_iter(theirs.chain([member]));
        (name.clone(), on_node(cx, &cx.fleet.remote(&member.node), step, &members, seen).await)
    };
    let mut findings = BTreeMap::<_, Vec<_>>::new();
    for (name, found) in join_all(work.into_iter().map(of_one)).await {
        found.into_iter().for_each(|it| findings.entry(it).or_default().push(name.clone()));
    }
    findings
}

async fn on_node(
    cx: &Context,
    remote: &RemoteNode,
    step: &Step,
    members: &[&Member],
    seen: &Snapshot,
) -> Vec<Found> {
    let (hooks, is_whole) = (&cx.inventory().hooks, step.kind == StepKind::Shutdown);
    let stops = is_whole && !step.leaves_running();
    let (mut wanted, mut found) = (hooks_of(&step.options, is_whole, stops), Vec::new());
    if step.options.reboots {
        let config = remote.config(seen.worker).await.ok().flatten();
        if let Some(rows) =
            Exposed::of(members, &outage::runtime_states(seen, members, None), config.as_deref())
        {
            wanted.extend([Hook::DisableAtBoot, Hook::EnableAtBoot, Hook::Start]);
            found.extend(
                (!Exposed::is_covered_by(hooks)).then(|| Found::Refusal(Guard::RebootLeak, rows.to_string())),
            );
        }
    }
    let relay = async { if stops || step.options.reboots { lacks_a_relay(remote).await } else { None } };
    let (lacks, relay) = join(programs::lacking_hooks(remote, hooks, &wanted), relay).await;
    for (hook, lack) in lacks {
        let detail = format!("the hook {hook} {}", lack.what);
        found.push(if lack.is_certain {
            Found::Refusal(Guard::NoWayBack, detail)
        } else {
            Found::Warning(detail)
        });
    }
    found.extend(relay.map(|detail| Found::Refusal(Guard::NoWayBack, detail)));
    found
}

/// The hooks that a step runs on its nodes, and those that undo them.
fn hooks_of(options: &Options, is_of_whole_nodes: bool, stops: bool) -> Vec<Hook> {
    let (pauses, leaves) = (stops || options.pause_config, is_of_whole_nodes && !options.in_rotation);
    let hooks = [
        (Hook::ConfigIsPaused, pauses),
        (Hook::PauseConfig, pauses),
        (Hook::ResumeConfig, pauses),
        (Hook::LeaveRotation, leaves),
        (Hook::JoinRotation, leaves),
        (Hook::Stop, stops),
        (Hook::Start, stops),
    ];
    hooks.into_iter().filter_map(|(hook, is_needed)| is_needed.then_some(hook)).collect()
}

/// sshd gives one answer for every reason that it cannot forward a socket. So a later run can tell a stopped
/// HAProxy from one that it may not reach only through a relay.
pub async fn lacks_a_relay(remote: &RemoteNode) -> Option<String> {
    if remote.transport.route(&remote.node.socket) != Some(Route::Forwarded) {
        return None;
    }
    let trial = NodeCommand::Inspect(Relay::trial(&remote.node));
    let failure = remote.transport.run(&trial, remote.timeout * 2).await.ok()?.failure?;
    failure.status.map(|_| format!("a restore could not tell that HAProxy is stopped: {failure}"))
}
