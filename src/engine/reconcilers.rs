//! A session's reconcilers, each with the task that polls its node.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use futures::future::join_all;
use tokio::task::JoinHandle;

use super::{poll, reconciler::NodeReconciler, session::ChangeSession};
use crate::{
    journal::StoreError,
    latest::lock,
    model::{Event, NodeName},
};

struct Polled {
    reconciler: Arc<NodeReconciler>,
    task: JoinHandle<()>,
}

impl Polled {
    /// A write in flight is finished first.
    async fn stop(self) -> Arc<NodeReconciler> {
        self.reconciler.halt.cancel();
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
            let reconciler =
                Arc::new(NodeReconciler::new(self.session.clone(), self.session.cx.fleet.remote(&node)));
            Polled { task: tokio::spawn(poll::run(reconciler.clone())), reconciler }
        };
        lock(&self.running).entry(name.clone()).or_insert_with(start).reconciler.clone()
    }

    /// Takes on what the inventory now says of the change's nodes, such as a new address.
    pub async fn follow_definitions(&self) {
        let ChangeSession { cx, ledger, .. } = &*self.session;
        for node in ledger.read(|change| cx.redefined(change)) {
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
    pub async fn follow_departures(&self) {
        let ChangeSession { cx, ledger, halt, .. } = &*self.session;
        if !cx.inventory().lists_every_pod {
            return;
        }
        let change = ledger.read(Clone::clone);
        for node in halt.run_until_cancelled(cx.departures(&change)).await.unwrap_or_default() {
            let polled = lock(&self.running).remove(&node);
            if let Some(polled) = polled {
                polled.stop().await;
            }
            cx.fleet.forget(&node);
            ledger.record(Event::Departed { node });
        }
    }

    /// Stops them all, records `last_words` and lets the change go.
    pub async fn end(self, last_words: impl FnOnce(&ChangeSession)) -> Result<(), StoreError> {
        self.session.halt.cancel();
        let running = std::mem::take(&mut *lock(&self.running));
        let stopped = join_all(running.into_values().map(Polled::stop)).await;
        last_words(&self.session);
        let closed = self.session.ledger.close().await;
        // A roll goes on at once, and would only have to connect again.
        let rolling = self.session.ledger.read(|change| change.roll.is_some());
        join_all(stopped.iter().filter(|_| !rolling).map(|reconciler| reconciler.remote.worker.rest())).await;
        closed
    }
}
