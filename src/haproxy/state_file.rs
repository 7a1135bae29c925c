//! Pins: lines in HAProxy's server-state file that hold a row from a worker's first moment.
//!
//! One bad line makes HAProxy ignore the whole file without failing `haproxy -c`, so a file
//! that is already bad is refused instead of extended. HAProxy uses the first line that names a
//! server, so ours go first and other people's can stay.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Admin, ChangeId, Invalid, Pin, Pins, RowId};
use crate::model::{AdminBits, LetGo, Saved};

pub const EMPTY: &str = "1\n";
const MARK: &str = "# hafleet ";

/// In place of a change, on the line that stands for all the pins of one row and the site's own line.
const SHARED: &str = "(shared)";
/// Before a change, on a line that only keeps a machine in its slot.
const SLOT: &str = "(slot) ";
const ADDRESS: usize = 4;
const HEALTH: usize = 5;
const ADMIN: usize = 6;
const WEIGHTS: std::ops::Range<usize> = 7..9;
/// The time since the last change, and the last check's outcome.
const LAST_CHECK: std::ops::Range<usize> = 9..13;
const AGENT: usize = 14;
const MAINT: u8 = 0x01;
const DISABLED: u8 = 0x04;
const DRAIN: u8 = 0x08;
/// The line's name has been set at run time, and counts over the config's.
const RENAMED: u8 = 0x40;
const AGENT_OFF: &str = "18";

fn bits_of(state: Admin) -> u8 {
    [0, DRAIN, MAINT][state as usize]
}

fn admin_bits(fields: &[impl AsRef<str>]) -> u8 {
    fields[ADMIN].as_ref().parse().unwrap_or(0)
}

