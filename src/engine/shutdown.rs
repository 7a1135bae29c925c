//! Takes a whole node out and brings it back. Every phase is safe to repeat, so a resume simply
//! starts again from the top.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::Instant;

use super::{apply_stage::Visited, drain::Usage, keeper::NodeReconciler, reconcile::Freshness};
use crate::{
    change::{Outage, OutageState, RowRecord},
    decide::rows::Situation,
    haproxy::Command,
    model::{
        Admin, Frontend, Glob, HolderRole, Hook, Milestone, Observation, Options, ProxyName, RowId, Snapshot,
        StepNo, text,
    },
    node::{Failure, observation},
    view::Activity,
};

/// A service manager that restarts HAProxy does so within this time.
const STAYS_DOWN: Duration = Duration::from_secs(1);
const LOOK_EVERY: Duration = Duration::from_millis(150);

impl NodeReconciler {
    fn outage(&self) -> Option<Outage> {
        self.member(|member| member.outage.clone())
    }

    /// `None` if HAProxy is not running.
    async fn running(&self) -> Result<Option<std::sync::Arc<Snapshot>>, Failure> {
        let look = || async {
            match self.reconcile(Freshness::Fresh).await {
                Err(failure) if failure.is_stopped() => Ok(None),
                pass => Ok(Some(pass?.snapshot)),
            }
        };
        self.link.patiently(look).await
    }

    pub(super) async fn shut_down(&self, step: StepNo, options: &Options) -> Result<Visited, Failure> {
        let inventory = self.duty.cx.inventory();
        self.pause_config(step).await?;
        let running = self.running().await?;
        // Taking a node out again leaves it recorded as stopped, so that a watcher keeps trying.
        if self.outage().is_none_or(|outage| outage.state == OutageState::Returning) {
            let snapshot = self.converge(Freshness::Recent).await?.snapshot;
            self.pass(step, self.departure(&snapshot, inventory.hooks.has(Hook::LeaveRotation)).await?)
                .await?;
        }
        self.hook(Hook::LeaveRotation).await?;
        if running.is_some() {
            let measure = || async {
                let snapshot = self.converge(Freshness::Fresh).await?.snapshot;
                let clients = |frontends: &std::collections::BTreeMap<ProxyName, Frontend>,
                               count: fn(&Frontend) -> u64|
                 -> u64 {
                    frontends
                        .iter()
                        .filter(|(name, _)| !Glob::any(&inventory.shutdown.ignore_frontends, name))
                        .map(|(_, it)| count(it))
                        .sum()
                };
                let old = self.link.old_workers().await?;
                Ok(Usage {
                    worker: snapshot.worker,
                    open: clients(&snapshot.frontends, |it| it.sessions),
                    on_old_workers: old.map(|stats| {
                        stats.iter().map(|stat| clients(&stat.frontends, |it| it.sessions)).sum()
                    }),
                    total: clients(&snapshot.frontends, |it| it.total_sessions),
                    unused_for: Duration::ZERO,
                })
            };
            match self
                .wait_for_idle(
                    options.wait.unwrap_or(Options::SHUTDOWN_WAIT),
                    inventory.shutdown.quiet_for.0,
                    measure,
                )
                .await?
            {
                Some(remains) if options.cut_sessions => {
                    self.duty.note(self.node(), format!("{remains}; stopping anyway"))
                }
                Some(remains) => {
                    return Err(Failure::Incomplete(format!("left running and out of rotation: {remains}")));
                }
                None => {}
            }
            self.pass(step, Milestone::Stopping { pids: self.pids().await?, worker: None, runtime: None })
                .await?;
        }
        self.hook(Hook::Stop).await?;
        self.confirm_stop(inventory.hooks.timeout.0).await?;
        self.pass(step, Milestone::Stopped).await?;
        Ok(Visited::default())
    }

