//! The files of a change request: the runbook as it is written, its saved plan, and that plan's signatures.

pub mod approvals;
mod params;
mod saved;
mod written;

pub use params::Assignment;
pub use saved::{LARGEST_PLAN, PlanFile, SavedPlan};
pub use written::{File as Keys, LARGEST_RUNBOOK, Source, What};
