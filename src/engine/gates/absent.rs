//! A roll's machines that are in no node's config after their command. Discovery drops a machine while it restarts,
//! and lists it again only if it is healthy. So one that stays away has failed, although no row shows that.

use std::{cell::Cell, collections::BTreeSet, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{ErrorGate, Followed, GateFailure, Kind};
use crate::{
    change::{Change, Member},
    engine::Context,
    model::{Guard, Node, Period, RollKind, RunEnd, Snapshot, Target, text},
};

const LOOK_EVERY: Duration = Duration::from_millis(500);

/// The inventory may have given it a new address.
fn as_listed(cx: &Context, node: &Node) -> Node {
    cx.inventory().nodes.get(&node.name).unwrap_or(node).clone()
}

fn last_read(cx: &Context, node: &Node) -> Option<Arc<Snapshot>> {
    cx.fleet.remote(&as_listed(cx, node)).worker.last()
}

/// Keeps those of the machines that the node does not have. A roll may have hundreds, so each is not sought in every row.
fn keep_unlisted(machines: &mut Vec<&Target>, seen: &Snapshot) {
    let listed = || seen.rows.iter().filter(|(_, row)| !row.bits.unresolved());
    let names = BTreeSet::from_iter(listed().map(|(id, _)| &id.server));
    let [addresses, in_slots] = [false, true].map(|only_slots| {
        let rows = listed().filter(|(_, row)| !only_slots || row.name.is_some());
        BTreeSet::from_iter(rows.filter_map(|(_, row)| Some(row.ip?.to_canonical())))
    });
    machines.retain(|machine| match machine {
        Target::Name { server, address } => {
            !names.contains(server) && address.is_none_or(|it| !in_slots.contains(&it))
        }
        Target::Address { address, .. } => !addresses.contains(address),
        Target::Node { .. } | Target::Step { .. } => false,
    });
}

/// Those that none of the nodes had when it was last read.
fn absent<'a>(cx: &Context, mut machines: Vec<&'a Target>, nodes: &[(Node, Vec<Target>)]) -> Vec<&'a Target> {
    let seen = Vec::from_iter(nodes.iter().filter_map(|(node, _)| last_read(cx, node)));
    machines.retain(|_| !seen.is_empty());
    for seen in &seen {
        if !machines.is_empty() {
            keep_unlisted(&mut machines, seen);
        }
    }
    machines
}

/// Reads the nodes, and returns the machines that the change's roll has reached and that none of them has.
pub async fn absent_machines<'a>(cx: &Context, change: &'a Change) -> Vec<&'a Target> {
    let Some(rolled) = change.rolled.as_ref().filter(|it| it.roll.kind == RollKind::Machines) else {
        return Vec::new();
    };
    let mut machines = rolled.reached();
    let nodes = Vec::from_iter(
        change.members.values().filter(|_| !machines.is_empty()).map(|it| as_listed(cx, &it.node)),
    );
    let observations = cx.fleet.survey(&nodes).await;
    machines.retain(|_| observations.values().any(|it| it.snapshot().is_some()));
    observations.values().filter_map(|it| it.snapshot()).for_each(|seen| keep_unlisted(&mut machines, seen));
    machines
}

/// The machines of the batch that is on its way back, which have had their command.
#[derive(Default)]
pub struct Returning {
    pub machines: Vec<Target>,
    /// Those of the batches before it.
    earlier: Vec<Target>,
    /// Each with the machines that it had when they went out.
    nodes: Vec<(Node, Vec<Target>)>,
    /// None if the operator accepts their absence.
    patience: Option<Period>,
    /// Nodes that lag have had their time. One may never have a machine again, if it has too few slots.
    has_waited: Cell<bool>,
}

