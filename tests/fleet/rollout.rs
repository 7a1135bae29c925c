//! Selection, waves, read-back, and what happens when a node misbehaves.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    os::unix::net::{UnixListener, UnixStream},
    sync::{Arc, Mutex},
};

use crate::support::*;

#[test]
fn a_zone_of_77_nodes_goes_out_and_comes_back_over_ssh() {
    let rig = Rig::ssh(77);
    let baseline = rig.states();
    assert_eq!((rig.zone("b").count(), rig.zone("c").count(), rig.zone("d").count()), (23, 27, 27));
    let ran = rig.ok(&format!("maint {ZONE_B} --interval 0 --yes --json"));
    let sizes: Vec<_> =
        ran.events("wave").iter().map(|wave| wave["nodes"].as_array().unwrap().len()).collect();
    assert_eq!(sizes, [6, 6, 6, 5]);
    assert_eq!(rig.states(), rig.zone_b_held(&baseline));
    assert_eq!(rig.relay.as_ref().unwrap().connections(), 1);

    let status = rig.ok("status").says("77 of 77 nodes read").says("haproxy-ci-[01-05],haproxy-main-[01-13]");
    assert!(status.stdout.lines().count() < 90, "{}", status.stdout);
    rig.ok(&format!("up {ZONE_B} {AT_ONCE}"));
    assert_eq!(rig.states(), baseline);
}

#[test]
fn nothing_is_written_without_a_match_a_confirmation_or_in_a_dry_run() {
    let rig = Rig::with(2, PAIR);
    let baseline = rig.states();
    rig.ok("maint a --dry-run")
        .says("Fleet lab")
        .says("READY -> MAINT, 2 rows on haproxy-main-[01-02]")
        .says("about 1m");
    rig.run("maint a").exits(3).says("no terminal");
    rig.run("maint a web/bb --yes").exits(3).says("the nearest are: web/b");
    rig.run("maint a -z us-east1-x --yes").exits(3).says("no zone matches");
    rig.run("maint @canry --yes").exits(2).says("did you mean `canary`");
    for bad in [
        "maint",
        "maint 'a;disable frontend http'",
        "maint a --wave 0",
        "maint a --change ../x",
        "maint a --interval -1s",
    ] {
        rig.run(&format!("{bad} --yes")).exits(2);
    }
    assert_eq!(rig.states(), baseline);
    assert!(!rig.state_folder().exists());
}

#[test]
fn only_whole_names_match() {
    let rig = Rig::with(
        1,
        "backend web\n server web1 {b}\n server web10 {b}\n server BACKEND {b}\n server FRONTEND {b}\n",
    );
    rig.ok(&format!("maint web1 BACKEND {AT_ONCE}"));
    assert_eq!(Vec::from_iter(rig.nodes[0].states().unwrap().into_values()), [1, 0, 1, 0]);
}

#[test]
fn a_socket_below_admin_level_refuses_the_run_before_any_write() {
    let rig = Rig::with(3, PAIR);
    rig.nodes[2].edit_config(|config| config.replace("level admin", "level operator")).unwrap();
    rig.nodes[2].reload().unwrap();
    rig.run(&format!("maint a {AT_ONCE}")).exits(3).says("haproxy-main-03: the socket is below admin level");
    assert_eq!(rig.bits("web/a"), [0, 0, 0]);
    rig.run("doctor").exits(4).says("level admin");
}

