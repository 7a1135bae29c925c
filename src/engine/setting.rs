//! What a runbook gives to every command of its steps: gates, rolls' commands and its own.

use crate::{model::Runbook, transport::quote};

#[derive(Clone, Default)]
pub struct Setting {
    pub folder: Option<String>,
    exports: String,
}

impl Setting {
    /// `folder` stands for the runbook's own, which another machine may not have.
    pub fn of(runbook: &Runbook, folder: Option<String>) -> Self {
        let export = |(name, value): (&String, &String)| {
            format!("export {}={}; ", Runbook::variable(name), quote(value))
        };
        Self {
            folder: folder.or(Some(runbook.folder.clone())),
            exports: runbook.params.iter().map(export).collect(),
        }
    }

    pub(super) fn on_a_node(&self, command: &str) -> String {
        format!("{}{command}", self.exports)
    }

    pub(super) fn here(&self, command: &str) -> String {
        let go_there = self.folder.iter().map(|folder| format!("cd {} || exit 127; ", quote(folder)));
        go_there.chain([self.on_a_node(command)]).collect()
    }
}
