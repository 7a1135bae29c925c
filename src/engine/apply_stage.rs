//! What a wave does on one node for a step about rows: record the intent, and let the
//! reconciler carry it out.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{keeper::NodeReconciler, prepare, reconcile::Freshness};
use crate::{
    decide::{intents, verdict},
    model::{Admin, Event, Guard, Intent, Options, RowId, Snapshot, Stage, StepKind, text},
    node::Failure,
    plan::guards::Findings,
};

const CHECK_POLL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Visited {
    pub changed: usize,
    pub taken_out: Vec<RowId>,
}

impl NodeReconciler {
    pub(super) async fn apply_stage(&self, stage: Stage, options: &Options) -> Result<Visited, Failure> {
        let step = stage.step();
        let kind = self.duty.ledger.read(|change| change.step(step).step.kind);
        let visited = match (stage, kind) {
            (Stage::Do(_), StepKind::Shutdown) => self.shut_down(step, options).await?,
            (Stage::Undo(_), StepKind::Shutdown) => self.bring_back(step).await?,
            _ => self.move_rows(stage, kind, options).await?,
        };
        let finished = match stage {
            Stage::Undo(_) => self.member(|member| member.config_paused == Some(step)),
            // Nobody restores adhoc, so its pause ends with its last hold on the node.
            Stage::Do(_) => {
                kind == StepKind::Ready
                    && self.duty.key.id.is_adhoc()
                    && self.member(|member| member.config_paused.is_some() && !member.holds())
            }
        };
        if finished {
            self.resume_config(step).await?;
        }
        Ok(visited)
    }

    pub(super) fn intents(&self, stage: Stage, snapshot: &Snapshot) -> Vec<Intent> {
        self.duty.ledger.read(|change| intents::intents(change, stage, self.node(), snapshot))
    }

    fn guard(
        &self,
        stage: Stage,
        snapshot: &Snapshot,
        intents: &[Intent],
        allowed: &BTreeSet<Guard>,
    ) -> Result<(), Failure> {
        let mut findings = Findings::default();
        findings.check_rows(&self.duty.cx.inventory().guards, stage, &self.node().name, snapshot, intents);
        findings.verdict(allowed).map_err(Failure::Unsafe)
    }

    async fn move_rows(&self, stage: Stage, kind: StepKind, options: &Options) -> Result<Visited, Failure> {
        let forward = stage == Stage::Do(stage.step());
        let mut snapshot = self.converge(Freshness::Recent).await?.snapshot;
        if forward && options.pause_config && !self.intents(stage, &snapshot).is_empty() {
            self.pause_config(stage.step()).await?;
            snapshot = self.converge(Freshness::Recent).await?.snapshot;
        }
        let mut intents = self.intents(stage, &snapshot);
        self.guard(stage, &snapshot, &intents, &options.allow)?;
        let before = snapshot.clone();
        let rows: Vec<RowId> = intents.iter().map(|intent| intent.row.clone()).collect();
        let wait = options.wait.filter(|_| forward && !rows.is_empty());
        if let Some(limit) = wait.filter(|_| kind == StepKind::Maint) {
            self.carry_out(stage, &snapshot, intents::draining_first(&intents)).await?;
            self.wait_for_rows(&rows, limit, options.cut_sessions).await?;
            snapshot = self.converge(Freshness::Recent).await?.snapshot;
            intents = self.intents(stage, &snapshot);
        }
        snapshot = self.carry_out(stage, &snapshot, intents).await?;
        if let Some(limit) = wait.filter(|_| kind == StepKind::Drain) {
            if let Some(remains) = self.wait_for_rows(&rows, limit, options.cut_sessions).await? {
                return Err(Failure::Incomplete(remains));
            }
            snapshot = self.converge(Freshness::Recent).await?.snapshot;
        }
        let own = |snapshot: &Snapshot, id| snapshot.rows.get(id).map(|row| row.bits.own());
        let changed = rows.iter().filter(|id| own(&before, id) != own(&snapshot, id)).count();
        let taken_out = if forward && kind != StepKind::Ready { rows } else { Vec::new() };
        Ok(Visited { changed, taken_out })
    }

