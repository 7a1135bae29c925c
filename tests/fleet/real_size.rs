//! Nodes as large and as far away as real ones.

use std::time::Duration;

use crate::support::*;

const FAR: Duration = Duration::from_millis(80);

/// Backends of two servers each, whose checks pass one after another over two seconds.
fn checked_backends(count: usize) -> String {
    let backend =
        |at| format!("backend b{at}\n server a {{b}} check inter 2s\n server b {{c}} check inter 2s\n");
    PAIR.to_owned() + &(0..count).map(backend).collect::<String>()
}

fn out_and_back(shape: Shape, pattern: &str) {
    let rig = Rig::new(Shape { ssh: true, delay: FAR, ..shape });
    let baseline = rig.states();
    rig.ok(&format!("maint {pattern} --change C {AT_ONCE}"));
    assert_ne!(rig.states(), baseline);
    rig.ok(&format!("restore C {AT_ONCE}"));
    assert_eq!(rig.states(), baseline);
}

#[test]
fn forty_checked_backends_come_back_in_one_restore() {
    for pins in [false, true] {
        out_and_back(Shape { nodes: 2, pins, backends: Some(checked_backends(40)), ..Shape::default() }, "a");
    }
}

#[test]
fn a_backend_of_a_thousand_checked_servers_comes_back_in_one_restore() {
    let backends = "backend web\n server spare {c} backup\n server-template s 1000 {b} check inter 4s\n";
    out_and_back(
        Shape {
            nodes: 1,
            global: "maxconn 2000".into(),
            backends: Some(backends.into()),
            ..Shape::default()
        },
        "'s[0-9]*'",
    );
}
