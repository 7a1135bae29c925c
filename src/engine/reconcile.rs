//! One pass over one node: observe, diff, write, read back, and account for what happened.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use tokio::time::Instant;

use super::keeper::NodeReconciler;
use crate::{
    change::{Member, OutageState, RowRecord},
    decide::rows::{Moves, Situation},
    haproxy::{Command, state_file::Pin},
    model::{Admin, Cause, Event, RowId, Snapshot, Worker, text},
    node::Failure,
};

/// How often one command may be sent in a pass. A round of new commands is progress, and is free.
const MOST_REPEATS: usize = 8;
const MOST_STRIKES: usize = 5;
const STRIKE_WINDOW: Duration = Duration::from_secs(60);
/// Config management may overwrite the state file, so it is looked at again this often.
const PINS_TRUSTED_FOR: Duration = Duration::from_secs(300);
const PINS_RETRY_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    Fresh,
    Recent,
}

pub struct Pass {
    pub snapshot: Arc<Snapshot>,
    pub waiting: Vec<RowId>,
    pub contested: Vec<RowId>,
    /// Why the holds are not pinned, on a node that should have pins.
    pub unpinned: Option<String>,
}

#[derive(Default)]
pub struct ReconcileState {
    /// The worker on which the holds were last confirmed.
    worker: Option<Worker>,
    /// When that worker was last known to be the current one.
    current_at: Timestamp,
    /// When the holds were last read on it.
    read_at: Timestamp,
    /// Rows found unheld since then; kept if a pass fails, so that the next accounts for them.
    lapsed: BTreeSet<RowId>,
    pins: Option<(Instant, Vec<Pin>, Option<String>)>,
    pin_failure_told: bool,
    returning_since: Option<Instant>,
    strikes: BTreeMap<RowId, Vec<Instant>>,
    contested: BTreeSet<RowId>,
    seen_down: BTreeSet<RowId>,
}

impl ReconcileState {
    pub fn new(recorded: Option<(Worker, Timestamp)>) -> Self {
        let at = recorded.map(|(_, at)| at).unwrap_or_default();
        Self { worker: recorded.map(|(worker, _)| worker), current_at: at, read_at: at, ..Self::default() }
    }

    fn is_new(&self, worker: Worker) -> bool {
        self.worker.is_some_and(|known| known != worker)
    }
}

impl NodeReconciler {
    /// The cheap look: whether the worker that has the holds is still the current one.
    pub(super) async fn unchanged(&self) -> bool {
        let mut memory = self.memory.lock().await;
        let Some(worker) = memory.worker else { return false };
        let Some(at) = self.link.current_at(worker).await else { return false };
        memory.current_at = memory.current_at.max(at);
        true
    }

    /// Reconciles, with bounded retries.
    pub(super) async fn converge(&self, look: Freshness) -> Result<Pass, Failure> {
        self.link.patiently(|| self.reconcile(look)).await
    }

    pub(super) async fn reconcile(&self, look: Freshness) -> Result<Pass, Failure> {
        let observe = async {
            let memory = self.memory.lock().await;
            let snapshot =
                if look == Freshness::Recent { self.link.recent().await } else { self.link.read().await };
            snapshot.map(|snapshot| (memory, snapshot))
        };
        let (mut memory, mut snapshot) = self.duty.unless_halted(observe).await??;
        let mut complaints = Vec::new();
        let mut sent = BTreeMap::<String, usize>::new();
        while sent.values().all(|times| *times < MOST_REPEATS) {
            let (mut moves, pins) = self.plan(&mut memory, &snapshot);
            if moves.commands.is_empty() {
                if memory.returning_since.is_some_and(|since| since.elapsed() > self.duty.check_timeout)
                    && !moves.waiting.is_empty()
                {
                    self.duty
                        .ledger
                        .record(Event::Kept { node: self.node().name.clone(), rows: moves.waiting });
                    continue;
                }
                return self.conclude(&mut memory, snapshot, moves, pins).await;
            }
            moves.commands.iter().for_each(|command| *sent.entry(command.to_string()).or_default() += 1);
            memory.lapsed.extend(moves.lapsed.iter().cloned());
            // The file first, so that no reload can fall between; but a repair does not wait for it.
            if (moves.lapsed.is_empty() || !moves.freeing.is_empty())
                && let Some(cause) = self.pin(&mut memory, pins, &moves.freeing).await?
                && !moves.freeing.is_empty()
            {
                // A pin that stays would bring the hold back, so nothing is let go.
                moves.commands.retain(
                    |command| matches!(command, Command::SetState(row, _) if !moves.freeing.contains(row)),
                );
                self.duty.ledger.permit().await?;
                self.link.apply(&snapshot, &moves.commands).await?;
                return Err(Failure::Incomplete(cause));
            }
            self.duty.ledger.permit().await?;
            (snapshot, complaints) = self.link.apply(&snapshot, &moves.commands).await?;
        }
        Err(Failure::NoEffect(match complaints.is_empty() {
            true => "the rows keep changing, or HAProxy keeps reloading".into(),
            false => text::some_of(complaints, 2),
        }))
    }

