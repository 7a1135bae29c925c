//! Reads and edits a node's state files.
//!
//! A file is edited here and swapped in on the node only if it has not changed meanwhile, so
//! two changes cannot lose each other's lines.

use std::collections::BTreeSet;

use super::{MayLand, NodeError, RemoteNode, WriteError, retry};
use crate::model::Saved;
use crate::{
    haproxy::state_file,
    journal::Permit,
    model::{ChangeId, Invalid, Pins, RowId},
    transport::{NodeCommand, RunTag, TransportError},
};

/// Each lost swap is another change's success, and many may be at work on one file.
const MOST_SWAPS: usize = 100;

#[derive(Clone, Default)]
pub(super) struct StateFile {
    checksum: String,
    pub text: String,
}

#[derive(Debug, Clone, thiserror::Error)]
#[error("cannot update the file {file}: {cause}")]
pub struct PinError {
    file: String,
    cause: Cause,
}

#[derive(Debug, Clone, thiserror::Error)]
enum Cause {
    #[error(transparent)]
    Refused(TransportError),
    #[error(transparent)]
    Malformed(Invalid),
    #[error("it is not a text file")]
    NotText,
    #[error("it is not there")]
    Missing,
    #[error("something else keeps changing it")]
    Contended,
}

fn failed(file: &str, cause: Cause) -> NodeError {
    PinError { file: file.into(), cause }.into()
}

impl RemoteNode {
    /// A missing file is an empty one, as it is to HAProxy.
    async fn on_state_file(&self, path: &str, command: NodeCommand) -> Result<StateFile, NodeError> {
        let output = self.run(&command, self.timeout * 6).await?;
        let missing = |line: &str| {
            line.contains("cat:") && line.contains(path) && line.ends_with("No such file or directory")
        };
        if matches!(command, NodeCommand::ReadFile { .. })
            && output.failure.as_ref().is_some_and(|exit| exit.stderr.lines().any(missing))
        {
            return Ok(StateFile::default());
        }
        let printed = output.success().map_err(|error| failed(path, Cause::Refused(error)))?;
        match printed.strip_suffix('.').and_then(|whole| whole.split_once('\n')) {
            Some((_, text)) if text.contains('\u{fffd}') => Err(failed(path, Cause::NotText)),
            Some((checksum, text)) => Ok(StateFile { checksum: checksum.into(), text: text.into() }),
            None => Err(NodeError::CutOff),
        }
    }

    async fn read_state_file(&self, path: &str) -> Result<StateFile, NodeError> {
        self.on_state_file(path, NodeCommand::ReadFile { path: path.into() }).await
    }

    /// Every change's pins in these files, read now.
    pub async fn pins(
        &self,
        paths: impl IntoIterator<Item = &String>,
    ) -> Result<Vec<(ChangeId, RowId)>, NodeError> {
        let mut pins = Vec::new();
        for path in Vec::from_iter(paths) {
            let file = retry::briefly(self.timeout, || self.read_state_file(path)).await?;
            pins.extend(
                state_file::pins_in(&file.text).map_err(|error| failed(path, Cause::Malformed(error)))?,
            );
            self.state_files.lock().await.insert(path.clone(), file);
        }
        Ok(pins)
    }

    /// The site's own lines in the node's state file, read now.
    pub async fn saved(&self) -> Result<Saved, NodeError> {
        self.look_into(state_file::saved_in).await
    }

    /// The rows that any line of it names.
    pub async fn rows_with_lines(&self) -> Result<BTreeSet<RowId>, NodeError> {
        self.look_into(state_file::rows_in).await
    }

    async fn look_into<T: Default>(&self, read: fn(&str) -> Result<T, Invalid>) -> Result<T, NodeError> {
        let Some(path) = &self.node.state_file else { return Ok(T::default()) };
        // HAProxy ignores a file that cannot be understood.
        match self.read_state_file(path).await {
            Err(NodeError::Pins(_)) => Ok(T::default()),
            file => Ok(read(&file?.text).unwrap_or_default()),
        }
    }

    /// Brings `change`'s pins in the file in line with `pins`. Returns whether that took an edit.
    pub async fn pin(
        &self,
        permit: &Permit<'_>,
        path: &str,
        change: &ChangeId,
        pins: &Pins,
    ) -> Result<bool, WriteError> {
        let mut known = self.state_files.lock().await;
        let edit = |file: &StateFile| {
            let text = state_file::rewrite(&file.text, change, pins)
                .map_err(|error| failed(path, Cause::Malformed(error)))?;
            Ok::<_, NodeError>(
                (text != file.text && !(file.text.is_empty() && pins.held.is_empty())).then_some(text),
            )
        };
        // What is remembered saves a read before a swap, which checks it. It proves nothing else.
        let file = match known.remove(path).filter(|file| matches!(edit(file), Ok(Some(_)))) {
            Some(file) => file,
            None => self.read_state_file(path).await?,
        };
        let (file, edited) = self.edit_file(permit, path, file, edit).await?;
        known.insert(path.into(), file);
        Ok(edited)
    }

    /// A file that has to be there, read now.
    pub(super) async fn read_file(&self, path: &str) -> Result<StateFile, NodeError> {
        let file = self.read_state_file(path).await?;
        if file.checksum.is_empty() { Err(failed(path, Cause::Missing)) } else { Ok(file) }
    }

    /// Swaps in what `edit` makes of the file, until that is nothing new. Also returns whether anything was.
    pub(super) async fn edit_file(
        &self,
        permit: &Permit<'_>,
        path: &str,
        mut file: StateFile,
        edit: impl Fn(&StateFile) -> Result<Option<String>, NodeError>,
    ) -> Result<(StateFile, bool), WriteError> {
        for swaps in 0..MOST_SWAPS {
            let Some(text) = edit(&file)? else { return Ok((file, swaps > 0)) };
            if !permit.still_stands().await {
                return Err(NodeError::PermitLapsed.into());
            }
            let by = RunTag::new(permit.holder(), &self.node.name);
            let swap = NodeCommand::SwapFile { path: path.into(), checksum: file.checksum, text, by };
            file = self.on_state_file(path, swap).await.map_err(|error| WriteError {
                may_land: if error.may_pass() { MayLand::AsCommand } else { MayLand::No },
                error,
            })?;
        }
        Err(failed(path, Cause::Contended).into())
    }
}
