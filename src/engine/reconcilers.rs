//! A session's reconcilers, each with the task that polls its node.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use futures::future::join_all;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::{Refusal, namesakes, poll, reconciler::NodeReconciler, session::ChangeSession};
use crate::{
    decide::verdict::Scope,
    journal::StoreError,
    latest::lock,
    model::{Event, NodeName},
};

struct Polled {
    reconciler: Arc<NodeReconciler>,
    task: JoinHandle<()>,
}

impl Polled {
    fn start(reconciler: Arc<NodeReconciler>) -> Self {
        Self { task: tokio::spawn(poll::run(reconciler.clone())), reconciler }
    }

    /// A write in flight is finished first.
    async fn stop(self) -> Arc<NodeReconciler> {
        self.reconciler.halt.get().cancel();
        self.task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
        self.reconciler
    }
}

pub struct Reconcilers {
    pub session: Arc<ChangeSession>,
    running: Mutex<BTreeMap<NodeName, Polled>>,
}

impl Reconcilers {
    pub fn new(session: Arc<ChangeSession>) -> Self {
        Self { session, running: Mutex::default() }
    }

    pub fn get(&self, node: &NodeName) -> Option<Arc<NodeReconciler>> {
        lock(&self.running).get(node).map(|polled| polled.reconciler.clone())
    }

    pub fn all(&self) -> Vec<Arc<NodeReconciler>> {
        lock(&self.running).values().map(|polled| polled.reconciler.clone()).collect()
    }

    /// The member's reconciler, which is started if it has none.
    pub fn of(&self, name: &NodeName) -> Arc<NodeReconciler> {
        let start = || {
            let node = self.session.ledger.read(|change| change.members[name].node.clone());
            Polled::start(Arc::new(NodeReconciler::new(
                self.session.clone(),
                self.session.cx.fleet.remote(&node),
            )))
        };
        lock(&self.running).entry(name.clone()).or_insert_with(start).reconciler.clone()
    }

    /// From here on, an interruption of the process no longer halts the session.
    pub async fn outlast_interruptions(&self) {
        let (halt, stopped) = (CancellationToken::new(), self.stop().await);
        self.session.halt.set(halt.clone());
        for reconciler in stopped {
            reconciler.halt.set(halt.child_token());
            lock(&self.running).insert(reconciler.name().clone(), Polled::start(reconciler));
        }
    }

    /// Takes on all that the inventory says. Newcomers to the steps in `scope` are held at once, unless `paced`.
    pub async fn follow_inventory(&self, scope: &Scope, paced: bool) {
        let ChangeSession { cx, ledger, .. } = &*self.session;
        self.follow_definitions().await;
        if ledger.read(|change| namesakes::check_cluster(&cx.inventory(), change)).is_err() {
            return;
        }
        for news in ledger.read(|change| cx.news(change, scope, paced)) {
            let Event::Newcomer { node, .. } = &news else { continue };
            let name = node.name.clone();
            ledger.record(news);
            self.of(&name);
        }
        self.follow_departures().await;
    }

    /// Takes on what the inventory now says of the change's nodes, such as a new address.
    pub async fn follow_definitions(&self) {
        let ChangeSession { cx, ledger, .. } = &*self.session;
        if let Err(why) = ledger.read(|change| namesakes::check_cluster(&cx.inventory(), change)) {
            return cx.sink.alarm(None, format!("NOT following the inventory: {why}"));
        }
        let (redefined, moves) = ledger.read(|change| (cx.redefined(change), namesakes::moves(cx, change)));
        let nodes = Box::pin(namesakes::not_to_follow(cx, &moves)).await;
        if !nodes.is_empty() {
            let why = Refusal::OtherMachines { id: self.session.key.id.clone(), nodes: nodes.clone() };
            cx.sink.alarm(None, format!("NOT following the inventory: {why}"));
        }
        for node in redefined.into_iter().filter(|it| !nodes.contains(&it.name)) {
            let before = lock(&self.running).remove(&node.name);
            let was_running = before.is_some();
            if let Some(before) = before {
                before.stop().await.remote.worker.rest().await;
            }
            ledger.record(Event::Redefined { node: node.clone() });
            was_running.then(|| self.of(&node.name));
        }
    }

    /// Lets the pods go that have ended. Making sure of that takes a while, so newcomers go first.
    async fn follow_departures(&self) {
        let ChangeSession { cx, ledger, halt, .. } = &*self.session;
        if !cx.inventory().lists_every_pod {
            return;
        }
        let change = ledger.read(Clone::clone);
        for node in halt.get().run_until_cancelled(cx.departures(&change)).await.unwrap_or_default() {
            let polled = lock(&self.running).remove(&node);
            if let Some(polled) = polled {
                polled.stop().await;
            }
            cx.fleet.forget(&node);
            ledger.record(Event::Departed { node });
        }
    }

    /// Stops them all. Those that are asked for later are new.
    pub async fn stop(&self) -> Vec<Arc<NodeReconciler>> {
        let running = std::mem::take(&mut *lock(&self.running));
        join_all(running.into_values().map(Polled::stop)).await
    }

    /// Stops them all, records `last_words` and lets the change go.
    pub async fn end(&self, last_words: impl IntoIterator<Item = Event>) -> Result<(), StoreError> {
        self.session.halt.get().cancel();
        let stopped = self.stop().await;
        self.session.ledger.record_all(last_words);
        let closed = self.session.ledger.close().await;

        join_all(stopped.iter().map(|reconciler| reconciler.remote.worker.rest())).await;
        closed
    }
}
