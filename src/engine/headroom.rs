//! A hold outlasts the traffic that it was planned for. This says when what is left cannot carry the load, and does
//! nothing about it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio::time::Instant;

use super::{Context, sampling};
use crate::{
    change::Change,
    events::{NodeNews, RunNews},
    model::{Node, NodeName, Observation, Sample, text},
    plan::capacity::{Burdens, Carrier, Part},
};

const LOOK_EVERY: Duration = Duration::from_secs(3);
const REPEAT_EVERY: Duration = Duration::from_secs(30);

/// Never returns. `attended` gives the changes whose nodes this process is reading anyway.
pub async fn keep_watch<T>(cx: &Context, attended: impl Fn() -> Vec<Arc<Change>>) -> T {
    let (mut samples, mut full_before, mut said) =
        (BTreeMap::<NodeName, Sample>::new(), BTreeSet::new(), None::<Instant>);
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        let changes = attended();
        look(cx, &changes, &mut samples).await;
        let inventory = cx.inventory();
        let measured = BTreeMap::from_iter(samples.iter().map(|(name, it)| (name, it.measured())));
        let mut burdens = Burdens::of(inventory.site(), measured.iter().map(|(name, it)| (*name, it)));
        let (roles, standing_in) = (roles_with_nodes_out(&changes), standing_in(&changes, &samples));
        let is_of_such_a_role =
            |node: &NodeName| inventory.nodes.get(node).is_some_and(|it| roles.contains(&it.role));
        burdens.0.retain(|it, burden| {
            burden.limit.is_some() && (standing_in.contains(it) || it.node().is_some_and(is_of_such_a_role))
        });
        let headroom = burdens.0.values().filter_map(|it| it.headroom()).reduce(f64::min);
        cx.sink.run(RunNews::Headroom(headroom));
        burdens.0.retain(|_, it| it.headroom() <= Some(0.0));
        // One look may have met a burst.
        let lasting = burdens.0.iter().filter(|(it, _)| full_before.contains(*it)).map(|(it, burden)| {
            let on = it.node().map(|node| format!("on {node}, ")).unwrap_or_default();
            format!("{on}{it} has {}", it.amount(burden.before, burden.limit.unwrap_or_default()))
        });
        let lasting = Vec::from_iter(lasting);
        if !lasting.is_empty() && said.is_none_or(|at| at.elapsed() >= REPEAT_EVERY) {
            said = Some(Instant::now());
            cx.sink.alarm(None, format!("NO HEADROOM, and the holds stay: {}", text::some_of(lasting, 3)));
        }
        full_before = burdens.0.into_keys().collect();
    }
}

fn roles_with_nodes_out(changes: &[Arc<Change>]) -> BTreeSet<&crate::model::Role> {
    let members = changes.iter().flat_map(|it| it.members.values());
    members.filter(|it| it.outage.is_some()).map(|it| &it.node.role).collect()
}

/// The servers that serve where a change holds a row.
fn standing_in(changes: &[Arc<Change>], samples: &BTreeMap<NodeName, Sample>) -> BTreeSet<Carrier> {
    let held =
        BTreeSet::from_iter(changes.iter().flat_map(|it| it.held()).map(|(node, id, _)| (node, &id.backend)));
    let mut all = BTreeSet::new();
    for (node, backend) in held {
        let rows = samples.get(node).into_iter().flat_map(|it| it.later.backend(backend));
        for (id, _) in rows.filter(|(_, row)| row.usable()) {
            all.extend([
                Carrier::Server(id.server.clone()),
                Carrier::On(node.clone(), Part::Row(id.clone())),
            ]);
        }
    }
    all
}

/// Other nodes are read only if their load counts: for a server's limit, or beside nodes that are shut down.
async fn look(cx: &Context, changes: &[Arc<Change>], samples: &mut BTreeMap<NodeName, Sample>) {
    let (inventory, roles) = (cx.inventory(), roles_with_nodes_out(changes));
    let members = changes.iter().flat_map(|it| it.members.values());
    let members = BTreeMap::from_iter(members.map(|it| (&it.node.name, &it.node)));
    let sums_servers = inventory.capacity.servers.globs().next().is_some() && !changes.is_empty();
    let counts =
        |node: &&Node| !members.contains_key(&node.name) && (sums_servers || roles.contains(&node.role));
    let others = Vec::from_iter(inventory.nodes.values().filter(counts).cloned());
    let read = cx.fleet.survey(&others).await;
    for node in &others {
        sampling::let_go(cx, node);
        cx.sink.node(node, NodeNews::NotInvolved);
    }
    let own = members.values().filter_map(|it| Some((&it.name, cx.fleet.remote(it).worker.last()?)));
    let read = read.iter().filter_map(|(name, it)| Some((name, Observation::snapshot(it)?.clone())));
    let mut before = std::mem::take(samples);
    for (name, now) in own.chain(read) {
        let sample = match before.remove(name) {
            Some(old) if now.is_partly_old || text::between(old.later.at, now.at) < LOOK_EVERY / 3 => old,
            old => Sample::new(old.map(|it| it.later), now),
        };
        samples.insert(name.clone(), sample);
    }
}
