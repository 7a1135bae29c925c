//! Everything before the first write: reach and read every node, look for other claims, and plan.

mod checks;
mod opening;

use std::collections::{BTreeMap, BTreeSet};

pub use checks::every_word_matches;
pub(super) use checks::{no_conflict, obstacle};

use super::{Context, Refusal, elsewhere, evidence};
use crate::{
    change::Change,
    decide::verdict::Scope,
    journal::StoreError,
    model::{
        ChangeId, Event, HolderRole, NodeFilter, NodeName, Observation, Options, Part, Period, Record, Roll,
        RowFilter, RowId, Stage, StepKind, StepNo, Weight, text,
    },
    plan::{self, Inputs, Plan},
};

pub struct StepRequest {
    pub kind: StepKind,
    pub select: NodeFilter,
    /// Each pattern or group as typed, with what it stands for.
    pub words: Vec<(String, RowFilter)>,
    pub reason: String,
    pub expires: Option<Period>,
    pub weight: Option<Weight>,
    pub spared: BTreeMap<NodeName, BTreeSet<RowId>>,
    /// The roll that begins with this step.
    pub roll: Option<Box<Roll>>,
}

impl StepRequest {
    pub fn new(kind: StepKind, select: NodeFilter, words: Vec<(String, RowFilter)>, reason: String) -> Self {
        Self { kind, select, words, reason, expires: None, weight: None, spared: BTreeMap::new(), roll: None }
    }
}

pub enum Request {
    Step(Box<StepRequest>),
    Resume,
    Restore {
        reason: String,
        part: Option<Part>,
    },
    /// The steps that a restore has unwound, again; on these nodes only, if any are named.
    Reapply {
        nodes: BTreeSet<NodeName>,
    },
}

pub struct Prepared {
    pub plan: Plan,
    pub was_watched: bool,
    /// The change as it will be once `opening` is recorded.
    pub(super) change: Change,
    pub(super) revision: usize,
    pub(super) opening: Vec<Event>,
    pub(super) observations: BTreeMap<NodeName, Observation>,
    /// The nodes to reconcile while the run lasts.
    pub(super) nodes: Vec<NodeName>,
    /// The step whose rows alone are moved.
    pub(super) only: Option<StepNo>,
    pub(super) adds_steps: bool,
    pub(super) scope: Scope,
}

/// The stages that a run with this scope has yet to carry out.
pub(super) fn stages_left(change: &Change, scope: &Scope) -> Vec<Stage> {
    plan::stages(change)
        .into_iter()
        .filter(|stage| !matches!(stage, Stage::Do(step) if !scope.has(*step)))
        .collect()
}

/// The options of a stage that the command line did not name: its own, at the pace of `run` and
/// behind its gates too.
pub(super) fn options_beside(change: &Change, stage: Stage, run: Option<&Options>) -> Options {
    let own =
        change.restore_options().cloned().unwrap_or_else(|| change.step(stage.step()).step.options.clone());
    let Some(run) = run else { return own };
    let both = |own: &[String], added: &[String]| {
        own.iter().chain(added.iter().filter(|it| !own.contains(it))).cloned().collect()
    };
    let gated = !run.gates.is_empty() || !run.gate_queries.is_empty();
    Options {
        wave: run.wave.clone(),
        interval: run.interval,
        rate: run.rate,
        gates: both(&own.gates, &run.gates),
        gate_queries: both(&own.gate_queries, &run.gate_queries),
        gate_timeout: if gated { run.gate_timeout } else { own.gate_timeout },
        ..own
    }
}

