//! What each exit code promises.
//!
//! A node can change between a run's last look and its exit. So exit 0 promises that each row was
//! as asked at some moment after the run's waves were over.

use super::history::Sample;
use std::time::Duration;

use super::{
    Judge, Judged, Violation,
    account::{Account, Ask, Hold, HoldKey, Phase},
    history::Author,
};
use crate::{
    model::{Admin, ChangeId, Field, Part, RowId, Value},
    sim::{
        command::{Verb, flag},
        fleet::{Fleet, Machine},
        scenario::{NodeId, NodeSpec, NodeTrait},
        trace::Pid,
    },
};

/// A record reaches the store up to this long after the run has gone on.
const RECORDING: Duration = Duration::from_millis(50);

/// The holds and the stops that a promise vouches for.
type Vouched = (Vec<(HoldKey, Hold)>, Vec<NodeId>);

impl Judge {
    pub(super) fn ended(&mut self, pid: Pid, exit: Option<u8>, fleet: &Fleet) -> Judged {
        self.run_mut(pid).ended = Some((self.now, exit));
        let run = self.run(pid);
        let Some(exit) = exit else { return Ok(()) };
        let expected = matches!(exit, 0 | 3..=5 | 130 | 143) || (exit == 2 && self.inventory_broke);
        require!(self, NoInternalError, expected, "{pid} exited {exit}");
        if matches!(exit, 2 | 3) {
            require!(self, RefusedIsUntouched, !run.wrote, "{pid} exited {exit} after it had written");
        }
        if exit == 143 && matches!(run.command.verb, Verb::Roll | Verb::RollNodes) && !self.interrupted {
            require!(
                self,
                EverythingEnds,
                !(run.wrote && run.is_in_a_batch),
                "SIGTERM has ended {pid} in the middle of a batch"
            );
        }
        if self.had_it_easy(pid, fleet) {
            require!(self, RoutineFaultsPass, exit != 4, "{pid} exited 4, and nothing unusual has happened");
        }
        if exit == 0 { self.runbook_is_over(pid).and_then(|()| self.done(pid, fleet)) } else { Ok(()) }
    }

    /// Where another run has turned the change meanwhile, the promise is about the change as this run had it.
    pub(super) fn done(&mut self, pid: Pid, fleet: &Fleet) -> Judged {
        let run = self.run(pid);
        let Some(account) =
            self.accounts.get(&run.command.change).filter(|_| run.command.verb != Verb::WatchForever)
        else {
            return Ok(());
        };
        run.owes.clone()?;
        if let Some((_, stood)) = run.overtaken.first() {
            // One that only looks may have read the change at any of those times.
            let only_looks = run.moves == 0 || flag!(run.command, For).is_some();
            let mut versions = run.overtaken.iter().take(if only_looks { usize::MAX } else { 1 });
            let kept = versions.any(|(then, stood)| stood.is_ok() || self.promise(pid, then, fleet).is_ok())
                || (only_looks && self.promise(pid, account, fleet).is_ok());
            return if kept { Ok(()) } else { stood.clone() };
        }
        let (holds, stops) = self.promise(pid, account, fleet)?;
        let (change, vouches) =
            (run.command.change.clone(), !matches!(run.command.verb, Verb::Verify | Verb::Watch));
        if let Some(account) = self.accounts.get_mut(&change).filter(|_| vouches) {
            holds.into_iter().for_each(|(key, hold)| _ = account.holds.entry(key).or_insert(hold));
            account.stops.extend(stops);
        }
        let latest = fleet
            .machines
            .values()
            .filter_map(|machine| Some((machine, *self.nodes[&machine.spec.id].loads.last()?)));
        latest.into_iter().try_for_each(|(machine, load)| self.done_stands(pid, machine, load))
    }

    /// When the run's watch was over, if it has one and that has come.
    fn watched_until(&self, pid: Pid) -> Option<Duration> {
        let run = self.run(pid);
        let length = flag!(run.command, For).filter(|_| run.command.verb != Verb::Drill)?;
        Some(run.waves_ended.unwrap_or(run.began) + length.0).filter(|ends| *ends <= self.now)
    }

    /// The earliest that the run can have taken the look on which its verdict rests.
    pub(super) fn last_look(&self, pid: Pid) -> Duration {
        self.watched_until(pid).unwrap_or(self.run(pid).advanced).saturating_sub(RECORDING)
    }

