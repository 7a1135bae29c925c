//! Closed changes: paging through them, pruning them, and the index that keeps them out of the way.

use std::fs;

use crate::support::{servers::Etcd, *};

fn listed(rig: &Rig, flags: &str) -> Vec<String> {
    let document = rig.run(&format!("changes --json {flags}")).json().remove(0);
    document["changes"].as_array().unwrap().iter().map(|it| it["id"].as_str().unwrap().into()).collect()
}

fn close(rig: &Rig, id: &str) {
    rig.ok(&format!("maint b --change {id} --allow empty-backend --yes"));
    rig.ok(&format!("restore {id} --yes"));
}

#[test]
fn closed_changes_are_paged_reopened_and_pruned_in_either_store() {
    for with_etcd in [false, true] {
        let rig = Rig::with(1, "backend web\n server a {b}\n server b {c}\n server c {d}\n");
        let etcd = with_etcd.then(|| Etcd::start(&rig, 1, &[]));
        rig.ok("maint a --change OPEN --yes");
        (1..=22).for_each(|number| close(&rig, &format!("C{number:02}")));
        rig.ok("changes").says("OPEN").says("C03").never_says("C02").says("2 older changes not shown");
        assert_eq!((listed(&rig, "--page 2").join(" "), listed(&rig, "--all").len()), ("C01 C02".into(), 23));

        rig.ok("verify C01");
        rig.ok("report C01").says("restored by");
        rig.ok("reapply C01 --yes");
        rig.run("maint b --change OTHER --yes").exits(5).says("C01");

        rig.run("prune --older-than soon").exits(2).says("soon");
        rig.ok("prune --older-than 2y").says("deleted 0 changes");
        rig.run("prune --older-than 0").exits(3).says("Nothing was changed");
        rig.ok("prune --older-than 0 --dry-run").says("would delete 21 changes");
        rig.ok("prune --older-than 0 --yes").says("deleted 21 changes");
        assert_eq!(listed(&rig, "--all"), ["C01", "OPEN"]);
        rig.run("report C02").exits(3);
        if let Some(etcd) = &etcd {
            // All keys. Those of the deleted changes would be hundreds.
            let count = etcd.call("kv/range", r#"{"key": "AA==", "range_end": "AA==", "count_only": true}"#);
            assert!(
                count
                    .split(r#""count":""#)
                    .nth(1)
                    .unwrap()
                    .split('"')
                    .next()
                    .unwrap()
                    .parse::<u32>()
                    .unwrap()
                    < 40,
                "{count}"
            );
        }
        rig.ok("restore C01 --yes");
        rig.ok("restore OPEN --yes");
        close(&rig, "C02");
        assert_eq!(clients::landings(&rig.nodes[0], "").len(), 3);
    }
}

#[test]
fn an_open_change_is_found_however_it_came_and_whatever_has_become_of_the_index() {
    let rig = Rig::with(1, PAIR);
    rig.ok("maint a --change OPEN --yes");
    let folder = rig.journal("OPEN").parent().unwrap().to_owned();
    let still_claims = || drop(rig.run("ready a --yes").exits(5).says("OPEN"));
    for damage in
        ["rm -r current", "find . -type f ! -name '*.jsonl' -delete", "rm -r current; touch current"]
    {
        still_claims();
        sh(&folder, damage);
        still_claims();
    }
    sh(&folder, "rm current; cp OPEN.jsonl ../../backup");
    rig.ok("restore OPEN --yes");
    rig.ok("status").never_says("OPEN");
    assert!(!folder.join("current/OPEN").exists() && folder.join("current/.scanned").exists());
    sh(&folder, "mv ../../backup OPEN.jsonl");
    rig.ok("status").says("OPEN");
}

#[test]
fn prune_keeps_what_it_cannot_read() {
    let rig = Rig::with(1, PAIR);
    ["GOOD", "BAD"].iter().for_each(|id| close(&rig, id));
    edit(&rig.journal("BAD"), |text| text.replacen("web/b", "web/c", 1));
    let damaged = fs::read(rig.journal("BAD")).unwrap();
    rig.run("prune --older-than 0 --yes").exits(4).says("BAD.jsonl is damaged").says("deleted 1 change ");
    assert_eq!((rig.journal("GOOD").exists(), fs::read(rig.journal("BAD")).unwrap()), (false, damaged));
}

#[test]
fn a_journal_that_is_written_over_its_closed_version_is_held_once_it_is_named() {
    let rig = Rig::with(1, PAIR);
    rig.ok("maint a --change C --yes");
    let saved = fs::read(rig.journal("C")).unwrap();
    rig.ok("restore C --yes");
    rig.ok("status");
    fs::write(rig.journal("C"), saved).unwrap();
    rig.ok("watch C --for 1s");
    assert_eq!(clients::landings(&rig.nodes[0], ""), clients::only([Origin::C]));
    rig.run("ready a --yes").exits(5);
}
