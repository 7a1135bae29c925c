//! The time during which this process is the one writer of a change.

use std::{sync::Arc, time::Duration};

use tokio_util::sync::CancellationToken;

use super::Context;
use crate::{
    change::Change,
    journal::{Key, Ledger, StoreError},
    model::{ChangeId, Event, HolderRole, NodeName, Options, Record, StepNo},
};

/// What the reconcilers of one change share.
pub struct ChangeSession {
    pub cx: Arc<Context>,
    pub key: Key,
    pub ledger: Ledger,
    /// Move only this step's rows: an adhoc step is no reason to enforce unrelated adhoc holds.
    pub only: Option<StepNo>,
    pub check_timeout: Duration,
    pub halt: CancellationToken,
}

impl Context {
    pub(super) async fn open_ledger(&self, id: &ChangeId, doing: HolderRole) -> Result<Ledger, StoreError> {
        let (sink, named) = (self.sink.clone(), id.clone());
        let announce = move |record: Record| sink.publish(Some(&named), record);
        Ledger::open(&self.catalog, &self.key(id), self.holder(doing), self.clock.clone(), announce).await
    }
}

impl ChangeSession {
    pub fn begin(
        cx: &Arc<Context>,
        ledger: Ledger,
        only: Option<StepNo>,
        planned: Option<&Options>,
    ) -> Arc<Self> {
        let (key, check_timeout) = ledger.read(|change| {
            let options = planned
                .or(change.restore_options())
                .or(change.steps.last().map(|progress| &progress.step.options));
            (cx.key(&change.id), options.cloned().unwrap_or_default().check_timeout.0)
        });
        Arc::new(Self { cx: cx.clone(), key, ledger, only, check_timeout, halt: cx.stop.child_token() })
    }

    pub fn is_rollout(&self) -> bool {
        self.ledger.holder.doing == HolderRole::Rollout
    }

    pub fn drives(&self, step: StepNo) -> bool {
        self.only.is_none_or(|only| only == step)
    }

    pub fn note(&self, node: &NodeName, text: impl ToString) {
        self.ledger.record(Event::Note { node: Some(node.clone()), text: text.to_string() });
    }

    /// The other open changes that can be read. Only a new step is refused over one that cannot.
    pub async fn others(&self) -> Result<Vec<Arc<Change>>, StoreError> {
        Ok(self.cx.catalog.others(&self.key).await?.open)
    }
}
