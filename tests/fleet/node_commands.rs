//! What a roll's command and the rotation's hooks can do to their HAProxy.

use crate::support::*;

const RELOAD: &str = "kill -USR2 $(cat haproxy.pid)";

/// A roll whose command runs in its node's folder.
fn roll(rig: &Rig, command: &str) -> Ran {
    rig.script("deploy", &format!("cd \"$HAFLEET_NODE\"; {command}"));
    rig.run("roll-nodes --change R --in-rotation --run ./deploy --yes")
}

fn with_hooks(backends: &str, [leave, join]: [String; 2]) -> Rig {
    let rig = Rig::with(3, backends);
    rig.edit_inventory(|text| {
        let text = text.replace("touch out-of-rotation", &leave).replace("rm -f out-of-rotation", &join);
        text.replace("quiet_for = \"2s\"", "quiet_for = \"100ms\"")
    });
    rig
}

/// The rotation's hooks set a dummy server.
fn with_a_dummy(settings: [&str; 2]) -> Rig {
    let set =
        |what| format!("echo set server rotation/dummy {what} | socat - UNIX-CONNECT:admin.sock || true");
    with_hooks(&format!("{PAIR}backend rotation\n server dummy {{d}}\n"), settings.map(set))
}

#[test]
fn a_config_that_is_not_loaded_fails_its_node_after_a_good_reload_and_in_a_resume() {
    let asked = "echo show info | socat - UNIX-CONNECT:admin.sock | grep ^Pid";
    let good = format!(
        "old=$({asked}); {RELOAD}; until {asked} | grep -qvx \"$old\"; do sleep 0.05; done; sleep 0.2"
    );
    let bad = format!("grep -q bogus haproxy.cfg || {{ echo bogus >> haproxy.cfg; {RELOAD}; }}");
    for (master, command) in
        [(true, bad.clone()), (true, format!("{good}; {bad}")), (false, format!("{good}; {bad}"))]
    {
        let rig = Rig::new(Shape { nodes: 1, master, backends: Some(PAIR.into()), ..Shape::default() });
        roll(&rig, &format!("[ ! -e tried ] || exit 0; touch tried; {command}"))
            .exits(4)
            .says("the command FAILED");
        rig.run("resume R --yes").exits(4).says("the command FAILED");
        rig.script("deploy", &format!("cd \"$HAFLEET_NODE\"; sed -i /bogus/d haproxy.cfg; {RELOAD}"));
        rig.ok("resume R --yes");
    }
}

#[test]
fn a_restart_that_leaves_the_old_haproxy_running_fails_its_node() {
    let rig = Rig::with(1, PAIR);
    let start = format!(
        "{} -W -D -f $PWD/haproxy.cfg -p $PWD/haproxy.pid",
        lab::program("haproxy").unwrap().display()
    );
    let ran = roll(&rig, &format!("mv haproxy.pid stray.pid; {start} -S $PWD/master.sock"));
    sh(&rig.nodes[0].folder, "kill $(cat stray.pid)");
    ran.exits(4).says("a second HAProxy runs");
}

#[test]
fn a_disabled_frontend_is_not_opened_by_a_restart_unless_that_is_allowed() {
    let rig = Rig::with(1, &format!("{PAIR}frontend off\n bind unix@{{folder}}/off.sock\n disabled\n"));
    rig.ok("roll-nodes --in-rotation --run true --dry-run");
    rig.nodes[0].ask("disable frontend health").unwrap();
    roll(&rig, "true").exits(3).says("the frontend health is disabled").says("loses-state");
}

#[test]
fn a_dummy_server_that_the_rotations_hooks_set_is_left_as_they_set_it() {
    let rig = with_a_dummy(["state maint", "state ready"]);
    rig.ok(&format!("shutdown -z b --change S {AT_ONCE}"));
    rig.ok(&format!("restore S {AT_ONCE}"));
    assert_eq!(rig.bits("rotation/dummy"), [0; 3]);
    let is_out = "echo show stat | socat - UNIX-CONNECT:admin.sock | grep -q dummy.*MAINT";
    rig.ok(&format!("roll-nodes -z b --run 'cd $HAFLEET_NODE; {is_out} && {RELOAD}' --yes"));
    assert_eq!(rig.bits("rotation/dummy"), [0; 3]);
}

