//! Reasons not to go ahead, computed from live state. Each has a word for `--allow`.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::Serialize;

use super::{
    Plan, Proposal, Site, StagePlan, announced,
    proposal::Purpose,
    traffic::{self, percent},
};
use crate::model::{Config, Footprint, Snapshot, StepKind};
use crate::{
    change::Change,
    model::{
        Admin, Agent, Glob, Guard, Guards, Intent, Node, NodeName, Observation, Role, Row, RowId, Stage,
        Value, Weight, range, text,
    },
};

/// A server that is given a weight is taken to have had at least this share, so that a canary can begin at 0.
const SMALL_SHARE: f64 = 0.025;

/// One objection, with all the nodes that it holds for.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Finding {
    pub guard: Guard,
    pub detail: String,
    pub nodes: Vec<NodeName>,
}

impl std::fmt::Display for Finding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} (on {})", self.detail, range::fold(&self.nodes))
    }
}

/// The findings that have not been allowed.
#[derive(Debug, Clone, thiserror::Error)]
#[error("guard: {}", text::some_of(.0.iter().map(|it| format!("{it}; --allow {} overrides", it.guard)), 3))]
pub struct Objection(pub Vec<Finding>);

#[derive(Default, Clone)]
pub struct Findings(BTreeMap<(Guard, String), BTreeSet<NodeName>>);

impl Findings {
    pub fn add(&mut self, guard: Guard, detail: String, node: &NodeName) {
        self.0.entry((guard, detail)).or_default().insert(node.clone());
    }

    pub fn into_vec(self) -> Vec<Finding> {
        let finding = |((guard, detail), nodes): (_, BTreeSet<_>)| Finding {
            guard,
            detail,
            nodes: nodes.into_iter().collect(),
        };
        self.0.into_iter().map(finding).collect()
    }

    /// Those that have been allowed, and the rest.
    pub fn split(self, allowed: &BTreeSet<Guard>) -> (Vec<Finding>, Vec<Finding>) {
        self.into_vec().into_iter().partition(|finding| allowed.contains(&finding.guard))
    }

    /// Why the work must not go on, unless every finding has been allowed.
    pub fn unless_allowed(self, allowed: &BTreeSet<Guard>) -> Result<(), Objection> {
        let (_, refused) = self.split(allowed);
        if refused.is_empty() { Ok(()) } else { Err(Objection(refused)) }
    }

