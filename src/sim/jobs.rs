//! Rolls, weights, ramps, drills and runbooks, each killed at every journal record and then resumed; and a pool
//! that is killed under them.

use super::state::State;
use std::time::Duration;

use super::{
    fault::{Fault, NodeFault, ProcessFault},
    process,
    scenario::Scenario,
    state::Sim,
    trace::{Happening, Pid},
};
use crate::model::{Admin, Period};

const PACE: &str = "--interval 0 --poll 1s --yes";

fn fleet() -> Scenario {
    let check = serde_json::json!({"inter": "200ms", "rise": 2, "fall": 3});
    let backend = |name: &str| {
        let servers = [1, 2].map(|at| serde_json::json!({"row": format!("{name}/s{at}"), "origin": at, "weight": 100, "check": check}));
        serde_json::json!({"name": name, "servers": servers})
    };
    let nodes = [0, 1].map(|id| serde_json::json!({"id": id, "zone": "a", "version": "V2_8", "round_trip": "80ms", "traits": ["Pins", "MasterSocket"]}));
    serde_json::from_value(serde_json::json!({"jitter": 1, "nodes": nodes, "backends": [backend("web"), backend("api")], "operators": [[]]})).unwrap()
}

struct Job {
    /// Run to their end first.
    before: &'static [&'static str],
    line: &'static str,
    /// The steps of its runbook, each a `do` unless it names its key.
    steps: &'static [&'static str],
    gate_fails: bool,
    /// What its command has to run for, once each.
    rolls: &'static [&'static str],
    /// What s1 has to be at the end. s2 is as it was.
    s1: (Admin, u32),
}

const JOB: Job =
    Job { before: &[], line: "", steps: &[], gate_fails: false, rolls: &[], s1: (Admin::Ready, 100) };

async fn run(sim: &Sim, line: &str) -> Option<u8> {
    let pid = Pid(sim.lock().trace.len() as u32 + 100);
    let line = format!(
        "{line} {}",
        match line.split(' ').next() {
            Some("release") => "--yes",
            Some("apply") => "--poll 1s --yes",
            _ => PACE,
        }
    );
    tokio::time::timeout(Duration::from_secs(600), process::run_line(sim, 0, pid, &line, Duration::ZERO))
        .await
        .expect("it ends")
}

