//! What each record of the journal does to a change.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use super::{Change, Member, RampRecord, RollProgress, RowLifecycle, RowRecord, StepProgress, WeightRecord};
use crate::model::{
    Closure, Event, Load, Node, NodeName, Outcome, ProxyName, Record, Roll, RowId, RunEnd, Stage, Step,
    StepKind, StepNo, Worker,
};

/// A writer that was cut short before the last few has long had its connections closed.
const MOST_CUT_SHORT: usize = 8;

impl Change {
    pub fn apply(&mut self, record: &Record) {
        let at = record.at;
        match &record.event {
            Event::Taken { by, .. } => {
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
                self.reach(*stage, node, (*worker, at), load);
                self.member(node, |member| {
                    for intent in rows {
                        let intended = RowRecord::intended(*stage, intent, member.rows.get(&intent.row));
                        member.rows.insert(intent.row.clone(), intended);
                    }
                });
            }
            Event::Weighing { stage, node, worker, rows, load } => {
                self.reach(*stage, node, (*worker, at), load);
                self.member(node, |member| {
                    for weighing in rows {
                        let intended =
                            WeightRecord::intended(*stage, weighing, member.weights.get(&weighing.row));
                        member.weights.insert(weighing.row.clone(), intended);
                        member.ramps.remove(&weighing.row);
                    }
                });
            }
            Event::Ramp { step, node, rows } => self.member(node, |member| {
                member.ramps.extend(rows.iter().map(|(row, point)| {
                    (row.clone(), RampRecord { step: *step, point: *point, read_back: false })
                }));
            }),
            Event::Weighed { node, rows } => {
                let adhoc = self.id.is_adhoc();
                self.member(node, |member| member.settle_weights(rows, adhoc));
            }
            Event::Roll { roll } => self.roll = Some(RollProgress::new(Roll::clone(roll))),
            Event::RunStarted { target, boot } => {
                self.roll.iter_mut().for_each(|roll| {
                    drop(roll.runs.insert(target.to_string(), (RunEnd::Unknown, boot.clone())))
                });
            }
            Event::RunEnded { target, end, .. } => {
                self.roll
                    .iter_mut()
                    .filter_map(|roll| roll.runs.get_mut(&target.to_string()))
                    .for_each(|run| run.0 = *end);
            }
            Event::BatchDone { number, of } => self.end_batch(*number, *of),
            Event::Settled { node, rows } => {
                let adhoc = self.id.is_adhoc();
                self.rows(node, rows, |record| record.settle(adhoc));
            }
            Event::Vacated { node, rows } => {
                self.member(node, |member| member.rows.retain(|id, _| !rows.contains(id)))
            }
            Event::Kept { node, rows } => self.rows(node, rows, RowRecord::hold_again),
            Event::Left { node, row, .. } => self.rows(node, std::slice::from_ref(row), RowRecord::leave),
            Event::Milestone { step, node, milestone } => {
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
                self.steps.iter_mut().for_each(|progress| progress.forget(node));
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
            Event::Closed { how, .. } => self.close(*how),
            // Evidence for people, which changes nothing that is wanted.
            Event::Opened { .. }
            | Event::Override { .. }
            | Event::Gate { .. }
            | Event::Wave { .. }
            | Event::Hook { .. }
            | Event::Done { stage: Stage::Undo(_), .. }
            | Event::Failed { .. }
            | Event::ReloadFailed { .. }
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
        self.member(node, |member| member.worker = if member.holds() { member.worker } else { Some(worker) });
    }

    fn add_step(&mut self, step: &Step, at: Timestamp) {
        // What came before a close, or before adhoc last let go of everything, is history.
        let spent = self.id.is_adhoc() && !self.is_open();
        if self.closed.take().is_some() || spent {
            self.overtake();
            self.steps.iter_mut().for_each(|progress| progress.step.expires = None);
            // A step that is repeated keeps the first baselines.
            if step.repeats.is_none() {
                self.unwound.clear();
                self.members.retain(|_, member| member.config_paused.is_some() || member.doubt.is_some());
                self.members
                    .values_mut()
                    .for_each(|member| (member.rows, member.weights) = Default::default());
            }
        }
        step.repeats.inspect(|repeated| {
            self.unwound.remove(repeated);
        });
        if self.restoring.take().is_some() | self.part.take().is_some() {
            let records = self.members.values_mut().flat_map(|member| member.rows.values_mut());
            records
                .filter(|record| record.lifecycle == RowLifecycle::Restoring)
                .for_each(RowRecord::hold_again);
        }
        self.revision += 1;
        self.load_before.clear();
        step.nodes.iter().for_each(|node| self.enroll(node));
        self.steps.push(StepProgress {
            step: step.clone(),
            at,
            pending: step.nodes.iter().map(|node| node.name.clone()).collect(),
            reached: BTreeSet::new(),
            forgotten: BTreeSet::new(),
            retired: false,
            turned_back: false,
        });
    }

    /// A step that is done on a node also ends the earlier ones there that it has replaced whole.
    fn finish(&mut self, number: StepNo, node: &NodeName) {
        let Some(place) = self.place_of(number) else { return };
        let (earlier, done) = self.steps.split_at_mut(place);
        let done = &mut done[0];
        let class = |step: &Step| [StepKind::Shutdown, StepKind::Weight].map(|kind| step.kind == kind);
        let replaced = earlier.iter_mut().rev().take_while(|it| !it.retired).filter(|it| {
            it.pending.contains(node)
                && it.step.options.pause_config <= done.step.options.pause_config
                && class(&it.step) == class(&done.step)
                && done.step.rows.covers(&it.step.rows)
        });
        for progress in replaced.collect::<Vec<_>>().into_iter().chain([done]) {
            progress.pending.remove(node);
            progress.reached.insert(node.clone());
        }
    }

    pub(super) fn overtake(&mut self) {
        self.revision += 1;
        self.load_before.clear();
        self.steps
            .iter_mut()
            .rev()
            .take_while(|progress| !progress.retired)
            .for_each(|progress| progress.retired = true);
    }

    fn close(&mut self, how: Closure) {
        self.overtake();
        (self.restoring, self.part, self.closed, self.writer) = (None, None, Some(how), None);
        self.roll = None;
        for member in self.members.values_mut() {
            (member.outage, member.config_paused) = (None, None);
            member.ramps.clear();
            member
                .weights
                .values_mut()
                .filter(|record| record.is_live())
                .for_each(|record| record.lifecycle = RowLifecycle::Released);
            for record in member.rows.values_mut().filter(|record| record.is_live()) {
                record.lifecycle = RowLifecycle::Released;
            }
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

    fn rows(&mut self, node: &NodeName, rows: &[RowId], edit: impl Fn(&mut RowRecord)) {
        self.member(node, |member| {
            for row in rows {
                member.rows.get_mut(row).map(&edit);
            }
        });
    }
}
