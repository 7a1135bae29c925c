//! When a write whose end is unknown can no longer land.

use std::time::Duration;

use crate::model::{CLI_TIMEOUT, Observation, SocketDoubt};

/// The longest that commands can wait in a connection, by the worker's own clock.
pub const SOCKET_LIMIT: Duration = CLI_TIMEOUT.saturating_add(Duration::from_secs(1));

#[derive(Debug, PartialEq, Eq)]
pub enum Socket {
    RuledOut,
    /// Commands travel only on a connection that the worker has accepted, so they are ruled out if
    /// it has none but ours.
    IfAlone,
    Unknown,
}

pub fn socket(doubt: SocketDoubt, now: &Observation) -> Socket {
    match now {
        Observation::Unknown(_) => Socket::Unknown,
        Observation::Up(snapshot)
            if snapshot.worker == doubt.worker
                && snapshot.uptime <= Duration::from_millis(doubt.uptime_ms) + SOCKET_LIMIT =>
        {
            Socket::IfAlone
        }
        Observation::Up(_) | Observation::Stopped(_) => Socket::RuledOut,
    }
}
