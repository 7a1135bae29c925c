//! Read only: can every node be reached and controlled, and what would get in the way?

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{Context, evidence};
use crate::model::Loads;
use crate::{
    decide::verdict::{self, Problem},
    haproxy::ProtocolError,
    model::{Agent, Diagnosis, Node, NodeName, Oddity, Severity, Snapshot, Topic, Via, text},
    node::{NodeError, RemoteNode, retry},
    transport::{NodeCommand, Relay, Route, TransportError, quote},
};

/// A diagnosis of one node, before like ones are put together.
type Seen = (Severity, Topic, String, &'static str);

const START_IT: &str = "start HAProxy, or correct `socket` in the inventory";

pub async fn examine(cx: &Context, nodes: &[Node]) -> Vec<Diagnosis> {
    let mut seen = cx.fleet.each(nodes, examine_node).await;
    let backends =
        |name: &NodeName| Some(BTreeSet::from_iter(seen[name].0.as_ref()?.backends.keys().cloned()));
    let mut by_role = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for node in nodes {
        backends(&node.name)
            .into_iter()
            .for_each(|set| by_role.entry(&node.role).or_default().entry(set).or_default().push(&node.name));
    }
    for (role, sets) in by_role {
        let Some((usual, _)) = sets.iter().max_by_key(|(_, nodes)| nodes.len()) else { continue };
        for (set, names) in sets.iter().filter(|(set, _)| *set != usual) {
            let lacking = usual.difference(set).map(|name| format!("lacks {name}"));
            let differences =
                text::some_of(lacking.chain(set.difference(usual).map(|name| format!("has {name}"))), 4);
            let finding = (
                Severity::Warning,
                Topic::Backends,
                format!("differs from the other {role} nodes: {differences}"),
                "check its role, and whether config management has run",
            );
            names.iter().for_each(|name| {
                seen.get_mut(*name).into_iter().for_each(|(_, all)| all.push(finding.clone()))
            });
        }
    }
    let known = cx.catalog.current(|key| key.fleet == cx.inventory().name).await.unwrap_or_default();
    for change in known.into_iter().filter_map(|known| known.change.ok()) {
        for (name, (snapshot, findings)) in &mut seen {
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

async fn examine_node(remote: Arc<RemoteNode>) -> (Option<Arc<Snapshot>>, Vec<Seen>) {
    use Severity::{Error, Ok as Fine, Warning};
    let snapshot = match retry::briefly(remote.timeout, || remote.worker.read()).await {
        Ok(snapshot) => snapshot,
        Err(failure) => {
            let (topic, fix) = advice(&failure);
            return (None, vec![(Error, topic, failure.to_string(), fix)]);
        }
    };
    let route = route(&remote).await;
    let (socket, raise_level) = match remote.node.is_master_only() {
        true => {
            ("master socket, which carries every command,", "remove the `level` from HAProxy's -S option")
        }
        false => ("socket", "add `level admin` to its `stats socket` line"),
    };
    let mut seen = vec![(Fine, Topic::Route, format!("the {socket} is reached {route}"), "")];
    seen.push(match snapshot.admin_level {
        true => (Fine, Topic::Level, "the socket is at admin level".into(), ""),
        false => (Error, Topic::Level, "the socket is below admin level".into(), raise_level),
    });
    seen.push(match snapshot.release() {
        release if release < (2, 6) => (
            Warning,
            Topic::Version,
            format!("HAProxy {}", snapshot.version),
            "hafleet is tested with 2.6 and later",
        ),
        _ => (Fine, Topic::Version, format!("HAProxy {}", snapshot.version), ""),
    });
    seen.push(match remote.old_worker_stats().await {
        Ok(None) => (
            Warning,
            Topic::Master,
            "no master socket: reloads are found by polling, and old workers are not counted".into(),
            "set `master_socket`",
        ),
        Ok(Some(old)) if old.is_empty() => {
            (Fine, Topic::Master, "the master socket answers, and there are no old workers".into(), "")
        }
        Ok(Some(old)) => (
            Warning,
            Topic::OldWorkers,
            format!("{} still running", text::count(old.len(), "old worker")),
            "wait for their sessions, or set `hard-stop-after`",
        ),
        Err(failure) => {
            (Error, Topic::Master, failure.to_string(), "check `master_socket` against HAProxy's -S option")
        }
    });
    let agents: Vec<_> =
        snapshot.rows.iter().filter(|(_, row)| row.agent == Agent::Enabled).map(|(id, _)| id).collect();
    if !agents.is_empty() {
        seen.push((
            Warning,
            Topic::Agents,
            format!("agent checks can undo a hold of {}", text::some_of(agents, 3)),
            "`--allow agent-managed` switches them off for the hold",
        ));
    }
    for odd in snapshot.odd_rows.iter().take(3) {
        let fix =
            if odd.why == Oddity::Name { "give it a unique name of letters, digits and _.:-" } else { "" };
        seen.push((
            Warning,
            Topic::Backends,
            format!("{:?} cannot be addressed: {}", odd.to_string(), odd.why),
            fix,
        ));
    }
    let strays = super::counters::strays(&remote, &snapshot).await;
    seen.extend(
        strays.map(|found| (Error, Topic::OldWorkers, found.to_string(), "stop it, and reload the other")),
    );
    seen.push(pins(&remote, &snapshot).await);
    (Some(snapshot), seen)
}

async fn route(remote: &RemoteNode) -> String {
    let node = &remote.node;
    match remote.transport.route(&node.socket) {
        Some(Route::Relayed) => {
            let asked = remote.transport.run(&NodeCommand::Inspect(Relay::question()), remote.timeout).await;
            let relay = asked.ok().and_then(|output| Relay::named(&output.stdout));
            let relay = relay.map_or("socat or nc".into(), |relay| relay.to_string());
            let exec = node.exec.iter().map(|argv| format!("`{}`", argv.program()));
            let steps = exec.chain(node.sudo.then(|| "sudo".into())).chain([relay]);
            format!("through {}", text::join(steps, " and "))
        }
        Some(Route::Forwarded) => "forwarded over ssh".into(),
        Some(Route::Direct) | None => "directly".into(),
    }
}

fn advice(failure: &NodeError) -> (Topic, &'static str) {
    let mut cause = match failure {
        NodeError::Transport(cause) => cause,
        NodeError::Protocol(ProtocolError::Silent(_)) => {
            return (Topic::Route, "see whether HAProxy hangs, or its `stats maxconn` is used up");
        }
        _ => {
            return (
                Topic::Route,
                "check `socket` and `sudo` in the inventory; docs/reference/ssh.md has the sudoers lines",
            );
        }
    };
    while let TransportError::Bastion { cause: inner, .. } = cause {
        cause = inner;
    }
    match cause {
        TransportError::NotListening(_) | TransportError::Command(_) => (Topic::Route, START_IT),
        TransportError::Login { .. } | TransportError::HostKey { .. } => {
            (Topic::Login, "make `ssh NODE` work; for GSSAPI or PKCS#11 set via = \"openssh\"")
        }
        TransportError::Exec { .. } => {
            (Topic::Reachability, "make `echo id | EXEC sh` work, with no terminal (-t) and no question")
        }
        _ => (Topic::Reachability, "check the name, the ssh config and the network"),
    }
}

/// The runtime API does not show the config, so the files on the worker's command line are searched.
async fn pins(remote: &RemoteNode, snapshot: &Snapshot) -> Seen {
    const LINES: &str = "haproxy.cfg needs `server-state-file PATH` in global and `load-server-state-from-file global` in defaults";
    let Some(file) = &remote.node.state_file else {
        return (
            Severity::Warning,
            Topic::Pins,
            "no state file: a reload leaks until a watcher repairs it".into(),
            "set `state_file` (docs/reference/holds.md)",
        );
    };
    if !remote.node.has_shell() {
        return (
            Severity::Error,
            Topic::Pins,
            "a direct TCP node has no shell to write pins with".into(),
            "remove `state_file`, or use ssh",
        );
    }
    let script = format!(
        "f={}; if [ -n '{}' ]; then sudo -n -l mv -f \"$f.hafleet\" \"$f\" >/dev/null; else [ -w \"${{f%/*}}\" ]; fi || echo unwritable",
        quote(file),
        remote.node.sudo_prefix()
    );
    let look = async {
        remote.pins([file]).await?;
        let printed = remote.transport.run(&NodeCommand::Inspect(script), remote.timeout).await?.success()?;
        Ok::<_, NodeError>((printed, remote.config(snapshot.worker).await?.unwrap_or_default()))
    };
    let (printed, config) = match look.await {
        Ok(read) => read,
        Err(failure) => {
            return (
                Severity::Error,
                Topic::Pins,
                failure.to_string(),
                "docs/reference/ssh.md has the sudoers lines",
            );
        }
    };

    let backends = |loads: Loads| -> BTreeSet<_> {
        snapshot
            .rows
            .keys()
            .map(|row| &row.backend)
            .filter(|name| config.backend(name).map_or(Loads::Unknown, |it| it.loads) == loads)
            .collect()
    };
    let ours = std::path::Path::new(file);
    let names_it = match &config.state_file {
        // Such as /var/run for /run.
        Some(theirs) if theirs != ours && theirs.file_name() == ours.file_name() => {
            let [a, b] = [theirs, ours].map(|path| quote(&path.with_file_name(".").to_string_lossy()));
            let same = NodeCommand::Inspect(format!("[ {a} -ef {b} ]"));
            remote.transport.run(&same, remote.timeout).await.is_ok_and(|output| output.status() == Some(0))
        }
        theirs => theirs.as_deref() == Some(ours),
    };
    let by_variable = config.state_file.as_ref().is_some_and(|theirs| theirs.to_string_lossy().contains('$'));
    let warning = |finding: String| (Severity::Warning, Topic::Pins, finding, LINES);
    let (unloaded, unknown) = (backends(Loads::No), backends(Loads::Unknown));
    if printed.contains("unwritable") {
        (
            Severity::Error,
            Topic::Pins,
            "the state file cannot be replaced".into(),
            "set `sudo = true`; docs/reference/ssh.md has the sudoers lines",
        )
    } else if by_variable || config.backends.is_empty() {
        warning(
            "the state file can be written, but the config cannot be read to see that it is loaded".into(),
        )
    } else if !names_it {
        warning("the config does not load the state file, so pins would not work".into())
    } else if !unloaded.is_empty() {
        warning(format!(
            "the state file is not loaded for {}, so pins would not work there",
            text::some_of(unloaded, 4)
        ))
    } else if !unknown.is_empty() {
        warning(format!(
            "the config does not show whether the state file is loaded for {}",
            text::some_of(unknown, 4)
        ))
    } else {
        (Severity::Ok, Topic::Pins, "pins can work".into(), "")
    }
}
