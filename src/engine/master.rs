//! A node's master socket: listening for reloads, and counting old workers' sessions.

use std::{sync::Arc, time::Duration};

use tokio::{sync::watch, time::Instant};

use super::{
    failure::Failure,
    link::{Link, diagnose},
    tenure::Duty,
};
use crate::{
    haproxy::{Master, Processes, parse::Stat},
    model::{Event, Worker},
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

impl Link {
    /// `None` if the node has no master socket.
    pub async fn master(&self) -> Result<Option<Master>, Failure> {
        let Some(socket) = &self.node.master_socket else { return Ok(None) };
        let (pipe, route) = self.reach.open(socket).await?;
        let master = Master::open(pipe.reader, pipe.writer, self.timeout)
            .await
            .map_err(|error| diagnose(socket, error))?;
        self.reach.answered(socket, route);
        Ok(Some(master))
    }

    /// `None` if they cannot be counted.
    pub async fn old_workers(&self) -> Result<Option<Vec<Stat>>, Failure> {
        let count = || async {
            match self.master().await? {
                Some(mut master) => {
                    Ok(Some(master.old_workers(self.last().map(|snapshot| snapshot.worker.pid)).await?))
                }
                None => Ok(None),
            }
        };
        self.patiently(count).await
    }
}

pub async fn listen(link: Arc<Link>, duty: Arc<Duty>, signal: watch::Sender<Signal>) {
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
