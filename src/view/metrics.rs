//! The board as Prometheus metrics.

use jiff::Timestamp;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, text},
    metrics::MetricType,
    registry::Registry,
};

use crate::{
    events::{Activity, GateState},
    view::{Board, Condition, NodeView},
};

type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
struct Metric {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    samples: Vec<(Labels, f64)>,
}

impl Collector for Metric {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let mut family = encoder.encode_descriptor(self.name, self.help, None, self.kind)?;
        for (labels, value) in &self.samples {
            let mut sample = family.encode_family(labels)?;
            match self.kind {
                MetricType::Counter => sample.encode_counter::<Labels, _, f64>(value, None)?,
                _ => sample.encode_gauge(value)?,
            }
        }
        Ok(())
    }
}

pub fn render(board: &Board, now: Timestamp) -> String {
    use MetricType::{Counter, Gauge};
    let mut registry = Registry::default();
    let fleet = || ("fleet", board.fleet.to_string());
    let mut add = |name, kind, help, samples| {
        registry.register_collector(Box::new(Metric { name, help, kind, samples }))
    };
    let per_node = |value: &dyn Fn(&NodeView) -> f64| {
        board
            .nodes
            .iter()
            .map(|(name, view)| {
                (vec![fleet(), ("node", name.to_string()), ("zone", view.zone.to_string())], value(view))
            })
            .collect()
    };
    let flag = |set: bool| f64::from(u8::from(set));
    let unknown = |view: &NodeView| board.is_unknown(view, now);
    let reached = |view: &NodeView| !matches!(view.activity, Activity::Waiting | Activity::Working(_));
    let held = |view: &NodeView| view.rows_held.saturating_sub(view.rows_off) as f64 * flag(!unknown(view));
    add("hafleet_rows_held", Gauge, "Rows just seen to be held", per_node(&held));
    let drifted = |view: &NodeView| view.rows_off as f64 * flag(!unknown(view) && reached(view));
    add("hafleet_rows_drifted", Gauge, "Rows just seen not to be as a change wants them", per_node(&drifted));
    add(
        "hafleet_rows_unknown",
        Gauge,
        "Rows of a change on a node that cannot be seen",
        per_node(&|view| view.rows_wanted as f64 * flag(unknown(view))),
    );
    let trouble = |view: &NodeView| flag(board.condition(view, now) < Condition::Working);
    add(
        "hafleet_node_trouble",
        Gauge,
        "1 if the node has failed, cannot be seen or is not held",
        per_node(&trouble),
    );
    add(
        "hafleet_weights_held",
        Gauge,
        "Rows whose weight a change has set, a ramp too",
        per_node(&|view| view.weights_held() as f64),
    );
    add(
        "hafleet_weights_drifted",
        Gauge,
        "Those of them just seen with another weight",
        per_node(&|view| view.weights_off as f64),
    );
    add(
        "hafleet_entries_held",
        Gauge,
        "Entries of maps and ACLs that a change holds",
        per_node(&|view| view.entries_held() as f64),
    );
    add(
        "hafleet_entries_drifted",
        Gauge,
        "Those of them just seen otherwise",
        per_node(&|view| view.entries_off as f64),
    );
    add(
        "hafleet_gate_failing",
        Gauge,
        "1 while a gate fails",
        vec![(vec![fleet()], flag(matches!(board.run.gate, GateState::Failing(_))))],
    );
    if let Some((done, of)) = board.run.batches {
        add("hafleet_roll_batches", Gauge, "Batches in the roll", vec![(vec![fleet()], of as f64)]);
        add(
            "hafleet_roll_batches_done",
            Gauge,
            "Those that have returned to service",
            vec![(vec![fleet()], done as f64)],
        );
    }
    add(
        "hafleet_headroom_ratio",
        Gauge,
        "The least share of a limit that is free among the servers and nodes that stand in for the holds",
        vec![(vec![fleet()], board.headroom.unwrap_or(1.0))],
    );
    add("hafleet_reloads", Counter, "New workers seen", per_node(&|view| view.reloads as f64));
    add("hafleet_repairs", Counter, "Times that holds were repaired", per_node(&|view| view.repairs as f64));
    add(
        "hafleet_exposure_seconds",
        Counter,
        "Upper bound on the time for which holds had lapsed",
        per_node(&|view| view.exposure_ms as f64 / 1000.0),
    );
    let seen = |view: &NodeView| view.seen.map_or(0.0, |seen| seen.as_millisecond() as f64 / 1000.0);
    add("hafleet_last_look_timestamp_seconds", Gauge, "When the node last answered", per_node(&seen));
    let overdue = board.changes.iter().map(|(id, expires)| {
        (vec![fleet(), ("change", id.to_string())], flag(expires.is_some_and(|at| at < now)))
    });
    add("hafleet_change_overdue", Gauge, "1 if an open change is past its expiry", overdue.collect());
    add(
        "hafleet_store_up",
        Gauge,
        "1 if every journal can be read and written",
        vec![(vec![fleet()], flag(board.store_error.is_none()))],
    );
    let mut out = String::new();
    text::encode(&mut out, &registry).expect("writing to a string cannot fail");
    out
}
