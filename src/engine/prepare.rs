//! Everything before the first write: reach and read every node, look for other claims, and plan.

use std::{collections::BTreeMap, sync::Arc};

use super::{Context, Refusal};
use crate::{
    change::Change,
    decide::{intents, verdict},
    inventory::{SelectError, range},
    journal::StoreError,
    model::{
        ChangeId, Event, HolderRole, Hook, Intent, Node, NodeFilter, NodeName, Observation, Options, Period,
        Record, RowFilter, Stage, Step, StepKind, StepNo, text,
    },
    node::Failure,
    plan::{self, Inputs, Plan},
};

pub struct StepRequest {
    pub kind: StepKind,
    pub select: NodeFilter,
    /// Each pattern or group as typed, with what it stands for.
    pub words: Vec<(String, RowFilter)>,
    pub reason: String,
    pub expires: Option<Period>,
}

pub enum Request {
    Step(StepRequest),
    Resume,
    Restore { reason: String },
}

pub struct Prepared {
    pub plan: Plan,
    /// The change as it will be once `opening` is recorded.
    pub(super) change: Change,
    pub(super) revision: usize,
    pub(super) opening: Option<Event>,
    pub(super) observations: BTreeMap<NodeName, Observation>,
    /// The nodes to keep while the run lasts.
    pub(super) nodes: Vec<Node>,
    /// The step whose rows alone are moved, and the one by which alone the run is judged.
    pub(super) only: Option<StepNo>,
    pub(super) judged: Option<StepNo>,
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
        _ => Some(cx.find(id).await?),
    };
    let holder = known.as_ref().and_then(|known| known.listing.holder.clone());
    let mut change = match known {
        Some(known) => Change::clone(&*known.change?),
        None => Change::new(id.clone(), inventory.name.clone()),
    };
    if let Some(holder) = holder.clone().filter(|holder| holder.doing == HolderRole::Rollout) {
        return Err(busy(&change, StoreError::Busy(holder)));
    }
    let revision = change.revision;
    let opening = opening(cx, &change, &request, flags)?;
    opening.iter().for_each(|event| change.apply(&Record { at: cx.clock.now(), event: event.clone() }));
    let new_step = matches!(request, Request::Step(_)).then_some(change.last_step());
    let only = new_step.filter(|_| id.is_adhoc() && holder.is_none());
    let stages = new_step.map_or_else(|| plan::stages(&change), |step| vec![Stage::Do(step)]);
    let options_of = |stage: Stage| {
        change.restoring.clone().unwrap_or_else(|| {
            let stored = change.step(stage.step()).step.options.clone();
            if new_step.is_some() { stored } else { flags(stored) }
        })
    };
    let stages: Vec<_> = stages.into_iter().map(|stage| (stage, options_of(stage))).collect();
    let selected: BTreeMap<_, _> = stages
        .iter()
        .flat_map(|(stage, _)| plan::nodes_of(&change, *stage))
        .map(|node| (&node.name, node))
        .collect();
    let mut nodes = cx.members(&change);
    nodes.retain(|node| {
        let already_moved = change.load_before.contains_key(&node.name);
        selected.contains_key(&node.name)
            || already_moved
            || (only.is_none() && change.members[&node.name].holds())
    });
    possible(cx, &change, &stages, &nodes)?;

    let others = cx.catalog.others(&cx.key(id)).await.and_then(|others| others.all())?;
    let shutdowns = stages
        .iter()
        .filter(|(stage, _)| is_shutdown(&change, *stage))
        .flat_map(|(stage, _)| plan::nodes_of(&change, *stage));
    let surveyed = with_peers(cx, nodes.clone(), shutdowns);
    cx.sink.progress(None, format!("reading {}", text::count(surveyed.len(), "node")));
    let pinned = nodes.iter().filter(|node| node.state_file.is_some() && selected.contains_key(&node.name));
    let survey = futures::future::join(
        cx.fleet.survey(&surveyed),
        cx.fleet.each(pinned, |link| async move { link.read_state_file().await.err() }),
    );
    let (observations, pin_failures) =
        cx.stop.run_until_cancelled(survey).await.ok_or(Refusal::Interrupted)?;

    no_conflict(&others, &change, stages.iter().map(|(stage, _)| *stage), &observations)?;
    let uncontrollable = |name: &NodeName| match &observations[name] {
        Observation::Stopped(_)
            if change.members[name].outage.is_some()
                && stages
                    .iter()
                    .any(|(stage, _)| change.step(stage.step()).step.kind == StepKind::Shutdown) =>
        {
            None
        }
        Observation::Up(snapshot) if !snapshot.admin_level => Some(Failure::NotAdmin.to_string()),
        Observation::Up(snapshot) => {
            let odd = stages.iter().find_map(|(stage, _)| {
                verdict::unaddressable(&change.step(stage.step()).step.rows, snapshot)
            });
            odd.or_else(|| Some(pin_failures.get(name)?.as_ref()?.to_string()))
        }
        unseen => unseen.problem().map(Into::into),
    };
    let unreachable: BTreeMap<_, _> =
        selected.keys().filter_map(|name| Some(((*name).clone(), uncontrollable(name)?))).collect();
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
        inventory: &inventory,
        change: &change,
        others: &others,
        observations: &observations,
        unreachable,
        holds_everything: only.is_none(),
    };
    let plan = Plan::new(inputs, stages);
    Ok(Prepared { plan, change, revision, opening, observations, nodes, only, judged: new_step })
}

