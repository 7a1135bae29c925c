//! Rolls that nobody watches: bad releases, undoing, signals and retries.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use crate::support::{clients::*, machines::Machines, *};

const THREE: &str = "backend web\n server a {b}\n server b {c}\n server c {d}\n";

fn fleet_of(machines: &Machines) -> Rig {
    Rig::with(2, &machines.backends())
}

fn all_answer_well(rig: &Rig) -> bool {
    rig.nodes
        .iter()
        .all(|node| (0..8).all(|_| response(send(node.port, "/", "")).starts_with("HTTP/1.1 200")))
}

#[test]
fn a_roll_with_default_flags_waits_for_the_request_in_hand() {
    let rig = Rig::with(1, "backend web\n server a {b}\n server b {c} backup\n");
    let request = rig.hold_request(rig.nodes[0].port, "");
    let roll = rig.spawn("roll a --run 'echo ran >> log' --yes");
    until("a is drained", || rig.bits("web/a") == [8]);
    assert_eq!((landings(&rig.nodes[0], ""), rig.logged().len()), (only([Origin::C]), 0));
    rig.origins.release();
    roll.finish().exits(0);
    assert_eq!((answered_by(&response(request)), rig.logged().len()), (Some(Origin::B), 1));
}

#[test]
fn a_bad_release_under_thin_traffic_reaches_one_batch_which_goes_out_again_and_is_guarded() {
    let machines = Machines::start(4);
    let rig = fleet_of(&machines);
    let traffic = rig.traffic(vec![rig.nodes[0].port], 3);
    until("there is traffic", || traffic.served() > 0);
    rig.run(&format!("roll 'web/*' --change R --drain 0 --run {} --yes", machines.deploy(500)))
        .exits(4)
        .says("web/m01 answers 100% of requests with errors")
        .says("new version:     m01")
        .says("old version:     m[02-04]");
    assert!(machines.restarted() == ["m01"] && all_answer_well(&rig));
    rig.run("restore R --yes").exits(3).says("--allow failed-gate");
    rig.run("resume R --yes").exits(4);
    assert!(machines.restarted() == ["m01"] && all_answer_well(&rig));
}

#[test]
fn undo_takes_every_machine_that_was_reached_back_to_the_old_release_last_first() {
    let machines = Machines::start(4);
    let rig = fleet_of(&machines);
    let (baseline, _traffic) = (rig.states(), rig.traffic(rig.entrances(), 100));
    rig.script(
        "deploy",
        &format!(
            "if [ $HAFLEET_BATCH = 1 ]; then eval {}; else eval {}; fi",
            machines.deploy(200),
            machines.deploy(500)
        ),
    );
    rig.run(&format!(
        "roll 'web/*' --batch 1,2 --drain 0 --run ./deploy --undo-run {} --yes",
        machines.deploy(200)
    ))
    .exits(4)
    .says("the roll is undone")
    .says("old version:     m[01-04]");
    let restarted = machines.restarted();
    assert_eq!((restarted.len(), &restarted[0][..], &restarted[5][..]), (6, "m01", "m01"), "{restarted:?}");
    assert!(rig.states() == baseline && all_answer_well(&rig));
}

#[test]
fn an_undo_that_fails_goes_on_with_restore_and_never_makes_the_roll_a_success() {
    let rig = Rig::with(1, THREE);
    let roll = |id: &str| {
        format!(
            "roll '*' --change {id} --run '[ $HAFLEET_SERVER != b ]' --undo-run '[ -e go ] && echo $HAFLEET_SERVER >> log' --yes"
        )
    };
    rig.run(&roll("R")).exits(4).says("not sure:        b").says("to undo it");
    assert_eq!(landings(&rig.nodes[0], ""), only([Origin::B, Origin::D]));
    rig.ok("restore R --no-undo --yes");
    rig.run(&roll("S")).exits(4);
    rig.go();
    rig.run(&roll("S")).exits(4).says("is undone");
    rig.run("resume S --yes").exits(4).says("is undone");
    assert_eq!(rig.logged(), ["b", "a"]);

    sh(&rig.folder, "rm go log");
    rig.run(&roll("T")).exits(4);
    rig.go();
    rig.ok("restore T --yes");
    assert_eq!((rig.logged().join(" "), landings(&rig.nodes[0], "").len()), ("b a".into(), 3));
}

