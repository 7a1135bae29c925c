//! What the exit 0 of a restore promises.

use std::time::Duration;

use super::{
    Judge, Judged,
    account::{Account, Ask},
    history::{Author, Entry},
    require,
};
use crate::{
    model::{Admin, ChangeId, RowId},
    sim::{
        command::Verb,
        fleet::{Fleet, Machine},
        haproxy::RowState,
        scenario::{NodeId, NodeSpec},
        trace::Pid,
    },
};

impl Judge {
    pub(super) fn restored(&self, pid: Pid, since: Duration, fleet: &Fleet) -> Judged {
        let change = &self.run(pid).command.change;
        let account = &self.accounts[change];
        let asked = |node: &NodeId| self.run(pid).command.selects_node(&fleet.machines[node].spec);
        for ((node, row), touched) in account.touched.iter().filter(|((node, _), _)| asked(node)) {
            let (history, spec) = (&self.nodes[node], &fleet.machines[node].spec);
            // An adhoc `ready` has let go of the row, whatever it was before.
            let lets_go = |ask: &Ask| ask.command.verb == Verb::Ready && ask.selects(spec, row);
            if change.is_adhoc() && account.since_opened().iter().any(lets_go) {
                continue;
            }
            require!(
                self,
                BackAtBaseline,
                !history.down_ever_since(since),
                "{pid} exited 0 with {node} down"
            );
            let mut admins = self.baselines(change, spec, row, *touched, |state| state.admin);
            // A restore leaves a row that the config has disabled, and a later step finds it so.
            let disabled = fleet.machines[node].config.lines().any(|line| line.row == *row && line.disabled);
            admins.extend((disabled && account.went_back_out).then_some(Admin::Maint));
            let agents = self.baselines(change, spec, row, *touched, |state| state.agent_muted);
            let back = history.has_been(row, since, |it| {
                admins.contains(&it.own.admin) && (!it.own.agent_muted || agents.contains(&true))
            });
            let is = history.now(row).map(|it| it.own);
            require!(
                self,
                BackAtBaseline,
                back,
                "{pid} exited 0 with {row} on {node} as {is:?}, not {admins:?}"
            );
        }
        if account.turned.is_some_and(|(by, _)| by == pid) {
            for machine in fleet.machines.values().filter(|machine| asked(&machine.spec.id)) {
                if let Some(ask) = account.since_opened().iter().find(|ask| ask.stops(&machine.spec)) {
                    self.serves_again(pid, machine)?;
                    self.lost_nothing(pid, account, ask, machine)?;
                }
            }
        }
        self.no_pins(change, fleet.machines.values().filter(|machine| asked(&machine.spec.id)))
    }

    /// The values that a field may rightly be restored to: the one that it had when the change came,
    /// and any that somebody else has given it since.
    fn baselines<T: PartialEq>(
        &self,
        change: &ChangeId,
        node: &NodeSpec,
        row: &RowId,
        touched: Duration,
        field: fn(RowState) -> T,
    ) -> Vec<T> {
        let account = &self.accounts[change];
        let Some(first) = account.since_opened().iter().find(|ask| ask.selects(node, row) || ask.stops(node))
        else {
            return Vec::new();
        };
        let mut others =
            self.accounts.iter().filter(|(id, _)| *id != change).flat_map(|(_, other)| &other.asks);
        let shared = others.any(|ask| ask.selects(node, row));
        let by_another = |entry: &Entry| match entry.by {
            Author::Colleague | Author::Agent => true,
            Author::Worker => entry.at <= touched || account.went_back_out,
            Author::Run(_) if entry.at < touched => true,
            Author::Run(pid) if self.run(pid).command.verb == Verb::WatchForever => shared,
            // A node that returns from a shutdown is given the other changes' holds.
            Author::Run(pid) => {
                self.run(pid).command.change != *change
                    || (shared && account.since_opened().iter().any(|ask| ask.stops(node)))
            }
        };
        let (mut values, mut last) = (Vec::new(), None);
        for entry in self.nodes[&node.id].since(row, first.began) {
            let value = || entry.sample.map(|it| field(it.own));
            if value() != last && (entry.at < first.began || by_another(entry)) {
                values.extend(value());
            }
            last = value();
        }
        let found = |at: &Duration| self.nodes[&node.id].since(row, *at).first()?.sample;
        values.extend(account.reopened.iter().filter_map(found).map(|it| field(it.own)));
        values
    }

