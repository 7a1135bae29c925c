//! The time during which this process is the one writer of a change, and its keepers run.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::{Context, keeper::NodeReconciler};
use crate::{
    journal::{Key, Ledger, StoreError},
    model::{ChangeId, Event, HolderRole, Node, NodeName, Options, Record, StepNo},
    node::Failure,
};

/// What the keepers of one change share.
pub struct Duty {
    pub cx: Arc<Context>,
    pub key: Key,
    pub ledger: Ledger,
    pub doing: HolderRole,
    /// Move only this step's rows: an adhoc step is no reason to enforce unrelated adhoc holds.
    pub only: Option<StepNo>,
    pub check_timeout: Duration,
    pub halt: CancellationToken,
}

impl Duty {
    pub fn note(&self, node: &Node, text: String) {
        self.ledger.record(Event::Note { node: Some(node.name.clone()), text });
    }

    /// Gives `work` up when the tenure is ending. Never for a write.
    pub async fn unless_halted<T>(&self, work: impl Future<Output = T>) -> Result<T, Failure> {
        self.halt.run_until_cancelled(work).await.ok_or(Failure::Interrupted)
    }

    pub async fn sleep(&self, length: Duration) -> Result<(), Failure> {
        self.unless_halted(tokio::time::sleep(length)).await
    }
}

impl Context {
    pub(super) async fn open_ledger(&self, id: &ChangeId, doing: HolderRole) -> Result<Ledger, StoreError> {
        let (sink, named) = (self.sink.clone(), id.clone());
        let announce = move |record: Record| sink.publish(Some(&named), record);
        Ledger::open(&self.catalog, &self.key(id), self.holder(doing), self.clock.clone(), announce).await
    }
}

pub struct ChangeSession {
    pub duty: Arc<Duty>,
    pub keepers: BTreeMap<NodeName, Arc<NodeReconciler>>,
    tasks: JoinSet<()>,
}

impl ChangeSession {
    pub fn begin(
        cx: &Arc<Context>,
        ledger: Ledger,
        doing: HolderRole,
        only: Option<StepNo>,
        planned: Option<&Options>,
    ) -> Self {
        let (key, check_timeout) = ledger.read(|change| {
            let options = planned
                .or(change.restoring.as_ref())
                .or(change.steps.last().map(|progress| &progress.step.options));
            (cx.key(&change.id), options.cloned().unwrap_or_default().check_timeout.0)
        });
        let duty =
            Duty { cx: cx.clone(), key, ledger, doing, only, check_timeout, halt: cx.stop.child_token() };
        Self { duty: Arc::new(duty), keepers: BTreeMap::new(), tasks: JoinSet::new() }
    }

    pub fn keep(&mut self, node: &Node) {
        self.keepers.entry(node.name.clone()).or_insert_with(|| {
            let keeper = Arc::new(NodeReconciler::new(self.duty.clone(), self.duty.cx.fleet.link(node)));
            self.tasks.spawn(keeper.clone().run());
            keeper
        });
    }

    /// Stops the keepers, letting writes in flight finish.
    pub async fn dismiss(&mut self) {
        self.duty.halt.cancel();
        std::mem::take(&mut self.tasks).join_all().await;
    }

    pub async fn end(mut self) -> Result<(), StoreError> {
        self.dismiss().await;
        let closed = self.duty.ledger.close().await;
        futures::future::join_all(self.keepers.values().map(|keeper| keeper.link.rest())).await;
        closed
    }
}
