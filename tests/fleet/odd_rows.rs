//! One odd row never costs the node.

use crate::support::*;

const DISABLED: &str = "backend off\n disabled\n server a 127.0.0.1:1\n";

#[test]
fn a_disabled_backend_that_a_reload_adds_does_not_stop_repairs() {
    let rig = Rig::with(1, PAIR);
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    let watcher = rig.watcher("C", "");
    reconfigure(&rig.nodes[0], "backend web\n server", &format!("{DISABLED}backend web\n server"));
    watcher.wait_for("REPAIRED");
    assert_eq!(rig.bits("web/a"), [1]);
    rig.ok("status");
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!(rig.bits("web/a"), [0]);
}

#[test]
fn every_form_of_server_line_goes_out_is_pinned_and_comes_back() {
    let forms = [
        "127.0.0.1",
        "127.0.0.1:+1",
        "127.0.0.1:-1",
        "*:80",
        "0.0.0.0",
        "[::1]:80",
        "ipv4@127.0.0.1:80",
        "ipv6@::1:80",
        "unix@{folder}/x.sock",
        "{folder}/y.sock",
        "abns@hafleet",
        "localhost:80",
        "gone.invalid:80 init-addr none",
        "{d} weight 0",
        "{d} backup",
        "{d} disabled",
        "{d} id 4000",
        "{d} track web/b",
        "{d} check addr 127.0.0.1 slowstart 1s",
        "{d} cookie 'a,b' maxconn 1",
    ];
    let servers: String =
        forms.iter().zip(1..).map(|(form, at)| format!(" server x{at}.A_b:c-d {form}\n")).collect();
    let others = "peers mesh\n peer far 127.0.0.1:1\nring logs\n server sink 127.0.0.1:1\nbackend empty\nlisten both\n server x0 {d}\n server y {c}\n";
    let backends =
        format!("{PAIR}{DISABLED}{others}backend forms\n server stays {{c}} weight 256\n{servers}");
    let rig = Rig::new(Shape { nodes: 1, pins: true, backends: Some(backends), ..Shape::default() });
    let baseline = rig.states();
    rig.ok("doctor");
    rig.ok(&format!("maint 'x*' --change C {AT_ONCE}"));
    rig.nodes[0].reload().unwrap();
    assert!(rig.nodes[0].states().unwrap().iter().all(|(row, bits)| !row.contains("/x") || bits & 1 == 1));
    rig.ok("verify C");
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!(rig.states(), baseline);
}
