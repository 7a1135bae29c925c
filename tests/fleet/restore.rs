//! Putting back exactly what was there, safely.

use crate::support::*;

const CANARIED: &str = "backend web\n server main {b} weight 100 check\n server canary {canary} weight 5 check\n server spare {c} backup\n";

#[test]
fn steps_unwind_last_first_to_the_first_baseline() {
    let rig = Rig::with(2, CANARIED);
    rig.nodes[1].ask("set server web/canary state drain").unwrap();
    let baseline = rig.states();
    for step in ["drain canary", "maint main", "maint canary"] {
        rig.ok(&format!("{step} --change C {AT_ONCE}"));
    }
    let ran = rig.ok(&format!("restore C --json {AT_ONCE}"));
    let undone: Vec<_> =
        ran.events("wave").iter().map(|wave| wave["stage"]["undo"].as_u64().unwrap()).collect();
    assert_eq!((undone, rig.states()), (vec![2, 2, 1, 1], baseline));
    rig.ok("verify C").says("HOLDS NOTHING");
    rig.ok("restore C --yes");
}

#[test]
fn a_drain_lifts_only_a_maint_that_the_change_set() {
    let rig = Rig::with(2, PAIR);
    rig.nodes[0].ask("set server web/a state maint").unwrap();
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.ok(&format!("drain a --change C {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), [1, 8]);
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), [1, 0]);
}

#[test]
fn a_row_that_somebody_else_changed_is_reported_and_left() {
    let rig = Rig::with(3, PAIR);
    rig.ok(&format!("drain a --change C {AT_ONCE}"));
    rig.ok(&format!("maint a --change C --node haproxy-main-02 {AT_ONCE}"));
    rig.nodes[0].ask("set server web/a state maint").unwrap();
    rig.nodes[1].ask("set server web/a state drain").unwrap();
    rig.run(&format!("restore C {AT_ONCE}"))
        .exits(4)
        .says("web/a is left in MAINT")
        .says("web/a is left in DRAIN");
    assert_eq!(rig.bits("web/a"), [1, 8, 0]);
    rig.ok("report C").says("MAINT (changed by somebody else, left)");
}

#[test]
fn a_server_disabled_in_the_config_during_the_hold_is_not_switched_on() {
    let rig = Rig::with(1, PAIR);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.nodes[0]
        .edit_config(|config| config.replacen(" check\n server b", " check disabled\n server b", 1))
        .unwrap();
    rig.nodes[0].reload().unwrap();
    rig.run(&format!("restore C {AT_ONCE}")).exits(4).says("somebody else");
    assert_eq!(rig.bits("web/a"), [5]);
}

#[test]
fn the_canary_does_not_return_beside_a_server_that_somebody_else_parked() {
    let rig = Rig::with(1, CANARIED);
    rig.ok(&format!("drain main canary --change C {AT_ONCE}"));
    rig.nodes[0].ask("set server web/main state maint").unwrap();
    rig.run(&format!("restore C {AT_ONCE}")).exits(3).says("concentration");
    rig.nodes[0].reload().unwrap();
    rig.nodes[0].ask("set server web/main state maint").unwrap();
    rig.run(&format!("restore C --check-timeout 1s {AT_ONCE}")).exits(4);
    assert_eq!((rig.bits("web/main"), rig.bits("web/canary")), (vec![1], vec![8]));
}

#[test]
fn a_dead_server_takes_no_request_and_keeps_its_canary_held() {
    for fall in [3, 1] {
        let rig = Rig::with(2, &CANARIED.replace("check", &format!("check fall {fall}")));
        rig.ok(&format!("maint main canary --change C {AT_ONCE}"));
        rig.origins.set_dead(Origin::B, true);
        let traffic = rig.traffic(rig.entrances(), 500);
        let ran = rig
            .run(&format!("restore C --check-timeout 2s --max-failures 5 --json {ONE_BY_ONE}"))
            .exits(4)
            .says("still held");
        assert_eq!(ran.events("wave").len(), 1);
        assert_eq!((rig.bits("web/main"), rig.bits("web/canary")), (vec![1, 1], vec![1, 1]));
        assert_eq!(
            (rig.origins.hits(Origin::B), rig.origins.hits(Origin::Canary), traffic.failed()),
            (0, 0, 0)
        );
        rig.origins.set_dead(Origin::B, false);
        rig.ok("resume C --check-timeout 30s --yes");
        assert_eq!(
            (rig.bits("web/main"), rig.bits("web/canary"), traffic.failed()),
            (vec![0, 0], vec![0, 0], 0)
        );
    }
}

#[test]
fn a_server_that_was_failing_before_is_released_with_a_note() {
    let rig = Rig::with(1, PAIR);
    rig.origins.set_dead(Origin::B, true);
    until("it is down", || rig.nodes[0].ask("show stat").unwrap().contains(",DOWN,"));
    let traffic = rig.traffic(rig.entrances(), 500);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.ok(&format!("restore C {AT_ONCE}")).says("released although down");
    assert_eq!((rig.bits("web/a"), rig.origins.hits(Origin::B), traffic.failed()), (vec![0], 0, 0));
}

