//! The arguments of `map` and `acl`.

use clap::Subcommand;

use super::{Select, StepArgs};
use crate::model::{EntryAsk, Invalid, TableKind};

#[derive(Subcommand)]
pub enum MapCommand {
    /// Give a key a value, and hold it there
    Set {
        /// The file's path or base name
        map: String,
        key: String,
        value: String,
        #[command(flatten)]
        step: StepArgs,
    },
    /// Take a key out, and hold it out
    Del {
        /// The file's path or base name
        map: String,
        key: String,
        #[command(flatten)]
        step: StepArgs,
    },
    /// Show the entries, grouped by the nodes that agree, and where the file differs
    Show {
        /// The file's path or base name
        map: String,
        #[command(flatten)]
        select: Select,
    },
}

#[derive(Subcommand)]
pub enum AclCommand {
    /// Add a value, and hold it there
    Add {
        /// The file's path or base name
        acl: String,
        value: String,
        #[command(flatten)]
        step: StepArgs,
    },
    /// Take a value out, and hold it out
    Del {
        /// The file's path or base name
        acl: String,
        value: String,
        #[command(flatten)]
        step: StepArgs,
    },
    /// Show the values, grouped by the nodes that agree, and where the file differs
    Show {
        /// The file's path or base name
        acl: String,
        #[command(flatten)]
        select: Select,
    },
}

/// Either of them.
pub enum TableCommand {
    Step(Result<EntryAsk, Invalid>, Box<StepArgs>),
    Show(TableKind, String, Select),
}

impl From<MapCommand> for TableCommand {
    fn from(command: MapCommand) -> Self {
        let ask = |map, key, value| EntryAsk::new(TableKind::Map, map, key, value);
        match command {
            MapCommand::Set { map, key, value, step } => Self::Step(ask(map, key, Some(value)), step.into()),
            MapCommand::Del { map, key, step } => Self::Step(ask(map, key, None), step.into()),
            MapCommand::Show { map, select } => Self::Show(TableKind::Map, map, select),
        }
    }
}

impl From<AclCommand> for TableCommand {
    fn from(command: AclCommand) -> Self {
        let ask = |acl, key, value| EntryAsk::new(TableKind::Acl, acl, key, value);
        match command {
            AclCommand::Add { acl, value, step } => {
                Self::Step(ask(acl, value, Some(String::new())), step.into())
            }
            AclCommand::Del { acl, value, step } => Self::Step(ask(acl, value, None), step.into()),
            AclCommand::Show { acl, select } => Self::Show(TableKind::Acl, acl, select),
        }
    }
}
