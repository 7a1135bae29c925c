//! Whole nodes out and back.

use std::fs;

use crate::support::{
    clients::{landings, only},
    *,
};

fn fleet(nodes: usize, ssh: bool) -> Rig {
    let rig = Rig::new(Shape { nodes, ssh, outer: true, backends: Some(PAIR.into()), ..Shape::default() });
    rig.edit_inventory(|text| text.replace("quiet_for = \"2s\"", "quiet_for = \"1s\""));
    rig
}

fn running(rig: &Rig) -> Vec<bool> {
    rig.nodes.iter().map(|node| node.states().is_ok()).collect()
}

fn all_back(rig: &Rig) {
    assert!(running(rig).iter().all(|up| *up));
    assert_eq!(
        (rig.nodes_with_file("out-of-rotation").len(), rig.nodes_with_file("chef-paused").len()),
        (0, 0)
    );
}

#[test]
fn a_zone_is_shut_down_and_restored_with_no_failed_request_and_a_slow_one_finishes() {
    let rig = fleet(6, true);
    let traffic = rig.traffic(rig.entrances(), 200);
    let slow: Vec<_> = (0..30)
        .map(|_| rig.hold_request(rig.entrances()[0], ""))
        .chain(rig.zone("b").map(|node| rig.hold_request(node.port, "")))
        .collect();
    rig.nodes[0].ask("set server web/b state drain").unwrap();
    let shutdown = rig.spawn("shutdown -z b --change S --wave 50% --interval 0 --yes");
    shutdown.wait_for("each taking 50% more").wait_for("haproxy-ci-01: waiting:");
    assert!(running(&rig).iter().all(|up| *up));
    rig.origins.release();
    shutdown.finish().exits(0);
    assert!(slow.into_iter().all(|request| response(request).starts_with("HTTP/1.1 200")));
    assert_eq!(running(&rig), Vec::from_iter(rig.nodes.iter().map(|node| !node.zone.ends_with('b'))));
    assert_eq!(rig.nodes_with_file("chef-paused").len(), 2);
    rig.ok("verify S");

    rig.ok(&format!("restore S {ONE_BY_ONE}"));
    all_back(&rig);
    assert_eq!(rig.bits("web/b")[0], 8, "somebody's runtime state is put back too");
    let before = rig.origins.hits_through(Origin::B, "haproxy-main-01");
    until("the node serves again", || rig.origins.hits_through(Origin::B, "haproxy-main-01") > before);
    assert_eq!(traffic.stop().1, 0);
    rig.ok("report S").says("stopped, and confirmed").says("hook leave_rotation exited 0");
}

#[test]
fn kill_9_at_each_phase_of_a_shutdown_and_its_restore_resumes_cleanly() {
    let rig = fleet(3, false);
    let plain = fs::read_to_string(rig.inventory()).unwrap();
    // Kills hafleet just before or just after a hook has done its work, once.
    let die = "if p=$(cat victim 2>/dev/null); then rm victim; kill -9 $p; exit 1; fi";
    let crash = |line: &str, hook: &str, after: bool| {
        let armed = plain.lines().map(|line| {
            match line.strip_prefix(&format!("{hook} = '")).and_then(|rest| rest.strip_suffix('\'')) {
                Some(script) if after => format!("{hook} = '({script}); s=$?; {die}; exit $s'\n"),
                Some(script) => format!("{hook} = '{die}; {script}'\n"),
                None => format!("{line}\n"),
            }
        });
        rig.edit_inventory(|_| armed.collect());
        let ran = Running::start(
            rig.program("sh").args(["-c", "echo $$ > victim; exec \"$@\"", "sh", HAFLEET]).args(words(line)),
        )
        .finish();
        assert_eq!(ran.code, None, "{hook}: {}", ran.all);
    };
    let phases = [
        ("config_is_paused", "leave_rotation"),
        ("pause_config", "start"),
        ("leave_rotation", "join_rotation"),
        ("stop", "resume_config"),
    ];
    for (round, ((out, back), after)) in
        phases.into_iter().flat_map(|hooks| [(hooks, false), (hooks, true)]).enumerate()
    {
        crash(&format!("shutdown -z b --change S{round} {AT_ONCE}"), out, after);
        rig.run(&format!("verify S{round}")).exits(4);
        rig.ok(&format!("resume S{round} --yes"));
        assert_eq!(running(&rig), [false, true, true]);
        rig.ok(&format!("verify S{round}"));
        crash(&format!("restore S{round} {AT_ONCE}"), back, after);
        rig.ok(&format!("resume S{round} --yes"));
        all_back(&rig);
    }
}

