//! One pass over one node: observe, decide, write, read back, until there is nothing to send.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{Freshness, NodeReconciler, Pass, state::ReconcileState};
use crate::decide::fitness;
use crate::model::Guard;
use crate::{
    change::{Change, Hold},
    decide::{
        outage, pins, reads, repairs,
        rows::{Moves, Situation},
        sharing::{self, Yielding},
    },
    engine::Failure,
    model::{Admin, Command, Event, Field, Pins, RampPoint, Reply, RowId, Snapshot, Worker, text},
    node::Applied,
};

/// How often one command may be sent to one worker in a pass. New commands are progress, and free.
const MOST_REPEATS: usize = 6;
const JUST_READ: Duration = Duration::from_millis(20);
const LONGEST_SKIP: Duration = Duration::from_millis(100);
/// After a pin that has taken longer, the commands are decided again.
const LONGEST_PIN: Duration = Duration::from_secs(5);
const LONGEST_WHOLE_WRITE: Duration = Duration::from_millis(500);
const MOST_WORKERS: usize = 8;
const LONGEST_RELOAD_STORM: Duration = Duration::from_secs(60);

/// Bounds a pass by the rounds that change nothing.
struct Effort {
    began: Instant,
    workers: Vec<Worker>,
    sent: BTreeMap<Command, usize>,
    replies: Vec<Reply>,
}

impl Effort {
    fn spend(&mut self, worker: Worker, commands: &[Command]) -> Result<(), Failure> {
        if self.workers.last() != Some(&worker) {
            self.workers.push(worker);
            self.sent.clear();
        }
        if self.workers.len() > MOST_WORKERS && self.began.elapsed() > LONGEST_RELOAD_STORM {
            return Err(Failure::KeepsReloading);
        }
        for command in commands {
            let times = self.sent.entry(command.clone()).or_default();
            *times += 1;
            if *times > MOST_REPEATS {
                return Err(Failure::NoEffect {
                    command: command.clone(),
                    replies: std::mem::take(&mut self.replies),
                });
            }
        }
        Ok(())
    }
}

impl NodeReconciler {
    /// The cheap look: whether the worker that has the holds is still the current one.
    pub async fn unchanged(&self) -> bool {
        let mut state = self.state.lock().await;
        let Some(worker) = state.worker else { return false };
        // Right after a rollout's read a poll learns little, and would delay the exchange that follows.
        let is_busy = self.session.is_rollout() && self.reloading_for().is_none();
        let lately = if is_busy { self.session.cx.poll.min(LONGEST_SKIP) } else { JUST_READ };
        let Some(at) = self.remote.worker.current_at(worker, lately).await else { return false };
        state.current_at = state.current_at.max(at);
        true
    }

    /// The look for drift on a large node: whether the servers that matter are as a pass left them
    /// `then`, with no write of ours since.
    pub async fn still_as_in(&self, passed: &Snapshot, then: Instant) -> bool {
        let mut state = self.state.lock().await;
        if state.wrote >= Some(then) || self.has_entries() {
            return false;
        }
        let backends = self.session.ledger.read(|change| {
            // A machine that is held by its address may turn up in any backend.
            let anywhere = change.live_steps().any(|it| it.step.rows.is_by_address());
            reads::touched(&change.members[self.name()], passed).filter(|_| !anywhere)
        });
        let Some(at) = self.remote.worker.unchanged_at(passed, backends.as_ref()).await else { return false };
        (state.current_at, state.read_at) = (state.current_at.max(at), state.read_at.max(at));
        true
    }

    fn has_entries(&self) -> bool {
        self.member(|member| !member.entries.0.is_empty())
    }

