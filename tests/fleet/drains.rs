//! Waiting for sessions to end.

use std::{io::Write, os::unix::net::UnixStream};

use crate::support::*;

const STICKY: &str = "backend web\n cookie S insert\n server a {b} check cookie a\n server b {c} check cookie b\n\
                      listen stream\n mode tcp\n bind {folder}/stream.sock\n server a {b}\n server b {c} backup\n";

fn open_stream(rig: &Rig) -> UnixStream {
    let mut stream = UnixStream::connect(rig.nodes[0].folder.join("stream.sock")).unwrap();
    stream.write_all(b"GET /hold HTTP/1.1\r\nhost: lab\r\n\r\n").unwrap();
    until("the stream is open", || rig.origins.held() == 1);
    stream
}

fn is_streaming(stream: &mut UnixStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    std::io::Read::read(stream, &mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
}

#[test]
fn an_idle_server_goes_through_drain_to_maint_without_waiting() {
    let rig = Rig::with(1, STICKY);
    let ran = rig.ok(&format!("maint a --drain 1h --json {AT_ONCE}")).never_says("waiting");
    let passed: Vec<_> = ran.events("intent").iter().map(|intent| intent["rows"][0]["to"].clone()).collect();
    assert_eq!((passed, rig.bits("web/a")), (vec!["drain".into(), "maint".into()], vec![1]));
}

#[test]
fn a_request_in_flight_is_waited_for() {
    let rig = Rig::with(1, STICKY);
    let request = rig.hold_request(rig.nodes[0].port, "cookie: S=a\r\n");
    let running = rig.spawn(&format!("maint a --drain 1h {AT_ONCE}"));
    running.wait_for("waiting: 1 session open");
    assert_eq!(rig.bits("web/a"), [8]);
    rig.origins.release();
    running.finish().exits(0);
    assert!(response(request).starts_with("HTTP/1.1 200") && rig.bits("web/a") == [1]);
}

#[test]
fn a_cookie_client_keeps_a_drained_server_from_being_idle() {
    let rig = Rig::with(1, STICKY);
    let visit = || assert!(response(send(rig.nodes[0].port, "/", "cookie: S=a\r\n")).ends_with("us-east1-b"));
    visit();
    let mut running = rig.spawn(&format!("drain a --wait 4s {AT_ONCE}"));
    until("the wait ends", || {
        visit();
        !running.is_running()
    });
    running.finish().exits(4).says("not idle after 4s").says("sticky clients");
    assert_eq!(rig.bits("web/a"), [8]);
}

#[test]
fn an_open_stream_is_reported_and_cut_only_when_asked() {
    let rig = Rig::with(1, STICKY);
    let mut stream = open_stream(&rig);
    rig.ok(&format!("maint a {AT_ONCE}")).says("1 session still open");
    rig.ok(&format!("maint a --drain 500ms {AT_ONCE}")).says("not idle after 500ms: 1 session open");
    assert!(is_streaming(&mut stream));
    rig.ok(&format!("maint a --drain 500ms --cut-sessions {AT_ONCE}")).never_says("still open on");
    until("it is cut", || !is_streaming(&mut stream));
}

#[test]
fn a_session_on_an_old_worker_is_counted_through_the_master_and_otherwise_unknown() {
    let rig = Rig::with(1, STICKY);
    let mut stream = open_stream(&rig);
    rig.nodes[0].reload().unwrap();
    rig.ok("doctor").says("1 old worker still running");
    rig.run(&format!("drain a --wait 500ms {AT_ONCE}")).exits(4).says("1 of them on old workers");
    let with_master = std::fs::read_to_string(rig.inventory()).unwrap();
    rig.without_keys(&["master_socket"]);
    rig.run(&format!("drain a --wait 500ms {AT_ONCE}")).exits(4).says("sessions on old workers are unknown");
    assert!(is_streaming(&mut stream));
    rig.edit_inventory(|_| with_master);
    rig.ok(&format!("drain a --wait 500ms --cut-sessions {AT_ONCE}"));
    until("it is cut", || !is_streaming(&mut stream));
}

#[test]
fn cutting_sessions_waits_for_its_waves_and_gates_even_where_no_state_changes() {
    let rig = Rig::with(2, STICKY_PAIR);
    rig.ok(&format!("drain a {AT_ONCE}"));
    let requests =
        Vec::from_iter(rig.nodes.iter().map(|node| rig.hold_request(node.port, "cookie: S=a\r\n")));
    rig.run(&format!("drain a --wait 500ms --cut-sessions --gate-timeout 1s {UNTIL_GO}"))
        .exits(4)
        .says("a gate still fails");
    assert_eq!(Vec::from_iter(requests.iter().map(is_open)), [false, true]);
}

#[test]
fn a_client_that_returns_to_a_node_of_an_earlier_wave_fails_the_wait() {
    let rig = Rig::with(2, STICKY_PAIR);
    let drain = rig.spawn(&format!("drain a --change C --wait 1s {UNTIL_GO}"));
    drain.wait_for("haproxy-main-01: done");
    let _request = rig.hold_request(rig.nodes[0].port, "cookie: S=a\r\n");
    rig.go();
    drain.finish().exits(4).says("haproxy-main-01: not idle after 1s: 1 session open");
    rig.run("resume C --yes").exits(4);
    rig.origins.release();
    rig.ok("resume C --wait 20s --yes");
}

#[test]
fn old_workers_that_exit_during_the_wait_do_not_fail_it() {
    let rig = Rig::with(1, &format!("{STICKY_PAIR} option abortonclose\n"));
    let linger = |_| (rig.hold_request(rig.nodes[0].port, "cookie: S=a\r\n"), rig.nodes[0].reload().unwrap());
    let requests = Vec::from_iter((0..40).map(linger));
    let drain = rig.spawn(&format!("drain a --wait 1m --poll 10ms {AT_ONCE}"));
    drain.wait_for("40 of them on old workers");
    for (request, ()) in requests {
        let workers = || rig.nodes[0].ask_master("show proc").unwrap().lines().count();
        let before = workers();
        drop(request);
        until("its worker has gone", || workers() < before);
    }
    drain.finish().exits(0);
}

#[test]
fn sessions_on_a_row_that_tracks_a_drained_one_are_waited_for_and_cut() {
    let rig =
        Rig::with(1, &format!("{PAIR}backend api\n server a {{b}} track web/a\n server b {{c}} backup\n"));
    let request = rig.hold_request(rig.nodes[0].port, "x-backend: api\r\n");
    rig.run(&format!("drain web/a --wait 1s {AT_ONCE}")).exits(4).says("1 session open");
    rig.ok(&format!("drain web/a --wait 1s --cut-sessions {AT_ONCE}"));
    until("it is cut", || !is_open(&request));
}
