//! What each exit code promises.
//!
//! A node can change between a run's last look and its exit. So exit 0 promises that each row was
//! as asked at some moment after the run's waves were over.

use std::time::Duration;

use super::{
    Judge, Judged,
    account::{Account, Ask, Hold, Phase},
    history::Author,
    require,
};
use crate::{
    model::{Admin, RowId},
    sim::{
        command::{Verb, flag},
        fleet::{Fleet, Machine},
        scenario::{NodeId, NodeTrait},
        trace::Pid,
    },
};

/// A record reaches the store up to this long after the run has gone on.
const RECORDING: Duration = Duration::from_millis(50);
/// More routine faults than this in one run may use up its patience.
const MOST_ROUTINE_FAULTS: usize = 3;

type Vouched = Vec<((NodeId, RowId), Hold)>;

impl Judge {
    pub(super) fn ended(&mut self, pid: Pid, exit: Option<u8>, fleet: &Fleet) -> Judged {
        self.run_mut(pid).ended = Some((self.now, exit));
        let run = self.run(pid);
        let Some(exit) = exit else { return Ok(()) };
        let expected = matches!(exit, 0 | 3..=5 | 130) || (exit == 2 && self.inventory_broke);
        require!(self, NoInternalError, expected, "{pid} exited {exit}");
        if matches!(exit, 2 | 3) {
            require!(self, RefusedIsUntouched, !run.wrote, "{pid} exited {exit} after it had written");
        }
        if self.had_it_easy(pid, fleet) {
            require!(self, RoutineFaultsPass, exit != 4, "{pid} exited 4, and nothing unusual has happened");
        }
        if exit == 0 { self.done(pid, fleet) } else { Ok(()) }
    }

    /// Whether nothing in the scenario so far gives the run a reason to fail.
    fn had_it_easy(&self, pid: Pid, fleet: &Fleet) -> bool {
        let run = self.run(pid);
        let plain_rows = || {
            let mut lines = fleet.machines.values().take(1).flat_map(|machine| machine.config.lines());
            lines.all(|line| line.origin.is_some() && !line.disabled)
        };
        // A connection that was cut can keep an old worker alive for longer than a wait lasts.
        let sessions_can_be_counted = || {
            flag!(run.command, Wait).is_none()
                || self.faults == 0
                || fleet.machines.values().all(|it| it.spec.has(NodeTrait::MasterSocket))
        };
        self.only_routine_faults
            && self.faults - run.faults_before <= MOST_ROUTINE_FAULTS
            && self.one_operator
            && self.runs.iter().all(|it| it.command.verb != Verb::Reapply)
            && !self.guarded
            && matches!(run.command.verb, Verb::Drain | Verb::Maint | Verb::Shutdown | Verb::Restore)
            && flag!(run.command, For).is_none()
            && self.accounts.iter().all(|(id, account)| {
                (*id == run.command.change || !account.is_open()) && !account.ever_released
            })
            && self
                .accounts
                .get(&run.command.change)
                .is_some_and(|account| account.turned.is_some_and(|(by, _)| by == pid))
            && self.runs.iter().all(|it| it.command.verb != Verb::Ready)
            && fleet.machines.values().all(|machine| !machine.spec.has(NodeTrait::DumpsState))
            && plain_rows()
            && !(run.command.verb.target().is_some()
                && fleet.machines.keys().any(|node| self.nodes[node].down.is_some()))
            && sessions_can_be_counted()
            && !self.missed_a_reload(pid, fleet)
    }

    /// Without the master socket, a drain cannot see a reload that is under way as it ends. That may
    /// load the MAINT pin of an earlier step, which a later run cannot tell from a colleague's MAINT.
    fn missed_a_reload(&self, pid: Pid, fleet: &Fleet) -> bool {
        let earlier = &self.runs[..pid.0 as usize - 1];
        let after_maint = earlier.iter().skip_while(|run| run.command.verb != Verb::Maint);
        let blind = |machine: &&Machine| {
            machine.spec.has(NodeTrait::Pins) && !machine.spec.has(NodeTrait::MasterSocket)
        };
        after_maint.filter(|run| run.command.verb == Verb::Drain).any(|run| {
            let mut loads =
                fleet.machines.values().filter(blind).flat_map(|it| &self.nodes[&it.spec.id].loads);
            loads
                .any(|(read, came_up)| Some(*read) <= run.waves_ended && run.advanced <= *came_up + RECORDING)
        })
    }

