//! The session certificate: one signature from the agent certifies a key that exists only in
//! this process's memory, and that key then logs in everywhere.

use std::{
    collections::BTreeSet,
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use russh::keys::{
    Algorithm, HashAlg, PrivateKey, PublicKey,
    agent::client::AgentClient,
    key::safe_rng,
    signature,
    ssh_key::{self, Signature, SigningKey, certificate::Builder, public::KeyData},
};
use tokio::time::Instant;

use super::{
    Pool,
    identity::{Offer, Secret},
    signer::Unsigned,
};

pub const LABEL: &str = "the session certificate";
/// Hosts' clocks may be behind ours.
const BACKDATE: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Issuer {
    users: Mutex<BTreeSet<String>>,
    current: tokio::sync::Mutex<Option<Issued>>,
}

struct Issued {
    offer: Offer,
    authority: KeyData,
    users: BTreeSet<String>,
    renew_at: SystemTime,
}

impl Issuer {
    /// A node is resolved before its bastion logs in, so one certificate can name both users.
    pub fn expect_user(&self, user: &str) {
        self.users.lock().unwrap_or_else(PoisonError::into_inner).insert(user.into());
    }

    /// The certificate for `user`, signed by `authority` in the agent if there is no valid one.
    pub async fn offer(
        &self,
        pool: &Pool,
        user: &str,
        socket: &Path,
        authority: &PublicKey,
        lifetime: Duration,
    ) -> Result<Offer, Unsigned> {
        let mut current = self.current.lock().await;
        let now = SystemTime::now();
        if let Some(issued) = current.as_ref()
            && issued.authority == *authority.key_data()
            && issued.users.contains(user)
            && now < issued.renew_at
        {
            return Ok(issued.offer.clone());
        }
        let users = self.users.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let key_id = format!("hafleet {}", pool.settings.local_user);
        let issue = || {
            let signer = AgentAuthority {
                socket: socket.into(),
                key: authority.clone(),
                runtime: tokio::runtime::Handle::current(),
            };
            let (users, key_id) = (users.clone(), key_id.clone());
            async move {
                let issued =
                    tokio::task::spawn_blocking(move || certify(&signer, &users, &key_id, lifetime)).await;
                Ok(issued.map_err(std::io::Error::other)??)
            }
        };
        let offer = pool.queue.sign(Instant::now() + Duration::from_secs(600), true, issue).await?;
        *current = Some(Issued {
            offer: offer.clone(),
            authority: authority.key_data().clone(),
            users,
            renew_at: now + lifetime.mul_f64(0.8),
        });
        Ok(offer)
    }
}

fn certify(
    authority: &AgentAuthority,
    users: &BTreeSet<String>,
    key_id: &str,
    lifetime: Duration,
) -> Result<Offer, ssh_key::Error> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let key = PrivateKey::random(&mut safe_rng(), Algorithm::Ed25519)?;
    let (from, until) = (now.saturating_sub(BACKDATE).as_secs(), (now + lifetime).as_secs() + 1);
    let mut builder = Builder::new_with_random_nonce(&mut safe_rng(), key.public_key(), from, until)?;
    builder.key_id(key_id)?.extension("permit-port-forwarding", "")?;
    for user in users {
        builder.valid_principal(user)?;
    }
    let certificate = Some(builder.sign(authority)?);
    Ok(Offer { label: LABEL.into(), secret: Secret::Memory(Arc::new(key)), certificate })
}

/// The certificate builder signs synchronously, so this runs on a blocking thread.
struct AgentAuthority {
    socket: std::path::PathBuf,
    key: PublicKey,
    runtime: tokio::runtime::Handle,
}

impl signature::Signer<Signature> for AgentAuthority {
    fn try_sign(&self, data: &[u8]) -> Result<Signature, signature::Error> {
        let hash = self.key.algorithm().is_rsa().then_some(HashAlg::Sha512);
        let sign = async {
            AgentClient::connect_uds(&self.socket).await?.sign_request_signature(&self.key, hash, data).await
        };
        self.runtime.block_on(sign).map_err(|_| signature::Error::new())
    }
}

impl SigningKey for AgentAuthority {
    fn public_key(&self) -> KeyData {
        self.key.key_data().clone()
    }
}
