//! The change and the nodes as a move will leave them, if all goes well.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{Proposal, capacity, nodes_of};
use crate::{
    change::Change,
    decide::{entries, intents},
    model::{
        Admin, Event, Health, HoldId, Intent, Milestone, NodeName, Observation, Options, Record, Row,
        Snapshot, Stage, StepKind, Value,
    },
};

pub struct Supposed {
    pub change: Change,
    now: Timestamp,
    /// The nodes that are supposed to be stopped, as they were before.
    stopped: BTreeMap<NodeName, Observation>,
}

impl Supposed {
    pub fn new(change: Change, now: Timestamp) -> Self {
        Self { change, now, stopped: BTreeMap::new() }
    }

    pub fn record(&mut self, event: Event) {
        self.change.apply(&Record { at: self.now, event });
    }

    /// `change` has the move's step or restore already.
    pub fn after_move(
        &mut self,
        change: Change,
        stages: &[(Stage, Options)],
        nodes: &mut BTreeMap<NodeName, Observation>,
    ) {
        self.change = change;
        for (stage, options) in stages {
            for node in Vec::from_iter(nodes_of(&self.change, *stage).iter().map(|it| it.name.clone())) {
                if let Some(seen) = nodes.get_mut(&node) {
                    self.after_stage(*stage, options, &node, seen);
                }
                self.record(Event::Done { stage: *stage, node, changed: 0, sessions: 0 });
            }
        }
        let operator = String::new();
        match (&self.change.part, &self.change.restoring) {
            (Some(_), _) if !self.change.is_spent() => self.record(Event::PartRestored { operator }),
            (None, None) => {}
            _ => self.record(Event::Restored { operator }),
        }
    }

    fn after_stage(&mut self, stage: Stage, options: &Options, node: &NodeName, seen: &mut Observation) {
        let (step, goes_out) = (stage.step(), matches!(stage, Stage::Do(_)));
        let mut milestones = Vec::from_iter(match goes_out {
            true => options.pause_config.then_some(Milestone::PausingConfig),
            false => {
                (self.change.members[node].config_paused == Some(step)).then_some(Milestone::ConfigResumed)
            }
        });
        match (self.change.step(step).step.kind, &mut *seen) {
            (StepKind::Shutdown, _) if goes_out => {
                let before =
                    std::mem::replace(seen, Observation::Stopped("an earlier step shuts it down".into()));
                self.stopped.entry(node.clone()).or_insert(before);
                let (frontends, serving, parked) = Default::default();
                let leaving = Milestone::Leaving { in_use: false, by_hook: true, frontends, serving, parked };
                milestones.extend([leaving, Milestone::Stopped]);
            }
            (StepKind::Shutdown, _) => {
                *seen = self.stopped.remove(node).unwrap_or(seen.clone());
                milestones.push(Milestone::InRotation);
            }
            (StepKind::Entry, Observation::Up(snapshot)) => {
                let entries = entries::intents(&self.change, stage, node, snapshot);
                let ids = Vec::from_iter(entries.iter().map(|it| it.row.clone()));
                for tables in
                    std::sync::Arc::make_mut(snapshot).tables.iter_mut().map(std::sync::Arc::make_mut)
                {
                    for intent in &entries {
                        tables.found.entry(intent.row.clone()).or_default().values = intent.to.clone();
                    }
                }
                let (worker, load) = (snapshot.worker, BTreeMap::new());
                self.record(Event::EntryIntent { stage, node: node.clone(), worker, entries, load });
                ids.into_iter()
                    .for_each(|entry| self.record(Event::EntrySettled { node: node.clone(), entry }));
            }
            (_, Observation::Up(snapshot)) => {
                let proposal = Proposal::of(&self.change, stage, node, snapshot);
                let loads = capacity::after_move(&proposal, snapshot, None);
                let holds = &self.change.members[node].holds;
                let rows = intents::with_agents(proposal.intents, stage, holds, snapshot);
                let snapshot = std::sync::Arc::make_mut(snapshot);
                carry_out(&rows, snapshot);
                for (id, rate, sessions) in loads {
                    let carry =
                        |row: &mut Row| (row.measured_rate, row.sessions) = (Some(rate), sessions as u64);
                    snapshot.rows.entry(id).and_modify(carry);
                }
                let holds = rows.iter().map(|it| HoldId::new(&it.row, it.field())).collect();
                let (node, worker, load) = (node.clone(), snapshot.worker, BTreeMap::new());
                self.record(Event::Intent { stage, node: node.clone(), worker, rows, load });
                self.record(Event::Settled { node, holds });
            }
            _ => {}
        }
        for milestone in milestones {
            self.record(Event::Milestone { step, node: node.clone(), milestone });
        }
    }
}

fn carry_out(intents: &[Intent], snapshot: &mut Snapshot) {
    for intent in intents {
        let Some(row) = snapshot.rows.get_mut(&intent.row) else { continue };
        match intent.to {
            Value::State(state) => {
                // A server in MAINT reads as down, however well it is.
                if row.bits.own() == Admin::Maint && !intent.before.failing {
                    row.health = Health::Up;
                }
                row.bits = row.bits.with(state, row.bits.inherited());
            }
            Value::Agent(agent) => row.agent = agent,
            weight => row.weight = weight.weight(row.configured_weight).unwrap_or(row.weight),
        }
    }
    let trackers = snapshot.rows.iter().filter(|(_, row)| row.tracks.is_some());
    let inherited =
        |id| snapshot.chain(id).skip(1).map(|(_, row)| row.bits.own()).max().unwrap_or(Admin::Ready);
    for (id, state) in Vec::from_iter(trackers.map(|(id, _)| (id.clone(), inherited(id)))) {
        snapshot.rows.entry(id).and_modify(|row| row.bits = row.bits.with(row.bits.own(), state));
    }
}
