//! Cuts machines or nodes into a roll's batches.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use super::{guards::Findings, waves};
use crate::model::{
    Admin, Guard, Identity, Node, NodeName, Observation, Roll, RollKind, RollOrder, Row, RowFilter, RowId,
    Snapshot, Target, WaveSizes, text,
};

/// A roll with its batches.
pub struct Cut {
    pub roll: Roll,
    /// The guards' on the choice of machines.
    pub findings: Findings,
    /// A command that has to succeed on these nodes first.
    pub check: Option<(String, Vec<Node>)>,
}

/// `selected` are the roll's nodes. Only a roll of machines needs `observations` of them.
pub fn cut(order: &RollOrder, selected: Vec<Node>, observations: &BTreeMap<NodeName, Observation>) -> Cut {
    let RollOrder { roll, words, by, batch, check } = order.clone();
    let (batches, findings) = match roll.kind {
        RollKind::Machines => {
            machines(&RowFilter::joined(words.iter().map(|(_, filter)| filter)), by, &batch, observations)
        }
        RollKind::Nodes | RollKind::Reboots => (nodes(&selected, &batch), Findings::default()),
    };
    Cut { roll: Roll { batches, ..roll }, findings, check: check.map(|check| (check, selected)) }
}

/// The machines that `filter` selects, and the names that mean more than one.
fn machines(
    filter: &RowFilter,
    by: Identity,
    sizes: &WaveSizes,
    observations: &BTreeMap<NodeName, Observation>,
) -> (Vec<Vec<Target>>, Findings) {
    let snapshots = || observations.iter().filter_map(|(node, seen)| Some((node, seen.snapshot()?)));
    let rows = || {
        snapshots().flat_map(|(node, it)| {
            it.rows
                .iter()
                .filter(|(id, row)| !is_empty_slot(id, row, it))
                .map(move |(id, row)| (node, id, row))
        })
    };
    let selected = rows().filter(|(_, id, row)| filter.matches(id, row.address()));
    let mut findings = Findings::default();
    let targets: Vec<_> = match by {
        Identity::Address => {
            for (node, id, _) in selected.clone().filter(|(.., row)| row.address().is_none()) {
                let why = format!("{id} has no IP address, so `--by address` would pass it over");
                findings.add(Guard::DifferentMachines, why, node);
            }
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
    let (total, mut left) = (targets.len(), targets.into_iter());
    let batches = (0..).map(|number| Vec::from_iter(left.by_ref().take(sizes.nth(number, total))));
    (batches.take_while(|batch| !batch.is_empty()).collect(), findings)
}

/// Controllers fill a backend with disabled servers that point nowhere. A disabled spare has an address of its own, and is a machine.
fn is_empty_slot(id: &RowId, row: &Row, snapshot: &Snapshot) -> bool {
    let is_loopback = |row: &Row| row.ip == Some(Ipv4Addr::LOCALHOST.into());
    let stands_out = |(other, it): (&RowId, &Row)| {
        other != id
            && (it.address() == row.address()
                || (is_loopback(row) && !is_loopback(it) && !it.bits.config_disabled()))
    };
    row.bits.unresolved()
        || (row.bits.config_disabled()
            && row.bits.own() == Admin::Maint
            && (row.configured_weight == 0
                || row.ip.is_none_or(|ip| ip.is_unspecified())
                || snapshot.backend(&id.backend).any(stands_out)))
}

fn nodes(nodes: &[Node], sizes: &WaveSizes) -> Vec<Vec<Target>> {
    let waves = waves::cut(&Vec::from_iter(nodes), |_| true, sizes).into_iter();
    waves.map(|wave| wave.nodes.into_iter().map(|node| Target::Node { node }).collect()).collect()
}
