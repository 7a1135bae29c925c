//! Everything before a move's first write: reach and read every node, look for other claims, and plan.

mod batches;
mod checks;
mod configs;
mod draft;
mod first_answers;
mod rates;
mod way_back;

pub use batches::{cut, cut_by};
pub use checks::every_word_matches;
pub(super) use checks::{obstacle, possible};
pub use configs::lost_by_restarts;
pub(super) use draft::{Draft, options_beside, stages_left};
pub(super) use way_back::lacks_a_relay;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use self::way_back::Found;
use super::{Context, Refusal, elsewhere, evidence, namesakes, tables};
use crate::{
    change::{Change, JobProgress, claims::Conflict},
    model::{ChangeId, Instruction, NodeName, Observation, RowId, text},
    node::NodeError,
    plan::{Inputs, Plan, guards::Objection},
    program::Program,
};
use crate::{
    decide::verdict::Problem,
    model::{Config, Event, Footprint, Node, Step, StepNo, range},
};

pub struct Prepared {
    pub plan: Plan,
    pub draft: Draft,
    pub observations: BTreeMap<NodeName, Observation>,
}

/// What has been read for one move, or for all the moves of a job or a runbook.
pub struct Survey {
    pub observations: BTreeMap<NodeName, Observation>,
    /// The pins on each selected node that no other open change accounts for.
    pins: BTreeMap<NodeName, Result<Vec<(ChangeId, RowId)>, String>>,
    configs: BTreeMap<NodeName, Arc<Config>>,
    odd_processes: BTreeMap<NodeName, Problem>,
    pub others: Vec<Arc<Change>>,
    warnings: Vec<String>,
}

/// What a survey is about.
pub struct ToRead<'a> {
    pub change: &'a Change,
    pub nodes: &'a [Node],
    /// Those that may be written to.
    pub selected: BTreeMap<&'a NodeName, &'a Node>,
    /// The new steps whose servers are also looked for on other nodes.
    pub steps: Vec<StepNo>,
    pub adds_steps: bool,
    /// Its plan will be shown.
    pub is_first: bool,
}

impl Survey {
    /// Before a program's first move, it also looks at nodes that the steps leave alone.
    async fn of(cx: &Context, first: &Draft, later: &[Draft], is_first: bool) -> Result<Self, Refusal> {
        let drafts = || [first].into_iter().chain(later);
        let mut nodes = Vec::new();
        for draft in drafts() {
            let own = draft.nodes();
            checks::possible(&cx.inventory(), &draft.change, &draft.stages, &own)?;
            nodes = cx.with_peers(
                [nodes, own].concat(),
                draft.leaving().chain(draft.rolled_before().filter(|_| is_first)),
            );
        }
        if first.is_an_evacuation() {
            return Self::of_first_answers(cx, first).await;
        }
        let (change, adds_steps) = (&first.change, first.adds_steps);
        let selected = drafts().flat_map(Draft::selected).collect();
        let steps = first.stages.iter().filter(|_| adds_steps && is_first).map(|(stage, _)| stage.step());
        Self::read(
            cx,
            ToRead { change, nodes: &nodes, selected, steps: steps.collect(), adds_steps, is_first },
        )
        .await
    }

    pub async fn read(cx: &Context, to_read: ToRead<'_>) -> Result<Self, Refusal> {
        let ToRead { change, nodes, selected, steps, adds_steps, is_first } = to_read;
        cx.fleet.watch_entries(change.entries());
        let is_routed = |step: &Step| step.shift.is_some() || step.entry.is_some();
        let routes = change.live_steps().any(|it| is_routed(&it.step) && !it.pending.is_empty());
        let others = cx.catalog.others(&cx.key(&change.id)).await?;
        let unreadable = Vec::from_iter(
            others.unreadable.iter().map(|error| format!("{error}; its claims are not checked")),
        );
        let others = if adds_steps { others.all()? } else { others.open };

        if is_first {
            cx.sink.progress(None, format!("reading {}", text::count(nodes.len(), "node")));
        }
        let read_pins = cx.fleet.each(selected.values().copied(), |remote| async move {
            remote.pins(&remote.node.state_file).await
        });
        let read = futures::future::join(cx.fleet.survey(nodes), read_pins);
        let ((mut observations, pins), elsewhere) = elsewhere::look(cx, change, steps, read).await;
        let unaccounted = |(name, pins): (NodeName, Result<_, NodeError>)| {
            let pins = pins
                .map(|pins| evidence::unaccounted(pins, &name, &others))
                .map_err(|error| error.to_string());
            (name, pins)
        };
        let pins: BTreeMap<_, _> = pins.into_iter().map(unaccounted).collect();
        let owners = pins.values().flatten().flatten().map(|(owner, _)| owner);
        let strangers = BTreeSet::from_iter(owners.filter(|owner| **owner != change.id));
        let of_strangers = (!strangers.is_empty()).then(|| {
            format!(
                "the nodes have pins of {}, which no journal here accounts for; another state folder may hold those rows",
                text::some_of(strangers, 3)
            )
        });
        let odd_processes = evidence::odd_processes(cx, selected.values().copied());
        let configs = if is_first {
            configs::samples(cx, routes, &selected, &observations).await
        } else {
            BTreeMap::new()
        };
        let has_limits = adds_steps && cx.inventory().capacity.has_limits();
        let of_rates = if has_limits { rates::measure(cx, &mut observations).await } else { Vec::new() };
        Ok(Self {
            observations,
            pins,
            configs,
            odd_processes,
            others,
            warnings: elsewhere.into_iter().chain(unreadable).chain(of_strangers).chain(of_rates).collect(),
        })
    }

