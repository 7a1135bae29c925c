//! Journals and nodes as data, with what the verdict finds.

use super::*;
use crate::{
    model::{Admin::*, StepKind as Kind},
    testing::story::{Happened::*, *},
};

const MAINT: Happened = Step(Kind::Maint, "a*");

fn found(told: &Story, scope: &Scope, edit: impl FnOnce(&mut Observed)) -> String {
    let mut observed = Observed::of_worker(Observation::Up(told.snapshot.clone().into()));
    edit(&mut observed);
    text::join(problems(&told.change, scope, told.member(), &observed), "; ")
}

#[test]
fn a_node_is_right_only_when_it_is_as_every_step_wants_it() {
    let cases: &[(&[Happened], &str)] = &[
        (&[MAINT, Rolls], ""),
        (&[MAINT], "step 1 has not reached it"),
        (&[MAINT, Intends], "w/a is READY, not MAINT"),
        (&[MAINT, Intends, Settles], "step 1 has not finished on it"),
        (&[MAINT, Rolls, Colleague("w/a", Drain)], "w/a is DRAIN, not MAINT"),
        (&[Step(Kind::Drain, "a"), Rolls, Colleague("w/a", Maint)], ""),
        (&[MAINT, Rolls, Colleague("w/b", Maint)], ""),
        (&[MAINT, Rolls, Colleague("w/a2", Ready)], "w/a2 is new and not held"),
        (&[MAINT, Rolls, Colleague("w/a2", Maint)], ""),
        (&[MAINT, Rolls, Restore], "not restored yet"),
        (&[MAINT, Rolls, Restore, Rolls, Closes], ""),
        (&[MAINT, Rolls, Restore, Rolls, Closes, Colleague("w/a", Drain)], "w/a is DRAIN, not READY"),
        (&[Step(Kind::Shutdown, ""), Rolls], "HAProxy is running, but the change wants it stopped"),
    ];
    for (story, expected) in cases {
        assert_eq!(found(&Story::told("C", story), &Scope::whole(), |_| {}), *expected, "{story:?}");
    }
}

#[test]
fn nothing_that_is_unknown_passes() {
    let told = Story::told("C", &[MAINT, Rolls]);
    let edits: [fn(&mut Observed); 4] = [
        |it| it.observation = Observation::Unknown("no answer".into()),
        |it| it.observation = Observation::Stopped("nothing listens".into()),
        |it| it.pins = Err("no sudo".into()),
        |it| it.in_doubt = true,
    ];
    assert!(edits.into_iter().all(|edit| found(&told, &Scope::whole(), edit).starts_with("unknown: ")));
}

#[test]
fn a_pin_is_an_orphan_if_the_journal_does_not_have_its_row() {
    let cases: &[(&[Happened], &str, &str, bool)] = &[
        (&[MAINT, Rolls], "C", "w/a", false),
        (&[MAINT, Rolls], "C", "w/b", true),
        (&[MAINT, Rolls], "X", "w/a", false),
        (&[MAINT, Rolls, Restore, Rolls], "C", "w/a", true),
        (&[Step(Kind::Ready, "a"), Rolls], "X", "w/a", true),
    ];
    for (story, owner, row, orphan) in cases {
        let pins = vec![(owner.parse().unwrap(), row.parse().unwrap())];
        let found = found(&Story::told("C", story), &Scope::whole(), |it| it.pins = Ok(pins));
        assert_eq!(found.contains("unpin"), *orphan, "{story:?} {owner} {row}");
    }
}

#[test]
fn a_new_step_answers_for_earlier_holds_unless_they_are_adhoc_or_were_unfinished() {
    let lapsed = [MAINT, Rolls, Colleague("w/a", Ready)];
    for (id, earlier, expected) in
        [("C", &lapsed[..], "w/a is READY, not MAINT"), ("adhoc", &lapsed, ""), ("C", &[MAINT], "")]
    {
        let scope = Scope::of_next_steps(&Story::told(id, earlier).change, 1);
        let told = Story::told(id, &[earlier, &[Step(Kind::Drain, "b"), Rolls]].concat());
        assert_eq!(found(&told, &scope, |_| {}), expected, "{id} {earlier:?}");
    }
}
