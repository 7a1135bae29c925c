//! `status --health`, under real traffic.

use std::time::Duration;

use serde_json::Value;

use crate::support::*;

fn health(rig: &Rig) -> Value {
    rig.ok("status --health --sample 1s --json").json().remove(0)
}

#[test]
fn a_server_that_fails_is_slow_or_refuses_connections_comes_first() {
    let rig = Rig::with(2, TRIO);
    let _traffic = rig.traffic(rig.entrances(), 120);
    rig.origins.set_slow(Origin::C, Duration::from_millis(400));
    until("the slow one is first", || health(&rig)["servers"][0]["slow"] == true);
    assert_eq!(health(&rig)["servers"][0]["row"], "web/b");
    rig.origins.set_sick(Origin::D, true);
    let seen = health(&rig);
    assert_eq!(seen["servers"][0]["row"], "web/c");
    assert!(seen["servers"][0]["error_ratio"].as_f64().unwrap() > 0.9, "{seen}");
    assert_eq!(seen["zones"]["us-east1-b"]["worst"], "web/c");
    rig.ok("status --health --sample 100ms a").says("web/a").never_says("web/c");
    rig.run("status --health --sample soon").exits(2).says("soon");
}

#[test]
fn a_tcp_server_that_refuses_comes_first_with_or_without_its_check() {
    for check in ["", "check"] {
        let port = lab::Ports::default();
        let port = port.take().unwrap();
        let tcp = format!(
            "listen raw\n mode tcp\n retries 0\n bind 127.0.0.1:{port}\n server good {{b}}\n server shut {{dead}} {check}\n"
        );
        let rig = Rig::with(1, &format!("{PAIR}{tcp}"));
        let _traffic = rig.traffic(vec![port, rig.nodes[0].port], 80);
        until("it is first", || health(&rig)["servers"][0]["row"] == "raw/shut");
        let first = &health(&rig)["servers"][0];
        assert!(first["down"] == 1 || first["error_ratio"].as_f64().unwrap() > 0.5, "{first}");
    }
}

#[test]
fn a_reload_between_the_reads_and_a_frozen_node_spoil_no_figure() {
    let rig = Rig::with(3, TRIO);
    rig.origins.set_sick(Origin::B, true);
    let _traffic = rig.traffic(vec![rig.nodes[0].port], 90);
    let frozen = rig.nodes[2].worker().unwrap();
    kill(frozen, "STOP");
    let status = rig.spawn("status --health --sample 3s --json --timeout 10m -v");
    status.wait_for_many("connected to", 2);
    rig.nodes[0].reload().unwrap();
    let seen = status.finish().exits(4).json().remove(0);
    kill(frozen, "CONT");
    assert_eq!(
        (&seen["servers"][0]["row"], &seen["servers"][0]["error_ratio"]),
        (&"web/a".into(), &1.0.into())
    );
    assert!(seen["unknown"]["haproxy-main-03"].is_string() && seen["nodes_read"] == 2, "{seen}");
}
