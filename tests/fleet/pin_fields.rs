//! A pin changes only the field that it holds.

use std::{fs, net::Ipv4Addr};

use crate::support::{clients::*, dns::Dns, *};

const WEIGHED: &str = "backend web\n server a {b} weight 100 check\n server b {c} weight 100 check\n";

fn dump_and_reload(node: &LabNode) {
    fs::write(node.state_file(), node.ask("show servers state").unwrap())
        .and_then(|()| node.reload())
        .unwrap();
}

fn move_a_to_d(rig: &Rig) {
    let [from, to] = [Origin::B, Origin::D].map(|origin| format!(":{} ", rig.origins.port(origin)));
    reconfigure(&rig.nodes[0], &from, &to);
}

#[test]
fn a_server_returns_at_the_port_that_the_config_has_by_then() {
    let rig = Rig::pinned(1, WEIGHED);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    move_a_to_d(&rig);
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!((landings(&rig.nodes[0], ""), rig.origins.hits(Origin::B)), (only([Origin::C, Origin::D]), 0));
}

#[test]
fn a_serving_row_at_its_old_port_fails_verify_until_it_is_put_right() {
    let rig = Rig::pinned(1, WEIGHED);
    rig.ok(&format!("weight 50% a --change W {AT_ONCE}"));
    move_a_to_d(&rig);
    rig.run("verify W").exits(4).says("a pin keeps web/a at its old port");
    rig.ok("resume W --yes");
    rig.nodes[0].reload().unwrap();
    assert_eq!((landings(&rig.nodes[0], ""), rig.weights("web/a")), (only([Origin::C, Origin::D]), vec![50]));
}

#[test]
fn a_pinned_weight_keeps_the_sites_maint_and_leaves_the_sites_dump() {
    let rig = Rig::pinned(1, WEIGHED);
    let node = &rig.nodes[0];
    node.ask("set server web/a state maint").unwrap();
    dump_and_reload(node);
    rig.ok(&format!("weight 50% web/* --change W {AT_ONCE}"));
    node.reload().unwrap();
    assert_eq!((landings(node, ""), rig.weights("web/b")), (only([Origin::C]), vec![50]));
    dump_and_reload(node);
    rig.ok(&format!("restore W {AT_ONCE}"));
    node.reload().unwrap();
    assert_eq!((landings(node, ""), rig.weights("web/b")), (only([Origin::C]), vec![100]));
}

#[test]
fn a_pinned_weight_of_0_outlasts_a_new_configured_weight_and_leaves_no_state_behind() {
    let rig = Rig::pinned(1, WEIGHED);
    let node = &rig.nodes[0];
    rig.ok(&format!("weight 0 a --change W {AT_ONCE}"));
    reconfigure(node, "weight 100", "weight 90");
    assert_eq!(landings(node, ""), only([Origin::C]));
    rig.ok(&format!("maint a --change M {AT_ONCE}"));
    rig.ok(&format!("restore W {AT_ONCE}"));
    assert_eq!(landings(node, ""), only([Origin::C]));
    rig.ok(&format!("restore M {AT_ONCE}"));
    rig.ok(&format!("weight 0 b --change W {AT_ONCE}"));
    node.reload().unwrap();
    rig.ok(&format!("restore W {AT_ONCE}"));
    assert_eq!(landings(node, ""), only([Origin::B, Origin::C]));
}

#[test]
fn a_pinned_weight_gives_a_dead_server_no_credit_and_haproxy_no_warning() {
    let state = if haproxy_version() >= (3, 1) { "init-state down" } else { "" };
    let backends = format!(
        "backend web\n server a {{dead}} weight 100 check fall 1000 {state}\n server b {{c}} weight 100\n"
    );
    let rig = Rig::new(Shape {
        nodes: 1,
        pins: true,
        backends: Some(backends),
        global: "zero-warning".into(),
        ..Shape::default()
    });
    rig.ok(&format!("weight 50% a --change W {AT_ONCE}"));
    rig.nodes[0].reload().unwrap();
    until("it is down", || state_column(&rig.nodes[0], "web/a", "srv_op_state") == "0");
    rig.ok(&format!("maint a --change M {AT_ONCE}"));
    rig.nodes[0].reload().unwrap();
    assert_eq!((rig.bits("web/a"), rig.weights("web/a")), (vec![1], vec![50]));
}

#[test]
fn a_held_machine_stays_in_its_slot() {
    let dns = Dns::start();
    let template =
        "backend web\n server-template s 3 web.test:80 resolvers r resolve-prefer ipv4 init-addr last,none\n";
    let rig = Rig::pinned(1, &format!("{}{template}", dns.section));
    let slots =
        || ["s1", "s2", "s3"].map(|slot| state_column(&rig.nodes[0], &format!("web/{slot}"), "srv_addr"));
    for last in [4, 3, 2] {
        dns.addresses.lock().unwrap().push(Ipv4Addr::new(127, 0, 0, last));
        until("it has a slot", || slots().contains(&format!("127.0.0.{last}")));
    }
    let before = (slots(), rig.ok(&format!("maint --address 127.0.0.2 --change C {AT_ONCE}")), rig.states());
    rig.nodes[0].reload().unwrap();
    assert_eq!((slots(), rig.states()), (before.0, before.2));
    rig.ok("verify C --address 127.0.0.2");
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert!(rig.has_no_pins());
}

#[test]
fn doctor_goes_by_the_first_state_file_of_the_config() {
    let rig = Rig::pinned(1, PAIR);
    rig.ok("doctor").says("pins can work");
    reconfigure(&rig.nodes[0], "nbthread 1", "nbthread 1\n server-state-file /dev/null");
    rig.ok("doctor").says("the config does not load the state file");
}
