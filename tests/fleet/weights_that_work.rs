//! A weight is done only where it steers requests, and the plan says where they will go.

use crate::support::{clients::*, dns::Dns, *};

#[test]
fn an_agent_is_off_for_as_long_as_a_weight_or_a_state_is_held() {
    let agent = CheckAgent::start("up 100%");
    let rig = Rig::pinned(
        1,
        &format!(
            "backend web\n server a {{b}} weight 100 agent-check agent-inter 50ms agent-port {}\n server b {{c}} weight 100\n",
            agent.port
        ),
    );
    let node = &rig.nodes[0];
    rig.ok(&format!("weight 0 a --allow agent-managed --change W {AT_ONCE}"));
    rig.run(&format!("maint a --change M {AT_ONCE}")).exits(5);
    for step in ["maint", "ready"] {
        rig.ok(&format!("{step} a --change W {AT_ONCE}"));
        node.reload().unwrap();
        assert!(!agent_is_on(node, "web/a") && landings(node, "") == only([Origin::C]));
    }
    rig.ok(&format!("restore W {AT_ONCE}"));
    assert!(agent_is_on(node, "web/a") && landings(node, "") == only([Origin::B, Origin::C]));
}

#[test]
fn a_weight_that_would_do_nothing_is_refused() {
    let dns = Dns::start();
    let backends = "backend web\n balance first\n server a {b} weight 100\n server b {c} weight 100\n\
        backend srv\n server-template s 1 _http._tcp.web.test resolvers r init-addr none\n\
        backend least\n balance leastconn\n server c {b} weight 100\n server d {c} weight 100\n\
        backend zero\n server e {b} weight 0\n server f {c} weight 100\n";
    let rig = Rig::with(1, &format!("{}{backends}", dns.section));
    rig.run(&format!("weight 1 a {AT_ONCE}")).exits(3).says("`balance first`");
    rig.run(&format!("weight 0 s1 --allow empty-backend {AT_ONCE}")).exits(3).says("SRV record");
    rig.run(&format!("weight 5% e {AT_ONCE}")).exits(3).says("rounds to 0");
    rig.ok("weight 1 c --dry-run").says("`balance leastconn`");
    rig.ok(&format!("weight 0 a {AT_ONCE}")).says("web: a 100%, up to its maxconn -> b 100%");
    assert_eq!(landings(&rig.nodes[0], ""), only([Origin::C]));
    rig.run(&format!("weight 100 e {AT_ONCE}")).exits(3).says("concentration");
    rig.ok(&format!("weight 5 e {AT_ONCE}"));
    assert_eq!(landings(&rig.nodes[0], "x-backend: zero\r\n"), only([Origin::B, Origin::C]));
}

#[test]
fn a_weight_that_a_static_hash_shows_and_does_not_use_is_not_done() {
    let rig = Rig::pinned(1, "backend web\n server a {b} weight 100\n server b {c} weight 50\n");
    rig.ok(&format!("weight 10 a --change W {AT_ONCE}"));
    reconfigure(&rig.nodes[0], "balance roundrobin", "balance source");
    assert_eq!(rig.weights("web/a"), [10]);
    rig.run("verify W").exits(4);
    rig.run("resume W --yes").exits(4);
    rig.ok(&format!("restore W {AT_ONCE}"));
    rig.run(&format!("weight 10 b --change X {AT_ONCE}")).exits(4);
    assert!(rig.has_no_pins());
}

#[test]
fn the_plan_knows_which_backups_take_over() {
    let rig = Rig::with(
        1,
        "backend web\n server a {b}\n server tiny {c} backup weight 1\n server big {d} backup weight 99\n",
    );
    rig.ok("maint a --dry-run").says("a 100% -> big 99% + tiny 1%");
    reconfigure(&rig.nodes[0], "option allbackups", "");
    rig.ok(&format!("maint a {AT_ONCE}")).says("a 100% -> tiny 100%");
    assert_eq!(landings(&rig.nodes[0], ""), only([Origin::C]));
}
