//! Nodes and their config. Most fleets are small, since size costs time and seldom finds more.

use std::sync::Arc;

use super::Theme;
use super::{Dice, millis};
use crate::sim::{
    haproxy::{Backend, Balance, Origin, ServerLine, Timing, Version},
    scenario::{NodeId, NodeSpec, NodeTrait},
};

pub fn generate(theme: Theme, dice: &mut Dice) -> (Vec<NodeSpec>, Vec<Backend>) {
    let (nodes, more_backends) = dice.weighted(&[
        ((1..=3, 0..=0), 1500),
        ((4..=6, 0..=1), 400),
        ((7..=20, 0..=2), 50),
        ((1..=2, 10..=50), 42),
        ((50..=300, 0..=0), 4),
        ((1..=2, 100..=494), 4),
    ]);
    // `init-state` came with HAProxy 3.1.
    let fully_up = dice.chance(12);
    let (count, more_backends) = (dice.number(nodes), dice.number(more_backends));
    (self::nodes(dice, count, fully_up), backends(theme, dice, more_backends, fully_up))
}

fn nodes(dice: &mut Dice, count: usize, newest: bool) -> Vec<NodeSpec> {
    let zones = &['a', 'b', 'c'][..dice.number(1..=3)];
    let (pins, masters) = (dice.pick(&[0, 50, 100, 100]), dice.pick(&[0, 50, 100]));
    let (odd, far) = (dice.pick(&[0, 0, 1, 2]), dice.pick(&[4, 30, 160]));
    let node = |number: usize| {
        let mut traits = dice.some([
            (NodeTrait::Pins, pins),
            (NodeTrait::MasterSocket, masters),
            (NodeTrait::Grace, 12 * odd),
            (NodeTrait::Enterprise, 15 * odd),
            (NodeTrait::ConfigPaused, 10 * odd),
            (NodeTrait::AbstractSocket, 10 * odd),
            (NodeTrait::UnboundFrontend, 10 * odd),
            (NodeTrait::Unlisted, if number > 0 { 15 * odd } else { 0 }),
        ]);
        traits.extend(
            (traits.contains(&NodeTrait::Pins) && dice.chance(8 * odd)).then_some(NodeTrait::DumpsState),
        );
        let version =
            if newest { Version::V3_4 } else { dice.pick(&[Version::V2_6, Version::V2_8, Version::V3_4]) };
        NodeSpec {
            id: NodeId(number as u16),
            zone: zones[number % zones.len()],
            version,
            round_trip: dice.period(2, far),
            traits,
        }
    };
    (0..count).map(node).collect()
}

fn backends(theme: Theme, dice: &mut Dice, more: usize, fully_up: bool) -> Vec<Backend> {
    let timing = Timing {
        inter: millis(dice.pick(&[200, 500, 2000])),
        rise: dice.pick(&[1, 2, 2]),
        fall: dice.pick(&[1, 3, 3]),
    };
    let (check, agent) = (Some(timing), Some(millis(dice.pick(&[300, 2000]))));
    let plain = |row: &str, origin| ServerLine::new(row.parse().expect("it is well formed"), Origin(origin));
    let checked = |row: &str, origin| ServerLine { check, fully_up, ..plain(row, origin) };
    let slot = |row, origin| ServerLine { slot: true, ..checked(row, origin) };
    let tracker = |row, origin, of: &str| ServerLine { track: of.parse().ok(), ..plain(row, origin) };
    let mut web = dice.some([
        (checked("web/s1", 1), 100),
        (checked("web/s2", 2), if theme == Theme::Pairs { 100 } else { 70 }),
        (checked("web/s3", 10), 40),
        (checked("web/s4", 11), 30),
        (ServerLine { weight: 5, ..checked("web/canary", 3) }, 45),
        (ServerLine { backup: true, ..plain("web/backup", 4) }, 25),
        (ServerLine { disabled: true, ..checked("web/spare", 5) }, 20),
    ]);
    web.truncate(if theme == Theme::Pairs { 2 } else { usize::MAX });
    let agents =
        vec![ServerLine { agent, ..plain("app/s1", 1) }, ServerLine { agent, ..checked("app/s2", 2) }];
    let mut slots = vec![slot("dns/slot1", 6), slot("dns/slot2", 7)];
    slots.extend(dice.chance(50).then(|| ServerLine { origin: None, ..slot("dns/slot3", 8) }));
    let role = |row, origin, primary| ServerLine { as_primary: Some(primary), ..checked(row, origin) };
    let mut all = dice.some([
        (web, 100),
        (vec![plain("api/s1", 1), checked("api/s2", 2)], 35),
        (vec![tracker("echo/s1", 1, "web/s1"), tracker("echo/twin", 1, "web/s1")], 25),
        (agents, 20),
        (slots, if theme == Theme::NewConfigs { 80 } else { 20 }),
        (vec![role("writes/s1", 1, true), role("writes/s2", 2, true)], 8),
        (vec![plain("off/s1", 1)], 15),
    ]);
    all.extend(
        (0..more)
            .map(|number| vec![checked(&format!("b{number}/s1"), 1), checked(&format!("b{number}/s2"), 2)]),
    );
    let backend = |servers: Vec<ServerLine>| {
        let name = servers[0].row.backend.clone();
        Backend {
            disabled: name.as_ref() == "off",
            balance: dice.weighted(&[
                (Balance::RoundRobin, 40),
                (Balance::First, 3),
                (Balance::Cookie, 4),
                (Balance::Persist, 1),
            ]),
            name,
            servers: servers.into_iter().map(Arc::new).collect(),
        }
    };
    all.into_iter().map(backend).collect()
}
