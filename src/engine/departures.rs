//! Pods that have ended leave their changes. No other node ever does by itself.

use super::Context;
use crate::{
    change::Change,
    model::{Event, NodeName, Record},
    node::retry,
};

impl Context {
    /// The change's pods that are gone. The list alone does not prove that: a pod that has only
    /// lost a label is still held, so it must be refused too. Silence proves nothing.
    pub(super) async fn departures(&self, change: &Change) -> Vec<NodeName> {
        let inventory = self.inventory();
        let unlisted = change.members.values().map(|member| &member.node).filter(|node| {
            inventory.lists_every_pod && node.ephemeral && !inventory.nodes.contains_key(&node.name)
        });
        let unlisted = Vec::from_iter(unlisted.cloned());
        let read = self.fleet.each(&unlisted, |remote| async move {
            retry::briefly(remote.timeout, || remote.worker.read()).await.err()
        });
        let mut seen = read.await;
        seen.retain(|_, error| error.as_ref().is_some_and(|it| !it.is_stopped() && !it.is_silence()));
        // A change that holds nothing is over, and would not hold the successors. So the last
        // holders stay until one of those is held.
        if !seen.is_empty() && !self.without(change.clone(), seen.keys()).is_open() {
            seen.retain(|name, _| !change.members[name].holds());
        }
        seen.into_keys().collect()
    }

    fn without<'a>(&self, mut change: Change, gone: impl IntoIterator<Item = &'a NodeName>) -> Change {
        for node in gone {
            change.apply(&Record { at: self.clock.now(), event: Event::Departed { node: node.clone() } });
        }
        change
    }

    /// `change` as it would be with its departures on record.
    pub(super) async fn without_departed(&self, change: Change) -> Change {
        let gone = self.departures(&change).await;
        self.without(change, &gone)
    }
}
