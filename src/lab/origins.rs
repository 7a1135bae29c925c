//! The servers behind the lab's nodes. They count requests, which is how the lab knows where
//! traffic really went.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use axum::{extract::Request, http::StatusCode};
use tokio::sync::watch;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    B,
    C,
    D,
    Canary,
}

impl Origin {
    pub const ALL: [Self; 4] = [Self::B, Self::C, Self::D, Self::Canary];

    pub fn name(self) -> &'static str {
        ["us-east1-b", "us-east1-c", "us-east1-d", "canary"][self as usize]
    }
}

#[derive(Default)]
struct Books {
    hits: BTreeMap<(Origin, String), u64>,
    log: Option<Vec<(Origin, Instant)>>,
    failing_checks: [bool; 4],
    failing_requests: [bool; 4],
    delays: [Duration; 4],
    held: usize,
}

#[derive(Clone)]
pub struct Origins {
    ports: [u16; 4],
    books: Arc<Mutex<Books>>,
    release: watch::Sender<()>,
    folder: PathBuf,
}

impl Origins {
    pub(super) fn start(runtime: &tokio::runtime::Handle, folder: &Path) -> io::Result<Self> {
        let mut origins = Self {
            ports: [0; 4],
            books: Arc::default(),
            release: watch::Sender::default(),
            folder: folder.into(),
        };
        for origin in Origin::ALL {
            let listener = super::ports::listen(runtime)?;
            origins.ports[origin as usize] = listener.local_addr()?.port();
            let shared = origins.clone();
            let routes = axum::Router::new()
                .fallback(move |request: Request| async move { shared.serve(origin, request).await });
            runtime.spawn(axum::serve(listener, routes).into_future());
        }
        Ok(origins)
    }

    fn books(&self) -> std::sync::MutexGuard<'_, Books> {
        self.books.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn serve(&self, origin: Origin, request: Request) -> (StatusCode, &'static str) {
        let answer = |failing: bool| {
            (if failing { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::OK }, origin.name())
        };
        let path = request.uri().path();
        if path == "/health" {
            return answer(self.books().failing_checks[origin as usize]);
        }
        // Stands in for the firewall rule that fails a cloud balancer's probes.
        if let Some(node) = path.strip_prefix("/rotation/") {
            return answer(self.folder.join(node).join("out-of-rotation").exists());
        }
        let node = request.headers().get("x-node").and_then(|name| name.to_str().ok()).unwrap_or_default();
        let mut released = self.release.subscribe();
        let failing = {
            let mut books = self.books();
            *books.hits.entry((origin, node.into())).or_default() += 1;
            books.log.iter_mut().for_each(|log| log.push((origin, Instant::now())));
            books.held += usize::from(path == "/hold");
            books.failing_requests[origin as usize] || books.failing_checks[origin as usize]
        };
        let delay = self.books().delays[origin as usize];
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        if path == "/hold" {
            let _ = released.changed().await;
        }
        answer(failing)
    }

    pub fn port(&self, origin: Origin) -> u16 {
        self.ports[origin as usize]
    }

    pub fn hits(&self, origin: Origin) -> u64 {
        self.books().hits.iter().filter(|((at, _), _)| *at == origin).map(|(_, hits)| hits).sum()
    }

    pub fn hits_through(&self, origin: Origin, node: &str) -> u64 {
        self.books().hits.get(&(origin, node.into())).copied().unwrap_or(0)
    }

    /// The requests since the last call, in order. Nothing is logged before the first.
    pub fn take_log(&self) -> Vec<(Origin, Instant)> {
        self.books().log.replace(Vec::new()).unwrap_or_default()
    }

    /// A dead origin fails its checks and its requests.
    pub fn set_dead(&self, origin: Origin, dead: bool) {
        self.books().failing_checks[origin as usize] = dead;
    }

    /// A sick origin passes its checks and fails its requests.
    pub fn set_sick(&self, origin: Origin, sick: bool) {
        self.books().failing_requests[origin as usize] = sick;
    }

    /// Its checks stay quick.
    pub fn set_slow(&self, origin: Origin, delay: Duration) {
        self.books().delays[origin as usize] = delay;
    }

    /// Requests for `/hold` stay open until [`Self::release`].
    pub fn held(&self) -> usize {
        self.books().held
    }

    pub fn release(&self) {
        self.books().held = 0;
        self.release.send_replace(());
    }
}
