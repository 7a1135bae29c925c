//! Journals that are cut short, moved, unreadable or very long.

use std::fs;

use crate::support::*;

fn held_and_pinned() -> Rig {
    let rig = Rig::new(Shape { pins: true, backends: Some(PAIR.into()), ..Shape::default() });
    rig.ok(&format!("maint a --change C {ONE_BY_ONE}"));
    rig
}

#[test]
fn pins_show_that_a_journal_has_lost_its_last_records() {
    for zeroed in [false, true] {
        let rig = held_and_pinned();
        edit(&rig.journal("C"), |text| {
            let cut = text[..text.rfind("\"intent\"").unwrap()].rfind('\n').unwrap() + 1;
            text[..cut].to_owned() + &"\0".repeat(if zeroed { text.len() - cut } else { 0 })
        });
        rig.run(&format!("restore C {AT_ONCE}"))
            .exits(4)
            .says("haproxy-main-03: pins of C")
            .says("hafleet unpin C");
        assert_eq!(rig.bits("web/a"), [0, 0, 1]);
        rig.ok("unpin C --yes").says("web/a on haproxy-main-03").says("from 1 node");
        rig.ok("resume C --yes");
        assert!(rig.has_no_pins());
    }
}

#[test]
fn the_pins_of_a_journal_that_was_moved_away_are_named_and_can_be_removed() {
    let rig = held_and_pinned();
    rig.ok("unpin C --yes").says("from 0 nodes");
    fs::rename(rig.journal("C"), rig.folder.join("aside")).unwrap();
    rig.ok("doctor").says("pins of C that no journal accounts for");
    rig.run(&format!("ready a {AT_ONCE}")).exits(3).says("hafleet unpin C");
    rig.run(&format!("drain a --change C {AT_ONCE}")).exits(3).says("hafleet unpin C");
    rig.ok("unpin C --dry-run");
    assert!(!rig.has_no_pins());
    rig.ok("unpin C --yes");
    rig.ok(&format!("ready a {AT_ONCE}"));
    rig.nodes.iter().for_each(|node| node.reload().unwrap());
    assert_eq!(rig.bits("web/a"), [0; 3]);
}

#[test]
fn a_journal_that_is_deleted_under_a_watcher_is_an_alarm() {
    let rig = held_and_pinned();
    let watcher = rig.watcher("C", "");
    fs::remove_file(rig.journal("C")).unwrap();
    watcher.finish().exits(4).says("ALARM").says("deleted, moved or cut short");
}

#[test]
fn an_unreadable_journal_blocks_new_steps_but_no_restore() {
    let rig = held_and_pinned();
    fs::write(rig.journal("OTHER"), "garbage\nand more\n").unwrap();
    rig.run(&format!("maint b --node haproxy-main-01 {AT_ONCE}")).exits(3).says("OTHER.jsonl");
    rig.ok(&format!("restore C {AT_ONCE}")).says("its claims are not checked");
    assert_eq!(rig.bits("web/a"), [0; 3]);
}

#[test]
fn the_adhoc_journal_begins_new_volumes_and_keeps_its_holds() {
    // Long names make a long journal of few rows.
    let s = "s".repeat(240);
    let rig = Rig::with(1, &format!("{PAIR} server-template {s} 500 {{d}}\n"));
    rig.ok(&format!("maint a {AT_ONCE}"));
    for _ in 0..12 {
        rig.ok(&format!("drain 'ss*' --allow concentration {AT_ONCE}"));
        rig.ok(&format!("ready 'ss*' {AT_ONCE}"));
    }
    assert!(rig.journal("adhoc").with_extension("jsonl.2").exists());
    assert!(fs::metadata(rig.journal("adhoc")).unwrap().len() < 3 << 20);
    rig.ok("report adhoc --json").says(&format!("\"web/{s}500\""));
    rig.nodes[0].reload().unwrap();
    rig.ok("resume adhoc --yes");
    assert_eq!((rig.bits("web/a"), rig.bits(&format!("web/{s}1"))), (vec![1], vec![0]));
    rig.ok(&format!("restore adhoc {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), [0]);
}
