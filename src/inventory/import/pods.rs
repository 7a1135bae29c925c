//! Kubernetes pods, and the `kubectl exec` that reaches each.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Collector, Found, Record, field::at, json::Json};
use crate::{
    inventory::kubectl,
    model::{Argv, Host, Invalid, PodId, Zone},
};

const ZONE_LABELS: [&str; 2] =
    ["metadata.labels.topology.kubernetes.io/zone", "metadata.labels.failure-domain.beta.kubernetes.io/zone"];
/// Words in the names and images of the containers that run beside HAProxy.
const SIDECARS: [&str; 14] = [
    "agent",
    "config",
    "dataplane",
    "exporter",
    "init",
    "log",
    "logger",
    "logs",
    "metrics",
    "reload",
    "reloader",
    "sidecar",
    "sync",
    "watcher",
];

/// Where a pod's HAProxy is.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub kubeconfig: Option<String>,
    pub context: Option<String>,
    /// A digest of its entry in the kubeconfig, or else the context's name.
    pub cluster: Option<String>,
    pub namespace: Option<Host>,
    /// Only if the pod has several.
    container: Option<Host>,
    /// The Node of Kubernetes that it runs on.
    pub machine: Option<Host>,
    pub uid: Option<String>,
}

impl Pod {
    pub(super) fn of(data: &Value) -> Result<Self, Invalid> {
        Ok(Self {
            namespace: super::parsed(at(data, "metadata.namespace"))?,
            container: super::parsed(haproxys_container(data))?,
            machine: super::parsed(at(data, "spec.nodeName"))?,
            uid: at(data, "metadata.uid"),
            ..Self::default()
        })
    }

    pub fn id(&self) -> Option<PodId> {
        let namespace = self.namespace.as_ref().map_or("", AsRef::as_ref);
        Some(PodId { place: format!("{}/{namespace}", self.cluster.as_ref()?), uid: self.uid.clone() })
    }

    /// The options of `kubectl exec` that lead to it, without those that `given` has.
    fn options(&self, given: &[String]) -> Vec<String> {
        let all = [
            (kubectl::KUBECONFIG, self.kubeconfig.clone()),
            (kubectl::CONTEXT, self.context.clone()),
            (&["-n", "--namespace"], self.namespace.as_ref().map(Host::to_string)),
            (&["-c", "--container"], self.container.as_ref().map(Host::to_string)),
        ];
        let missing = all.into_iter().filter(|(names, _)| kubectl::option(given, names).is_none());
        missing.filter_map(|(names, value)| Some([names[0].into(), value?])).flatten().collect()
    }

    /// The operator's `exec` with all that it leaves out, if it is kubectl's.
    pub fn complete(&self, exec: Argv) -> Argv {
        let options = kubectl::arguments(exec.words()).map(|given| self.options(given));
        exec.with_options(options.unwrap_or_default())
    }

    /// The value of `exec`, in TOML.
    pub(super) fn exec(&self) -> String {
        let (start, end) = (["kubectl", "exec", "-i"].map(String::from), ["{host}", "--"].map(String::from));
        toml::Value::from([&start[..], &self.options(&[]), &end].concat()).to_string()
    }
}

/// `None` leaves it to kubectl: there is only one, or nothing tells them apart.
fn haproxys_container(pod: &Value) -> Option<String> {
    likeliest_containers(pod).into_iter().next()
}

/// Several, if nothing makes one of them likelier than the others to be HAProxy's.
fn likeliest_containers(pod: &Value) -> Vec<String> {
    let containers = pod["spec"]["containers"].as_array().filter(|all| all.len() > 1);
    let usual = at(pod, "metadata.annotations.kubectl.kubernetes.io/default-container");
    let likeness = |container: &Value| {
        let (name, image) = (at(container, "name")?, at(container, "image").unwrap_or_default());
        let program = image.rsplit('/').next()?.split([':', '@']).next()?;
        let is_a_sidecar = |text: &str| text.split(['-', '_']).any(|word| SIDECARS.contains(&word));
        let says_haproxy = |text: &str| text.contains("haproxy") || text.contains("hapee");
        let (by_image, by_name) = (says_haproxy(&image) && !is_a_sidecar(program), says_haproxy(&name));
        let is_usual = usual.as_ref() == Some(&name);
        let rank = (name == "haproxy", !is_a_sidecar(&name), by_image, is_usual, by_name);
        (by_image || (by_name && !is_a_sidecar(&name))).then_some((rank, name))
    };
    let ranked = Vec::from_iter(containers.into_iter().flatten().filter_map(likeness));
    let best = ranked.iter().map(|(rank, _)| *rank).max();
    ranked.into_iter().filter(|(rank, _)| Some(*rank) == best).map(|(_, name)| name).collect()
}

