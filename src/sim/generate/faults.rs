//! The faults around each act.

use super::Dice;
use super::Theme;
use crate::model::Period;
use crate::{
    model::{Admin, RowId},
    sim::{
        fault::{ConfigEdit, Fault, HookFault, InventoryEdit, NodeFault, ProcessFault, Snag},
        haproxy::{AgentSays, Origin},
        scenario::{NodeId, Scenario, When},
    },
};

#[derive(Clone, Copy)]
enum Kind {
    Reloads,
    Blips,
    Restarts,
    Links,
    Snags,
    Hooks,
    Sessions,
    Colleagues,
    Configs,
    Inventories,
    Processes,
    Clocks,
    Stores,
    Gates,
    Origins,
}

/// Each kind with its weight. Those that end a run are rarer.
const KINDS: [(Kind, usize); 15] = [
    (Kind::Reloads, 12),
    (Kind::Blips, 12),
    (Kind::Restarts, 2),
    (Kind::Links, 4),
    (Kind::Snags, 6),
    (Kind::Hooks, 2),
    (Kind::Sessions, 12),
    (Kind::Colleagues, 6),
    (Kind::Configs, 3),
    (Kind::Inventories, 3),
    (Kind::Processes, 3),
    (Kind::Clocks, 1),
    (Kind::Stores, 1),
    (Kind::Gates, 2),
    (Kind::Origins, 4),
];

pub fn add(scenario: &mut Scenario, theme: Theme, dice: &mut Dice) {
    let share = dice.pick(&[15, 30, 50, 100]);
    let mut kinds = dice.some(KINDS.map(|kind| (kind, share)));
    let mut most = dice.pick(&[2, 6, 20, 40, 80]);
    // Some invariants can be put to the test only where little else goes wrong.
    match theme {
        Theme::Mixed if !kinds.is_empty() => {}
        Theme::Mixed | Theme::Healthy => (kinds, most) = (KINDS[..2].into(), most.min(6)),
        Theme::Races => {
            return scenario
                .operators
                .iter_mut()
                .flatten()
                .for_each(|act| act.faults.push((When::Record(1), Fault::ColleagueRaces)));
        }
        Theme::LateWrites => kinds = vec![(Kind::Snags, 3), (Kind::Processes, 1)],
        Theme::DyingServers => kinds = vec![(Kind::Origins, 1)],
        Theme::Crowds => kinds = vec![(Kind::Colleagues, 1), (Kind::Reloads, 1), (Kind::Gates, 1)],
        Theme::Releases => (kinds, most) = (vec![(Kind::Sessions, 12), (Kind::Reloads, 1)], most.min(20)),
        Theme::Pairs | Theme::NewConfigs => {
            kinds = vec![(Kind::Configs, 1), (Kind::Reloads, 2), (Kind::Sessions, 2)]
        }
        Theme::DyingJobs => kinds = vec![(Kind::Sessions, 3), (Kind::Reloads, 1)],
        Theme::Upgrades => kinds = vec![(Kind::Restarts, 1), (Kind::Reloads, 3), (Kind::Sessions, 6)],
        Theme::WaysBack => kinds = vec![(Kind::Gates, 1), (Kind::Reloads, 4), (Kind::Sessions, 10)],
    }
    let rows =
        scenario.backends.iter().take(7).flat_map(|it| &it.servers).map(|line| line.row.clone()).collect();
    let mut gremlin = Gremlin { dice, nodes: scenario.nodes.len(), rows };
    let operators = scenario.operators.iter_mut().flatten().map(|act| (act, 20, 15_000));
    for (act, soonest, latest) in operators.chain(scenario.watcher.iter_mut().map(|act| (act, 2000, 40_000)))
    {
        for _ in 0..gremlin.dice.number(0..=most) {
            let (record, pause) = (
                When::Record(gremlin.dice.number(1..=24)),
                When::After(gremlin.dice.period(soonest, latest)),
            );
            let (when, kind) =
                (gremlin.dice.weighted(&[(record, 2), (pause, 3)]), gremlin.dice.weighted(&kinds));
            let fault = gremlin.fault(kind);
            let sequel = gremlin.sequel(when, &fault);
            act.faults.extend([(when, fault)].into_iter().chain(sequel));
        }
    }
}

struct Gremlin<'a> {
    dice: &'a mut Dice,
    nodes: usize,
    rows: Vec<RowId>,
}

