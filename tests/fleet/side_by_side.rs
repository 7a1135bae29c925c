//! Several changes at work on one fleet, and on one row.

use crate::support::{servers::Etcd, *};

#[test]
fn a_row_that_a_roll_shares_returns_when_the_last_change_lets_go() {
    for (step, held) in [("maint", 1), ("drain", 8)] {
        let rig = Rig::pinned(1, FOUR);
        rig.ok(&format!("{step} a --change X {AT_ONCE}"));
        rig.ok("roll a --run true --yes");
        assert_eq!(rig.bits("web/a"), [held]);

        let roll = rig.roll_until("a", "a --change R");
        rig.run("release X --yes").exits(5);
        rig.nodes[0].reload().unwrap();
        assert_eq!(rig.bits("web/a"), [1], "the stricter pin counts");
        rig.ok(&format!("restore X {AT_ONCE}"));
        assert_eq!(rig.bits("web/a"), [1]);
        rig.go();
        roll.finish().exits(0);
        assert!(rig.bits("web/a") == [0] && rig.has_no_pins(), "{step}");
    }
}

#[test]
fn a_roll_repairs_a_row_that_it_shares() {
    let rig = Rig::with(1, FOUR);
    rig.ok(&format!("maint a --change X {AT_ONCE}"));
    let roll = rig.roll_until("a", "a --change R");
    rig.nodes[0].reload().unwrap();
    roll.wait_for("REPAIRED");
    assert_eq!(rig.bits("web/a"), [1]);
    rig.go();
    roll.finish().exits(0);
}

#[test]
fn a_roll_waits_for_the_sessions_on_a_row_that_another_change_has_drained() {
    let rig = Rig::with(1, STICKY_PAIR);
    let _request = rig.hold_request(rig.entrances()[0], "Cookie: S=a\r\n");
    rig.ok(&format!("drain a --change X {AT_ONCE}"));
    let roll = rig.spawn("roll a --drain 60s --run 'echo ran >> log' --yes");
    roll.wait_for("waiting: 1 session");
    assert!(rig.logged().is_empty());
    rig.origins.release();
    roll.finish().exits(0);
}

#[test]
fn one_changes_weight_and_anothers_state_are_both_pinned() {
    let rig = Rig::pinned(1, FOUR);
    rig.ok(&format!("maint a --change M {AT_ONCE}"));
    rig.ok(&format!("weight 30 a --change W {AT_ONCE}"));
    rig.nodes[0].reload().unwrap();
    assert_eq!((rig.bits("web/a"), rig.weights("web/a")), (vec![1], vec![30]));
    rig.ok(&format!("restore M {AT_ONCE}"));
    rig.nodes[0].reload().unwrap();
    assert_eq!((rig.bits("web/a"), rig.weights("web/a")), (vec![0], vec![30]));
}

#[test]
fn guards_count_what_another_change_has_only_announced() {
    for in_etcd in [false, true] {
        let rig = Rig::with(1, FOUR);
        let _etcd = in_etcd.then(|| Etcd::start(&rig, 1, &[]));
        let first = rig.spawn(&format!("maint a b --change A --gate 'test -e go' {AT_ONCE}"));
        first.wait_for("GATE FAILS");
        rig.run(&format!("maint c d --change B {AT_ONCE}")).exits(3).says("--allow empty-backend");
        rig.go();
        first.finish().exits(0);
    }
}

#[test]
fn a_plan_that_waited_for_its_operator_meets_the_guards_again() {
    let rig = Rig::with(1, FOUR);
    let mut slow = terminal::Terminal::open(&rig, "maint a b --change A");
    slow.shows("Type the number");
    rig.ok(&format!("maint c d --change B {AT_ONCE}"));
    slow.press("1\r").exits(3);
    assert_eq!(rig.bits("web/a"), [0]);
}

#[test]
fn rolls_count_each_others_batches_and_a_later_batch_waits_its_turn() {
    let rig = Rig::with(1, FOUR);
    let first = rig.roll_until("a", "a b --batch 2 --change A");
    rig.run("roll c --run true --yes").exits(3).says("--allow min-servers");
    rig.go();
    first.finish().exits(0);

    sh(&rig.folder, "rm go log");
    let first = rig.roll_until("b", "b --change B");
    let second = rig.spawn("roll a b --change C --run 'echo second $HAFLEET_SERVER >> log' --yes");
    second.wait_for("waiting for another run");
    rig.go();
    first.finish().exits(0);
    second.finish().exits(0);
    assert_eq!(rig.logged(), ["b", "second a", "second b"]);
}

