//! Requests that a state bit does not show: to a server in MAINT, through an old worker, to another process.

use std::{
    io::{Read, Write},
    net::{TcpStream, UdpSocket},
};

use crate::support::{clients::*, *};

const FOR_A: &str = "cookie: S=a\r\n";

#[test]
fn a_server_that_persistent_clients_still_reach_is_not_out_and_gets_no_command() {
    let rig = Rig::with(1, &format!("{STICKY_PAIR} option persist\n"));
    let client = Client::start(&rig.nodes[0], FOR_A);
    rig.run("roll a --change R --drain 1s --run 'touch deployed' --yes")
        .exits(4)
        .says("web/a is in MAINT and still gets requests");
    assert!(!rig.folder.join("deployed").exists());
    rig.run("verify --no-traffic a").exits(4);
    assert_eq!(client.answers(), only([Origin::B]));
    rig.ok("resume R --allow persistent-clients --yes");
    assert!(rig.folder.join("deployed").exists());
}

#[test]
fn clients_that_begin_to_persist_later_fail_verify() {
    let rig = Rig::with(1, &format!("{STICKY_PAIR} force-persist if TRUE\n"));
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.ok("verify C --no-traffic a");
    let _client = Client::start(&rig.nodes[0], FOR_A);
    rig.run("verify C").exits(4).says("still gets requests");
}

fn begin_grace(rig: &Rig) {
    let workers = || rig.nodes[0].ask_master("show proc").unwrap_or_default().matches(" worker ").count();
    rig.nodes[0].signal("USR2").unwrap();
    until("both workers accept", || workers() == 2);
}

#[test]
fn a_worker_in_grace_follows_a_roll_out_and_back() {
    let rig = Rig::new(Shape {
        nodes: 1,
        backends: Some(PAIR.into()),
        global: "grace 5m".into(),
        ..Shape::default()
    });
    begin_grace(&rig);
    let old_worker = |command: &str| {
        let listed = rig.nodes[0].ask_master("show proc").unwrap();
        let pid = listed.split("# old workers\n").nth(1).unwrap().split(' ').next().unwrap().to_owned();
        rig.nodes[0].ask_master(&format!("@!{pid} {command}")).unwrap()
    };
    let roll = rig.roll_until("b", "web/*");
    assert_eq!(landings(&rig.nodes[0], ""), only([Origin::B]));
    let statuses = || {
        Vec::from_iter(
            old_worker("show stat web 4 -1")
                .lines()
                .skip(1)
                .filter_map(|line| Some(line.split(',').nth(17)?.starts_with("UP"))),
        )
    };
    assert_eq!(statuses(), [true, false]);
    rig.go();
    roll.finish().exits(0);
    assert_eq!(statuses(), [true, true]);
}

#[test]
fn with_no_master_socket_a_run_outwaits_the_grace() {
    let rig = Rig::new(Shape {
        nodes: 1,
        master: false,
        backends: Some(PAIR.into()),
        global: "grace 4s".into(),
        ..Shape::default()
    });
    begin_grace(&rig);
    rig.ok(&format!("maint a {AT_ONCE}"));
    assert_eq!(landings(&rig.nodes[0], ""), only([Origin::C]));
}

#[test]
fn a_connection_that_an_old_worker_keeps_is_traffic() {
    let rig = Rig::new(Shape {
        nodes: 1,
        backends: Some(PAIR.into()),
        global: "close-spread-time infinite".into(),
        ..Shape::default()
    });
    let mut kept = TcpStream::connect(("127.0.0.1", rig.nodes[0].port)).unwrap();
    let client = Client::doing(move || {
        let mut reply = [0; 1024];
        let read =
            kept.write_all(b"GET / HTTP/1.1\r\nhost: lab\r\n\r\n").and_then(|()| kept.read(&mut reply));
        String::from_utf8_lossy(&reply[..read.unwrap_or(0)]).into()
    });
    rig.nodes[0].reload().unwrap();
    rig.run(&format!("drain a --wait 3s --change C {AT_ONCE}")).exits(4);
    client.answers();
    rig.run("verify C --no-traffic a").exits(4).says("an old worker still sends requests to web/a");
    assert!(client.answers().contains(&Some(Origin::B)));
}

