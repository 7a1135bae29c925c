//! The invariants. They are judged from the command lines, the exit codes and the simulated nodes.
//! Of a journal the judge knows only which requests it took on and when their waves advanced.

use std::{collections::BTreeMap, fmt, time::Duration};

use account::{Account, Ask, Run};
use history::{Author, History};
use tokio_util::sync::CancellationToken;

use super::{
    command::Verb,
    fault::{Fault, NodeFault},
    fleet::Fleet,
    haproxy::{Origin, Worker},
    scenario::{NodeId, Scenario, SiteTrait},
    trace::{Happening, Pid, Subject},
};
use crate::model::ChangeId;
use crate::sim::fault::ProcessFault;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Invariant {
    /// Exit 0 means that the fleet is as asked.
    DoneIsDone,
    /// And it still is once the reloads that were under way have ended.
    DoneStands,
    /// No request reaches a machine or node while a roll's command runs for it.
    OutUnderCommand,
    /// A runbook's steps go in order, none is left out, and no command runs again once its success is on record.
    StepsInOrder,
    /// After a shift exits 0, its servers have their share to within a point.
    ShareIsGiven,
    /// No write takes the last usable server from a backend.
    NoBackendEmptied,
    /// A release that answers 500 to enough traffic never ends in exit 0.
    BadReleaseFails,
    /// Turning back takes nothing further out than the run found it.
    BackIsBack,
    /// After `drain --wait` exits 0, and when HAProxy is stopped, no session is left.
    DrainedIsIdle,
    /// Exits 2 and 3 mean that no node was changed.
    RefusedIsUntouched,
    /// Nothing outside the selection is written.
    OnlyTheSelection,
    /// A restore ends at the baseline.
    BackAtBaseline,
    NoPinLeft,
    /// No hold is lifted unless its change was asked to.
    HoldsStay,
    /// A colleague's stricter state survives a step.
    ColleaguesStateStays,
    /// No abandoned write lands after a later run has exited 0.
    NoLateWrite,
    /// No wave starts past a failing gate, and nothing is done ahead of its wave.
    GatesHold,
    PinnedNeverServes,
    /// A server that died in maintenance is not put back in service.
    OnlyTheFitReturn,
    /// Reloads and short breaks do not fail a run.
    RoutineFaultsPass,
    /// Once faults stop, a watcher repairs every hold.
    WatcherRepairs,
    /// Once faults stop, every run ends and every change can be restored.
    EverythingEnds,
    /// No panic, and no exit 1.
    NoInternalError,
}

#[derive(Debug, Clone)]
pub struct Violation {
    pub invariant: Invariant,
    pub detail: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.invariant, self.detail)
    }
}

type Judged = Result<(), Violation>;

/// Counts one test of an invariant, and returns if it fails.
macro_rules! require {
    ($judge:expr, $invariant:ident, $holds:expr, $($detail:tt)+) => {{
        let invariant = $crate::sim::judge::Invariant::$invariant;
        *$judge.tested.borrow_mut().entry(invariant).or_default() += 1;
        let holds: bool = $holds;
        if !holds {
            return Err($crate::sim::judge::Violation { invariant, detail: format!($($detail)+) });
        }
    }};
}

// After the macro, which they use.
mod account;
mod calm;
mod commands;
mod ease;
mod entries;
mod exits;
mod history;
mod requests;
mod restores;
mod runbooks;
mod shifts;
mod workers;
mod writes;

#[derive(Default)]
pub struct Judge {
    pub violation: Option<Violation>,
    /// Cancelled at the first violation.
    pub broken: CancellationToken,
    pub tested: std::cell::RefCell<BTreeMap<Invariant, u64>>,
    now: Duration,
    runs: Vec<Run>,
    accounts: BTreeMap<ChangeId, Account>,
    nodes: BTreeMap<NodeId, History>,
    /// When each origin last died, and when its agent last changed its word.
    died: BTreeMap<Origin, Duration>,
    agent_spoke: BTreeMap<Origin, Duration>,
    faults: usize,
    only_routine_faults: bool,
    /// A reply or a record may have been lost.
    lossy: bool,
    /// A link, a node or the store may have been slow.
    held_up: bool,
    inventory_broke: bool,
    /// Somebody has pressed Ctrl-C.
    interrupted: bool,
    guarded: bool,
    closes_frontends: bool,
    /// The commands that are running, each with the ask that has its subject out.
    commands: Vec<commands::Running>,
    /// When the machines last changed their roles.
    failed_over: Option<Duration>,
}

