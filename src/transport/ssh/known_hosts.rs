//! Judges a host key as OpenSSH does. russh's own check accepts revoked keys and knows nothing
//! of wildcards, authorities or a host with two keys of one type.

use std::{
    fs,
    io::{self, Write},
    net::IpAddr,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use hmac::{KeyInit, Mac};
use russh::keys::{
    Algorithm, Certificate, HashAlg, PublicKey, PublicKeyOrCertificate,
    key::safe_rng,
    ssh_key::{certificate::CertType, public::KeyData, rand_core::Rng},
};

use super::config::{Strictness, Target, key_name};
use crate::{model::text, transport::quote};

/// Held from the last look at the files until a new key is in them, so that two logins to one
/// name cannot each record a key of their own.
static RECORDING: Mutex<()> = Mutex::new(());

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Marker {
    Plain,
    Authority,
    Revoked,
}

/// The lines of known_hosts that are about one host.
#[derive(Debug, Default)]
pub struct KnownHosts(Vec<(Marker, KeyData)>);

#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Known,
    Unknown,
    Changed,
    Revoked,
}

impl KnownHosts {
    /// Lines that cannot be read are skipped, as ssh skips them.
    pub fn parse(file: &str, name: &str) -> Self {
        let entry = |line: &str| {
            let mut words = line.split_whitespace();
            let (marker, hosts) = match words.next()? {
                "@cert-authority" => (Marker::Authority, words.next()?),
                "@revoked" => (Marker::Revoked, words.next()?),
                other if other.starts_with(['#', '@']) => return None,
                hosts => (Marker::Plain, hosts),
            };
            let key = words.nth(1).filter(|_| names(hosts, name))?;
            Some((marker, PublicKey::from_bytes(&STANDARD.decode(key).ok()?).ok()?.key_data().clone()))
        };
        Self(text::without_bom(file).lines().filter_map(entry).collect())
    }

    fn marked(&self, wanted: Marker) -> impl Iterator<Item = &KeyData> {
        self.0.iter().filter(move |(marker, _)| *marker == wanted).map(|(_, key)| key)
    }

    fn has_authority(&self) -> bool {
        self.marked(Marker::Authority).next().is_some()
    }

    fn has_type(&self, algorithm: &Algorithm) -> bool {
        self.marked(Marker::Plain)
            .any(|key| key.algorithm() == *algorithm || (key.is_rsa() && algorithm.clone().is_rsa()))
    }

    fn vouches_for(&self, certificate: &Certificate, host: &str, now: u64) -> bool {
        let authorities: Vec<_> =
            self.marked(Marker::Authority).map(|key| key.fingerprint(HashAlg::Sha256)).collect();
        let principals = certificate.valid_principals();
        certificate.validate_at(now, &authorities).is_ok()
            && certificate.cert_type() == CertType::Host
            && certificate.critical_options().is_empty()
            && (principals.is_empty() || principals.iter().any(|principal| wildcard(principal, host)))
    }

    fn judge(&self, key: &KeyData, certificate: Option<&Certificate>, host: &str, now: u64) -> Verdict {
        let signer = certificate.map(Certificate::signature_key);
        if self.marked(Marker::Revoked).any(|revoked| revoked == key || Some(revoked) == signer) {
            Verdict::Revoked
        } else if certificate.is_some_and(|it| self.vouches_for(it, host, now))
            || self.marked(Marker::Plain).any(|known| known == key)
        {
            Verdict::Known
        } else if self.marked(Marker::Plain).next().is_some() {
            Verdict::Changed
        } else {
            Verdict::Unknown
        }
    }
}

/// What the files say about a host. They are read for each login: a copy would miss both a key
/// that was just recorded and one that the operator has corrected.
#[derive(Default)]
pub struct OnFile {
    lines: KnownHosts,
    /// The files that hold a plain key for the host.
    holders: Vec<PathBuf>,
    /// The lines for the name without its port. They can vouch for a key, but never contradict it.
    portless: KnownHosts,
}

impl OnFile {
    pub fn read(target: &Target) -> Self {
        Self::about(target, &target.key_name, &target.hostname.to_lowercase())
    }