    fn plan(&self, cx: &Context, draft: &Draft, others: &[Arc<Change>]) -> Result<Plan, Refusal> {
        let selected = draft.selected();
        let obstructed = |name: &&NodeName| {
            let why = obstacle(
                &draft.change,
                &draft.stages,
                name,
                self.observations.get(*name)?,
                self.pins[*name].clone(),
            )
            .or_else(|| {
                checks::steered_otherwise(
                    draft,
                    name,
                    self.observations[*name].snapshot()?,
                    self.configs.get(*name)?,
                )
            })
            .or_else(|| self.odd_processes.get(*name).map(Problem::to_string))?;
            Some(((*name).clone(), why))
        };
        let plan = draft.plan(
            cx,
            &self.observations,
            &self.configs,
            others,
            selected.keys().filter_map(obstructed).collect(),
        )?;
        let is_contradicted = |name: &NodeName| {
            self.observations[name]
                .snapshot()
                .is_some_and(|it| checks::shifts_against_its_holds(draft, name, it))
        };
        if plan.unreachable.keys().any(is_contradicted) {
            let advice = "Nothing was changed. This change keeps servers of that backend out: bring them back first, or select other nodes.";
            return Err(Refusal::Preflight { nodes: plan.unreachable, advice });
        }
        let budget = draft.stages.iter().map(|(_, options)| options.max_failures).min().unwrap_or(0);
        if plan.unreachable.len() > budget.min(selected.len().saturating_sub(1)) {
            let advice = "Nothing was changed. `hafleet doctor` looks closer; --max-failures N goes on without N nodes.";
            return Err(Refusal::Preflight { nodes: plan.unreachable, advice });
        }
        Ok(plan)
    }
}

impl Draft {
    pub fn plan(
        &self,
        cx: &Context,
        observations: &BTreeMap<NodeName, Observation>,
        configs: &BTreeMap<NodeName, Arc<Config>>,
        others: &[Arc<Change>],
        unreachable: BTreeMap<NodeName, String>,
    ) -> Result<Plan, Box<Conflict>> {
        let inventory = cx.inventory();
        let inputs = Inputs {
            site: inventory.site(),
            change: &self.change,
            others,
            observations,
            configs,
            unreachable,
            holds_everything: self.only.is_none(),
        };
        Plan::new(inputs, self.stages.clone())
    }
}

/// A program's first move, and every `Hold` that a new job has to come.
pub struct Drafts {
    pub first: Draft,
    later: Vec<Draft>,
}

impl Drafts {
    pub fn new(cx: &Context, change: Change, program: &Program, is_watched: bool) -> Self {
        let (a_move, rest) =
            (&program.instructions[program.start], &program.instructions[program.start + 1..]);
        let to_come = rest.iter().filter(|it| change.job.is_none() && matches!(it, Instruction::Hold { .. }));
        let later =
            Vec::from_iter(to_come.map(|it| Draft::new(cx, change.clone(), Vec::new(), it, is_watched)));
        Self { first: Draft::new(cx, change, program.opening.clone(), a_move, is_watched), later }
    }

    pub fn all(&self) -> impl Iterator<Item = &Draft> {
        [&self.first].into_iter().chain(&self.later)
    }

