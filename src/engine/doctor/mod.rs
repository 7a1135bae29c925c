//! Read only: can every node be reached and controlled, and what would get in a run's way?

mod node;
mod pins;
mod roles;
mod services;

use std::collections::BTreeMap;

pub(super) use pins::can_pin;

use super::{Context, evidence};
use crate::{
    decide::verdict::{self, Problem},
    model::{Diagnosis, Node, NodeName, Severity, Topic, Via, text},
};

/// A diagnosis of one node, before like ones are put together.
type Seen = (Severity, Topic, String, &'static str);

const START_IT: &str = "start HAProxy, or correct `socket` in the inventory";
const ENABLE_IT: &str = "remove that file, and run `systemctl daemon-reload`";

pub async fn examine(cx: &Context, nodes: &[Node]) -> Vec<Diagnosis> {
    let on_nodes = cx.fleet.each(nodes, |remote| {
        let inventory = cx.inventory();
        async move { node::examine(remote, &inventory.hooks).await }
    });
    let (mut seen, of_services) = futures::future::join(on_nodes, services::examine(cx)).await;
    for (name, finding) in roles::differences(nodes, |name| seen[name].0.clone()) {
        seen.entry(name).or_default().1.push(finding);
    }
    let known = cx.catalog.current(|key| key.fleet == cx.inventory().name).await.unwrap_or_default();
    for change in known.into_iter().filter_map(|known| known.change.ok()) {
        for (name, (snapshot, findings)) in &mut seen {
            if change
                .members
                .get(name)
                .and_then(|it| it.outage.as_ref())
                .is_some_and(|it| it.disabled_at_boot)
            {
                findings.retain(|(.., fix)| *fix != ENABLE_IT);
            }
            let is_out =
                snapshot.is_none() && change.members.get(name).is_some_and(|member| member.outage.is_some());
            for finding in findings.iter_mut().filter(|(.., fix)| is_out && *fix == START_IT) {
                *finding = (
                    Severity::Warning,
                    Topic::Route,
                    format!("shut down by the open change {}", change.id),
                    "leave it; `hafleet restore` starts it",
                );
            }
        }
    }
    for (name, problem) in evidence::odd_processes(cx, nodes) {
        seen.entry(name).or_default().1.push((
            Severity::Error,
            Topic::Route,
            problem.to_string(),
            "check `host` and `socket`",
        ));
    }
    for (name, finding) in orphans(cx, nodes).await {
        seen.get_mut(&name).into_iter().for_each(|(_, all)| all.push(finding.clone()));
    }
    let mut grouped = BTreeMap::<Seen, Vec<NodeName>>::new();
    for (name, (_, findings)) in seen {
        findings.into_iter().for_each(|finding| grouped.entry(finding).or_default().push(name.clone()));
    }
    grouped.extend(of_services.into_iter().map(|finding| (finding, Vec::new())));
    let signatures = cx.fleet.network.signatures();
    let uncounted = if nodes.iter().any(|node| node.via == Via::Openssh) {
        ", and up to two for each openssh node"
    } else {
        ""
    };
    let fix = if signatures > 1 {
        "with a hardware key, `session_certificate = true` makes it one touch"
    } else {
        ""
    };
    grouped.insert(
        (
            Severity::Ok,
            Topic::Touches,
            format!(
                "a run on these nodes costs {} from the agent{uncounted}",
                text::count(signatures, "signature")
            ),
            fix,
        ),
        Vec::new(),
    );
    let diagnosis = |((severity, topic, finding, fix), nodes): (Seen, _)| Diagnosis {
        severity,
        topic,
        finding,
        fix: (!fix.is_empty()).then_some(fix),
        nodes,
    };
    grouped.into_iter().map(diagnosis).collect()
}

/// Pins that no journal in this store accounts for.
async fn orphans(cx: &Context, nodes: &[Node]) -> Vec<(NodeName, Seen)> {
    let Ok(known) = cx.catalog.current(|key| key.fleet == cx.inventory().name).await else {
        return Vec::new();
    };
    let changes: Vec<_> = known.into_iter().filter_map(|known| known.change.ok()).collect();
    let answered =
        nodes.iter().filter(|node| node.has_shell() && cx.fleet.remote(node).worker.last().is_some());
    let mut found = Vec::new();
    for (name, pins) in
        cx.fleet.each(answered, |remote| async move { remote.pins(&remote.node.state_file).await }).await
    {
        let pins = evidence::unaccounted(pins.unwrap_or_default(), &name, &changes);
        let advice = "first make sure that no colleague keeps that change in another state folder";
        let finding =
            |problem: Problem| (name.clone(), (Severity::Warning, Topic::Pins, problem.to_string(), advice));
        found.extend(verdict::name_orphans(pins.iter()).into_iter().map(finding));
    }
    found
}
