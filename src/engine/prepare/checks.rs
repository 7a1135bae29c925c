//! What stands in a run's way before it has changed anything.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
};

use super::Draft;
use crate::model::{Config, Snapshot, Weighting};
use crate::{
    change::Change,
    decide::{
        entries,
        shares::{Shifting, Unsteerable},
        verdict::{self, Problem},
    },
    engine::Refusal,
    inventory::{Inventory, SelectError},
    model::{
        AddressFilter, Admin, ChangeId, Hook, Invalid, Node, NodeName, Observation, Options, Row, RowFilter,
        RowId, Stage, StepKind, range,
    },
    node::NodeError,
    plan::{Proposal, announced, is_shutdown, nodes_of},
};

pub fn possible(
    inventory: &Inventory,
    change: &Change,
    stages: &[(Stage, Options)],
    nodes: &[Node],
) -> Result<(), Refusal> {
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
        return Err(SelectError::from(Invalid(why.into())).into());
    } else {
        return Ok(());
    };
    Err(Refusal::Impossible(why))
}

pub fn every_word_matches<'a>(
    words: &[(String, RowFilter)],
    observations: impl Iterator<Item = &'a Observation> + Clone,
) -> Result<(), SelectError> {
    let rows = || observations.clone().filter_map(Observation::snapshot).flat_map(|snapshot| &snapshot.rows);
    for (word, filter) in words {
        if !rows().any(|(id, row)| filter.matches(id, row.address())) {
            let name = |(id, row): (&RowId, &Row)| match row.address() {
                Some(address) if word.parse::<AddressFilter>().is_ok() => address.to_string(),
                _ if word.contains('/') => id.to_string(),
                _ => id.server.to_string(),
            };
            return Err(SelectError::no_match("row", word, rows().map(name).collect::<BTreeSet<_>>()));
        }
    }
    Ok(())
}

/// Why the stages cannot be carried out on the node, if so. `pins` are those that no other open change holds.
pub fn obstacle(
    change: &Change,
    stages: &[(Stage, Options)],
    node: &NodeName,
    seen: &Observation,
    pins: Result<Vec<(ChangeId, RowId)>, String>,
) -> Option<String> {
    let step = |stage: &Stage| &change.step(stage.step()).step;
    let snapshot = match seen {
        Observation::Up(snapshot) if !snapshot.admin_level => return Some(NodeError::NotAdmin.to_string()),
        Observation::Up(snapshot) => snapshot,
        Observation::Stopped(_)
            if change.members[node].outage.is_some()
                && stages.iter().any(|(stage, _)| step(stage).kind == StepKind::Shutdown) =>
        {
            return None;
        }
        Observation::Stopped(why) | Observation::Unknown(why) => return Some(why.clone()),
    };
    let pins = match pins {
        Ok(pins) => pins,
        Err(why) => return Some(why),
    };
    stages.iter().map(|(stage, _)| stage).filter(|stage| matches!(stage, Stage::Do(_))).find_map(|stage| {
        // A lost pin of our own would pass for the baseline. Anybody's would undo a `ready`.
        let in_the_way = |(owner, row): &&(ChangeId, RowId)| {
            let matters = if *owner == change.id {
                !change.has_row(node, row)
            } else {
                step(stage).kind.target() == Some(Admin::Ready)
            };
            matters && step(stage).selects(node, row, snapshot.rows.get(row).and_then(|it| it.address()))
        };
        let orphans = || verdict::name_orphans(pins.iter().filter(in_the_way)).into_iter().next();
        let fixed = || {
            let proposal = Proposal::of(change, *stage, node, snapshot);
            proposal
                .weights()
                .filter(|(_, row, to)| row.configured_weight != *to || row.weight != *to)
                .find_map(|(intent, row, to)| {
                    let why = row
                        .weighting
                        .objection(to)
                        .filter(|_| to != row.configured_weight || row.weighting == Weighting::SrvRecord)?;
                    Some(Problem::Weightless { row: intent.row.clone(), why })
                })
        };
        verdict::selected_odd_row(&step(stage).rows, snapshot)
            .or_else(|| {
                Shifting::of(change, step(stage), node, &repaired(change, node, snapshot))?
                    .shares()
                    .err()
                    .map(Problem::Unsteered)
            })
            .or_else(|| {
                entries::obstacle(change, stage.step(), &change.members[node], snapshot).map(Problem::Failed)
            })
            .or_else(fixed)
            .or_else(orphans)
            .map(|problem| problem.to_string())
    })
}

/// Whether a new shift asks for a share that the change's own holds keep from the node. No resume would ever give it.
pub fn shifts_against_its_holds(draft: &Draft, node: &NodeName, snapshot: &Snapshot) -> bool {
    let steps = draft.stages.iter().filter(|_| draft.adds_steps).map(|(it, _)| draft.change.step(it.step()));
    let snapshot = repaired(&draft.change, node, snapshot);
    steps
        .filter(|it| it.pending.contains(node) && it.step.repeats.is_none())
        .filter_map(|it| Shifting::of(&draft.change, &it.step, node, &snapshot))
        .any(|it| it.contradicts_its_change())
}

/// The change's lapsed holds are repaired before a shift, so their servers take no share.
fn repaired<'a>(change: &Change, node: &NodeName, snapshot: &'a Snapshot) -> Cow<'a, Snapshot> {
    change.holds_on(node).map_or(Cow::Borrowed(snapshot), |holds| announced::repaired(snapshot, holds, &[]))
}

/// Why the config would keep a shift's weights from deciding, if so.
pub fn steered_otherwise(
    draft: &Draft,
    node: &NodeName,
    snapshot: &Snapshot,
    config: &Config,
) -> Option<String> {
    let steps = draft.stages.iter().filter(|(stage, _)| matches!(stage, Stage::Do(_)));
    let shifts = steps.filter_map(|(it, _)| {
        Shifting::of(&draft.change, &draft.change.step(it.step()).step, node, snapshot)
    });
    shifts.flat_map(|it| it.rows()).find_map(|id| {
        let why = match config.backend(&id.backend)? {
            it if it.all_stick => "its stick table keeps every client on one server",
            it if it.may_name(&id.server) => "`use-server` rules choose its servers",
            _ => return None,
        };
        Some(Unsteerable::Weightless(id.backend.clone(), why).to_string())
    })
}

/// Refuses a new step whose map or ACL no node has.
pub fn has_its_tables(draft: &Draft, seen: &BTreeMap<NodeName, Observation>) -> Result<(), Refusal> {
    for (stage, _) in draft.stages.iter().filter(|_| draft.adds_steps) {
        let Some(ask) = &draft.change.step(stage.step()).step.entry else { continue };
        let tables = nodes_of(&draft.change, *stage)
            .into_iter()
            .filter_map(|it| seen.get(&it.name)?.snapshot()?.tables.as_ref());
        let all = Vec::from_iter(tables.map(|it| it.resolve(&ask.id)));
        if let Some(Err(why)) = all.first().filter(|_| all.iter().all(Result::is_err)) {
            return Err(Refusal::Impossible(why.to_string()));
        }
    }
    Ok(())
}
