//! Keeps open changes' holds in place. A change that another process has is stood by for, and
//! taken as soon as that process lets go or dies.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{sync::mpsc, task::JoinHandle, time::Instant};
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::{
    Context, Refusal, headroom, namesakes, reconcilers::Reconcilers, runner, session::ChangeSession,
};
use crate::{
    change::{Change, Phase},
    decide::verdict::Scope,
    events::RunNews,
    journal::{Known, StoreError},
    latest::Latest,
    model::{ChangeId, Event, HolderRole, Period},
    program,
};

/// Long enough for an operator to get at a drill that cannot come back.
const RETRY_DRILL_AFTER: Duration = Duration::from_secs(30);
pub(super) const TICK: Duration = Duration::from_millis(250);
const MARK_VERIFIED_EVERY: Duration = Duration::from_secs(60);
const REPEAT_ALARM_EVERY: Duration = Duration::from_secs(30);

/// How a watch ended.
pub struct Watched {
    /// The changes that were still holding something.
    pub open: Vec<Arc<Change>>,
    /// Why some holds may not have been kept.
    pub trouble: Option<StoreError>,
    /// A gate of the run that the watch went on from is failing, or has turned that run back.
    pub gate_failed: bool,
}

struct Watcher<'a> {
    cx: &'a Arc<Context>,
    sessions: FuturesUnordered<JoinHandle<ChangeId>>,
    attended: BTreeSet<ChangeId>,
    open: Vec<Arc<Change>>,
    /// Changes that held something when their journals disappeared.
    vanished: BTreeSet<ChangeId>,
    /// Drills whose runs have died, and when they were last seen on their way back.
    abandoned: BTreeMap<ChangeId, Instant>,
    bring_back: mpsc::UnboundedSender<ChangeId>,
    said: Said,
}

/// Watches `only`, or every open change, until told to stop, `length` is over or (unless `forever`) nothing is held.
pub async fn watch(
    cx: &Arc<Context>,
    only: Option<&ChangeId>,
    forever: bool,
    length: Option<Period>,
) -> Result<Watched, Refusal> {
    cx.sink.run(RunNews::Until(length.map(|length| cx.clock.now() + length.0)));
    let time_up = async {
        tokio::time::sleep(length.map_or(Duration::MAX, |length| length.0)).await;
        cx.stop.cancel();
        std::future::pending().await
    };
    // Beside the watch, so that no other change goes unwatched while a drill returns.
    let (bring_back, drills) = mpsc::unbounded_channel();
    let drills = UnboundedReceiverStream::new(drills).for_each_concurrent(None, |id| end_drill(cx, id));
    let attended = Latest::default();
    let watch = futures::future::join(keep_watch(cx, only, forever, bring_back, &attended), drills);
    tokio::select! {
        biased;
        (watched, ()) = cx.following_inventory(watch) => watched,
        never = time_up => never,
        never = Box::pin(headroom::keep_watch(cx, || attended.get())) => never,
    }
}

async fn end_drill(cx: &Arc<Context>, id: ChangeId) {
    let back = async {
        let current = cx.current(&id).await?;
        if current.change.is_drill() {
            cx.sink.alarm(None, format!("nobody is running the drill {id}; restoring it"));
            let program = program::resume::resume(&current.change, &|options| options)?;
            runner::play_unasked(cx, current, program).await?;
        }
        Ok(())
    };
    match back.await {
        Ok(()) | Err(Refusal::Busy { .. } | Refusal::ChangedMeanwhile(_)) => {}
        Err(refusal) => cx.sink.alarm(None, format!("the drill {id} is NOT restored: {refusal}")),
    }
}

