//! What the operators type. Each does a few pieces of work: a change of some steps, a roll or a drill.

use super::Theme;
use super::{Dice, millis};
use crate::sim::fault::{Fault, ProcessFault};
use crate::sim::scenario::When;
use crate::{
    model::Weight,
    sim::{
        command::{Deploy, Release},
        haproxy::Origin,
    },
};
use crate::{
    model::{ChangeId, Period},
    sim::{
        command::{Command, Flag, Verb},
        scenario::{Act, NodeSpec, Scenario},
    },
};

pub fn add(scenario: &mut Scenario, theme: Theme, dice: &mut Dice) {
    let large = scenario.nodes.len() > 20 || scenario.backends.len() > 60;
    let poll = Flag::Poll(millis(if large { 2000 } else { dice.pick(&[200, 500, 1000, 1000]) }));
    let mut patterns = vec!["s1".to_string(), "web/s1".into(), "web/*".into(), "s*".into()];
    let lines =
        scenario.backends.iter().take(6).filter(|backend| !backend.disabled).flat_map(|it| &it.servers);
    patterns.extend(lines.map(|line| line.row.to_string()));
    // Few patterns, so that steps and changes meet on the same rows.
    let mut patterns = Vec::from_iter((0..dice.number(1..=4)).map(|_| dice.pick(&patterns)));
    if theme == Theme::NewConfigs {
        patterns = ["s*", "web/*", "dns/*", "dns/*"].map(String::from).into();
    }
    let origins =
        scenario.backends.iter().take(6).flat_map(|it| &it.servers).filter_map(|line| line.origin).collect();
    let mut author =
        Author { dice, theme, origins, jobs: 0, nodes: &scenario.nodes, patterns, poll: poll.clone() };
    let operators = match theme {
        Theme::Healthy
        | Theme::Races
        | Theme::Releases
        | Theme::NewConfigs
        | Theme::DyingJobs
        | Theme::WaysBack => 1,
        Theme::Pairs | Theme::Upgrades => 2,
        Theme::Crowds if !large => author.dice.number(2..=4),
        _ => author.dice.weighted(&[(1, 9), (2, 8), (3, 2), (4, 1)]),
    };
    for (number, own) in (1..=operators).zip(["A", "B", "D", "E"]) {
        if theme == Theme::Pairs {
            author.patterns = vec![format!("web/s{number}")];
        }
        let jobs = if large { 1 } else { author.dice.number(1..=3) };
        scenario.operators.push((0..jobs).flat_map(|_| author.work(own)).collect());
    }
    if theme == Theme::Pairs && dice.chance(50) {
        scenario.operators[1][0].after = scenario.operators[0][0].after;
    }
    let command = Command::new(Verb::WatchForever, &ChangeId::adhoc(), Vec::new(), vec![poll]);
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
                let mut command = Command { verb: Verb::Reapply, ..acts[at].command.clone() };
                command.flags.retain(|flag| !matches!(flag, Flag::Ramp | Flag::Node(_)));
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
    theme: Theme,
    origins: Vec<Origin>,
    /// How many rolls and drills there have been.
    jobs: usize,
}

