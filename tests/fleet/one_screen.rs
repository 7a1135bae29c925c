//! What an operator reads: plans, statuses, closing lines and hints.

use std::collections::BTreeMap;

use crate::support::*;

/// Without what differs from run to run.
fn steady(rig: &Rig, ran: &Ran) -> String {
    let varying = [
        (r"(?m)^\d\d:\d\d:\d\d ", ""),
        (r" --state-dir \S+", ""),
        (r"-i \S+", "-i lab"),
        (r"tester@[^\s,;]+", "you"),
        (r", in \S+s\n", ", in 2s\n"),
    ];
    let text = varying.iter().fold(ran.all.clone(), |text, (from, to)| {
        regex::Regex::new(from).unwrap().replace_all(&text, *to).into()
    });
    assert!(!text.contains(&*rig.folder.to_string_lossy()));
    text
}

fn last_lines(text: &str) -> String {
    text[text.rfind("\ndone: ").unwrap() + 1..].into()
}

#[test]
fn the_change_request_on_77_nodes_reads_as_the_manual_shows_it() {
    let rig = Rig::direct(77);
    let mut shown = BTreeMap::new();
    let mut show = |name: &str, line: &str, cut: fn(&str) -> String| {
        let text = cut(&steady(&rig, &rig.ok(line)));
        assert!(text.lines().count() <= 40, "{text}");
        insta::assert_snapshot!(name, text);
        shown.insert(name.to_owned(), text);
    };
    let whole: fn(&str) -> String = str::to_owned;
    show("plan", &format!("maint {ZONE_B} --change CR-1 --drain 2m --dry-run"), whole);
    show("plan-everywhere", "maint @canary '*-us-east1-b*' --wave 1 --dry-run", whole);
    show("plan-shutdown", "shutdown -z b --change CR-2 --dry-run", whole);
    show("status", "status", whole);
    show("held", &format!("maint {ZONE_B} --change CR-1 --reason 'rebuild b' {AT_ONCE}"), last_lines);
    show("status-held", "status", whole);
    show("verify", "verify CR-1 --holding --no-traffic '*-us-east1-b*'", whole);
    show("plan-restore", "restore CR-1 --wave 1,25% --dry-run", whole);
    show("one-node-back", "restore CR-1 --node haproxy-main-01 --yes", last_lines);
    show("restored", &format!("restore CR-1 {AT_ONCE}"), last_lines);
    assert!(rig.ok("status --full").stdout.lines().count() > 40);
    rig.ok(&format!("maint {ZONE_B} --dry-run --full")).says("canary_web/gke-cny-web").never_says("--full");

    let examples = include_str!("../../docs/guides/zone.md").split("```text\n").skip(1);
    let examples = Vec::from_iter(examples.map(|rest| rest.split("```").next().unwrap()));
    assert!(examples.len() >= 3);
    for example in examples {
        assert!(shown.values().any(|text| text.contains(example)), "no command prints:\n{example}");
    }
}

#[test]
fn hints_point_the_right_way() {
    let rig = Rig::with(3, PAIR);
    rig.run("undo C").exits(2).says("'restore'").never_says("shutdown");
    rig.run("maint a --wait 1m").exits(2).says("'--drain'").never_says("--watch");
    assert_eq!(rig.run("maint --json").exits(2).json()[0]["exit"], 2);
    rig.ok("maint a -z b,c --dry-run").says("2 nodes in 2 waves");
    rig.ok(&format!("shutdown -z b --change S {AT_ONCE}"))
        .says("config management is running")
        .never_says("exited 1");
    rig.ok("doctor").says("shut down by the open change S").never_says("start HAProxy");
}

#[test]
fn diagnostics_show_every_command_and_no_secret() {
    let rig = Rig::with(1, PAIR);
    rig.edit_inventory(|text| text.replace("pause_config = '", "pause_config = 'TOKEN=hunter2; "));
    let ran = rig.ok(&format!("maint a --change C --pause-config -vv --json {AT_ONCE}"));
    assert_eq!(ran.events("ended").len(), 1);
    ran.says("name=haproxy-main-01}: > set server web/a state maint")
        .says("$ hook pause_config")
        .never_says("hunter2");
    rig.ok("status -v").says("connected to").never_says("show stat");
}