#[test]
fn a_wait_that_runs_out_leaves_the_node_running_and_a_killed_wait_can_be_restored() {
    let rig = fleet(3, false);
    let request = rig.hold_request(rig.nodes[0].port, "");
    let waiting = rig.spawn(&format!("shutdown -z b --change K {AT_ONCE}"));
    waiting.wait_for("waiting: 1 session open");
    waiting.stop("KILL");
    rig.ok(&format!("restore K {AT_ONCE}"));
    all_back(&rig);
    rig.run(&format!("shutdown -z b --change S --wait 1s {AT_ONCE}"))
        .exits(4)
        .says("left running and out of rotation");
    assert!(running(&rig)[0] && rig.nodes_with_file("out-of-rotation").len() == 1);
    rig.ok("resume S --cut-sessions --yes");
    assert!(!running(&rig)[0] && !response(request).starts_with("HTTP/1.1 200"));
}

#[test]
fn too_few_nodes_and_a_second_zone_are_refused() {
    let rig = fleet(3, false);
    rig.run(&format!("shutdown -z b -z c {AT_ONCE}"))
        .exits(3)
        .says("--allow second-zone")
        .says("--allow min-nodes");
    rig.nodes[2].stop().unwrap();
    rig.run(&format!("shutdown -z b {AT_ONCE}")).exits(3).says("1 of 3 main nodes would be serving; 2 must");
    rig.nodes[2].start().unwrap();
    rig.ok(&format!("shutdown -z b --change S {AT_ONCE}"));
    rig.run(&format!("shutdown -z b --change T {AT_ONCE}")).exits(5);
    rig.run("status").exits(4).says("S has shut down haproxy-main-01");
    rig.run(&format!("shutdown -z c --change T --allow min-nodes {AT_ONCE}"))
        .exits(3)
        .says("down in us-east1-b and us-east1-c");
    assert_eq!(running(&rig), [false, true, true]);
}

#[test]
fn a_stop_is_believed_only_when_confirmed_and_a_failing_hook_fails_its_node() {
    let rig = fleet(3, true);
    let plain = fs::read_to_string(rig.inventory()).unwrap();
    let with_stop = |script: &str| {
        rig.edit_inventory(|_| plain.replace("stop = '", &format!("timeout = \"3s\"\nstop = '{script} #")));
        rig.run(&format!("shutdown -z b --change S {AT_ONCE}")).exits(4)
    };
    with_stop("true").says("HAProxy still answers");
    with_stop("echo no such unit >&2; exit 5")
        .says("haproxy-main-01: FAILED: the stop hook failed: exit status 5: no such unit");
    with_stop("sleep 5").says("timed out");
    with_stop(&format!("rm {}/admin.sock", rig.nodes[0].folder.display()))
        .says("its processes are still running");
    rig.run("verify S").exits(4);
}

#[test]
fn a_watcher_takes_out_a_node_that_a_reboot_started_and_restore_applies_open_holds() {
    let rig = fleet(3, true);
    rig.ok(&format!("maint a --change ROWS {AT_ONCE}"));
    rig.ok(&format!("shutdown -z b --change S {AT_ONCE}"));
    let watcher = rig.watcher("S", "");
    sh(&rig.nodes[0].folder, "rm out-of-rotation");
    rig.nodes[0].start().unwrap();
    watcher.wait_for("FOUND RUNNING").wait_for("stopped, and confirmed");
    assert!(!running(&rig)[0] && rig.nodes_with_file("out-of-rotation").len() == 1);

    rig.origins.set_dead(Origin::C, true);
    rig.run(&format!("restore S --check-timeout 3s {AT_ONCE}"))
        .exits(4)
        .says("left out of rotation: no server passes its check in web");
    assert_eq!(rig.nodes_with_file("out-of-rotation").len(), 1);
    rig.origins.set_dead(Origin::C, false);
    rig.ok("resume S --check-timeout 30s --yes");
    all_back(&rig);
    assert_eq!(rig.bits("web/a"), [1, 1, 1]);
    watcher.finish().exits(0);
}

