//! A node's maps and ACLs as a whole, and their files.

use std::collections::BTreeMap;

use super::{NodeError, RemoteNode, WriteError, retry, state_file::StateFile};
use crate::{
    haproxy::{table_file, tables},
    journal::Permit,
    model::{ChangeId, EntryId, TableKind, Tables, Values, entry::Table},
};

/// A `key value` line for each entry, in order.
fn as_text<'a>(entries: impl Iterator<Item = (&'a str, &'a str)>, kind: TableKind) -> String {
    let between = if kind == TableKind::Map { " " } else { "" };
    entries.flat_map(|(key, value)| [key, between, value, "\n"]).collect()
}

impl RemoteNode {
    pub async fn tables(&self) -> Result<Tables, NodeError> {
        let replies = retry::briefly(self.timeout, || self.worker.ask(tables::LIST)).await?;
        Ok(Tables { listed: tables::listed(&replies)?, ..Tables::default() })
    }

    /// A line for each entry that the worker has.
    pub async fn in_memory(&self, table: &Table) -> Result<String, NodeError> {
        let show = tables::show(table);
        let replies = retry::briefly(self.timeout, || self.worker.ask(&show)).await?;
        Ok(as_text(tables::lines(table.kind, &replies[0])?.map(|[_, key, value]| (key, value)), table.kind))
    }

    /// Whether the first line that matches wins.
    pub async fn is_ordered(&self, table: &Table) -> Result<bool, NodeError> {
        let id = EntryId { kind: table.kind, table: table.file.clone(), key: "0".into() };
        let get = tables::get(&id);
        let replies = retry::briefly(self.timeout, || self.worker.ask(&get)).await?;
        Ok(tables::looked_up(&id, &replies[0]).0.is_ordered)
    }

    /// A line for each entry that a new worker would have. `None` if there is no such file to get at.
    pub async fn in_file(&self, table: &Table) -> Result<Option<String>, NodeError> {
        if !self.node.has_shell() || !table.file.starts_with('/') {
            return Ok(None);
        }
        let file = retry::briefly(self.timeout, || self.read_file(&table.file)).await?;
        Ok(Some(as_text(
            file.text.lines().filter_map(|line| table_file::entry(table.kind, line)),
            table.kind,
        )))
    }

    /// Whether `change`'s pins in the file are as `keys` has them.
    pub async fn has_entry_pins(
        &self,
        (kind, path): (TableKind, &str),
        change: &ChangeId,
        keys: &BTreeMap<String, Option<Values>>,
    ) -> Result<bool, NodeError> {
        let file = retry::briefly(self.timeout, || self.read_file(path)).await?;
        let entries = |text| as_text(str::lines(text).filter_map(|line| table_file::entry(kind, line)), kind);
        Ok(entries(&table_file::rewrite(&file.text, kind, change, keys).text) == entries(&file.text))
    }

    /// Makes them so. Returns what the file has beneath them, and whether it took an edit.
    pub async fn pin_entries(
        &self,
        permit: &Permit<'_>,
        (kind, path): (TableKind, &str),
        change: &ChangeId,
        keys: &BTreeMap<String, Option<Values>>,
    ) -> Result<(BTreeMap<String, Values>, bool), WriteError> {
        let rewrite = |file: &StateFile| table_file::rewrite(&file.text, kind, change, keys);
        let edit = |file: &StateFile| Ok(Some(rewrite(file).text).filter(|text| *text != file.text));
        let (file, edited) = self.edit_file(permit, path, self.read_file(path).await?, edit).await?;
        Ok((rewrite(&file).beneath, edited))
    }
}
