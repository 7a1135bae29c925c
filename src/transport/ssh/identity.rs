//! The keys and certificates that can be offered to a host, in the order ssh would offer them.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use russh::keys::{
    Certificate, PrivateKey, PublicKey,
    agent::{AgentIdentity, client::AgentClient},
    ssh_key::public::KeyData,
};
use tokio::{
    sync::{Mutex, OnceCell},
    time::Instant,
};

use super::{Shared, config::Target};
use crate::transport::Operator;

#[derive(Clone)]
pub enum Secret {
    Agent { socket: PathBuf, identity: Box<AgentIdentity> },
    File(PathBuf),
    Memory(Arc<PrivateKey>),
}

#[derive(Clone)]
pub struct Offer {
    /// Tells offers apart across connections, and names them in errors.
    pub label: String,
    pub secret: Secret,
    pub certificate: Option<Certificate>,
}

impl Offer {
    pub fn uses_agent(&self) -> bool {
        matches!(self.secret, Secret::Agent { .. })
    }
}

/// Why a key file gives no secret.
#[derive(Clone)]
pub enum Locked {
    /// The file is only the handle of a security key.
    OnToken,
    Unusable(String),
}

type Listing = Result<Vec<AgentIdentity>, String>;

#[derive(Default)]
pub struct Keyring {
    /// Each agent's last answer, and when it came.
    agents: Shared<PathBuf, Mutex<Option<(Instant, Listing)>>>,
    /// By the file's text, so that a renewed key is read and an unchanged one is not asked for again.
    files: Shared<String, OnceCell<Result<Arc<PrivateKey>, Locked>>>,
}

impl Keyring {
    /// The offers, and what went wrong while looking for them.
    pub async fn offers(&self, target: &Target) -> (Vec<Offer>, Option<String>) {
        let (mut in_agent, trouble) = match self.agent_identities(target.agent.as_deref()).await {
            Ok(identities) => (identities, None),
            Err(trouble) => (Vec::new(), Some(trouble)),
        };
        let beside = target.identity_files.iter().map(|file| with_suffix(file, "-cert.pub"));
        let certificate_files = target.certificate_files.iter().cloned().chain(beside);
        let certificates: Vec<_> =
            certificate_files.filter_map(|file| Certificate::read_file(&file).ok()).collect();
        let offers_for = |label: String, secret: Secret, key: Option<&KeyData>| {
            let certified =
                certificates.iter().filter(|it| Some(it.public_key()) == key).map(|certificate| Offer {
                    label: format!("{label} (certificate {})", certificate.key_id()),
                    secret: secret.clone(),
                    certificate: Some(certificate.clone()),
                });
            certified
                .chain([Offer { label: label.clone(), secret: secret.clone(), certificate: None }])
                .collect::<Vec<_>>()
        };
        let from_agent = |identity: AgentIdentity| {
            let key = identity.public_key().key_data().clone();
            let label = format!("agent key {}", key.fingerprint(Default::default()));
            let secret = Secret::Agent {
                socket: target.agent.clone().unwrap_or_default(),
                identity: identity.clone().into(),
            };
            match identity {
                AgentIdentity::Certificate { certificate, .. } => {
                    vec![Offer {
                        label: format!("{label} (certificate {})", certificate.key_id()),
                        secret,
                        certificate: Some(certificate),
                    }]
                }
                AgentIdentity::PublicKey { .. } => offers_for(label, secret, Some(&key)),
            }
        };
        let (mut offers, mut files) = (Vec::new(), Vec::new());
        for file in &target.identity_files {
            let key = public_half(file);
            let same = |identity: &mut AgentIdentity| Some(identity.public_key().key_data()) == key.as_ref();
            let held: Vec<_> = in_agent.extract_if(.., same).collect();
            if held.is_empty() && file.exists() {
                files.extend(offers_for(
                    file.display().to_string(),
                    Secret::File(file.clone()),
                    key.as_ref(),
                ));
            }
            offers.extend(held.into_iter().flat_map(from_agent));
        }
        if !target.identities_only {
            offers.extend(in_agent.into_iter().flat_map(from_agent));
        }
        offers.extend(files);
        (offers, trouble)
    }

    /// Asked for each login, since certificates are renewed. Logins that ask at once share an answer.
    async fn agent_identities(&self, socket: Option<&Path>) -> Listing {
        let Some(socket) = socket else { return Ok(Vec::new()) };
        let (wanted, agent) = (Instant::now(), self.agents.get(socket.into(), Mutex::default));
        let mut last = agent.lock().await;
        let earlier = match &*last {
            Some((at, listing)) if *at >= wanted => return listing.clone(),
            last => last.as_ref().and_then(|(_, listing)| listing.clone().ok()),
        };
        let ask = async { AgentClient::connect_uds(socket).await?.request_identities().await };
        let patience = Duration::from_secs(if earlier.is_some() { 1 } else { 10 });
        let listing = match tokio::time::timeout(patience, ask).await {
            Ok(Ok(identities)) if identities.is_empty() => Err("the agent holds no keys".into()),
            Ok(listed) => listed.map_err(|error| format!("the agent at {}: {error}", socket.display())),
            // An agent that is waiting for a touch may answer nobody else.
            Err(_) => earlier.ok_or_else(|| "the agent does not answer".into()),
        };
        last.insert((Instant::now(), listing)).1.clone()
    }

    /// A key file's secret. Its passphrase is asked for once for the whole run.
    pub async fn unlock(
        &self,
        file: &Path,
        operator: Option<&dyn Operator>,
    ) -> Result<Arc<PrivateKey>, Locked> {
        if public_half(file).is_some_and(|key| key.algorithm().as_str().starts_with("sk-")) {
            return Err(Locked::OnToken);
        }
        let text = std::fs::read_to_string(file).map_err(|error| Locked::Unusable(error.to_string()))?;
        let load = async || {
            let mut loaded = russh::keys::decode_secret_key(&text, None);
            if matches!(loaded, Err(russh::keys::Error::KeyIsEncrypted)) {
                for _ in 0..3 {
                    let Some(operator) = operator else { break };
                    let asked = operator.ask(format!("Passphrase for {}: ", file.display())).await;
                    let Some(passphrase) = asked.filter(|answer| !answer.is_empty()) else { break };
                    if let Ok(key) = russh::keys::decode_secret_key(&text, Some(&passphrase)) {
                        loaded = Ok(key);
                        break;
                    }
                }
            }
            match loaded {
                Ok(key) => Ok(Arc::new(key)),
                Err(russh::keys::Error::KeyIsEncrypted) => {
                    Err(Locked::Unusable("needs its passphrase: use a terminal or an agent".into()))
                }
                Err(error) => Err(Locked::Unusable(error.to_string())),
            }
        };
        self.files.get(text.clone(), OnceCell::new).get_or_init(load).await.clone()
    }
}

fn with_suffix(file: &Path, suffix: &str) -> PathBuf {
    let mut name = file.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// An IdentityFile may be a private key, or the public half of one in the agent.
fn public_half(file: &Path) -> Option<KeyData> {
    let public = [with_suffix(file, ".pub"), file.into()]
        .iter()
        .find_map(|name| russh::keys::load_public_key(name).ok());
    let embedded = || Some(PrivateKey::from_openssh(std::fs::read(file).ok()?).ok()?.public_key().clone());
    public.or_else(embedded).as_ref().map(PublicKey::key_data).cloned()
}