#[test]
fn a_node_that_joins_the_zone_during_a_shutdown_is_shut_down_too() {
    let rig = fleet(4, false);
    rig.edit_inventory(|text| text.replace("role = \"ci\"", "role = \"main\""));
    rig.ok(&format!("shutdown -z b --change S {AT_ONCE}"));
    let watcher = rig.watcher("S", "");
    rig.edit_inventory(|text| text.replace("us-east1-d", "us-east1-b"));
    watcher.wait_for("haproxy-main-03: stopped, and confirmed");
    rig.ok(&format!("restore S {AT_ONCE}"));
    all_back(&rig);
}

#[test]
fn a_resume_confirms_the_stop_of_a_new_node_whose_watcher_has_died() {
    let rig = fleet(4, false);
    rig.edit_inventory(|text| text.replace("role = \"ci\"", "role = \"main\""));
    rig.ok(&format!("shutdown -z b --change S {AT_ONCE}"));
    let watcher = rig.watcher("S", "");
    rig.edit_inventory(|text| text.replace("us-east1-d", "us-east1-b"));
    watcher.wait_for("hook stop exited 0");
    watcher.stop("KILL");
    rig.ok("resume S --yes");
    rig.ok("verify S --holding");
    assert!(!running(&rig)[2]);
}

#[test]
fn without_a_rotation_hook_the_frontends_are_disabled() {
    let rig = fleet(3, false);
    rig.without_keys(&["leave_rotation", "join_rotation"]);
    let request = rig.hold_request(rig.nodes[0].port, "");
    let shutdown = rig.spawn(&format!("shutdown -z b --change S {AT_ONCE}"));
    shutdown.wait_for("clients are refused until the outer balancer notices").wait_for("waiting: 1 session");
    let refused = || std::net::TcpStream::connect(("127.0.0.1", rig.nodes[0].health_port)).is_err();
    assert!(refused());
    rig.origins.release();
    shutdown.finish().exits(0);
    assert!(response(request).starts_with("HTTP/1.1 200"));
    rig.ok(&format!("restore S {AT_ONCE}"));
    assert!(!refused() && response(send(rig.nodes[0].port, "/", "")).starts_with("HTTP/1.1 200"));
}

#[test]
fn the_example_firewall_hooks_are_safe_to_run_twice() {
    let rig = fleet(3, false);
    // Stands in for iptables: a file of rules.
    let iptables = "#!/bin/sh\nshift; op=$1; shift; touch rules\ncase $op in -C) grep -qxe \"$*\" rules;; -I) echo \"$*\" >> rules;; -D) sed -i 1d rules;; esac\n";
    sh(&rig.folder, &format!("printf '%s' '{iptables}' > iptables; chmod +x iptables"));
    let example: toml::Table = include_str!("../../inventory/example-77.toml").parse().unwrap();
    let twice = |hook: &str| {
        sh(
            &rig.folder,
            &format!(
                "PATH=.:$PATH; for i in 1 2; do ({}); done; wc -l < rules",
                example["hooks"][hook].as_str().unwrap()
            ),
        )
    };
    assert_eq!([twice("leave_rotation").trim(), twice("join_rotation").trim()], ["1", "0"]);
}

#[test]
fn a_stopped_node_is_started_before_a_later_steps_rows_are_restored() {
    let rig = fleet(3, false);
    rig.run(&format!("shutdown -z b --change S --wait 0 {AT_ONCE}")).exits(4);
    rig.ok(&format!("maint a -z b --change S {AT_ONCE}"));
    rig.ok("resume S --wait 1m --yes");
    rig.ok(&format!("restore S {AT_ONCE}"));
    all_back(&rig);
    assert_eq!(rig.bits("web/a"), [0; 3]);
}

