//! Keeps open changes' holds in place. A change that another process has is stood by for, and
//! taken as soon as that process lets go or dies.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::time::Instant;

use super::{Context, Refusal, prepare, session::ChangeSession, verify};
use crate::{
    change::Change,
    journal::{Known, StoreError},
    model::{ChangeId, Event, HolderRole, Node, StepKind, StepNo, text},
    node::Failure,
    plan::guards::Findings,
    view::{Activity, Condition},
};

const TICK: Duration = Duration::from_millis(250);
const MARK_VERIFIED_EVERY: Duration = Duration::from_secs(60);
const REPEAT_ALARM_EVERY: Duration = Duration::from_secs(30);

/// Watches `only`, or every open change, until told to stop or (unless `forever`) nothing is
/// held. Returns the changes that were still holding something.
pub async fn watch(
    cx: &Arc<Context>,
    only: Option<&ChangeId>,
    forever: bool,
) -> Result<Vec<Arc<Change>>, Refusal> {
    if let Some(id) = only {
        cx.find(id).await?.change?;
    }
    cx.sink.board(|board| {
        board.run.title = "watch".into();
        board.nodes.values_mut().for_each(|view| view.activity = Activity::Watched);
    });
    let fleet = cx.inventory().name.clone();
    let mut tenures = FuturesUnordered::new();
    let mut active = Vec::new();
    let mut said = Said::default();
    let mut open = Vec::new();
    let mut first = true;
    let trouble = loop {
        let listed = cx.catalog.select(|key| key.fleet == fleet && only.is_none_or(|id| key.id == *id)).await;
        let mut trouble = listed.as_ref().err().cloned();
        match listed {
            Err(error) if first && !forever => return Err(error.into()),
            Err(_) => {}
            Ok(mut known) => {
                trouble = known.iter().find_map(|known| known.change.clone().err());
                known.retain(wants_watching);
                open = known.iter().filter_map(|known| known.change.clone().ok()).collect();
                cx.sink.board(|board| {
                    board.changes = open.iter().map(|change| (change.id.clone(), change.expires())).collect()
                });
                for Known { key, listing, change } in
                    known.iter().filter(|known| !active.contains(&known.key.id)).cloned().collect::<Vec<_>>()
                {
                    if let Some(holder) = listing.holder {
                        said.once(cx, &key.id, format!("standing by: {} is with {holder}", key.id));
                        continue;
                    }
                    match cx.open_ledger(&key.id, HolderRole::Watch).await {
                        Ok(ledger) if change.is_ok() => {
                            active.push(key.id.clone());
                            tenures.push(tokio::spawn(attend(ChangeSession::begin(
                                cx,
                                ledger,
                                HolderRole::Watch,
                                None,
                                None,
                            ))));
                        }
                        Ok(_) | Err(StoreError::Busy(_)) => {}
                        Err(error) => trouble = Some(error),
                    }
                }
                for change in open.iter().filter(|change| change.overdue(cx.clock.now())) {
                    said.alarm(cx, format!("{} is overdue; its holds stay in place", change.id));
                }
                if known.is_empty() && active.is_empty() && !forever {
                    cx.sink.progress(None, "nothing is held");
                    return trouble.map_or(Ok(open), |error| Err(error.into()));
                }
            }
        }
        first = false;
        cx.sink.board(|board| board.store_error = trouble.as_ref().map(ToString::to_string));
        trouble.iter().for_each(|error| said.alarm(cx, error.to_string()));
        tokio::select! {
            () = cx.stop.cancelled() => break trouble,
            () = cx.catalog.store.changed() => {}
            Some(ended) = tenures.next() => {
                let id = ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
                active.retain(|active| *active != id);
            }
        }
    };
    while tenures.next().await.is_some() {}
    trouble.map_or(Ok(open), |error| Err(error.into()))
}

/// A rollout that has not reached its first node yet is about to hold something.
fn wants_watching(known: &Known) -> bool {
    known
        .change
        .as_ref()
        .is_ok_and(|change| change.holds() || (change.is_open() && known.listing.holder.is_some()))
}

/// Keeps the log from repeating itself.
#[derive(Default)]
struct Said {
    standing_by: BTreeMap<ChangeId, String>,
    alarms: BTreeMap<String, Instant>,
}

impl Said {
    fn once(&mut self, cx: &Context, id: &ChangeId, text: String) {
        if self.standing_by.insert(id.clone(), text.clone()).is_none_or(|before| before != text) {
            cx.sink.progress(None, text);
        }
    }

    fn alarm(&mut self, cx: &Context, text: String) {
        self.alarms.retain(|_, at| at.elapsed() < REPEAT_ALARM_EVERY);
        self.alarms.entry(text).or_insert_with_key(|text| {
            cx.sink.alarm(None, text);
            Instant::now()
        });
    }
}

