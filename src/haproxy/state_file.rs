//! Pins: lines in HAProxy's server-state file that hold a row from a worker's first moment.
//!
//! One bad line makes HAProxy ignore the whole file without failing `haproxy -c`, so a file
//! that is already bad is refused instead of extended. HAProxy uses the first line that names a
//! server, so ours go first and other people's can stay.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Admin, ChangeId, Invalid, Pin, Pins, RowId};

pub const EMPTY: &str = "1\n";
const MARK: &str = "# hafleet ";

/// In place of a change, on the line that stands for all the pins of one row.
const SHARED: &str = "(shared)";
const HEALTH: usize = 5;
const ADMIN: usize = 6;
const WEIGHTS: std::ops::Range<usize> = 7..9;
const AGENT: usize = 14;
const FORCED: u8 = 0x09;

impl Pin {
    /// The server is given as running with weights 1 and 1: "stopped" raises a warning, which
    /// `zero-warning` makes fatal, and with weights of 0 a DRAIN is dropped. Whatever else the
    /// site's own line says, such as an address set at run time, is kept.
    fn line(&self, theirs: Option<&[&str]>) -> String {
        let Self { row, state, port, mute_agent, enables, weight } = self;
        let admin = match state {
            // "Disabled by the config, and not in maintenance" is how HAProxy saves a server that was enabled.
            Admin::Ready if *enables => 4,
            Admin::Ready => 0,
            Admin::Drain => 8,
            Admin::Maint => 1,
        };
        let agent = if *mute_agent { 18 } else { 0 };
        let (address, weights, rest) = match theirs {
            Some(it) if it[7] == "0" && *state == Admin::Drain => (it[4], "1 1".into(), it[15..].join(" ")),
            Some(it) => (it[4], it[7..9].join(" "), it[15..].join(" ")),
            None => ("-", "1 1".into(), format!("0 0 - {port} -")),
        };
        let weights = weight.map_or(weights, |(weight, configured)| format!("{weight} {configured}"));
        format!("0 {} 0 {} {address} 2 {admin} {weights} 0 1 0 0 0 {agent} {rest}", row.backend, row.server)
    }
}

struct Line<'a> {
    /// The change whose pin it is.
    owner: Option<&'a str>,
    text: &'a str,
    /// None for a comment or an empty line.
    fields: Vec<&'a str>,
    row: Option<RowId>,
}

fn lines(file: &str) -> Result<Vec<Line<'_>>, Invalid> {
    let mut lines = file.lines().enumerate();
    if lines.next().is_some_and(|(_, version)| version.trim() != "1") {
        return Err(Invalid("its first line is not `1`, so HAProxy ignores it".into()));
    }
    let (mut all, mut owner) = (Vec::new(), None);
    for (index, text) in lines {
        if let Some(change) = text.strip_prefix(MARK) {
            owner = Some(change.trim());
            continue;
        }
        let fields: Vec<_> =
            text.split_whitespace().filter(|_| !text.trim_start().starts_with('#')).collect();
        if !fields.is_empty() && !(20..=25).contains(&fields.len()) {
            return Err(Invalid(format!(
                "its line {} is malformed, so HAProxy ignores the whole file",
                index + 1
            )));
        }
        let row =
            fields.get(1).zip(fields.get(3)).and_then(|(backend, server)| RowId::new(backend, server).ok());
        all.push(Line { owner: owner.take(), text: text.trim_end_matches('\r'), fields, row });
    }
    Ok(all)
}

/// Every change's pins in the file.
pub fn pins_in(file: &str) -> Result<Vec<(ChangeId, RowId)>, Invalid> {
    Ok(lines(file)?.into_iter().filter_map(|line| Some((line.owner?.parse().ok()?, line.row?))).collect())
}

/// `file` with `change`'s pins as `pins` wants them.
pub fn rewrite(file: &str, change: &ChangeId, pins: &Pins) -> Result<String, Invalid> {
    let lines = lines(file)?;
    let unmarked = lines.iter().rev().filter(|line| line.owner.is_none());
    let theirs: BTreeMap<_, _> =
        unmarked.filter_map(|line| Some((line.row.as_ref()?, &line.fields[..]))).collect();
    let held: BTreeSet<_> = pins.held.iter().map(|pin| &pin.row).collect();
    let mut out = String::from(EMPTY);
    for pin in &pins.held {
        out += &format!("{MARK}{change}\n{}\n", pin.line(theirs.get(&pin.row).copied()));
    }
    for Line { owner, text, fields, row } in &lines {
        let among = |rows: &BTreeSet<RowId>| row.as_ref().is_some_and(|row| rows.contains(row));
        let bits = fields.get(ADMIN).and_then(|bits| bits.parse::<u8>().ok()).unwrap_or(0);
        match owner {
            Some(owner)
                if *owner == change.as_ref()
                    && (among(&pins.dropped)
                        || among(&pins.ready)
                        || row.as_ref().is_some_and(|row| held.contains(row))) => {}
            Some(SHARED) => {}
            Some(owner) => out += &format!("{MARK}{owner}\n{text}\n"),
            None if among(&pins.ready) && bits & FORCED != 0 => {
                let (mut fields, free) = (fields.clone(), (bits & !FORCED).to_string());
                (fields[HEALTH], fields[ADMIN]) = ("2", &free);
                // The check's and the agent's states were those of the hold too.
                fields[9..15].copy_from_slice(&["0", "1", "0", "0", "0", "0"]);
                out += &(fields.join(" ") + "\n");
            }
            None => out += &format!("{text}\n"),
        }
    }
    let shared = shared_lines(&self::lines(&out)?, &theirs);
    out.insert_str(EMPTY.len(), &shared);
    Ok(out)
}

