//! `map show` and `acl show`.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{ONE_SCREEN, shorten};
use crate::{
    decide::listing::{self, Listings},
    model::{EntryId, NodeName, TableKind, Values, range, text},
};

#[derive(Serialize)]
pub struct Shown<'a> {
    kind: TableKind,
    table: &'a str,
    /// What all nodes have comes first.
    groups: Vec<Group<'a>>,
    reordered: &'a [NodeName],
    file_differs: Vec<Unsaved<'a>>,
    unread_files: &'a BTreeMap<NodeName, String>,
    without: &'a [NodeName],
    unknown: &'a BTreeMap<NodeName, String>,
}

#[derive(Serialize)]
struct Group<'a> {
    nodes: BTreeSet<&'a NodeName>,
    entries: Vec<Entry<'a>>,
    /// Keys that other nodes have.
    absent: Vec<&'a str>,
}

#[derive(Serialize)]
struct Entry<'a> {
    key: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    value: &'a str,
}

#[derive(Serialize)]
struct Unsaved<'a> {
    key: &'a str,
    memory: &'a Values,
    file: &'a Values,
    nodes: &'a BTreeSet<NodeName>,
}

impl<'a> Shown<'a> {
    pub fn new(table: &'a str, all: &'a Listings) -> Self {
        let everywhere = BTreeSet::from_iter(&all.nodes);
        let agreed = listing::entries(all.kind, all.first.as_deref().unwrap_or_default())
            .filter(|(key, _)| !all.disputed.contains_key(*key));
        let entries = agreed.map(|(key, value)| Entry { key, value }).collect();
        let mut groups = BTreeMap::new();
        for (key, (first, others)) in &all.disputed {
            let like_the_first = &everywhere - &others.values().flatten().collect();
            let others = others.iter().map(|(values, nodes)| (values, BTreeSet::from_iter(nodes)));
            for (values, nodes) in others.chain([(first, like_the_first)]) {
                let new = Group { nodes: nodes.clone(), entries: Vec::new(), absent: Vec::new() };
                let group = groups.entry((std::cmp::Reverse(nodes.len()), nodes)).or_insert(new);
                group.entries.extend(values.iter().map(|value| Entry { key, value }));
                group.absent.extend(values.is_empty().then_some(&key[..]));
            }
        }
        let agreed = Group { nodes: everywhere, entries, absent: Vec::new() };
        let unsaved =
            all.unsaved.iter().map(|((key, [memory, file]), nodes)| Unsaved { key, memory, file, nodes });
        Self {
            kind: all.kind,
            table,
            groups: [agreed].into_iter().chain(groups.into_values()).collect(),
            reordered: &all.reordered,
            file_differs: unsaved.collect(),
            unread_files: &all.unread_files,
            without: &all.without,
            unknown: &all.unknown,
        }
    }

    pub fn render(&self, full: bool) -> String {
        let room = |share: usize| if full { usize::MAX } else { ONE_SCREEN / share };
        let mut out = Vec::new();
        for (at, Group { nodes, entries, absent }) in self.groups.iter().enumerate() {
            out.push(format!("{} {}:", if at == 0 { "On all of" } else { "ONLY on" }, range::fold(nodes)));
            let lines = absent.iter().map(|key| format!("  {key} is absent"));
            let lines =
                lines.chain(entries.iter().map(|it| format!("  {} {}", it.key, it.value).trim_end().into()));
            let (most, all) = (room(if at == 0 { 2 } else { 8 }), absent.len() + entries.len());
            out.extend(lines.take(most));
            out.extend((all > most).then(|| format!("  and {} more (--full prints all)", all - most)));
        }
        let id = EntryId { kind: self.kind, table: self.table.into(), key: String::new() };
        let mut differing =
            Vec::from_iter(self.file_differs.iter().map(|Unsaved { key, memory, file, nodes }| {
                let (memory, file) = (id.shown(memory), id.shown(file));
                format!(
                    "the file DIFFERS: {key} is {memory} in memory, and {file} in the file ({})",
                    range::fold(*nodes)
                )
            }));
        shorten(&mut differing, room(4));
        out.extend(differing);
        let on = |what: &str, nodes: &[NodeName]| {
            (!nodes.is_empty()).then(|| format!("{what}: {}", range::fold(nodes)))
        };
        out.extend(on("in ANOTHER ORDER", self.reordered).into_iter().chain(on("not used by", self.without)));
        for (what, nodes) in [("the file was not compared on", self.unread_files), ("UNKNOWN", self.unknown)]
        {
            out.extend(range::by_text(nodes).iter().map(|(nodes, why)| format!("{what} {nodes}: {why}")));
        }
        out.iter().map(|line| text::clean(line) + "\n").collect()
    }
}
