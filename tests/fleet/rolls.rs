//! Deploys rolled over machines, and upgrades over HAProxy nodes.

use crate::journal::{middles, with_file_limit};
use crate::support::{machines::Machines, terminal::Terminal, *};

const THREE: &str = "backend web\n server a 127.0.1.1:80\n server b 127.0.1.2:80\n server c 127.0.1.3:80\nbackend api\n server a 127.0.1.1:81\n server b 127.0.1.2:81\n";
const LOG: &str = "echo $HAFLEET_SERVER >> log";

#[test]
fn twelve_machines_behind_23_nodes_are_stopped_and_started_with_no_failed_request() {
    let machines = Machines::start(12);
    let rig =
        Rig::new(Shape { nodes: 23, ssh: true, backends: Some(machines.backends()), ..Shape::default() });
    let (baseline, traffic) = (rig.states(), rig.traffic(rig.entrances(), 200));
    rig.ok(&format!(
        "roll 'web/m*' --batch 25% --drain 20s --change R --run 'sh {} $HAFLEET_SERVER' --yes",
        machines.restart().display()
    ))
    .says("batch 4 of 4 has returned");
    let (mut restarted, (served, failed)) = (machines.restarted(), traffic.stop());
    restarted.sort();
    assert_eq!(restarted, Vec::from_iter((1..=12).map(|at| format!("m{at:02}"))));
    assert!(served > 0 && failed == 0 && rig.states() == baseline, "{failed} of {served} failed");
    rig.ok("report R").says("m12: the command succeeded");
}

#[test]
fn a_command_runs_only_while_its_machine_is_out_everywhere_and_one_that_was_out_stays_out() {
    let rig = Rig::with(2, THREE);
    rig.ok(&format!("maint web/c --change OTHER {AT_ONCE}"));
    let baseline = rig.states();
    let look = format!(
        "{HAFLEET} verify --no-traffic $HAFLEET_SERVER && echo $HAFLEET_BATCH $HAFLEET_SERVER $HAFLEET_ADDRESS $HAFLEET_CHANGE >> log"
    );
    rig.ok(&format!("roll 'web/*' --run '{look}' --dry-run")).says("3. c");
    rig.ok(&format!("roll 'web/*' --change R --run '{look}' --yes"));
    assert_eq!(rig.logged(), ["1 a 127.0.1.1 R", "2 b 127.0.1.2 R", "3 c 127.0.1.3 R"]);
    assert_eq!(rig.states(), baseline);
    rig.run("roll a --change OTHER --run true --yes").exits(3).says("a change of its own");
}

#[test]
fn a_command_that_fails_or_times_out_leaves_its_batch_out_and_resume_repeats_only_that() {
    let rig = Rig::with(2, THREE);
    let run = format!("{LOG}; [ $HAFLEET_SERVER != b ] || [ -e go ] || {{ echo disk is full; exit 7; }}");
    rig.run(&format!("roll '*' --change R --run '{run}' --yes"))
        .exits(4)
        .says("b | disk is full")
        .says("exit status 7")
        .says("resume R")
        .says("restore R");
    assert_eq!([rig.bits("web/a"), rig.bits("web/b"), rig.bits("api/b")], [[0, 0], [1, 1], [1, 1]]);
    rig.run("verify R").exits(4);
    rig.ok("changes").says("batch 2 of 3 (b)");
    rig.run("maint c --change R --yes").exits(3);
    rig.go();
    rig.ok("resume R --yes");
    assert_eq!(rig.logged(), ["a", "b", "b", "c"]);

    rig.run("roll '*' --change S --run 'sleep 60' --run-timeout 300ms --yes").exits(4).says("timed out");
    rig.ok(&format!("restore S {AT_ONCE}"));
    rig.ok("resume S --yes");
    assert_eq!((rig.bits("web/a"), rig.logged().len()), (vec![0, 0], 4));
}

