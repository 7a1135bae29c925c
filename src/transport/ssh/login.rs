//! Connects to one host and logs in, within sshd's limits on startups and grace time.

use std::{
    ffi::OsString,
    net::IpAddr,
    sync::{Arc, OnceLock, PoisonError},
    time::Duration,
};

use russh::{
    client::{self, Handle},
    keys::PublicKeyOrCertificate,
};
use tokio::{sync::Semaphore, time::Instant};

use super::{
    Remote, Session,
    auth::{Attempt, Setback},
    config::Target,
    known_hosts::{HostKey, OnFile},
    trust::Connection,
};
use crate::transport::{Pipe, TransportError, asking::Program, within};

/// sshd's default MaxStartups begins to drop connections above 10.
const MOST_STARTUPS: usize = 8;
/// A connection that is still waiting for its signature is given up before LoginGraceTime (120 s).
const LONGEST_WAIT: Duration = Duration::from_secs(90);
const MOST_DROPS: u32 = 4;

pub struct Handler {
    target: Target,
    known: OnFile,
    /// Known if no proxy is between.
    address: Option<IpAddr>,
    /// The host's key, and whether the host may be told secrets.
    admitted: Arc<OnceLock<(HostKey, bool)>>,
}

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error(transparent)]
    Ssh(#[from] russh::Error),
    #[error("{0}")]
    HostKey(String),
    #[error("{0}")]
    Unsupported(String),
}

impl client::Handler for Handler {
    type Error = HandshakeError;

