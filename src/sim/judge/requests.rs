//! Keeps the accounts: what each request that a journal has taken on means.

use std::collections::BTreeSet;

use super::{
    Judge, Judged,
    account::{Ask, Phase},
};
use crate::{
    model::{ChangeId, Part, RowId, Step, StepKind},
    sim::{
        command::{Command, Flag, Verb, flag},
        fleet::Fleet,
        haproxy::Origin,
        scenario::NodeId,
        trace::{Mark, Pid},
    },
};

/// The step that takes a job's batch out. What is in the batch is checked when its command begins.
fn batch_of(job: &Command, step: &Step) -> Command {
    let mut command = job.clone();
    if step.kind == StepKind::Shutdown {
        command.flags.retain(|flag| !matches!(flag, Flag::Node(_)));
        command.flags.extend(
            step.select
                .names
                .iter()
                .filter_map(|name| name.to_string().parse().ok())
                .map(|name| Flag::Node(NodeId::named(&name))),
        );
        return command;
    }
    command.verb = Verb::Maint;
    command.flags.retain(|flag| !matches!(flag, Flag::For(_)));
    if job.verb == Verb::Roll {
        let (addresses, names): (Vec<_>, _) =
            step.rows.0.iter().map(ToString::to_string).partition(|it| it.starts_with('='));
        command.rows = names;
        command.flags.retain(|flag| !matches!(flag, Flag::Address(_)));
        command.flags.extend(
            addresses.iter().filter_map(|it| Origin::at(it[1..].trim_end_matches("/32"))).map(Flag::Address),
        );
    }
    command
}

impl Judge {
    pub(super) fn recorded(&mut self, pid: Pid, change: &ChangeId, mark: &Mark, fleet: &Fleet) -> Judged {
        let (now, turns) =
            (self.now, matches!(mark, Mark::Step(_) | Mark::Restore(_) | Mark::Forgotten(_) | Mark::Closed));
        self.accounts.entry(change.clone()).or_default();
        self.follow_runbook(pid, change, mark, fleet)?;
        if turns {
            self.before_a_turn(pid, change, mark, fleet);
        }
        if matches!(mark, Mark::BatchDone) && !self.accounts[change].is_undoing {
            let judged = self.release_was_good(pid, fleet);
            let run = self.run_mut(pid);
            run.owes = run.owes.clone().and(judged);
        }
        if matches!(mark, Mark::Closed) {
            self.undo_was_whole(pid, change, fleet)?;
        }
        if let Mark::Step(step) = mark {
            self.take_on(pid, change, step, fleet);
        }
        let (run, account) =
            (&mut self.runs[pid.0 as usize - 1], self.accounts.entry(change.clone()).or_default());
        match mark {
            Mark::Restore(None) => account.wind_up(Phase::Restoring),
            Mark::Restore(Some(Part::Nodes(nodes))) => {
                account.take_back_from(&nodes.iter().map(NodeId::named).collect())
            }
            Mark::Restore(Some(Part::Steps(steps))) => {
                let mut undone = Vec::new();
                for ask in account.asks.iter_mut().filter(|ask| steps.contains(&ask.number)) {
                    ask.turned_back = true;
                    undone.push(ask.began);
                }
                // Only a watch can follow its exit with a turn back, and vouch for its holds meanwhile.
                account.holds.retain(|_, hold| !undone.contains(&hold.asked));
                account.stops.retain(|node| {
                    !account.asks.iter().any(|ask| ask.turned_back && ask.stops(&fleet.machines[node].spec))
                });
            }
            Mark::Forgotten(node) => {
                let node = NodeId::named(node);
                account.take_back_from(&[node].into());
                account.undone.retain(|key, _| key.0 != node);
                account.touched.retain(|key, _| key.0 != node);
                account.released.insert(node);
            }
            Mark::Closed if run.command.verb == Verb::Release => {
                account.wind_up(Phase::Released);
                account.released.extend(fleet.machines.keys());
            }
            Mark::Closed => account.wind_up(Phase::Restored),
            Mark::Undoes => {
                account.went_back_out.push(now);
                (account.is_undoing, account.deployed, account.job) =
                    (true, Vec::new(), account.job.take().or(account.given_up.take()))
            }
            Mark::BatchDone => account.phase = Phase::Open,
            Mark::GivenUp if run.command.verb == Verb::Restore => account.given_up = account.job.take(),
            Mark::BatchFailed => run.has_failed_a_gate = true,
            Mark::Wave => run.waves.begun += 1,
            Mark::Ended => run.waves_ended = run.waves_ended.or(Some(now)),
            Mark::Step(_)
            | Mark::Done
            | Mark::GivenUp
            | Mark::Runbook
            | Mark::RunbookStep(..)
            | Mark::ScriptSucceeded => {}
        }
        if let Mark::Restore(part) = mark {
            run.part = part.clone();
        }
        match mark {
            Mark::Step(_) => run.is_in_a_batch = true,
            Mark::BatchDone | Mark::Undoes | Mark::Closed => run.is_in_a_batch = false,
            _ => {}
        }
        if turns {
            account.turned = Some((pid, now));
        }
        if matches!(mark, Mark::Step(_) | Mark::Restore(_) | Mark::Wave | Mark::Done)
            && run.waves_ended.is_none()
        {
            run.advanced = now;
        }
        if matches!(mark, Mark::Wave) { self.wave_was_gated(pid) } else { Ok(()) }
    }

