//! Commands on a node. One that writes goes as the real script does: it starts, is listed by
//! `ps`, says so, waits ten seconds for its job, and then runs to its end whoever is listening.

use std::{fmt::Write, sync::Arc, time::Duration};

use tokio::sync::oneshot;

use super::{SimNetwork, deploys, link::Wire, network::within};
use crate::{
    model::Hook,
    sim::{
        command::Deploy,
        fault::{HookFault, Snag},
        haproxy::{TABLE_FILES, Version, lines_of},
        inventory::STATE_FILE,
        scenario::{NodeId, NodeTrait},
        state::State,
        trace::{Deed, Happening, Pid},
    },
    transport::{Exit, NodeCommand, Output, TransportError},
};

const WAITS_FOR_JOB: Duration = Duration::from_secs(10);
/// How long a machine had been up when the simulation began.
const UP_BEFORE: Duration = Duration::from_secs(86_400);

pub fn exits(status: i32, printed: impl Into<String>) -> Output {
    let failure = (status != 0).then(|| Exit { status: Some(status), stderr: String::new() });
    Output { stdout: printed.into(), failure }
}

pub async fn run(
    wire: Arc<Wire>,
    network: &SimNetwork,
    command: &NodeCommand,
    limit: Duration,
) -> Result<Output, TransportError> {
    let run = network.process.pid;
    let (NodeCommand::SwapFile { by, .. } | NodeCommand::Hook { by, .. }) = command else {
        let look = async {
            wire.cross().await;
            let output = wire.sim.lock().carry_out(wire.node, run, command);
            wire.cross().await;
            output
        };
        return within(limit, "the command", look).await;
    };
    let ((started, has_started), (go, job), (done, output)) =
        (oneshot::channel(), oneshot::channel(), oneshot::channel());
    let (arguments, command) =
        (format!("sh -c echo --hafleet-begins--; : {by}; (sleep 10; kill $$)"), command.clone());
    let on_node = wire.clone();
    tokio::spawn(async move {
        let (wire, node) = (&*on_node, on_node.node);
        if wire.broken.run_until_cancelled(wire.cross()).await.is_none() {
            return;
        }
        let pid = wire.sim.lock().machine(node).new_number();
        wire.sim.lock().machine(node).jobs.insert(pid, arguments);
        let _ = started.send(());
        let awaited = wire.broken.run_until_cancelled(await_job(wire, job));
        if let Ok(Some(Some(takes))) = tokio::time::timeout(WAITS_FOR_JOB, awaited).await {
            tokio::time::sleep(takes).await;
            let deploy = if let NodeCommand::Hook { script, .. } = &command {
                Deploy::within(script).map(|it| (it, script.contains(Deploy::HITLESS)))
            } else {
                None
            };
            // A reboot has ended it otherwise.
            let is_alive = wire.sim.lock().machine(node).jobs.contains_key(&pid);
            let output = match deploy {
                _ if !is_alive => None,
                Some((deploy, hitless)) => deploys::on_node(&wire.sim, run, node, pid, deploy, hitless).await,
                None => Some(wire.sim.lock().carry_out(node, run, &command)),
            };
            output.map(|output| done.send(output));
        }
        wire.sim.lock().machine(node).jobs.remove(&pid);
    });
    let start = async {
        let _ = has_started.await;
        wire.cross().await;
    };
    within(network.timeout * 2, "starting a command", start).await?;
    network.process.alive().await;
    let _ = go.send(());
    let finish = async {
        let output = output.await;
        wire.cross().await;
        output.unwrap_or(Output {
            stdout: String::new(),
            failure: Some(Exit { status: None, stderr: String::new() }),
        })
    };
    within(limit, "the command", finish).await
}

/// How long the job will take, if it arrives whole.
async fn await_job(wire: &Wire, job: oneshot::Receiver<()>) -> Option<Duration> {
    let sent = job.await;
    let (snag, usual) = {
        let mut state = wire.sim.lock();
        (state.machine(wire.node).link.snag.take(), Duration::from_millis(state.random.u64(3..40)))
    };
    if let Some(Snag::Late(_, delay)) = snag {
        wire.stall(delay.0);
    }
    wire.cross().await;
    match snag {
        Some(Snag::Broken(percent)) => {
            wire.broken.cancel();
            sent.ok().filter(|()| percent == 100).map(|()| usual)
        }
        Some(Snag::Sluggish(takes)) => sent.ok().map(|()| takes.0),
        Some(Snag::Late(..)) | None => sent.ok().map(|()| usual),
    }
}