impl Pin {
    /// With no weight to hold, the weights are 1 and 1, which change nothing. With 0 a DRAIN would be dropped.
    fn line(&self) -> String {
        let Self { row, state, starts_as, stands_in, port, slot, mute_agent, enables, weight } = self;
        // "Disabled by the config, and not in maintenance" is how HAProxy saves a server that was enabled.
        let admin = bits_of(*state) | if *enables { DISABLED } else { 0 };
        // A server that has been "starting" for longer than any `slowstart` is up, with no check to its credit.
        let (health, age) = [(0, 0), (1, 86_400), (2, 0)][*starts_as as usize];
        let age = if *stands_in { 60 } else { age };
        let (weight, configured) = weight.unwrap_or((1, 1));
        let agent = if *mute_agent { AGENT_OFF } else { "0" };
        let address = slot.as_ref().map_or("-".into(), |(ip, _)| ip.to_string());
        let names = slot.as_ref().and_then(|(_, name)| name.host.as_deref().zip(name.srv_record.as_deref()));
        let (RowId { backend, server }, (host, record)) = (row, names.unwrap_or(("-", "-")));
        format!(
            "0 {backend} 0 {server} {address} {health} {admin} {weight} {configured} {age} 1 0 0 0 {agent} 0 0 {host} {port} {record}"
        )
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

fn sites_lines<'a>(lines: &'a [Line]) -> BTreeMap<&'a RowId, &'a [&'a str]> {
    let unmarked = lines.iter().rev().filter(|line| line.owner.is_none());
    unmarked.filter_map(|line| Some((line.row.as_ref()?, &line.fields[..]))).collect()
}

pub fn saved_in(file: &str) -> Result<Saved, Invalid> {
    Ok(sites_lines(&lines(file)?)
        .into_iter()
        .map(|(row, fields)| (row.clone(), AdminBits(admin_bits(fields)).own()))
        .collect())
}

/// Every row that has a line, whoever's.
pub fn rows_in(file: &str) -> Result<BTreeSet<RowId>, Invalid> {
    Ok(lines(file)?.into_iter().filter_map(|line| line.row).collect())
}

/// `file` with `change`'s pins as `pins` wants them.
pub fn rewrite(file: &str, change: &ChangeId, pins: &Pins) -> Result<String, Invalid> {
    let replaced = BTreeSet::from_iter(pins.held.iter().map(|pin| &pin.row).chain(&pins.dropped));
    let mut out = String::from(EMPTY);
    out.extend(pins.held.iter().map(|pin| format!("{MARK}{change}\n{}\n", pin.line())));
    let mut slots = String::new();
    for Line { owner, text, fields, row } in &lines(file)? {
        match (owner, row.as_ref().and_then(|row| pins.let_go.get(row))) {
            (Some(owner), _)
                if *owner == change.as_ref() && row.as_ref().is_some_and(|row| replaced.contains(row)) => {}
            (Some(SHARED), _) => {}
            (Some(owner), _) => match owner.strip_prefix(SLOT) {
                Some(of) => slots.extend((of != change.as_ref()).then(|| format!("{MARK}{owner}\n{text}\n"))),
                None => out += &format!("{MARK}{owner}\n{text}\n"),
            },
            (None, let_go) => {
                out += &(let_go.and_then(|it| without_hold(fields, it)).unwrap_or(text.to_string()) + "\n")
            }
        }
    }
    // They come last, so that any other line of their rows counts instead.
    out.extend(
        pins.neighbours.iter().map(|pin| format!("{MARK}{SLOT}{change}\n{}\n", pin.line())).chain([slots]),
    );
    let shared = shared_lines(&lines(&out)?);
    out.insert_str(EMPTY.len(), &shared);
    Ok(out)
}

/// A line of the site's that has a copy of a hold, as it would be without.
fn without_hold(fields: &[&str], let_go: &LetGo) -> Option<String> {
    let (mut line, bits) = (Vec::from_iter(fields.iter().map(|it| it.to_string())), admin_bits(fields));
    if let Some(state) = let_go.state.filter(|state| *state != AdminBits(bits).own()) {
        line[ADMIN] = (bits & !(MAINT | DRAIN) | bits_of(state)).to_string();
        // A server in MAINT is saved as down.
        if bits & MAINT != 0 && !let_go.is_down {
            line[HEALTH] = "2".into();
            line[LAST_CHECK].clone_from_slice(&["0", "1", "0", "0"].map(String::from));
        }
    }
    if let Some(weight) = let_go.weight {
        line[WEIGHTS.start] = weight.to_string();
    }
    if let_go.agent && fields[AGENT] == AGENT_OFF {
        line[AGENT] = "0".into();
    }
    (line != fields).then(|| line.join(" "))
}

/// One line for each pinned row that has several: the site's, with the strictest state, the held weight and no
/// other difference.
fn shared_lines(lines: &[Line]) -> String {
    let (sites, mut pinned) = (sites_lines(lines), BTreeMap::<_, Vec<_>>::new());
    for line in lines.iter().filter(|line| line.owner.is_some_and(|owner| !owner.starts_with(SLOT))) {
        line.row.iter().for_each(|row| pinned.entry(row).or_default().push(&line.fields[..]));
    }
    let merge = |(row, pins): (&RowId, Vec<&[&str]>)| {
        let site = sites.get(row).copied();
        let strictness =
            |fields: &&&[&str]| [0, DISABLED, DRAIN, MAINT].iter().position(|it| *it == admin_bits(fields));
        let strictest = *pins.iter().max_by_key(strictness).filter(|_| pins.len() > 1 || site.is_some())?;
        let mut merged = site.unwrap_or(strictest).to_vec();
        let (saved, held) = (site.map_or(0, admin_bits), admin_bits(strictest));
        let bits = (held | saved & RENAMED).to_string();
        // A weight of 0 brings a state along, which is not to lift the site's.
        if held != 0 && !(strictest[WEIGHTS.start] == "0" && saved & MAINT != 0) {
            merged[ADMIN] = &bits;
            if held == MAINT || saved & MAINT != 0 || merged[HEALTH] != "0" {
                merged[HEALTH] = strictest[HEALTH];
                merged[LAST_CHECK].copy_from_slice(&strictest[LAST_CHECK]);
            }
        }
        let is_held =
            |weights: &&[&str]| *weights != ["1", "1"] && site.is_none_or(|it| it[WEIGHTS] != **weights);
        match pins.iter().map(|fields| &fields[WEIGHTS]).find(is_held) {
            Some(weights) => merged[WEIGHTS].copy_from_slice(weights),
            None if held == DRAIN && merged[WEIGHTS.end - 1] == "0" => merged[WEIGHTS].fill("1"),
            None => {}
        }
        for fields in &pins {
            merged[AGENT] = if fields[AGENT] == AGENT_OFF { AGENT_OFF } else { merged[AGENT] };
            merged[ADDRESS] = if fields[ADDRESS] == "-" { merged[ADDRESS] } else { fields[ADDRESS] };
        }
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
        Pin { state: Admin::Maint, ..Pin::new(row.parse().unwrap(), 80) }
    }

    fn edit(file: &str, change: &str, pins: &[Pin]) -> Result<String, Invalid> {
        let dropped = ["web/a", "api/a"].map(|row| row.parse().unwrap()).into();
        rewrite(file, &change.parse().unwrap(), &Pins { held: pins.into(), dropped, ..Pins::default() })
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
        let let_go = LetGo { state: Some(Admin::Ready), weight: Some(7), ..LetGo::default() };
        let pins = Pins { let_go: [("web/b".parse().unwrap(), let_go)].into(), ..Pins::default() };
        assert_eq!(
            rewrite(THEIRS, &ChangeId::adhoc(), &pins).unwrap(),
            THEIRS.replace(" 0 1 1 1 0 ", " 2 0 7 1 0 ")
        );
    }

    #[test]
    fn a_pin_keeps_the_sites_address_and_weight_and_an_unknown_pin_stays() {
        let site = "1\n3 web 2 b 10.0.0.7 2 64 5 9 60 6 3 4 6 0 0 0 b.example 81 - 0 0 - - 0\n";
        let pinned = edit(site, "A", &[pin("web/b")]).unwrap();
        assert!(pinned.starts_with(
            "1\n# hafleet (shared)\n3 web 2 b 10.0.0.7 2 65 5 9 0 1 0 0 6 0 0 0 b.example 81 - 0 0 - - 0\n"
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
