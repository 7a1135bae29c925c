//! The heart of the reconciler: from what a change wants of a node and what the node shows, the
//! commands to send now. It remembers nothing, so it gives the right answer after any crash or
//! reload, and planning again after the commands took effect gives no commands.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use crate::{
    change::{RowLifecycle, RowRecord},
    haproxy::{Command, state_file::Pin},
    model::{Admin, Agent, Row, RowId, Snapshot},
};

/// A row this many times lighter than its neighbour cannot take that neighbour's traffic.
const CANARY_RATIO: u32 = 4;
const LONGEST_TRACK_CHAIN: usize = 16;

pub struct Situation<'a> {
    pub entries: &'a BTreeMap<RowId, RowRecord>,
    pub snapshot: &'a Snapshot,
    /// Whether this process is to move the row.
    pub drives: &'a dyn Fn(&RowId, &RowRecord) -> bool,
    /// The holds have not been confirmed on this worker yet.
    pub new_worker: bool,
    pub has_pins: bool,
    /// Rows that have been seen down since they last left MAINT.
    pub seen_down: &'a BTreeSet<RowId>,
}

#[derive(Debug, Default)]
pub struct Moves {
    pub commands: Vec<Command>,
    /// Holds that were in place and no longer are.
    pub lapsed: Vec<RowId>,
    /// Rows whose intent the snapshot shows fulfilled.
    pub settled: Vec<RowId>,
    /// Rows on their way back that have to pass a check, or wait for a heavier row that has to.
    pub waiting: Vec<RowId>,
    pub left: Vec<(RowId, Admin)>,
    /// Rows that are being let go now, whose pins must go first.
    pub freeing: BTreeSet<RowId>,
}

fn returning(entry: &RowRecord) -> bool {
    entry.is_live() && entry.admin.want == Admin::Ready && entry.strictest() != Admin::Ready
}

