//! A plain list of hosts: `NAME [ZONE [ROLE]]` a line, or any columns under a header.

use serde_json::{Map, Value};

use super::{
    Collector, Record,
    table::{self, Line, Row, SEPARATORS, Separator, on_line},
};
use crate::model::{Invalid, NodeName, range, text};

const MOST_TITLE_LINES: usize = 10;
const LINES_TO_JUDGE_BY: usize = 100;
/// Headings without their spaces and punctuation. The earliest in this list names the node.
const NAMES: [&str; 10] = [
    "name",
    "nodename",
    "node",
    "servername",
    "instancename",
    "hostname",
    "host",
    "server",
    "instance",
    "fqdn",
];
const ZONES: [&str; 3] = ["zone", "az", "availabilityzone"];
const OTHERS: [(&str, &[&str]); 5] = [
    ("zone", &ZONES),
    ("role", &["role"]),
    ("host", &["host", "hostname", "fqdn", "address", "ip", "ipaddress"]),
    ("port", &["port", "sshport"]),
    ("user", &["user", "username", "sshuser"]),
];

pub fn read(input: &str, out: &mut Collector) -> Result<(), Invalid> {
    let lines = table::lines(input)?;
    let header = lines.iter().take(MOST_TITLE_LINES + 1).enumerate().find_map(|(at, line)| {
        let cells = |separator: Separator| separator.cells(line.in_table(separator));
        let mut found = SEPARATORS.into_iter().filter_map(|it| Some((at, it, columns(&cells(it))?)));
        // A lone heading could be a node's name, so it counts only as the first of several lines.
        found.find(|(_, separator, columns)| {
            columns.len() > 1 || (*separator == Separator::Spaces && at == 0 && lines.len() > 1)
        })
    });
    let Some((at, separator, columns)) = header else {
        let (separator, columns) =
            (separator_without_header(&lines, out), ["name", "zone", "role"].map(String::from));
        return lines.iter().map(|line| separator.row(*line)).try_for_each(|row| {
            if is_unread_header(&row) {
                return Err(on_line(row.line, format!("this looks like a header; it needs a column `name`, and at most {MOST_TITLE_LINES} lines above it")));
            }
            add(&columns, separator, row, out)
        });
    };
    for title in &lines[..at] {
        let warning =
            format!("line {} is above the header, and is left out: {:.60}", title.number, title.text.trim());
        // `sort` puts the header among the nodes.
        let may_be_a_node = separator.cells(title.in_table(separator)).len() == columns.len();
        if may_be_a_node { out.warn_of_a_gap(warning) } else { out.warn(warning) }
    }
    let mut known =
        columns.iter().filter(|column| *column == "name" || OTHERS.iter().any(|(key, _)| key == column));
    if let Some(twice) = known.find(|column| columns.iter().filter(|it| it == column).count() > 1) {
        return Err(on_line(lines[at].number, format!("two columns give the {twice}; rename one")));
    }
    let unread = |column: &&String| !column.is_empty() && *column != "name" && !out.reads(column);
    let unread = text::some_of(columns.iter().filter(unread), 8);
    if !unread.is_empty() {
        out.warn(format!("these columns are not read: {unread}"));
    }
    let row = |line: &Line| separator.row(line.in_table(separator));
    let headings = row(&lines[at]).cells;
    lines[at + 1..]
        .iter()
        .map(row)
        .filter(|row| row.cells != headings)
        .try_for_each(|row| add(&columns, separator, row, out))
}

/// `Machine,Zone,Role` is no node. `lb-1 zone main` may be one.
fn is_unread_header(row: &Row) -> bool {
    row.cells.iter().any(|cell| ZONES.contains(&bare(cell).as_str()))
        && !row.cells.iter().any(|cell| cell.contains(char::is_numeric))
}

fn bare(heading: &str) -> String {
    heading.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "")
}

/// What each column holds, if these cells are a header.
fn columns(cells: &[String]) -> Option<Vec<String>> {
    let words: Vec<_> = cells.iter().map(|cell| bare(cell)).collect();
    let name = NAMES.iter().find_map(|name| words.iter().position(|word| word == name))?;
    let meaning = |at: usize| match at == name {
        true => Some("name"),
        false => {
            OTHERS.iter().find(|(_, headings)| headings.contains(&words[at].as_str())).map(|(key, _)| *key)
        }
    };
    // `node b main` is a node.
    let known = (0..cells.len()).filter_map(meaning).count();
    let sure = known > 1
        || cells.len() == 1
        || words[name] == "name" && cells.iter().all(|it| !it.contains(char::is_numeric));
    sure.then(|| {
        (0..cells.len()).map(|at| meaning(at).map_or_else(|| cells[at].clone(), Into::into)).collect()
    })
}