/// Returns whether the job had that many records to be killed at.
async fn kill_at(record: usize, job: &Job) -> bool {
    let sim = Sim::new(&fleet());
    sim.lock().judged = false;
    let step = |(at, step): (usize, &&str)| {
        let (key, text) = step.split_once(" = ").unwrap_or(("do", step));
        format!("[[steps]]\nname = \"step{at}\"\n{key} = {text:?}\n")
    };
    sim.lock().desks[0].runbook =
        format!("name = \"r\"\n{}", String::from_iter(job.steps.iter().enumerate().map(step)));
    tokio::time::sleep(Duration::from_secs(2)).await;
    for line in job.before {
        assert_eq!(run(&sim, line).await, Some(0));
    }
    let reload = Fault::Fleet(NodeFault::Reload(Period(Duration::from_millis(50))));
    // Every other time, the fleet reloads as the run dies.
    let faults = [Fault::Process(ProcessFault::Crash), reload].into_iter().take(1 + record % 2);
    {
        let mut state = sim.lock();
        (state.desks[0].records, state.desks[0].at_record) =
            (0, faults.map(|fault| (record, fault)).collect());
    }
    if job.gate_fails {
        sim.later(Duration::from_secs(4), |state| state.gate_fails_until = Duration::MAX);
    }
    let was_killed = run(&sim, job.line).await.is_none();
    sim.lock().desks[0].at_record.clear();
    tokio::time::sleep(Duration::from_secs(20)).await;
    // The operator looks at the machine before saying what became of its command.
    let journal = String::from_utf8(sim.lock().journals.contents()).unwrap();
    let rolled = |state: &State| {
        Vec::from_iter(state.trace.iter().filter_map(|(_, it)| {
            if let Happening::CommandEnded { subject, .. } = it { Some(subject.to_string()) } else { None }
        }))
    };
    let answer =
        if journal.matches("run_started").count() > rolled(&sim.lock()).len() { "again" } else { "done" };
    let exit = match run(&sim, &format!("resume C --unknown-run {answer}")).await {
        // It died before its step was on record.
        Some(3) if journal.matches("\"event\":\"step\"").count() == usize::from(!job.before.is_empty()) => {
            run(&sim, job.line).await
        }
        exit => exit,
    };

    let mut state = sim.lock();
    state.advance_all();
    let told = |(_, happening): &(_, Happening)| {
        matches!(happening, Happening::Ended { .. }).then(|| format!("{happening}\n"))
    };
    let story = format!(
        "`{}` killed at record {record}:\n{}",
        job.line,
        state.trace.iter().filter_map(told).collect::<String>()
    );
    assert!(exit == Some(0) || (job.gate_fails && exit == Some(4)), "{story}");
    assert_eq!(rolled(&state), job.rolls, "{story}");
    for machine in state.fleet.machines.values() {
        let pins = if job.s1 == JOB.s1 { 0 } else { 2 };
        assert!(!machine.is_out() && machine.pins().len() == pins, "{story}");
        for server in &machine.daemon.as_ref().unwrap().current.servers.all {
            let wanted = if server.line.row.server.as_ref() == "s1" { job.s1 } else { JOB.s1 };
            assert_eq!((server.state().admin, server.weight), wanted, "{}: {story}", server.line.row);
        }
    }
    was_killed
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

fn kill_at_every_record(job: Job) {
    assert!((1..).take_while(|record| runtime().block_on(kill_at(*record, &job))).count() > 10);
}

/// The pool dies `after` the change has begun. Returns whether that was before the change's end.
async fn kill_the_pool(after: Duration) -> bool {
    let sim = Sim::new(&fleet());
    sim.lock().judged = false;
    let pool = process::run_line(&sim, 1, Pid(1), "pool --for 1h", Duration::ZERO);
    let change = async {
        tokio::time::sleep(Duration::from_secs(2)).await;
        sim.later(after, |state| state.desks[1].process.iter().for_each(|pool| pool.dead.cancel()));
        for (line, s1) in [("maint s1 --change C --drain 2s", Admin::Maint), ("restore C", Admin::Ready)] {
            assert_eq!(run(&sim, line).await, Some(0), "`{line}` with the pool killed after {after:?}");
            for machine in sim.lock().fleet.machines.values() {
                assert_eq!(machine.pins().len(), if s1 == Admin::Maint { 2 } else { 0 }, "{after:?}");
                for server in &machine.daemon.as_ref().unwrap().current.servers.all {
                    let wanted = if server.line.row.server.as_ref() == "s1" { s1 } else { Admin::Ready };
                    assert_eq!(server.state().admin, wanted, "{after:?}");
                }
            }
        }
        sim.lock().desks[1].process.is_none()
    };
    let (exit, was_killed) = futures::future::join(pool, change).await;
    assert_eq!(exit, None);
    was_killed
}

#[test]
fn a_change_goes_on_whenever_its_pool_is_killed() {
    let kill = |step: &u32| runtime().block_on(kill_the_pool(Duration::from_millis(111) * *step));
    assert!((0..).take_while(kill).count() > 16);
}

#[test]
fn a_roll_resumes_from_every_record() {
    kill_at_every_record(Job {
        line: "roll s* --change C --drain 5s --ramp 50% --ramp-interval 1s --run deploy:Good:20",
        rolls: &["s1", "s2"],
        ..JOB
    });
}

#[test]
fn a_roll_of_nodes_resumes_from_every_record_with_another_changes_holds() {
    let (before, line) = (&["maint s1 --change HOLD"], "roll-nodes --change C --wave 1 --run deploy:Good:20");
    kill_at_every_record(Job { before, line, rolls: &["n0", "n1"], s1: (Admin::Maint, 100), ..JOB });
}

#[test]
fn a_runbook_resumes_from_every_record() {
    kill_at_every_record(Job {
        line: "apply /runbook.toml --change C",
        steps: &[
            "run = deploy:Good:20",
            "maint s1 --wave 1 --interval 0",
            "verify --holding --no-traffic s1",
            "run = deploy:Good:20",
            "confirm = Go on?",
            "restore --wave 100%",
            "roll s2 --drain 0 --run deploy:Good:20",
            "weight 20% s1 --wave 100%",
            "wait = 1s",
        ],
        rolls: &["step0", "step3", "s2"],
        s1: (Admin::Ready, 20),
        ..JOB
    });
}

#[test]
fn a_weight_resumes_from_every_record() {
    kill_at_every_record(Job { line: "weight 20% s1 --change C --wave 1", s1: (Admin::Ready, 20), ..JOB });
}

#[test]
fn a_ramp_resumes_from_every_record() {
    let line = "ready s1 --change C --wave 1 --ramp 10%,50% --ramp-interval 2s";
    kill_at_every_record(Job { before: &["maint s1 --change HOLD", "release HOLD"], line, ..JOB });
}

#[test]
fn a_drill_comes_back_from_every_record() {
    for gate_fails in [false, true] {
        kill_at_every_record(Job {
            line: "drill s1 --change C --wave 1 --for 8s --gate healthy",
            gate_fails,
            ..JOB
        });
    }
}

#[test]
fn a_roll_of_nodes_in_rotation_resumes_from_every_record() {
    let (before, line) =
        (&["maint s1 --change HOLD"], "roll-nodes --in-rotation --change C --wave 1 --run deploy:Good:20");
    kill_at_every_record(Job { before, line, rolls: &["n0", "n1"], s1: (Admin::Maint, 100), ..JOB });
}

#[test]
fn a_hundred_good_rolls_under_background_errors_raise_no_alarm() {
    let roll = async |seed: u64| {
        let sim = Sim::new(&fleet());
        sim.lock().judged = false;
        sim.lock().edit_origins(|origins| {
            (origins.busy, origins.noise) =
                (seed.is_multiple_of(2), Some(fastrand::Rng::with_seed(seed).into()))
        });
        tokio::time::sleep(Duration::from_secs(2 + seed)).await;
        let exit = run(&sim, "roll s* --change C --run deploy:Good:20").await;
        let state = sim.lock();
        assert_eq!(exit, Some(0), "seed {seed}: {}", state.trace.last().unwrap().1);
        let workers = state.fleet.machines.values().flat_map(|it| &it.daemon);
        workers.flat_map(|it| &it.current.answers).map(|it| it.errors).sum::<u64>()
    };
    assert!((0..100).map(|seed| runtime().block_on(roll(seed))).sum::<u64>() > 10_000);
}
