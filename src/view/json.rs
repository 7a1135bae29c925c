//! Records as the events of the JSON stream and of `report --json`.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value as Json, json};

use crate::model::{ChangeId, EntryIntent, Event, Field, HoldId, Intent, Record, RowId, Value};

#[derive(Serialize)]
pub struct Line<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    change: Option<&'a ChangeId>,
    at: Timestamp,
    #[serde(flatten)]
    event: Worded<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Worded<'a> {
    AsItIs(&'a Event),
    ByField(Json),
}

/// The stream tells states, weights and ramps apart, and says nothing of a job's position.
pub fn lines<'a>(change: Option<&'a ChangeId>, Record { at, event }: &'a Record) -> Vec<Line<'a>> {
    let line = |event| Line { change, at: *at, event };
    let rows_of = |holds: &[HoldId], field| {
        Vec::from_iter(
            holds
                .iter()
                .filter(|id| id.field != Field::Agent && id.field.claimed_as() == field)
                .map(|id| id.row.clone()),
        )
    };
    let worded = match event {
        Event::EntryIntent { stage, node, worker, entries, load } => {
            let entry = |it: &EntryIntent| json!({"entry": it.row, "baseline": it.baseline, "from": it.from, "to": it.to});
            let entries = Vec::from_iter(entries.iter().map(entry));
            vec![
                json!({"event": "entry_intent", "stage": stage, "node": node, "worker": worker, "entries": entries, "load": load}),
            ]
        }
        Event::Intent { stage, node, worker, rows, load } => {
            let about = |event, rows: Vec<Json>| {
                json!({
                    "event": event,
                    "stage": stage,
                    "node": node,
                    "worker": worker,
                    "rows": rows,
                    "load": load,
                })
            };
            let muted =
                BTreeSet::from_iter(rows.iter().filter(|it| it.field() == Field::Agent).map(|it| &it.row));
            let of = |field| rows.iter().filter(move |it| it.field() == field);
            let mut all = vec![
                json!({
                    "event": "ramp",
                    "step": stage.step(),
                    "node": node,
                    "rows": BTreeMap::from_iter(rows.iter().filter_map(ramp)),
                }),
                about("weighing", of(Field::Weight).map(weighing).collect()),
                about("intent", of(Field::State).map(|it| state(it, muted.contains(&it.row))).collect()),
            ];
            all.retain(|it| has_rows(it) || (rows.is_empty() && it["event"] == "intent"));
            all
        }
        Event::Settled { node, holds } => [("settled", Field::State), ("weighed", Field::Weight)]
            .into_iter()
            .map(|(event, field)| json!({"event": event, "node": node, "rows": rows_of(holds, field)}))
            .filter(has_rows)
            .collect(),
        Event::MovedOn { node, holds } => vec![json!({
            "event": "vacated",
            "node": node,
            "rows": BTreeSet::from_iter(holds.iter().map(|id| &id.row)),
        })],
        Event::Left { node, hold, found: Value::State(found) } => {
            vec![json!({"event": "left", "node": node, "row": hold.row, "found": found})]
        }
        Event::Left { node, hold, found } => {
            vec![json!({"event": "weight_left", "node": node, "row": hold.row, "found": found.weight(0)})]
        }
        Event::Job { .. } | Event::Position { .. } => Vec::new(),
        _ => return vec![line(Worded::AsItIs(event))],
    };
    worded.into_iter().map(Worded::ByField).map(line).collect()
}

fn has_rows(event: &Json) -> bool {
    event["rows"] != json!([]) && event["rows"] != json!({})
}

fn state(intent: &Intent, mute_agent: bool) -> Json {
    let mut row = json!({
        "row": intent.row,
        "before": intent.before,
        "from": intent.from.admin(),
        "to": intent.to.admin(),
    });
    row["before"]["admin"] = json!(intent.baseline.admin());
    if mute_agent {
        row["mute_agent"] = json!(true);
    }
    with_back_to(row, intent)
}

fn weighing(intent: &Intent) -> Json {
    let configured = intent.before.configured_weight;
    with_back_to(
        json!({
            "row": intent.row,
            "baseline": intent.baseline.weight(configured),
            "configured": configured,
            "to": intent.to.weight(configured),
        }),
        intent,
    )
}

fn with_back_to(mut row: Json, intent: &Intent) -> Json {
    intent.back_to.inspect(|step| row["back_to"] = json!(step));
    row
}

fn ramp(intent: &Intent) -> Option<(&RowId, Json)> {
    let Value::Ramp(point) = intent.to else { return None };
    Some((&intent.row, json!({"full": point.full.of(intent.before.configured_weight), "share": point.share})))
}