fn items(input: &str) -> Result<Vec<Json<'_>>, Invalid> {
    let whole = Json::parse(input)?;
    Ok(match whole.get("items")? {
        None if whole.get("metadata")?.is_some() => vec![whole],
        items => Json::list(items, "`items`")?.collect(),
    })
}

fn is_a_machine(item: &Value) -> bool {
    at(item, "kind").is_some_and(|kind| kind.eq_ignore_ascii_case("node"))
}

fn zone_of(machine: &Value) -> Option<(Host, Zone)> {
    let zone = ZONE_LABELS.iter().find_map(|path| at(machine, path))?;
    Some((at(machine, "metadata.name")?.parse().ok()?, zone.parse().ok()?))
}

/// The zone of each Node in what `kubectl get nodes -o json` has printed.
pub fn zones_in(input: &str) -> Result<BTreeMap<Host, Zone>, Invalid> {
    items(input)?.into_iter().filter_map(|item| item.tree().map(|it| zone_of(&it)).transpose()).collect()
}

/// Gives a pod that has no zone that of its Node.
pub fn place<'a>(pods: impl IntoIterator<Item = &'a mut Found>, zones: &BTreeMap<Host, Zone>) {
    for found in pods.into_iter().filter(|it| it.zone.is_none()) {
        found.zone = found.pod.as_ref().and_then(|pod| zones.get(pod.machine.as_ref()?)).cloned();
    }
}

/// A pod that is being deleted may still carry traffic, so it counts until it has ended.
pub(super) fn read(input: &str, out: &mut Collector) -> Result<(), Invalid> {
    if let Some(metadata) = Json::parse(input)?.get("metadata")? {
        out.unless_last_page(metadata, "continue")?;
    }
    let mut zones = BTreeMap::new();
    for item in items(input)? {
        match item.tree() {
            Ok(machine) if is_a_machine(&machine) => zones.extend(zone_of(&machine)),
            pod => match pod.and_then(record) {
                Ok(record) => {
                    if let [first, other, ..] = &likeliest_containers(&record.data)[..] {
                        out.warn_of(&record.name, format!(
                            "the containers {first:?} and {other:?} both look like HAProxy. Only the first is used, unless `exec` has a -c"
                        ));
                    }
                    out.add(record)?
                }
                Err(why) => out.unless_tolerated(Err(why))?,
            },
        }
    }
    place(out.nodes.values_mut(), &zones);
    Ok(())
}

fn record(data: Value) -> Result<Record, Invalid> {
    let name = at(&data, "metadata.name").ok_or(Invalid("an entry has no `metadata.name`".into()))?;
    if let Some(kind) = at(&data, "kind").filter(|kind| !kind.eq_ignore_ascii_case("pod")) {
        return Err(Invalid(format!("{name:?} is a {kind:?}, not a pod")));
    }
    let is = |phase: &str| at(&data, "status.phase").is_some_and(|it| it.eq_ignore_ascii_case(phase));
    let alive = !["Pending", "Succeeded", "Failed"].into_iter().any(is);
    Ok(Record { name, alive, data })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn haproxy_is_told_from_its_sidecars() {
        for (containers, usual, expected) in [
            ("haproxy-config-reloader=reloader haproxy=haproxy:3.0", "", Some("haproxy")),
            ("haproxy-logs=busybox lb=registry.test/haproxy@sha256:1", "", Some("lb")),
            ("reloader=haproxy:3.0 proxy=haproxy:3.0", "reloader", Some("proxy")),
            ("stats=prom/haproxy-exporter controller=haproxytech/kubernetes-ingress", "", Some("controller")),
            ("haproxy-ingress=haproxy-ingress haproxy=haproxy", "haproxy-ingress", Some("haproxy")),
            ("haproxy-helper=tools main=haproxy", "", Some("main")),
            ("a=haproxy b=haproxy", "b", Some("b")),
            ("haproxy-exporter=tools lb=ours", "lb", None),
        ] {
            let containers = containers.split(' ').filter_map(|it| it.split_once('='));
            let containers =
                Vec::from_iter(containers.map(|(name, image)| json!({"name": name, "image": image})));
            let annotations = json!({"kubectl.kubernetes.io/default-container": usual});
            let pod = json!({"metadata": {"annotations": annotations}, "spec": {"containers": containers}});
            assert_eq!(super::haproxys_container(&pod).as_deref(), expected, "{pod}");
        }
    }
}
