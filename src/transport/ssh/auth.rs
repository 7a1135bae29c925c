//! User authentication on an open connection: keys, then questions.

use std::{collections::HashMap, path::Path, sync::PoisonError};

use russh::{
    MethodKind, MethodSet,
    client::{AuthResult, Handle, KeyboardInteractiveAuthResponse as Dialogue},
    keys::{
        HashAlg, PrivateKeyWithHashAlg,
        agent::{AgentIdentity, client::AgentClient},
    },
};
use tokio::time::{Instant, timeout, timeout_at};

use super::{
    Pool, certificate,
    config::Target,
    identity::{Offer, Secret},
    login::Handler,
    signer::{Queue, Unsigned},
};

pub enum Setback {
    /// Worth another connection.
    Dropped(String),
    Stalled,
    Rejected(String),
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

fn dropped(cause: impl ToString) -> Setback {
    Setback::Dropped(cause.to_string())
}

/// What logins learn from each other.
#[derive(Default)]
pub struct Answers {
    /// The offer that last worked goes first, to stay under MaxAuthTries.
    last_accepted: std::sync::Mutex<String>,
    /// Held for a whole dialogue, so that one question is asked once for the fleet.
    typed: tokio::sync::Mutex<HashMap<String, String>>,
}

/// One host's login, which may take several connections.
#[derive(Default)]
pub struct Attempt {
    refused: Vec<String>,
    troubles: Vec<String>,
}

impl Attempt {
    /// The offers that this host has not refused yet.
    pub async fn offers(&mut self, pool: &Pool, target: &Target) -> Result<Vec<Offer>, String> {
        let (mut offers, trouble) = pool.keyring.offers(target).await;
        self.troubles = Vec::from_iter(trouble);
        let authority = offers.iter().find_map(|offer| match &offer.secret {
            Secret::Agent { socket, identity } => Some((socket.clone(), identity.public_key().into_owned())),
            _ => None,
        });
        let last = pool.answers.last_accepted.lock().unwrap_or_else(PoisonError::into_inner).clone();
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
        offers.retain(|offer| !self.refused.contains(&offer.label));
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
        let mut methods = None;
        for offer in offers {
            let Some(result) = self.present(pool, target, handle, &offer, deadline).await? else { continue };
            let AuthResult::Failure { remaining_methods, partial_success } = result else {
                if offer.label == certificate::LABEL {
                    pool.queue.set_fast(true);
                }
                *pool.answers.last_accepted.lock().unwrap_or_else(PoisonError::into_inner) = offer.label;
                return Ok(());
            };
            // A connection that dies looks like a refusal with no methods left.
            if remaining_methods.is_empty() {
                return Err(dropped("the server closed the connection during the login"));
            }
            if !partial_success {
                self.refused.push(offer.label);
            }
            if !methods.insert(remaining_methods).contains(&MethodKind::PublicKey) {
                break;
            }
        }
        let methods = match methods {
            Some(methods) => methods,
            None => match timeout(target.connect_timeout, handle.authenticate_none(&target.user))
                .await
                .map_err(dropped)?
                .map_err(dropped)?
            {
                AuthResult::Success => return Ok(()),
                AuthResult::Failure { remaining_methods, .. } => remaining_methods,
            },
        };
        if may_ask && self.converse(pool, target, handle, &methods, deadline).await? {
            return Ok(());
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
        // Without a hash RSA means SHA-1, which servers refuse.
        let hash = |algorithm: russh::keys::Algorithm| algorithm.is_rsa().then_some(HashAlg::Sha512);
        let key = match &offer.secret {
            Secret::Agent { socket, identity } => {
                let key = identity.public_key().into_owned();
                let hash = hash(key.algorithm());
                let (signing, mut is_signing) = tokio::sync::watch::channel(false);
                let mut signer = AgentSigner { queue: &pool.queue, socket, identity, deadline, signing };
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
                return tokio::select! {
                    result = exchange => result.map(Some),
                    () = silence => Err(Setback::Rejected("the server stopped answering".into())),
                };
            }
            Secret::Memory(key) => key.clone(),
            Secret::File(file) => {
                match pool.keyring.unlock(file, target.interactive.then_some(&*pool.settings.operator)).await
                {
                    Ok(key) => key,
                    Err(trouble) => {
                        self.troubles.push(format!("{} {trouble}", offer.label));
                        return Ok(None);
                    }
                }
            }
        };
        let key = PrivateKeyWithHashAlg::new(key.clone(), hash(key.algorithm()));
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

    /// Keyboard-interactive or password. Earlier answers are tried first; if the server turns
    /// them down (a one-time code, say), the operator is asked again.
    async fn converse(
        &mut self,
        pool: &Pool,
        target: &Target,
        handle: &mut Handle<Handler>,
        methods: &MethodSet,
        deadline: Instant,
    ) -> Result<bool, Setback> {
        let keyboard = methods.contains(&MethodKind::KeyboardInteractive);
        if !keyboard && !methods.contains(&MethodKind::Password) {
            return Ok(false);
        }
        let mut typed = timeout_at(deadline, pool.answers.typed.lock()).await.map_err(dropped)?;
        for _ in 0..3 {
            let mut step = match keyboard {
                true => {
                    answered(target, handle.authenticate_keyboard_interactive_start(&target.user, None))
                        .await?
                }
                false => {
                    let prompt = russh::client::Prompt { prompt: "Password: ".into(), echo: false };
                    Dialogue::InfoRequest {
                        name: String::new(),
                        instructions: String::new(),
                        prompts: vec![prompt],
                    }
                }
            };
            while let Dialogue::InfoRequest { prompts, .. } = step {
                let mut answers = Vec::new();
                for russh::client::Prompt { prompt, .. } in prompts {
                    if !typed.contains_key(&prompt) {
                        let Some(answer) =
                            pool.settings.operator.ask(format!("({}) {prompt}", target.alias)).await
                        else {
                            self.troubles.push(format!("it asks {prompt:?}, which needs a terminal"));
                            return Ok(false);
                        };
                        typed.insert(prompt.clone(), answer);
                    }
                    answers.push(typed[&prompt].clone());
                }
                step = match keyboard {
                    true => {
                        answered(target, handle.authenticate_keyboard_interactive_respond(answers)).await?
                    }
                    false => {
                        match answered(target, handle.authenticate_password(&target.user, answers.concat()))
                            .await?
                        {
                            AuthResult::Success => Dialogue::Success,
                            AuthResult::Failure { remaining_methods, partial_success } => {
                                Dialogue::Failure { remaining_methods, partial_success }
                            }
                        }
                    }
                };
            }
            if matches!(step, Dialogue::Success) {
                return Ok(true);
            }
            typed.clear();
        }
        Ok(false)
    }
}

async fn answered<T>(
    target: &Target,
    exchange: impl Future<Output = Result<T, russh::Error>>,
) -> Result<T, Setback> {
    // A second factor may wait for a push message to be approved.
    timeout(target.connect_timeout * 4, exchange).await.map_err(dropped)?.map_err(dropped)
}

struct AgentSigner<'a> {
    queue: &'a Queue,
    socket: &'a Path,
    identity: &'a AgentIdentity,
    deadline: Instant,
    signing: tokio::sync::watch::Sender<bool>,
}

impl russh::Signer for AgentSigner<'_> {
    type Error = Setback;

    async fn auth_sign(
        &mut self,
        _: &AgentIdentity,
        hash: Option<HashAlg>,
        data: Vec<u8>,
    ) -> Result<Vec<u8>, Setback> {
        let request = || async {
            AgentClient::connect_uds(self.socket).await?.sign_request(self.identity, hash, data.clone()).await
        };
        self.signing.send_replace(true);
        let signed = self.queue.sign(self.deadline, false, request).await;
        self.signing.send_replace(false);
        Ok(signed?)
    }
}