    /// CheckHostIP: whether the files have another key for the address, or revoke this one there.
    pub fn disputes(target: &Target, address: IpAddr, key: &KeyData) -> bool {
        let address = address.to_string();
        let on_file = Self::about(target, &key_name(&address, target.port), &address);
        matches!(on_file.judge(target, key, None), Verdict::Changed | Verdict::Revoked)
    }

    fn about(target: &Target, name: &str, portless: &str) -> Self {
        let mut found = Self::default();
        for path in target.user_known_hosts.iter().chain(&target.global_known_hosts) {
            let bytes = fs::read(path).unwrap_or_default();
            let file = String::from_utf8_lossy(&bytes);
            let lines = KnownHosts::parse(&file, name);
            found.holders.extend(lines.marked(Marker::Plain).next().map(|_| path.clone()));
            found.lines.0.extend(lines.0);
            if name.starts_with('[') && found.holders.is_empty() {
                found.portless.0.extend(KnownHosts::parse(&file, portless).0);
            }
        }
        found
    }

    pub fn has_authority(&self) -> bool {
        self.lines.has_authority() || self.portless.has_authority()
    }

    /// Whether a key of this type is on file. Such types are asked for first.
    pub fn has_type(&self, algorithm: &Algorithm) -> bool {
        if self.holders.is_empty() { &self.portless } else { &self.lines }.has_type(algorithm)
    }

    fn judge(&self, target: &Target, key: &KeyData, certificate: Option<&Certificate>) -> Verdict {
        let host = if target.key_name.starts_with('[') { &target.hostname } else { &target.key_name };
        let now = jiff::Timestamp::now().as_second().unsigned_abs();
        let judge = |lines: &KnownHosts| match lines.judge(key, certificate, host, now) {
            Verdict::Known if certificate.is_some_and(|it| !target.algorithms.allows_signature_on(it)) => {
                lines.judge(key, None, host, now)
            }
            verdict => verdict,
        };
        match [&self.lines, &self.portless].map(judge) {
            [Verdict::Unknown, portless @ (Verdict::Known | Verdict::Revoked)] => portless,
            [verdict, _] => verdict,
        }
    }

    /// Whether a key that was admitted earlier is still good. Nothing is recorded.
    pub fn accepts(&self, target: &Target, presented: &HostKey) -> bool {
        let (key, certificate) = (&presented.key, presented.certificate.as_ref());
        match self.judge(target, key, certificate) {
            Verdict::Known => true,
            Verdict::Unknown | Verdict::Changed => target.strictness == Strictness::Off,
            Verdict::Revoked => false,
        }
    }

    /// Whether the host may be told secrets (it may not if its key has changed and the user's
    /// config lets that pass), or what is wrong with its key.
    pub fn admit(&mut self, target: &Target, presented: &HostKey) -> Result<bool, String> {
        let (key, certificate) = (&presented.key, presented.certificate.as_ref());
        if !target.algorithms.is_long_enough(key) {
            return Err("is shorter than RequiredRSASize".into());
        }
        if self.judge(target, key, certificate) == Verdict::Known {
            return Ok(true);
        }
        let _recording = RECORDING.lock().unwrap_or_else(PoisonError::into_inner);
        *self = Self::read(target);
        let (name, ssh) = (&target.key_name, &target.by_hand);
        match (self.judge(target, key, certificate), target.strictness) {
            (Verdict::Known, _) => Ok(true),
            (Verdict::Revoked, _) => Err("is revoked in known_hosts".into()),
            (Verdict::Changed, Strictness::Off) => Ok(false),
            (Verdict::Changed, _) => {
                let forget = |file: &PathBuf| {
                    format!("`ssh-keygen -f {} -R '{name}'`", quote(&file.to_string_lossy()))
                };
                Err(format!(
                    "has changed to {}; if that is expected, run {} and then `{ssh}`",
                    key.fingerprint(HashAlg::Sha256),
                    text::join(self.holders.iter().map(forget), ", ")
                ))
            }
            (Verdict::Unknown, Strictness::Strict) => Err(format!(
                "is unknown; check it once with `{ssh}`, or set StrictHostKeyChecking accept-new"
            )),
            (Verdict::Unknown, _) => {
                let file =
                    target.user_known_hosts.first().ok_or("is unknown, and UserKnownHostsFile is none")?;
                // ssh, too, goes on when the file cannot be written.
                let _ = remember(file, target, key);
                Ok(true)
            }
        }
    }
}

