//! The commands of an incident at full size, with the pool and one frozen node.

use std::time::Duration;

use crate::{median, seconds, support::*};

pub fn run() {
    println!(
        "| Pins | `evacuate`: 76 nodes out and read back | `status --health`, sampling for 2 s |\n|---|---|---|"
    );
    for pins in [false, true] {
        let delay = Duration::from_millis(80);
        let rig = Rig::new(Shape { nodes: 77, ssh: true, pins, delay, ..Shape::default() });
        rig.ok("pool --detach");
        rig.ok("status");
        let _traffic = rig.traffic(rig.entrances()[1..].into(), 100);
        let frozen = rig.nodes[0].worker().unwrap();
        let rounds = Vec::from_iter((0..3).map(|round| {
            kill(frozen, "STOP");
            let health = seconds(|| drop(rig.run("status --health").exits(4).says("76 nodes")));
            let (out, evacuation) = evacuate(&rig, round);
            evacuation.finish().exits(4).says(&format!("{}: FAILED", rig.nodes[0].name));
            kill(frozen, "CONT");
            rig.ok(&format!("restore E{round} {AT_ONCE}"));
            (out, health)
        }));
        let (out, health) = rounds.into_iter().unzip();
        println!("| {pins} | {:.2} s | {:.2} s |", median(out), median(health));
        rig.ok("pool --stop");
    }
    prediction();
}

/// The time until it has said of 76 nodes that they are done, which is then checked at their sockets.
fn evacuate(rig: &Rig, round: usize) -> (f64, Running) {
    let began = std::time::Instant::now();
    let evacuation = rig.spawn(&format!("evacuate '*-us-east1-b*' --change E{round} --yes"));
    while evacuation.output().matches(": done").count() < 76 {
        assert!(began.elapsed() < Duration::from_secs(60), "{}", evacuation.output());
        std::thread::sleep(Duration::from_millis(5));
    }
    let took = began.elapsed().as_secs_f64();
    for node in &rig.nodes[1..] {
        assert!(
            node.states().unwrap().iter().all(|(row, bits)| !row.contains("-us-east1-b") || bits & 1 == 1)
        );
    }
    (took, evacuation)
}

fn prediction() {
    println!(
        "\n| `[capacity]` | Predicted for a server after a drain, a second | Measured at its origin |\n|---|---|---|"
    );
    for limits in ["", "[capacity]\nservers = { b = \"9999/s\" }\n"] {
        let rig = Rig::with(12, TRIO);
        rig.edit_inventory(|text| format!("{text}\n{limits}"));
        let traffic = rig.traffic(rig.entrances(), 500);
        until("the rates have settled", || traffic.served() > 1500);
        let plan = rig.ok(&format!("drain a --json {AT_ONCE}")).events("plan").remove(0);
        let predicted =
            &plan["rates"].as_array().unwrap().iter().find(|it| it["server"] == "b").unwrap()["after"];
        let before = rig.origins.hits(Origin::C);
        let length = seconds(|| std::thread::sleep(Duration::from_secs(5)));
        let measured = (rig.origins.hits(Origin::C) - before) as f64 / length;
        println!("| {} | {:.0} | {measured:.0} |", !limits.is_empty(), predicted.as_f64().unwrap());
    }
}
