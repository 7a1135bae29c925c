//! The deterministic simulation: the shipped engine against a simulated fleet, store and clock,
//! all driven by one seed.
//!
//! `generate` makes a `scenario`, and `play` acts it out on one thread with tokio's clock paused.
//! Each hafleet `process` reaches the `fleet` and the `store` through the engine's own traits.
//! Whatever happens there goes into the `trace`, which is all that the `judge` believes.
//!
//! Nothing here may iterate over a `HashMap`, or use an unbiased `select!` or a `watch` channel:
//! they draw on randomness that the seed does not control.

#[cfg(feature = "sim")]
mod campaign;
mod command;
mod fault;
mod fleet;
mod generate;
mod haproxy;
mod inject;
mod inventory;
#[cfg(test)]
mod jobs;
mod judge;
mod play;
mod played;
mod pool;
mod process;
mod scale;
mod scenario;
mod shrink;
mod state;
mod store;
#[cfg(test)]
mod tests;
mod trace;

use std::time::Duration;

#[cfg(feature = "sim")]
pub use campaign::main;

/// The wall clock's reading when a simulation begins.
const EPOCH: Duration = Duration::from_secs(1_800_000_000);

/// A scenario's text leaves such fields out.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
