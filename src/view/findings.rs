//! The short answers of `doctor`, `nodes` and `init`.

use std::{collections::BTreeMap, path::Path};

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

/// An inventory of the nodes, in which those with the same keys share an entry.
pub fn inventory(nodes: &[&Node], ssh_config: Option<&Path>) -> String {
    let line =
        |key: &str, value: Option<toml::Value>| value.map(|it| format!("{key} = {it}\n")).unwrap_or_default();
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for node in nodes {
        let socket = if node.is_master_only() { "master".into() } else { node.socket.to_string() };
        let keys = [
            line("via", (node.via == Via::Direct).then(|| node.via.to_string().into())),
            line("port", node.port.map(|port| i64::from(port).into())),
            line("user", node.user.as_ref().map(|user| user.to_string().into())),
            line("socket", Some(socket.into())),
            line("master_socket", node.master_socket.as_ref().map(|socket| socket.to_string().into())),
            line("sudo", node.sudo.then_some(true.into())),
            line("state_file", node.state_file.clone().map(Into::into)),
        ];
        alike.entry(keys.concat()).or_default().extend((node.via != Via::Direct).then_some(&node.name));
    }
    let ssh = ssh_config
        .map(|path| format!("[ssh]\n{}", line("config", Some(path.to_string_lossy().as_ref().into()))));
    let entries = alike.into_iter().map(|(keys, names)| {
        format!("[[nodes]]\n{}{keys}", line("name", (!names.is_empty()).then(|| range::fold(names).into())))
    });
    text::join(ssh.into_iter().chain(entries), "\n")
}
