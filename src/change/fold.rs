//! What each record of the journal does to a change.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;

use super::{Change, JobProgress, Member, Run, StepProgress, hold::Lifecycle};
use super::{Rolled, RunbookProgress};
use crate::model::{
    Closure, Event, Field, Load, Node, NodeName, Outcome, ProxyName, Record, RunEnd, Stage, Step, StepKind,
    StepNo, Worker,
};
use crate::model::{JobKind, Milestone, Release, Target};

/// A writer that was cut short before the last few has long had its connections closed.
const MOST_CUT_SHORT: usize = 8;

impl Change {
    pub fn apply(&mut self, record: &Record) {
        let at = record.at;
        match &record.event {
            Event::Taken { by, .. } => {
                // A writer that died before the job's first step has begun nothing.
                let last = self.last_step();
                self.job.take_if(|job| job.position == 0 && job.batch_began > last);
                self.runbook.iter_mut().for_each(|it| it.is_playing = false);
                self.cut_short.extend(self.writer.replace(by.clone()));
                self.cut_short.drain(..self.cut_short.len().saturating_sub(MOST_CUT_SHORT));
            }
            Event::Yielded { .. } => self.writer = None,
            Event::Ended(summary) => {
                self.writer = None;
                if summary.outcome == Outcome::Done {
                    self.verified = Some(at);
                    // An adhoc step has looked only at its own nodes.
                    self.cut_short.retain(|_| summary.nodes < self.members.len());
                }
            }
            Event::Step { step } => self.add_step(step, at),
            Event::Restore { options, part, .. } => self.begin_restore(options, part.as_ref()),
            Event::PartRestored { .. } => self.part = None,
            Event::Intent { stage, node, worker, rows, load } => {
                // A ramp says nothing of how far its step has come.
                if rows.is_empty() || rows.iter().any(|it| it.field() != Field::Ramp) {
                    self.reach(*stage, node, (*worker, at), load);
                }
                self.member(node, |member| {
                    rows.iter().for_each(|intent| member.holds.intend(*stage, intent))
                });
            }
            Event::Settled { node, holds } => {
                let adhoc = self.id.is_adhoc();
                self.member(node, |member| holds.iter().for_each(|id| member.holds.settle(id, adhoc)));
            }
            Event::EntryIntent { stage, node, worker, entries, load } => {
                self.reach(*stage, node, (*worker, at), load);
                self.member(node, |member| entries.iter().for_each(|it| member.entries.intend(*stage, it)));
            }
            Event::EntrySettled { node, entry } => {
                let adhoc = self.id.is_adhoc();
                self.member(node, |it| {
                    it.entries.edit(entry, |hold| hold.settle(adhoc && hold.want == hold.baseline))
                })
            }
            Event::EntryRebased { node, entry, baseline, before } => {
                self.member(node, |member| member.entries.rebase(entry, baseline, before))
            }
            Event::EntryLeft { node, entry, .. } => self
                .member(node, |member| member.entries.edit(entry, |hold| hold.lifecycle = Lifecycle::Left)),
            Event::MovedOn { node, holds } => {
                self.member(node, |member| holds.iter().for_each(|id| member.holds.remove(&id.row, id.field)))
            }
            Event::Kept { node, rows } => {
                self.member(node, |member| rows.iter().for_each(|row| member.holds.keep_out(row)))
            }
            Event::Left { node, hold, .. } => self.member(node, |member| member.holds.leave(hold)),
            Event::Roll { roll } => self.rolled = Some(Rolled::new(roll)),
            Event::Job { job } => {
                self.rolled.take_if(|_| job.kind != JobKind::Roll);
                self.rolled.iter_mut().for_each(|it| it.is_undone = job.undoes);
                self.job = Some(JobProgress::new(job.clone(), self.next_step()));
            }
            Event::Gate { unjudged: Some(_), .. } => self.note_unjudged(),
            Event::BatchFailed { why, by_traffic } => {
                if let Some(rolled) = &mut self.rolled {
                    (rolled.failed_gate, rolled.had_traffic) =
                        (Some(why.clone()), rolled.had_traffic || *by_traffic);
                }
                self.job.iter_mut().for_each(JobProgress::reopen_batch)
            }
            Event::Position { next } => self.job.iter_mut().for_each(|job| job.position = *next),
            Event::Runbook { runbook, plan, .. } => {
                self.revision += 1;
                self.plans.extend(plan.sha256.clone());
                self.runbook = (!runbook.steps.is_empty()).then(|| RunbookProgress::new(runbook.clone()));
            }
            Event::RunbookStep { number, state, .. } => self.note_runbook_step(*number, *state, at),
            Event::Restored { .. } => self.close(Closure::Restored),
            Event::GivenUp { .. } => {
                self.give_up();
                self.give_runbook_up();
            }
            Event::RunStarted { target, boot, mark } => {
                let run = Run {
                    target: target.clone(),
                    end: RunEnd::Unknown,
                    boot: boot.clone(),
                    mark: mark.clone(),
                };
                if let (Target::Step { .. }, Some(progress)) = (target, &mut self.runbook) {
                    progress.run = Some(run);
                } else {
                    self.note_release(target, Release::Unsure);
                    self.job.as_mut().map(|job| job.runs.insert(target.to_string(), run));
                }
            }
            Event::RunEnded { target: Target::Step { .. }, end, .. } => {
                self.runbook.iter_mut().flat_map(|it| &mut it.run).for_each(|run| run.end = *end)
            }
            Event::RunEnded { target, end, .. } => self.end_run(target, *end),
            Event::BatchDone { number, .. } => self.end_batch(*number),
            Event::Milestone { step, node, milestone } => {
                let in_use = matches!(milestone, Milestone::Leaving { in_use: true, .. });
                self.rolled.iter_mut().for_each(|it| it.had_traffic |= in_use);
                self.member(node, |member| member.pass(*step, milestone))
            }
            Event::Done { stage: Stage::Do(step), node, .. } => self.finish(*step, node),
            // A node can fail after it was done, when the end of the run finds it in use again.
            Event::Failed { stage: Stage::Do(step), node, .. } if self.members.contains_key(node) => {
                self.progress(*step, |progress| progress.pending.insert(node.clone()));
            }
            Event::Newcomer { step, node, paced } => {
                self.revision += 1;
                self.enroll(node);
                self.progress(*step, |progress| {
                    if *paced { &mut progress.pending } else { &mut progress.reached }
                        .insert(node.name.clone())
                });
            }
            Event::Redefined { node } => self.member(&node.name, |member| member.define(node)),
            Event::Forgotten { node, .. } => {
                self.revision += 1;
                self.members.remove(node);
                for progress in &mut self.steps {
                    progress.released.extend(progress.includes(node).then(|| node.clone()));
                    progress.forget(node);
                }
                self.job.as_mut().map(|job| job.released.insert(node.clone()));
            }
            Event::Departed { node } => {
                self.revision += 1;
                self.members.remove(node);
                self.load_before.remove(node);
                for progress in &mut self.steps {
                    progress.pending.remove(node);
                    progress.reached.remove(node);
                }
            }
            Event::Reloaded { node, worker, .. } => self.member(node, |member| {
                member.worker = Some((*worker, at));
                member.reloads += 1;
            }),
            Event::Doubt { node, doubt } => self.member(node, |member| member.add_doubt(doubt, at)),
            Event::RuledOut { node } => self.member(node, |member| member.doubt = None),
            Event::Closed { how, .. } => {
                self.close(*how);
                self.give_runbook_up();
                self.writer = None;
            }
            // Evidence for people, which changes nothing that is wanted.
            Event::Opened { .. }
            | Event::Override { .. }
            | Event::Gate { .. }
            | Event::Wave { .. }
            | Event::Hook { .. }
            | Event::Done { stage: Stage::Undo(_), .. }
            | Event::Failed { .. }
            | Event::ReloadFailed { .. }
            | Event::Verified { .. }
            | Event::Repaired { .. }
            | Event::Contested { .. }
            | Event::Lost { .. }
            | Event::Blind { .. }
            | Event::Note { .. }
            | Event::Alarm { .. }
            | Event::Progress { .. } => {}
        }
    }

