//! A worker's map, in which the first match wins, and its ACL.

use std::fmt::Write;

/// The map's file and the ACL's, with what config management has put there.
pub const TABLE_FILES: [(&str, &str); 2] = [
    ("/etc/haproxy/routes.map", "# routes\nk0 blue\nk1 one\nk2 two\nk1 again\n"),
    ("/etc/haproxy/blocked.acl", "k0\nk1\n"),
];

/// Each line's key and value, in the map and in the ACL.
pub type Lines = [Vec<(String, String)>; 2];

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TableRequest {
    Show,
    Get(String),
    Set(String, String),
    Add(Option<u32>, String, String),
    Delete(String),
    Prepare,
    Commit(u32),
}

impl TableRequest {
    /// With the place of its table in `TABLE_FILES`.
    pub fn of(words: &[&str]) -> Option<(usize, Self)> {
        let [verb, kind, rest @ ..] = words else { return None };
        let table = ["map", "acl"].iter().position(|it| it == kind)?;
        let version = rest.first().and_then(|it| it.strip_prefix('@')?.parse().ok());
        let (file, rest) = rest[usize::from(version.is_some())..].split_first()?;
        let request = match (*verb, rest) {
            _ if *file != TABLE_FILES[table].0 => return None,
            ("show", []) => Self::Show,
            ("get", [key]) => Self::Get(key.to_string()),
            ("set", [key, value]) => Self::Set(key.to_string(), value.to_string()),
            ("add", [key, value @ ..]) => Self::Add(version, key.to_string(), value.concat()),
            ("del", [key]) => Self::Delete(key.to_string()),
            ("prepare", []) => Self::Prepare,
            ("commit", []) => Self::Commit(version?),
            _ => return None,
        };
        Some((table, request))
    }

    pub fn writes(&self) -> bool {
        !matches!(self, Self::Show | Self::Get(_))
    }
}

#[derive(Debug)]
struct Line {
    reference: u32,
    version: u32,
    key: String,
    value: String,
}

#[derive(Debug, Default)]
pub struct Table {
    lines: Vec<Line>,
    current: u32,
    prepared: u32,
    added: u32,
}

pub fn lines_of(file: &str) -> Vec<(String, String)> {
    let lines = file.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines
        .map(|line| line.split_once(' ').unwrap_or((line, "")))
        .map(|(key, value)| (key.into(), value.into()))
        .collect()
}

impl Table {
    pub fn load(file: &str) -> Self {
        let mut table = Self::default();
        lines_of(file).into_iter().for_each(|(key, value)| table.add(0, key, value));
        table
    }

    fn add(&mut self, version: u32, key: String, value: String) {
        self.added += 1;
        self.lines.push(Line { reference: self.added, version, key, value });
    }

    fn in_use(&self) -> impl Iterator<Item = &Line> {
        self.lines.iter().filter(|it| it.version == self.current)
    }

    pub fn lines(&self) -> Vec<(String, String)> {
        self.in_use().map(|it| (it.key.clone(), it.value.clone())).collect()
    }

    pub fn list(&self, table: usize, out: &mut String) {
        let (file, Self { current, prepared, .. }, count) = (TABLE_FILES[table].0, self, self.lines.len());
        let _ = writeln!(
            out,
            "# id (file) description\n{table} ({file}) pattern loaded from file '{file}'. curr_ver={current} next_ver={prepared} entry_cnt={count}"
        );
    }

    pub fn answer(&mut self, is_a_map: bool, request: &TableRequest, out: &mut String) {
        let is = |line: &Line, name: &str| line.key == name || name == format!("#{:#x}", line.reference);
        let said = match request.clone() {
            TableRequest::Show => {
                let line = |it: &Line| {
                    format!("{:#x} {} {}", it.reference, it.key, it.value).trim_end().to_owned() + "\n"
                };
                return out.extend(self.in_use().map(line));
            }
            TableRequest::Get(key) => match (is_a_map, self.in_use().find(|it| it.key == key)) {
                (true, Some(Line { value, .. })) => {
                    format!(
                        "type=sub, case=sensitive, found=yes, idx=list, key={key:?}, value={value:?}, type=\"str\""
                    )
                }
                (true, None) => "type=sub, case=sensitive, found=no".into(),
                (false, Some(_)) => format!("type=str, case=sensitive, match=yes, idx=tree, pattern={key:?}"),
                (false, None) => "type=str, case=sensitive, match=no".into(),
            },
            TableRequest::Set(name, _) if !self.lines.iter().any(|it| is(it, &name)) => {
                "entry not found.".into()
            }
            TableRequest::Set(name, value) => {
                return self
                    .lines
                    .iter_mut()
                    .filter(|it| is(it, &name))
                    .for_each(|it| it.value.clone_from(&value));
            }
            TableRequest::Add(Some(version), ..) if version > self.prepared => {
                "Version number in the future, please use 'prepare map' before.".into()
            }
            TableRequest::Add(version, key, value) => {
                return self.add(version.unwrap_or(self.current), key, value);
            }
            TableRequest::Delete(name) if !self.lines.iter().any(|it| is(it, &name)) => {
                "Key not found.".into()
            }
            TableRequest::Delete(name) => return self.lines.retain(|it| !is(it, &name)),
            TableRequest::Prepare => {
                self.prepared += 1;
                format!("New version created: {}", self.prepared)
            }
            TableRequest::Commit(version) if version <= self.current || version > self.prepared => {
                "Version number out of range.".into()
            }
            TableRequest::Commit(version) => {
                self.current = version;
                return self.lines.retain(|it| it.version >= version);
            }
        };
        let _ = writeln!(out, "{said}");
    }
}