#[test]
fn a_tcp_socket_works_and_refuses_what_needs_a_shell() {
    let rig = Rig::with(1, PAIR);
    let port = rig.ports.take().unwrap();
    rig.nodes[0]
        .edit_config(|config| {
            config.replacen(
                "  stats",
                &format!("  stats socket 127.0.0.1:{port} level admin severity-output string\n  stats"),
                1,
            )
        })
        .unwrap();
    rig.nodes[0].reload().unwrap();
    rig.edit_inventory(|text| {
        text.replace(&format!("{}/admin.sock", rig.nodes[0].folder.display()), &format!("127.0.0.1:{port}"))
    });
    rig.run(&format!("maint a --pause-config {AT_ONCE}")).exits(3).says("need a shell");
    rig.ok(&format!("maint a {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), [1]);
}

#[test]
fn a_silent_node_refuses_the_run_or_counts_as_failed() {
    let rig = Rig::with(3, PAIR);
    let worker = rig.nodes[0].worker().unwrap();
    kill(worker, "STOP");
    rig.run("status --timeout 1s").exits(4).says("UNKNOWN haproxy-main-01: timed out");
    rig.run(&format!("maint a --timeout 1s {AT_ONCE}")).exits(3).says("haproxy-main-01: timed out");
    assert_eq!(rig.nodes[1].states().unwrap()["web/a"], 0);
    rig.run(&format!("maint a --timeout 1s --max-failures 1 {AT_ONCE}"))
        .exits(4)
        .says("1 of 3 nodes not done");
    kill(worker, "CONT");
    assert_eq!(rig.bits("web/a"), [0, 1, 1]);
}

#[test]
fn a_node_that_hangs_in_wave_two_holds_up_nobody_and_resume_finishes_all() {
    let rig = Rig::with(8, PAIR);
    rig.edit_inventory(|text| text.replace("east1-c", "east1-b").replace("east1-d", "east1-b"));
    let plan = rig.ok("maint a --dry-run --json").json().pop().unwrap();
    let second = &plan["stages"][0]["waves"][1]["nodes"];
    let worker = rig.nodes.iter().find(|node| node.name == second[0]).unwrap().worker().unwrap();
    let gate = format!("--gate '[ $HAFLEET_WAVE != 2 ] || kill -STOP {worker}'");
    let ran = rig.run(&format!("maint a --change C --interval 0 --timeout 4s --yes --json {gate}")).exits(4);
    kill(worker, "CONT");
    let ends: Vec<_> = ran
        .json()
        .into_iter()
        .filter(|event| event["event"] == "done" || event["event"] == "failed")
        .collect();
    assert_eq!(
        (ends.len(), &ends[2]["node"], &ends[3]["event"]),
        (4, &second[1], &"failed".into()),
        "{}",
        ran.all
    );
    assert_eq!(
        (ran.events("wave").len(), ran.events("ended")[0]["problems"].as_object().unwrap().len()),
        (2, 5)
    );
    assert_eq!(rig.bits("web/a").iter().sum::<u8>(), 3);
    rig.run("verify C").exits(4);
    rig.ok("resume C --gate true --yes");
    assert_eq!(rig.bits("web/a"), [1; 8]);
    rig.ok("verify C");
}

#[test]
fn a_silent_socket_leaks_no_descriptors() {
    let rig = Rig::with(1, PAIR);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let listener = UnixListener::bind(rig.folder.join("silent.sock")).unwrap();
    rig.edit_inventory(|text| text.replace("haproxy-main-01/admin.sock", "silent.sock"));
    let watcher = rig.spawn("watch C --timeout 100ms");
    let accepted: Vec<_> = listener.incoming().take(8).flatten().collect();
    for mut stream in accepted.into_iter().take(7) {
        stream.set_read_timeout(Some(std::time::Duration::from_secs(20))).unwrap();
        std::io::copy(&mut stream, &mut std::io::sink()).expect("hafleet has closed each one that timed out");
    }
    watcher.stop("INT").exits(130).says("LOST: timed out");
}

#[test]
fn a_reload_between_write_and_read_back_is_caught_and_the_write_redone() {
    let rig = Arc::new(Rig::with(1, PAIR));
    let listener = UnixListener::bind(rig.folder.join("proxy.sock")).unwrap();
    rig.edit_inventory(|text| text.replace("haproxy-main-01/admin.sock", "proxy.sock"));
    let (writes, lab) = (Arc::new(Mutex::new(0)), Arc::downgrade(&rig));
    let counted = writes.clone();
    // Passes lines on one at a time, and reloads HAProxy right after the first write.
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let (lab, writes) = (lab.clone(), counted.clone());
            let mut haproxy =
                UnixStream::connect(lab.upgrade().unwrap().nodes[0].folder.join("admin.sock")).unwrap();
            let (mut from, mut to) = (haproxy.try_clone().unwrap(), client.try_clone().unwrap());
            std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            std::thread::spawn(move || {
                for line in BufReader::new(client).lines().map_while(Result::ok) {
                    writeln!(haproxy, "{line}").unwrap();
                    let mut writes = writes.lock().unwrap();
                    *writes += usize::from(line.starts_with("set server"));
                    if line.starts_with("set server") && *writes == 1 {
                        let rig = lab.upgrade().unwrap();
                        let old = rig.nodes[0].worker().unwrap();
                        until("the write has landed", || rig.bits("web/a") == [1]);
                        rig.nodes[0].reload().unwrap();
                        until("the old worker is stopping", || {
                            rig.nodes[0]
                                .ask_master(&format!("@!{old} show info"))
                                .is_ok_and(|info| info.contains("Stopping: 1"))
                        });
                    }
                }
                haproxy.shutdown(std::net::Shutdown::Both)
            });
        }
    });
    rig.ok(&format!("maint a --timeout 30s {AT_ONCE}")).says("reload, new worker");
    assert_eq!((rig.bits("web/a"), *writes.lock().unwrap()), (vec![1], 2));
}

