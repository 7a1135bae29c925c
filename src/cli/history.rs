//! The commands about a store's changes, which reach no node: `changes`, `log`, `report` and `prune`.

use std::{collections::BTreeSet, num::NonZeroUsize};

use futures::StreamExt;
use jiff::{Span, Timestamp, tz::TimeZone};
use serde_json::json;

use super::{
    exit::{Ending, Error, Exit},
    inspect::unless_stopped,
    wiring::Shell,
};
use crate::{
    engine,
    journal::{Catalog, Key, prune},
    model::{ChangeId, Event, Holder, HolderRole, RowFilter, text},
    view::{self, changes::Overview},
};

/// How many changes that are over go on a page.
const PAGE: usize = 20;

/// The store, and which of its changes are meant: the inventory's, or with none all in the state folder.
async fn open(shell: &Shell) -> Result<(Catalog, impl Fn(&Key) -> bool), Error> {
    let inventory =
        shell.global.inventory.as_ref().map(|_| shell.load()).transpose()?.map(|(inventory, _)| inventory);
    if let Some(inventory) = &inventory {
        shell.warn_of_local_changes(inventory).await?;
    }
    let catalog = Catalog::new(shell.store(inventory.as_ref())?);
    Ok((catalog, move |key: &Key| inventory.as_ref().is_none_or(|inventory| inventory.name == key.fleet)))
}

pub async fn changes(shell: &Shell, page: NonZeroUsize, all: bool) -> Ending {
    let ((catalog, is_meant), now) = (open(shell).await?, shell.world.clock().now());
    let (mut known, mut over) = (catalog.current(&is_meant).await?, catalog.history(&is_meant).await?);
    over.retain(|(key, _)| known.binary_search_by(|it| it.key.cmp(key)).is_err());
    over.drain(..over.len().min((page.get() - 1).saturating_mul(PAGE)));
    let older = if all { 0 } else { over.split_off(over.len().min(PAGE)).len() };
    known.retain(|_| page.get() == 1);
    known.extend(catalog.known(over).await?);
    known.sort_by(|a, b| a.key.cmp(&b.key));
    let shown: Vec<_> = known.iter().map(|known| Overview::new(known, now)).collect();
    shell.console.answer(&json!({"changes": shown, "older": older}), || {
        let more = (older > 0).then(|| {
            format!(
                "{} not shown: give --page {} or --all\n",
                text::count(older, "older change"),
                page.get() + 1
            )
        });
        view::changes::render(&shown, now) + &more.unwrap_or_default()
    });
    Ok(Exit::done_if(known.iter().all(|known| known.change.is_ok())))
}

fn ago(now: Timestamp, age: Span) -> Timestamp {
    now.to_zoned_datetime(TimeZone::UTC).checked_sub(age).map_or(Timestamp::MIN, |then| then.timestamp())
}

pub async fn log(shell: &Shell, patterns: &[String], age: Span) -> Ending {
    let ((catalog, is_meant), since) = (open(shell).await?, ago(shell.world.clock().now(), age));
    let rows = |word: &String| match word.starts_with('@') {
        true => Ok(shell.load()?.0.row_filter(word)?),
        false => Ok(RowFilter(vec![word.parse()?])),
    };
    let filters = patterns.iter().map(rows).collect::<Result<Vec<_>, Error>>()?;
    let filter = (!filters.is_empty()).then(|| RowFilter::joined(&filters));
    let (mut entries, mut unreadable) = (Vec::new(), Vec::new());
    let read = catalog.replays_since(since, is_meant).await?.for_each(|replay| {
        match replay {
            Ok(replay) => entries.extend(view::log::entries(&replay, since, filter.as_ref())),
            Err(error) => unreadable.push(error.to_string()),
        }
        std::future::ready(())
    });
    unless_stopped(shell, read).await?;
    entries.sort_by_key(|it| it.at);
    let document = json!({"since": since, "entries": entries, "unreadable": unreadable});
    shell.console.answer(&document, || view::log::render(&entries, since));
    unreadable.iter().for_each(|why| shell.console.remark(&format!("NOT shown: {why}")));
    Ok(Exit::done_if(unreadable.is_empty()))
}

pub async fn report(shell: &Shell, id: &ChangeId) -> Ending {
    let (catalog, is_meant) = open(shell).await?;
    let named = catalog.named(id).await?;
    let found = match named.iter().filter(|known| is_meant(&known.key)).collect::<Vec<_>>()[..] {
        [only] => only,
        [] => return Err(engine::unknown_change(id, &catalog.history(is_meant).await?).into()),
        _ => return Err(Exit::Usage.because(format!("several fleets have a change {id}; name one with -i"))),
    };
    let replay = catalog.replay(&found.key).await?;
    let verifies = catalog.verifies(found).await?;
    let in_runs = replay.records.iter().filter_map(|record| match &record.event {
        Event::Verified { verification } => Some(verification),
        _ => None,
    });
    let all_verifies = BTreeSet::from_iter(in_runs.chain(&verifies));
    let records = Vec::from_iter(replay.records.iter().flat_map(|record| view::json::lines(None, record)));
    let document = json!({"change": Overview::new(found, shell.world.clock().now()), "records": records, "verifies": all_verifies, "failed_verifies": found.listing.failed});
    shell.console.answer(&document, || view::markdown::render(&replay, &found.listing, &verifies));
    Ok(Exit::Done)
}

pub async fn prune(shell: &Shell, age: Span, dry_run: bool) -> Ending {
    let ((catalog, is_meant), now) = (open(shell).await?, shell.world.clock().now());
    let cutoff = ago(now, age);
    let listed = catalog.history(is_meant).await?;
    let prune::Outcome { changes: mut old, mut errors } =
        unless_stopped(shell, prune::closed_before(&catalog, &listed, cutoff)).await?;
    if !dry_run && !old.is_empty() {
        let action = format!(
            "About to delete {} for good, with their evidence: {}",
            text::count(old.len(), "closed change"),
            text::some_of(old.iter().map(|(key, _)| &key.id), 6)
        );
        shell.confirm(&action, "changes", old.len()).await?;
        // As a watcher, it takes no change from anybody; and it keeps none for longer than a moment.
        let by = Holder {
            operator: shell.world.operator(),
            pid: shell.world.pid(),
            doing: HolderRole::Watch,
            since: now,
            takes_over: None,
        };
        let deleted = unless_stopped(shell, prune::delete(&catalog, &old, &by)).await?;
        old = deleted.changes;
        errors.extend(deleted.errors);
    }
    let (ids, kept) = (
        Vec::from_iter(old.iter().map(|(key, _)| &key.id)),
        Vec::from_iter(errors.iter().map(ToString::to_string)),
    );
    shell.console.answer(&json!({"changes": ids, "deleted": !dry_run, "errors": kept}), || {
        let kept = String::from_iter(kept.iter().map(|why| text::clean(&format!("kept: {why}")) + "\n"));
        let (verb, count) =
            (if dry_run { "would delete" } else { "deleted" }, text::count(ids.len(), "change"));
        format!("{kept}{verb} {count} closed before {}\n", text::utc(cutoff))
    });
    Ok(Exit::done_if(errors.is_empty()))
}
