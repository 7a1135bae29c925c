//! A runbook for the terminal and for the ticket: its plan, and what became of that.

use std::collections::BTreeMap;

use super::{
    markup::{fenced, literal, section},
    plan::{self, expected},
};
use crate::{
    model::{
        Event, Period, Record, RunbookStep, StepState,
        text::{self, count, utc},
    },
    plan::runbook::{RunbookPlan, StepPlan, WayBack},
};

pub fn lines(plan: &RunbookPlan, full: bool) -> Vec<String> {
    let mut out = vec![format!("Runbook {} on fleet {}, change {}", plan.runbook, plan.fleet, plan.change)];
    out.extend(plan.params.iter().map(|(name, value)| format!("  {name} = {value}")));
    for (step, number) in plan.steps.iter().zip(1..) {
        out.extend([String::new(), format!("{number}. {}: {}", step.name, step.text)]);
        let way_back = format!("To undo: {}", way_back(&step.way_back));
        out.extend(details(step, full).into_iter().chain([way_back]).map(|line| format!("   {line}")));
    }
    out.extend([String::new(), total(plan)]);
    out.iter().map(|line| text::clean(line)).collect()
}

pub fn markdown(plan: &RunbookPlan, full: bool) -> String {
    let mut out = format!(
        "# Plan of {} for {} on {}\n\n",
        literal(&plan.runbook),
        literal(&plan.change),
        literal(&plan.fleet)
    );
    out.extend(plan.params.iter().map(|(name, value)| format!("- {}: {}\n", literal(name), literal(value))));
    out += &format!("- {}\n", literal(total(plan)));
    let row = |(step, number): (&StepPlan, usize)| {
        let takes = if step.refusals.is_empty() { takes(step) } else { "REFUSED".into() };
        [number.to_string(), step.name.to_string(), step.text.clone(), takes, way_back(&step.way_back)]
    };
    section(
        &mut out,
        "Steps",
        ["Step", "Name", "What", "Takes", "To undo it"],
        plan.steps.iter().zip(1..).map(row),
    );
    for (step, number) in plan.steps.iter().zip(1..) {
        let details = details(step, full);
        out.extend(
            (!details.is_empty())
                .then(|| format!("\n## {number}. {}\n\n{}", literal(&step.name), fenced(&details))),
        );
    }
    out
}

/// The report's part on each runbook: who approved it, each step with its times, and the plan.
pub fn evidence(records: &[Record]) -> String {
    let mut out = String::new();
    for records in records.chunk_by(|_, next| !matches!(next.event, Event::Runbook { .. })) {
        let Record { at, event: Event::Runbook { runbook, operator, plan } } = &records[0] else { continue };
        out += &format!("\n## Runbook {}\n\n", literal(&runbook.name));
        let approvals = plan.approvals.iter().map(|it| format!("{} ({})", it.principal, it.key));
        let facts = [
            ("Planned", Some(format!("{} by {}", utc(plan.made), plan.author))),
            ("Checksum of the plan", plan.sha256.clone()),
            (
                "Approved by",
                Some(text::join(approvals, ", ")).filter(|it| !it.is_empty()).or(Some("nobody".into())),
            ),
            ("Applied", Some(format!("{} by {operator}", utc(*at)))),
        ];
        out.extend(
            facts
                .iter()
                .filter_map(|(name, value)| Some(format!("- **{name}:** {}\n", literal(value.as_ref()?)))),
        );
        let mut times = BTreeMap::new();
        for Record { at, event } in records {
            if let Event::RunbookStep { number, state, operator, .. } = event {
                times.entry((*number, *state)).or_insert(format!("{} by {operator}", utc(*at)));
            }
        }
        let row = |(step, number): (&RunbookStep, usize)| {
            let [began, done] =
                [StepState::Begun, StepState::Done].map(|state| times.get(&(number, state)).cloned());
            let done = done.unwrap_or("NOT DONE".into());
            [
                number.to_string(),
                step.name.to_string(),
                step.text.clone(),
                began.unwrap_or("never".into()),
                done,
            ]
        };
        section(
            &mut out,
            "Its steps",
            ["Step", "Name", "What", "Began", "Done"],
            runbook.steps.iter().zip(1..).map(row),
        );
        out += &format!("\n## Its plan\n\n{}", fenced(&plan.shown));
    }
    out
}

/// The steps that would be refused, and why.
pub fn refusals(plan: &RunbookPlan) -> String {
    let all = plan.steps.iter().flat_map(|step| {
        step.refusals.iter().map(move |why| format!("\n  {}: {}", step.name, text::clean(why)))
    });
    format!("refused; nothing was changed{}", String::from_iter(all))
}

fn total(plan: &RunbookPlan) -> String {
    let length = expected(Period(plan.steps.iter().map(|step| step.expected.0).sum()));
    let (steps, nodes) = (count(plan.steps.len(), "step"), count(plan.nodes().len(), "node"));
    format!("{steps} on {nodes}; expected duration: {length}, plus commands, answers and waits for sessions")
}

fn details(step: &StepPlan, full: bool) -> Vec<String> {
    let mut lines = Vec::new();
    for roll in step.roll.iter() {
        lines.extend(plan::roll(roll, full).lines().map(String::from));
    }
    lines.extend(step.plan.iter().flat_map(|it| plan::body(it, full, true).0));
    lines.extend(step.plan.as_ref().map(|_| format!("Takes {}", expected(step.expected))));
    lines.extend(step.warnings.iter().map(|why| format!("Warning: {why}")));
    lines.extend(step.refusals.iter().map(|why| format!("REFUSED: {why}")));
    lines
}

fn way_back(WayBack { rows, weights, entries, nodes_down, config_paused, nodes }: &WayBack) -> String {
    let parts = [
        (*nodes_down, format!("starts HAProxy on {}", count(*nodes_down, "node"))),
        (*rows, format!("returns {} on {}", count(*rows, "row"), count(*nodes, "node"))),
        (*weights, format!("resets {}", count(*weights, "weight"))),
        (*entries, format!("resets {entries} of the entries of maps and ACLs")),
        (*config_paused, "resumes config management".into()),
    ];
    match text::join(parts.iter().filter(|(number, _)| *number > 0).map(|(_, part)| part), ", ") {
        nothing if nothing.is_empty() => "nothing is held".into(),
        parts => format!("restore {parts}"),
    }
}

/// Nothing for a command or a question, which nobody can time.
fn takes(step: &StepPlan) -> String {
    if step.plan.is_some() || !step.expected.0.is_zero() { expected(step.expected) } else { String::new() }
}
