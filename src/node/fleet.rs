//! The links to all nodes, kept for the life of the process.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio_util::task::AbortOnDropHandle;

use super::Link;
use crate::{
    model::{Node, NodeName, Sight},
    transport::Transports,
    view::Feed,
};

pub struct Fleet {
    pub transports: Transports,
    links: Mutex<BTreeMap<NodeName, Arc<Link>>>,
    feed: Arc<Feed>,
    timeout: Duration,
}

impl Fleet {
    pub fn new(transports: Transports, feed: Arc<Feed>, timeout: Duration) -> Self {
        Self { transports, links: Mutex::default(), feed, timeout }
    }

    pub fn link(&self, node: &Node) -> Arc<Link> {
        let mut links = self.links.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(link) = links.get(&node.name).filter(|link| link.node == *node) {
            return link.clone();
        }
        let link =
            Arc::new(Link::new(node.clone(), self.transports.reach(node), self.feed.clone(), self.timeout));
        links.insert(node.name.clone(), link.clone());
        link
    }

    /// Runs `work` on every node's link, all at once.
    pub async fn each<'a, T, F>(
        &self,
        nodes: impl IntoIterator<Item = &'a Node>,
        work: impl Fn(Arc<Link>) -> F,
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
    pub async fn survey(&self, nodes: &[Node]) -> BTreeMap<NodeName, Sight> {
        self.each(nodes, |link| async move { link.look().await }).await
    }
}
