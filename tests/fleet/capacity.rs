//! The guard `capacity`, and a watcher's alarm.

use std::time::Instant;

use crate::support::*;

fn limit(rig: &Rig, keys: &str) {
    rig.edit_inventory(|text| {
        format!("{}\n[capacity]\n{keys}\n", text.split("\n[capacity]").next().unwrap())
    });
}

#[test]
fn a_servers_limit_counts_every_node_and_the_prediction_comes_true() {
    let rig = Rig::with(3, "backend web\n server a {b} weight 2\n server b {c} weight 2\n server c {d}\n");
    let traffic = rig.traffic(rig.entrances(), 150);
    // b has 60 a second, and zone b's node alone would send it 13 more.
    limit(&rig, r#"servers = { "*" = "1000/s", b = "20/s", typo = "1/s" }"#);
    rig.run(&format!("drain a -z b {AT_ONCE}")).exits(3).says("--allow capacity").says("its limit is 20");
    rig.ok(&format!("ready a {AT_ONCE}")).says("`typo` in [capacity] matches no server");
    let plan = rig.ok(&format!("drain a --allow capacity --json {AT_ONCE}")).events("plan").remove(0);
    let rate = |server, when| {
        plan["rates"].as_array().unwrap().iter().find(|it| it["server"] == server).unwrap()[when]
            .as_f64()
            .unwrap()
    };
    let predicted = rate("b", "after") / ["a", "b", "c"].map(|it| rate(it, "before")).iter().sum::<f64>();
    let (hits, served, began) = (rig.origins.hits(Origin::C), traffic.served(), Instant::now());
    until("there are enough requests", || traffic.served() > served + 300);
    let measured = (rig.origins.hits(Origin::C) - hits) as f64 / (traffic.served() - served) as f64;
    assert!((predicted / measured - 1.0).abs() < 0.1, "{predicted} {measured} in {:?}", began.elapsed());
    for bad in ["4000", "0/s", "-1/s", "inf/s", "4k/s"] {
        limit(&rig, &format!("servers = {{ a = {bad:?} }}"));
        rig.run("status").exits(2).says(&format!("{bad:?} is not a rate"));
    }
}

#[test]
fn a_nodes_limit_refuses_a_shutdown_and_a_runbook_is_planned_from_the_load_that_it_has_moved() {
    let rig = Rig::with(3, TRIO);
    let _traffic = rig.traffic(rig.entrances(), 150);
    limit(&rig, r#"nodes = { main = "10/s" }"#);
    rig.run(&format!("shutdown -z b {AT_ONCE}")).exits(3).says("the node would have");
    limit(&rig, r#"servers = { c = "1000/s" }"#);
    rig.runbook(&[], &["1 do maint a", "2 do maint b"]);
    let steps = rig.ok("plan r.toml --json").json().remove(0)["steps"].take();
    let of_c = |step: usize| steps[step]["plan"]["rates"].as_array().unwrap().last().unwrap().clone();
    let [after, before] =
        [(0, "after"), (1, "before")].map(|(step, when)| of_c(step)[when].as_f64().unwrap());
    assert!((after - before).abs() < 1e-6, "{after} {before}");
}

#[test]
fn maxconn_always_counts_and_a_watcher_alarms_and_keeps_its_hold() {
    let rig = Rig::with(1, "backend web\n default-server maxconn 3\n server a {b}\n server b {c}\n");
    let hold = |count| Vec::from_iter((0..count).map(|_| rig.hold_request(rig.nodes[0].port, "")));
    let open = hold(4);
    rig.run(&format!("maint a --change C {AT_ONCE}"))
        .exits(3)
        .says("web/b would have 4 connections, and its maxconn is 3");
    rig.origins.release();
    open.into_iter().for_each(|it| drop(response(it)));
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let port = rig.ports.take().unwrap();
    let (watcher, _open) = (rig.watcher("C", &format!("--metrics 127.0.0.1:{port}")), hold(3));
    watcher.wait_for("NO HEADROOM").wait_for("web/b has 3 connections");
    assert!(servers::http(port, "/metrics", None).contains("hafleet_headroom_ratio{fleet=\"lab\"} 0"));
    assert_eq!(rig.bits("web/a"), [1]);
}
