//! `apply`, and going on with a runbook or backing out of it.

use std::fs;

use crate::support::{servers::Etcd, terminal::Terminal, *};

pub const APPLY: &str = "apply r.toml --change C --yes";
/// Logs its step, and waits for the file `go`.
const WAITS: &str = "echo $HAFLEET_STEP >> log; until [ -e go -o ! -e log ]; do sleep 0.02; done";

fn pair() -> Rig {
    Rig::with(2, PAIR)
}

#[test]
fn the_shipped_zone_rebuild_runs_approved_over_ssh_through_a_reload_and_fails_no_request() {
    let rig = Rig::new(Shape { nodes: 6, ssh: true, pins: true, quick_checks: true, ..Shape::default() });
    rig.shipped_runbook("rebuild-zone.toml");
    rig.script("rebuild-cluster", &format!("[ \"$1\" = b ] || exit; {WAITS}"));
    rig.wants_two_approvals();
    rig.edit_inventory(|text| text + "[gates]\nwindow = \"100ms\"\n");
    rig.ok("plan rebuild-zone.toml --change C --set zone=b --out plan");
    rig.ok("approve plan --key alice");
    rig.ok("approve plan --key bob");
    let (baseline, traffic) = (rig.states(), rig.traffic(rig.entrances(), 50));
    let apply = rig.spawn("apply plan --yes");
    until("the rebuild runs", || !rig.logged().is_empty());
    let hits = rig.origins.hits(Origin::B);
    rig.origins.set_dead(Origin::B, true);
    rig.zone("b").for_each(|node| node.reload().unwrap());
    rig.ok("verify C --holding --no-traffic '*-us-east1-b*'").says("NOT OVER");
    rig.go();
    apply.finish().exits(4).says("resume C --confirm look");
    assert_eq!(rig.origins.hits(Origin::B), hits);
    rig.origins.set_dead(Origin::B, false);
    rig.ok("resume C --confirm look --yes").says("C is restored");
    assert!(rig.states() == baseline && rig.has_no_pins() && rig.nodes_with_file("chef-paused").is_empty());
    assert_eq!((traffic.stop().1, rig.logged().len()), (0, 1));
    let report = rig
        .ok("report C")
        .says("alice (SHA256:")
        .says("bob (SHA256:")
        .says("To undo:")
        .never_says("NOT DONE");
    assert_eq!(report.all.matches("passed on 6 nodes").count(), 2);
}

#[test]
fn the_shipped_shutdown_keeps_its_zone_down_while_it_waits_for_its_answer_on_the_screen() {
    let rig = Rig::new(Shape { quick_checks: true, ..Shape::default() });
    rig.shipped_runbook("shut-down-zone.toml");
    let (baseline, line) =
        (rig.states(), "apply shut-down-zone.toml --change C --set zone=b --set others=c,d --yes");
    let mut command = rig.command(&line.replace("shut-", &format!("{}/shut-", rig.folder.display())));
    let mut screen = Terminal::sized(command.arg("--poll=100ms"), 100, 30);
    screen.shows("the runbook is waiting").shows("✓ idle  ▶ work  · back");
    let node = rig.zone("b").next().unwrap();
    assert!(node.states().is_err());
    node.start().unwrap();
    until("it is stopped again", || node.states().is_err());
    screen.press("\r\r\ryse\ryes\r").exits(0);
    assert!(rig.states() == baseline && rig.nodes_with_file("out-of-rotation").is_empty());
}

#[test]
fn the_shipped_upgrade_rolls_one_node_and_then_all() {
    let rig = Rig::with(2, PAIR);
    rig.shipped_runbook("upgrade-haproxy.toml");
    rig.script("apt-cache", "[ \"$2\" = haproxy=1:3.2~rc ]");
    rig.script("apt-get", "[ -e $HOME/$HAFLEET_NODE/out-of-rotation ] && echo $HAFLEET_NODE $3 >> $HOME/log");
    let run = |line: &str| {
        let path = format!("{}:{}", rig.folder.display(), std::env::var("PATH").unwrap());
        Running::start(rig.command(line).env("PATH", path)).finish()
    };
    let apply = "apply upgrade-haproxy.toml --change C --set first=haproxy-main-02 --yes --set version";
    run(&format!("{apply}=9")).exits(3).says("--check has failed");
    run(&format!("{apply}=1:3.2~rc")).exits(4).says("at step 3 of 4 (look)");
    run("changes").says("unfinished, step 3 of 4 (look)");
    run("prune --older-than 0 --yes").exits(0).says("deleted 0");
    run("resume C --confirm look --yes").exits(0);
    assert_eq!(rig.logged(), ["02", "01", "02"].map(|node| format!("haproxy-main-{node} haproxy=1:3.2~rc")));
    assert!(rig.nodes_with_file("out-of-rotation").is_empty());
}

