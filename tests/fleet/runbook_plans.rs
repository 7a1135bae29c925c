//! `plan`: what it shows, what it finds, and when a saved one is stale.

use std::fs;

use crate::support::*;

#[test]
fn each_step_is_planned_from_what_the_earlier_ones_leave_and_nothing_is_written() {
    let rig = Rig::pinned(2, PAIR);
    let baseline = rig.states();
    rig.runbook(
        &[],
        &["a do maint a --wave 1 --interval 5m", "back do restore", "b do drain b", "pause wait 10m"],
    );
    let plan =
        rig.ok("plan r.toml --change C").says("MAINT -> READY, 2 rows").says("web: b 100% -> a 50% + b 50%");
    plan.says("To undo: restore returns 2 rows on 2 nodes")
        .says("To undo: nothing is held")
        .says("about 15m");
    rig.ok("plan r.toml --markdown")
        .says("| 4 | pause | wait 10m | about 10m | restore returns 2 rows on 2 nodes |");
    rig.runbook(&[], &["a do maint a", "b do maint b"]);
    let plan = rig.run("plan r.toml --json --out plan").exits(3).says("b: web would have no usable server");
    assert_eq!(plan.json()[0]["steps"][0]["refusals"], serde_json::json!([]));
    rig.run("apply r.toml --yes").exits(3);
    assert!(
        rig.states() == baseline
            && rig.has_no_pins()
            && !rig.state_folder().exists()
            && !rig.folder.join("plan").exists()
    );
}

#[test]
fn what_would_fail_hours_in_is_found_before_the_first_write() {
    let rig = Rig::new(Shape { nodes: 2, ssh: true, backends: Some(FOUR.into()), ..Shape::default() });
    let nobody = rig.ports.take().unwrap();
    rig.edit_inventory(|text| text.replace("resume_config = '", "resume_config = 'no-such-chef; "));
    rig.edit_inventory(|text| text + &format!("\n[prometheus]\nurl = \"http://127.0.0.1:{nobody}\"\n"));
    fs::write(rig.folder.join("unrunnable"), "").unwrap();
    let steps = [
        ("do maint nosuch", "no row matches \"nosuch\""),
        ("do verify --no-traffic b", "b would still take requests"),
        (
            "do drain b --gate 'no-such-gate | cat'",
            "needs `no-such-gate`, which is no program on this machine",
        ),
        ("run ./unrunnable", "needs `./unrunnable`"),
        ("run if true; then", "is not valid sh"),
        ("do maint b --pause-config", "the hook resume_config needs `no-such-chef`, which is no program"),
        ("do roll c --run true", "a roll ends by restoring its whole change"),
        ("do restore --gate-query up", "the query `up` failed"),
        ("do verify --holding", "nothing is held by then"),
        ("do roll-nodes --in-rotation --run no-such-apt", "needs `no-such-apt`"),
    ];
    let lines = Vec::from_iter(steps.iter().zip(1..).map(|((step, _), at)| format!("s{at} {step}")));
    rig.runbook(
        &[],
        &Vec::from_iter(["first do maint a"].into_iter().chain(lines.iter().map(String::as_str))),
    );
    for line in ["plan r.toml", "apply r.toml --yes"] {
        let said = rig.run(line).exits(3).never_says("  first:").all;
        for ((_, cause), at) in steps.iter().zip(1..) {
            assert!(
                said.lines().any(|it| it.starts_with(&format!("  s{at}: ")) && it.contains(cause)),
                "{cause}: {said}"
            );
        }
    }
    assert_eq!(rig.bits("web/a"), [0; 2]);
}

