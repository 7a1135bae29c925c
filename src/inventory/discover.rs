//! Runs the `[discovery]` command, and keeps its last good answer for when the source is down.

use std::{io::Write, path::Path, process::Stdio};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{
    Discovery, Format, Inventory, Mapping,
    import::{Findings, Found, find},
};
use crate::model::{Invalid, text};
use crate::model::{Zone, range};

#[derive(Serialize, Deserialize)]
struct Answer {
    at: Timestamp,
    command: Vec<String>,
    nodes: Vec<Found>,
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
    let fresh = ask(&discovery, &folder.unwrap_or(".".into())).await;
    let failure = match fresh.and_then(|found| Ok((inventory.clone().with_discovered(&found.nodes)?, found)))
    {
        Ok((mut merged, Findings { nodes, mut warnings, unusable, .. })) => {
            merged.lists_every_pod = discovery.format == Format::Pods && unusable == 0;
            let zoneless = nodes
                .iter()
                .filter(|found| found.zone.is_none() && merged.nodes[&found.name].zone == Zone::default());
            let zoneless = range::fold(zoneless.map(|found| &found.name));
            warnings.extend(
                (!zoneless.is_empty())
                    .then(|| format!("{zoneless}: no zone is found, so it is `{}`", Zone::default())),
            );
            let answer = Answer { at: Timestamp::now(), command: discovery.command, nodes };
            let unsaved = keep.then(|| save(&answer, cache).err()).flatten();
            let trouble = unsaved
                .map(|error| format!("cannot keep the discovered nodes in {}: {error}", cache.display()));
            let omissions = warnings.iter().map(|warning| format!("discovery: {warning}")).collect();
            return Ok(Discovered { inventory: merged, trouble, omissions });
        }
        Err(failure) => format!("discovery ({}) failed: {failure}", discovery.command[0]),
    };
    let kept = std::fs::read(cache).ok().and_then(|bytes| serde_json::from_slice::<Answer>(&bytes).ok());
    let Some(answer) = kept.filter(|answer| answer.command == discovery.command) else {
        return Err(Invalid(format!("{failure}; there is no earlier answer to use")));
    };
    let age = text::about(text::between(answer.at, Timestamp::now()));
    let warning = format!("{failure}; using its last good answer, {age} old");
    Ok(Discovered::without_answer(inventory.with_discovered(&answer.nodes)?, Some(warning)))
}

async fn ask(discovery: &Discovery, folder: &Path) -> Result<Findings, Invalid> {
    let mut command = tokio::process::Command::new(&discovery.command[0]);
    command.args(&discovery.command[1..]).current_dir(folder).stdin(Stdio::null()).kill_on_drop(true);
    let output = tokio::time::timeout(discovery.timeout.0, command.output())
        .await
        .map_err(|_| Invalid(format!("no answer in {}", discovery.timeout)))?
        .map_err(|error| Invalid(error.to_string()))?;
    if !output.status.success() {
        let said: String = String::from_utf8_lossy(&output.stderr).trim().chars().take(300).collect();
        return Err(Invalid(format!("{} {said}", output.status).trim_end().into()));
    }
    let mapping = Mapping {
        zone: discovery.zone_from.clone(),
        role: discovery.role_from.clone(),
        host: discovery.host_from.clone(),
    };
    find(discovery.format, &String::from_utf8_lossy(&output.stdout), &mapping, true)
}

fn save(answer: &Answer, cache: &Path) -> std::io::Result<()> {
    let folder = cache.parent().unwrap_or(cache);
    std::os::unix::fs::DirBuilderExt::mode(&mut std::fs::DirBuilder::new(), 0o700)
        .recursive(true)
        .create(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&serde_json::to_vec(answer)?)?;
    file.persist(cache)?;
    Ok(())
}