    /// What an exit 0 of the run says, if the change is as `account` has it.
    pub(super) fn promise(&self, pid: Pid, account: &Account, fleet: &Fleet) -> Result<Vouched, Violation> {
        let (run, since) = (self.run(pid), self.last_look(pid));
        let nothing = |judged: Judged| judged.map(|()| Vouched::default());
        match (run.command.verb, account.phase) {
            (Verb::Watch, _) if self.watched_until(pid).is_none() || account.phase != Phase::Open => {
                return nothing(Ok(()));
            }
            (Verb::Release, _) if flag!(run.command, Node).is_none() => {
                return nothing(self.no_pins(&run.command.change, fleet.machines.values()));
            }
            (Verb::Unpin | Verb::Release | Verb::WatchForever, _) | (_, Phase::Released) => {
                return nothing(Ok(()));
            }
            (_, Phase::Restoring | Phase::Restored) if run.part.is_none() => {
                self.restored(pid, account, &|_| true, since, fleet)?;
                return nothing(if run.moves > 0 { self.all_deployed(pid, account, fleet) } else { Ok(()) });
            }
            _ => {}
        }
        if let Some(part) = &run.part {
            let is_in_it = |node: NodeId| matches!(part, Part::Nodes(nodes) if nodes.iter().any(|name| NodeId::named(name) == node));
            return nothing(self.restored(pid, account, &is_in_it, since, fleet));
        }
        let vouched = self.as_asked(pid, account, since, fleet)?;
        // A step answers for its change's earlier holds too, but adhoc steps are strangers.
        if !(run.taken_on && run.command.change.is_adhoc()) {
            self.earlier_holds_stand(pid, account, since, fleet)?;
        }
        for ((node, row, field), hold) in
            account.undone.iter().filter(|_| run.command.verb == Verb::Reapply && run.taken_on)
        {
            let is_asked_otherwise = account
                .live()
                .iter()
                .filter(|ask| ask.decides(&fleet.machines[node].spec, row, *field))
                .any(|ask| ask.command.value() != Some(hold.want));
            let held = is_asked_otherwise || self.nodes[node].has_been(row, since, |it| hold.stands(it));
            require!(self, DoneIsDone, held, "{pid} exited 0 with {row} on {node} not held again");
        }
        self.colleagues_prevail(pid)?;
        if run.command.verb == Verb::Drain
            && flag!(run.command, Wait).is_some()
            && flag!(run.command, For).is_none()
        {
            self.is_idle(pid, since, fleet)?;
        }
        Ok(vouched)
    }

    /// Every node and row is as the run's own steps ask, or if it has none, as all the live ones do.
    pub(super) fn as_asked(
        &self,
        pid: Pid,
        account: &Account,
        since: Duration,
        fleet: &Fleet,
    ) -> Result<Vouched, Violation> {
        let judged = |ask: &Ask| ask.run == pid || !self.run(pid).taken_on;
        let (mut holds, mut stops) = Vouched::default();
        for machine in fleet.machines.values() {
            let (spec, node) = (&machine.spec, machine.spec.id);
            let reaches = |ask: &&Ask| judged(ask) && ask.reaches(spec) && self.has_to_reach(ask, pid, node);
            let shutdowns =
                || account.live().iter().filter(|ask| ask.command.verb == Verb::Shutdown).filter(reaches);
            if shutdowns().next().is_some() {
                self.is_stopped(pid, machine, since)?;
                stops.extend(shutdowns().any(|ask| ask.nodes.contains(&node)).then_some(node));
            }
            self.has_its_entries(pid, account, reaches, machine, since)?;
            for ask in account.live().iter().filter(reaches) {
                self.has_its_share(pid, (account, ask), machine, since)?;
            }
            for (row, field) in
                self.nodes[&node].rows().flat_map(|row| [(row, Field::State), (row, Field::Weight)])
            {
                if let Some(ask) =
                    account.live().iter().rfind(|ask| ask.decides(spec, row, field)).filter(reaches)
                {
                    let hold = self.is_as_asked(pid, account, ask, (machine, row), since, fleet)?;
                    holds.extend(hold.map(|hold| ((node, row.clone(), field), hold)));
                }
            }
        }
        Ok((holds, stops))
    }

    /// A worker that had read its files before the run's last look has come up, before its exit 0 or after.
    pub(super) fn done_stands(
        &self,
        pid: Pid,
        machine: &Machine,
        (read, came_up): (Duration, Duration),
    ) -> Judged {
        let (run, node, history) = (self.run(pid), machine.spec.id, &self.nodes[&machine.spec.id]);
        let Some((change, account)) = self
            .accounts
            .get_key_value(&run.command.change)
            .filter(|_| run.command.verb != Verb::WatchForever)
        else {
            return Ok(());
        };
        let was_under_way = read + RECORDING < run.advanced && run.advanced < came_up;
        // News of the reload may be stuck on its way from the master.
        if !was_under_way || history.disturbed >= read || run.moves == 0 || self.watched_until(pid).is_some()
        {
            return Ok(());
        }
        for (_, row, field) in account.touched.keys().filter(|key| key.0 == node) {
            let entries = history.since(row, came_up);
            let Some(before) =
                entries.first().filter(|it| it.at < came_up).or(entries.first()).and_then(|it| it.sample)
            else {
                continue;
            };
            let stands = |now: Sample| match account.holds.get(&(node, row.clone(), *field)) {
                Some(hold) => hold.asked < run.began || hold.stands(now),
                None if account.phase != Phase::Restored
                    || self.is_asked_for_by_another(change, &machine.spec, row) =>
                {
                    true
                }
                None if *field == Field::State => now.own.admin <= before.own.admin || now.disabled,
                None => [before.own.weight, now.configured].contains(&now.own.weight),
            };
            let stood = history.has_been(row, came_up + Duration::from_nanos(1), stands)
                || history.meddlings(row, run.began) > 0;
            require!(
                self,
                DoneStands,
                stood,
                "a reload that was under way has undone the exit 0 of {pid}, for {row} on {node}"
            );
        }
        Ok(())
    }

