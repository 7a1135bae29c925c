//! Whether a returning row would take only requests that it can serve.

use std::collections::BTreeSet;
use std::{collections::BTreeMap, time::Duration};

use crate::model::Saved;
use crate::{
    change::{Hold, Holds},
    model::{Admin, Agent, AgentWord, Command, Field, Row, RowId, Snapshot},
};

/// A row this many times lighter than its neighbour cannot take that neighbour's traffic.
pub const CANARY_RATIO: u32 = 4;

/// A row that failed before the change, and is marked down, shows no new failure. It has this long to show a pass.
const HOPE: Duration = Duration::from_secs(3);

/// HAProxy calls a server up when it leaves MAINT, and keeps its last results. So a pass is fresh
/// only if the row has been seen without one since.
#[derive(Debug, Default)]
pub struct Evidence {
    unproven: BTreeSet<RowId>,
    /// Rows whose agent has to say `up` again.
    agent_doubted: BTreeSet<RowId>,
    /// Rows that we have marked down, with the worker's age then.
    marked_down: BTreeMap<RowId, Duration>,
    /// Those among them whose last result has been a failure since.
    has_failed: BTreeSet<RowId>,
    /// Rows that the operator lets return while they are down.
    excused: BTreeSet<RowId>,
}

impl Evidence {
    pub fn observe(&mut self, holds: &Holds, snapshot: &Snapshot) {
        let holds = holds.states();
        let returning = |id: &RowId| holds.get(id).is_some_and(Hold::is_returning);
        let out_of_maint = |id: &RowId| snapshot.rows.get(id).filter(|row| row.bits.own() != Admin::Maint);
        self.unproven.retain(|id| returning(id) && out_of_maint(id).is_some());
        self.agent_doubted.retain(|id| returning(id) && out_of_maint(id).is_some());
        let unproven = |id: &&RowId| returning(id) && out_of_maint(id).is_some_and(|row| !row.looks_passed());
        self.unproven.extend(holds.keys().filter(unproven).cloned());
        self.marked_down.retain(|id, _| returning(id) && out_of_maint(id).is_some());
        self.has_failed.retain(|id| self.marked_down.contains_key(id));
        self.has_failed.extend(self.marked_down.keys().filter(|id| snapshot.rows[*id].has_failed()).cloned());
        self.excused.retain(returning);
    }

    pub fn sent(&mut self, command: &Command, after: &Snapshot) {
        match command {
            Command::MarkAgentDown(id) => drop(self.agent_doubted.insert(id.clone())),
            Command::MarkDown(id) => drop(self.marked_down.entry(id.clone()).or_insert(after.uptime)),
            _ => {}
        }
    }

    /// Returns whether any of them was not excused yet.
    pub fn excuse(&mut self, rows: &[RowId]) -> bool {
        rows.iter().filter(|row| self.excused.insert((*row).clone())).count() > 0
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Fitness {
    Fit,
    Unfit,
    /// Unfit, and only this command can lead to evidence.
    Needs(Command),
}

pub struct Judge<'a> {
    pub holds: &'a Holds,
    pub snapshot: &'a Snapshot,
    pub evidence: &'a Evidence,
}

impl Judge<'_> {
    pub fn fitness(&self, id: &RowId) -> Fitness {
        let takes_nothing = |row: &Row| {
            row.bits.own() != Admin::Maint && (!row.health.takes_traffic() || row.bits.unresolved())
        };
        if self.evidence.excused.contains(id) && self.snapshot.rows.get(id).is_some_and(takes_nothing) {
            return Fitness::Fit;
        }
        // A tracker's health is that of the row at the end of its chain.
        for (id, row) in self.snapshot.chain(id) {
            let Some(hold) = self.holds.states().get(id).filter(|hold| hold.is_returning()) else { break };
            let tracked = row.tracks.as_ref().and_then(|tracked| self.snapshot.rows.get_key_value(tracked));
            let fit = match tracked {
                // An empty slot takes nothing. It matters if it was a machine that nothing replaces.
                _ if row.bits.unresolved() => {
                    row.backup
                        || !hold.before.had_address()
                        || self.has_stand_in(id, row, |_, it| !it.bits.unresolved())
                }
                Some((tracked, _)) if self.holds.states().get(tracked).is_some_and(Hold::is_returning) => {
                    continue;
                }
                Some((_, tracked)) => {
                    tracked.bits.effective() != Admin::Ready
                        || tracked.health.takes_traffic()
                        || hold.before.failing
                }
                None => return self.by_own_checks(id, hold, row),
            };
            return if fit { Fitness::Fit } else { Fitness::Unfit };
        }
        Fitness::Fit
    }

    /// Whether another active row of the backend that `counts` is heavy enough to take its traffic.
    pub fn has_stand_in(&self, id: &RowId, row: &Row, counts: impl Fn(&RowId, &Row) -> bool) -> bool {
        let mut others = self.snapshot.backend(&id.backend).filter(|(other, it)| *other != id && !it.backup);
        others.any(|(other, it)| counts(other, it) && it.weight * CANARY_RATIO > row.weight)
    }

