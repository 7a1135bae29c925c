//! What the exit 0 of a restore promises.

use std::sync::Arc;
use std::time::Duration;

use super::{
    Judge, Judged,
    account::{Account, Ask, Phase},
    history::{Author, Entry, Sample},
};
use crate::sim::scenario::NodeTrait;
use crate::{
    model::{Admin, ChangeId, Field, RowId},
    sim::{
        command::Verb,
        fleet::{Fleet, Machine},
        haproxy::RowState,
        scenario::{NodeId, NodeSpec},
        trace::Pid,
    },
};

impl Judge {
    pub(super) fn restored(
        &self,
        pid: Pid,
        account: &Account,
        asked: &dyn Fn(NodeId) -> bool,
        since: Duration,
        fleet: &Fleet,
    ) -> Judged {
        let change = &self.run(pid).command.change;
        for ((node, row, field), touched) in account.touched.iter().filter(|((node, ..), _)| asked(*node)) {
            let (history, spec) = (&self.nodes[node], &fleet.machines[node].spec);
            // An adhoc step that asks for nothing unusual has let go of the row, whatever it was before.
            let lets_go =
                |ask: &Ask| matches!(ask.command.verb, Verb::Ready | Verb::Weight) && ask.selects(spec, row);
            if change.is_adhoc() && account.since_opened().iter().any(lets_go) {
                continue;
            }
            let another_has_it_out = || {
                self.accounts
                    .iter()
                    .any(|(id, other)| id != change && other.asks.iter().any(|ask| ask.stops(spec)))
            };
            require!(
                self,
                BackAtBaseline,
                !history.down_ever_since(since) || another_has_it_out(),
                "{pid} exited 0 with {node} down"
            );
            if let Some(worker) = fleet.machines[node]
                .daemon
                .as_ref()
                .map(|it| &it.current)
                .filter(|it| it.started < since && self.run(pid).moves > 0)
            {
                let is_known = Arc::ptr_eq(&worker.config, &fleet.machines[node].config)
                    && !spec.has(NodeTrait::DumpsState)
                    && !self.is_asked_for_by_another(change, spec, row);
                let port = worker
                    .servers
                    .find(row)
                    .filter(|at| is_known && worker.servers[*at].origin.is_some())
                    .map(|at| worker.servers[at].port);
                require!(
                    self,
                    BackAtBaseline,
                    port.is_none_or(|port| port == worker.config.port),
                    "{pid} exited 0 with {row} on {node} at its old port"
                );
            }
            let is = history.now(row).map(|it| it.own);
            if *field == Field::Weight {
                // `None` is the configured weight, which follows the config.
                let weights = self.baselines(change, account, spec, row, *touched, |it| {
                    Some(it.own.weight).filter(|weight| *weight != it.configured)
                });
                let is_anothers = self.is_asked_for_by_another(change, spec, row);
                // Once it is back, a reload takes a colleague's weight away as it would have without the change.
                let last_write = history
                    .since(row, *touched)
                    .iter()
                    .rfind(|it| matches!(it.by, Author::Run(_)))
                    .and_then(|it| it.sample);
                let was_back = last_write.is_some_and(|it| weights.contains(&Some(it.own.weight)));
                let back = history.has_been(row, since, |it| {
                    weights.iter().any(|weight| weight.unwrap_or(it.configured) == it.own.weight)
                        || ((is_anothers || was_back) && it.own.weight == it.configured)
                });
                require!(
                    self,
                    BackAtBaseline,
                    back,
                    "{pid} exited 0 with {row} on {node} as {is:?}, not {weights:?}"
                );
                continue;
            }
            let mut admins = self.baselines(change, account, spec, row, *touched, |it| it.own.admin);
            // A restore leaves a row that the config has disabled, and a later step finds it so. A slot that its
            // machine has left is the config's again.
            let disabled = fleet.machines[node].config.lines().any(|line| line.row == *row && line.disabled)
                || history.now(row).is_some_and(|it| it.disabled);
            let is_let_go = self.run(pid).moves == 0
                || self.is_asked_for_by_another(change, spec, row)
                || account
                    .since_opened()
                    .iter()
                    .all(|ask| ask.command.verb == Verb::Weight || !ask.command.selects_row(row));
            // A change of weights alone leaves the state to the config.
            if account
                .since_opened()
                .iter()
                .filter(|ask| ask.selects(spec, row))
                .all(|ask| ask.command.verb == Verb::Weight)
                && (disabled || !account.since_opened().iter().any(|ask| ask.stops(spec)))
            {
                admins.push(if disabled { Admin::Maint } else { Admin::Ready });
            }
            admins.extend(
                (disabled
                    && (is_let_go
                        || account.is_undoing
                        || !account.went_back_out.is_empty()
                        || account.asks.iter().any(|ask| ask.turned_back)))
                .then_some(Admin::Maint),
            );
            // A MAINT that was only the config's follows the config.
            let was_disabled =
                self.baselines(change, account, spec, row, *touched, |it| it.disabled).contains(&true);
            admins.extend(
                (was_disabled && history.has_been(row, self.run(pid).began, |it| !it.disabled))
                    .then_some(Admin::Ready),
            );
            let mut agents = self.baselines(change, account, spec, row, *touched, |it| it.own.agent_muted);
            // A row that is shared stays with the change that still has it, or has that one's baseline.
            for (id, other) in self.accounts.iter().filter(|(id, _)| *id != change) {
                admins.extend(
                    other.holds.get(&(*node, row.clone(), Field::State)).map(|hold| hold.want.admin()),
                );
                // One that is being restored has its rows until their wave.
                let holding =
                    if other.phase == Phase::Restoring { other.since_opened() } else { other.live() };
                let deciding = holding
                    .iter()
                    .rfind(|ask| ask.decides(spec, row, Field::State) && self.run(pid).moves == 0);
                admins.extend(deciding.and_then(|ask| ask.command.verb.target()));
                let shares = |ask: &&Ask| {
                    ask.selects(spec, row) && (ask.shares() || account.since_opened().iter().any(Ask::shares))
                };
                let Some(ask) = other.asks.iter().rfind(shares) else { continue };
                admins.extend(self.baselines(id, other, spec, row, ask.began, |it| it.own.admin));
                let found = other
                    .asks
                    .iter()
                    .filter(shares)
                    .filter_map(|ask| history.since(row, ask.began).first()?.sample);
                admins.extend(found.map(|it| it.own.admin));
                if other.is_open() || other.turned.is_some_and(|(_, at)| at >= self.run(pid).began) {
                    admins.extend([Admin::Drain, Admin::Maint]);
                    agents.push(true);
                }
            }
            // The pin of another change's weight of 0 starts the row out of service, where the weight keeps it.
            let was_unweighed = || {
                let others = self.accounts.iter().filter(|(id, _)| *id != change);
                spec.has(NodeTrait::Pins)
                    && history.since(row, Duration::ZERO).iter().any(|entry| {
                        entry.by == Author::Worker
                            && entry
                                .sample
                                .is_some_and(|it| it.own.weight == 0 && it.own.admin != Admin::Ready)
                            && history.states_set_by_others(row, entry.at).next().is_none()
                    })
                    && others
                        .flat_map(|(_, other)| &other.asks)
                        .any(|ask| ask.decides(spec, row, Field::Weight))
            };
            let back = history.has_been(row, since, |it| {
                (admins.contains(&it.own.admin) || (it.own.admin == Admin::Ready && was_unweighed()))
                    && (!it.own.agent_muted || agents.contains(&true))
            });
            require!(
                self,
                BackAtBaseline,
                back,
                "{pid} exited 0 with {row} on {node} as {is:?}, not {admins:?}"
            );
        }
        let machines = || {
            fleet
                .machines
                .values()
                .filter(|machine| asked(machine.spec.id) && !account.released.contains(&machine.spec.id))
        };
        for machine in machines().filter(|_| account.turned.is_some_and(|(by, _)| by == pid)) {
            if let Some(ask) = account.since_opened().iter().find(|ask| ask.stops(&machine.spec)) {
                self.serves_again(pid, machine)?;
                self.lost_nothing(pid, account, ask, machine)?;
            }
        }
        self.no_pins(change, machines())
    }

