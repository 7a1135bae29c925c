//! The end of a move. Unknown is never done: whatever the waves said, every node is read and judged again.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use tokio::time::Instant;

use super::Rollout;
use crate::{
    change::Hold,
    decide::{
        idle::OldWorkers,
        verdict::traffic::{self, Look},
    },
    engine::counters,
    model::{Guard, RowId, Snapshot},
};
use crate::{
    change::{Change, Member},
    decide::{
        idle::{OldSessions, Sessions, Subject},
        verdict::{self, Observed, Problem, Scope, Verdict},
    },
    engine::{
        Failure, evidence, namesakes,
        pace::Halt,
        prepare,
        reconciler::{Freshness, NodeReconciler},
        stage,
    },
    events::Activity,
    model::{NodeName, Observation, Options, Outcome, Stage, StepKind, Summary},
    plan::{self, StagePlan},
};

const RELOAD_POLL: Duration = Duration::from_millis(50);
/// An account that can be read from, and this often cannot run `ps`, may run no command at all.
const MOST_UNANSWERED: usize = 3;
/// A node that never comes to rest is judged as it is, unless a reload is the reason.
const LONGEST_UNREST: Duration = Duration::from_secs(60);

impl Rollout<'_> {
    /// The run's stages that take rows out.
    fn taking_out(&self) -> impl Iterator<Item = &StagePlan> {
        self.plan.stages.iter().filter(|it| matches!(it.stage, Stage::Do(_)))
    }

    /// Those that promise idle rows: `drain --wait`.
    fn waited_drains(&self) -> impl Iterator<Item = &StagePlan> {
        let drains = |it: &StagePlan| self.draft.change.step(it.stage.step()).step.kind == StepKind::Drain;
        self.taking_out().filter(move |it| it.options.wait.is_some() && drains(it))
    }

    /// A runbook's command relies on its earlier drains, whose rows a reload may have let clients reach since.
    fn drains_before_a_command(&self) -> impl Iterator<Item = (Stage, &Options)> {
        let change = &self.draft.change;
        let is_next =
            change.restore_options().is_none() && change.runbook().is_some_and(|it| it.owes_a_command());
        let steps = change.live_steps().map(|it| &it.step);
        steps
            .filter(move |it| is_next && it.kind == StepKind::Drain && it.options.wait.is_some())
            .map(|it| (Stage::Do(it.number), &it.options))
    }

    /// Returns the summary, and whether a restore is over. In a job, only the last verdict is about every batch.
    pub async fn judge(&self, rolled: Result<(), Halt>, is_last: bool) -> (Summary, bool) {
        let batch_began = self.draft.change.job.as_ref().filter(|_| !is_last).map(|job| job.batch_began);
        let (cx, scope) = (self.cx(), &self.draft.scope.clone().since(batch_began));
        let sound =
            || self.reconcilers.all().into_iter().filter(|reconciler| !self.has_failed(reconciler.name()));
        // A sticky client may have come back to a node of an earlier wave.
        let own = self.waited_drains().filter(|_| sound().count() > 1).map(|it| (it.stage, &it.options));
        for (stage, options) in own.chain(self.drains_before_a_command()).filter(|_| rolled.is_ok()) {
            let wait_again = async |reconciler: Arc<NodeReconciler>| match stage::await_idleness(
                &reconciler,
                stage.step(),
                options,
            )
            .await
            {
                Ok(()) => reconciler.show(Activity::Done),
                Err(Failure::Interrupted) => {}
                Err(failure) => self.fail(stage, reconciler.name(), failure),
            };
            join_all(sound().map(wait_again)).await;
        }
        if is_last && rolled.is_ok() {
            Box::pin(join_all(sound().map(|reconciler| self.renew_pause(reconciler)))).await;
        }
        let freshness = self.last_gate_looked.get().map_or(Freshness::Fresh, Freshness::Since);
        let passes = last_passes(sound().collect(), rolled.is_ok(), freshness).await;

        let change = cx.up_to_date(self.ledger().read(Clone::clone), scope);
        let members = change.members.values().filter(|member| scope.covers(&change, member));
        let judged = join_all(members.map(|member| {
            self.judge_node(&change, scope, member, passes.get(&member.node.name), rolled.is_ok())
        }))
        .await;
        let sessions: Vec<_> = judged.iter().filter_map(|(_, _, sessions)| sessions.clone()).collect();
        let mut verdict = Verdict(judged.into_iter().map(|(name, problems, _)| (name, problems)).collect());

        // While slower nodes were judged, one that had passed may have lost a hold that will not be repaired.
        for (name, problems) in verdict.0.iter_mut().filter(|(_, problems)| problems.is_empty()) {
            let Some(reconciler) = self.reconcilers.get(name).filter(|it| it.has_given_up.get()) else {
                continue;
            };
            let now = reconciler.remote.worker.last().map(|it| Observed::of_worker(Observation::Up(it)));
            problems.extend(
                now.iter().flat_map(|it| verdict::problems(&change, scope, &change.members[name], it)),
            );
        }
        let members = Vec::from_iter(verdict.0.keys().map(|name| &change.members[name].node));
        verdict.add(evidence::odd_processes(cx, members));
        if verdict.outcome() != Outcome::Done
            && let Ok(others) = self.session.others().await
        {
            verdict.excuse(&change, &others);
        }
        for (name, problems) in verdict.0.iter_mut().filter(|_| is_last && rolled.is_ok()) {
            let seen = cx.fleet.remote(&change.members[name].node).worker.last();
            problems.extend(
                change.roll().zip(seen).into_iter().flat_map(|(job, seen)| verdict::missed_by(job, &seen)),
            );
        }
        let seen = passes.values().flatten();
        if let Err(missing) = prepare::every_word_matches(&self.draft.words, seen)
            && verdict.outcome() == Outcome::Done
        {
            verdict.0.values_mut().for_each(|it| it.push(Problem::Failed(missing.to_string())));
        }
        verdict.add(verdict::runbook::undercut(&change, |node| cx.inventory().nodes.contains_key(node)));
        if let Err(why) = namesakes::check_cluster(&cx.inventory(), &change) {
            verdict.0.values_mut().for_each(|it| it.push(Problem::Unknown(why.cause())));
        }
        if scope.may_miss_a_node(&change, |it| cx.inventory().has_missed(it)) {
            verdict.add_unlisted();
        }

        let interrupted = self.session.halt.get().is_cancelled();
        let matters = |name: &NodeName| change.part.is_none() || self.plan.nodes.contains(name);
        let beyond_restore = verdict
            .0
            .iter()
            .filter(|(name, _)| matters(name))
            .flat_map(|(_, found)| found)
            .all(Problem::is_beyond_restore);
        let restored = change.restore_options().is_some()
            && rolled.is_ok()
            && !interrupted
            && beyond_restore
            && plan::stages(&change).is_empty();
        let (outcome, stopped_by) = match rolled {
            Err(halt) => halt.ending(),
            Ok(()) if interrupted => (Outcome::Interrupted, None),
            Ok(()) => (verdict.outcome(), None),
        };
        let summary = Summary {
            outcome,
            nodes: verdict.0.len(),

            sessions: sessions.iter().map(Sessions::open).sum(),
            old_workers_counted: sessions.iter().all(|it| matches!(it.old, OldSessions::Counted(_))),

            stopped_by,
            problems: verdict.summary(),
            ..Summary::default()
        };
        (summary, restored)
    }

    async fn renew_pause(&self, reconciler: Arc<NodeReconciler>) {
        let Some(pause) = reconciler.needed_pause() else { return };
        match stage::renew_pause(&reconciler, &pause).await {
            Ok(()) => reconciler.show(Activity::Done),
            Err(Failure::Interrupted) => {}
            Err(failure) => self.fail(Stage::Do(pause.step), reconciler.name(), failure),
        }
    }

    /// Also returns the sessions on the rows that the run took out.
    async fn judge_node(
        &self,
        change: &Change,
        scope: &Scope,
        member: &Member,
        last_pass: Option<&Result<Observation, Failure>>,
        is_thorough: bool,
    ) -> (NodeName, Vec<Problem>, Option<Sessions>) {
        let (cx, name) = (self.cx(), &member.node.name);
        let failure = self.failed.borrow().get(name).map(|(_, failure)| failure.to_string());
        let gather = async {
            let observation = match (&failure, last_pass) {
                (Some(why), _) => return Err(why.clone()),
                (None, Some(Ok(observation))) => observation.clone(),
                (None, Some(Err(failure))) => return Err(failure.to_string()),
                (None, None) => Box::pin(cx.fleet.remote(&member.node).look()).await,
            };
            let mut observed = evidence::gather(cx, change, member, observation).await;
            if let Some((reconciler, current)) = self
                .reconcilers
                .get(name)
                .zip(observed.observation.snapshot().cloned())
                .filter(|_| is_thorough)
            {
                let is_judged = |hold: &Hold| {
                    scope.has(hold.last_step)
                        && !change.accepts_persistent_clients(hold)
                        && !self.session.allows(Guard::PersistentClients)
                };
                let kept = traffic::kept_from_clients(&member.holds, &current, is_judged);
                if !kept.is_empty() {
                    let found;
                    (observed.observation, found) = Box::pin(reached(&reconciler, &kept, current)).await;
                    observed.beneath.extend(found);
                }
            }
            let sessions = self.sessions(member, &observed.observation, self.taking_out()).await;
            observed.in_use =
                sessions.clone().filter(|it| !it.are_none() && self.waited_drains().count() > 0);
            if observed.in_use.is_some() && self.taking_out().count() > 1 {
                observed.in_use = self
                    .sessions(member, &observed.observation, self.waited_drains())
                    .await
                    .filter(|it| !it.are_none());
            }
            Ok((observed, sessions))
        };
        let (observed, sessions) = match (self.session.unless_halted(Box::pin(gather)).await, &failure) {
            (Ok(Ok(gathered)), _) => gathered,
            (Ok(Err(why)), _) => return (name.clone(), vec![Problem::Failed(why)], None),
            (Err(_), Some(why)) => return (name.clone(), vec![Problem::Failed(why.clone())], None),
            (Err(_), None) => {
                let last_seen = cx.fleet.remote(&member.node).worker.last().map(Observation::Up);
                (Observed::of_worker(last_seen.unwrap_or(Observation::Unknown("not read".into()))), None)
            }
        };
        // Otherwise `resume` would have nothing left to wait for.
        if let Some((sessions, planned)) = observed.in_use.clone().zip(self.waited_drains().last()) {
            self.fail(planned.stage, name, Problem::InUse(sessions).into());
        }
        (name.clone(), verdict::problems(change, scope, member, &observed), sessions)
    }

    async fn sessions(
        &self,
        member: &Member,
        seen: &Observation,
        stages: impl Iterator<Item = &StagePlan>,
    ) -> Option<Sessions> {
        let rows: BTreeSet<_> = stages.flat_map(|it| member.held_by(it.stage.step())).collect();
        let (snapshot, reconciler) =
            seen.snapshot().zip(self.reconcilers.get(&member.node.name)).filter(|_| !rows.is_empty())?;
        let worth_asking =
            member.node.master_socket.is_some() || self.taking_out().any(|it| it.options.wait.is_some());
        let old = if worth_asking { Some(reconciler.old_workers().await) } else { None };
        Some(Subject::Rows(rows).sessions(snapshot, old.as_ref()))
    }
}