impl Judge {
    pub fn new(scenario: &Scenario) -> Self {
        Self {
            nodes: scenario.nodes.iter().map(|node| (node.id, History::default())).collect(),
            only_routine_faults: true,
            guarded: scenario.site.contains(&SiteTrait::Guarded),
            closes_frontends: scenario.site.contains(&SiteTrait::NoRotationHooks),

            ..Self::default()
        }
    }

    pub fn next_pid(&self) -> Pid {
        Pid(self.runs.len() as u32 + 1)
    }

    pub fn took_on(&self, pid: Pid) -> bool {
        self.run(pid).taken_on || self.run(pid).is_in_a_runbook
    }

    pub fn open_changes(&self) -> Vec<ChangeId> {
        self.accounts.iter().filter(|(_, account)| account.is_open()).map(|(id, _)| id.clone()).collect()
    }

    /// Each run's command, with its exit code unless it crashed.
    pub fn exits(&self) -> impl Iterator<Item = (Verb, Option<u8>)> {
        self.runs.iter().filter_map(|run| Some((run.typed, run.ended?.1)))
    }

    pub fn condemn(&mut self, violation: Violation) {
        self.violation.get_or_insert(violation);
        self.broken.cancel();
    }

    pub fn see(&mut self, happening: &Happening, now: Duration, fleet: &Fleet) {
        self.now = now;
        if let Err(violation) = self.consider(happening, fleet) {
            self.condemn(violation);
        }
    }

    /// Judges without adding to the counts of what has been put to the test.
    fn uncounted<T>(&self, judge: impl FnOnce() -> T) -> T {
        let counted = self.tested.take();
        let judged = judge();
        self.tested.replace(counted);
        judged
    }

    fn run(&self, pid: Pid) -> &Run {
        &self.runs[pid.0 as usize - 1]
    }

    fn run_mut(&mut self, pid: Pid) -> &mut Run {
        &mut self.runs[pid.0 as usize - 1]
    }

    fn history(&mut self, node: NodeId) -> &mut History {
        self.nodes.entry(node).or_default()
    }

    /// Every step that the run may be carrying out or undoing.
    fn asks_of(&self, pid: Pid) -> impl Iterator<Item = &Ask> {
        let theirs = self.accounts.iter().filter(move |(id, _)| self.run(pid).acts_for(id));
        theirs.flat_map(|(_, account)| &account.asks)
    }

