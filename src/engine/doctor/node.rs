//! One node: the way to it, its HAProxy and its commands.

use std::sync::Arc;

use super::{ENABLE_IT, START_IT, Seen, pins};
use crate::{
    engine::{counters, prepare, programs},
    haproxy::ProtocolError,
    model::{Agent, Hook, Hooks, Oddity, Severity, Snapshot, Topic, text},
    node::{NodeError, RemoteNode, retry},
    transport::{NodeCommand, Relay, Route, TransportError},
};

pub async fn examine(remote: Arc<RemoteNode>, hooks: &Hooks) -> (Option<Arc<Snapshot>>, Vec<Seen>) {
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
    let strays = counters::strays(&remote, &snapshot).await;
    seen.extend(
        strays.map(|found| (Error, Topic::OldWorkers, found.to_string(), "stop it, and reload the other")),
    );
    seen.push(pins::examine(&remote, &snapshot).await);
    if remote.node.has_shell() {
        seen.extend(commands(&remote, hooks).await);
    }
    (Some(snapshot), seen)
}

/// What a shutdown, a roll of nodes or `--pause-config` would run on the node.
async fn commands(remote: &RemoteNode, hooks: &Hooks) -> Vec<Seen> {
    use Hook::*;
    let mut wanted =
        vec![ConfigIsPaused, PauseConfig, ResumeConfig, LeaveRotation, JoinRotation, Stop, Start];
    wanted.extend([DisableAtBoot, EnableAtBoot].into_iter().filter(|hook| hooks.own(*hook).is_some()));
    let mut seen = Vec::new();
    for (hook, lack) in programs::lacking_hooks(remote, hooks, &wanted).await {
        // A fleet that is never shut down needs no default hook.
        let (severity, fix) = match hooks.own(hook) {
            Some(_) if lack.is_certain => (Severity::Error, "correct [hooks], or the node's sudo rules"),
            Some(_) => (Severity::Warning, "try it by hand on the node"),
            None => {
                (Severity::Warning, "a shutdown needs the hooks `stop` and `start`; give them in [hooks]")
            }
        };
        seen.push((severity, Topic::Hooks, format!("the hook {hook} {}", lack.what), fix));
    }
    if seen.is_empty() {
        seen.push((
            Severity::Ok,
            Topic::Hooks,
            "each hook's first command is there; none was run".into(),
            "",
        ));
    }
    const NO_SHUTDOWN: &str =
        "a shutdown would not work; install socat and procps, and see docs/reference/ssh.md for sudo";
    let no_ps = remote.processes().await.err().map(|error| format!("`ps` does not work: {error}"));
    let lacks = no_ps.into_iter().chain(prepare::lacks_a_relay(remote).await);
    seen.extend(lacks.map(|why| (Severity::Warning, Topic::Hooks, why, NO_SHUTDOWN)));
    let look = NodeCommand::Inspect(format!("[ -e {} ]", Hooks::BOOT_DROP_IN));
    if remote.transport.run(&look, remote.timeout).await.is_ok_and(|it| it.status() == Some(0)) {
        let finding =
            format!("HAProxy will not start at the next boot: a roll has left {}", Hooks::BOOT_DROP_IN);
        seen.push((Severity::Error, Topic::Hooks, finding, ENABLE_IT));
    }
    seen
}

async fn route(remote: &RemoteNode) -> String {
    let node = &remote.node;
    match remote.transport.route(&node.socket) {
        Some(Route::Relayed) => {
            let asked = remote.transport.run(&NodeCommand::Inspect(Relay::question()), remote.timeout).await;
            let relay = asked.ok().and_then(|output| Relay::named(&output.stdout));
            let relay = relay.map_or("a relay".into(), |relay| relay.to_string());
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
