use std::sync::Arc;

use super::*;
use crate::{
    model::{Load, Worker},
    testing::{node, row, snapshot},
};

#[test]
fn errors_and_queues_are_judged_against_before_and_silence_clears_nothing() {
    let (lb, backend) = (node("lb", "z", "r"), "w".parse::<ProxyName>().unwrap());
    let at = |responses, errors, queue| {
        Arc::new(Snapshot {
            backends: [(backend.clone(), Load { responses, errors, queue, lately: None })].into(),
            ..snapshot([("w/a", row(1))])
        })
    };
    let mut gate = ErrorGate::default();
    gate.follow(Followed::whole(&lb, at(1000, 100, 5)));
    for (responses, errors, queue, passes) in [
        (1100, 112, 25, true),
        (1200, 150, 0, false),
        (1200, 150, 0, false),
        (1205, 150, 0, false),
        (1230, 151, 0, true),
        (1300, 151, 26, false),
    ] {
        let observations = [(lb.name.clone(), Observation::Up(at(responses, errors, queue)))].into();
        assert_eq!(
            gate.judge(&Gates::default(), &[], &observations, Duration::ZERO).is_ok(),
            passes,
            "at {responses} responses"
        );
    }
}

#[test]
fn a_machine_is_waited_for_until_the_round_robin_has_reached_it() {
    let (lb, mut gate) = (node("lb", "z", "r"), ErrorGate { wants_evidence: true, ..ErrorGate::default() });
    let at = |responses| {
        let used = Row { idle_for: Some(Duration::ZERO), ..row(1) };
        Arc::new(Snapshot {
            backends: [("w".parse().unwrap(), Load { responses, ..Load::default() })].into(),
            ..snapshot([("w/a", row(1)), ("w/b", used)])
        })
    };
    gate.follow(Followed { returned: ["w/a".parse().unwrap()].into(), ..Followed::whole(&lb, at(0)) });
    let waits = [(1, 90), (2, 200), (9, 90)].map(|(responses, waited)| {
        let seen = [(lb.name.clone(), Observation::Up(at(responses)))].into();
        matches!(
            gate.judge(&Gates::default(), &[], &seen, Duration::from_secs(waited)),
            Ok(Judged::Wanting(_))
        )
    });
    assert_eq!(waits, [true, false, false]);
}

#[test]
fn with_no_past_a_returned_machine_is_compared_with_the_others() {
    let passes = [100, 1000].map(|errors| {
        let (lb, mut gate) =
            (node("lb", "z", "r"), ErrorGate { wants_evidence: true, ..ErrorGate::default() });
        let at = |responses, own, others| {
            let with = |errors| Row { answers: Answers { responses, errors }, ..row(1) };
            let load = Load { responses: 2 * responses, errors: own + others, ..Load::default() };
            Arc::new(Snapshot {
                backends: [("w".parse().unwrap(), load)].into(),
                ..snapshot([("w/a", with(own)), ("w/b", with(others))])
            })
        };
        gate.follow(Followed {
            returned: ["w/a".parse().unwrap()].into(),
            ..Followed::whole(&lb, at(0, 0, 0))
        });
        let seen = [(lb.name.clone(), Observation::Up(at(1000, errors, 100)))].into();
        gate.judge(&Gates::default(), &[], &seen, Duration::ZERO).is_ok()
    });
    assert_eq!(passes, [true, false]);
}

#[test]
fn errors_that_a_stats_file_carries_over_a_reload_are_not_new() {
    let (lb, mut gate) = (node("lb", "z", "r"), ErrorGate::default());
    let at = |pid, responses, errors| {
        let backends = [("w".parse().unwrap(), Load { responses, errors, ..Load::default() })].into();
        Arc::new(Snapshot { backends, worker: Worker { pid, started_us: 1 }, ..snapshot([("w/a", row(1))]) })
    };
    gate.follow(Followed::whole(&lb, at(1, 100, 0)));
    let passes = [at(2, 1000, 500), at(2, 1100, 500), at(2, 1200, 600)].map(|seen| {
        gate.judge(&Gates::default(), &[], &[(lb.name.clone(), Observation::Up(seen))].into(), Duration::ZERO)
            .is_ok()
    });
    assert_eq!(passes, [true, true, false]);
}
