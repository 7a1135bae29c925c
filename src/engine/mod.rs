//! Makes the fleet what a change wants it to be.
//!
//! The `runner` plays a program: each move is planned in `prepare`, passes `admission`, and is a
//! `rollout` that records what is desired, `stage` by stage and wave by wave. The `reconciler` of
//! each node is the only writer. A `watch` records only what is new. `verify` gathers the `evidence`
//! for the one verdict. The views get everything through the [`EventSink`].

mod admission;
mod counters;
mod departures;
pub mod doctor;
mod elsewhere;
mod evidence;
pub mod explore;
mod failure;
mod forecast;
mod gates;
mod headroom;
mod migrate;
pub mod namesakes;
mod observe;
mod pace;
mod pauses;
mod poll;
mod prepare;
mod programs;
mod rate;
mod reconciler;
mod reconcilers;
mod refusal;
mod release;

mod rollout;
mod runner;
pub mod sampling;
mod session;
mod setting;
mod stage;
pub mod tables;
mod verify;
mod watch;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use failure::Failure;
use tokio_util::sync::CancellationToken;

use crate::journal::Listing;
use crate::{
    change::{Change, Member},
    decide::verdict::Scope,
    events::EventSink,
    inventory::Inventory,
    journal::{Catalog, Key, Known},
    latest::Latest,
    model::{ChangeId, Clock, Event, Holder, HolderRole, Node, Record, text},
    node::Fleet,
};

pub use forecast::{Forecast, forecast};
pub use gates::{absent_machines, claims as query_claims};
pub use migrate::migrate;
pub use observe::observe;
pub use pace::Steering;
pub use prepare::{cut, every_word_matches};
pub use refusal::Refusal;
pub use release::{Released, orphans, release, unpin};
pub use runner::{Current, Played, UnknownRun, UnknownRuns, plan, play, step_in_hand};
pub use setting::Setting;
pub use verify::{Question, Verified, verify};
pub use watch::{Watched, watch};

/// Where the inventory comes from while a run lasts: its file, and the discovery command.
#[async_trait::async_trait]
pub trait InventorySource: Send + Sync {
    /// A newer inventory if there is one, and what the operator should hear of it. Discovery runs when it is due,
    /// or `at_once`.
    async fn newer(&self, current: &Inventory, at_once: bool) -> (Option<Inventory>, Option<String>);
}

/// The person who runs the command.
#[async_trait::async_trait]
pub trait Asked: Send + Sync {
    /// What they type at a question that has these `answers`, of which the first agrees; `None` if nobody is there.
    async fn answer(&self, question: String, answers: &[&str]) -> Option<String>;
    /// Drops what they have typed so far, which cannot be meant for a question that they have not seen.
    fn forget_typing(&self) {}
}

/// What all the work of one process shares.
pub struct Context {
    pub inventory: Latest<Arc<Inventory>>,
    pub inventory_source: Box<dyn InventorySource>,
    pub clock: Clock,
    pub pid: u32,
    /// The name of the machine that this process is on.
    pub host: String,
    pub catalog: Catalog,
    pub fleet: Arc<Fleet>,
    pub sink: Arc<EventSink>,
    pub steering: Steering,
    /// Ends waits and waves. A write in flight is finished and read back.
    pub stop: CancellationToken,
    /// Ends a roll once the batch in hand is back.
    pub wind_down: CancellationToken,
    pub operator: String,
    pub asked: Arc<dyn Asked>,
    pub setting: Latest<Setting>,
    /// The `since` of the holder that the operator has chosen to displace.
    pub takes_over: Latest<Option<jiff::Timestamp>>,
    pub poll: Duration,
    pub prometheus_token: Option<String>,
}

impl Context {
    pub fn inventory(&self) -> Arc<Inventory> {
        self.inventory.get()
    }

