//! Processor time, memory and descriptors. It reads /proc, so it is for Linux.

use std::{
    fs,
    time::{Duration, Instant},
};

use crate::{
    median, setting,
    speed::{ROWS, rows_on, timed},
    support::{servers::Etcd, *},
};

fn megabytes(pid: u32, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .unwrap()
        .trim_matches(|c: char| !c.is_ascii_digit())
        .parse::<f64>()
        .unwrap()
        / 1024.0
}

pub fn cpu_seconds(pid: u32) -> f64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let of_threads = threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
    of_threads.map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap()).sum::<f64>() / 1e9
}

fn watched(nodes: usize) -> (Rig, Running) {
    let rig = Rig::ssh(nodes);
    rig.ok(&format!("maint {ROWS} --change C"));
    let watcher = rig.watcher("C", "");
    (rig, watcher)
}

pub fn idle() {
    let (rig, watcher) = watched(77);
    let (pid, size) = (watcher.child.id(), || fs::metadata(rig.journal("C")).unwrap().len());
    let (cpu, journal) = (cpu_seconds(pid), size());
    std::thread::sleep(Duration::from_secs(30));
    let share = (cpu_seconds(pid) - cpu) / 30.0 * 100.0;
    println!(
        "watching 77 nodes for 30 s: {share:.1}% of a core, at most {:.0} MB, journal grew {} bytes",
        megabytes(pid, "VmHWM"),
        size() - journal
    );
}

/// Ten rows held on one node of 10,000 servers, over SSH.
pub fn large_node() {
    let backends = |count: usize| -> String {
        let backend = |at| format!("backend b{at}\n server-template s {} {{b}}\n", 10_000 / count);
        String::from_iter((0..count).map(backend)) + "backend web\n"
    };
    for (layout, count, rows) in [("100 backends", 100, "'b?/s1'"), ("one backend", 1, "'s1?'")] {
        let rig =
            Rig::new(Shape { nodes: 1, ssh: true, backends: Some(backends(count)), ..Shape::default() });
        rig.ok(&format!("maint {rows} --change C {AT_ONCE}"));
        assert_eq!(rig.nodes[0].states().unwrap().values().filter(|bits| **bits == 1).count(), 10);
        let watcher = rig.watcher("C", "");
        let (pid, cpu) = (watcher.child.id(), cpu_seconds(watcher.child.id()));
        std::thread::sleep(Duration::from_secs(62));
        let share = (cpu_seconds(pid) - cpu) / 62.0 * 100.0;
        println!("{layout}: {share:.1}% of a core, at most {:.0} MB", megabytes(pid, "VmHWM"));
    }
}

pub fn scale() {
    println!("| Nodes | Rows changed | Store | Time | Peak memory |\n|---|---|---|---|---|");
    for nodes in [77, 770] {
        let rig = Rig::ssh(nodes);
        let rows = rows_on(&rig.nodes);
        let measure = |store: &str, rounds| {
            let once = |_| {
                let limited = format!("--nofile=256: time -o peak -f %M {HAFLEET} maint {ROWS} --change C");
                let took = timed(&rig, rows, || {
                    drop(Running::start(rig.program("prlimit").args(words(&limited))).finish().exits(0))
                });
                (took, sh(&rig.folder, "cat peak").trim().parse::<f64>().unwrap() / 1024.0)
            };
            let (times, peaks): (Vec<_>, Vec<_>) = (0..rounds).map(once).unzip();
            println!("| {nodes} | {rows} | {store} | {:.1} s | {:.0} MB |", median(times), median(peaks));
        };
        measure("files", 3);
        let _etcd = Etcd::start(&rig, 1, &[]);
        measure("etcd", 1);
        assert_eq!(rig.ok("changes --json").json()[0]["changes"][0]["rows_held"], rows);
    }
}

pub fn long_watch() {
    let (rig, watcher) = watched(77);
    let (pid, held, started, mut reloads) = (watcher.child.id(), rig.states(), Instant::now(), 0);
    println!("| Minute | Reloads | Memory | Descriptors |\n|---|---|---|---|");
    for minute in 1..=setting("WATCH_MINUTES", 20) {
        while started.elapsed().as_secs() < minute * 60 {
            rig.nodes[reloads % rig.nodes.len()].reload().unwrap();
            reloads += 1;
            std::thread::sleep(Duration::from_millis(700));
        }
        until("every hold is in place", || rig.states() == held);
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
        println!("| {minute} | {reloads} | {:.1} MB | {descriptors} |", megabytes(pid, "VmRSS"));
    }
}

/// Each is warmed up first, for a watcher until its log of 2,000 events is full.
pub fn growth() {
    let rig = Rig::new(Shape { nodes: 20, ssh: true, backends: Some(PAIR.into()), ..Shape::default() });
    let grown = |pid: u32, warm_up: u64, times: u64, once: &dyn Fn()| {
        let [before, after] = [warm_up, times].map(|times| {
            (0..times / rig.nodes.len() as u64).for_each(|_| once());
            megabytes(pid, "VmRSS")
        });
        format!("from {before:.1} to {after:.1} MB in {times}")
    };
    let pool = rig.spawn("pool");
    pool.wait_for("Later commands borrow them");
    println!(
        "a pool: {} borrowings",
        grown(pool.child.id(), 10_000, setting("BORROWINGS", 100_000), &|| drop(rig.ok("status")))
    );
    drop(pool);

    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let watcher = rig.watcher("C", "");
    let reload = || {
        rig.nodes.iter().for_each(|node| node.reload().unwrap());
        until("every hold is in place", || rig.bits("web/a") == [1; 20]);
    };
    println!("a watcher: {} reloads", grown(watcher.child.id(), 1200, setting("RELOADS", 5000), &reload));
}