#[test]
fn a_node_that_leaves_by_a_weight_returns_and_stays_out_after_a_failed_command() {
    let rig = with_a_dummy(["weight 0", "weight 1"]);
    let node = &rig.nodes[0];
    rig.script(
        "deploy",
        &format!("cd $HAFLEET_NODE; {RELOAD}; until [ -e ../go ]; do sleep 0.05; done; [ -e ../fixed ]"),
    );
    let (old, roll) = (node.worker().unwrap(), rig.spawn("roll-nodes -z b --change R --run ./deploy --yes"));
    until("it has reloaded", || node.worker().is_ok_and(|now| now != old));
    rig.go();
    roll.finish().exits(4);
    assert_eq!(rig.weights("rotation/dummy"), [0, 1, 1]);
    sh(&rig.folder, "touch fixed");
    rig.ok("resume R --yes");
    assert_eq!(rig.weights("rotation/dummy"), [1; 3]);
}

#[test]
fn a_node_that_leaves_by_a_server_that_is_marked_down_returns() {
    let rig = with_a_dummy(["health down", "health up"]);
    rig.ok("roll-nodes -z b --run true --yes");
    assert_eq!(state_column(&rig.nodes[0], "rotation/dummy", "srv_op_state"), "2");
}

#[test]
fn an_edited_config_does_not_hide_that_a_restart_drops_a_server() {
    let rig = Rig::with(1, PAIR);
    rig.nodes[0].ask("add server web/new 127.0.0.1:1").unwrap();
    sh(&rig.nodes[0].folder, "touch -d '+2 seconds' haproxy.cfg");
    rig.ok("roll-nodes --in-rotation --run true --dry-run").says("web/new is not in the config");
}

#[test]
fn a_reload_in_the_rotations_hooks_loses_no_hold_and_no_state() {
    let reload = format!("[ ! -e haproxy.pid ] || {RELOAD}");
    let rig = with_hooks(&format!("{PAIR} server c {{d}}\n"), [reload.clone(), reload]);
    rig.ok(&format!("maint a --change HOLD {AT_ONCE}"));
    rig.nodes[0].ask("set server web/b state maint").unwrap();
    let is_as_before = || clients::landings(&rig.nodes[0], "") == clients::only([Origin::D]);
    rig.ok("roll-nodes -z b --run 'sleep 2.5' --yes");
    assert!(is_as_before());
    rig.ok(&format!("shutdown -z b --change S {AT_ONCE}"));
    rig.ok(&format!("restore S {AT_ONCE}"));
    assert!(is_as_before());

    rig.nodes[0].edit_config(|config| config + "bogus\n").unwrap();
    rig.run(&format!("shutdown -z b --change T {AT_ONCE}"))
        .exits(4)
        .says("has reloaded HAProxy, and that has failed");
}

#[test]
fn a_config_is_told_by_its_contents() {
    let rig = Rig::with(1, PAIR);
    roll(&rig, "cp haproxy.cfg copy; cat copy > haproxy.cfg").exits(0);
    let same_time =
        "sed 's/maxconn 256/maxconn 255/' haproxy.cfg > new; touch -r haproxy.cfg new; mv new haproxy.cfg";
    rig.nodes[0].reload().unwrap();
    rig.script("deploy", &format!("cd $HAFLEET_NODE; cp -p haproxy.cfg old; {same_time}"));
    rig.run(
        "roll-nodes --in-rotation --run ./deploy --undo-run 'cd $HAFLEET_NODE; cp -p old haproxy.cfg' --yes",
    )
    .exits(4)
    .says("HAProxy has not loaded it")
    .says("the command succeeded");
}

#[test]
fn what_a_restart_would_lose_is_looked_for_again_at_each_nodes_turn() {
    let rig = Rig::with(2, PAIR);
    let run = "echo $HAFLEET_NODE >> log; until [ -e go ]; do sleep 0.05; done";
    let roll = rig.spawn(&format!("roll-nodes --in-rotation --wave 1 --interval 0 --run '{run}' --yes"));
    until("the first command runs", || rig.folder.join("log").exists());
    rig.nodes[1].ask("disable health web/a; set server web/a health down").unwrap();
    rig.go();
    roll.finish().exits(4).says("web/a is marked down and has no check");
    assert_eq!(rig.logged().len(), 1);
}
