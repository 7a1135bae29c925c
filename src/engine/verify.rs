//! `verify`: reads the fleet, changes nothing, and gives the verdict.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use tokio::time::Instant;

use super::counters;
use super::{Context, Refusal, elsewhere, every_word_matches, evidence, pauses::NeededPause};
use crate::{
    change::{Change, Member},
    decide::verdict::{self, Problem, Scope, Verdict, traffic},
    model::{FailedVerify, Node, NodeName, Observation, Outcome, RowFilter, RowId, range, text},
};
use crate::{
    decide::verdict::traffic::Look,
    journal::List,
    model::{Admin, Snapshot, Verification, Words},
    node::{RemoteNode, retry},
    transport::quote,
};

const MOST_FAILURES_KEPT: usize = 50;

#[derive(Default)]
pub struct Question {
    pub change: Option<Arc<Change>>,
    /// The change must hold all that its steps asked for.
    pub holding: bool,
    /// Each pattern or group as typed, whose servers must get no traffic on any node.
    pub no_traffic: Words,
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
    if let Some(change) = &question.change {
        super::namesakes::check_moves(cx, change).await?;
    }
    let verified = look(cx, question).await?;
    // The answer stands without its record.
    if let Some(change) = &question.change
        && let Err(error) = leave_word(cx, change, question.answered(cx, &verified.verdict)).await
    {
        cx.sink.progress(None, format!("this verify will not be in the report: {error}"));
    }
    Ok(verified)
}

impl Question {
    pub(super) fn answered(&self, cx: &Context, verdict: &Verdict) -> Verification {
        let no_traffic = self.no_traffic.iter().map(|(word, _)| format!("--no-traffic {}", quote(word)));
        let problems = verdict.summary();
        let found = range::by_text(&problems).into_iter().map(|(nodes, why)| format!("{nodes}: {why}"));
        Verification {
            at: cx.clock.now(),
            operator: cx.operator.clone(),
            asked: text::join(self.holding.then(|| "--holding".into()).into_iter().chain(no_traffic), " "),
            nodes: verdict.0.len(),
            found: (verdict.outcome() != Outcome::Done).then_some(text::some_of(found, 3)),
        }
    }
}

pub(super) async fn look(cx: &Context, question: &Question) -> Result<Verified, Refusal> {
    question.change.iter().for_each(|change| cx.fleet.watch_entries(change.entries()));
    let on_the_change = async {
        let change = cx
            .without_departed(cx.up_to_date(Change::clone(question.change.as_ref()?), &Scope::whole()))
            .await;
        let steps =
            change.live_steps().filter(|_| question.no_traffic.is_empty()).map(|it| it.step.number).collect();
        let (verdict, elsewhere) =
            elsewhere::look(cx, &change, steps, of_change(cx, &change, question.holding)).await;
        Some(Verified { change: Some(change), verdict, elsewhere, ..Verified::default() })
    };
    let (verified, on_traffic) =
        futures::future::join(on_the_change, of_traffic(cx, &question.no_traffic)).await;
    let (mut verified, on_traffic) = (verified.unwrap_or_default(), on_traffic?);
    verified.standing_by = on_traffic.standing_by;
    for (name, problems) in on_traffic.verdict.0 {
        let all = verified.verdict.0.entry(name).or_default();
        all.extend(Vec::from_iter(problems.into_iter().filter(|it| !all.contains(it))));
    }
    let (inventory, is_strict) = (cx.inventory(), question.holding || !question.no_traffic.is_empty());
    let may_miss = |change| Scope::whole().may_miss_a_node(change, |it| inventory.has_missed(it));
    if (is_strict && inventory.may_lack_nodes()) || verified.change.iter().any(may_miss) {
        verified.verdict.add_unlisted();
    }
    Ok(verified)
}

async fn of_change(cx: &Context, change: &Change, holding: bool) -> Verdict {
    let judge = async |member: &Member| {
        let remote = cx.fleet.remote(&member.node);
        let (seen, old) = counters::look_at_rest(&remote, false).await;
        let mut observed = evidence::gather(cx, change, member, seen).await;
        if let Observation::Up(current) = observed.observation.clone() {
            let kept = traffic::kept_from_clients(&member.holds, &current, |hold| {
                !change.accepts_persistent_clients(hold)
            });
            let (last, reached) = counters::reached(
                &remote,
                &kept,
                None,
                Look { current: current.clone(), old },
                Duration::ZERO,
            )
            .await;
            observed.observation = last;
            observed.beneath.extend(reached);
            observed.beneath.extend(old_ports(&remote, member, &current).await);
            observed.beneath.extend(counters::ways_around(&remote, &kept, &current, true).await);
        }
        let mut problems = verdict::problems(change, &Scope::whole(), member, &observed);
        if let Some(pause) = NeededPause::of(cx, change, member)
            && !matches!(observed.observation, Observation::Unknown(_))
        {
            problems.extend(
                pause.problem(cx).await.unwrap_or_else(|why| Some(Problem::Unknown(why.to_string()))),
            );
        }
        problems.extend(change.roll().map(|_| Problem::Rolling));
        problems.extend(holding.then(|| verdict::short_of_holding(change, &member.node.name)).flatten());
        (member.node.name.clone(), problems)
    };
    let mut verdict = Verdict(join_all(change.members.values().map(judge)).await.into_iter().collect());
    verdict.add(evidence::odd_processes(cx, change.members.values().map(|member| &member.node)));
    if let Some(progress) = change.runbook().filter(|it| it.owes_a_move()) {
        let selected = progress.in_hand().action.selection().map(|(select, _)| cx.inventory().select(select));
        let nodes =
            selected.into_iter().flatten().map(|node| node.name).chain(change.members.keys().cloned());
        let nodes = BTreeSet::from_iter(nodes).into_iter();
        verdict.add(nodes.map(|node| (node, Problem::Unplayed(progress.to_string()))));
    }
    // A node that was let go holds nothing either.
    for progress in change.live_steps().filter(|it| holding && !it.turned_back) {
        let gone = progress.forgotten.iter().filter(|node| {
            !change.members.contains_key(node)
                && (change.members.is_empty() || cx.inventory().nodes.contains_key(node))
        });
        verdict.0.extend(gone.map(|node| (node.clone(), vec![Problem::LetGo])));
    }
    let back_again = change.let_go().filter(|node| holding && change.members.contains_key(node));
    verdict.add(BTreeSet::from_iter(back_again).into_iter().map(|node| (node.clone(), Problem::LetGo)));
    verdict
}