#[test]
fn sigterm_finishes_the_batch_and_the_same_command_line_goes_on() {
    let rig = Rig::with(2, THREE);
    let roll = rig.roll_until("a", "'*' --change R");
    roll.signal("TERM");
    roll.wait_for("finishing the current batch");
    rig.go();
    roll.finish().exits(143).says("new version:     a");
    assert_eq!((rig.logged().len(), landings(&rig.nodes[0], "").len()), (1, 3));
    rig.run("roll '*' --change R --batch 2 --run true --yes").exits(3).says(r#"batch was "1", and is "2""#);
    rig.roll_until("a", "'*' --change R").finish().exits(0);
    assert_eq!(rig.logged(), ["a", "b", "c"]);
}

#[test]
fn placeholders_get_no_command_and_a_disabled_spare_does() {
    let slots = " server spare {dead} disabled\n server s1 0.0.0.0:1 disabled\n server s2 127.0.0.9:1023 disabled\n server s3 127.0.0.9:1023 disabled\n";
    let rig = Rig::with(1, &format!("{THREE}{slots}"));
    rig.ok("roll '*' --run 'echo $HAFLEET_SERVER $HAFLEET_BACKENDS $HAFLEET_PORT >> log' --yes")
        .says("not judged:")
        .says("no traffic to judge by")
        .never_says("gates passed");
    let logged = rig.logged();
    assert_eq!(logged[0], format!("a web {}", rig.origins.port(Origin::B)));
    assert!(logged.len() == 4 && logged[3].starts_with("spare"), "{logged:?}");
}

const RELOAD: &str = "kill -USR2 $(cat $HAFLEET_NODE/haproxy.pid)";

#[test]
fn a_config_that_does_not_load_stops_a_roll_of_nodes_at_the_first_with_and_without_a_master_socket() {
    for master in [true, false] {
        let rig = Rig::new(Shape { nodes: 3, master, backends: Some(PAIR.into()), ..Shape::default() });
        let run = format!(
            "echo $HAFLEET_NODE >> log; echo bogus >> $HAFLEET_NODE/haproxy.cfg; touch -d +2sec $HAFLEET_NODE/haproxy.cfg; {RELOAD}"
        );
        rig.run(&format!(
            "roll-nodes --interval 0 --check 'test $HAFLEET_NODE != {}' --run '{run}' --yes",
            rig.nodes[2].name
        ))
        .exits(3)
        .says("--check has failed");
        rig.run(&format!("roll-nodes --interval 0 --check true --run '{run}' --yes"))
            .exits(4)
            .says("the command FAILED");
        assert_eq!(rig.logged().len(), 1);
    }
}

#[test]
fn nodes_reload_in_rotation_with_their_holds_and_one_that_answers_503_leaves_it() {
    let rig = Rig::pinned(3, &format!("{PAIR}backend nothing\n"));
    rig.ok(&format!("maint a --change HOLD {AT_ONCE}"));
    let (workers, client) = (rig.nodes[0].worker().unwrap(), Client::start(&rig.nodes[0], ""));
    rig.ok(&format!("roll-nodes --in-rotation --interval 0 --run '[ ! -e $HAFLEET_NODE/out-of-rotation ] && {RELOAD}' --yes"));
    assert!(rig.nodes[0].worker().unwrap() != workers && client.answers() == only([Origin::C]));

    let run = format!(
        "sed -i \"s/default_backend web/default_backend nothing/\" $HAFLEET_NODE/haproxy.cfg; {RELOAD}"
    );
    let roll = rig.spawn(&format!("roll-nodes --in-rotation --change R --interval 0 --run '{run}' --yes"));
    until("the node is out of rotation", || rig.nodes_with_file("out-of-rotation").len() == 1);
    drop(client);
    roll.finish().exits(4).says("requests with errors");
    rig.run("resume R --yes").exits(4).says("has failed before");
    assert_eq!(rig.nodes_with_file("out-of-rotation").len(), 1);
    assert_eq!(landings(&rig.nodes[1], ""), only([Origin::C]));
}

#[test]
fn a_config_that_turns_every_client_away_fails_a_roll_in_rotation() {
    for rule in ["tcp-request content reject", "tcp-request connection reject"] {
        let rig = Rig::with(2, PAIR);
        let traffic = rig.traffic(rig.entrances(), 40);
        until("there is traffic", || traffic.served() > 40);
        let run = format!("sed -i \"/^frontend http/a {rule}\" $HAFLEET_NODE/haproxy.cfg; {RELOAD}");
        let roll = rig.spawn(&format!("roll-nodes --in-rotation --interval 0 --run '{run}' --yes"));
        until("the node is out of rotation", || rig.nodes_with_file("out-of-rotation").len() == 1);
        traffic.stop();
        roll.finish().exits(4).says("requests with errors");
        assert_eq!(landings(&rig.nodes[1], ""), only([Origin::B, Origin::C]));
    }
}

#[test]
fn a_release_whose_errors_are_retried_elsewhere_or_that_never_answers_is_bad_too() {
    let machines = Machines::start(2);
    let retried =
        machines.backends().replace("retries 0", "retry-on all-retryable-errors\n option redispatch 1");
    let rig = Rig::with(1, &retried);
    let traffic = rig.traffic(rig.entrances(), 40);
    rig.run(&format!("roll 'web/*' --drain 0 --run {} --yes", machines.deploy(500)))
        .exits(4)
        .says("web/m01 answers");
    assert_eq!((machines.restarted().len(), traffic.stop().1), (1, 0));

    let rig = Rig::with(1, THREE);
    rig.edit_inventory(|text| format!("{text}[gates]\nmax_wait = '3s'\n"));
    let (port, mut open) = (rig.nodes[0].port, Vec::new());
    let _hanging = Client::doing(move || {
        open.push(send(port, "/hold", ""));
        String::new()
    });
    rig.run("roll '*' --drain 0 --run true --yes").exits(4).says("has answered none");
}

#[test]
fn a_tcp_release_that_closes_its_connections_without_an_answer_is_bad() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (rig, address) = (Rig::with(1, PAIR), listener.local_addr().unwrap());
    let (port, is_bad) = (rig.ports.take().unwrap(), rig.folder.join("bad"));
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
            let _ = client.write_all(if is_bad.exists() { b"" } else { b"HTTP/1.1 200 OK\r\n\r\nan answer" });
        }
    });
    let other = rig.origins.port(Origin::C);
    let listen = format!(
        "listen raw\n mode tcp\n bind 127.0.0.1:{port}\n server t {address}\n server u 127.0.0.1:{other}\nbackend web"
    );
    reconfigure(&rig.nodes[0], "\nbackend web", &format!("\n{listen}"));
    let _client = Client::doing(move || response(send(port, "/", "")));
    rig.ok("roll t --drain 0 --run true --yes").says("gates passed");
    rig.run("roll t --drain 0 --run 'touch bad' --yes")
        .exits(4)
        .says("raw/t closes its connections without an answer");
    assert!((0..8).all(|_| answered_by(&response(send(port, "/", ""))) == Some(Origin::C)));
}

