//! Why a connection was trusted, kept so that a pool can tell hours later whether that still holds.

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use russh::client::Handle;
use tokio::sync::{Mutex, OnceCell};

use super::{
    Remote, Session,
    config::Target,
    known_hosts::{HostKey, OnFile},
    login::Handler,
    stamps::Stamps,
};

pub struct Connection {
    pub handle: Handle<Handler>,
    pub target: Target,
    pub host_key: HostKey,
    /// The bastion's connection that carries this one.
    pub through: Option<(Remote, Session)>,
    /// The ssh config and known_hosts as they last vouched for it; `None` once they no longer do.
    pub grounds: Mutex<Option<Stamps>>,
    /// Set once `true` has been tried on it.
    pub primed: OnceCell<()>,
}

impl std::ops::Deref for Connection {
    type Target = Handle<Handler>;
    fn deref(&self) -> &Handle<Handler> {
        &self.handle
    }
}

impl Target {
    /// To be taken before known_hosts is read.
    pub fn grounds(&self) -> Stamps {
        self.sources.clone().and(self.user_known_hosts.iter().chain(&self.global_known_hosts))
    }
}

impl Remote {
    /// Closes every connection that a login would no longer make or accept.
    pub async fn drop_distrusted(&self) {
        let sessions = self.hop.state.lock().await.sessions.clone();
        for session in sessions {
            self.still_trusts(&session).await;
        }
    }

    fn still_trusts<'a>(&'a self, session: &'a Arc<Connection>) -> BoxFuture<'a, bool> {
        async move {
            let mut grounds = session.grounds.lock().await;
            if let Some((bastion, carrier)) = &session.through
                && !bastion.still_trusts(carrier).await
            {
                *grounds = None;
            }
            if grounds.as_ref().is_some_and(|stamps| !stamps.are_current()) {
                *grounds = self.resolve().await.ok().and_then(|now| {
                    let stamps = now.grounds();
                    (now.is_same_login(&session.target)
                        && OnFile::read(&now).accepts(&now, &session.host_key))
                    .then_some(stamps)
                });
            }
            if grounds.is_none() {
                self.discard(session).await;
            }
            grounds.is_some()
        }
        .boxed()
    }
}
