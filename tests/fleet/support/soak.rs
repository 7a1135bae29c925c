//! Seeded faults during drain waits, rollouts, holds, shutdowns and restores, under traffic. Every
//! judgement is made at the sockets and the origins. The seed decides the faults and the pauses
//! between them, but not what real processes do meanwhile.

use std::{collections::BTreeMap, io::ErrorKind, net::TcpStream, time::Duration};

use jiff::Timestamp;

use super::{LabNode, Origin, Ran, Rig, Running, Shape, States, until};

const FLAGS: &str = "--wave 2 --interval 300ms --timeout 1s --yes --json";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Reload,
    Restart,
    HangSshd,
    KillSshd,
    CutBastion,
    KillHafleet,
    FreezeHafleet,
}

pub struct Soak {
    rig: Rig,
    random: fastrand::Rng,
    baseline: States,
    /// When each node's worker was last replaced.
    replaced: BTreeMap<String, Timestamp>,
    /// Whether zone b's HAProxy is hafleet's to stop and start just now.
    zone_is_out: bool,
    /// A request that the current drain has to wait for.
    slow_request: Option<TcpStream>,
    pub injected: BTreeMap<Fault, usize>,
    pub exits: BTreeMap<Option<i32>, usize>,
    pub cycles: usize,
}

fn selected(row: &str) -> bool {
    row.ends_with("/main") || row.ends_with("/canary") || row.ends_with("/parked-in")
}

fn in_zone_b(node: &LabNode) -> bool {
    node.zone.ends_with('b')
}

/// Injects at least `faults` faults, in at least two changes, and panics at the first wrong state.
pub fn run(seed: u64, faults: usize) -> Soak {
    let backends = "backend web\n server main {b} weight 100 check\n server canary {canary} weight 5 check\n \
                    server spare {c} backup check\n server parked-in {d} disabled\n server parked-out {d} disabled\n";
    let rig = Rig::new(Shape {
        nodes: 6,
        ssh: true,
        pins: true,
        outer: true,
        backends: Some(backends.into()),
        ..Shape::default()
    });
    // Even nodes keep their pins; of the odd ones, one has no master socket either.
    rig.edit_inventory(|text| {
        let dropped = |line: &str| {
            let of = |at: usize| line.contains(&format!("/{}/", rig.nodes[at].name));
            (line.starts_with("state_file") && [1, 3, 5].into_iter().any(of))
                || (line.starts_with("master_socket") && of(1))
        };
        text.lines().filter(|line| !dropped(line)).map(|line| format!("{line}\n")).collect::<String>()
            + "[gates]\nwindow = \"200ms\"\n"
    });
    rig.edit_inventory(|text| text.replace("quiet_for = \"2s\"", "quiet_for = \"1s\""));
    let _traffic = rig.traffic(rig.entrances(), 300);
    let (baseline, random) = (rig.states(), fastrand::Rng::with_seed(seed));
    let mut soak = Soak {
        rig,
        random,
        baseline,
        replaced: BTreeMap::new(),
        zone_is_out: false,
        slow_request: None,
        injected: BTreeMap::new(),
        exits: BTreeMap::new(),
        cycles: 0,
    };
    while soak.injected.values().sum::<usize>() < faults || soak.cycles < 2 {
        soak.cycles += 1;
        soak.cycle(&format!("S{}", soak.cycles));
    }
    soak
}

