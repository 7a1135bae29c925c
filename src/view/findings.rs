//! The short answers of `doctor` and `nodes`.

use super::table;
use crate::model::{
    Diagnosis, Node, Via, range,
    text::{self, count},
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
