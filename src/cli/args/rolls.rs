//! The arguments of `roll` and `roll-nodes`.

use clap::{Arg, Args};

use super::{Rows, StepArgs};
use crate::model::{Identity, Period, WaveSizes};

#[derive(Args)]
pub struct RollCommand {
    /// The command, for sh. It is told its machine or node in environment variables
    #[arg(long = "run", value_name = "CMD", value_parser = command)]
    pub command: String,
    /// When the command or a gate fails, and on restore: run this for all that the roll has reached, last first
    #[arg(long, value_name = "CMD", value_parser = command)]
    pub undo_run: Option<String>,
    /// How long each may take
    #[arg(long, default_value = "30m", value_name = "TIME")]
    pub run_timeout: Period,
}

#[derive(Args)]
pub struct RollArgs {
    #[command(flatten)]
    pub command: RollCommand,
    /// Machines a batch: a count, a share, or a list whose last entry repeats
    #[arg(long, default_value = "1", value_name = "SIZES")]
    pub batch: WaveSizes,
    /// What makes rows one machine: name or address
    #[arg(long, default_value = "name", value_name = "WHAT")]
    pub by: Identity,
    /// DRAIN first, and wait at most this long for the machine to be idle; 0 goes straight to MAINT
    #[arg(long, default_value = "30s", value_name = "TIME")]
    pub drain: Period,
    #[command(flatten)]
    pub rows: Rows,
}

#[derive(Args)]
pub struct RollNodesArgs {
    #[command(flatten)]
    pub command: RollCommand,
    /// A command that must exit 0 on every node before the first wave
    #[arg(long, value_name = "CMD", value_parser = command)]
    pub check: Option<String>,
    /// The command reboots the node: wait for a new boot
    #[arg(long)]
    pub reboot: bool,
    /// The nodes go on serving, as for a hitless reload
    #[arg(long, conflicts_with_all = ["reboot", "wait", "cut_sessions"])]
    pub in_rotation: bool,
    /// How long each node may take to become idle [default: 10m]
    #[arg(long, value_name = "TIME")]
    pub wait: Option<Period>,
    #[command(flatten)]
    pub step: StepArgs,
}

/// An unset variable in a pipeline gives an empty one, which would succeed everywhere.
fn command(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() { Err("the command is empty") } else { Ok(text.into()) }
}

pub(super) fn own_defaults(arg: Arg) -> Arg {
    match arg.get_id().as_str() {
        "watch" | "length" => arg.hide(true),
        "change" => arg.help("The roll's change. The same command line resumes an unfinished one [default: a new one]"),
        "on_gate_failure" => arg.help("`back` takes the batch out again: at once for errors, and else after --gate-timeout. `hold` leaves it in service [default: back]"),
        _ => arg,
    }
}

pub(super) fn defaults_of_machines(arg: Arg) -> Arg {
    match arg.get_id().as_str() {
        "wave" => {
            arg.help("Nodes a wave, within a batch: a count, a share of the zone, or a list [default: 100%]")
        }
        "interval" => arg.help("The pause between batches [default: 0s]"),
        "parallel_zones" => arg.hide(true),
        _ => arg,
    }
}
