//! The whole change request as one approved runbook at full size, and what planning one costs.

use std::time::Duration;

use crate::{median, seconds, support::*};

pub fn run() {
    let delay = Duration::from_millis(80);
    let rig = Rig::new(Shape { nodes: 77, ssh: true, pins: true, outer: true, delay, ..Shape::default() });
    plans(&rig);
    change_request(&rig);
}

fn plans(rig: &Rig) {
    let servers = "'*-us-east1-b*'";
    let steps = [
        "before run true".into(),
        "canary do maint @canary -z b --pause-config".into(),
        format!("drain do drain {servers} -z b --wait 1m --gate true"),
        format!("out do maint {servers} -z b"),
        format!("backups do maint {servers}"),
        format!("idle do verify --holding --no-traffic {servers}"),
        "rebuild run true".into(),
        "look confirm Healthy?".into(),
        "first do restore --node haproxy-main-01".into(),
        "back do restore".into(),
    ];
    rig.runbook(&[], &steps.each_ref().map(String::as_str));
    let lines = [
        "plan r.toml".into(),
        format!("maint @canary {servers} --dry-run"),
        format!("maint {ZONE_B} --dry-run"),
    ];
    println!(
        "| Start | `plan`, ten steps | `maint --dry-run`, 77 nodes | The same, 23 nodes |\n|---|---|---|---|"
    );
    for start in ["Cold", "With the pool"] {
        let rounds =
            Vec::from_iter((0..5).map(|_| lines.each_ref().map(|line| seconds(|| drop(rig.ok(line))))));
        let [plan, all, zone] = [0, 1, 2].map(|at| median(rounds.iter().map(|round| round[at]).collect()));
        println!("| {start} | {plan:.2} s | {all:.2} s | {zone:.2} s |");
        rig.ok(if start == "Cold" { "pool --detach" } else { "pool --stop" });
    }
}

/// The cluster is dead during its rebuild. Nodes reload from the first step to the last, and all of zone b's during that.
fn change_request(rig: &Rig) {
    rig.shipped_runbook("rebuild-zone.toml");
    rig.script("rebuild-cluster", "echo ran >> log; until [ -e go -o ! -e log ]; do sleep 0.1; done");
    rig.wants_two_approvals();
    rig.ok("plan rebuild-zone.toml --change CR --set zone=b --out plan");
    rig.ok("approve plan --key alice");
    rig.ok("approve plan --key bob");
    let (baseline, traffic) = (rig.states(), rig.traffic(rig.entrances(), 200));
    let (mut reloads, mut pick) = (0, fastrand::Rng::with_seed(1));
    let mut reloading_until = |is_over: &mut dyn FnMut() -> bool| {
        while !is_over() {
            pick.choice(&rig.nodes).unwrap().reload().unwrap();
            reloads += 1;
            std::thread::sleep(Duration::from_secs(3));
        }
    };
    let took = seconds(|| {
        let mut apply = rig.spawn("apply plan --yes");
        reloading_until(&mut || !rig.logged().is_empty() || !apply.is_running());
        apply.wait_for("rebuild: the command is running");
        let hits = rig.origins.hits(Origin::B);
        rig.origins.set_dead(Origin::B, true);
        rig.zone("b").for_each(|node| node.reload().unwrap());
        assert_eq!(rig.origins.hits(Origin::B), hits);
        rig.origins.set_dead(Origin::B, false);
        rig.go();
        apply.finish().exits(4).says("--confirm look");
        let mut resume = rig.spawn("resume CR --confirm look --yes");
        reloading_until(&mut || !resume.is_running());
        resume.finish().exits(0);
    });
    assert!(rig.states() == baseline && rig.has_no_pins() && rig.nodes_with_file("chef-paused").is_empty());
    let (served, failed) = traffic.stop();
    println!(
        "\nThe change request: {took:.0} s, {} reloads, {served} requests, {failed} failed",
        reloads + 23
    );
    assert_eq!(failed, 0);
}
