//! Runs the `[discovery]` command, and keeps its last good answer for when the source is down.

use std::{
    io::Write,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Discovery, Format, Inventory, Mapping,
    import::{Findings, Found, find},
    kubectl::{self, Kubectl},
};
use crate::{
    model::{Argv, Invalid, Period, Zone, range, text},
    private,
};

#[derive(Serialize, Deserialize)]
struct Answer {
    at: Timestamp,
    command: Vec<String>,
    /// Where it ran, if that is all that tells the inventory from another of its name.
    #[serde(default)]
    folder: Option<PathBuf>,
    nodes: Vec<Found>,
    /// It, or a later answer, had something that could not be read.
    #[serde(default)]
    has_left_out: bool,
}

pub struct Discovered {
    pub inventory: Inventory,
    /// The nodes are not fresh, or cannot be kept.
    pub trouble: Option<String>,
    /// What the answer says that the nodes do not. It is the same each time, so a run says it once.
    pub omissions: Vec<String>,
}

impl Discovered {
    pub fn without_answer(inventory: Inventory, trouble: Option<String>) -> Self {
        Self { inventory, trouble, omissions: Vec::new() }
    }
}

/// The inventory with its discovered nodes.
pub async fn discover(inventory: Inventory, cache: &Path, keep: bool) -> Result<Discovered, Invalid> {
    let Some(discovery) = inventory.discovery.clone() else {
        return Ok(Discovered::without_answer(inventory, None));
    };
    let folder = std::path::absolute(&inventory.path).ok().and_then(|path| Some(path.parent()?.to_owned()));
    let kept = std::fs::read(cache).ok().and_then(|bytes| serde_json::from_slice::<Answer>(&bytes).ok());
    let own_folder =
        folder.as_ref().filter(|_| inventory.is_named_by_file).and_then(|it| it.canonicalize().ok());
    let kept = kept.filter(|answer| answer.folder == own_folder);
    let earlier = kept.as_ref().map_or(&[][..], |answer| &answer.nodes);
    let fresh = ask(&inventory, &discovery, &folder.unwrap_or(".".into()), earlier).await;
    let has_answered = fresh.is_ok();
    let failure =
        match fresh.flatten().and_then(|found| Ok((inventory.clone().with_discovered(&found.nodes)?, found)))
        {
            Ok((mut merged, Findings { nodes, mut warnings, unusable, lacks_zones, .. })) => {
                merged.lists_every_pod = discovery.format == Format::Pods && unusable == 0;
                (merged.has_left_out, merged.lacks_zones) = (unusable > 0, lacks_zones);
                let zoneless = nodes.iter().filter(|found| {
                    found.zone.is_none() && merged.nodes[&found.name].zone == Zone::default()
                });
                let zoneless = range::fold(zoneless.map(|found| &found.name));
                warnings.extend(
                    (!zoneless.is_empty())
                        .then(|| format!("{zoneless}: no zone is found, so it is `{}`", Zone::default())),
                );
                let answer = Answer {
                    at: Timestamp::now(),
                    command: discovery.command,
                    folder: own_folder,
                    nodes,
                    has_left_out: unusable > 0,
                };
                let unsaved = keep.then(|| save(&answer, cache).err()).flatten();
                let trouble = unsaved
                    .map(|error| format!("cannot keep the discovered nodes in {}: {error}", cache.display()));
                let omissions = warnings.iter().map(|warning| format!("discovery: {warning}")).collect();
                return Ok(Discovered { inventory: merged, trouble, omissions });
            }
            Err(failure) => format!("discovery ({}) failed: {failure}", discovery.command[0]),
        };
    let Some(mut answer) = kept.filter(|answer| answer.command == discovery.command) else {
        return Err(Invalid(format!("{failure}; there is no earlier answer to use")));
    };
    let age = text::about(text::between(answer.at, Timestamp::now()));
    let warning = format!("{failure}; using its last good answer, {age} old");
    if has_answered && !std::mem::replace(&mut answer.has_left_out, true) && keep {
        // This run has its warning either way.
        let _ = save(&answer, cache);
    }
    let inventory =
        Inventory { has_left_out: answer.has_left_out, ..inventory.with_discovered(&answer.nodes)? };
    Ok(Discovered::without_answer(inventory, Some(warning)))
}

