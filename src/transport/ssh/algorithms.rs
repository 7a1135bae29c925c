//! The algorithms that the ssh config allows for a host, as far as russh has them.

use russh::{
    Preferred, kex,
    keys::{Algorithm, Certificate, HashAlg, ssh_key::public::KeyData},
};

use super::known_hosts::OnFile;

/// Each list is in ssh's names and order.
#[derive(Debug, Clone)]
pub struct Algorithms {
    pub kex: Vec<String>,
    pub ciphers: Vec<String>,
    pub macs: Vec<String>,
    pub host_keys: Vec<String>,
    pub user_keys: Vec<String>,
    pub authority_signatures: Vec<String>,
    pub least_rsa_bits: u32,
}

fn lists(names: &[String], algorithm: &Algorithm, certified: bool) -> bool {
    names.contains(&if certified { algorithm.to_certificate_type() } else { algorithm.to_string() })
}

fn known_to_russh<T: for<'a> TryFrom<&'a str>>(names: &[String]) -> Vec<T> {
    names.iter().filter_map(|name| name.as_str().try_into().ok()).collect()
}

impl Algorithms {
    /// `None` if russh has nothing of some list.
    pub fn preferred(&self, on_file: &OnFile) -> Option<Preferred> {
        let key_types = |certified: bool| {
            let mut types = Preferred::DEFAULT.key.to_vec();
            types.retain(|algorithm| lists(&self.host_keys, algorithm, certified));
            types.sort_by_key(|algorithm| !on_file.has_type(algorithm));
            types
        };
        let (key, certified) =
            (key_types(false), if on_file.has_authority() { key_types(true) } else { Vec::new() });
        let (mut kex, cipher, mac) =
            (known_to_russh(&self.kex), known_to_russh(&self.ciphers), known_to_russh(&self.macs));
        if [kex.len(), cipher.len(), mac.len(), key.len() + certified.len()].contains(&0) {
            return None;
        }
        kex.extend([kex::EXTENSION_SUPPORT_AS_CLIENT, kex::EXTENSION_OPENSSH_STRICT_KEX_AS_CLIENT]);
        Some(Preferred {
            kex: kex.into(),
            key: key.into(),
            host_key_certificates: certified.into(),
            cipher: cipher.into(),
            mac: mac.into(),
            ..Preferred::DEFAULT
        })
    }

    pub fn is_long_enough(&self, key: &KeyData) -> bool {
        key.rsa().is_none_or(|rsa| rsa.key_size() >= self.least_rsa_bits)
    }

    pub fn allows_signature_on(&self, certificate: &Certificate) -> bool {
        lists(&self.authority_signatures, &certificate.signature().algorithm(), false)
    }

    /// The hashes with which a key of the user's may sign, best first. There is none if the key
    /// may not be used; `None` stands for a key that has no choice, and with RSA for SHA-1.
    pub fn hashes_for(&self, key: &KeyData, certified: bool) -> Vec<Option<HashAlg>> {
        let choices = match key.algorithm() {
            Algorithm::Rsa { .. } => [Some(HashAlg::Sha512), Some(HashAlg::Sha256), None]
                .map(|hash| (Algorithm::Rsa { hash }, hash))
                .into(),
            other => vec![(other, None)],
        };
        let allowed =
            |algorithm: &Algorithm| self.is_long_enough(key) && lists(&self.user_keys, algorithm, certified);
        choices.into_iter().filter(|(algorithm, _)| allowed(algorithm)).map(|(_, hash)| hash).collect()
    }
}
