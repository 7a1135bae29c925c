//! One node: its HAProxy, its files and its processes.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio_util::sync::CancellationToken;

use super::link::Link;
use crate::{
    model::{ChangeId, RowId},
    sim::{
        fault::HookFault,
        haproxy::{Backend, Bind, Config, Daemon, Origins, Surroundings, TABLE_FILES},
        scenario::{NodeId, NodeSpec, NodeTrait},
        state::{Sim, State},
        trace::{Happening, Pid},
    },
};

pub struct Machine {
    pub spec: NodeSpec,
    pub link: Link,
    pub listed: bool,
    pub state_file_listed: bool,
    /// How often its address has changed.
    pub moves: u32,
    pub booted: Option<Duration>,
    /// The config on disk.
    pub config: Arc<Config>,
    pub state_file: String,
    pub table_files: [String; 2],
    pub daemon: Option<Daemon>,
    /// Ends when the daemon does.
    pub life: CancellationToken,
    /// Ends when the master re-executes itself. Until it is replaced, the master does not listen.
    pub master_life: CancellationToken,
    /// The worker that the latest reload was to take over from.
    pub replaced: Option<u32>,
    pub hung_until: Duration,
    /// A master and its worker that have closed their sockets, and when they will exit.
    pub lingering: Option<([u32; 2], Duration)>,
    /// The arguments of each running command that writes.
    pub jobs: BTreeMap<u32, String>,
    pub hook_fault: Option<HookFault>,
    pub out_of_rotation: bool,
    pub starts_at_boot: bool,
    /// Its frontend sends every request to no backend.
    pub has_bad_release: bool,
    pub config_paused: bool,
    last_number: u32,
}

impl Machine {
    pub fn new(spec: NodeSpec, backends: Vec<Backend>) -> Self {
        let grace = Duration::from_secs(if spec.has(NodeTrait::Grace) { 2 } else { 0 });
        let side = match (spec.has(NodeTrait::AbstractSocket), spec.has(NodeTrait::UnboundFrontend)) {
            (true, _) => Bind::Abstract,
            (false, true) => Bind::Nothing,
            (false, false) => Bind::Port,
        };
        Self {
            link: Link::new(spec.round_trip.0),
            listed: !spec.has(NodeTrait::Unlisted),
            state_file_listed: spec.has(NodeTrait::Pins),
            moves: 0,
            booted: None,
            config: Arc::new(Config { version: spec.version, backends, port: 80, grace, side }),
            state_file: "1\n".into(),
            table_files: TABLE_FILES.map(|(_, text)| text.into()),
            daemon: None,
            life: CancellationToken::new(),
            master_life: CancellationToken::new(),
            replaced: None,
            hung_until: Duration::ZERO,
            lingering: None,
            jobs: BTreeMap::new(),
            hook_fault: None,
            out_of_rotation: false,
            starts_at_boot: true,
            has_bad_release: false,
            config_paused: spec.has(NodeTrait::ConfigPaused),
            last_number: 1000 + u32::from(spec.id.0) * 50_000,
            spec,
        }
    }

    pub fn host(&self) -> String {
        format!("{}.{}", self.spec.id, self.moves)
    }

    /// A pid, with the next one spare, or a session's handle.
    pub fn new_number(&mut self) -> u32 {
        self.last_number += 2;
        self.last_number
    }

    pub fn surroundings<'a>(&self, origins: &'a Origins, now: Duration) -> Surroundings<'a> {
        Surroundings { now, origins, clients: !self.out_of_rotation, turned_away: self.has_bad_release }
    }

    /// Out of rotation, or with a frontend closed.
    pub fn is_out(&self) -> bool {
        self.out_of_rotation
            || self.daemon.as_ref().is_some_and(|daemon| daemon.current.paused.contains(&true))
    }

    pub fn pins(&self) -> Vec<(ChangeId, RowId)> {
        let pin = |(mark, line): (&str, &str)| {
            let (change, fields) = (mark.strip_prefix("# hafleet ")?, line.split(' ').collect::<Vec<_>>());
            Some((change.split(' ').next()?.parse().ok()?, RowId::new(fields.get(1)?, fields.get(3)?).ok()?))
        };
        self.state_file.lines().zip(self.state_file.lines().skip(1)).filter_map(pin).collect()
    }

    /// Without the two lines in its config, HAProxy does not read the file.
    fn states_to_load(&self) -> String {
        if self.spec.has(NodeTrait::Pins) { self.state_file.clone() } else { String::new() }
    }
}

