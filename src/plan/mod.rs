//! Turns steps into waves, with their guards and the traffic that they move. No I/O and no clock.

pub mod announced;
pub mod capacity;
mod entries;
pub mod guards;
mod proposal;
mod ramps;
pub mod roll;
pub mod runbook;
pub mod suppose;
mod traffic;
mod warnings;
mod waves;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use capacity::{Burdens, RateShift};
use guards::{Finding, Findings};
use serde::Serialize;

use crate::model::Config;
use crate::model::ServerName;
use crate::{
    change::{
        Change,
        claims::{Against, Clashes, Conflict},
    },
    decide::{intents, shares::Shifting, sharing::Sharing},
    model::{
        Admin, Capacity, ChangeId, FleetName, Guards, HoldId, Hooks, Node, NodeName, Observation, Options,
        Period, RowId, Stage, StepKind, StepNo, TrafficShare,
    },
};

pub use entries::EntryMove;
pub use proposal::Proposal;
pub use ramps::RampShift;
pub use waves::Wave;

#[derive(Debug, Clone, Serialize)]
pub struct RowMove {
    pub row: RowId,
    pub from: Admin,
    pub to: Admin,
    pub nodes: Vec<NodeName>,
}

#[derive(Debug, Clone, Serialize)]
pub struct WeightMove {
    pub row: RowId,
    pub from: u32,
    pub to: u32,
    pub nodes: Vec<NodeName>,
}

#[derive(Debug, Clone, Serialize)]
pub struct StagePlan {
    pub stage: Stage,
    pub title: String,
    pub options: Options,
    /// Nodes that need no change. They are recorded and verified, with no wave and no pause.
    pub idle: Vec<NodeName>,
    pub waves: Vec<Wave>,
    pub moves: Vec<RowMove>,
    pub weights: Vec<WeightMove>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub entries: Vec<EntryMove>,
    /// For a shift: the shares that the weights really give, with their backends.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub shares: BTreeMap<TrafficShare, BTreeSet<crate::model::ProxyName>>,
}

#[derive(Debug, Clone, Serialize)]
pub struct TrafficShift {
    pub backend: crate::model::ProxyName,
    pub before: String,
    pub after: String,
    /// Several backups take over, and the config cannot be read to tell whether all do or the first.
    pub uncertain: bool,
    pub nodes: Vec<NodeName>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Plan {
    pub fleet: FleetName,
    pub change: ChangeId,
    /// The nodes that have something selected; their number confirms the plan.
    pub nodes: BTreeSet<NodeName>,
    pub stages: Vec<StagePlan>,
    pub traffic: Vec<TrafficShift>,
    pub ramps: Vec<RampShift>,
    /// For a shutdown, what the remaining nodes take on.
    pub load: Vec<String>,
    pub rates: Vec<RateShift>,
    pub unreachable: BTreeMap<NodeName, String>,
    pub refusals: Vec<Finding>,
    pub overrides: Vec<Finding>,
    pub warnings: Vec<String>,
    /// The pauses and the rate limit; waits for sessions, checks and gates come on top.
    pub expected: Period,
}

/// What a plan needs of the inventory.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub nodes: &'a BTreeMap<NodeName, Node>,
    pub guards: &'a Guards,
    pub capacity: &'a Capacity,
    pub hooks: &'a Hooks,
}

pub struct Inputs<'a> {
    pub site: Site<'a>,
    /// With the step or restore already applied.
    pub change: &'a Change,
    pub others: &'a [Arc<Change>],
    pub observations: &'a BTreeMap<NodeName, Observation>,
    /// Those that have been read. One may stand for all the nodes of its role and zone.
    pub configs: &'a BTreeMap<NodeName, Arc<Config>>,
    pub unreachable: BTreeMap<NodeName, String>,
    /// Whether the run also keeps the holds of earlier steps in place.
    pub holds_everything: bool,
}

/// The stages that are still to be done, in order.
pub fn stages(change: &Change) -> Vec<Stage> {
    if change.restore_options().is_none() {
        return change
            .live_steps()
            .filter(|it| !it.pending.is_empty())
            .map(|it| Stage::Do(it.step.number))
            .collect();
    }
    let owed: BTreeSet<_> = change.members.values().flat_map(|member| change.owed_now(member)).collect();
    // A node has to be running before a later step's rows can be restored on it.
    let place = |step: &StepNo| {
        let down = change
            .members
            .values()
            .filter(|member| member.outage.as_ref().is_some_and(|outage| outage.step == *step));
        down.flat_map(|member| change.owed_now(member)).max().map_or((*step, false), |latest| (latest, true))
    };
    let mut owed = Vec::from_iter(owed);
    owed.sort_by_cached_key(place);
    owed.into_iter().rev().map(Stage::Undo).collect()
}

