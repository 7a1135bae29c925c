//! A job is planned before its first write, keeps its change to its end, and undoes only its own work.

use crate::support::{servers::Etcd, *};

#[test]
fn the_guards_speak_for_the_last_batch_before_the_first_write() {
    let rig = Rig::with(1, &format!("{FOUR}backend admin\n server d 127.0.1.4:81\n"));
    for flag in ["--dry-run", "--yes"] {
        rig.run(&format!("roll 'web/*' --run 'echo ran >> log' {flag}"))
            .exits(3)
            .says("admin would have no usable server");
    }
    assert!(rig.logged().is_empty());

    let rig = Rig::with(3, FOUR);
    rig.nodes[2].stop().unwrap();
    rig.run("roll-nodes --allow min-nodes --run 'echo ran >> log' --yes").exits(3).says("haproxy-main-03");
    assert!(rig.logged().is_empty());
}

#[test]
fn a_roll_keeps_its_change_between_batches_and_ends_in_one_verdict() {
    let rig = Rig::with(1, FOUR);
    let roll = rig.spawn("roll a b --interval 1h --change R --run true --yes");
    roll.wait_for("next batch in 1h");
    rig.run("resume R --yes").exits(5);
    roll.stop("INT").exits(130);
    rig.nodes[0].ask("set server web/a state drain").unwrap();
    let resumed = rig.run("resume R --json --yes").exits(4).says("web/a is DRAIN, not READY");
    assert_eq!((resumed.events("batch_done").len(), resumed.events("ended").len()), (1, 1));
}

#[test]
fn a_node_that_joins_and_a_reload_after_an_interruption_are_held_while_the_command_runs() {
    let rig = Rig::with(2, FOUR);
    let whole = rig.unlist_last_node();
    let roll = rig.roll_until("a", "a b --change R");
    rig.edit_inventory(|_| whole);
    until("the new node holds it", || rig.bits("web/a") == [1, 1]);
    roll.signal("INT");
    rig.nodes[0].reload().unwrap();
    roll.wait_for("REPAIRED");
    rig.go();
    roll.finish().exits(130);
    assert_eq!((rig.logged().len(), rig.bits("web/a")), (1, vec![1, 1]));
}

#[test]
fn a_machine_does_not_return_while_its_command_outlives_the_roll() {
    let rig = Rig::with(1, FOUR);
    rig.roll_until("a", "a b --change R").signal("KILL");
    for line in ["restore R --yes", "resume R --unknown-run done --yes"] {
        until("the roll has died", || rig.run(line).code != Some(5));
        rig.run(line).exits(3).says("still running for a");
    }
    assert_eq!(rig.bits("web/a"), [1]);
    rig.go();
    until("the command has ended", || rig.run("restore R --yes").code == Some(0));
    assert_eq!(rig.bits("web/a"), [0]);
}

#[test]
fn a_node_does_not_return_while_its_command_outlives_the_roll() {
    let rig = Rig::with(2, FOUR);
    let run = "echo ran >> log; until [ -e go ]; do sleep 0.02; done";
    let roll = rig.spawn(&format!("roll-nodes -z b --change R --allow min-nodes --run '{run}' --yes"));
    until("the command is running", || !rig.logged().is_empty());
    roll.stop("KILL");
    let restore = rig.spawn("restore R --yes");
    restore.wait_for("waiting until an earlier write");
    rig.nodes[0].stop().unwrap();
    assert_eq!(rig.nodes_with_file("out-of-rotation").len(), 1);
    rig.go();
    restore.finish().exits(0);
    assert!(rig.nodes[0].states().is_ok() && rig.nodes_with_file("out-of-rotation").is_empty());
}

