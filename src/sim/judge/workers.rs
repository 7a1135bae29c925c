//! What must be true when a worker is stopped, and when a new one starts.

use std::time::Duration;

use super::{Judge, Judged};
use crate::{
    model::Field,
    sim::{command::Flag, fleet::Machine, scenario::NodeId, trace::Pid},
};

impl Judge {
    pub(super) fn stopped_idle(&self, pid: Pid, machine: &Machine) -> Judged {
        let node = &machine.spec;
        // Nothing holds a command back once it runs, whoever a new worker has let in since.
        let is_too_late = self.commands.iter().any(|it| it.is_on(node.id))
            && self.nodes[&node.id].replaced >= self.last_look(pid);
        if is_too_late || self.asks_of(pid).any(|ask| ask.stops(node) && ask.command.has(&Flag::CutSessions))
        {
            return Ok(());
        }
        // After a reload or a reboot clients may come back in the last moment.
        let left = self.nodes[&node.id].left.map_or(self.now, |(at, _)| at);
        let mut sessions =
            machine.daemon.iter().flat_map(|daemon| daemon.workers()).flat_map(|it| &it.sessions);
        let cut = sessions.any(|session| session.server.is_some() && session.opened < left);
        require!(self, DrainedIsIdle, !cut, "{pid} stopped {} with a session open", node.id);
        Ok(())
    }

    pub(super) fn pins_held(&self, node: NodeId, read_its_files: Duration) -> Judged {
        let history = &self.nodes[&node];
        for (change, account) in &self.accounts {
            for ((_, row, _), hold) in
                account.holds.iter().filter(|((on, _, field), _)| *on == node && *field == Field::State)
            {
                if hold.pinned && hold.since < read_its_files && history.wiped < hold.asked {
                    let held = history.now(row).is_none_or(|it| hold.stands(it));
                    require!(
                        self,
                        PinnedNeverServes,
                        held,
                        "a worker on {node} started without the hold of {change} on {row}"
                    );
                }
            }
        }
        Ok(())
    }
}
