//! Pooled russh connections: one login a host for the whole run, bastions included.

mod algorithms;
mod auth;
mod certificate;
mod channel;
mod config;
mod config_text;
mod dialogue;
mod identity;
mod known_hosts;
mod login;
mod resolve;
mod signer;
mod stamps;
mod trust;

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

pub use config::destination;
use futures::{FutureExt, future::BoxFuture};
pub use known_hosts::KnownHosts;
use tokio::{sync::Semaphore, time::Instant};

use super::Login;
use super::{Settings, TransportError, asking::Launcher};
use crate::model::Node;

/// Each tunnel takes a descriptor in the bastion's sshd, which often has only 1024.
const TUNNELS_A_CONNECTION: usize = 900;

/// While a bastion is down its nodes retry often, and `ssh -G` for each try would fill the machine.
const CONFIG_KEPT_WITHOUT_BASTION: Duration = Duration::from_secs(30);

/// With tokens in ProxyJump, a circle need not name any host twice.
const MOST_JUMPS: usize = 16;

type Session = Arc<trust::Connection>;

/// A map whose values are made on first use and then shared.
struct Shared<K, V>(Mutex<HashMap<K, Arc<V>>>);

impl<K: std::hash::Hash + Eq, V> Shared<K, V> {
    fn get(&self, key: K, make: impl FnOnce() -> V) -> Arc<V> {
        let mut map = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        map.entry(key).or_insert_with(|| Arc::new(make())).clone()
    }
}

impl<K, V> Default for Shared<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

pub struct Pool {
    settings: Settings,
    launcher: Arc<Launcher>,
    /// By whether the host serves as a bastion, and its `ssh` arguments.
    hops: Shared<(bool, Vec<String>), Hop>,
    hosts: AtomicUsize,
    resolver: resolve::Resolver,
    /// Unauthenticated connections to each sshd, kept under its MaxStartups.
    startups: Shared<(String, u16), Semaphore>,
    keyring: identity::Keyring,
    queue: signer::Queue,
    certificates: certificate::Issuer,
    /// The offer that last worked goes first, to stay under MaxAuthTries.
    last_accepted: Mutex<String>,
    answers: dialogue::Answers,
    jitter: Mutex<fastrand::Rng>,
}

impl Pool {
    pub fn new(settings: Settings, launcher: Arc<Launcher>) -> Arc<Self> {
        Arc::new(Self {
            launcher,
            hops: Shared::default(),
            hosts: AtomicUsize::new(0),
            resolver: resolve::Resolver::default(),
            startups: Shared::default(),
            keyring: identity::Keyring::default(),
            queue: signer::Queue::new(settings.operator.clone()),
            certificates: certificate::Issuer::default(),
            last_accepted: Mutex::default(),
            answers: dialogue::Answers::default(),
            jitter: Mutex::new(fastrand::Rng::with_seed(settings.seed)),
            settings,
        })
    }

    pub fn host(self: &Arc<Self>, node: &Node) -> Remote {
        self.remote(destination(node), &[])
    }

    pub fn signatures(&self) -> usize {
        self.queue.given()
    }

    fn remote(self: &Arc<Self>, arguments: Vec<String>, beyond: &[Vec<String>]) -> Remote {
        let hop = self.hops.get((!beyond.is_empty(), arguments.clone()), || Hop {
            shard: self.hosts.fetch_add(1, Relaxed) / TUNNELS_A_CONNECTION,
            ..Hop::default()
        });
        Remote { pool: self.clone(), hop, path: [beyond, &[arguments]].concat() }
    }
}

#[derive(Default)]
struct Hop {
    /// Which of its bastion's connections carries this host.
    shard: usize,
    state: tokio::sync::Mutex<HopState>,
}

#[derive(Default)]
struct HopState {
    /// One, unless the server's MaxSessions is too low for our channels, or it has many tunnels.
    sessions: Vec<Session>,
    failures: u32,
    login: Login,
    /// What the ssh config said for the last login, and when.
    resolved: Option<(Instant, Arc<config::Target>)>,
    /// Until then callers get this error instead of another login: sshd penalises sources that
    /// retry quickly, and nodes see the bastion's address, which colleagues share.
    holdoff: Option<(Instant, TransportError)>,
}

