//! Nodes as a distribution installs them. `tests/neighbours` has the same under a real systemd.

use std::fs;

use crate::support::{servers::http, *};

fn set_hook(rig: &Rig, hook: &str, script: &str) {
    rig.edit_inventory(|text| {
        let others = text.lines().filter(|line| !line.starts_with(&format!("{hook} =")));
        others.collect::<Vec<_>>().join("\n").replace("[hooks]", &format!("[hooks]\n{hook} = {script:?}"))
    });
}

#[test]
fn a_shutdown_that_could_not_be_restored_is_refused_and_perl_is_enough_to_restore_one() {
    let rig = Rig::with_only("sh cat ps rm sleep touch", Shape::default());
    let shutdown = format!("shutdown -z b --change S {AT_ONCE}");
    rig.run(&shutdown).exits(3).says("could not tell that HAProxy is stopped").says("no-way-back");
    sh(&rig.folder, "ln -s $(which perl) bin");

    let inventory = fs::read_to_string(rig.inventory()).unwrap();
    for hook in ["start", "join_rotation", "resume_config"] {
        set_hook(&rig, hook, "$HAFLEET_SUDO no-such-program now");
        rig.run(&shutdown).exits(3).says(&format!("the hook {hook} needs `no-such-program`"));
        rig.edit_inventory(|_| inventory.clone());
    }
    assert!(rig.nodes[0].states().is_ok() && rig.nodes_with_file("chef-paused").is_empty());

    rig.ok(&shutdown);
    assert!(rig.nodes[0].states().is_err());
    rig.ok("verify S");
    rig.ok(&format!("restore S {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), [0; 3]);
}

#[test]
fn a_node_is_rebooted_only_if_it_cannot_start_without_its_holds() {
    let rig = Rig::with(3, PAIR);
    let node = &rig.nodes[0];
    // Stands in for the kernel, whose boot id cannot be changed here.
    sh(&rig.folder, "mkdir bin; echo one > boot");
    rig.script(
        "bin/cat",
        "case $1 in */boot_id) exec /bin/cat ${0%/bin/cat}/boot;; esac; exec /bin/cat \"$@\"",
    );
    let path = format!("{}/bin:{}", rig.folder.display(), std::env::var("PATH").unwrap());
    let spawn = |line: &str| Running::start(rig.command(line).env("PATH", &path));
    let roll = || spawn("roll-nodes -z b --reboot --run 'echo ran >> log' --yes");
    node.ask("set server web/a state drain").unwrap();
    roll().finish().exits(3).says("web/a would take traffic").says("reboot-leak");
    node.ask("set server web/a state ready").unwrap();
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    roll().finish().exits(3).says("reboot-leak");
    assert!(rig.logged().is_empty());

    set_hook(&rig, "disable_at_boot", "touch $HAFLEET_NODE/stays-stopped");
    set_hook(&rig, "enable_at_boot", "rm -f $HAFLEET_NODE/stays-stopped");
    let roll = roll();
    until("the command has run", || !rig.logged().is_empty());
    assert_eq!(rig.nodes_with_file("stays-stopped").len(), 1);
    node.stop().unwrap();
    sh(&node.folder, "rm out-of-rotation; echo two > ../boot");
    roll.finish().exits(0);
    assert!(rig.nodes_with_file("stays-stopped").is_empty());
    assert_eq!(rig.bits("web/a"), [1; 3]);

    // A reboot that is late would find the node back in the rotation, with nothing to keep HAProxy stopped.
    spawn("roll-nodes -z b --reboot --run true --run-timeout 1s --change R --yes").finish().exits(4);
    spawn("restore R --yes").finish().exits(3).says("reboot may still come");
    assert_eq!(rig.nodes_with_file("stays-stopped").len(), 1);
    spawn("restore R --yes --unknown-run done").finish().exits(0);
    assert!(rig.nodes_with_file("stays-stopped").is_empty());
}

#[test]
fn the_pins_of_another_state_folder_are_named_before_a_write() {
    let rig = Rig::pinned(1, PAIR);
    rig.ok(&format!("maint a --change D {AT_ONCE}")).never_says("another state folder");
    rig.ok(&format!("maint a --change E --state-dir other {AT_ONCE}")).says("pins of D");
    rig.ok("restore D --dry-run").says("pins of E").says("another state folder");
}

#[test]
fn a_hook_that_cannot_tell_whether_config_management_is_paused_fails_its_node() {
    let rig = Rig::with(1, PAIR);
    let example: toml::Table = include_str!("../../inventory/example-77.toml").parse().unwrap();
    let shipped =
        example["hooks"]["config_is_paused"].as_str().unwrap().replace("chef-client-is-enabled", "./enabled");
    let maint = format!("maint a --change C --pause-config {AT_ONCE}");
    let works = format!("test ! -e {:?}", rig.nodes[0].folder.join("chef-paused"));
    for hook in [&shipped, "! ./enabled"] {
        set_hook(&rig, "config_is_paused", hook);
        for (script, exit, pauses) in [
            (&works[..], 0, 1),
            ("exit 1", 0, 0),
            ("exit 3", 4, 0),
            ("no-such-program", 4, 0),
            ("echo 'sudo: a password is required' >&2; exit 1", 4, 0),
        ] {
            rig.script("enabled", script);
            rig.run(&maint).exits(exit);
            assert_eq!(rig.nodes_with_file("chef-paused").len(), pauses, "{hook}: {script}");
            rig.ok(&format!("restore C {AT_ONCE}"));
        }
    }
    set_hook(&rig, "config_is_paused", "cd / && ! no-such-program");
    rig.run(&maint).exits(4).says("not found");
}

#[test]
fn a_pause_and_a_resume_are_read_back() {
    let rig = Rig::with(1, PAIR);
    let sound = std::fs::read_to_string(rig.inventory()).unwrap();
    set_hook(&rig, "pause_config", "true");
    rig.run(&format!("maint a --change C --pause-config {AT_ONCE}")).exits(4).says("is not paused");
    assert_eq!(rig.bits("web/a"), [0]);
    rig.edit_inventory(|_| sound.clone());
    rig.ok("resume C --yes");

    set_hook(&rig, "resume_config", "true");
    rig.run(&format!("restore C {AT_ONCE}")).exits(4).says("is still paused");
    rig.edit_inventory(|_| sound);
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!(rig.nodes_with_file("chef-paused").len(), 0);
}

#[test]
fn a_pause_outwaits_the_resume_of_a_killed_restore() {
    let rig = Rig::with(1, FOUR);
    rig.ok(&format!("maint a --change F --pause-config {AT_ONCE}"));
    let stall = "touch began; until test -e go; do sleep 0.05; done";
    rig.edit_inventory(|text| text.replace("resume_config = '", &format!("resume_config = '{stall}; ")));
    let restore = rig.spawn(&format!("restore F {AT_ONCE}"));
    until("the hook runs", || rig.folder.join("began").exists());
    restore.stop("KILL");
    let maint = rig.spawn(&format!("maint b --change G --pause-config -vv {AT_ONCE}"));
    maint.wait_for("wave 1 of 1").wait_for("ps -A");
    rig.go();
    maint.finish().exits(0);
    assert_eq!(rig.nodes_with_file("chef-paused").len(), 1);

    sh(&rig.nodes[0].folder, "rm chef-paused");
    rig.ok(&format!("restore F {AT_ONCE}"));
    assert_eq!(rig.nodes_with_file("chef-paused").len(), 1);
    rig.ok(&format!("restore G {AT_ONCE}"));
    assert_eq!(rig.nodes_with_file("chef-paused").len(), 0);
}

#[test]
fn pins_are_written_with_busyboxs_programs() {
    let rig = Rig::with_only("cksum", Shape { nodes: 1, pins: true, ..Shape::default() });
    sh(
        &rig.folder,
        "for p in $(busybox --list); do [ -e bin/$p ] || ln -s $(which busybox) bin/$p; done; rm -f bin/flock",
    );
    // Debian leaves this one out of its BusyBox.
    let flock = sh(&rig.folder, "which flock");
    rig.script(
        "bin/flock",
        &format!(
            "case $1 in -w*) echo 'flock: unrecognized option: w' >&2; exit 1;; esac; exec {} \"$@\"",
            flock.trim()
        ),
    );
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.nodes[0].reload().unwrap();
    assert_eq!(rig.bits("web/a"), [1]);
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert!(rig.has_no_pins());
}

#[test]
fn a_watcher_takes_the_first_free_port_of_a_range() {
    let rig = Rig::with(1, PAIR);
    let mut ports = std::iter::repeat_with(|| rig.ports.take().unwrap());
    let mut last = ports.next().unwrap();
    let second = ports.find(|port| std::mem::replace(&mut last, *port) + 1 == *port).unwrap();
    let start = || rig.spawn(&format!("watch --forever --metrics 127.0.0.1:{}-{second}", second - 1));
    let _watchers = [second - 1, second].map(|port| {
        let watcher = start();
        watcher.wait_for(&format!("127.0.0.1:{port}/metrics"));
        until("it serves metrics", || http(port, "/metrics", None).contains("hafleet_store_up"));
        watcher
    });
    start().finish().exits(2).says("cannot serve metrics");
}
