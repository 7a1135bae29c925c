//! Crashes, locks, signals and damaged journals.

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use crate::support::*;

const MIXED: &str = "backend web\n server s-up {b} check\n server s-maint {b} check\n server s-drain {b} check\n \
                     server s-off {b} check disabled\n server spare {c} backup\n";

fn mixed() -> Rig {
    let rig = Rig::with(2, MIXED);
    for node in &rig.nodes {
        node.ask("set server web/s-maint state maint; set server web/s-drain state drain").unwrap();
    }
    rig
}

/// Runs the command so that the kernel kills it as its journal grows past `limit` bytes; with
/// `survive`, the write fails instead, as on a full disk. The journal is all that it writes to files.
pub fn with_file_limit(rig: &Rig, line: &str, limit: usize, survive: bool) -> Ran {
    let trap = if survive { "trap '' XFSZ;" } else { "" };
    let script = format!("{trap} exec prlimit --core=0 --fsize={limit} \"$@\"");
    let output = rig.program("sh").args(["-c", &script, "sh", HAFLEET]).args(words(line)).output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    Ran {
        code: output.status.code(),
        all: format!("{stdout}{}", String::from_utf8_lossy(&output.stderr)),
        stdout,
    }
}

/// A byte in the middle of each record from `start` on, where records of slightly different
/// lengths still fall.
pub fn middles(journal: &Path, start: usize) -> Vec<usize> {
    let lengths =
        fs::read_to_string(journal).unwrap().split_inclusive('\n').map(str::len).collect::<Vec<_>>();
    let middle = |end: &mut usize, length: usize| Some(std::mem::replace(end, *end + length) + length / 2);
    lengths.into_iter().scan(0, middle).filter(|middle| *middle > start).collect()
}

#[test]
fn a_crash_at_every_record_resumes_to_the_same_state_and_restores_to_the_baseline() {
    let rig = mixed();
    let baseline = rig.states();
    let (maint, restore) =
        (format!("maint 's-*' --change C {ONE_BY_ONE}"), format!("restore C {ONE_BY_ONE}"));
    let (journal, size) = (rig.journal("C"), || fs::metadata(rig.journal("C")).unwrap().len() as usize);
    rig.ok(&maint);
    let (held, in_rollout, rolled_out) = (rig.states(), middles(&journal, 0), size());
    rig.ok(&restore);
    let in_restore: Vec<_> = middles(&journal, rolled_out).iter().map(|at| at - rolled_out).collect();
    assert!(
        held != baseline && in_rollout.len() >= 12 && in_restore.len() >= 12,
        "{in_rollout:?} {in_restore:?}"
    );
    for round in 0..in_rollout.len().max(in_restore.len()) {
        fs::remove_file(&journal).unwrap();
        let pick = |limits: &[usize]| limits[round.min(limits.len() - 1)];
        assert_eq!(with_file_limit(&rig, &maint, pick(&in_rollout), false).code, None);
        if rig.run("resume C --yes").code != Some(0) {
            assert_eq!(rig.states(), baseline, "a step that was never recorded has changed nothing");
            rig.ok(&maint);
        }
        assert_eq!(rig.states(), held, "round {round}");
        assert_eq!(with_file_limit(&rig, &restore, size() + pick(&in_restore), false).code, None);
        rig.ok("resume C --yes");
        if round < 2 {
            rig.ok(&restore); // it had not been recorded yet
        }
        assert_eq!(rig.states(), baseline, "round {round}");
    }
}

#[test]
fn after_kill_9_there_is_no_stale_lock_and_resume_goes_by_live_state() {
    let rig = mixed();
    let baseline = rig.states();
    let running = rig.spawn("maint 's-*' --change C --reason 'the rebuild' --wave 1 --interval 1h --yes");
    running.wait_for("haproxy-main-01: done");
    rig.run("resume C --yes").exits(5).says("tester@").says("the rebuild").says("since 20");
    running.stop("KILL");
    rig.nodes[0].reload().unwrap();
    rig.ok("resume C --interval 0 --yes").says("taken over from").says("REPAIRED");
    assert_eq!((rig.bits("web/s-up"), rig.bits("web/s-drain")), (vec![1, 1], vec![1, 1]));
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!(rig.states(), baseline);
}

#[test]
fn a_full_disk_stops_writes_to_haproxy() {
    let rig = Rig::with(2, PAIR);
    let maint = format!("maint a --change C {ONE_BY_ONE}");
    rig.ok(&maint);
    let text = fs::read_to_string(rig.journal("C")).unwrap();
    let second_intent = text.rfind("\"event\":\"intent\"").unwrap();
    rig.ok(&format!("restore C {AT_ONCE}"));
    fs::remove_file(rig.journal("C")).unwrap();
    with_file_limit(&rig, &maint, second_intent + 40, true).exits(4).says("File too large");
    assert_eq!(rig.bits("web/a"), [1, 0]);
    rig.ok("resume C --yes");
    assert_eq!(rig.bits("web/a"), [1, 1]);
}

