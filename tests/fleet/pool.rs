//! One login for a whole change, against real sshd.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use crate::support::clients;
use crate::support::{agent::Agent, *};

fn small(nodes: usize, sshd: &str) -> (Rig, Agent) {
    let (backends, sshd) = (Some(PAIR.into()), sshd.into());
    let rig = Rig::new(Shape { nodes, ssh: true, pins: true, backends, sshd, ..Shape::default() });
    let agent = Agent::install(&rig, "ed25519");
    (rig, agent)
}

fn pool(rig: &Rig, flags: &str) -> Running {
    let pool = rig.spawn(&format!("pool {flags}"));
    pool.wait_for("Later commands borrow them");
    pool
}

fn socket(state_folder: PathBuf) -> PathBuf {
    state_folder.join(format!("pool-{}/lab.sock", rustix::process::geteuid().as_raw()))
}

#[test]
fn a_whole_change_costs_no_signature_beyond_the_pools() {
    for sshd in ["", "AllowStreamLocalForwarding no"] {
        let (rig, agent) = small(6, sshd);
        let (baseline, pool) = (rig.states(), pool(&rig, "--for 1h"));
        assert_eq!(agent.signed(), 7);
        rig.ok("status");
        rig.ok(&format!("maint a --change C --drain 2s {AT_ONCE}"));
        rig.nodes[0].reload().unwrap();
        assert_eq!(rig.bits("web/a"), [1; 6]);
        rig.ok("verify C --holding");
        rig.ok(&format!("shutdown -z b --change C --allow min-nodes {AT_ONCE}"));
        assert!(rig.zone("b").all(|node| node.states().is_err()));
        rig.ok(&format!("restore C {AT_ONCE}")).never_says("without the pool");
        assert!(rig.states() == baseline && rig.has_no_pins());
        rig.ok("doctor")
            .says(&format!("pool: running as pid {}", pool.child.id()))
            .says("costs 0 signatures");
        assert_eq!((agent.signed(), rig.relay.as_ref().unwrap().connections()), (7, 1));

        rig.run("pool").exits(5).says("running already");
        rig.ok("pool --stop").says("has ended");
        pool.finish().exits(0);
        rig.ok("pool --stop").says("No pool is running");
        rig.ok("doctor").never_says("pool:");
        assert_eq!(agent.signed(), 14);
    }
}

#[test]
fn a_detached_pool_is_private_and_ends_by_itself() {
    let (rig, agent) = small(3, "");
    // Too deep for a socket's address.
    let folder = rig.folder.join("deep".repeat(30));
    let with = |line: &str| rig.ok(&format!("--state-dir {} {line}", folder.display()));
    let started = with("pool --for 10m --detach --json").json().remove(0);
    let mode = |path: &std::path::Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    let socket = socket(folder.clone());
    let seen = (mode(&socket), mode(socket.parent().unwrap()), with("status").code, agent.signed());
    with("pool --stop");
    assert_eq!((seen, &started["connected"]), ((0o600, 0o700, Some(0), 4), &3.into()));
    let is_running = || fs::read(format!("/proc/{}/cmdline", started["pid"])).is_ok_and(|it| !it.is_empty());
    until("its process has ended", || !is_running());

    with("pool --for 5s --detach");
    until("it has expired", || !socket.exists());
    with("status");
    assert_eq!(agent.signed(), 12);
}

#[test]
fn a_pool_says_which_nodes_it_lacks_and_does_not_stay_without_any() {
    let (rig, _agent) = small(3, "");
    rig.prefer_in_ssh_config(&format!("Host {}\n UserKnownHostsFile /dev/null", rig.nodes[0].name));
    let started = rig.run("pool --for 1m --detach");
    rig.ok("pool --stop").says("has ended");
    started.exits(4).says("2 of 3 nodes").says("is unknown");
    rig.run(&format!("pool --detach --node {}", rig.nodes[0].name)).exits(3).says("no pool was started");
    rig.ok("pool --stop").says("No pool is running");
    Rig::direct(1).run("pool").exits(3).says("none is selected");
}

#[test]
fn a_pool_logs_in_again_after_a_cut() {
    let (rig, agent) = small(3, "");
    let _pool = pool(&rig, "");
    rig.relay.as_ref().unwrap().cut();
    rig.ok("status").never_says("without the pool");
    rig.ok("status");
    assert_eq!(agent.signed(), 8);
}

