//! Holding states through reloads, restarts, drift and new arrivals.

use std::{fs, process::Stdio};

use crate::support::*;

fn held(shape: Shape) -> Rig {
    let rig = Rig::new(Shape { backends: Some(PAIR.into()), ..shape });
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig
}

fn repaired(rig: &Rig) {
    until("every hold is back", || rig.bits("web/a").iter().all(|bits| *bits == 1));
}

#[test]
fn reloads_are_repaired_singly_back_to_back_and_all_at_once_and_no_old_worker_lingers() {
    for master in [true, false] {
        let rig = held(Shape { nodes: 6, ssh: true, master, ..Shape::default() });
        let watcher = rig.watcher("C", "--json");
        rig.origins.take_log();
        let traffic = rig.traffic(vec![rig.nodes[0].port], 1000);
        rig.nodes[0].reload().unwrap();
        watcher.wait_for("\"repaired\"");
        drop(traffic);
        rig.nodes[1].reload().and_then(|()| rig.nodes[1].reload()).unwrap();
        repaired(&rig);
        let workers: Vec<_> =
            rig.nodes.iter().map(|node| lab::eventually(|| node.worker()).unwrap()).collect();
        rig.nodes.iter().for_each(|node| node.signal("USR2").unwrap());
        until("all have reloaded", || {
            rig.nodes.iter().zip(&workers).all(|(node, old)| node.worker().is_ok_and(|new| new != *old))
        });
        repaired(&rig);
        until("the old workers are gone", || {
            rig.nodes.iter().all(|node| {
                node.ask_master("show proc").is_ok_and(|list| list.matches(" worker ").count() == 1)
            })
        });
        watcher.wait_for_many("\"repaired\"", 8);
        let repairs = watcher.stop("INT").exits(130).events("repaired");
        assert!(repairs.iter().all(|repair| repair["cause"] == "reload"), "{repairs:?}");
        rig.ok("report C").says("REPAIRED 1 row after reload, exposure at most");
    }
}

#[test]
fn the_recorded_exposure_is_an_upper_bound() {
    let rig = held(Shape { nodes: 1, master: false, ..Shape::default() });
    let watcher = rig.watcher("C", "--json");
    let _traffic = rig.traffic(rig.entrances(), 500);
    watcher.signal("STOP");
    rig.origins.take_log();
    rig.nodes[0].reload().unwrap();
    until("requests leak", || rig.origins.hits(Origin::B) > 100);
    rig.nodes[0].reload().unwrap();
    let leaks: Vec<_> =
        rig.origins.take_log().into_iter().filter(|(origin, _)| *origin == Origin::B).collect();
    watcher.signal("CONT");
    watcher.wait_for("\"repaired\"");
    let bound = watcher.stop("INT").events("repaired")[0]["exposure_ms"].as_u64().unwrap();
    assert!(u128::from(bound) >= (leaks[leaks.len() - 1].1 - leaks[0].1).as_millis());
}

#[test]
fn a_failed_reload_a_restart_and_grace_are_told_apart() {
    let rig = held(Shape { nodes: 3, ..Shape::default() });
    rig.nodes[2].edit_config(|config| config.replacen("global\n", "global\n  grace 20s\n", 1)).unwrap();
    rig.nodes[2].reload().unwrap();
    let watcher = rig.watcher("C", "");
    watcher.wait_for("haproxy-main-03: REPAIRED 1 row after unseen-reload");
    rig.nodes[0].edit_config(|config| config + "nonsense\n").unwrap();
    rig.nodes[0].signal("USR2").unwrap();
    watcher.wait_for("haproxy-main-01: a reload failed");
    rig.nodes[0].edit_config(|config| config.replace("nonsense\n", "")).unwrap();
    rig.nodes[0].reload().unwrap();
    watcher.wait_for("haproxy-main-01: REPAIRED 1 row after reload");
    rig.nodes[1].stop().unwrap();
    watcher.wait_for("haproxy-main-02: LOST");
    rig.nodes[1].start().unwrap();
    watcher
        .wait_for("haproxy-main-02: REPAIRED 1 row after restart")
        .wait_for("haproxy-main-02: seen again; blind for");
    rig.nodes[2].reload().unwrap();
    watcher.wait_for("haproxy-main-03: REPAIRED 1 row after grace-reload");
    assert!(rig.nodes[2].ask_master("@1 show stat").unwrap().contains("MAINT"));
    rig.ok("report C").says("blind for");
}

