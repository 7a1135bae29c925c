//! Compares whole maps and ACLs, which are given as text with a line for each entry.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{NodeName, TableKind, Values};

pub fn entries(kind: TableKind, text: &str) -> impl DoubleEndedIterator<Item = (&str, &str)> + Clone {
    text.lines()
        .map(move |line| line.split_once(' ').filter(|_| kind == TableKind::Map).unwrap_or((line, "")))
}

/// The keys whose lines differ, with their values on each side.
pub fn differences(kind: TableKind, a: &str, b: &str) -> BTreeMap<String, [Values; 2]> {
    if a == b {
        return BTreeMap::new();
    }
    // A stable sort keeps each key's lines in their order.
    let [a, b] = [a, b].map(|text| {
        let mut sorted = Vec::from_iter(entries(kind, text));
        sorted.sort_by_key(|(key, _)| *key);
        sorted
    });
    let [mut a, mut b] = [&a, &b].map(|it| it.chunk_by(|x, y| x.0 == y.0).peekable());
    let mut found = BTreeMap::new();
    while let Some(key) = [a.peek(), b.peek()].into_iter().flatten().map(|lines| lines[0].0).min() {
        let sides =
            [a.next_if(|it| it[0].0 == key), b.next_if(|it| it[0].0 == key)].map(Option::unwrap_or_default);
        if sides[0] != sides[1] {
            found.insert(key.into(), sides.map(|lines| lines.iter().map(|it| it.1.into()).collect()));
        }
    }
    found
}

/// One table on many nodes. Only the first node's lines are kept, and of the others how they differ.
pub struct Listings {
    pub kind: TableKind,
    pub first: Option<String>,
    pub nodes: BTreeSet<NodeName>,
    /// Each key on which the nodes disagree: the first node's values, and the nodes that have others.
    pub disputed: BTreeMap<String, (Values, BTreeMap<Values, BTreeSet<NodeName>>)>,
    /// The nodes that have the first node's entries in another order.
    pub reordered: Vec<NodeName>,
    /// By key, with the values in memory and in the file.
    pub unsaved: BTreeMap<(String, [Values; 2]), BTreeSet<NodeName>>,
    pub unread_files: BTreeMap<NodeName, String>,
    pub without: Vec<NodeName>,
    pub unknown: BTreeMap<NodeName, String>,
}

impl Listings {
    pub fn new(kind: TableKind) -> Self {
        let (first, nodes, disputed, reordered, unsaved, unread_files, without, unknown) = Default::default();
        Self { kind, first, nodes, disputed, reordered, unsaved, unread_files, without, unknown }
    }

    pub fn add(&mut self, node: &NodeName, in_memory: String, in_file: Result<String, String>) {
        self.nodes.insert(node.clone());
        match in_file {
            Ok(in_file) => differences(self.kind, &in_memory, &in_file)
                .into_iter()
                .for_each(|difference| _ = self.unsaved.entry(difference).or_default().insert(node.clone())),
            Err(why) => drop(self.unread_files.insert(node.clone(), why)),
        }
        let Some(first) = &self.first else { return self.first = Some(in_memory) };
        let found = differences(self.kind, first, &in_memory);
        self.reordered.extend((found.is_empty() && *first != in_memory).then(|| node.clone()));
        for (key, [theirs, ours]) in found {
            let (_, others) = self.disputed.entry(key).or_insert((theirs, BTreeMap::new()));
            others.entry(ours).or_default().insert(node.clone());
        }
    }
}
