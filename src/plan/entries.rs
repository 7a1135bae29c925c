//! What a stage does to map and ACL entries, and what the operator should know of that.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::Inputs;
use crate::{
    change::claims::Clashes,
    decide::entries,
    model::{Config, EntryId, EntryIntent, NodeName, Snapshot, Stage, TableKind, Values, range},
};

#[derive(Debug, Clone, Serialize)]
pub struct EntryMove {
    #[serde(flatten)]
    pub entry: EntryId,
    pub from: Values,
    pub to: Values,
    pub nodes: Vec<NodeName>,
}

#[derive(Default)]
pub struct EntryMoves {
    moves: BTreeMap<(EntryId, Values, Values), Vec<NodeName>>,
    warnings: BTreeMap<String, BTreeSet<NodeName>>,
}

impl EntryMoves {
    /// Returns whether the node has an entry of the stage, and whether that moves.
    pub fn add(
        &mut self,
        inputs: &Inputs,
        stage: Stage,
        (node, snapshot): (&NodeName, &Snapshot),
        clashes: &mut Clashes,
    ) -> (bool, bool) {
        let (intents, mut moves) = (entries::intents(inputs.change, stage, node, snapshot), false);
        for intent @ EntryIntent { row: id, from, to, .. } in &intents {
            if entries::moves(intent, stage) {
                self.moves.entry((id.clone(), from.clone(), to.clone())).or_default().push(node.clone());
                moves = true;
            }
            if matches!(stage, Stage::Do(_)) {
                clashes.check_entry(node, id, intent.before.is_displaced_by(to), inputs.others);
                let warning = warning(intent, snapshot, inputs.configs.get(node).map(AsRef::as_ref));
                warning.map(|it| self.warnings.entry(it).or_default().insert(node.clone()));
            }
        }
        (!intents.is_empty(), moves)
    }

    pub fn finish(self, warnings: &mut Vec<String>) -> Vec<EntryMove> {
        warnings.extend(self.warnings.iter().map(|(text, nodes)| format!("{text} ({})", range::fold(nodes))));
        self.moves
            .into_iter()
            .map(|((entry, from, to), nodes)| EntryMove { entry, from, to, nodes })
            .collect()
    }
}

fn warning(intent: &EntryIntent, snapshot: &Snapshot, config: Option<&Config>) -> Option<String> {
    let (id, tables) = (&intent.row, snapshot.tables.as_ref()?);
    let backend = |name: &String| snapshot.backends.keys().find(|it| it.as_ref() == name);
    let Some(value) = intent.to.first() else {
        let covered = tables.found.get(id)?.answered_by.as_ref().filter(|_| id.kind == TableKind::Acl);
        let absent = intent.baseline.is_empty().then(|| format!("{id} is not there to delete"));
        return covered.map(|by| format!("{id} will still match, by {by:?}")).or(absent);
    };
    let mut values =
        tables.lines.get(&id.table).into_iter().flatten().map(|it| &it.value).chain(&intent.baseline);
    let by_rule = config.is_some_and(|it| it.routes.iter().any(|rule| rule.contains(&id.table)));
    (id.kind == TableKind::Map && (by_rule || values.any(|it| backend(it).is_some()))).then_some(())?;
    let Some(backend) = backend(value) else {
        return Some(format!("the map's values choose backends, and there is no backend {value:?}"));
    };
    snapshot
        .backend(backend)
        .all(|(_, row)| !row.usable())
        .then(|| format!("the backend {backend} has no usable server"))
}
