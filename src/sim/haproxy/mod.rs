//! A model of HAProxy. It has no clock and no I/O: callers pass the time and carry the bytes.
//! `differential` holds it to the real program.

mod checks;
mod config;
mod daemon;
#[cfg(test)]
mod differential;
mod origin;
mod request;
mod server;
mod show;
mod state_file;
mod tables;
mod traffic;
mod worker;

pub use config::{Backend, Balance, Bind, Config, ServerLine, Timing, Version};
pub use daemon::Daemon;
pub use origin::{AgentSays, Origin, Origins};
pub use request::{Request, RowWrite};
pub use server::{RowState, Server};
pub use tables::{Lines, TABLE_FILES, Table, TableRequest, lines_of};
pub use worker::{Surroundings, Worker};
