//! What the user's ssh config says about a host, from the output of `ssh -G`.

use std::{path::PathBuf, sync::LazyLock, time::Duration};

use regex::Regex;
use russh::MethodKind;

use super::{algorithms::Algorithms, resolve::Dump, stamps::Stamps};
use crate::{
    model::{Node, text},
    transport::{Settings, TransportError, quote},
};

/// The arguments that name a node to `ssh`.
pub fn destination(node: &Node) -> Vec<String> {
    let port = node.port.map(|port| format!("-p{port}"));
    let user = node.user.as_ref().map(|user| format!("-l{user}"));
    port.into_iter().chain(user).chain(["--".into(), node.host.to_string()]).collect()
}

/// StrictHostKeyChecking. `ask` counts as `yes`: nobody checks 77 fingerprints at a prompt.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Strictness {
    Strict,
    AcceptNew,
    Off,
}

/// AddressFamily.
#[derive(Debug, Clone, Copy)]
pub enum Family {
    Any,
    V4,
    V6,
}

impl Family {
    pub fn has(self, address: &std::net::SocketAddr) -> bool {
        match self {
            Self::Any => true,
            Self::V4 => address.is_ipv4(),
            Self::V6 => address.is_ipv6(),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Target {
    pub alias: String,
    /// The command with which the operator reaches the same host.
    pub by_hand: String,
    pub hostname: String,
    pub port: u16,
    pub user: String,
    proxy_jump: Option<String>,
    pub proxy_command: Option<String>,
    pub agent: Option<PathBuf>,
    pub identities_only: bool,
    pub identity_files: Vec<PathBuf>,
    pub certificate_files: Vec<PathBuf>,
    pub user_known_hosts: Vec<PathBuf>,
    pub global_known_hosts: Vec<PathBuf>,
    pub hash_known_hosts: bool,
    /// The name to look for in known_hosts.
    pub key_name: String,
    pub strictness: Strictness,
    pub checks_address: bool,
    pub algorithms: Algorithms,
    /// The ways to log in that the config allows, in its order.
    pub methods: Vec<MethodKind>,
    /// A setting with which ssh may accept a host key that is in no file.
    pub other_trust: Option<&'static str>,
    /// A setting with which ssh has keys that we cannot use.
    pub other_keys: Option<&'static str>,
    pub family: Family,
    pub interactive: bool,
    pub connect_timeout: Duration,
    pub keepalive: Duration,
    /// The config files that said all this.
    pub sources: Stamps,
}

impl Target {
    pub fn of(dump: &Dump, arguments: &[String], settings: &Settings) -> Result<Self, TransportError> {
        let host = arguments.last().cloned().unwrap_or_default();
        parse(dump, arguments, settings).map_err(|cause| TransportError::Unsupported { host, cause })
    }

    /// Whether both are the same user on the same host, by the same way.
    pub fn is_same_login(&self, other: &Self) -> bool {
        (&self.user, &self.hostname, self.port) == (&other.user, &other.hostname, other.port)
            && (&self.proxy_jump, &self.proxy_command) == (&other.proxy_jump, &other.proxy_command)
    }

    /// The arguments that name the last bastion, with the way to it.
    pub fn jump(&self) -> Option<Vec<String>> {
        let chain = self.proxy_jump.as_deref()?;
        let (earlier, last) =
            chain.rsplit_once(',').map_or((None, chain), |(earlier, last)| (Some(earlier), last));
        // `ssh -G` prints the last hop as [USER@]HOST[:PORT], whatever form it was written in.
        let (user, address) = last.rsplit_once('@').map_or((None, last), |(user, rest)| (Some(user), rest));
        let (host, port) = match address.rsplit_once(':').filter(|_| !address.ends_with(']')) {
            Some((host, port)) => (host, Some(port)),
            None => (address, None),
        };
        let options = [("-J", earlier), ("-p", port), ("-l", user)];
        let options = options.into_iter().filter_map(|(flag, value)| Some(format!("{flag}{}", value?)));
        Some(options.chain(["--".into(), host.trim_matches(['[', ']']).into()]).collect())
    }
}

/// Settings that narrow trust or choose the way to the host, and that only ssh can follow.
const ONLY_FOR_SSH: [&str; 5] =
    ["RevokedHostKeys", "KnownHostsCommand", "ProxyUseFdpass", "BindAddress", "BindInterface"];

/// The error says what only ssh understands.
fn parse(dump: &Dump, arguments: &[String], settings: &Settings) -> Result<Target, String> {
    let all = |wanted: &'static str| {
        let pairs = dump.text.lines().filter_map(|line| line.split_once(' '));
        pairs.filter(move |(key, _)| key.eq_ignore_ascii_case(wanted)).map(|(_, value)| value)
    };
    let one = |key| all(key).next();
    let set = |key| one(key).filter(|value| *value != "none");
    let on = |key: &'static str| set(key).is_some_and(|value| !["no", "false"].contains(&value));
    let needed = |key| one(key).ok_or_else(|| format!("`ssh -G` gives no {key}"));
    let list = |key| needed(key).map(|names| names.split(',').map(String::from).collect::<Vec<_>>());
    let seconds = |key| Some(Duration::from_secs(one(key)?.parse().ok().filter(|seconds| *seconds > 0)?));
    if let Some(key) = ONLY_FOR_SSH.into_iter().find(|key| on(key)) {
        return Err(format!("{key} is set"));
    }
    let (hostname, user) = (needed("hostname")?, needed("user")?);
    let alias = one("host").or(arguments.last().map(String::as_str)).unwrap_or(hostname);
    let port: u16 = needed("port")?.parse().map_err(|_| "`ssh -G` gives no port")?;
    let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let token = |token: &str| match token {
        "%%" => Some("%".into()),
        "%h" => Some(hostname.into()),
        "%n" => Some(alias.into()),
        "%k" => Some(set("hostkeyalias").unwrap_or(alias).into()),
        "%p" => Some(port.to_string()),
        "%r" => Some(user.into()),
        "%u" => Some(settings.local_user.clone()),
        "%i" => Some(rustix::process::getuid().as_raw().to_string()),
        "%d" => Some(settings.home.to_string_lossy().into()),
        "%l" => Some(machine.clone()),
        "%L" => machine.split('.').next().map(Into::into),
        // The name comes from the ssh config, so only this place can look it up.
        variable => std::env::var(variable.strip_prefix("${")?.strip_suffix('}')?).ok(),
    };
    let command = |key| set(key).map(|text| expand(text, &TOKENS, token)).transpose();
    let path = |text: &str| match text.strip_prefix("~/") {
        Some(rest) => Ok(settings.home.join(rest)),
        None if text.starts_with('~') => Err(format!("the config has the path {text}")),
        None => Ok(PathBuf::from(text)),
    };
    let files = |key| -> Result<Vec<_>, String> {
        all(key)
            .filter(|name| *name != "none")
            .map(|name| path(&expand(name, &TOKENS_AND_VARIABLES, token)?))
            .collect()
    };
    let paths = |key| -> Result<Vec<_>, String> {
        set(key).into_iter().flat_map(split_paths).map(|name| path(&name)).collect()
    };
    let config = settings.ssh_config.iter().flat_map(|file| ["-F".into(), file.display().to_string()]);
    let words = config.chain(arguments.iter().filter(|word| *word != "--").cloned());
    let order = one("preferredauthentications")
        .unwrap_or("gssapi-with-mic,hostbased,publickey,keyboard-interactive,password");
    let method = |name: &str| match name.trim() {
        "gssapi-with-mic" if on("gssapiauthentication") => Some(MethodKind::GssapiWithMic),
        "hostbased" if on("hostbasedauthentication") => Some(MethodKind::HostBased),
        "publickey" if on("pubkeyauthentication") => Some(MethodKind::PublicKey),
        "keyboard-interactive" if on("kbdinteractiveauthentication") => Some(MethodKind::KeyboardInteractive),
        "password" if on("passwordauthentication") => Some(MethodKind::Password),
        _ => None,
    };
    Ok(Target {
        alias: alias.into(),
        by_hand: format!("ssh {}", text::join(words.map(|word| quote(&word)), " ")),
        hostname: hostname.into(),
        port,
        user: user.into(),
        proxy_jump: command("proxyjump")?,
        proxy_command: command("proxycommand")?,
        agent: match one("identityagent") {
            Some("none") => None,
            None | Some("SSH_AUTH_SOCK") => settings.agent_socket.clone(),
            Some(name) if name.starts_with('$') => std::env::var_os(&name[1..]).map(Into::into),
            Some(socket) => Some(path(socket)?),
        },
        identities_only: on("identitiesonly"),
        identity_files: files("identityfile")?,
        certificate_files: files("certificatefile")?,
        user_known_hosts: paths("userknownhostsfile")?,
        global_known_hosts: paths("globalknownhostsfile")?,
        hash_known_hosts: on("hashknownhosts"),
        key_name: set("hostkeyalias").map_or_else(|| key_name(hostname, port), str::to_lowercase),
        strictness: match one("stricthostkeychecking") {
            Some("false" | "no" | "off") => Strictness::Off,
            Some("accept-new") => Strictness::AcceptNew,
            _ => Strictness::Strict,
        },
        checks_address: on("checkhostip"),
        algorithms: Algorithms {
            kex: list("kexalgorithms")?,
            ciphers: list("ciphers")?,
            macs: list("macs")?,
            host_keys: list("hostkeyalgorithms")?,
            // The second is its name before OpenSSH 8.5.
            user_keys: list("pubkeyacceptedalgorithms").or_else(|_| list("pubkeyacceptedkeytypes"))?,
            authority_signatures: list("casignaturealgorithms").or_else(|_| list("hostkeyalgorithms"))?,
            least_rsa_bits: one("requiredrsasize").and_then(|bits| bits.parse().ok()).unwrap_or(1024),
        },
        methods: order.split(',').filter_map(method).collect(),
        other_trust: ["VerifyHostKeyDNS", "NoHostAuthenticationForLocalhost"].into_iter().find(|key| on(key)),
        other_keys: ["PKCS11Provider"].into_iter().find(|key| on(key)),
        family: match one("addressfamily") {
            Some("inet") => Family::V4,
            Some("inet6") => Family::V6,
            _ => Family::Any,
        },
        interactive: !on("batchmode"),
        connect_timeout: seconds("connecttimeout").unwrap_or(settings.timeout * 3),
        keepalive: seconds("serveraliveinterval").unwrap_or(Duration::MAX).min(settings.timeout),
        sources: dump.sources.clone(),
    })
}

/// How known_hosts names a host.
pub fn key_name(host: &str, port: u16) -> String {
    if port == 22 { host.to_lowercase() } else { format!("[{}]:{port}", host.to_lowercase()) }
}

static TOKENS: LazyLock<Regex> = LazyLock::new(|| Regex::new("%.?").expect("it is valid"));
static TOKENS_AND_VARIABLES: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"%.?|\$\{[^}]*\}").expect("it is valid"));

fn expand(text: &str, places: &Regex, value: impl Fn(&str) -> Option<String>) -> Result<String, String> {
    let (mut out, mut done) = (String::new(), 0);
    for place in places.find_iter(text) {
        out += &text[done..place.start()];
        out += &value(place.as_str()).ok_or_else(|| format!("the config has {}", place.as_str()))?;
        done = place.end();
    }
    Ok(out + &text[done..])
}

/// `ssh -G` joins paths with spaces and no quotes, so a word starts a path only if it looks like one.
fn split_paths(joined: &str) -> Vec<String> {
    let words: Vec<_> = joined.split(' ').collect();
    words.chunk_by(|_, next| !next.starts_with(['/', '~'])).map(|path| path.join(" ")).collect()
}