/// Which of the rows that are `kept` from clients get some all the same. One that was in use when it was taken out
/// is watched for the gate's window, as the built-in gate does anyway.
async fn reached(
    reconciler: &NodeReconciler,
    kept: &BTreeMap<RowId, bool>,
    mut current: Arc<Snapshot>,
) -> (Observation, Vec<Problem>) {
    let (cx, remote, confirmed) = (&reconciler.session.cx, &reconciler.remote, reconciler.counted_from.get());
    let was_in_use = |then: &&Arc<Snapshot>| {
        kept.iter().any(|(id, in_maint)| {
            *in_maint && then.rows.get(id).is_some_and(|row| row.was_used_within(counters::QUIET))
        })
    };
    let window = cx.inventory().gates.window.0;
    let left = confirmed
        .as_ref()
        .filter(was_in_use)
        .map_or(Duration::ZERO, |then| window.saturating_sub(current.uptime.saturating_sub(then.uptime)));
    if left > window / 4 {
        tokio::time::sleep(left).await;
        current = remote.look().await.snapshot().cloned().unwrap_or(current);
    }
    let old = if remote.node.master_socket.is_some() {
        reconciler.old_workers().await
    } else {
        OldWorkers::Unknowable
    };
    let around = counters::ways_around(remote, kept, &current, false).await;
    let (seen, found) = counters::reached(
        remote,
        kept,
        confirmed.as_deref(),
        Look { current, old },
        counters::LONGEST_RELOAD,
    )
    .await;
    (seen, [around, found].concat())
}