/// Holds one change until nothing is held, it is taken from us, or the watch ends.
async fn attend(mut tenure: ChangeSession) -> ChangeId {
    let duty = tenure.duty.clone();
    let (cx, id) = (&duty.cx, duty.key.id.clone());
    duty.ledger.record_all([]);
    let mut shutdowns = FuturesUnordered::new();
    let mut followed = None;
    let mut marked: Option<Instant> = None;
    let lost = loop {
        if followed.replace(cx.inventory()).is_none_or(|before| !Arc::ptr_eq(&before, &cx.inventory())) {
            let new = duty.ledger.read(|change| verify::newcomers(cx, change));
            new.iter().for_each(|(step, node)| {
                duty.ledger.record(Event::Newcomer { step: *step, node: node.clone(), paced: false })
            });
            duty.ledger.read(|change| cx.members(change)).iter().for_each(|node| tenure.keep(node));
            for (step, node) in duty.ledger.read(|change| still_to_shut_down(cx, change)) {
                shutdowns.push(tokio::spawn(shut_down_newcomer(tenure.keepers[&node.name].clone(), step)));
            }
        }
        tokio::select! {
            () = duty.halt.cancelled() => break None,
            error = duty.ledger.broken() => break Some(error),
            () = tokio::time::sleep(TICK) => {}
        }
        if !duty.ledger.read(Change::holds) {
            break None;
        }
        if let Err(error) = duty.ledger.check().await {
            break Some(error);
        }
        let in_order = |name| {
            cx.sink.board(|board| {
                board
                    .nodes
                    .get(name)
                    .is_some_and(|view| board.condition(view, cx.clock.now()) >= Condition::Stopped)
            })
        };
        let finished = duty.ledger.read(|change| change.phase() == crate::change::Phase::Holding);
        if marked.is_none_or(|at| at.elapsed() > MARK_VERIFIED_EVERY)
            && finished
            && tenure.keepers.keys().all(in_order)
        {
            marked = Some(Instant::now());
            let _ = cx.catalog.store.mark_verified(&duty.key, cx.clock.now()).await;
        }
    };
    match &lost {
        Some(StoreError::Replaced) => cx.sink.progress(None, format!("another process has taken {id} over")),
        Some(error) => cx.sink.alarm(None, format!("the holds of {id} are NOT being repaired: {error}")),
        None => {
            duty.ledger.record(Event::Note { node: None, text: format!("{} stopped watching", cx.operator) })
        }
    }
    tenure.dismiss().await;
    while shutdowns.next().await.is_some() {}
    let names: Vec<_> = tenure.keepers.keys().cloned().collect();
    let _ = tenure.end().await;
    if !cx.stop.is_cancelled() {
        cx.sink.board(|board| {
            for name in &names {
                board.nodes.get_mut(name).map(|view| (view.wanted.remove(&id), view.tally()));
            }
            board.nodes.retain(|_, view| !view.wanted.is_empty());
        });
        // Whatever ended the tenure may end the next one as quickly.
        let pause = if matches!(lost, None | Some(StoreError::Replaced)) {
            Duration::ZERO
        } else {
            Duration::from_secs(2)
        };
        cx.stop.run_until_cancelled(tokio::time::sleep(pause)).await;
    }
    id
}

/// Nodes that joined a shutdown step after its rollout, and have not been taken out.
fn still_to_shut_down(cx: &Context, change: &Change) -> Vec<(StepNo, Node)> {
    let steps = change.live_steps().filter(|it| it.step.kind == StepKind::Shutdown && it.pending.is_empty());
    let running = |node: &Node| change.members[&node.name].outage.is_none();
    let joined = |progress: &crate::change::StepProgress| {
        let nodes = cx
            .members(change)
            .into_iter()
            .filter(|node| progress.reached.contains(&node.name) && running(node));
        nodes.map(|node| (progress.step.number, node)).collect::<Vec<_>>()
    };
    steps.flat_map(joined).collect()
}

async fn shut_down_newcomer(keeper: Arc<super::keeper::NodeReconciler>, step: StepNo) {
    let (duty, node) = (&keeper.duty, keeper.node());
    let Ok(_only_once) = keeper.leaving.try_lock() else { return };
    let attempt = || async {
        let change = duty.ledger.read(Clone::clone);
        let options = &change.step(step).step.options;
        let observations = duty
            .unless_halted(duty.cx.fleet.survey(&prepare::with_peers(&duty.cx, Vec::new(), [node])))
            .await?;
        let others = duty.cx.catalog.others(&duty.key).await.and_then(|others| others.all())?;
        let mut findings = Findings::default();
        findings.check_shutdown(
            &duty.cx.inventory(),
            &[node],
            &Vec::from_iter(others.iter().map(AsRef::as_ref).chain([&change])),
            &observations,
        );
        findings.verdict(&options.allow).map_err(Failure::Unsafe)?;
        keeper.shut_down(step, options).await
    };
    while let Err(failure) = attempt().await {
        if !matches!(failure, Failure::Interrupted) {
            duty.cx.sink.alarm(
                Some(&node.name),
                format!(
                    "new in the zone and NOT shut down: {failure}; trying again in {}",
                    text::about(REPEAT_ALARM_EVERY)
                ),
            );
        }
        if duty.sleep(REPEAT_ALARM_EVERY).await.is_err() {
            return;
        }
    }
    duty.cx.sink.view(node, |view| view.activity = Activity::Watched);
}
