//! `verify`: reads the fleet, changes nothing, and gives the verdict.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;

use super::{Context, Refusal, elsewhere, every_word_matches, evidence};
use crate::{
    change::{Change, Member},
    decide::verdict::{self, Problem, Scope, Verdict, traffic},
    model::{FailedVerify, Node, NodeName, Observation, Outcome, RowFilter, RowId, range, text},
};

const SECOND_LOOK_AFTER: Duration = Duration::from_secs(2);
const MOST_FAILURES_KEPT: usize = 50;

#[derive(Default)]
pub struct Question {
    pub change: Option<Arc<Change>>,
    /// The change must hold all that its steps asked for.
    pub holding: bool,
    /// Each pattern or group as typed, whose servers must get no traffic on any node.
    pub no_traffic: Vec<(String, RowFilter)>,
}

#[derive(Default)]
pub struct Verified {
    /// As it was judged: with the nodes that have come, and without the pods that have gone.
    pub change: Option<Change>,
    pub verdict: Verdict,
    /// Rows that get no requests now, but are not held: idle backups, and servers that are down.
    pub standing_by: BTreeMap<NodeName, Vec<RowId>>,
    /// Where the change's servers are still active.
    pub elsewhere: Option<String>,
}

pub async fn verify(cx: &Context, question: &Question) -> Result<Verified, Refusal> {
    let mut verified = Verified::default();
    if let Some(change) = &question.change {
        let change = cx.without_departed(cx.up_to_date(Change::clone(change), &Scope::whole())).await;
        let steps =
            change.live_steps().filter(|_| question.no_traffic.is_empty()).map(|it| it.step.number).collect();
        (verified.verdict, verified.elsewhere) =
            elsewhere::look(cx, &change, steps, of_change(cx, &change, question.holding)).await;
        verified.change = Some(change);
    }
    if !question.no_traffic.is_empty() {
        of_traffic(cx, &question.no_traffic, &mut verified).await?;
    }
    if let Some(change) = &question.change {
        // Only a courtesy to the next shift; the answer stands without it.
        let _ = leave_word(cx, change, &verified.verdict).await;
    }
    Ok(verified)
}

async fn of_change(cx: &Context, change: &Change, holding: bool) -> Verdict {
    let judge = async |member: &Member| {
        let observed =
            evidence::gather(cx, &change.id, member, cx.fleet.remote(&member.node).look().await).await;
        let mut problems = verdict::problems(change, &Scope::whole(), member, &observed);
        problems.extend(change.roll().map(|_| Problem::Rolling));
        problems.extend(holding.then(|| verdict::short_of_holding(change, &member.node.name)).flatten());
        (member.node.name.clone(), problems)
    };
    let mut verdict = Verdict(join_all(change.members.values().map(judge)).await.into_iter().collect());
    // A node that was let go holds nothing either.
    for progress in change.live_steps().filter(|it| holding && !it.turned_back) {
        let gone = progress.forgotten.iter().filter(|node| {
            !change.members.contains_key(node)
                && (change.members.is_empty() || cx.inventory().nodes.contains_key(node))
        });
        verdict.0.extend(gone.map(|node| (node.clone(), vec![Problem::LetGo])));
    }
    verdict
}

async fn of_traffic(
    cx: &Context,
    words: &[(String, RowFilter)],
    verified: &mut Verified,
) -> Result<(), Refusal> {
    let filter = RowFilter::joined(words.iter().map(|(_, filter)| filter));
    let known = cx.catalog.current(|key| key.fleet == cx.inventory().name).await.unwrap_or_default();
    let changes: Vec<_> =
        known.into_iter().filter_map(|known| known.change.ok()).filter(|change| change.is_open()).collect();
    let members = || changes.iter().flat_map(|change| change.members.values());
    let mut nodes: BTreeMap<_, _> =
        members().map(|member| (member.node.name.clone(), member.node.clone())).collect();
    nodes.extend(cx.inventory().nodes.clone());
    let judge = async |node: &Node| {
        let remote = cx.fleet.remote(node);
        let first = remote.look().await;
        let selected = |seen: &Observation| {
            BTreeSet::from_iter(
                seen.snapshot()
                    .into_iter()
                    .flat_map(|it| &it.rows)
                    .filter(|(id, row)| filter.matches(id, row.address()))
                    .map(|(id, _)| id.clone()),
            )
        };
        let mut last = first.clone();
        if first.snapshot().is_some_and(|snapshot| traffic::needs_second_look(&selected(&first), snapshot)) {
            tokio::time::sleep(SECOND_LOOK_AFTER).await;
            last = remote.look().await;
        }
        let (problems, standing_by) = match (&first, &last) {
            (Observation::Up(earlier), Observation::Up(now)) => {
                let (mut problems, standing_by) = traffic::of_rows(
                    &selected(&last),
                    earlier,
                    now,
                    &remote.old_workers(now.worker.pid).await,
                );
                problems.extend(verdict::selected_odd_row(&filter, now));
                (problems, standing_by)
            }
            (Observation::Stopped(_), _)
                if members().any(|member| member.node.name == node.name && member.is_stopped()) =>
            {
                Default::default()
            }
            _ => (
                vec![Problem::Unknown(last.problem().or(first.problem()).unwrap_or_default().into())],
                Vec::new(),
            ),
        };
        (node.name.clone(), last, problems, standing_by)
    };
    let judged = join_all(nodes.values().map(judge)).await;
    if judged.iter().all(|(_, _, problems, _)| problems.is_empty()) {
        every_word_matches(words, judged.iter().map(|(_, seen, ..)| seen))?;
    }
    for (name, _, problems, standing_by) in judged {
        verified.standing_by.extend((!standing_by.is_empty()).then(|| (name.clone(), standing_by)));
        let all = verified.verdict.0.entry(name).or_default();
        all.extend(problems);
        all.dedup();
    }
    Ok(())
}

async fn leave_word(cx: &Context, change: &Change, verdict: &Verdict) -> Result<(), Refusal> {
    let (key, at) = (cx.key(&change.id), cx.clock.now());
    if verdict.outcome() == Outcome::Done {
        return Ok(cx.catalog.store.mark_verified(&key, at).await?);
    }
    let mut failed = cx.find(&change.id).await?.listing.failed;
    let found = range::by_text(&verdict.summary())
        .into_iter()
        .map(|(nodes, why)| format!("{nodes}: {why}"))
        .collect::<Vec<_>>();
    failed.push(FailedVerify { at, operator: cx.operator.clone(), found: text::some_of(found, 3) });
    Ok(cx.catalog.store.mark_failed(&key, &failed[failed.len().saturating_sub(MOST_FAILURES_KEPT)..]).await?)
}