/// The record with which the run begins. A resumed rollout needs none.
fn opening(
    cx: &Context,
    change: &Change,
    request: &Request,
    flags: &dyn Fn(Options) -> Options,
) -> Result<Option<Event>, Refusal> {
    let restore = |reason: &str, options| {
        Some(Event::Restore { operator: cx.operator.clone(), reason: reason.into(), options: flags(options) })
    };
    match (request, change.closed) {
        (Request::Step(request), _) => {
            let mut options = flags(Options::default());
            // Going back out in mid-restore pauses again what the restore has resumed.
            let going_back_out = change.restoring.is_some() && request.kind != StepKind::Ready;
            options.pause_config |=
                going_back_out && change.members.values().any(|member| member.config_paused.is_some());
            let step = Step {
                number: change.next_step(),
                kind: request.kind,
                select: request.select.clone(),
                rows: RowFilter(request.words.iter().flat_map(|(_, filter)| filter.0.clone()).collect()),
                nodes: cx.inventory().select(&request.select),
                options,
                operator: cx.operator.clone(),
                reason: request.reason.clone(),
                expires: request.expires.map(|after| cx.clock.now() + after.0),
            };
            Ok(Some(Event::Step { step: step.into() }))
        }
        (_, Some(crate::model::Closure::Released)) => {
            Err(Refusal::Impossible(format!("{} has been released, so it is closed", change.id)))
        }
        (_, Some(_)) => Ok(None),
        (Request::Restore { reason }, None) => Ok(restore(reason, Options::default())),
        (Request::Resume, None) => Ok(change.restoring.clone().and_then(|options| restore("", options))),
    }
}

pub(super) fn is_shutdown(change: &Change, stage: Stage) -> bool {
    matches!(stage, Stage::Do(step) if change.step(step).step.kind == StepKind::Shutdown)
}

/// `nodes`, and every node that shares a role with one that is `leaving`.
pub(super) fn with_peers<'a>(
    cx: &Context,
    mut nodes: Vec<Node>,
    leaving: impl IntoIterator<Item = &'a Node>,
) -> Vec<Node> {
    let roles: std::collections::BTreeSet<_> = leaving.into_iter().map(|node| &node.role).collect();
    nodes.extend(cx.inventory().nodes.values().filter(|node| roles.contains(&node.role)).cloned());
    nodes.sort_by(|a, b| a.name.cmp(&b.name));
    nodes.dedup_by(|a, b| a.name == b.name);
    nodes
}

fn possible(
    cx: &Context,
    change: &Change,
    stages: &[(Stage, Options)],
    nodes: &[Node],
) -> Result<(), Refusal> {
    let inventory = cx.inventory();
    let needs_hooks =
        stages.iter().any(|(stage, options)| options.pause_config || is_shutdown(change, *stage));
    let shell_less: Vec<_> = nodes
        .iter()
        .filter(|node| !node.has_shell() && (needs_hooks || node.state_file.is_some()))
        .map(|node| &node.name)
        .collect();
    let why = if !shell_less.is_empty() {
        format!(
            "hooks and state files need a shell, and a direct TCP socket gives none: {}",
            range::fold(shell_less)
        )
    } else if stages.iter().any(|(_, options)| options.pause_config)
        && !inventory.hooks.has(Hook::PauseConfig)
    {
        "--pause-config needs the pause_config hook in the inventory".into()
    } else if stages.iter().any(|(_, options)| !options.gate_queries.is_empty())
        && inventory.prometheus.is_none()
    {
        "--gate-query needs a [prometheus] url in the inventory".into()
    } else if stages.iter().any(|(stage, options)| {
        options.cut_sessions && options.wait.is_none() && !is_shutdown(change, *stage)
    }) {
        let why = "--cut-sessions acts when a wait runs out: give `maint --drain` or `drain --wait` too";
        return Err(SelectError::from(crate::model::Invalid(why.into())).into());
    } else {
        return Ok(());
    };
    Err(Refusal::Impossible(why))
}