/// A row in MAINT is put right before it returns.
async fn old_ports(remote: &RemoteNode, member: &Member, snapshot: &Snapshot) -> Vec<Problem> {
    let has_reloaded =
        member.reloads > 0 || member.worker.is_some_and(|(worker, _)| worker != snapshot.worker);
    if !(member.holds() && member.may_have_pins() && has_reloaded) {
        return Vec::new();
    }
    match retry::briefly(remote.timeout, || evidence::masked_ports(remote, &member.holds, snapshot)).await {
        Ok(ports) => ports
            .into_iter()
            .flatten()
            .filter(|(row, _)| snapshot.rows[row].bits.effective() != Admin::Maint)
            .map(|(row, port)| Problem::OldPort { row, port })
            .collect(),
        Err(error) => vec![Problem::Unknown(error.to_string())],
    }
}

async fn of_traffic(cx: &Context, words: &[(String, RowFilter)]) -> Result<Verified, Refusal> {
    let (filter, mut verified) =
        (RowFilter::joined(words.iter().map(|(_, filter)| filter)), Verified::default());
    if words.is_empty() {
        return Ok(verified);
    }
    let known = cx.catalog.current(|key| key.fleet == cx.inventory().name).await.unwrap_or_default();
    let open = known.into_iter().filter_map(|known| known.change.ok()).filter(|change| change.is_open());
    let changes = join_all(open.map(|change| cx.without_departed(Change::clone(&change)))).await;
    let members = || changes.iter().flat_map(|change| change.members.values());
    let mut nodes: BTreeMap<_, _> =
        members().map(|member| (member.node.name.clone(), member.node.clone())).collect();
    nodes.extend(cx.inventory().nodes.clone());
    let selected = |look: &Look| {
        BTreeSet::from_iter(
            look.current
                .rows
                .iter()
                .filter(|(id, row)| filter.matches(id, row.address()))
                .map(|(id, _)| id.clone()),
        )
    };
    let judge = async |node: &Node| {
        let remote = cx.fleet.remote(node);
        let first = match counters::look_at_rest(&remote, true).await {
            (Observation::Up(current), old) => Look { current, old },
            (seen @ Observation::Stopped(_), _)
                if members().any(|member| member.node.name == node.name && member.is_stopped()) =>
            {
                return (seen, Default::default());
            }
            (seen, _) => {
                return (
                    seen.clone(),
                    (vec![Problem::Unknown(seen.problem().unwrap_or_default().into())], Vec::new()),
                );
            }
        };
        let last = async {
            match traffic::needs_second_look(&selected(&first), &first) {
                true => counters::second_look(&remote, &first, Instant::now()).await,
                false => Ok(first.clone()),
            }
        };
        let (last, strays) = futures::future::join(last, counters::strays(&remote, &first.current)).await;
        match last {
            Ok(last) => {
                let (mut problems, standing_by) = traffic::of_rows(&selected(&last), &first, &last);
                problems.extend(verdict::selected_odd_row(&filter, &last.current).into_iter().chain(strays));
                (Observation::Up(last.current), (problems, standing_by))
            }
            Err(why) => (Observation::Unknown(why.clone()), (vec![Problem::Unknown(why)], Vec::new())),
        }
    };
    let judged = join_all(nodes.values().map(judge)).await;
    if judged.iter().all(|(_, (problems, _))| problems.is_empty()) {
        every_word_matches(words, judged.iter().map(|(seen, _)| seen))?;
    }
    for (name, (_, (problems, standing_by))) in nodes.keys().zip(judged) {
        verified.standing_by.extend((!standing_by.is_empty()).then(|| (name.clone(), standing_by)));
        verified.verdict.0.insert(name.clone(), problems);
    }
    verified.verdict.add(evidence::odd_processes(cx, nodes.values()));
    Ok(verified)
}

async fn leave_word(cx: &Context, change: &Change, answer: Verification) -> Result<(), Refusal> {
    let (key, store) = (cx.key(&change.id), &cx.catalog.store);
    store.add_to(List::Verifies(&key), serde_json::json!(answer).to_string()).await?;
    let Verification { at, operator, found, .. } = answer;
    let Some(found) = found else { return Ok(store.mark_verified(&key, at).await?) };
    let mut failed = cx.find(&change.id).await?.listing.failed;
    failed.push(FailedVerify { at, operator, found });
    Ok(store.mark_failed(&key, &failed[failed.len().saturating_sub(MOST_FAILURES_KEPT)..]).await?)
}
