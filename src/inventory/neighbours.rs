//! The inventory's sections for the services around a change.

use std::{collections::BTreeMap, fmt, path::PathBuf, str::FromStr};

use reqwest::{
    Url,
    header::{HeaderMap, HeaderName, HeaderValue},
};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error};

use super::placeholders;
use crate::model::{Argv, Invalid, Period};

/// A URL that may hold a secret, so it has no `Display`, and no error repeats it.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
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

#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(try_from = "BTreeMap<String, String>")]
#[schemars(with = "BTreeMap<String, String>")]
pub struct Headers(pub HeaderMap);

impl TryFrom<BTreeMap<String, String>> for Headers {
    type Error = Invalid;
    fn try_from(written: BTreeMap<String, String>) -> Result<Self, Invalid> {
        let header = |(name, value): (String, String)| {
            let name: HeaderName = name
                .trim()
                .parse()
                .map_err(|_| Invalid("a header's name has only letters, digits and -".into()))?;
            let value = HeaderValue::from_str(value.trim());
            let mut value =
                value.map_err(|_| Invalid(format!("the header {name} has a control character")))?;
            value.set_sensitive(true);
            Ok((name, value))
        };
        written.into_iter().map(header).collect::<Result<_, _>>().map(Self)
    }
}

/// What a service needs beside its URL.
#[derive(Clone, Default)]
pub struct Access {
    pub headers: Headers,
    pub proxy: Option<SecretUrl>,
    pub ca: Option<PathBuf>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Prometheus {
    /// Its URL. That may have a path, a query and `user:password@`.
    pub url: SecretUrl,
    /// Headers for every request, such as `{ X-Scope-OrgID = "edge" }`.
    #[serde(default)]
    pub headers: Headers,
    /// The URL of an HTTP proxy. Default: what `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` say.
    pub proxy: Option<SecretUrl>,
    /// A PEM file of the authorities to trust. Default: the system's.
    pub ca: Option<PathBuf>,
}

impl Prometheus {
    pub fn access(&self) -> Access {
        Access { headers: self.headers.clone(), proxy: self.proxy.clone(), ca: self.ca.clone() }
    }
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Notify {
    /// A command that gets each message as one line of JSON, as a list of words.
    pub command: Option<Argv>,
    /// A URL to which each message is posted.
    pub webhook: Option<SecretUrl>,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Alertmanager {
    /// Its URL, or a list with the URL of each member of its cluster.
    #[serde(deserialize_with = "members")]
    #[schemars(with = "Vec<String>", extend("type" = ["string", "array"]))]
    pub url: Vec<SecretUrl>,
    /// Headers for every request, such as `{ X-Scope-OrgID = "edge" }`.
    #[serde(default)]
    pub headers: Headers,
    /// The URL of an HTTP proxy. Default: what `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` say.
    pub proxy: Option<SecretUrl>,
    /// A PEM file of the authorities to trust. Default: the system's.
    pub ca: Option<PathBuf>,
    /// The label that names the node in an alert.
    #[serde(default = "instance", deserialize_with = "label")]
    pub node_label: String,
    /// A regular expression for the label's whole value, with `{name}` or `{host}` in it. Default: the node's name or host, with any port.
    #[serde(default, deserialize_with = "pattern")]
    pub node_pattern: Option<String>,
    /// How long a silence lasts if nobody renews it.
    #[serde(default = "five_minutes", deserialize_with = "lease")]
    pub lease: Period,
}

impl Alertmanager {
    pub fn access(&self) -> Access {
        Access { headers: self.headers.clone(), proxy: self.proxy.clone(), ca: self.ca.clone() }
    }
}

fn members<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<SecretUrl>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a URL, or a list of URLs")]
    enum Written {
        One(String),
        Several(Vec<String>),
    }
    let urls = match Written::deserialize(input)? {
        Written::One(url) if url.contains(",http") || url.contains(" http") => {
            return Err(D::Error::custom("write several URLs as a list: [\"URL\", \"URL\"]"));
        }
        Written::One(url) => vec![url],
        Written::Several(none) if none.is_empty() => return Err(D::Error::custom("the list has no URL")),
        Written::Several(urls) => urls,
    };
    urls.iter().map(|url| url.parse().map_err(D::Error::custom)).collect()
}

fn instance() -> String {
    "instance".into()
}

fn five_minutes() -> Period {
    Period::secs(300)
}

fn label<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    let label = String::deserialize(input)?.trim().to_owned();
    let valid = label.starts_with(|c: char| !c.is_ascii_digit())
        && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    valid.then_some(label).ok_or_else(|| D::Error::custom("a label's name has only letters, digits and _"))
}

fn pattern<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let pattern = String::deserialize(input)?.trim().to_owned();
    placeholders::check(&pattern).map_err(D::Error::custom)?;
    let of_one = format!("^(?:{})$", placeholders::fill(&pattern, "one", "one"));
    let of_one = regex::Regex::new(&of_one).map_err(D::Error::custom)?;
    if placeholders::fill(&pattern, "", "") == pattern || ["", "another"].iter().any(|it| of_one.is_match(it))
    {
        return Err(D::Error::custom(
            "this would silence other nodes too; it has to match only {name} or {host}",
        ));
    }
    Ok(Some(pattern))
}

