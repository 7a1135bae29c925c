//! From what a change wants of a node's rows and what the node shows, the commands to send now.
//! It gives the right answer after any crash or reload, and deciding again after the commands took
//! effect gives no commands.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use super::{
    fitness::{CANARY_RATIO, Evidence, Fitness, Judge},
    pins,
};
use crate::{
    change::{RowLifecycle, RowRecord},
    model::{Admin, Agent, Command, ProxyName, Row, RowId, Snapshot},
};

pub struct Situation<'a> {
    pub records: &'a BTreeMap<RowId, RowRecord>,
    pub snapshot: &'a Snapshot,
    /// Whether this process is to move the row.
    pub drives: &'a dyn Fn(&RowId, &RowRecord) -> bool,
    /// The holds have not been confirmed on this worker yet.
    pub new_worker: bool,
    pub has_pins: bool,
    /// An earlier write may still land.
    pub in_doubt: bool,
    pub evidence: &'a Evidence,
}

#[derive(Debug, Default)]
pub struct Moves {
    pub commands: Vec<Command>,
    /// Holds that were in place and no longer are.
    pub lapsed: Vec<RowId>,
    /// Rows whose intent the snapshot shows fulfilled.
    pub settled: Vec<RowId>,
    /// The same for their weights.
    pub weighed: Vec<RowId>,
    /// Rows on their way back that have to pass a check, or wait for a heavier row that has to.
    pub waiting: Vec<RowId>,
    pub left: Vec<(RowId, Admin)>,
    /// Rows that are being let go now, whose pins must go first.
    pub freeing: BTreeSet<RowId>,
}

