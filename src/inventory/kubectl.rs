//! What a list of pods leaves out, and kubectl can tell: which cluster they are in, and the zones of their Nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::Duration,
};

use serde_json::Value;

use super::{
    discover::output_of,
    import::{Findings, Found, pods},
};
use crate::model::{Host, Invalid, Zone};

pub(super) const CONTEXT: &[&str] = &["--context"];
pub(super) const KUBECONFIG: &[&str] = &["--kubeconfig"];
/// The other options that say where a request goes, and as whom.
const CONNECTION: [&[&str]; 6] =
    [&["--cluster"], &["--server", "-s"], &["--user"], &["--as"], &["--token"], &["--certificate-authority"]];

/// A wrapper such as `env` may come first.
fn place_in(command: &[String]) -> Option<usize> {
    command.iter().position(|word| matches!(word.rsplit('/').next(), Some("kubectl" | "oc")))
}

/// The words after `kubectl`, up to any `--`.
pub(super) fn arguments(command: &[String]) -> Option<&[String]> {
    command[place_in(command)? + 1..].split(|word| word == "--").next()
}

/// An option's value, under any of its names.
pub(super) fn option<'a>(words: &'a [String], names: &[&str]) -> Option<&'a str> {
    let value = |at: usize, name: &str| match words[at].strip_prefix(name)? {
        "" => words.get(at + 1).map(String::as_str),
        rest => rest.strip_prefix('=').or((name.len() == 2).then_some(rest)),
    };
    (0..words.len()).rev().find_map(|at| names.iter().find_map(|name| value(at, name)))
}

pub(super) struct Kubectl {
    /// The program, with the options that every request takes but the next two.
    start: Vec<String>,
    kubeconfig: Option<String>,
    pub context: Option<String>,
    folder: PathBuf,
    limit: Duration,
}

impl Kubectl {
    /// The one that `command` runs in `folder`, if any.
    pub fn of(command: &[String], folder: &Path, limit: Duration) -> Option<Self> {
        let (program, given) = (command[..=place_in(command)?].iter(), arguments(command)?);
        let connection =
            CONNECTION.iter().filter_map(|names| Some(format!("{}={}", names[0], option(given, names)?)));
        Some(Self {
            start: program.cloned().chain(connection).collect(),
            kubeconfig: option(given, KUBECONFIG).map(|path| folder.join(path).to_string_lossy().into()),
            context: option(given, CONTEXT).map(String::from),
            folder: folder.into(),
            limit,
        })
    }

    async fn run(&self, words: impl IntoIterator<Item = impl ToString>) -> Result<String, Invalid> {
        let named = [(KUBECONFIG, &self.kubeconfig), (CONTEXT, &self.context)];
        let options =
            named.into_iter().filter_map(|(names, value)| Some(format!("{}={}", names[0], value.as_ref()?)));
        let command =
            self.start.iter().cloned().chain(words.into_iter().map(|it| it.to_string())).chain(options);
        output_of(&Vec::from_iter(command), &self.folder, self.limit).await
    }

    pub async fn current_context(&self) -> Option<String> {
        let printed = self.run(["config", "current-context"]).await.ok()?;
        Some(printed.trim().to_owned()).filter(|name| !name.is_empty() && !name.contains(['\n', '{']))
    }

    /// With the kubeconfig and the context of `other`, where it names none.
    pub fn or(self, other: &Self) -> Self {
        let kubeconfig = self.kubeconfig.or_else(|| other.kubeconfig.clone());
        Self { kubeconfig, context: self.context.or_else(|| other.context.clone()), ..self }
    }

    /// Whether both are sure to reach one cluster. The program's own path does not matter.
    pub fn is_like(&self, other: &Self) -> bool {
        let way = |it: &Self| {
            let mut words = it.start.clone();
            place_in(&it.start).map(|at| words.remove(at));
            (words, it.kubeconfig.clone(), it.context.clone())
        };
        way(self) == way(other)
    }

    /// What tells its cluster from others: the server and its certificate authority. That takes no request, and no right.
    pub async fn cluster(&self) -> Option<String> {
        let ask = ["config", "view", "--minify", "--raw", "-o", "jsonpath={.clusters[0].cluster}"];
        let entry = self.run(ask).await.ok().and_then(|it| serde_json::from_str::<Value>(&it).ok());
        let digest = |entry: Value| {
            let text = format!("{} {}", entry["server"].as_str()?, entry["certificate-authority-data"]);
            Some(format!("{:08x}", crc32fast::hash(text.as_bytes())))
        };
        entry.and_then(digest).or_else(|| self.context.clone())
    }