#[test]
fn a_node_to_which_the_clients_never_return_stops_the_roll() {
    let rig = Rig::new(Shape { nodes: 3, outer: true, backends: Some(PAIR.into()), ..Shape::default() });
    rig.edit_inventory(|text| format!("{text}[gates]\nmax_wait = '3s'\n"));
    let traffic = rig.traffic(rig.entrances(), 60);
    until("there is traffic", || traffic.served() > 30);
    let run = format!(
        "echo $HAFLEET_NODE >> log; sed -i \"s/status 200/status 503/\" $HAFLEET_NODE/haproxy.cfg; {RELOAD}"
    );
    rig.run(&format!("roll-nodes --interval 0 --run '{run}' --yes"))
        .exits(4)
        .says("had a share of the clients");
    assert_eq!((rig.logged().len(), traffic.stop().1), (1, 0));
}

#[test]
fn a_batch_that_the_others_cannot_stand_in_for_returns_before_its_command() {
    let rig = Rig::with(1, "backend web\n retries 0\n server a {b}\n server b {dead} backup\n");
    let client = Client::start(&rig.nodes[0], "");
    let roll = "roll a --change R --drain 0 --gate-timeout 2s --run 'echo ran >> log' --yes";
    rig.run(roll).exits(4).says("the run is undone").says("old version:     a").never_says("Still out");
    assert_eq!((landings(&rig.nodes[0], ""), rig.logged().len()), (only([Origin::B]), 0));
    drop(client);
    rig.ok(roll);
    assert_eq!((landings(&rig.nodes[0], ""), rig.logged().len()), (only([Origin::B]), 1));
}

