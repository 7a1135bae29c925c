//! A roll's machines that are in no node's config after their command. Discovery drops a machine while it restarts,
//! and lists it again only if it is healthy. So one that stays away has failed, although no row shows that.

use std::time::Duration;

use tokio::time::Instant;

use super::{ErrorGate, Followed, GateFailure, Kind};
use crate::{
    change::Change,
    engine::Context,
    model::{Guard, Node, Period, RunEnd, Target, text},
};

const LOOK_EVERY: Duration = Duration::from_millis(500);

/// The machines of the batch that is on its way back, which have had their command.
#[derive(Default)]
pub struct Returning {
    pub machines: Vec<Target>,
    nodes: Vec<Node>,
    /// None if the operator accepts their absence.
    patience: Option<Period>,
}

impl Returning {
    pub fn of(change: &Change) -> Self {
        let Some((job, options)) = change.roll().zip(change.restore_options()) else {
            return Self::default();
        };
        let runs = job.batch().into_iter().flat_map(|it| &it.targets).filter_map(|target| job.run_of(target));
        let machines =
            runs.filter(|run| run.end == RunEnd::Succeeded && !matches!(run.target, Target::Node { .. }));
        Self {
            machines: machines.map(|run| run.target.clone()).collect(),
            nodes: change.members.values().map(|member| member.node.clone()).collect(),
            patience: (!options.allow.contains(&Guard::FailedGate)).then_some(options.check_timeout),
        }
    }

    /// Those that no node had when it was last read.
    pub fn absent(&self, cx: &Context) -> Vec<&Target> {
        let seen = Vec::from_iter(self.nodes.iter().filter_map(|node| cx.fleet.remote(node).worker.last()));
        let is_absent =
            |machine: &&Target| seen.iter().all(|it| !it.rows.iter().any(|(id, row)| machine.is_in(id, row)));
        self.machines.iter().filter(|_| !seen.is_empty()).filter(is_absent).collect()
    }

    /// Lets the built-in gate judge them on nodes where nothing was written to return them.
    pub fn follow(&self, cx: &Context, errors: &mut ErrorGate) {
        for node in self.nodes.iter().filter(|_| !self.machines.is_empty()) {
            let mark = cx.fleet.remote(node).worker.last().filter(|_| !errors.follows(&node.name));
            if let Some(followed) = mark.and_then(|mark| Followed::machines(node, mark, &self.machines)) {
                errors.follow(followed);
            }
        }
    }

    pub fn is_awaited(&self, cx: &Context) -> bool {
        self.patience.is_some() && !self.absent(cx).is_empty()
    }

    pub async fn await_all(&self, cx: &Context) -> Result<(), GateFailure> {
        let (Some(patience), began) = (self.patience, Instant::now()) else { return Ok(()) };
        let names = || text::some_of(self.absent(cx), 4);
        cx.sink.progress(
            None,
            format!("waiting up to {patience} for a node's config to have {} again", names()),
        );
        while self.is_awaited(cx) {
            if began.elapsed() > patience.0 {
                let why = format!(
                    "no node's config has {} any more, {patience} after the command; --allow failed-gate accepts that",
                    names()
                );
                return Err(GateFailure { why, kind: Kind::Errors });
            }
            tokio::time::sleep(LOOK_EVERY).await;
            cx.fleet.survey(&self.nodes).await;
        }
        Ok(())
    }
}