#[test]
fn a_command_whose_end_is_unknown_is_asked_about() {
    let rig = Rig::with(1, THREE);
    let run = format!(
        "{LOG}; if [ ! -e $HAFLEET_SERVER.seen ]; then touch $HAFLEET_SERVER.seen; kill -9 $PPID; fi"
    );
    assert_eq!(rig.run(&format!("roll a b --change R --run '{run}' --yes")).code, None);
    rig.run("resume R --yes").exits(3).says("--unknown-run");
    assert_eq!(rig.run("resume R --yes --unknown-run again").code, None);
    Terminal::open(&rig, "resume R --yes").shows("began for b").press("done\r").exits(0);
    assert_eq!((rig.logged(), rig.bits("web/b")), (["a", "a", "b"].map(String::from).into(), vec![0]));
}

/// Runs `roll` whole, then dies in every `stride`th record after its step, resumes, and calls `check` with the record's number.
fn die_and_resume(rig: &Rig, roll: &str, stride: usize, check: impl Fn(usize)) {
    let line = |id: &str| format!("{roll} --change {id} --yes");
    rig.ok(&line("R00"));
    for (at, limit) in middles(&rig.journal("R00"), 0).into_iter().enumerate().skip(5).step_by(stride) {
        let id = format!("R{at:02}");
        std::fs::remove_file(rig.folder.join("log")).unwrap();
        assert_ne!(with_file_limit(rig, &line(&id), limit, false).code, Some(0));
        rig.ok(&format!("resume {id} --yes --unknown-run done"));
        check(at);
    }
}

#[test]
fn a_roll_that_dies_at_any_record_resumes_to_the_end() {
    let rig = Rig::with(1, THREE);
    let baseline = rig.states();
    die_and_resume(&rig, &format!("roll a b --run '{LOG}'"), 1, |at| {
        assert_eq!(
            (rig.logged(), rig.states()),
            (vec!["a".into(), "b".into()], baseline.clone()),
            "record {at}"
        );
    });
}

#[test]
fn too_few_servers_and_a_name_for_two_machines_are_refused() {
    let rig = Rig::with(
        2,
        "backend web\n server a {b} check\n server b {c} check\n server c {d} check\n server d {d} check\n",
    );
    rig.run("roll '*' --batch 3 --run true --yes").exits(3).says("--allow min-servers");
    let roll =
        rig.spawn(&format!("roll a b --change R --run '{LOG}; until [ -e go ]; do sleep 0.05; done' --yes"));
    roll.wait_for("a: the command is running");
    rig.origins.set_dead(Origin::D, true);
    until("two servers are down", || {
        ["web/c", "web/d"].iter().all(|row| state_column(&rig.nodes[0], row, "srv_op_state") == "0")
    });
    rig.go();
    roll.finish().exits(4).says("1 of 4 servers of web would be up; 2 must");
    assert_eq!((rig.logged().len(), rig.bits("web/b")), (1, vec![0, 0]));

    let rig = Rig::with(2, THREE);
    reconfigure(&rig.nodes[1], "server c 127.0.1.3", "server c 127.0.1.4");
    rig.run("roll c --run true --yes").exits(3).says("--allow different-machines");
    rig.ok("roll c --by address --run 'echo $HAFLEET_ADDRESS >> log' --yes");
    assert_eq!(rig.logged(), ["127.0.1.3", "127.0.1.4"]);
}

fn restart_haproxy(rig: &Rig) -> String {
    let haproxy = lab::program("haproxy").unwrap();
    format!(
        "cd {}/$HAFLEET_NODE && test -e out-of-rotation && p=$(cat haproxy.pid) && kill $p && while ps -o stat= -p $p | grep -qv Z; do sleep 0.02; done && \
         {} -W -D -f $PWD/haproxy.cfg -p $PWD/haproxy.pid -S $PWD/master.sock >start.log 2>&1 && echo $HAFLEET_NODE >> ../log",
        rig.folder.display(),
        haproxy.display()
    )
}

#[test]
fn twelve_nodes_are_restarted_with_no_failed_request_and_another_changes_holds_intact() {
    let rig = Rig::new(Shape {
        nodes: 12,
        ssh: true,
        outer: true,
        backends: Some(PAIR.into()),
        ..Shape::default()
    });
    rig.ok(&format!("maint a --change HOLD {AT_ONCE}"));
    let workers = || Vec::from_iter(rig.nodes.iter().map(|node| node.worker().unwrap()));
    let (before, traffic) = (workers(), rig.traffic(rig.entrances(), 200));
    rig.ok(&format!(
        "roll-nodes --wave 50% --interval 0 --allow min-nodes --run '{}' --yes",
        restart_haproxy(&rig)
    ));
    assert!(before.iter().zip(workers()).all(|(before, after)| *before != after));
    assert_eq!(
        (rig.logged().len(), rig.bits("web/a"), rig.origins.hits(Origin::B), traffic.stop().1),
        (12, vec![1; 12], 0, 0)
    );
    assert!(rig.nodes_with_file("out-of-rotation").is_empty());
}

