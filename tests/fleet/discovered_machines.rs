//! Rolls behind a discovery that lists only healthy machines, and so drops each one under its command.

use std::fs;

use crate::support::{machines::Machines, *};

/// Takes the machine out of every node's config, or puts it back.
fn list(rig: &Rig, machine: &str, is_listed: bool) {
    let (listed, dropped) = (format!(" server {machine} "), format!(" #server {machine} "));
    let (from, to) = if is_listed { (dropped, listed) } else { (listed, dropped) };
    for node in &rig.nodes {
        node.edit_config(|text| text.replace(&from, &to)).unwrap();
        node.reload().unwrap();
    }
}

const THREE: &str = "backend web\n server a {b}\n server b {c}\n server c {d}\n";

#[test]
fn a_machine_that_is_never_listed_again_stops_the_roll_and_is_undone() {
    for by in ["name", "address"] {
        let machines = Machines::start(3);
        let rig = Rig::with(2, &machines.backends());
        let undo = "--undo-run 'echo undo $HAFLEET_ADDRESS >> log'";
        let roll = rig.roll_until("m01", &format!("'web/*' --by {by} --change R --check-timeout 3s {undo}"));
        list(&rig, "m01", false);
        rig.go();
        until("the undo command has run", || rig.logged().len() == 2);
        list(&rig, "m01", true);
        roll.finish().exits(4).says("no node's config has").says("the roll is undone");
        assert_eq!(rig.logged(), ["m01", "undo 127.0.2.1"]);
        assert_eq!(rig.bits("web/m01"), [0, 0]);
    }
}

#[test]
fn a_dropped_machine_is_undone_although_others_share_its_address() {
    let rig =
        Rig::with(2, "backend web\n server a 127.0.1.5:80\n server b 127.0.1.5:81\n server c 127.0.1.5:82\n");
    let roll = rig.roll_until("b", "a b --check-timeout 3s --undo-run 'echo undo $HAFLEET_SERVER >> log'");
    list(&rig, "b", false);
    rig.go();
    until("an undo command has run", || rig.logged().len() == 3);
    list(&rig, "b", true);
    roll.finish().exits(4).says("the roll is undone");
    assert_eq!(rig.logged(), ["a", "b", "undo b", "undo a"]);
}

#[test]
fn a_roll_waits_for_a_machine_to_be_listed_again_unless_it_is_told_not_to() {
    let rig = Rig::with(2, THREE);
    let roll = rig.roll_until("a", "'*'");
    list(&rig, "a", false);
    rig.go();
    roll.wait_for("configs to have a again");
    assert_eq!(rig.logged(), ["a"]);
    list(&rig, "a", true);
    roll.finish().exits(0);
    assert_eq!(rig.bits("web/a"), [0, 0]);

    ["go", "log"].iter().for_each(|file| fs::remove_file(rig.folder.join(file)).unwrap());
    let roll = rig.roll_until("a", "'*' --allow failed-gate");
    list(&rig, "a", false);
    rig.go();
    roll.finish().exits(0).says("not judged:      a");
    assert_eq!(rig.logged(), ["a", "b", "c"]);
}

#[test]
fn a_machine_that_is_listed_again_with_a_bad_release_fails_the_gate() {
    let machines = Machines::start(3);
    let rig = Rig::with(2, &machines.backends());
    let _traffic = rig.traffic(rig.entrances(), 40);
    rig.script(
        "deploy",
        &format!("echo >> log; until [ -e go ]; do sleep 0.02; done; eval {}", machines.deploy(500)),
    );
    let roll = rig.spawn("roll 'web/*' --drain 0 --run ./deploy --yes");
    until("the command is running", || rig.logged().len() == 1);
    list(&rig, "m01", false);
    rig.go();
    roll.wait_for("configs to have m01 again");
    list(&rig, "m01", true);
    roll.finish().exits(4).says("web/m01 answers");
    assert_eq!((machines.restarted().len(), rig.bits("web/m01")), (1, vec![1, 1]));
}

#[test]
fn a_resume_judges_a_machine_that_has_come_back_after_the_roll_stopped() {
    let machines = Machines::start(3);
    let rig = Rig::with(2, &machines.backends());
    let _traffic = rig.traffic(rig.entrances(), 40);
    let wait = "echo >> log; until [ -e go ]; do sleep 0.02; done";
    rig.script("deploy", &format!("{wait}; eval {}", machines.deploy(500)));
    let roll = rig.spawn("roll m01 --change R --drain 0 --check-timeout 2s --run ./deploy --yes");
    until("the command is running", || rig.logged().len() == 1);
    list(&rig, "m01", false);
    rig.go();
    roll.finish().exits(4).says("in no config:    m01");
    list(&rig, "m01", true);
    rig.run("restore R --yes").exits(3).says("--allow failed-gate");
    rig.run("resume R --check-timeout 30s --yes").exits(4).says("web/m01 answers");
}

#[test]
fn a_roll_that_holds_nothing_is_given_up_once_its_failed_gate_is_allowed() {
    let rig = Rig::with(2, THREE);
    let roll = rig.roll_until("a", "a --change R --check-timeout 2s");
    list(&rig, "a", false);
    rig.go();
    roll.finish().exits(4).says("in no config:    a");
    rig.run("restore R --yes").exits(3).says("--allow failed-gate");
    rig.run("restore R --allow failed-gate --yes").exits(0).says("R is over");
}

#[test]
fn a_machine_of_an_earlier_batch_that_discovery_drops_stops_the_roll() {
    let rig = Rig::with(2, THREE);
    let roll = rig.roll_until("b", "'*' --change R --gate-timeout 1s");
    list(&rig, "a", false);
    rig.go();
    roll.finish().exits(4).says("a has left every node's config");
    assert_eq!(rig.logged(), ["a", "b"]);
    rig.ok("restore R --interval 0 --yes").says("in no config:    a").never_says("everything has returned");
}