    /// Notes in each pod how it is reached.
    pub fn mark(&self, found: &mut [Found], cluster: Option<String>) {
        for pod in found.iter_mut().filter_map(|it| it.pod.as_mut()) {
            (pod.kubeconfig, pod.context) = (self.kubeconfig.clone(), self.context.clone());
            pod.cluster.clone_from(&cluster);
        }
    }

    /// The context in which `pods` were found, if that was with this kubeconfig.
    pub fn context_of(&self, pods: &[Found]) -> Option<String> {
        let pod = pods.iter().find_map(|it| it.pod.as_ref())?;
        pod.context.clone().filter(|_| pod.kubeconfig == self.kubeconfig)
    }

    /// Gives each pod that has no zone that of its Node. Only Nodes that are not `known` are asked about.
    pub async fn find_zones(&self, findings: &mut Findings, known: &BTreeMap<Host, Zone>) {
        pods::place(&mut findings.nodes, known);
        let zoneless = findings.nodes.iter().filter(|it| it.zone.is_none());
        let machines = BTreeSet::from_iter(
            zoneless.filter_map(|it| it.pod.as_ref()?.machine.as_ref()).map(Host::to_string),
        );
        if machines.is_empty() {
            return;
        }
        let ask = ["get", "nodes", "--ignore-not-found", "-o", "json"]
            .map(String::from)
            .into_iter()
            .chain(machines);
        match self
            .run(ask)
            .await
            .and_then(|it| if it.trim().is_empty() { Ok(BTreeMap::new()) } else { pods::zones_in(&it) })
        {
            Ok(zones) => pods::place(&mut findings.nodes, &zones),
            Err(why) => {
                findings.warnings.push(format!("the zones of the pods' Nodes cannot be read: {why}"));
                findings.lacks_zones = findings.nodes.iter().any(|it| it.zone.is_some());
            }
        }
    }

    /// Why the pods may be in another cluster than its context's. Those that are `known` to be there need no look.
    pub async fn doubt(&self, found: &[Found], known: &[&Found]) -> Option<String> {
        let (context, pods) = (self.context.as_ref()?, Vec::from_iter(with_uids(found)));
        let has = |uid: &str| pods.iter().any(|(_, theirs)| *theirs == uid);
        let (first, _) = pods.first()?;
        if with_uids(known.iter().copied()).any(|(_, uid)| has(uid)) {
            return None;
        }
        let namespace = first.namespace.as_ref().map(|it| format!("--namespace={it}"));
        let ask = ["get", "pods", "-o", "jsonpath={.items[*].metadata.uid}"].map(String::from);
        match self.run(ask.into_iter().chain(namespace)).await {
            Ok(listed) if listed.split_whitespace().any(has) => None,
            Ok(_) => Some(format!("these pods are not in kubectl's context {context}")),
            Err(why) => Some(format!("kubectl's context {context} cannot list these pods ({why})")),
        }
    }
}

fn with_uids<'a>(
    found: impl IntoIterator<Item = &'a Found>,
) -> impl Iterator<Item = (&'a pods::Pod, &'a str)> {
    found.into_iter().filter_map(|it| it.pod.as_ref()).filter_map(|pod| Some((pod, pod.uid.as_deref()?)))
}

/// For `import`, whose input does not say which context it came from. The current one counts only if it has the pods.
pub async fn complete(findings: &mut Findings, context: Option<String>) -> Result<(), Invalid> {
    let (start, limit) = (vec!["kubectl".into()], Duration::from_secs(60));
    let mut kubectl = Kubectl { start, kubeconfig: None, context, folder: ".".into(), limit };
    if kubectl.context.is_none() && with_uids(&findings.nodes).next().is_some() {
        kubectl.context = kubectl.current_context().await;
        if let Some(doubt) = kubectl.doubt(&findings.nodes, &[]).await {
            return Err(Invalid(format!("{doubt}; name their context with --context")));
        }
    }
    if kubectl.context.is_none() {
        findings.warnings.push(
            "no context is known, so each command would use kubectl's current one; name it with --context"
                .into(),
        );
        return Ok(());
    }
    kubectl.mark(&mut findings.nodes, None);
    kubectl.find_zones(findings, &BTreeMap::new()).await;
    Ok(())
}
