//! What the operators type. Each does a few jobs: some steps, a time of holding, and an end.

use super::{Dice, millis};
use crate::{
    model::{ChangeId, Period},
    sim::{
        command::{Command, Flag, Verb},
        scenario::{Act, NodeSpec, Scenario},
    },
};

pub fn add(scenario: &mut Scenario, dice: &mut Dice) {
    let large = scenario.nodes.len() > 20 || scenario.backends.len() > 60;
    let poll = Flag::Poll(millis(if large { 2000 } else { dice.pick(&[200, 500, 1000, 1000]) }));
    let mut patterns = vec!["s1".to_string(), "web/s1".into(), "web/*".into(), "s*".into()];
    let lines =
        scenario.backends.iter().take(6).filter(|backend| !backend.disabled).flat_map(|it| &it.servers);
    patterns.extend(lines.map(|line| line.row.to_string()));
    // Few patterns, so that steps and changes meet on the same rows.
    let patterns = (0..dice.number(1..=4)).map(|_| dice.pick(&patterns)).collect();
    let mut author = Author { dice, nodes: &scenario.nodes, patterns, poll: poll.clone() };
    for own in &["A", "B"][..author.dice.number(1..=2)] {
        let jobs = if large { 1 } else { author.dice.number(1..=3) };
        scenario.operators.push((0..jobs).flat_map(|_| author.job(own)).collect());
    }
    let command =
        Command { verb: Verb::WatchForever, change: ChangeId::adhoc(), rows: Vec::new(), flags: vec![poll] };
    scenario.watcher =
        dice.chance(40).then(|| Act { after: dice.period(1, 5000), command, retries: 0, faults: Vec::new() });
}

/// Some restores take the change from whoever has it, are of one zone, or are followed by `reapply`.
/// That meets the same faults as its restore did.
pub fn vary_restores(scenario: &mut Scenario, dice: &mut Dice) {
    for acts in &mut scenario.operators {
        for at in (0..acts.len()).rev() {
            if acts[at].command.verb != Verb::Restore {
                continue;
            }
            let zone = Flag::Zone(dice.pick(&scenario.nodes).zone);
            if dice.chance(15) {
                let command = Command { verb: Verb::Reapply, ..acts[at].command.clone() };
                acts.insert(at + 1, Act { command, ..acts[at].clone() });
            }
            acts[at].command.flags.extend(dice.some([(Flag::TakeOver, 15), (zone, 15)]));
        }
    }
}

struct Author<'a> {
    dice: &'a mut Dice,
    nodes: &'a [NodeSpec],
    patterns: Vec<String>,
    poll: Flag,
}

impl Author<'_> {
    fn job(&mut self, own: &str) -> Vec<Act> {
        let change: ChangeId =
            self.dice.weighted(&[(own, 14), ("adhoc", 3), ("A", 2), ("C", 1)]).parse().expect("it is a name");
        let steps: Vec<_> =
            (0..self.dice.weighted(&[(1, 5), (2, 4), (3, 1)])).map(|_| self.step(&change)).collect();
        let mut commands = steps.clone();
        for verb in
            self.dice.some([(Verb::Watch, 20), (Verb::Verify, 35), (Verb::Resume, 25), (Verb::Unpin, 8)])
        {
            let mut command = steps[0].then(verb);
            command.flags.extend((verb == Verb::Watch).then(|| Flag::For(self.dice.period(1000, 12_000))));
            commands.push(command);
        }
        match self.dice.weighted(&[(Some(Verb::Restore), 15), (Some(Verb::Release), 1), (None, 4)]) {
            Some(Verb::Restore) => commands.push(self.restore(&change)),
            ending => commands.extend(ending.map(|verb| steps[0].then(verb))),
        }
        // Back out, from a restore that may be unfinished.
        if self.dice.chance(15) {
            commands.extend(steps);
        }
        commands.into_iter().map(|command| self.act(command)).collect()
    }

    fn act(&mut self, command: Command) -> Act {
        let retries = if matches!(command.verb, Verb::Verify | Verb::Watch) {
            0
        } else {
            self.dice.pick(&[0, 1, 2, 3])
        };
        Act { after: self.dice.period(10, 4000), command, retries, faults: Vec::new() }
    }

    fn pacing(&mut self) -> Vec<Flag> {
        let (dice, count) = (&mut *self.dice, self.nodes.len());
        let wave = dice.number(count.div_ceil(6)..=count.div_ceil(2));
        let (interval, ponders) = (millis(dice.pick(&[0, 100, 1000, 3000])), dice.period(200, 8000));
        let mut flags = vec![
            self.poll.clone(),
            Flag::Wave(wave),
            Flag::Interval(interval),
            Flag::CheckTimeout(Period::secs(10)),
        ];
        flags.extend(dice.some([
            (Flag::Gate, 30),
            (Flag::ParallelZones, 15),
            (Flag::MaxFailures(count.div_ceil(3)), 30),
            (Flag::Rate(count.div_ceil(6) as u32), 15),
            (Flag::Ponders(ponders), 15),
        ]));
        flags
    }

    fn restore(&mut self, change: &ChangeId) -> Command {
        Command { verb: Verb::Restore, change: change.clone(), rows: Vec::new(), flags: self.pacing() }
    }

    fn step(&mut self, change: &ChangeId) -> Command {
        let shutdowns = if change.is_adhoc() { 0 } else { 4 };
        let verb = self.dice.weighted(&[
            (Verb::Maint, 7),
            (Verb::Drain, 6),
            (Verb::Ready, 3),
            (Verb::Shutdown, shutdowns),
        ]);
        let mut flags = self.pacing();
        let dice = &mut *self.dice;
        let (node, stops) = (dice.pick(self.nodes), verb == Verb::Shutdown);
        flags.extend(
            dice.some([(Flag::Zone(node.zone), if stops { 100 } else { 30 }), (Flag::Node(node.id), 12)]),
        );
        if stops || (verb != Verb::Ready && dice.chance(35)) {
            flags.push(Flag::Wait(dice.period(6000, 15_000)));
            flags.extend(dice.chance(35).then_some(Flag::CutSessions));
        }
        let watch = Flag::For(dice.period(1000, 12_000));
        flags.extend(dice.some([
            (Flag::AllowAgents, if stops { 0 } else { 90 }),
            (Flag::AllowDisabled, if verb == Verb::Ready { 70 } else { 0 }),
            (Flag::PauseConfig, if stops || change.is_adhoc() { 0 } else { 15 }),
            (watch, if verb == Verb::Ready { 0 } else { 12 }),
        ]));
        let patterns = if stops { 0 } else { dice.weighted(&[(1, 4), (2, 1)]) };
        Command {
            verb,
            change: change.clone(),
            rows: (0..patterns).map(|_| dice.pick(&self.patterns)).collect(),
            flags,
        }
    }
}
