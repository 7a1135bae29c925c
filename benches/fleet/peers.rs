//! hafleet beside pdsh at its best, and beside the least that any client could do: cold, and warm.

use std::{fs, time::Duration};

use crate::{
    floor::Floor,
    median, seconds, setting,
    speed::{ROUND_TRIP, ROWS, commands, distant, rows_on, timed},
    support::*,
};

const SSH: &str = "ssh -oKexAlgorithms=curve25519-sha256 -F";

/// A name, the round trips that it needs by count, and one timed run.
type Entrant<'a> = (&'a str, u32, &'a dyn Fn() -> f64);

/// pdsh writes blind, to all nodes at once.
fn pdsh(rig: &Rig, config: &str, remote: &str) -> String {
    let names = rig.nodes.iter().map(|node| node.name.as_str()).collect::<Vec<_>>().join(",");
    format!("pdsh -S -R exec -f 100 -w {names} {SSH} {config} {remote}")
}

/// They take turns, so that a slow minute of the machine's is everybody's.
fn race(title: &str, entrants: &[Entrant]) {
    let once = |(.., run): &Entrant| {
        // For the sessions of the run before to end.
        std::thread::sleep(Duration::from_secs(1));
        run()
    };
    let runs = Vec::from_iter((0..setting("RUNS", 5)).map(|_| Vec::from_iter(entrants.iter().map(once))));
    for (at, (name, counted, _)) in entrants.iter().enumerate() {
        let took = median(runs.iter().map(|run| run[at]).collect());
        println!("| {title} | {name} | {took:.2} s | {:.1} | {counted} |", took / ROUND_TRIP.as_secs_f64());
    }
}

pub fn run() {
    println!("| Start | Tool | Median | In round trips | Floor by count |\n|---|---|---|---|---|");
    for (route, relayed) in [("forwarded", false), ("socat", true)] {
        let rig = distant(if relayed { "AllowStreamLocalForwarding no" } else { "" });
        let (folder, config) =
            (rig.folder.display(), fs::read_to_string(rig.folder.join("ssh_config")).unwrap());
        for (name, hosts) in [("cold", "bastion"), ("warm", "*")] {
            let shared = format!("Host {hosts}\n ControlPath {folder}/{name}-%n\n{config}");
            fs::write(rig.folder.join(name), shared).unwrap();
        }
        for node in &rig.nodes {
            fs::write(node.folder.join("commands"), commands(node, "maint") + "\n").unwrap();
        }
        let rows = rows_on(&rig.nodes);
        let write = format!("%h 'socat - UNIX-CONNECT:{folder}/%h/admin.sock < {folder}/%h/commands'");
        let shell = |script: String| drop(sh(&rig.folder, &script));
        // pdsh has no pacing either.
        let line = format!("maint {ROWS} --rate 100000");
        let maint = || timed(&rig, rows, || drop(rig.ok(&line)));
        let other = crate::beside(&rig);
        let others_maint = || timed(&rig, rows, || other.iter().for_each(|run| run(&line)));
        // A relay is one more round trip to start.
        let more = u32::from(relayed);

        let race = |title: &str, entrants: &[Entrant]| match &other {
            Some(_) => race(title, &[("hafleet maint", 0, &maint), ("the one beside it", 0, &others_maint)]),
            None => race(title, entrants),
        };
        let cold_pdsh = || {
            let script = format!("{SSH} cold -MNf bastion; {}", pdsh(&rig, "cold", &write));
            let took = timed(&rig, rows, || shell(script));
            shell(format!("{SSH} cold -O exit bastion"));
            took
        };
        let cold_floor = || timed(&rig, rows, || Floor::cold(&rig, relayed));
        race(
            &format!("Cold, {route}"),
            &[
                ("hafleet maint", 16 + more, &maint),
                ("pdsh", 14, &cold_pdsh),
                ("bare client", 15 + more, &cold_floor),
            ],
        );

        let pool = rig.spawn("pool");
        pool.wait_for("Later commands borrow them");
        rig.ok("status");
        shell(format!("{SSH} warm -MNf bastion"));
        rig.nodes.iter().for_each(|node| shell(format!("{SSH} warm -MNf {}", node.name)));
        let floor = Floor::log_in(&rig, relayed);
        let logins = || sh(&rig.folder, "cat */sshd.log | grep -c Accepted");
        let before = logins();
        race(
            &format!("Warm, {route}"),
            &[
                ("hafleet status", 2 + more, &|| seconds(|| drop(rig.ok("status")))),
                ("hafleet maint", 4 + more, &maint),
                ("pdsh", 2, &|| timed(&rig, rows, || shell(pdsh(&rig, "warm", &write)))),
                ("bare client", 3 + more, &|| timed(&rig, rows, || floor.write())),
            ],
        );
        assert_eq!(logins(), before, "a warm run has logged in");
        shell(format!("{}; {SSH} warm -O exit bastion", pdsh(&rig, "warm", "-O exit %h")));
    }
}
