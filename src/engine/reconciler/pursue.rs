//! Carries out a goal's actions, and takes the looks that it asks for.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::Instant;

use super::{Freshness, NodeReconciler};
use crate::{
    decide::goal::{Action, Awaited, Blocked, Facts, Goal, Probe, Seen},
    engine::{Failure, pauses},
    model::{Command, Event, Hook, Milestone, RowId, StepNo},
    node::{observation, retry},
};

const LOOK_EVERY: Duration = Duration::from_millis(150);
const SAY_EVERY: Duration = Duration::from_secs(5);

impl NodeReconciler {
    /// Goes on until the goal is reached. Its milestones are recorded under `step`.
    pub async fn pursue<G: Goal>(&self, step: StepNo, mut goal: G) -> Result<(), Failure> {
        let freshness = if G::ONLY_ABOUT_ITS_ROWS { Freshness::Touched } else { Freshness::Fresh };
        let (began, mut seen, mut said) = (Instant::now(), Seen::default(), None);
        let mut ask = |seen: &Seen| {
            let inventory = self.session.cx.inventory();
            self.member(|member| {
                goal.next(&Facts { member, hooks: &inventory.hooks, seen, now: began.elapsed() })
            })
        };
        loop {
            let next = match ask(&seen) {
                Err(Blocked::Needs(Probe::OtherChangesExclusively)) => {
                    let decide = async {
                        seen.others = Some(self.session.others().await?);
                        let next = ask(&seen);
                        if let Ok(Action::Record(milestone)) = &next {
                            self.record(step, milestone.clone());
                        }
                        Ok::<_, Failure>(next)
                    };
                    self.session.ledger.exclusively(decide).await?
                }
                Ok(Action::Record(milestone)) => {
                    self.record(step, milestone.clone());
                    Ok(Action::Record(milestone))
                }
                next => next,
            };
            match next {
                Err(Blocked::Failed(obstacle)) => return Err(obstacle.into()),
                Err(Blocked::Needs(probe)) => {
                    self.probe(probe, freshness, &mut seen).await?;
                    continue;
                }
                Ok(Action::Done) => return Ok(()),
                Ok(Action::Record(_)) => self.session.ledger.check().await?,
                Ok(Action::Run(Hook::PauseConfig)) => {
                    Box::pin(self.await_others_resumes()).await?;
                    self.run_hook(Hook::PauseConfig).await?;
                }
                Ok(Action::Run(hook @ (Hook::LeaveRotation | Hook::JoinRotation))) => {
                    Box::pin(self.run_hook_and_its_reload(hook)).await?
                }
                Ok(Action::Run(hook)) => self.run_hook(hook).await?,
                Ok(Action::CutSessions(rows)) => self.cut_sessions(rows).await?,
                Ok(Action::CheckAfresh) => Box::pin(self.check_afresh()).await?,
                Ok(Action::RuleOutDoubt) => self.await_earlier(|_| true).await?,
                Ok(Action::Note(remark)) => self.session.note(self.name(), remark),
                Ok(Action::Wait(awaited)) => self.wait(&awaited, began, &mut said).await?,
            }
            seen = Seen::default();
        }
    }

    pub fn record(&self, step: StepNo, milestone: Milestone) {
        self.session.ledger.record(Event::Milestone { step, node: self.name().clone(), milestone });
        self.publish();
    }

    async fn probe(&self, probe: Probe, freshness: Freshness, seen: &mut Seen) -> Result<(), Failure> {
        let remote = &self.remote;
        match probe {
            Probe::Worker => seen.worker = Some(self.observe_as(freshness).await?),
            Probe::WorkerInPassing => {
                seen.worker = Some(observation(&self.unless_halted(remote.worker.read()).await?));
                remote.worker.rest().await;
            }
            Probe::OldWorkers => seen.old_workers = Some(self.unless_halted(self.old_workers()).await?),
            Probe::Processes => {
                let listed =
                    self.unless_halted(retry::briefly(remote.timeout, || remote.processes())).await?;
                seen.processes = Some(listed.map_err(|error| error.to_string()));
            }
            Probe::Master => {
                seen.master = Some(
                    self.unless_halted(remote.ask_master()).await?.ok().flatten().map(|(found, _)| found),
                )
            }
            Probe::Config => {
                let read = async { remote.config(remote.worker.last()?.worker).await.ok()? };
                seen.config = Some(self.unless_halted(read).await?)
            }
            Probe::OtherChanges | Probe::OtherChangesExclusively => {
                seen.others = Some(self.session.others().await?)
            }
            Probe::ConfigIsPaused => {
                seen.config_is_paused = Some(pauses::is_paused(&self.output_of(Hook::ConfigIsPaused).await?)?)
            }
        }
        Ok(())
    }

    /// What is left shows in the wait that follows.
    async fn cut_sessions(&self, rows: BTreeSet<RowId>) -> Result<(), Failure> {
        let rows = Vec::from_iter(rows);
        let commands = Vec::from_iter(rows.iter().cloned().map(Command::CutSessions));
        let cut = async || {
            let snapshot = self.converge(Freshness::Recent).await?.snapshot;
            let arrived = self.send(&mut *self.state.lock().await, &snapshot, &commands).await?.arrived;
            self.remote.cut_old_sessions(&self.session.ledger.permit().await?, &rows).await?;
            Ok::<_, Failure>(arrived)
        };
        for _ in 0..2 {
            match cut().await {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(Failure::Node(error)) if error.may_pass() => self.sleep(LOOK_EVERY).await?,
                Err(failure) => return Err(failure),
            }
        }
        cut().await.map(drop)
    }

    /// `said` is when the operator was last told of open sessions, and of how many.
    async fn wait(
        &self,
        awaited: &Awaited,
        began: Instant,
        said: &mut Option<(Instant, u64)>,
    ) -> Result<(), Failure> {
        self.working(awaited);
        if let Awaited::Idleness(sessions) = awaited
            && sessions.open() > 0
            && said.is_none_or(|(at, shown)| shown != sessions.open() && at.elapsed() > SAY_EVERY)
        {
            *said = Some((Instant::now(), sessions.open()));
            self.session.cx.sink.progress(Some(self.name()), format!("waiting: {sessions}"));
        }
        let pause = match awaited {
            Awaited::Idleness(_) | Awaited::Sight => {
                self.session.cx.poll.max(began.elapsed() / 20).min(Duration::from_secs(1))
            }
            Awaited::Stop => LOOK_EVERY * 2,
            Awaited::Checks => LOOK_EVERY,
        };
        self.sleep(pause).await
    }
}