    fn serves_again(&self, pid: Pid, machine: &Machine) -> Judged {
        let (node, history) = (machine.spec.id, &self.nodes[&machine.spec.id]);
        let change = &self.run(pid).command.change;
        let mut others =
            self.accounts.iter().filter(|(id, _)| *id != change).flat_map(|(_, other)| &other.asks);
        // Another change may have the node by now, or have been released with it out.
        if others.any(|ask| ask.stops(&machine.spec)) || self.accounts[change].ever_released {
            return Ok(());
        }
        let stopped = history.down.is_some_and(|(_, by)| by.is_some());
        require!(self, BackAtBaseline, !stopped, "{pid} exited 0 with {node} stopped");
        require!(self, BackAtBaseline, !machine.is_out(), "{pid} exited 0 with {node} out of rotation");
        Ok(())
    }

    /// Whatever was set at run time before the shutdown is as it was, unless a fault has lost it.
    fn lost_nothing(&self, pid: Pid, account: &Account, shutdown: &Ask, machine: &Machine) -> Judged {
        let (spec, history) = (&machine.spec, &self.nodes[&machine.spec.id]);
        let asks = || self.accounts.values().flat_map(|account| &account.asks);
        let strangers = asks().any(|ask| ask.stops(spec) && ask.command.change != shutdown.command.change);
        if history.replaced >= shutdown.began || history.config_edited || account.ever_released || strangers {
            return Ok(());
        }
        for line in machine.config.lines().filter(|line| line.agent.is_none()) {
            let row = &line.row;
            let before = history.since(row, shutdown.began).first().filter(|it| it.by == Author::Colleague);
            if let Some(before) = before.and_then(|entry| entry.sample)
                && history.meddlings(row, shutdown.began) == 0
                && !asks().any(|ask| ask.selects(spec, row))
            {
                let (was, is) = (before.own, history.now(row).map(|it| it.own));
                let same = |is: RowState| (is.admin, is.weight) == (was.admin, was.weight);
                require!(
                    self,
                    BackAtBaseline,
                    is.is_none_or(same),
                    "{pid} exited 0 with {row} on {} as {is:?}, not {was:?}",
                    spec.id
                );
            }
        }
        Ok(())
    }

    pub(super) fn no_pins<'a>(&self, change: &ChangeId, on: impl Iterator<Item = &'a Machine>) -> Judged {
        for machine in on {
            let node = machine.spec.id;
            let left: Vec<_> = machine
                .pins()
                .into_iter()
                .filter(|(owner, _)| owner == change)
                .map(|(_, row)| row.to_string())
                .collect();
            require!(self, NoPinLeft, left.is_empty(), "{change} is over, and still pins {left:?} on {node}");
        }
        Ok(())
    }

    /// Whether a row is out of service by no doing of the change's.
    pub(super) fn is_kept_out(&self, change: &ChangeId, node: &NodeSpec, row: &RowId) -> bool {
        let Some(now) = self.nodes[&node.id].now(row) else { return false };
        let theirs = |touched: &Duration| {
            self.baselines(change, node, row, *touched, |it| it.admin).iter().any(|it| *it != Admin::Ready)
        };
        now.own.weight == 0
            || now.effective > now.own.admin
            || (now.own.admin != Admin::Ready
                && self.accounts[change].touched.get(&(node.id, row.clone())).is_none_or(theirs))
    }
}
