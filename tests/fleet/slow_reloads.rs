//! Reloads that have read the pins, and bring up their worker only after the change has moved on.

use std::{fs, io::Write};

use crate::support::*;

/// HAProxy reads a backend's own state file after the global one, and waits if that is a pipe.
struct SlowReload<'a> {
    node: &'a LabNode,
    pipe: fs::File,
    before: u32,
}

impl<'a> SlowReload<'a> {
    fn begin(rig: &'a Rig) -> Self {
        let (node, path) = (&rig.nodes[0], rig.folder.join("slow"));
        let backend = format!(
            "backend slow\n load-server-state-from-file local\n server-state-file-name {}\n server s 127.0.0.1:1\n",
            path.display()
        );
        sh(&rig.folder, "mkfifo slow");
        let before = node.worker().unwrap();
        node.edit_config(|config| config + &backend).and_then(|()| node.signal("USR2")).unwrap();
        // Opening returns when HAProxy has got as far as the pipe.
        let pipe = fs::OpenOptions::new().write(true).open(&path).unwrap();
        sh(&rig.folder, "rm slow; echo 1 > slow");
        Self { node, pipe, before }
    }

    fn finish(mut self) {
        self.pipe.write_all(b"1\n").unwrap();
        drop(self.pipe);
        until("the new worker is up", || self.node.worker().is_ok_and(|now| now != self.before));
    }
}

#[test]
fn a_restore_outwaits_a_reload_that_began_before_it_and_so_does_its_resumption() {
    let spare = format!("{FOUR} server e 127.0.1.5:80 disabled\n");
    let steps = [
        ("maint a", true),
        ("maint a", false),
        ("weight 10 a", true),
        ("ready e --allow config-disabled", true),
    ];
    for ((step, has_master), is_killed) in steps.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let rig = Rig::pinned(1, &spare);
        let (baseline, weights) = (rig.states(), || rig.weights("web/a"));
        if !has_master {
            rig.without_keys(&["master_socket"]);
        }
        rig.ok(&format!("{step} --change C {AT_ONCE}"));
        let reload = SlowReload::begin(&rig);
        let restore = rig.spawn(&format!("restore C {AT_ONCE}"));
        let is_back = || {
            weights() == [100]
                && ["web/a", "web/e"].iter().all(|row| rig.bits(row)[0] == baseline[&rig.nodes[0].name][*row])
        };
        until("the old worker is back", is_back);
        if is_killed {
            restore.stop("KILL");
            reload.finish();
            rig.ok("resume C --yes");
        } else {
            reload.finish();
            restore.finish().exits(0);
        }
        assert!(is_back(), "{step}, killed: {is_killed}");
    }
}

#[test]
fn a_restore_undoes_a_pin_again_that_an_unseen_reload_brings_back() {
    for step in ["maint a", "weight 10 a", "ready e --allow config-disabled"] {
        let rig = Rig::pinned(1, &format!("{FOUR} server e 127.0.1.5:80 disabled\n"));
        let now = || (rig.bits("web/a"), rig.weights("web/a"), rig.bits("web/e"));
        let (baseline, path) = (now(), std::env::var("PATH").unwrap());
        rig.without_keys(&["master_socket"]);
        sh(&rig.folder, "mkdir bin");
        rig.script("bin/ps", &format!("PATH='{path}' ps \"$@\" | sed 's/ -sf [0-9]*//'"));
        rig.ok(&format!("{step} --change C {AT_ONCE}"));
        let reload = SlowReload::begin(&rig);
        let gate = "--soak 1s --gate 'test -n \"$HAFLEET_WAVE\" || { touch log; test -e go; }'";
        let mut restore = rig.command(&format!("restore C {gate} {AT_ONCE}"));
        let restore = Running::start(restore.env("PATH", format!("{}/bin:{path}", rig.folder.display())));
        until("the old worker is back", || rig.folder.join("log").exists() && now() == baseline);
        reload.finish();
        rig.go();
        restore.finish().exits(0);
        assert_eq!(now(), baseline, "{step}");
    }
}

#[test]
fn one_process_list_that_misses_a_reload_does_not_end_the_wait_for_it() {
    let rig = Rig::pinned(1, PAIR);
    let (path, lists) = (std::env::var("PATH").unwrap(), rig.folder.join("lists"));
    rig.without_keys(&["master_socket"]);
    sh(&rig.folder, "mkdir bin; touch lists");
    // None near the end, where the real ps can miss it too.
    let misses =
        format!("echo >>{lists:?}; case $(wc -l <{lists:?}) in 5|10|15|20) hide='s/ -sf [0-9]*//';; esac");
    rig.script("bin/ps", &format!("{misses}; PATH='{path}' ps \"$@\" | sed \"${{hide-}}\""));
    let reload = SlowReload::begin(&rig);
    let mut maint = rig.command(&format!("maint a --change C {AT_ONCE}"));
    let maint = Running::start(maint.env("PATH", format!("{}/bin:{path}", rig.folder.display())));
    until("several lists have missed it", || fs::read(&lists).unwrap().len() > 25);
    reload.finish();
    maint.finish().exits(0);
    assert_eq!(clients::landings(&rig.nodes[0], ""), clients::only([Origin::C]));
}

#[test]
fn a_ramp_ends_at_the_whole_weight_although_a_reload_brings_a_share_back() {
    let rig = Rig::pinned(1, FOUR);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let gate = "--gate 'test -n \"$HAFLEET_WAVE\" || test -e go'";
    let restore = rig.spawn(&format!("restore C --ramp 10% --ramp-interval 0 {gate} {AT_ONCE}"));
    restore.wait_for("GATE FAILS");
    let reload = SlowReload::begin(&rig);
    rig.go();
    until("the ramp is over", || rig.weights("web/a") == [100]);
    reload.finish();
    restore.finish().exits(0);
    assert_eq!(rig.weights("web/a"), [100]);
}

#[test]
fn a_roll_returns_an_earlier_batch_again() {
    let rig = Rig::pinned(1, FOUR);
    let roll = rig.roll_until("a", "a b --change R");
    let reload = SlowReload::begin(&rig);
    rig.go();
    until("the old worker has it back", || rig.bits("web/a") == [0]);
    reload.finish();
    roll.finish().exits(0);
    assert_eq!([rig.bits("web/a"), rig.bits("web/b")], [[0], [0]]);
}

#[test]
fn verify_outwaits_a_reload_that_will_undo_the_hold() {
    for master in [true, false] {
        let rig = Rig::new(Shape { nodes: 1, master, backends: Some(PAIR.into()), ..Shape::default() });
        rig.ok(&format!("maint a --change C {AT_ONCE}"));
        let reload = SlowReload::begin(&rig);
        let verifies = ["verify C -vv", "verify --no-traffic a -vv"].map(|line| rig.spawn(line));
        verifies.iter().for_each(|verify| _ = verify.wait_for_many("> show stat", 3));
        reload.finish();
        verifies.into_iter().for_each(|verify| drop(verify.finish().exits(4)));
    }
}
