//! Clients that tell which origin has answered them.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use super::{LabNode, Origin, response, send};

/// `None` if the request has failed.
pub fn answered_by(reply: &str) -> Option<Origin> {
    Origin::ALL.into_iter().find(|origin| reply.starts_with("HTTP/1.1 200") && reply.ends_with(origin.name()))
}

/// Where two dozen requests go.
pub fn landings(node: &LabNode, headers: &str) -> BTreeSet<Option<Origin>> {
    (0..24).map(|_| answered_by(&response(send(node.port, "/", headers)))).collect()
}

pub fn only<const N: usize>(origins: [Origin; N]) -> BTreeSet<Option<Origin>> {
    origins.map(Some).into()
}

/// One that sends a request every 20 ms, until it is dropped.
pub struct Client(Arc<Mutex<Vec<Option<Origin>>>>);

impl Client {
    pub fn start(node: &LabNode, headers: &'static str) -> Self {
        let port = node.port;
        Self::doing(move || response(send(port, "/", headers)))
    }

    pub fn doing(mut request: impl FnMut() -> String + Send + 'static) -> Self {
        let client = Self(Arc::default());
        let log: Weak<_> = Arc::downgrade(&client.0);
        std::thread::spawn(move || {
            while let Some(log) = log.upgrade() {
                let answer = answered_by(&request());
                log.lock().unwrap().push(answer);
                std::thread::sleep(Duration::from_millis(20));
            }
        });
        super::until("the client has had an answer", || !client.0.lock().unwrap().is_empty());
        client
    }

    /// Who has answered since the last call.
    pub fn answers(&self) -> BTreeSet<Option<Origin>> {
        self.0.lock().unwrap().drain(..).collect()
    }
}
