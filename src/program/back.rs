//! `restore`, `reapply`, and the inverse of a move.

use std::collections::{BTreeMap, BTreeSet};

use super::{Flags, NotPossible, Program, giving_up, if_closed, resume};
use crate::{
    change::Change,
    model::{Ask, Closure, Guard, Instruction, NodeName, Options, Part, StepNo},
    plan::{StagePlan, guards::Findings},
};

pub(super) fn let_go(part: Option<Part>, reason: &str, options: Options) -> Instruction {
    Instruction::LetGo { part, reason: reason.into(), options: options.into(), gates_waves: true }
}

/// It gives the change's job or runbook up, if there is one, and undoes no command.
pub fn restore(
    change: &Change,
    part: Option<Part>,
    reason: &str,
    flags: Flags,
) -> Result<Program, NotPossible> {
    if_closed(change).filter(|_| change.is_closed()).unwrap_or_else(|| {
        let mut findings = Findings::default();
        if let Some(why) = change.rolled.as_ref().and_then(|it| it.failed_gate.as_ref()) {
            // A batch that went out again while no config had it holds nothing, and may have been listed since.
            let is_unheld = !change.holds()
                && change.restore_options().is_none()
                && change.live_steps().any(|it| it.step.under_command);
            for (node, _) in change.members.iter().filter(|(_, member)| member.holds() || is_unheld) {
                findings.add(
                    Guard::FailedGate,
                    format!("the batch that is out would serve the release that failed: {why}"),
                    node,
                );
            }
        }
        Ok(Program {
            opening: giving_up(change),
            findings,
            ..Program::of(let_go(part, reason, flags(Options::default())))
        })
    })
}

/// Its gates are not repeated: what made the operator go back out would fail them.
fn repeat(change: &Change, step: StepNo) -> Ask {
    let earlier = &change.step(step).step.ask;
    Ask { options: earlier.options.pace_only(), repeats: Some(step), ..earlier.clone() }
}

/// The steps that restores have undone, again.
pub fn reapply(change: &Change, flags: Flags) -> Result<Program, NotPossible> {
    if change.closed == Some(Closure::Released) {
        return Err(NotPossible::Released(change.id.clone()));
    }
    if change.roll().is_some() || change.is_drill() {
        return Err(NotPossible::InUse(change.id.clone()));
    }
    // A partial repeat says nothing that the step that it repeats does not.
    let is_covered =
        |ask: &Ask| !ask.repeats_whole() && ask.repeats.is_some_and(|it| change.to_reapply.contains(&it));
    let undone = change.to_reapply.iter().copied().filter(|step| !is_covered(&change.step(*step).step));
    // A later step that a turning back has repeated already would be overruled by the earlier ones.
    let repeated =
        change.live_steps().filter(|it| it.step.repeats_whole() && !it.turned_back).map(|it| &it.step);
    let overruled = repeated.filter(|it| undone.clone().next().is_some_and(|first| it.repeats > Some(first)));
    let steps = BTreeSet::from_iter(undone.clone().chain(overruled.map(|it| it.number))).into_iter();
    let anew = |mut ask: Ask| {
        // The first time's override does not cover this one.
        ask.options.allow.remove(&Guard::Unapproved);
        Ask { options: flags(ask.options), ..ask }
    };
    let asks = Vec::from_iter(steps.map(|step| anew(repeat(change, step))));
    Ok(match asks.is_empty() {
        true => Program::of(resume::finish(change, flags)),
        false => Program { is_unapproved: true, ..Program::of(Instruction::Hold { asks }) },
    })
}

/// The move that undoes `stages`. `change` is as it is just before their first write, so that what
/// the move undoes is only what they do.
pub fn inverse(change: &Change, stages: &[StagePlan]) -> Option<Instruction> {
    let pace = &stages.last()?.options;
    let at_that_pace = |base: Options| Options {
        wave: pace.wave.clone(),
        interval: pace.interval,
        rate: pace.rate,
        parallel_zones: pace.parallel_zones,
        check_timeout: pace.check_timeout,
        max_failures: Options::ANY_FAILURES,
        allow: &base.allow | &pace.allow,
        wait: None,
        cut_sessions: false,
        ..base
    };
    if change.restore_options().is_none() {
        let steps = BTreeSet::from_iter(stages.iter().map(|it| it.stage.step()));
        let is_for_a_command = steps.iter().any(|step| change.step(*step).step.under_command);
        return (!is_for_a_command || change.has_an_untouched_batch())
            .then(|| let_go(Some(Part::Steps(steps)), "a gate failed", at_that_pace(Options::default())));
    }
    let mut undone = BTreeMap::<StepNo, BTreeSet<&NodeName>>::new();
    for (node, member) in change.members.iter().filter(|(node, _)| change.is_restoring(node)) {
        let live = member.standings().filter(|hold| hold.is_live()).map(|hold| hold.last_step);
        for step in live.chain(member.outage.as_ref().map(|outage| outage.step)) {
            undone.entry(step).or_default().insert(node);
        }
    }
    let again = |(step, nodes): (StepNo, BTreeSet<&NodeName>)| {
        let mut ask = repeat(change, step);
        let selected = change.members.iter().filter(|(_, member)| ask.select.matches(&member.node));
        ask.except_nodes.extend(selected.map(|(name, _)| name).filter(|name| !nodes.contains(name)).cloned());
        for node in nodes {
            let of_its_field = ask.field().into_iter().flat_map(|field| change.members[node].holds.of(field));
            for (row, hold) in of_its_field.filter(|(_, hold)| !hold.is_live() || hold.last_step != step) {
                if ask.selects(node, row, hold.before.address) {
                    ask.except_rows.entry(node.clone()).or_default().insert(row.clone());
                }
            }
        }
        Ask { options: at_that_pace(ask.options), ..ask }
    };
    (!undone.is_empty()).then(|| Instruction::Hold { asks: undone.into_iter().map(again).collect() })
}
