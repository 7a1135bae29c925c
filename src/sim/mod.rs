//! The deterministic simulation.

mod haproxy;

use std::time::Duration;

/// The wall clock's reading when a simulation begins.
const EPOCH: Duration = Duration::from_secs(1_800_000_000);

/// A scenario's text leaves such fields out.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
