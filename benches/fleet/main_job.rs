//! The job that hafleet is for, at full size: a zone drained, held through reloads, shut down and
//! restored, under traffic.

use std::time::Duration;

use crate::{seconds, support::*};

const PACE: &str = "--wave 25% --interval 0 --yes";

pub fn run() {
    let rig = Rig::new(Shape {
        nodes: 77,
        ssh: true,
        pins: true,
        outer: true,
        delay: Duration::from_millis(80),
        ..Shape::default()
    });
    let [b, c] = [Origin::B, Origin::C].map(|origin| rig.origins.port(origin));
    let backend = |at| {
        format!(
            "backend more{at}\n server more-gke-us-east1-b 127.0.0.1:{b} check inter 5s\n server more-gke-us-east1-c 127.0.0.1:{c} check inter 5s backup\n"
        )
    };
    for node in rig.zone("b").take(6) {
        node.edit_config(|config| config + &(0..150).map(backend).collect::<String>())
            .and_then(|()| node.reload())
            .unwrap();
    }
    let (baseline, traffic) = (rig.states(), rig.traffic(rig.entrances(), 200));
    println!("| Round | Drain | Shutdown | Restore | Requests so far | Failed |\n|---|---|---|---|---|---|");
    for round in 1..=3 {
        let id = format!("ZONE-{round}");
        let timed = |line: String| seconds(|| drop(rig.ok(&line)));
        let drain = timed(format!("maint {ZONE_B} --change {id} --drain 1m --pause-config {PACE}"));
        let watcher = rig.watcher(&id, "");
        let through_zone_b =
            || rig.zone("b").map(|node| rig.origins.hits_through(Origin::B, &node.name)).sum::<u64>();
        let before = through_zone_b();
        for _ in 0..2 {
            rig.zone("b").for_each(|node| node.reload().unwrap());
        }
        rig.ok(&format!("verify {id}"));
        assert_eq!((rig.states(), through_zone_b()), (rig.zone_b_held(&baseline), before));
        let shutdown = timed(format!("shutdown -z b --change {id} {PACE}"));
        assert!(rig.zone("b").all(|node| node.states().is_err()));
        rig.ok(&format!("verify {id}"));
        let restore = timed(format!("restore {id} {PACE}"));
        watcher.finish().exits(0);
        assert!(
            rig.states() == baseline && rig.has_no_pins() && rig.nodes_with_file("chef-paused").is_empty()
        );
        println!(
            "| {round} | {drain:.0} s | {shutdown:.0} s | {restore:.0} s | {} | {} |",
            traffic.served(),
            traffic.failed()
        );
    }
    assert_eq!(traffic.stop().1, 0);
}
