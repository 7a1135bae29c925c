//! Makes the fleet what a change wants it to be.
//!
//! There is one reconciler, the `keeper` of each node. A rollout, a resume and a restore only
//! record new intents for it wave by wave; a watch records none. The views get everything
//! through the [`EventSink`].

mod apply_stage;
pub mod doctor;
mod drain;
mod error_gate;
mod gates;
mod hooks;
mod keeper;
mod master;
mod pace;
mod prepare;
mod reconcile;
mod refusal;
mod release;
mod rollout;
mod session;
mod shutdown;
mod verify;
mod watch;

use std::{sync::Arc, time::Duration};

pub use pace::Steering;
pub use prepare::{Prepared, Request, StepRequest, every_word_matches, prepare};
pub use refusal::Refusal;
pub use release::{migrate, release};
pub use rollout::execute;
use tokio_util::sync::CancellationToken;
pub use verify::{observe, verify};
pub use watch::watch;

use crate::{
    change::Change,
    inventory::Inventory,
    journal::{Catalog, Key, Known},
    latest::Latest,
    model::{ChangeId, Clock, Holder, HolderRole, Node, text},
    node::Fleet,
    view::EventSink,
};

/// Where the inventory comes from while a run lasts: its file, and the discovery command.
#[async_trait::async_trait]
pub trait InventorySource: Send + Sync {
    /// A newer inventory if there is one, and what the operator should hear of it.
    async fn newer(&self, current: &Inventory) -> (Option<Inventory>, Option<String>);
}

/// What all the work of one process shares.
pub struct Context {
    pub inventory: Latest<Arc<Inventory>>,
    pub inventory_source: Box<dyn InventorySource>,
    pub clock: Clock,
    pub pid: u32,
    pub catalog: Catalog,
    pub fleet: Fleet,
    pub sink: Arc<EventSink>,
    pub steering: Steering,
    /// Ends waits and waves. A write in flight is finished and read back.
    pub stop: CancellationToken,
    pub operator: String,
    pub poll: Duration,
    pub prometheus_token: Option<String>,
}

impl Context {
    pub fn inventory(&self) -> Arc<Inventory> {
        self.inventory.get()
    }

    /// One that breaks leaves the last good one in use.
    async fn refresh_inventory(&self) {
        let (newer, trouble) = self.inventory_source.newer(&self.inventory()).await;
        trouble.into_iter().for_each(|trouble| self.sink.alarm(None, trouble));
        newer.into_iter().for_each(|newer| self.inventory.set(Arc::new(newer)));
    }

    /// Keeps the inventory current for as long as it is polled.
    pub async fn follow_inventory(&self) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(Duration::from_millis(500)).await;
            self.refresh_inventory().await;
        }
    }

    fn key(&self, id: &ChangeId) -> Key {
        Key { fleet: self.inventory().name.clone(), id: id.clone() }
    }

    fn holder(&self, doing: HolderRole) -> Holder {
        Holder { operator: self.operator.clone(), pid: self.pid, doing, since: self.clock.now() }
    }

    /// A change's nodes: as the inventory has them now, or else as the journal does.
    fn members(&self, change: &Change) -> Vec<Node> {
        let inventory = self.inventory();
        change
            .members
            .iter()
            .map(|(name, member)| inventory.nodes.get(name).unwrap_or(&member.node).clone())
            .collect()
    }

    /// This fleet's change of that name, if there is one.
    async fn lookup(&self, id: &ChangeId) -> Result<Option<Known>, Refusal> {
        let key = self.key(id);
        let named =
            self.catalog.select(|it| it.id == *id && (it.fleet == key.fleet || !id.is_adhoc())).await?;
        match (named.iter().find(|known| known.key == key), named.first()) {
            (None, Some(other)) => {
                Err(Refusal::OtherFleet { id: key.id, theirs: other.key.fleet.clone(), ours: key.fleet })
            }
            (ours, _) => Ok(ours.cloned()),
        }
    }

    pub async fn find(&self, id: &ChangeId) -> Result<Known, Refusal> {
        match self.lookup(id).await? {
            Some(known) => Ok(known),
            None => Err(unknown_change(id, &self.catalog.of_fleet(&self.inventory().name).await?)),
        }
    }
}

pub fn unknown_change(id: &ChangeId, known: &[Known]) -> Refusal {
    let ids = text::nearest(id.as_ref(), known.iter().map(|known| &known.key.id), usize::MAX);
    let known = if ids.is_empty() { "none".into() } else { text::some_of(ids.iter().map(|(_, id)| id), 20) };
    Refusal::UnknownChange { id: id.clone(), known }
}
