//! Whether a returning row would take only requests that it can serve.

use std::collections::BTreeSet;

use crate::{
    change::{Hold, Holds},
    model::{Admin, Agent, AgentWord, Command, Field, Row, RowId, Snapshot},
};

/// A row this many times lighter than its neighbour cannot take that neighbour's traffic.
pub const CANARY_RATIO: u32 = 4;

/// HAProxy calls a server up when it leaves MAINT, and keeps its last results. So a pass is fresh
/// only if the row has been seen without one since.
#[derive(Debug, Default)]
pub struct Evidence {
    unproven: BTreeSet<RowId>,
    /// Rows whose agent has to say `up` again.
    agent_doubted: BTreeSet<RowId>,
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
    }

    pub fn sent(&mut self, command: &Command) {
        if let Command::MarkAgentDown(id) = command {
            self.agent_doubted.insert(id.clone());
        }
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
            _ if hold.before.failing && !up => Fitness::Fit,
            (Some(_), _) if from_maint && row.looks_passed() && !self.evidence.unproven.contains(id) => {
                Fitness::Needs(Command::MarkDown(id.clone()))
            }
            // A row that is down by its agent's old word rises only once the agent is heard again.
            (Some(check), _) if !row.looks_passed() && (up || check.score < check.rise.max(1)) => {
                Fitness::Unfit
            }
            (_, Agent::Disabled) if muted => Fitness::Needs(Command::EnableAgent(id.clone())),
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
