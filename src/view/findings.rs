//! The short answers of `doctor`, `verify` and `nodes`.

use std::collections::BTreeMap;

use super::table;
use crate::{
    change::{Change, Phase},
    inventory::range,
    model::{
        Diagnosis, Node, NodeName, Via,
        text::{self, count},
    },
};

pub fn doctor(diagnoses: &[Diagnosis]) -> String {
    let mut lines = Vec::new();
    for Diagnosis { severity, topic, finding, fix, nodes } in diagnoses {
        lines.push(format!("{:<8}{topic}: {finding}", severity.to_string().to_uppercase()));
        lines.extend(
            (!nodes.is_empty())
                .then(|| format!("        {}: {}", count(nodes.len(), "node"), range::fold(nodes))),
        );
        lines.extend(fix.map(|fix| format!("        fix: {fix}")));
    }
    lines.iter().map(|line| text::clean(line) + "\n").collect()
}

pub fn verdict(change: &Change, nodes: usize, problems: &BTreeMap<NodeName, String>) -> String {
    let (fleet, id, all) = (&change.fleet, &change.id, count(nodes, "node"));
    let headline = match (problems.len(), change.phase()) {
        (0, Phase::Holding) => format!("verified: every hold of {id} is in place on {all} of {fleet}"),
        (0, phase) => {
            format!("verified: {id} is {phase} and HOLDS NOTHING; {all} of {fleet} as it left them")
        }
        (wrong, phase) => format!("NOT VERIFIED: {wrong} of {all} of {fleet} differ from {id} ({phase})"),
    };
    let lines =
        range::by_text(problems).into_iter().map(|(nodes, why)| text::clean(&format!("  {nodes}: {why}")));
    let undone = change
        .undone()
        .map(|(node, step)| (node, format!("step {step} was undone by a restore and is NOT held")));
    let paused = change.members.iter().filter(|(_, member)| member.config_paused.is_some());
    let paused = paused.map(|(node, _)| (node, "config management is paused until the restore".into()));
    let notes = range::by_text(undone.chain(paused))
        .into_iter()
        .map(|(nodes, note)| format!("note: {note} on {nodes}"));
    std::iter::once(headline).chain(lines).chain(notes).map(|line| line + "\n").collect()
}

pub fn nodes(nodes: &[Node]) -> String {
    let line = |node: &Node| {
        let host = if node.via == Via::Direct { "-".into() } else { node.host.to_string() };
        [
            node.name.to_string(),
            node.zone.to_string(),
            node.role.to_string(),
            node.via.to_string(),
            host,
            node.socket.to_string(),
        ]
    };
    table(["NODE", "ZONE", "ROLE", "VIA", "HOST", "SOCKET"], nodes.iter().map(line))
}
