//! A move as records and stages, before any node has been read.

use std::collections::BTreeMap;

use crate::{
    change::Change,
    change::JobProgress,
    decide::{entries, intents, verdict::Scope},
    engine::Context,
    model::{
        Ask, Event, Footprint, Instruction, Node, NodeName, Observation, Options, Record, Release, RollKind,
        Stage, Step, StepKind, StepNo, Target, Words,
    },
    plan,
};

pub struct Draft {
    /// The change as it will be once `opening` is recorded.
    pub change: Change,
    /// The change's revision before that.
    pub revision: usize,
    pub opening: Vec<Event>,
    pub scope: Scope,
    pub stages: Vec<(Stage, Options)>,
    /// The options that the command line gives steps which may yet find a new node.
    pub given: Vec<(StepNo, Options)>,
    /// The first of the steps whose rows alone are moved.
    pub only: Option<StepNo>,
    pub adds_steps: bool,
    /// Whether the operator's gates run before each wave.
    pub gates_waves: bool,
    /// Those that have yet to be found on some node, since not all were waited for.
    pub words: Words,
}

/// The stages that a run with this scope has yet to carry out.
pub fn stages_left(change: &Change, scope: &Scope) -> Vec<Stage> {
    plan::stages(change)
        .into_iter()
        .filter(|stage| !matches!(stage, Stage::Do(step) if !scope.has(*step)))
        .collect()
}

/// The options of a stage that the command line did not name: its own, at the pace of `run` and
/// behind its gates too.
pub fn options_beside(change: &Change, stage: Stage, run: Option<&Options>) -> Options {
    let own =
        change.restore_options().cloned().unwrap_or_else(|| change.step(stage.step()).step.options.clone());
    let Some(run) = run else { return own };
    let Options { gates, gate_queries, .. } = run.clone().behind_the_gates_of(&own);
    Options {
        wave: run.wave.clone(),
        interval: run.interval,
        rate: run.rate,
        gates,
        gate_queries,
        gate_timeout: if run.has_gates() { run.gate_timeout } else { own.gate_timeout },
        ..own
    }
}

/// A step keeps the nodes of earlier ones, whatever the inventory lists by now. In adhoc, only a `ready` does.
fn step(cx: &Context, change: &Change, ask: &Ask, number: StepNo) -> Event {
    let goes_on = ask.repeats.is_some()
        || (!change.id.is_adhoc() && change.closed.is_none())
        || change.job.as_ref().is_some_and(|job| job.position > 0);
    let (inventory, is_new) = (cx.inventory(), ask.repeats.is_none() && change.job.is_none());
    let kept = change.members.iter().filter(|(_, it)| goes_on || (ask.kind == StepKind::Ready && it.holds()));
    let members = kept
        .map(|(name, member)| inventory.nodes.get(name).filter(|_| is_new).unwrap_or(&member.node))
        .filter(|node| ask.select.matches(node));
    let listed = if ask.repeats.is_some() { Vec::new() } else { inventory.select(&ask.select) };
    let mut ask = ask.clone();
    ask.except_nodes.extend(change.job.iter().flat_map(|job| job.released.clone()));
    let nodes = BTreeMap::from_iter(members.cloned().chain(listed).map(|node| (node.name.clone(), node)));
    let nodes = nodes.into_values().filter(|node| !ask.except_nodes.contains(&node.name)).collect();
    Event::Step { step: Step { number, operator: cx.operator.clone(), nodes, ask }.into() }
}

impl Draft {
    pub fn new_steps(&self) -> impl Iterator<Item = &Step> {
        self.opening.iter().filter_map(|event| match event {
            Event::Step { step } => Some(&**step),
            _ => None,
        })
    }

    /// `opening` is recorded before the move's own records. A change that `is_watched` is enforced whole.
    pub fn new(
        cx: &Context,
        change: Change,
        opening: Vec<Event>,
        a_move: &Instruction,
        is_watched: bool,
    ) -> Self {
        let (revision, scope) = (change.revision, Scope::whole());
        let mut draft = Self {
            change,
            revision,
            opening: Vec::new(),
            scope,
            stages: Vec::new(),
            given: if let Instruction::Finish { options } = a_move { options.clone() } else { Vec::new() },
            only: None,
            adds_steps: false,
            gates_waves: true,
            words: Vec::new(),
        };
        draft.record(cx, opening);
        let change = &draft.change;
        let (scope, records) = match a_move {
            Instruction::Hold { asks } => {
                let is_new = asks.iter().all(|ask| ask.repeats.is_none());
                draft.only =
                    Some(change.next_step()).filter(|_| is_new && change.id.is_adhoc() && !is_watched);
                draft.adds_steps = true;
                let steps = asks
                    .iter()
                    .zip(change.next_step().0..)
                    .map(|(ask, number)| step(cx, change, ask, StepNo(number)));
                (Scope::of_next_steps(change, asks.len()), steps.collect())
            }
            Instruction::LetGo { part, reason, options, gates_waves } => {
                draft.gates_waves = *gates_waves;
                let (operator, reason, options) =
                    (cx.operator.clone(), reason.clone(), Options::clone(options));
                let scope =
                    if part.is_some() { Scope::of_a_part(change) } else { Scope::of_the_rest(change) };
                (scope, vec![Event::Restore { operator, reason, options, part: part.clone() }])
            }
            _ => (Scope::of_the_rest(change), Vec::new()),
        };
        draft.scope = scope;
        draft.record(cx, records);
        draft.record(cx, cx.news(&draft.change, &draft.scope, true));
        draft.find_stages(a_move);
        draft
    }

