//! The arguments of the commands for an incident.

use clap::Args;

use super::{Addresses, Holding, Joining, Select};
use crate::model::{Guard, Period};

#[derive(Args)]
pub struct EvacuateArgs {
    /// SERVER, BACKEND/SERVER or @group: whole names or globs, never substrings
    #[arg(value_name = "PATTERN", required_unless_present = "at")]
    pub patterns: Vec<String>,
    #[command(flatten)]
    pub addresses: Addresses,
    #[command(flatten)]
    pub joining: Joining,
    /// Flag the change as overdue after this long; nothing is undone
    #[arg(long, value_name = "TIME")]
    pub expires: Option<Period>,
    /// empty-backend, the only guard that it has
    #[arg(long, value_name = "GUARD", value_delimiter = ',')]
    pub allow: Vec<Guard>,
    /// Print the plan and write nothing, here or on the nodes
    #[arg(long)]
    pub dry_run: bool,
    /// Go on holding afterwards
    #[arg(long)]
    pub watch: bool,
    #[command(flatten)]
    pub select: Select,
    #[command(flatten)]
    pub holding: Holding,
}
