//! `hafleet init`.

use std::{collections::BTreeMap, sync::Arc};

use futures::future::join_all;

use super::{
    args::Init,
    exit::{Ending, Exit},
    inspect::unless_stopped,
    wiring::Shell,
};
use crate::{
    decide::verdict::processes,
    engine::explore::{Explored, explore},
    events::EventSink,
    inventory::{self, Format, Inventory, Mapping},
    model::{Socket, range, text},
    node::Fleet,
    view,
};

pub async fn run(shell: &Shell, Init { hosts, socket, ssh_config }: Init) -> Ending {
    let whole =
        |path: &std::path::Path| std::path::absolute(path).map_err(|error| Exit::Usage.because(error));
    let mut start = Inventory::parse("init".as_ref(), "[[nodes]]")?;
    start.ssh.config = ssh_config.as_deref().map(whole).transpose()?;
    let socket = match socket {
        Some(Socket::Unix(path)) if hosts.is_empty() => {
            Some(Socket::Unix(whole(path.as_ref())?.to_string_lossy().into()))
        }
        other => other,
    };
    if !hosts.is_empty() {
        start.nodes.clear();
    }
    for host in &hosts {
        start = start
            .with_discovered(&inventory::find(Format::Hosts, host, &Mapping::default(), false)?.nodes)?;
    }
    let network = shell.world.network(&start, shell.global.timeout, shell.console.clone());
    let fleet = Fleet::new(network, Arc::new(EventSink::new(shell.world.clock()).0), shell.global.timeout);
    let looks = start
        .nodes
        .values()
        .map(async |node| (&node.name, explore(&fleet, node.clone(), socket.clone()).await));
    let (mut found, mut failed) = (Vec::new(), BTreeMap::new());
    for (name, explored) in unless_stopped(shell, join_all(looks)).await? {
        match explored {
            Ok(explored) => found.push(explored),
            Err(why) => drop(failed.insert(name.clone(), why.to_string())),
        }
    }
    let read = Vec::from_iter(found.iter().map(|it| (&it.node, it.snapshot.clone())));
    let odd = processes::problems(&read, found.iter().map(|it| &it.node));
    failed.extend(odd.into_iter().map(|(name, problem)| (name, problem.to_string())));
    // An inventory that lacks a node would let a run pass that has not reached it.
    if !failed.is_empty() {
        let causes =
            range::by_text(&failed).into_iter().map(|(nodes, cause)| format!("\n  {nodes}: {cause}"));
        return Err(Exit::Refused.because(format!("no inventory was made:{}", String::from_iter(causes))));
    }
    let nodes = Vec::from_iter(found.iter().map(|it| &it.node));
    shell.console.out(view::findings::inventory(&nodes, start.ssh.config.as_deref()));
    let rows = std::collections::BTreeSet::from_iter(
        found.iter().flat_map(|Explored { snapshot, .. }| snapshot.rows.keys()),
    );
    shell.console.remark(&format!(
        "found {} with {}: {}\nSave the inventory in a file such as lb.toml, and try: hafleet -i lb.toml status",
        text::count(found.len(), "node"),
        text::count(rows.len(), "server"),
        text::some_of(rows, 6)
    ));
    Ok(Exit::Done)
}
