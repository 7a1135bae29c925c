//! What must come true once the faults have stopped.

use std::time::Duration;

use super::{Judge, Judged, require};
use crate::{
    model::{ChangeId, RowId},
    sim::{fleet::Fleet, haproxy::Backend, scenario::NodeTrait},
};

/// A watcher stops fighting over a row that is changed this often.
const CONTESTED: usize = 5;

impl Judge {
    pub fn nothing_to_repair(&self) -> bool {
        let counted = self.tested.take();
        let in_place = self.holds_in_place().is_ok();
        self.tested.replace(counted);
        in_place
    }

    pub(super) fn holds_in_place(&self) -> Judged {
        for (change, account) in &self.accounts {
            for ((node, row), hold) in &account.holds {
                let history = &self.nodes[node];
                if history.meddlings(row, Duration::ZERO) < CONTESTED {
                    let held = history.now(row).is_none_or(|it| it.effective >= hold.level);
                    require!(
                        self,
                        WatcherRepairs,
                        held,
                        "the hold of {change} on {row} on {node} is not repaired"
                    );
                }
            }
            for node in &account.stops {
                require!(
                    self,
                    WatcherRepairs,
                    self.nodes[node].down.is_some(),
                    "{node} runs, and {change} has shut it down"
                );
            }
        }
        Ok(())
    }

    /// A restore rightly keeps a light server out while a heavy one cannot return, and a node out
    /// while one of its backends is empty.
    pub(super) fn stuck(&self, change: &ChangeId, fleet: &Fleet) -> Judged {
        let asks = self.accounts[change].since_opened();
        let hindered = fleet.machines.values().any(|machine| {
            let (spec, history) = (&machine.spec, &self.nodes[&machine.spec.id]);
            let matters = |row: &&RowId| {
                let mut neighbours = history.rows().filter(|other| other.backend == row.backend);
                asks.iter().any(|ask| ask.stops(spec))
                    || neighbours.any(|other| asks.iter().any(|ask| ask.selects(spec, other)))
            };
            let disabled = |row: &RowId| {
                machine
                    .config
                    .lines()
                    .chain(machine.daemon.iter().flat_map(|it| it.current.config.lines()))
                    .any(|line| line.row == *row && line.disabled)
            };
            let kept_out = |row: &&RowId| {
                self.is_kept_out(change, spec, row) || (history.config_edited && disabled(row))
            };
            // A node that a released change has left stopped is nobody's to start.
            let abandoned =
                history.down.is_some() && self.accounts.values().any(|account| account.ever_released);
            let emptied =
                |backend: &Backend| backend.servers.iter().all(|line| line.backup || line.origin.is_none());
            let config = machine.daemon.as_ref().map_or(&machine.config, |daemon| &daemon.current.config);
            let gutted = history.config_edited
                && config.backends.iter().any(emptied)
                && asks.iter().any(|ask| ask.stops(spec));
            abandoned || gutted || history.rows().filter(kept_out).any(|row| matters(&row))
        });
        require!(self, EverythingEnds, hindered, "{change} cannot be restored, and nothing is in its way");
        Ok(())
    }

    pub(super) fn nothing_left(&self, fleet: &Fleet) -> Judged {
        for (change, _) in self.accounts.iter().filter(|(_, account)| !account.is_open()) {
            self.no_pins(change, fleet.machines.values())?;
        }
        // A release leaves everything as it is.
        if self.accounts.values().any(|account| account.ever_released || account.is_open()) {
            return Ok(());
        }
        for (node, machine) in &fleet.machines {
            require!(
                self,
                BackAtBaseline,
                machine.daemon.is_some() && !machine.is_out(),
                "{node} is left out of service"
            );
            let (is, was) = (machine.config_paused, machine.spec.has(NodeTrait::ConfigPaused));
            require!(
                self,
                BackAtBaseline,
                is == was,
                "config management on {node} is left with paused = {is}"
            );
        }
        Ok(())
    }
}
