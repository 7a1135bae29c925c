//! What a roll's command and the rotation's hooks can do to their HAProxy.

use crate::support::*;

const RELOAD: &str = "kill -USR2 $(cat haproxy.pid)";

/// A roll whose command runs in its node's folder.
fn roll(rig: &Rig, command: &str) -> Ran {
    rig.script("deploy", &format!("cd \"$HAFLEET_NODE\"; {command}"));
    rig.run("roll-nodes --change R --in-rotation --run ./deploy --yes")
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
    let rig = Rig::with(3, &format!("{PAIR}backend rotation\n server dummy {{d}}\n"));
    let set = |state| {
        format!("echo set server rotation/dummy state {state} | socat - UNIX-CONNECT:admin.sock || true")
    };
    rig.edit_inventory(|text| {
        let text = text
            .replace("touch out-of-rotation", &set("maint"))
            .replace("rm -f out-of-rotation", &set("ready"));
        text.replace("quiet_for = \"2s\"", "quiet_for = \"100ms\"")
    });
    rig.ok(&format!("shutdown -z b --change S {AT_ONCE}"));
    rig.ok(&format!("restore S {AT_ONCE}"));
    assert_eq!(rig.bits("rotation/dummy"), [0; 3]);
    let is_out = "echo show stat | socat - UNIX-CONNECT:admin.sock | grep -q dummy.*MAINT";
    rig.ok(&format!("roll-nodes -z b --run 'cd $HAFLEET_NODE; {is_out} && {RELOAD}' --yes"));
    assert_eq!(rig.bits("rotation/dummy"), [0; 3]);
}
