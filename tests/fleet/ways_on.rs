//! There is always a way on: past a holder that hangs, back out after a restore, and back in parts.

use crate::support::{servers::Etcd, terminal::Terminal, *};

#[test]
fn a_paused_rollout_whose_terminal_goes_lets_the_change_go() {
    let rig = Rig::with(3, PAIR);
    let script = format!("TERM=xterm exec {HAFLEET} maint a --change C --wave 1 --interval 1h --yes");
    std::fs::write(rig.folder.join("maint.sh"), format!("stty rows 24 cols 80; {script}")).unwrap();
    let mut socat = rig.program("socat");
    let mut terminal = Running::start(
        socat.args(["EXEC:sh maint.sh,pty,setsid,ctty,stderr", "STDIO"]).stdin(std::process::Stdio::piped()),
    );
    until("the first wave is done", || rig.bits("web/a") == [1, 0, 0]);
    terminal.wait_for("\x1b[?1049h");
    std::io::Write::write_all(terminal.child.stdin.as_mut().unwrap(), b"p").unwrap();
    terminal.wait_for("PAUSED");
    terminal.stop("KILL");
    until("it can be resumed", || rig.run("resume C --interval 0 --yes").code == Some(0));
    assert_eq!(rig.bits("web/a"), [1; 3]);
}

#[test]
fn a_holder_that_hangs_is_taken_over_and_writes_nothing_more() {
    for in_etcd in [false, true] {
        let rig = Rig::with(3, PAIR);
        let _etcd = in_etcd.then(|| Etcd::start(&rig, 1, &[]));
        let stuck = rig.spawn(&format!("maint a --change C {UNTIL_GO}"));
        stuck.wait_for("GATE FAILS");
        rig.run("restore C --yes").exits(5).says("--take-over");
        rig.run("restore C --take-over").exits(3).says("no terminal");
        let mut restore = Terminal::open(&rig, "restore C --take-over --plain");
        restore
            .shows("to take over")
            .press(&format!("{}\r", stuck.child.id()))
            .shows("to go ahead")
            .press("1\r")
            .exits(0);
        rig.go();
        stuck.finish().exits(4).says("taken the change over");
        assert_eq!(rig.bits("web/a"), [0; 3]);
    }
}

#[test]
fn reapply_goes_back_out_with_the_same_steps_and_the_first_baseline() {
    let rig = Rig::with(3, &format!("{PAIR} server c {{d}} check\n"));
    rig.ok(&format!("maint a -z b,c --change C --pause-config {AT_ONCE}"));
    rig.ok(&format!("drain b -z c --change C --gate 'test ! -e bad' {AT_ONCE}"));
    let held = rig.states();
    sh(&rig.folder, "touch bad");
    let restore = rig.spawn(&format!("restore C {UNTIL_GO}"));
    restore.wait_for("GATE FAILS");
    restore.stop("INT").exits(130).says("reapply C");
    rig.ok("reapply C --yes");
    assert_eq!(rig.states(), held);

    rig.ok(&format!("restore C {AT_ONCE}"));
    rig.origins.set_dead(Origin::B, true);
    until("the server is down", || state_column(&rig.nodes[0], "web/a", "srv_op_state") == "0");
    for _ in 0..2 {
        rig.ok("reapply C --yes");
        rig.ok("verify C --holding");
        assert_eq!((rig.states(), rig.nodes_with_file("chef-paused").len()), (held.clone(), 2));
    }
    // It was well when the change began, so it must be well to return.
    rig.run(&format!("restore C --check-timeout 1s {AT_ONCE}")).exits(4).says("still held");
}

#[test]
fn a_shutdown_is_restored_in_part_and_reapplied() {
    let rig = Rig::new(Shape { nodes: 6, backends: Some(PAIR.into()), ..Shape::default() });
    let (baseline, first) = (rig.states(), &rig.nodes[0]);
    rig.ok(&format!("maint a -z b --change C {AT_ONCE}"));
    rig.ok(&format!("shutdown -z b --change C {AT_ONCE}"));
    rig.ok(&format!("restore C --node {} {AT_ONCE}", first.name));
    assert_eq!(
        Vec::from_iter(rig.zone("b").map(|node| node.states().ok().map(|states| states["web/a"]))),
        [Some(0), None]
    );
    rig.ok("reapply C --yes");
    rig.ok("verify C --holding");
    assert!(first.states().is_err());
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!(rig.states(), baseline);
}

#[test]
fn a_part_is_restored_and_a_watcher_keeps_the_rest() {
    let rig = Rig::with(3, PAIR);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let watcher = rig.watcher("C", "");
    rig.run("restore C -z x --yes").exits(3);
    rig.ok("restore C -z c --yes").says("holds the rest. A watcher has it");
    rig.nodes.iter().for_each(|node| node.reload().unwrap());
    watcher.wait_for_many("REPAIRED", 2);
    assert_eq!(rig.bits("web/a"), [1, 0, 1]);
    rig.ok(&format!("restore C -z b,d {AT_ONCE}")).says("C is restored");
    watcher.finish().exits(0);
    assert_eq!(rig.bits("web/a"), [0; 3]);
}
