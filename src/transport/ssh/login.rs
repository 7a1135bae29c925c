//! Connects to one host and logs in, within sshd's limits on startups and grace time.

use std::{
    sync::{
        Arc, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use russh::{
    client::{self, Handle},
    keys::{Algorithm, PublicKeyOrCertificate},
};
use tokio::{sync::Semaphore, time::Instant};

use super::{
    Remote, Session,
    auth::{Attempt, Setback},
    config::Target,
    known_hosts::OnFile,
};
use crate::transport::{
    Pipe, TransportError,
    process::{self, Terminal},
    within,
};

/// sshd's default MaxStartups begins to drop connections above 10.
const MOST_STARTUPS: usize = 8;
/// A connection that is still waiting for its signature is given up before LoginGraceTime (120 s).
const LONGEST_WAIT: Duration = Duration::from_secs(90);
const MOST_DROPS: u32 = 4;

pub struct Handler {
    target: Target,
    known: OnFile,
    trusted: Arc<AtomicBool>,
}

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error(transparent)]
    Ssh(#[from] russh::Error),
    #[error("{0}")]
    HostKey(String),
}

impl client::Handler for Handler {
    type Error = HandshakeError;

    async fn check_server_key(&mut self, key: &PublicKeyOrCertificate) -> Result<bool, HandshakeError> {
        let trusted = self.known.admit(&self.target, key).map_err(HandshakeError::HostKey)?;
        self.trusted.store(trusted, Ordering::Relaxed);
        Ok(true)
    }
}

pub async fn log_in(remote: &Remote, target: &Target) -> Result<Session, TransportError> {
    let pool = &remote.pool;
    let bastion = remote.bastion(target)?;
    let failed = |cause: String| TransportError::Login { host: target.alias.clone(), cause };
    let startups =
        pool.startups.get((target.hostname.clone(), target.port), || Semaphore::new(MOST_STARTUPS));
    let mut attempt = Attempt::default();
    let mut drops = 0;
    loop {
        // The bastion's login needs a place in the queue too, so it comes before ours is taken.
        if let Some(bastion) = &bastion {
            bastion.session(remote.hop.shard).await.map_err(|cause| through(bastion, cause))?;
        }
        let offers = attempt.offers(pool, target).await.map_err(failed)?;
        let place = pool.queue.admit(offers.iter().any(|offer| offer.uses_agent())).await;
        let startup = startups.acquire().await;
        let deadline = Instant::now() + LONGEST_WAIT;
        let trusted = Arc::new(AtomicBool::new(false));
        let handler =
            Handler { target: target.clone(), known: OnFile::read(target), trusted: trusted.clone() };
        let pipe = dial(target, bastion.as_ref(), remote.hop.shard).await?;
        let setback =
            match within(target.connect_timeout, "the ssh handshake", handshake(pipe, handler)).await? {
                Ok(mut handle) => {
                    let may_ask = target.interactive && trusted.load(Ordering::Relaxed);
                    match attempt.authenticate(pool, target, &mut handle, offers, may_ask, deadline).await {
                        Ok(()) => return Ok(Arc::new(handle)),
                        Err(setback) => setback,
                    }
                }
                Err(HandshakeError::HostKey(problem)) => {
                    return Err(TransportError::HostKey { host: target.alias.clone(), problem });
                }
                Err(HandshakeError::Ssh(error)) => Setback::Dropped(error.to_string()),
            };
        drop((place, startup));
        match setback {
            Setback::Rejected(cause) => return Err(failed(cause)),
            Setback::Stalled => pool.queue.recover().await.map_err(failed)?,
            Setback::Dropped(cause) if drops == MOST_DROPS => {
                return Err(TransportError::connect(&target.alias, cause));
            }
            Setback::Dropped(_) => {
                let pause = pool.jitter.lock().unwrap_or_else(PoisonError::into_inner).u64(100..200) << drops;
                tokio::time::sleep(Duration::from_millis(pause)).await;
                drops += 1;
            }
        }
    }
}

fn through(bastion: &Remote, cause: TransportError) -> TransportError {
    TransportError::Bastion { bastion: bastion.name().into(), cause: Box::new(cause) }
}

async fn dial(target: &Target, bastion: Option<&Remote>, shard: usize) -> Result<Pipe, TransportError> {
    let address = format!("{}:{}", target.hostname, target.port);
    if let Some(bastion) = bastion {
        let session = bastion.session(shard).await.map_err(|cause| through(bastion, cause))?;
        let tunnel = session.channel_open_direct_tcpip(&target.hostname, target.port.into(), "127.0.0.1", 0);
        return match within(target.connect_timeout, format!("connecting to {address}"), tunnel).await? {
            Ok(channel) => Ok(Pipe::of(channel.into_stream())),
            Err(russh::Error::ChannelOpenFailure(russh::ChannelOpenFailure::AdministrativelyProhibited)) => {
                Err(TransportError::connect(address, "the bastion does not allow forwarding"))
            }
            Err(russh::Error::ChannelOpenFailure(_)) => {
                Err(TransportError::connect(address, "the bastion cannot reach it"))
            }
            Err(error) => {
                bastion.discard(&session).await;
                Err(through(bastion, TransportError::connect(address, error)))
            }
        };
    }
    if let Some(line) = &target.proxy_command {
        return process::spawn(process::shell(&format!("exec {line}")), false, Terminal::Detached);
    }
    let connect = tokio::net::TcpStream::connect((target.hostname.as_str(), target.port));
    let stream = within(target.connect_timeout, format!("connecting to {address}"), connect).await?;
    let stream = stream.and_then(|stream| stream.set_nodelay(true).map(|()| stream));
    stream.map(Pipe::of).map_err(|error| TransportError::connect(address, error))
}

async fn handshake(pipe: Pipe, handler: Handler) -> Result<Handle<Handler>, HandshakeError> {
    let mut config = client::Config::default();
    (config.keepalive_interval, config.keepalive_max) = (Some(handler.target.keepalive), 3);
    let sha1 = Algorithm::Rsa { hash: None };
    let mut key_types: Vec<_> =
        config.preferred.key.iter().filter(|algorithm| **algorithm != sha1).cloned().collect();
    key_types.sort_by_key(|algorithm| !handler.known.has_type(algorithm));
    if handler.known.has_authority() {
        config.preferred.host_key_certificates = key_types.clone().into();
    }
    config.preferred.key = key_types.into();
    client::connect_stream(Arc::new(config), tokio::io::join(pipe.reader, pipe.writer), handler).await
}
