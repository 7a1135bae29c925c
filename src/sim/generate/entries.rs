//! Two more operators steer by the map and the ACL, in the middle of the others' work.

use super::Dice;
use crate::{
    model::Period,
    sim::{
        command::{Command, Entry, Flag, Verb},
        scenario::{Act, NodeTrait, Scenario},
    },
};

pub fn add(scenario: &mut Scenario, dice: &mut Dice) {
    let met = scenario.operators.concat();
    if met.is_empty() || !dice.chance(15) {
        return;
    }
    let pinned = dice.pick(&[0, 50, 100]);
    scenario.nodes.iter_mut().for_each(|node| node.traits.extend(dice.some([(NodeTrait::PinsMaps, pinned)])));
    for change in ["M", "N"].into_iter().take(dice.number(1..=2)) {
        let like = Command { change: change.parse().expect("it is a name"), ..dice.pick(&met).command };
        let at_once = |verb| {
            let mut command = like.then(verb);
            command.flags.push(Flag::Interval(Period::secs(0)));
            command
        };
        let mut commands = Vec::new();
        for _ in 0..dice.number(1..=3) {
            let value = dice.pick(&[None, Some(1), Some(2)]);
            let entry = Entry { table: dice.pick(&[0, 0, 1]), key: dice.pick(&[0, 1, 1, 3]), value };
            let mut command = at_once(Verb::Entry);
            command.flags.extend(dice.some([
                (Flag::Entry(entry), 100),
                (Flag::Zone('a'), 20),
                (Flag::Gate, 15),
            ]));
            commands.push(command);
        }
        commands.extend(dice.some([(like.then(Verb::Verify), 40), (at_once(Verb::Restore), 70)]));
        let act = |command| Act {
            after: dice.period(100, 20_000),
            command,
            retries: dice.pick(&[0, 1, 2]),
            faults: if dice.chance(60) { dice.pick(&met).faults } else { Vec::new() },
        };
        scenario.operators.push(commands.into_iter().map(act).collect());
    }
}
