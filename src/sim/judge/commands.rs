//! What must be true while a roll's command runs, and of the release that it leaves.

use crate::sim::command::{Release, flag};
use std::time::Duration;

use super::{Judge, Judged, account::Ask, history::Sample, worker};
use crate::sim::fleet::Machine;
use crate::{
    model::{Admin, ChangeId, RowId},
    sim::{
        command::{Flag, Verb},
        fleet::Fleet,
        scenario::{NodeId, NodeSpec},
        trace::{Pid, Subject},
    },
};

/// With nothing worse than a blip, a roll repairs a reload well within this.
const REPAIR_TAKES: Duration = Duration::from_secs(6);
/// From the last look at a node to the start of its command, unless something holds the run up.
const LOOK_TO_COMMAND: Duration = Duration::from_secs(1);
/// A gate that watches for 200 ms on a busy site sees at least 20 answers of a server with this share.
const SHARE_TO_JUDGE_BY: u32 = 25;

pub struct Running {
    run: Pid,
    change: ChangeId,
    subject: Subject,
    ask: Ask,
}

impl Running {
    pub fn is_on(&self, node: NodeId) -> bool {
        self.subject == Subject::Node(node)
    }

    /// Whether a request to the row would reach the machine.
    fn is_behind(&self, node: &NodeSpec, row: &RowId, is: Sample) -> bool {
        let Subject::Machine(name, origin) = &self.subject else { return false };
        let by_name = !self.ask.command.has(&Flag::ByAddress);
        let is_it = origin.is_some()
            && is.origin == *origin
            && (!by_name || row.server.as_ref() == name || is.is_slot);
        is_it && self.ask.reaches(node)
    }
}

impl Judge {
    pub(super) fn command_began(&mut self, pid: Pid, subject: &Subject, fleet: &Fleet) -> Judged {
        let change = self.run(pid).command.change.clone();
        let (account, since) = (&self.accounts[&change], self.last_look(pid));

        let Some(ask) = account.asks.iter().rfind(|ask| ask.run == pid && ask.under_command).cloned() else {
            require!(
                self,
                OutUnderCommand,
                false,
                "{pid} runs its command for {subject} with nothing taken out"
            );
            return Ok(());
        };
        let running = Running { run: pid, change: change.clone(), subject: subject.clone(), ask };
        match subject {
            Subject::Step(_) => {}
            Subject::Node(_) if running.ask.command.has(&Flag::InRotation) => {}
            Subject::Node(node) => {
                // A reboot or a reload since the last look puts it back in rotation.
                let since =
                    if self.held_up { since } else { since.max(self.now.saturating_sub(LOOK_TO_COMMAND)) };
                let is_just_back = fleet.machines[node].booted >= Some(since)
                    || (self.closes_frontends && self.nodes[node].replaced >= since);
                let out = fleet.machines[node].is_out()
                    || self.nodes[node].down.is_some()
                    || is_just_back
                    || account.turned.is_some_and(|(by, _)| by != pid);
                require!(
                    self,
                    OutUnderCommand,
                    out,
                    "{pid} runs its command on {node}, which is in rotation"
                );
            }
            Subject::Machine(name, origin) => {
                let job = account.job.as_ref().map(|(job, _)| job);
                let selected = self.nodes.values().any(|history| {
                    history.rows().any(|row| {
                        let had = |origin| {
                            history
                                .since(row, Duration::ZERO)
                                .iter()
                                .any(|it| it.sample.is_some_and(|it| it.origin == Some(origin)))
                        };
                        let is_it = if job.is_some_and(|it| it.has(&Flag::ByAddress)) {
                            origin.is_some_and(had)
                        } else {
                            row.server.as_ref() == name
                        };
                        is_it
                            && job.is_none_or(|job| {
                                job.selects_row(row) || job.addresses().into_iter().any(had)
                            })
                    })
                });
                require!(
                    self,
                    OnlyTheSelection,
                    selected,
                    "{pid} runs its command for {subject}, which was not selected"
                );
                for node in &running.ask.nodes {
                    let (history, spec) = (&self.nodes[node], &fleet.machines[node].spec);
                    for row in history.rows() {
                        let out = history.has_been(row, since, |it| {
                            it.effective == Admin::Maint || !running.is_behind(spec, row, it)
                        });
                        require!(
                            self,
                            OutUnderCommand,
                            out,
                            "{pid} runs its command for {subject}, which serves as {row} on {node}"
                        );
                    }
                }
                if account.turned.is_some_and(|(by, _)| by == pid) {
                    let (holds, _) = self.as_asked(pid, account, since, fleet)?;
                    self.accounts
                        .get_mut(&change)
                        .into_iter()
                        .for_each(|account| account.holds.extend(holds.clone()));
                }
            }
        }
        self.commands.push(running);
        Ok(())
    }