    fn plan(&self, memory: &mut ReconcileState, snapshot: &Snapshot) -> (Moves, Vec<Pin>) {
        let new_worker = memory.is_new(snapshot.worker);
        let draining = |id: &RowId| snapshot.rows.get(id).is_some_and(|row| row.bits.own() == Admin::Drain);
        memory.seen_down.retain(draining);
        let down = snapshot
            .rows
            .iter()
            .filter(|(_, row)| row.bits.own() == Admin::Drain && !row.health.takes_traffic());
        memory.seen_down.extend(down.map(|(id, _)| id.clone()));
        loop {
            let plan = |member: &Member| {
                memory.contested.retain(|id| {
                    let fought_over = |entry: &RowRecord| {
                        entry.from.is_none()
                            && snapshot.rows.get(id).is_some_and(|row| row.bits.own() < entry.admin.want)
                    };
                    !new_worker && member.rows.get(id).is_some_and(fought_over)
                });
                let drives = |id: &RowId, entry: &RowRecord| {
                    !memory.contested.contains(id)
                        && self.duty.only.is_none_or(|step| entry.last_step == step)
                };
                let has_pins = self.node().state_file.is_some();
                let situation = Situation {
                    entries: &member.rows,
                    snapshot,
                    drives: &drives,
                    new_worker,
                    has_pins,
                    seen_down: &memory.seen_down,
                };
                let mut moves = situation.moves();
                // A reload opens disabled frontends again.
                let out = member
                    .outage
                    .iter()
                    .filter(|outage| outage.state != OutageState::Returning)
                    .flat_map(|outage| &outage.frontends);
                let open =
                    out.filter(|name| snapshot.frontends.get(*name).is_some_and(|frontend| frontend.open));
                moves.commands.extend(open.cloned().map(Command::DisableFrontend));
                let pins = if has_pins { situation.pins(&moves.freeing) } else { Vec::new() };
                (moves, pins)
            };
            let (moves, pins) = self.member(plan);
            if new_worker || !self.strike(memory, &moves.lapsed) {
                return (moves, pins);
            }
        }
    }

    /// Counts drift against each row. Returns whether we have just stopped fighting over one.
    fn strike(&self, memory: &mut ReconcileState, drifted: &[RowId]) -> bool {
        let before = memory.contested.len();
        for row in drifted {
            let strikes = memory.strikes.entry(row.clone()).or_default();
            strikes.retain(|at| at.elapsed() < STRIKE_WINDOW);
            if strikes.len() >= MOST_STRIKES {
                memory.contested.insert(row.clone());
                memory.lapsed.remove(row);
                self.duty
                    .ledger
                    .record(Event::Contested { node: self.node().name.clone(), row: row.clone() });
            }
        }
        let gave_up = memory.contested.len() > before;
        for row in drifted.iter().filter(|_| !gave_up) {
            memory.strikes.entry(row.clone()).or_default().push(Instant::now());
        }
        gave_up
    }

    /// The node needs no more commands: account for it, and bring the pins up to date.
    async fn conclude(
        &self,
        memory: &mut ReconcileState,
        snapshot: Arc<Snapshot>,
        moves: Moves,
        pins: Vec<Pin>,
    ) -> Result<Pass, Failure> {
        let reloaded = memory.is_new(snapshot.worker);
        let leaked = self.account(memory, &snapshot).await;
        let had_pins =
            memory.pins.as_ref().is_none_or(|(_, pins, failure)| !pins.is_empty() && failure.is_none());
        if reloaded && self.node().state_file.is_some() {
            memory.pins = None;
            if leaked && had_pins && !pins.is_empty() {
                self.explain_leak(memory, &pins).await?;
            }
        }
        let unpinned = self.pin(memory, pins, &moves.freeing).await?;
        if let Some(cause) = unpinned.clone().filter(|_| !moves.freeing.is_empty()) {
            return Err(Failure::Incomplete(cause));
        }
        let node = || self.node().name.clone();
        for (row, found) in moves.left {
            self.duty.ledger.record(Event::Left { node: node(), row, found });
        }
        if !moves.settled.is_empty() {
            let failing = |id: &&RowId| {
                snapshot
                    .rows
                    .get(*id)
                    .is_some_and(|row| row.bits.0 & !0x04 == 0 && !row.health.takes_traffic())
            };
            let failing: Vec<_> =
                moves.settled.iter().filter(|id| moves.freeing.contains(*id)).filter(failing).collect();
            if !failing.is_empty() {
                self.duty.note(
                    self.node(),
                    format!("released although down, as before the change: {}", text::some_of(failing, 5)),
                );
            }
            self.duty.ledger.record(Event::Settled { node: node(), rows: moves.settled });
        }
        memory.returning_since =
            (!moves.waiting.is_empty()).then(|| memory.returning_since.unwrap_or_else(Instant::now));
        self.publish();
        Ok(Pass {
            snapshot,
            waiting: moves.waiting,
            contested: memory.contested.iter().cloned().collect(),
            unpinned,
        })
    }