#[test]
fn a_node_that_relays_logs_is_not_idle() {
    let rig = Rig::with(2, PAIR);
    let (node, port) = (&rig.nodes[0], rig.ports.take().unwrap());
    node.edit_config(|text| {
        format!("{text}log-forward logs\n dgram-bind 127.0.0.1:{port}\n log 127.0.0.1:9 local0\n")
    })
    .and_then(|()| node.reload())
    .unwrap();
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let _logs = Client::doing(move || {
        socket.send_to(b"<14>Jan  1 00:00:00 h x: y\n", ("127.0.0.1", port)).unwrap().to_string()
    });
    rig.run(&format!("shutdown -z {} --node {} --wait 3s --change S {AT_ONCE}", node.zone, node.name))
        .exits(4)
        .says("left running");
    rig.edit_inventory(|text| text.replace("[\"health\"]", "[\"health\", \"log-forward\"]"));
    rig.ok("resume S --yes");
    assert!(node.states().is_err());
}

#[test]
fn two_entries_that_reach_one_process_are_refused() {
    let rig = Rig::with(2, PAIR);
    let [first, second] = [0, 1].map(|at| rig.nodes[at].folder.join("admin.sock"));
    std::os::unix::fs::symlink(&first, rig.folder.join("alias.sock")).unwrap();
    rig.edit_inventory(|text| text.replace(second.to_str().unwrap(), "alias.sock"));
    rig.run(&format!("maint a {AT_ONCE}")).exits(3).says("the same HAProxy process");
    rig.run("doctor").exits(4).says("the same HAProxy process");
    rig.nodes[0].ask("set server web/a state maint").unwrap();
    rig.run("verify --no-traffic a").exits(4);
    assert!(landings(&rig.nodes[1], "").contains(&Some(Origin::B)));
}

#[test]
fn a_restart_that_would_lose_an_added_or_a_moved_server_is_refused() {
    let rig = Rig::with(2, PAIR);
    let node = &rig.nodes[0];
    let upgrade = format!("roll-nodes --node {} --run true --dry-run", node.name);
    rig.ok(&upgrade);
    let port = rig.origins.port(Origin::D);
    node.ask(&format!(
        "add server web/c 127.0.0.1:{port}; enable server web/c; set server web/a addr 127.0.0.1 port {port}"
    ))
    .unwrap();
    rig.run(&upgrade).exits(3).says("web/c is not in the config").says("web/a has been moved");
    rig.ok(&format!("{upgrade} --allow loses-state"));
}

#[test]
fn a_folded_status_names_only_the_nodes_that_have_the_state() {
    let servers = String::from_iter((1..=50).map(|at| format!(" server w{at} {{b}}\n")));
    let rig = Rig::with(2, &format!("backend web\n{servers}"));
    for (node, server) in rig.nodes.iter().zip(["w1", "w2"]) {
        node.ask(&format!("set server web/{server} state maint")).unwrap();
    }
    let status = rig.ok("status").stdout;
    let named = |row: &str| {
        status.lines().find(|line| line.starts_with(row)).unwrap().split(' ').next_back().unwrap().to_owned()
    };
    assert_eq!(["web/w1 ", "web/w2 "].map(named), [0, 1].map(|at| rig.nodes[at].name.clone()));
}

#[test]
fn a_drain_that_a_stick_table_undoes_for_every_client_is_not_done() {
    let rig = Rig::with(
        1,
        "backend web\n stick-table type ip size 1\n stick on dst\n server a {b}\n server b {c} backup\n",
    );
    let client = Client::start(&rig.nodes[0], "");
    rig.run("drain a --change C --yes").exits(4).says("keeps every client on web/a");
    rig.run("verify C").exits(4).says("keeps every client on web/a");
    assert_eq!(client.answers(), only([Origin::B]));
    rig.ok("maint a --change C --yes");
    assert_eq!(landings(&rig.nodes[0], ""), only([Origin::C]));
}