    /// A stage is about to write to the node.
    fn reach(
        &mut self,
        stage: Stage,
        node: &NodeName,
        worker: (Worker, Timestamp),
        load: &BTreeMap<ProxyName, Load>,
    ) {
        if let Stage::Do(step) = stage {
            self.progress(step, |progress| progress.reached.insert(node.clone()));
        }
        let known = self.load_before.entry(node.clone()).or_default();
        for (backend, load) in load {
            known.entry(backend.clone()).or_insert(*load);
        }
        self.member(node, |member| member.worker = member.worker.filter(|_| member.holds()).or(Some(worker)));
    }

    fn add_step(&mut self, step: &Step, at: Timestamp) {
        // What came before a close, or before adhoc last let go of everything, is history.
        let spent = self.id.is_adhoc() && !self.is_open();
        if self.closed.take().is_some() || spent {
            self.end_steps();
            let expiring = self.steps.iter_mut().filter(|progress| progress.step.expires.is_some());
            expiring.for_each(|progress| Arc::make_mut(&mut progress.step).ask.expires = None);
            // A step that is repeated keeps the first baselines.
            if step.repeats.is_none() {
                self.to_reapply.clear();
                self.members.retain(|_, member| member.config_paused.is_some() || member.doubt.is_some());
                self.members
                    .values_mut()
                    .for_each(|member| (member.holds, member.entries, member.returned) = Default::default());
            }
        }
        self.to_reapply.retain(|earlier| !(step.repeats_whole() && step.repeats == Some(*earlier)));
        if self.restoring.take().is_some() | self.part.take().is_some() {
            for holds in self.members.values_mut().map(|member| &mut member.holds) {
                let restoring =
                    holds.states().iter().filter(|(_, hold)| hold.lifecycle == Lifecycle::Restoring);
                Vec::from_iter(restoring.map(|(row, _)| row.clone()))
                    .iter()
                    .for_each(|row| holds.keep_out(row));
            }
        }
        self.revision += 1;
        self.note_step_beside_runbook(step);
        self.was_a_job = self.job.is_some();
        self.rolled.take_if(|_| !step.under_command);
        self.load_before.clear();
        step.nodes.iter().for_each(|node| self.enroll(node));
        self.steps.push(StepProgress {
            step: step.clone().into(),
            at,
            pending: step.nodes.iter().map(|node| node.name.clone()).collect(),
            reached: BTreeSet::new(),
            forgotten: step.except_nodes.clone(),
            released: BTreeSet::new(),
            restored_in: BTreeSet::new(),
            ended: false,
            turned_back: false,
        });
    }

