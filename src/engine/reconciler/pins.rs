//! Keeps a change's pins in a node's state files.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::Instant;

use super::reloads::LONGEST_RELOAD;
use super::{NodeReconciler, doubt::given_up, state::ReconcileState};
use crate::{decide::pins, model::Snapshot};
use crate::{
    engine::Failure,
    journal::Ledger,
    model::{Admin, Event, Field, Pin, Pins, RowId},
    node::{NodeError, PinError, RemoteNode},
};

/// Config management may overwrite the state file, so it is looked at again this often.
const TRUSTED_FOR: Duration = Duration::from_secs(300);
const RETRY_AFTER: Duration = Duration::from_secs(10);

/// The last attempt to write the pins.
pub struct Pinned {
    at: Instant,
    pins: Pins,
    failure: Option<PinError>,
}

impl NodeReconciler {
    /// Returns whether a file had to be edited. A file that the inventory no longer names only
    /// loses pins.
    async fn write_pins(&self, pins: &Pins, snapshot: &Snapshot) -> Result<bool, Failure> {
        let config = if pins::need_the_config(pins, snapshot) {
            self.remote.config(snapshot.worker).await?
        } else {
            None
        };
        let pins = &mut pins.clone();
        pins::set_health(pins, snapshot, config.as_deref());
        let mut only_drops = Pins { held: Vec::new(), neighbours: Vec::new(), ..pins.clone() };
        // Such a file may still have the row further out than it is to be.
        let is_looser = |pin: &&Pin| {
            let earlier =
                self.member(|it| it.holds.get(&pin.row, Field::State).and_then(|hold| hold.earlier));
            pin.state == Admin::Ready || earlier.is_some_and(|(_, earlier)| earlier.admin() > pin.state)
        };
        only_drops.dropped.extend(pins.held.iter().filter(is_looser).map(|pin| pin.row.clone()));
        let mut edited = false;
        for path in self.member(|member| member.state_files.clone()) {
            let pins = if self.node().state_file.as_ref() == Some(&path) { &*pins } else { &only_drops };
            if *pins != Pins::default() {
                let permit = self.session.ledger.permit().await?;
                edited |= self
                    .remote
                    .pin(&permit, &path, &self.session.key.id, pins)
                    .await
                    .map_err(|failed| self.given_up(failed))?;
            }
        }
        Ok(edited)
    }

    /// Brings the state files in line with `pins`. Returns why it could not, if so.
    pub(super) async fn pin(
        &self,
        state: &mut ReconcileState,
        snapshot: &Snapshot,
        pins: Pins,
    ) -> Result<Option<PinError>, Failure> {
        if let Some(Pinned { at, pins: written, failure }) = &state.pinned
            && pins.follow_from(written)
            && at.elapsed() < if failure.is_some() { RETRY_AFTER } else { TRUSTED_FOR }
        {
            return Ok(failure.clone());
        }
        state.pinned = None;
        let failure = match self.write_pins(&pins, snapshot).await {
            Ok(_) => None,
            Err(Failure::Node(NodeError::Pins(failure))) => Some(failure),
            Err(other) => return Err(other),
        };
        state.pinned = Some(Pinned { at: Instant::now(), pins, failure: failure.clone() });
        Ok(failure)
    }

    /// A reload may have replaced the file. If holds `leaked` too, the operator is told why.
    pub(super) async fn check_pins_after_reload(
        &self,
        state: &mut ReconcileState,
        snapshot: &Snapshot,
        pins: &Pins,
        leaked: bool,
    ) -> Result<(), Failure> {
        // A reload that was under way when a run wrote them has read the file before that.
        let came_too_late =
            |it: &Pinned| self.session.is_rollout() && it.at.elapsed() < snapshot.uptime + LONGEST_RELOAD;
        let had_pins = state
            .pinned
            .take()
            .is_none_or(|it| !it.pins.held.is_empty() && it.failure.is_none() && !came_too_late(&it));
        let Some(file) =
            self.node().state_file.as_ref().filter(|_| leaked && had_pins && !pins.held.is_empty())
        else {
            return Ok(());
        };
        let text = match self.write_pins(pins, snapshot).await {
            Ok(true) => format!("the pins were not in {file} at the reload; they have been written again"),
            Ok(false) if !std::mem::replace(&mut state.pin_failure_told, true) => format!(
                "the pins did not work: haproxy.cfg needs `server-state-file {file}` in global and \
                 `load-server-state-from-file global` in defaults; repairs go on"
            ),
            Err(failure @ Failure::Store(_)) => return Err(failure),
            Ok(false) | Err(_) => return Ok(()),
        };
        self.session.ledger.record(Event::Alarm { node: Some(self.name().clone()), text });
        Ok(())
    }
}

/// Removes the ledger's change's pins of `rows`, and changes no row.
pub async fn remove_pins(
    ledger: &Ledger,
    remote: &RemoteNode,
    paths: &BTreeSet<String>,
    rows: BTreeSet<RowId>,
) -> Result<(), Failure> {
    let (id, pins) = (ledger.read(|change| change.id.clone()), Pins { dropped: rows, ..Pins::default() });
    for path in paths {
        let removed = remote.pin(&ledger.permit().await?, path, &id, &pins).await;
        removed.map_err(|failed| given_up(ledger, &remote.node.name, failed))?;
    }
    Ok(())
}