    fn done(&mut self, pid: Pid, fleet: &Fleet) -> Judged {
        let run = self.run(pid);
        let (verb, change) = (run.command.verb, run.command.change.clone());
        let Some(account) = self.accounts.get(&change).filter(|_| verb != Verb::WatchForever) else {
            return Ok(());
        };
        // Another run has asked for something else since.
        if account.turned.is_some_and(|(by, at)| by != pid && at >= run.began) {
            return Ok(());
        }
        let watch_ends =
            flag!(run.command, For).map(|length| run.waves_ended.unwrap_or(run.began) + length.0);
        let watched_until = watch_ends.filter(|ends| *ends <= self.now);
        let since = watched_until.unwrap_or(run.advanced).saturating_sub(RECORDING);
        match (verb, account.phase) {
            (Verb::Watch, _) if watched_until.is_none() || account.phase != Phase::Open => return Ok(()),
            (Verb::Release, _) => return self.no_pins(&change, fleet.machines.values()),
            (Verb::Unpin, _) | (_, Phase::Released) => return Ok(()),
            (Verb::Reapply, Phase::Open) if account.turned.is_some_and(|(by, _)| by == pid) => {
                return self.reapplied(pid, account, since);
            }
            (Verb::Reapply, _) => return Ok(()),
            (Verb::Restore, _) | (_, Phase::Restoring | Phase::Restored) => {
                return self.restored(pid, since, fleet);
            }
            (_, Phase::Open) => {}
        }
        let judged = |ask: &Ask| ask.run == pid || !verb.is_step();
        let (mut holds, mut stops) = (Vouched::new(), Vec::new());
        for machine in fleet.machines.values() {
            let node = machine.spec.id;
            let reaches = |ask: &Ask| judged(ask) && self.has_to_reach(ask, pid, node);
            if account.live().iter().any(|ask| ask.stops(&machine.spec) && reaches(ask)) {
                self.is_stopped(pid, machine, since)?;
                stops.extend(
                    account
                        .live()
                        .iter()
                        .any(|ask| ask.stops(&machine.spec) && ask.nodes.contains(&node))
                        .then_some(node),
                );
            }
            for row in self.nodes[&node].rows() {
                let decider = account.live().iter().rfind(|ask| ask.selects(&machine.spec, row));
                if let Some(ask) = decider.filter(|ask| reaches(ask)) {
                    let hold = self.is_as_asked(pid, account, ask, machine, row, since)?;
                    holds.extend(hold.map(|hold| ((node, row.clone()), hold)));
                }
            }
        }
        // A step answers for its change's earlier holds too, but adhoc steps are strangers.
        if !verb.is_step() || !change.is_adhoc() {
            self.earlier_holds_stand(pid, account, since, fleet)?;
        }
        self.colleagues_prevail(pid)?;
        if verb == Verb::Drain && flag!(run.command, Wait).is_some() && watch_ends.is_none() {
            self.is_idle(pid, since, fleet)?;
        }
        if let Some(account) =
            self.accounts.get_mut(&change).filter(|_| verb.is_step() || verb == Verb::Resume)
        {
            holds.into_iter().for_each(|(key, hold)| _ = account.holds.entry(key).or_insert(hold));
            account.stops.extend(stops);
        }
        Ok(())
    }

    fn reapplied(&self, pid: Pid, account: &Account, since: Duration) -> Judged {
        for ((node, row), hold) in
            account.undone.iter().filter(|((node, _), _)| self.run(pid).listed.contains(node))
        {
            let held = self.nodes[node].has_been(row, since, |it| it.effective >= hold.level);
            require!(self, DoneIsDone, held, "{pid} exited 0 with {row} on {node} not held again");
        }
        Ok(())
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
        machine: &Machine,
        row: &RowId,
        since: Duration,
    ) -> Result<Option<Hold>, super::Violation> {
        let (spec, node) = (&machine.spec, machine.spec.id);
        let (history, level) = (&self.nodes[&node], ask.command.verb.target().unwrap_or(Admin::Ready));
        let shut_down = account.since_opened().iter().any(|ask| ask.stops(spec));
        let present = history.present_since(row, ask.began);
        if level == Admin::Ready {
            // An adhoc `ready` lets go of the row, so only its own run answers for it.
            if present && (ask.run == pid || !ask.command.change.is_adhoc()) {
                let ready = history.has_been(row, since, |it| it.own.admin == Admin::Ready);
                require!(self, DoneIsDone, ready, "{pid} exited 0 with {row} on {node} not ready");
            }
            return Ok(None);
        }
        // Once `ready` has ended all that adhoc held, its steps select no new rows.
        if !present && ask.run != pid && ask.command.change.is_adhoc() {
            return Ok(None);
        }
        require!(
            self,
            DoneIsDone,
            shut_down || !history.down_ever_since(since),
            "{pid} exited 0 with {node} down"
        );
        let held = history.has_been(row, since, |it| it.effective >= level);
        require!(self, DoneIsDone, held, "{pid} exited 0 with {row} on {node} not in {level}");
        let origin = history.now(row).and_then(|it| it.origin);
        Ok((present && ask.nodes.contains(&node)).then(|| Hold {
            level,
            since: self.now,
            asked: ask.began,
            origin: origin.filter(|_| !history.has_been(row, ask.began, |it| it.origin != origin)),
            pinned: machine.state_file_listed && !spec.has(NodeTrait::DumpsState),
        }))
    }

    fn earlier_holds_stand(&self, pid: Pid, account: &Account, since: Duration, fleet: &Fleet) -> Judged {
        for ((node, row), hold) in &account.holds {
            let (history, spec) = (&self.nodes[node], &fleet.machines[node].spec);
            let held = history.has_been(row, since, |it| it.effective >= hold.level);
            require!(self, DoneIsDone, held, "{pid} exited 0 with the hold on {row} on {node} lapsed");
            if hold.origin.is_none() || history.has_been(row, since, |it| it.origin == hold.origin) {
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
                    run.command.selects_row(row) && history.present_since(row, run.began)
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