    /// One that breaks leaves the last good one in use.
    async fn refresh_inventory(&self, at_once: bool) {
        let (newer, trouble) = self.inventory_source.newer(&self.inventory(), at_once).await;
        trouble.into_iter().for_each(|trouble| self.sink.alarm(None, trouble));
        newer.into_iter().for_each(|newer| self.inventory.set(Arc::new(newer)));
    }

    /// Keeps the inventory current for as long as `work` lasts.
    async fn following_inventory<T>(&self, work: impl Future<Output = T>) -> T {
        let follow = async {
            loop {
                tokio::time::sleep(Duration::from_millis(500)).await;
                self.refresh_inventory(false).await;
            }
        };
        tokio::select! { biased; done = work => done, never = follow => never }
    }

    /// Whether the inventory is another than `seen`, which it then becomes.
    fn has_new_inventory(&self, seen: &mut Option<Arc<Inventory>>) -> bool {
        seen.replace(self.inventory()).is_none_or(|before| !Arc::ptr_eq(&before, &self.inventory()))
    }

    fn key(&self, id: &ChangeId) -> Key {
        Key { fleet: self.inventory().name.clone(), id: id.clone() }
    }

    fn holder(&self, doing: HolderRole) -> Holder {
        Holder {
            operator: self.operator.clone(),
            pid: self.pid,
            doing,
            since: self.clock.now(),
            takes_over: self.takes_over.get(),
        }
    }

    /// The change's nodes of which the inventory now says something else. One that it no longer
    /// lists stays as the journal has it.
    fn redefined(&self, change: &Change) -> Vec<Node> {
        let inventory = self.inventory();
        let listed =
            |(name, member): (_, &Member)| inventory.nodes.get(name).filter(|node| **node != member.node);
        change.members.iter().filter_map(listed).cloned().collect()
    }

    /// What the inventory has for the change that its journal lacks: new definitions, and nodes that
    /// the steps in `scope` would have selected.
    fn news(&self, change: &Change, scope: &Scope, paced: bool) -> Vec<Event> {
        let inventory = self.inventory();
        let newcomers =
            change.newcomers(inventory.nodes.values()).into_iter().filter(|(step, _)| scope.has(*step));
        let redefined = self.redefined(change).into_iter().map(|node| Event::Redefined { node });
        redefined
            .chain(newcomers.map(|(step, node)| Event::Newcomer { step, node: node.clone(), paced }))
            .collect()
    }

    /// `change` as it would be with that news on record.
    fn up_to_date(&self, mut change: Change, scope: &Scope) -> Change {
        for event in self.news(&change, scope, false) {
            change.apply(&Record { at: self.clock.now(), event });
        }
        change
    }

    /// `nodes`, and every node that shares a role with one that is `leaving`.
    fn with_peers<'a>(&self, mut nodes: Vec<Node>, leaving: impl IntoIterator<Item = &'a Node>) -> Vec<Node> {
        let roles: BTreeSet<_> = leaving.into_iter().map(|node| &node.role).collect();
        nodes.extend(self.inventory().nodes.values().filter(|node| roles.contains(&node.role)).cloned());
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        nodes.dedup_by(|a, b| a.name == b.name);
        nodes
    }

    /// This fleet's change of that name, if there is one.
    async fn lookup(&self, id: &ChangeId) -> Result<Option<Known>, Refusal> {
        let key = self.key(id);
        let mut named = self.catalog.named(id).await?;
        named.retain(|it| it.key == key || !id.is_adhoc());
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
            None => Err(unknown_change(
                id,
                &self.catalog.history(|key| key.fleet == self.inventory().name).await?,
            )),
        }
    }
}

pub fn unknown_change(id: &ChangeId, known: &[(Key, Listing)]) -> Refusal {
    let ids =
        text::nearest(id.as_ref(), known.iter().map(|(key, _)| &key.id).filter(|it| *it != id), usize::MAX);
    let known = if ids.is_empty() { "none".into() } else { text::some_of(ids.iter().map(|(_, id)| id), 20) };
    Refusal::UnknownChange { id: id.clone(), known }
}