#[test]
fn changes_that_begin_together_all_get_their_own_ids_and_their_pins() {
    let servers = String::from_iter((1..=24).map(|at| format!(" server m{at} 127.0.1.{at}:80\n")));
    let rig = Rig::pinned(1, &format!("backend web\n{servers}"));
    let rolls = Vec::from_iter((1..=8).map(|at| {
        rig.spawn(&format!("roll m{at} --run 'grep -q \" $HAFLEET_SERVER \" */server-state' --yes"))
    }));
    rolls.into_iter().for_each(|roll| drop(roll.finish().exits(0)));
    assert!(rig.has_no_pins());
}

#[test]
fn a_roll_of_nodes_gives_back_what_other_changes_want_by_then() {
    let rig = Rig::with(2, FOUR);
    rig.ok(&format!("weight 0 a --change W {AT_ONCE}"));
    rig.ok(&format!("maint b --change M {AT_ONCE}"));
    let gate = "--gate 'test -n \"$HAFLEET_WAVE\" || test -e log'";
    let ramp =
        rig.spawn(&format!("restore M --ramp 10% --ramp-interval 0 --parallel-zones {gate} {AT_ONCE}"));
    ramp.wait_for("GATE FAILS");
    let roll = rig.spawn("roll-nodes -z b --allow min-nodes --run 'echo out >> log; until [ -e go ]; do sleep 0.02; done' --yes");
    ramp.finish().exits(0);
    rig.nodes[0].stop().unwrap();
    rig.go();
    roll.finish().exits(0);
    assert_eq!([rig.weights("web/a"), rig.weights("web/b")], [[0, 0], [100, 100]]);
}

#[test]
fn a_watcher_repairs_one_change_while_it_brings_a_drill_back() {
    let rig = Rig::with(2, FOUR);
    rig.ok(&format!("maint c --change C {AT_ONCE}"));
    let drill =
        rig.spawn("drill a --for 1h --change D --parallel-zones --wave 1 --interval 0 --pause-config --yes");
    drill.wait_for("the waves are over");
    drill.stop("KILL");
    rig.edit_inventory(|text| {
        text.replace(
            "resume_config = \"",
            &format!("resume_config = \"until [ -e {}/go ]; do sleep 0.02; done; ", rig.folder.display()),
        )
    });
    let watcher = rig.spawn("watch --forever");
    until("the drill is on its way back", || rig.bits("web/a") == [0, 0]);
    rig.ok(&format!("maint d --change C {AT_ONCE}"));
    rig.nodes[0].reload().unwrap();
    watcher.wait_for("REPAIRED");
    rig.go();
    watcher.wait_for("restored by");
}

#[test]
fn a_roll_of_nodes_does_not_undo_a_ready_from_the_time_of_its_command() {
    for change in ["C", "adhoc"] {
        let rig = Rig::with(2, FOUR);
        rig.nodes[0].ask("set server web/a state maint").unwrap();
        let roll = rig.spawn("roll-nodes -z b --allow min-nodes --run 'echo out >> log; until [ -e go ]; do sleep 0.02; done' --yes");
        until("the command is running", || !rig.logged().is_empty());
        rig.ok(&format!("ready a --change {change} {AT_ONCE}"));
        roll.wait_for_many("ready for its command", 2);
        rig.nodes[0].stop().unwrap();
        rig.go();
        roll.finish().exits(0);
        assert_eq!(rig.bits("web/a"), [0, 0], "{change}");
    }
}

#[test]
fn a_failed_roll_can_be_released_from_a_row_that_it_shares() {
    let rig = Rig::with(1, FOUR);
    rig.ok(&format!("maint a --change X {AT_ONCE}"));
    rig.run("roll a --change R --run false --yes").exits(4);
    rig.ok("release R --yes");
    rig.ok(&format!("restore X {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), [0]);
}

#[test]
fn a_roll_counts_the_requests_that_reached_its_machine_before_somebody_else_repaired_it() {
    let rig = Rig::with(1, PAIR);
    let roll = rig.roll_until("a", "a");
    rig.nodes[0].ask("set server web/a state ready").unwrap();
    (0..4).for_each(|_| drop(response(send(rig.entrances()[0], "/", ""))));
    rig.nodes[0].ask("set server web/a state maint").unwrap();
    rig.go();
    roll.finish().exits(4).says("NOT held while the command ran: web/a");
}