#[test]
fn holds_are_repaired_during_a_command_and_a_wait_and_values_stay_text() {
    let rig = pair();
    let run = format!("work run printf %s \"$HAFLEET_PARAM_NOTE\" > note; {WAITS}");
    rig.runbook(
        &["note"],
        &["out do maint a --reason {note} --gate 'test -e r.toml'", &run, "pause wait 1h", "back do restore"],
    );
    let (note, elsewhere) = ("it's $(touch x); `y` {note} \"--allow\"", rig.folder.join("elsewhere"));
    fs::create_dir(&elsewhere).unwrap();
    let mut command = rig.command("apply ../r.toml --change C --yes --set");
    let apply = Running::start(command.arg(format!("note={note}")).current_dir(elsewhere));
    until("the command runs", || !rig.logged().is_empty());
    rig.nodes[0].reload().unwrap();
    apply.wait_for("haproxy-main-01: REPAIRED");
    rig.go();
    apply.wait_for("[3/4] pause");
    rig.nodes[1].reload().unwrap();
    apply.wait_for("haproxy-main-02: REPAIRED");
    apply.stop("TERM").exits(143);
    assert_eq!(
        (rig.bits("web/a"), fs::read_to_string(rig.folder.join("note")).unwrap()),
        (vec![1; 2], note.into())
    );
    assert_eq!(rig.ok("changes --json").json()[0]["changes"][0]["reason"], note);
    rig.ok(&format!("restore C {AT_ONCE}"));
    rig.run("resume C --yes").exits(4).says("given up");
    assert_eq!(rig.bits("web/a"), [0; 2]);
    rig.ok(&format!("reapply C {AT_ONCE}"));
    rig.run("resume C --yes").exits(4).says("given up");
    rig.ok("report C").says("GIVEN UP at step 3 of 4");
}

#[test]
fn a_colleague_goes_on_from_etcd_and_repeats_no_command_that_has_finished() {
    let rig = pair();
    let _etcd = Etcd::start(&rig, 1, &[]);
    let (logs, waits) = ("run echo $HAFLEET_STEP >> log", format!("slow run {WAITS}"));
    rig.runbook(
        &[],
        &[&format!("first {logs}"), "out do maint a", &waits, &format!("last {logs}"), "back do restore"],
    );
    sh(&rig.folder, "mkdir old; mv r.toml old; ln -s ../log ../go old; touch log");
    let apply = rig.spawn("apply old/r.toml --change C --yes");
    until("the command runs", || rig.logged().len() == 2);
    apply.stop("KILL");
    let colleague = |line: &str| {
        Running::start(rig.command(line).env("HAFLEET_STATE_DIR", rig.folder.join("other"))).finish()
    };
    colleague("restore C --yes --take-over").exits(3).says("still running");
    rig.go();
    until("the command has ended", || !colleague("restore C --take-over").all.contains("still running"));
    sh(&rig.folder, "mv old new");
    colleague("resume C --yes --take-over").exits(3).says("--folder");
    colleague("resume C --yes --take-over --folder new").exits(3).says("--unknown-run");
    colleague("resume C --yes --take-over --folder new --unknown-run done").exits(0);
    assert_eq!(
        (rig.logged(), rig.bits("web/a")),
        (["first", "slow", "last"].map(String::from).into(), vec![0; 2])
    );
}

#[test]
fn no_command_runs_on_the_word_of_an_old_verify_or_after_a_failed_gate() {
    let rig = Rig::with(1, FOUR);
    let steps = [
        "out do maint a --gate 'test -e go' --gate-timeout 0 --soak 0",
        "idle do verify --no-traffic b",
        "ask confirm Go?",
    ];
    rig.runbook(&[], &[&steps[..], &["work run echo ran >> log; test -e works"]].concat());
    rig.ok(&format!("maint b --change D {AT_ONCE}"));
    rig.run(APPLY).exits(4).says("at step 1 of 4 (out)");
    rig.run("verify C").exits(4);
    rig.run("resume C --yes --confirm ask").exits(3).says("has asked no question");
    rig.run("resume C --yes --gate true").exits(4).says("GATE FAILS");
    rig.go();
    rig.run("resume C --yes --watch --for 100ms").exits(4).says("nobody has answered");
    rig.run(APPLY).exits(3).says("`resume C` goes on");
    rig.ok(&format!("restore D {AT_ONCE}"));
    rig.run("resume C --yes --confirm ask --timeout 1s").exits(4).says("NOT VERIFIED");
    assert!(rig.logged().is_empty());
    rig.ok(&format!("reapply D {AT_ONCE}"));
    rig.run("resume C --yes --confirm ask").exits(4).says("the command has failed: exit status 1");
    fs::write(rig.folder.join("works"), "").unwrap();
    rig.ok("resume C --yes").says("C is open, and holding");
    assert_eq!(rig.logged().len(), 2);
}