#[test]
fn a_step_that_cannot_be_one_is_refused_with_its_line() {
    let rig = Rig::with(1, PAIR);
    for (step, cause) in [
        ("watch", "`watch` cannot be a step"),
        ("miant a", "did you mean `maint`?"),
        ("maint a --change D", "--change is about a whole run"),
        ("maint a --dry-run", "--dry-run is about a whole run"),
        ("maint a -i other", "--inventory is about a whole run"),
        ("restore C", "a step names no change"),
        ("maint a --drain soon", "is not a duration"),
        ("maint a --allow unapproved", "cannot approve itself"),
        ("maint @nosuch", "no group `nosuch`"),
    ] {
        rig.runbook(&[], &["first run touch ran", &format!("bad do {step}")]);
        rig.run("apply r.toml --yes").exits(2).says("r.toml:8: ").says(cause);
    }
    rig.run("plan /dev/zero").exits(2).says("limit of 1 MiB");
    assert!(!rig.folder.join("ran").exists());
}

#[test]
fn a_saved_plan_is_stale_when_its_nodes_rows_or_addresses_differ_and_not_after_a_reload() {
    let rig = Rig::with(3, FOUR);
    rig.runbook(&["row"], &["out do maint {row}*"]);
    let whole = rig.unlist_last_node();
    rig.ok("plan r.toml --change C --set row=a --out plan");
    rig.run("plan r.toml --set row=a --out r.toml").exits(2).says("is no plan");
    fs::remove_file(rig.folder.join("r.toml")).unwrap();
    let is_stale = |difference| drop(rig.run("apply plan --yes").exits(3).says("stale").says(difference));
    let node = &rig.nodes[0];
    reconfigure(node, "127.0.1.1:80", "127.0.1.9:80");
    is_stale("out: now also web/a at 127.0.1.9:80 (haproxy-main-01)");
    reconfigure(node, "server a 127.0.1.9:80", "server a 127.0.1.1:80\n server a2 127.0.1.8:80");
    is_stale("out: now also web/a2");
    reconfigure(node, "server a2", "server e");
    rig.edit_inventory(|_| whole);
    is_stale("(haproxy-main-03)");
    rig.unlist_last_node();
    rig.nodes[1].ask("set server web/b health down").unwrap();
    rig.run("apply plan --yes --set row=b").exits(2);
    assert_eq!(rig.bits("web/a"), [0; 3]);
    rig.ok("apply plan --yes");
    assert_eq!(rig.bits("web/a"), [1, 1, 0]);
}

#[test]
fn the_plan_follows_trackers() {
    let rig = Rig::with(1, &format!("{PAIR}backend other\n server t {{b}} track web/a\n server u {{c}}\n"));
    rig.runbook(&[], &["light do weight 0 web/a", "idle do verify --no-traffic web/a"]);
    rig.run("plan r.toml").exits(3).says("t would still take requests");
    rig.runbook(&[], &["out do maint web/a", "in do ready other/t"]);
    rig.run("plan r.toml").exits(3).says("ready has no effect on other/t");
}

#[test]
fn a_later_step_of_a_saved_plan_does_not_shrink_with_the_fleet() {
    let rig = Rig::with(2, FOUR);
    rig.runbook(&[], &["look confirm Go?", "out do maint a", "work run echo ran >> log"]);
    rig.ok("plan r.toml --change C --out plan");
    rig.run("apply plan --yes").exits(4);
    let whole = rig.unlist_last_node();
    rig.run("resume C --confirm look --yes").exits(4).says("--allow stale-plan");
    rig.edit_inventory(|_| whole);
    reconfigure(&rig.nodes[1], "server a ", "server e ");
    rig.run("resume C --yes").exits(3).says("the plan has web/a at 127.0.1.1:80");
    assert!(rig.logged().is_empty());
    rig.ok("resume C --yes --allow stale-plan");
}

#[test]
fn nor_does_a_later_roll() {
    let rig = Rig::with(2, FOUR);
    rig.runbook(&[], &["look confirm Go?", "deploy do roll a --run true", "work run echo ran >> log"]);
    rig.ok("plan r.toml --change C --out plan");
    rig.run("apply plan --yes").exits(4);
    rig.unlist_last_node();
    rig.run("resume C --confirm look --yes").exits(4).says("--allow stale-plan");
    assert!(rig.logged().is_empty());
}
