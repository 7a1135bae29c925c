//! hafleet moves traffic across a fleet of HAProxy nodes: in paced waves, verified on every
//! node, and held in place through reloads.
//!
//! The product is the command line, and [`main`] is this library's whole interface.

mod change;
mod cli;
mod decide;
mod engine;
mod events;
mod haproxy;
mod http;
mod inventory;
mod journal;
mod lab;
mod latest;
mod model;
mod node;
mod outreach;
mod plan;
mod private;
mod program;
mod runbook;
#[cfg(any(test, feature = "sim"))]
mod sim;
#[cfg(test)]
mod testing;
mod transport;
mod view;

pub use cli::main;

/// For this package's own tests and benchmarks. It is not an interface, and changes freely.
#[doc(hidden)]
pub mod unstable {
    #[cfg(feature = "sim")]
    pub use crate::sim::main as simulate;
    pub use crate::{
        change::Change,
        cli::Cli,
        engine::query_claims,
        haproxy::{config, parse, state_file},
        inventory::{Format, Inventory, Mapping, find, write},
        journal::{Key, format},
        plan::{Inputs, Plan},
        transport::KnownHosts,
        view::{
            Board,
            tui::{App, draw},
        },
    };
    pub mod lab {
        pub use crate::lab::*;
    }
    pub mod model {
        pub use crate::model::*;
    }
}