impl Author<'_> {
    fn work(&mut self, own: &str) -> Vec<Act> {
        let verb = match self.theme {
            Theme::Races | Theme::WaysBack => None,
            Theme::Releases => self.dice.weighted(&[(Some(Verb::Roll), 3), (Some(Verb::RollNodes), 1)]),
            Theme::NewConfigs => self.dice.pick(&[None, Some(Verb::Roll)]),
            Theme::DyingJobs => self.dice.pick(&[Some(Verb::Roll), Some(Verb::RollNodes)]),
            Theme::Upgrades => (own == "A").then_some(Verb::RollNodes),
            _ => self.dice.weighted(&[
                (None, 13),
                (Some(Verb::Roll), 4),
                (Some(Verb::RollNodes), 2),
                (Some(Verb::Drill), 1),
            ]),
        };
        let Some(verb) = verb else { return self.steps(own) };
        self.jobs += 1;
        let change = if self.dice.chance(5) { own.into() } else { format!("J{}", self.jobs) };
        let job = self.job(verb, change.parse().expect("it is a name"));
        let mut commands = Vec::from_iter(
            self.dice.some([(Verb::Verify, 25), (Verb::Resume, 15)]).into_iter().map(|verb| job.then(verb)),
        );
        commands.extend(
            self.dice
                .chance(if self.theme == Theme::DyingJobs { 100 } else { 50 })
                .then(|| self.restore(&job.change)),
        );
        [job].into_iter().chain(commands).map(|command| self.act(command)).collect()
    }

    /// Patterns, or an address.
    fn rows(&mut self, flags: &mut Vec<Flag>) -> Vec<String> {
        if self.dice.chance(12) && !self.origins.is_empty() {
            flags.push(Flag::Address(self.dice.pick(&self.origins)));
            return Vec::new();
        }
        (0..self.dice.weighted(&[(1, 4), (2, 1)])).map(|_| self.dice.pick(&self.patterns)).collect()
    }

    /// What watches over a move, and what happens if that fails.
    fn watchfulness(&mut self, returns: bool) -> Vec<Flag> {
        let soak = Flag::Soak(self.dice.period(300, 5000));
        self.dice.some([
            (
                Flag::Ramp,
                match self.theme {
                    _ if !returns => 0,
                    Theme::Upgrades => 70,
                    _ => 20,
                },
            ),
            (soak, 12),
            (
                Flag::TurnBack,
                match self.theme {
                    Theme::WaysBack if returns => 100,
                    Theme::Crowds => 40,
                    _ => 15,
                },
            ),
        ])
    }

    fn job(&mut self, verb: Verb, change: ChangeId) -> Command {
        let mut flags = self.pacing();
        let rows = if verb == Verb::RollNodes { Vec::new() } else { self.rows(&mut flags) };
        if verb != Verb::Drill {
            flags.extend(self.watchfulness(verb == Verb::Roll));
        }
        let (dice, node) = (&mut *self.dice, self.nodes[0].id);
        let (zone, takes, wait) = (
            dice.pick(self.nodes).zone,
            dice.period(if self.theme == Theme::DyingJobs { 6000 } else { 20 }, 12_000),
            Flag::Wait(dice.period(6000, 15_000)),
        );
        let bad = match self.theme {
            Theme::Releases => 20,
            Theme::Healthy => 0,
            _ => 2,
        };
        let reboots = if verb == Verb::RollNodes { 5 } else { 0 };
        let release = dice.weighted(&[
            (Release::Good, 10),
            (Release::Flaky, bad.min(2)),
            (Release::Bad, bad),
            (Release::Kernel, reboots),
        ]);
        let deploy = Flag::Run(Deploy { release, takes });
        let check = Flag::Check(dice.chance(80));
        let size = dice.pick(&[Flag::Batch(1), Flag::Batch(2), Flag::CanaryFirst]);
        if verb != Verb::Drill {
            let holds = if flags.contains(&Flag::TurnBack) { 0 } else { 15 };
            let undoes = if release == Release::Kernel { 0 } else { 30 };
            flags.extend(dice.some([(Flag::Undo(takes), undoes), (Flag::HoldOnFailure, holds)]));
        }
        flags.extend(match verb {
            Verb::Roll => dice.some([
                (deploy, 100),
                (size, 100),
                (Flag::ByAddress, 25),
                (wait, 30),
                (Flag::AllowAgents, 90),
            ]),
            Verb::RollNodes if release != Release::Kernel && self.nodes.len() <= 20 && dice.chance(30) => {
                dice.some([(deploy, 100), (Flag::InRotation, 100), (check, 30)])
            }
            Verb::RollNodes => dice.some([
                (deploy, 100),
                (wait, 100),
                (check, 20),
                (Flag::Node(node), if self.nodes.len() > 20 { 100 } else { 10 }),
            ]),
            _ => dice.some([(Flag::For(takes), 100), (wait, 20), (Flag::AllowAgents, 90)]),
        });
        flags.extend(dice.some([(Flag::Zone(zone), 15), (Flag::PauseConfig, 10)]));
        Command::new(verb, &change, rows, flags)
    }

    /// Some steps, a time of holding, and an end.
    fn steps(&mut self, own: &str) -> Vec<Act> {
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
            Some(Verb::Restore) if self.theme == Theme::WaysBack => {
                let part = [Flag::Node(self.dice.pick(self.nodes).id)];
                commands.push(Command {
                    flags: [&steps[0].then(Verb::Restore).flags[..], &part].concat(),
                    ..steps[0].then(Verb::Restore)
                });
                commands.push(self.restore(&change));
            }
            Some(Verb::Restore) => commands.push(self.restore(&change)),
            Some(release) => {
                let mut command = steps[0].then(release);
                command.flags.extend(self.dice.chance(30).then(|| Flag::Node(self.dice.pick(self.nodes).id)));
                commands.push(command);
            }
            None => {}
        }
        // Back out, from a restore that may be unfinished.
        if self.dice.chance(15) {
            commands.extend(steps);
        }
        commands.into_iter().map(|command| self.act(command)).collect()
    }

    fn act(&mut self, command: Command) -> Act {
        let gives_up = self.theme == Theme::DyingJobs && command.verb.is_job();
        let retries = if gives_up || matches!(command.verb, Verb::Verify | Verb::Watch) {
            0
        } else {
            self.dice.pick(&[0, 1, 2, 3])
        };
        let dies = gives_up
            .then(|| (When::After(self.dice.period(1000, 8000)), Fault::Process(ProcessFault::Crash)));
        Act { after: self.dice.period(10, 4000), command, retries, faults: Vec::from_iter(dies) }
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
            (Flag::Gate, if self.theme == Theme::WaysBack { 100 } else { 35 }),
            (Flag::ParallelZones, 15),
            (Flag::MaxFailures(count.div_ceil(3)), 30),
            (Flag::Rate(count.div_ceil(6) as u32), 15),
            (Flag::Ponders(ponders), 15),
        ]));
        flags
    }

    fn restore(&mut self, change: &ChangeId) -> Command {
        Command::new(Verb::Restore, change, Vec::new(), [self.pacing(), self.watchfulness(true)].concat())
    }

    fn step(&mut self, change: &ChangeId) -> Command {
        let shutdowns = if change.is_adhoc() { 0 } else { 4 };
        let verb = self.dice.weighted(&[
            (Verb::Maint, 7),
            (Verb::Drain, if self.theme == Theme::Races { 60 } else { 6 }),
            (Verb::Ready, if self.theme == Theme::Crowds { 12 } else { 4 }),
            (Verb::Weight, if matches!(self.theme, Theme::NewConfigs | Theme::Upgrades) { 20 } else { 4 }),
            (Verb::Shutdown, shutdowns),
        ]);
        let mut flags = [self.pacing(), self.watchfulness(verb == Verb::Ready)].concat();
        let rows = if verb == Verb::Shutdown { Vec::new() } else { self.rows(&mut flags) };
        let dice = &mut *self.dice;
        let weights = [
            Weight::Share(50),
            Weight::Share(20),
            Weight::Exactly(0),
            Weight::Exactly(30),
            Weight::CONFIGURED,
        ];
        flags.extend((verb == Verb::Weight).then(|| Flag::To(dice.pick(&weights))));
        let (node, stops) = (dice.pick(self.nodes), verb == Verb::Shutdown);
        flags.extend(
            dice.some([(Flag::Zone(node.zone), if stops { 100 } else { 30 }), (Flag::Node(node.id), 12)]),
        );
        if stops || (matches!(verb, Verb::Drain | Verb::Maint) && dice.chance(35)) {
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
        Command::new(verb, change, rows, flags)
    }
}
