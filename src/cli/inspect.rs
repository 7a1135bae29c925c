//! The commands that only look at the fleet: `status`, `verify`, `doctor` and `nodes`.

use std::collections::BTreeMap;

use serde_json::json;

use super::{
    args::Select,
    exit::{Ending, Error, Exit},
    wiring::{Nodes, Shell},
};
use crate::{
    engine::{self, Context, Question, Refusal, Verified},
    events::RunNews,
    inventory::Inventory,
    model::{
        AddressFilter, ChangeId, Node, NodeName, Observation, Period, RowFilter, RowPattern, Severity, Words,
        range,
    },
    view::{self, health::Health, status::Status},
};

const SELECTED: Nodes = Nodes::Selected { dry_run: false };

/// Each word with the rows that it stands for.
pub fn resolve(inventory: &Inventory, words: &[String], addresses: &[AddressFilter]) -> Result<Words, Error> {
    let named = words.iter().map(|word| inventory.row_filter(word)).collect::<Result<Vec<_>, _>>()?;
    let placed = Vec::from_iter(addresses.iter().map(|address| RowFilter(vec![RowPattern::At(*address)])));
    let names = words
        .iter()
        .zip(&named)
        .map(|(word, filter)| (word.clone(), RowFilter::joined([filter].into_iter().chain(&placed))));
    let places = addresses
        .iter()
        .zip(&placed)
        .map(|(address, filter)| (address.to_string(), RowFilter::joined(named.iter().chain([filter]))));
    Ok(places.chain(names).collect())
}

pub async fn unless_stopped<T>(shell: &Shell, work: impl Future<Output = T>) -> Result<T, Error> {
    Ok(shell.signals.stop.run_until_cancelled(work).await.ok_or(Refusal::Interrupted)?)
}

/// A node that is down on purpose must not be taken for a broken one, and started.
async fn name_shutdowns(shell: &Shell, cx: &Context) {
    let known = cx.catalog.current(|key| key.fleet == cx.inventory().name).await.unwrap_or_default();
    for change in known.into_iter().filter_map(|known| known.change.ok()) {
        let down = range::fold(
            change.members.iter().filter(|(_, member)| member.outage.is_some()).map(|(name, _)| name),
        );
        if !down.is_empty() {
            shell.console.remark(&format!(
                "note: the open change {} has shut down {down}; do not start them by hand",
                change.id
            ));
        }
    }
}

/// Reads the nodes, and refuses a word that matches nothing when every node could be read.
pub async fn survey(
    shell: &Shell,
    cx: &Context,
    nodes: &[Node],
    words: &[(String, RowFilter)],
) -> Result<(BTreeMap<NodeName, Observation>, Exit), Error> {
    let observations = unless_stopped(shell, cx.fleet.survey(nodes)).await?;
    let complete = observations.values().all(|observation| observation.snapshot().is_some());
    if complete {
        engine::every_word_matches(words, observations.values())?;
    } else {
        name_shutdowns(shell, cx).await;
    }
    Ok((observations, Exit::done_if(complete)))
}

pub async fn status(
    shell: &Shell,
    patterns: &[String],
    addresses: &[AddressFilter],
    select: &Select,
    live: bool,
    show_addresses: bool,
) -> Ending {
    let cx = shell.wire(SELECTED).await?;
    let inventory = cx.inventory();
    let (nodes, words) =
        (inventory.select(&select.filter(&inventory)?), resolve(&inventory, patterns, addresses)?);
    let filter = RowFilter::joined(words.iter().map(|(_, filter)| filter));
    let mut on_screen = live && shell.console.has_screen();
    loop {
        let (observations, exit) = survey(shell, &cx, &nodes, &words).await?;
        if std::mem::take(&mut on_screen) {
            cx.sink.run(RunNews::Title("status".into()));
            shell.open_screen(&cx, true).await;
            engine::observe(&cx, &nodes).await;
            shell.console.close_screen().await;
            continue;
        }
        let known = cx.catalog.current(|key| key.fleet == inventory.name).await.unwrap_or_else(|error| {
            shell.console.remark(&format!("warning: holds are not shown: {error}"));
            Vec::new()
        });
        let status = Status::new(
            &inventory.name,
            &observations,
            &filter,
            &known,
            show_addresses || !addresses.is_empty(),
        );
        shell.console.answer(&status, || status.render(shell.global.full));
        if !live || cx.stop.is_cancelled() {
            return Ok(exit);
        }
        unless_stopped(shell, tokio::time::sleep(std::time::Duration::from_secs(2))).await?;
    }
}

