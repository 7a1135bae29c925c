//! Whether the nodes are what the inventory takes them for: one process each, and all the processes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::Problem;
use crate::model::{Node, NodeName, Snapshot, Via};

/// `read` are the nodes that a run or a verdict is about, and `listed` the whole inventory.
pub fn problems<'a>(
    read: &[(&Node, Arc<Snapshot>)],
    listed: impl Iterator<Item = &'a Node>,
) -> BTreeMap<NodeName, Problem> {
    let place = |node: &Node| {
        (node.via != Via::Direct)
            .then(|| (node.host.clone(), node.port, node.exec.as_ref().map(|it| it.words().to_vec())))
    };
    let door = |node: &Node| (place(node), node.socket.to_string());
    let (mut by_door, mut by_worker, mut numbers) =
        (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, BTreeSet<_>>::new());
    listed.for_each(|node| by_door.entry(door(node)).or_default().push(&node.name));
    for (node, Snapshot { worker, process, .. }) in read.iter().map(|(node, snapshot)| (node, &**snapshot)) {
        // No two processes have one pid and begin in the same microsecond.
        by_worker
            .entry((worker.pid, worker.started_us))
            .or_default()
            .extend((worker.started_us % 1_000_000 != 0).then_some(&node.name));
        numbers.entry((place(node), process.1)).or_default().insert(process.0);
    }
    let problem = |(node, snapshot): &(&Node, Arc<Snapshot>)| {
        let Snapshot { worker, process: (_, all), .. } = **snapshot;
        let alike = by_door
            .get(&door(node))
            .into_iter()
            .flatten()
            .chain(&by_worker[&(worker.pid, worker.started_us)]);
        let twin =
            alike.copied().find(|name| **name != node.name).map(|name| Problem::SameProcess(name.clone()));
        let is_short = numbers[&(place(node), all)].len() < all as usize;
        Some((node.name.clone(), twin.or(is_short.then_some(Problem::OneOfSeveral(all)))?))
    };
    read.iter().filter_map(problem).collect()
}