    pub async fn reconcile(&self, freshness: Freshness) -> Result<Pass, Failure> {
        let observe = async {
            let mut state = self.state.lock().await;
            let snapshot = self.read_past_doubts(&mut state, freshness).await?;
            Ok::<_, Failure>((state, snapshot))
        };
        let (mut state, mut snapshot) = self.unless_halted(observe).await??;
        let mut effort =
            Effort { began: Instant::now(), workers: Vec::new(), sent: BTreeMap::new(), replies: Vec::new() };
        let (mut has_looked_again, mut has_seen_lifted, mut has_decided_again) = (false, false, false);
        loop {
            if state.is_new(snapshot.worker) {
                Box::pin(self.take_back(&mut state, &snapshot)).await?;
            }
            let lifted = self.lifted_by_their_owners(&state, &snapshot);
            // A baseline is given up for good, and the read may be from before the last writer's repair.
            if !lifted.is_empty() && !std::mem::replace(&mut has_seen_lifted, true) {
                snapshot = self.unless_halted(self.remote.worker.read()).await??;
                continue;
            }
            let mut rebased = Vec::from_iter(lifted.iter().map(|(_, intent)| intent.row.clone()));
            lifted.into_iter().for_each(|(stage, intent)| self.intend(stage, &snapshot, vec![intent]));
            // Asked anew in each round, since a write can take long.
            let has_to_ask =
                self.member(|member| member.is_coming_back() || sharing::has_to_ask(member, &snapshot));
            let others = if has_to_ask { self.session.others().await? } else { Vec::new() };
            let (mut moves, pins) = self.plan(&mut state, &snapshot, &others);
            rebased.retain(|id| !state.withheld.contains(id));
            state.lapsed.extend(rebased);
            if Box::pin(self.yields_to_an_evacuation(&snapshot, &moves)).await? {
                continue;
            }
            // A row is left for good, and another change may have passed it on since the read.
            if !moves.left.is_empty() && !std::mem::replace(&mut has_looked_again, true) {
                snapshot = self.unless_halted(self.remote.worker.read()).await??;
                continue;
            }
            if self.has_entries() {
                moves.commands.extend(Box::pin(self.entry_commands(&mut state, &snapshot)).await?);
            }
            if moves.commands.is_empty() {
                let Some(side_effects) = Box::pin(self.side_effects_of_pins(&mut state, &snapshot)).await?
                else {
                    continue;
                };
                if !side_effects.is_empty() {
                    effort.spend(snapshot.worker, &side_effects)?;
                    Applied { snapshot, replies: effort.replies, .. } =
                        self.send(&mut state, &snapshot, &side_effects).await?;
                    continue;
                }
                let stalled = state.stalled_for(fitness::checks_to_pass(&moves.waiting, &snapshot));
                if Box::pin(self.checks_are_overdue(stalled, &moves.waiting, &snapshot)).await {
                    self.give_up_on_checks(&mut state, moves.waiting);
                    continue;
                }
                return self.conclude(&mut state, snapshot, moves, pins).await;
            }
            effort.spend(snapshot.worker, &moves.commands)?;
            // The file first, so that no reload can fall between; but a repair does not wait for it.
            let decided = Instant::now();
            if (moves.lapsed.is_empty() || !moves.letting_go.is_empty())
                && let Some(cause) = self.pin(&mut state, &snapshot, pins).await?
                && !moves.letting_go.is_empty()
            {
                // A pin that stays would bring the hold back, so nothing is let go.
                moves.commands.retain(
                    |command| matches!(command, Command::SetState(row, _) if !moves.letting_go.contains(row)),
                );
                self.send(&mut state, &snapshot, &moves.commands).await?;
                return Err(cause.into());
            }
            if decided.elapsed() > LONGEST_PIN && !std::mem::replace(&mut has_decided_again, true) {
                snapshot = Box::pin(self.read_before_writing(&snapshot, &moves.commands)).await?;
                continue;
            }
            let (planned, sent) = (snapshot, Instant::now());
            Applied { snapshot, replies: effort.replies, .. } =
                self.send(&mut state, &planned, &moves.commands).await?;
            // A write that has arrived in parts may have lowered a MAINT that its own look did not find.
            if sent.elapsed() > LONGEST_WHOLE_WRITE {
                Box::pin(self.yields_to_an_evacuation(&planned, &moves)).await?;
            }
        }
    }

    /// Asked before a state is loosened or left, and before a first DRAIN, which would lower a MAINT that has come
    /// since the read. An evacuation records its hold and then looks at our journal, and we do the same, so one of the
    /// two sees the other.
    async fn yields_to_an_evacuation(&self, snapshot: &Snapshot, moves: &Moves) -> Result<bool, Failure> {
        let loosens = |command: &Command| matches!(command, Command::SetState(id, to) if snapshot.rows.get(id).is_some_and(|it| *to < it.bits.own()));
        let drains = |(_, hold): &(RowId, Hold)| sharing::is_about_to_drain(hold);
        if moves.left.is_empty()
            && !moves.commands.iter().any(loosens)
            && !self.moved_by(&moves.commands).iter().any(drains)
        {
            return Ok(false);
        }
        self.session.ledger.sync().await?;
        let others = self.session.others().await?;
        let yieldings = self.member(|member| sharing::yield_to_evacuations(member, &others));
        let yields = !yieldings.is_empty();
        for yielding in yieldings {
            match yielding {
                Yielding::Intend(stage, intent) => self.intend(stage, snapshot, vec![intent]),
                Yielding::Keep(row) => {
                    self.session.ledger.record(Event::Kept { node: self.name().clone(), rows: vec![row] })
                }
            }
        }
        Ok(yields)
    }