impl Gremlin<'_> {
    /// What often follows: a reload on a new config, and a crash while a write is held up.
    fn sequel(&mut self, when: When, fault: &Fault) -> Option<(When, Fault)> {
        let reload = NodeFault::Reload(self.dice.period(10, 2000));
        let sequel = match (when, fault) {
            (_, Fault::Node(node, NodeFault::Config(_))) => (when, Fault::Node(*node, reload)),
            (_, Fault::Fleet(NodeFault::Config(_))) => (when, Fault::Fleet(reload)),
            (When::After(at), Fault::Node(_, NodeFault::Snag(Snag::Late(..) | Snag::Sluggish(_)))) => (
                When::After(Period(at.0 + self.dice.period(100, 3000).0)),
                Fault::Process(ProcessFault::Crash),
            ),
            _ => return None,
        };
        self.dice.chance(40).then_some(sequel)
    }

    fn fault(&mut self, kind: Kind) -> Fault {
        use NodeFault::{ColleagueSets, ColleagueWeighs, Config, Cut, Freeze, Hang, Hook, Inventory};
        let dice = &mut *self.dice;
        let (blip, short, long) = (dice.period(10, 400), dice.period(200, 6000), dice.period(500, 45_000));
        let (row, percent) =
            (dice.pick(&self.rows), dice.weighted(&[(0, 3), (20, 1), (35, 1), (50, 1), (70, 1), (100, 2)]));
        let origin = Origin(dice.pick(&[1, 1, 2, 2, 3, 6]));
        let on_a_node: &[(NodeFault, usize)] = match kind {
            Kind::Reloads => {
                &[(NodeFault::Reload(blip), 7), (NodeFault::Reload(short), 2), (NodeFault::FailedReload, 1)]
            }
            Kind::Blips => &[(Cut(blip), 1), (Freeze(blip), 1), (Hang(blip), 1)],
            Kind::Restarts => &[(NodeFault::Restart(short), 2), (NodeFault::Reboot(short), 1)],
            Kind::Links => &[
                (Cut(short), 3),
                (Freeze(long), 3),
                (Hang(short), 2),
                (NodeFault::Slow { round_trip: dice.period(100, 3000), lasts: short }, 2),
            ],
            Kind::Snags => &[Snag::Late(percent, long), Snag::Broken(percent), Snag::Sluggish(long)]
                .map(|snag| (NodeFault::Snag(snag), 1)),
            Kind::Hooks => &[HookFault::Fails, HookFault::FailsAfterActing, HookFault::Lingers(long)]
                .map(|it| (Hook(it), 1)),
            Kind::Sessions => {
                &[(NodeFault::Session(row.clone(), short), 4), (NodeFault::Session(row, long), 1)]
            }
            Kind::Colleagues if dice.chance(10) => return Fault::ColleagueRaces,
            Kind::Colleagues => &[
                (ColleagueSets(row.clone(), dice.pick(&[Admin::Ready, Admin::Drain, Admin::Maint])), 8),
                (ColleagueWeighs(row, dice.pick(&[0, 10, 50, 200])), 2),
                (NodeFault::WipeStateFile, 1),
            ],
            Kind::Configs => {
                let new = RowId::new(row.backend.as_ref(), "s9").expect("both are names");
                let edits = [
                    ConfigEdit::Add(new),
                    ConfigEdit::Add(row.clone()),
                    ConfigEdit::Remove(row.clone()),
                    ConfigEdit::Weigh(row.clone(), dice.pick(&[20, 100, 200])),
                    ConfigEdit::ToggleDisabled(row),
                    ConfigEdit::MoveSlots,
                    ConfigEdit::MovePort,
                ];
                &edits.map(|edit| (Config(edit), 1))
            }
            Kind::Inventories if dice.chance(10) => return Fault::BrokenInventory(short),
            Kind::Inventories => &[
                (Inventory(InventoryEdit::List), 5),
                (Inventory(InventoryEdit::Unlist), 2),
                (Inventory(InventoryEdit::Move), 2),
                (Inventory(InventoryEdit::DropStateFile), 1),
            ],
            Kind::Processes => {
                let faults = [
                    ProcessFault::Crash,
                    ProcessFault::TornRecord(percent),
                    ProcessFault::Interrupt,
                    ProcessFault::Terminate,
                    ProcessFault::LoseLease,
                ];
                return Fault::Process(dice.pick(&faults));
            }
            Kind::Clocks => {
                return Fault::Process(ProcessFault::ClockJump(dice.pick(&[-3600, -30, -2, 2, 30, 3600])));
            }
            Kind::Stores => {
                return dice.pick(&[
                    Fault::FullDisk(short),
                    Fault::StoreOutage(short),
                    Fault::StoreOutage(long),
                ]);
            }
            Kind::Gates => return Fault::GateFails(dice.pick(&[short, long])),
            Kind::Origins if dice.chance(10) => return Fault::Failover(long),
            Kind::Origins => {
                let says = dice.pick(&[
                    AgentSays::Up,
                    AgentSays::Down,
                    AgentSays::Down,
                    AgentSays::Ready,
                    AgentSays::Drain,
                    AgentSays::Maint,
                ]);
                return dice.pick(&[
                    Fault::OriginDies(origin, short),
                    Fault::OriginDies(origin, long),
                    Fault::Agent(origin, says),
                ]);
            }
        };
        let fault = dice.weighted(on_a_node);
        if dice.chance(if matches!(kind, Kind::Configs) { 40 } else { 10 }) {
            Fault::Fleet(fault)
        } else {
            Fault::Node(NodeId(dice.number(0..=self.nodes - 1) as u16), fault)
        }
    }
}