    /// One fresh pass is more than a return by hand asks for. After a failure the row has to rise.
    fn has_passed_once(&self, id: &RowId, row: &Row) -> bool {
        let Evidence { marked_down, has_failed, .. } = self.evidence;
        row.agent == Agent::None
            && row.check.is_some_and(|check| check.score > 0 && check.last_passed == Some(true))
            && marked_down.contains_key(id)
            && !has_failed.contains(id)
    }

    fn may_yet_pass(&self, id: &RowId, row: &Row) -> bool {
        self.evidence.marked_down.get(id).is_some_and(|at| {
            self.snapshot.uptime < *at + HOPE || row.check.is_some_and(|check| check.score > 0)
        })
    }

    /// A database's machine is in the pools of both roles, and passes one check. The row's failure is of that
    /// kind if its address passes in another backend, and one of the two failed before the change.
    fn has_another_role(&self, id: &RowId, hold: &Hold, row: &Row) -> bool {
        let passes = |(other, theirs): (&RowId, &Hold)| {
            (hold.before.failing || theirs.before.failing)
                && other.backend != id.backend
                && self.snapshot.rows.get(other).is_some_and(|it| {
                    it.address() == row.address()
                        && it.check.is_some()
                        && (it.looks_passed() || self.has_passed_once(other, it))
                })
        };
        row.has_failed() && !row.health.takes_traffic() && self.holds.states().iter().any(passes)
    }

    /// Whether a row that has proved itself in DRAIN goes back through MAINT. That would cut the sessions of one
    /// that has any, and from HAProxy 3.3 leaves one with an agent down.
    pub fn returns_as_by_hand(&self, id: &RowId) -> bool {
        let (row, hold) = (&self.snapshot.rows[id], &self.holds.states()[id]);
        let is_unused = row.sessions == 0 && !row.was_used_within(Duration::from_secs(1));
        let has_passed = if row.health.takes_traffic() {
            row.looks_passed() && is_unused
        } else {
            self.has_passed_once(id, row)
        };
        (row.bits.own(), hold.strictest()) == (Admin::Drain, Admin::Maint)
            && row.check.is_some()
            && row.agent == Agent::None
            && has_passed
    }

    fn by_own_checks(&self, id: &RowId, hold: &Hold, row: &Row) -> Fitness {
        let muted = self.holds.live(id, Field::Agent).is_some() && row.agent != Agent::None;
        if row.check.is_none() && !muted {
            return Fitness::Fit;
        }
        let (own, up) = (row.bits.own(), row.health.takes_traffic());
        let from_maint = own == Admin::Drain && hold.strictest() == Admin::Maint;
        let doubted = self.evidence.agent_doubted.contains(id);
        match (row.check, row.agent) {
            _ if own == Admin::Maint => Fitness::Unfit,
            _ if self.has_passed_once(id, row) || self.has_another_role(id, hold, row) => Fitness::Fit,
            _ if hold.before.failing && !up && !self.may_yet_pass(id, row) => Fitness::Fit,
            (Some(_), _) if from_maint && row.looks_passed() && !self.evidence.unproven.contains(id) => {
                Fitness::Needs(Command::MarkDown(id.clone()))
            }
            // A row that is down by its agent's old word rises only once the agent is heard again.
            (Some(check), _) if !row.looks_passed() && (up || check.score < check.rise.max(1)) => {
                Fitness::Unfit
            }
            (_, Agent::Disabled)
                if muted
                    && (own != Admin::Ready
                        || self.holds.live(id, Field::Agent).is_some_and(Hold::is_leaving)) =>
            {
                Fitness::Needs(Command::EnableAgent(id.clone()))
            }
            (_, Agent::Enabled) if muted && row.agent_word == AgentWord::NotAskedYet => Fitness::Unfit,
            (_, Agent::Enabled)
                if muted && row.agent_word == AgentWord::Health && own == Admin::Drain && up && !doubted =>
            {
                Fitness::Needs(Command::MarkAgentDown(id.clone()))
            }
            _ if up => Fitness::Fit,
            _ => Fitness::Unfit,
        }
    }
}

/// How far the rows are from being up. It falls with each pass.
pub fn checks_to_pass(rows: &[RowId], snapshot: &Snapshot) -> usize {
    let missing =
        |id| snapshot.rows.get(id)?.check.map(|check| check.rise.saturating_sub(check.score) as usize);
    rows.iter().map(|id| 1 + missing(id).unwrap_or(0)).sum()
}

/// Rows that read as passed, perhaps only because a dump has saved that. Those of a backend in use are left alone.
pub fn passed_in_a_dump<'a>(snapshot: &'a Snapshot, saved: &'a Saved) -> impl Iterator<Item = &'a RowId> {
    let in_use = BTreeSet::from_iter(
        snapshot
            .rows
            .iter()
            .filter(|(_, row)| row.was_used_within(Duration::from_secs(1)))
            .map(|(id, _)| &id.backend),
    );
    let is_stale = move |(id, row): &(&RowId, &Row)| {
        let is_loaded = saved.contains_key(id) || snapshot.has_loaded(row);
        is_loaded
            && row.usable()
            && row.check.is_some_and(|check| check.last_passed == Some(true))
            && !in_use.contains(&id.backend)
    };
    snapshot.rows.iter().filter(is_stale).map(|(id, _)| id)
}
