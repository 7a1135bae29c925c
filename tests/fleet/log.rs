//! `log`, in both stores.

use crate::support::{servers::Etcd, *};

#[test]
fn it_has_every_changes_steps_overrides_and_repairs_with_who_and_why() {
    for in_etcd in [false, true] {
        let rig = Rig::with(1, PAIR);
        let _etcd = in_etcd.then(|| Etcd::start(&rig, 1, &[]));
        rig.ok(&format!("drain b --change OLD --reason 'a \x1b[2J disk' {AT_ONCE}"));
        rig.ok(&format!("restore OLD {AT_ONCE}"));
        let mut evacuate = rig.command("evacuate a b --change E --allow empty-backend --reason fire --yes");
        Running::start(evacuate.env("USER", "night")).finish().exits(0);
        rig.nodes[0].reload().unwrap();
        rig.ok("watch E --for 300ms");
        let log = rig.ok("log --since 1h --json").json().remove(0);
        let entries = log["entries"].as_array().unwrap();
        let place =
            |what| entries.iter().position(|it| it["what"].as_str().unwrap().contains(what)).expect(what);
        assert!(
            ["drain b", "restored", "evacuate a b", "OVERRIDE empty-backend", "REPAIRED"]
                .map(place)
                .is_sorted()
        );
        let given = &entries[place("OVERRIDE")];
        assert!(
            given["operator"].as_str().unwrap().starts_with("night") && given["reason"] == "fire",
            "{given}"
        );
        rig.ok("log").says("disk").never_says("\x1b");
        rig.ok("log web/a").says("evacuate").never_says("OLD");
        rig.ok("log --since 0").says("nothing since");
        rig.run("log --since yesterday").exits(2).says("yesterday");
    }
}