pub fn every_word_matches<'a>(
    words: &[(String, RowFilter)],
    observations: impl Iterator<Item = &'a Observation> + Clone,
) -> Result<(), SelectError> {
    let rows =
        || observations.clone().filter_map(Observation::snapshot).flat_map(|snapshot| snapshot.rows.keys());
    for (word, filter) in words {
        if !rows().any(|row| filter.matches(row)) {
            let name = |row: &crate::model::RowId| {
                if word.contains('/') { row.to_string() } else { row.server.to_string() }
            };
            return Err(SelectError::no_match(
                "row",
                word,
                rows().map(name).collect::<std::collections::BTreeSet<_>>(),
            ));
        }
    }
    Ok(())
}

/// Says who has the change and why, if that is what `error` is about.
pub(super) fn busy(change: &Change, error: StoreError) -> Refusal {
    match error {
        StoreError::Busy(holder) => {
            Refusal::Held(format!("{} is in the hands of {holder}{}", change.id, because(change)))
        }
        other => other.into(),
    }
}

fn because(change: &Change) -> String {
    Some(change.reason())
        .filter(|reason| !reason.is_empty())
        .map(|reason| format!(", for {reason:?}"))
        .unwrap_or_default()
}

fn held_by(other: &Change, what: String) -> Refusal {
    let first = other.live_steps().next().or(other.steps.last());
    let who = first
        .map(|first| format!(" ({}, since {})", first.step.operator, text::utc(first.at)))
        .unwrap_or_default();
    let id = &other.id;
    Refusal::Held(format!(
        "the open change {id}{who} holds {what}{}\nJoin it with --change {id}, or restore or release it first.",
        because(other)
    ))
}

pub(super) fn unclaimed<'a>(
    others: &[Arc<Change>],
    wanted: impl IntoIterator<Item = (&'a Node, &'a [Intent])> + Clone,
) -> Result<(), Refusal> {
    for other in others {
        let stopped: std::collections::BTreeSet<_> = other.claimed_nodes().map(|node| &node.name).collect();
        let stopped: Vec<_> = wanted
            .clone()
            .into_iter()
            .filter(|(node, rows)| rows.is_empty() && stopped.contains(&node.name))
            .map(|(node, _)| &node.name)
            .collect();
        if !stopped.is_empty() {
            return Err(held_by(other, format!("{} shut down", range::fold(stopped))));
        }
        let rows = wanted
            .clone()
            .into_iter()
            .flat_map(|(node, rows)| rows.iter().map(move |intent| (node, &intent.row)));
        let (nodes, rows): (Vec<_>, std::collections::BTreeSet<_>) = rows
            .filter(|(node, row)| other.claims_row(&node.name, row))
            .map(|(node, row)| (&node.name, row))
            .unzip();
        if !rows.is_empty() {
            return Err(held_by(other, format!("{} on {}", text::some_of(rows, 3), range::fold(nodes))));
        }
    }
    Ok(())
}

/// Refuses if another open change claims a row or a node that the stages would touch.
pub(super) fn no_conflict(
    others: &[Arc<Change>],
    change: &Change,
    stages: impl Iterator<Item = Stage>,
    observations: &BTreeMap<NodeName, Observation>,
) -> Result<(), Refusal> {
    for stage in stages.filter(|_| !others.is_empty()) {
        let rows_on = |node: &Node| {
            observations
                .get(&node.name)
                .and_then(Observation::snapshot)
                .map(|snapshot| intents::intents(change, stage, node, snapshot))
        };
        let wanted: Vec<_> = plan::nodes_of(change, stage)
            .into_iter()
            .map(|node| (node, rows_on(node).unwrap_or_default()))
            .collect();
        unclaimed(others, wanted.iter().map(|(node, rows)| (*node, &rows[..])))?;
    }
    Ok(())
}
