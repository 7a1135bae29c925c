//! The inventory's sections for those who hear of a change.

use std::{fmt, str::FromStr};

use reqwest::Url;
use serde::Deserialize;

use crate::model::{Argv, Invalid};

/// A URL that may hold a secret, so it has no `Display`, and no error repeats it.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct SecretUrl(Url);

impl SecretUrl {
    pub fn reveal(&self) -> &Url {
        &self.0
    }
}

impl FromStr for SecretUrl {
    type Err = Invalid;
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        url.map(Self).ok_or_else(|| Invalid("this is not an http:// or https:// URL".into()))
    }
}

impl TryFrom<String> for SecretUrl {
    type Error = Invalid;
    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

impl fmt::Debug for SecretUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(a URL)")
    }
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Notify {
    pub command: Option<Argv>,
    pub webhook: Option<SecretUrl>,
}

/// An error's excerpt and cause, without what may be a webhook's URL. `above` are the lines before it.
pub(super) fn without_secrets<'a>(
    above: impl Iterator<Item = &'a str>,
    excerpt: String,
    cause: String,
) -> (String, String) {
    let telling = |line: &str| ["notify", "webhook"].iter().any(|word| line.to_lowercase().contains(word));
    let section = above.filter(|line| line.trim_start().starts_with('[')).last();
    if !telling(&excerpt) && !section.is_some_and(telling) {
        return (excerpt, cause);
    }
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "[]_ \t".contains(c);
    let (key, rest) = excerpt.split_at(excerpt.find(|c| !is_plain(c)).unwrap_or(excerpt.len()));
    let cause = match (cause.split_once("string \""), cause.rsplit_once('"')) {
        (Some((before, _)), Some((_, after))) => format!("{before}string{after}"),
        _ => cause,
    };
    (format!("{key}{}", if rest.is_empty() { "" } else { "(not shown)" }), cause)
}

#[cfg(test)]
mod tests {
    use crate::inventory::Inventory;

    #[test]
    fn no_mistake_around_a_webhook_prints_its_url() {
        for (wrong, expected) in [
            ("[notify]\nwebhok = 'https://chat.test/SECRET'", "did you mean `webhook`?"),
            ("[notify]\nwebhook = 'chat.test/SECRET'", "not an http://"),
            ("[notify]\nwebhook = \"https://chat.test/SECRET", ":3:"),
            ("[notify]\nwebhook = https://chat.test/SECRET", ":3:"),
            ("[notify]\nhttps://chat.test/SECRET", ":3:"),
            ("[notify]\ncommand = 'curl https://chat.test/SECRET'", "a list of words"),
            ("notify = 'https://chat.test/SECRET'", "invalid type: string, expected"),
            ("webhook = 'https://chat.test/SECRET'", "unknown key `webhook`"),
        ] {
            let error = Inventory::parse("t.toml".as_ref(), &format!("name = 't'\n{wrong}\n")).unwrap_err();
            let error = error.to_string();
            assert!(error.contains(expected) && !error.contains("SECRET"), "{error}");
        }
    }
}
