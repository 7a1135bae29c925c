//! All nodes' connections, kept for the life of the process.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio_util::task::AbortOnDropHandle;

use super::RemoteNode;
use crate::{
    events::EventSink,
    latest::{Latest, lock},
    model::{EntryId, Node, NodeName, Observation},
    transport::Network,
};

/// The entries of maps and ACLs that every read includes.
pub(super) type WatchedEntries = Arc<Latest<Arc<BTreeSet<EntryId>>>>;

pub struct Fleet {
    entries: WatchedEntries,
    pub network: Arc<dyn Network>,
    remotes: Mutex<BTreeMap<NodeName, Arc<RemoteNode>>>,
    sink: Arc<EventSink>,
    pub timeout: Duration,
}

impl Fleet {
    pub fn new(network: Arc<dyn Network>, sink: Arc<EventSink>, timeout: Duration) -> Self {
        Self { entries: Arc::default(), network, remotes: Mutex::default(), sink, timeout }
    }

    pub fn remote(&self, node: &Node) -> Arc<RemoteNode> {
        let mut remotes = lock(&self.remotes);
        if let Some(remote) = remotes.get(&node.name).filter(|remote| remote.node == *node) {
            return remote.clone();
        }
        let remote = Arc::new(self.apart(node));
        remotes.insert(node.name.clone(), remote.clone());
        remote
    }

    /// With connections of its own, which end with it.
    pub fn apart(&self, node: &Node) -> RemoteNode {
        let transport = self.network.transport(node);
        RemoteNode::new(node.clone(), transport, self.sink.clone(), self.timeout, self.entries.clone())
    }

    /// From now on, reads include these entries.
    pub fn watch_entries(&self, more: BTreeSet<EntryId>) {
        if !more.is_subset(&self.entries.get()) {
            self.entries.set(Arc::new(&*self.entries.get() | &more));
        }
    }

    pub fn watch_only_entries(&self, these: BTreeSet<EntryId>) {
        self.entries.set(Arc::new(these));
    }

    /// Drops the connections of a node that will not come back.
    pub fn forget(&self, node: &NodeName) {
        lock(&self.remotes).remove(node);
    }

    /// Runs `work` on every node, all at once.
    pub async fn each<'a, T, F>(
        &self,
        nodes: impl IntoIterator<Item = &'a Node>,
        work: impl Fn(Arc<RemoteNode>) -> F,
    ) -> BTreeMap<NodeName, T>
    where
        F: Future<Output = T> + Send + 'static,
        T: Send + 'static,
    {
        let start = |node: &Node| {
            let (name, task) =
                (node.name.clone(), AbortOnDropHandle::new(tokio::spawn(work(self.remote(node)))));
            async move { (name, task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))) }
        };
        nodes.into_iter().map(start).collect::<FuturesUnordered<_>>().collect().await
    }

    /// Reads every node afresh.
    pub async fn survey(&self, nodes: &[Node]) -> BTreeMap<NodeName, Observation> {
        self.each(nodes, |remote| async move { remote.look().await }).await
    }
}
