//! What must come true once the faults have stopped.

use std::time::Duration;

use super::{Judge, Judged, history::Sample, worker};
use crate::{
    model::{Admin, ChangeId, Field, RowId},
    sim::{
        command::Flag,
        fleet::Fleet,
        haproxy::{Backend, Balance, RowState},
        scenario::NodeTrait,
    },
};

/// A watcher stops fighting over a row that is changed this often.
const CONTESTED: usize = 5;

impl Judge {
    pub fn nothing_to_repair(&self, fleet: &Fleet) -> bool {
        self.uncounted(|| self.holds_in_place(fleet).is_ok())
    }

    pub(super) fn holds_in_place(&self, fleet: &Fleet) -> Judged {
        for (change, account) in &self.accounts {
            for ((node, row, field), hold) in &account.holds {
                let history = &self.nodes[node];
                if history.meddlings(row, Duration::ZERO) < CONTESTED {
                    // A weight of 0 is somebody's stricter state, and a ramp that was cut short stays at its share.
                    let is_lighter = |it: Sample| {
                        it.own.weight == 0
                            || self
                                .runs
                                .iter()
                                .any(|run| run.command.change == *change && run.command.has(&Flag::Ramp))
                    };
                    let is_needed = || {
                        self.guarded
                            && worker(fleet, *node).is_some_and(|it| {
                                it.servers.of(&row.backend).filter(|it| it.usable()).all(|it| {
                                    account
                                        .asks
                                        .iter()
                                        .any(|ask| ask.selects(&fleet.machines[node].spec, &it.line.row))
                                })
                            })
                    };
                    let held = history
                        .now(row)
                        .is_none_or(|it| hold.stands(it) || (*field == Field::Weight && is_lighter(it)))
                        || is_needed();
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
            let abandoned = history.down.is_some()
                && self.accounts.values().any(|account| account.released.contains(&spec.id));
            let emptied =
                |backend: &Backend| backend.servers.iter().all(|line| line.backup || line.origin.is_none());
            let config = machine.daemon.as_ref().map_or(&machine.config, |daemon| &daemon.current.config);
            let gutted = history.config_edited
                && config.backends.iter().any(emptied)
                && asks.iter().any(|ask| ask.stops(spec));
            let persists = self.accounts[change].is_undoing
                && config.backends.iter().any(|it| it.balance == Balance::Persist);
            abandoned || gutted || persists || history.rows().filter(kept_out).any(|row| matters(&row))
        });
        require!(self, EverythingEnds, hindered, "{change} cannot be restored, and nothing is in its way");
        Ok(())
    }

    pub(super) fn nothing_left(&self, fleet: &Fleet) -> Judged {
        for (change, account) in &self.accounts {
            require!(self, EverythingEnds, !account.is_open(), "{change} is left open");
            self.no_pins(
                change,
                fleet.machines.values().filter(|it| !account.released.contains(&it.spec.id)),
            )?;
        }
        // A release leaves everything as it is.
        if self.accounts.values().any(|account| !account.released.is_empty()) {
            return Ok(());
        }
        for (node, machine) in &fleet.machines {
            require!(
                self,
                BackAtBaseline,
                machine.daemon.is_some() && !machine.is_out(),
                "{node} is left out of service"
            );
            self.tables_are_back(machine)?;
            // Whatever nobody but hafleet has touched is as the config has it.
            let history = &self.nodes[node];
            let only_ours = !history.config_edited && !machine.spec.has(NodeTrait::DumpsState);
            for line in machine
                .config
                .lines()
                .filter(|line| only_ours && history.meddlings(&line.row, Duration::ZERO) == 0)
            {
                let (row, usual) = (
                    &line.row,
                    RowState {
                        admin: if line.disabled { Admin::Maint } else { Admin::Ready },
                        weight: line.weight,
                        agent_muted: false,
                    },
                );
                let is = history.now(row).map_or(usual, |it| it.own);
                require!(
                    self,
                    BackAtBaseline,
                    is == usual,
                    "every change is restored, and {row} on {node} is {is:?}"
                );
            }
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
