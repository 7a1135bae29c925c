//! One node as the engine sees it: its current worker, its master socket and its state file.

mod connection;
mod failure;
mod fleet;
mod master;
mod pins;

pub use connection::{WorkerConnection, observation};
pub use failure::Failure;
pub use fleet::Fleet;