impl Situation<'_> {
    /// Whether a returning row would take only requests that it can serve.
    fn fit(&self, id: &RowId, depth: usize) -> bool {
        let (Some(row), Some(entry)) = (self.snapshot.rows.get(id), self.entries.get(id)) else {
            return true;
        };
        let as_dead_as_before = entry.before.failing && !row.health.takes_traffic();
        match row.tracks.as_ref().and_then(|tracked| self.snapshot.rows.get_key_value(tracked)) {
            _ if row.bits.unresolved() || depth > LONGEST_TRACK_CHAIN => true,
            Some((tracked, _)) if self.entries.get(tracked).is_some_and(returning) => {
                self.fit(tracked, depth + 1)
            }
            Some((_, tracked)) => {
                tracked.bits.effective() != Admin::Ready
                    || tracked.health.takes_traffic()
                    || entry.before.failing
            }
            None if row.check.is_none() => true,
            None => {
                row.bits.own() != Admin::Maint
                    && !self.must_rise(id, entry, row)
                    && (row.looks_passed() || as_dead_as_before)
            }
        }
    }

    /// With `fall 1` a server that has just left MAINT looks exactly like one that has passed,
    /// so it is marked down and has to rise on its own. HAProxy hides `fall` during MAINT.
    fn must_rise(&self, id: &RowId, entry: &RowRecord, row: &Row) -> bool {
        let ambiguous = row.check.is_some_and(|check| check.fall == 1) && row.health.takes_traffic();
        ambiguous
            && row.bits.own() == Admin::Drain
            && entry.strictest() == Admin::Maint
            && !self.seen_down.contains(id)
    }

    /// For each backend, the weight below which an active row must not return yet.
    fn barriers(&self) -> BTreeMap<&crate::model::ProxyName, u32> {
        let mut barriers = BTreeMap::<_, u32>::new();
        for (id, entry) in self.entries {
            let Some(row) = self.snapshot.rows.get(id).filter(|row| !row.backup) else { continue };
            let weight = if entry.lifecycle == RowLifecycle::Left || self.is_theirs(entry, row) {
                let stands_in = |(other, row_of): (&RowId, &Row)| {
                    other.backend == id.backend
                        && !row_of.backup
                        && row_of.usable()
                        && row_of.weight * CANARY_RATIO > row.weight
                };
                let missed =
                    entry.admin.baseline == Admin::Ready && !self.snapshot.rows.iter().any(stands_in);
                if missed { row.weight / CANARY_RATIO } else { 0 }
            } else if returning(entry) && !self.fit(id, 0) {
                row.weight
            } else {
                continue;
            };
            let barrier = barriers.entry(&id.backend).or_default();
            *barrier = weight.max(*barrier);
        }
        barriers
    }

    /// HAProxy 2.6 cannot be pinned in DRAIN, so there a new worker's MAINT is our own.
    fn is_our_pin(&self, entry: &RowRecord, row: &Row) -> bool {
        self.new_worker
            && self.has_pins
            && entry.is_held()
            && pinned_as(entry, self.snapshot) == row.bits.own()
            && !row.bits.config_disabled()
    }

    /// Somebody has made the row stricter than we did, so it is not ours to lift.
    fn is_theirs(&self, entry: &RowRecord, row: &Row) -> bool {
        let restoring = entry.lifecycle == RowLifecycle::Restoring;
        let stricter = row.bits.own() > entry.strictest() && !self.is_our_pin(entry, row);
        let newly_disabled =
            row.bits.own() == Admin::Maint && row.bits.config_disabled() && !entry.before.config_disabled;
        (restoring || returning(entry))
            && (stricter || (restoring && newly_disabled && entry.admin.want != Admin::Maint))
    }

    pub fn moves(&self) -> Moves {
        let mut moves = Moves::default();
        let barriers = self.barriers();
        let (mut mute, mut unmute, mut tighten, mut loosen) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (id, entry) in
            self.entries.iter().filter(|(id, entry)| entry.is_live() && (self.drives)(id, entry))
        {
            let Some(row) = self.snapshot.rows.get(id) else {
                // The config no longer has the server, so it takes no traffic and needs no restoring.
                moves.settled.extend(entry.from.map(|_| id.clone()));
                continue;
            };
            let now = row.bits.own();
            if self.is_theirs(entry, row) {
                moves.left.push((id.clone(), now));
                moves.freeing.insert(id.clone());
                continue;
            }
            let behind_heavier =
                !row.backup && barriers.get(&id.backend).is_some_and(|barrier| row.weight < *barrier);
            let waits = returning(entry) && (behind_heavier || !self.fit(id, 0));
            let goal = if waits {
                // Checks run in DRAIN. A row that was serving anyway is not taken out to wait.
                let serving = now == Admin::Ready && row.health.takes_traffic() && !self.new_worker;
                if serving { Admin::Ready } else { Admin::Drain }
            } else if entry.strictest() > entry.admin.want || self.is_our_pin(entry, row) {
                entry.admin.want
            } else {
                now.max(entry.admin.want)
            };
            let letting_go = !waits && (returning(entry) || entry.lifecycle == RowLifecycle::Restoring);
            let wanted_agent = match (entry.agent.is_some(), row.agent) {
                (true, Agent::Disabled) if letting_go => Some(&mut unmute),
                (true, Agent::Enabled) if !letting_go && entry.is_held() => Some(&mut mute),
                _ => None,
            };
            if goal == now && wanted_agent.is_none() && !waits && entry.from.is_some() {
                moves.settled.push(id.clone());
            }
            wanted_agent.into_iter().for_each(|list| list.push(id.clone()));
            if goal > now {
                tighten.push(((!row.backup, row.weight), id, goal));
                moves.lapsed.extend((entry.from.is_none() || (waits && self.new_worker)).then(|| id.clone()));
            } else if goal < now {
                loosen.push(((row.backup, Reverse(row.weight)), id, goal));
            } else if waits && self.must_rise(id, entry, row) {
                moves.commands.push(Command::MarkDown(id.clone()));
            }
            moves.waiting.extend(waits.then(|| id.clone()));
            moves.freeing.extend(letting_go.then(|| id.clone()));
        }
        // Backups and light rows leave first and return last, or for a moment they would take
        // the whole backend.
        tighten.sort();
        loosen.sort();
        moves.commands.extend(mute.into_iter().map(Command::DisableAgent));
        moves.commands.extend(tighten.into_iter().map(|(_, id, goal)| Command::SetState(id.clone(), goal)));
        moves.commands.extend(loosen.into_iter().map(|(_, id, goal)| Command::SetState(id.clone(), goal)));
        moves.commands.extend(unmute.into_iter().map(Command::EnableAgent));
        moves
    }

    /// The pins that belong in the state file once `freeing` has gone.
    pub fn pins(&self, freeing: &BTreeSet<RowId>) -> Vec<Pin> {
        let held = self.entries.iter().filter(|(id, entry)| entry.is_held() && !freeing.contains(id));
        let pin = |(id, entry): (&RowId, &RowRecord)| {
            let port = self.snapshot.rows.get(id)?.port;
            Some(Pin {
                row: id.clone(),
                state: pinned_as(entry, self.snapshot),
                port,
                mute_agent: entry.agent.is_some(),
            })
        };
        held.filter_map(pin).collect()
    }
}