    /// The guards on one node's rows, with what `others` have announced taken as done.
    pub fn check(&mut self, limits: &Guards, proposal: &Proposal, others: &[Arc<Change>]) {
        let Proposal { stage, node, intents, .. } = proposal;
        let snapshot = &*announced::project(proposal.snapshot, node, others);
        let forward = matches!(stage, Stage::Do(_));
        // A restore may give a server the share that it had, however large.
        let had: BTreeMap<_, _> = proposal
            .states()
            .filter(|_| !forward)
            .map(|it| (&it.row, f64::from(it.before.share) / 100.0))
            .collect();
        let overlay = proposal.overlay();
        let in_another_role = snapshot.in_another_role();
        let shifts = traffic::shifts(snapshot, &overlay);
        // What another change has announced may never come: its own guard may have stopped it.
        let as_it_is = (!std::ptr::eq(snapshot, proposal.snapshot))
            .then(|| traffic::shifts(proposal.snapshot, &overlay));
        // A backend that is empty already may need more than one stage of a restore to serve again.
        let is_emptied =
            |it: &&traffic::Shift| it.after.shares.is_empty() && (forward || !it.before.shares.is_empty());
        let emptied = as_it_is.iter().flatten().chain(&shifts).filter(is_emptied);
        for (backend, had) in BTreeMap::from_iter(emptied.map(|it| (&it.backend, it.before.shares.len()))) {
            if !Glob::any(&limits.may_empty, backend) {
                self.add(
                    Guard::EmptyBackend,
                    format!("{backend} would have no usable server; it has {had} now"),
                    node,
                );
            }
        }
        for traffic::Shift { backend, before, after, rows } in &shifts {
            // One has no time for more, and the other names the very share that it wants.
            if matches!(proposal.purpose, Purpose::Evacuation | Purpose::Shift) {
                continue;
            }
            // Servers that somebody has taken out are not counted; those that are down are.
            let in_service = rows
                .iter()
                .filter(|(id, row)| {
                    !row.backup && !row.bits.unresolved() && row.weight > 0 && !in_another_role.contains(id)
                })
                .filter(|(id, row)| {
                    row.bits.effective() == Admin::Ready || announced::is_being_rolled(id, row, node, others)
                })
                .count();
            let (left, needed) = (
                if after.backups { 0 } else { after.shares.len() },
                limits.min_servers_up.to_stay_of(in_service),
            );
            // Where one server is active, its backups are there to stand in for it.
            let stands_in = in_service == 1 && after.backups && !after.shares.is_empty();
            if proposal.purpose == Purpose::Command
                && forward
                && left < needed
                && !stands_in
                && !Glob::any(&limits.may_empty, backend)
            {
                self.add(
                    Guard::MinServers,
                    format!("{left} of {in_service} servers of {backend} would be up; {needed} must"),
                    node,
                );
            }
            // A machine whose name does not resolve just now is missed; an empty slot is not.
            let was_a_machine =
                |id: &RowId| intents.iter().any(|it| it.row == *id && it.before.had_address());
            let capacity =
                rows.iter().filter(|(id, row)| !row.backup && (!row.bits.unresolved() || was_a_machine(id)));
            let full_weight: f64 = capacity.map(|(_, row)| f64::from(row.weight)).sum();
            // A returning server has no share yet, so it is held to the one it has when all serve.
            let growth = rows
                .iter()
                .filter(|(id, row)| !row.backup && (forward || had.contains_key(id)))
                .filter_map(|(id, row)| {
                    let usual = before.share(&id.server).unwrap_or(f64::from(row.weight) / full_weight);
                    // A weight may always go back up to the configured one.
                    let weighed = overlay.weights.get(id).is_some_and(|to| *to <= row.configured_weight);
                    let usual = if weighed {
                        usual.max(f64::from(row.configured_weight) / full_weight)
                    } else {
                        usual
                    };
                    let usual = if overlay.weights.contains_key(id) { usual.max(SMALL_SHARE) } else { usual };
                    Some((
                        &id.server,
                        usual.max(had.get(id).copied().unwrap_or(0.0)),
                        after.share(&id.server)?,
                    ))
                });
            let worst = growth.max_by(|a, b| (a.2 / a.1).total_cmp(&(b.2 / b.1)));
            if let Some((server, usual, share)) =
                worst.filter(|(_, usual, share)| share / usual > limits.max_share_growth + 1e-9)
            {
                let (times, limit) = (share / usual, limits.max_share_growth);
                let (usual, share) = (percent(usual), percent(share));
                let detail = format!(
                    "{backend}/{server} would go from {usual} to {share} of its backend: {times:.1} times, limit {limit}"
                );
                self.add(Guard::Concentration, detail, node);
            }
        }
        for (Intent { row: id, to: asked, .. }, row, to) in proposal.weights().filter(|_| forward) {
            if to == 0 && matches!(asked, Value::Weight(Weight::Share(1..))) {
                self.add(
                    Guard::ZeroWeight,
                    format!("that share of {id}'s weight of {} rounds to 0", row.configured_weight),
                    node,
                );
            }
            if row.agent == Agent::Enabled && (row.weight != to || to != row.configured_weight) {
                self.add(
                    Guard::AgentManaged,
                    format!("{id} has an agent check that could undo the write"),
                    node,
                );
            }
        }
        for intent in proposal.states().filter(|_| forward && proposal.purpose != Purpose::Evacuation) {
            let Some(row) = proposal.snapshot.rows.get(&intent.row) else { continue };
            let to = intent.to.admin();
            let lifts = to < row.bits.own() && to < intent.from.admin();
            if row.agent == Agent::Enabled && (to != Admin::Ready || lifts) {
                self.add(
                    Guard::AgentManaged,
                    format!("{} has an agent check that could undo the write", intent.row),
                    node,
                );
            }
            if lifts && row.bits.own() == Admin::Maint && row.bits.config_disabled() {
                self.add(Guard::ConfigDisabled, format!("{} is disabled in the config", intent.row), node);
            }
        }
    }

