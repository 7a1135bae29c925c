//! A roll's batches, from the fleet as it is.

use std::collections::BTreeMap;

use super::every_word_matches;
use crate::{
    engine::{Context, Refusal},
    model::{NodeName, Observation, RollKind, RollOrder},
    plan::{self, roll::Cut},
};

pub async fn cut(cx: &Context, order: &RollOrder) -> Result<Cut, Refusal> {
    let nodes = cx.inventory().select(&order.roll.select);
    let read = cx.fleet.survey(if order.roll.kind == RollKind::Machines { &nodes } else { &[] });
    cut_by(cx, order, &cx.stop.run_until_cancelled(read).await.ok_or(Refusal::Interrupted)?)
}

/// The same from what has been `seen` already, of those nodes and of others.
pub fn cut_by(
    cx: &Context,
    order: &RollOrder,
    seen: &BTreeMap<NodeName, Observation>,
) -> Result<Cut, Refusal> {
    if cx.inventory().has_missed(&order.roll.select) {
        return Err(Refusal::Unlisted);
    }
    let nodes = cx.inventory().select(&order.roll.select);
    let seen = BTreeMap::from_iter(
        nodes.iter().filter_map(|it| Some((it.name.clone(), seen.get(&it.name)?.clone()))),
    );
    let unread = BTreeMap::from_iter(
        seen.iter().filter_map(|(node, it)| Some((node.clone(), it.problem()?.to_owned()))),
    );
    if unread.is_empty() {
        every_word_matches(&order.words, seen.values())?;
    }
    let cut = plan::roll::cut(order, nodes, &seen);
    if cut.roll.batches.is_empty() {
        let advice = "No machine was found: the rows that match are empty slots, or on those nodes.";
        return Err(Refusal::Preflight { nodes: unread, advice });
    }
    Ok(cut)
}