pub fn is_shutdown(change: &Change, stage: Stage) -> bool {
    matches!(stage, Stage::Do(step) if change.step(step).step.kind == StepKind::Shutdown)
}

/// The nodes on which a stage has work left.
pub fn nodes_of(change: &Change, stage: Stage) -> Vec<&Node> {
    let members = change.members.values().filter(|member| match stage {
        Stage::Do(step) => change.step(step).pending.contains(&member.node.name),
        Stage::Undo(step) => change.owed_now(member).contains(&step),
    });
    members.map(|member| &member.node).collect()
}

impl Plan {
    /// Fails if another open change has a row or a node that the stages would touch.
    pub fn new(inputs: Inputs, stages: Vec<(Stage, Options)>) -> Result<Self, Box<Conflict>> {
        let mut plan = Self {
            fleet: inputs.change.fleet.clone(),
            change: inputs.change.id.clone(),
            nodes: BTreeSet::new(),
            stages: Vec::new(),
            traffic: Vec::new(),
            ramps: Vec::new(),
            load: Vec::new(),
            rates: Vec::new(),
            unreachable: inputs.unreachable.clone(),
            refusals: Vec::new(),
            overrides: Vec::new(),
            warnings: warnings::of(&inputs, &stages),
            expected: Period::secs(0),
        };
        let (mut so_far, mut clashes) = (BTreeMap::new(), Clashes::default());
        for (stage, options) in stages {
            plan.add_stage(&inputs, stage, options, &mut so_far, &mut clashes);
        }
        clashes.into_result()?;
        let mut shifts = BTreeMap::<_, Vec<_>>::new();
        if let Some(ramp) = plan.stages.iter().find_map(|stage| stage.options.ramp.as_ref()) {
            let (ramps, warnings) = ramps::of(ramp, inputs.change, so_far.values());
            plan.ramps = ramps;
            plan.warnings.extend(warnings);
        }
        for (node, proposal) in &so_far {
            for traffic::Shift { backend, before, after, .. } in
                traffic::shifts(proposal.snapshot, &proposal.overlay())
            {
                let config = inputs.configs.get(*node).and_then(|it| it.backend(backend));
                // The clients stay where they are for as long as that server takes them.
                let keeps_its_clients = |(server, _): &(ServerName, f64)| {
                    let id = RowId { backend: backend.clone(), server: server.clone() };
                    proposal.states().all(|it| it.row != id || it.to.admin() != Admin::Maint)
                };
                if config.is_some_and(|it| it.all_stick)
                    && !before.shares.is_empty()
                    && before.shares.iter().all(keeps_its_clients)
                {
                    continue;
                }
                let all_backups = config.map(|it| it.all_backups);
                let uncertain = all_backups.is_none() && after.backups && after.shares.len() > 1;
                let (before, after) = (before.shown(all_backups), after.shown(all_backups));
                if before != after {
                    shifts.entry((backend, before, after, uncertain)).or_default().push((*node).clone());
                }
            }
        }
        for ((backend, before, after, uncertain), nodes) in shifts {
            plan.traffic.push(TrafficShift { backend: backend.clone(), before, after, uncertain, nodes });
        }
        plan.check_capacity(&inputs, so_far.values());
        plan.expected = Period(expected(&plan.stages));
        Ok(plan)
    }