    fn plan(&self, state: &mut ReconcileState, snapshot: &Snapshot, others: &[Arc<Change>]) -> (Moves, Pins) {
        let new_worker = state.is_new(snapshot.worker);
        state.turn_to(snapshot.worker);
        loop {
            let (moves, pins) =
                self.session.ledger.read(|change| self.decide(state, change, snapshot, others));
            let lost = if new_worker { Vec::new() } else { state.strike(&moves.lapsed) };
            if lost.is_empty() {
                self.has_given_up.set(!state.withheld.is_empty() || !state.contested.is_empty());
                state.lapsed.extend(moves.lapsed.iter().cloned());
                return (moves, pins);
            }
            self.session
                .ledger
                .record_all(lost.into_iter().map(|row| Event::Contested { node: self.name().clone(), row }));
        }
    }

    fn decide(
        &self,
        state: &mut ReconcileState,
        change: &Change,
        snapshot: &Snapshot,
        others: &[Arc<Change>],
    ) -> (Moves, Pins) {
        let (member, new_worker) = (&change.members[self.name()], state.is_new(snapshot.worker));
        let holds = &member.holds;
        state.evidence.observe(holds, snapshot);
        state.contested.retain(|id| {
            let mut fought_over = [holds.get(id, Field::State), holds.weight_of(id)].into_iter().flatten();
            !new_worker
                && snapshot.rows.get(id).is_some_and(|row| fought_over.any(|hold| hold.has_lapsed(row)))
        });
        let may_empty = self.session.allows(Guard::EmptyBackend);
        state.withheld = repairs::withheld(
            change,
            member,
            snapshot,
            &self.session.cx.inventory().guards,
            may_empty,
            |hold| self.session.drives(hold.last_step),
        );
        // Only now can it be told from a colleague's state, so it is lowered whoever's step it is.
        let is_from_a_pin = |id: &RowId, hold: &Hold| {
            new_worker
                && hold.is_out()
                && snapshot.rows.get(id).is_some_and(|row| row.bits.own() > hold.strictest())
        };
        let (has_pins, in_doubt) = (!member.state_files.is_empty(), member.doubt.is_some());
        let situation = Situation {
            holds,
            snapshot,
            drives: &|id, hold| {
                !state.contested.contains(id)
                    && !state.withheld.contains(id)
                    && (self.session.drives(hold.last_step) || is_from_a_pin(id, hold))
            },
            new_worker,
            has_pins,
            in_doubt,
            evidence: &state.evidence,
            kept_by_others: &|id| {
                others
                    .iter()
                    .map(|other| sharing::kept_in(other, self.name(), id))
                    .max()
                    .unwrap_or(Admin::Ready)
            },
            held_by_others: &|id| {
                others
                    .iter()
                    .map(|other| sharing::held_in(other, self.name(), id))
                    .max()
                    .unwrap_or(Admin::Ready)
            },
        };
        let mut moves = match &state.put_back[..] {
            [] => situation.moves(),
            theirs => Moves { commands: theirs.into(), ..Moves::default() },
        };
        let (before, after) = outage::commands(member, others, snapshot, &state.frontends, new_worker);
        moves.commands = [before, moves.commands, after].concat();
        moves.lapsed.sort();
        moves.lapsed.dedup();
        let pins = if has_pins {
            pins::wanted(holds, snapshot, &moves.letting_go, &state.withheld)
        } else {
            Pins::default()
        };
        (moves, pins)
    }

