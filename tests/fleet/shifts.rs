//! `shift`, judged at the origins.

use crate::{runbooks::APPLY, support::*};

const CANARY: &str =
    "backend web\n server a {b} weight 1\n server b {c} weight 1\n server new {canary} weight 0\n";

/// The canary's percentage of 400 requests.
fn share(rig: &Rig) -> f64 {
    let before = rig.origins.hits(Origin::Canary);
    for _ in 0..20 {
        let side_by_side = [(); 20].map(|()| send(rig.nodes[0].port, "/", ""));
        drop(side_by_side.map(response));
    }
    (rig.origins.hits(Origin::Canary) - before) as f64 / 4.0
}

fn weights(rig: &Rig) -> [u32; 3] {
    ["web/a", "web/b", "web/new"].map(|row| rig.weights(row)[0])
}

#[test]
fn each_share_lands_within_a_point_and_stands_through_a_reload_and_the_weights_return() {
    for configured in ["weight 0", "weight 1"] {
        let rig = Rig::pinned(1, &CANARY.replace("weight 0", configured));
        rig.nodes[0].ask("set server web/b weight 3").unwrap();
        let before = weights(&rig);
        for percent in [1.0, 25.0, 100.0] {
            rig.ok(&format!("shift {percent}% new --change C {AT_ONCE}")).says("the weights give");
            assert!((share(&rig) - percent).abs() <= 1.0, "{percent}: {:?}", weights(&rig));
            rig.nodes[0].reload().unwrap();
            assert!((share(&rig) - percent).abs() <= 1.0, "{percent}: {:?}", weights(&rig));
        }
        rig.ok(&format!("restore C {AT_ONCE}"));
        assert!(
            weights(&rig) == before && rig.bits("web/a") == [0] && rig.has_no_pins(),
            "{:?}",
            weights(&rig)
        );
    }
}

#[test]
fn a_list_climbs_behind_its_gates_and_resume_goes_on() {
    let rig = Rig::with(1, CANARY);
    let climb = rig.spawn(&format!("shift 50%,100% new --change C --ramp-interval 10m {AT_ONCE}"));
    climb.wait_for("next share in 10m");
    climb.stop("KILL");
    assert_eq!(weights(&rig), [1, 1, 2]);
    rig.run("verify C").exits(4);
    rig.ok("resume C --ramp-interval 0 --yes");
    assert_eq!(share(&rig), 100.0);
    rig.ok(&format!("restore C {AT_ONCE}"));
    rig.origins.set_sick(Origin::Canary, true);
    let _traffic = rig.traffic(rig.entrances(), 100);
    rig.run(&format!("shift 25%,50%,100% new --change D --on-gate-failure back {AT_ONCE}"))
        .exits(4)
        .says("the run is undone");
    assert_eq!(weights(&rig), [1, 1, 0]);
}

#[test]
fn a_new_neighbour_or_a_lost_one_is_not_done() {
    let rig = Rig::with(1, CANARY);
    rig.ok(&format!("shift 50% new --change C {AT_ONCE}"));
    rig.nodes[0].ask("set server web/a state maint").unwrap();
    rig.run("verify C").exits(4).says("get 66.67% of web, not 50%");
    rig.ok(&format!("shift 100% new --change C {AT_ONCE}"));
    reconfigure(&rig.nodes[0], " server new", " server late 127.0.1.9:80\n server new");
    rig.run("verify C").exits(4);
    rig.ok("watch C --for 500ms");
    assert_eq!(share(&rig), 100.0);
}

#[test]
fn it_refuses_where_weights_do_not_steer() {
    let many = String::from_iter((1..=9).map(|it| format!(" server new{it} 127.0.1.{it}:80\n")));
    let cases = [
        ("balance leastconn", "goes by the open connections"),
        ("balance source", "a hash"),
        ("balance first", "ignores any weight"),
        ("balance static-rr", "statically"),
        ("stick-table type ip size 1\n stick on dst", "stick table"),
        ("server new0 {d} backup", "is a backup"),
        (
            &format!("server idle {{d}} disabled\n{many}"),
            "nearest share that weights can give in b6 is 3.76%",
        ),
    ];
    let backend = |(at, (line, _)): (usize, &(&str, &str))| {
        format!("backend b{at}\n {line}\n server a {{b}}\n server new {{canary}}\n")
    };
    let rig = Rig::with(1, &(PAIR.to_owned() + &String::from_iter(cases.iter().enumerate().map(backend))));
    for (at, (_, why)) in cases.iter().enumerate() {
        rig.run(&format!("shift 1% b{at}/new* {AT_ONCE}")).exits(3).says(why);
    }
    rig.run(&format!("shift 50% web/* {AT_ONCE}")).exits(3).says("no other server of web");
    rig.ok(&format!("shift 100% b2/new {AT_ONCE}"));
    for bad in ["25", "101%", "-1%", "1%,,2%", "nan%"] {
        rig.run(&format!("shift {bad} a")).exits(2).says(bad).says("is not a share");
    }
}

#[test]
fn a_shift_waits_for_a_slow_start() {
    for weight in [1, 100] {
        let rig = Rig::with(1, &CANARY.replace("weight 1\n", &format!("weight {weight} slowstart 3s\n")));
        for state in ["maint", "ready"] {
            rig.nodes[0]
                .ask(&format!("set server web/a state {state}; set server web/b state {state}"))
                .unwrap();
        }
        rig.ok(&format!("shift 10% new --change C {AT_ONCE}"));
        assert!(share(&rig) <= 12.0);
    }
}

#[test]
fn a_later_ready_may_move_the_share() {
    let rig = Rig::with(1, CANARY);
    for step in ["maint a", "shift 50% new", "ready a"] {
        rig.ok(&format!("{step} --change C {AT_ONCE}"));
    }
    assert!(share(&rig) < 40.0);
}

#[test]
fn a_later_step_explains_only_its_own_part_of_a_missed_share() {
    let rig = Rig::with(1, CANARY);
    rig.runbook(
        &[],
        &["all do shift 50% new", "out do maint a", "look confirm Go?", "work run echo ran >> log"],
    );
    rig.run(APPLY).exits(4);
    rig.nodes[0].ask("set server web/b state maint").unwrap();
    rig.run("resume C --confirm look --yes").exits(4).says("get 100% of web, not 50%");
    rig.nodes[0].ask("set server web/b state ready").unwrap();
    rig.ok(&format!("maint new --change C {AT_ONCE}"));
    rig.run("resume C --confirm look --yes").exits(4).says("get 0% of web, not 50%");
    assert!(rig.logged().is_empty());
}
