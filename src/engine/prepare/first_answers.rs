//! An evacuation is planned from the first nodes that answer. The others have their guard when they do.

use std::{collections::BTreeMap, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};

use super::{Draft, Survey};
use crate::{
    engine::{Context, Refusal},
    model::{NodeName, Observation},
    plan::{Proposal, guards::Findings},
};

/// Answers that come together are planned together.
const TOGETHER: Duration = Duration::from_millis(50);

impl Survey {
    /// Ends once a node can be evacuated, so a refusal or a pattern that matches nothing has heard every node.
    pub(super) async fn of_first_answers(cx: &Context, draft: &Draft) -> Result<Self, Refusal> {
        // They go on after this, so that no login begins twice.
        let read = |node| {
            let remote = cx.fleet.remote(node);
            tokio::spawn(async move { (remote.node.name.clone(), remote.look().await) })
        };
        let mut reads = FuturesUnordered::from_iter(draft.selected().into_values().map(read));
        let others = cx.catalog.others(&cx.key(&draft.change.id)).await?.all()?;
        let can_begin = |node: &NodeName, seen: &Observation| {
            let snapshot = seen.snapshot().filter(|it| it.admin_level);
            draft.stages.first().zip(snapshot).is_some_and(|((stage, options), snapshot)| {
                let (proposal, mut findings) =
                    (Proposal::of(&draft.change, *stage, node, snapshot), Findings::default());
                findings.check(&cx.inventory().guards, &proposal, &others);
                !proposal.intents.is_empty() && findings.unless_allowed(&options.allow).is_ok()
            })
        };
        let mut observations = BTreeMap::new();
        while let Some(Ok((node, seen))) = reads.next().await {
            let is_enough = can_begin(&node, &seen);
            observations.insert(node, seen);
            if is_enough {
                break;
            }
        }
        let more = reads.take_until(tokio::time::sleep(TOGETHER)).collect::<Vec<_>>().await;
        observations.extend(more.into_iter().flatten());
        let pins = observations.keys().map(|node| (node.clone(), Ok(Vec::new()))).collect();
        let (configs, odd_processes, warnings) = Default::default();
        Ok(Self { observations, pins, configs, odd_processes, others, warnings })
    }
}
