//! User authentication on an open connection: keys, then questions.

use std::{collections::VecDeque, path::Path, sync::PoisonError};

use russh::{
    MethodKind, MethodSet,
    client::{AuthResult, Handle},
    keys::{
        HashAlg, PrivateKeyWithHashAlg,
        agent::{AgentIdentity, AgentSessionBinding, client::AgentClient},
        ssh_key::public::KeyData,
    },
};
use tokio::time::{Instant, timeout};

use super::{
    Pool, certificate,
    config::Target,
    dialogue::{self, Outcome},
    identity::{Locked, Offer, Secret},
    login::Handler,
    signer::{Queue, Unsigned},
};

const MOST_PROOFS: usize = 4;

pub enum Setback {
    /// Worth another connection.
    Dropped(String),
    Stalled,
    /// The agent keeps the key for other hosts. The next connection offers the other keys.
    BoundElsewhere,
    Rejected(String),
    /// The system's ssh may get in.
    Unsupported(String),
}

impl From<Unsigned> for Setback {
    fn from(unsigned: Unsigned) -> Self {
        match unsigned {
            Unsigned::Stalled => Self::Stalled,
            Unsigned::Late => Self::Dropped("the login waited too long for the key".into()),
        }
    }
}

impl From<russh::SendError> for Setback {
    fn from(_: russh::SendError) -> Self {
        dropped("the connection closed during the login")
    }
}

pub fn dropped(cause: impl ToString) -> Setback {
    Setback::Dropped(cause.to_string())
}

/// One host's login, which may take several connections.
#[derive(Default)]
pub struct Attempt {
    refused: Vec<String>,
    bound_elsewhere: Vec<String>,
    troubles: Vec<String>,
    has_token_file: bool,
}

impl Attempt {
    /// The offers that this host has not refused yet.
    pub async fn offers(&mut self, pool: &Pool, target: &Target) -> Result<Vec<Offer>, String> {
        if !target.methods.contains(&MethodKind::PublicKey) {
            return Ok(Vec::new());
        }
        let (mut offers, trouble) = pool.keyring.offers(target).await;
        self.troubles = Vec::from_iter(trouble);
        let authority = offers.iter().find_map(|offer| match &offer.secret {
            Secret::Agent { socket, identity } => Some((socket.clone(), identity.public_key().into_owned())),
            _ => None,
        });
        let last = pool.last_accepted.lock().unwrap_or_else(PoisonError::into_inner).clone();
        offers.sort_by_key(|offer| offer.label != last);
        if let (Some(lifetime), Some((socket, key))) = (pool.settings.session_certificate, authority) {
            let certified = loop {
                match pool.certificates.offer(pool, &target.user, &socket, &key, lifetime).await {
                    Ok(offer) => break offer,
                    Err(_) => pool.queue.recover().await?,
                }
            };
            offers.insert(0, certified);
        }
        offers.retain(|offer| {
            !self.refused.contains(&offer.label) && !self.bound_elsewhere.contains(&offer.label)
        });
        self.troubles.extend(
            self.bound_elsewhere.iter().map(|label| format!("{label} is bound to other hosts (ssh-add -h)")),
        );
        Ok(offers)
    }