impl Soak {
    /// Odd changes begin with a drain, and even ones end with a shutdown.
    fn cycle(&mut self, id: &str) {
        let drains = self.cycles % 2 == 1;
        if drains {
            self.drain(id);
        }
        let mut held = self.baseline.clone();
        held.values_mut().flatten().filter(|(row, _)| selected(row)).for_each(|(_, bits)| *bits |= 1);
        self.finish(&format!("maint main canary parked-in --change {id}"), id, &held);

        // Requests that were already on their way when the last node went out are no leak.
        until("the pinned nodes are idle", || {
            let idle = |stat: String| {
                stat.lines()
                    .filter(|line| line.starts_with("web,main,") || line.starts_with("web,canary,"))
                    .all(|line| line.split(',').nth(4) == Some("0"))
            };
            self.rig.nodes.iter().step_by(2).all(|node| node.ask("show stat").is_ok_and(idle))
        });
        let leaked = |rig: &Rig| -> u64 {
            rig.nodes
                .iter()
                .step_by(2)
                .flat_map(|node| {
                    [Origin::B, Origin::Canary].map(|origin| rig.origins.hits_through(origin, &node.name))
                })
                .sum()
        };
        let before = leaked(&self.rig);
        let watch = format!("watch {id} --timeout 1s");
        let mut watcher = self.rig.spawn(&watch);
        for _ in 0..6 {
            if self.inject(&mut watcher) == Fault::KillHafleet {
                watcher = self.rig.spawn(&watch);
            }
        }
        let repaired = super::lab::eventually(|| {
            (self.rig.states() == held).then_some(()).ok_or(std::io::Error::other("unheld"))
        });
        assert!(repaired.is_ok(), "{:?}\n{}", self.rig.states(), watcher.output());
        assert_eq!(leaked(&self.rig), before, "a pinned node leaked in {id}");

        if !drains {
            self.zone_is_out = true;
            held.retain(|name, _| self.rig.zone("b").all(|node| node.name != *name));
            self.finish(&format!("shutdown -z b --change {id}"), id, &held);
        }

        // The watcher stays, to be displaced, and to take over whenever the restore is killed.
        self.finish(&format!("restore {id}"), id, &self.baseline.clone());
        self.zone_is_out = false;
        watcher.finish().exits(0);
        for mark in ["out-of-rotation", "chef-paused"] {
            assert_eq!(self.rig.nodes_with_file(mark), [].into(), "{mark} after {id}");
        }
        assert_eq!(self.rig.states(), self.baseline, "after {id}");
        for node in &self.rig.nodes {
            assert_eq!(
                std::fs::read_to_string(node.state_file()).unwrap(),
                "1\n",
                "a pin is left after {id}"
            );
        }
    }

    fn drain(&mut self, id: &str) {
        let mut drained = self.baseline.clone();
        let serving = drained.values_mut().flatten().filter(|(row, bits)| selected(row) && **bits == 0);
        serving.for_each(|(_, bits)| *bits = 8);
        // Just after a restore or a restart the backup may have the traffic.
        let node = self.random.choice(&self.rig.nodes).unwrap();
        until("the main server is up", || {
            node.ask("show servers state").is_ok_and(|it| it.contains(" main 127.0.0.1 2 0 "))
        });
        self.slow_request = Some(self.rig.hold_request(node.port, ""));
        self.finish(&format!("drain main canary --wait 1m --change {id}"), id, &drained);
    }

    /// Lets the slow request end, unless a restart has cut it. Until then no drain may be done.
    fn end_slow_request(&mut self, hafleet: &mut Running) {
        let Some(request) = &self.slow_request else { return };
        std::thread::sleep(Duration::from_millis(self.random.u64(2000..5000)));
        request.set_nonblocking(true).unwrap();
        let done = hafleet.child.try_wait().unwrap().is_some_and(|status| status.success());
        let open = request.peek(&mut [0]).is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        assert!(!(done && open), "exit 0 with a request open\n{}", hafleet.output());
        // A run that has failed leaves the request for the next to wait for.
        if done || hafleet.is_running() {
            self.rig.origins.release();
            self.slow_request = None;
        }
    }

    /// Runs `first` and then `resume` under faults, until one exits 0.
    fn finish(&mut self, first: &str, id: &str, goal: &States) {
        let mut line = first.to_owned();
        for attempt in 0.. {
            let mut running = self.rig.spawn(&format!("{line} {FLAGS}"));
            for _ in 0..if attempt < 4 { 4 } else { 0 } {
                if running.is_running() {
                    self.inject(&mut running);
                }
            }
            self.end_slow_request(&mut running);
            let ran = running.finish();
            *self.exits.entry(ran.code).or_default() += 1;
            assert!(
                matches!(ran.code, None | Some(0 | 3 | 4)) && attempt < 12,
                "{line}: {:?}\n{}",
                ran.code,
                ran.all
            );
            if ran.code == Some(0) {
                return self.judge(&ran, goal);
            }
            if ran.stdout.contains("\"event\":\"step\"") || ran.stdout.contains("\"event\":\"restore\"") {
                line = format!("resume {id}");
            }
        }
    }