    /// Records a reload and a repair, if there was one. Returns whether holds had lapsed.
    async fn account(&self, memory: &mut ReconcileState, snapshot: &Snapshot) -> bool {
        let (node, now) = (self.node().name.clone(), self.duty.cx.clock.now());
        let replaced = memory.worker.filter(|known| *known != snapshot.worker);
        let (cause, exposure) = match replaced {
            // The new worker serves a moment before the old one is told to stop, so its own age
            // counts too. Workers that came and went unseen fall within the first figure.
            Some(gone) => {
                let unseen = text::between(memory.current_at, now);
                (self.cause(gone, unseen).await, unseen.max(snapshot.uptime))
            }
            None => (Cause::Drift, text::between(memory.read_at, now)),
        };
        let rows = Vec::from_iter(std::mem::take(&mut memory.lapsed));
        let leaked = !rows.is_empty();
        let reloaded =
            replaced.map(|_| Event::Reloaded { node: node.clone(), cause, worker: snapshot.worker });
        let repaired = leaked.then(|| Event::Repaired {
            node,
            cause,
            rows,
            exposure_ms: exposure.as_millis() as u64 + 1,
        });
        reloaded.into_iter().chain(repaired).for_each(|event| self.duty.ledger.record(event));
        memory.worker = Some(snapshot.worker);
        (memory.current_at, memory.read_at) = (memory.current_at.max(snapshot.at), snapshot.at);
        leaked
    }

    async fn cause(&self, gone: Worker, unseen: Duration) -> Cause {
        let seen = self.link.how_it_went(gone).unwrap_or(Cause::Unseen);
        if matches!(seen, Cause::Reload | Cause::GraceReload)
            || unseen < Duration::from_secs(2)
            || !self.node().has_shell()
        {
            return seen;
        }
        let printed =
            self.link.transport.run(&crate::transport::NodeCommand::Uptime, self.link.timeout).await;
        after_a_gap(seen, unseen, printed.as_ref().map_or("", |output| &output.stdout))
    }

    async fn explain_leak(&self, memory: &mut ReconcileState, pins: &[Pin]) -> Result<(), Failure> {
        self.duty.ledger.permit().await?;
        let file = self.node().state_file.as_deref().unwrap_or_default();
        let text =
            match self.link.pin(&self.duty.ledger.holder, &self.duty.key.id, pins, &BTreeSet::new()).await {
                Ok(true) => {
                    format!("the pins were not in {file} at the reload; they have been written again")
                }
                Ok(false) if !std::mem::replace(&mut memory.pin_failure_told, true) => format!(
                    "the pins did not work: haproxy.cfg needs `server-state-file {file}` in global and \
                 `load-server-state-from-file global` in defaults; repairs go on"
                ),
                _ => return Ok(()),
            };
        self.duty.ledger.record(Event::Alarm { node: Some(self.node().name.clone()), text });
        Ok(())
    }

    /// Brings the state file in line with `pins`. Returns why it could not, if so.
    async fn pin(
        &self,
        memory: &mut ReconcileState,
        pins: Vec<Pin>,
        freeing: &BTreeSet<RowId>,
    ) -> Result<Option<String>, Failure> {
        if self.node().state_file.is_none() || self.member(|member| member.rows.is_empty()) {
            return Ok(None);
        }
        if let Some((at, written, failure)) = &memory.pins
            && *written == pins
            && at.elapsed() < if failure.is_some() { PINS_RETRY_AFTER } else { PINS_TRUSTED_FOR }
        {
            return Ok(failure.clone());
        }
        let to_ready = |id: &&RowId| {
            self.member(|member| member.rows.get(*id).is_some_and(|entry| entry.admin.want == Admin::Ready))
        };
        let freed = freeing.iter().filter(to_ready).cloned().collect();
        self.duty.ledger.permit().await?;
        memory.pins = None;
        let failure = match self.link.pin(&self.duty.ledger.holder, &self.duty.key.id, &pins, &freed).await {
            Err(failure) if failure.may_pass() => return Err(failure),
            result => result.err().map(|failure| failure.to_string()),
        };
        memory.pins = Some((Instant::now(), pins, failure.clone()));
        Ok(failure)
    }
}

/// Why a worker was replaced while the node could not be seen, given the machine's /proc/uptime.
fn after_a_gap(seen: Cause, unseen: Duration, uptime: &str) -> Cause {
    match uptime.split(' ').next().and_then(|seconds| seconds.parse::<f64>().ok()) {
        Some(seconds) if seconds < unseen.as_secs_f64() => Cause::Reboot,
        _ => seen,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_younger_than_the_gap_has_rebooted() {
        let gap = Duration::from_secs(90);
        assert_eq!(after_a_gap(Cause::Restart, gap, "41.20 70.11\n"), Cause::Reboot);
        assert_eq!(after_a_gap(Cause::Restart, gap, "86400.00 9.00\n"), Cause::Restart);
        assert_eq!(after_a_gap(Cause::Unseen, gap, ""), Cause::Unseen);
    }
}
