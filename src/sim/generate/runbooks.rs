//! Some operators write their commands down as a runbook, and apply that.

use super::Dice;
use crate::{
    model::Period,
    sim::{
        command::{Command, Deploy, Flag, Release, Verb},
        scenario::{Act, Scenario, When},
    },
};

/// About what one command takes, by which the faults of each are put off.
const RECORDS_A_STEP: usize = 16;
const TIME_A_STEP: Period = Period::secs(5);

pub fn write_some(scenario: &mut Scenario, dice: &mut Dice) {
    if !dice.chance(20) {
        return;
    }
    for acts in &mut scenario.operators {
        let Some(first) =
            acts.first().filter(|it| can_be_a_step(it) && !it.command.change.is_adhoc()).cloned()
        else {
            continue;
        };
        // With several pieces of work in it, it goes on after its restores and rolls.
        let has_all = dice.chance(40);
        let length =
            acts.iter().take_while(|it| has_all || it.command.change == first.command.change).count();
        let (steps, later): (Vec<_>, Vec<_>) = acts.drain(..length).partition(can_be_a_step);
        let later = later.into_iter().filter(|it| it.command.change == first.command.change);
        let backs_out =
            dice.chance(30).then(|| Act { command: first.command.then(Verb::Restore), ..first.clone() });
        acts.splice(..0, [apply(&first, steps, dice)].into_iter().chain(later).chain(backs_out));
    }
}

fn can_be_a_step(act: &Act) -> bool {
    act.command.verb.is_step()
        || matches!(act.command.verb, Verb::Roll | Verb::RollNodes | Verb::Verify | Verb::Restore)
}

fn apply(first: &Act, acts: Vec<Act>, dice: &mut Dice) -> Act {
    let (mut command, mut faults) = (first.command.then(Verb::Apply), Vec::new());
    let between = |dice: &mut Dice| {
        let deploy = Deploy {
            release: dice.weighted(&[(Release::Good, 5), (Release::Flaky, 1)]),
            takes: dice.period(20, 8000),
        };
        let pause = Flag::For(dice.period(100, 8000));
        let steps = [
            (Verb::Script, vec![Flag::Run(deploy)]),
            (Verb::Question, Vec::new()),
            (Verb::Pause, vec![pause]),
        ];
        let steps =
            steps.map(|(verb, flags)| (Command::new(verb, &first.command.change, Vec::new(), flags), 25));
        dice.some(steps)
    };
    for (at, act) in acts.into_iter().enumerate() {
        let mut step = Command { change: command.change.clone(), ..act.command };
        step.flags.retain(|it| {
            !matches!(it, Flag::Poll(_) | Flag::Ponders(_) | Flag::For(_) | Flag::TakeOver | Flag::Climb)
        });
        command.steps.extend(between(dice).into_iter().chain([step]));
        faults.extend(act.faults.into_iter().map(|(when, fault)| match when {
            When::Record(number) => (When::Record(number + at * RECORDS_A_STEP), fault),
            When::After(pause) => (When::After(Period(pause.0 + TIME_A_STEP.0 * at as u32)), fault),
        }));
    }
    command.steps.extend(between(dice));
    Act { after: first.after, command, retries: dice.pick(&[0, 2, 3, 5]), faults }
}
