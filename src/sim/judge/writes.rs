//! What must be true of each thing that a run does to a node.

use std::time::Duration;

use super::{
    Judge, Judged,
    account::{Account, Ask, Phase},
    history::{Author, Entry, Sample},
    worker,
};
use crate::{
    model::{Admin, ChangeId, Field, Hook, ProxyName, RowId},
    sim::{
        command::{Flag, Verb, flag},
        fleet::{Fleet, Machine},
        haproxy::{AgentSays, RowState, RowWrite},
        scenario::{NodeId, NodeSpec},
        trace::{Deed, Pid},
    },
};

/// The longest that a write can come after the read that it was decided on, with a check's `fall` on top.
const READ_TO_WRITE: Duration = Duration::from_secs(20);
const LONGEST_FAULT: Duration = Duration::from_secs(45);

impl Judge {
    pub(super) fn did(&mut self, pid: Pid, machine: &Machine, deed: &Deed, fleet: &Fleet) -> Judged {
        let (now, node) = (self.now, &machine.spec);
        self.run_mut(pid).wrote = true;
        require!(self, OnlyTheSelection, self.run(pid).command.verb != Verb::Verify, "{pid} only verifies");
        if let Some(passes) = flag!(self.run(pid).command, Check) {
            require!(self, RefusedIsUntouched, passes, "{pid} writes although its --check fails");
        }
        match deed {
            Deed::Row { row, write, before, after, emptied, sent, in_passing } => {
                self.row_is_selected(pid, machine, row, write, *after)?;
                self.row_in_its_wave(pid, node, row, write)?;
                if after.admin < before.admin {
                    self.lowered(pid, node, row, *after)?;
                    self.fit_to_return(pid, node.id, row, *sent, fleet)?;
                }
                if (after.admin > before.admin && !in_passing) || after.weight < before.weight {
                    self.not_further_out(pid, node, row, *before, *after)?;
                }
                if matches!(write, RowWrite::State(_) | RowWrite::Weight(_)) && before != after {
                    self.leaves_them_serving(pid, node, row, emptied, fleet)?;
                }
                if before != after {
                    self.not_late(pid, node, Some(row))?;
                    let field = if before.weight == after.weight { Field::State } else { Field::Weight };
                    self.touch(pid, node, row, (!matches!(write, RowWrite::Agent { .. })).then_some(field));
                }
                worker(fleet, node.id)
                    .inspect(|it| self.history(node.id).row_changed(row, it, Author::Run(pid), now));
            }
            Deed::Table { table, in_file, before, after } => {
                self.wrote_a_table(pid, machine, *table, [before, after])?;
                if before != after {
                    let lines = worker(fleet, node.id).filter(|_| !in_file).map(|it| (now, it.lines()));
                    self.history(node.id).tables.extend(lines);
                }
            }
            Deed::Pins { before, after } => {
                let only_in = |these: &[(ChangeId, RowId)], those: &[(ChangeId, RowId)]| -> Vec<_> {
                    let those = std::collections::BTreeSet::from_iter(those);
                    these.iter().filter(|pin| !those.contains(pin)).cloned().collect()
                };
                for (change, row) in only_in(after, before) {
                    let asked =
                        self.asks_of(pid).any(|ask| ask.command.change == change && ask.selects(node, &row));
                    require!(self, OnlyTheSelection, asked, "{pid} pinned {row} on {} for {change}", node.id);
                    self.not_late(pid, node, Some(&row))?;
                    self.touch(pid, node, &row, None);
                }
                for (change, row) in only_in(before, after) {
                    let own = self.run(pid).acts_for(&change);
                    require!(
                        self,
                        HoldsStay,
                        own,
                        "{pid} removed the pin of {change} from {row} on {}",
                        node.id
                    );
                    // A lapsed hold whose repair would empty its backend loses its pin too.
                    let is_needed = self.guarded
                        && worker(fleet, node.id).is_some_and(|it| {
                            it.servers.of(&row.backend).any(|it| it.line.row == row && it.usable())
                        });
                    let releases = is_needed || self.run(pid).command.verb == Verb::Release;
                    let hold = self
                        .accounts
                        .get_mut(&change)
                        .and_then(|it| it.holds.get_mut(&(node.id, row, Field::State)));
                    hold.into_iter().for_each(|hold| hold.pinned &= !releases);
                }
            }
            Deed::Hook(hook @ (Hook::PauseConfig | Hook::ResumeConfig)) => {
                let pauses =
                    |ask: &Ask| ask.command.has(&Flag::PauseConfig) && ask.command.selects_node(node);
                // A step that goes back out pauses again what the restore has resumed.
                let again = self
                    .asks_of(pid)
                    .any(|ask| ask.command.has(&Flag::PauseConfig) || ask.command.verb == Verb::Shutdown)
                    && self.asks_of(pid).any(|ask| ask.command.selects_node(node));
                let asked = again || self.asks_of(pid).any(|ask| ask.stops(node) || pauses(ask));
                require!(self, OnlyTheSelection, asked, "{pid} ran {hook} on {}", node.id);
            }
            Deed::Hook(_) | Deed::Frontend { .. } => {
                let asked = self.asks_of(pid).any(|ask| ask.stops(node));
                require!(
                    self,
                    OnlyTheSelection,
                    asked,
                    "{pid} did {deed:?} on {}, which it does not shut down",
                    node.id
                );
                let leaves =
                    matches!(deed, Deed::Hook(Hook::LeaveRotation) | Deed::Frontend { enabled: false, .. });
                if leaves || *deed == Deed::Hook(Hook::Stop) {
                    self.not_late(pid, node, None)?;
                    let first = self.asks_of(pid).filter(|ask| ask.stops(node)).all(|ask| ask.run == pid);
                    first.then(|| self.in_a_wave(pid, node.id)).transpose()?;
                }
                if matches!(deed, Deed::Hook(Hook::JoinRotation) | Deed::Frontend { enabled: true, .. }) {
                    self.not_under_command(pid, node, None)?;
                }
                if leaves {
                    let run = self.run(pid);
                    let is_to_stay = run.command.has(&Flag::InRotation)
                        && run.turned_back.is_none()
                        && !run.has_failed_a_gate
                        && !self.accounts[&run.command.change].is_undoing
                        && self.asks_of(pid).all(|ask| ask.run == pid);
                    require!(
                        self,
                        OnlyTheSelection,
                        !is_to_stay,
                        "{pid} has taken {} out of rotation",
                        node.id
                    );
                    self.history(node.id).left = Some((now, pid));
                }
            }
        }
        Ok(())
    }