    pub(super) fn is_asked_for_by_another(&self, change: &ChangeId, node: &NodeSpec, row: &RowId) -> bool {
        self.accounts
            .iter()
            .filter(|(id, _)| *id != change)
            .flat_map(|(_, other)| &other.asks)
            .any(|ask| ask.selects(node, row))
    }

    /// A step has to reach the nodes that it selected, and a hold those that have joined since.
    fn has_to_reach(&self, ask: &Ask, pid: Pid, node: NodeId) -> bool {
        let run = self.run(pid);
        let joined = run.listed.contains(&node) && self.nodes[&node].inventory_edited < run.began;
        ask.nodes.contains(&node)
            || (joined && ask.command.verb != Verb::Ready && !ask.command.change.is_adhoc())
    }

    fn is_stopped(&self, pid: Pid, machine: &Machine, since: Duration) -> Judged {
        let (node, history) = (machine.spec.id, &self.nodes[&machine.spec.id]);
        let stopped = history.down.is_some() || history.came_up >= since;
        require!(self, DoneIsDone, stopped, "{pid} exited 0 with HAProxy running on {node}");
        // A watcher may have stopped it again since.
        let lingers = machine.lingering.is_some_and(|(_, until)| until > self.now)
            && history.came_up < self.run(pid).began;
        let by_it = history.down.is_some_and(|(_, by)| by == Some(pid));
        let first_stop = history.came_up.is_zero() && history.down_ever_since(since);
        require!(
            self,
            DoneIsDone,
            !(lingers && (by_it || first_stop)),
            "{pid} exited 0 with HAProxy's processes left on {node}"
        );
        Ok(())
    }

    /// Returns the hold that the exit vouches for.
    fn is_as_asked(
        &self,
        pid: Pid,
        account: &Account,
        ask: &Ask,
        (machine, row): (&Machine, &RowId),
        since: Duration,
        fleet: &Fleet,
    ) -> Result<Option<Hold>, Violation> {
        let (spec, node, history) = (&machine.spec, machine.spec.id, &self.nodes[&machine.spec.id]);
        let Some(want) = ask.command.value() else { return Ok(None) };
        let origin = history.now(row).and_then(|it| it.origin);
        let hold = Hold {
            want,
            addresses: if ask.command.selects_row(row) { Vec::new() } else { ask.follows.clone() },
            since: self.now,
            asked: ask.began,
            origin: origin.filter(|_| !history.has_been(row, ask.began, |it| it.origin != origin)),
            pinned: machine.state_file_listed && !spec.has(NodeTrait::DumpsState),
        };
        // A row that a roll has only followed its machine to is judged under the command.
        let is_named = ask.command.selects_row(row) || !ask.command.addresses().is_empty();
        let present =
            history.present_since(row, ask.began) && (hold.addresses.is_empty() || hold.origin.is_some());
        let (is_adhoc, is_ready) = (ask.command.change.is_adhoc(), want == Value::State(Admin::Ready));
        // `adhoc` lets go of what is as usual, and once it holds nothing its steps select no new rows.
        let is_let_go = is_adhoc && (is_ready || want.field() == Field::Weight);
        if !is_named || (is_ready && !present) || (is_adhoc && ask.run != pid && (is_let_go || !present)) {
            return Ok(None);
        }
        let shut_down = account.since_opened().iter().any(|ask| ask.stops(spec));
        require!(
            self,
            DoneIsDone,
            shut_down || !history.down_ever_since(since),
            "{pid} exited 0 with {node} down"
        );
        require!(
            self,
            DoneIsDone,
            history.has_been(row, since, |it| hold.stands(it)),
            "{pid} exited 0 with {row} on {node} not at {want}"
        );
        self.gets_no_request(pid, machine, row, &hold, since, fleet)?;
        Ok((present && !is_ready && !is_let_go && ask.nodes.contains(&node)).then_some(hold))
    }

