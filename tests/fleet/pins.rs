//! Holds that HAProxy loads itself.

use std::{fs, os::unix::fs::PermissionsExt};

use crate::support::*;

fn pinned(backends: &str, global: &str) -> Rig {
    Rig::new(Shape {
        nodes: 1,
        ssh: true,
        pins: true,
        backends: Some(backends.into()),
        global: global.into(),
        ..Shape::default()
    })
}

#[test]
fn a_hundred_reloads_and_a_restart_leak_nothing_with_hafleet_not_running() {
    let rig = pinned(PAIR, "");
    let node = &rig.nodes[0];
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let traffic = rig.traffic(rig.entrances(), 1000);
    for _ in 0..100 {
        node.reload().unwrap();
    }
    node.stop().and_then(|()| node.start()).unwrap();
    node.edit_config(|config| {
        config.replacen("server a 127.0.0.1", "server a 127.0.0.2", 1).replacen(
            " check\n server b",
            " weight 7\n server b",
            1,
        )
    })
    .unwrap();
    node.reload().unwrap();
    let served = traffic.served();
    until("requests go on", || traffic.served() > served + 100);
    assert_eq!(rig.origins.hits(Origin::B), 0);
    drop(traffic);
    assert!(node.ask("show servers state web").unwrap().contains(" a 127.0.0.2 0 1 7 7 "));
    rig.ok("verify C");
    rig.ok(&format!("restore C {AT_ONCE}"));
    node.reload().unwrap();
    assert_eq!((rig.bits("web/a"), fs::read_to_string(node.state_file()).unwrap()), (vec![0], "1\n".into()));
}

#[test]
fn other_lines_and_the_mode_are_kept_and_two_changes_share_the_file() {
    let rig = pinned(&format!("{PAIR} server c {{d}}\n server d {{d}}\n"), "");
    let (node, port) = (&rig.nodes[0], rig.origins.port(Origin::D));
    let theirs = format!(
        "1\n# ours\n0 web 0 d - 2 1 1 1 0 1 0 0 0 0 0 0 - {port} -\n0 web 0 c - 2 0 1 1 0 1 0 0 0 0 0 0 - {port} -\n"
    );
    fs::write(node.state_file(), &theirs).unwrap();
    fs::set_permissions(node.state_file(), fs::Permissions::from_mode(0o640)).unwrap();
    let both = ["a --change A", "c --change B"].map(|step| rig.spawn(&format!("maint {step} {AT_ONCE}")));
    both.into_iter().for_each(|running| drop(running.finish().exits(0)));
    node.reload().unwrap();
    assert_eq!(Vec::from_iter(node.states().unwrap().into_values()), [1, 0, 1, 1]);
    rig.ok(&format!("restore A {AT_ONCE}"));
    rig.ok("release B --yes");
    assert_eq!(
        (
            fs::read_to_string(node.state_file()).unwrap(),
            fs::metadata(node.state_file()).unwrap().permissions().mode() & 0o777
        ),
        (theirs, 0o640)
    );
}

#[test]
fn pins_never_stop_haproxy_from_starting_under_zero_warning() {
    let rig = pinned(&format!("{PAIR}backend canary_web\n server lone {{d}} check\n"), "zero-warning");
    let node = &rig.nodes[0];
    rig.ok(&format!("drain a --change C {AT_ONCE}"));
    rig.ok(&format!("maint lone --change C {AT_ONCE}"));
    node.stop().and_then(|()| node.start()).unwrap();
    assert!(rig.bits("web/a") != [0] && rig.bits("canary_web/lone") == [1]);
    let _watcher = rig.watcher("C", "");
    until("the drain is a drain again", || rig.bits("web/a") == [8]);
    node.reload().unwrap();
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert!(node.states().unwrap().values().all(|bits| *bits == 0));
}

