//! Makes faults happen. One that finds nothing to act on is neither traced nor counted.

use std::{sync::Arc, time::Duration};

use super::{
    fault::{ConfigEdit, Fault, InventoryEdit, NodeFault, ProcessFault},
    haproxy::{Config, Origin, Request, RowWrite, ServerLine},
    scenario::NodeId,
    state::{Sim, State},
    trace::Happening,
};
use crate::model::{Period, RowId};

pub fn inject(sim: &Sim, desk: usize, fault: &Fault) {
    let state = &mut *sim.lock();
    let happened = match fault {
        Fault::Node(node, fault) => {
            state.fleet.machines.contains_key(node) && state.on_node(sim, *node, fault)
        }
        Fault::Fleet(fault) => {
            state.nodes().into_iter().filter(|node| state.on_node(sim, *node, fault)).count() > 0
        }
        Fault::Process(fault) => state.on_process(desk, *fault),
        Fault::FullDisk(length) => {
            state.journals.full_until = state.lasts(*length);
            true
        }
        Fault::StoreOutage(length) => {
            let until = state.lasts(*length);
            state.journals.go_down(state.now, until);
            true
        }
        Fault::GateFails(length) => {
            state.gate_fails_until = state.lasts(*length);
            true
        }
        Fault::BrokenInventory(length) => {
            state.inventory_broken_until = state.lasts(*length);
            true
        }
        &Fault::OriginDies(origin, length) => {
            state.lasts(length);
            state.edit_origins(|origins| origins.dead.push(origin));
            sim.later(length.0, move |state| state.edit_origins(|it| it.dead.retain(|dead| *dead != origin)));
            true
        }
        &Fault::Failover(length) => {
            state.lasts(length);
            state.edit_origins(|origins| origins.failed_over = true);
            sim.later(length.0, |state| state.edit_origins(|origins| origins.failed_over = false));
            true
        }
        Fault::ColleagueRaces => !std::mem::replace(&mut state.colleague_waits, true),
        Fault::Agent(origin, says) => {
            state.edit_origins(|origins| _ = origins.agents.insert(*origin, *says));
            true
        }
    };
    if happened {
        *state.injected.entry(fault.kind()).or_default() += 1;
        state.injected_in_runs += u64::from(state.desks.iter().any(|desk| desk.process.is_some()));
        state.note(Happening::Fault(fault.clone()));
    }
}

impl State {
    /// Takes back every fault that lies in wait or has no end, and returns when the rest will be over.
    pub fn disarm(&mut self) -> Duration {
        self.desks.iter_mut().for_each(|desk| desk.at_record.clear());
        self.journals.tear = None;
        self.colleague_waits = false;
        self.edit_origins(|origins| origins.agents.clear());
        self.mend_releases();
        for machine in self.fleet.machines.values_mut() {
            (machine.link.snag, machine.hook_fault, machine.listed) = (None, None, true);
        }
        self.calm_at
    }

    pub fn mend_releases(&mut self) {
        self.edit_origins(|origins| origins.bad.clear());
        self.fleet.machines.values_mut().for_each(|machine| machine.has_bad_release = false);
    }

    /// When a fault of this length will be over.
    fn lasts(&mut self, length: Period) -> Duration {
        self.calm_at = self.calm_at.max(self.now + length.0);
        self.now + length.0
    }

    fn on_process(&mut self, desk: usize, fault: ProcessFault) -> bool {
        let Some(process) = self.desks[desk].process.clone() else { return false };
        match fault {
            ProcessFault::Crash => process.dead.cancel(),
            ProcessFault::TornRecord(percent) => self.journals.tear = Some((process.pid, percent)),
            ProcessFault::Interrupt => process.interrupt.cancel(),
            ProcessFault::Terminate if process.terminate.is_cancelled() => return false,
            ProcessFault::Terminate => process.terminate.cancel(),
            ProcessFault::LoseLease => return self.journals.end_leases(Some(process.pid), self.now),
            ProcessFault::ClockJump(seconds) => self.desks[desk].clock_skew += i64::from(seconds),
        }
        true
    }

