//! The entries of maps and ACLs: their names, and what a worker says of them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;
use serde::Serialize;

use super::{Intent, Invalid, Worker, keyword, text};

/// Escaped, a key and a value fit HAProxy's default buffer twice over.
const LONGEST: usize = 2000;

keyword!(TableKind { Map = "map", Acl = "acl" });

/// One key of one map, or one pattern of one ACL. In a step the table is as it was typed, and in a hold it is the file.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct EntryId {
    pub kind: TableKind,
    pub table: String,
    pub key: String,
}

/// What each of an entry's lines has, in order. An ACL's lines have an empty value, and an absent entry has no line.
pub type Values = Vec<String>;

pub type EntryIntent = Intent<EntryId, Values, EntryCondition>;

/// What a step asks of an entry.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct EntryAsk {
    #[serde(flatten)]
    pub id: EntryId,
    /// `None` deletes it.
    pub value: Option<String>,
}

/// What was true of an entry, and is not for a change to set.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EntryCondition {
    /// The worker that the baseline is from.
    pub worker: Worker,
    /// Where its lines stood, in a map whose first match wins.
    pub places: Vec<Place>,
    /// The hold is written to the file too.
    pub pinned: bool,
    /// What the file has had beneath the pin.
    pub in_file: Option<Values>,
}

impl EntryCondition {
    /// Whether these values take it from a place that matters.
    pub fn is_displaced_by(&self, values: &Values) -> bool {
        values.is_empty() && !self.places.is_empty()
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Place {
    pub index: usize,
    /// The other key that came next.
    pub next: Option<String>,
}

/// Whether a command and a file carry `text` as it is.
pub fn check_text(what: &str, text: &str) -> Result<(), Invalid> {
    let why = if text.is_empty() {
        "is empty"
    } else if text.len() > LONGEST {
        return Err(Invalid(format!("the {what} is longer than {LONGEST} bytes")));
    } else if text.contains(|c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER) {
        "has a line break, a tab or another character that is no text"
    } else if text.trim_matches(' ') != text {
        "begins or ends with a space, which HAProxy drops from a file"
    } else {
        return Ok(());
    };
    Err(Invalid(format!("the {what} {text:?} {why}")))
}

impl EntryAsk {
    pub fn new(kind: TableKind, table: String, key: String, value: Option<String>) -> Result<Self, Invalid> {
        check_text(kind.into(), &table)?;
        check_text(if kind == TableKind::Map { "key" } else { "value" }, &key)?;
        value.iter().filter(|_| kind == TableKind::Map).try_for_each(|value| check_text("value", value))?;
        if kind == TableKind::Map && key.contains(' ') {
            return Err(Invalid(format!("the key {key:?} has a space, at which a map's key ends")));
        }
        if key.starts_with("#0x") {
            return Err(Invalid(format!("HAProxy would take {key:?} for the address of an entry")));
        }
        Ok(Self { id: EntryId { kind, table, key }, value })
    }

    pub fn values(&self) -> Values {
        Vec::from_iter(self.value.clone())
    }

    /// As a command line has it.
    pub fn words(&self) -> Vec<&str> {
        let verb = match (&self.value, self.id.kind) {
            (None, _) => "del",
            (Some(_), TableKind::Map) => "set",
            (Some(_), TableKind::Acl) => "add",
        };
        let words = [self.id.kind.into(), verb, &self.id.table, &self.id.key];
        words.into_iter().chain(self.value.as_deref().filter(|it| !it.is_empty())).collect()
    }
}

fn base_name(file: &str) -> &str {
    file.rsplit('/').next().unwrap_or(file)
}

impl EntryId {
    /// Whether the two can be one entry, where either may have only a base name.
    pub fn may_be(&self, other: &Self) -> bool {
        let (a, b) = (&self.table, &other.table);
        self.key == other.key && (a == b || base_name(a) == b || base_name(b) == a)
    }

    pub fn shown(&self, values: &[String]) -> String {
        match (values, self.kind) {
            ([], _) => "absent".into(),
            ([_], TableKind::Acl) => "present".into(),
            (_, TableKind::Acl) => format!("present {} times", values.len()),
            (_, TableKind::Map) => text::join(values.iter().map(|value| format!("{value:?}")), " and "),
        }
    }
}

impl fmt::Display for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} in {}", self.key, base_name(&self.table))
    }
}

/// A map or an ACL that has a file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Table {
    pub kind: TableKind,
    pub file: String,
    /// HAProxy 2.4 may not say.
    pub count: Option<usize>,
    /// The last that `prepare` has given out.
    pub last_version: u32,
}

impl Table {
    /// A longer one is not listed whole for the sake of one entry, if a lookup can tell.
    pub const SHORT: usize = 10_000;