#[test]
fn a_roll_of_nodes_that_dies_at_a_sample_of_records_resumes_to_the_end() {
    let rig = Rig::with(2, PAIR);
    rig.ok(&format!("maint a --change HOLD {AT_ONCE}"));
    let (held, names) = (rig.states(), Vec::from_iter(rig.nodes.iter().map(|node| node.name.clone())));
    let run = "test -e $HAFLEET_NODE/out-of-rotation && echo $HAFLEET_NODE >> log";
    die_and_resume(&rig, &format!("roll-nodes --interval 0 --allow min-nodes --run '{run}'"), 9, |at| {
        assert_eq!((rig.logged(), rig.states()), (names.clone(), held.clone()), "record {at}");
        assert!(rig.nodes_with_file("out-of-rotation").is_empty(), "record {at}");
    });
}

#[test]
fn a_reboot_is_over_only_when_the_boot_id_is_new_and_a_failed_command_leaves_its_node_out() {
    let rig = Rig::with(3, PAIR);
    // Stands in for the kernel, whose boot id cannot be changed here.
    sh(
        &rig.folder,
        "mkdir bin; echo one > boot; printf '#!/bin/sh\\ncase $1 in */boot_id) exec /bin/cat %s/boot;; esac\\nexec /bin/cat \"$@\"\\n' $PWD > bin/cat; chmod +x bin/cat",
    );
    let path = format!("{}/bin:{}", rig.folder.display(), std::env::var("PATH").unwrap());
    let spawn = |line: &str| Running::start(rig.command(line).env("PATH", &path));
    let roll = spawn("roll-nodes -z b --change R --reboot --run 'echo ran >> log' --yes");
    until("the command has run", || !rig.logged().is_empty());
    rig.nodes[0].stop().unwrap();
    assert_eq!(rig.nodes_with_file("out-of-rotation").len(), 1);
    roll.stop("KILL");
    spawn("resume R --yes").finish().exits(3).says("its end is unknown");
    sh(&rig.folder, "echo two > boot");
    spawn("resume R --yes").finish().exits(0);
    assert!(
        rig.nodes[0].states().is_ok()
            && rig.logged().len() == 1
            && rig.nodes_with_file("out-of-rotation").is_empty()
    );

    spawn("roll-nodes -z b --change S --reboot --run true --run-timeout 1s --yes")
        .finish()
        .exits(4)
        .says("no new boot in 1s");
    rig.ok("restore S --yes");
    rig.run("roll-nodes --interval 0 --change T --run 'echo no; false' --yes")
        .exits(4)
        .says("| no")
        .says("exit status 1");
    assert_eq!(rig.nodes_with_file("out-of-rotation").len(), 1);
}

#[test]
fn the_screen_and_the_metrics_follow_a_roll_and_its_ramp() {
    let rig = Rig::with(1, "backend web\n server a {b} weight 10\n server b {c} weight 10\n");
    let port = rig.ports.take().unwrap();
    let gate = "--ramp 50% --ramp-interval 0 --gate 'test ! -e log || test -e go'";
    let mut roll =
        Terminal::open(&rig, &format!("roll '*' --run '{LOG}' {gate} --metrics 127.0.0.1:{port} --yes"));
    roll.shows("batch 1 of 2").shows("ramping").shows("GATE:");
    let metrics = response(send(port, "/metrics", ""));
    for sample in [
        "roll_batches{fleet=\"lab\"} 2",
        "roll_batches_done{fleet=\"lab\"} 0",
        "gate_failing{fleet=\"lab\"} 1",
        "weights_held{fleet=\"lab\",node=\"haproxy-main-01\",zone=\"us-east1-b\"} 1",
    ] {
        assert!(metrics.contains(sample), "no {sample} in {metrics}");
    }
    rig.go();
    roll.exits(0).shows("everything has returned");
}
