use super::*;
use crate::{
    change::Change,
    model::{
        Ask, Event, Instruction, NodeFilter, Options, Period, Roll, RollKind, RowFilter, StepKind, Target,
    },
    testing::story::{Happened, Story},
};

fn shape(instructions: &[Instruction]) -> String {
    let name =
        |it: &Instruction| String::from_iter(format!("{it:?}").chars().take_while(char::is_ascii_alphabetic));
    Vec::from_iter(instructions.iter().map(name)).join(" ")
}

fn roll_of_two(change: &Change) -> Result<Program, NotPossible> {
    let batches =
        ["a", "b"].map(|name| vec![Target::Name { server: name.parse().unwrap(), address: None }]).into();
    let (select, options, run_timeout) = (NodeFilter::default(), Options::default(), Period::secs(1));
    let roll = Roll {
        undo_run: None,
        chosen_by: Default::default(),
        kind: RollKind::Machines,
        select,
        batches,
        run: "true".into(),
        run_timeout,
        options,
        reason: String::new(),
    };
    roll::new(change, crate::plan::roll::Cut { roll, findings: Findings::default(), check: None })
}

fn a_drill(change: &Change) -> Result<Program, NotPossible> {
    let ask = Ask::new(
        StepKind::Maint,
        NodeFilter::default(),
        RowFilter::default(),
        Options::default(),
        String::new(),
    );
    drill::new(change, ask, Vec::new(), Period::secs(60), None)
}

/// What `resume` plays of a job that has died at `position`.
fn resumed(job: fn(&Change) -> Result<Program, NotPossible>, position: usize) -> String {
    let mut story = Story::told("C", &[]);
    job(&story.change)
        .unwrap()
        .opening
        .into_iter()
        .chain([Event::Position { next: position }])
        .for_each(|event| story.record(event));
    let program = resume::resume(&story.change, &|options| options).unwrap();
    shape(&program.instructions[program.start..])
}

#[test]
fn a_roll_goes_on_from_its_latest_move_so_that_a_command_always_follows_a_fresh_verdict() {
    let (out, back) = ("Hold Gate Verify Run", "LetGo Gate Verify");
    for position in 0..15 {
        let expected = match position {
            0..4 => format!("{out} {back} Rest {out} {back}"),
            4..7 => format!("{back} Rest {out} {back}"),
            7..12 => format!("{out} {back}"),
            _ => back.into(),
        };
        assert_eq!(resumed(roll_of_two, position), expected, "{position}");
    }
}

#[test]
fn a_drill_that_has_died_only_comes_back() {
    (0..7).for_each(|position| assert_eq!(resumed(a_drill, position), "LetGo Gate Verify"));
}

#[test]
fn a_job_needs_a_change_of_its_own() {
    for change in [Story::told("adhoc", &[]), Story::told("C", &[Happened::Step(StepKind::Maint, "a")])]
        .map(|it| it.change)
    {
        assert!(roll_of_two(&change).is_err() && a_drill(&change).is_err());
    }
}
