//! What good and bad releases cost the clients of 12 machines behind 23 nodes.

use crate::{
    seconds,
    support::{machines::Machines, *},
};

fn behind_nodes(machines: &Machines) -> Rig {
    Rig::new(Shape { nodes: 23, ssh: true, backends: Some(machines.backends()), ..Shape::default() })
}

/// With default flags. Returns the exit code, the time, and the requests that were served and that failed.
fn roll(rig: &Rig, rate: u32, flags: &str) -> (Option<i32>, f64, (u64, u64)) {
    let (traffic, mut code) = (rig.traffic(rig.entrances(), rate), None);
    until("there is traffic", || traffic.served() > 1);
    let took = seconds(|| {
        code = rig.command(&format!("roll 'web/*' {flags} --yes")).output().unwrap().status.code()
    });
    (code, took, traffic.stop())
}

pub fn run() {
    let machines = Machines::start(12);
    let rig = behind_nodes(&machines);
    let (baseline, good, bad) = (rig.states(), machines.deploy(200), machines.deploy(500));
    println!(
        "| Requests a second | Release | Exit | Time | Commands run | Failed requests |\n|---|---|---|---|---|---|"
    );
    for rate in [200, 2].into_iter().filter(|rate| crate::setting("RATE", (*rate).into()) == u64::from(*rate))
    {
        for (release, run) in [("Bad", &bad), ("Good", &good)] {
            let before = machines.restarted().len();
            let (code, took, (served, failed)) = roll(&rig, rate, &format!("--run {run} --undo-run {good}"));
            let runs = machines.restarted().len() - before;
            assert_eq!(rig.states(), baseline);
            assert!((0..24).all(|_| response(send(rig.nodes[0].port, "/", "")).starts_with("HTTP/1.1 200")));
            println!(
                "| {rate} | {release} | {} | {took:.0} s | {runs} | {failed} of {} |",
                code.unwrap(),
                served + failed
            );
        }
    }
}

pub fn false_alarms() {
    let machines = Machines::failing(12, 1);
    let (rig, flags) = (behind_nodes(&machines), format!("--batch 25% --run {}", machines.deploy(200)));
    let alarms = (0..10).filter(|_| roll(&rig, 200, &flags).0 != Some(0)).count();
    println!("{alarms} of 10 good rolls stopped, with 1% of 200 requests a second failing anyway");
}
