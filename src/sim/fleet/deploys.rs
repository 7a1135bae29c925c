//! A roll's command. Once begun it runs to its end, whatever becomes of hafleet.

use std::time::Duration;

use super::shell::exits;
use crate::{
    sim::{
        command::{Deploy, Release},
        process::Process,
        scenario::NodeId,
        state::{Sim, State},
        trace::{Happening, Pid, Subject},
    },
    transport::Output,
};

const REBOOT_TAKES: Duration = Duration::from_secs(4);
const RELOAD_TAKES: Duration = Duration::from_millis(60);

impl State {
    /// Whether this is the one failure of a flaky command.
    fn flakes(&mut self, deploy: Deploy, subject: &Subject) -> bool {
        deploy.release == Release::Flaky && self.fleet.flaked.insert(subject.to_string())
    }
}

/// For a machine or a runbook's step, on the operator's own machine.
pub async fn here(sim: &Sim, process: &Process, line: &str, deploy: Deploy, subject: Subject) -> Output {
    let (run, listed) = (process.pid, (process.desk, line.to_owned()));
    let origin = if let Subject::Machine(_, origin) = subject { origin } else { None };
    {
        let mut state = sim.lock();
        state.advance_all();
        state.fleet.deploys.push(listed.clone());
        state.note(Happening::CommandBegan(run, subject.clone()));
    }
    let sim = sim.clone();
    let command = tokio::spawn(async move {
        tokio::time::sleep(deploy.takes.0).await;
        let mut state = sim.lock();
        let failed = state.flakes(deploy, &subject);
        state.edit_origins(|origins| {
            origins.bad.retain(|it| Some(*it) != origin);
            origins.bad.extend(origin.filter(|_| deploy.release == Release::Bad));
        });
        state.fleet.deploys.retain(|it| *it != listed);
        state.note(Happening::CommandEnded { run, subject, failed });
        exits(i32::from(failed), "")
    });
    command.await.expect("the command does not panic")
}

/// An upgrade, as the node's process `pid`.
pub async fn on_node(
    sim: &Sim,
    run: Pid,
    node: NodeId,
    pid: u32,
    deploy: Deploy,
    hitless: bool,
) -> Option<Output> {
    let subject = Subject::Node(node);
    sim.lock().note(Happening::CommandBegan(run, subject.clone()));
    tokio::time::sleep(deploy.takes.0).await;
    let mut state = sim.lock();
    // A reboot has ended it otherwise.
    let is_alive = state.machine(node).jobs.contains_key(&pid);
    let failed = !is_alive || state.flakes(deploy, &subject);
    if is_alive {
        state.machine(node).has_bad_release = deploy.release == Release::Bad;
    }
    if is_alive && hitless {
        state.reload(sim, node, RELOAD_TAKES, true);
    } else if is_alive {
        state.stop(node, Some(run));
        match deploy.release {
            Release::Kernel => state.reboot(sim, node, REBOOT_TAKES),
            Release::Good => state.start(node, Some(run)),
            Release::Bad | Release::Flaky => {}
        }
    }
    state.note(Happening::CommandEnded { run, subject, failed });
    is_alive.then(|| exits(i32::from(failed), ""))
}