#[test]
fn a_connection_is_not_lent_once_its_entry_or_its_way_has_changed() {
    let (rig, _agent) = small(3, "");
    fs::create_dir(rig.folder.join("more")).unwrap();
    rig.prefer_in_ssh_config(&format!("Include {}/more/*", rig.folder.display()));
    let (_pool, [first, second, third]) = (pool(&rig, ""), &rig.nodes[..]) else { panic!() };
    let logins = |node: &LabNode| sh(&node.folder, "grep -c Accepted sshd.log").trim().to_owned();
    rig.edit_inventory(|text| {
        let name = format!("name = \"{}\"\n", first.name);
        text.replace(&name, &format!("{name}port = {}\n", first.ssh_port))
    });
    rig.ok("status").says("without the pool: the inventory has changed");
    assert_eq!([first, second, third].map(logins), ["2", "1", "1"]);
    rig.ok("doctor").says("not lent, since the inventory has changed");

    fs::write(rig.folder.join("more/moved"), format!("Host {}\n Port {}", second.name, third.ssh_port))
        .unwrap();
    for _ in 0..2 {
        rig.ok(&format!("status --node {} --node {}", second.name, third.name));
        assert_eq!([second, third].map(logins), ["1", "2"]);
    }
}

#[test]
fn a_connection_is_not_lent_once_its_host_key_or_its_bastions_is_not_the_known_one() {
    for (victim, failed) in [("node", 1), ("bastion", 3)] {
        let (rig, _agent) = small(3, "");
        let _pool = pool(&rig, "");
        let ports = rig.nodes.iter().map(|node| node.ssh_port).chain([rig.relay.as_ref().unwrap().port]);
        let line = |(at, port)| {
            let key = if at == if victim == "node" { 0 } else { 3 } { "user_key" } else { "host_key" };
            format!(
                "[127.0.0.1]:{port} {}",
                fs::read_to_string(rig.folder.join(format!("{key}.pub"))).unwrap()
            )
        };
        edit(&rig.folder.join("known_hosts"), |_| ports.enumerate().map(line).collect());
        rig.run(&format!("maint a {AT_ONCE}")).exits(3).says("has changed to");
        assert_eq!(rig.bits("web/a"), [0; 3]);
        let reachable = |node: &&LabNode| rig.run(&format!("status --node {}", node.name)).code == Some(0);
        assert_eq!(rig.nodes.iter().filter(reachable).count(), 3 - failed, "{victim}");
    }
}

#[test]
fn a_run_and_its_watch_go_on_when_the_pool_is_killed_or_freezes() {
    for signal in ["KILL", "STOP", "TERM"] {
        let (rig, _agent) = small(3, "");
        let (baseline, pool) = (rig.states(), pool(&rig, ""));
        rig.script("gate", "[ $HAFLEET_WAVE = 1 ] || until [ -e go ]; do echo waits >> log; sleep 0.1; done");
        let run = rig.spawn(&format!("maint a --change C --gate ./gate --watch --timeout 2s {ONE_BY_ONE}"));
        until("the second wave waits", || !rig.logged().is_empty());
        pool.signal(signal);
        rig.go();
        run.wait_for("without the pool").wait_for("watch by");
        assert_eq!(rig.bits("web/a"), [1; 3], "{signal}");
        rig.nodes[0].ask("set server web/a state ready").unwrap();
        run.wait_for("REPAIRED");
        run.stop("INT").exits(130);
        if signal == "STOP" {
            rig.ok("doctor --timeout 2s")
                .says(&format!("the pool (pid {}) does not answer", pool.child.id()));
            pool.signal("CONT");
        }
        rig.ok(&format!("restore C {AT_ONCE}"));
        assert!(rig.states() == baseline && rig.has_no_pins(), "{signal}");
    }
}

#[test]
fn a_watch_whose_own_login_may_not_forward_goes_on_after_the_pool() {
    let (rig, _agent) = small(1, "");
    let pool = pool(&rig, "");
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let watcher = rig.watcher("C", "");
    reconfigure_sshd(&rig.nodes[0], "AllowStreamLocalForwarding no");
    pool.stop("KILL");
    rig.nodes[0].ask("set server web/a state ready").unwrap();
    watcher.wait_for("REPAIRED");
}

