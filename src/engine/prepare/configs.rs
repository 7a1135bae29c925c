//! What a plan has to read in the nodes' configs.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    engine::Context,
    model::{Config, Node, NodeName, Observation, Snapshot, range, text},
    node::retry,
    plan::guards::Findings,
};

/// For nodes that have a backend with several backups, or for `all`: the config of one node of each role and zone.
pub async fn samples(
    cx: &Context,
    all: bool,
    nodes: &BTreeMap<&NodeName, &Node>,
    seen: &BTreeMap<NodeName, Observation>,
) -> BTreeMap<NodeName, Arc<Config>> {
    let has_several = |snapshot: &Arc<Snapshot>| {
        snapshot.backends.keys().any(|name| snapshot.backend(name).filter(|(_, row)| row.backup).count() > 1)
    };
    let nodes = Vec::from_iter(
        nodes
            .values()
            .copied()
            .filter(|node| seen[&node.name].snapshot().is_some_and(|it| all || has_several(it))),
    );
    let samples = BTreeMap::from_iter(nodes.iter().map(|node| ((&node.role, &node.zone), *node)));
    let read = cx
        .fleet
        .each(samples.values().copied(), |remote| async move {
            remote.any_config(remote.worker.last()?.worker).await.ok()?.map(Arc::new)
        })
        .await;
    nodes
        .iter()
        .filter_map(|node| Some((node.name.clone(), read[&samples[&(&node.role, &node.zone)].name].clone()?)))
        .collect()
}

/// What the restarts of `leaving` would lose, and warnings for the nodes where that cannot be told.
pub async fn lost_by_restarts(
    cx: &Context,
    leaving: Vec<&Node>,
    seen: &BTreeMap<NodeName, Observation>,
) -> (Findings, Vec<String>) {
    let read = async |node: &Node| {
        let (remote, snapshot) = (cx.fleet.remote(node), seen[&node.name].snapshot()?);
        let config = retry::briefly(remote.timeout, || remote.config(snapshot.worker));
        let (config, with_lines) =
            futures::future::join(config, retry::briefly(remote.timeout, || remote.rows_with_lines())).await;
        Some((node.name.clone(), snapshot, config.ok().flatten(), with_lines.unwrap_or_default()))
    };
    let (mut findings, mut doubts) = (Findings::default(), BTreeMap::<_, Vec<_>>::new());
    for (name, snapshot, config, with_lines) in
        futures::future::join_all(leaving.into_iter().map(read)).await.into_iter().flatten()
    {
        let unsure = findings.check_restart(&name, snapshot, config.as_deref(), &with_lines);
        let doubt = match config {
            None => "the config cannot be read, so servers that were added or moved at run time cannot be told; a restart loses them".into(),
            Some(_) if unsure.is_empty() => continue,
            Some(_) => format!("after an edit of the config, or a change at run time, {}", text::some_of(unsure, 3)),
        };
        doubts.entry(doubt).or_default().push(name);
    }
    (findings, doubts.into_iter().map(|(doubt, nodes)| format!("{doubt} ({})", range::fold(nodes))).collect())
}