#[test]
fn rows_are_held_in_mid_rollout_and_in_mid_restore() {
    let rig = Rig::with(2, PAIR);
    let gate = "--gate '[ $HAFLEET_WAVE = 1 ] || rm go'";
    let rollout = rig.spawn(&format!("maint a --change C {gate} {ONE_BY_ONE}"));
    rollout.wait_for("GATE FAILS");
    rig.nodes.iter().for_each(|node| node.reload().unwrap());
    rollout.wait_for("haproxy-main-01: REPAIRED");
    assert_eq!(rig.bits("web/a"), [1, 0]);
    sh(&rig.folder, "touch go");
    rollout.finish().exits(0);

    let restore = rig.spawn(&format!("restore C {gate} {ONE_BY_ONE}"));
    restore.wait_for("GATE FAILS");
    rig.nodes.iter().for_each(|node| node.reload().unwrap());
    restore.wait_for("haproxy-main-02: REPAIRED");
    assert_eq!(rig.bits("web/a"), [0, 1]);
    // A reload while the server is being checked puts it back to waiting.
    rig.origins.set_dead(Origin::B, true);
    sh(&rig.folder, "touch go");
    until("it is being checked", || rig.bits("web/a")[1] == 8);
    rig.nodes[1].reload().unwrap();
    until("it is waiting again", || rig.bits("web/a")[1] == 8);
    rig.origins.set_dead(Origin::B, false);
    restore.finish().exits(0);
    assert_eq!(rig.bits("web/a"), [0, 0]);
}

#[test]
fn drift_is_repaired_five_times_then_only_alarmed_and_a_stricter_state_is_left() {
    let rig = Rig::with(2, PAIR);
    rig.ok(&format!("drain a --change C {AT_ONCE}"));
    let port = rig.ports.take().unwrap();
    let watcher = rig.watcher("C", &format!("--metrics 127.0.0.1:{port}"));
    rig.nodes[1].ask("set server web/a state maint").unwrap();
    for time in 1..=5 {
        rig.nodes[0].ask("set server web/a state ready").unwrap();
        watcher.wait_for_many("DRIFT with no reload", time);
    }
    rig.nodes[0].ask("set server web/a state ready").unwrap();
    watcher.wait_for("no longer repairing").wait_for("web/a is NOT held");
    assert_eq!(rig.bits("web/a"), [0, 1]);
    let page = servers::http(port, "/metrics", None);
    let labels = "{fleet=\"lab\",node=\"haproxy-main-01\",zone=\"us-east1-b\"}";
    assert!(
        page.contains(&format!("hafleet_rows_drifted{labels} 1"))
            && page.contains(&format!("hafleet_repairs_total{labels} 5")),
        "{page}"
    );
    rig.run("verify C").exits(4).says("web/a is READY, not DRAIN");
}

#[test]
fn new_rows_and_nodes_are_held_under_the_guards_and_a_shrinking_inventory_shrinks_nothing() {
    let rig = Rig::with(3, PAIR);
    let whole = fs::read_to_string(rig.inventory()).unwrap();
    let up_to =
        |node: &str| whole[..whole.find(&format!("[[nodes]]\nname = \"{node}\"")).unwrap()].to_owned();
    rig.edit_inventory(|_| up_to("haproxy-main-03"));
    rig.ok(&format!("maint 'a*' --change C {AT_ONCE}"));
    let watcher = rig.watcher("C", "");
    rig.nodes[0]
        .edit_config(|config| config + &format!(" server a2 127.0.0.1:{}\n", rig.origins.port(Origin::D)))
        .unwrap();
    rig.nodes[0].reload().unwrap();
    until("the new row is held", || rig.nodes[0].states().is_ok_and(|states| states["web/a2"] == 1));

    rig.nodes[2].ask("set server web/b state maint").unwrap();
    rig.edit_inventory(|_| whole.clone());
    watcher.wait_for("new and NOT held: web/a: guard: web would have no usable server");
    rig.run("verify C").exits(4).says("web/a is new and not held");
    rig.nodes[2].ask("set server web/b state ready").unwrap();
    repaired(&rig);

    rig.edit_inventory(|_| "nonsense".into());
    watcher.wait_for("going on with the last good inventory");
    rig.edit_inventory(|_| up_to("haproxy-main-02"));
    rig.nodes[2].reload().unwrap();
    repaired(&rig);
    rig.ok(&format!("restore C {AT_ONCE}"));
    watcher.finish().exits(0);
    assert!(rig.states().values().flatten().all(|(_, bits)| *bits == 0));
}

