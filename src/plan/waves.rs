//! Cuts each zone's nodes into waves that take their share of every role.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::model::{Node, NodeName, WaveSizes, Zone};

#[derive(Debug, Clone, Serialize)]
pub struct Wave {
    pub zone: Zone,
    pub nodes: Vec<NodeName>,
}

/// The waves of `busy`, zone by zone. Shares are of `all`, the nodes that the step is about, so
/// a resumed rollout keeps its wave size.
pub fn cut(all: &[&Node], busy: impl Fn(&Node) -> bool, sizes: &WaveSizes) -> Vec<Wave> {
    let mut zones = BTreeMap::<_, (usize, BTreeMap<_, Vec<_>>)>::new();
    for node in all {
        let (size, roles) = zones.entry(&node.zone).or_default();
        *size += 1;
        roles.entry(&node.role).or_default().extend(busy(node).then_some(&node.name));
    }
    let mut waves = Vec::new();
    for (zone, (size, roles)) in zones {
        // Each role is spread evenly from 0 to 1, so that any stretch holds its share of each.
        let mut spread = Vec::new();
        for names in roles.values() {
            spread.extend(
                names.iter().enumerate().map(|(at, name)| ((at as f64 + 0.5) / names.len() as f64, *name)),
            );
        }
        spread.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut order = spread.into_iter().map(|(_, name)| name.clone());
        let next = |number| Wave {
            zone: zone.clone(),
            nodes: order.by_ref().take(sizes.nth(number, size)).collect(),
        };
        waves.extend((0..).map(next).take_while(|wave| !wave.nodes.is_empty()));
    }
    waves
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::node;

    fn zone(roles: &[usize]) -> Vec<Node> {
        let of_role = |(role, size): (usize, &usize)| {
            (0..*size).map(move |at| node(&format!("r{role}-{at}"), "z", &format!("r{role}")))
        };
        roles.iter().enumerate().flat_map(of_role).collect()
    }

    #[test]
    fn the_last_size_repeats() {
        let nodes = zone(&[13, 5, 2, 3]);
        let sizes = |text: &str| {
            cut(&Vec::from_iter(&nodes), |_| true, &text.parse().unwrap())
                .iter()
                .map(|wave| wave.nodes.len())
                .collect::<Vec<_>>()
        };
        assert_eq!(sizes("25%"), [6, 6, 6, 5]);
        assert_eq!(sizes("1,50%"), [1, 12, 10]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn every_node_moves_once_and_no_role_runs_ahead(roles in prop::collection::vec(1..30usize, 1..5), share in 1..=100u32) {
            let nodes = zone(&roles);
            let waves = cut(&Vec::from_iter(&nodes), |_| true, &format!("{share}%").parse().unwrap());
            let mut moved: Vec<&NodeName> = Vec::new();
            for wave in &waves {
                prop_assert!(wave.nodes.len() <= (nodes.len() * share as usize).div_ceil(100));
                moved.extend(&wave.nodes);
                for (role, size) in roles.iter().enumerate() {
                    let fair = (moved.len() * size) as f64 / nodes.len() as f64;
                    let got = moved.iter().filter(|name| name.as_ref().starts_with(&format!("r{role}-"))).count();
                    prop_assert!((got as f64 - fair).abs() <= 2.0, "role {}: {} for a fair {}", role, got, fair);
                }
            }
            moved.sort();
            moved.dedup();
            prop_assert_eq!((moved.len(), waves.iter().map(|wave| wave.nodes.len()).sum::<usize>()), (nodes.len(), nodes.len()));
        }
    }
}
