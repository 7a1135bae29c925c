//! The real binary on a terminal.

use std::sync::atomic::Ordering::Relaxed;

use crate::support::{agent::Agent, terminal::Terminal, *};

#[test]
fn the_plan_is_confirmed_by_typing_the_node_count() {
    let rig = Rig::with(3, PAIR);
    let line = "maint a --wave 100% --interval 0";
    Terminal::open(&rig, line)
        .shows("number of nodes (3)")
        .press("y\r")
        .shows("That is not it")
        .press("\r")
        .exits(3);
    Terminal::open(&rig, line).shows("maint a in us-east1-b, us-east1-c, us-east1-d of fleet lab");
    Terminal::open(&rig, line).shows("number of nodes (3)").press("\x03").exits(130);
    assert_eq!(rig.bits("web/a"), [0; 3]);
    Terminal::open(&rig, line)
        .shows("number of nodes (3)")
        .press("3\r")
        .exits(0)
        .shows("done: 3 nodes verified");
    assert_eq!(rig.bits("web/a"), [1; 3]);
}

#[test]
fn pause_next_wave_and_ctrl_c_steer_a_rollout_and_the_summary_stays() {
    let rig = Rig::with(3, PAIR);
    let mut terminal = Terminal::open(&rig, "maint a --change C --interval 1h --yes");
    terminal
        .shows("wave 1 of 3 · next in")
        .press("p")
        .shows("PAUSED")
        .press("?")
        .shows("start the next wave now")
        .press("x");
    rig.nodes[0].reload().unwrap();
    terminal.shows("REPAIRED");
    assert_eq!(rig.bits("web/a"), [1, 0, 0]);
    terminal.press("n").shows("wave 2 of 3 · elapsed").shows("PAUSED").press("p");
    terminal.shows("wave 2 of 3 · next in").press("q").shows("no longer be repaired").press("x");
    terminal.press("\x03").exits(130).shows("INTERRUPTED: 1 of 3 nodes not done").shows("resume C");
    assert_eq!(rig.bits("web/a"), [1, 1, 0]);
}

#[test]
fn a_failed_node_can_be_retried() {
    let rig = Rig::with(2, PAIR);
    rig.edit_inventory(|text| {
        text.replace(
            "pause_config = '",
            "pause_config = 'printf \"\\033]0;owned\\007\\033[2J\"; test -e $HOME/fixed || exit; ",
        )
    });
    let mut terminal = Terminal::open(&rig, &format!("maint a --pause-config {ONE_BY_ONE}"));
    terminal.shows("✗ 1 failed").shows("r retries");
    sh(&rig.folder, "touch fixed");
    terminal.press("r").exits(0);
    assert_eq!(rig.bits("web/a"), [1, 1]);
    assert!(
        !String::from_utf8_lossy(&terminal.bytes.lock().unwrap()).contains("\x1b]0;"),
        "a hook's escape reached the terminal"
    );
}

#[test]
fn a_frozen_terminal_stalls_no_repair_and_a_signal_restores_it() {
    let rig = Rig::with(2, PAIR);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let mut terminal = Terminal::sized(&rig.command("watch"), 400, 120);
    terminal.shows("2 held").frozen.store(true, Relaxed);
    // Each resize redraws everything, which soon fills the terminal's buffer.
    for round in 0..40 {
        terminal
            .master
            .resize(portable_pty::PtySize { rows: 120, cols: 400 - round % 2, ..Default::default() })
            .unwrap();
        rig.nodes[0].reload().unwrap();
        until("the hold is back", || rig.bits("web/a") == [1, 1]);
    }
    terminal.frozen.store(false, Relaxed);
    kill(terminal.pid(), "TERM");
    terminal.exits(143).shows("Only a running watcher repairs");
}

#[test]
fn a_watch_outlives_its_terminal() {
    let rig = Rig::with(1, PAIR);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    // socat gives it a terminal, and takes that away when it is killed.
    let script = format!("echo $$ > watcher; TERM=xterm exec {HAFLEET} watch --for 1m");
    std::fs::write(rig.folder.join("watch.sh"), script).unwrap();
    let terminal = Running::start(
        rig.program("socat")
            .args(["EXEC:sh watch.sh,pty,setsid,ctty,stderr", "OPEN:/dev/null,ignoreeof!!STDOUT"]),
    );
    terminal.wait_for("\x1b[?1049h");
    terminal.stop("KILL");
    for _ in 0..3 {
        rig.nodes[0].reload().unwrap();
        until("the hold is back", || rig.bits("web/a") == [1]);
    }
    rig.ok(&format!("restore C {AT_ONCE}"));
    let pid = sh(&rig.folder, "cat watcher");
    until("it ends", || {
        !sh(&rig.folder, &format!("ps -o stat= -p {} || true", pid.trim())).starts_with(['S', 'R'])
    });
}

#[test]
fn a_slow_key_raises_a_banner() {
    let rig = Rig::new(Shape { nodes: 2, ssh: true, backends: Some(PAIR.into()), ..Shape::default() });
    let agent = Agent::install(&rig, "ed25519");
    let mut terminal = Terminal::open(&rig, &format!("maint a --watch {AT_ONCE}"));
    terminal.shows("2 held");
    agent.token.lock().unwrap().delay = std::time::Duration::from_secs(3);
    rig.relay.as_ref().unwrap().cut();
    terminal.shows(">>>  TOUCH YOUR KEY (4 OF ").shows("? 2 unknown").shows("2 held").press("qq").exits(0);
}

#[test]
fn live_status_filters_opens_a_node_survives_tiny_windows_and_obeys_no_color() {
    let rig = Rig::with(3, PAIR);
    let mut terminal = Terminal::sized(rig.command("status --live").env("NO_COLOR", "1"), 80, 24);
    terminal
        .shows("3 serving")
        .press("/east1-c\r")
        .shows("1-1 of 1")
        .press("\r")
        .shows("haproxy-main-02 · us-east1-c")
        .shows("web/a")
        .press("\r");
    for (rows, cols) in [(2, 3), (24, 80)] {
        let drawn = terminal.bytes.lock().unwrap().len();
        terminal.master.resize(portable_pty::PtySize { rows, cols, ..Default::default() }).unwrap();
        until("it has drawn again", || terminal.bytes.lock().unwrap().len() > drawn + 60);
    }
    rig.nodes[2].stop().unwrap();
    terminal.shows("? 1 unknown");
    assert!(!String::from_utf8_lossy(&terminal.bytes.lock().unwrap()).contains("38;5;"));
    terminal.press("q").exits(4).shows("UNKNOWN haproxy-main-03");
}

#[test]
fn live_status_shows_a_backend_with_no_server_left_and_the_errors_that_follow() {
    let rig = Rig::with(2, PAIR);
    let _traffic = rig.traffic(rig.entrances(), 40);
    let mut terminal = Terminal::sized(&rig.command("status --live"), 80, 24);
    terminal.shows("2 serving");
    for node in &rig.nodes {
        node.ask("set server web/a state maint; set server web/b state drain").unwrap();
    }
    terminal.shows("∅ 2 no server").shows("no server left in web");
    terminal.press("b").shows(" 100  no server on 2").shows("MAINT on 2").shows("DRAIN on 2");
    terminal.press("q").exits(0);
}

#[test]
fn the_demo_runs_without_a_terminal() {
    let home = tempfile::tempdir().unwrap();
    let demo = Running::start(isolated(HAFLEET, home.path()).arg("demo")).finish().exits(0);
    demo.says("--allow concentration")
        .says("wave 4 of 4")
        .says("REPAIRED")
        .says("CR-1 is restored")
        .says("and 0 failed");
}