#[test]
fn a_pin_that_does_not_work_names_the_missing_lines_and_repairs_go_on() {
    let rig = pinned(PAIR, "");
    rig.ok("doctor").says("pins can work");
    rig.nodes[0].edit_config(|config| config.replace("load-server-state-from-file global", "")).unwrap();
    rig.ok("doctor").says("pins would not work");
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let watcher = rig.watcher("C", "");
    rig.nodes[0].reload().unwrap();
    watcher
        .wait_for("REPAIRED")
        .wait_for("server-state-file /")
        .wait_for("load-server-state-from-file global");
    assert_eq!(rig.bits("web/a"), [1]);
}

#[test]
fn a_state_file_that_haproxy_would_ignore_refuses_the_run_and_a_missing_one_is_made() {
    let rig = pinned(PAIR, "");
    fs::write(rig.nodes[0].state_file(), "1\nhalf a line\n").unwrap();
    rig.run(&format!("maint a {AT_ONCE}")).exits(3).says("line 2 is malformed");
    fs::remove_file(rig.nodes[0].state_file()).unwrap();
    rig.ok(&format!("maint a {AT_ONCE}"));
    rig.nodes[0].reload().unwrap();
    assert_eq!(rig.bits("web/a"), [1]);
    rig.ok(&format!("ready a {AT_ONCE}"));
    rig.nodes[0].reload().unwrap();
    assert_eq!(rig.bits("web/a"), [0]);
}

#[test]
fn a_row_whose_pin_cannot_be_removed_is_not_released() {
    let rig = pinned(PAIR, "");
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    sh(&rig.nodes[0].folder, "mkdir server-state.hafleet");
    rig.run(&format!("restore C {AT_ONCE}")).exits(4).says("cannot update the file");
    assert_ne!(rig.bits("web/a"), [0]);
    sh(&rig.nodes[0].folder, "rm -r server-state.hafleet");
    rig.ok("resume C --yes");
    assert_eq!(rig.bits("web/a"), [0]);
}

#[test]
fn a_row_that_a_restore_leaves_loses_its_pin() {
    let rig = pinned(PAIR, "");
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.nodes[0].ask("set server web/a state ready").unwrap();
    rig.ok(&format!("restore C {AT_ONCE}")).says("somebody else");
    rig.nodes[0].reload().unwrap();
    assert_eq!(rig.bits("web/a"), [0]);
}

#[test]
fn pins_are_removed_from_a_file_that_the_inventory_no_longer_names() {
    let rig = pinned(PAIR, "");
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.without_keys(&["state_file"]);
    rig.ok(&format!("restore C {AT_ONCE}"));
    rig.nodes[0].reload().unwrap();
    assert!(rig.has_no_pins() && rig.bits("web/a") == [0]);
}

#[test]
fn a_pin_keeps_the_address_that_the_site_has_saved() {
    for (init, server) in [("last,127.0.0.9", "server-template s 1"), ("last,127.0.0.9", "server s1")] {
        let rig = pinned(&format!("{PAIR} {server} slot.invalid:80 init-addr {init}\n"), "");
        let (node, port) = (&rig.nodes[0], rig.origins.port(Origin::D));
        node.ask(&format!("set server web/s1 addr 127.0.0.1 port {port}")).unwrap();
        fs::write(node.state_file(), node.ask("show servers state").unwrap()).unwrap();
        rig.ok(&format!("maint s1 --change C {AT_ONCE}"));
        // With no other way to an address, a pin that had none would keep HAProxy from loading.
        reconfigure(node, init, if server == "server s1" { "last" } else { init });
        assert_eq!(rig.bits("web/s1"), [1]);
        rig.ok(&format!("restore C {AT_ONCE}"));
        assert_eq!(
            (state_column(node, "web/s1", "srv_addr"), rig.bits("web/s1")),
            ("127.0.0.1".into(), vec![0])
        );
    }
}

#[test]
fn drain_pins_on_a_server_and_its_tracker_load_under_zero_warning() {
    let rig =
        pinned(&format!("{PAIR}backend api\n server a {{b}} track web/a\n server b {{c}}\n"), "zero-warning");
    let baseline = rig.states();
    rig.ok(&format!("drain a --change C {AT_ONCE}"));
    rig.nodes[0].reload().unwrap();
    assert!(rig.bits("web/a") != [0] && rig.bits("api/a") != [0]);
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!(rig.states(), baseline);
}