/// `earlier` are the nodes of the last good answer, even to another command. The inner error is for an answer that cannot be read.
async fn ask(
    inventory: &Inventory,
    discovery: &Discovery,
    folder: &Path,
    earlier: &[Found],
) -> Result<Result<Findings, Invalid>, Invalid> {
    let (mut command, limit) = (discovery.command.clone(), discovery.timeout.0);
    let mapping = Mapping {
        zone: discovery.zone_from.clone(),
        role: discovery.role_from.clone(),
        host: discovery.host_from.clone(),
    };
    let exec = inventory.defaults.exec.as_ref().map_or(&[][..], Argv::words);
    // A script does not show which cluster it asks, so its pods are looked for where `exec` leads.
    let is_a_script = kubectl::arguments(&command).is_none();
    let kubectl = Kubectl::of(if is_a_script { exec } else { &command }, folder, limit);
    let Some(mut kubectl) = kubectl.filter(|_| discovery.format == Format::Pods) else {
        return Ok(find(discovery.format, &output_of(&command, folder, limit).await?, &mapping, true));
    };
    // Another cluster may have pods of the same names. So a fleet stays in the context in which it was first found.
    let mut switched = None;
    if kubectl.context.is_none() {
        kubectl.context =
            match kubectl::arguments(exec).and_then(|words| kubectl::option(words, kubectl::CONTEXT)) {
                Some(of_exec) => Some(of_exec.into()),
                None => {
                    let (first, current) = (kubectl.context_of(earlier), kubectl.current_context().await);
                    switched = first.clone().filter(|first| Some(first) != current.as_ref());
                    first.or(current)
                }
            };
        let context = kubectl.context.iter().filter(|_| !is_a_script);
        command.extend(context.map(|context| format!("--context={context}")));
    }
    let mut findings = match find(Format::Pods, &output_of(&command, folder, limit).await?, &mapping, true) {
        Ok(findings) => findings,
        unreadable => return Ok(unreadable),
    };
    let of_exec = Kubectl::of(exec, folder, limit).map(|it| it.or(&kubectl));
    let way = of_exec.as_ref().unwrap_or(&kubectl);
    let cluster = way.cluster().await;
    let known = Vec::from_iter(earlier.iter().filter(|it| it.pod.iter().any(|pod| pod.cluster == cluster)));
    if (is_a_script || !way.is_like(&kubectl))
        && let Some(doubt) = way.doubt(&findings.nodes, &known).await
    {
        return Err(Invalid(format!(
            "{doubt}; give `exec` the --context and the kubeconfig that `command` has"
        )));
    }
    findings.warnings.extend((of_exec.is_none() && !exec.is_empty()).then(|| {
        "`exec` is not kubectl, so it has to name the pods' context, namespace and container itself".into()
    }));
    findings.warnings.extend(switched.map(|first| {
        format!("this fleet stays in the context {first}, which is no longer kubectl's current one; give `command` a --context")
    }));
    kubectl.mark(&mut findings.nodes, cluster);
    if mapping.zone.is_none() && inventory.defaults.zone.is_none() {
        let known = known.iter().filter_map(|it| it.pod.as_ref()?.machine.clone().zip(it.zone.clone()));
        kubectl.find_zones(&mut findings, &known.collect()).await;
    }
    Ok(Ok(findings))
}

pub(super) async fn output_of(words: &[String], folder: &Path, limit: Duration) -> Result<String, Invalid> {
    let mut command = tokio::process::Command::new(&words[0]);
    command.args(&words[1..]).current_dir(folder).stdin(Stdio::null()).kill_on_drop(true);
    let output = tokio::time::timeout(limit, command.output())
        .await
        .map_err(|_| Invalid(format!("no answer in {}", Period(limit))))?
        .map_err(|error| Invalid(error.to_string()))?;
    if !output.status.success() {
        let said = text::without_passwords(String::from_utf8_lossy(&output.stderr).trim().into());
        return Err(Invalid(format!("{} {said:.300}", output.status).trim_end().into()));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

fn save(answer: &Answer, cache: &Path) -> std::io::Result<()> {
    let folder = cache.parent().unwrap_or(cache);
    private::folder(folder)?;
    let mut file = private::temporary(folder)?;
    file.write_all(&serde_json::to_vec(answer)?)?;
    file.persist(cache)?;
    Ok(())
}