    /// The plan of the first. The guards speak for the later ones too.
    pub async fn plan(&self, cx: &Context, survey: &Survey, program: &Program) -> Result<Plan, Refusal> {
        let Self { first: draft, later } = self;
        let steps = Vec::from_iter(self.all().flat_map(Draft::new_steps));
        namesakes::check_steps(cx, &steps, &survey.others).await?;
        let mut plan = survey.plan(cx, draft, &survey.others)?;
        let selected = draft.selected();
        let seen = selected.keys().filter_map(|name| survey.observations.get(*name));
        // Where an evacuation can begin, a word that matches nothing is left to its verdict.
        if !draft.is_an_evacuation()
            || seen.clone().count() == selected.len()
            || plan.nodes.iter().all(|it| !survey.observations.contains_key(it))
        {
            every_word_matches(&program.words, seen)?;
        }
        checks::has_its_tables(draft, &survey.observations)?;

        let allowed = match &program.instructions[program.start] {
            // It has no stage if nothing is held.
            Instruction::LetGo { options, .. } => options.allow.clone(),
            _ => draft.stages.first().map(|(_, options)| options.allow.clone()).unwrap_or_default(),
        };
        let mut findings = program.findings.clone();
        if program.is_unapproved && cx.inventory().approvals.is_some() {
            findings.check_unapproved(&draft.change, &plan);
        }
        if let Some(planned) = &program.planned {
            let mut touches = Footprint::default();
            self.all().for_each(|draft| draft.note_touches(&survey.observations, &mut touches));
            findings.check_stale(planned, &touches, &plan);
        }
        let (overrides, refusals) = findings.split(&allowed);
        plan.overrides.extend(overrides);
        plan.refusals.splice(..0, refusals);
        let leaving = self
            .all()
            .flat_map(|it| it.leaving().filter(|node| it.change.members[&node.name].outage.is_none()));
        let mut leaving =
            Vec::from_iter(leaving.filter(|it| survey.observations[&it.name].snapshot().is_some()));
        leaving.sort_by_key(|it| &it.name);
        leaving.dedup_by_key(|it| &it.name);
        let ((mut lost, doubts), way_back) = futures::future::join(
            configs::lost_by_restarts(cx, leaving.clone(), &survey.observations),
            Box::pin(way_back::check(cx, self.all().collect(), survey)),
        )
        .await;
        for (found, nodes) in way_back {
            match found {
                Found::Refusal(guard, detail) => {
                    nodes.iter().for_each(|it| lost.add(guard, detail.clone(), it))
                }
                Found::Warning(warning) => plan.warnings.push(format!("{warning} ({})", range::fold(nodes))),
            }
        }
        for (file, nodes) in Box::pin(tables::lost_by_restarts(cx, &leaving, &mut lost)).await {
            let nodes = range::fold(nodes);
            plan.warnings.push(format!("{file} cannot be read, so entries that were set at run time cannot be told; a restart loses them ({nodes})"));
        }
        let (overrides, refusals) = lost.split(&allowed);
        plan.overrides.extend(overrides);
        plan.refusals.extend(refusals);
        plan.warnings.extend(doubts);
        // Another job will have moved on by then.
        let staying = Vec::from_iter(
            survey.others.iter().filter(|other| other.roll().is_none_or(JobProgress::has_failed)).cloned(),
        );
        for draft in later {
            let Plan { refusals, overrides, .. } = survey.plan(cx, draft, &staying)?;
            for (known, found) in [(&mut plan.refusals, refusals), (&mut plan.overrides, overrides)] {
                let new = Vec::from_iter(found.into_iter().filter(|it| !known.contains(it)));
                known.extend(new);
            }
        }
        Ok(plan)
    }
}

/// Plans a program's first move.
pub async fn first_move(
    cx: &Context,
    change: Change,
    program: &Program,
    is_watched: bool,
) -> Result<Prepared, Refusal> {
    let Drafts { first, later } = Drafts::new(cx, change, program, is_watched);
    let drafts =
        Drafts { first: first.without_departed(cx, &program.instructions[program.start]).await, later };
    let survey = Survey::of(cx, &drafts.first, &drafts.later, true).await?;
    let mut plan = drafts.plan(cx, &survey, program).await?;
    plan.warnings.splice(..0, survey.warnings);
    let words = program.words.iter().filter(|_| drafts.first.is_an_evacuation()).cloned().collect();
    Ok(Prepared { plan, draft: Draft { words, ..drafts.first }, observations: survey.observations })
}

/// Plans a move that follows from one that was confirmed, so a guard's objection is the end of it.
pub async fn next_move(
    cx: &Context,
    change: Change,
    opening: Vec<Event>,
    a_move: &Instruction,
) -> Result<Prepared, Refusal> {
    let draft = Draft::new(cx, change, opening, a_move, true).without_departed(cx, a_move).await;
    let survey = Survey::of(cx, &draft, &[], false).await?;
    let plan = survey.plan(cx, &draft, &survey.others)?;
    if !plan.refusals.is_empty() {
        return Err(Objection(plan.refusals).into());
    }
    Ok(Prepared { plan, draft, observations: survey.observations })
}
