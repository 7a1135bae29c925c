//! Guards, and the gates before each wave.

use std::{io::Write, net::TcpListener};

use crate::support::*;

#[test]
fn draining_only_the_zone_is_refused_and_with_the_canary_it_never_takes_a_burst() {
    let rig = Rig::direct(3);
    let baseline = rig.states();
    let traffic = rig.traffic(vec![rig.nodes[0].port], 500);
    rig.origins.take_log();
    rig.run(&format!("drain *-us-east1-b* -z b {AT_ONCE}"))
        .exits(3)
        .says("api/gke-cny-api would go from 5% to 100%")
        .says("--allow concentration")
        .says("take it out in the same step")
        .says("haproxy-main-01");
    for _ in 0..3 {
        rig.ok(&format!("maint {ZONE_B} --change C --full {AT_ONCE}")).says(
            "web: web-gke-us-east1-b 95% + gke-cny-web 5% -> web-gke-us-east1-c 50% + web-gke-us-east1-d 50%",
        );
        let backup = rig.origins.hits(Origin::C);
        until("the backups take over", || rig.origins.hits(Origin::C) > backup + 20);
        rig.run(&format!("ready @canary -z b --change C {AT_ONCE}")).exits(3).says("concentration");
        rig.ok(&format!("restore C {AT_ONCE}"));
        let zone = rig.origins.hits(Origin::B);
        until("the zone serves again", || rig.origins.hits(Origin::B) > zone + 100);
    }
    let log = rig.origins.take_log();
    let worst = log
        .windows(20)
        .map(|window| window.iter().filter(|(origin, _)| *origin == Origin::Canary).count())
        .max()
        .unwrap();
    assert!(worst <= 4, "the canary took {worst} of 20 requests in a row");
    assert_eq!((traffic.stop().1, rig.states()), (0, baseline));
}

#[test]
fn an_empty_backend_is_refused_through_track_and_empty_slots_are_no_capacity() {
    let slots =
        "backend slots\n server only {b}\n server-template slot 3 nowhere.invalid:80 check init-addr none\n";
    let rig = Rig::with(1, &format!("{PAIR}backend t\n server follower {{b}} track web/a\n{slots}"));
    rig.run(&format!("maint a {AT_ONCE}"))
        .exits(3)
        .says("t would have no usable server")
        .says("--allow empty-backend");
    rig.run(&format!("drain only {AT_ONCE}")).exits(3).says("slots would have no usable server");
    rig.ok(&format!("maint 'slots/*' --change C --allow empty-backend {AT_ONCE}"));
    rig.ok("report C").says("OVERRIDE empty-backend");
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!((rig.bits("slots/only"), rig.bits("slots/slot1")), (vec![0], vec![0x20]));
}

#[test]
fn guards_are_checked_again_before_each_wave() {
    let rig = Rig::with(2, PAIR);
    let park = "[ $HAFLEET_WAVE = 1 ] || echo set server web/b state maint | socat - UNIX-CONNECT:haproxy-main-02/admin.sock";
    rig.run(&format!("maint a --gate '{park}' {ONE_BY_ONE}"))
        .exits(4)
        .says("web would have no usable server");
    assert_eq!(rig.bits("web/a"), [1, 0]);
}

#[test]
fn a_disabled_server_is_readied_only_when_allowed_and_never_by_a_drain() {
    let rig = Rig::with(1, &format!("{PAIR} server off {{d}} check disabled\n"));
    rig.ok(&format!("drain off --change D {AT_ONCE}"));
    rig.ok(&format!("restore D {AT_ONCE}"));
    rig.run(&format!("ready off {AT_ONCE}")).exits(3).says("--allow config-disabled");
    assert_eq!(rig.bits("web/off"), [5]);
    rig.ok(&format!("ready off --change C --allow config-disabled {AT_ONCE}"));
    assert_eq!(rig.bits("web/off"), [4]);
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!(rig.bits("web/off"), [5]);
}

#[test]
fn an_agent_is_switched_off_for_the_hold_and_on_again_by_the_restore() {
    let port = CheckAgent::start("ready up").port;
    let rig = Rig::with(
        1,
        &format!("{PAIR} server managed {{d}} check agent-check agent-port {port} agent-inter 1s\n"),
    );
    let agent_on = || agent_is_on(&rig.nodes[0], "web/managed");
    rig.run(&format!("maint managed {AT_ONCE}")).exits(3).says("--allow agent-managed");
    rig.ok("doctor").says("agent checks can undo");
    rig.ok(&format!("maint managed --change C --allow agent-managed {AT_ONCE}"));
    let watcher = rig.watcher("C", "");
    rig.nodes[0].reload().unwrap();
    until("the hold is back", || (rig.bits("web/managed"), agent_on()) == (vec![1], false));
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!((rig.bits("web/managed"), agent_on()), (vec![0], true));
    watcher.finish().exits(0);
}