#[test]
fn a_runbook_goes_no_further_while_an_operator_has_taken_back_what_it_asked_for() {
    let rig = Rig::with(2, FOUR);
    rig.runbook(
        &[],
        &["out do maint a", "light do weight 0 b", "ask confirm Go?", "work run echo ran >> log"],
    );
    rig.run(APPLY).exits(4);
    let by_hand = |line: &str| drop(rig.ok(&format!("{line} --change C {AT_ONCE}")));
    let is_stopped = |why| drop(rig.run("resume C --confirm ask --yes").exits(4).says(why));
    for (loosens, mends) in [("ready a", "maint a"), ("drain a", "maint a c"), ("weight 100 b", "weight 0 b")]
    {
        by_hand(loosens);
        is_stopped("by hand, and the runbook has asked for");
        by_hand(mends);
    }
    rig.ok("release C --node haproxy-main-02 --yes");
    is_stopped("haproxy-main-02: ");
    assert!(rig.logged().is_empty());
    rig.unlist_last_node();
    rig.ok("resume C --confirm ask --yes");
    assert_eq!(rig.logged(), ["ran"]);
}

#[test]
fn a_runbook_goes_on_after_a_restore_and_a_roll_and_its_failed_roll_is_undone() {
    let rig = Rig::with(2, FOUR);
    let roll = "roll do roll '[cd]' --drain 0 --run 'echo $HAFLEET_SERVER >> log; test -e go' --undo-run 'echo undo >> log'";
    let steps = [
        "a do maint a",
        "one do restore --node haproxy-main-01",
        "all do restore",
        roll,
        "b do drain b --node haproxy-main-02",
    ];
    rig.runbook(&[], &[&steps[..], &["held do verify --holding"]].concat());
    rig.run(APPLY).exits(4).says("the roll is undone");
    assert_eq!(rig.bits("web/c"), [0; 2]);
    rig.go();
    rig.ok("resume C --yes");
    assert_eq!(rig.logged(), ["c", "undo", "c", "d"]);
    assert_eq!(["web/a", "web/b", "web/d"].map(|row| rig.bits(row)), [[0, 0], [0, 8], [0, 0]]);
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!((rig.bits("web/b"), rig.logged().len()), (vec![0; 2], 4));
}

#[test]
fn the_report_has_the_rows_of_every_round() {
    let rig = Rig::with(1, FOUR);
    rig.runbook(&[], &["1 do maint a", "2 do restore", "3 do maint b", "4 do restore"]);
    rig.ok(APPLY);
    rig.ok("report C").says("web/a, web/b");
}

#[test]
fn neither_a_question_nor_a_command_gets_what_was_typed_before_it() {
    let rig = Rig::with(1, FOUR);
    let apply =
        |change: &str| format!("apply {}/r.toml --change {change} --yes --plain", rig.folder.display());
    rig.runbook(&[], &[&format!("work run {WAITS}"), "look confirm Is it well?"]);
    let mut screen = Terminal::sized(&rig.command(&apply("C")), 200, 50);
    until("the command runs", || !rig.logged().is_empty());
    screen.press("yes\r").shows("running\nyes");
    rig.go();
    screen.shows("Type yes or no").press("no\r").exits(4).shows("the answer is no");
    rig.runbook(&[], &["work run read password < /dev/tty"]);
    Terminal::sized(&rig.command(&apply("D")), 200, 50).exits(4).shows("the terminal");
}

#[test]
fn a_plan_that_has_moved_to_etcd_does_not_run_again_from_files() {
    let rig = Rig::with(1, FOUR);
    let _etcd = Etcd::start(&rig, 1, &[]);
    rig.runbook(&[], &["work run echo ran >> log"]);
    for line in ["plan r.toml --change C --out plan", "apply plan --yes --local-store", "migrate C"] {
        rig.ok(line);
    }
    rig.run("apply plan --yes --local-store").exits(3).says("a plan runs once");
}

#[test]
fn a_command_waits_again_for_a_drain_that_a_reload_has_undone() {
    let rig = Rig::with(1, STICKY_PAIR);
    rig.runbook(
        &[],
        &["out do drain a --wait 300ms", "again do drain a", "look confirm Go?", "work run echo ran >> log"],
    );
    rig.run(APPLY).exits(4);
    rig.nodes[0].reload().unwrap();
    let _request = rig.hold_request(rig.nodes[0].port, "cookie: S=a\r\n");
    rig.run("resume C --confirm look --yes").exits(4);
    assert!(rig.logged().is_empty());
    rig.origins.release();
    rig.ok("resume C --yes --wait 30s");
    assert_eq!(rig.logged(), ["ran"]);
}