/// One host in the pool.
#[derive(Clone)]
pub struct Remote {
    pool: Arc<Pool>,
    hop: Arc<Hop>,
    /// The `ssh` arguments of the node, then of each bastion on the way back to this host.
    path: Vec<Vec<String>>,
}

impl Remote {
    /// The host as `ssh` is given it.
    fn name(&self) -> &str {
        self.path.last().and_then(|arguments| arguments.last()).map_or("", String::as_str)
    }

    /// Resolved for each login: a rebuilt node may have a new address, and `Match exec` may renew a key.
    async fn target(&self, state: &mut HopState) -> Result<Arc<config::Target>, TransportError> {
        if let (Some((at, target)), Some((_, TransportError::Bastion { .. }))) =
            (&state.resolved, &state.holdoff)
            && at.elapsed() < CONFIG_KEPT_WITHOUT_BASTION
        {
            return Ok(target.clone());
        }
        let target = Arc::new(self.resolve().await?);
        self.pool.certificates.expect_user(&target.user);
        state.resolved = Some((Instant::now(), target.clone()));
        Ok(target)
    }

    async fn resolve(&self) -> Result<config::Target, TransportError> {
        let (settings, arguments) = (&self.pool.settings, &self.path[self.path.len() - 1]);
        let dump = match self.path.len() {
            1 => self.pool.resolver.resolve(settings, arguments).await?,
            // A bastion goes ahead of the nodes that are waiting for it.
            _ => resolve::ask_ssh(settings, arguments).await?,
        };
        config::Target::of(&dump, arguments, settings)
    }

    /// Makes sure of a connection that is as good as a new one.
    pub async fn log_in(&self) -> Result<Login, TransportError> {
        self.drop_distrusted().await;
        self.session(0).await?;
        Ok(self.hop.state.lock().await.login)
    }

    pub async fn is_logged_in(&self) -> bool {
        self.hop.state.lock().await.sessions.iter().any(|session| !session.is_closed())
    }

    fn bastion(&self, target: &config::Target) -> Result<Option<Self>, TransportError> {
        let Some(arguments) = target.jump() else { return Ok(None) };
        if self.path.contains(&arguments) || self.path.len() > MOST_JUMPS {
            return Err(TransportError::Config {
                host: target.alias.clone(),
                cause: "ProxyJump goes in a circle".into(),
            });
        }
        Ok(Some(self.pool.remote(arguments, &self.path)))
    }

    /// The `index`th connection, logging in if there is none. Concurrent callers share one login.
    fn session(&self, index: usize) -> BoxFuture<'_, Result<Session, TransportError>> {
        async move {
            let mut state = self.hop.state.lock().await;
            state.sessions.retain(|session| !session.is_closed());
            if let Some(session) = state.sessions.get(index) {
                return Ok(session.clone());
            }
            if let Some((_, error)) = state.holdoff.as_ref().filter(|(until, _)| Instant::now() < *until) {
                return Err(error.clone());
            }
            let _counted = self.pool.queue.expect_login();
            match async { login::log_in(self, &*self.target(&mut state).await?).await }.await {
                Ok(session) => {
                    (state.failures, state.holdoff) = (0, None);
                    state.login.0 += usize::from(state.sessions.is_empty());
                    state.sessions.push(session.clone());
                    Ok(session)
                }
                Err(error) => {
                    let (first, longest) = match error {
                        TransportError::Bastion { .. } => (0, 0),
                        TransportError::Login { .. }
                        | TransportError::HostKey { .. }
                        | TransportError::Unsupported { .. } => (15_000, 120_000),
                        _ => (250, 10_000),
                    };
                    let pause = Duration::from_millis(longest.min(first << state.failures.min(8)));
                    state.failures += 1;
                    state.holdoff = Some((Instant::now() + pause, error.clone()));
                    Err(error)
                }
            }
        }
        .boxed()
    }

    async fn discard(&self, session: &Session) {
        self.hop.state.lock().await.sessions.retain(|kept| !Arc::ptr_eq(kept, session));
    }
}
