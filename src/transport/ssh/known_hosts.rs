//! Judges a host key as OpenSSH does. russh's own check accepts revoked keys and knows nothing
//! of wildcards, authorities or a host with two keys of one type.

use std::{io::Write, path::PathBuf, sync::OnceLock};

use base64::{Engine, engine::general_purpose::STANDARD};
use hmac::{KeyInit, Mac};
use russh::keys::{
    Algorithm, Certificate, HashAlg, PublicKey, PublicKeyOrCertificate,
    ssh_key::{certificate::CertType, public::KeyData},
};

use super::{
    Shared,
    config::{Strictness, Target},
};
use crate::model::text;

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

/// Each file's text, read once.
#[derive(Default)]
pub struct Files(Shared<PathBuf, OnceLock<String>>);

impl Files {
    pub fn about(&self, target: &Target) -> KnownHosts {
        let lookup = |name: &str| {
            let mut known = KnownHosts::default();
            for path in &target.known_hosts {
                let read = || String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into();
                known.0.extend(
                    KnownHosts::parse(self.0.get(path.clone(), OnceLock::new).get_or_init(read), name).0,
                );
            }
            known
        };
        let mut known = lookup(&target.key_name);
        // With no line for `[host]:port`, ssh accepts a matching one for the bare name.
        if known.0.iter().all(|(marker, _)| *marker == Marker::Revoked) && target.key_name.starts_with('[') {
            known.0.extend(lookup(&target.hostname.to_lowercase()).0);
        }
        known
    }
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

    pub(super) fn has_authority(&self) -> bool {
        self.marked(Marker::Authority).next().is_some()
    }

    /// Whether a key of this type is on file. Such types are asked for first.
    pub(super) fn has_type(&self, algorithm: &Algorithm) -> bool {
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

    /// Whether the host may be told secrets (it may not if its key has changed and the user's
    /// config lets that pass), or what is wrong with its key.
    pub(super) fn admit(&self, target: &Target, presented: &PublicKeyOrCertificate) -> Result<bool, String> {
        let (key, certificate) = match presented {
            PublicKeyOrCertificate::PublicKey { key, .. } => (key.key_data(), None),
            PublicKeyOrCertificate::Certificate(certificate) => (certificate.public_key(), Some(certificate)),
        };
        let host = if target.key_name.starts_with('[') { &target.hostname } else { &target.key_name };
        let now = jiff::Timestamp::now().as_second().unsigned_abs();
        let (name, alias) = (&target.key_name, &target.alias);
        match (self.judge(key, certificate, host, now), target.strictness) {
            (Verdict::Known, _) => Ok(true),
            (Verdict::Revoked, _) => Err("is revoked in known_hosts".into()),
            (Verdict::Changed, Strictness::Off) => Ok(false),
            (Verdict::Changed, _) => Err(format!(
                "has changed to {}; if that is expected, run `ssh-keygen -R '{name}'` and then `ssh {alias}`",
                key.fingerprint(HashAlg::Sha256)
            )),
            (Verdict::Unknown, Strictness::Strict) => Err(format!(
                "is unknown; check it once with `ssh {alias}`, or set StrictHostKeyChecking accept-new"
            )),
            (Verdict::Unknown, _) => {
                // ssh, too, goes on when the file cannot be written.
                let _ = remember(target, key);
                Ok(true)
            }
        }
    }
}

fn remember(target: &Target, key: &KeyData) -> std::io::Result<()> {
    let Some(path) = target.known_hosts.first() else { return Ok(()) };
    let key = PublicKey::from(key.clone()).to_openssh().map_err(std::io::Error::other)?;
    let unfinished = std::fs::read(path).is_ok_and(|old| old.last().is_some_and(|byte| *byte != b'\n'));
    let line = format!("{}{} {}\n", if unfinished { "\n" } else { "" }, target.key_name, key.trim());
    std::fs::File::options().create(true).append(true).open(path)?.write_all(line.as_bytes())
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
