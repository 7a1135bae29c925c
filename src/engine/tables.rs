//! Whole maps and ACLs, in the workers and in their files: for `map show`, and before a restart.

use std::collections::BTreeMap;

use futures::future::join_all;
use tokio::sync::Mutex;

use super::Context;
use crate::{
    decide::listing::{Listings, differences},
    model::{
        Guard, Node, NodeName, TableKind,
        entry::{NoTable, Table},
        text,
    },
    node::{NodeError, RemoteNode},
    plan::guards::Findings,
};

/// Gives `take` the table's lines in memory and in its file. Only one node at a time has a long table in hand.
async fn read<T>(
    remote: &RemoteNode,
    table: &Table,
    turn: &Mutex<()>,
    take: impl FnOnce(String, Result<String, String>) -> T,
) -> Result<T, NodeError> {
    let _turn = if table.is_short() { None } else { Some(turn.lock().await) };
    let in_memory = remote.in_memory(table).await?;
    let in_file = remote.in_file(table).await.map_err(|error| error.to_string());
    Ok(take(in_memory, in_file.and_then(|it| it.ok_or("it has no whole path, or the node no shell".into()))))
}

/// Fails if no node has such a table.
pub async fn show(cx: &Context, nodes: &[Node], kind: TableKind, name: &str) -> Result<Listings, NoTable> {
    let (all, turn) = (std::cell::RefCell::new(Listings::new(kind)), Mutex::default());
    let show = async |node: &Node| {
        let remote = cx.fleet.remote(node);
        let table = remote.tables().await?.table(kind, name).cloned();
        let Ok(table) = table else { return Ok(table.err()) };
        let add = |in_memory, in_file| all.borrow_mut().add(&node.name, in_memory, in_file);
        read(&remote, &table, &turn, add).await.map(|()| None)
    };
    let results: Vec<Result<_, NodeError>> = join_all(nodes.iter().map(show)).await;
    let (mut all, mut lacking) = (all.into_inner(), None);
    for (node, result) in nodes.iter().zip(results) {
        match result {
            Ok(None) => {}
            Ok(Some(unknown @ NoTable::Unknown { .. })) => {
                all.without.push(node.name.clone());
                lacking = Some(unknown);
            }
            Ok(Some(unclear)) => return Err(unclear),
            Err(error) => drop(all.unknown.insert(node.name.clone(), error.to_string())),
        }
    }
    lacking.filter(|_| all.without.len() == nodes.len()).map_or(Ok(all), Err)
}

/// Adds what the restarts of `leaving` would lose. Returns the files that cannot be read to tell, with their nodes.
pub async fn lost_by_restarts<'a>(
    cx: &Context,
    leaving: &[&'a Node],
    findings: &mut Findings,
) -> BTreeMap<String, Vec<&'a NodeName>> {
    let (turn, mut unread) = (Mutex::default(), BTreeMap::<_, Vec<_>>::new());
    let of_node = async |node: &Node| {
        let (remote, mut all) = (cx.fleet.remote(node), Vec::new());
        for table in remote.tables().await?.listed {
            let lost = |in_memory: String, in_file: Result<String, String>| {
                // From 3.0 a table may have no file at all.
                let in_file = in_file.ok().or(table.file.starts_with("virt@").then(String::new))?;
                let keys = differences(table.kind, &in_memory, &in_file).into_keys();
                Some((Vec::from_iter(keys.map(|key| format!("{key:?}"))), in_memory != in_file))
            };
            let lost = match read(&remote, &table, &turn, lost).await? {
                Some((keys, true)) if keys.is_empty() && remote.is_ordered(&table).await? => {
                    Some(vec!["the order of the lines".into()])
                }
                lost => lost.map(|(keys, _)| keys),
            };
            all.push((table.file, lost));
        }
        Ok::<_, NodeError>(all)
    };
    for (node, tables) in leaving.iter().zip(join_all(leaving.iter().map(|it| of_node(it))).await) {
        for (file, keys) in tables.unwrap_or_else(|_| vec![("its maps and ACLs".into(), None)]) {
            match keys.as_deref() {
                None => unread.entry(file).or_default().push(&node.name),
                Some([]) => {}
                Some(keys) => {
                    let keys = text::some_of(keys, 3);
                    findings.add(
                        Guard::LosesState,
                        format!(
                            "a restart would take {keys} from {file}, which differs from what HAProxy has"
                        ),
                        &node.name,
                    )
                }
            }
        }
    }
    unread
}
