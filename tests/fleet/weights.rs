//! Weights, and servers that return on a ramp.

use crate::support::*;

const HEAVY: &str = "backend web\n server a {b} weight 100 check\n server b {c} weight 100 check\n";

#[test]
fn a_weight_is_verified_watched_and_restored_to_what_it_found() {
    let rig = Rig::with(2, HEAVY);
    rig.nodes[1].ask("set server web/a weight 80").unwrap();
    rig.ok(&format!("weight 25% a --change C {AT_ONCE}")).says("weight 100 -> 25").says("b 80% + a 20%");
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.ok(&format!("weight 10 a --change C {AT_ONCE}"));
    rig.run("weight 5 a --yes").exits(5);
    rig.nodes[0].reload().unwrap();
    rig.run("verify C").exits(4).says("web/a has weight 100, not 10");
    let watcher = rig.watcher("C", "");
    rig.nodes[1].ask("set server web/a weight 3").unwrap();
    watcher.wait_for("DRIFT");
    rig.ok("verify C --holding");
    rig.ok("status").says("weight 10");
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!((rig.weights("web/a"), rig.bits("web/a")), (vec![100, 80], vec![0, 0]));
    rig.ok("report C").says("## Weights").says("hafleet weight '25%' a");
}

#[test]
fn a_weight_is_pinned_and_a_new_row_gets_it_too() {
    let rig = Rig::new(Shape {
        nodes: 1,
        pins: true,
        global: "zero-warning".into(),
        backends: Some(HEAVY.into()),
        ..Shape::default()
    });
    rig.ok(&format!("weight 50% 'a*' --change C {AT_ONCE}"));
    reconfigure(&rig.nodes[0], " server b ", " server a2 127.0.0.1:1 weight 10\n server b ");
    assert_eq!((rig.weights("web/a"), rig.bits("web/a")), (vec![50], vec![0]));
    rig.run("verify C").exits(4).says("web/a2 is new");
    rig.ok("resume C --yes");
    assert_eq!(rig.weights("web/a2"), [5]);
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert!(rig.has_no_pins() && rig.weights("web/a2") == [10]);

    rig.ok(&format!("weight 7 a {AT_ONCE}"));
    rig.ok(&format!("weight 100% a {AT_ONCE}"));
    assert!(rig.has_no_pins() && rig.ok("changes").stdout.contains("idle"));
}

#[test]
fn a_weight_that_cannot_work_is_refused_or_named() {
    let fixed = |name, how| {
        format!(
            "backend {name}\n balance {how}\n server {name} {{b}} weight 10 check\n server y {{c}} weight 10\n"
        )
    };
    let rig = Rig::with(1, &format!("{PAIR}{}{}", fixed("rr", "static-rr"), fixed("hash", "source")));
    rig.run("weight 50% a --yes").exits(3).says("--allow zero-weight");
    rig.run("weight 0 'web/*' --yes").exits(3).says("--allow empty-backend");
    rig.run("weight 257 a --yes").exits(2);
    rig.run("weight 50% rr --yes").exits(3).says("balances statically");
    rig.run("weight 50% hash --change H --yes").exits(4).says("static LB algorithm");
    rig.ok("restore H --yes");
    rig.ok(&format!("maint a rr hash --change C {AT_ONCE}"));
    let restore = rig.ok(&format!("restore C --ramp 50% --ramp-interval 0 {AT_ONCE}"));
    restore
        .says("do nothing for a: the weight is 1")
        .says("do nothing for rr: its backend balances")
        .says("hash/hash returns without a ramp");
    assert_eq!((rig.bits("hash/hash"), rig.weights("hash/hash")), (vec![0], vec![10]));
}

/// The percentage of the next 600 requests that `a` gets.
fn share_of_a(rig: &Rig) -> i64 {
    let hits = || [Origin::B, Origin::C].map(|origin| rig.origins.hits(origin) as i64);
    let before = hits();
    until("enough requests have come", || hits().iter().sum::<i64>() > before.iter().sum::<i64>() + 600);
    let [a, b] = hits();
    100 * (a - before[0]) / (a + b - before[0] - before[1])
}

#[test]
fn a_ramping_server_gets_the_plans_share_at_each_step_and_across_a_reload() {
    let rig = Rig::new(Shape { nodes: 1, pins: true, backends: Some(HEAVY.into()), ..Shape::default() });
    let _traffic = rig.traffic(rig.entrances(), 600);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    // The gate lets each share go once it has been measured.
    let gate = "w=$(echo get weight web/a | socat - haproxy-main-01/admin.sock); test -e measured-${w%% *}";
    sh(&rig.folder, "touch measured-100");
    let restore =
        rig.spawn(&format!("restore C --ramp 10%,50% --ramp-interval 0 --gate '{gate}' --json {AT_ONCE}"));
    for (weight, planned) in [(10, 9), (50, 33)] {
        restore.wait_for(r#""percent":[9,33,50]"#);
        until("it serves at that weight", || {
            (rig.weights("web/a"), rig.bits("web/a")) == (vec![weight], vec![0])
        });
        assert!((share_of_a(&rig) - planned).abs() <= 3);
        restore.signal("STOP");
        rig.nodes[0].reload().unwrap();
        assert!((share_of_a(&rig) - planned).abs() <= 3);
        restore.signal("CONT");
        sh(&rig.folder, &format!("touch measured-{weight}"));
    }
    restore.finish().exits(0);
    assert!((share_of_a(&rig) - 50).abs() <= 3 && rig.has_no_pins());
}

#[test]
fn a_ramp_that_is_killed_is_resumed_or_ended_by_the_next_step() {
    let rig = Rig::with(1, HEAVY);
    for (way_on, bits) in [("resume adhoc --ramp-interval 0 --yes", 0), ("maint a --yes", 1)] {
        rig.ok("maint a --yes");
        let ready = rig.spawn("ready a --ramp 10%,50% --ramp-interval 1h --yes");
        ready.wait_for("next share in");
        ready.stop("KILL");
        assert_eq!(rig.weights("web/a"), [10]);
        rig.run("verify adhoc").exits(4);
        rig.ok(way_on);
        assert_eq!((rig.weights("web/a"), rig.bits("web/a")), (vec![100], vec![bits]));
    }
}