    /// A pin does not say which field it is for.
    fn touch(&mut self, pid: Pid, node: &NodeSpec, row: &RowId, field: Option<Field>) {
        let run = &self.runs[pid.0 as usize - 1];
        let ours = |(id, account): &(&ChangeId, &mut Account)| {
            run.acts_for(id)
                && account.is_open()
                && !account.released.contains(&node.id)
                && account.since_opened().iter().any(|ask| ask.selects(node, row))
        };
        // A watcher's write does not show which of two changes it is for.
        if let [(_, account)] = &mut self.accounts.iter_mut().filter(ours).collect::<Vec<_>>()[..] {
            let mut asked = account
                .since_opened()
                .iter()
                .filter(|ask| ask.selects(node, row))
                .filter_map(|ask| ask.command.field());
            let only = asked.next().filter(|first| asked.all(|it| it == *first));
            field
                .or(only)
                .map(|field| account.touched.entry((node.id, row.clone(), field)).or_insert(self.now));
        }
    }

    fn leaves_them_serving(
        &self,
        pid: Pid,
        node: &NodeSpec,
        written: &RowId,
        emptied: &[ProxyName],
        fleet: &Fleet,
    ) -> Judged {
        let (history, since) = (&self.nodes[&node.id], self.now.saturating_sub(READ_TO_WRITE));
        let is_allowed = self
            .runs
            .iter()
            .any(|run| self.run(pid).acts_for(&run.command.change) && run.command.has(&Flag::AllowAnyShare));
        if !self.guarded || is_allowed || fleet.machines[&node.id].is_out() {
            return Ok(());
        }
        // A replica serves no write, even while a new worker has yet to check it.
        let has_another_role = |row: &RowId| {
            let server = worker(fleet, node.id).and_then(|it| Some(&it.servers[it.servers.find(row)?]));
            server.is_some_and(|it| {
                it.line.as_primary.is_some()
                    && it.origin.is_some_and(|origin| !fleet.origins.passes_check(origin, it.line.as_primary))
            })
        };
        // HAProxy has no compare-and-set, so the backend's other servers may have gone since the read.
        let has_just_lost_others = |backend: &ProxyName| {
            let rows = || history.rows().filter(|row| row.backend == *backend);
            let died = |row| {
                history
                    .now(row)
                    .and_then(|it| self.died.get(&it.origin?).max(self.agent_spoke.get(&it.origin?)))
                    .is_some_and(|at| *at >= since)
            };
            // A new config can make two changes' holds too many together, and both repair the same reload.
            let is_just_repaired = |row| {
                history.config_edited
                    && history
                        .since(row, self.now.saturating_sub(Duration::from_secs(1)))
                        .iter()
                        .skip(1)
                        .any(|it| matches!(it.by, Author::Run(other) if other != pid))
            };
            rows().any(|row| history.meddlings(row, since) > 0 || died(row) || is_just_repaired(row))
                || self.failed_over.is_some_and(|at| at + LONGEST_FAULT >= since)
        };
        // The plan did not leave it serving, and a reload has undone somebody's states since.
        let was_empty = |backend: &ProxyName| {
            let rows = || history.rows().filter(|row| row.backend == *backend);
            let tracked = || {
                fleet.machines[&node.id]
                    .config
                    .lines()
                    .filter(|it| it.row.backend == *backend)
                    .filter_map(|it| it.track.as_ref())
            };
            self.asks_of(pid).filter(|ask| rows().chain(tracked()).any(|row| ask.selects(node, row))).any(
                |ask| {
                    let mut found =
                        rows().filter_map(|row| history.since(row, ask.began).first()?.sample).peekable();
                    found.peek().is_some()
                        && found.all(|it| it.effective != Admin::Ready || it.own.weight == 0)
                },
            )
        };
        // A node that returns gets back what it had, which may have been nothing.
        let had_nothing = |backend: &ProxyName| {
            let is_out = |it: Sample| it.effective != Admin::Ready || it.own.weight == 0;
            self.asks_of(pid).filter(|ask| ask.stops(node)).any(|ask| {
                history
                    .rows()
                    .filter(|row| row.backend == *backend)
                    .all(|row| history.has_been(row, ask.began, is_out) || has_another_role(row))
            })
        };
        let emptied = emptied
            .iter()
            .filter(|backend| **backend != written.backend || !has_another_role(written))
            .find(|backend| !has_just_lost_others(backend) && !was_empty(backend) && !had_nothing(backend));
        require!(self, NoBackendEmptied, emptied.is_none(), "{pid} has emptied {emptied:?} on {}", node.id);
        Ok(())
    }