impl State {
    fn carry_out(&mut self, node: NodeId, run: Pid, command: &NodeCommand) -> Output {
        let now = self.now;
        let machine = self.machine(node);
        let sum = |text: &str| format!("{} {}", crc32fast::hash(text.as_bytes()), text.len());
        let print = |text: &str| exits(0, format!("{}\n{text}.", sum(text)));
        match command {
            NodeCommand::ReadFile { path } | NodeCommand::SwapFile { path, .. } if path != STATE_FILE => {
                let table = TABLE_FILES.iter().position(|(it, _)| it == path);
                let table = table.unwrap_or_else(|| panic!("a simulated node has no file {path:?}"));
                let file = &mut machine.table_files[table];
                match command {
                    NodeCommand::SwapFile { checksum, text, .. }
                        if *checksum == sum(file) && text != file =>
                    {
                        let (before, after) =
                            (lines_of(&std::mem::replace(file, text.clone())), lines_of(text));
                        self.note(Happening::Did(
                            run,
                            node,
                            Deed::Table { table, in_file: true, before, after },
                        ));
                        print(text)
                    }
                    _ => print(file),
                }
            }
            NodeCommand::SwapFile { checksum, text, .. } if *checksum == sum(&machine.state_file) => {
                if *text != machine.state_file {
                    let before = machine.pins();
                    machine.state_file.clone_from(text);
                    let after = machine.pins();
                    self.note(Happening::Did(run, node, Deed::Pins { before, after }));
                }
                print(text)
            }
            NodeCommand::ReadFile { .. } | NodeCommand::SwapFile { .. } => print(&machine.state_file),
            NodeCommand::Hook { hook, .. } => self.run_hook(node, run, *hook),
            NodeCommand::AskHook { .. } => exits(i32::from(!machine.config_paused), ""),
            NodeCommand::ListProcesses => exits(0, self.list_processes(node)),
            NodeCommand::ListRivals { .. } => exits(0, ""),
            NodeCommand::ReadConfig { pid, .. } => {
                let worker = machine
                    .daemon
                    .iter()
                    .flat_map(|daemon| daemon.workers())
                    .find(|worker| worker.pid == *pid);
                let written = if worker.is_some_and(|it| Arc::ptr_eq(&it.config, &machine.config)) {
                    0
                } else {
                    u32::MAX
                };
                exits(
                    0,
                    worker
                        .map(|_| format!("{}hafleet-written {written}\n", machine.config.text()))
                        .unwrap_or_default(),
                )
            }
            NodeCommand::Uptime => {
                let up = machine.booted.map_or(UP_BEFORE + now, |booted| now.saturating_sub(booted));
                exits(0, format!("{:.2} 0.00\n", up.as_secs_f64()))
            }
            NodeCommand::BootId => exits(0, format!("{:?}\n", machine.booted)),
            NodeCommand::Inspect(check) if check.contains("config:") && !check.contains("lacks-") => {
                exits(i32::from(check.contains("config:false")), "")
            }
            // Every hook's program is there.
            NodeCommand::Inspect(check) if check.contains("lacks-") => exits(0, ""),
            NodeCommand::Inspect(_) => exits(127, "a simulated node has no shell"),
        }
    }

    fn run_hook(&mut self, node: NodeId, run: Pid, hook: Hook) -> Output {
        let now = self.now;
        let fits = |fault: &mut HookFault| hook == Hook::Stop || !matches!(fault, HookFault::Lingers(_));
        let fault = self.machine(node).hook_fault.take_if(fits);
        if fault == Some(HookFault::Fails) {
            return exits(2, "it went wrong");
        }
        if hook != Hook::ConfigIsPaused {
            self.note(Happening::Did(run, node, Deed::Hook(hook)));
        }
        let machine = self.machine(node);
        match hook {
            Hook::ConfigIsPaused => return exits(i32::from(!machine.config_paused), ""),
            Hook::PauseConfig | Hook::ResumeConfig => machine.config_paused = hook == Hook::PauseConfig,
            Hook::LeaveRotation | Hook::JoinRotation => machine.out_of_rotation = hook == Hook::LeaveRotation,
            Hook::DisableAtBoot | Hook::EnableAtBoot => machine.starts_at_boot = hook == Hook::EnableAtBoot,
            Hook::Start => self.start(node, Some(run)),
            Hook::Run => panic!("a simulated roll runs only `deploy`"),
            Hook::Stop => {
                if let (Some(daemon), Some(HookFault::Lingers(length))) = (&machine.daemon, fault) {
                    machine.lingering = Some(([daemon.pid, daemon.current.pid], now + length.0));
                }
                self.stop(node, Some(run));
            }
        }
        exits(if fault == Some(HookFault::FailsAfterActing) { 2 } else { 0 }, "")
    }

    fn list_processes(&mut self, node: NodeId) -> String {
        let now = self.now;
        let machine = self.machine(node);
        let binary =
            if machine.spec.has(NodeTrait::Enterprise) { "/opt/hapee/hapee-lb" } else { "/usr/sbin/haproxy" };
        let running =
            machine.daemon.iter().map(|daemon| (daemon.pid, daemon.workers().map(|it| it.pid).collect()));
        let lingering = machine.lingering.filter(|(_, until)| now < *until);
        let mut out = String::from("    1     0 Ss   /sbin/init\n  400     1 Ss   sshd: /usr/sbin/sshd -D\n");
        for (master, workers) in running.chain(lingering.map(|([master, worker], _)| (master, vec![worker])))
        {
            for (pid, parent) in
                [(master, 1)].into_iter().chain(workers.into_iter().map(|pid: u32| (pid, master)))
            {
                let is_new = machine.daemon.as_ref().is_some_and(|it| it.current.pid == pid)
                    && machine.replaced < Some(pid);
                let finish =
                    machine.replaced.filter(|_| is_new).map(|old| format!(" -sf {old}")).unwrap_or_default();
                let _ =
                    writeln!(out, "{pid:5} {parent:5} S    {binary}{finish} -W -f /etc/haproxy/haproxy.cfg");
            }
        }
        // The process that is reading the config. Before 3.1 it is the master, which comes last and so stands.
        if let Some(daemon) = machine.daemon.as_ref().filter(|_| machine.master_life.is_cancelled()) {
            let (pid, parent) =
                if machine.spec.version == Version::V3_4 { (999, daemon.pid) } else { (daemon.pid, 1) };
            let _ = writeln!(
                out,
                "{pid:5} {parent:5} S    {binary} -sf {} -W -f /etc/haproxy/haproxy.cfg",
                daemon.current.pid
            );
        }
        for (pid, arguments) in &machine.jobs {
            let _ = writeln!(out, "{pid:5}   400 Ss   {arguments}");
        }
        out
    }
}