    fn intend(&self, stage: Stage, snapshot: &Snapshot, rows: Vec<Intent>) {
        let backends: BTreeSet<_> = rows.iter().map(|intent| &intent.row.backend).collect();
        let load = backends
            .into_iter()
            .filter_map(|name| Some((name.clone(), *snapshot.backends.get(name)?)))
            .collect();
        self.duty.ledger.record(Event::Intent {
            stage,
            node: self.node().name.clone(),
            worker: snapshot.worker,
            rows,
            load,
        });
    }

    /// Records the intents, and returns the snapshot that shows them fulfilled.
    async fn carry_out(
        &self,
        stage: Stage,
        snapshot: &Snapshot,
        intents: Vec<Intent>,
    ) -> Result<Arc<Snapshot>, Failure> {
        let selection = self.duty.ledger.read(|change| change.step(stage.step()).step.rows.clone());
        if let Some(complaint) = verdict::unaddressable(&selection, snapshot) {
            return Err(Failure::Incomplete(complaint));
        }
        self.working("writing");
        self.intend(stage, snapshot, intents.clone());
        let mut pass = self.converge(Freshness::Recent).await?;
        while !pass.waiting.is_empty() {
            self.working(format!("checking {}", text::count(pass.waiting.len(), "row")));
            self.duty.sleep(CHECK_POLL).await?;
            pass = self.converge(Freshness::Fresh).await?;
        }
        let kept = |intent: &&Intent| {
            self.member(|member| {
                member.rows.get(&intent.row).is_some_and(|entry| entry.admin.want != intent.to)
            })
        };
        let kept: Vec<_> = intents
            .iter()
            .filter(|intent| intent.to == Admin::Ready)
            .filter(kept)
            .map(|intent| &intent.row)
            .collect();
        if !kept.is_empty() {
            let limit = text::about(self.duty.check_timeout);
            return Err(Failure::Unsafe(format!(
                "still held, because a server has not passed a check in {limit} or a heavier one is not back: {}",
                text::some_of(kept, 4)
            )));
        }
        pass.unpinned.map_or(Ok(pass.snapshot), |cause| Err(Failure::Incomplete(cause)))
    }

    /// Holds rows that match a step but were not there when it reached the node.
    pub(super) async fn adopt(&self, snapshot: &Snapshot) -> Result<(), Failure> {
        let (duty, node) = (&self.duty, self.node());
        let mut found = duty.ledger.read(|change| intents::newcomers(change, node, snapshot));
        found.retain(|(step, _)| duty.only.is_none_or(|only| only == *step));
        let Some((step, rows)) = found.into_iter().next() else { return Ok(()) };
        let options = duty.ledger.read(|change| change.step(step).step.options.clone());
        let names = text::some_of(rows.iter().map(|intent| &intent.row), 4);
        let not_held = |why: String| Failure::Unsafe(format!("new and NOT held: {names}: {why}"));
        self.guard(Stage::Do(step), snapshot, &rows, &options.allow)
            .map_err(|failure| not_held(failure.to_string()))?;
        let claim = async {
            let others = duty.cx.catalog.others(&duty.key).await.and_then(|others| others.all())?;
            prepare::unclaimed(&others, [(node, &rows[..])])
                .map_err(|refusal| not_held(refusal.to_string()))?;
            duty.note(node, format!("holding new rows under step {step}: {names}"));
            self.intend(Stage::Do(step), snapshot, rows);
            Ok::<_, Failure>(())
        };
        duty.ledger.exclusively(claim).await?;
        let pass = self.converge(Freshness::Recent).await?;
        if options.pause_config && self.member(|member| member.config_paused.is_none()) {
            self.pause_config(step).await?;
            duty.cx.sink.view(node, |view| view.activity = crate::view::Activity::Watched);
        }
        Box::pin(self.adopt(&pass.snapshot)).await
    }
}