    /// While a run turns back, it may put a row only where the run found it, or where the change then wanted it.
    fn not_further_out(
        &self,
        pid: Pid,
        node: &NodeSpec,
        row: &RowId,
        before: RowState,
        after: RowState,
    ) -> Judged {
        let run = self.run(pid);
        let Some((turned, found)) =
            run.turned_back.zip(run.found.as_ref()).filter(|_| after.admin > before.admin)
        else {
            return Ok(());
        };
        // A resume turns back the whole step that it goes on with.
        let began = self
            .asks_of(pid)
            .filter(|ask| ask.turned_back)
            .map(|ask| ask.began)
            .fold(run.began, Duration::min);
        let past = self.nodes[&node.id]
            .since(row, began)
            .iter()
            .filter(|it| it.at <= turned)
            .filter_map(|it| it.sample);
        let holding = if found.phase == Phase::Open { found.live() } else { found.since_opened() };
        let wanted = holding
            .iter()
            .filter(|ask| ask.decides(node, row, Field::State))
            .filter_map(|ask| ask.command.verb.target());
        // A restore that goes on with an unfinished one of some nodes has their rows to return.
        let goes_on = found.turned.map(|(by, _)| self.run(by)).is_some_and(|earlier| {
            earlier.part.is_some() && earlier.ended.is_none_or(|(_, exit)| exit != Some(0))
        });
        let to_return = found.undone.get(&(node.id, row.clone(), Field::State)).filter(|_| goes_on);
        let wanted = wanted.chain(to_return.map(|hold| hold.want.admin()));
        // A row returns through DRAIN, and one that was absent or under another change's hold has no place of its own.
        let furthest = past.map(|it| it.own.admin).chain(wanted).chain([Admin::Drain]).max();
        let is_unknown = self.is_asked_for_by_another(&run.command.change, node, row)
            || !self.nodes[&node.id].present_since(row, run.began)
            || self.nodes[&node.id].meddlings(row, run.began) > 0
            || self.asks_of(pid).any(|ask| ask.stops(node) || !ask.follows.is_empty());
        require!(
            self,
            BackIsBack,
            is_unknown || Some(after.admin) <= furthest,
            "{pid} turned back, and took {row} on {} further out",
            node.id
        );
        Ok(())
    }

