//! Keeps a change's pins in a node's state file.
//!
//! The file is edited here and swapped in on the node only if it has not changed meanwhile, so
//! two changes cannot lose each other's lines.

use std::collections::BTreeSet;

use super::{Failure, WorkerConnection};
use crate::{
    haproxy::state_file::{self, Pin},
    model::{ChangeId, Holder, RowId},
    transport::{NodeCommand, RunTag},
};

/// The file as last seen.
#[derive(Clone)]
pub struct StateFile {
    checksum: String,
    pub text: String,
}

impl WorkerConnection {
    fn pin_failure(&self, cause: impl ToString) -> Failure {
        Failure::Pins { file: self.node.state_file.clone().unwrap_or_default(), cause: cause.to_string() }
    }

    async fn on_state_file(&self, command: NodeCommand) -> Result<StateFile, Failure> {
        let output = self.transport.run(&command, self.timeout * 6).await?;
        if matches!(command, NodeCommand::ReadFile { .. })
            && output.failure.as_ref().is_some_and(|exit| exit.stderr.contains("No such file"))
        {
            return Ok(StateFile { checksum: String::new(), text: String::new() });
        }
        let printed = output.success().map_err(|error| self.pin_failure(error))?;
        match printed.strip_suffix('.').and_then(|whole| whole.split_once('\n')) {
            Some((checksum, text)) if !text.contains('\u{fffd}') => {
                Ok(StateFile { checksum: checksum.into(), text: text.into() })
            }
            _ => Err(self.pin_failure("it is not a text file")),
        }
    }

    /// Read only. A missing file is an empty one, as it is to HAProxy.
    pub async fn read_state_file(&self) -> Result<StateFile, Failure> {
        let file = self
            .on_state_file(NodeCommand::ReadFile { path: self.node.state_file.clone().unwrap_or_default() })
            .await?;
        state_file::rewrite(&file.text, &ChangeId::adhoc(), &[], &BTreeSet::new())
            .map_err(|error| self.pin_failure(error))?;
        *self.state_file.lock().await = Some(file.clone());
        Ok(file)
    }

    /// Makes `pins` the change's pins. Returns whether the file had to be changed.
    pub async fn pin(
        &self,
        holder: &Holder,
        change: &ChangeId,
        pins: &[Pin],
        freed: &BTreeSet<RowId>,
    ) -> Result<bool, Failure> {
        let mut cached = self.state_file.lock().await;
        let mut file = cached.take().unwrap_or(StateFile { checksum: String::new(), text: String::new() });
        for _ in 0..8 {
            let text = state_file::rewrite(&file.text, change, pins, freed)
                .map_err(|error| self.pin_failure(error))?;
            let (path, by) =
                (self.node.state_file.clone().unwrap_or_default(), RunTag::new(holder, &self.node.name));
            let swap = NodeCommand::SwapFile { path, checksum: file.checksum, text: text.clone(), by };
            let before = file.text;
            file = self.on_state_file(swap).await?;
            if file.text == text {
                *cached = Some(file);
                return Ok(before != text);
            }
        }
        Err(self.pin_failure("something else keeps changing it"))
    }
}
