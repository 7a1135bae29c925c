//! Goals against a scripted node: the actions that each asks for, in order.

use super::*;
use crate::{
    inventory::Inventory,
    model::{Event, Options, StepKind, StepNo},
    testing::story::{Happened, Story},
};

const HOOKS: &str = "name = 'f'\n[hooks]\npause_config = 'p'\nresume_config = 'r'\nconfig_is_paused = 'i'\n\
                     leave_rotation = 'l'\njoin_rotation = 'j'\ntimeout = '5s'\n[[nodes]]\nname = 'lb'\nzone = 'z'\n";

#[derive(Clone, Copy, PartialEq)]
enum Quirk {
    None,
    Busy,
    Lingers,
    NoPs,
    PausedByHand,
}

struct Machine {
    story: Story,
    quirk: Quirk,
    running: bool,
    paused: bool,
}

impl Machine {
    fn new(quirk: Quirk) -> Self {
        let mut story = Story::told("C", &[Happened::Step(StepKind::Shutdown, "")]);
        story.snapshot.uptime = Duration::from_secs(3600);
        let sessions = u64::from(quirk == Quirk::Busy);
        story.snapshot.rows.values_mut().for_each(|row| row.sessions = sessions);
        story.snapshot.frontends.insert(
            "http".parse().unwrap(),
            crate::model::Frontend {
                open: true,
                sessions,
                total_sessions: 0,
                rate: 0,
                maxconn: None,
                answers: Default::default(),
                refusals: 0,
            },
        );
        Self { story, quirk, running: true, paused: quirk == Quirk::PausedByHand }
    }

    fn look(&self, probe: Probe, seen: &mut Seen) {
        match probe {
            Probe::Worker | Probe::WorkerInPassing if self.running => {
                seen.worker = Some(Observation::Up(self.story.snapshot.clone().into()))
            }
            Probe::Worker | Probe::WorkerInPassing => seen.worker = Some(Observation::Stopped(String::new())),
            Probe::Config => seen.config = Some(None),
            Probe::OldWorkers => seen.old_workers = Some(OldWorkers::none()),
            Probe::Processes if self.quirk == Quirk::NoPs => seen.processes = Some(Err("broken".into())),
            Probe::Processes => {
                let listing = if self.running || self.quirk == Quirk::Lingers {
                    "1 0 S lb -f a.cfg"
                } else {
                    "7 0 R ps"
                };
                seen.processes = Some(Ok(ProcessList::parse(listing).unwrap()));
            }
            Probe::Master => seen.master = Some(None),
            Probe::OtherChanges | Probe::OtherChangesExclusively => seen.others = Some(Vec::new()),
            Probe::ConfigIsPaused => seen.config_is_paused = Some(self.paused),
        }
    }

    /// Every action but the waits, which take a second each, and how it ended.
    fn pursue(&mut self, mut goal: impl Goal) -> String {
        let (inventory, mut seen, mut now, mut log) =
            (inventory(), Seen::default(), Duration::ZERO, Vec::new());
        loop {
            match goal.next(&Facts { member: self.story.member(), hooks: &inventory.hooks, seen: &seen, now })
            {
                Err(Blocked::Needs(probe)) => {
                    self.look(probe, &mut seen);
                    continue;
                }
                Err(Blocked::Failed(obstacle)) => return format!("{}! {obstacle}", log.join(" ")),
                Ok(Action::Done) => return log.join(" "),
                Ok(Action::Wait(_)) => now += Duration::from_secs(1),
                Ok(Action::RuleOutDoubt) => panic!("no write has been given up"),
                Ok(Action::CheckAfresh) => {}
                Ok(Action::Note(_)) => log.push("note".into()),
                Ok(Action::CutSessions(_)) => {
                    self.story.snapshot.rows.values_mut().for_each(|row| row.sessions = 0);
                    log.push("cut".into());
                }
                Ok(Action::Run(hook)) => {
                    self.running = (self.running || hook == Hook::Start) && hook != Hook::Stop;
                    self.paused = (self.paused || hook == Hook::PauseConfig) && hook != Hook::ResumeConfig;
                    log.push(format!("<{hook}>"));
                }
                Ok(Action::Record(milestone)) => {
                    log.push(serde_json::to_value(&milestone).unwrap()["phase"].as_str().unwrap().into());
                    self.story.record(Event::Milestone {
                        step: StepNo(1),
                        node: "lb".parse().unwrap(),
                        milestone,
                    });
                }
            }
            seen = Seen::default();
        }
    }
}

fn inventory() -> Inventory {
    Inventory::parse("f.toml".as_ref(), HOOKS).unwrap()
}

fn stopped(cut_sessions: bool) -> Stopped {
    Stopped::new(
        &Options { wait: Some(Period::secs(20)), cut_sessions, ..Options::default() },
        &inventory().shutdown,
    )
}

#[test]
fn a_stop_is_recorded_only_once_it_is_confirmed() {
    for (quirk, cut, expected) in [
        (Quirk::None, false, "leaving <leave_rotation> stopping <stop> stopped"),
        (
            Quirk::Busy,
            false,
            "leaving <leave_rotation>! left running and out of rotation: not idle after 20s: 1 session open",
        ),
        (Quirk::Busy, true, "leaving <leave_rotation> note stopping <stop> stopped"),
        (
            Quirk::Lingers,
            false,
            "leaving <leave_rotation> stopping <stop>! the stop is not confirmed: its processes are still running",
        ),
        (
            Quirk::NoPs,
            false,
            "leaving <leave_rotation>! left running and out of rotation: a stop could not be confirmed, as ps fails: broken",
        ),
    ] {
        assert_eq!(Machine::new(quirk).pursue(stopped(cut)), expected);
    }
}

#[test]
fn a_node_is_started_out_of_rotation_and_joins_last() {
    let mut machine = Machine::new(Quirk::None);
    machine.pursue(stopped(false));
    assert_eq!(
        machine.pursue(Serving::new(Duration::from_secs(5))),
        "starting <leave_rotation> <start> joining <join_rotation> in_rotation"
    );
    assert_eq!(machine.pursue(Serving::new(Duration::from_secs(5))), "");
}

#[test]
fn only_a_pause_of_our_own_is_ended() {
    for (quirk, expected) in [
        (Quirk::None, ["pausing_config <pause_config>", "<resume_config> config_resumed"]),
        (Quirk::PausedByHand, ["config_found_paused", ""]),
    ] {
        let mut machine = Machine::new(quirk);
        assert_eq!(
            [machine.pursue(ConfigPaused::default()), machine.pursue(ConfigResumed::default())],
            expected
        );
    }
}

#[test]
fn sessions_that_outlast_a_wait_fail_it_or_are_cut_or_are_told_of() {
    for (cut, required, expected) in [
        (false, true, "! not idle after 5s: 1 session open"),
        (true, true, "note cut"),
        (false, false, "note"),
    ] {
        let goal = Drained::new(["w/a".parse().unwrap()].into(), Period::secs(5), cut, required);
        assert_eq!(Machine::new(Quirk::Busy).pursue(goal), expected);
    }
}