/// A comma may also join names: `lb-1,lb-2 b` is two nodes, and `lb-1,b` is one.
fn separator_without_header(lines: &[Line], out: &mut Collector) -> Separator {
    if lines.iter().any(|line| line.text.contains(';')) {
        return Separator::Mark(b';');
    }
    let commas = Separator::Mark(b',');
    let with_commas = lines.iter().filter(|line| line.text.contains(',')).take(LINES_TO_JUDGE_BY);
    let rows: Vec<_> = with_commas.map(|line| commas.row(*line)).collect();
    let stem = |cell: &str| cell.replace(|c: char| c.is_ascii_digit(), "");
    let lists_names = |row: &Row| {
        let like_a_name = |cell: &String| cell.contains('[') || stem(cell) == stem(&row.cells[0]);
        row.cells.iter().any(|cell| cell.contains(char::is_whitespace))
            || row.cells[1..].iter().any(like_a_name)
    };
    let Some(first) = rows.iter().find(|row| row.cells.len() > 1).filter(|_| !rows.iter().any(lists_names))
    else {
        return Separator::Spaces;
    };
    let mut seen = std::collections::BTreeSet::new();
    if rows.iter().flat_map(|row| &row.cells[1..]).any(|cell| !seen.insert(cell)) {
        return commas; // zones and roles repeat, and names do not
    }
    // Without --zone-from, a list of bare names could not be imported at all.
    let (separator, reading) = match out.mapping.zone {
        Some(_) => (Separator::Spaces, "a list of names"),
        None => (commas, "NAME,ZONE,ROLE"),
    };
    out.warn(format!(
        "line {}: with no header, commas are read as {reading}; add a header if that is wrong",
        first.line
    ));
    separator
}

fn add(columns: &[String], separator: Separator, row: Row, out: &mut Collector) -> Result<(), Invalid> {
    let wrong = |why: String| on_line(row.line, why);
    let filled = |cells: &[String]| Vec::from_iter(cells.iter().filter(|cell| !cell.is_empty()).cloned());
    let (mut columns, mut cells) = (columns.to_vec(), row.cells);
    // Several tabs in a row may only line the columns up.
    if separator == Separator::Mark(b'\t')
        && cells.len() != columns.len()
        && filled(&cells).len() == filled(&columns).len()
    {
        (columns, cells) = (filled(&columns), filled(&cells));
    }
    if cells.iter().skip(columns.len()).any(|cell| !cell.is_empty()) {
        let columns = filled(&columns).join(", ");
        return Err(wrong(format!(
            "more values than the columns {columns}; name them all in a header, or begin a title with #"
        )));
    }
    if separator == Separator::Spaces && columns.len() > 3 && cells.len() < columns.len() {
        return Err(wrong("a value is missing, and spaces do not show which; use commas".into()));
    }
    let mut data: Map<_, _> = columns
        .into_iter()
        .zip(cells)
        .filter(|(_, cell)| !cell.is_empty())
        .map(|(key, cell)| (key, cell.into()))
        .collect();
    let Some(Value::String(login)) = data.remove("name") else {
        return Err(wrong("the name is empty".into()));
    };
    if login.trim_end_matches('.').parse::<u32>().is_ok() {
        return Err(wrong(format!(
            "{login} is a number, not a name; if the rows are numbered, add a header"
        )));
    }
    let (user, names, port) = split_login(&login);
    for (key, value) in [("user", user), ("port", port)] {
        if let Some(value) = value
            && data.insert(key.into(), value.into()).is_some_and(|other| other != value)
        {
            return Err(wrong(format!("{login} and the {key} column disagree")));
        }
    }
    for name in range::expand(names).map_err(|error| wrong(error.0))? {
        name.parse::<NodeName>().map_err(|error| wrong(error.0))?;
        out.add(Record { name, alive: true, data: data.clone().into() }).map_err(|error| wrong(error.0))?;
    }
    Ok(())
}

/// `[USER@]NAMES[:PORT]`. An IPv6 address needs brackets to have a port.
fn split_login(login: &str) -> (Option<&str>, &str, Option<&str>) {
    let (user, rest) = login.rsplit_once('@').map_or((None, login), |(user, rest)| (Some(user), rest));
    let (names, port) = match rest.rsplit_once(':') {
        Some((names, port))
            if (!names.contains(':') || names.ends_with(']')) && port.parse::<u64>().is_ok() =>
        {
            (names, Some(port))
        }
        _ => (rest, None),
    };
    (
        user,
        if names.contains(':') && names.starts_with('[') { names.trim_matches(['[', ']']) } else { names },
        port,
    )
}