#[test]
fn a_node_that_never_stopped_gets_no_stale_state_back() {
    let rig = fleet(3, false);
    rig.nodes[0].ask("set server web/a state maint").unwrap();
    rig.run(&format!("shutdown -z b --change S --wait 0 {AT_ONCE}")).exits(4);
    rig.nodes[0].ask("set server web/a state ready").unwrap();
    rig.ok(&format!("restore S {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), [0; 3]);
}

#[test]
fn what_was_set_at_run_time_comes_back_after_the_stop() {
    let rig = fleet(3, false);
    let node = &rig.nodes[0];
    reconfigure(node, " check\n server b", " check disabled\n server b");
    node.ask("set server web/a state ready; set server web/a weight 7; set server web/b state maint")
        .unwrap();
    rig.ok(&format!("shutdown -z b --change S {AT_ONCE}"));
    rig.ok(&format!("restore S {AT_ONCE}"));
    assert_eq!(
        (rig.bits("web/a")[0], rig.bits("web/b")[0], state_column(node, "web/a", "srv_uweight")),
        (4, 1, "7".into())
    );
    assert!(response(send(node.port, "/", "")).starts_with("HTTP/1.1 200"));
}

#[test]
fn an_enabled_server_follows_the_config_to_a_new_address_and_a_filled_slot_keeps_its_own() {
    for is_edited_first in [false, true] {
        let backends = "backend web\n server green {b} disabled\n server-template slot 2 {dead} disabled\n";
        let rig = Rig::with(3, backends);
        rig.edit_inventory(|text| text.replace("quiet_for = \"2s\"", "quiet_for = \"1s\""));
        let [old, new, filled] = [Origin::B, Origin::C, Origin::D].map(|it| rig.origins.port(it));
        for node in &rig.nodes {
            let fill = format!("set server web/slot1 addr 127.0.0.1 port {filled}");
            node.ask(&format!("{fill}; set server web/slot1 state ready; set server web/green state ready"))
                .unwrap();
        }
        let node = &rig.nodes[0];
        let edit = || {
            node.edit_config(|config| config.replace(&format!(":{old} "), &format!(":{new} "))).unwrap();
            sh(&node.folder, "touch -d '+2 seconds' haproxy.cfg");
        };
        is_edited_first.then(edit);
        rig.ok(&format!("shutdown -z b --change S {AT_ONCE}"));
        edit();
        rig.ok(&format!("restore S {AT_ONCE}"));
        assert_eq!(landings(node, ""), only([Origin::C, Origin::D]));
    }
}

#[test]
fn a_stop_is_not_confirmed_while_a_binary_of_another_name_runs_or_ps_fails() {
    let rig = fleet(3, false);
    let node = &rig.nodes[0];
    node.stop().unwrap();
    fs::copy(lab::program("haproxy").unwrap(), node.folder.join("hapee-lb")).unwrap();
    until("it has started", || {
        sh(
            &node.folder,
            "./hapee-lb -W -D -f $PWD/haproxy.cfg -p $PWD/haproxy.pid -S $PWD/master.sock >/dev/null 2>&1 || true",
        );
        node.folder.join("haproxy.pid").exists()
    });
    until("it answers", || node.worker().is_ok());
    rig.without_keys(&["master_socket"]);
    // A soft stop closes the sockets, and the worker stays for its last request.
    rig.edit_inventory(|text| {
        text.replace("then kill $(cat", "then kill -USR1 $(cat")
            .replace("[hooks]", "[hooks]\ntimeout = \"2s\"")
    });
    let _request = rig.hold_request(node.port, "");
    let line = format!("shutdown -z b --change S --wait 500ms --cut-sessions {AT_ONCE}");
    rig.run(&line).exits(4).says("its processes are still running").never_says("and confirmed");

    sh(&rig.folder, "mkdir bin; printf '#!/bin/sh\\nexit 1\\n' > bin/ps; chmod +x bin/ps");
    let path = format!("{}/bin:{}", rig.folder.display(), std::env::var("PATH").unwrap());
    Running::start(rig.command("resume S --yes").env("PATH", path)).finish().exits(4).says("cannot run ps");
    rig.origins.release();
    rig.ok("resume S --yes").says("stopped, and confirmed");
}

#[test]
fn listeners_that_cannot_be_disabled_or_enabled_do_not_keep_a_node_out() {
    let rig = fleet(3, false);
    let node = &rig.nodes[0];
    let odd = format!(
        "listen inner\n server a 127.0.0.1:1\nfrontend hidden\n bind abns@{}\n default_backend web\n",
        node.port
    );
    reconfigure(node, "frontend health", &format!("{odd}frontend health"));
    rig.without_keys(&["leave_rotation", "join_rotation"]);
    for _ in 0..2 {
        rig.ok(&format!("shutdown -z b --change S {AT_ONCE}"));
        rig.ok(&format!("restore S {AT_ONCE}"));
        assert!(response(send(node.port, "/", "")).starts_with("HTTP/1.1 200"));
        assert!(!node.ask("show stat -1 1 -1").unwrap().contains("PAUSED"));
    }
}
