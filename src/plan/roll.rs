//! Cuts machines or nodes into a roll's batches.

use std::collections::{BTreeMap, BTreeSet};

use super::{guards::Findings, waves};
use crate::model::{Amount, Guard, Node, NodeName, Observation, RowFilter, Target, WaveSizes, keyword, text};

keyword!(
    /// What makes rows one machine.
    Identity { Name = "name", Address = "address" }
);

/// The machines that `filter` selects, and the names that mean more than one.
pub fn machines(
    filter: &RowFilter,
    by: Identity,
    size: Amount,
    observations: &BTreeMap<NodeName, Observation>,
) -> (Vec<Vec<Target>>, Findings) {
    let snapshots = || observations.iter().filter_map(|(node, seen)| Some((node, seen.snapshot()?)));
    // An empty slot is no machine.
    let rows = || {
        snapshots()
            .flat_map(|(node, it)| it.rows.iter().map(move |(id, row)| (node, id, row)))
            .filter(|(.., row)| !row.bits.unresolved())
    };
    let selected = rows().filter(|(_, id, row)| filter.matches(id, row.address()));
    let mut findings = Findings::default();
    let targets: Vec<_> = match by {
        Identity::Address => {
            let named =
                BTreeMap::from_iter(selected.filter_map(|(_, id, row)| {
                    Some((row.address()?.ip().to_canonical(), id.server.clone()))
                }));
            named.into_iter().map(|(address, server)| Target::Address { address, server }).collect()
        }
        Identity::Name => {
            let mut places: BTreeMap<_, Vec<_>> =
                selected.map(|(_, id, _)| (&id.server, Vec::new())).collect();
            for (node, id, row) in rows() {
                places
                    .get_mut(&id.server)
                    .into_iter()
                    .for_each(|places| places.extend(row.address().map(|at| (node, &id.backend, at))));
            }
            for (server, places) in &places {
                // One machine may have another port in another backend.
                let ips = BTreeSet::from_iter(places.iter().map(|(.., at)| at.ip()));
                let [ports, backends] = [
                    BTreeSet::from_iter(places.iter().map(|(_, backend, at)| (backend, at.port()))).len(),
                    BTreeSet::from_iter(places.iter().map(|it| it.1)).len(),
                ];
                let addresses = text::some_of(BTreeSet::from_iter(places.iter().map(|it| it.2)), 3);
                for (node, ..) in places.iter().filter(|_| ips.len() > 1 || ports > backends) {
                    findings.add(
                        Guard::DifferentMachines,
                        format!("{server} is {addresses}; `--by address` rolls by machine"),
                        node,
                    );
                }
            }
            places
                .into_iter()
                .map(|(server, places)| Target::Name {
                    server: server.clone(),
                    address: places.first().map(|it| it.2.ip()),
                })
                .collect()
        }
    };
    (targets.chunks(size.of(targets.len()).max(1)).map(Vec::from).collect(), findings)
}

pub fn nodes(nodes: &[Node], sizes: &WaveSizes) -> Vec<Vec<Target>> {
    let waves = waves::cut(&Vec::from_iter(nodes), |_| true, sizes).into_iter();
    waves.map(|wave| wave.nodes.into_iter().map(|node| Target::Node { node }).collect()).collect()
}