#[test]
fn a_command_gate_pauses_retries_and_gives_up_with_the_holds_in_place() {
    let rig = Rig::with(3, PAIR);
    let gate = "--gate 'echo $HAFLEET_CHANGE $HAFLEET_WAVE $HAFLEET_ZONE > asked; [ $HAFLEET_WAVE = 1 ] || test -e go'";
    rig.run(&format!("maint a --change C {gate} --gate-timeout 1s {ONE_BY_ONE}"))
        .exits(4)
        .says("a gate still fails")
        .says("resume C")
        .says("restore C");
    assert_eq!((rig.bits("web/a"), sh(&rig.folder, "cat asked")), (vec![1, 0, 0], "C 2 us-east1-c\n".into()));
    let resumed = rig.spawn("resume C --gate-timeout 1m --yes");
    resumed.wait_for("GATE FAILS");
    sh(&rig.folder, "touch go");
    resumed.finish().exits(0);
    assert_eq!(rig.bits("web/a"), [1, 1, 1]);
}

#[test]
fn a_cluster_that_passes_its_checks_but_serves_errors_stops_the_restore_at_its_first_wave() {
    let rig = Rig::with(3, "backend web\n server a {b} check\n server spare {c} check backup\n");
    let _traffic = rig.traffic(rig.entrances(), 300);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.origins.set_sick(Origin::B, true);
    rig.run(&format!("restore C --gate-timeout 2s {ONE_BY_ONE}"))
        .exits(4)
        .says("web/a answers 100% of requests with errors");
    assert_eq!(rig.bits("web/a"), [0, 1, 1]);
    rig.run("resume C --yes").exits(4).says("requests with errors");
    assert_eq!(rig.bits("web/a"), [0, 1, 1]);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), [1, 1, 1]);
    rig.origins.set_sick(Origin::B, false);
    rig.ok(&format!("restore C {ONE_BY_ONE}"));
    assert_eq!(rig.bits("web/a"), [0, 0, 0]);
}

#[test]
fn a_real_prometheus_scrapes_the_watcher_loads_the_alerts_and_answers_the_query_gate() {
    let rig = Rig::with(1, &format!("{PAIR} server c {{d}} check\n"));
    let metrics = rig.ports.take().unwrap();
    let (port, _prometheus) = servers::prometheus(
        &rig,
        metrics,
        concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/alerts.yml").as_ref(),
    );
    let gated = |query: &str, timeout| {
        rig.run(&format!("maint b --change G --gate-query '{query}' --gate-timeout {timeout} {AT_ONCE}"))
    };
    gated("vector(1)", "0").exits(3).says("[prometheus]");
    rig.edit_inventory(|text| format!("{text}\n[prometheus]\nurl = \"http://127.0.0.1:{port}/\"\n"));
    rig.ok(&format!("maint a --change C --expires 1ms {AT_ONCE}"));
    let _watcher = rig.watcher("C", &format!("--metrics 127.0.0.1:{metrics}"));
    for (query, why) in [
        ("vector(0)", "zero or NaN"),
        ("0/0", "zero or NaN"),
        ("no_such_series", "no data"),
        ("sum(", "parse error"),
        ("vector(1) or label_replace(vector(0), \"a\", \"&b\", \"\", \"\")", "1 of 2"),
    ] {
        gated(query, "0").exits(4).says(why);
    }
    assert_eq!(rig.bits("web/b"), [0]);
    gated("hafleet_rows_held == 1 and on() ALERTS{alertname=\"HafleetChangeOverdue\"}", "1m").exits(0);
    assert_eq!(rig.bits("web/b"), [1]);
    rig.ok("changes").says("OVERDUE");
}

#[test]
fn the_query_gate_sends_the_bearer_token_and_fails_on_an_error() {
    let rig = Rig::with(1, PAIR);
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    rig.edit_inventory(|text| {
        format!("{text}\n[prometheus]\nurl = \"http://{}\"\n", server.local_addr().unwrap())
    });
    let running = Running::start(
        rig.command(&format!("maint a --gate-query up --gate-timeout 0 {AT_ONCE}"))
            .env("HAFLEET_PROMETHEUS_TOKEN", "s3cret"),
    );
    let (mut asked, _) = server.accept().unwrap();
    let head: Vec<_> = std::io::BufRead::lines(std::io::BufReader::new(&asked))
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    asked.write_all(b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n").unwrap();
    assert!(head.contains(&"authorization: Bearer s3cret".into()), "{head:?}");
    running.finish().exits(4).says("403").never_says("s3cret");
}

#[test]
fn the_built_in_gate_judges_the_last_wave_too_and_keeps_a_restore_open() {
    let rig = Rig::with(1, "backend web\n server a {b} check\n server spare {c} check backup\n");
    let _traffic = rig.traffic(rig.entrances(), 200);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.origins.set_sick(Origin::B, true);
    rig.run(&format!("restore C --gate-timeout 1s {AT_ONCE}")).exits(4).says("requests with errors");
    rig.ok("changes").says("restoring");
    rig.origins.set_sick(Origin::B, false);
    rig.ok("resume C --gate-timeout 30s --yes").says("restored by");
}

#[test]
fn a_restore_may_pass_through_a_backend_that_is_empty_already() {
    let rig = Rig::with(1, PAIR);
    for step in ["maint 'web/*'", "weight 5 a"] {
        rig.ok(&format!("{step} --change C --allow empty-backend {AT_ONCE}"));
    }
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!([rig.bits("web/a"), rig.bits("web/b")], [[0], [0]]);
}
