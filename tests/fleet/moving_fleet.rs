//! The fleet, the inventory and other people move while a run lasts.

use std::{os::unix::fs::symlink, time::Duration};

use crate::support::{terminal::Terminal, *};

#[test]
fn a_paced_ready_does_not_lift_a_hold_that_was_placed_after_it_began() {
    let rig = Rig::with(2, PAIR);
    rig.nodes.iter().for_each(|node| drop(node.ask("set server web/a state maint").unwrap()));
    let ready = rig.spawn(&format!("ready a --change A {UNTIL_GO}"));
    ready.wait_for("haproxy-main-01: done");
    rig.ok(&format!("maint a --change B --node haproxy-main-02 {AT_ONCE}"));
    rig.go();
    ready.finish().exits(4).says("the open change B");
    assert_eq!(rig.bits("web/a"), [0, 1]);
}

#[test]
fn a_node_that_joins_the_inventory_is_held_by_a_resume_and_by_a_run_in_progress() {
    let rig = Rig::with(3, PAIR);
    let whole = rig.unlist_last_node();
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.edit_inventory(|_| whole.clone());
    rig.run("verify C").exits(4);
    rig.ok("resume C --yes");
    assert_eq!(rig.bits("web/a"), [1, 1, 1]);
    rig.ok(&format!("restore C {AT_ONCE}"));

    rig.unlist_last_node();
    let maint = rig.spawn(&format!("maint a --change D {UNTIL_GO}"));
    maint.wait_for("haproxy-main-01: done");
    rig.edit_inventory(|_| whole);
    rig.go();
    maint.finish().exits(0).says("wave 3 of 3");
    assert_eq!(rig.bits("web/a"), [1, 1, 1]);
}

#[test]
fn a_row_that_a_watcher_adopts_while_a_restore_waits_at_its_prompt_is_restored_too() {
    let rig = Rig::with(2, PAIR);
    let add = |node: &LabNode| reconfigure(node, " server b ", " server x 127.0.0.1:1\n server b ");
    add(&rig.nodes[0]);
    rig.ok(&format!("maint x --change C {AT_ONCE}"));
    let watcher = rig.watcher("C", "");
    let mut restore = Terminal::open(&rig, "restore C --interval 0 --plain");
    restore.shows("to go ahead");
    add(&rig.nodes[1]);
    watcher.wait_for("holding new rows");
    until("it is held", || rig.bits("web/x") == [1, 1]);
    restore.press("1\n").exits(0);
    assert_eq!(rig.bits("web/x"), [0, 0]);
}

#[test]
fn a_watcher_follows_a_node_to_its_new_address() {
    let rig = Rig::with(1, PAIR);
    let point_at = |old: &str, new: &str| {
        symlink("admin.sock", rig.nodes[0].folder.join(new)).unwrap();
        rig.edit_inventory(|text| text.replace(old, new));
    };
    point_at("admin.sock", "first.sock");
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let watcher = rig.watcher("C", "");
    std::fs::remove_file(rig.nodes[0].folder.join("first.sock")).unwrap();
    point_at("first.sock", "second.sock");
    rig.nodes[0].reload().unwrap();
    watcher.wait_for("REPAIRED");
    assert_eq!(rig.bits("web/a"), [1]);
}

#[test]
fn a_colleagues_maint_just_before_our_write_is_neither_lowered_nor_restored() {
    let rig = Rig::with(9, PAIR);
    let second = rig.zone("b").last().unwrap();
    let drain = rig.spawn(&format!("drain a -z b --change C --rate 1 {AT_ONCE}"));
    drain.wait_for(": done");
    rig.zone("b")
        .filter(|node| node.states().unwrap()["web/a"] == 0)
        .chain([second])
        .for_each(|node| drop(node.ask("set server web/a state maint")));
    drain.finish().exits(0);
    assert_eq!(second.states().unwrap()["web/a"], 1);
    rig.run(&format!("restore C {AT_ONCE}"));
    assert_eq!(second.states().unwrap()["web/a"], 1);
}

#[test]
fn a_cut_of_the_bastions_link_in_a_pinned_wave_is_outlasted() {
    let delay = Duration::from_millis(80);
    let rig =
        Rig::new(Shape { ssh: true, pins: true, delay, backends: Some(PAIR.into()), ..Shape::default() });
    for after in ["\"event\":\"wave\"", "\"event\":\"intent\""] {
        for (line, bits) in [("maint a --change C", 1), ("restore C", 0)] {
            let run = rig.spawn(&format!("{line} --parallel-zones --json {AT_ONCE}"));
            run.wait_for(after);
            rig.relay.as_ref().unwrap().cut();
            run.finish().exits(0);
            assert_eq!((rig.bits("web/a"), rig.has_no_pins()), (vec![bits; 3], bits == 0));
        }
    }
}

