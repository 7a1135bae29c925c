//! The record with which a run begins.

use super::Request;
use crate::{
    change::Change,
    engine::{Context, Refusal},
    model::{Closure, Event, Options, RowFilter, Step, StepKind},
};

/// A resumed rollout needs none.
pub fn first_record(
    cx: &Context,
    change: &Change,
    request: &Request,
    flags: &dyn Fn(Options) -> Options,
) -> Result<Option<Event>, Refusal> {
    let restore = |reason: &str, options| {
        Some(Event::Restore { operator: cx.operator.clone(), reason: reason.into(), options: flags(options) })
    };
    match (request, change.closed) {
        (Request::Step(request), _) => {
            let mut options = flags(Options::default());
            // Going back out in mid-restore pauses again what the restore has resumed.
            let going_back_out = change.restoring.is_some() && request.kind != StepKind::Ready;
            options.pause_config |= going_back_out && change.pauses();
            let step = Step {
                number: change.next_step(),
                kind: request.kind,
                select: request.select.clone(),
                rows: RowFilter(request.words.iter().flat_map(|(_, filter)| filter.0.clone()).collect()),
                nodes: cx.inventory().select(&request.select),
                options,
                operator: cx.operator.clone(),
                reason: request.reason.clone(),
                expires: request.expires.map(|after| cx.clock.now() + after.0),
            };
            Ok(Some(Event::Step { step: step.into() }))
        }
        (_, Some(Closure::Released)) => {
            Err(Refusal::Impossible(format!("{} has been released, so it is closed", change.id)))
        }
        (_, Some(Closure::Restored)) => Ok(None),
        (Request::Restore { reason }, None) => Ok(restore(reason, Options::default())),
        (Request::Resume, None) => Ok(change.restoring.clone().and_then(|options| restore("", options))),
    }
}