    /// Nothing that brings servers or nodes back is refused for the load.
    fn check_capacity<'a>(&mut self, inputs: &Inputs, proposals: impl Iterator<Item = &'a Proposal<'a>>) {
        let Inputs { site, change, others, observations, configs, .. } = *inputs;
        let seen = || observations.iter().filter_map(|(name, it)| Some((name, &**it.snapshot()?)));
        if !seen().any(|(_, it)| capacity::carries_anything(it)) {
            return;
        }
        let mut burdens = Burdens::of(site, seen());
        for proposal @ Proposal { node, snapshot, .. } in proposals {
            let config = configs.get(*node).map(AsRef::as_ref);
            burdens.move_rows(proposal, &announced::project(snapshot, node, others), config);
        }
        let shutdowns =
            self.stages.iter().filter(|it| is_shutdown(change, it.stage) && !it.options.in_rotation);
        for role in
            BTreeSet::from_iter(shutdowns.flat_map(|it| nodes_of(change, it.stage)).map(|it| &it.role))
        {
            let serves = |name: &&NodeName| {
                let snapshot = observations.get(*name).and_then(Observation::snapshot);
                snapshot.is_some_and(|it| it.frontends.values().any(|frontend| frontend.open))
            };
            let (leaving, staying): (Vec<_>, Vec<_>) = site
                .nodes
                .values()
                .filter(|it| it.role == *role)
                .map(|it| &it.name)
                .filter(serves)
                .partition(|name| {
                    change.claims_node(name) || others.iter().any(|other| other.claims_node(name))
                });
            burdens.move_nodes(&leaving.into_iter().collect(), &staying);
        }
        self.rates = burdens.rate_shifts();
        let takes_away = |it: &&StagePlan| {
            matches!(it.stage, Stage::Do(step) if change.step(step).step.kind != StepKind::Ready)
                && !it.options.at_once
        };
        if let Some(stage) = self.stages.iter().rfind(takes_away) {
            let (allowed, refused) = burdens.findings(&self.nodes).split(&stage.options.allow);
            self.overrides.extend(allowed);
            self.refusals.extend(refused);
        }
    }

    pub fn wave_count(&self) -> usize {
        self.stages.iter().map(|stage| stage.waves.len()).sum()
    }

    fn add_stage<'a>(
        &mut self,
        inputs: &Inputs<'a>,
        stage: Stage,
        options: Options,
        so_far: &mut BTreeMap<&'a NodeName, Proposal<'a>>,
        clashes: &mut Clashes,
    ) {
        let change = inputs.change;
        let step = &change.step(stage.step()).step;
        let (mut nodes, evacuates) = (nodes_of(change, stage), change.evacuates(stage));
        let has_rows = |node: &&Node| {
            step.kind != StepKind::Shutdown
                && inputs.observations.get(&node.name).and_then(Observation::snapshot).is_some()
        };
        nodes
            .iter()
            .filter(|node| !has_rows(node) && !evacuates)
            .for_each(|node| clashes.check_node(&node.name, inputs.others));
        nodes.retain(|node| !inputs.unreachable.contains_key(&node.name));
        let mut findings = Findings::default();
        let (mut moves, mut weights) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
        let mut entries = entries::EntryMoves::default();
        let mut shares = BTreeMap::<_, BTreeSet<_>>::new();
        let (mut busy, mut unselected) = (BTreeSet::new(), BTreeSet::new());
        for node in &nodes {
            let snapshot = inputs.observations.get(&node.name).and_then(Observation::snapshot);
            let Some(snapshot) = snapshot.filter(|_| step.kind != StepKind::Shutdown) else {
                // One that is to stay stopped needs no wave.
                let stays_down = stage == Stage::Do(step.number)
                    && snapshot.is_none()
                    && change.members[&node.name].is_stopped();
                busy.extend((!stays_down).then_some(&node.name));
                continue;
            };
            if step.kind == StepKind::Entry {
                let (is_selected, moves) = entries.add(inputs, stage, (&node.name, snapshot), clashes);
                unselected.extend((!is_selected).then_some(&node.name));
                busy.extend(moves.then_some(&node.name));
                continue;
            }
            let mut proposal = Proposal::of(change, stage, &node.name, snapshot);
            if change.is_restoring(&node.name) {
                let left = intents::changed_by_others(&change.members[&node.name], snapshot, inputs.others);
                proposal.intents.retain(|intent| {
                    !left.iter().any(|(id, _)| *id == HoldId::new(&intent.row, intent.field()))
                });
            }
            let sharing =
                Sharing { change, stage, node: &node.name, others: inputs.others, against: Against::Claims };
            proposal.intents = sharing.fit(proposal.intents, snapshot, clashes);
            let shifting =
                Shifting::of(change, step, &node.name, snapshot).filter(|_| stage == Stage::Do(step.number));
            for (backend, share) in shifting.and_then(|it| it.shares().ok()).unwrap_or_default() {
                shares.entry(share).or_default().insert(backend.clone());
            }
            let earlier = so_far.get(&node.name).into_iter().flat_map(Proposal::weights);
            let earlier = BTreeMap::from_iter(earlier.map(|(intent, _, to)| (&intent.row, to)));
            for (intent, row, to) in proposal.weights() {
                let from = earlier.get(&intent.row).copied().unwrap_or(row.weight);
                if from != to {
                    weights.entry((intent.row.clone(), from, to)).or_default().push(node.name.clone());
                    busy.insert(&node.name);
                }
            }
            if change.members[&node.name].is_ramping(step.number) {
                busy.insert(&node.name);
            } else if proposal.intents.is_empty() {
                unselected.insert(&node.name);
            } else if options.cut_sessions && options.wait.is_some() && stage == Stage::Do(step.number) {
                // Cutting hurts as a move does, whatever state the rows are in already.
                busy.insert(&node.name);
            }
            for intent in proposal.states() {
                let Some(now) = snapshot.rows.get(&intent.row).map(|row| row.bits.own()) else { continue };
                // A lapsed hold is repaired before the waves begin, and leaves from there.
                let (ours, to) = (intent.from.admin(), intent.to.admin());
                let from = if inputs.holds_everything && to < ours { now.max(ours) } else { now };
                if intents::moves_from(intent, from) {
                    moves.entry((intent.row.clone(), from, to)).or_default().push(node.name.clone());
                    busy.insert(&node.name);
                }
            }
            if let Some(earlier) = so_far.remove(&node.name) {
                proposal.intents.splice(..0, earlier.intents);
            }
            let repaired = (inputs.holds_everything && matches!(stage, Stage::Do(_)))
                .then(|| announced::repaired(snapshot, &change.members[&node.name].holds, &proposal.intents));
            let guarded = Proposal { snapshot: repaired.as_deref().unwrap_or(snapshot), ..proposal.clone() };
            findings.check(inputs.site.guards, &guarded, inputs.others);
            so_far.insert(&node.name, proposal);
        }
        if step.kind == StepKind::Shutdown && stage == Stage::Do(step.number) && !step.options.in_rotation {
            let changes: Vec<_> = inputs.others.iter().map(AsRef::as_ref).chain([change]).collect();
            self.load = findings.check_shutdown(inputs.site, &nodes, &changes, inputs.observations);
        }
        let (allowed, mut refused) = findings.split(&options.allow);
        if evacuates {
            let is_refused = |name| refused.iter().any(|it| it.nodes.contains(name));
            // Such a node fails by itself, and keeps no other back.
            if so_far.iter().any(|(name, it)| !it.intents.is_empty() && !is_refused(*name)) {
                self.warnings.extend(refused.drain(..).map(|it| format!("NOT evacuated: {it}")));
            }
            // Nodes with nothing to do would be seen to first.
            busy.extend(nodes.iter().map(|node| &node.name));
        }
        self.overrides.extend(allowed);
        self.refusals.extend(refused);
        self.nodes
            .extend(nodes.iter().map(|node| &node.name).filter(|name| !unselected.contains(name)).cloned());

        let progress = change.step(step.number);
        let in_step = |node: &&Node| {
            progress.pending.contains(&node.name)
                || progress.reached.contains(&node.name)
                || busy.contains(&node.name)
        };
        let all: Vec<_> = change
            .members
            .values()
            .map(|member| &member.node)
            .filter(in_step)
            .filter(|node| evacuates || !unselected.contains(&node.name))
            .collect();
        self.stages.push(StagePlan {
            stage,
            title: step.to_string(),
            idle: nodes.iter().map(|node| &node.name).filter(|name| !busy.contains(name)).cloned().collect(),
            waves: waves::cut(&all, |node| busy.contains(&node.name), &options.wave),
            moves: moves
                .into_iter()
                .map(|((row, from, to), nodes)| RowMove { row, from, to, nodes })
                .collect(),
            weights: weights
                .into_iter()
                .map(|((row, from, to), nodes)| WeightMove { row, from, to, nodes })
                .collect(),
            shares,
            entries: entries.finish(&mut self.warnings),
            options,
        });
    }
}

