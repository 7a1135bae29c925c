//! `evacuate`, alone and in the middle of other work.

use crate::support::{clients::*, *};

const NOW: &str = "evacuate a --change E --yes";

#[test]
fn a_frozen_node_keeps_no_other_back_and_is_named() {
    let rig = Rig::pinned(3, TRIO);
    let frozen = rig.nodes[0].worker().unwrap();
    kill(frozen, "STOP");
    let evacuation = rig.spawn(&format!("{NOW} --timeout 10m"));
    until("the others are out", || rig.nodes[1..].iter().all(|it| it.states().unwrap()["web/a"] == 1));
    evacuation.stop("KILL");
    rig.run("evacuate b --timeout 200ms --yes").exits(4).says("haproxy-main-01: ");
    kill(frozen, "CONT");
    rig.ok("resume E --yes");
    rig.nodes[0].reload().unwrap();
    assert!(!landings(&rig.nodes[0], "").contains(&Some(Origin::B)));
    rig.ok(&format!("restore E {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), [0; 3]);
}

#[test]
fn it_empties_no_backend_and_takes_no_typo_for_done() {
    let rig = Rig::with(2, PAIR);
    rig.run("evacuate a b --yes").exits(3).says("--allow empty-backend");
    rig.run("evacuate nosuch --yes").exits(3).says("no row matches");
    rig.run("evacuate a --change adhoc --yes").exits(3).says("a change of its own");
    assert_eq!(rig.bits("web/a"), [0, 0]);
    rig.nodes[1].ask("set server web/b state maint").unwrap();
    rig.run(NOW).exits(4).says("web would have no usable server");
    assert_eq!(rig.bits("web/a"), [1, 0]);
    rig.wants_two_approvals();
    rig.ok(&format!("{NOW} --allow empty-backend"));
    assert_eq!(rig.bits("web/a"), [1, 1]);
}

#[test]
fn another_changes_hold_is_shared_and_the_last_restore_returns_the_row() {
    let rig = Rig::pinned(2, TRIO);
    for (step, order) in [("drain", ["C", "E"]), ("drain", ["E", "C"]), ("maint", ["C", "E"])] {
        rig.ok(&format!("{step} a --change C {AT_ONCE}"));
        rig.ok(NOW);
        rig.run(&format!("ready a {AT_ONCE}")).exits(5);
        rig.ok(&format!("restore {} {AT_ONCE}", order[0]));
        assert_eq!(rig.bits("web/a"), [if order[0] == "C" { 1 } else { 8 }; 2]);
        rig.ok(&format!("restore {} {AT_ONCE}", order[1]));
        assert!(rig.bits("web/a") == [0, 0] && rig.has_no_pins());
    }
}

#[test]
fn a_roll_does_not_bring_back_a_server_that_it_has_out_or_has_yet_to_reach() {
    let rig = Rig::with(2, FOUR);
    let roll = rig.roll_until("a", "a b c --change R --drain 0");
    rig.ok("evacuate a c --change E --yes");
    rig.go();
    roll.finish();
    assert_eq!(["a", "b", "c"].map(|it| rig.bits(&format!("web/{it}"))), [[1, 1], [0, 0], [1, 1]]);
    rig.ok("verify E --holding");
}

#[test]
fn a_run_that_is_returning_the_server_gives_it_up() {
    let rig = Rig::with(2, TRIO);
    for (back, exit) in [("restore C", 0), ("ready a --change C", 4)] {
        until("it is up", || rig.nodes.iter().all(|it| state_column(it, "web/a", "srv_op_state") == "2"));
        rig.ok(&format!("maint a --change C {AT_ONCE}"));
        rig.origins.set_dead(Origin::B, true);
        let back = rig.spawn(&format!("{back} --check-timeout 10m --parallel-zones {AT_ONCE}"));
        until("it waits for its checks", || rig.bits("web/a") == [8, 8]);
        rig.ok(NOW);
        rig.origins.set_dead(Origin::B, false);
        back.finish().exits(exit);
        assert_eq!(rig.bits("web/a"), [1, 1]);
        rig.ok(&format!("restore E {AT_ONCE}"));
        rig.ok(&format!("restore C {AT_ONCE}"));
        assert_eq!(rig.bits("web/a"), [0, 0]);
    }
}

#[test]
fn a_step_on_its_way_goes_on_and_does_not_take_the_evacuation_for_its_baseline() {
    let rig = Rig::with(2, FOUR);
    let step = rig.spawn(&format!("maint a --change C {UNTIL_GO}"));
    until("its first wave is over", || rig.bits("web/a") == [1, 0]);
    rig.ok(NOW);
    rig.go();
    step.finish().exits(0);
    for change in ["E", "C"] {
        assert_eq!(rig.bits("web/a"), [1, 1]);
        rig.ok(&format!("restore {change} {AT_ONCE}"));
    }
    assert_eq!(rig.bits("web/a"), [0, 0]);
}

#[test]
fn the_restore_of_a_ready_that_moved_nothing_leaves_the_row_out() {
    let rig = Rig::with(1, TRIO);
    rig.ok(&format!("ready a --change C {AT_ONCE}"));
    rig.ok(NOW);
    for (change, bits) in [("C", 1), ("E", 0)] {
        rig.ok(&format!("restore {change} {AT_ONCE}"));
        assert_eq!(rig.bits("web/a"), [bits]);
    }
}

#[test]
fn a_maint_that_somebody_has_put_over_a_drain_outlasts_whoever_shares_the_row() {
    let rig = Rig::with(1, FOUR);
    let node = &rig.nodes[0];
    for (step, order) in
        [(NOW, &["E", "C"][..]), (NOW, &["C", "E"]), ("roll a --drain 0 --run true --yes", &["C"])]
    {
        rig.ok(&format!("drain a --change C {AT_ONCE}"));
        node.ask("set server web/a state maint").unwrap();
        rig.ok(step);
        for change in order {
            rig.run(&format!("restore {change} {AT_ONCE}")).exits(if *change == "C" { 4 } else { 0 });
        }
        assert_eq!(rig.bits("web/a"), [1], "{step} {order:?}");
        node.ask("set server web/a state ready").unwrap();
    }
}

#[test]
fn a_shared_row_that_the_config_has_disabled_stays_out() {
    for is_before in [true, false] {
        let rig = Rig::with(1, TRIO);
        let disable = || {
            edit(&rig.nodes[0].folder.join("haproxy.cfg"), |text| {
                let disabled =
                    |line: &str| if line.trim().starts_with("server a ") { " disabled" } else { "" };
                text.lines().map(|line| format!("{line}{}\n", disabled(line))).collect()
            });
            rig.nodes[0].reload().unwrap();
        };
        rig.ok(&format!("drain a --change C {AT_ONCE}"));
        is_before.then(disable);
        rig.ok(NOW);
        (!is_before).then(disable);
        rig.ok(&format!("restore E {AT_ONCE}"));
        rig.run(&format!("restore C {AT_ONCE}")).exits(4);
        assert!(!landings(&rig.nodes[0], "").contains(&Some(Origin::B)));
    }
}
