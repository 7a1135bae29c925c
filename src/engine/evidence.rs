//! The looks at a node on which a verdict rests. Nothing here writes.

use std::collections::BTreeMap;
use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use super::Context;
use crate::{
    change::Holds,
    decide::{
        entries, pins,
        verdict::{Problem, processes},
    },
    model::{Node, Snapshot},
    node::NodeError,
};
use crate::{
    change::{Change, Member},
    decide::{
        doubt::{self, Socket},
        verdict::Observed,
    },
    model::{ChangeId, Doubt, Holder, NodeName, Observation, RowId, text},
    node::RemoteNode,
    transport::RunTag,
};

/// How long a command that was given up is taken to run, on a node whose `ps` does not work.
pub fn longest_command(cx: &Context) -> Duration {
    cx.inventory().hooks.timeout.0 + Duration::from_secs(30)
}

/// Whether none of the writes in `doubt` can land any more. `seen` is a read that has just been made.
pub async fn is_ruled_out(
    cx: &Context,
    remote: &RemoteNode,
    doubt: &Doubt,
    since: Timestamp,
    seen: &Observation,
) -> bool {
    let socket_is_clear = match doubt.socket.map(|socket| (doubt::socket(socket, seen), socket.worker)) {
        None | Some((Socket::RuledOut, _)) => true,
        Some((Socket::IfAlone, worker)) => remote.worker.is_alone_on(worker).await,
        Some((Socket::Unknown, _)) => false,
    };
    if !socket_is_clear || doubt.commands.is_empty() || !remote.node.has_shell() {
        return socket_is_clear;
    }
    match remote.processes().await {
        Ok(running) => !doubt
            .commands
            .iter()
            .any(|run| running.mentions(&RunTag::new(run, &remote.node.name).to_string())),
        Err(error) => !error.may_pass() && text::between(since, cx.clock.now()) > longest_command(cx),
    }
}

/// Waits until no command of the member's doubt or of `earlier` writers is running. Returns whether that came.
pub async fn await_commands(cx: &Context, member: &Member, earlier: &[Holder]) -> bool {
    let doubted = member.doubt.iter().flat_map(|(doubt, _)| &doubt.commands);
    let doubt = Doubt { socket: None, commands: doubted.chain(earlier).cloned().collect() };
    let (remote, since, unread) =
        (cx.fleet.remote(&member.node), cx.clock.now(), Observation::Unknown(String::new()));
    let wait = async {
        while !is_ruled_out(cx, &remote, &doubt, since, &unread).await {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::time::timeout(longest_command(cx) + remote.timeout * 2, wait).await.is_ok()
}

/// `pins`, without those that one of `changes` holds.
pub fn unaccounted(
    mut pins: Vec<(ChangeId, RowId)>,
    node: &NodeName,
    changes: &[Arc<Change>],
) -> Vec<(ChangeId, RowId)> {
    pins.retain(|(owner, row)| {
        !changes.iter().any(|change| change.id == *owner && change.has_row(node, row))
    });
    pins
}

/// Completes `observation`, a read that has just been made, with the node's pins and doubts.
pub async fn gather(
    cx: &Context,
    change: &Change,
    member: &Member,
    mut observation: Observation,
) -> Observed {
    let (id, remote, mut in_doubt) = (&change.id, cx.fleet.remote(&member.node), false);
    if let Some((doubt, since)) = &member.doubt {
        in_doubt = !Box::pin(is_ruled_out(cx, &remote, doubt, *since, &observation)).await;
        if !in_doubt {
            observation = Box::pin(remote.look()).await;
        }
    }
    let pins = async {
        if matches!(observation, Observation::Unknown(_)) || !member.node.has_shell() {
            return Ok(Vec::new());
        }
        let pins = remote.pins(&member.state_files).await.map_err(|error| error.to_string())?;
        if pins.iter().all(|(owner, _)| owner == id) {
            return Ok(pins);
        }
        let others = cx.catalog.others(&cx.key(id)).await.map_err(|error| error.to_string())?;
        Ok(unaccounted(pins, &member.node.name, &others.open))
    };
    let pins = pins.await;
    let beneath = Box::pin(unpinned_entries(&remote, change, member, &observation)).await;
    Observed { pins, observation, in_doubt, in_use: None, beneath }
}

/// The files of maps and ACLs that would give a new worker something else than the change wants.
async fn unpinned_entries(
    remote: &RemoteNode,
    change: &Change,
    member: &Member,
    seen: &Observation,
) -> Vec<Problem> {
    let (mut problems, tables) = (Vec::new(), seen.snapshot().and_then(|it| it.tables.as_ref()));
    for ((kind, file), keys) in entries::pins(change, member, None) {
        if tables.is_some_and(|it| it.listed.iter().any(|table| table.file == file)) {
            match remote.has_entry_pins((kind, &file), &change.id, &keys).await {
                Ok(has_them) => problems.extend((!has_them).then_some(Problem::Unpinned(file))),
                Err(error) => problems.push(Problem::Unknown(error.to_string())),
            }
        }
    }
    problems
}

/// The ports that the change's pins keep rows from. `None` if the config that the worker has read cannot be seen.
pub async fn masked_ports(
    remote: &RemoteNode,
    holds: &Holds,
    snapshot: &Snapshot,
) -> Result<Option<BTreeMap<RowId, u16>>, NodeError> {
    let Some(config) = remote.config(snapshot.worker).await? else { return Ok(None) };
    let mut ports = pins::masked_ports(holds, snapshot, &config);
    if !ports.is_empty() {
        // A line of the site's own keeps its port with or without a pin.
        let saved = remote.saved().await?;
        ports.retain(|row, _| !saved.contains_key(row));
    }
    Ok((ports.is_empty() || config.was_read_by(snapshot.worker)).then_some(ports))
}

/// What is wrong with the inventory's idea of these nodes, by their last reads.
pub fn odd_processes<'a>(
    cx: &Context,
    nodes: impl IntoIterator<Item = &'a Node>,
) -> BTreeMap<NodeName, Problem> {
    let read = Vec::from_iter(
        nodes.into_iter().filter_map(|node| Some((node, cx.fleet.remote(node).worker.last()?))),
    );
    processes::problems(&read, cx.inventory().nodes.values())
}