/// Before 2.8 a DRAIN line raises a warning, and under `zero-warning` HAProxy would not start.
fn pinned_as(entry: &RowRecord, snapshot: &Snapshot) -> Admin {
    match if entry.admin.want == Admin::Ready { entry.strictest() } else { entry.admin.want } {
        Admin::Drain if snapshot.release() < (2, 8) => Admin::Maint,
        state => state,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        change::Setting,
        model::{AdminBits, Check, Health, StepNo},
        testing::{row, snapshot},
    };

    fn entry(from: Option<Admin>, want: Admin) -> RowRecord {
        let (owner, before) = (StepNo(1), row(1).baseline().condition);
        let admin = Setting { baseline: Admin::Ready, want, owner };
        RowRecord { admin, agent: None, before, last_step: owner, from, lifecycle: RowLifecycle::Live }
    }

    fn plan(rows: [(&'static str, Row); 3], entry: &RowRecord) -> (Vec<String>, Moves) {
        let snapshot = snapshot(rows);
        let entries = snapshot.rows.keys().map(|id| (id.clone(), entry.clone())).collect();
        let moves = Situation {
            entries: &entries,
            snapshot: &snapshot,
            drives: &|_, _| true,
            new_worker: false,
            has_pins: false,
            seen_down: &BTreeSet::new(),
        }
        .moves();
        (
            moves
                .commands
                .iter()
                .map(|command| command.to_string().replace("set server ", "").replace("state ", ""))
                .collect(),
            moves,
        )
    }

    fn backend(bits: u8, main_check: Option<Check>) -> [(&'static str, Row); 3] {
        let at = |row: Row| Row {
            bits: AdminBits(bits),
            health: if bits == 1 { Health::Down } else { Health::Up },
            ..row
        };
        [
            ("w/a-main", at(Row { check: main_check, ..row(100) })),
            ("w/b-backup", at(Row { backup: true, ..row(100) })),
            ("w/c-canary", at(row(5))),
        ]
    }

    #[test]
    fn light_rows_leave_first_and_return_last() {
        let (out, moves) = plan(backend(0, None), &entry(None, Admin::Maint));
        assert_eq!(out, ["w/b-backup maint", "w/c-canary maint", "w/a-main maint"]);
        assert_eq!(moves.lapsed.len(), 3);
        let (back, _) = plan(backend(1, None), &entry(Some(Admin::Maint), Admin::Ready));
        assert_eq!(back, ["w/a-main ready", "w/c-canary ready", "w/b-backup ready"]);
    }

    #[test]
    fn a_stale_pass_is_no_pass_and_the_canary_waits_for_the_main_server() {
        let back = entry(Some(Admin::Maint), Admin::Ready);
        let check = |score| Some(Check { last_passed: Some(true), score, rise: 2, fall: 3 });
        assert_eq!(
            plan(backend(1, check(0)), &back).0,
            ["w/a-main drain", "w/c-canary drain", "w/b-backup ready"]
        );
        assert_eq!(plan(backend(8, check(2)), &back).0, ["w/b-backup ready"]);
        assert_eq!(
            plan(backend(8, check(4)), &back).0,
            ["w/a-main ready", "w/c-canary ready", "w/b-backup ready"]
        );
    }

    #[test]
    fn planning_again_changes_nothing_and_a_stricter_state_is_left() {
        for want in [Admin::Drain, Admin::Maint] {
            let (commands, moves) = plan(backend(1, None), &entry(Some(Admin::Ready), want));
            assert_eq!((commands.len(), moves.settled.len()), (0, 3));
        }
    }
}