pub async fn health(
    shell: &Shell,
    patterns: &[String],
    addresses: &[AddressFilter],
    select: &Select,
    length: std::time::Duration,
) -> Ending {
    let cx = shell.wire(SELECTED).await?;
    let inventory = cx.inventory();
    let (nodes, words) =
        (inventory.select(&select.filter(&inventory)?), resolve(&inventory, patterns, addresses)?);
    let samples = unless_stopped(shell, engine::sampling::take(&cx, &nodes, length)).await?;
    let read = Vec::from_iter(samples.values().flatten().map(|it| Observation::Up(it.later.clone())));
    if read.len() == nodes.len() {
        engine::every_word_matches(&words, read.iter())?;
    } else {
        name_shutdowns(shell, &cx).await;
    }
    let filter = RowFilter::joined(words.iter().map(|(_, filter)| filter));
    let health = Health::new(&inventory.name, inventory.site(), &samples, &filter, Period(length));
    shell.console.answer(&health, || health.render(shell.global.full));
    Ok(Exit::done_if(read.len() == nodes.len()))
}

pub async fn verify(
    shell: &Shell,
    id: Option<ChangeId>,
    holding: bool,
    no_traffic: &[String],
    addresses: &[AddressFilter],
) -> Ending {
    let cx = shell
        .wire(if no_traffic.is_empty() && addresses.is_empty() { Nodes::Recorded } else { SELECTED })
        .await?;
    let mut question =
        Question { change: None, holding, no_traffic: resolve(&cx.inventory(), no_traffic, addresses)? };
    if let Some(id) = id {
        question.change = Some(cx.find(&id).await?.change?);
    }
    unless_stopped(shell, answer(shell, &cx, &question)).await?
}

pub async fn answer(shell: &Shell, cx: &Context, question: &Question) -> Ending {
    let Verified { change, verdict, standing_by, elsewhere } = engine::verify(cx, question).await?;
    let inventory = cx.inventory();
    let shown = view::verdict::Answer {
        fleet: &inventory.name,
        change: change.as_ref(),
        no_traffic: question.no_traffic.iter().map(|(word, _)| &word[..]).collect(),
        verdict: &verdict,
        standing_by: &standing_by,
        elsewhere,
    };
    shell.console.answer(&shown.json(), || shown.render());
    Ok(verdict.outcome().into())
}

pub async fn doctor(shell: &Shell, select: &Select) -> Ending {
    let cx = shell.wire(SELECTED).await?;
    let inventory = cx.inventory();
    let nodes = inventory.select(&select.filter(&inventory)?);
    let mut findings = unless_stopped(shell, engine::doctor::examine(&cx, &nodes)).await?;
    let environment = super::neighbours::environment();
    findings.extend(unless_stopped(shell, crate::outreach::examine(&inventory, &environment)).await?);
    findings.extend(unless_stopped(shell, super::pool::examine(shell, &inventory, &nodes)).await?);
    findings.sort_by_key(|finding| finding.severity);
    let ok = findings.iter().all(|finding| finding.severity != Severity::Error);
    shell.console.answer(&json!({"fleet": inventory.name, "ok": ok, "findings": findings}), || {
        view::findings::doctor(&findings)
    });
    name_shutdowns(shell, &cx).await;
    Ok(Exit::done_if(ok))
}

pub async fn nodes(shell: &Shell, select: &Select) -> Ending {
    let inventory = shell.inventory(SELECTED).await?;
    let nodes = inventory.select(&select.filter(&inventory)?);
    shell.console.answer(&json!({"fleet": inventory.name, "nodes": nodes}), || view::findings::nodes(&nodes));
    Ok(Exit::Done)
}