    async fn departure(&self, snapshot: &Snapshot, has_hook: bool) -> Result<Milestone, Failure> {
        let others = self.duty.cx.catalog.others(&self.duty.key).await.and_then(|others| others.all())?;
        let claimed = |id: &RowId| {
            self.member(|member| member.rows.get(id).is_some_and(RowRecord::is_live))
                || others.iter().any(|other| other.claims_row(&self.node().name, id))
        };
        let parked = snapshot.rows.iter().filter(|(id, row)| {
            row.bits.own() != Admin::Ready
                && !(row.bits.config_disabled() && row.bits.own() == Admin::Maint)
                && !claimed(id)
        });
        let serving: BTreeSet<_> =
            snapshot.rows.iter().filter(|(_, row)| row.usable()).map(|(id, _)| id.backend.clone()).collect();
        Ok(Milestone::Leaving {
            by_hook: has_hook,
            // With no hook the probes' frontends close too, or the outer balancer would never notice.
            frontends: snapshot
                .frontends
                .iter()
                .filter(|(_, it)| it.open && !has_hook)
                .map(|(name, _)| name.clone())
                .collect(),
            serving: serving.into_iter().collect(),
            parked: parked.map(|(id, row)| (id.clone(), row.bits.own())).collect(),
        })
    }

    async fn pids(&self) -> Result<Vec<u32>, Failure> {
        let mut pids = BTreeSet::from([self.link.recent().await?.worker.pid]);
        if let Some(mut master) = self.link.master().await? {
            let found = master.processes().await?;
            pids.extend(found.old_workers.into_iter().chain([found.master]));
        }
        Ok(pids.into_iter().collect())
    }

    /// A lost connection proves nothing. The machine must answer that nothing listens and that
    /// the processes are gone (one that is stopping softly no longer listens), and stay so.
    async fn confirm_stop(&self, limit: Duration) -> Result<(), Failure> {
        self.working("confirming the stop");
        self.link.rest().await;
        let pids = self.outage().and_then(|outage| Some(outage.stop?.pids)).unwrap_or_default();
        let script = format!(
            "command -v ps >/dev/null || exit 7; ps -o stat= -o comm= -p {} || true",
            text::join(&pids, ",")
        );
        let (started, mut down_since) = (Instant::now(), None);
        loop {
            let objection = match observation(&self.link.read().await) {
                Observation::Up(_) if down_since.is_some() => {
                    return Err(Failure::Incomplete(
                        "HAProxy stopped, and something started it again".into(),
                    ));
                }
                Observation::Up(_) => Some("HAProxy still answers".into()),
                Observation::Unknown(why) => Some(why),
                Observation::Stopped(_) if pids.is_empty() || down_since.is_some() => None,
                Observation::Stopped(_) => match self
                    .link
                    .transport
                    .run(&crate::transport::NodeCommand::Inspect(script.clone()), self.link.timeout)
                    .await
                    .and_then(|output| output.success())
                {
                    Ok(listed) => listed
                        .lines()
                        .any(|line| line.contains("haproxy") && !line.trim().starts_with('Z'))
                        .then(|| "its processes are still running".into()),
                    Err(error) => Some(format!("cannot run ps: {error}")),
                },
            };
            match objection {
                None if down_since.get_or_insert_with(Instant::now).elapsed() >= STAYS_DOWN => return Ok(()),
                Some(why) if started.elapsed() > limit => {
                    return Err(Failure::Incomplete(format!("the stop is not confirmed: {why}")));
                }
                Some(_) => self.link.rest().await,
                None => {}
            }
            self.duty.sleep(LOOK_EVERY * 2).await?;
        }
    }

    /// A reboot or an upgrade has started a node that the change keeps stopped.
    pub(super) async fn take_out_again(&self) -> Result<(), Failure> {
        let Some(Outage { step, .. }) = self.outage() else { return Ok(()) };
        let (options, in_other_hands) = self.duty.ledger.read(|change| {
            let rolling = change.restoring.is_some()
                || change.live_steps().any(|it| it.pending.contains(&self.node().name));
            (change.step(step).step.options.clone(), rolling && self.duty.doing == HolderRole::Rollout)
        });
        if in_other_hands || self.duty.only.is_some_and(|only| only != step) {
            return Ok(());
        }
        self.pass(step, Milestone::FoundRunning).await?;
        let taken_out = self.shut_down(step, &options).await;
        self.duty.cx.sink.view(self.node(), |view| view.activity = Activity::Watched);
        taken_out.map(drop)
    }