    fn consider(&mut self, happening: &Happening, fleet: &Fleet) -> Judged {
        let now = self.now;
        match *happening {
            Happening::Fault(ref fault) => self.fault(fault),
            Happening::Began(_, ref command) => {
                self.runs.push(Run::new(command.clone(), now, listed(fleet), self.faults));
            }
            Happening::Ended { run, exit, .. } => return self.ended(run, exit, fleet),
            Happening::Recorded(run, ref change, ref mark) => return self.recorded(run, change, mark, fleet),
            Happening::CommandBegan(run, Subject::Step(_)) => return self.script_began(run, fleet),
            Happening::CommandEnded { subject: Subject::Step(_), .. } => {}
            Happening::CommandBegan(run, ref subject) => return self.command_began(run, subject, fleet),
            Happening::CommandEnded { run, ref subject, failed } => {
                return self.command_ended(run, subject, failed, fleet);
            }
            Happening::Gate { run, passed } => {
                let waves = &mut self.run_mut(run).waves;
                (waves.gates_passed, waves.gate_is_failing) =
                    (waves.gates_passed + usize::from(passed), !passed);
            }
            Happening::Did(run, node, ref deed) => return self.did(run, &fleet.machines[&node], deed, fleet),
            Happening::Moved { node, ref row, by_agent, .. } => {
                let by = if by_agent { Author::Agent } else { Author::Colleague };
                worker(fleet, node).inspect(|worker| self.history(node).row_changed(row, worker, by, now));
            }
            Happening::WorkerStarted { node, by, read_its_files } => {
                let history = self.history(node);
                history.came_up = history.down.take().map_or(history.came_up, |_| now);
                history.replaced = by.map_or(now, |_| history.replaced);

                history.loads.push((read_its_files, now));
                history.tables.extend(worker(fleet, node).map(|it| (now, it.lines())));
                history.worker_changed(worker(fleet, node), now);
                self.accounts
                    .values_mut()
                    .flat_map(|it| &mut it.asks)
                    .for_each(|ask| ask.follow(&fleet.machines[&node]));
                // A machine's new slot is for the later step, which names its address.
                for account in self.accounts.values_mut() {
                    let (spec, live) = (&fleet.machines[&node].spec, account.live().to_vec());
                    account.holds.retain(|(on, row, field), hold| {
                        *on != node
                            || !live
                                .iter()
                                .any(|ask| ask.began > hold.asked && ask.decides(spec, row, *field))
                    });
                }
                self.pins_held(node, read_its_files)?;
                let has_exited = |pid: &Pid| self.run(*pid).ended.is_some_and(|(_, exit)| exit == Some(0));
                let mut latest =
                    self.accounts.values().filter_map(|account| Some(account.turned?.0)).filter(has_exited);
                return latest.try_for_each(|pid| {
                    self.done_stands(pid, &fleet.machines[&node], (read_its_files, now))
                });
            }
            Happening::Stopped { node, by } => {
                let history = self.history(node);
                history.down = Some((now, by));
                history.replaced = by.map_or(now, |_| history.replaced);
                history.worker_changed(None, now);
                return by.map_or(Ok(()), |run| self.stopped_idle(run, &fleet.machines[&node]));
            }
            Happening::FaultsEnded => {}
            Happening::WatcherHadTime => return self.holds_in_place(fleet),
            Happening::Stuck(ref change) => return self.stuck(change, fleet),
            Happening::Over => return self.nothing_left(fleet),
        }
        Ok(())
    }

    fn fault(&mut self, fault: &Fault) {
        let now = self.now;
        self.faults += 1;
        self.only_routine_faults &= fault.is_routine();
        self.lossy |= fault.can_lose_words();
        self.held_up |= fault.can_hold_up();
        let (only, fault) = match fault {
            Fault::Node(node, fault) => (Some(node), fault),
            Fault::Fleet(fault) => (None, fault),
            Fault::OriginDies(origin, _) => return self.died.extend([(*origin, now)]),
            Fault::Agent(origin, _) => return self.agent_spoke.extend([(*origin, now)]),
            Fault::BrokenInventory(_) => return self.inventory_broke = true,
            Fault::Failover(_) => return self.failed_over = Some(now),
            Fault::Process(ProcessFault::Interrupt) => return self.interrupted = true,
            Fault::ColleagueRaces
            | Fault::Process(_)
            | Fault::FullDisk(_)
            | Fault::StoreOutage(_)
            | Fault::GateFails(_) => return,
        };
        for (node, history) in self.nodes.iter_mut().filter(|(node, _)| only.is_none_or(|only| only == *node))
        {
            match fault {
                NodeFault::Reboot(_) => self.commands.retain(|it| !it.is_on(*node)),
                NodeFault::WipeStateFile => history.wiped = now,
                NodeFault::Inventory(_) => history.inventory_edited = now,
                NodeFault::Config(_) => history.config_edited = true,
                NodeFault::Freeze(length)
                | NodeFault::Hang(length)
                | NodeFault::Cut(length)
                | NodeFault::Slow { lasts: length, .. } => {
                    history.disturbed = history.disturbed.max(now + length.0)
                }
                _ => {}
            }
        }
    }
}

fn listed(fleet: &Fleet) -> std::collections::BTreeSet<NodeId> {
    fleet.machines.values().filter(|it| it.listed).map(|it| it.spec.id).collect()
}

fn worker(fleet: &Fleet, node: NodeId) -> Option<&Worker> {
    fleet.machines[&node].daemon.as_ref().map(|daemon| &daemon.current)
}