    pub async fn authenticate(
        &mut self,
        pool: &Pool,
        target: &Target,
        handle: &mut Handle<Handler>,
        offers: Vec<Offer>,
        may_ask: bool,
        deadline: Instant,
    ) -> Result<(), Setback> {
        let mut offers = VecDeque::from(offers);
        // The server's list is known only once it has refused something.
        let mut wanted: Option<MethodSet> = None;
        // A server may ask for several proofs, in an order of its own.
        for _ in 0..MOST_PROOFS {
            while wanted.as_ref().is_none_or(|methods| methods.contains(&MethodKind::PublicKey))
                && let Some(offer) = offers.pop_front()
            {
                let Some(result) = self.present(pool, target, handle, &offer, deadline).await? else {
                    continue;
                };
                let AuthResult::Failure { remaining_methods, partial_success } = result else {
                    if offer.label == certificate::LABEL {
                        pool.queue.set_fast(true);
                    }
                    *pool.last_accepted.lock().unwrap_or_else(PoisonError::into_inner) = offer.label;
                    return Ok(());
                };
                // A connection that dies looks like a refusal with no methods left.
                if remaining_methods.is_empty() {
                    return Err(dropped("the server closed the connection during the login"));
                }
                match (partial_success, wanted.insert(remaining_methods).contains(&MethodKind::PublicKey)) {
                    (true, _) => {}
                    (false, true) => self.refused.push(offer.label),
                    (false, false) => offers.push_front(offer),
                }
            }
            if wanted.is_none() {
                let asked = timeout(target.connect_timeout, handle.authenticate_none(&target.user)).await;
                match asked.map_err(dropped)?.map_err(dropped)? {
                    AuthResult::Success => return Ok(()),
                    AuthResult::Failure { remaining_methods, .. } => wanted = Some(remaining_methods),
                }
            }
            let mut usable = target.methods.clone();
            usable.retain(|method| wanted.as_ref().is_some_and(|methods| methods.contains(method)));
            // ssh would try these before it asked anybody for a password.
            let beyond_us = usable.iter().find_map(|method| match method {
                MethodKind::PublicKey if self.has_token_file => Some("a security key is in no agent".into()),
                MethodKind::PublicKey => target.other_keys.map(|setting| format!("{setting} is set")),
                MethodKind::HostBased => Some("the server takes host-based logins".into()),
                _ => None,
            });
            if let Some(cause) = beyond_us {
                return Err(Setback::Unsupported(cause));
            }
            // Distributions turn GSSAPI on for everybody, so only a ticket shows that it is meant.
            if usable.contains(&MethodKind::GssapiWithMic) && has_kerberos_ticket().await {
                return Err(Setback::Unsupported("the server takes your Kerberos ticket".into()));
            }
            if !may_ask {
                break;
            }
            match dialogue::converse(pool, target, handle, usable, deadline).await? {
                Outcome::In => return Ok(()),
                Outcome::Partly(methods) => wanted = Some(methods),
                Outcome::Refused => break,
                Outcome::Unanswered(prompt) => {
                    self.troubles.push(format!("it asks {prompt:?}, which needs a terminal"));
                    break;
                }
            }
        }
        let refused = match self.refused.is_empty() {
            true => "no key was enough".into(),
            false => format!("it refused {}", self.refused.join(", ")),
        };
        let troubles: String = self.troubles.iter().flat_map(|trouble| ["; ", trouble]).collect();
        Err(Setback::Rejected(format!("permission denied for {}: {refused}{troubles}", target.user)))
    }

    /// `None` if the offer's secret is not to be had.
    async fn present(
        &mut self,
        pool: &Pool,
        target: &Target,
        handle: &mut Handle<Handler>,
        offer: &Offer,
        deadline: Instant,
    ) -> Result<Option<AuthResult>, Setback> {
        let (user, certificate) = (&target.user, offer.certificate.clone());
        let forbidden = format!("the ssh config does not allow the type or size of {}", offer.label);
        let key = match &offer.secret {
            Secret::Agent { socket, identity } => {
                let key = identity.public_key().into_owned();
                let Some(hash) = hash_for(target, handle, key.key_data(), certificate.is_some()).await else {
                    self.troubles.push(forbidden);
                    return Ok(None);
                };
                let (signing, mut is_signing) = tokio::sync::watch::channel(false);
                let binding = handle.agent_session_binding().cloned();
                let mut signer =
                    AgentSigner { queue: &pool.queue, socket, identity, binding, deadline, signing };
                let exchange = async {
                    match certificate {
                        Some(certificate) => {
                            handle.authenticate_certificate_with(user, certificate, hash, &mut signer).await
                        }
                        None => handle.authenticate_publickey_with(user, key, hash, &mut signer).await,
                    }
                };
                // The server is on the clock; the person at the key is not.
                let silence = async {
                    while timeout(target.connect_timeout, is_signing.changed()).await.is_ok()
                        || *is_signing.borrow()
                    {}
                };
                let result = tokio::select! {
                    result = exchange => result.map(Some),
                    () = silence => Err(Setback::Rejected("the server stopped answering".into())),
                };
                if matches!(result, Err(Setback::BoundElsewhere)) {
                    self.bound_elsewhere.push(offer.label.clone());
                }
                return result;
            }
            Secret::Memory(key) => key.clone(),
            Secret::File(file) => {
                match pool.keyring.unlock(file, target.interactive.then_some(&*pool.settings.operator)).await
                {
                    Ok(key) => key,
                    Err(Locked::OnToken) => {
                        self.has_token_file = true;
                        return Ok(None);
                    }
                    Err(Locked::Unusable(trouble)) => {
                        self.troubles.push(format!("{} {trouble}", offer.label));
                        return Ok(None);
                    }
                }
            }
        };
        let Some(hash) = hash_for(target, handle, key.public_key().key_data(), certificate.is_some()).await
        else {
            self.troubles.push(forbidden);
            return Ok(None);
        };
        let key = PrivateKeyWithHashAlg::new(key, hash);
        let exchange = async {
            match certificate {
                Some(certificate) => handle.authenticate_openssh_cert(user, key, certificate).await,
                // Signing is free here, so the round trip of asking first is saved.
                None => handle.authenticate_publickey_direct(user, key).await,
            }
        };
        let answered = timeout(target.connect_timeout, exchange).await;
        answered
            .map_err(|_| Setback::Rejected("the server stopped answering".into()))?
            .map(Some)
            .map_err(dropped)
    }
}

