//! The replies about maps and ACLs.

use super::{
    ProtocolError,
    parse::{garbled, message},
};
use crate::model::{
    EntryId, TableKind,
    entry::{Found, Line, Table, escaped},
};

pub const LIST: &str = "show map\nshow acl\n";

/// From the replies to `LIST`. An ACL that has no file is left out, and one that shares a map's file is that map.
pub fn listed(replies: &[String]) -> Result<Vec<Table>, ProtocolError> {
    let mut all = Vec::<Table>::new();
    for (kind, reply) in [TableKind::Map, TableKind::Acl].into_iter().zip(replies) {
        let lines = reply
            .strip_prefix("# id (file) description")
            .ok_or_else(|| garbled("show map", message(reply)))?;
        for line in lines.lines() {
            let number = |name: &str| line.rsplit_once(name)?.1.split(' ').next()?.parse::<u32>().ok();
            // The description repeats the name, in which there may be brackets.
            let file = line.split_once(" (").and_then(|(_, rest)| {
                rest.split_once(") pattern loaded from file").or(rest.split_once(") ")).map(|it| it.0)
            });
            if let Some(file) = file.filter(|file| !file.is_empty() && all.iter().all(|it| it.file != *file))
            {
                let count = number(" entry_cnt=").map(|count| count as usize);
                all.push(Table {
                    kind,
                    file: file.into(),
                    count,
                    last_version: number(" next_ver=").unwrap_or(0),
                });
            }
        }
    }
    Ok(all)
}

pub fn show(table: &Table) -> String {
    format!("show {} {}\n", table.kind, escaped(&table.file))
}

pub fn get(id: &EntryId) -> String {
    format!("get {} {} {}\n", id.kind, escaped(&id.table), escaped(&id.key))
}

/// The reference, key and value of each line of the reply to `show`.
pub fn lines(kind: TableKind, reply: &str) -> Result<impl Iterator<Item = [&str; 3]>, ProtocolError> {
    if !reply.is_empty() && !reply.starts_with("0x") {
        return Err(garbled("show map", message(reply)));
    }
    Ok(reply.lines().filter_map(move |line| {
        let (reference, rest) = line.split_once(' ')?;
        let (key, value) = rest.split_once(' ').filter(|_| kind == TableKind::Map).unwrap_or((rest, ""));
        Some([reference, key, value])
    }))
}

pub fn line([reference, key, value]: [&str; 3]) -> Line {
    Line { reference: reference.into(), key: key.into(), value: value.into() }
}

/// What the reply to `get` shows, and whether that tells if the entry is there. It looks a key up as a request would,
/// once for each way in which the table is used.
pub fn looked_up(id: &EntryId, reply: &str) -> (Found, bool) {
    let (mut found, mut tells) = (Found::default(), false);
    for line in reply.lines() {
        let Some((method, rest)) = line.strip_prefix("type=").and_then(|it| it.split_once(", ")) else {
            continue;
        };
        let quoted = rest.split_once(", key=\"").or(rest.split_once(", pattern=\"")).map(|it| it.1);
        let matched = quoted.and_then(|it| match it.split_once("\", value=\"") {
            Some((key, rest)) => Some((key, rest.rsplit_once("\", type=\"")?.0)),
            None => Some((it.strip_suffix('"')?, "")),
        });
        let is_exact = method == "str" && rest.starts_with("case=sensitive");
        found.is_by_address |= method == "ip";
        found.ignores_case |=
            method != "ip" && !method.starts_with("reg") && rest.starts_with("case=insensitive");
        found.is_ordered |= id.kind == TableKind::Map && !is_exact && method != "ip";
        let is_an_address = method == "ip" && id.key.parse::<std::net::IpAddr>().is_ok();
        match matched {
            Some((key, value)) if key == id.key => (found.values, tells) = (vec![value.into()], true),
            Some((key, _)) => {
                let is_wider =
                    key.parse::<ipnet::IpNet>().is_ok_and(|it| it.prefix_len() < it.max_prefix_len());
                tells |= is_an_address && is_wider;
                found.meet(id, key);
                // In a tree the best match wins, which would be the key itself.
                if id.kind == TableKind::Acl || rest.contains("idx=list") {
                    found.answered_by = Some(key.into());
                }
            }
            None => {
                tells |= quoted.is_none() && (is_an_address || ["str", "beg", "end", "sub"].contains(&method))
            }
        }
    }
    (found, tells)
}