fn lease<'de, D: Deserializer<'de>>(input: D) -> Result<Period, D::Error> {
    let lease = Some(Period::deserialize(input)?).filter(|lease| *lease >= Period::secs(3));
    lease.ok_or_else(|| D::Error::custom("a lease is 3s or longer"))
}

/// An error's excerpt and cause, without what may be a secret URL. `above` are the lines before it.
pub(super) fn without_secrets<'a>(
    above: impl Iterator<Item = &'a str>,
    excerpt: String,
    cause: String,
) -> (String, String) {
    let telling = |line: &str| {
        ["notify", "webhook", "alertmanager", "prometheus", "headers", "passw", "secret", "token"]
            .iter()
            .any(|word| line.to_lowercase().contains(word))
    };
    let section = above.filter(|line| line.trim_start().starts_with('[')).last();
    // The excerpt may be cut short of the `@` after a password.
    if !telling(&excerpt) && !excerpt.contains("://") && !section.is_some_and(telling) {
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
    fn settings_that_would_silence_too_much_or_nothing_are_refused() {
        for (wrong, expected) in [
            ("node_pattern = 'lb-.*'", "would silence other nodes"),
            ("node_pattern = '{name}|.+'", "would silence other nodes"),
            ("node_pattern = '{nmae}'", "did you mean `{name}`?"),
            ("node_pattern = '({name}'", "unclosed group"),
            ("node_label = 'my label'", "only letters, digits and _"),
            ("lease = '0'", "3s or longer"),
        ] {
            let text = format!("name = 't'\n[alertmanager]\nurl = 'http://am.test'\n{wrong}\n");
            let error = Inventory::parse("t.toml".as_ref(), &text).unwrap_err().to_string();
            assert!(error.contains(expected) && error.contains(":4:"), "{error}");
        }
    }

    #[test]
    fn no_mistake_around_a_webhook_prints_its_url() {
        for (wrong, expected) in [
            ("[notify]\nwebhok = 'https://chat.test/SECRET'", "did you mean `webhook`?"),
            ("[notify]\nwebhook = 'chat.test/SECRET'", "not an http://"),
            ("[notify]\nwebhook = \"https://chat.test/SECRET", ":3:"),
            ("[notify]\nwebhook = https://chat.test/SECRET", ":3:"),
            ("[notify]\nhttps://chat.test/SECRET", ":3:"),
            ("[notify]\ncommand = 'curl https://chat.test/SECRET'", "a list of words"),
            ("[prometheus]\nurl = 'user:SECRET@prom.test'", "not an http://"),
            ("[prometheus.headers]\nAuthorization = SECRET", ":3:"),
            ("[alertmanager]\nurl = 'http://a:SECRET@am.test,http://b.test'", "as a list"),
            ("[store]\netcd = 'http://user:SECRET/x@etcd.test'", "expected a sequence"),
            ("[store]\npassword = 'SECRET'", "unknown key `password`"),
            ("notify = 'https://chat.test/SECRET'", "invalid type: string, expected"),
            ("webhook = 'https://chat.test/SECRET'", "unknown key `webhook`"),
        ] {
            let error = Inventory::parse("t.toml".as_ref(), &format!("name = 't'\n{wrong}\n")).unwrap_err();
            let error = error.to_string();
            assert!(error.contains(expected) && !error.contains("SECRET"), "{error}");
        }
    }
}
