//! What a step will need beside HAProxy: its commands, and Prometheus. Nothing of theirs is run.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::{join_all, join3};

use crate::{
    engine::{
        Context, gates,
        programs::{self, Lack},
    },
    model::{Action, Node, Runbook, range},
};

#[derive(Default)]
pub struct Lacks {
    pub refusals: Vec<String>,
    pub warnings: Vec<String>,
}

impl Lacks {
    fn add(&mut self, lack: &Lack, what: &str, place: &str) {
        let list = if lack.is_certain { &mut self.refusals } else { &mut self.warnings };
        list.push(format!("{what} {} {place}", lack.what));
    }
}

pub async fn of_each_step(cx: &Context, runbook: &Runbook) -> Vec<Lacks> {
    let (inventory, actions) = (cx.inventory(), Vec::from_iter(runbook.steps.iter().map(|it| &it.action)));
    let nodes_of =
        |action: &Action| action.selection().map(|(select, _)| inventory.select(select)).unwrap_or_default();
    let mut by_node = BTreeMap::<_, (Node, BTreeSet<String>)>::new();
    for action in &actions {
        let commands = on_its_nodes(action);
        for node in nodes_of(action).into_iter().filter(|node| node.has_shell() && !commands.is_empty()) {
            let (_, all) = by_node.entry(node.name.clone()).or_insert((node, BTreeSet::new()));
            all.extend(commands.iter().copied().cloned());
        }
    }
    let on_nodes = cx.fleet.each(by_node.values().map(|(node, _)| node), |remote| {
        let commands = by_node[&remote.node.name].1.clone();
        async move { programs::lacking_on(&remote, commands).await }
    });
    let here = programs::lacking(
        actions.iter().flat_map(|it| it.commands_here()).cloned().collect(),
        false,
        async |script| {
            cx.fleet.network.run_here(&cx.setting.get().here(&script), &[], cx.fleet.timeout * 2).await
        },
    );
    let queries = actions.iter().filter_map(|it| it.options()).flat_map(|it| &it.gate_queries);
    let queries = BTreeSet::from_iter(queries.filter(|_| inventory.prometheus.is_some()));
    let asked = queries
        .into_iter()
        .map(async |query| (query, gates::is_answered(cx, query, cx.fleet.timeout * 2).await));
    let (on_nodes, here, asked) = join3(on_nodes, here, join_all(asked)).await;

    let of_step =
        |action: &&Action| {
            let mut lacks = Lacks::default();
            for command in action.commands_here() {
                here.get(command).inspect(|lack| lacks.add(lack, &format!("`{command}`"), "on this machine"));
            }
            for command in on_its_nodes(action) {
                let nodes = nodes_of(action);
                let lacking =
                    nodes.iter().filter_map(|it| Some((&it.name, on_nodes.get(&it.name)?.get(command)?)));
                range::by_text(lacking).iter().for_each(|(nodes, lack)| {
                    lacks.add(lack, &format!("`{command}`"), &format!("on {nodes}"))
                });
            }
            let its_own = asked
                .iter()
                .filter(|(query, _)| action.options().is_some_and(|it| it.gate_queries.contains(query)));
            lacks.refusals.extend(its_own.filter_map(|(query, answer)| {
                Some(format!("the query `{query}` {}", answer.as_ref().err()?))
            }));
            lacks
        };
    actions.iter().map(of_step).collect()
}

fn on_its_nodes(action: &Action) -> Vec<&String> {
    match action {
        Action::Roll { order } if action.selection().is_some_and(|(_, whole)| whole) => order.commands(),
        _ => Vec::new(),
    }
}