#[test]
fn signals_stop_in_good_order_and_undo_nothing() {
    for (signal, code) in [("INT", 130), ("TERM", 143)] {
        let rig = Rig::with(2, PAIR);
        let running = rig.spawn("maint a --change C --wave 1 --interval 1h --yes");
        running.wait_for("haproxy-main-01: done");
        running
            .stop(signal)
            .exits(code)
            .says("resume C")
            .says("restore C")
            .says("haproxy-main-02: step 1 has not reached it");
        assert_eq!(rig.bits("web/a"), [1, 0]);
    }
}

#[test]
fn a_second_signal_aborts_what_the_first_lets_finish() {
    let rig = Rig::with(1, PAIR);
    rig.edit_inventory(|text| {
        text.replace(
            "pause_config = '",
            "pause_config = 'touch began; while test -e began; do sleep 0.1; done; ",
        )
    });
    let mut running = rig.spawn(&format!("maint a --pause-config {AT_ONCE}"));
    until("the hook runs", || rig.folder.join("began").exists());
    running.signal("INT");
    assert!(running.is_running());
    running.stop("TERM").says("aborted");
    assert_eq!(rig.bits("web/a"), [0]);
}

#[test]
fn rows_of_another_change_are_exit_5_before_any_guard() {
    let rig = Rig::with(2, PAIR);
    rig.ok(&format!("maint a --change FIRST --reason kernel {AT_ONCE}"));
    rig.run(&format!("maint a b --change SECOND {AT_ONCE}"))
        .exits(5)
        .says("FIRST (tester@")
        .says("kernel")
        .says("web/a on haproxy-main-[01-02]");
    rig.run(&format!("ready a {AT_ONCE}")).exits(5);
    rig.run("verify FIRTS").exits(3).says("the known ones are: FIRST");
    rig.edit_inventory(|text| text.replace("name = \"lab\"", "name = \"other\""));
    rig.run("restore FIRST --yes").exits(3).says("belongs to the fleet lab");
    assert_eq!(rig.bits("web/a"), [1, 1]);
}

#[test]
fn damage_is_named_and_left_untouched_and_a_newer_format_is_refused() {
    let rig = Rig::with(1, PAIR);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let (path, mode) =
        (rig.journal("C"), |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777);
    assert_eq!((mode(&path), mode(&rig.state_folder())), (0o600, 0o700));
    let good = fs::read_to_string(&path).unwrap();
    for (bad, complaint) in [
        (good.replace("web/a", "web/b"), "C.jsonl is damaged at line"),
        (good.replace("\"format\":2", "\"format\":3"), "newer hafleet (format 3"),
    ] {
        fs::write(&path, &bad).unwrap();
        for line in ["restore C --yes", "verify C", "report C", "maint b --change OTHER --yes"] {
            rig.run(line).exits(3).says(complaint);
        }
        rig.run("changes").exits(4).says("UNREADABLE");
        assert_eq!(fs::read_to_string(&path).unwrap(), bad);
    }
    fs::write(&path, good.replace('\n', "\r\n").trim_end()).unwrap();
    rig.ok(&format!("restore C {AT_ONCE}"));
    rig.ok("verify C");
}

#[test]
fn the_report_has_the_evidence_and_keeps_a_reason_as_text() {
    let rig = Rig::with(1, PAIR);
    rig.ok(&format!("maint a --change C --reason '<img src=x> | @all' {AT_ONCE}"));
    rig.ok(&format!("restore C {AT_ONCE}"));
    rig.ok("report C")
        .says("**Reason:** `<img src=x> \\| @all`")
        .says("| web/a | haproxy-main-01 | READY | MAINT | READY (restored) |")
        .says(" UTC | wave 1 of 1");
}

#[test]
fn a_journal_of_format_1_opens_whole() {
    let home = tempfile::tempdir().unwrap();
    let run = |line: &str| {
        let fixtures = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/journals");
        Running::start(isolated(HAFLEET, home.path()).env("HAFLEET_STATE_DIR", fixtures).args(words(line)))
            .finish()
            .exits(0)
    };
    let document = run("report FORMAT-1 --json").json().pop().unwrap();
    let stored = fs::read_to_string(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/fixtures/journals/changes/lab/FORMAT-1.jsonl"
    ))
    .unwrap();
    let stored: Vec<_> = stored
        .lines()
        .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["record"].take())
        .collect();
    assert_eq!(document["records"], serde_json::json!(stored));
    let change = &document["change"];
    assert_eq!(
        serde_json::json!([change["phase"], change["steps"], change["rows_held"], change["nodes_down"]]),
        serde_json::json!(["holding", 4, 2, 1])
    );
    run("report FORMAT-1").says("REPAIRED").says("OVERRIDE");
}
