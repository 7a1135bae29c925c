//! From what is desired and what was observed, what to do next and whether it is done. Nothing
//! here does I/O or reads a clock.

pub mod doubt;
pub mod entries;
pub mod fitness;
pub mod goal;
pub mod idle;
pub mod intents;
pub mod listing;
pub mod outage;
pub mod pins;
pub mod reads;
pub mod reboot;
pub mod repairs;
pub mod rows;
pub mod shares;
pub mod sharing;
pub mod verdict;
pub mod weights;
