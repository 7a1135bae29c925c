//! A blue/green switch by map on 23 nodes, and one entry in a map of a million lines.

use std::time::Duration;

use crate::{
    footprint::cpu_seconds,
    median, seconds,
    support::{maps::ROUTES, *},
};

const SWITCH: &str = "map set routes.map site green --change C --interval 0 --yes";

pub fn run() {
    let rig = Rig::with_maps(Shape { nodes: 23, ssh: true, ..Shape::default() }, ROUTES);
    rig.pin_maps();
    let traffic = rig.traffic(rig.entrances(), 460);
    let out = seconds(|| drop(rig.ok(SWITCH)));
    let blue = rig.origins.hits(Origin::B);
    (0..20).for_each(|at| rig.nodes[at].reload().unwrap());
    let (leaked, lost_in_reloads) = (rig.origins.hits(Origin::B) - blue, traffic.failed());
    let back = seconds(|| drop(rig.ok("restore C --interval 0 --yes")));
    let (served, failed) = traffic.stop();
    println!(
        "switch {out:.1} s, restore {back:.1} s; {failed} of {served} requests failed, {lost_in_reloads} of them before the restore"
    );
    println!("20 reloads with no hafleet running: {leaked} requests went to blue");

    rig.origins.set_sick(Origin::C, true);
    let traffic = rig.traffic(rig.entrances(), 460);
    let reached = |node: &LabNode| rig.origins.hits_through(Origin::C, &node.name);
    let before = Vec::from_iter(rig.nodes.iter().map(reached));
    let took = seconds(|| {
        drop(rig.run(&format!("{SWITCH} --on-gate-failure back")).exits(4).says("the run is undone"))
    });
    let nodes = rig.nodes.iter().zip(before).filter(|(node, before)| reached(node) > *before).count();
    println!(
        "green answers 500: back after {took:.1} s and {nodes} of 23 nodes, {} such answers",
        traffic.stop().1
    );
}

pub fn long() {
    let routes =
        |lines| String::from_iter((1..lines).map(|at| format!("h{at}.example web\n"))) + "site web\n";
    println!("| Lines | Step | Idle watcher, of a core | Its HAProxy |\n|---|---|---|---|");
    for lines in [10, 1_000_000] {
        let rig = Rig::with_maps(Shape { nodes: 1, ssh: true, ..Shape::default() }, &routes(lines));
        let step = |_| {
            let took = seconds(|| drop(rig.ok(SWITCH)));
            rig.ok("restore C --yes");
            took
        };
        let step = median((0..5).map(step).collect());
        rig.ok(SWITCH);
        let watcher = rig.watcher("C", "");
        let cpu = || [watcher.child.id(), rig.nodes[0].worker().unwrap()].map(cpu_seconds);
        let before = cpu();
        std::thread::sleep(Duration::from_secs(20));
        let [ours, its] = [0, 1].map(|at| (cpu()[at] - before[at]) / 20.0 * 100.0);
        println!("| {lines} | {step:.2} s | {ours:.2}% | {its:.2}% |");
    }
    // One HAProxy under 23 names, which costs hafleet as much as 23 would.
    let shape = Shape { nodes: 1, ssh: true, global: "stats maxconn 100".into(), ..Shape::default() };
    let rig = Rig::with_maps(shape, &routes(1_000_000));
    rig.edit_inventory(|text| {
        let (rest, node) = text.split_once("[[nodes]]").unwrap();
        let name = &rig.nodes[0].name;
        let host = if node.contains("host =") { String::new() } else { format!("\nhost = \"{name}\"") };
        let named = |at| node.replacen(&format!("name = \"{name}\""), &format!("name = \"n{at}\"{host}"), 1);
        String::from(rest) + &String::from_iter((0..23).map(|at| format!("[[nodes]]{}", named(at))))
    });
    let timed = format!("-o peak -f %M {HAFLEET} map show routes.map");
    let took = seconds(|| {
        drop(Running::start(rig.program("time").args(words(&timed))).finish().exits(0).says("n[0-22]"))
    });
    let peak = sh(&rig.folder, "cat peak").trim().parse::<f64>().unwrap() / 1024.0;
    println!("\n`map show` on 23 nodes: {took:.0} s, at most {peak:.0} MB");
}