    /// Every other run on the change has promised something about the change as it is now.
    fn before_a_turn(&mut self, pid: Pid, change: &ChangeId, mark: &Mark, fleet: &Fleet) {
        let account = self.accounts[change].clone();
        for other in (1..=self.runs.len() as u32).map(Pid) {
            if other != pid && self.run(other).ended.is_none() && self.run(other).command.change == *change {
                let stood = self.uncounted(|| self.promise(other, &account, fleet).map(drop));
                self.run_mut(other).overtaken.push((account.clone(), stood));
            }
        }
        let is_a_drills_end = self.run(pid).command.verb == Verb::Drill && matches!(mark, Mark::Restore(_));
        let was_out = if is_a_drills_end {
            self.as_asked(pid, &account, self.last_look(pid), fleet).map(drop)
        } else {
            Ok(())
        };
        let (now, run) = (self.now, self.run_mut(pid));
        run.overtaken.clear();
        run.owes = run.owes.clone().and(was_out);
        let goes_back = match mark {
            Mark::Restore(part) => matches!(part, Some(Part::Steps(_))),
            Mark::Step(step) => {
                run.moves > 0
                    && !account.is_undoing
                    && (account.phase == Phase::Restoring
                        || run.part.is_some()
                        || (step.repeats.is_some() && account.job.is_some()))
            }
            _ => return,
        };
        run.moves += 1;
        run.turned_back = run.turned_back.or(goes_back.then_some(now));
        run.found.get_or_insert(account);
    }

