//! Health and agent checks. None is scheduled: those that fell due are run when somebody looks.

use std::time::Duration;

use super::{AgentSays, Origins, server::Servers};
use crate::model::{Admin, Period};

/// After this many rounds with nothing else changing, a further check changes nothing.
pub const ROUNDS_TO_SETTLE: u32 = 8;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Probe {
    Health,
    Agent,
}

impl Servers {
    /// Runs the checks of one server that fall after `from` and by `to`, both being ages of the worker.
    pub fn run_checks(&mut self, at: usize, from: Duration, to: Duration, origins: &Origins) {
        let count = self.all.len();
        // HAProxy spreads the first checks over one interval, in the order of the config.
        let times = |inter: Option<Period>| {
            inter.into_iter().flat_map(move |inter| {
                let (inter, from) = (inter.0.as_micros(), from.as_micros());
                let first = 1 + inter * at as u128 / count as u128;
                let passed = if from < first { 0 } else { (from - first) / inter + 1 };
                let rounds = passed..passed + u128::from(ROUNDS_TO_SETTLE);
                rounds.map(move |round| first + round * inter).take_while(move |time| *time <= to.as_micros())
            })
        };
        let line = &self[at].line;
        let health = times(line.check.map(|check| check.inter)).map(|time| (time, Probe::Health));
        let mut due: Vec<_> = health.chain(times(line.agent).map(|time| (time, Probe::Agent))).collect();
        due.sort();
        for (_, probe) in due {
            match probe {
                Probe::Health => self.check_health(at, origins),
                Probe::Agent => self.ask_agent(at, origins),
            }
        }
    }

    fn check_health(&mut self, at: usize, origins: &Origins) {
        let server = &mut self.all[at];
        if !server.check_enabled || server.check_paused {
            return;
        }
        let passed = server.origin.is_some_and(|origin| origins.passes_check(origin, server.line.as_primary));
        let rise = server.line.rise_and_fall().0;
        server.last_check = Some(passed);
        server.health = match passed {
            true if server.health + 1 >= rise => server.full_health(),
            true => server.health + 1,
            false if server.health > rise => server.health - 1,
            false => 0,
        };
        if passed {
            self.consider_up(at);
        } else if server.health == 0 {
            self.set_up(at, false);
        }
    }

    fn ask_agent(&mut self, at: usize, origins: &Origins) {
        let server = &mut self.all[at];
        let Some(origin) =
            server.origin.filter(|origin| server.agent_enabled && !origins.dead.contains(origin))
        else {
            return;
        };
        server.agent_heard = true;
        match origins.agents.get(&origin).copied().unwrap_or_default() {
            AgentSays::Up => {
                server.agent_up = true;
                self.consider_up(at);
            }
            AgentSays::Down => {
                server.agent_up = false;
                self.set_up(at, false);
            }
            AgentSays::Ready => self.set_admin(at, Admin::Ready),
            AgentSays::Drain => self.set_admin(at, Admin::Drain),
            AgentSays::Maint => self.set_admin(at, Admin::Maint),
        }
    }

    fn consider_up(&mut self, at: usize) {
        let server = &self[at];
        if server.tracks.is_none_or(|tracked| self[tracked].up)
            && (!server.check_enabled || server.health >= server.line.rise_and_fall().0)
            && (!server.agent_enabled || server.agent_up)
        {
            self.set_up(at, true);
        }
    }
}
