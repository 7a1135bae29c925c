//! Listens for reloads on a node's master socket.

use std::{convert::Infallible, time::Duration};

use tokio::time::Instant;

use super::NodeReconciler;
use crate::model::{Event, Processes, Snapshot};

/// How long a reload may take before we stop hurrying.
pub const LONGEST_RELOAD: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
pub enum MasterSignal {
    #[default]
    Unasked,

    /// It has not answered so far, as a master does not while it reloads.
    Silent,
    Reloading(Instant),
    Running(Instant, Processes),
}

impl MasterSignal {
    pub fn shows_only(&self, worker: u32) -> bool {
        matches!(self, Self::Running(_, seen) if seen.old_workers.is_empty() && seen.workers == [worker])
    }
}

impl NodeReconciler {
    /// How long a reload has been under way, if one is. The master's word is only a hint: the
    /// reload may fail, and the new worker does not exist yet when the master hangs up.
    pub fn reloading_for(&self) -> Option<Duration> {
        let known = self.remote.worker.last().map(|snapshot| snapshot.worker.pid);
        let (since, limit) = match self.master.get() {
            MasterSignal::Reloading(since) => (since, LONGEST_RELOAD),
            MasterSignal::Running(since, found) if known.is_some_and(|pid| !found.workers.contains(&pid)) => {
                (since, Duration::from_secs(2))
            }
            _ => return None,
        };
        Some(since.elapsed()).filter(|elapsed| *elapsed < limit)
    }

    /// The same for a verdict on what has been `seen`, which a reload that began before we listened
    /// could make false too. Where no master vouches for the worker, `ps` has to. `None` if that was cut off.
    pub async fn is_reloading(&self, seen: &Snapshot) -> Option<bool> {
        match self.master.get() {
            MasterSignal::Unasked if self.node().master_socket.is_some() => Some(true),
            _ if self.reloading_for().is_some() => Some(true),
            MasterSignal::Running(_, found) if found.workers.contains(&seen.worker.pid) => Some(false),
            _ => self.remote.is_changing_workers(seen).await,
        }
    }

    pub async fn listen_for_reloads(&self) -> Infallible {
        let mut before: Option<Processes> = None;
        let (mut lost, mut said) = (Instant::now(), false);
        // An earlier listener may have ended just before the master hung up.
        if matches!(self.master.get(), MasterSignal::Running(..)) {
            self.master.set(MasterSignal::Unasked);
        }
        loop {
            match self.remote.ask_master().await {
                Ok(None) => return std::future::pending().await,
                Ok(Some((now, hangs_up))) => {
                    if before.is_some_and(|before| now.has_failed_since(&before)) {
                        self.session.ledger.record(Event::ReloadFailed { node: self.name().clone() });
                    }
                    before = Some(now.clone());
                    self.master.set(MasterSignal::Running(Instant::now(), now));
                    hangs_up.await;
                    lost = Instant::now();
                    self.master.set(MasterSignal::Reloading(lost));
                }
                Err(error) if before.is_none() => {
                    if matches!(self.master.get(), MasterSignal::Unasked) {
                        self.master.set(MasterSignal::Silent);
                    }
                    if self.remote.worker.last().is_some() && !std::mem::replace(&mut said, true) {
                        self.session.note(
                            self.name(),
                            format!(
                                "the master socket does not answer, so reloads are found by polling: {error}"
                            ),
                        );
                    }
                }
                Err(_) => {}
            }
            tokio::time::sleep(
                (lost.elapsed() / 2).clamp(Duration::from_millis(25), Duration::from_secs(10)),
            )
            .await;
        }
    }
}