async fn keep_watch(
    cx: &Arc<Context>,
    only: Option<&ChangeId>,
    forever: bool,
    bring_back: mpsc::UnboundedSender<ChangeId>,
    attended: &Latest<Vec<Arc<Change>>>,
) -> Result<Watched, Refusal> {
    // After a rollout it is too late to refuse, and its holds need a watcher that waits for the store.
    let mut may_refuse = !cx.catalog.has_written.load(std::sync::atomic::Ordering::Relaxed);
    if let Some(id) = only.filter(|_| may_refuse) {
        namesakes::check_cluster(&cx.inventory(), &*cx.find(id).await?.change?)?;
    }
    cx.sink.run(RunNews::Watching);
    let fleet = cx.inventory().name.clone();
    let mut watcher = Watcher {
        cx,
        sessions: FuturesUnordered::new(),
        attended: BTreeSet::new(),
        open: Vec::new(),
        vanished: BTreeSet::new(),
        abandoned: BTreeMap::new(),
        bring_back,
        said: Said::default(),
    };
    let trouble = loop {
        let listed =
            cx.catalog.current(|key| key.fleet == fleet && only.is_none_or(|id| key.id == *id)).await;
        let (was_listed, trouble) = match listed {
            Ok(known) => (true, watcher.attend_to(known).await),
            Err(error) => (false, Some(error)),
        };
        attended.set(watcher.open.iter().filter(|it| watcher.attended.contains(&it.id)).cloned().collect());
        if forever && watcher.open.is_empty() && watcher.attended.is_empty() {
            cx.fleet.watch_only_entries(BTreeSet::new());
        }
        let nothing_to_do = watcher.open.is_empty() && watcher.attended.is_empty() && !forever;
        if let Some(error) = trouble.clone().filter(|_| may_refuse && nothing_to_do) {
            return Err(error.into());
        }
        may_refuse = false;
        cx.sink.run(RunNews::StoreError(trouble.as_ref().map(ToString::to_string)));
        trouble.iter().for_each(|error| watcher.said.alarm(cx, error.to_string()));
        if nothing_to_do && was_listed {
            trouble.is_none().then(|| cx.sink.progress(None, "nothing is held"));
            break trouble;
        }
        tokio::select! {
            biased;
            () = cx.stop.cancelled() => break trouble,
            Some(ended) = watcher.sessions.next() => {
                watcher.attended.remove(&ended.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic())));
            }
            () = cx.catalog.store.changed() => {}
        }
    };
    while watcher.sessions.next().await.is_some() {}
    Ok(Watched { open: watcher.open, trouble, gate_failed: false })
}

impl Watcher<'_> {
    /// Takes every change that wants watching and is free. Returns what keeps one from being watched.
    async fn attend_to(&mut self, mut known: Vec<Known>) -> Option<StoreError> {
        let cx = self.cx;
        self.vanished
            .extend(self.open.iter().filter(|change| change.holds()).map(|change| change.id.clone()));
        let has_steps = |known: &Known| !known.change.as_ref().is_ok_and(|change| change.is_blank());
        self.vanished.retain(|id| !known.iter().any(|known| known.key.id == *id && has_steps(known)));
        // One that has been closed is no longer among the current ones.
        for id in self.vanished.clone() {
            match cx.catalog.named(&id).await {
                Ok(named) if named.iter().any(|known| known.key == cx.key(&id) && has_steps(known)) => {
                    self.vanished.retain(|it| *it != id)
                }
                Ok(_) => {}
                Err(error) => return Some(error),
            }
        }
        let gone =
            self.vanished.first().map(|id| StoreError::Gone { place: cx.catalog.store.place(&cx.key(id)) });
        let mut trouble = gone.or_else(|| known.iter().find_map(|known| known.change.clone().err()));
        known.retain(wants_watching);
        known.retain(|known| {
            let change = known.change.as_ref().ok().filter(|it| !self.attended.contains(&it.id));
            let doubt = change.and_then(|change| namesakes::doubt(&cx.inventory(), change));
            doubt.map(|why| self.said.alarm(cx, format!("NOT watching: {why}"))).is_none()
        });
        self.open = known.iter().filter_map(|known| known.change.clone().ok()).collect();
        cx.sink.run(RunNews::OpenChanges(self.open.iter().map(|it| (it.id.clone(), it.expires())).collect()));
        known.retain(|known| {
            let why =
                known.change.as_ref().ok().and_then(|it| namesakes::check_cluster(&cx.inventory(), it).err());
            why.map(|why| self.said.alarm(cx, format!("NOT watching: {why}"))).is_none()
        });
        self.abandoned.retain(|_, at| at.elapsed() < RETRY_DRILL_AFTER);
        for Known { key, listing, change } in &known {
            let is_running = listing.holder.as_ref().is_some_and(|it| it.doing == HolderRole::Rollout);
            if is_running && listing.holder.as_ref().is_some_and(|it| it.pid == cx.pid) {
                self.abandoned.insert(key.id.clone(), Instant::now());
            } else if change.as_ref().is_ok_and(|change| change.is_drill())
                && !is_running
                && !self.abandoned.contains_key(&key.id)
            {
                self.abandoned.insert(key.id.clone(), Instant::now());
                let _ = self.bring_back.send(key.id.clone());
            }
        }
        known.retain(|known| {
            !self.attended.contains(&known.key.id)
                && known.change.as_ref().is_ok_and(|it| it.holds() || !it.is_drill())
        });
        for Known { key, listing, .. } in known {
            if let Some(holder) = listing.holder.filter(|holder| cx.takes_over.get() != Some(holder.since)) {
                self.said.once(cx, &key.id, format!("standing by: {} is with {holder}", key.id));
                continue;
            }
            match cx.open_ledger(&key.id, HolderRole::Watch).await {
                Ok(ledger) => {
                    self.attended.insert(key.id);
                    self.sessions.push(tokio::spawn(attend(ChangeSession::begin(cx, ledger))));
                }
                Err(StoreError::Busy(_)) => {}
                Err(error) => trouble = Some(error),
            }
        }
        for change in self.open.iter().filter(|change| change.overdue(cx.clock.now())) {
            self.said.alarm(cx, format!("{} is overdue; its holds stay in place", change.id));
        }
        trouble
    }
}

