//! What a run needs beside its nodes: the store, discovery, Prometheus and the list of signers.

use super::Seen;
use crate::{
    engine::{Context, gates},
    journal::{Condition, Usage},
    model::{Severity, Topic, text},
    runbook::approvals,
};

const MAKE_ROOM: &str = "no run can begin without it; `hafleet prune` deletes old changes, and a full etcd then needs \
    `etcdctl compact`, `defrag` and `alarm disarm`";

pub async fn examine(cx: &Context) -> Vec<Seen> {
    let (mut seen, prometheus) = futures::future::join(store(cx), prometheus(cx)).await;
    seen.extend(prometheus);
    seen.extend(cx.inventory().may_lack_nodes().then(|| {
        let fix = "correct [discovery] as its warning says; until then `verify --holding` fails";
        (Severity::Error, Topic::Discovery, "the list of nodes is old or incomplete".into(), fix)
    }));
    seen.extend(cx.inventory().approvals.as_ref().map(|settings| {
        let fix = "correct [approvals]; until then no plan can be applied";
        match approvals::signer_lines(settings) {
            Err(error) => (Severity::Error, Topic::Approvals, error.to_string(), fix),
            Ok(lines) => {
                let finding = format!(
                    "a plan needs {}, and {} listed",
                    text::count(settings.required.get(), "approval"),
                    match lines {
                        1 => "1 key is".into(),
                        lines => format!("{lines} keys are"),
                    }
                );
                match lines < settings.required.get() {
                    true => (
                        Severity::Warning,
                        Topic::Approvals,
                        finding,
                        "only a certificate authority's key counts for several people",
                    ),
                    false => (Severity::Ok, Topic::Approvals, finding, ""),
                }
            }
        }
    }));
    seen
}

async fn store(cx: &Context) -> Vec<Seen> {
    let Condition { place, members } = match cx.catalog.store.condition().await {
        Ok(condition) => condition,
        Err(error) => {
            let error = error.to_string();
            let fix = if error.contains("space") {
                MAKE_ROOM
            } else {
                "no run can begin without it; check [store] or --state-dir"
            };
            return vec![(Severity::Error, Topic::Store, error, fix)];
        }
    };
    let mut seen = Vec::new();
    for (member, usage) in members {
        let is_tight =
            |Usage { used, limit }: &Usage| limit.saturating_sub(*used) < (limit / 5).min(500 << 20);
        seen.extend(match usage {
            Err(why) => Some((
                Severity::Warning,
                Topic::Store,
                format!("{member} does not answer: {why}"),
                "the other members serve",
            )),
            Ok(usage) => usage.filter(is_tight).map(|Usage { used, limit }| {
                let severity = if used < limit { Severity::Warning } else { Severity::Error };
                let free = limit.saturating_sub(used) as f64 / 1e6;
                (severity, Topic::Store, format!("{place}: {member} has only {free:.1} MB free"), MAKE_ROOM)
            }),
        });
    }
    let known = cx.catalog.current(|key| key.fleet == cx.inventory().name).await;
    let unreadable = known
        .map_or_else(|error| vec![error], |all| all.into_iter().filter_map(|it| it.change.err()).collect());
    let fix = "no new step can begin until it can be read, or has been moved away";
    seen.extend(unreadable.iter().map(|error| (Severity::Error, Topic::Store, error.to_string(), fix)));
    if seen.is_empty() {
        seen.push((Severity::Ok, Topic::Store, format!("changes can be written to {place}"), ""));
    }
    seen
}

async fn prometheus(cx: &Context) -> Option<Seen> {
    cx.inventory().prometheus.as_ref()?;
    Some(match gates::is_answered(cx, "vector(1)", cx.fleet.timeout * 2).await {
        Ok(()) => (Severity::Ok, Topic::Prometheus, "it answers queries".into(), ""),
        Err(why) => {
            let fix =
                "correct [prometheus], or set HAFLEET_PROMETHEUS_TOKEN; until then every --gate-query fails";
            (Severity::Error, Topic::Prometheus, format!("a query {why}"), fix)
        }
    })
}
