//! The end of a run.

use std::collections::BTreeMap;

use super::progress::Rollout;
use crate::{
    decide::verdict,
    engine::{Prepared, apply_stage::Visited, keeper::NodeReconciler, pace::Halt, reconcile::Freshness},
    model::{Node, Observation, Outcome, Summary},
    node::observation,
};

impl Rollout<'_> {
    /// Unknown is never done: whatever the visits said, every node is read and judged again.
    pub(super) async fn judge(&self, prepared: &Prepared, rolled: Result<(), Halt>) -> Summary {
        let cx = self.cx();
        let mut nodes = self.ledger().read(|change| cx.members(change));
        nodes.retain(|node| match prepared.judged {
            Some(step) => prepared.change.step(step).pending.contains(&node.name),
            None => {
                self.tenure.keepers.contains_key(&node.name)
                    || (rolled.is_ok() && !prepared.change.members[&node.name].rows.is_empty())
            }
        });
        let failed: BTreeMap<_, _> =
            self.failed.borrow().iter().map(|(name, failed)| (name.clone(), failed.why.clone())).collect();
        let look = async |node: &Node| {
            let link = cx.fleet.link(node);
            let observation = match (self.tenure.keepers.get(&node.name), failed.get(&node.name)) {
                (_, Some(why)) => return Some((node.name.clone(), why.clone())),
                _ if self.tenure.duty.halt.is_cancelled() => cx
                    .sink
                    .board(|board| board.view(node).observation.clone())
                    .unwrap_or(Observation::Unknown("not read".into())),
                (Some(keeper), _) if keeper.member(|member| member.outage.is_none()) => {
                    observation(&keeper.converge(Freshness::Fresh).await.map(|pass| pass.snapshot))
                }
                _ => link.look().await,
            };
            let problem =
                self.ledger().read(|change| verdict::problem(change, node, &observation, prepared.judged));
            problem.map(|problem| (node.name.clone(), problem))
        };
        let problems: BTreeMap<_, _> =
            futures::future::join_all(nodes.iter().map(look)).await.into_iter().flatten().collect();
        let (outcome, stopped_by) = match rolled {
            Err(Halt::Stopped(why)) => (Outcome::Incomplete, Some(why)),
            _ if self.tenure.duty.halt.is_cancelled() => (Outcome::Interrupted, None),
            _ if problems.is_empty() => (Outcome::Done, None),
            _ => (Outcome::Incomplete, None),
        };
        let visited = self.visited.take();
        let count = async |(keeper, Visited { taken_out, .. }): &(&NodeReconciler, Visited)| match taken_out
            .is_empty()
        {
            true => (0, Some(0)),
            false => {
                let on_old_workers =
                    keeper.duty.unless_halted(keeper.old_sessions(taken_out)).await.flatten();
                (keeper.sessions(taken_out), on_old_workers.ok().flatten())
            }
        };
        let sessions = futures::future::join_all(visited.iter().map(count)).await;
        Summary {
            outcome,
            nodes: nodes.len(),
            rows_changed: visited.iter().map(|(_, visited)| visited.changed).sum(),
            sessions: sessions.iter().map(|(current, old)| current + old.unwrap_or(0)).sum(),
            old_workers_counted: sessions.iter().all(|(_, old)| old.is_some()),
            elapsed_ms: 0,
            stopped_by,
            problems,
        }
    }
}
