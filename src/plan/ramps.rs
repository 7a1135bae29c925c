//! The share of its backend that a server gets at each point of a ramp.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{Proposal, traffic};
use crate::{
    change::Change,
    decide::weights,
    model::{Admin, NodeName, Ramp, RampPoint, RowId, Value, range, text},
};

#[derive(Debug, Clone, Serialize)]
pub struct RampShift {
    pub row: RowId,
    /// Its percentage of the backend's requests at each share of the ramp, and at the end.
    pub percent: Vec<u8>,
    pub nodes: Vec<NodeName>,
}

/// Also says where the ramp can do nothing.
pub fn of<'a>(
    ramp: &Ramp,
    change: &Change,
    proposals: impl Iterator<Item = &'a Proposal<'a>>,
) -> (Vec<RampShift>, Vec<String>) {
    let (mut shifts, mut futile) =
        (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, (BTreeSet<_>, BTreeSet<_>)>::new());
    for proposal @ Proposal { node, snapshot, intents, .. } in proposals {
        let points = weights::first_points(ramp, &change.members[*node].holds, intents, snapshot);
        let splits = Vec::from_iter(ramp.shares.iter().chain(&[RampPoint::END]).map(|share| {
            let mut overlay = proposal.overlay();
            overlay.weights.extend(points.iter().filter_map(|it| {
                let Value::Ramp(point) = it.to else { return None };
                Some((&it.row, RampPoint { share: *share, ..point }.weight(it.before.configured_weight)))
            }));
            BTreeMap::from_iter(
                traffic::shifts(snapshot, &overlay).into_iter().map(|shift| (shift.backend, shift.after)),
            )
        }));
        let returning = intents
            .iter()
            .filter(|it| it.to == Value::State(Admin::Ready))
            .filter_map(|it| snapshot.rows.get_key_value(&it.row));
        for (id, row) in returning.filter(|(_, row)| row.bits.own() != Admin::Ready) {
            let share = |split: &BTreeMap<_, traffic::Split>| {
                split.get(&id.backend).and_then(|it| it.share(&id.server))
            };
            let percent = Vec::from_iter(
                splits.iter().map(|split| (share(split).unwrap_or(0.0) * 100.0).round() as u8),
            );
            let others_serve =
                || snapshot.backend(&id.backend).any(|(_, other)| other.usable() && !other.backup);
            let why = match points.iter().any(|it| it.row == *id) {
                false => row.weighting.objection(1).unwrap_or("the weight is 1 or 0"),
                true if row.backup => continue,
                true if !others_serve() => {
                    "no other active server shares the backend; there, the waves are the ramp"
                }
                true => {
                    shifts.entry((id.clone(), percent)).or_default().push((*node).clone());
                    continue;
                }
            };
            let (servers, nodes) = futile.entry(why).or_default();
            servers.insert(&id.server);
            nodes.insert(*node);
        }
    }
    let warning = |(why, (servers, nodes))| {
        format!("the ramp can do nothing for {}: {why} ({})", text::some_of(servers, 3), range::fold(nodes))
    };
    (
        shifts.into_iter().map(|((row, percent), nodes)| RampShift { row, percent, nodes }).collect(),
        futile.into_iter().map(warning).collect(),
    )
}
