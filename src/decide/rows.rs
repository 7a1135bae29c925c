//! From what a change wants of a node's rows and what the node shows, the commands to send now.
//! It gives the right answer after any crash or reload, and deciding again after the commands took
//! effect gives no commands.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use super::{
    fitness::{CANARY_RATIO, Evidence, Fitness, Judge},
    pins, weights,
};
use crate::{
    change::{Hold, Holds, Lifecycle},
    model::{Admin, Agent, Command, Field, HoldId, ProxyName, Row, RowId, Snapshot, Value},
};

pub struct Situation<'a> {
    pub holds: &'a Holds,
    pub snapshot: &'a Snapshot,
    /// Whether this process is to move the row.
    pub drives: &'a dyn Fn(&RowId, &Hold) -> bool,
    /// The holds have not been confirmed on this worker yet.
    pub new_worker: bool,
    pub has_pins: bool,
    /// An earlier write may still land.
    pub in_doubt: bool,
    pub evidence: &'a Evidence,
    /// The strictest state that another change keeps a row in.
    pub kept_by_others: &'a dyn Fn(&RowId) -> Admin,
    /// The same, without a state that is still to come.
    pub held_by_others: &'a dyn Fn(&RowId) -> Admin,
}

#[derive(Debug, Default)]
pub struct Moves {
    pub commands: Vec<Command>,
    /// Holds that were in place and no longer are.
    pub lapsed: Vec<RowId>,
    /// Holds whose intent the snapshot shows fulfilled.
    pub settled: Vec<HoldId>,
    /// Rows on their way back that have to pass a check, or wait for a heavier row that has to.
    pub waiting: Vec<RowId>,
    pub left: Vec<(HoldId, Value)>,
    /// Rows that are being let go now, whose pins must go first.
    pub letting_go: BTreeSet<RowId>,
}