impl StagePlan {
    /// The waves that follow one another: all of them, or one zone's with `--parallel-zones`.
    pub fn lanes(&self) -> impl Iterator<Item = &[Wave]> {
        self.waves.chunk_by(|a, b| a.zone == b.zone || !self.options.parallel_zones)
    }
}

fn expected(stages: &[StagePlan]) -> Duration {
    let length = |stage: &StagePlan| {
        let Options { interval, rate, .. } = stage.options;
        let ramp = stage
            .options
            .ramp
            .as_ref()
            .map_or(Duration::ZERO, |ramp| ramp.interval.0 * ramp.shares.len() as u32);
        let wave =
            |wave: &Wave| interval.0 + ramp + Duration::from_secs(wave.nodes.len() as u64 - 1) / rate.get();
        stage.lanes().map(|lane| lane.iter().map(wave).sum::<Duration>()).max()
    };
    let last_pause =
        stages.iter().rfind(|stage| !stage.waves.is_empty()).map(|stage| stage.options.interval.0);
    // A shift's pause takes the place of the interval before it.
    let paused =
        stages.iter().filter_map(|it| Some(it.options.after?.0.saturating_sub(it.options.interval.0)));
    stages.iter().filter_map(length).chain(paused).sum::<Duration>() - last_pause.unwrap_or_default()
        + stages.last().and_then(|stage| stage.options.soak).map_or(Duration::ZERO, |soak| soak.0)
}