    pub(super) async fn bring_back(&self, step: StepNo) -> Result<Visited, Failure> {
        let Some(outage) = self.outage() else { return Ok(Visited::default()) };
        let has_hook = outage.by_hook;
        if has_hook && !self.duty.cx.inventory().hooks.has(Hook::JoinRotation) {
            return Err(Failure::Hook {
                hook: Hook::JoinRotation,
                cause: "the inventory no longer has it".into(),
            });
        }
        self.pass(step, Milestone::Starting).await?;
        if self.running().await?.is_none() {
            // A reboot may have lost whatever keeps the node out of rotation.
            self.hook(Hook::LeaveRotation).await?;
            self.hook(Hook::Start).await?;
        }
        self.working("awaiting checks");
        let started = Instant::now();
        let snapshot = loop {
            let objection = match self.running().await? {
                Some(snapshot) => match self.prepare_to_serve(&outage, &snapshot).await? {
                    Some(objection) => objection,
                    None => break snapshot,
                },
                None => "HAProxy has not started".into(),
            };
            if started.elapsed() > self.duty.check_timeout {
                return Err(Failure::Unsafe(format!("left out of rotation: {objection}")));
            }
            self.duty.sleep(LOOK_EVERY).await?;
        };
        if has_hook {
            self.hook(Hook::JoinRotation).await?;
        } else {
            self.duty.ledger.permit().await?;
            let (after, complaints) = self
                .link
                .apply(
                    &snapshot,
                    &Vec::from_iter(outage.frontends.iter().cloned().map(Command::EnableFrontend)),
                )
                .await?;
            if outage
                .frontends
                .iter()
                .any(|name| after.frontends.get(name).is_some_and(|frontend| !frontend.open))
            {
                return Err(Failure::NoEffect(complaints.join("; ")));
            }
        }
        self.pass(step, Milestone::InRotation).await?;
        Ok(Visited::default())
    }

    /// Applies the holds of other changes and the states that the stop lost. Returns why the
    /// node must not serve yet.
    async fn prepare_to_serve(
        &self,
        outage: &Outage,
        snapshot: &Snapshot,
    ) -> Result<Option<String>, Failure> {
        let open = outage
            .frontends
            .iter()
            .filter(|name| snapshot.frontends.get(*name).is_some_and(|frontend| frontend.open));
        let mut commands: Vec<_> = open.cloned().map(Command::DisableFrontend).collect();
        for other in self.duty.cx.catalog.others(&self.duty.key).await.and_then(|others| others.all())? {
            let Some(member) = other.members.get(&self.node().name) else { continue };
            let holds = |_: &RowId, entry: &RowRecord| {
                entry.admin.want != Admin::Ready && entry.admin.want == entry.strictest()
            };
            commands.extend(
                Situation {
                    entries: &member.rows,
                    snapshot,
                    drives: &holds,
                    new_worker: false,
                    has_pins: false,
                    seen_down: &BTreeSet::new(),
                }
                .moves()
                .commands,
            );
        }
        let was_stopped = outage.stop.is_some();
        let lost = outage
            .runtime
            .iter()
            .filter_map(|(id, state)| Some((id, state.settings.admin.as_ref()?)))
            .filter(|_| was_stopped)
            .filter(|(id, state)| snapshot.rows.get(*id).is_some_and(|row| row.bits.own() < **state));
        commands.extend(lost.map(|(id, state)| Command::SetState(id.clone(), *state)));
        if !commands.is_empty() {
            self.duty.ledger.permit().await?;
            self.link.apply(snapshot, &commands).await?;
            return Ok(Some("its holds are not in place".into()));
        }
        let in_service = || {
            snapshot
                .rows
                .iter()
                .filter(|(_, row)| row.bits.effective() == Admin::Ready && !row.bits.unresolved())
        };
        // A server that has not been checked yet reads as up.
        if let Some((id, _)) = in_service()
            .find(|(_, row)| row.usable() && row.check.is_some_and(|check| check.last_passed.is_none()))
        {
            return Ok(Some(format!("{id} has not been checked yet")));
        }
        let mut dead: BTreeSet<_> = in_service()
            .map(|(id, _)| &id.backend)
            .filter(|backend| outage.serving.contains(backend))
            .collect();
        for (id, _) in in_service().filter(|(_, row)| row.usable() && row.looks_passed()) {
            dead.remove(&id.backend);
        }
        Ok((!dead.is_empty()).then(|| format!("no server passes its check in {}", text::some_of(dead, 4))))
    }
}