    fn on_node(&mut self, sim: &Sim, node: NodeId, fault: &NodeFault) -> bool {
        let now = self.now;
        match *fault {
            NodeFault::Reload(takes) => {
                self.lasts(takes);
                return self.reload(sim, node, takes.0, true);
            }
            NodeFault::FailedReload => return self.reload(sim, node, Duration::from_millis(20), false),
            NodeFault::Restart(length) => {
                self.lasts(length);
                self.stop(node, None);
                sim.later(length.0, move |state| state.start(node, None));
            }
            NodeFault::Reboot(length) => {
                self.stop(node, None);
                self.reboot(sim, node, length.0);
            }
            NodeFault::Hang(length) => self.machine(node).hung_until = self.lasts(length),
            NodeFault::Cut(length) => {
                let until = self.lasts(length);
                self.machine(node).link.cut(until);
            }
            NodeFault::Freeze(length) => self.machine(node).link.frozen = (now, self.lasts(length)),
            NodeFault::Slow { round_trip, lasts } => {
                self.machine(node).link.slow = (round_trip.0, self.lasts(lasts))
            }
            NodeFault::Snag(snag) => return self.machine(node).link.snag.replace(snag).is_none(),
            NodeFault::Hook(fault) => return self.machine(node).hook_fault.replace(fault).is_none(),
            NodeFault::Session(ref row, length) => return self.open_session(node, row, length),
            NodeFault::ColleagueSets(ref row, admin) => {
                return self.colleague(node, row, RowWrite::State(admin));
            }
            NodeFault::ColleagueWeighs(ref row, to) => {
                return self.colleague(node, row, RowWrite::Weight(to));
            }
            NodeFault::WipeStateFile => self.machine(node).state_file = "1\n".into(),
            NodeFault::Config(ref edit) => {
                return edit_config(Arc::make_mut(&mut self.machine(node).config), edit);
            }
            NodeFault::Inventory(edit) => return self.edit_inventory(node, edit),
        }
        true
    }

    fn open_session(&mut self, node: NodeId, row: &RowId, length: Period) -> bool {
        self.lasts(length);
        let handle = 0x5600_0000_0000 + u64::from(self.machine(node).new_number());
        let Some(machine) = self.fleet.machines.get_mut(&node) else { return false };
        let around = machine.surroundings(&self.fleet.origins, self.now);
        machine
            .daemon
            .as_mut()
            .is_some_and(|daemon| daemon.current.open_session(row, handle, length.0, around))
    }

    pub fn colleague(&mut self, node: NodeId, row: &RowId, write: RowWrite) -> bool {
        let now = self.now;
        let Some(daemon) = &mut self.machine(node).daemon else { return false };
        let before = daemon.current.state_of(row);
        daemon.current.answer(&Request::Row(row.clone(), write), now, &mut String::new());
        let Some(to) = daemon.current.state_of(row).filter(|after| Some(*after) != before) else {
            return false;
        };
        self.note(Happening::Moved { node, row: row.clone(), to, by_agent: false });
        true
    }

    fn edit_inventory(&mut self, node: NodeId, edit: InventoryEdit) -> bool {
        let listed = self.fleet.machines.values().filter(|machine| machine.listed).count();
        let machine = self.machine(node);
        match edit {
            InventoryEdit::List => !std::mem::replace(&mut machine.listed, true),
            InventoryEdit::Unlist => listed > 1 && std::mem::take(&mut machine.listed),
            InventoryEdit::DropStateFile => std::mem::take(&mut machine.state_file_listed),
            InventoryEdit::Move => {
                machine.moves += 1;
                machine.link.cut(Duration::ZERO);
                true
            }
        }
    }
}

fn edit_config(config: &mut Config, edit: &ConfigEdit) -> bool {
    if *edit == ConfigEdit::MovePort {
        config.port += 2;
        return true;
    }
    let (ConfigEdit::Add(row)
    | ConfigEdit::Remove(row)
    | ConfigEdit::ToggleDisabled(row)
    | ConfigEdit::Weigh(row, _)) = edit
    else {
        let lines = config.backends.iter_mut().flat_map(|backend| &mut backend.servers);
        let mut slots: Vec<_> = lines.filter(|line| line.slot).map(Arc::make_mut).collect();
        let origins: Vec<_> = slots.iter().map(|slot| slot.origin).collect();
        slots.iter_mut().zip(origins.iter().cycle().skip(1)).for_each(|(slot, origin)| slot.origin = *origin);
        return slots.len() > 1;
    };
    let tracked = config.lines().any(|line| line.track.as_ref() == Some(row));
    let Some(backend) = config.backends.iter_mut().find(|backend| backend.name == row.backend) else {
        return false;
    };
    match (edit, backend.servers.iter().position(|line| line.row == *row)) {
        (ConfigEdit::Add(_), None) => backend.servers.push(Arc::new(ServerLine::new(row.clone(), Origin(9)))),
        (ConfigEdit::Remove(_), Some(at)) if !tracked => drop(backend.servers.remove(at)),
        (ConfigEdit::ToggleDisabled(_), Some(at)) => Arc::make_mut(&mut backend.servers[at]).disabled ^= true,
        (ConfigEdit::Weigh(_, weight), Some(at)) => Arc::make_mut(&mut backend.servers[at]).weight = *weight,
        _ => return false,
    }
    true
}
