//! Rows chosen by where they point.

use crate::support::*;

const SLOTS: &str = "backend web\n server s1 127.0.1.1:80\n server s2 127.0.1.2:80\n server s3 [::1]:80\n";

fn swap_slots(node: &LabNode) {
    swap_addresses(node, "127.0.1.1:", "127.0.1.2:");
}

#[test]
fn an_address_is_the_same_machine_in_any_slot() {
    let rig = Rig::with(2, SLOTS);
    swap_slots(&rig.nodes[1]);
    rig.ok("status s1 --addresses").says("at 127.0.1.1:80").says("at 127.0.1.2:80");
    rig.run("maint --address 127.0.1.9 --yes").exits(3).says("the nearest are: 127.0.1.");
    rig.run("maint --address web1 --yes").exits(2);
    rig.run("maint s3 --address 127.0.1.0/24 --yes").exits(3);
    rig.ok(&format!("maint --address 127.0.1.1 --change C {AT_ONCE}"));
    assert_eq!([rig.bits("web/s1"), rig.bits("web/s2")], [[1, 0], [0, 1]]);
    rig.ok("verify C --address 127.0.1.1:80");
    rig.run("verify --address ::1").exits(4);
    rig.ok(&format!("drain 's*' --address '[::1]:80' {AT_ONCE}"));
    assert_eq!(rig.bits("web/s3"), [8, 8]);
}

#[test]
fn a_hold_by_address_follows_the_machine_and_lets_go_of_its_old_slot() {
    for pins in [false, true] {
        let rig = Rig::new(Shape { nodes: 1, pins, backends: Some(SLOTS.into()), ..Shape::default() });
        let slots = || [rig.bits("web/s1")[0], rig.bits("web/s2")[0]];
        rig.ok(&format!("maint --address 127.0.1.1 --change C {AT_ONCE}"));
        swap_slots(&rig.nodes[0]);
        rig.run("verify C").exits(4).says("web/s2");
        rig.ok("resume C --yes");
        assert_eq!(slots(), [0, 1]);
        let watcher = rig.watcher("C", "");
        swap_slots(&rig.nodes[0]);
        watcher.wait_for("no longer held");
        until("it has followed", || slots() == [1, 0] && rig.run("verify C --holding").code == Some(0));
        rig.ok(&format!("restore C {AT_ONCE}"));
        assert!(slots() == [0, 0] && rig.has_no_pins());
    }
}