    fn row_is_selected(
        &self,
        pid: Pid,
        machine: &Machine,
        row: &RowId,
        write: &RowWrite,
        after: RowState,
    ) -> Judged {
        let node = &machine.spec;
        let selected = |row: &RowId| self.asks_of(pid).any(|ask| ask.selects(node, row));
        let lines = || machine.daemon.iter().flat_map(|daemon| daemon.current.config.lines());
        let tracked = || lines().filter(|line| line.row == *row).filter_map(|line| line.track.as_ref());
        // A node that returns gets back what it had, and the holds of other changes.
        let put_back = || {
            let past =
                || self.nodes[&node.id].since(row, Duration::ZERO).iter().filter_map(|entry| entry.sample);
            let mut asks = self.accounts.values().flat_map(|account| &account.asks);
            asks.any(|ask| ask.selects(node, row))
                || (past().any(|it| it.own.admin == after.admin)
                    && past().any(|it| it.own.weight == after.weight))
        };
        // A pin's slot keeps its neighbours' ports too.
        let is_ported = matches!(write, RowWrite::Address(_, port) if *port == machine.daemon.as_ref().map(|it| it.current.config.port));
        let allowed = selected(row)
            || is_ported
            || (*write == RowWrite::CutSessions && tracked().any(selected))
            || (self.asks_of(pid).any(|ask| ask.stops(node)) && put_back());
        require!(self, OnlyTheSelection, allowed, "{pid} sent {write:?} to {row} on {}", node.id);
        Ok(())
    }

    /// A repair needs no wave, so this is only about what no earlier step can account for.
    fn row_in_its_wave(&mut self, pid: Pid, node: &NodeSpec, row: &RowId, write: &RowWrite) -> Judged {
        let run = self.run(pid);
        let Some(target) = run.command.verb.target().filter(|_| run.turned_back.is_none()) else {
            return Ok(());
        };
        let is_new = self
            .asks_of(pid)
            .filter(|ask| ask.selects(node, row) || ask.stops(node))
            .all(|ask| ask.run == pid);
        let needed_no_wave =
            |it: Sample| it.own.admin == target || (target != Admin::Ready && it.own.admin > target);
        match write {
            RowWrite::CutSessions => self.in_a_wave(pid, node.id),
            RowWrite::State(_)
                if is_new && !self.nodes[&node.id].has_been(row, run.began, needed_no_wave) =>
            {
                self.in_a_wave(pid, node.id)
            }
            _ => Ok(()),
        }
    }

    fn in_a_wave(&mut self, pid: Pid, node: NodeId) -> Judged {
        let run = self.run_mut(pid);
        if run.command.has(&Flag::Gate)
            && run.waves_ended.is_none()
            && run.moves == 1
            && run.listed.contains(&node)
        {
            run.waves.moved.insert(node);
            let (moved, passed) = (run.waves.moved.len(), run.waves.gates_passed);
            let most = flag!(run.command, Wave)
                .filter(|_| run.command.verb.is_step())
                .unwrap_or(usize::MAX)
                .saturating_mul(passed);
            require!(
                self,
                GatesHold,
                moved <= most,
                "{pid} has reached {moved} nodes, {node} last, on {passed} passed gates"
            );
        }
        Ok(())
    }

    fn lowered(&mut self, pid: Pid, node: &NodeSpec, row: &RowId, after: RowState) -> Judged {
        let now = self.nodes[&node.id].now(row);
        now.map_or(Ok(()), |is| self.not_under_command(pid, node, Some((row, is))))?;
        for (change, account) in &self.accounts {
            if let Some(hold) = account.holds.get(&(node.id, row.clone(), Field::State)).filter(|hold| {
                now.is_some_and(|it| {
                    hold.addresses.is_empty() || it.origin.is_some_and(|at| hold.addresses.contains(&at))
                })
            }) {
                let (level, to) = (hold.want.admin(), after.admin);
                // A reload had moved the machine to this slot, and the run leaves that as it found it.
                let was_lapsed = |it: Sample| {
                    it.own.admin == to
                        && it.is_slot
                        && it.origin.is_some_and(|at| hold.addresses.contains(&at))
                };
                let is_as_found = !self.run(pid).acts_for(change)
                    && self.nodes[&node.id].has_been(row, self.run(pid).began, was_lapsed);
                require!(
                    self,
                    HoldsStay,
                    to >= level || is_as_found,
                    "{pid} made {row} on {} {to}, which {change} holds in {level}",
                    node.id
                );
            }
        }
        let entries = self.nodes[&node.id].since(row, Duration::ZERO);
        let state = |entry: &Entry| entry.sample.map(|it| it.own.admin);
        let last = entries.windows(2).rfind(|it| state(&it[0]) != state(&it[1])).map(|it| &it[1]);
        let only_ours = self.asks_of(pid).filter(|ask| ask.selects(node, row)).all(|ask| ask.run == pid);
        if self.run(pid).command.verb == Verb::Drain
            && only_ours
            && last.is_some_and(|it| it.by == Author::Colleague && self.nodes[&node.id].replaced < it.at)
        {
            let now = self.now;
            self.run_mut(pid).lowered.push((node.id, row.clone(), now));
        }
        Ok(())
    }