#[test]
fn a_down_server_drains_promptly_and_status_keeps_admin_apart_from_health() {
    let rig = Rig::with(1, &format!("{PAIR} server gone {{dead}} check\n server plain {{d}}\n"));
    until("it is down", || rig.nodes[0].ask("show stat").unwrap().contains("DOWN"));
    rig.ok(&format!("drain gone --wait 1m {AT_ONCE}"));
    assert_eq!(rig.bits("web/gone"), [8]);
    let gone = &rig.ok("status gone --json").json()[0]["rows"][0]["groups"][0];
    assert_eq!((&gone["admin"], &gone["health"]), (&"drain".into(), &"down".into()));
    rig.ok("status plain").says("no check");
}

#[test]
fn a_tracker_verifies_through_its_tracked_server_and_cannot_be_readied_alone() {
    let rig =
        Rig::with(1, &format!("{PAIR}backend t\n server follower {{b}} track web/a\n server other {{c}}\n"));
    rig.ok(&format!("maint follower web/a --change C {AT_ONCE}"));
    rig.nodes[0].ask("set server t/follower state ready").unwrap();
    assert_eq!(rig.bits("t/follower"), [2]);
    rig.ok("verify C");
    rig.ok("status follower").says("MAINT (via web/a)");
    rig.run(&format!("ready follower --change C {AT_ONCE}"))
        .exits(4)
        .says("ready has no effect on t/follower");
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!((rig.bits("t/follower"), rig.bits("web/a")), (vec![0], vec![0]));
}

#[test]
fn repeated_server_names_are_refused_because_only_the_first_would_change() {
    let rig = Rig::with(1, PAIR);
    // Newer versions do not start with such a config, so the replies are edited on their way.
    let script = format!(
        "socat - UNIX-CONNECT:{}/admin.sock | perl -e '$|=1; while (sysread STDIN, $_, 999999) {{ s/^(web,a,.*\\n)/$1$1/mg; print }}'",
        rig.nodes[0].folder.display()
    );
    fs::write(rig.folder.join("double.sh"), script).unwrap();
    let _proxy =
        Running::start(rig.program("socat").args(["UNIX-LISTEN:double.sock,fork", "EXEC:sh double.sh"]));
    until("the proxy listens", || rig.folder.join("double.sock").exists());
    rig.edit_inventory(|text| text.replace("haproxy-main-01/admin.sock", "double.sock"));
    rig.run(&format!("maint a {AT_ONCE}")).exits(3).says("cannot be addressed");
    assert_eq!(rig.bits("web/a"), [0]);
}

#[test]
fn ten_thousand_servers_on_one_node_are_pipelined() {
    let rig = Rig::with(1, "backend web\n server spare {c} backup\n server-template s 10000 {b}\n");
    rig.ok(&format!("maint 's[0-9]*' {AT_ONCE}"));
    assert_eq!(rig.nodes[0].states().unwrap().values().filter(|bits| **bits == 1).count(), 10_000);
}

#[test]
fn the_lab_command_leaves_nothing_behind() {
    for signal in ["INT", "KILL"] {
        let home = tempfile::tempdir().unwrap();
        let lab = Running::start(isolated(HAFLEET, home.path()).args(words("lab --nodes 3 --ssh --json")));
        let said: serde_json::Value = serde_json::from_str(&lab.wait_for("}\n").output()).unwrap();
        let inventory = std::path::Path::new(said["inventory"].as_str().unwrap());
        Running::start(isolated(HAFLEET, home.path()).arg("-i").arg(inventory).arg("doctor"))
            .finish()
            .exits(0);
        lab.stop(signal);
        let folder = inventory.parent().unwrap();
        until("the lab is gone", || {
            !folder.exists() && !sh(home.path(), "ps -eww -o args=").contains(folder.to_str().unwrap())
        });
    }
}
