//! A pass's share of map and ACL entries, and their pins.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::Instant;

use super::{NodeReconciler, doubt::given_up, state::ReconcileState};
use crate::{
    change::{Change, Lifecycle, Member},
    decide::entries::{self, Moves, Pins},
    engine::Failure,
    journal::Ledger,
    model::{Command, EntryCondition, EntryId, Event, Snapshot, Worker, entry::Table},
    node::{NodeError, PinError, RemoteNode},
};

/// Config management may overwrite the file, so it is read again this often; a long one less often.
const TRUSTED_FOR: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct EntryState {
    /// Found unheld, and not accounted for yet.
    pub lapsed: BTreeSet<EntryId>,
    /// The pins as they were last written, with the time and the worker.
    pub pinned: Option<(Pins, Instant, Worker)>,
}

impl NodeReconciler {
    fn with_change<T>(&self, look: impl FnOnce(&Change, &Member) -> T) -> T {
        self.session.ledger.read(|change| look(change, &change.members[self.name()]))
    }

    fn entry_moves(&self, snapshot: &Snapshot) -> Moves {
        self.member(|member| entries::plan(member, snapshot, |hold| self.session.drives(hold.last_step)))
    }

    /// What is let go loses its pin first, or a reload would bring it back.
    pub(super) async fn entry_commands(
        &self,
        state: &mut ReconcileState,
        snapshot: &Snapshot,
    ) -> Result<Vec<Command>, Failure> {
        let news = self.with_change(|change, member| entries::news(change, member, snapshot));
        news.into_iter().for_each(|event| self.session.ledger.record(event));
        if self.is_unpinning_entries() {
            self.pin_entries(state, snapshot).await?;
        }
        let moves = self.entry_moves(snapshot);
        state.entries.lapsed.extend(moves.lapsed);
        Ok(moves.commands)
    }

    fn is_unpinning_entries(&self) -> bool {
        self.member(|it| {
            it.entries.live().any(|(_, hold)| hold.lifecycle == Lifecycle::Restoring && hold.before.pinned)
        })
    }

    /// Returns why the entries are not pinned, if so, and whether a reload has to be waited for.
    pub(super) async fn conclude_entries(
        &self,
        state: &mut ReconcileState,
        snapshot: &Snapshot,
    ) -> Result<(Option<PinError>, bool), Failure> {
        match self.pin_entries(state, snapshot).await {
            Err(Failure::Node(NodeError::Pins(failure))) => return Ok((Some(failure), false)),
            pinned => pinned?,
        }
        let settled = self.entry_moves(snapshot).settled;
        let awaits_reload = self.is_unpinning_entries()
            && self.unless_halted(Box::pin(self.is_reloading(snapshot))).await? == Some(true);
        for entry in settled.into_iter().filter(|_| !awaits_reload) {
            self.session.ledger.record(Event::EntrySettled { node: self.name().clone(), entry });
        }
        Ok((None, awaits_reload))
    }

    async fn pin_entries(&self, state: &mut ReconcileState, snapshot: &Snapshot) -> Result<(), Failure> {
        let (ledger, node) = (&self.session.ledger, || self.name().clone());
        let pins = self.with_change(|change, member| entries::pins(change, member, Some(snapshot)));
        let tables = snapshot.tables.iter().flat_map(|it| &it.listed);
        let lines: usize =
            tables.filter(|it| pins.keys().any(|(_, file)| *file == it.file)).flat_map(|it| it.count).sum();
        let same = state.entries.pinned.as_ref().filter(|(written, ..)| *written == pins);
        let trusted_for = TRUSTED_FOR * (1 + lines / (Table::SHORT * 10)) as u32;
        if same.is_some_and(|(_, at, worker)| at.elapsed() < trusted_for && *worker == snapshot.worker) {
            return Ok(());
        }
        let were_written = same.is_some();
        state.entries.pinned = None;
        for ((kind, file), keys) in &pins {
            let is_used = snapshot.tables.iter().flat_map(|it| &it.listed).any(|it| it.file == *file);
            let permit = ledger.permit().await?;
            let pinned = self.remote.pin_entries(&permit, (*kind, file), &self.session.key.id, keys).await;
            let (beneath, edited) = match pinned.map_err(|failed| self.given_up(failed)) {
                // It may have gone with the rule that used it.
                Err(NodeError::Pins(_)) if !is_used => continue,
                pinned => pinned?,
            };
            if edited && were_written {
                let text = format!("{file} has been overwritten; the pins have been written again");
                ledger.record(Event::Alarm { node: Some(node()), text });
            }
            for (key, in_file) in beneath {
                let entry = EntryId { kind: *kind, table: file.clone(), key };
                let hold = self.member(|member| member.entries.0[&entry].clone());
                if hold.is_live() && hold.before.in_file.as_ref() != Some(&in_file) {
                    let baseline =
                        if hold.before.in_file.is_some() { in_file.clone() } else { hold.baseline };
                    let before = EntryCondition { in_file: Some(in_file), ..hold.before };
                    ledger.record(Event::EntryRebased { node: node(), entry, baseline, before });
                }
            }
        }
        state.entries.pinned = Some((pins, Instant::now(), snapshot.worker));
        Ok(())
    }
}

/// Removes the ledger's change's pins from the member's maps and ACLs, and changes no entry.
pub async fn remove_entry_pins(ledger: &Ledger, remote: &RemoteNode, member: &Member) -> Result<(), Failure> {
    let (id, pins) = ledger.read(|change| (change.id.clone(), entries::pins(change, member, None)));
    for (kind, file) in pins.keys() {
        let removed =
            remote.pin_entries(&ledger.permit().await?, (*kind, file), &id, &Default::default()).await;
        removed.map_err(|failed| given_up(ledger, &remote.node.name, failed))?;
    }
    Ok(())
}
