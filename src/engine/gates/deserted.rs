//! A node that had its share of the clients before a roll and gets none after it, as when its new config listens elsewhere.
//! Only its peers can tell that from clients that have gone, or that keep their connections.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{built_in::EVIDENCE, is_in_use};
use crate::{
    engine::Context,
    model::{Glob, Node, NodeName, Snapshot},
};

/// How many peers are read.
const SAMPLE: usize = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Clients {
    None,
    Few,
    Many,
}

/// Each as it was first read.
#[derive(Default)]
pub struct Peers(BTreeMap<NodeName, Arc<Snapshot>>);

impl Peers {
    /// The new clients of the nodes that `shared` the traffic with the `deserted` ones, since the first look.
    pub async fn look(&mut self, cx: &Context, deserted: &[Node], shared: &BTreeSet<NodeName>) -> Clients {
        let inventory = cx.inventory();
        let is_a_peer = |peer: &&Node| {
            deserted.iter().any(|it| it.role == peer.role) && deserted.iter().all(|it| it.name != peer.name)
        };
        let peers = shared.iter().filter_map(|name| inventory.nodes.get(name)).filter(is_a_peer).take(SAMPLE);
        let mut most = Clients::None;
        for (name, seen) in cx.fleet.survey(&Vec::from_iter(peers.cloned())).await {
            let Some(now) = seen.snapshot().filter(|it| is_in_use(it, |_| true)) else { continue };
            let first = self.0.entry(name).or_insert_with(|| now.clone());
            let totals = |it: &Snapshot| {
                let frontends = it
                    .frontends
                    .iter()
                    .filter(|(name, _)| !Glob::any(&inventory.shutdown.ignore_frontends, name));
                [
                    frontends.map(|(_, it)| it.total_sessions).sum::<u64>(),
                    it.rows.values().map(|it| it.total_sessions).sum(),
                ]
            };
            let has_many =
                totals(now).into_iter().zip(totals(first)).all(|(now, then)| now >= then + EVIDENCE);
            most = most.max(if has_many { Clients::Many } else { Clients::Few });
        }
        most
    }
}
