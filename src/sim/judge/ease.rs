//! Whether a run had any reason to fail.

use super::{Judge, account::Phase};
use crate::sim::{
    command::{Release, Verb, flag},
    fleet::Fleet,
    haproxy::Balance,
    scenario::NodeTrait,
    trace::Pid,
};

/// More routine faults than this in one run may use up its patience.
const MOST_ROUTINE_FAULTS: usize = 3;

impl Judge {
    pub(super) fn had_it_easy(&self, pid: Pid, fleet: &Fleet) -> bool {
        let run = self.run(pid);
        let Some(account) = self.accounts.get(&run.command.change) else { return false };
        let backends = || fleet.machines.values().take(1).flat_map(|machine| &machine.config.backends);
        let plain_rows = backends().flat_map(|it| &it.servers).all(|line| {
            line.origin.is_some_and(|it| fleet.origins.passes_check(it, line.as_primary)) && !line.disabled
        });
        // Cookie clients come to a drained server for ever, and a connection that was cut can keep
        // an old worker alive for longer than a wait lasts.
        let sessions_end = || {
            account.since_opened().iter().all(|ask| flag!(ask.command, Wait).is_none())
                || (backends().all(|it| it.balance != Balance::Cookie)
                    && (self.faults == 0
                        || fleet.machines.values().all(|it| it.spec.has(NodeTrait::MasterSocket))))
        };
        let is_alone = self.accounts.iter().all(|(id, other)| {
            let is_over =
                other.phase == Phase::Restored && other.turned.is_some_and(|(_, at)| at < run.began);
            (*id == run.command.change || is_over) && other.released.is_empty()
        });
        let is_its_own = run.moves > 0 && run.overtaken.is_empty();
        let deploys = self.runs.iter().filter_map(|it| flag!(it.command, Run));
        // It cannot be known what is a colleague's, once a unit has dumped our holds as its own lines.
        let has_dumps = fleet.machines.values().any(|machine| machine.spec.has(NodeTrait::DumpsState));
        // A step of rows cannot be read back on a node that is stopped.
        let meets_a_stopped_node = ![Verb::Shutdown, Verb::Restore].contains(&run.command.verb)
            && self.nodes.values().any(|history| history.down.is_some());
        // A tracker cannot serve while the change keeps its server out.
        let readies_a_tracker = run.command.verb == Verb::Ready
            && backends().flat_map(|it| &it.servers).any(|line| {
                run.command.selects_row(&line.row)
                    && line.track.as_ref().is_some_and(|it| account.holds.keys().any(|key| key.1 == *it))
            });
        // A break takes the exit status of a node's command with it.
        let may_lose_a_status = account.job.as_ref().is_some_and(|(job, _)| job.verb == Verb::RollNodes)
            && self.nodes.values().any(|history| history.disturbed > run.began);
        self.only_routine_faults
            && self.faults - run.faults_before <= MOST_ROUTINE_FAULTS
            && is_alone
            && is_its_own
            && plain_rows
            && backends().all(|it| it.balance != Balance::Persist)
            && sessions_end()
            && deploys.into_iter().all(|it| matches!(it.release, Release::Good | Release::Kernel))
            && (run.command.verb == Verb::Drill || flag!(run.command, For).is_none())
            && !(has_dumps || meets_a_stopped_node || readies_a_tracker || may_lose_a_status)
    }
}
