//! Changes that an earlier release left open. Their journals are fixtures, written by that release.

use std::fs;

use crate::support::{servers::Etcd, *};

const CANARY: &str = "web/gke-cny-web";

fn install(rig: &Rig, id: &str) {
    let fixture = format!("{}/tests/fixtures/journals/changes/lab/{id}.jsonl", env!("CARGO_MANIFEST_DIR"));
    fs::create_dir_all(rig.journal(id).parent().unwrap()).unwrap();
    fs::copy(fixture, rig.journal(id)).unwrap();
}

/// A lab with the journal `id`, and the canary pinned and held on the nodes from `first` on.
fn left_by_the_release(id: &str, first: usize) -> (Rig, States) {
    let rig = Rig::new(Shape { pins: true, ..Shape::default() });
    let (baseline, port) = (rig.states(), rig.origins.port(Origin::Canary));
    install(&rig, id);
    for node in &rig.nodes[first..] {
        let pins = format!("1\n# hafleet {id}\n0 web 0 gke-cny-web - 2 1 1 1 0 1 0 0 0 0 0 0 - {port} -\n");
        fs::write(node.state_file(), pins).and_then(|()| node.reload()).unwrap();
    }
    (rig, baseline)
}

#[test]
fn pins_and_a_shutdown_of_format_1_are_verified_reported_and_restored_from_either_store() {
    for in_etcd in [false, true] {
        let (rig, mut baseline) = left_by_the_release("OPEN", 0);
        sh(
            &rig.folder,
            "for node in haproxy-*; do touch $node/chef-paused; done; touch haproxy-main-01/out-of-rotation",
        );
        rig.nodes[0].stop().unwrap();
        let _etcd = in_etcd.then(|| (Etcd::start(&rig, 1, &[]), rig.ok("migrate OPEN")));
        rig.ok("verify OPEN").says("every hold of OPEN is in place on 3 nodes");
        rig.ok("report OPEN").says("| READY | MAINT | MAINT (held) |").says("stopped, and confirmed");
        rig.ok(&format!("restore OPEN {AT_ONCE}"));
        // Somebody had drained this row by hand before the stop.
        baseline.get_mut("haproxy-main-01").unwrap().insert("api/api-gke-us-east1-d".into(), 8);
        assert_eq!(rig.states(), baseline);
        assert!(rig.has_no_pins() && rig.nodes_with_file("chef-paused").is_empty());
        assert!(rig.nodes_with_file("out-of-rotation").is_empty());
        rig.ok("verify OPEN").says("restored");
    }
}

#[test]
fn a_restore_of_format_1_that_stopped_half_way_is_resumed() {
    let (rig, baseline) = left_by_the_release("RESTORING", 1);
    assert_eq!(rig.bits(CANARY), [0, 1, 1]);
    rig.run("verify RESTORING").exits(4).says("haproxy-main-[02-03]: not restored yet");
    rig.ok("resume RESTORING --gate true --yes");
    assert!(rig.states() == baseline && rig.has_no_pins());
}

#[test]
fn jobs_and_weights_of_every_format_are_finished_from_either_store() {
    // The journal, how it left the node, the command that ends it, and the machines that are still to roll.
    let failed_roll = |id| (id, "web/b state maint", "resume", &["b", "c", "d"][..]);
    let left_open = [
        failed_roll("ROLL"),
        failed_roll("ROLL-CARRIED"),
        failed_roll("ROLL-2"),
        failed_roll("ROLL-2-CARRIED"),
        ("WEIGHT", "web/a weight 25", "restore", &[]),
        ("WEIGHT-CARRIED", "web/a weight 25", "restore", &[]),
        ("RAMP", "web/a weight 10", "resume --ramp 50% --ramp-interval 0", &[]),
        ("RAMP-CARRIED", "web/a weight 10", "resume --ramp 50% --ramp-interval 0", &[]),
        ("DRILL", "web/a state maint", "resume", &[]),
    ];
    for in_etcd in [false, true] {
        let rig = Rig::with(1, FOUR);
        let (baseline, _etcd) = (rig.states(), in_etcd.then(|| Etcd::start(&rig, 1, &[])));
        for (id, state, verb, to_roll) in left_open {
            sh(&rig.folder, "touch go; : > log");
            install(&rig, id);
            rig.nodes[0].ask(&format!("set server {state}")).unwrap();
            in_etcd.then(|| rig.ok(&format!("migrate {id}")));
            rig.ok(&format!("{verb} {id} --yes"));
            assert_eq!((rig.states(), rig.weights("web/a")), (baseline.clone(), vec![100]), "{id}");
            assert_eq!(rig.logged(), to_roll, "{id}");
            rig.ok(&format!("report {id}")).says("**State:** restored");
        }
    }
}