    pub(super) fn command_ended(
        &mut self,
        pid: Pid,
        subject: &Subject,
        failed: bool,
        fleet: &Fleet,
    ) -> Judged {
        let Some(at) = self.commands.iter().position(|it| it.run == pid && it.subject == *subject) else {
            return Ok(());
        };
        let running = self.commands.remove(at);
        if let Some(account) = self.accounts.get_mut(&running.change).filter(|_| !failed) {
            account.deployed.push((
                subject.to_string(),
                if let Subject::Machine(_, origin) = subject { *origin } else { None },
            ));
        }
        let is_attended =
            self.run(pid).ended.is_none() && self.run(pid).overtaken.is_empty() && self.only_routine_faults;
        for node in running.ask.nodes.iter().filter(|_| is_attended) {
            let (history, spec, since) =
                (&self.nodes[node], &fleet.machines[node].spec, self.now.saturating_sub(REPAIR_TAKES));
            for row in history.rows().filter(|_| history.replaced.max(history.disturbed) < since) {
                let out = history.has_been(row, since, |it| {
                    it.effective == Admin::Maint || !running.is_behind(spec, row, it)
                });
                require!(self, OutUnderCommand, out, "{pid} has let {row} on {node} serve under its command");
            }
        }
        Ok(())
    }

    /// A run has let requests through to the row, or with no row to the node.
    pub(super) fn not_under_command(
        &self,
        pid: Pid,
        node: &NodeSpec,
        row: Option<(&RowId, Sample)>,
    ) -> Judged {
        // Whoever releases a roll has been told that nothing is held any more.
        for running in
            self.commands.iter().filter(|it| !self.accounts[&it.change].released.contains(&node.id))
        {
            let reached = row.map_or(
                running.is_on(node.id) && !running.ask.command.has(&Flag::InRotation),
                |(row, is)| running.is_behind(node, row, is),
            );
            let (subject, by) = (&running.subject, running.run);
            require!(
                self,
                OutUnderCommand,
                !(reached && running.ask.nodes.contains(&node.id)),
                "{pid} let requests reach {subject} on {}, under the command of {by}",
                node.id
            );
        }
        Ok(())
    }

    /// A batch has passed its gates.
    pub(super) fn release_was_good(&self, pid: Pid, fleet: &Fleet) -> Judged {
        let (run, account) = (self.run(pid), &self.accounts[&self.run(pid).command.change]);
        let Some(ask) = account.asks.last().filter(|ask| ask.run == pid && fleet.origins.busy) else {
            return Ok(());
        };
        if run.command.verb == Verb::RollNodes {
            return ask.nodes.iter().try_for_each(|node| self.node_was_good(pid, ask, &fleet.machines[node]));
        } else if run.command.verb != Verb::Roll {
            return Ok(());
        }
        let is_calm = |node: &NodeId| {
            self.nodes[node].replaced.max(self.nodes[node].disturbed) < ask.began
                && !fleet.machines[node].is_out()
        };
        let workers = Vec::from_iter(
            ask.nodes
                .iter()
                .filter(|node| is_calm(node))
                .filter_map(|node| Some((&fleet.machines[node].spec, worker(fleet, *node)?))),
        );
        let Some((_, first)) = workers.first().filter(|_| workers.len() == ask.nodes.len() && !self.lossy)
        else {
            return Ok(());
        };
        for (at, backend) in first.config.backends.iter().enumerate() {
            // Every 500 of the backend is from this batch, which has a good share of it on every node.
            let is_plain = workers.iter().all(|(spec, worker)| {
                let bad = || {
                    worker
                        .servers
                        .of(&backend.name)
                        .filter(|it| it.usable() && it.answered_500 > 0 && ask.selects(spec, &it.line.row))
                };
                let weight: u32 =
                    worker.servers.of(&backend.name).filter(|it| it.usable()).map(|it| it.weight).sum();
                let is_new = bad().all(|it| {
                    account.deployed.iter().filter(|(_, origin)| *origin == it.origin).count() == 1
                });
                bad().map(|it| it.weight).sum::<u32>() * 100 >= weight.max(1) * SHARE_TO_JUDGE_BY
                    && is_new
                    && bad().map(|it| it.answered_500).sum::<u64>() == worker.answers[at].errors
            });
            let is_first = self.runs.iter().filter(|it| it.command.verb == Verb::Roll).count() == 1;
            if is_first && backend.balance == crate::sim::haproxy::Balance::RoundRobin {
                require!(
                    self,
                    BadReleaseFails,
                    !is_plain,
                    "{pid} passed a release that answers 500 in {}",
                    backend.name
                );
            }
        }
        Ok(())
    }