/// For each row that several changes pin, one line with the strictest state and the held weight.
fn shared_lines(lines: &[Line], theirs: &BTreeMap<&RowId, &[&str]>) -> String {
    let mut pinned = BTreeMap::<_, Vec<_>>::new();
    for line in lines.iter().filter(|line| line.owner.is_some()) {
        line.row.iter().for_each(|row| pinned.entry(row).or_default().push(&line.fields));
    }
    let merge = |(row, pins): (&RowId, Vec<&Vec<&str>>)| {
        let strictness =
            |fields: &&&Vec<&str>| ["0", "4", "8", "1"].iter().position(|it| *it == fields[ADMIN]);
        let mut merged = Vec::clone(pins.iter().max_by_key(strictness).filter(|_| pins.len() > 1)?);
        let is_held = |weights: &&[&str]| {
            *weights != ["1", "1"] && theirs.get(row).is_none_or(|it| it[WEIGHTS] != **weights)
        };
        if let Some(weights) = pins.iter().map(|fields| &fields[WEIGHTS]).find(is_held) {
            merged[WEIGHTS].copy_from_slice(weights);
        }

        merged[AGENT] = pins.iter().map(|fields| fields[AGENT]).max()?;
        Some(format!("{MARK}{SHARED}\n{}\n", merged.join(" ")))
    };
    pinned.into_iter().filter_map(merge).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const THEIRS: &str = "1\n# by hand\n3 web 2 b 127.0.0.1 0 1 1 1 0 1 0 0 0 0 0 0 - 80 -\n";

    fn pin(row: &str) -> Pin {
        Pin {
            row: row.parse().unwrap(),
            state: Admin::Maint,
            port: 80,
            mute_agent: false,
            enables: false,
            weight: None,
        }
    }

    fn edit(file: &str, change: &str, pins: &[Pin]) -> Result<String, Invalid> {
        let dropped = ["web/a", "api/a"].map(|row| row.parse().unwrap()).into();
        rewrite(file, &change.parse().unwrap(), &Pins { held: pins.into(), dropped, ready: BTreeSet::new() })
    }

    #[test]
    fn each_change_adds_and_removes_only_its_own_lines() {
        let one = edit(THEIRS, "A", &[pin("web/a")]).unwrap();
        assert_eq!(
            one,
            THEIRS.replacen("1\n", "1\n# hafleet A\n0 web 0 a - 2 1 1 1 0 1 0 0 0 0 0 0 - 80 -\n", 1)
        );
        let both = edit(&one, "A2", &[pin("api/a")]).unwrap();
        assert_eq!(edit(&both, "A2", &[]).unwrap(), one);
        assert_eq!(edit(&one, "A", &[]).unwrap(), THEIRS);
    }

    #[test]
    fn a_dumped_copy_of_a_hold_goes_with_the_hold() {
        let pins = Pins { ready: ["web/b".parse().unwrap()].into(), ..Pins::default() };
        assert_eq!(
            rewrite(THEIRS, &ChangeId::adhoc(), &pins).unwrap(),
            THEIRS.replace(" 0 1 1 1 0 ", " 2 0 1 1 0 ")
        );
    }

    #[test]
    fn a_pin_keeps_the_sites_address_and_weight_and_an_unknown_pin_stays() {
        let site = "1\n3 web 2 b 10.0.0.7 2 0 5 9 60 6 3 4 6 0 0 0 b.example 81 - 0 0 - - 0\n";
        let pinned = edit(site, "A", &[pin("web/b")]).unwrap();
        assert!(pinned.starts_with(
            "1\n# hafleet A\n0 web 0 b 10.0.0.7 2 1 5 9 0 1 0 0 0 0 0 0 b.example 81 - 0 0 - - 0\n"
        ));
        assert_eq!(edit(&pinned, "A", &[]).unwrap(), pinned);
        assert_eq!(pins_in(&pinned).unwrap(), [("A".parse().unwrap(), "web/b".parse().unwrap())]);
    }

    #[test]
    fn a_file_that_haproxy_would_ignore_is_refused_and_an_empty_one_is_started() {
        assert!(edit("1\nnonsense\n", "A", &[]).unwrap_err().0.contains("line 2"));
        assert_eq!(edit("", "A", &[]).unwrap(), EMPTY);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn rewriting_twice_changes_nothing(body in "((# hafleet [AB]|#|x|(1 ){20}|)\r?\n){0,8}") {
            if let Ok(once) = edit(&format!("1\n{body}"), "A", &[pin("web/a")]) {
                prop_assert_eq!(edit(&once, "A", &[pin("web/a")]), Ok(once));
            }
        }
    }
}