    /// For a fleet that wants approvals, and a plan that has none.
    pub fn check_unapproved(&mut self, change: &Change, plan: &Plan) {
        let takes_traffic_away = |it: &StagePlan| match change.step(it.stage.step()).step.kind {
            _ if !matches!(it.stage, Stage::Do(_)) => false,
            StepKind::Drain | StepKind::Maint | StepKind::Entry => true,
            StepKind::Shutdown => !it.options.in_rotation,
            StepKind::Weight if change.step(it.stage.step()).step.shift.is_some() => !it.weights.is_empty(),
            StepKind::Weight => it.weights.iter().any(|it| it.to < it.from),
            StepKind::Ready => false,
        };
        for node in plan.nodes.iter().filter(|_| plan.stages.iter().any(takes_traffic_away)) {
            self.add(
                Guard::Unapproved,
                "this fleet's traffic is taken away only by an approved plan".into(),
                node,
            );
        }
    }

    /// For a step of a saved plan that would now leave something alone.
    pub fn check_stale(&mut self, planned: &Footprint, now: &Footprint, plan: &Plan) {
        for (what, nodes) in planned.beyond(now) {
            for node in nodes.into_iter().filter(|it| !plan.unreachable.contains_key(*it)) {
                self.add(
                    Guard::StalePlan,
                    format!("the plan has {what}, which the step no longer finds"),
                    node,
                );
            }
        }
    }

    /// What a restart of the node would lose that its return cannot put back. The rows `with_lines` in its state
    /// file have their ports from there. Returns the differences that may instead come from an edit of the config, which is
    /// meant to change things.
    pub fn check_restart(
        &mut self,
        node: &NodeName,
        snapshot: &Snapshot,
        config: Option<&Config>,
        with_lines: &BTreeSet<RowId>,
    ) -> Vec<String> {
        let mut lost = |detail| self.add(Guard::LosesState, detail, node);
        snapshot
            .unpublished
            .iter()
            .for_each(|backend| lost(format!("{backend} is unpublished, and would take traffic again")));
        let closed = snapshot.frontends.iter().filter(|(_, it)| !it.open);
        closed.for_each(|(name, _)| {
            lost(format!("the frontend {name} is disabled, and would take clients again"))
        });
        let down = snapshot.rows.iter().filter(|(_, row)| row.is_marked_down());
        down.for_each(|(id, _)| {
            lost(format!("{id} is marked down and has no check, so it would serve again"))
        });
        let Some(config) = config else { return Vec::new() };
        let difference = |(id, row): (&RowId, &Row)| {
            let backend = config.backend(&id.backend).filter(|it| !it.is_conditional)?;
            let Some(server) = backend.servers.get(id.server.as_ref()) else {
                return Some(format!("{id} is not in the config, and would be gone"));
            };
            let at = row.address().filter(|_| !row.bits.config_disabled())?;
            let has_moved = server.ip.is_some_and(|ip| ip != at.ip())
                || (server.port.is_some_and(|port| port != at.port()) && !with_lines.contains(id));
            has_moved
                .then(|| format!("{id} has been moved to {at}, and would get the config's address again"))
        };
        let mut differences = Vec::from_iter(snapshot.rows.iter().filter_map(difference));
        if config.was_read_by(snapshot.worker) {
            differences.drain(..).for_each(lost);
        }
        differences
    }

