//! Journals as data: what each leaves the change wanting and claiming.

use super::{Lifecycle, Phase};
use crate::{
    model::{Admin::*, Field, StepKind as Kind},
    testing::story::{Happened::*, *},
};

#[test]
fn a_changes_phase_follows_from_its_records() {
    let cases: &[(&str, &[Happened], Phase)] = &[
        ("C", &[Step(Kind::Maint, "a")], Phase::Unfinished),
        ("C", &[Step(Kind::Maint, "a"), Intends, Settles], Phase::Unfinished),
        ("C", &[Step(Kind::Maint, "a"), Rolls], Phase::Holding),
        ("C", &[Step(Kind::Maint, "a"), Rolls, Fails], Phase::Unfinished),
        ("C", &[Step(Kind::Maint, "a"), Rolls, Restore], Phase::Restoring),
        ("C", &[Step(Kind::Maint, "a"), Rolls, Restore, Rolls], Phase::Restoring),
        ("C", &[Step(Kind::Maint, "a"), Rolls, Restore, Rolls, Closes], Phase::Restored),
        ("C", &[Step(Kind::Maint, "a"), Rolls, Step(Kind::Ready, "a"), Rolls], Phase::Idle),
        // A later step that covers an unfinished one finishes it, and one that does not, does not.
        ("C", &[Step(Kind::Drain, "a"), Step(Kind::Maint, "a"), Rolls], Phase::Holding),
        ("C", &[Step(Kind::Drain, "a"), Step(Kind::Maint, "b"), Rolls], Phase::Unfinished),
        ("adhoc", &[Step(Kind::Maint, "a"), Rolls, Step(Kind::Ready, "a"), Rolls], Phase::Idle),
    ];
    for (id, story, phase) in cases {
        assert_eq!(Story::told(id, story).change.phase(), *phase, "{story:?}");
    }
}

#[test]
fn a_row_keeps_its_first_baseline_and_owner() {
    let (drain, maint) = (Step(Kind::Drain, "a"), Step(Kind::Maint, "a"));
    let cases: &[(&[Happened], _)] = &[
        (&[drain, Rolls, maint, Rolls], (Ready, Maint, 1, Lifecycle::Live)),
        (&[Colleague("w/a", Drain), maint, Rolls], (Drain, Maint, 1, Lifecycle::Live)),
        (&[Colleague("w/a", Maint), drain, Rolls], (Maint, Maint, 1, Lifecycle::Live)),
        (&[maint, Rolls, drain, Rolls], (Ready, Drain, 1, Lifecycle::Live)),
        (&[maint, Rolls, Restore, Intends], (Ready, Ready, 1, Lifecycle::Restoring)),
        (&[maint, Rolls, Restore, Rolls], (Ready, Ready, 1, Lifecycle::Restored)),
        // Going back out takes up a row that was on its way, and takes a restored one afresh.
        (&[maint, Rolls, Restore, Intends, Step(Kind::Maint, "b")], (Ready, Maint, 1, Lifecycle::Live)),
        (&[maint, Rolls, Restore, Rolls, drain, Rolls], (Ready, Drain, 2, Lifecycle::Live)),
    ];
    for (story, expected) in cases {
        let told = Story::told("C", story);
        let hold = &told.member().holds.states()[&"w/a".parse().unwrap()];
        assert_eq!(
            (hold.baseline.admin(), hold.want.admin(), hold.owner.0, hold.lifecycle),
            *expected,
            "{story:?}"
        );
    }
}

#[test]
fn a_row_is_claimed_from_its_step_until_its_return_is_read_back() {
    let maint = Step(Kind::Maint, "a");
    // Whether w/a stands in the way of a new step, and of one in mid-run.
    let cases: &[(&[Happened], _)] = &[
        (&[maint], [true, false]),
        (&[maint, Intends], [true, true]),
        (&[Step(Kind::Maint, "b"), Rolls], [false, false]),
        (&[Colleague("w/a", Maint), Step(Kind::Ready, "a")], [false, false]),
        (&[Colleague("w/a", Maint), Step(Kind::Ready, "a"), Intends], [true, true]),
        (&[maint, Rolls, Restore, Intends], [true, true]),
        (&[maint, Rolls, Restore, Rolls], [false, false]),
        (&[maint, Restore], [false, false]),
    ];
    for (story, expected) in cases {
        let told = Story::told("C", story);
        let (change, node, row) = (&told.change, &told.member().node.name, &"w/a".parse().unwrap());
        assert_eq!(
            [change.claims(node, row, Field::State, None), change.holds_field(node, row, Field::State)],
            *expected,
            "{story:?}"
        );
    }
}

#[test]
fn a_new_volume_drops_what_adhoc_is_done_with_and_keeps_every_hold() {
    let mut story = vec![Step(Kind::Maint, "a"), Rolls];
    story.extend([Step(Kind::Drain, "b"), Rolls, Step(Kind::Ready, "b"), Rolls].repeat(50));
    let before = Story::told("adhoc", &story).change;
    let after = before.clone().without_history();
    assert!(after.is_whole() && after.steps.len() == 2 && before.steps.len() == 101);
    assert_eq!(
        (Vec::from_iter(after.held()), after.next_step(), after.phase()),
        (Vec::from_iter(before.held()), before.next_step(), Phase::Holding)
    );
}