    /// Sends the commands and reads the node back. Every command for a worker goes through here.
    pub(super) async fn send(
        &self,
        state: &mut ReconcileState,
        planned: &Snapshot,
        commands: &[Command],
    ) -> Result<Applied, Failure> {
        let mut moving = self.moved_by(commands);
        moving.retain(|_| state.put_back.is_empty());
        let permit = self.session.ledger.permit().await?;
        state.wrote = Some(Instant::now());
        let applied = self
            .remote
            .worker
            .apply(&permit, planned, commands, !moving.is_empty())
            .await
            .map_err(|failed| self.given_up(failed))?;
        if !applied.arrived {
            return Ok(applied);
        }
        state.put_back.clear();
        commands.iter().for_each(|command| state.evidence.sent(command, &applied.snapshot));
        state.frontends.sent(commands, &applied.replies);
        self.give_up_refused_ramps(planned, &applied.replies);
        // Somebody may have changed a row between our read and our write.
        state.put_back = Box::pin(self.follow_others(moving, planned, &applied.found)).await?;
        Ok(applied)
    }

    /// A hash may be static, which shows only in HAProxy's refusal. Such a server returns at its full weight.
    fn give_up_refused_ramps(&self, snapshot: &Snapshot, replies: &[Reply]) {
        for reply in replies.iter().filter(|reply| reply.refuses_weights()) {
            let Command::SetWeight(id, _) = &reply.command else { continue };
            let Some(step) = self.member(|member| member.holds.get(id, Field::Ramp).map(|ramp| ramp.owner))
            else {
                continue;
            };
            if self.move_ramps(step, snapshot, |row, _, share| {
                (row == id && share != RampPoint::END).then_some(RampPoint::END)
            }) {
                self.session.note(
                    self.name(),
                    format!("{id} returns without a ramp: its backend balances statically"),
                );
            }
        }
    }

    /// The node needs no more commands: account for it, and bring the pins up to date.
    async fn conclude(
        &self,
        state: &mut ReconcileState,
        snapshot: Arc<Snapshot>,
        mut moves: Moves,
        pins: Pins,
    ) -> Result<Pass, Failure> {
        let reloaded = state.is_new(snapshot.worker);
        let leaked = self.account(state, &snapshot).await;
        if reloaded {
            Box::pin(self.check_pins_after_reload(state, &snapshot, &pins, leaked)).await?;
        }
        let unpinned = self.pin(state, &snapshot, pins).await?;
        if let Some(cause) = unpinned.clone().filter(|_| !moves.letting_go.is_empty()) {
            return Err(cause.into());
        }
        let (ledger, node) = (&self.session.ledger, || self.name().clone());
        for (hold, found) in moves.left.iter().cloned() {
            ledger.record(Event::Left { node: node(), hold, found });
        }
        // A weight is in place only with its pin.
        moves.settled.retain(|id| id.field.claimed_as() == Field::State || unpinned.is_none());
        let let_go_of_pins = self.unpinned(&moves);
        let awaits_reload = !let_go_of_pins.is_empty()
            && self.unless_halted(Box::pin(self.is_reloading(&snapshot))).await? == Some(true);
        if !moves.settled.is_empty()
            && !awaits_reload
            && !Box::pin(self.doubts_a_return(state, &snapshot)).await?
        {
            let let_go = || {
                moves
                    .settled
                    .iter()
                    .filter(|id| id.field == Field::State)
                    .map(|id| &id.row)
                    .filter(|id| moves.letting_go.contains(*id))
            };
            Self::remember(state, let_go_of_pins);
            let down = |id: &&RowId| {
                snapshot.rows.get(*id).is_some_and(|row| {
                    row.bits.effective() == Admin::Ready
                        && !row.bits.unresolved()
                        && !row.health.takes_traffic()
                })
            };
            if let_go().any(|id| down(&id)) {
                self.session.note(
                    self.name(),
                    format!(
                        "released although down, as before the change: {}",
                        text::some_of(let_go().filter(down), 5)
                    ),
                );
            }
            ledger.record(Event::Settled { node: node(), holds: moves.settled });
        }
        let (unpinned_entries, entries_await_reload) = match self.has_entries() {
            true => Box::pin(self.conclude_entries(state, &snapshot)).await?,
            false => (None, false),
        };
        self.publish();
        // A worker in `grace` is put right at the next pass, if not now.
        let _ = Box::pin(self.steer_old_workers(state, &snapshot)).await;
        Ok(Pass {
            snapshot,
            waiting: moves.waiting,
            contested: state.contested.iter().cloned().collect(),
            withheld: state.withheld.iter().cloned().collect(),
            unpinned: unpinned.or(unpinned_entries),
            awaits_reload: awaits_reload || entries_await_reload,
            in_doubt: self.member(|member| member.doubt.is_some()),
        })
    }
}
