//! Asks `ssh -G` about hosts, so that Include, Match and everything else mean exactly what they
//! mean to ssh.
//!
//! Hosts that match the same `Host` lines differ only where their name is filled in. So ssh is asked
//! about two of them, and if the answers differ in just that way, they serve for the rest.

use std::{path::PathBuf, process::Stdio, sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, Semaphore},
    time::Instant,
};

use super::{
    Shared,
    config_text::{HostLine, host_lines, include_places},
    stamps::Stamps,
};
use crate::transport::{Settings, TransportError, within};

/// How long an answer counts that a `Match exec` or the like has had a say in.
const UNSTEADY_FOR: Duration = Duration::from_secs(5);
/// A `Match exec` may hang, and one host's must not hold up the others.
const FIRST_ANSWER: Duration = Duration::from_millis(250);

/// What `ssh -G` has printed, and the files that it read.
#[derive(Clone)]
pub struct Dump {
    pub text: String,
    pub sources: Stamps,
    files: Vec<PathBuf>,
}

pub struct Resolver {
    /// Limits `ssh -G` processes, so that the first nodes can log in while the rest resolve.
    turns: Semaphore,
    layout: Mutex<Option<Arc<Layout>>>,
}

/// The config, as far as it tells hosts apart.
struct Layout {
    sources: Stamps,
    /// `None` if it does so by more than `Host` lines.
    host_lines: Option<Vec<HostLine>>,
    /// The first two answers of each kind.
    samples: Shared<Kind, Mutex<Vec<Sample>>>,
}

/// A host's flags, and the lines that match its name.
type Kind = (Vec<String>, Vec<usize>);

struct Sample {
    name: String,
    dump: Dump,
}

impl Default for Resolver {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(2, |cores| cores.get());
        Self { turns: Semaphore::new(cores * 2), layout: Mutex::default() }
    }
}

impl Resolver {
    pub async fn resolve(&self, settings: &Settings, arguments: &[String]) -> Result<Dump, TransportError> {
        let in_turn = async || {
            let _turn = self.turns.acquire().await;
            ask_ssh(settings, arguments).await
        };
        let Ok(mut known) = tokio::time::timeout(FIRST_ANSWER, self.layout.lock()).await else {
            return in_turn().await;
        };
        let (layout, own) = match known.clone().filter(|layout| layout.sources.are_current()) {
            Some(layout) => (layout, None),
            None => {
                let dump = in_turn().await?;
                (known.insert(Arc::new(Layout::of(&dump))).clone(), Some(dump))
            }
        };
        drop(known);
        let answer = async || match own {
            Some(dump) => Ok(dump),
            None => in_turn().await,
        };
        let Some((name, samples)) = layout.samples_for(arguments) else { return answer().await };
        let mut samples = samples.lock().await;
        if let [first, second] = &samples[..] {
            let inferred = infer(first, second, name);
            drop(samples);
            return match inferred {
                Some(dump) => Ok(dump),
                None => answer().await,
            };
        }
        let dump = answer().await?;
        if samples.iter().all(|sample| sample.name != name) {
            samples.push(Sample { name: name.into(), dump: dump.clone() });
        }
        Ok(dump)
    }
}

impl Layout {
    fn of(dump: &Dump) -> Self {
        let lines = |file| host_lines(&std::fs::read_to_string(file).ok()?);
        let host_lines = dump.files.iter().map(lines).collect::<Option<Vec<_>>>();
        Self {
            sources: dump.sources.clone(),
            host_lines: host_lines
                .filter(|files| !files.is_empty())
                .map(|files| files.into_iter().flatten().collect()),
            samples: Shared::default(),
        }
    }

    fn samples_for<'a>(&self, arguments: &'a [String]) -> Option<(&'a str, Arc<Mutex<Vec<Sample>>>)> {
        // ssh rewrites a name with capitals, or one that could be an address.
        let is_plain = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_lowercase())
                && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "._-".contains(c))
        };
        let (name, flags) = arguments.split_last().filter(|(name, _)| is_plain(name))?;
        let lines = self.host_lines.as_ref()?.iter().enumerate();
        let matching = lines.filter(|(_, line)| line.matches(name)).map(|(at, _)| at).collect();
        Some((name, self.samples.get((flags.into(), matching), Mutex::default)))
    }
}

/// The answer for `name`, if the two differ only by their names. ControlPath often has a hash
/// of the name, and is not used.
fn infer(first: &Sample, second: &Sample, name: &str) -> Option<Dump> {
    let [ours, theirs] = [first, second].map(|sample| {
        Vec::from_iter(sample.dump.text.lines().filter(|line| !line.starts_with("controlpath ")))
    });
    let renamed = |line: &str, name: &str| {
        line.split_once(' ').map(|(key, value)| format!("{key} {}", value.replace(&first.name, name)))
    };
    let line = |(ours, theirs): (&&str, &&str)| match ours == theirs {
        true => Some(format!("{ours}\n")),
        false if renamed(ours, &second.name)? == *theirs => Some(renamed(ours, name)? + "\n"),
        false => None,
    };
    let text = ours.iter().zip(&theirs).map(line).collect::<Option<_>>()?;
    (ours.len() == theirs.len()).then(|| Dump { text, ..first.dump.clone() })
}