/// The hash to sign with; `None` if the config does not allow the key.
async fn hash_for(
    target: &Target,
    handle: &Handle<Handler>,
    key: &KeyData,
    certified: bool,
) -> Option<Option<HashAlg>> {
    let allowed = target.algorithms.hashes_for(key, certified);
    let servers = match allowed.len() {
        0 | 1 => None,
        _ => handle.best_supported_rsa_hash().await.ok().flatten(),
    };
    servers.filter(|hash| allowed.contains(hash)).or(allowed.first().copied())
}

async fn has_kerberos_ticket() -> bool {
    tokio::process::Command::new("klist").arg("-s").output().await.is_ok_and(|output| output.status.success())
}

struct AgentSigner<'a> {
    queue: &'a Queue,
    socket: &'a Path,
    identity: &'a AgentIdentity,
    binding: Option<AgentSessionBinding>,
    deadline: Instant,
    signing: tokio::sync::watch::Sender<bool>,
}

impl AgentSigner<'_> {
    /// A key that is bound to destinations signs only for a session that the agent has been shown.
    /// `None` if it is bound to others, which the agent shows by no longer listing it.
    async fn sign(
        &self,
        hash: Option<HashAlg>,
        data: Vec<u8>,
    ) -> Result<Option<Vec<u8>>, russh::keys::Error> {
        let mut agent = AgentClient::connect_uds(self.socket).await?;
        let mut is_bound = false;
        if let Some(binding) = &self.binding {
            is_bound = agent.bind_session(binding, false).await.is_ok();
            // Some agents hang up on a request that they do not know.
            if !is_bound {
                agent = AgentClient::connect_uds(self.socket).await?;
            }
        }
        let has_it = |all: Vec<AgentIdentity>| {
            all.iter().any(|it| it.public_key().key_data() == self.identity.public_key().key_data())
        };
        match agent.sign_request(self.identity, hash, data).await {
            Err(_)
                if is_bound
                    && !has_it(agent.request_identities().await?)
                    && has_it(AgentClient::connect_uds(self.socket).await?.request_identities().await?) =>
            {
                Ok(None)
            }
            signed => signed.map(Some),
        }
    }
}

impl russh::Signer for AgentSigner<'_> {
    type Error = Setback;

    async fn auth_sign(
        &mut self,
        _: &AgentIdentity,
        hash: Option<HashAlg>,
        data: Vec<u8>,
    ) -> Result<Vec<u8>, Setback> {
        let request = || self.sign(hash, data.clone());
        self.signing.send_replace(true);
        let signed = self.queue.sign(self.deadline, false, request).await;
        self.signing.send_replace(false);
        signed?.ok_or(Setback::BoundElsewhere)
    }
}
