//! The check before a destructive step, and the truth of what is shown.

use crate::support::*;

#[test]
fn holding_fails_for_a_change_that_is_unfinished_partly_restored_restored_or_released() {
    let rig = Rig::with(3, PAIR);
    let maint = rig.spawn(&format!("maint a --change C {UNTIL_GO}"));
    maint.wait_for("haproxy-main-01: done");
    rig.run("verify C --holding").exits(4).says("unfinished");
    rig.go();
    maint.finish().exits(0);
    rig.ok("verify C --holding");
    rig.ok("restore C --node haproxy-main-02 --yes");
    rig.ok("verify C");
    rig.run("verify C --holding").exits(4).says("haproxy-main-02: step 1 was undone");
    rig.ok(&format!("restore C {AT_ONCE}"));
    rig.ok("verify C");
    rig.run("verify C --holding").exits(4).says("restored, and not holding");
    rig.ok(&format!("maint a --change D {AT_ONCE}"));
    rig.ok("release D --yes");
    rig.run("verify D --holding").exits(4).says("released, and not holding");
}

#[test]
fn the_wrong_zone_is_warned_of_and_fails_no_traffic() {
    let rig = Rig::direct(3);
    let outside = "still ACTIVE outside this change, on haproxy-main-01";
    rig.ok(&format!("maint '*-us-east1-b*' -z c --change C {AT_ONCE}")).says(outside);
    rig.ok("verify C --holding").says(outside);
    let ran = rig.run("verify C --no-traffic '*-us-east1-b*' --json").exits(4);
    assert_eq!(ran.json()[0]["findings"].as_array().unwrap().len(), 8);
    assert_eq!(ran.json()[0]["findings"][7]["rows"][0], "websockets/websockets-gke-us-east1-b");
    rig.ok(&format!("maint {ZONE_B} --change C {AT_ONCE}"));
    rig.ok("verify --no-traffic '*-us-east1-b*'").says("idle as a backup").says("on haproxy-main-03");
    rig.run("verify --no-traffic '*-us-east9-b*'").exits(3);
    rig.nodes[2].stop().unwrap();
    rig.run("verify --no-traffic '*-us-east1-b*'").exits(4).says("haproxy-main-03: unknown");
}

#[test]
fn no_traffic_sees_sessions_old_workers_sticky_clients_and_backups_in_use() {
    let rig = Rig::with(1, &format!("{STICKY_PAIR} server spare {{d}} backup\n"));
    let (port, check) = (rig.nodes[0].port, "verify --no-traffic a");
    rig.ok(&format!("drain a {AT_ONCE}"));
    response(send(port, "/", "cookie: S=a\r\n"));
    let mut verify = rig.spawn(check);
    until("it ends", || !response(send(port, "/", "cookie: S=a\r\n")).is_empty() && !verify.is_running());
    verify.finish().exits(4).says("sticky clients");
    let _request = rig.hold_request(port, "cookie: S=a\r\n");
    rig.nodes[0].reload().unwrap();
    rig.ok(&format!("maint a b {AT_ONCE}"));
    rig.run(check).exits(4).says("1 of them on old workers");
    rig.origins.release();
    until("it passes", || rig.run(check).code == Some(0));
    rig.run("verify --no-traffic spare").exits(4).says("web/spare takes new requests");
}

#[test]
fn a_job_that_is_split_over_changes_is_pointed_out() {
    let rig = Rig::with(3, PAIR);
    rig.ok(&format!("maint a -z b --change CR-20220 {AT_ONCE}"));
    rig.ok("maint b -z c --change CR-20202 --dry-run").says("CR-20220 has nearly the same id");
    rig.ok("maint b -z c --change DEPLOY --dry-run").never_says("CR-20220");
    rig.ok(&format!("maint a -z c {AT_ONCE}"))
        .says("holds servers of the same names (a); if this is one job, give --change CR-20220");
    rig.ok(&format!("restore CR-20220 {AT_ONCE}")).says("STILL HELD by the open change adhoc: a");
}

#[test]
fn status_changes_and_the_report_tell_of_a_hold_that_has_lapsed_unwatched() {
    let rig = Rig::with(2, PAIR);
    rig.ok(&format!("maint a --change C --reason rebuild {AT_ONCE}"));
    rig.nodes[1].reload().unwrap();
    rig.ok("status").says("MAINT, held by C").says("READY, LAPSED from C").says("NOBODY is watching it");
    rig.run("verify C").exits(4);
    rig.ok("changes").says("FAILED");
    rig.ok("report C").says("FAILED: haproxy-main-02: web/a is READY, not MAINT").says("by NOBODY");
    let _watcher = rig.watcher("C", "");
    rig.ok("status").says("(watch)").never_says("LAPSED");
    rig.ok("changes").never_says("FAILED");
}

#[test]
fn the_report_keeps_a_node_that_was_let_go_and_its_steps_can_be_run_again() {
    let rig = Rig::with(2, PAIR);
    rig.ok(&format!("maint 'a*' --change C --pause-config --drain 5s --gate 'test 1 = 1' {AT_ONCE}"));
    rig.ok("release C --node haproxy-main-02 --yes");
    rig.ok(&format!("restore C {AT_ONCE}"));
    let report = rig
        .ok("report C")
        .says("NOT restored:** haproxy-main-02")
        .says("MAINT (no longer held)")
        .says("| haproxy-main-02 | 1 | no | YES |");
    let command = report.stdout.split("`hafleet ").nth(1).unwrap().split('`').next().unwrap();
    rig.ok(&format!("{command} --yes")).says("the gate: test 1 = 1").says("waits up to 5s");
    assert_eq!(rig.bits("web/a"), [1, 1]);
}
