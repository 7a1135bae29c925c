//! Nodes that lack socat, an admin socket or sshd.

use std::fs;

use crate::support::*;

/// Takes `a` out, reloads every node under a watcher, and puts `a` back.
fn out_held_through_a_reload_and_back(rig: &Rig, flags: &str) -> Ran {
    let nodes = rig.nodes.len();
    rig.ok(&format!("maint a --change C {flags} {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), vec![1; nodes]);
    let watcher = rig.watcher("C", "");
    rig.nodes.iter().for_each(|node| node.reload().unwrap());
    watcher.wait_for_many("new worker", nodes);
    assert_eq!(rig.bits("web/a"), vec![1; nodes]);
    rig.ok("verify C");
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), vec![0; nodes]);
    watcher.finish().exits(0)
}

/// Nodes whose sshd forwards no socket, and whose PATH has only these programs.
fn with_programs(programs: &str) -> Rig {
    let sshd = "AllowStreamLocalForwarding no\nForceCommand PATH={lab}/bin; eval \"$SSH_ORIGINAL_COMMAND\"";
    let shape =
        Shape { nodes: 2, ssh: true, backends: Some(PAIR.into()), sshd: sshd.into(), ..Shape::default() };
    let rig = Rig::new(shape);
    sh(&rig.folder, &format!("mkdir bin; for p in {programs}; do ln -s $(command -v $p) bin; done"));
    rig
}

#[test]
fn with_nc_and_no_socat_a_hold_lasts_through_a_reload() {
    let rig = with_programs("sh");
    rig.run("doctor").exits(4).says("install socat or netcat-openbsd");
    sh(&rig.folder, "ln -s $(command -v nc.openbsd) bin/nc");
    rig.ok("doctor").says("the socket is reached through nc\n").says("the master socket answers");
    out_held_through_a_reload_and_back(&rig, "").says("REPAIRED 1 row after reload");

    let relays = format!("pgrep -c -f '^nc -N -U {}/' || true", rig.folder.display());
    until("no nc is left on a socket", || sh(&rig.folder, &relays).trim() == "0");
    rig.nodes[0].stop().unwrap();
    rig.run("status").exits(4).says("nothing listens on");
    sh(&rig.folder, "ln -s $(command -v socat) bin");
    rig.run("doctor").exits(4).says("through socat");
}

/// The lab's own admin sockets stay, to judge by. The inventory does not name them.
fn master_only(rig: Rig) -> Rig {
    rig.without_keys(&["socket"]);
    rig.edit_inventory(|text| text.replace("[defaults]", "[defaults]\nsocket = \"master\""));
    assert!(!fs::read_to_string(rig.inventory()).unwrap().contains("admin.sock"));
    rig
}

#[test]
fn with_only_a_master_socket_a_hold_lasts_through_a_reload() {
    for (rig, route) in [(Rig::with(2, PAIR), "directly"), (with_programs("sh nc ps"), "through nc")] {
        let rig = master_only(rig);
        rig.ok("doctor").says(&format!("master socket, which carries every command, is reached {route}"));
        out_held_through_a_reload_and_back(&rig, "--drain 1s").says("REPAIRED 1 row after reload");
    }
}

#[test]
fn with_only_a_master_socket_sessions_are_cut_pins_hold_and_a_node_is_shut_down() {
    let backends = format!("{PAIR}backend many\n server-template s 600 {{b}}\n server keep {{c}}\n");
    let shape = Shape { nodes: 3, ssh: true, pins: true, backends: Some(backends), ..Shape::default() };
    let rig = master_only(Rig::new(shape));
    let (baseline, node) = (rig.states(), &rig.nodes[0]);
    let requests = [(); 2].map(|()| rig.hold_request(node.port, ""));
    let flags = "-z b --change C --drain 200ms --cut-sessions --allow concentration";
    rig.ok(&format!("maint a 'many/s*' {flags} {AT_ONCE}"));
    until("a's request is cut", || requests.iter().filter(|request| is_open(request)).count() == 1);
    rig.origins.release();
    node.reload().unwrap();
    assert_eq!(node.states().unwrap().values().filter(|bits| **bits & 1 == 1).count(), 601);

    rig.edit_inventory(|text| text.replace("leave_rotation", "# leave").replace("join_rotation", "# join"));
    rig.ok(&format!("shutdown -z b --change C {AT_ONCE}"));
    assert!(node.states().is_err());
    rig.ok("verify C");
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert!(rig.states() == baseline && rig.has_no_pins());
}

#[test]
fn a_master_that_does_not_answer_is_not_taken_for_a_stopped_one() {
    let rig = master_only(Rig::with(1, PAIR));
    let node = &rig.nodes[0];
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let watcher = rig.watcher("C", "");
    node.edit_config(|config| config + "nonsense\n").unwrap();
    node.signal("USR2").unwrap();
    watcher.wait_for("a reload failed");
    rig.ok("verify C");
    watcher.stop("TERM").never_says("REPAIRED");

    sh(&node.folder, "mv master.sock away.sock");
    rig.run("status --timeout 500ms").exits(4).says("HAProxy is running").never_says("nothing listens");
    sh(&node.folder, "mv away.sock master.sock");
    node.stop().unwrap();
    rig.run("status").exits(4).says("nothing listens");
}
