//! One suite for both stores, and what only etcd has to survive.

use std::fs;

use crate::support::{servers::Etcd, *};

/// A command of the next shift: another operator and, with etcd, another state folder.
fn colleague(rig: &Rig, etcd: bool, line: &str) -> Running {
    let mut command = rig.command(line);
    if etcd {
        command.env("HAFLEET_STATE_DIR", rig.folder.join("elsewhere"));
    }
    Running::start(command.env("HAFLEET_OPERATOR", "next-shift"))
}

macro_rules! on_both_stores {
    ($($test:ident),+) => {
        mod files { $(#[test] fn $test() { super::$test(&super::three(), false) })+ }
        mod etcd { $(#[test] fn $test() {
            let rig = super::three();
            let _etcd = super::Etcd::start(&rig, 1, &[]);
            super::$test(&rig, true);
            assert!(!rig.state_folder().exists());
        })+ }
    };
}

on_both_stores!(
    a_colleague_sees_and_finishes_a_change,
    a_watcher_that_wakes_never_undoes_a_restore,
    the_report_has_every_verify,
    a_standby_takes_over_from_a_killed_watcher,
    of_two_overlapping_changes_exactly_one_wins,
    of_two_zones_exactly_one_goes_down
);

fn three() -> Rig {
    Rig::with(3, PAIR)
}

fn a_colleague_sees_and_finishes_a_change(rig: &Rig, etcd: bool) {
    let first = rig.spawn("maint a --change C --reason rebuild --wave 1 --interval 1h --yes");
    first.wait_for("haproxy-main-01: done");
    let run = |line: &str| colleague(rig, etcd, line).finish();
    run("resume C --yes").exits(5).says("tester@");
    run("maint a --change D --node haproxy-main-03 --yes").exits(5);
    first.stop("INT").exits(130);
    run("changes").exits(0).says("unfinished").says("tester@").says("rebuild").says("never");
    run("resume C --interval 0 --yes").exits(0);
    run("verify C").exits(0);
    run("changes").says("holding").never_says("never");
    run(&format!("restore C {AT_ONCE}")).exits(0);
    run("report C").exits(0).says("restored by next-shift");
    assert_eq!(rig.bits("web/a"), [0; 3]);
}

fn the_report_has_every_verify(rig: &Rig, etcd: bool) {
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let at_once =
        Vec::from_iter((0..6).map(|_| colleague(rig, etcd, "verify C --holding --no-traffic 'a*'")));
    at_once.into_iter().for_each(|verify| drop(verify.finish().exits(0)));
    rig.ok(&format!("restore C {AT_ONCE}"));
    rig.run("verify C --holding").exits(4);
    let report = rig.ok("report C").says("verify --holding by tester").says("FAILED");
    assert_eq!(
        report.all.matches("verify --holding --no-traffic 'a*' by next-shift passed on 3 nodes").count(),
        6
    );
    assert_eq!(rig.ok("report C --json").json()[0]["verifies"].as_array().unwrap().len(), 7);
}

fn a_watcher_that_wakes_never_undoes_a_restore(rig: &Rig, etcd: bool) {
    let watcher = rig.spawn(&format!("maint a --change C --watch {AT_ONCE}"));
    watcher.wait_for("watch by");
    watcher.signal("STOP");
    colleague(rig, etcd, &format!("restore C {AT_ONCE}")).finish().exits(0).says("taken over from tester@");
    rig.nodes[0].reload().unwrap();
    watcher.stop("CONT").exits(0).never_says("REPAIRED");
    assert_eq!(rig.bits("web/a"), [0; 3]);
    rig.ok("report C").says("taken over from");
}

fn a_standby_takes_over_from_a_killed_watcher(rig: &Rig, etcd: bool) {
    let active = rig.spawn("watch --forever");
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    active.wait_for("watch by");
    let standby = colleague(rig, etcd, "watch --forever");
    standby.wait_for("standing by");
    active.stop("KILL");
    rig.nodes[1].reload().unwrap();
    standby.wait_for("haproxy-main-02: REPAIRED");
    assert_eq!(rig.bits("web/a"), [1; 3]);
    rig.ok(&format!("restore C {AT_ONCE}"));
    rig.ok(&format!("drain b --change LATER {AT_ONCE}"));
    rig.nodes[2].reload().unwrap();
    until("the new change is held too", || rig.bits("web/b") == [8; 3]);
    standby.stop("TERM").exits(143);
}

/// Runs both at once, and returns the index of the one that succeeded.
fn race(rig: &Rig, etcd: bool, lines: [String; 2], loser: i32) -> usize {
    let ran = [rig.spawn(&lines[0]), colleague(rig, etcd, &lines[1])].map(Running::finish);
    let winner = usize::from(ran[0].code != Some(0));
    assert_eq!(
        (ran[winner].code, ran[1 - winner].code),
        (Some(0), Some(loser)),
        "{}\n{}",
        ran[0].all,
        ran[1].all
    );
    winner
}

fn of_two_overlapping_changes_exactly_one_wins(rig: &Rig, etcd: bool) {
    for round in 0..8 {
        let winner = race(
            rig,
            etcd,
            [("maint", 0), ("drain", 1)]
                .map(|(verb, at)| format!("{verb} a --change R{round}-{at} {AT_ONCE}")),
            5,
        );
        assert_eq!(rig.bits("web/a"), [[1, 8][winner]; 3]);
        rig.ok(&format!("restore R{round}-{winner} --parallel-zones {AT_ONCE}"));
    }
}

fn of_two_zones_exactly_one_goes_down(rig: &Rig, etcd: bool) {
    let winner = race(
        rig,
        etcd,
        ["b", "c"].map(|zone| format!("shutdown -z {zone} --change {zone} --allow min-nodes {AT_ONCE}")),
        3,
    );
    assert!(rig.nodes[winner].states().is_err() && rig.nodes[1 - winner].states().is_ok());
}

#[test]
fn losing_the_leader_in_mid_rollout_loses_no_record() {
    let rig = Rig::with(6, PAIR);
    let mut etcd = Etcd::start(&rig, 3, &[]);
    // The leader goes first in the list, so that it is also the endpoint in use.
    let leader = etcd.leader();
    rig.edit_inventory(|text| {
        text.replace("etcd = [", &format!("etcd = [\"http://127.0.0.1:{}\", ", etcd.members[leader].0))
    });
    let rollout = rig.spawn("maint a --change C --wave 1 --interval 200ms --yes --json");
    rollout.wait_for_many("\"event\":\"done\"", 2);
    etcd.members[leader].1.take();
    let shown: Vec<_> = rollout
        .finish()
        .exits(0)
        .json()
        .into_iter()
        .filter(|event| event["at"].is_string() && event["change"] == "C")
        .collect();
    let stored = rig.ok("report C --json").json().pop().unwrap();
    let times = |events: &[serde_json::Value]| Vec::from_iter(events.iter().map(|event| event["at"].clone()));
    assert_eq!(times(stored["records"].as_array().unwrap()), times(&shown));
    assert_eq!(rig.bits("web/a"), [1; 6]);
}

#[test]
fn with_etcd_down_no_step_starts_and_the_watcher_alarms_and_stops_writing() {
    let rig = three();
    let etcd = Etcd::start(&rig, 1, &[]);
    let watcher = rig.spawn(&format!("maint a --change C --watch {AT_ONCE}"));
    watcher.wait_for("watch by");
    let server = etcd.members[0].1.as_ref().unwrap();
    server.signal("STOP");
    rig.run(&format!("maint b --change D {AT_ONCE}")).exits(3).says("cannot use etcd at");
    watcher.wait_for("NOT being repaired");
    rig.nodes[0].reload().unwrap();
    watcher.wait_for("ALARM cannot use etcd");
    assert_eq!(rig.bits("web/a"), [0, 1, 1]);
    rig.ok(&format!("maint a --local-store --change EMERGENCY --node haproxy-main-02 {AT_ONCE}"));
    server.signal("CONT");
    watcher.wait_for("haproxy-main-01: REPAIRED");
}

#[test]
fn a_long_journal_moves_from_files_whole_is_paged_and_survives_compaction() {
    let servers = format!("server-template {} 3000 {{b}}", "s".repeat(240));
    let rig = Rig::with(1, &format!("backend web\n server spare {{c}} backup\n {servers}\n"));
    rig.ok(&format!("maint 'ss*' --change BIG --timeout 30s {AT_ONCE}"));
    assert!(
        fs::metadata(rig.journal("BIG")).unwrap().len() > 1_600_000,
        "more than one etcd request can hold"
    );
    let before = rig.ok("report BIG").stdout;
    let etcd = Etcd::start(&rig, 1, &[]);
    rig.ok("changes").says("hafleet migrate BIG");
    rig.ok("migrate BIG");
    assert!(!rig.journal("BIG").exists());
    assert_eq!(rig.ok("report BIG").stdout, before);
    for number in 0..140 {
        let key = base64::Engine::encode(
            &base64::engine::general_purpose::STANDARD,
            format!("/hafleet/index/a-fleet/c{number}/head"),
        );
        etcd.call("kv/put", &format!("{{\"key\":\"{key}\"}}"));
    }
    etcd.call("kv/compaction", "{\"revision\":\"140\",\"physical\":true}");
    rig.ok(&format!("restore BIG --timeout 30s {AT_ONCE}"));
    assert!(rig.nodes[0].states().unwrap().values().all(|bits| *bits == 0));
}

#[test]
fn a_torn_tail_in_etcd_is_dropped() {
    let rig = three();
    let etcd = Etcd::start(&rig, 1, &[]);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let base64 = base64::engine::general_purpose::STANDARD;
    let encode = |text: &str| base64::Engine::encode(&base64, text);
    let head = etcd.call("kv/range", &format!("{{\"key\":\"{}\"}}", encode("/hafleet/index/lab/C/head")));
    let length = base64::Engine::decode(
        &base64,
        head.split("\"value\":\"").nth(1).unwrap().split('"').next().unwrap(),
    )
    .unwrap();
    let key = format!("/hafleet/log/lab/C/{:0>16}", String::from_utf8(length).unwrap());
    etcd.call(
        "kv/put",
        &format!(
            "{{\"key\":\"{}\",\"value\":\"{}\"}}",
            encode(&key),
            encode("\n{\"crc\":1,\"record\":{\"at")
        ),
    );
    rig.ok(&format!("restore C {AT_ONCE}"));
    rig.ok("report C").says("restored by");
}

#[test]
fn etcd_is_reached_with_tls_and_a_client_certificate() {
    let rig = three();
    sh(&rig.folder, "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
        $new -subj /CN=ca -keyout ca.key -out ca.pem
        for who in server client; do $new -subj /CN=$who -keyout $who.key -out $who.pem -CA ca.pem -CAkey ca.key \
            -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE; done");
    let _etcd = Etcd::start(
        &rig,
        1,
        &[
            "--cert-file=server.pem",
            "--key-file=server.key",
            "--trusted-ca-file=ca.pem",
            "--client-cert-auth",
        ],
    );
    rig.edit_inventory(|text| text + "ca = \"ca.pem\"\n");
    rig.run("changes").exits(3).says("cannot use etcd");
    rig.edit_inventory(|text| text + "cert = \"client.pem\"\nkey = \"client.key\"\n");
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.ok("changes").says("holding");
}

#[test]
fn etcd_is_reached_with_a_user_and_password() {
    let rig = three();
    let etcd = Etcd::start(&rig, 1, &[]);
    etcd.call("auth/user/add", r#"{"name":"root","password":"sesame"}"#);
    etcd.call("auth/role/add", r#"{"name":"root"}"#);
    etcd.call("auth/user/grant", r#"{"user":"root","role":"root"}"#);
    etcd.call("auth/enable", "{}");
    rig.run("changes").exits(3).says("user name is empty");
    rig.edit_inventory(|text| text + "user = \"root\"\n");
    rig.run("changes").exits(2).says("HAFLEET_ETCD_PASSWORD");
    let with = |password, line: &str| {
        Running::start(rig.command(line).env("HAFLEET_ETCD_PASSWORD", password)).finish()
    };
    with("wrong", "changes").exits(3).says("authentication failed");
    with("sesame", &format!("maint a --change C --watch --for 3s {AT_ONCE}")).exits(0);
}