#[test]
fn adhoc_ready_ends_a_hold_and_does_not_wait_for_sessions() {
    let rig = Rig::with(1, PAIR);
    let _open = rig.hold_request(rig.nodes[0].port, "");
    rig.ok(&format!("drain a {AT_ONCE}")).says("1 session still open");
    rig.ok(&format!("ready a {AT_ONCE}"));
    assert_eq!(rig.ok("changes --json").json()[0]["changes"][0]["phase"], "idle");
    rig.ok("watch").says("nothing is held");
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
}

#[test]
fn an_adhoc_step_leaves_unrelated_adhoc_holds_alone() {
    let rig = Rig::with(1, &format!("{PAIR} server c {{d}}\n"));
    rig.ok(&format!("maint a {AT_ONCE}"));
    rig.nodes[0].reload().unwrap();
    rig.ok(&format!("drain b {AT_ONCE}")).says("earlier adhoc holds have lapsed");
    assert_eq!((rig.bits("web/a"), rig.bits("web/b")), (vec![0], vec![8]));
    rig.ok("resume adhoc --yes");
    assert_eq!(rig.bits("web/a"), [1]);
}

#[test]
fn release_closes_the_change_and_leaves_the_states() {
    let rig = Rig::with(1, PAIR);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.run("release C").exits(3);
    rig.ok("release C --yes");
    rig.run("restore C --yes").exits(3).says("released");
    assert_eq!(rig.bits("web/a"), [1]);
    rig.ok(&format!("ready a --change D {AT_ONCE}"));
}

#[test]
fn a_chef_that_somebody_else_paused_stays_paused() {
    let rig = Rig::with(2, PAIR);
    sh(&rig.nodes[1].folder, "echo theirs > chef-paused");
    let reason = "it's $(touch pwned) `id` \"x\"; *";
    Running::start(
        rig.command(&format!("maint a --change C --pause-config {AT_ONCE}")).args(["--reason", reason]),
    )
    .finish()
    .exits(0);
    assert_eq!(
        sh(&rig.folder, "cat haproxy-*/chef-paused; find . -name pwned"),
        format!("{reason}\ntheirs\n")
    );
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!(sh(&rig.folder, "cat haproxy-*/chef-paused"), "theirs\n");
}

#[test]
fn a_canary_is_restored_alone_only_if_it_was_alone_before() {
    let rig = Rig::with(1, CANARIED);
    rig.ok(&format!("maint canary --change A {AT_ONCE}"));
    rig.ok(&format!("maint main --change B {AT_ONCE}"));
    rig.run(&format!("restore A {AT_ONCE}")).exits(3).says("web/canary would go from 5% to 100%");
    rig.ok(&format!("restore A --allow concentration {AT_ONCE}"));
    rig.ok(&format!("maint canary --change C {AT_ONCE}"));
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!((rig.bits("web/main"), rig.bits("web/canary")), (vec![1], vec![0]));
}

#[test]
fn a_resumed_ready_takes_a_new_check_timeout() {
    let rig = Rig::with(1, PAIR);
    rig.ok(&format!("maint a {AT_ONCE}"));
    rig.origins.set_dead(Origin::B, true);
    rig.run(&format!("ready a --check-timeout 0 {AT_ONCE}")).exits(4);
    rig.run("resume adhoc --check-timeout 300ms --yes").exits(4).says("its checks in 300ms");
}