    /// A step that is done on a node also ends the earlier ones there that it has replaced whole.
    fn finish(&mut self, number: StepNo, node: &NodeName) {
        let Some(place) = self.place_of(number) else { return };
        let (earlier, done) = self.steps.split_at_mut(place);
        let done = &mut done[0];
        let class = |step: &Step| [StepKind::Shutdown, StepKind::Weight].map(|kind| step.kind == kind);
        let replaced = earlier.iter_mut().rev().take_while(|it| !it.ended).filter(|it| {
            it.pending.contains(node)
                && it.step.options.pause_config <= done.step.options.pause_config
                && class(&it.step) == class(&done.step)
                && it.step.shift.is_some() == done.step.shift.is_some()
                && it.step.entry.as_ref().map(|it| &it.id) == done.step.entry.as_ref().map(|it| &it.id)
                && done.step.rows.covers(&it.step.rows)
        });
        for progress in replaced.collect::<Vec<_>>().into_iter().chain([done]) {
            progress.pending.remove(node);
            progress.reached.insert(node.clone());
        }
    }

    pub(super) fn end_steps(&mut self) {
        self.revision += 1;
        self.load_before.clear();
        self.steps
            .iter_mut()
            .rev()
            .take_while(|progress| !progress.ended)
            .for_each(|progress| progress.ended = true);
    }

    fn close(&mut self, how: Closure) {
        self.end_steps();
        (self.restoring, self.part, self.closed) = (None, None, Some(how));
        self.job = None;
        for member in self.members.values_mut() {
            (member.outage, member.config_paused) = (None, None);
            member.holds.release();
            member.entries.release();
        }
    }

    fn enroll(&mut self, node: &Node) {
        self.members.entry(node.name.clone()).or_insert_with(|| Member::new(node)).define(node);
    }

    fn progress<T>(&mut self, step: StepNo, edit: impl FnOnce(&mut StepProgress) -> T) {
        self.place_of(step).map(|place| edit(&mut self.steps[place]));
    }

    fn member(&mut self, node: &NodeName, edit: impl FnOnce(&mut Member)) {
        self.members.get_mut(node).map(edit);
    }
}
