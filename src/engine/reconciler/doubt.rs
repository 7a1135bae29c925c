//! Writes whose end is unknown. They are recorded, and stay unknown until they are ruled out.

use std::{sync::Arc, time::Duration};

use super::{Freshness, NodeReconciler, state::ReconcileState};
use crate::{
    change::{Change, Hold, Member, OutageState},
    decide::{doubt::SOCKET_LIMIT, reads},
    engine::{Failure, evidence},
    journal::Ledger,
    model::{Doubt, Event, Holder, NodeName, Observation, RowId, Snapshot, SocketDoubt},
    node::{MayLand, NodeError, WriteError, observation},
};

/// What earlier writers may have had under way when they died or were displaced.
pub struct EarlierWriters {
    socket: bool,
    /// A repair may be on its way to any of these that is found unheld.
    holds: Vec<(RowId, Hold)>,
    commands: Vec<Holder>,
}

impl EarlierWriters {
    pub fn of(change: &Change, member: &Member) -> Option<Self> {
        let moving = member.holds.all().any(|hold| hold.is_live() && !hold.is_confirmed());
        // So may a repair of an entry.
        let socket = moving
            || member.entries.live().next().is_some()
            || member.outage.as_ref().is_some_and(|outage| outage.state != OutageState::Stopped);
        // A watcher writes pins with no row on the move, whenever it finds them gone.
        let commands = member.may_have_pins()
            || member.entries.may_have_pins()
            || member.outage.is_some()
            || member.config_paused.is_some();
        let holds = member.holds.set_by_steps().filter(|(_, hold)| hold.is_held());
        let holds = || holds.map(|(id, hold)| (id.clone(), hold.clone())).collect();
        (!change.cut_short.is_empty() && (socket || commands || member.holds())).then(|| Self {
            socket,
            holds: holds(),
            commands: if commands { change.cut_short.clone() } else { Vec::new() },
        })
    }

    fn doubt(&self, now: &Observation) -> Doubt {
        let lapsed = |snapshot: &Snapshot| {
            self.holds.iter().any(|(id, hold)| snapshot.rows.get(id).is_some_and(|row| hold.has_lapsed(row)))
        };
        let socket = now
            .snapshot()
            .filter(|it| self.socket || lapsed(it))
            .map(|it| SocketDoubt { worker: it.worker, uptime_ms: it.uptime.as_millis() as u64 });
        Doubt { socket, commands: self.commands.clone() }
    }
}

/// Records the doubt that a failed write leaves, if it leaves one.
pub(super) fn given_up(ledger: &Ledger, node: &NodeName, failed: WriteError) -> NodeError {
    let doubt = match failed.may_land {
        MayLand::No => return failed.error,
        MayLand::OnSocket(socket) => Doubt { socket: Some(socket), commands: Vec::new() },
        MayLand::AsCommand => Doubt { socket: None, commands: vec![ledger.holder.clone()] },
    };
    ledger.record(Event::Doubt { node: node.clone(), doubt });
    failed.error
}

impl NodeReconciler {
    pub(super) fn given_up(&self, failed: WriteError) -> NodeError {
        given_up(&self.session.ledger, self.name(), failed)
    }

    /// A change that brings a restarted node back gives it our holds, as it last read them. Such a write may
    /// be on its way still, so this records a doubt, once for each settling. Returns whether it has.
    pub(super) async fn doubts_a_return(
        &self,
        state: &mut ReconcileState,
        snapshot: &Snapshot,
    ) -> Result<bool, Failure> {
        if std::mem::take(&mut state.has_doubted_a_return) || self.member(|member| member.reloads == 0) {
            return Ok(false);
        }
        let is_returning_it = |other: &Arc<Change>| {
            other.members.get(self.name()).is_some_and(|theirs| {
                theirs.is_coming_back() && (other.writer.is_some() || theirs.doubt.is_some())
            })
        };
        if self.session.others().await?.iter().any(is_returning_it) {
            self.doubt_the_socket(snapshot);
            state.has_doubted_a_return = true;
        }
        Ok(state.has_doubted_a_return)
    }

    /// Somebody else's command may be on its way to this worker.
    pub fn doubt_the_socket(&self, snapshot: &Snapshot) {
        let doubt = Doubt { socket: Some(self.remote.worker.doubt(snapshot)), commands: Vec::new() };
        self.session.ledger.record(Event::Doubt { node: self.name().clone(), doubt });
    }

    /// How long it is worth waiting for a doubt to be ruled out.
    pub(super) fn longest_doubt(&self) -> Duration {
        let commands =
            self.member(|member| member.doubt.as_ref().is_some_and(|(doubt, _)| !doubt.commands.is_empty()));
        let socket = SOCKET_LIMIT + self.remote.timeout * 2;
        if commands { socket.max(evidence::longest_command(&self.session.cx)) } else { socket }
    }

    /// Reads the node. If that ends a doubt it is read again, since the write may have landed in between.
    pub(super) async fn read_past_doubts(
        &self,
        state: &mut ReconcileState,
        freshness: Freshness,
    ) -> Result<Arc<Snapshot>, NodeError> {
        let (cx, worker, ledger) = (&self.session.cx, &self.remote.worker, &self.session.ledger);
        let recorded = self.member(|member| member.doubt.clone());
        let read = match freshness {
            Freshness::Fresh => worker.read().await,
            Freshness::Touched => worker.read_some(|last| self.member(|it| reads::touched(it, last))).await,
            Freshness::Recent => worker.recent(None).await,
            Freshness::Since(since) => worker.recent(Some(since)).await,
        };
        let seen = observation(&read);
        if (recorded.is_none() && state.earlier_writers.is_none()) || matches!(seen, Observation::Unknown(_))
        {
            return read;
        }
        if let Some(doubt) = state.earlier_writers.as_ref().map(|writers| writers.doubt(&seen)) {
            if recorded.is_none() && doubt == Doubt::default() {
                state.earlier_writers = None;
                return read;
            }
            let stands = !evidence::is_ruled_out(cx, &self.remote, &doubt, cx.clock.now(), &seen).await;
            state.earlier_writers = None;
            if stands {
                ledger.record(Event::Doubt { node: self.name().clone(), doubt });
                return read;
            }
        }
        if let Some((doubt, since)) = &recorded {
            let ruled_out = evidence::is_ruled_out(cx, &self.remote, doubt, *since, &seen).await;
            if !ruled_out || self.member(|member| member.doubt != recorded) {
                return read;
            }
            ledger.record(Event::RuledOut { node: self.name().clone() });
        }
        // The write may have undone what was pinned, or what the frontends were told.
        (state.pinned, state.entries.pinned, state.frontends) = Default::default();
        worker.read().await
    }

    /// Waits until no earlier command can be running on the node, where it could undo the next.
    pub async fn await_earlier_commands(&self) -> Result<(), Failure> {
        self.await_earlier(|doubt| !doubt.commands.is_empty()).await
    }

    /// Waits until the node has no doubt that `matters`.
    pub(super) async fn await_earlier(&self, matters: fn(&Doubt) -> bool) -> Result<(), Failure> {
        let mut began = None;
        loop {
            let doubted =
                || self.member(|member| member.doubt.as_ref().is_some_and(|(doubt, _)| matters(doubt)));
            if !doubted() && self.state.lock().await.earlier_writers.is_none() {
                return Ok(());
            }
            if let Observation::Unknown(why) = self.observe().await? {
                return Err(crate::decide::goal::Obstacle::Unseen(why).into());
            }
            if doubted() {
                self.await_doubt(&mut began).await?;
            }
        }
    }
}
