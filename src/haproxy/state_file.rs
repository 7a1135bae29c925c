//! Pins: lines in HAProxy's server-state file that hold a row from a worker's first moment.
//!
//! One bad line makes HAProxy ignore the whole file without failing `haproxy -c`, so a file
//! that is already bad is refused instead of extended. HAProxy uses the first line that names a
//! server, so ours go first and other people's can stay.

use std::collections::BTreeSet;

use crate::model::{Admin, ChangeId, Invalid, RowId};

pub const EMPTY: &str = "1\n";
const MARK: &str = "# hafleet ";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pin {
    pub row: RowId,
    pub state: Admin,
    /// The format has no value for "leave the port alone".
    pub port: u16,
    pub mute_agent: bool,
}

impl Pin {
    /// The server is given as running with weights 1 and 1: "stopped" raises a warning, which
    /// `zero-warning` makes fatal, and with weights of 0 a DRAIN is dropped.
    fn line(&self) -> String {
        let Self { row, state, port, mute_agent } = self;
        let admin = if *state == Admin::Drain { 8 } else { 1 };
        let agent = if *mute_agent { 18 } else { 0 };
        format!("0 {} 0 {} - 2 {admin} 1 1 0 1 0 0 0 {agent} 0 0 - {port} -", row.backend, row.server)
    }
}

/// `file` with `change`'s pins replaced by `pins`.
///
/// A site that dumps its states into the file on reload copies our holds into lines of its own.
/// Those would bring a hold back, so for `freed` rows any line that holds them goes too.
pub fn rewrite(
    file: &str,
    change: &ChangeId,
    pins: &[Pin],
    freed: &BTreeSet<RowId>,
) -> Result<String, Invalid> {
    let mark = format!("{MARK}{change}");
    let mut lines = file.lines().enumerate();
    if lines.next().is_some_and(|(_, version)| version.trim() != "1") {
        return Err(Invalid("its first line is not `1`, so HAProxy ignores it".into()));
    }
    let mut out = String::from(EMPTY);
    for pin in pins {
        out += &format!("{mark}\n{}\n", pin.line());
    }
    let mut owner = None;
    for (index, line) in lines {
        if line.starts_with(MARK) {
            owner = Some(line);
            continue;
        }
        let owner = owner.take();
        let fields: Vec<_> = line.split_whitespace().collect();
        if !fields.is_empty() && !fields[0].starts_with('#') {
            if !(20..=25).contains(&fields.len()) {
                return Err(Invalid(format!(
                    "its line {} is malformed, so HAProxy ignores the whole file",
                    index + 1
                )));
            }
            let holds = fields[6].parse::<u8>().is_ok_and(|bits| bits & 0x09 != 0);
            let stale = owner.is_none()
                && holds
                && RowId::new(fields[1], fields[3]).is_ok_and(|row| freed.contains(&row));
            if stale || owner == Some(&mark) {
                continue;
            }
        }
        out.extend(owner.into_iter().chain([line]).flat_map(|line| [line, "\n"]));
    }
    Ok(out)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const THEIRS: &str = "1\n# by hand\n3 web 2 b 127.0.0.1 0 1 1 1 0 1 0 0 0 0 0 0 - 80 -\n";

    fn pin(row: &str) -> Pin {
        Pin { row: row.parse().unwrap(), state: Admin::Maint, port: 80, mute_agent: false }
    }

    fn edit(file: &str, change: &str, pins: &[Pin]) -> Result<String, Invalid> {
        rewrite(file, &change.parse().unwrap(), pins, &BTreeSet::new())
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
        let freed = BTreeSet::from(["web/b".parse().unwrap()]);
        assert_eq!(rewrite(THEIRS, &ChangeId::adhoc(), &[], &freed).unwrap(), "1\n# by hand\n");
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
