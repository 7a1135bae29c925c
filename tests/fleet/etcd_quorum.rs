//! One member of an etcd cluster cannot say who owns a change.

use serde_json::Value;

use crate::support::{servers::Etcd, *};

/// The seconds left of the longest lease.
fn longest_lease(etcd: &Etcd) -> u64 {
    let ask = |path, body: &str| -> Value {
        serde_json::from_str(etcd.call(path, body).split_once("\r\n\r\n").unwrap().1).unwrap()
    };
    let left = |lease: &Value| ask("lease/timetolive", &lease.to_string())["TTL"].as_str()?.parse().ok();
    ask("lease/leases", "{}")["leases"].as_array().into_iter().flatten().filter_map(left).max().unwrap_or(0)
}

#[test]
fn a_watcher_that_wakes_writes_nothing_on_the_word_of_one_member_in_three() {
    let rig = Rig::with(1, PAIR);
    let etcd = Etcd::start(&rig, 3, &[]);
    let watcher = rig.spawn(&format!("maint a --change C --watch {AT_ONCE}"));
    watcher.wait_for("watch by");
    watcher.signal("STOP");
    rig.nodes[0].reload().unwrap();
    until("the watcher has slept through two renewals", || longest_lease(&etcd) <= 4);

    // For all that the first member knows, the others have given the change to somebody else.
    let others = || etcd.members[1..].iter().flat_map(|(_, running)| running);
    others().for_each(|member| member.signal("STOP"));
    watcher.signal("CONT");
    watcher.wait_for("cannot use etcd");
    assert_eq!(rig.bits("web/a"), [0], "{}", watcher.output());

    others().for_each(|member| member.signal("CONT"));
    until("the hold is back", || rig.bits("web/a") == [1]);
}