/// What a host has shown to prove who it is.
#[derive(Clone)]
pub struct HostKey {
    key: KeyData,
    certificate: Option<Certificate>,
}

impl From<&PublicKeyOrCertificate> for HostKey {
    fn from(presented: &PublicKeyOrCertificate) -> Self {
        match presented {
            PublicKeyOrCertificate::PublicKey { key, .. } => {
                Self { key: key.key_data().clone(), certificate: None }
            }
            PublicKeyOrCertificate::Certificate(it) => {
                Self { key: it.public_key().clone(), certificate: Some(Certificate::clone(it)) }
            }
        }
    }
}

fn remember(path: &Path, target: &Target, key: &KeyData) -> io::Result<()> {
    // A service account may have no such folder yet, and a key that is not kept is new every time.
    if let Some(folder) = path.parent().filter(|folder| folder.ends_with(".ssh") && !folder.exists()) {
        fs::DirBuilder::new().mode(0o700).create(folder)?;
    }
    let mut name = target.key_name.clone();
    if target.hash_known_hosts {
        let mut salt = [0; 20];
        safe_rng().fill_bytes(&mut salt);
        let mac = hmac::Hmac::<sha1::Sha1>::new_from_slice(&salt).map_err(io::Error::other)?;
        let hash = mac.chain_update(&name).finalize().into_bytes();
        name = format!("|1|{}|{}", STANDARD.encode(salt), STANDARD.encode(hash));
    }
    let key = PublicKey::from(key.clone()).to_openssh().map_err(io::Error::other)?;
    let unfinished = fs::read(path).is_ok_and(|old| old.last().is_some_and(|byte| *byte != b'\n'));
    let line = format!("{}{name} {}\n", if unfinished { "\n" } else { "" }, key.trim());
    fs::File::options().create(true).append(true).open(path)?.write_all(line.as_bytes())
}

fn names(hosts: &str, name: &str) -> bool {
    if let Some((salt, hash)) = hosts.strip_prefix("|1|").and_then(|rest| rest.split_once('|')) {
        let check = || {
            let mac = hmac::Hmac::<sha1::Sha1>::new_from_slice(&STANDARD.decode(salt).ok()?).ok()?;
            mac.chain_update(name).verify_slice(&STANDARD.decode(hash).ok()?).ok()
        };
        return check().is_some();
    }
    let excluded = hosts
        .split(',')
        .filter_map(|pattern| pattern.strip_prefix('!'))
        .any(|pattern| wildcard(pattern, name));
    !excluded && hosts.split(',').any(|pattern| wildcard(pattern, name))
}

/// ssh's patterns know only `*` and `?`; brackets are literal.
fn wildcard(pattern: &str, name: &str) -> bool {
    wildmatch::WildMatch::new_case_insensitive(pattern).matches(name)
}

#[cfg(test)]
mod tests {
    use russh::keys::PrivateKey;

    use super::*;

    #[test]
    fn patterns_negations_and_markers_decide_the_verdict() {
        let key = |seed| {
            PrivateKey::from(russh::keys::ssh_key::private::Ed25519Keypair::from_seed(&[seed; 32]))
                .public_key()
                .clone()
        };
        let (ours, other) = (key(1).to_openssh().unwrap(), key(2).to_openssh().unwrap());
        for (file, verdict) in [
            (format!("\u{feff}LB-?.test\t{ours} comment\r\n"), Verdict::Known),
            (format!("*.test,!lb-1.* {ours}"), Verdict::Unknown),
            (format!("[lb-1.test]:2222 {ours}\n# lb-1.test {ours}\nbroken"), Verdict::Unknown),
            (format!("lb-1.test {other}"), Verdict::Changed),
            (format!("lb-1.test {other}\nlb-1.test {ours}"), Verdict::Known),
            (format!("lb-1.test {ours}\n@revoked * {ours}"), Verdict::Revoked),
            (format!("@cert-authority * {ours}"), Verdict::Unknown),
        ] {
            assert_eq!(
                KnownHosts::parse(&file, "lb-1.test").judge(key(1).key_data(), None, "lb-1.test", 0),
                verdict,
                "{file}"
            );
        }
    }
}
