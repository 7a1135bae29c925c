//! Large nodes, of which a wait and a watch read only what the change touches.

use crate::support::*;

fn large(backends: &str) -> Rig {
    Rig::with(1, &format!("{backends}backend bulk\n server-template s 3000 {{c}}\n"))
}

fn whole_reads(output: &str) -> usize {
    output.lines().filter(|line| line.ends_with("> show stat")).count()
}

#[test]
fn a_watch_of_a_large_node_reads_its_own_backends_and_still_sees_drift() {
    let rig = large(PAIR);
    rig.ok(&format!("maint web/a --change C {AT_ONCE}"));
    let watcher = rig.watcher("C", "-vv");
    watcher.wait_for_many("> show servers state web", 2);
    assert_eq!(whole_reads(&watcher.output()), 1, "{}", watcher.output());
    rig.nodes[0].ask("set server web/a state ready").unwrap();
    watcher.wait_for("REPAIRED");
    rig.nodes[0].reload().unwrap();
    watcher.wait_for_many("REPAIRED", 2);
    assert_eq!(rig.bits("web/a"), [1]);
}

#[test]
fn a_watch_by_address_sees_its_machine_turn_up_in_another_backend() {
    let rig = large("backend web\n server a 127.0.3.1:80\n server b {c}\n");
    rig.ok(&format!("maint --address 127.0.3.1 --change C {AT_ONCE}"));
    let watcher = rig.watcher("C", "-vv");
    rig.nodes[0].ask("set server bulk/s7 addr 127.0.3.1").unwrap();
    watcher.wait_for("holding new rows");
    until("it is held", || rig.bits("bulk/s7") == [1]);
}

#[test]
fn a_wait_on_a_large_node_counts_the_sessions_of_a_tracker_in_another_backend() {
    let rig = large(
        "backend web\n server a {b} track checked/a\nbackend checked\n server a {b} check\n server b {c}\n",
    );
    let held = rig.hold_request(rig.nodes[0].port, "");
    let drain =
        rig.spawn(&format!("drain checked/a --change C --wait 60s --allow empty-backend -vv {AT_ONCE}"));
    drain.wait_for_many("> show stat web 6 -1", 10).wait_for("waiting: 1");
    assert!(whole_reads(&drain.output()) < 8, "{}", drain.output());
    rig.origins.release();
    assert!(response(held).contains("200"));
    drain.finish().exits(0);
}

#[test]
fn a_backend_that_has_a_frontends_name_is_waited_for_all_the_same() {
    let rig = large(&format!(
        "{PAIR}frontend twin\n default_backend twin\nbackend twin\n server a {{b}} check\n server b {{c}}\n"
    ));
    let baseline = rig.states();
    rig.ok(&format!("maint a --change C --drain 5s {AT_ONCE}"));
    assert_eq!((rig.bits("twin/a"), rig.bits("web/a")), (vec![1], vec![1]));
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!(rig.states(), baseline);
}
