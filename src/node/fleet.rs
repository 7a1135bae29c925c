//! The links to all nodes, kept for the life of the process.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio_util::task::AbortOnDropHandle;

use super::WorkerConnection;
use crate::{
    model::{Node, NodeName, Observation},
    transport::Network,
    view::EventSink,
};

pub struct Fleet {
    pub network: Arc<dyn Network>,
    links: Mutex<BTreeMap<NodeName, Arc<WorkerConnection>>>,
    sink: Arc<EventSink>,
    timeout: Duration,
}

impl Fleet {
    pub fn new(network: Arc<dyn Network>, sink: Arc<EventSink>, timeout: Duration) -> Self {
        Self { network, links: Mutex::default(), sink, timeout }
    }

    pub fn link(&self, node: &Node) -> Arc<WorkerConnection> {
        let mut links = self.links.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(link) = links.get(&node.name).filter(|link| link.node == *node) {
            return link.clone();
        }
        let link = Arc::new(WorkerConnection::new(
            node.clone(),
            self.network.transport(node),
            self.sink.clone(),
            self.timeout,
        ));
        links.insert(node.name.clone(), link.clone());
        link
    }

    /// Runs `work` on every node's link, all at once.
    pub async fn each<'a, T, F>(
        &self,
        nodes: impl IntoIterator<Item = &'a Node>,
        work: impl Fn(Arc<WorkerConnection>) -> F,
    ) -> BTreeMap<NodeName, T>
    where
        F: Future<Output = T> + Send + 'static,
        T: Send + 'static,
    {
        let start = |node: &Node| {
            let (name, task) =
                (node.name.clone(), AbortOnDropHandle::new(tokio::spawn(work(self.link(node)))));
            async move { (name, task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))) }
        };
        nodes.into_iter().map(start).collect::<FuturesUnordered<_>>().collect().await
    }

    /// Reads every node afresh.
    pub async fn survey(&self, nodes: &[Node]) -> BTreeMap<NodeName, Observation> {
        self.each(nodes, |link| async move { link.look().await }).await
    }
}