pub async fn ask_ssh(settings: &Settings, arguments: &[String]) -> Result<Dump, TransportError> {
    let named = arguments.last().map_or("", String::as_str);
    let unusable = |cause: String| TransportError::Config { host: named.into(), cause };
    let mut command = tokio::process::Command::new("ssh");
    if let Some(config) = &settings.ssh_config {
        command.arg("-F").arg(config);
    }
    command.args(["-G", "-T", "-v"]).args(arguments).stdin(Stdio::null()).kill_on_drop(true);
    let output = within(Duration::from_secs(30), "`ssh -G`", command.output()).await?;
    let output = output.map_err(|error| unusable(format!("cannot run `ssh -G`: {error}")))?;
    let said = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() {
        let complaints =
            said.lines().filter(|line| !line.starts_with("debug") && !line.starts_with("OpenSSH_"));
        return Err(unusable(Vec::from_iter(complaints).join("\n")));
    }
    let read = said.lines().filter_map(|line| line.strip_prefix("debug1: Reading configuration data "));
    let files = Vec::from_iter(read.map(PathBuf::from));
    let not_yet_made = settings.ssh_config.is_none().then(|| settings.home.join(".ssh/config"));
    let places = |file| include_places(&std::fs::read_to_string(file).ok()?, &settings.home);
    let sources = match files.iter().map(places).collect::<Option<Vec<_>>>() {
        Some(places) => Stamps::default().and(places.iter().flatten()),
        None => Stamps::until(Instant::now() + UNSTEADY_FOR),
    };
    let sources = sources.and(files.iter().chain(&not_yet_made));
    Ok(Dump { text: String::from_utf8_lossy(&output.stdout).into(), sources, files })
}

#[cfg(test)]
mod tests {
    use futures::future::BoxFuture;

    use super::*;
    use crate::{model::Touch, transport::Operator};

    struct Nobody;

    impl Operator for Nobody {
        fn touch(&self, _: Option<Touch>) {}
        fn ask(&self, _: String) -> BoxFuture<'_, Option<String>> {
            Box::pin(async { None })
        }
    }

    #[tokio::test]
    async fn a_shared_answer_is_the_one_that_ssh_gives() {
        let names = ["host", "lb-1", "lb-10", "lb-2", "lb-3", "lb-4", "db", "LB-5", "x1", "x2", "x3"];
        for (config, shares) in [
            ("Host *\n HostName %h.example.internal\n ControlPath /tmp/%C\n IdentityFile /k/lb-1", true),
            ("Host lb-* !lb-3\n Port 2222\nHOST = lb-4 db\n User other", true),
            ("Host lb-*\n Include {folder}/more\nHost *\n UserKnownHostsFile /k/%h", true),
            ("Host *\n UserKnownHostsFile /k/%C", false),
            ("Match host lb-4\n Port 2222", false),
            ("Match exec \"test %h = x3\"\n Port 2222", false),
            ("Host \"lb-4\"\n Port 2222", false),
        ] {
            let folder = tempfile::tempdir().unwrap();
            let (home, file) = (folder.path().to_owned(), folder.path().join("config"));
            std::fs::write(&file, config.replace("{folder}", &home.to_string_lossy())).unwrap();
            std::fs::write(home.join("more"), "Host lb-4\n Port 2223\n").unwrap();
            let settings = Settings {
                ssh_config: Some(file),
                session_certificate: None,
                agent_socket: None,
                home,
                local_user: "tester".into(),
                timeout: Duration::from_secs(5),
                seed: 0,
                operator: Arc::new(Nobody),
            };
            let (resolver, mut shared) = (Resolver::default(), false);
            for name in names {
                let arguments = ["--".into(), name.into()];
                let [ours, theirs] =
                    [resolver.resolve(&settings, &arguments).await, ask_ssh(&settings, &arguments).await]
                        .map(|dump| {
                            let text = dump.unwrap().text;
                            let used = text.lines().filter(|line| !line.starts_with("controlpath "));
                            Vec::from_iter(used.map(String::from))
                        });
                assert_eq!(ours, theirs, "{name} in:\n{config}");
                let layout = resolver.layout.lock().await.clone().unwrap();
                if let Some((_, samples)) = layout.samples_for(&arguments)
                    && let [first, second] = &samples.lock().await[..]
                {
                    shared |= second.name != name && infer(first, second, name).is_some();
                }
            }
            assert_eq!(shared, shares, "{config}");
        }
    }
}