#[test]
fn a_release_is_judged_in_the_rows_that_track_it_and_by_its_404s() {
    let machines = Machines::start(3);
    let trackers = String::from_iter(
        (1..=3).map(|at| format!(" server app{at} {} track checks/m0{at}\n", machines.address(at))),
    );
    let rig = Rig::with(
        1,
        &format!("{}backend web\n{trackers}", machines.backends().replace("backend web", "backend checks")),
    );
    let _traffic = rig.traffic(rig.entrances(), 100);
    for (status, why) in [(500, "web/app1 answers 100%"), (404, "web/app1 answers hardly anything but 4xx")] {
        rig.run(&format!(
            "roll 'm*' --drain 0 --run {} --undo-run {} --yes",
            machines.deploy(status),
            machines.deploy(200)
        ))
        .exits(4)
        .says(why);
        assert!(all_answer_well(&rig));
    }
    assert_eq!(machines.restarted(), ["m01"; 4]);
}

#[test]
fn a_tcp_release_that_leaves_its_connections_hanging_is_bad() {
    let (rig, hanging) = (Rig::with(1, PAIR), TcpListener::bind("127.0.0.1:0").unwrap());
    let (port, other, address) =
        (rig.ports.take().unwrap(), rig.origins.port(Origin::C), hanging.local_addr().unwrap());
    let listen = format!(
        "\nlisten raw\n mode tcp\n bind 127.0.0.1:{port}\n server t {address}\n server u 127.0.0.1:{other}\nbackend web"
    );
    reconfigure(&rig.nodes[0], "\nbackend web", &listen);
    let mut open = Vec::new();
    let _client = Client::doing(move || {
        open.insert(0, send(port, "/", ""));
        open.truncate(2);
        String::new()
    });
    rig.run("roll t --drain 0 --run true --yes").exits(4).says("raw/t leaves its connections hanging");
    assert!((0..8).all(|_| answered_by(&response(send(port, "/", ""))) == Some(Origin::C)));
}

#[test]
fn a_release_that_goes_bad_after_its_gate_stops_the_roll() {
    let rig = Rig::with(1, THREE);
    let _traffic = rig.traffic(rig.entrances(), 100);
    let roll =
        rig.spawn("roll '*' --change R --drain 0 --interval 1h --run 'echo $HAFLEET_SERVER >> log' --yes");
    roll.wait_for("next batch in");
    rig.origins.set_sick(Origin::B, true);
    roll.finish().exits(4).says("Still out: a");
    assert_eq!((rig.logged().len(), landings(&rig.nodes[0], "")), (1, only([Origin::C, Origin::D])));
    rig.run("resume R --yes").exits(4).says("Still out: a");
    assert_eq!((rig.logged().len(), landings(&rig.nodes[0], "")), (1, only([Origin::C, Origin::D])));
    rig.origins.set_sick(Origin::B, false);
    rig.ok("restore R --allow failed-gate --yes");

    let roll = rig.roll_until("c", "'*' --drain 0 --gate-timeout 1s");
    rig.origins.set_sick(Origin::B, true);
    rig.go();
    roll.finish().exits(4).says("since its batch has passed, web/a answers 100%");
    assert_eq!(rig.bits("web/c"), [0]);
}

#[test]
fn an_earlier_batch_that_turns_to_404s_stops_the_roll() {
    let machines = Machines::start(3);
    let rig = Rig::with(1, &machines.backends());
    let _traffic = rig.traffic(rig.entrances(), 100);
    rig.script(
        "deploy",
        &format!("[ $HAFLEET_SERVER != m02 ] || HAFLEET_SERVER=m01 sh -c {}", machines.deploy(404)),
    );
    rig.run("roll 'web/*' --drain 0 --gate-timeout 1s --run ./deploy --yes")
        .exits(4)
        .says("since its batch has passed, web/m01 answers hardly anything but 4xx");
}