    fn fit_to_return(&self, pid: Pid, node: NodeId, row: &RowId, sent: Duration, fleet: &Fleet) -> Judged {
        let server = worker(fleet, node).and_then(|worker| Some(&worker.servers[worker.servers.find(row)?]));
        let Some((server, origin)) = server.and_then(|it| Some((it, it.origin?))) else { return Ok(()) };
        let history = &self.nodes[&node];
        let dead = server.line.check.is_some() && fleet.origins.dead.contains(&origin);
        // An agent that a release has left switched off is not heard.
        let says_down = server.line.agent.is_some()
            && self.accounts.values().all(|it| !it.released.contains(&node))
            && fleet.origins.agents.get(&origin) == Some(&AgentSays::Down);
        for (unfit, since, by_agent) in [(dead, &self.died, false), (says_down, &self.agent_spoke, true)] {
            let Some(&since) = since.get(&origin).filter(|since| unfit && **since < sent) else { continue };
            let held = |it: Sample| {
                it.own.admin == Admin::Maint && it.origin == Some(origin) && (it.own.agent_muted || !by_agent)
            };
            // Whoever else took it out of MAINT has not waited for a check.
            let samples = history.since(row, since + Duration::from_millis(1));
            let samples = &samples[..samples.partition_point(|entry| entry.at <= sent)];
            // HAProxy has no compare-and-set, so a write may pass a colleague's that came after its read.
            let raced = |at: &usize| {
                samples[*at].by == Author::Colleague && sent - samples[*at].at < Duration::from_secs(1)
            };
            let last_held =
                samples.iter().rposition(|entry| entry.sample.is_some_and(held)).filter(|at| !raced(at));
            if last_held
                .is_some_and(|at| samples[at + 1..].iter().all(|entry| matches!(entry.by, Author::Run(_))))
            {
                require!(
                    self,
                    OnlyTheFitReturn,
                    !server.usable(),
                    "{pid} put {row} on {node} in service, with {origin} unfit"
                );
            }
        }
        Ok(())
    }

    /// `row` is `None` for the node as a whole.
    fn not_late(&self, pid: Pid, node: &NodeSpec, row: Option<&RowId>) -> Judged {
        let run = self.run(pid);
        let Some((given_up, _)) = run.ended else { return Ok(()) };
        let vouched = self.runs.iter().find(|later| {
            let command = &later.command;
            let ours = |account: &Account| {
                let wanted = |ask: &Ask| row.map_or(ask.stops(node), |row| ask.selects(node, row));
                account.since_opened().iter().any(wanted)
                    && account.turned.zip(later.ended).is_some_and(|(turned, ended)| turned.1 <= ended.0)
            };
            let covers = match command.verb {
                Verb::Restore => {
                    command.selects_node(node)
                        && (run.command.verb != Verb::WatchForever || self.accounts.len() == 1)
                }
                verb if verb.is_step() => {
                    later.listed.contains(&node.id)
                        && command.selects_node(node)
                        && row.is_some_and(|row| command.selects_row(row))
                }
                _ => false,
            };
            later.ended.is_some_and(|(at, exit)| exit == Some(0) && at >= given_up)
                && run.acts_for(&command.change)
                && covers
                && self.accounts.get(&command.change).is_some_and(ours)
        });
        let line = vouched.map(|later| later.command.line()).unwrap_or_default();
        require!(
            self,
            NoLateWrite,
            vouched.is_none(),
            "a write of {pid} has landed on {} after `{line}` exited 0",
            node.id
        );
        Ok(())
    }
}
