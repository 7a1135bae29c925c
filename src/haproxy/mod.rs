//! HAProxy's runtime protocol and state-file format, over any byte stream.

mod client;

pub mod config;
mod frame;
mod master;
pub mod narrow;
pub mod parse;
mod reread;
mod stat;

pub mod state_file;
pub mod table_file;
pub mod tables;
mod through_master;

pub use client::{Client, Exchange};

pub use frame::{Reader, Writer, prompt_length};
pub use master::Master;

#[derive(Debug, thiserror::Error)]
pub enum ProtocolError {
    #[error("{0}")]
    Io(#[from] std::io::Error),
    #[error("the connection closed before HAProxy had answered")]
    Closed,
    #[error("timed out: no answer from the socket in {0}")]
    Silent(crate::model::Period),
    #[error("the reply is larger than the limit of 64 MB")]
    TooLarge,
    #[error("socket = \"master\" needs HAProxy 2.6 or later, and this is {0}; give it an admin socket")]
    MasterTooOld(String),
    #[error("cannot understand the reply to `{command}`: {why}")]
    Garbled { command: &'static str, why: String },
}
