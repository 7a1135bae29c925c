//! The journal's bytes: one JSON object a line, `{"crc":N,"record":{...}}`.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Key, StoreError};
use crate::{
    change::Change,
    model::{Event, Record},
};

pub const VERSION: u32 = 1;

pub fn encode(record: &Record, out: &mut Vec<u8>) {
    let json = serde_json::to_string(record).expect("records hold only text keys and finite numbers");
    out.extend(format!("{{\"crc\":{},\"record\":{json}}}\n", crc32fast::hash(json.as_bytes())).bytes());
}

pub struct Replay {
    pub records: Vec<Record>,
    pub change: Change,
    /// How many of the bytes are whole records.
    pub intact: usize,
}

#[derive(Deserialize)]
struct Line<'a> {
    crc: u32,
    #[serde(borrow)]
    record: &'a RawValue,
}

/// Reads and folds a journal. A bad last line is a write that never finished, and is dropped.
pub fn replay(bytes: &[u8], key: &Key, place: &str) -> Result<Replay, StoreError> {
    let mut replay =
        Replay { records: Vec::new(), change: Change::new(key.id.clone(), key.fleet.clone()), intact: 0 };
    let newer = |cause: String| StoreError::Newer { place: place.into(), cause };
    for (index, line) in bytes.split_inclusive(|byte| *byte == b'\n').enumerate() {
        let damaged =
            |cause: &str| StoreError::Damaged { place: place.into(), line: index + 1, cause: cause.into() };
        if index == 0 {
            let header: serde_json::Value = serde_json::from_slice(line).unwrap_or_default();
            if let Some(format) =
                header["record"]["format"].as_u64().filter(|format| *format > VERSION.into())
            {
                return Err(newer(format!("format {format}; this one reads up to {VERSION}")));
            }
        }
        if !line.trim_ascii().is_empty() {
            let checked = serde_json::from_slice::<Line>(line)
                .ok()
                .filter(|it| crc32fast::hash(it.record.get().as_bytes()) == it.crc);
            let Some(Line { record, .. }) = checked else {
                // A lost newline would make a good record and the last one look like one torn line.
                let merged = memchr::memmem::find(&line[1..], b"{\"crc\":").is_some();
                if replay.intact + line.len() == bytes.len() && !merged {
                    break;
                }
                return Err(damaged("its checksum does not match"));
            };
            let record: Record =
                serde_json::from_str(record.get()).map_err(|error| newer(error.to_string()))?;
            fits(&replay, &record.event).map_err(damaged)?;
            replay.change.apply(&record);
            replay.records.push(record);
        }
        replay.intact += line.len();
    }
    Ok(replay)
}

/// Whether an event can follow what has been read, so that folding never meets a missing step.
fn fits(replay: &Replay, event: &Event) -> Result<(), &'static str> {
    let change = &replay.change;
    let step = match event {
        Event::Opened { id, fleet, .. } if (id, fleet) == (&change.id, &change.fleet) => return Ok(()),
        Event::Opened { .. } => return Err("it is the journal of another change or fleet"),
        _ if replay.records.is_empty() => return Err("its first record is missing"),
        Event::Step { step } if step.number.0 == change.steps.len() + 1 => return Ok(()),
        Event::Step { .. } => return Err("a step is out of order"),
        Event::Intent { stage, .. } | Event::Done { stage, .. } => stage.step(),
        Event::Milestone { step, .. } | Event::Newcomer { step, .. } => *step,
        _ => return Ok(()),
    };
    (1..=change.steps.len()).contains(&step.0).then_some(()).ok_or("a step is missing")
}
