//! What the exit 0 of a shift promises.

use std::{collections::BTreeSet, time::Duration};

use super::{
    Judge, Judged,
    account::{Account, Ask},
};
use crate::sim::{command::flag, fleet::Machine, haproxy::Server, trace::Pid};

impl Judge {
    /// Judged in each backend that no later step has moved, and whose servers are as they were at the last look.
    pub(super) fn has_its_share(
        &self,
        pid: Pid,
        (account, ask): (&Account, &Ask),
        machine: &Machine,
        since: Duration,
    ) -> Judged {
        let (node, history) = (machine.spec.id, &self.nodes[&machine.spec.id]);
        let Some((share, daemon)) = flag!(ask.command, Share).zip(machine.daemon.as_ref()) else {
            return Ok(());
        };
        let (servers, is_named) =
            (&daemon.current.servers, |it: &Server| !it.dormant && ask.command.selects_row(&it.line.row));
        for backend in
            BTreeSet::from_iter(servers.all.iter().filter(|it| is_named(it)).map(|it| &it.line.row.backend))
        {
            let is_as_seen = |it: &Server| {
                let is_moved =
                    |later: &Ask| later.number > ask.number && later.selects(&machine.spec, &it.line.row);
                history.since(&it.line.row, since).iter().all(|entry| entry.at < since)
                    && it
                        .origin
                        .is_none_or(|at| !self.died.contains_key(&at) && !self.agent_spoke.contains_key(&at))
                    && it.line.as_primary.is_none()
                    && !account.live().iter().any(is_moved)
            };
            let serving = || servers.of(backend).filter(|it| it.usable() && !it.line.backup);
            let weight = |it: &Server| f64::from(it.weight);
            let all: f64 = serving().map(weight).sum();
            let given = 100.0 * serving().filter(|it| is_named(it)).map(weight).sum::<f64>() / all.max(1.0);
            if daemon.current.started < since && servers.of(backend).all(is_as_seen) {
                require!(
                    self,
                    ShareIsGiven,
                    (given - f64::from(share)).abs() <= 1.0,
                    "{pid} exited 0 with {given:.1}% of {backend} on {node} shifted, not {share}%"
                );
            }
        }
        Ok(())
    }
}