#[test]
fn a_server_that_is_added_in_maint_has_the_baseline_that_its_owner_then_gives_it() {
    let rig = Rig::with(1, PAIR);
    rig.ok(&format!("drain 'a*' --change C {AT_ONCE}"));
    let watcher = rig.watcher("C", "");
    // The row whose repair is awaited shows that the watcher has read the node since.
    rig.nodes[0]
        .ask("experimental-mode on; add server web/a2 127.0.0.1:1; set server web/a state ready")
        .unwrap();
    watcher.wait_for("REPAIRED");
    rig.nodes[0].ask("enable server web/a2").unwrap();
    until("it is held", || rig.bits("web/a2") == [8]);
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!(rig.bits("web/a2"), [0]);
}

#[test]
fn a_held_machine_that_serves_from_another_slot_is_named() {
    let rig = Rig::new(Shape { nodes: 1, pins: true, backends: Some(PAIR.into()), ..Shape::default() });
    reconfigure(&rig.nodes[0], "a 127.0.0.1", "a 127.0.0.7");
    let ports = [Origin::B, Origin::C].map(|origin| rig.origins.port(origin));
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    reconfigure(&rig.nodes[0], "a 127.0.0.7", "a 127.0.0.8");
    rig.ok("verify C");
    reconfigure(&rig.nodes[0], &format!("b 127.0.0.1:{}", ports[1]), &format!("b 127.0.0.7:{}", ports[0]));
    rig.run("verify C").exits(4).says("now serves as web/b");
    rig.spawn("watch C").wait_for("ALARM the machine of web/a");
}

#[test]
fn a_pin_or_a_hook_that_is_cut_off_is_waited_out_and_done_again() {
    let bin = tempfile::tempdir().unwrap();
    let (at, path) = (bin.path().display(), std::env::var("PATH").unwrap());
    let stall = format!("touch {at}/running; until [ -e {at}/go ]; do sleep 0.05; done");
    std::fs::write(bin.path().join("cp"), format!("#!/bin/sh\n{stall}\nexec /bin/cp \"$@\"\n")).unwrap();
    sh(bin.path(), "chmod +x cp");
    let sshd = format!("SetEnv PATH={at}:{path}");
    let rig = Rig::new(Shape {
        nodes: 1,
        ssh: true,
        pins: true,
        sshd,
        backends: Some(PAIR.into()),
        ..Shape::default()
    });
    rig.edit_inventory(|text| text.replace("pause_config = '", &format!("pause_config = '{stall}; ")));
    for (line, bits) in [("maint a --change C --pause-config", 1), ("restore C", 0)] {
        sh(bin.path(), "rm -f go running");
        let run = rig.spawn(&format!("{line} {AT_ONCE}"));
        until("a command is running", || bin.path().join("running").exists());
        rig.relay.as_ref().unwrap().cut();
        until("the cut is noticed", || {
            ["earlier write", "FAILED"].iter().any(|text| run.output().contains(text))
        });
        sh(bin.path(), "touch go");
        run.finish().exits(0);
        assert_eq!(
            (rig.bits("web/a"), rig.has_no_pins(), rig.nodes_with_file("chef-paused").len()),
            (vec![bits], bits == 0, bits.into())
        );
    }
}

#[test]
fn a_later_step_reaches_a_node_of_its_change_that_is_no_longer_listed() {
    let rig = Rig::with(3, &format!("{PAIR} server c {{d}}\n"));
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.unlist_last_node();
    rig.ok(&format!("maint b --change C {AT_ONCE}")).says("3 nodes verified");
    assert_eq!(rig.bits("web/b"), [1, 1, 1]);
}

#[test]
fn a_restore_of_a_zone_goes_by_the_zones_that_the_nodes_have_now() {
    let rig = Rig::with(3, PAIR);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.edit_inventory(|text| text.replace("us-east1-c", "us-east1-b"));
    rig.ok(&format!("restore C -z b {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), [0, 0, 1]);
}

#[test]
fn an_adhoc_ready_reaches_a_held_node_that_is_no_longer_listed() {
    let rig = Rig::with(2, PAIR);
    rig.ok(&format!("maint a {AT_ONCE}"));
    rig.unlist_last_node();
    rig.ok(&format!("ready a {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), [0, 0]);
}

#[test]
fn a_released_node_is_short_of_holding_until_the_same_step_is_taken_again() {
    let rig = Rig::with(2, &format!("{PAIR} server c {{d}}\n"));
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.ok(&format!("release C --node {} --yes", rig.nodes[1].name));
    rig.nodes[1].reload().unwrap();
    rig.ok(&format!("maint b --change C {AT_ONCE}"));
    rig.run("verify C --holding").exits(4).says("has been released");
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.ok("verify C --holding");
}

#[test]
fn a_new_node_in_a_zone_that_has_been_restored_is_not_held() {
    let rig = Rig::with(3, PAIR);
    rig.edit_inventory(|text| text.replace("us-east1-d", "us-east1-b"));
    let whole = rig.unlist_last_node();
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.ok(&format!("restore C -z b {AT_ONCE}"));
    rig.edit_inventory(|_| whole);
    rig.ok("resume C --yes");
    assert_eq!(rig.bits("web/a"), [0, 1, 0]);
    rig.ok(&format!("reapply C {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), [1, 1, 1]);
}
