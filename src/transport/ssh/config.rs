//! What the user's ssh config says about a host. `ssh -G` does the reading, so that Include,
//! Match and everything else mean exactly what they mean to ssh.

use std::{path::PathBuf, process::Stdio, time::Duration};

use crate::{
    model::{Node, text},
    transport::{Settings, TransportError, quote, within},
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
    pub interactive: bool,
    pub connect_timeout: Duration,
    pub keepalive: Duration,
}

impl Target {
    /// The arguments that name the last bastion, with the way to it.
    pub fn jump(&self) -> Option<Vec<String>> {
        let chain = self.proxy_jump.as_deref()?;
        let (earlier, last) =
            chain.rsplit_once(',').map_or((None, chain), |(earlier, last)| (Some(earlier), last));
        let last = format!("ssh://{}", last.trim_start_matches("ssh://"));
        Some(earlier.map(|earlier| format!("-J{earlier}")).into_iter().chain(["--".into(), last]).collect())
    }
}

pub async fn resolve(settings: &Settings, arguments: &[String]) -> Result<Target, TransportError> {
    let named = arguments.last().map_or("", |host| host.trim_start_matches("ssh://"));
    let unusable = |cause: String| TransportError::Config { host: named.into(), cause };
    let mut command = tokio::process::Command::new("ssh");
    if let Some(config) = &settings.ssh_config {
        command.arg("-F").arg(config);
    }
    command.args(["-G", "-T"]).args(arguments).stdin(Stdio::null()).kill_on_drop(true);
    let output = within(Duration::from_secs(30), "`ssh -G`", command.output()).await?;
    let output = output.map_err(|error| unusable(format!("cannot run `ssh -G`: {error}")))?;
    if !output.status.success() {
        return Err(unusable(String::from_utf8_lossy(&output.stderr).trim().into()));
    }
    parse(&String::from_utf8_lossy(&output.stdout), named, arguments, settings)
        .ok_or_else(|| unusable("`ssh -G` gave no hostname, port or user".into()))
}

fn parse(dump: &str, named: &str, arguments: &[String], settings: &Settings) -> Option<Target> {
    let all =
        |key: &'static str| dump.lines().filter_map(move |line| line.strip_prefix(key)?.strip_prefix(' '));
    let one = |key| all(key).next();
    let set = |key| one(key).filter(|value| *value != "none");
    let seconds = |key| Some(Duration::from_secs(one(key)?.parse().ok().filter(|seconds| *seconds > 0)?));
    let (alias, hostname, user) = (one("host").unwrap_or(named), one("hostname")?, one("user")?);
    let port: u16 = one("port")?.parse().ok()?;
    let expand = |text: &str| {
        let mut out = String::new();
        let mut chars = text.chars();
        while let Some(c) = chars.next() {
            match (c == '%').then(|| chars.next()).flatten() {
                None => out.push(c),
                Some('h') => out += hostname,
                Some('n') => out += alias,
                Some('k') => out += set("hostkeyalias").unwrap_or(alias),
                Some('p') => out += &port.to_string(),
                Some('r') => out += user,
                Some('u') => out += &settings.local_user,
                Some('i') => out += &rustix::process::getuid().as_raw().to_string(),
                Some('d') => out += &settings.home.to_string_lossy(),
                Some('l') => out += &rustix::system::uname().nodename().to_string_lossy(),
                Some(other) => out.push(other),
            }
        }
        out
    };
    let path =
        |text: &str| text.strip_prefix("~/").map_or_else(|| text.into(), |rest| settings.home.join(rest));
    let files = |key| all(key).filter(|name| *name != "none").map(|name| path(&expand(name))).collect();
    let paths = |key| set(key).into_iter().flat_map(split_paths).map(|name| path(&name)).collect();
    let config = settings.ssh_config.iter().flat_map(|file| ["-F".into(), file.display().to_string()]);
    let words = config.chain(arguments.iter().filter(|word| *word != "--").cloned());
    Some(Target {
        alias: alias.into(),
        by_hand: format!("ssh {}", text::join(words.map(|word| quote(&word)), " ")),
        hostname: hostname.into(),
        port,
        user: user.into(),
        proxy_jump: set("proxyjump").map(Into::into),
        proxy_command: set("proxycommand").map(expand),
        agent: match one("identityagent") {
            Some("none") => None,
            None | Some("SSH_AUTH_SOCK") => settings.agent_socket.clone(),
            // The name comes from the ssh config, so only this place can look it up.
            Some(name) if name.starts_with('$') => std::env::var_os(&name[1..]).map(Into::into),
            Some(socket) => Some(path(socket)),
        },
        identities_only: one("identitiesonly") == Some("yes"),
        identity_files: files("identityfile"),
        certificate_files: files("certificatefile"),
        user_known_hosts: paths("userknownhostsfile"),
        global_known_hosts: paths("globalknownhostsfile"),
        hash_known_hosts: one("hashknownhosts") == Some("yes"),
        key_name: match set("hostkeyalias") {
            Some(name) => name.to_lowercase(),
            None if port == 22 => hostname.to_lowercase(),
            None => format!("[{}]:{port}", hostname.to_lowercase()),
        },
        strictness: match one("stricthostkeychecking") {
            Some("false" | "no" | "off") => Strictness::Off,
            Some("accept-new") => Strictness::AcceptNew,
            _ => Strictness::Strict,
        },
        interactive: one("batchmode") != Some("yes"),
        connect_timeout: seconds("connecttimeout").unwrap_or(settings.timeout * 3),
        keepalive: seconds("serveraliveinterval").unwrap_or(Duration::MAX).min(settings.timeout),
    })
}

/// `ssh -G` joins paths with spaces and no quotes, so a word starts a path only if it looks like one.
fn split_paths(joined: &str) -> Vec<String> {
    let words: Vec<_> = joined.split(' ').collect();
    words.chunk_by(|_, next| !next.starts_with(['/', '~'])).map(|path| path.join(" ")).collect()
}