    pub fn is_short(&self) -> bool {
        self.count.is_none_or(|count| count <= Self::SHORT)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Line {
    /// What `#0x...` names it by.
    pub reference: String,
    pub key: String,
    pub value: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Found {
    pub values: Values,
    /// The first line that matches wins, and not the best.
    pub is_ordered: bool,
    /// Its keys are addresses.
    pub is_by_address: bool,
    /// The other key that answers a lookup of this one.
    pub answered_by: Option<String>,
    pub ignores_case: bool,
    /// Another key that means the same.
    pub twin: Option<String>,
}

fn network(key: &str) -> Option<IpNet> {
    key.parse::<IpAddr>().map(IpNet::from).or(key.parse()).ok().map(|it| it.trunc())
}

impl Found {
    /// Takes note of one of the table's other keys.
    pub fn meet(&mut self, id: &EntryId, other: &str) {
        let networks = self.is_by_address.then(|| network(&id.key).zip(network(other))).flatten();
        let is_the_same = networks.is_some_and(|(ours, theirs)| ours == theirs)
            || (self.ignores_case && id.key.eq_ignore_ascii_case(other));
        if is_the_same {
            self.twin = Some(other.into());
        } else if id.kind == TableKind::Acl && networks.is_some_and(|(ours, theirs)| theirs.contains(&ours)) {
            self.answered_by = Some(other.into());
        }
    }

    /// Adds what all of the table's keys and values show.
    pub fn complete<'a>(&mut self, id: &EntryId, lines: impl Iterator<Item = [&'a str; 2]>) {
        let mut is_answered_first = false;
        self.values.clear();
        for [key, value] in lines {
            if key == id.key {
                self.values.push(value.into());
            } else {
                is_answered_first |= self.values.is_empty() && self.answered_by.as_deref() == Some(key);
                self.meet(id, key);
            }
        }
        // A regular expression need not match its own text, which a later line may.
        self.answered_by.take_if(|_| self.is_ordered && !is_answered_first);
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum NoTable {
    #[error("there is no {kind} {name:?}{hint}")]
    Unknown { kind: TableKind, name: String, hint: String },
    #[error("{0:?} is the name of several files; give one of {1}")]
    Several(String, String),
    #[error("{0} is a map too, so it takes `map` commands")]
    IsAMap(String),
}

/// What a worker has of the entries that were `asked` for.
#[derive(Debug, Clone, Default)]
pub struct Tables {
    pub listed: Vec<Table>,
    pub asked: Arc<BTreeSet<EntryId>>,
    pub found: BTreeMap<EntryId, Found>,
    /// Of the short tables, by file.
    pub lines: BTreeMap<String, Vec<Line>>,
}

impl Tables {
    pub fn table(&self, kind: TableKind, name: &str) -> Result<&Table, NoTable> {
        let named = |kind| {
            let of_its_kind = || self.listed.iter().filter(move |it| it.kind == kind);
            let exact = of_its_kind().find(|it| it.file == name);
            exact.map_or_else(
                || of_its_kind().filter(|it| base_name(&it.file) == name).collect(),
                |it| vec![it],
            )
        };
        match (&named(kind)[..], &named(TableKind::Map)[..]) {
            ([only], _) => Ok(only),
            ([], [map, ..]) => Err(NoTable::IsAMap(map.file.clone())),
            ([], []) => {
                let known = self.listed.iter().filter(|it| it.kind == kind).map(|it| base_name(&it.file));
                let near = text::join(text::nearest(base_name(name), known, 3).iter().map(|it| it.1), ", ");
                let hint = if near.is_empty() { near } else { format!("; the nearest are: {near}") };
                Err(NoTable::Unknown { kind, name: name.into(), hint })
            }
            (several, _) => {
                Err(NoTable::Several(name.into(), text::join(several.iter().map(|it| &it.file), ", ")))
            }
        }
    }

    /// The entry under its file's name.
    pub fn resolve(&self, id: &EntryId) -> Result<EntryId, NoTable> {
        Ok(EntryId { table: self.table(id.kind, &id.table)?.file.clone(), ..id.clone() })
    }
}

/// A command about an entry.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum EntryWrite {
    /// The key may be a line's `#reference`.
    Set(EntryId, String),
    Delete(EntryId),
    /// To the version that is being prepared, if there is one.
    Add(EntryId, String, Option<u32>),
    Prepare(String),
    Commit(String, u32),
}

/// One word of a command. Escaped, `<<` begins no payload.
pub fn escaped(text: &str) -> String {
    text.chars().flat_map(|c| "\\ \t;<".contains(c).then_some('\\').into_iter().chain([c])).collect()
}

impl fmt::Display for EntryWrite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = |id: &EntryId| format!("{} {}", escaped(&id.table), escaped(&id.key));
        match self {
            Self::Set(id, value) => write!(f, "set map {} {}", named(id), escaped(value)),
            Self::Delete(id) => write!(f, "del {} {}", id.kind, named(id)),
            Self::Add(id, ..) if id.kind == TableKind::Acl => write!(f, "add acl {}", named(id)),
            Self::Add(id, value, None) => write!(f, "add map {} {}", named(id), escaped(value)),
            Self::Add(id, value, Some(version)) => {
                write!(f, "add map @{version} {} {}", named(id), escaped(value))
            }
            Self::Prepare(file) => write!(f, "prepare map {}", escaped(file)),
            Self::Commit(file, version) => write!(f, "commit map @{version} {}", escaped(file)),
        }
    }
}