/// A node that reloads while the others come to rest may have to return rows again, and is waited for too.
async fn last_passes(
    mut nodes: Vec<Arc<NodeReconciler>>,
    thorough: bool,
    mut freshness: Freshness,
) -> BTreeMap<NodeName, Result<Observation, Failure>> {
    let (all, mut passes) = (nodes.clone(), BTreeMap::new());
    while !nodes.is_empty() {
        let pass =
            async |it: &Arc<NodeReconciler>| (it.name().clone(), last_pass(it, thorough, freshness).await);
        passes.extend(join_all(nodes.iter().map(pass)).await);
        let moves_again = |it: &&Arc<NodeReconciler>| {
            let judged = passes[it.name()].as_ref().ok().and_then(Observation::snapshot);
            judged.zip(it.remote.worker.last()).is_some_and(|(judged, now)| judged.worker != now.worker)
                && it.member(|member| member.holds.states().values().any(Hold::is_returning))
        };
        nodes = all.iter().filter(|_| thorough).filter(moves_again).cloned().collect();
        freshness = Freshness::Fresh;
    }
    passes
}

/// The node once nothing is under way on it: no reload, no return, no doubt, no new row. After a
/// run that has stopped, none of that is waited for.
async fn last_pass(
    reconciler: &NodeReconciler,
    thorough: bool,
    mut freshness: Freshness,
) -> Result<Observation, Failure> {
    let settled = async {
        if !thorough {
            return reconciler.observe().await;
        }
        let (began, mut unanswered) = (Instant::now(), 0);
        loop {
            drop(reconciler.unless_halted(reconciler.in_transit.lock()).await?);
            // The node's own poll may take on a new row just after this pass.
            let count_holds = || reconciler.member(|member| member.holds.iter().count());
            let holds = count_holds();
            let snapshot =
                reconciler.settle(std::mem::replace(&mut freshness, Freshness::Fresh)).await?.snapshot;
            let reloading = reconciler.unless_halted(reconciler.is_reloading(&snapshot)).await?;
            unanswered += usize::from(reloading.is_none());
            let reloading = reloading.unwrap_or(unanswered < MOST_UNANSWERED);
            let is_unsteered = match reconciler.settle_old_workers(&snapshot).await {
                Err(Failure::Node(error)) => {
                    error.may_pass() && began.elapsed() < reconciler.remote.timeout * 2
                }
                steered => steered.map(|()| false)?,
            };
            let busy = reloading
                || is_unsteered
                || stage::follow_up(reconciler, &snapshot).await?
                || reconciler.in_transit.try_lock().is_err()
                || count_holds() > holds;
            if !busy || began.elapsed() > LONGEST_UNREST {
                return if reloading {
                    Err(Problem::Reloading.into())
                } else {
                    Ok(Observation::Up(snapshot))
                };
            }
            reconciler.sleep(RELOAD_POLL).await?;
        }
    };
    match settled.await {
        Err(Failure::Node(error)) if error.is_stopped() && thorough => {
            stage::confirm_stop(reconciler).await.map(|()| error.observation())
        }
        Err(Failure::Node(error)) if error.may_pass() => Ok(error.observation()),
        result => result,
    }
}
