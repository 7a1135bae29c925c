//! The journal's bytes: one JSON object a line, `{"crc":N,"record":{...}}`.

use super::{
    format_1,
    stored::{Form, Stored},
};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Key, StoreError};
use crate::{
    change::Change,
    model::{Event, Record},
};

pub const VERSION: u32 = 2;

pub fn encode(record: &Record, out: &mut Vec<u8>) {
    write_line(&record.clone().store(), out)
}

fn write_line(record: &impl Serialize, out: &mut Vec<u8>) {
    let json = serde_json::to_string(record).expect("records hold only text keys and finite numbers");
    out.extend(format!("{{\"crc\":{},\"record\":{json}}}\n", crc32fast::hash(json.as_bytes())).bytes());
}

#[derive(Deserialize)]
struct Line<'a> {
    crc: u32,
    #[serde(borrow)]
    record: &'a RawValue,
}

/// The record of a line whose checksum matches.
fn checked(line: &[u8]) -> Option<&str> {
    let Line { crc, record } = serde_json::from_slice(line).ok()?;
    (crc32fast::hash(record.get().as_bytes()) == crc).then(|| record.get())
}

/// One line of today's format.
pub fn decode(line: &[u8]) -> Option<Record> {
    serde_json::from_str(checked(line)?).map(Record::load).ok()
}

/// The first record of every volume but the first.
#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename = "carried")]
struct Carried {
    format: u32,
    change: Form<Change>,
}

/// Whether a line, or a volume, begins with the state that earlier volumes have led to.
pub fn is_carried(bytes: &[u8]) -> bool {
    memchr::memmem::find(&bytes[..bytes.len().min(64)], b"{\"event\":\"carried\"").is_some()
}

/// The bytes with which a new volume begins.
pub fn carry(change: Change) -> Vec<u8> {
    let mut bytes = Vec::new();
    write_line(&Carried { format: VERSION, change: change.store() }, &mut bytes);
    bytes
}

/// Holds the last two records of a closed change.
pub const TAIL: u64 = 4096;

/// Whether a journal that ends in `tail` is closed, as far as its last two records tell.
pub fn ends_closed(tail: &[u8]) -> bool {
    let event = |line| Some(decode(line)?.event);
    let mut last = tail.trim_ascii_end().rsplit(|byte| *byte == b'\n').map(event);
    matches!(
        (last.next().flatten(), last.next().flatten()),
        (Some(Event::Closed { .. }), _) | (Some(Event::Ended(_)), Some(Event::Closed { .. }))
    )
}

pub fn last_time(tail: &[u8]) -> Option<jiff::Timestamp> {
    Some(decode(tail.trim_ascii_end().rsplit(|byte| *byte == b'\n').next()?)?.at)
}

/// A journal as far as it has been read.
#[derive(Clone)]
pub struct Fold {
    pub change: Arc<Change>,
    /// The offset up to which the bytes are whole records.
    pub intact: u64,
    /// The last of those lacks its newline.
    pub unterminated: bool,
    pub records: usize,
    /// That of the volume being read.
    pub format: u32,
    lines: usize,
}

impl Fold {
    pub fn new(key: &Key, offset: u64) -> Self {
        let change = Arc::new(Change::new(key.id.clone(), key.fleet.clone()));
        Self { change, intact: offset, unterminated: false, records: 0, format: VERSION, lines: 0 }
    }

    /// Folds the lines that follow `intact`. At the journal's end a bad last line is a write that
    /// never finished, and is left out.
    pub fn feed(
        &mut self,
        bytes: &[u8],
        at_end: bool,
        place: &str,
        mut keep: impl FnMut(Record),
    ) -> Result<(), StoreError> {
        let newer = |cause: String| StoreError::Newer { place: place.into(), cause };
        let mut lines = bytes.split_inclusive(|byte| *byte == b'\n').peekable();
        while let Some(line) = lines.next() {
            let number = self.lines + usize::from(!self.unterminated);
            let damaged =
                |cause: &str| StoreError::Damaged { place: place.into(), line: number, cause: cause.into() };
            let is_carried = is_carried(line);
            if let Some(format) = (self.records == 0 || is_carried).then(|| format_of(line)).flatten() {
                self.format = u32::try_from(format)
                    .ok()
                    .filter(|it| *it <= VERSION)
                    .ok_or_else(|| newer(format!("format {format}; this one reads up to {VERSION}")))?;
            }
            match checked(line) {
                _ if line.trim_ascii().is_empty() => {}
                // A lost newline would make a good record and the last one look like one torn line.
                None if at_end
                    && lines.peek().is_none()
                    && memchr::memmem::find(&line[1..], b"{\"crc\":").is_none() =>
                {
                    break;
                }
                None => return Err(damaged("its checksum does not match")),
                Some(json) if is_carried => {
                    let change = match self.format {
                        1 => format_1::carried(json),
                        _ => serde_json::from_str(json).map(|Carried { change, .. }| Change::load(change)),
                    };
                    self.begin(change.map_err(|error| newer(error.to_string()))?).map_err(damaged)?;
                    self.records += 1;
                }
                Some(json) => {
                    let records = match self.format {
                        1 => format_1::records(json, &self.change),
                        _ => serde_json::from_str(json).map(|form| vec![Record::load(form)]),
                    };
                    for record in records.map_err(|error| newer(error.to_string()))? {
                        self.admit(&record.event).map_err(damaged)?;
                        Arc::make_mut(&mut self.change).apply(&record);
                        keep(record);
                    }
                    self.records += 1;
                }
            }
            (self.lines, self.unterminated) = (number, !line.ends_with(b"\n"));
            self.intact += line.len() as u64;
        }
        Ok(())
    }

    fn begin(&mut self, change: Change) -> Result<(), &'static str> {
        if (&change.id, &change.fleet) != (&self.change.id, &self.change.fleet) {
            return Err("it is the journal of another change or fleet");
        }
        change.is_whole().then(|| self.change = Arc::new(change)).ok_or("a step is missing")
    }

    /// Checks that an event can follow what has been read, so that folding never meets a missing step.
    fn admit(&mut self, event: &Event) -> Result<(), &'static str> {
        match event {
            Event::Opened { id, fleet, .. } => self.begin(Change::new(id.clone(), fleet.clone())),
            _ if self.records == 0 => Err("its first record is missing"),
            Event::Step { step } if step.number != self.change.next_step() => Err("a step is out of order"),
            _ if event.step().is_some_and(|step| !self.change.has_step(step)) => Err("a step is missing"),
            _ => Ok(()),
        }
    }
}

fn format_of(first_line: &[u8]) -> Option<u64> {
    #[derive(Deserialize)]
    struct Header {
        format: u64,
    }
    let Header { format } =
        serde_json::from_str(serde_json::from_slice::<Line>(first_line).ok()?.record.get()).ok()?;
    Some(format)
}

/// A whole journal with its records, for the report.
pub struct Replay {
    pub records: Vec<Record>,
    pub change: Arc<Change>,
    /// How many of the bytes are whole records.
    pub intact: usize,
}

pub fn replay(bytes: &[u8], key: &Key, place: &str) -> Result<Replay, StoreError> {
    let (mut fold, mut records) = (Fold::new(key, 0), Vec::new());
    fold.feed(bytes, true, place, |record| records.push(record))?;
    Ok(Replay { records, change: fold.change, intact: fold.intact as usize })
}
