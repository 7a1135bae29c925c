//! Somebody evacuates servers in the middle of the others' work, and some weights are given as shares of the traffic.

use super::Dice;
use crate::{
    model::Period,
    sim::{
        command::{Command, Flag, Verb},
        scenario::{Act, Scenario},
    },
};

pub fn shift_some(scenario: &mut Scenario, dice: &mut Dice) {
    let weighs = scenario.operators.iter_mut().flatten().map(|it| &mut it.command);
    for command in weighs.filter(|it| it.verb == Verb::Weight && it.addresses().is_empty()) {
        if dice.chance(40) {
            command.flags.retain(|flag| !matches!(flag, Flag::To(_)));
            let share = Flag::Share(dice.pick(&[0, 1, 25, 50, 100]));
            command.flags.extend(dice.some([(share, 100), (Flag::Climb, 35)]));
            // With all its servers named, a backend has no share to give.
            if dice.chance(70) {
                command.rows = vec!["web/s1".into()];
            }
        }
    }
}

pub fn evacuator(scenario: &Scenario, dice: &mut Dice) -> Option<Vec<Act>> {
    let acts = Vec::from_iter(scenario.operators.iter().flatten().filter(|it| it.command.verb.takes_rows()));
    if acts.is_empty() || !dice.chance(25) {
        return None;
    }
    let (met, mut own) = (dice.pick(&acts).clone(), Vec::new());
    for change in ["V", "W"].into_iter().take(dice.number(1..=2)) {
        let mut command =
            Command { change: change.parse().expect("it is a name"), ..met.command.then(Verb::Maint) };
        command.rows = met.command.rows.clone();
        let is_kept = |flag: &&Flag| matches!(flag, Flag::Address(_) | Flag::Zone(_) | Flag::Ponders(_));
        command.flags.extend(met.command.flags.iter().filter(is_kept).cloned().chain([Flag::AtOnce]));
        let mut restore = command.then(Verb::Restore);
        restore.flags.push(Flag::Interval(Period::secs(0)));
        let then = dice.some([(command.then(Verb::Verify), 40), (restore, 70)]);
        for command in [command].into_iter().chain(then) {
            let faults = if dice.chance(50) { met.faults.clone() } else { Vec::new() };
            own.push(Act {
                after: dice.period(1000, 30_000),
                command,
                retries: dice.pick(&[0, 1, 2]),
                faults,
            });
        }
    }
    Some(own)
}