    /// A row in MAINT gets none from clients that persist, nor from a worker in `grace`.
    fn gets_no_request(
        &self,
        pid: Pid,
        machine: &Machine,
        row: &RowId,
        hold: &Hold,
        since: Duration,
        fleet: &Fleet,
    ) -> Judged {
        let (node, history) = (machine.spec.id, &self.nodes[&machine.spec.id]);
        let stayed = history.since(row, since).len() <= 2
            && history.replaced < since
            && history.disturbed < since
            && history.left.is_none();
        let daemon = machine.daemon.as_ref().filter(|_| {
            stayed
                && hold.want == Value::State(Admin::Maint)
                && hold.addresses.is_empty()
                && self.run(pid).taken_on
        });
        for worker in
            daemon.into_iter().flat_map(|daemon| daemon.workers()).filter(|worker| worker.listening(self.now))
        {
            let Some(server) = worker.servers.find(row).map(|at| &worker.servers[at]) else { continue };
            let is_reached = match worker.stopping {
                None => fleet.origins.busy && server.in_maint.is_some_and(|(_, had)| had > 0),
                Some(_) => {
                    machine.spec.has(NodeTrait::MasterSocket)
                        && server.usable()
                        && history.now(row).is_some_and(|it| it.origin == server.origin && hold.stands(it))
                }
            };
            require!(
                self,
                DoneIsDone,
                !is_reached,
                "{pid} exited 0 while worker {} sends requests to {row} on {node}",
                worker.pid
            );
        }
        Ok(())
    }

    fn earlier_holds_stand(&self, pid: Pid, account: &Account, since: Duration, fleet: &Fleet) -> Judged {
        for ((node, row, field), hold) in &account.holds {
            let (history, spec) = (&self.nodes[node], &fleet.machines[node].spec);
            let held = history.has_been(row, since, |it| hold.stands(it));
            require!(self, DoneIsDone, held, "{pid} exited 0 with the hold on {row} on {node} lapsed");
            if *field == Field::Weight
                || hold.origin.is_none()
                || history.has_been(row, since, |it| it.origin == hold.origin)
            {
                continue;
            }
            let unselected =
                |other: &&RowId| !account.since_opened().iter().any(|ask| ask.selects(spec, other));
            for other in history.rows().filter(|other| other.backend == row.backend).filter(unselected) {
                let spared = history
                    .has_been(other, since, |it| it.origin != hold.origin || it.effective != Admin::Ready);
                require!(
                    self,
                    DoneIsDone,
                    spared,
                    "{pid} exited 0 while the machine of {row} on {node} serves as {other}"
                );
            }
        }
        Ok(())
    }

    /// No command is conditional, so a run can only notice and put back what it has lowered. That
    /// takes the reply to its write.
    fn colleagues_prevail(&self, pid: Pid) -> Judged {
        for (node, row, at) in self.run(pid).lowered.iter().filter(|_| !self.lossy) {
            let history = &self.nodes[node];
            let later = history.since(row, *at).iter().skip(1);
            if history.replaced < *at
                && later.skip_while(|it| it.by == Author::Colleague).all(|it| it.by == Author::Run(pid))
            {
                let back = history.now(row).is_none_or(|it| it.own.admin == Admin::Maint);
                require!(
                    self,
                    ColleaguesStateStays,
                    back,
                    "{pid} lowered a colleague's MAINT of {row} on {node}"
                );
            }
        }
        Ok(())
    }

    fn is_idle(&self, pid: Pid, since: Duration, fleet: &Fleet) -> Judged {
        let run = self.run(pid);
        let selected = |machine: &&Machine| {
            run.listed.contains(&machine.spec.id) && run.command.selects_node(&machine.spec)
        };
        for machine in fleet.machines.values().filter(selected) {
            let (node, history) = (machine.spec.id, &self.nodes[&machine.spec.id]);
            for worker in machine.daemon.iter().flat_map(|daemon| daemon.workers()) {
                let drained = |at: &usize| {
                    let row = &worker.servers[*at].line.row;
                    (run.command.selects_row(row)
                        || worker.servers[*at].origin.is_some_and(|it| run.command.addresses().contains(&it)))
                        && history.present_since(row, run.began)
                };
                let rows: Vec<_> = (0..worker.servers.all.len())
                    .filter(drained)
                    .flat_map(|at| worker.servers.with_trackers(at))
                    .collect();
                let mut open =
                    worker.sessions.iter().filter(|it| it.opened < since).filter_map(|it| it.server);
                let busy =
                    open.find(|at| rows.contains(at)).map(|at| worker.servers[at].line.row.to_string());
                require!(
                    self,
                    DrainedIsIdle,
                    busy.is_none(),
                    "{pid} exited 0 with a session on {} on {node}",
                    busy.unwrap_or_default()
                );
            }
        }
        Ok(())
    }
}
