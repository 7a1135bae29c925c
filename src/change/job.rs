//! How far a job has come.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
};

use super::{Change, Hold};
use crate::model::Instruction;
use crate::model::{
    Batch, Job, JobKind, NodeName, ProxyName, Release, RowId, RunEnd, RunMark, StepNo, Target,
};

/// A command that was started. Until its end is on record, that is `Unknown`.
#[derive(Debug, Clone)]
pub struct Run {
    /// With the address that the command was given.
    pub target: Target,
    pub end: RunEnd,
    /// A node's boot id at the start, if it is to reboot.
    pub boot: Option<String>,
    pub mark: Option<RunMark>,
}

#[derive(Debug, Clone)]
pub struct JobProgress {
    pub job: Arc<Job>,
    /// The first instruction that is not complete.
    pub position: usize,
    pub batches_done: usize,
    /// The first step of the batch in hand.
    pub batch_began: StepNo,
    /// By the target's name.
    pub runs: BTreeMap<String, Run>,
    /// Nodes that the operator has let go. Later batches leave them alone.
    pub released: BTreeSet<NodeName>,
}

impl JobProgress {
    pub fn new(job: Arc<Job>, batch_began: StepNo) -> Self {
        Self {
            job,
            position: 0,
            batches_done: 0,
            batch_began,
            runs: BTreeMap::new(),
            released: BTreeSet::new(),
        }
    }

    /// The batch in hand.
    pub fn batch(&self) -> Option<&Batch> {
        self.job.batches().take(self.batches_done + 1).last()
    }

    /// A batch that fails in the pause after it is in hand again, at its gate.
    pub(super) fn reopen_batch(&mut self) {
        if let Some([.., Instruction::Gate, _, Instruction::Rest { .. }]) =
            self.job.instructions.get(..=self.position)
        {
            (self.position, self.batches_done) = (self.position - 2, self.batches_done.saturating_sub(1));
        }
    }

    pub fn run_of(&self, target: &Target) -> Option<&Run> {
        self.runs.get(&target.to_string())
    }

    pub fn runs_that(&self, end: RunEnd) -> impl Iterator<Item = &Run> {
        self.runs.values().filter(move |run| run.end == end)
    }

    /// The batch's targets whose command has yet to succeed. With none, the batch may return.
    pub fn to_run<'a>(&self, batch: &'a Batch) -> Vec<&'a Target> {
        let is_over = |run: &Run| matches!(run.end, RunEnd::Succeeded | RunEnd::Skipped);
        batch.targets.iter().filter(|target| !self.run_of(target).is_some_and(is_over)).collect()
    }

    /// Whether it has stopped at a command that failed, with no other that may still be running.
    pub fn has_failed(&self) -> bool {
        self.runs_that(RunEnd::Failed).next().is_some() && self.runs_that(RunEnd::Unknown).next().is_none()
    }
}

impl Change {
    fn job_of(&self, kind: JobKind) -> Option<&JobProgress> {
        self.job.as_ref().filter(|it| it.job.kind == kind && self.closed.is_none())
    }

    /// Until its last batch is done, or a restore gives it up.
    pub fn roll(&self) -> Option<&JobProgress> {
        self.job_of(JobKind::Roll)
    }

    /// Whether a roll has a batch in hand for which no command has begun.
    pub fn has_an_untouched_batch(&self) -> bool {
        let batch = self.roll().filter(|it| !it.job.undoes).and_then(|job| Some((job, job.batch()?)));
        batch.is_some_and(|(job, batch)| batch.targets.iter().all(|target| job.run_of(target).is_none()))
    }

    /// The commands of its roll or its runbook that were started, and whose ends are not on record.
    pub fn unknown_runs(&self) -> impl Iterator<Item = &Run> {
        let of_a_roll = self.roll().into_iter().flat_map(|job| job.runs.values());
        of_a_roll
            .chain(self.runbook().and_then(|it| it.run.as_ref()))
            .filter(|run| run.end == RunEnd::Unknown)
    }

    /// Until it has come all the way back.
    pub fn is_drill(&self) -> bool {
        self.job_of(JobKind::Drill).is_some()
    }

    /// The target as the change has it out, with the address at which it was taken out. `None` if
    /// it has left the fleet.
    pub fn as_held(&self, target: &Target) -> Option<Target> {
        let held = || self.held().filter(|(.., hold)| hold.is_out() && !hold.is_leaving());
        let ip = |hold: &Hold| hold.before.address.map(|at| at.ip().to_canonical());
        match target {
            Target::Node { node } => self.members.get(node)?.outage.as_ref().map(|_| target.clone()),
            Target::Step { .. } => None,
            Target::Address { address, .. } => {
                held().any(|(.., hold)| ip(hold) == Some(*address)).then(|| target.clone())
            }
            Target::Name { server, address } => {
                let found = Vec::from_iter(
                    held().filter(|(_, row, _)| row.server == *server).map(|(.., hold)| ip(hold)),
                );
                let address =
                    found.iter().find(|it| *it == address).or(found.iter().find(|it| it.is_some()))?;
                Some(Target::Name { server: server.clone(), address: *address })
            }
        }
    }

    /// The ports and the backends of a machine that is out, in the order of the backends' names.
    pub fn places_of(&self, target: &Target) -> (Vec<u16>, BTreeSet<ProxyName>) {
        let is_its = |row: &RowId, hold: &Hold| match target {
            Target::Name { server, .. } => row.server == *server,
            _ => hold.before.address.map(|at| at.ip().to_canonical()) == target.address(),
        };
        let rows = self.held().filter(|(_, row, hold)| is_its(row, hold));
        let places =
            BTreeMap::from_iter(rows.map(|(_, row, hold)| (row.backend.clone(), hold.before.address)));
        (places.values().flatten().map(SocketAddr::port).collect(), places.into_keys().collect())
    }

    pub(super) fn give_up(&mut self) {
        self.job = self.job.take().and_then(|progress| {
            Some(JobProgress { position: progress.position.max(progress.job.way_back()?), ..progress })
        });
    }

    pub(super) fn end_batch(&mut self, number: usize) {
        let next = self.next_step();
        self.job.iter_mut().for_each(|job| (job.batches_done, job.batch_began) = (number, next));
        self.rolled.iter_mut().for_each(|it| it.failed_gate = None);
        self.restoring = None;
        self.to_reapply.clear();
    }

    pub(super) fn end_run(&mut self, target: &Target, end: RunEnd) {
        let Some(job) = &mut self.job else { return };
        let never_started = Run { target: target.clone(), end, boot: None, mark: None };
        job.runs.entry(target.to_string()).or_insert(never_started).end = end;
        let release = if job.job.undoes { Release::Old } else { Release::New };
        (end == RunEnd::Succeeded).then(|| self.note_release(target, release));
    }

    pub(super) fn note_unjudged(&mut self) {
        let batch = self.job.as_ref().filter(|_| self.restoring.is_some()).and_then(JobProgress::batch);
        if let Some((rolled, batch)) = self.rolled.as_mut().zip(batch) {
            rolled.unjudged.extend(batch.targets.iter().map(ToString::to_string));
        }
    }

    pub(super) fn note_release(&mut self, target: &Target, release: Release) {
        self.rolled.as_mut().map(|it| it.releases.insert(target.to_string(), release));
    }
}
