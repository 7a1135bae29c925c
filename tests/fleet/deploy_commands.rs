//! How a roll treats its command, here and on a node.

use crate::support::*;

const ROLLS: [&str; 2] = ["roll a --allow min-servers", "roll-nodes -z b --allow min-nodes"];

#[test]
fn output_is_shown_with_its_name_however_much_there_is_and_is_never_recorded() {
    let rig = Rig::with(1, PAIR);
    rig.script("talk", "head -c 70000000 /dev/zero; seq 5000; echo $((6 * 7))secret >&2; exit 3");
    for (roll, id) in ROLLS.iter().zip(["R", "S"]) {
        rig.run(&format!("{roll} --change {id} --run ./talk --yes"))
            .exits(4)
            .says(" | 42secret")
            .says("not shown")
            .says("exit status 3");
        rig.ok(&format!("report {id}")).never_says("42secret");
        assert!(!std::fs::read_to_string(rig.journal(id)).unwrap().contains("42secret"));
        rig.ok(&format!("restore {id} --yes"));
    }
}

#[test]
fn a_daemon_that_it_leaves_goes_on_printing_and_fails_nothing() {
    let rig = Rig::with(1, PAIR);
    rig.script(
        "start",
        "(until [ -e go -o ! -e start ]; do echo tick; sleep 0.02; done; echo tock && echo lived >> log) &",
    );
    ROLLS.iter().for_each(|roll| drop(rig.ok(&format!("{roll} --run ./start --yes"))));
    rig.go();
    until("both have outlived their rolls", || rig.logged().len() == 2);
}

#[test]
fn one_that_times_out_can_clean_up_and_an_empty_one_is_refused() {
    let rig = Rig::with(1, PAIR);
    rig.script("hang", "trap 'echo cleaned >> log; exit 1' TERM; echo waiting; sleep 600 & wait");
    for (roll, id) in ROLLS.iter().zip(["R", "S"]) {
        rig.run(&format!("{roll} --run ' ' --yes")).exits(2).says("the command is empty");
        rig.run(&format!("{roll} --change {id} --run ./hang --run-timeout 2s --yes"))
            .exits(4)
            .says("| waiting")
            .says("timed out after 2s");
        rig.ok(&format!("restore {id} --yes"));
    }
    until("both have cleaned up", || rig.logged().len() == 2);
}

#[test]
fn a_nodes_output_is_shown_while_its_command_runs_with_and_without_a_pool() {
    let rig = Rig::new(Shape { nodes: 1, ssh: true, backends: Some(PAIR.into()), ..Shape::default() });
    let go = rig.folder.join("go");
    let run = format!(
        "echo $((6 * 7)); until [ -e {0} ]; do sleep 0.02; done; rm {0}; echo $((7 * 7))",
        go.display()
    );
    let roll = || {
        let roll = rig.spawn(&format!("roll-nodes --in-rotation --run '{run}' --yes"));
        roll.wait_for(" | 42");
        rig.go();
        assert_eq!(roll.finish().exits(0).says(" | 49").all.matches(" | 42").count(), 1);
    };
    roll();
    let pool = rig.spawn("pool --for 1h");
    pool.wait_for("Later commands borrow them");
    roll();
}
