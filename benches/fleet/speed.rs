//! How long a rollout takes from a cold start.

use std::{fs, time::Duration};

use crate::{
    median, seconds,
    support::{servers::Etcd, *},
};

pub const ROUND_TRIP: Duration = Duration::from_millis(80);
pub const ROWS: &str = "@canary *-us-east1-b* --wave 100% --parallel-zones --yes";

fn selected(row: &str) -> bool {
    row.contains("-cny-") || row.contains("-us-east1-b")
}

pub fn commands(node: &LabNode, state: &str) -> String {
    let rows = node.states().unwrap().into_keys().filter(|row| selected(row));
    rows.map(|row| format!("set server {row} state {state}")).collect::<Vec<_>>().join(";")
}

/// Times `work`, checks at the sockets that it changed `rows` rows, and puts them back.
pub fn timed(rig: &Rig, rows: usize, work: impl FnOnce()) -> f64 {
    let took = seconds(work);
    assert_eq!(rig.states().values().flatten().filter(|(_, bits)| **bits == 1).count(), rows);
    rig.nodes.iter().for_each(|node| drop(node.ask(&commands(node, "ready")).unwrap()));
    let _ = fs::remove_dir_all(rig.state_folder().join("changes"));
    took
}

pub fn rows_on<'a>(nodes: impl IntoIterator<Item = &'a LabNode>) -> usize {
    nodes.into_iter().map(|node| commands(node, "").split(';').count()).sum()
}

pub fn distant(sshd: &str) -> Rig {
    Rig::new(Shape { nodes: 77, ssh: true, delay: ROUND_TRIP, sshd: sshd.into(), ..Shape::default() })
}

pub fn zone() {
    let rig = Rig::ssh(77);
    let rows = rows_on(rig.zone("b"));
    let took = median(
        (0..3).map(|_| timed(&rig, rows, || drop(rig.ok(&format!("maint {ZONE_B} {AT_ONCE}"))))).collect(),
    );
    println!("23 nodes, {rows} rows, one wave over ssh with no delay: {took:.2} s");
    let big = Rig::with(1, "backend web\n server spare {c} backup\n server-template s 10000 {b}\n");
    let drain = |round| {
        let took = seconds(|| drop(big.ok(&format!("drain 's[0-9]*' --change C{round} {AT_ONCE}"))));
        assert_eq!(big.nodes[0].states().unwrap().values().filter(|bits| **bits == 8).count(), 10_000);
        big.ok(&format!("restore C{round} {AT_ONCE}"));
        took
    };
    println!("one node, 10,000 servers drained and verified: {:.2} s", median((0..3).map(drain).collect()));
}

/// With a long round trip, the time from one wave to the next counts them.
pub fn round_trips() {
    let delay = Duration::from_millis(300);
    let rig = Rig::new(Shape { nodes: 9, ssh: true, delay, ..Shape::default() });
    let ran = rig.ok(&format!("maint @canary --json {ONE_BY_ONE}"));
    let starts: Vec<jiff::Timestamp> =
        ran.events("wave").iter().map(|wave| wave["at"].as_str().unwrap().parse().unwrap()).collect();
    let gaps =
        starts.windows(2).map(|pair| pair[1].duration_since(pair[0]).as_secs_f64() / delay.as_secs_f64());
    println!(
        "a wave on held connections, gate and guards included: {:.1} round trips",
        median(gaps.collect())
    );
}

pub fn store() {
    let rig = distant("");
    let (rows, _etcd) = (rows_on(&rig.nodes), Etcd::start(&rig, 1, &[]));
    let pair = |round| {
        ["--local-store", ""].map(|flag| {
            let took = timed(&rig, rows, || drop(rig.ok(&format!("maint {ROWS} --change C{round} {flag}"))));
            if flag.is_empty() {
                rig.ok(&format!("release C{round} --yes"));
            }
            took
        })
    };
    let runs: Vec<_> = (0..5).map(pair).collect();
    let [files, etcd] = [0, 1].map(|at| median(runs.iter().map(|run| run[at]).collect()));
    println!(
        "77 nodes, median of 5: files {files:.2} s, etcd {etcd:.2} s ({:+.0}%)",
        (etcd / files - 1.0) * 100.0
    );
    let active = rig.spawn(&format!("maint {ROWS} --change HELD --watch"));
    active.wait_for("watch by");
    let standby = rig.spawn("watch --forever");
    standby.wait_for("standing by");
    active.stop("KILL");
    println!(
        "a standby takes over from a killed watcher in {:.1} s",
        seconds(|| {
            standby.wait_for("watch by");
        })
    );
}

/// Servers that have had requests lately are watched for the quiet window.
pub fn no_traffic() {
    let rig = distant("");
    let pool = rig.spawn("pool");
    pool.wait_for("Later commands borrow them");
    let _traffic = rig.traffic(rig.nodes.iter().map(|node| node.port).collect(), 200);
    let once = |_| {
        rig.ok(&format!("maint {ROWS} --change C"));
        let took = seconds(|| drop(rig.ok("verify --no-traffic *-us-east1-b*")));
        rig.ok("restore C --wave 100% --parallel-zones --yes");
        took
    };
    println!("77 nodes at 80 ms, warm, under traffic: {:.2} s", median((0..3).map(once).collect()));
}