    async fn check_server_key(&mut self, key: &PublicKeyOrCertificate) -> Result<bool, HandshakeError> {
        if let (Some(address), PublicKeyOrCertificate::PublicKey { key, .. }) = (self.address, key)
            && self.target.checks_address
            && OnFile::disputes(&self.target, address, key.key_data())
        {
            return Err(HandshakeError::Unsupported("CheckHostIP finds another key for the address".into()));
        }
        let key = HostKey::from(key);
        let trusted =
            self.known.admit(&self.target, &key).map_err(|problem| match self.target.other_trust {
                Some(setting) => HandshakeError::Unsupported(format!("{setting} is set")),
                None => HandshakeError::HostKey(problem),
            })?;
        self.admitted.get_or_init(|| (key, trusted));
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
            bastion.log_in().await.map_err(|cause| through(bastion, cause))?;
            bastion.session(remote.hop.shard).await.map_err(|cause| through(bastion, cause))?;
        }
        let offers = attempt.offers(pool, target).await.map_err(failed)?;
        let place = pool.queue.admit(offers.iter().any(|offer| offer.uses_agent())).await;
        let startup = startups.clone().acquire_owned().await;
        let (admitted, grounds, mut carrier) = (Arc::new(OnceLock::new()), target.grounds(), None);
        let greet = |pipe, address| {
            let known = OnFile::read(target);
            handshake(pipe, Handler { target: target.clone(), known, address, admitted: admitted.clone() })
        };
        let greeted = match &target.proxy_command {
            Some(line) => {
                let arguments = vec![proxy_shell(), "-c".into(), format!("exec {line}").into()];
                let program =
                    Program { host: &target.alias, arguments, marked: false, limit: target.connect_timeout };
                pool.launcher.start(program, |pipe| greet(pipe, None)).await?
            }
            None => {
                if let Some(bastion) = &bastion {
                    let session = bastion.session(remote.hop.shard).await;
                    carrier = Some((bastion.clone(), session.map_err(|cause| through(bastion, cause))?));
                }
                let (pipe, address) = dial(target, carrier.as_ref()).await?;
                within(target.connect_timeout, "the ssh handshake", greet(pipe, address)).await?
            }
        };
        let setback = match greeted {
            Ok(mut handle) => {
                let (host_key, trusted) =
                    admitted.get().cloned().ok_or_else(|| failed("it showed no host key".into()))?;
                let may_ask = target.interactive && trusted;
                let deadline = Instant::now() + LONGEST_WAIT;
                match attempt.authenticate(pool, target, &mut handle, offers, may_ask, deadline).await {
                    Ok(()) => {
                        let (target, grounds) = (target.clone(), Some(grounds).into());
                        let session = Arc::new(Connection {
                            handle,
                            target,
                            host_key,
                            through: carrier,
                            grounds,
                            primed: Default::default(),
                        });
                        tokio::spawn(keep_until_answered(startup, session.clone()));
                        return Ok(session);
                    }
                    Err(setback) => setback,
                }
            }
            Err(HandshakeError::HostKey(problem)) => {
                return Err(TransportError::HostKey { host: target.alias.clone(), problem });
            }
            Err(HandshakeError::Unsupported(cause)) => Setback::Unsupported(cause),
            Err(HandshakeError::Ssh(russh::Error::NoCommonAlgo { theirs, .. })) => {
                Setback::Unsupported(format!("the server takes only {}", theirs.join(", ")))
            }
            Err(HandshakeError::Ssh(error)) => Setback::Dropped(error.to_string()),
        };
        drop((place, startup));
        match setback {
            Setback::Rejected(cause) => return Err(failed(cause)),
            Setback::Unsupported(cause) => {
                return Err(TransportError::Unsupported { host: target.alias.clone(), cause });
            }
            Setback::BoundElsewhere => {}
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

/// sshd tells the client that it is in before it stops counting the connection against MaxStartups,
/// and on a busy host the gap is long. It has stopped by the time that it answers anything else.
async fn keep_until_answered<T>(startup: T, session: Session) {
    let _ = tokio::time::timeout(session.target.connect_timeout, session.send_ping()).await;
    drop(startup);
}

fn through(bastion: &Remote, cause: TransportError) -> TransportError {
    TransportError::Bastion { bastion: bastion.name().into(), cause: Box::new(cause) }
}

/// ssh runs a ProxyCommand in the user's shell. A service account's is often `nologin`.
fn proxy_shell() -> OsString {
    std::env::var_os("SHELL").filter(|shell| shell.as_encoded_bytes().ends_with(b"sh")).unwrap_or("sh".into())
}

async fn dial(
    target: &Target,
    carrier: Option<&(Remote, Session)>,
) -> Result<(Pipe, Option<IpAddr>), TransportError> {
    let address = format!("{}:{}", target.hostname, target.port);
    if let Some((bastion, session)) = carrier {
        let tunnel = session.channel_open_direct_tcpip(&target.hostname, target.port.into(), "127.0.0.1", 0);
        return match within(target.connect_timeout, format!("connecting to {address}"), tunnel).await? {
            Ok(channel) => Ok((Pipe::of(channel.into_stream()), None)),
            Err(russh::Error::ChannelOpenFailure(russh::ChannelOpenFailure::AdministrativelyProhibited)) => {
                Err(TransportError::connect(address, "the bastion does not allow forwarding"))
            }
            Err(russh::Error::ChannelOpenFailure(_)) => {
                Err(TransportError::connect(address, "the bastion cannot reach it"))
            }
            Err(error) => {
                bastion.discard(session).await;
                Err(through(bastion, TransportError::connect(address, error)))
            }
        };
    }
    let connect = async {
        let found = tokio::net::lookup_host((target.hostname.as_str(), target.port)).await?;
        let found: Vec<_> = found.filter(|address| target.family.has(address)).collect();
        let stream = tokio::net::TcpStream::connect(&found[..]).await?;
        stream.set_nodelay(true)?;
        let peer = stream.peer_addr()?.ip();
        Ok((Pipe::of(stream), Some(peer)))
    };
    let connected: std::io::Result<_> =
        within(target.connect_timeout, format!("connecting to {address}"), connect).await?;
    connected.map_err(|error| TransportError::connect(address, error))
}

async fn handshake(pipe: Pipe, handler: Handler) -> Result<Handle<Handler>, HandshakeError> {
    let preferred = handler.target.algorithms.preferred(&handler.known).ok_or_else(|| {
        HandshakeError::Unsupported("the config allows only algorithms that hafleet lacks".into())
    })?;
    let mut config = client::Config::default();
    config.preferred = preferred;
    (config.keepalive_interval, config.keepalive_max) = (Some(handler.target.keepalive), 3);
    client::connect_stream(Arc::new(config), tokio::io::join(pipe.reader, pipe.writer), handler).await
}