#[test]
fn a_watch_that_cannot_log_in_by_itself_gets_a_node_back_through_the_pool() {
    let (rig, agent) = small(1, "");
    agent.certify(&rig, "");
    let _pool = pool(&rig, "--timeout 1s");
    agent.token.lock().unwrap().refuse_next = usize::MAX;
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let (watcher, node) = (rig.watcher("C", ""), &rig.nodes[0]);
    sh(&node.folder, "kill -STOP $(cat sshd.pid)");
    rig.relay.as_ref().unwrap().cut();
    watcher.wait_for("without the pool");
    sh(&node.folder, "kill -CONT $(cat sshd.pid)");
    node.ask("set server web/a state ready").unwrap();
    watcher.wait_for("REPAIRED");
}

#[test]
fn a_command_that_ends_while_its_socket_opens_leaves_no_connection_behind() {
    let delay = std::time::Duration::from_millis(600);
    let rig = Rig::new(Shape { nodes: 1, ssh: true, delay, backends: Some(PAIR.into()), ..Shape::default() });
    edit(&rig.nodes[0].folder.join("haproxy.cfg"), |text| {
        text.replace("stats timeout 30s", "stats timeout 1h")
    });
    rig.nodes[0].reload().unwrap();
    let _pool = pool(&rig, "");
    let others = || rig.nodes[0].ask("show sess").unwrap().matches("fe=GLOBAL").count() - 1;
    let status = rig.spawn("status");
    until("sshd has connected", || others() == 1);
    status.stop("KILL");
    until("all have gone", || others() == 0);
}

#[test]
fn on_the_socat_route_a_warm_command_starts_no_process_through_reloads_and_dead_borrowers() {
    let sshd = "AllowStreamLocalForwarding no\nLogLevel VERBOSE".into();
    let rig = Rig::new(Shape { nodes: 2, ssh: true, backends: Some(PAIR.into()), sshd, ..Shape::default() });
    let (_pool, node) = (pool(&rig, ""), &rig.nodes[0]);
    let started = || sh(&rig.folder, "cat */sshd.log | grep -c 'Starting session'");
    // The pool looks for a second HAProxy now and then, which starts a process too.
    until("a round has started no process", || {
        let before = started();
        rig.ok("status");
        rig.ok(&format!("maint a --change C {AT_ONCE}"));
        started() == before
    });
    rig.watcher("C", "--poll 10ms").stop("KILL");
    rig.ok("verify C --holding");
    assert_eq!(rig.bits("web/a"), [1, 1]);

    node.reload().unwrap();
    rig.run("verify C").exits(4).says("web/a is READY");
    rig.ok("resume C --yes");
    node.reload().unwrap();
    until("the pool has let the old worker go", || {
        node.ask_master("show proc").unwrap().matches(" worker ").count() == 1
    });
    node.stop().and_then(|()| node.start()).unwrap();
    rig.ok("resume C --yes");
    let side_by_side = [(); 4].map(|()| rig.spawn("verify C --holding"));
    side_by_side.into_iter().for_each(|verify| drop(verify.finish().exits(0).never_says("without the pool")));
    assert_eq!(clients::landings(node, ""), clients::only([Origin::C]));
}

#[test]
fn a_pool_is_stopped_although_its_inventory_is_broken_and_ends_when_its_folder_is_deleted() {
    let (rig, _agent) = small(1, "");
    let inventory = fs::read_to_string(rig.inventory()).unwrap();
    for spoil in ["echo [ >>", "sed -i 's/^name = .lab./name = \"other\"/'", "rm"] {
        let pool = pool(&rig, "");
        sh(&rig.folder, &format!("{spoil} {:?}", rig.inventory()));
        rig.ok("pool --stop").says("has ended");
        pool.finish().exits(0);
        fs::write(rig.inventory(), &inventory).unwrap();
    }
    let pool = pool(&rig, "");
    let namesake = rig.folder.join("elsewhere").join(rig.inventory().file_name().unwrap());
    let mut stop = rig.program(HAFLEET);
    stop.arg("--state-dir").arg(rig.state_folder()).arg("-i").arg(namesake).args(["pool", "--stop"]);
    Running::start(&mut stop).finish().exits(0).says("a pool for lab is running").never_says("has ended");
    fs::remove_dir_all(rig.state_folder()).unwrap();
    rig.ok("pool --stop");
    pool.finish().exits(0);
}
