//! A worker that is read again and again, as in a roll, mostly says the same. Only the lines that differ are parsed.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;

use super::parse::{self, Info};
use crate::model::{Row, Snapshot};

/// Fewer rows are as quickly parsed whole, and the replies of more would take too much memory.
const WORTH_KEEPING: std::ops::Range<usize> = 32..2000;

/// The backend and the server that a line is about.
type Name<'a> = Option<(&'a str, &'a str)>;

fn in_state(line: &str) -> Name<'_> {
    let mut fields = line.split(' ');
    fields.nth(1).zip(fields.nth(1))
}

fn in_stat(line: &str) -> Name<'_> {
    let mut fields = line.split(',');
    fields.next().zip(fields.next())
}

/// `None` unless both have the same servers in the same order.
fn differing<'a>(then: &str, now: &'a str, name: fn(&str) -> Name<'_>) -> Option<Vec<Name<'a>>> {
    let (mut then, mut found) = (then.lines(), Vec::new());
    for now in now.lines() {
        let then = then.next()?;
        if then != now {
            found.push((name(then) == name(now)).then(|| name(now))?);
        }
    }
    then.next().is_none().then_some(found)
}

/// The replies to `show servers state` and `show stat`, and what they were parsed as.
pub struct LastReplies {
    state: String,
    stat: String,
    snapshot: Arc<Snapshot>,
}

impl LastReplies {
    pub fn keep(state: String, stat: String, snapshot: &Arc<Snapshot>) -> Option<Self> {
        (WORTH_KEEPING.contains(&snapshot.rows.len()) && snapshot.odd_rows.is_empty()).then(|| Self {
            state,
            stat,
            snapshot: snapshot.clone(),
        })
    }

    /// What `parse::snapshot` would give, or `None` if that has to be asked.
    pub fn followed_by(&self, at: Timestamp, info: &Info, state: &str, stat: &str) -> Option<Snapshot> {
        let last = Some(&self.snapshot).filter(|last| last.worker == info.worker)?;
        let changed =
            [differing(&self.state, state, in_state)?, differing(&self.stat, stat, in_stat)?].concat();
        let changed = BTreeSet::from_iter(Some(changed).filter(|it| it.len() * 2 < last.rows.len())?);
        let only_changed = |reply: &str, headers: usize, name: fn(&str) -> Name<'_>| {
            let counts = |line| {
                changed.contains(&name(line)) || matches!(name(line), Some((_, "FRONTEND" | "BACKEND")))
            };
            String::from_iter(
                reply
                    .split_inclusive('\n')
                    .enumerate()
                    .filter(|(at, line)| *at < headers || counts(line))
                    .map(|(_, line)| line),
            )
        };
        let (state, stat) = (only_changed(state, 2, in_state), only_changed(stat, 1, in_stat));
        let mut now = parse::snapshot(at, info.clone(), last.admin_level, &state, &stat)
            .ok()
            .filter(|it| it.odd_rows.is_empty())?;
        for (id, row) in std::mem::replace(&mut now.rows, last.rows.clone()) {
            let known = now.rows.get_mut(&id)?;
            *known = Row { place: known.place, ..row };
        }
        Some(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{VERSIONS, reply};

    #[test]
    fn it_gives_what_the_whole_parser_does_or_nothing() {
        for version in VERSIONS {
            let [info, state, stat] =
                ["show-info.txt", "show-servers-state.txt", "show-stat.csv"].map(|name| reply(version, name));
            let (at, info) = (Timestamp::UNIX_EPOCH, parse::info(&info).unwrap());
            let whole =
                |state: &str, stat: &str| parse::snapshot(at, info.clone(), true, state, stat).unwrap();
            let last = LastReplies {
                snapshot: whole(&state, &stat).into(),
                state: state.clone(),
                stat: stat.clone(),
            };
            let (id, _) =
                last.snapshot.rows.iter().rfind(|(_, row)| row.usable() && row.sessions == 0).unwrap();
            let busy = stat.replace(
                &format!("{},{},0,0,0,", id.backend, id.server),
                &format!("{},{},0,0,7,", id.backend, id.server),
            );
            let again = last.followed_by(at, &info, &state, &busy).unwrap();
            assert_eq!((again.rows[id].sessions, &again.rows), (7, &whole(&state, &busy).rows));
            assert_eq!(
                (again.backends, again.frontends),
                (last.snapshot.backends.clone(), last.snapshot.frontends.clone())
            );
            let renamed =
                stat.replace(&format!("{},{},", id.backend, id.server), &format!("{},other,", id.backend));
            assert!(last.followed_by(at, &info, &state, &renamed).is_none());
        }
    }
}