impl Situation<'_> {
    fn judge(&self) -> Judge<'_> {
        Judge { holds: self.holds, snapshot: self.snapshot, evidence: self.evidence }
    }

    /// The weight with which the row is to serve.
    fn weight(&self, id: &RowId, row: &Row) -> u32 {
        let proving =
            self.holds.live(id, Field::Ramp).filter(|ramp| weights::is_weightless(id, ramp, row, self.holds));
        proving.and_then(|ramp| ramp.weight(row.configured_weight)).unwrap_or(row.weight)
    }

    /// For each backend, the weight below which an active row must not return yet.
    fn barriers(&self) -> BTreeMap<&ProxyName, u32> {
        let mut barriers = BTreeMap::<_, u32>::new();
        for (id, hold) in self.holds.states() {
            let Some(row) = self.snapshot.rows.get(id).filter(|row| !row.backup) else { continue };
            let weight = if hold.lifecycle == Lifecycle::Left || self.is_theirs(id, hold, row) {
                let missed = hold.baseline.admin() == Admin::Ready
                    && !row.usable()
                    && !self.judge().has_stand_in(id, row, |_, it| it.usable());
                if missed { row.weight / CANARY_RATIO } else { 0 }
            } else if hold.is_returning() && self.judge().fitness(id) != Fitness::Fit {
                self.weight(id, row)
            } else {
                continue;
            };
            let barrier = barriers.entry(&id.backend).or_default();
            *barrier = weight.max(*barrier);
        }
        barriers
    }

    /// Not every DRAIN can be pinned as one, so a new worker's MAINT may be our own.
    fn is_our_pin(&self, id: &RowId, hold: &Hold, row: &Row) -> bool {
        // At a first write, the worker may be older than the pin.
        let is_first_write = hold.from == Some(hold.baseline) && !hold.is_leaving();
        self.new_worker
            && self.has_pins
            && (!is_first_write || self.snapshot.has_loaded(row))
            && hold.is_out()
            && (self.kept_by_others)(id) < row.bits.own()
            && pins::pinned_as(id, hold, self.snapshot) == row.bits.own()
            && !row.bits.config_disabled()
    }

    /// Somebody has made the row stricter than we did, so it is not ours to lift.
    fn is_theirs(&self, id: &RowId, hold: &Hold, row: &Row) -> bool {
        let stricter = row.bits.own() > hold.strictest() && !self.is_our_pin(id, hold, row);
        let restoring = hold.lifecycle == Lifecycle::Restoring;
        hold.is_leaving()
            && !hold.passes
            && (stricter
                || (restoring && hold.finds_newly_disabled(row) && hold.want.admin() != Admin::Maint))
    }

    fn loosening(&self, id: &RowId, goal: Admin) -> Vec<Command> {
        let (row, set) = (&self.snapshot.rows[id], |state| Command::SetState(id.clone(), state));
        match goal {
            // HAProxy calls a server up as it leaves MAINT, and would let sticky clients in.
            Admin::Drain if row.check.is_some() => vec![set(goal), Command::MarkDown(id.clone())],
            // Only a server that goes from MAINT to READY has its `slowstart` and its `on-marked-up`.
            Admin::Ready if self.judge().returns_as_by_hand(id) => {
                vec![set(Admin::Maint), set(goal), Command::MarkUp(id.clone())]
            }
            _ => vec![set(goal)],
        }
    }

    pub fn moves(&self) -> Moves {
        let mut moves = Moves::default();
        let barriers = self.barriers();
        let (mut mute, mut unmute, mut tighten, mut loosen) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (id, hold) in self.holds.states().iter().filter(|(id, hold)| (self.drives)(id, hold)) {
            let row = self.snapshot.rows.get(id);
            // A late write could undo a loosening or a letting go, and would pass for a colleague's.
            let may_settle = !(self.in_doubt && (hold.is_leaving() || hold.is_loosening()));
            let agent = self.holds.live(id, Field::Agent);
            let on_the_move = || {
                [Some(hold), agent]
                    .into_iter()
                    .flatten()
                    .filter(|it| it.from.is_some())
                    .map(|it| HoldId::new(id, it.field()))
            };

            let Some(row) = row.filter(|_| hold.is_live()) else {
                // The config no longer has the server, so it takes no traffic and needs no restoring.
                if hold.is_live() && self.snapshot.odd(id).is_none() {
                    moves.settled.extend(on_the_move().filter(|_| may_settle));
                    moves.letting_go.extend(hold.is_leaving().then(|| id.clone()));
                }
                continue;
            };
            let (now, want) = (row.bits.own(), hold.want.admin());
            if self.is_theirs(id, hold, row) {
                moves.left.push((HoldId::new(id, Field::State), Value::State(now)));
                moves.letting_go.insert(id.clone());
                let is_muted = agent.is_some_and(Hold::is_leaving) && row.agent == Agent::Disabled;
                unmute.extend(is_muted.then(|| id.clone()));
                continue;
            }
            let behind_heavier = !row.backup
                && barriers.get(&id.backend).is_some_and(|barrier| self.weight(id, row) < *barrier);
            let fitness = if hold.is_returning() { self.judge().fitness(id) } else { Fitness::Fit };
            let waits = hold.is_returning() && (behind_heavier || fitness != Fitness::Fit);
            let goal = if waits {
                // Checks run in DRAIN. A row that was serving anyway is not taken out to wait, nor is the last one.
                let is_the_last =
                    || self.snapshot.backend(&id.backend).all(|(other, it)| it.usable() == (other == id));
                let serving =
                    now == Admin::Ready && row.health.takes_traffic() && (!self.new_worker || is_the_last());
                if serving { Admin::Ready } else { Admin::Drain }
            } else if hold.passes {
                if hold.strictest() > want && !hold.finds_newly_disabled(row) {
                    now.min(want.max((self.held_by_others)(id)))
                } else {
                    now
                }
            } else if hold.strictest() > want || self.is_our_pin(id, hold, row) {
                want
            } else if now < want && hold.is_confirmed() {
                want.max((self.kept_by_others)(id))
            } else {
                now.max(want)
            };
            // An agent that says `ready` would return a light row before its turn.
            let wanted_agent = match agent
                .filter(|it| !it.passes)
                .map(|it| if it.is_leaving() { Agent::Enabled } else { Agent::Disabled })
            {
                Some(_) if waits && behind_heavier && now != Admin::Ready => Some(Agent::Disabled),
                wanted => wanted.filter(|_| !waits),
            };
            let switch = match (wanted_agent, row.agent) {
                (Some(Agent::Enabled), Agent::Disabled) => Some(&mut unmute),
                (Some(Agent::Disabled), Agent::Enabled) => Some(&mut mute),
                _ => None,
            };
            if goal == now && switch.is_none() && !waits && may_settle {
                moves.settled.extend(on_the_move());
            }
            switch.into_iter().for_each(|list| list.push(id.clone()));
            match fitness {
                _ if goal > now => {
                    tighten.push(((!row.backup, row.weight), id, goal));
                    moves
                        .lapsed
                        .extend((hold.from.is_none() || (waits && self.new_worker)).then(|| id.clone()));
                }
                _ if goal < now => {
                    loosen.push(((row.backup, Reverse(self.weight(id, row))), id, goal));
                }
                Fitness::Needs(Command::EnableAgent(_) | Command::MarkAgentDown(_)) if behind_heavier => {}
                // A tracker's needs are those of the tracked row, which speaks for itself.
                Fitness::Needs(command) if row.tracks.is_none() => moves.commands.push(command),
                Fitness::Needs(_) | Fitness::Fit | Fitness::Unfit => {}
            }
            moves.waiting.extend(waits.then(|| id.clone()));
            moves.letting_go.extend((hold.is_leaving() && !waits).then(|| id.clone()));
        }
        // Backups and light rows leave first and return last, or for a moment they would take
        // the whole backend.
        tighten.sort();
        loosen.sort();
        moves.commands.extend(mute.into_iter().map(Command::DisableAgent));
        moves.commands.extend(tighten.into_iter().map(|(_, id, goal)| Command::SetState(id.clone(), goal)));
        moves.commands.extend(loosen.into_iter().flat_map(|(_, id, goal)| self.loosening(id, goal)));
        moves.commands.extend(unmute.into_iter().map(Command::EnableAgent));
        weights::add_moves(self, &mut moves);
        moves
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{AdminBits, Check, Health, StepNo},
        testing::{row, snapshot},
    };

    fn entry(from: Option<Admin>, want: Admin) -> Hold {
        let (owner, before) = (StepNo(1), row(1).condition());
        Hold {
            baseline: Value::State(Admin::Ready),
            want: Value::State(want),
            from: from.map(Value::State),
            before,
            owner,
            last_step: owner,
            earlier: None,
            lifecycle: Lifecycle::Live,
            passes: false,
        }
    }

    fn plan(rows: [(&'static str, Row); 3], entry: &Hold) -> (Vec<String>, Moves) {
        plan_with(&mut Evidence::default(), rows, entry)
    }

    fn plan_with(
        evidence: &mut Evidence,
        rows: [(&'static str, Row); 3],
        entry: &Hold,
    ) -> (Vec<String>, Moves) {
        let snapshot = snapshot(rows);
        let holds = snapshot.rows.keys().map(|id| (id.clone(), entry.clone())).collect();
        evidence.observe(&holds, &snapshot);
        let moves = Situation {
            holds: &holds,
            kept_by_others: &|_| Admin::Ready,
            held_by_others: &|_| Admin::Ready,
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
            ["w/a-main drain", "w/a-main health down", "w/c-canary drain", "w/b-backup ready"]
        );
        let evidence = &mut Evidence::default();
        assert_eq!(plan_with(evidence, backend(8, check(2)), &back).0, ["w/b-backup ready"]);
        assert_eq!(
            plan_with(evidence, backend(8, check(4)), &back).0,
            [
                "w/a-main maint",
                "w/a-main ready",
                "w/a-main health up",
                "w/c-canary ready",
                "w/b-backup ready"
            ]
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
