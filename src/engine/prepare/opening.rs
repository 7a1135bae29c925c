//! The records with which a run begins.

use std::collections::BTreeSet;

use super::{Request, StepRequest};
use crate::{
    change::Change,
    engine::{Context, Refusal},
    model::{
        Closure, Event, NodeFilter, NodeName, Options, Part, Purpose, RowFilter, Step, StepKind, StepNo,
    },
};

/// A resumed rollout needs none.
pub fn first_records(
    cx: &Context,
    change: &Change,
    request: &Request,
    flags: &dyn Fn(Options) -> Options,
) -> Result<Vec<Event>, Refusal> {
    let restore = |reason: &str, part: Option<Part>, options| Event::Restore {
        operator: cx.operator.clone(),
        reason: reason.into(),
        options: flags(options),
        part,
    };
    let record = |step: Step| Event::Step { step: step.into() };
    Ok(match (request, change.closed) {
        (Request::Step(request), _) => {
            let step = new_step(cx, change, request, flags(Options::default()));
            // A roll and a drill end by restoring their whole change.
            let begins_a_job = request.roll.is_some() || step.options.purpose == Some(Purpose::Drill);
            let joins_a_job =
                (change.roll.is_some() && step.options.purpose != Some(Purpose::Roll)) || change.is_drill();
            if joins_a_job || (begins_a_job && (change.is_open() || change.id.is_adhoc())) {
                return Err(Refusal::Shared(change.id.clone()));
            }
            request.roll.clone().map(|roll| Event::Roll { roll }).into_iter().chain([record(step)]).collect()
        }
        (_, Some(Closure::Released)) => {
            return Err(Refusal::Impossible(format!("{} has been released, so it is closed", change.id)));
        }
        (Request::Reapply { nodes }, _) => {
            repeated_steps(cx, change, nodes, flags).into_iter().map(record).collect()
        }
        (_, Some(Closure::Restored)) => Vec::new(),
        (Request::Restore { reason, part }, None) => vec![restore(reason, part.clone(), Options::default())],
        (Request::Resume, None) => {
            let part = change.part.as_ref().map(|(part, _)| part.clone());
            Vec::from_iter(change.restore_options().map(|options| restore("", part, options.clone())))
        }
    })
}

fn new_step(cx: &Context, change: &Change, request: &StepRequest, mut options: Options) -> Step {
    // Going back out in mid-restore pauses again what the restore has resumed.
    options.pause_config |=
        change.restore_options().is_some() && request.kind != StepKind::Ready && change.pauses();
    Step {
        number: change.next_step(),
        kind: request.kind,
        select: request.select.clone(),
        rows: RowFilter::joined(request.words.iter().map(|(_, filter)| filter)),
        nodes: cx.inventory().select(&request.select),
        options,
        operator: cx.operator.clone(),
        reason: request.reason.clone(),
        expires: request.expires.map(|after| cx.clock.now() + after.0),
        repeats: None,
        weight: request.weight,
        spared: request.spared.clone(),
    }
}

/// Their gates are not repeated: what made the operator turn back would fail them.
fn repeated_steps(
    cx: &Context,
    change: &Change,
    only: &BTreeSet<NodeName>,
    flags: &dyn Fn(Options) -> Options,
) -> Vec<Step> {
    let repeat = |(number, at): (&StepNo, usize)| {
        let earlier = &change.step(*number).step;
        let names = only.iter().filter(|name| {
            change.members.get(*name).is_some_and(|member| earlier.select.matches(&member.node))
        });
        let names: Vec<_> = names.filter_map(|name| name.as_ref().parse().ok()).collect();
        let select = if names.is_empty() {
            earlier.select.clone()
        } else {
            NodeFilter { names, ..NodeFilter::default() }
        };
        let members = change.members.values().map(|member| &member.node);
        Step {
            number: StepNo(change.next_step().0 + at),
            nodes: members
                .filter(|node| select.matches(node) && (only.is_empty() || only.contains(&node.name)))
                .cloned()
                .collect(),
            select,
            options: flags(earlier.options.pace_only()),
            operator: cx.operator.clone(),
            repeats: Some(*number),
            ..earlier.clone()
        }
    };
    change.unwound.iter().zip(0..).map(repeat).collect()
}