    fn node_was_good(&self, pid: Pid, ask: &Ask, machine: &Machine) -> Judged {
        let (node, history) = (machine.spec.id, &self.nodes[&machine.spec.id]);
        let is_first = self.runs.iter().filter(|it| it.command.verb == Verb::RollNodes).count() == 1;
        // The gate counts on one worker, and that of a hitless reload is the command's own.
        let workers = history.loads.iter().filter(|(_, came_up)| *came_up > ask.began).count();
        if is_first && workers == 1 && history.disturbed < ask.began && !self.lossy {
            require!(
                self,
                BadReleaseFails,
                !machine.has_bad_release,
                "{pid} passed {node}, which answers 503"
            );
        }
        Ok(())
    }

    /// A roll that has been undone leaves no machine that is still in its place on a bad release.
    pub(super) fn undo_was_whole(&self, pid: Pid, change: &ChangeId, fleet: &Fleet) -> Judged {
        let is_this_roll =
            |run: &super::Run| self.accounts[change].job.iter().any(|(job, _)| *job == run.command);
        let is_alone = self.runs.iter().all(|it| it.command.verb != Verb::Roll || is_this_roll(it));
        let has_stayed =
            self.nodes.values().all(|history| !history.config_edited && history.inventory_edited.is_zero());
        let account = &self.accounts[change];
        if account.is_undoing
            && is_alone
            && has_stayed
            && account.released.is_empty()
            && self.run(pid).command.verb != Verb::Release
        {
            require!(
                self,
                BadReleaseFails,
                fleet.origins.bad.is_empty(),
                "{pid} has undone its roll, and left a bad release"
            );
        }
        Ok(())
    }

    /// A roll has ended well, so each machine or node that was there throughout has had its command.
    pub(super) fn all_deployed(&self, pid: Pid, account: &super::account::Account, fleet: &Fleet) -> Judged {
        let Some((job, began)) = account.job.as_ref().filter(|(job, _)| job.verb != Verb::Drill) else {
            return Ok(());
        };
        if account.is_undoing {
            let was_asked = self.run(pid).command.verb == Verb::Restore;
            require!(self, DoneIsDone, was_asked, "{pid} exited 0, and its roll is undone");
            return Ok(());
        }
        let first = account.since_opened().first().map_or(pid, |ask| ask.run);
        let stayed = |node: &&NodeId| {
            self.nodes[node].inventory_edited < *began
                && !account.released.contains(node)
                && job.selects_node(&fleet.machines[node].spec)
        };
        for node in self.run(first).listed.iter().filter(stayed) {
            let history = &self.nodes[node];
            if job.verb == Verb::RollNodes {
                // With `--reboot`, a new boot is all that anybody can see of the command's success.
                let has_rebooted = flag!(job, Run).is_some_and(|it| it.release == Release::Kernel)
                    && fleet.machines[node].booted >= Some(*began);
                require!(
                    self,
                    DoneIsDone,
                    has_rebooted || account.deployed.iter().any(|(name, _)| *name == node.to_string()),
                    "{pid} exited 0, and {node} never got the command"
                );
            }
            for row in history.rows().filter(|_| job.verb == Verb::Roll && history.disturbed < *began) {
                let origin = history
                    .now(row)
                    .and_then(|it| it.origin)
                    .filter(|origin| !history.has_been(row, *began, |it| it.origin != Some(*origin)));
                let Some(origin) =
                    origin.filter(|origin| job.selects_row(row) || job.addresses().contains(origin))
                else {
                    continue;
                };
                let had_it = account.deployed.iter().any(|(name, at)| {
                    *at == Some(origin) || (!job.has(&Flag::ByAddress) && name == row.server.as_ref())
                });
                require!(
                    self,
                    DoneIsDone,
                    had_it,
                    "{pid} exited 0, and {row} on {node} never got the command"
                );
            }
        }
        Ok(())
    }
}