impl Returning {
    pub fn of(change: &Change) -> Self {
        let Some((job, options)) = change.roll().zip(change.restore_options()) else {
            return Self::default();
        };
        let in_hand =
            BTreeSet::from_iter(job.batch().iter().flat_map(|it| &it.targets).map(Target::to_string));
        let reached = job.runs_that(RunEnd::Succeeded).map(|run| run.target.clone());
        let (machines, earlier): (Vec<_>, Vec<_>) = reached
            .filter(|it| !matches!(it, Target::Node { .. }))
            .partition(|it| in_hand.contains(&it.to_string()));
        let had = |member: &Member| {
            let held = || member.holds.states().iter().filter(|(_, hold)| hold.last_step >= job.batch_began);
            let had = |machine: &&Target| {
                held().any(|(_, hold)| {
                    hold.before.address.map(|it| it.ip().to_canonical()) == machine.address()
                })
            };
            (member.node.clone(), machines.iter().filter(had).cloned().collect())
        };
        Self {
            nodes: change.members.values().filter(|_| !machines.is_empty()).map(had).collect(),
            machines,
            earlier: if job.job.undoes { Vec::new() } else { earlier },
            patience: (!options.allow.contains(&Guard::FailedGate)).then_some(options.check_timeout),
            has_waited: Cell::new(false),
        }
    }

    pub fn absent(&self, cx: &Context) -> Vec<&Target> {
        absent(cx, self.machines.iter().collect(), &self.nodes)
    }

    /// Those that are missing from a node that had them.
    fn missing(&self, cx: &Context) -> Vec<&Target> {
        let lagging = self.nodes.iter().filter(|_| !self.has_waited.get());
        let lagging =
            lagging.flat_map(|node| absent(cx, node.1.iter().collect(), std::slice::from_ref(node)));
        let mut all = Vec::from_iter(lagging.chain(self.absent(cx)));
        all.sort_by_cached_key(ToString::to_string);
        all.dedup_by_key(|it| it.to_string());
        all
    }

    /// Lets the built-in gate judge them on nodes where nothing was written to return them.
    pub fn follow(&self, cx: &Context, errors: &mut ErrorGate) {
        for (node, _) in &self.nodes {
            let mark = last_read(cx, node).filter(|_| !errors.follows(&node.name));
            if let Some(followed) = mark.and_then(|mark| Followed::machines(node, mark, &self.machines)) {
                errors.follow(followed);
            }
        }
    }

    pub fn are_all_listed(&self, cx: &Context) -> bool {
        self.missing(cx).is_empty() && self.check_earlier(cx).is_ok()
    }

    pub fn is_awaited(&self, cx: &Context) -> bool {
        self.patience.is_some() && !self.missing(cx).is_empty()
    }

    pub async fn await_all(&self, cx: &Context) -> Result<(), GateFailure> {
        let (Some(patience), began) = (self.patience, Instant::now()) else { return Ok(()) };
        let (names, nodes) = (
            text::some_of(self.missing(cx), 4),
            Vec::from_iter(self.nodes.iter().map(|it| as_listed(cx, &it.0))),
        );
        cx.sink
            .progress(None, format!("waiting up to {patience} for the nodes' configs to have {names} again"));
        while self.is_awaited(cx) && began.elapsed() < patience.0 {
            tokio::time::sleep(LOOK_EVERY).await;
            cx.fleet.survey(&nodes).await;
        }
        self.has_waited.set(self.has_waited.get() || self.is_awaited(cx));
        match self.absent(cx) {
            none if none.is_empty() => Ok(()),
            absent => Err(GateFailure {
                why: format!(
                    "no node's config has {} any more, {patience} after the command; --allow failed-gate accepts that",
                    text::some_of(absent, 4)
                ),
                kind: Kind::Errors,
            }),
        }
    }

    pub fn check_earlier(&self, cx: &Context) -> Result<(), GateFailure> {
        match absent(cx, self.earlier.iter().filter(|_| self.patience.is_some()).collect(), &self.nodes) {
            none if none.is_empty() => Ok(()),
            absent => Err(GateFailure {
                why: format!(
                    "since its batch has passed, {} has left every node's config; --allow failed-gate accepts that",
                    text::some_of(absent, 2)
                ),
                kind: Kind::Earlier,
            }),
        }
    }
}