/// A rollout that has not reached its first node yet is about to hold something.
fn wants_watching(known: &Known) -> bool {
    known.change.as_ref().is_ok_and(|change| {
        change.holds()
            || change.follows_machines()
            || change.is_drill()
            || (change.is_open() && known.listing.holder.is_some())
    })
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
async fn attend(session: Arc<ChangeSession>) -> ChangeId {
    let (cx, id, ledger) = (&session.cx, &session.key.id, &session.ledger);
    let reconcilers = Reconcilers::new(session.clone());
    ledger.record_all([]);
    let (mut followed, halt) = (None, session.halt.get());
    let mut marked: Option<Instant> = None;
    let lost = loop {
        if cx.has_new_inventory(&mut followed) {
            reconcilers.follow_definitions().await;
            ledger
                .read(|change| Vec::from_iter(change.members.keys().cloned()))
                .iter()
                .for_each(|name| drop(reconcilers.of(name)));
            reconcilers.follow_inventory(&Scope::whole(), false).await;
        }
        tokio::select! {
            biased;
            error = ledger.broken() => break Some(error),
            () = halt.cancelled() => break None,
            () = tokio::time::sleep(TICK) => {}
        }
        if !ledger.read(Change::holds) {
            break None;
        }
        if let Err(error) = ledger.check().await {
            break Some(error);
        }
        if marked.is_none_or(|at| at.elapsed() > MARK_VERIFIED_EVERY)
            && ledger.read(|change| change.phase() == Phase::Holding)
            && reconcilers.all().iter().all(|reconciler| reconciler.in_order.get())
        {
            marked = Some(Instant::now());
            let _ = cx.catalog.store.mark_verified(&session.key, cx.clock.now()).await;
        }
    };
    match &lost {
        Some(StoreError::Replaced) => cx.sink.progress(None, format!("another process has taken {id} over")),
        Some(error) => cx.sink.alarm(None, format!("the holds of {id} are NOT being repaired: {error}")),
        None => ledger.record(Event::Note { node: None, text: format!("{} stopped watching", cx.operator) }),
    }
    let _ = reconcilers.end([Event::Yielded { operator: cx.operator.clone() }]).await;
    if !cx.stop.is_cancelled() {
        cx.sink.run(RunNews::StoppedWatching(id.clone()));
        // Whatever ended this session may end the next one as quickly.
        if !matches!(lost, None | Some(StoreError::Replaced)) {
            cx.stop.run_until_cancelled(tokio::time::sleep(Duration::from_secs(2))).await;
        }
    }
    id.clone()
}