impl Situation<'_> {
    fn judge(&self) -> Judge<'_> {
        Judge { records: self.records, snapshot: self.snapshot, evidence: self.evidence }
    }

    /// For each backend, the weight below which an active row must not return yet.
    fn barriers(&self) -> BTreeMap<&ProxyName, u32> {
        let mut barriers = BTreeMap::<_, u32>::new();
        for (id, record) in self.records {
            let Some(row) = self.snapshot.rows.get(id).filter(|row| !row.backup) else { continue };
            let weight = if record.lifecycle == RowLifecycle::Left || self.is_theirs(id, record, row) {
                let missed = record.admin.baseline == Admin::Ready
                    && !row.usable()
                    && !self.judge().has_stand_in(id, row, |_, it| it.usable());
                if missed { row.weight / CANARY_RATIO } else { 0 }
            } else if record.is_returning() && self.judge().fitness(id) != Fitness::Fit {
                row.weight
            } else {
                continue;
            };
            let barrier = barriers.entry(&id.backend).or_default();
            *barrier = weight.max(*barrier);
        }
        barriers
    }

    /// Not every DRAIN can be pinned as one, so a new worker's MAINT may be our own.
    fn is_our_pin(&self, id: &RowId, record: &RowRecord, row: &Row) -> bool {
        self.new_worker
            && self.has_pins
            && record.is_held()
            && pins::pinned_as(id, record, self.snapshot) == row.bits.own()
            && !row.bits.config_disabled()
    }

    /// Somebody has made the row stricter than we did, so it is not ours to lift.
    fn is_theirs(&self, id: &RowId, record: &RowRecord, row: &Row) -> bool {
        let stricter = row.bits.own() > record.strictest() && !self.is_our_pin(id, record, row);
        let newly_disabled =
            row.bits.own() == Admin::Maint && row.bits.config_disabled() && !record.before.config_disabled;
        let restoring = record.lifecycle == RowLifecycle::Restoring;
        record.is_leaving()
            && (stricter || (restoring && newly_disabled && record.admin.want != Admin::Maint))
    }

    pub fn moves(&self) -> Moves {
        let mut moves = Moves::default();
        let (barriers, mut unproven) = (self.barriers(), Vec::new());
        let (mut mute, mut unmute, mut tighten, mut loosen) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (id, record) in self.records.iter().filter(|(id, record)| (self.drives)(id, record)) {
            let row = self.snapshot.rows.get(id);
            // A late write could undo the letting go, and nobody would repair that.
            let may_settle = !(self.in_doubt && record.is_leaving());
            if record.lifecycle == RowLifecycle::Left && record.agent.is_some() {
                match row.map(|row| row.agent) {
                    Some(Agent::Disabled) => unmute.push(id.clone()),
                    _ => moves.settled.push(id.clone()),
                }
            }
            let Some(row) = row.filter(|_| record.is_live()) else {
                // The config no longer has the server, so it takes no traffic and needs no restoring.
                if record.is_live() && self.snapshot.odd(id).is_none() {
                    moves.settled.extend(record.from.filter(|_| may_settle).map(|_| id.clone()));
                    moves.freeing.extend(record.is_leaving().then(|| id.clone()));
                }
                continue;
            };
            let (now, want) = (row.bits.own(), record.admin.want);
            if self.is_theirs(id, record, row) {
                moves.left.push((id.clone(), now));
                moves.freeing.insert(id.clone());
                unmute.extend((record.agent.is_some() && row.agent == Agent::Disabled).then(|| id.clone()));
                continue;
            }
            let behind_heavier =
                !row.backup && barriers.get(&id.backend).is_some_and(|barrier| row.weight < *barrier);
            let fitness = if record.is_returning() { self.judge().fitness(id) } else { Fitness::Fit };
            let waits = record.is_returning() && (behind_heavier || fitness != Fitness::Fit);
            let goal = if waits {
                // Checks run in DRAIN. A row that was serving anyway is not taken out to wait.
                let serving = now == Admin::Ready && row.health.takes_traffic() && !self.new_worker;
                if serving { Admin::Ready } else { Admin::Drain }
            } else if record.strictest() > want || self.is_our_pin(id, record, row) {
                want
            } else {
                now.max(want)
            };
            // An agent that says `ready` would return a light row before its turn.
            let wanted_agent = match record.agent.map(|agent| agent.want) {
                Some(_) if waits && behind_heavier && now != Admin::Ready => Some(Agent::Disabled),
                wanted => wanted.filter(|_| !waits),
            };
            let switch = match (wanted_agent, row.agent) {
                (Some(Agent::Enabled), Agent::Disabled) => Some(&mut unmute),
                (Some(Agent::Disabled), Agent::Enabled) => Some(&mut mute),
                _ => None,
            };
            if goal == now && switch.is_none() && !waits && record.from.is_some() && may_settle {
                moves.settled.push(id.clone());
            }
            switch.into_iter().for_each(|list| list.push(id.clone()));
            match fitness {
                _ if goal > now => {
                    tighten.push(((!row.backup, row.weight), id, goal));
                    moves
                        .lapsed
                        .extend((record.from.is_none() || (waits && self.new_worker)).then(|| id.clone()));
                }
                _ if goal < now => {
                    loosen.push(((row.backup, Reverse(row.weight)), id, goal));
                    // `init-state fully-up` leaves a hold looking passed, and its return would believe that.
                    let stays_held = goal == Admin::Drain && !record.is_returning();
                    let may_look_passed = row.check.is_some() && self.snapshot.release() >= (3, 1);
                    unproven.extend((stays_held && may_look_passed).then(|| id.clone()));
                }
                Fitness::Needs(Command::EnableAgent(_) | Command::MarkAgentDown(_)) if behind_heavier => {}
                // A tracker's needs are those of the tracked row, which speaks for itself.
                Fitness::Needs(command) if row.tracks.is_none() => moves.commands.push(command),
                Fitness::Needs(_) | Fitness::Fit | Fitness::Unfit => {}
            }
            moves.waiting.extend(waits.then(|| id.clone()));
            moves.freeing.extend((record.is_leaving() && !waits).then(|| id.clone()));
        }
        // Backups and light rows leave first and return last, or for a moment they would take
        // the whole backend.
        tighten.sort();
        loosen.sort();
        moves.commands.extend(mute.into_iter().map(Command::DisableAgent));
        moves.commands.extend(tighten.into_iter().map(|(_, id, goal)| Command::SetState(id.clone(), goal)));
        moves.commands.extend(loosen.into_iter().map(|(_, id, goal)| Command::SetState(id.clone(), goal)));
        moves.commands.extend(unproven.into_iter().map(Command::MarkDown));
        moves.commands.extend(unmute.into_iter().map(Command::EnableAgent));
        moves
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
        RowRecord {
            admin,
            agent: None,
            before,
            last_step: owner,
            earlier: None,
            from,
            lifecycle: RowLifecycle::Live,
        }
    }

    fn plan(rows: [(&'static str, Row); 3], entry: &RowRecord) -> (Vec<String>, Moves) {
        plan_with(&mut Evidence::default(), rows, entry)
    }

    fn plan_with(
        evidence: &mut Evidence,
        rows: [(&'static str, Row); 3],
        entry: &RowRecord,
    ) -> (Vec<String>, Moves) {
        let snapshot = snapshot(rows);
        let records = snapshot.rows.keys().map(|id| (id.clone(), entry.clone())).collect();
        evidence.observe(&records, &snapshot);
        let moves = Situation {
            records: &records,
            snapshot: &snapshot,
            drives: &|_, _| true,
            new_worker: false,
            has_pins: false,
            in_doubt: false,
            evidence,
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
        let evidence = &mut Evidence::default();
        assert_eq!(plan_with(evidence, backend(8, check(2)), &back).0, ["w/b-backup ready"]);
        assert_eq!(
            plan_with(evidence, backend(8, check(4)), &back).0,
            ["w/a-main ready", "w/c-canary ready", "w/b-backup ready"]
        );
    }

    #[test]
    fn a_server_that_starts_fully_up_is_marked_down_and_has_to_rise() {
        let fully_up = Some(Check { last_passed: Some(true), score: 4, rise: 2, fall: 3 });
        let (commands, moves) = plan(backend(8, fully_up), &entry(Some(Admin::Maint), Admin::Ready));
        assert_eq!(
            (commands, moves.waiting.len()),
            (vec!["w/a-main health down".into(), "w/b-backup ready".into()], 2)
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