    /// The values that a field may rightly be restored to: the one that it had when the change came,
    /// and any that somebody else has given it since.
    fn baselines<T: PartialEq>(
        &self,
        change: &ChangeId,
        account: &Account,
        node: &NodeSpec,
        row: &RowId,
        touched: Duration,
        field: fn(Sample) -> T,
    ) -> Vec<T> {
        let Some(first) = account.since_opened().iter().find(|ask| ask.selects(node, row) || ask.stops(node))
        else {
            return Vec::new();
        };
        let shared = self.is_asked_for_by_another(change, node, row);
        // A watcher also gives a node that another change returns its earlier states.
        let is_anothers_node = || {
            let others = self.accounts.iter().filter(|(id, _)| *id != change);
            others.flat_map(|(_, other)| &other.asks).any(|ask| ask.stops(node))
        };
        let by_another = |entry: &Entry| match entry.by {
            Author::Colleague | Author::Agent => true,
            Author::Worker => entry.at <= touched || !account.went_back_out.is_empty(),
            Author::Run(_) if entry.at < touched => true,
            Author::Run(pid) if self.run(pid).command.verb == Verb::WatchForever => {
                shared || is_anothers_node()
            }
            // A node that returns from a shutdown is given the other changes' holds.
            Author::Run(pid) => {
                self.run(pid).command.change != *change
                    || (shared && account.since_opened().iter().any(|ask| ask.stops(node)))
            }
        };
        let (mut values, mut last) = (Vec::new(), None);
        for entry in self.nodes[&node.id].since(row, first.began) {
            let value = || entry.sample.map(field);
            if value() != last && (entry.at < first.began || by_another(entry)) {
                values.extend(value());
            }
            last = value();
        }
        let is_ours = |at: &Duration| {
            self.nodes[&node.id]
                .since(row, *at)
                .first()
                .is_some_and(|it| matches!(it.by, Author::Run(_)) && it.at >= touched)
        };
        let found = |at: &Duration| self.nodes[&node.id].since(row, *at).first()?.sample;
        values.extend(account.went_back_out.iter().filter(|at| !is_ours(at)).filter_map(found).map(field));
        values
    }

    fn serves_again(&self, pid: Pid, machine: &Machine) -> Judged {
        let (node, history) = (machine.spec.id, &self.nodes[&machine.spec.id]);
        let change = &self.run(pid).command.change;
        let mut others =
            self.accounts.iter().filter(|(id, _)| *id != change).flat_map(|(_, other)| &other.asks);
        // Another change may have the node by now, or have been released with it out.
        if others.any(|ask| ask.stops(&machine.spec)) || self.accounts[change].released.contains(&node) {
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
        if history.replaced >= shutdown.began
            || history.config_edited
            || account.released.contains(&spec.id)
            || strangers
        {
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
            self.baselines(change, &self.accounts[change], node, row, *touched, |it| it.own.admin)
                .iter()
                .any(|it| *it != Admin::Ready)
        };
        now.own.weight == 0
            || now.effective > now.own.admin
            || (now.own.admin != Admin::Ready
                && self.accounts[change]
                    .touched
                    .get(&(node.id, row.clone(), Field::State))
                    .is_none_or(theirs))
    }
}
