//! Gates that keep watching, runs that undo themselves, and drills.

use std::time::Instant;

use crate::support::*;

const HEALTHY: &str = "--gate 'test ! -e bad'";

fn go_bad(rig: &Rig) {
    sh(&rig.folder, "touch bad");
}

#[test]
fn a_zone_that_answers_500_goes_back_out_by_itself_at_a_tenth_of_the_cost() {
    let rig = Rig::with(3, "backend web\n server a {b} weight 100 check\n server b {c} weight 100 check\n");
    rig.ok(&format!("maint a --change C {AT_ONCE}"));
    rig.origins.set_sick(Origin::B, true);
    let (traffic, began) = (rig.traffic(rig.entrances(), 600), Instant::now());
    rig.run(&format!("restore C --ramp 10%,50% --on-gate-failure back {ONE_BY_ONE}"))
        .exits(4)
        .says("turning back");
    rig.ok("verify C --holding");
    assert!(rig.bits("web/a") == [1; 3] && state_column(&rig.nodes[0], "web/a", "srv_uweight") == "100");
    // Both restores are counted over the same number of requests.
    until("the count is over", || traffic.served() + traffic.failed() > 6000);
    let ((served, careful), took) = (traffic.stop(), began.elapsed());

    let traffic = rig.traffic(rig.entrances(), 600);
    let _plain = rig.spawn(&format!("restore C {ONE_BY_ONE}"));
    until("the count is over", || traffic.served() + traffic.failed() > served + careful);
    let plain = traffic.stop().1;
    println!("over {took:?}: {careful} failed requests against {plain}");
    assert!(careful > 0 && careful * 10 < plain, "{careful} against {plain}");
}

#[test]
fn a_rollout_that_turns_back_undoes_its_own_step_and_no_other() {
    let rig = Rig::with(3, &format!("{PAIR} server c {{d}} weight 10 check\n"));
    for id in ["C", "adhoc"] {
        rig.ok(&format!("drain a --change {id} {AT_ONCE}"));
        let before = rig.states();
        for step in ["maint a b", "ready a", "weight 3 c"] {
            let second_wave_fails = "--gate 'test $HAFLEET_WAVE = 1' --on-gate-failure back";
            rig.run(&format!("{step} --change {id} {second_wave_fails} {ONE_BY_ONE}"))
                .exits(4)
                .says("haproxy-main-01: done")
                .says("turning back");
            assert_eq!(
                (rig.states(), state_column(&rig.nodes[0], "web/c", "srv_uweight")),
                (before.clone(), "10".into()),
                "{id}: {step}"
            );
            rig.ok(&format!("verify {id} --holding"));
        }
        rig.ok(&format!("restore {id} {AT_ONCE}"));
        assert_eq!(rig.bits("web/a"), [0; 3]);
    }
}

#[test]
fn a_gate_that_cannot_be_evaluated_holds() {
    let rig = Rig::with(2, PAIR);
    let broken =
        "--gate 'test $HAFLEET_WAVE = 1 || ./no-such-probe' --gate-timeout 1s --on-gate-failure back";
    rig.run(&format!("maint a --change C {broken} {ONE_BY_ONE}")).exits(4).never_says("turning back");
    assert_eq!(rig.bits("web/a"), [1, 0]);
}

#[test]
fn gates_go_on_in_a_soak_and_in_a_watch() {
    for (flags, sign) in [("--soak 1h", "over; the gates go on for 1h"), ("--watch", "watch by")] {
        let rig = Rig::with(1, PAIR);
        let maint =
            rig.spawn(&format!("maint a --change C {HEALTHY} {flags} --on-gate-failure back {AT_ONCE}"));
        maint.wait_for(sign);
        go_bad(&rig);
        maint.finish().exits(4).says("turning back");
        assert_eq!(rig.bits("web/a"), [0]);
    }
    let rig = Rig::with(1, PAIR);
    rig.ok(&format!("drain a {HEALTHY} --soak 500ms {AT_ONCE}"))
        .says("your gates hold, with no traffic to judge by after the last wave");
    let maint = rig.spawn(&format!("maint a {HEALTHY} --gate-timeout 500ms --watch {AT_ONCE}"));
    maint.wait_for("watch by");
    go_bad(&rig);
    maint.wait_for("ALARM a gate still fails");
    assert_eq!(rig.bits("web/a"), [1]);
}

#[test]
fn a_roll_takes_a_bad_batch_out_again() {
    let rig = Rig::with(1, "backend web\n server a {b} weight 10 check\n server b {c} weight 10 check\n");
    rig.run(&format!("roll '*' --change R {HEALTHY} --ramp 50% --ramp-interval 0 --on-gate-failure back --run 'echo ran >> log; [ -e go ] || touch bad' --yes")).exits(4);
    assert_eq!((rig.bits("web/a"), rig.bits("web/b")), (vec![1], vec![0]));
    sh(&rig.folder, "rm bad; touch go");
    rig.ok("resume R --yes");
    assert_eq!(
        (rig.logged().len(), rig.bits("web/a"), state_column(&rig.nodes[0], "web/a", "srv_uweight")),
        (2, vec![0], "10".into())
    );
}

#[test]
fn a_drill_ends_at_the_baseline_however_it_goes() {
    let rig = Rig::new(Shape { pins: true, backends: Some(PAIR.into()), ..Shape::default() });
    let baseline = rig.states();
    let at_baseline = || assert!(rig.states() == baseline && rig.has_no_pins());
    let out = |id: &str| {
        let drill = rig.spawn(&format!("drill a --for 1h --change {id} {HEALTHY} {AT_ONCE}"));
        drill.wait_for("over; the gates go on for 1h");
        assert_eq!(rig.bits("web/a"), [1; 3]);
        drill
    };
    rig.ok(&format!("drill a --for 500ms --change PASS {HEALTHY} {AT_ONCE}"))
        .says("the drill passed; out in");
    rig.ok("report PASS").says("**Drill:** passed");
    at_baseline();
    out("TERM").stop("TERM").exits(4).says("the drill FAILED (interrupted)");
    at_baseline();
    out("KILL").stop("KILL");
    rig.ok("changes").says("OVERDUE");
    rig.ok("resume KILL --yes");
    at_baseline();
    out("WATCHED").stop("KILL");
    rig.ok("watch WATCHED").says("restoring it");
    at_baseline();
    let drill = out("GATE");
    go_bad(&rig);
    drill.finish().exits(4).says("the drill FAILED (a gate fails");
    at_baseline();
}