#[test]
fn a_resumed_roll_takes_its_node_out_again_and_passes_over_one_that_was_released() {
    let rig = Rig::with(3, FOUR);
    let run = "test -e $HAFLEET_NODE/out-of-rotation && echo $HAFLEET_NODE >> log; test -e go";
    rig.run(&format!("roll-nodes --change R --interval 0 --allow min-nodes --run '{run}' --yes")).exits(4);
    sh(&rig.folder, "rm */out-of-rotation");
    rig.run("resume R --yes").exits(4);
    rig.ok("release R --node haproxy-main-01 --yes");
    rig.go();
    rig.ok("resume R --yes");
    assert_eq!(rig.logged(), [1, 1, 2, 3].map(|at| format!("haproxy-main-0{at}")));
}

#[test]
fn a_roll_that_loses_its_change_says_so_while_its_command_runs() {
    let rig = Rig::with(1, FOUR);
    let etcd = Etcd::start(&rig, 1, &[]);
    let roll = rig.roll_until("a", "a b --change R");
    drop(etcd);
    roll.wait_for("the holds of R are NOT being repaired");
    rig.go();
    roll.finish().exits(4);
    assert_eq!(rig.logged(), ["a"]);
}

#[test]
fn a_roll_goes_on_without_a_pool_that_freezes() {
    let rig = Rig::new(Shape { nodes: 1, ssh: true, backends: Some(FOUR.into()), ..Shape::default() });
    let pool = rig.spawn("pool --for 5m");
    pool.wait_for("keeps");
    let roll = rig.roll_until("a", "a b --timeout 2s");
    pool.signal("STOP");
    rig.go();
    roll.finish().exits(0).says("without the pool");
}

#[test]
fn turning_back_undoes_only_what_this_run_did_and_reapply_does_the_rest() {
    let rig = Rig::with(3, FOUR);
    let back = "--gate false --gate-timeout 0 --on-gate-failure back";
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.ok(&format!("restore C -z b {AT_ONCE}"));
    for part in ["-z c", ""] {
        rig.run(&format!("restore C {part} {back} {AT_ONCE}")).exits(4).says("turning back");
        assert_eq!(rig.bits("web/a"), [0, 1, 1], "{part}");
    }
    rig.ok(&format!("reapply C {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), [1, 1, 1]);
}

#[test]
fn a_rollout_turns_back_towards_the_baseline_whatever_has_happened_since() {
    let rig = Rig::with(2, FOUR);
    let out = rig
        .spawn(&format!("maint a --change C --gate 'test ! -e go' --on-gate-failure back --watch {AT_ONCE}"));
    out.wait_for("done:");
    let restore = rig.spawn("restore C --wave 1 --interval 1h --yes");
    restore.wait_for("next wave in");
    restore.stop("INT");
    rig.go();
    out.finish().exits(4).says("turning back");
    assert_eq!(rig.bits("web/a"), [0, 0]);
}

#[test]
fn a_roll_stops_if_somebody_has_returned_its_machine_under_the_command() {
    for is_repaired in [false, true] {
        let rig = Rig::with(1, FOUR);
        let roll = rig.roll_until("a", "a b");
        rig.nodes[0].ask("set server web/a state ready").unwrap();
        is_repaired.then(|| roll.wait_for("REPAIRED"));
        rig.go();
        roll.finish().exits(4).says("NOT held while the command ran: web/a");
        assert_eq!(rig.logged(), ["a"]);
    }
}

#[test]
fn a_roll_of_nodes_keeps_what_is_set_by_hand_before_and_after_a_reload_under_its_command() {
    let rig = Rig::with(2, FOUR);
    let node = &rig.nodes[0];
    node.ask("set server web/a weight 30; set server web/b weight 30").unwrap();
    let roll = rig.spawn("roll-nodes -z b --allow min-nodes --run 'echo out >> log; until [ -e go ]; do sleep 0.02; done' --yes");
    until("the command is running", || !rig.logged().is_empty());
    node.reload()
        .and_then(|()| node.ask("set server web/b weight 60; set server web/c state maint"))
        .unwrap();
    roll.wait_for_many("ready for its command", 2);
    node.stop().unwrap();
    rig.go();
    roll.finish().exits(0);
    assert_eq!((rig.weights("web/a")[0], rig.weights("web/b")[0], rig.bits("web/c")[0]), (30, 60, 1));
}