    /// No tool can answer for a reload after its last read. That read follows the last node's
    /// `done`, so only unpinned nodes replaced after then are let off.
    fn judge(&self, ran: &Ran, goal: &States) {
        let last = ran
            .json()
            .into_iter()
            .rfind(|event| event["event"] == "done" || event["event"] == "taken")
            .unwrap();
        let last: Timestamp = last["at"].as_str().unwrap().parse().unwrap();
        for (at, node) in self.rig.nodes.iter().enumerate() {
            let Some(wanted) = goal.get(&node.name) else {
                assert!(node.states().is_err(), "exit 0 with {} running\n{}", node.name, ran.all);
                continue;
            };
            let mut states = super::lab::eventually(|| node.states()).unwrap();
            // Before HAProxy 2.8 a DRAIN is pinned as MAINT.
            states
                .iter_mut()
                .filter(|(row, bits)| (**bits, wanted[*row]) == (1, 8))
                .for_each(|(_, bits)| *bits = 8);
            let excused = at % 2 == 1
                && *goal != self.baseline
                && self.replaced.get(&node.name).is_some_and(|when| *when > last);
            assert!(excused || states == *wanted, "exit 0 with {} at {:?}\n{}", node.name, states, ran.all);
        }
    }

    fn inject(&mut self, hafleet: &mut Running) -> Fault {
        use Fault::*;
        let pause =
            |random: &mut fastrand::Rng, most| std::thread::sleep(Duration::from_millis(random.u64(..most)));
        pause(&mut self.random, 500);
        let fault = *self
            .random
            .choice(&[
                Reload,
                Reload,
                Reload,
                Reload,
                Restart,
                HangSshd,
                KillSshd,
                CutBastion,
                KillHafleet,
                FreezeHafleet,
            ])
            .unwrap();
        let steady = |node: &&LabNode| !(self.zone_is_out && in_zone_b(node));
        let on_haproxy = matches!(fault, Reload | Restart | FreezeHafleet);
        let nodes: Vec<_> = self.rig.nodes.iter().filter(|node| steady(node) || !on_haproxy).collect();
        let node = self.random.choice(nodes).unwrap();
        match fault {
            Reload => node.reload().unwrap(),
            Restart => node.stop().and_then(|()| node.start()).unwrap(),
            HangSshd => {
                node.signal_ssh_sessions("STOP").unwrap();
                pause(&mut self.random, 1500);
                node.signal_ssh_sessions("CONT").unwrap();
            }
            KillSshd => node.signal_ssh_sessions("KILL").unwrap(),
            CutBastion => self.rig.relay.as_ref().unwrap().cut(),
            KillHafleet => drop(hafleet.child.kill()),
            // An exited child stays a zombie until it is waited for, so its pid is still ours.
            FreezeHafleet if hafleet.is_running() => {
                hafleet.signal("STOP");
                node.reload().unwrap();
                self.replaced.insert(node.name.clone(), Timestamp::now());
                pause(&mut self.random, 1500);
                hafleet.signal("CONT");
            }
            FreezeHafleet => {}
        }
        if matches!(fault, Reload | Restart) {
            self.replaced.insert(node.name.clone(), Timestamp::now());
        }
        *self.injected.entry(fault).or_default() += 1;
        for node in self.rig.nodes.iter().filter(steady) {
            let (name, rows) = (&node.name, super::lab::eventually(|| node.states()).unwrap());
            let touched =
                rows.iter().find(|(row, bits)| !selected(row) && self.baseline[name][*row] != **bits);
            assert_eq!(touched, None, "a row outside the selection changed on {name}");
        }
        fault
    }
}
