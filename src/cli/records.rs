//! The commands that end a change or move it: `release`, `unpin` and `migrate`.

use std::collections::BTreeMap;

use serde_json::json;

use super::{
    args::{Lock, Select},
    exit::{Ending, Exit},
    wiring::{Nodes, Shell},
};
use crate::{
    change::Hold,
    decide::verdict::{Problem, Verdict},
    engine,
    inventory::SelectError,
    journal::Files,
    model::{ChangeId, Field, NodeName, range, text},
};

pub async fn release(shell: &Shell, id: &ChangeId, gone: &[NodeName], lock: &Lock, dry_run: bool) -> Ending {
    let cx = shell.wire(Nodes::Recorded).await?;
    shell.take_over(&cx, id, lock, dry_run).await?;
    let change = cx.find(id).await?.change?;
    if let Some(stranger) = gone.iter().find(|node| !change.members.contains_key(node)) {
        return Err(
            SelectError::no_match("node of the change", stranger.as_ref(), change.members.keys()).into()
        );
    }
    let members =
        || change.members.values().filter(|member| gone.is_empty() || gone.contains(&member.node.name));
    let mut stays = Vec::new();
    let mut say = |what: &str, applies: fn(&crate::change::Member) -> bool| {
        let nodes = range::fold(members().filter(|member| applies(member)).map(|member| &member.node.name));
        stays.extend((!nodes.is_empty()).then(|| format!("{what} on {nodes}")));
    };
    say("rows stay out of service until the next reload", |member| member.holds.all().any(Hold::is_out));
    say("agent checks stay off until the next reload", |member| {
        member.holds.of(Field::Agent).values().any(Hold::is_live)
    });
    say("entries stay as they are until the next reload", |member| member.entries.live().next().is_some());
    say("weights stay as they are until the next reload", |member| member.holds.weights().next().is_some());
    say("HAProxy stays stopped or out of rotation", |member| member.outage.is_some());
    say("config management stays paused", |member| member.config_paused.is_some());
    let what = if gone.is_empty() { id.to_string() } else { format!("{} from {id}", range::fold(gone)) };
    if !change.is_closed() {
        let listed: String = stays.iter().map(|line| format!("\n  {line}")).collect();
        shell.console.remark(&format!(
            "Releasing {what} in fleet {}. It cannot be restored afterwards.{listed}",
            change.fleet
        ));
    }
    let mut ended = engine::Released { verdict: Verdict::default(), is_done: true };
    if !dry_run && !change.is_closed() {
        shell
            .confirm(&format!("release {what} of fleet {}", change.fleet), "nodes", members().count())
            .await?;
        ended = engine::release(&cx, &change, gone).await?;
    }
    let (pins_left, released) = (ended.verdict.summary(), ended.is_done && !dry_run);
    shell.console.answer(
        &json!({"change": id, "released": released, "stays": stays, "pins_left": pins_left}),
        || {
            let left = remaining(&pins_left);
            if released { format!("{left}released {what}\n") } else { left }
        },
    );
    Ok(if ended.is_done { Exit::Done } else { ended.verdict.outcome().into() })
}

fn remaining(pins_left: &BTreeMap<NodeName, String>) -> String {
    range::by_text(pins_left)
        .iter()
        .map(|(nodes, why)| text::clean(&format!("pins remain on {nodes}: {why}")) + "\n")
        .collect()
}

pub async fn unpin(shell: &Shell, id: &ChangeId, select: &Select, dry_run: bool) -> Ending {
    let cx = shell.wire(Nodes::Selected { dry_run }).await?;
    let inventory = cx.inventory();
    let orphans = engine::orphans(&cx, id, inventory.select(&select.filter(&inventory)?)).await?;
    let found: BTreeMap<_, _> =
        orphans.nodes.iter().filter_map(|(node, it)| Some((node.clone(), it.rows.clone().ok()?))).collect();
    let listed: String = range::by_text(found.iter().map(|(node, rows)| (node, text::some_of(rows, 6))))
        .iter()
        .map(|(nodes, rows)| format!("\n  {rows} on {nodes}"))
        .collect();
    if !found.is_empty() {
        shell.console.remark(&format!(
            "No journal in this store accounts for these pins of {id}:{listed}\nThe rows stay as they are until the next reload; `hafleet ready` returns them through their checks."
        ));
    }
    let verdict = if dry_run || found.is_empty() {
        let unread = orphans
            .nodes
            .into_iter()
            .filter_map(|(node, it)| Some((node, vec![Problem::Unknown(it.rows.err()?)])));
        Verdict(unread.collect())
    } else {
        shell.confirm(&format!("unpin {id} in fleet {}", inventory.name), "nodes", found.len()).await?;
        engine::unpin(&cx, orphans).await?
    };
    let pins_left = verdict.summary();
    let cleared = if dry_run { 0 } else { found.keys().filter(|node| !pins_left.contains_key(node)).count() };
    shell.console.answer(
        &json!({"change": id, "orphans": found, "nodes_cleared": cleared, "pins_left": pins_left}),
        || {
            format!(
                "{}removed the orphan pins of {id} from {}\n",
                remaining(&pins_left),
                text::count(cleared, "node")
            )
        },
    );
    Ok(verdict.outcome().into())
}

pub async fn migrate(shell: &Shell, id: &ChangeId) -> Ending {
    let cx = shell.wire(Nodes::Recorded).await?;
    if cx.inventory().store.is_none() || shell.global.local_store {
        return Err(
            Exit::Usage.because("there is nowhere to move to: the inventory needs a [store] with etcd")
        );
    }
    let kept = engine::migrate(&cx, &Files::new(&shell.state_folder()?), id).await?;
    let text = || {
        format!(
            "{id} is now in etcd; its file is kept as {}. Start any watcher of it again.\n",
            kept.display()
        )
    };
    shell.console.answer(&json!({"change": id, "kept": kept.to_string_lossy()}), text);
    Ok(Exit::Done)
}
