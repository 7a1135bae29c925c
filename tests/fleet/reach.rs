//! Nodes that lack socat, an admin socket or sshd.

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
