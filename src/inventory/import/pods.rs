//! Kubernetes pods, and the `kubectl exec` that reaches each.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Collector, Record, field::at, json::Json};
use crate::model::{Host, Invalid};

/// Where in a cluster a pod's HAProxy is.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pod {
    namespace: Option<Host>,
    /// Only if the pod has several.
    container: Option<Host>,
}

impl Pod {
    pub(super) fn of(data: &Value) -> Result<Self, Invalid> {
        let containers = data["spec"]["containers"].as_array().filter(|all| all.len() > 1);
        let named = |key: &str| {
            let says_haproxy = |word: String| word.contains("haproxy") && !word.contains("exporter");
            containers?.iter().find(|container| at(container, key).is_some_and(says_haproxy))
        };
        let container = named("name").or_else(|| named("image")).and_then(|container| at(container, "name"));
        Ok(Self {
            namespace: super::parsed(at(data, "metadata.namespace"))?,
            container: super::parsed(container)?,
        })
    }

    /// The value of `exec`, in TOML.
    pub(super) fn exec(&self) -> String {
        let flags = [("-n", &self.namespace), ("-c", &self.container)];
        let flags =
            flags.iter().filter_map(|(flag, value)| Some(format!(r#""{flag}", "{}", "#, value.as_ref()?)));
        format!(r#"["kubectl", "exec", "-i", {}"{{host}}", "--"]"#, flags.collect::<String>())
    }
}

/// A pod that is being deleted may still carry traffic, so it counts until it has ended.
pub(super) fn read(input: &str, out: &mut Collector) -> Result<(), Invalid> {
    let whole = Json::parse(input)?;
    let pods = match whole.get("items")? {
        None if whole.get("spec")?.is_some() => vec![whole],
        items => Json::list(items, "`items`")?.collect(),
    };
    for pod in pods {
        match pod.tree().and_then(record) {
            Ok(record) => out.add(record)?,
            Err(why) => out.unless_tolerated(Err(why))?,
        }
    }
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
