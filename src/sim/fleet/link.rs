//! The network between operators and one node, and one connection over it.

use std::{sync::Mutex, time::Duration};

use tokio_util::sync::CancellationToken;

use crate::{
    latest,
    sim::{fault::Snag, scenario::NodeId, state::Sim},
};

#[derive(Default)]
pub struct Link {
    round_trip: Duration,
    /// A longer round trip, and when it ends.
    pub slow: (Duration, Duration),
    /// Connections made by the first time are stalled until the second.
    pub frozen: (Duration, Duration),
    pub down_until: Duration,
    pub snag: Option<Snag>,
    connections: CancellationToken,
}

impl Link {
    pub fn new(round_trip: Duration) -> Self {
        Self { round_trip, ..Self::default() }
    }

    pub fn cut(&mut self, until: Duration) {
        std::mem::take(&mut self.connections).cancel();
        self.down_until = self.down_until.max(until);
    }
}

pub struct Wire {
    pub sim: Sim,
    pub node: NodeId,
    pub broken: CancellationToken,
    made: Duration,
    stalled_until: Mutex<Duration>,
}

impl Wire {
    pub fn new(sim: &Sim, node: NodeId) -> Self {
        let broken = sim.lock().fleet.machines[&node].link.connections.child_token();
        Self { sim: sim.clone(), node, broken, made: sim.now(), stalled_until: Mutex::default() }
    }

    pub fn stall(&self, length: Duration) {
        *latest::lock(&self.stalled_until) = self.sim.now() + length;
    }

    /// Resolves when what was `sent` then arrives at the other end, which on a broken wire is never.
    pub async fn carry(&self, sent: Duration) {
        let mut arrives = {
            let mut state = self.sim.lock();
            let link = &state.fleet.machines[&self.node].link;
            let round_trip = if sent < link.slow.1 { link.slow.0 } else { link.round_trip };
            let half = round_trip.as_millis() as u64 / 2;
            sent + Duration::from_millis(half + state.random.u64(..=1 + half / 4))
        };
        loop {
            self.sim.sleep_until(arrives).await;
            let (since, until) = self.sim.lock().fleet.machines[&self.node].link.frozen;
            let frozen = if self.made <= since { until } else { Duration::ZERO };
            arrives = frozen.max(*latest::lock(&self.stalled_until));
            if arrives <= self.sim.now() {
                break;
            }
        }
        if self.broken.is_cancelled() {
            std::future::pending::<()>().await;
        }
    }

    pub async fn cross(&self) {
        self.carry(self.sim.now()).await;
    }
}