    fn take_on(&mut self, pid: Pid, change: &ChangeId, step: &Step, fleet: &Fleet) {
        let (now, run, account) =
            (self.now, &mut self.runs[pid.0 as usize - 1], self.accounts.entry(change.clone()).or_default());
        if run.command.verb.is_job() && !run.taken_on && !(account.is_open() && account.job.is_some()) {
            account.is_undoing = false;
            (account.job, account.deployed) = (Some((run.command.clone(), run.began)), Vec::new());
        } else if run.command.verb.is_step() {
            (account.job, account.is_undoing) = (None, false);
        }
        let repeated = account.asks.iter().find(|ask| Some(ask.number) == step.repeats);
        let command = match (repeated, &account.job) {
            (Some(ask), _) => ask.command.clone(),
            (None, Some((job, _))) => batch_of(job, step),
            (None, None) => run.command.clone(),
        };
        let gone = BTreeSet::from_iter(step.except_nodes.iter().map(NodeId::named));
        let selected =
            |node: &NodeId| command.selects_node(&fleet.machines[node].spec) && !gone.contains(node);
        let listed = repeated.map_or(run.listed.clone(), |ask| &ask.nodes - &account.released);
        // A batch is planned when its turn comes, from the inventory as it is then.
        let is_still_listed = |node: &NodeId| {
            run.moves == 1 || repeated.is_some() || self.nodes[node].inventory_edited < run.began
        };
        let mut ask = Ask {
            nodes: listed.into_iter().filter(selected).filter(is_still_listed).collect(),
            passed_over: step
                .except_rows
                .iter()
                .flat_map(|(node, rows)| rows.iter().map(|row| (NodeId::named(node), row.clone())))
                .collect(),
            follows: command.addresses(),
            number: step.number,
            run: pid,
            began: if run.moves == 1 { run.began } else { run.advanced },
            gone,
            turned_back: false,
            under_command: step.under_command,
            slots: BTreeSet::new(),
            command,
        };
        // The machines are those that the names had when the batch was planned.
        for history in self.nodes.values().filter(|_| ask.under_command) {
            let named = history.rows().filter(|row| ask.command.selects_row(row));
            let had = Vec::from_iter(
                named.flat_map(|row| history.since(row, ask.began)).filter_map(|it| it.sample?.origin),
            );
            ask.follows.extend(had);
        }
        // So are their slots.
        for (node, history) in &self.nodes {
            let had_one = |row: &&RowId| {
                let mut origins = history.since(row, ask.began).iter().filter_map(|it| it.sample?.origin);
                origins.any(|origin| ask.follows.contains(&origin))
            };
            let slots = Vec::from_iter(history.rows().filter(had_one).map(|row| (*node, row.clone())));
            ask.slots.extend(slots);
            // And a shift's neighbours are those that its servers had.
            let shifted = history
                .rows()
                .filter(|row| flag!(ask.command, Share).is_some() && ask.command.selects_row(row));
            let shifted = BTreeSet::from_iter(shifted.map(|row| &row.backend));
            ask.slots.extend(
                history.rows().filter(|row| shifted.contains(&row.backend)).map(|row| (*node, row.clone())),
            );
        }
        fleet.machines.values().for_each(|machine| ask.follow(machine));
        account.holds.retain(|(node, row, field), _| !ask.decides(&fleet.machines[node].spec, row, *field));
        account.add(ask, step.repeats.is_some(), now);
        (run.taken_on, run.part) = (true, None);
    }

    fn wave_was_gated(&self, pid: Pid) -> Judged {
        let run = self.run(pid);
        // A job's gates stand between its batches, and nothing holds up a way back.
        let is_a_job = self.accounts.get(&run.command.change).is_some_and(|it| it.job.is_some());
        if run.turned_back.is_some() || (is_a_job && (run.moves > 1 || !run.command.verb.is_job())) {
            return Ok(());
        }
        if run.command.has(&Flag::Gate) {
            require!(
                self,
                GatesHold,
                run.waves.gates_passed >= run.waves.begun,
                "{pid} began a wave with no gate passed for it"
            );
        }
        // Side by side, one zone's gate can fail just after the other's has passed. A resume
        // inherits that flag from whichever run it goes on with.
        let mut runs = self.runs.iter().filter(|other| other.command.change == run.command.change);
        if !is_a_job && !runs.any(|other| other.command.has(&Flag::ParallelZones)) {
            require!(
                self,
                GatesHold,
                !run.waves.gate_is_failing,
                "{pid} began a wave after its gate had failed"
            );
        }
        Ok(())
    }
}

impl Ask {
    /// Takes note of the slots that its machines have on the node now.
    pub(super) fn follow(&mut self, machine: &crate::sim::fleet::Machine) {
        let servers = || machine.daemon.iter().flat_map(|daemon| &daemon.current.servers.all);
        let named = servers().filter(|it| self.under_command && self.command.selects_row(&it.line.row));
        self.follows.extend(Vec::from_iter(named.filter_map(|it| it.origin)));
        let found = servers().filter(|it| it.origin.is_some_and(|origin| self.follows.contains(&origin)));
        let stopped = machine.config.lines().filter(|line| {
            machine.daemon.is_none() && line.origin.is_some_and(|it| self.follows.contains(&it))
        });
        let lines = || servers().map(|it| &*it.line).chain(machine.config.lines().map(|it| &**it));
        let shifted =
            lines().filter(|it| flag!(self.command, Share).is_some() && self.command.selects_row(&it.row));
        let shifted = BTreeSet::from_iter(shifted.map(|it| &it.row.backend));
        let neighbours =
            lines().filter(|it| shifted.contains(&it.row.backend) && !it.backup).map(|it| &it.row);
        let rows = found.map(|it| &it.line.row).chain(stopped.map(|line| &line.row)).chain(neighbours);
        self.slots.extend(Vec::from_iter(rows.map(|row| (machine.spec.id, row.clone()))));
    }
}
