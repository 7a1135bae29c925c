//! Holds that meet another config, or a colleague's hand.

use crate::support::*;

const BLUE_GREEN: &str = "backend web\n server blue {b} check\n server green {c} check disabled\n";

fn lands_on(rig: &Rig, origin: Origin) {
    let before = rig.origins.hits(origin);
    (0..4).for_each(|_| drop(response(send(rig.entrances()[0], "/", ""))));
    assert_eq!(rig.origins.hits(origin) - before, 4);
}

fn switch_to_green(rig: &Rig) {
    rig.ok(&format!("ready green --allow config-disabled --change C {AT_ONCE}"));
    rig.ok(&format!("maint blue --change C {AT_ONCE}"));
}

#[test]
fn a_server_that_the_config_disables_stays_enabled_through_a_reload() {
    for pins in [false, true] {
        let rig = Rig::new(Shape { nodes: 1, pins, backends: Some(BLUE_GREEN.into()), ..Shape::default() });
        switch_to_green(&rig);
        let watcher = (!pins).then(|| rig.watcher("C", ""));
        rig.nodes[0].reload().unwrap();
        until("green has it all", || [rig.bits("web/blue")[0], rig.bits("web/green")[0]] == [1, 4]);
        lands_on(&rig, Origin::C);
        drop(watcher);
        rig.ok(&format!("restore C {AT_ONCE}"));
        lands_on(&rig, Origin::B);
        assert!(rig.has_no_pins());
    }
}

#[test]
fn no_repair_takes_out_the_last_server_of_a_backend() {
    let rig = Rig::with(1, PAIR);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let watcher = rig.watcher("C", "");
    reconfigure(&rig.nodes[0], " server b ", " #server b ");
    watcher.wait_for("web/a is NOT held: nothing else serves its backend");
    lands_on(&rig, Origin::B);
    rig.run("verify C").exits(4);
    reconfigure(&rig.nodes[0], " #server b ", " server b ");
    watcher.wait_for("REPAIRED 1 row after reload");
    lands_on(&rig, Origin::C);
}

#[test]
fn a_share_and_a_ramp_follow_the_configured_weight() {
    let rig = Rig::with(1, FOUR);
    rig.ok(&format!("weight 50% a --change W {AT_ONCE}"));
    rig.ok(&format!("maint b --change M {AT_ONCE}"));
    let gate = "--gate 'test -n \"$HAFLEET_WAVE\" || test -e go'";
    let (_watcher, restore) = (
        rig.watcher("W", ""),
        rig.spawn(&format!("restore M --ramp 25% --ramp-interval 0 {gate} {AT_ONCE}")),
    );
    restore.wait_for("GATE FAILS");
    reconfigure(&rig.nodes[0], "weight 100", "weight 20");
    until("both have followed", || [rig.weights("web/a"), rig.weights("web/b")] == [[10], [5]]);
    rig.go();
    restore.finish().exits(0);
    rig.ok(&format!("restore W {AT_ONCE}"));
    assert_eq!([rig.weights("web/a"), rig.weights("web/b")], [[20], [20]]);
}

#[test]
fn a_weight_by_address_follows_its_machine() {
    let rig = Rig::with(1, FOUR);
    rig.ok(&format!("weight 0 --address 127.0.1.1 --change W {AT_ONCE}"));
    swap_addresses(&rig.nodes[0], "127.0.1.1:", "127.0.1.2:");
    rig.run("verify W").exits(4);
    rig.ok("resume W --yes");
    assert_eq!([rig.weights("web/a"), rig.weights("web/b")], [[100], [0]]);
}

#[test]
fn a_restore_leaves_and_names_a_weight_that_a_colleague_has_changed() {
    let rig = Rig::with(2, FOUR);
    rig.ok(&format!("weight 50% a --change W {AT_ONCE}"));
    rig.nodes[1].ask("set server web/a weight 7").unwrap();
    let restore = rig.run(&format!("restore W {AT_ONCE} --json")).exits(4);
    assert_eq!(restore.events("weight_left")[0]["found"], 7);
    assert_eq!(rig.weights("web/a"), [100, 7]);
}

#[test]
fn a_roll_passes_over_a_machine_that_has_gone() {
    let rig = Rig::with(1, FOUR);
    let roll = rig.roll_until("a", "'*' --change R");
    reconfigure(&rig.nodes[0], " server b ", " #server b ");
    rig.go();
    roll.finish().exits(0).says("b: not run: it has left the fleet");
    assert_eq!(rig.logged(), ["a", "c", "d"]);
}

#[test]
fn the_command_gets_the_address_that_is_out_and_a_machine_that_it_missed_is_named() {
    let rig = Rig::with(1, FOUR);
    let run = "echo $HAFLEET_ADDRESS >> log; until [ -e go ]; do sleep 0.02; done";
    let roll = rig.spawn(&format!("roll a b --change R --run '{run}' --yes"));
    until("the command is running", || !rig.logged().is_empty());
    swap_addresses(&rig.nodes[0], "127.0.1.2:", "127.0.1.3:");
    rig.go();
    roll.finish().exits(4).says("127.0.1.2 never got the command");
    assert_eq!(rig.logged(), ["127.0.1.1", "127.0.1.3"]);
}

#[test]
fn a_roll_whose_machine_could_not_be_held_stops_once_that_is_back() {
    for (from, to) in
        [(" server b ", " #server b "), ("\nbackend web", "\nbackend other\n server a {b}\nbackend web")]
    {
        let rig = Rig::with(1, PAIR);
        let roll = rig.roll_until("a", "a b --change R");
        reconfigure(
            &rig.nodes[0],
            from,
            &to.replace("{b}", &format!("127.0.0.1:{}", rig.origins.port(Origin::B))),
        );
        roll.wait_for("NOT held");
        rig.go();
        roll.finish().exits(4).says("NOT held while the command ran").never_says("somebody else");
        assert_eq!((rig.logged().len(), rig.bits("web/a")), (1, vec![0]));
    }
}

#[test]
fn a_server_that_the_config_has_enabled_meanwhile_is_restored_to_service() {
    for step in ["maint green", "ready green --allow config-disabled"] {
        let rig = Rig::pinned(1, BLUE_GREEN);
        rig.ok(&format!("{step} --change C {AT_ONCE}"));
        reconfigure(&rig.nodes[0], "check disabled", "check");
        rig.ok(&format!("restore C {AT_ONCE}"));
        assert_eq!(rig.bits("web/green"), [0], "{step}");
    }
}
