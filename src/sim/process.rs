//! One run of hafleet, and the world as it finds it.
//!
//! A crash drops the run's future, and from that instant nothing that its tasks still do reaches
//! a node or the store.

use std::{io, path::Path, sync::Arc, time::Duration};

use async_trait::async_trait;
use jiff::{SignedDuration, Timestamp};
use tokio_util::sync::CancellationToken;

use super::{
    EPOCH,
    command::{Command, RUNBOOK, flag},
    fleet::SimNetwork,
    pool::SimPoolSocket,
    state::Sim,
    store::SimStore,
    trace::{Happening, Pid},
};
use crate::{
    cli::{self, StorePlace, World},
    engine::Asked,
    inventory::Inventory,
    journal::{Store, StoreError},
    model::{Clock, FleetName},
    transport::{Network, Operator, pool::PoolSocket},
};

pub struct Process {
    pub pid: Pid,
    pub desk: usize,
    pub interrupt: CancellationToken,
    pub terminate: CancellationToken,
    pub dead: CancellationToken,
}

impl Process {
    /// Never resolves in a dead process.
    pub async fn alive(&self) {
        if self.dead.is_cancelled() {
            std::future::pending::<()>().await;
        }
    }
}

/// Runs a command at a desk. With no exit code, it crashed.
pub async fn run(sim: &Sim, desk: usize, command: &Command) -> (Pid, Option<u8>) {
    let pid = {
        let mut state = sim.lock();
        let pid = state.judge.next_pid();
        state.desks[desk].runbook = command.runbook();
        state.advance_all();
        state.note(Happening::Began(pid, command.clone()));
        pid
    };
    (
        pid,
        run_line(
            sim,
            desk,
            pid,
            &command.line(),
            flag!(command, Ponders).map_or(Duration::ZERO, |pause| pause.0),
        )
        .await,
    )
}

pub async fn run_line(sim: &Sim, desk: usize, pid: Pid, line: &str, ponders: Duration) -> Option<u8> {
    let process = Arc::new(Process {
        pid,
        desk,
        interrupt: Default::default(),
        terminate: Default::default(),
        dead: Default::default(),
    });
    sim.lock().desks[desk].process = Some(process.clone());
    let line = format!("-i /sim/sim.toml --state-dir /sim {line}");
    let arguments: Vec<_> = line.split_whitespace().map(String::from).collect();
    let world = Arc::new(SimWorld { sim: sim.clone(), process: process.clone(), ponders });
    let ended = tokio::select! {
        biased;
        () = process.dead.cancelled() => None,
        ended = Box::pin(cli::run_in(world, &arguments, process.interrupt.clone(), process.terminate.clone())) => Some(ended),
    };
    process.dead.cancel();
    let (exit, printed) = ended.unzip();
    let mut state = sim.lock();
    let now = state.now;
    state.desks[desk].process = None;
    state.journals.process_ended(process.pid, now);
    state.advance_all();
    state.note(Happening::Ended { run: process.pid, exit, printed: printed.unwrap_or_default() });
    exit
}

struct SimWorld {
    sim: Sim,
    process: Arc<Process>,
    ponders: Duration,
}

impl World for SimWorld {
    fn clock(&self) -> Clock {
        let (sim, desk) = (self.sim.clone(), self.process.desk);
        Clock::new(move || {
            let state = sim.lock();
            Timestamp::UNIX_EPOCH
                + (EPOCH + state.now)
                + SignedDuration::from_secs(state.desks[desk].clock_skew)
        })
    }

    fn network(&self, _: &Inventory, timeout: Duration, _: Arc<dyn Operator>) -> Arc<dyn Network> {
        Arc::new(SimNetwork { sim: self.sim.clone(), process: self.process.clone(), timeout })
    }

    fn pool_socket(&self, _: &Path, _: &FleetName) -> Arc<dyn PoolSocket> {
        Arc::new(SimPoolSocket(self.sim.clone()))
    }

    fn store(&self, _: StorePlace) -> Result<Arc<dyn Store>, StoreError> {
        Ok(Arc::new(SimStore { sim: self.sim.clone(), process: self.process.clone() }))
    }

    fn read(&self, path: &Path, _: u64) -> io::Result<String> {
        let state = self.sim.lock();
        Ok(if path == Path::new(RUNBOOK) {
            state.desks[self.process.desk].runbook.clone()
        } else {
            state.inventory()
        })
    }

    fn operator(&self) -> String {
        format!("operator@{}", self.host())
    }

    fn host(&self) -> String {
        format!("desk{}", self.process.desk)
    }

    fn pid(&self) -> u32 {
        self.process.pid.0
    }
}

#[async_trait]
impl Asked for SimWorld {
    async fn answer(&self, question: String, answers: &[&str]) -> Option<String> {
        tokio::time::sleep(self.ponders).await;
        // Asked what has become of a command, the operator goes and looks.
        while question.contains("`done`") && !self.sim.lock().fleet.deploys.is_empty() {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        Some(answers[0].into())
    }
}