#[test]
fn a_node_that_discovery_finds_in_mid_change_is_held_and_restored() {
    let rig = Rig::new(Shape { ssh: true, backends: Some(PAIR.into()), ..Shape::default() });
    // Discovered nodes share the default socket path, so each one's sshd gives it its own meaning.
    for node in &rig.nodes {
        reconfigure_sshd(
            node,
            &format!(
                "AllowStreamLocalForwarding no\nForceCommand cd {} && eval \"$SSH_ORIGINAL_COMMAND\"",
                node.folder.display()
            ),
        );
    }
    let discovery = "[discovery]\ncommand = [\"cat\", \"hosts\"]\nformat = \"hosts\"\nevery = \"200ms\"\n";
    rig.edit_inventory(|text| {
        text[..text.find("[[nodes]]").unwrap()]
            .replace("[defaults]\n", "[defaults]\nsocket = \"admin.sock\"\n")
            + discovery
    });
    rig.run("nodes").exits(3).says("no earlier answer");
    sh(&rig.folder, "echo 'haproxy-main-[01-02] z main' > hosts");
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let watcher = rig.watcher("C", "");
    sh(&rig.folder, "echo 'haproxy-main-03 z main' > hosts.new; mv hosts.new hosts");
    repaired(&rig);
    sh(&rig.folder, "rm hosts");
    watcher.wait_for("using its last good answer");
    rig.ok("nodes").says("haproxy-main-03").says(" old");

    rig.nodes[0].stop().unwrap();
    rig.run(&format!("restore C {AT_ONCE}")).exits(3).says("haproxy-main-01");
    rig.ok("release C --node haproxy-main-01 --yes");
    rig.ok(&format!("restore C {AT_ONCE}"));
    watcher.finish().exits(0);
    assert!(rig.nodes[1..].iter().all(|node| node.states().unwrap()["web/a"] == 0));
}

#[test]
fn a_new_step_takes_the_change_from_a_frozen_watcher_which_then_takes_it_back() {
    let rig = Rig::with(2, &format!("{PAIR} server c {{d}}\n"));
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let watcher = rig.watcher("C", "");
    watcher.signal("STOP");
    rig.ok(&format!("maint c --change C {AT_ONCE}")).says("taken over from");
    rig.ok(&format!("ready a --change C {AT_ONCE}"));
    watcher.signal("CONT");
    watcher.wait_for_many("watch by", 2);
    rig.nodes[0].reload().unwrap();
    until("the new hold is repaired", || rig.bits("web/c") == [1, 1]);
    assert_eq!(rig.bits("web/a"), [0, 0]);
    rig.ok(&format!("restore C {AT_ONCE}"));
    watcher.finish().exits(0).says("nothing is held");
    assert_eq!(rig.bits("web/c"), [0, 0]);
}

#[test]
fn a_watch_survives_a_hangup_and_a_closed_pipe_and_its_journal_is_still_while_nothing_happens() {
    let rig = held(Shape { nodes: 1, ..Shape::default() });
    let port = rig.ports.take().unwrap();
    let mut child = rig
        .command(&format!("watch --for 1m --metrics 127.0.0.1:{port}"))
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    drop((child.stdout.take(), child.stderr.take()));
    until("it watches", || rig.journal("C").with_extension("verified").exists());
    kill(child.id(), "HUP");
    let last_look = || {
        let page = servers::http(port, "/metrics", None);
        page.lines()
            .find(|line| line.starts_with("hafleet_last_look"))
            .unwrap()
            .rsplit(' ')
            .next()
            .unwrap()
            .parse::<f64>()
            .unwrap()
    };
    let (journal, first) = (fs::read(rig.journal("C")).unwrap(), last_look());
    until("it has looked many times", || last_look() > first + 3.0);
    assert_eq!(fs::read(rig.journal("C")).unwrap(), journal);
    rig.nodes[0].reload().unwrap();
    repaired(&rig);
    kill(child.id(), "TERM");
    assert_eq!(child.wait().unwrap().code(), Some(143));
}

#[test]
fn a_timed_watch_ends_with_a_fresh_verdict() {
    let rig = Rig::with(2, PAIR);
    rig.ok(&format!("maint a --change C --watch --for 500ms {AT_ONCE}")).says("verified: every hold");
    rig.nodes[1].stop().unwrap();
    rig.run("watch C --for 0").exits(4);
    rig.run("watch C --for 500ms").exits(4).says("haproxy-main-02: unknown");
    assert_eq!(rig.nodes[0].states().unwrap()["web/a"], 1);
}

#[test]
fn a_watcher_whose_output_is_not_read_ends_on_sigterm() {
    let rig = Rig::with(1, PAIR);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let mut command = rig.program("sh");
    command.args(["-c", "head -c 65536 /dev/zero; exec \"$0\" watch C", HAFLEET]);
    let mut watcher =
        command.stdout(std::process::Stdio::piped()).stderr(std::process::Stdio::null()).spawn().unwrap();
    until("it is watching", || rig.ok("changes --json").stdout.contains("\"doing\":\"watch\""));
    kill(watcher.id(), "TERM");
    let ended = lab::eventually(|| watcher.try_wait()?.ok_or_else(|| std::io::Error::other("it goes on")));
    let _ = (watcher.kill(), watcher.wait());
    assert_eq!(ended.unwrap().code(), Some(143));
}
