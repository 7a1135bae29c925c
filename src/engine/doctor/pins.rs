//! Whether pins would work on a node.

use std::collections::BTreeSet;

use super::Seen;
use crate::{
    model::{Loads, Severity, Snapshot, Topic, text},
    node::{NodeError, RemoteNode},
    transport::{NodeCommand, quote},
};

pub async fn can_pin(remote: &RemoteNode, snapshot: &Snapshot) -> bool {
    examine(remote, snapshot).await.0 == Severity::Ok
}

/// The runtime API does not show the config, so the files on the worker's command line are searched.
pub async fn examine(remote: &RemoteNode, snapshot: &Snapshot) -> Seen {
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
    } else if config.is_state_file_conditional {
        warning("the config names its state file under an `.if`, so it may load another".into())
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