#[test]
fn a_node_that_was_let_go_is_no_newcomer_to_earlier_steps() {
    let rig = Rig::with(2, &format!("{PAIR} server c {{d}}\n"));
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.ok("release C --node haproxy-main-01 --yes");
    rig.nodes[0].reload().unwrap();
    rig.ok(&format!("maint c --change C --watch --for 1s {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), [0, 1]);
}

#[test]
fn a_lifted_pause_fails_verify_and_alarms_a_watcher_until_it_is_resumed() {
    let (ours, theirs) = ("true", "touch chef-paused");
    for (step, before) in
        [("maint a --pause-config", ours), ("maint a --pause-config", theirs), ("shutdown", theirs)]
    {
        let rig = Rig::with(3, PAIR);
        rig.edit_inventory(|text| text.replace("quiet_for = \"2s\"", "quiet_for = \"1s\""));
        sh(&rig.nodes[0].folder, before);
        rig.ok(&format!("{step} -z b --change C {AT_ONCE}"));
        rig.ok("verify C");
        sh(&rig.folder, "rm haproxy-*/chef-paused");
        rig.run("verify C").exits(4).says("haproxy-main-01: config management is not paused any more");
        rig.spawn("watch C").wait_for("config management is not paused any more");
        rig.ok("resume C --yes");
        assert_eq!(rig.nodes_with_file("chef-paused").len(), 1);
        rig.ok("verify C");
        rig.ok(&format!("restore C {AT_ONCE}"));
        assert_eq!(rig.nodes_with_file("chef-paused").len(), 0);
    }
}

#[test]
fn two_changes_share_a_pause_and_the_last_restore_ends_it() {
    let rig = Rig::with(1, &format!("{PAIR} server c {{d}}\n"));
    rig.ok(&format!("maint a --change A --pause-config {AT_ONCE}"));
    rig.ok(&format!("maint c --change B --pause-config {AT_ONCE}"));
    for (id, paused) in [("A", 1), ("B", 0)] {
        rig.ok(&format!("restore {id} {AT_ONCE}"));
        assert_eq!(rig.nodes_with_file("chef-paused").len(), paused);
    }
}

#[test]
fn going_back_out_pauses_config_again_and_names_a_step_that_stays_undone() {
    let rig = Rig::with(2, &format!("{PAIR} server c {{d}}\n"));
    rig.ok(&format!("maint a --change C --pause-config {AT_ONCE}"));
    rig.ok(&format!("maint c --change C {AT_ONCE}"));
    rig.run(&format!("restore C --gate 'test $HAFLEET_WAVE != 4' --gate-timeout 0 {AT_ONCE}")).exits(4);
    assert_eq!(rig.nodes_with_file("chef-paused").len(), 1);
    rig.ok(&format!("maint a --change C {AT_ONCE}")).says("step 2 was undone");
    assert_eq!((rig.nodes_with_file("chef-paused").len(), rig.bits("web/a")), (2, vec![1, 1]));
    rig.ok("verify C").says("step 2 was undone by a restore and is NOT held");
}

#[test]
fn a_row_that_is_left_to_somebody_else_gets_its_agent_back() {
    let port = CheckAgent::start("up").port;
    let rig = Rig::with(1, &format!("{PAIR} server managed {{d}} check agent-check agent-port {port}\n"));
    rig.ok(&format!("drain managed --change C --allow agent-managed {AT_ONCE}"));
    rig.nodes[0].ask("set server web/managed state maint").unwrap();
    rig.run(&format!("restore C {AT_ONCE}")).exits(4).says("somebody else");
    assert!(agent_is_on(&rig.nodes[0], "web/managed") && rig.bits("web/managed") == [1]);
}

#[test]
fn two_restores_at_once_end_the_pause_that_they_share() {
    let rig = Rig::with(3, &format!("{PAIR} server c {{d}} check\n"));
    for _ in 0..5 {
        for (row, id) in [("a", "A"), ("b", "B")] {
            rig.ok(&format!("drain {row} --change {id} --pause-config {AT_ONCE}"));
        }
        let restores = ["A", "B"].map(|id| rig.spawn(&format!("restore {id} --parallel-zones {AT_ONCE}")));
        restores.into_iter().for_each(|restore| drop(restore.finish().exits(0)));
        assert_eq!(rig.nodes_with_file("chef-paused").len(), 0);
    }
}

#[test]
fn a_main_server_that_does_not_resolve_keeps_its_canary_held() {
    let rig = Rig::with(
        1,
        "backend web\n server main {b} weight 100 check\n server cny {canary} weight 1 check\n server spare {c} backup\n",
    );
    rig.ok(&format!("maint main cny --change C {AT_ONCE}"));
    let address = format!("127.0.0.1:{}", rig.origins.port(Origin::B));
    reconfigure(&rig.nodes[0], &address, "main.invalid:80 init-addr none");
    let ran = rig.run(&format!("restore C --check-timeout 1s {AT_ONCE}"));
    assert!(ran.code != Some(0) && rig.bits("web/cny") != [0], "{}", ran.all);
}

#[test]
fn a_dead_server_that_starts_fully_up_is_not_believed() {
    // Before 3.1, `fall 1` is the way to a server that looks fully up without a check.
    let trusting = if haproxy_version() >= (3, 1) { "init-state fully-up" } else { "fall 1" };
    let rig = Rig::with(
        1,
        &format!("backend web\n server a {{b}} check inter 2s {trusting}\n server b {{c}} check\n"),
    );
    until("it has been checked", || rig.nodes[0].ask("show stat").unwrap().matches("L7OK").count() == 2);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.origins.set_dead(Origin::B, true);
    rig.run(&format!("restore C --check-timeout 3s {AT_ONCE}")).exits(4).says("still held");
    assert_eq!(rig.bits("web/a"), [1]);
}

#[test]
fn a_server_with_only_an_agent_returns_when_the_agent_says_up() {
    let agent = CheckAgent::start("up");
    let rig = Rig::with(
        1,
        &format!("{PAIR} server managed {{d}} agent-check agent-port {} agent-inter 300ms\n", agent.port),
    );
    until("its agent has spoken", || rig.nodes[0].ask("show stat").unwrap().contains("via agent : up"));
    rig.ok(&format!("maint managed --change C --allow agent-managed {AT_ONCE}"));
    *agent.says.lock().unwrap() = "down";
    let traffic = rig.traffic(rig.entrances(), 300);
    rig.run(&format!("restore C --check-timeout 2s {AT_ONCE}")).exits(4).says("still held");
    assert_eq!((rig.origins.hits(Origin::D), traffic.stop().1), (0, 0));
    *agent.says.lock().unwrap() = "up";
    rig.ok("resume C --check-timeout 20s --yes");
    assert!(rig.bits("web/managed") == [0] && agent_is_on(&rig.nodes[0], "web/managed"));
}