    /// Leaves out pods that have ended.
    pub async fn without_departed(mut self, cx: &Context, a_move: &Instruction) -> Self {
        let departed = cx.departures(&self.change).await;
        self.record(cx, departed.into_iter().map(|node| Event::Departed { node }).collect());
        self.find_stages(a_move);
        self
    }

    fn record(&mut self, cx: &Context, events: Vec<Event>) {
        for event in events {
            self.change.apply(&Record { at: cx.clock.now(), event: event.clone() });
            self.opening.push(event);
        }
    }

    fn find_stages(&mut self, a_move: &Instruction) {
        let options_of = |stage: Stage| match a_move {
            Instruction::Hold { asks } => options_beside(
                &self.change,
                stage,
                asks.last().filter(|ask| ask.repeats.is_none()).map(|ask| &ask.options),
            ),
            Instruction::Finish { options } => {
                let given = options.iter().find(|(step, _)| *step == stage.step());
                given.map_or_else(|| options_beside(&self.change, stage, None), |(_, given)| given.clone())
            }
            _ => options_beside(&self.change, stage, None),
        };
        self.stages = stages_left(&self.change, &self.scope)
            .into_iter()
            .map(|stage| (stage, options_of(stage)))
            .collect();
    }

    pub fn is_an_evacuation(&self) -> bool {
        !self.stages.is_empty() && self.stages.iter().all(|(stage, _)| self.change.evacuates(*stage))
    }

    /// The nodes on which a stage has work.
    pub fn selected(&self) -> BTreeMap<&NodeName, &Node> {
        self.stages
            .iter()
            .flat_map(|(stage, _)| plan::nodes_of(&self.change, *stage))
            .map(|node| (&node.name, node))
            .collect()
    }

    /// The nodes to reconcile while the move lasts.
    pub fn nodes(&self) -> Vec<Node> {
        let selected = self.selected();
        let kept = self.change.members.iter().filter(|(name, member)| {
            selected.contains_key(name)
                || self.change.load_before.contains_key(name)
                || self.is_gated(name)
                || (self.only.is_none()
                    && (member.holds() || member.doubt.is_some() || member.has_left_rows()))
        });
        kept.map(|(_, member)| member.node.clone()).collect()
    }

    /// Whether a roll's batch returns on the node. A resumed one may have nothing left to write, and still has its gate.
    fn is_gated(&self, node: &NodeName) -> bool {
        let batch = self.change.restore_options().and(self.change.roll()).and_then(JobProgress::batch);
        batch.is_some_and(|it| {
            it.kind == RollKind::Machines || it.targets.contains(&Target::Node { node: node.clone() })
        })
    }

    /// The nodes that an earlier run has given their command, whose gate goes by their peers.
    pub fn rolled_before(&self) -> impl Iterator<Item = &Node> {
        let has_had_it = |node: &&Node| {
            let target = Target::Node { node: node.name.clone() };
            self.change
                .roll()
                .and(self.change.rolled.as_ref())
                .is_some_and(|it| it.release_of(&target) != Release::Old)
        };
        self.change.members.values().map(|member| &member.node).filter(has_had_it)
    }

    pub fn note_touches(&self, seen: &BTreeMap<NodeName, Observation>, touches: &mut Footprint) {
        let change = &self.change;
        for (stage, _) in &self.stages {
            for node in plan::nodes_of(change, *stage) {
                let snapshot = seen.get(&node.name).and_then(Observation::snapshot);
                let rows =
                    snapshot.map(|it| intents::intents(change, *stage, &node.name, it)).unwrap_or_default();
                let entries =
                    snapshot.map(|it| entries::intents(change, *stage, &node.name, it)).unwrap_or_default();
                entries.iter().for_each(|it| touches.add_entry(&node.name, &it.row));
                if !rows.is_empty()
                    || !entries.is_empty()
                    || snapshot.is_none()
                    || change.step(stage.step()).step.kind == StepKind::Shutdown
                {
                    touches.add_node(node);
                }
                let found = rows.iter().filter_map(|it| snapshot?.rows.get_key_value(&it.row));
                found.for_each(|(id, row)| touches.add_row(&node.name, id, row));
            }
        }
    }

    /// The nodes that its shutdowns take out.
    pub fn leaving(&self) -> impl Iterator<Item = &Node> {
        let shutdowns = self.stages.iter().filter(|(stage, _)| plan::is_shutdown(&self.change, *stage));
        shutdowns.flat_map(|(stage, _)| plan::nodes_of(&self.change, *stage))
    }
}
