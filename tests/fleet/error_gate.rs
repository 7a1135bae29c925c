//! What the built-in gate compares with, and what it can see.

use crate::support::{clients::*, *};

#[test]
fn an_incidents_own_errors_do_not_keep_a_sick_server_in() {
    let rig = Rig::with(
        3,
        "backend web\n server a {b}\n server b {c}\n server c {c}\n server d {d}\n server e {d}\n",
    );
    let traffic = rig.traffic(rig.entrances(), 300);
    until("there is a healthy past", || traffic.served() > 600);
    rig.origins.set_sick(Origin::C, true);
    until("the incident has begun", || traffic.failed() > 30);
    rig.ok("maint b --change C --interval 0 --gate-timeout 0 --yes");
    assert_eq!(rig.bits("web/b"), [1; 3]);
}

#[test]
fn failed_connections_in_a_tcp_backend_fail_it_and_so_they_do_after_a_reload() {
    let rig = Rig::with(3, "backend web\n retries 0\n server a {b}\n server b {dead} backup\n");
    for node in &rig.nodes {
        node.edit_config(|text| {
            text.replace("mode http", "mode tcp")
                .replace("  http-request", "  #")
                .replace("  use_backend", "  #")
        })
        .unwrap();
        node.reload().unwrap();
    }
    let traffic = rig.traffic(rig.entrances(), 100);
    until("there is traffic", || traffic.served() > 10);
    rig.run("maint a --change C --interval 0 --gate-timeout 0 --yes").exits(4).says("web answers 100%");
    rig.nodes[0].reload().unwrap();
    rig.run("resume C --yes").exits(4).says("GATE FAILS: web answers");
    assert_eq!(landings(&rig.nodes[2], ""), only([Origin::B]));
}

#[test]
fn a_query_waits_for_a_sample_from_after_the_move() {
    let rig = Rig::with(3, PAIR);
    let listener = rig.runtime().block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let (target, then) =
        (listener.local_addr().unwrap().port(), jiff::Timestamp::now().as_millisecond() - 100_000);
    let page = axum::routing::get(async move || format!("stale 0 {then}\nfresh 0\n"));
    rig.runtime().spawn(axum::serve(listener, axum::Router::new().route("/metrics", page)).into_future());
    std::fs::write(rig.folder.join("rules.yml"), "groups: []").unwrap();
    let (port, _prometheus) = servers::prometheus(&rig, target, &rig.folder.join("rules.yml"));
    until("it has scraped", || servers::http(port, "/api/v1/query?query=stale", None).contains("__name__"));
    rig.edit_inventory(|text| format!("{text}[prometheus]\nurl = 'http://127.0.0.1:{port}'\n"));
    rig.run("maint a --change C --interval 0 --gate-query 'stale < 1' --gate-timeout 1s --yes")
        .exits(4)
        .says("from before the move");
    assert_eq!(landings(&rig.nodes[2], ""), only([Origin::B, Origin::C]));
    rig.ok("resume C --gate-query 'fresh < 1' --gate-timeout 30s --yes");
}