#[test]
fn a_second_haproxy_with_the_same_config_keeps_every_verdict_from_done() {
    let rig = Rig::with(1, PAIR);
    let node = &rig.nodes[0];
    sh(&node.folder, "mv haproxy.pid stray.pid");
    node.start().unwrap();
    for line in ["maint a --change C --yes", "verify C --holding", "verify --no-traffic a", "doctor"] {
        rig.run(line).exits(4).says("a second HAProxy runs");
    }
    assert!(landings(node, "").contains(&Some(Origin::B)));
    sh(
        &node.folder,
        "kill $(cat stray.pid); while ps -o stat= -p $(cat stray.pid) | grep -qv Z; do sleep 0.01; done",
    );
    rig.ok("resume C --yes");
    assert_eq!(landings(node, ""), only([Origin::C]));
}

#[test]
fn a_second_haproxy_is_found_under_any_name_for_the_config() {
    let rig = Rig::with(1, PAIR);
    let node = &rig.nodes[0];
    sh(
        &node.folder,
        &format!(
            "(cat haproxy.cfg; echo global; echo pidfile stray.pid) > copy.cfg; {} -D -f copy.cfg",
            lab::program("haproxy").unwrap().display()
        ),
    );
    let ran = rig.run("maint a --change C --yes");
    let reached = landings(node, "");
    sh(&node.folder, "kill $(cat stray.pid)");
    ran.exits(4).says("a second HAProxy runs");
    assert!(reached.contains(&Some(Origin::B)));
}

#[test]
fn an_old_workers_client_that_has_yet_to_ask_is_waited_for() {
    let rig = Rig::with(1, "backend web\n server a {b}\n server b {c} backup\n");
    let mut idle = TcpStream::connect(("127.0.0.1", rig.nodes[0].port)).unwrap();
    until("it is accepted", || rig.nodes[0].ask("show info").unwrap().contains("CurrConns: 1"));
    rig.nodes[0].reload().unwrap();
    let maint = rig.spawn("maint a --change C --yes");
    until("a is out", || rig.bits("web/a") == [1]);
    rig.run("verify --no-traffic a").exits(4).says("on old workers");
    rig.run("verify C --holding").exits(4).says("an old worker has idle clients");
    idle.write_all(b"GET / HTTP/1.1\r\nhost: lab\r\nconnection: close\r\n\r\n").unwrap();
    assert_eq!(answered_by(&response(idle)), Some(Origin::B));
    maint.finish().exits(0);
}

#[test]
fn a_server_that_a_rule_names_is_not_drained_while_the_rule_matches() {
    let rig = Rig::with(1, &format!("{PAIR} use-server a if {{ req.hdr(x-pick) -m found }}\n"));
    let _others = Client::start(&rig.nodes[0], "");
    rig.ok(&format!("weight 0 a --change C {AT_ONCE}"));
    let client = Client::start(&rig.nodes[0], "x-pick: 1\r\n");
    rig.run("verify C --holding").exits(4).says("a `use-server` rule still sends requests to web/a");
    assert_eq!(client.answers(), only([Origin::B]));
}

#[test]
fn a_held_machine_that_serves_in_a_renamed_backend_fails_verify() {
    let rig = Rig::with(1, PAIR);
    rig.ok(&format!("maint web/a --change C {AT_ONCE}"));
    reconfigure(&rig.nodes[0], "backend web", "backend renamed");
    assert!(landings(&rig.nodes[0], "").contains(&Some(Origin::B)));
    rig.run("verify C --holding").exits(4).says("now serves as renamed/a");
}

#[test]
fn the_master_socket_of_another_haproxy_vouches_for_nothing() {
    let rig = Rig::with(2, PAIR);
    rig.unlist_last_node();
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let [ours, theirs] = [0, 1].map(|at| format!("{}/master.sock", rig.nodes[at].name));
    rig.edit_inventory(|text| text.replace(&ours, &theirs));
    for line in ["doctor", "verify --no-traffic a"] {
        rig.run(line).exits(4).says("belongs to another HAProxy");
    }
}
