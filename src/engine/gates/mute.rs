//! A server in a TCP backend that takes connections and closes them with no answer. HAProxy counts no error for that.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{RowId, Snapshot};

/// How many connections have to go unanswered, if their clients have spoken and if not. A probe says nothing either.
const AFTER_REQUESTS: u64 = 5;
const AFTER_SILENCE: u64 = 20;
/// In how many looks its neighbours have to answer, if no client has spoken.
const LOOKS_BEHIND: u32 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mute {
    No,
    Perhaps,
    Surely,
}

#[derive(Default)]
struct Tally {
    ended: u64,
    asked: u64,
    answered: u64,
    looks_behind: u32,
}

/// What returned servers have exchanged with their clients, over all nodes.
#[derive(Default)]
pub struct Exchanges(BTreeMap<RowId, Tally>);

impl Exchanges {
    /// Adds what the `returned` rows have done between two reads of one worker.
    pub fn count(&mut self, returned: &BTreeSet<RowId>, then: &Snapshot, now: &Snapshot) {
        let gained = |id: &RowId| {
            let totals = |snapshot: &Snapshot| {
                let row = snapshot.rows.get(id)?;
                row.bytes.map(|(asked, answered)| {
                    [row.total_sessions.saturating_sub(row.sessions), asked, answered]
                })
            };
            totals(then)
                .zip(totals(now))
                .map(|(then, now)| [0, 1, 2].map(|at| now[at].saturating_sub(then[at])))
        };
        for id in returned {
            let Some([ended, asked, answered]) = gained(id) else { continue };
            let rows = || now.backend(&id.backend);
            // Some services, such as syslog, never answer.
            if rows().any(|(_, row)| row.bytes.is_some_and(|(_, ever)| ever > row.total_sessions)) {
                let tally = self.0.entry(id.clone()).or_default();
                (tally.ended, tally.asked, tally.answered) =
                    (tally.ended + ended, tally.asked + asked, tally.answered + answered);
                tally.looks_behind += u32::from(
                    rows().any(|(other, _)| gained(other).is_some_and(|[.., answered]| answered > 0)),
                );
            }
        }
    }

    pub fn is_mute(&self, id: &RowId) -> Mute {
        match self.0.get(id) {
            Some(
                Tally { answered: 0, asked: 1.., ended: AFTER_REQUESTS.., .. }
                | Tally { answered: 0, looks_behind: LOOKS_BEHIND.., ended: AFTER_SILENCE.., .. },
            ) => Mute::Surely,
            Some(it @ Tally { answered: 0, ended: 1.., .. }) if it.asked > 0 || it.looks_behind > 0 => {
                Mute::Perhaps
            }
            _ => Mute::No,
        }
    }
}