#[test]
fn a_machine_that_has_failed_its_gate_does_not_pass_it_by_silence() {
    let machines = Machines::start(3);
    let rig = fleet_of(&machines);
    rig.edit_inventory(|text| format!("{text}[gates]\nmax_wait = '2s'\n"));
    let traffic = rig.traffic(rig.entrances(), 100);
    until("there is traffic", || traffic.served() > 0);
    rig.run(&format!("roll 'web/*' --change R --drain 0 --run {} --yes", machines.deploy(500))).exits(4);
    traffic.stop();
    rig.run("resume R --yes").exits(4).says("has failed before");
    assert!(machines.restarted() == ["m01"] && all_answer_well(&rig));
}

#[test]
fn a_node_in_rotation_whose_new_config_has_a_dead_backend_leaves_it() {
    let rig = Rig::with(2, PAIR);
    let run = format!(
        "sed -i \"/^ *server /s/ check/ check addr 127.0.2.99/\" $HAFLEET_NODE/haproxy.cfg; {RELOAD}"
    );
    rig.run(&format!(
        "roll-nodes --in-rotation --change R --interval 0 --check-timeout 2s --run '{run}' --yes"
    ))
    .exits(4)
    .says("no server passes its check in web")
    .says("Still out");
    assert_eq!(rig.nodes_with_file("out-of-rotation"), [rig.nodes[0].name.as_str()].into());
    assert_eq!(landings(&rig.nodes[1], ""), only([Origin::B, Origin::C]));
}

#[test]
fn a_roll_by_address_refuses_to_pass_over_a_server_on_a_unix_socket() {
    let rig = Rig::with(1, &format!("{PAIR} server local abns@hafleet-nowhere\n"));
    rig.run("roll 'web/*' --by address --run 'echo >> log' --yes")
        .exits(3)
        .says("web/local has no IP address");
    assert!(rig.logged().is_empty());
}

#[test]
fn a_roll_that_a_restore_of_some_nodes_has_given_up_is_not_done_by_a_resume() {
    let rig = Rig::with(2, THREE);
    rig.run("roll '*' --change R --run false --yes").exits(4);
    rig.ok(&format!("restore R --node {} --yes", rig.nodes[0].name));
    rig.run("resume R --yes").exits(4).says("has given the roll up");
    assert_eq!(landings(&rig.nodes[1], ""), only([Origin::C, Origin::D]));
    rig.ok("restore R --yes");
}

#[test]
fn a_node_that_is_judged_in_a_later_run_is_not_compared_with_its_own_bad_release() {
    for is_killed in [false, true] {
        let rig = Rig::with(2, &format!("{PAIR}backend nothing\n"));
        let traffic = rig.traffic(rig.entrances(), 60);
        until("there is traffic", || traffic.served() > 20);
        let run = format!(
            "sed -i \"s/default_backend web/default_backend nothing/\" $HAFLEET_NODE/haproxy.cfg; {RELOAD}"
        );
        // A long window keeps the first run in its gate until it is killed.
        let window = format!("[gates]\nwindow = '{}s'\n", if is_killed { 30 } else { 1 });
        rig.edit_inventory(|text| format!("{text}{window}"));
        let roll =
            rig.spawn(&format!("roll-nodes --in-rotation --change R --interval 0 --run '{run}' --yes"));
        let leaves = |roll: Running, traffic: lab::Traffic| {
            until("the node is out of rotation", || rig.nodes_with_file("out-of-rotation").len() == 1);
            traffic.stop();
            roll.finish().exits(4).says("requests with errors");
        };
        if is_killed {
            roll.wait_for(": in rotation");
            roll.stop("KILL");
            traffic.stop();
        } else {
            leaves(roll, traffic);
        }
        rig.edit_inventory(|text| text.replace(&window, ""));
        let resume = rig.spawn("resume R --yes");
        until("the node is in rotation", || rig.nodes_with_file("out-of-rotation").is_empty());
        leaves(resume, rig.traffic(rig.entrances(), 60));
        assert_eq!(landings(&rig.nodes[1], ""), only([Origin::B, Origin::C]));
    }
}
