//! Listens for reloads on a node's master socket.

use std::{sync::Arc, time::Duration};

use tokio::{sync::watch, time::Instant};

use super::session::Duty;
use crate::{
    haproxy::Processes,
    model::{Event, Worker},
    node::{Failure, WorkerConnection},
};

/// How long a reload may take before we stop hurrying.
const LONGEST_RELOAD: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
pub enum Signal {
    #[default]
    Silent,
    Reloading(Instant),
    Running(Instant, Processes),
}

impl Signal {
    /// How soon to look again if a reload is under way. The master's word is only a hint: the
    /// reload may fail, and the new worker does not exist yet when the master hangs up.
    pub fn hurry(&self, known: Option<Worker>) -> Option<Duration> {
        let (since, limit) = match self {
            Self::Reloading(since) => (since, LONGEST_RELOAD),
            Self::Running(since, found)
                if known.is_some_and(|worker| !found.workers.contains(&worker.pid)) =>
            {
                (since, Duration::from_secs(2))
            }
            _ => return None,
        };
        (since.elapsed() < limit).then(|| since.elapsed() / 16)
    }
}

pub async fn listen(link: Arc<WorkerConnection>, duty: Arc<Duty>, signal: watch::Sender<Signal>) {
    let mut before: Option<Processes> = None;
    let (mut lost, mut said) = (Instant::now(), false);
    loop {
        let connect = async {
            let Some(mut master) = link.master().await? else { return Ok(None) };
            Ok::<_, Failure>(Some((master.processes().await?, master)))
        };
        match connect.await {
            Ok(None) => return,
            Ok(Some((now, mut master))) => {
                if before.is_some_and(|before| {
                    before.master == now.master && before.reloads < now.reloads && now.failed
                }) {
                    duty.ledger.record(Event::ReloadFailed { node: link.node.name.clone() });
                }
                before = Some(now.clone());
                signal.send_replace(Signal::Running(Instant::now(), now));
                master.closed().await;
                lost = Instant::now();
                signal.send_replace(Signal::Reloading(lost));
            }
            Err(failure)
                if before.is_none() && link.last().is_some() && !std::mem::replace(&mut said, true) =>
            {
                duty.note(
                    &link.node,
                    format!("the master socket does not answer, so reloads are found by polling: {failure}"),
                );
            }
            Err(_) => {}
        }
        tokio::time::sleep((lost.elapsed() / 2).clamp(Duration::from_millis(25), Duration::from_secs(10)))
            .await;
    }
}
