//! Only a check that has run since is health, and a check may say which role a machine has.

use std::fs;

use crate::support::{clients::*, *};

/// Every machine is in both pools. A row's check fails while `set_role` says so.
fn database() -> Rig {
    let pool = |name: &str| {
        format!(
            "backend {name}\n option httpchk\n http-check send meth GET uri-lf /rotation/%[be_name]-%[srv_name]\n server a {{b}} check\n server b {{c}} check\n server c {{d}} check\n"
        )
    };
    let rig = Rig::with(1, &(pool("web") + &pool("reads")));
    make_primary(&rig, "a");
    until("the roles are known", || {
        landings(&rig.nodes[0], "") == only([Origin::B])
            && landings(&rig.nodes[0], READS) == only([Origin::C, Origin::D])
    });
    rig
}

const READS: &str = "x-backend: reads\r\n";

fn make_primary(rig: &Rig, primary: &str) {
    for server in ["a", "b", "c"] {
        let (passes, fails) = if server == primary { ("web", "reads") } else { ("reads", "web") };
        let _ = fs::remove_dir_all(rig.folder.join(format!("{passes}-{server}")));
        fs::create_dir_all(rig.folder.join(format!("{fails}-{server}/out-of-rotation"))).unwrap();
    }
}

#[test]
fn a_former_primary_returns_as_a_replica_and_can_be_the_primary_again() {
    let rig = database();
    rig.ok(&format!("maint a --allow empty-backend --change C {AT_ONCE}"));
    make_primary(&rig, "b");
    until("b takes the writes", || landings(&rig.nodes[0], "") == only([Origin::C]));
    let writer = Client::start(&rig.nodes[0], "");
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!(writer.answers(), only([Origin::C]));
    until("a takes reads", || landings(&rig.nodes[0], READS) == only([Origin::B, Origin::D]));
    make_primary(&rig, "a");
    until("a takes the writes", || landings(&rig.nodes[0], "") == only([Origin::B]));
}

#[test]
fn one_of_two_replicas_is_rolled_and_is_promised_no_writes() {
    let rig = database();
    let (writer, reader) = (Client::start(&rig.nodes[0], ""), Client::start(&rig.nodes[0], READS));
    rig.ok("roll b c --run true --yes");
    rig.ok(&format!("maint b --change C {AT_ONCE}"));
    rig.ok("restore C --dry-run").says("reads: c 100% -> b 50% + c 50%").never_says("web: ");
    assert_eq!((writer.answers(), reader.answers()), (only([Origin::B]), only([Origin::C, Origin::D])));
}

#[test]
fn a_dead_server_takes_no_cookie_client_on_its_way_back_and_may_be_left_to_its_checks() {
    let rig = Rig::with(1, &format!("{STICKY_PAIR} option redispatch\n"));
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.origins.set_dead(Origin::B, true);
    let client = Client::start(&rig.nodes[0], "cookie: S=a\r\n");
    rig.run(&format!("restore C --check-timeout 1s {AT_ONCE}")).exits(4).says("--allow failing-check");
    rig.ok(&format!("restore C --check-timeout 1s --allow failing-check {AT_ONCE}"));
    assert_eq!(client.answers(), only([Origin::C]));
    rig.origins.set_dead(Origin::B, false);
    until("its checks bring it back", || client.answers().contains(&Some(Origin::B)));
}

#[test]
fn a_server_that_is_rising_is_given_the_time_for_it() {
    let rig = Rig::with(1, "backend web\n server a {b} check rise 12\n server b {c} check\n");
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.origins.set_dead(Origin::B, true);
    let restore = rig.spawn(&format!("restore C --check-timeout 3s {AT_ONCE}"));
    until("a check has failed", || rig.nodes[0].ask("show stat web 4 -1").unwrap().contains("L7STS"));
    rig.origins.set_dead(Origin::B, false);
    restore.finish().exits(0);
    assert_eq!(landings(&rig.nodes[0], ""), only([Origin::B, Origin::C]));
}

#[test]
fn a_return_cuts_the_backups_sessions_only_once_it_serves_and_starts_slowly() {
    let rig = Rig::with(
        1,
        "backend web\n retries 0\n server a {b} check weight 100 slowstart 10m on-marked-up shutdown-backup-sessions\n server b {c} backup\n",
    );
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let request = rig.hold_request(rig.nodes[0].port, "");
    rig.origins.set_dead(Origin::B, true);
    rig.run(&format!("restore C --check-timeout 1s {AT_ONCE}")).exits(4);
    assert!(is_open(&request) && rig.weights("web/a") == [100]);
    rig.origins.set_dead(Origin::B, false);
    rig.ok(&format!("restore C {AT_ONCE}"));
    until("the backup's client is cut", || !is_open(&request));
    assert_eq!(
        (state_column(&rig.nodes[0], "web/a", "srv_op_state"), rig.weights("web/a")),
        ("1".into(), vec![100])
    );
    assert_eq!(landings(&rig.nodes[0], ""), only([Origin::B]));
}

#[test]
fn a_pass_from_a_dump_lets_no_node_join() {
    let rig = Rig::pinned(2, "backend web\n server a {b} check inter 3s\n");
    let node = &rig.nodes[0];
    until("it has passed", || node.ask("show stat web 4 -1").unwrap().contains("L7OK"));
    fs::write(node.state_file(), node.ask("show servers state").unwrap()).unwrap();
    rig.ok(&format!("shutdown -z {} --node {} --change S {AT_ONCE}", node.zone, node.name));
    rig.origins.set_dead(Origin::B, true);
    rig.run(&format!("restore S --check-timeout 4s {AT_ONCE}")).exits(4);
    assert_eq!(rig.nodes_with_file("out-of-rotation").len(), 1);
    rig.origins.set_dead(Origin::B, false);
    rig.ok(&format!("restore S {AT_ONCE}"));
    assert_eq!(landings(node, ""), only([Origin::B]));
}