    /// The guards on a shutdown of `leaving`. Returns how much more load the other nodes take.
    pub fn check_shutdown(
        &mut self,
        site: Site,
        leaving: &[&Node],
        changes: &[&Change],
        observations: &BTreeMap<NodeName, Observation>,
    ) -> Vec<String> {
        let gone: BTreeMap<_, _> =
            (changes.iter().flat_map(|change| change.claimed_nodes()).chain(leaving.iter().copied()))
                .map(|node| (&node.name, &node.zone))
                .collect();
        let zones: BTreeSet<_> = gone.values().collect();
        let serving = |node: &&Node| {
            let snapshot = observations.get(&node.name).and_then(Observation::snapshot);
            snapshot.is_some_and(|snapshot| snapshot.frontends.values().any(|frontend| frontend.open))
        };
        let mut load = Vec::new();
        for role in leaving.iter().map(|node| &node.role).collect::<BTreeSet<&Role>>() {
            let all: Vec<_> = site.nodes.values().filter(|node| node.role == *role).collect();
            let going: Vec<_> = leaving.iter().copied().filter(|node| node.role == *role).collect();
            let left =
                all.iter().copied().filter(serving).filter(|node| !gone.contains_key(&node.name)).count();
            let now = left + going.iter().copied().filter(serving).count();
            let (total, needed) = (all.len(), site.guards.min_nodes_up.to_stay_of(all.len()));
            load.push(match left {
                0 => format!("{role}: no node is left serving"),
                _ => format!(
                    "{role}: {now} nodes serving -> {left}, each taking {} more",
                    percent(now as f64 / left as f64 - 1.0)
                ),
            });
            for node in going {
                if left < needed {
                    self.add(
                        Guard::MinNodes,
                        format!("{left} of {total} {role} nodes would be serving; {needed} must"),
                        &node.name,
                    );
                }
                if zones.len() > 1 {
                    self.add(
                        Guard::SecondZone,
                        format!("nodes would be down in {}", text::join(&zones, " and ")),
                        &node.name,
                    );
                }
            }
        }
        load
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{AdminBits, Intent, Row, StepNo},
        testing::{row, snapshot},
    };

    #[test]
    fn each_guard_on_rows_objects_to_its_case_alone() {
        let (main, canary) = (row(100), row(1));
        let with_bits = |bits, row: &Row| Row { bits: AdminBits(bits), ..row.clone() };
        // w/a moves to the state given, and w/b stays.
        let cases = [
            (main.clone(), main.clone(), Admin::Maint, None),
            (main.clone(), canary.clone(), Admin::Maint, Some(Guard::Concentration)),
            (main.clone(), Row { backup: true, ..canary.clone() }, Admin::Maint, None),
            (main.clone(), with_bits(1, &main), Admin::Drain, Some(Guard::EmptyBackend)),
            (main.clone(), with_bits(0x20, &main), Admin::Drain, Some(Guard::EmptyBackend)),
            (main.clone(), row(0), Admin::Drain, Some(Guard::EmptyBackend)),
            (
                main.clone(),
                Row { tracks: "w/a".parse().ok(), ..main.clone() },
                Admin::Drain,
                Some(Guard::EmptyBackend),
            ),
            (with_bits(1, &canary), with_bits(1, &main), Admin::Ready, Some(Guard::Concentration)),
            (
                Row { agent: Agent::Enabled, ..main.clone() },
                main.clone(),
                Admin::Drain,
                Some(Guard::AgentManaged),
            ),
            (with_bits(5, &main), main.clone(), Admin::Ready, Some(Guard::ConfigDisabled)),
        ];
        let limits = Guards::default();
        for (at, (a, b, to, expected)) in cases.into_iter().enumerate() {
            let now = Value::State(a.bits.own());
            let intent = Intent::new(&"w/a".parse().unwrap(), a.condition(), now, now, Value::State(to));
            let mut findings = Findings::default();
            let (node, snapshot) = (&"lb".parse().unwrap(), &snapshot([("w/a", a), ("w/b", b)]));
            let (stage, intents) = (Stage::Do(StepNo(1)), vec![intent]);
            findings.check(
                &limits,
                &Proposal { stage, node, snapshot, intents, purpose: Purpose::Plain, unweighed: Vec::new() },
                &[],
            );
            assert_eq!(
                Vec::from_iter(findings.into_vec().iter().map(|it| it.guard)),
                Vec::from_iter(expected),
                "case {at}"
            );
        }
    }
}
