//! The arguments of `plan`, `approve` and `apply`.

use std::path::PathBuf;

use clap::Args;

use super::Holding;
use crate::{
    model::{ChangeId, Guard},
    runbook::Assignment,
};

#[derive(Args)]
pub struct Request {
    /// The change that the runbook is for [default: a new one]
    #[arg(long, value_name = "ID")]
    pub change: Option<ChangeId>,
    /// The value of one of the runbook's parameters
    #[arg(long, value_name = "NAME=VALUE")]
    pub set: Vec<Assignment>,
    /// Recorded with each step that has no --reason of its own
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<String>,
}

#[derive(Args)]
pub struct PlanArgs {
    /// The runbook
    pub file: PathBuf,
    #[command(flatten)]
    pub request: Request,
    /// Save the plan, for `approve` and `apply`
    #[arg(long, value_name = "PLAN")]
    pub out: Option<PathBuf>,
    /// Print it as Markdown, for the ticket
    #[arg(long, conflicts_with = "json")]
    pub markdown: bool,
}

#[derive(Args)]
pub struct Folder {
    /// The runbook's folder, if this machine has it somewhere else
    #[arg(long = "folder", value_name = "DIR")]
    pub path: Option<PathBuf>,
}

#[derive(Args)]
pub struct ApplyArgs {
    /// A saved plan, or a runbook
    pub file: PathBuf,
    #[command(flatten)]
    pub request: Request,
    #[command(flatten)]
    pub folder: Folder,
    /// `unapproved` goes on without approvals. Other guards are overridden in their steps
    #[arg(long, value_name = "GUARD", value_delimiter = ',')]
    pub allow: Vec<Guard>,
    /// Check everything, print the plan, and write nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Go on holding when the runbook ends or stops
    #[arg(long, help_heading = "Holding")]
    pub watch: bool,
    #[command(flatten)]
    pub holding: Holding,
}