/// `flags` lays the command line over the options that a step or restore was started with.
pub async fn prepare(
    cx: &Context,
    id: &ChangeId,
    request: Request,
    flags: &dyn Fn(Options) -> Options,
) -> Result<Prepared, Refusal> {
    let inventory = cx.inventory();
    let known = match request {
        Request::Step(_) => cx.lookup(id).await?,
        Request::Resume | Request::Restore { .. } | Request::Reapply { .. } => Some(cx.find(id).await?),
    };
    let holder = known.as_ref().and_then(|known| known.listing.holder.clone());
    let mut change = match known {
        Some(known) => Change::clone(&*known.change?),
        None => Change::new(id.clone(), inventory.name.clone()),
    };
    if let Some(holder) = holder
        .clone()
        .filter(|holder| holder.doing == HolderRole::Rollout && cx.takes_over.get() != Some(holder.since))
    {
        return Err(Refusal::busy(&change, StoreError::Busy(holder)));
    }
    let revision = change.revision;
    let new_step = matches!(request, Request::Step(_)).then_some(change.next_step());
    let mut opening = opening::first_records(cx, &change, &request, flags)?;
    let adds_steps = matches!(opening.last(), Some(Event::Step { .. }));
    let scope = match opening.first() {
        _ if new_step.is_some() => Scope::of_next_step(&change),
        Some(Event::Restore { part: Some(_), .. }) => Scope::of_a_part(&change),
        _ => Scope::of_the_rest(&change),
    };
    let fold = |change: &mut Change, events: &[Event]| {
        events.iter().for_each(|event| change.apply(&Record { at: cx.clock.now(), event: event.clone() }))
    };
    fold(&mut change, &opening);
    let news = cx.news(&change, &scope, true);
    fold(&mut change, &news);
    opening.extend(news);
    let departed = cx.stop.run_until_cancelled(cx.departures(&change)).await.ok_or(Refusal::Interrupted)?;
    let departed = Vec::from_iter(departed.into_iter().map(|node| Event::Departed { node }));
    fold(&mut change, &departed);
    opening.extend(departed);

    let only = new_step.filter(|_| id.is_adhoc() && holder.is_none());
    let options_of = |stage: Stage| match new_step {
        Some(step) => options_beside(&change, stage, Some(&change.step(step).step.options)),
        None if adds_steps || change.restore_options().is_some() => options_beside(&change, stage, None),
        None => flags(options_beside(&change, stage, None)),
    };
    let stages: Vec<_> =
        stages_left(&change, &scope).into_iter().map(|stage| (stage, options_of(stage))).collect();
    let selected: BTreeMap<_, _> = stages
        .iter()
        .flat_map(|(stage, _)| plan::nodes_of(&change, *stage))
        .map(|node| (&node.name, node))
        .collect();
    let kept = change.members.iter().filter(|(name, member)| {
        selected.contains_key(name)
            || change.load_before.contains_key(name)
            || (only.is_none() && (member.holds() || member.doubt.is_some() || member.has_left_rows()))
    });
    let nodes: Vec<_> = kept.map(|(_, member)| member.node.clone()).collect();
    checks::possible(&inventory, &change, &stages, &nodes)?;

    let others = cx.catalog.others(&cx.key(id)).await?;
    let unreadable =
        Vec::from_iter(others.unreadable.iter().map(|error| format!("{error}; its claims are not checked")));
    let others = if adds_steps { others.all()? } else { others.open };
    let shutdowns = stages.iter().filter(|(stage, _)| plan::is_shutdown(&change, *stage));
    let surveyed =
        cx.with_peers(nodes.clone(), shutdowns.flat_map(|(stage, _)| plan::nodes_of(&change, *stage)));
    cx.sink.progress(None, format!("reading {}", text::count(surveyed.len(), "node")));
    let read_pins = cx
        .fleet
        .each(selected.values().copied(), |remote| async move { remote.pins(&remote.node.state_file).await });
    let survey = futures::future::join(cx.fleet.survey(&surveyed), read_pins);
    let survey = elsewhere::look(
        cx,
        &change,
        stages.iter().filter(|_| adds_steps).map(|(stage, _)| stage.step()).collect(),
        survey,
    );
    let ((observations, pins), elsewhere) =
        cx.stop.run_until_cancelled(survey).await.ok_or(Refusal::Interrupted)?;

    no_conflict(&others, &change, stages.iter().map(|(stage, _)| *stage), &observations)?;
    let mut unreachable = BTreeMap::new();
    for (name, pins) in pins {
        let pins = pins.map(|pins| evidence::unaccounted(pins, &name, &others));
        unreachable
            .extend(obstacle(&change, &stages, &name, &observations[&name], pins).map(|why| (name, why)));
    }
    let budget = stages.iter().map(|(_, options)| options.max_failures).min().unwrap_or(0);
    if unreachable.len() > budget || (!unreachable.is_empty() && unreachable.len() == selected.len()) {
        let advice =
            "Nothing was changed. `hafleet doctor` looks closer; --max-failures N goes on without N nodes.";
        return Err(Refusal::Preflight { nodes: unreachable, advice });
    }
    if let Request::Step(request) = &request {
        every_word_matches(&request.words, selected.keys().map(|name| &observations[*name]))?;
    }
    let inputs = Inputs {
        site: inventory.site(),
        change: &change,
        others: &others,
        observations: &observations,
        unreachable,
        holds_everything: only.is_none(),
    };
    let mut plan = Plan::new(inputs, stages);
    plan.warnings.splice(..0, elsewhere.into_iter().chain(unreadable));
    let nodes = nodes.into_iter().map(|node| node.name).collect();
    Ok(Prepared {
        plan,
        was_watched: holder.is_some_and(|it| it.doing == HolderRole::Watch),
        change,
        revision,
        opening,
        observations,
        nodes,
        only,
        adds_steps,
        scope,
    })
}