impl State {
    /// The machine as it is now.
    pub fn machine(&mut self, node: NodeId) -> &mut Machine {
        let machine = self.fleet.machines.get_mut(&node).expect("only known nodes are reached");
        let around = machine.surroundings(&self.fleet.origins, self.now);
        if let Some(daemon) = &mut machine.daemon {
            daemon.advance(around);
            for (row, to) in std::mem::take(&mut daemon.current.moved_by_agents) {
                self.note(Happening::Moved { node, row, to, by_agent: true });
            }
        }
        self.fleet.machines.get_mut(&node).expect("it was just found")
    }

    pub fn nodes(&self) -> Vec<NodeId> {
        self.fleet.machines.keys().copied().collect()
    }

    pub fn advance_all(&mut self) {
        for node in self.nodes() {
            self.machine(node);
        }
    }

    pub fn edit_origins(&mut self, edit: impl FnOnce(&mut Origins)) {
        self.advance_all();
        edit(&mut self.fleet.origins);
        let daemons = self.fleet.machines.values_mut().filter_map(|machine| machine.daemon.as_mut());
        daemons.for_each(|daemon| daemon.current.unsettle());
    }

    pub fn start(&mut self, node: NodeId, by: Option<Pid>) {
        let now = self.now;
        let machine = self.machine(node);
        if machine.daemon.is_none() {
            let pid = machine.new_number();
            let daemon = Daemon::start(pid, machine.config.clone(), &machine.states_to_load(), now);
            machine.daemon.insert(daemon).current.load_tables(&machine.table_files);
            (machine.life, machine.lingering) = (CancellationToken::new(), None);
            machine.master_life = machine.life.child_token();
            self.note(Happening::WorkerStarted { node, by, read_its_files: now });
        }
    }

    pub fn stop(&mut self, node: NodeId, by: Option<Pid>) {
        if self.machine(node).daemon.is_some() {
            // Noted first, so that the judge sees the sessions that it ends.
            self.note(Happening::Stopped { node, by });
            let machine = self.machine(node);
            (machine.daemon, machine.hung_until) = (None, Duration::ZERO);
            machine.life.cancel();
        }
    }

    pub fn reboot(&mut self, sim: &Sim, node: NodeId, takes: Duration) {
        let now = self.now;
        self.calm_at = self.calm_at.max(now + takes);
        let machine = self.machine(node);
        machine.link.cut(now + takes);
        machine.jobs.clear();
        // The firewall rule that keeps a node out of rotation does not survive.
        (machine.booted, machine.out_of_rotation) = (Some(now), false);
        if machine.starts_at_boot {
            sim.later(takes, move |state| state.start(node, None));
        }
    }

    /// The master reads its files at once, and is back after `takes`. Returns whether it was there to ask.
    pub fn reload(&mut self, sim: &Sim, node: NodeId, takes: Duration, works: bool) -> bool {
        let machine = self.machine(node);
        let Some(daemon) = machine.daemon.as_ref().filter(|_| !machine.master_life.is_cancelled()) else {
            return false;
        };
        if machine.spec.has(NodeTrait::DumpsState) {
            machine.state_file.clear();
            daemon.current.show_servers_state(None, &mut machine.state_file);
        }
        machine.master_life.cancel();
        let (life, config, states) = (machine.life.clone(), machine.config.clone(), machine.states_to_load());
        let (tables, read_its_files) = (machine.table_files.clone(), self.now);
        sim.later(takes, move |state| {
            let now = state.now;
            let machine = state.machine(node);
            let pid = machine.new_number();
            let Some(daemon) = machine.daemon.as_mut().filter(|_| !life.is_cancelled()) else { return };
            machine.master_life = life.child_token();
            if works {
                machine.replaced = Some(daemon.current.pid);
                daemon.reload(pid, config, &states, now);
                daemon.current.load_tables(&tables);
                state.note(Happening::WorkerStarted { node, by: None, read_its_files });
            } else {
                daemon.fail_reload();
            }
        });
        true
    }
}
