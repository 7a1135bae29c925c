//! A drill's outcome and times, from its records.

use std::fmt;

use jiff::Timestamp;
use serde::Serialize;

use crate::model::{Event, Outcome, Period, Purpose, Record, Stage, text};

#[derive(Serialize)]
#[serde(tag = "event", rename = "drill")]
pub struct Drill {
    /// It went out, every gate passed for all of its time, and it is back.
    passed: bool,
    is_back: bool,
    /// What ended it early.
    stopped_by: Option<String>,
    going_out: Option<Period>,
    stayed_out: Option<Period>,
    coming_back: Option<Period>,
}

impl Drill {
    /// The latest, if the last step was one.
    pub fn of(records: &[Record]) -> Option<Self> {
        let records = &records[records.iter().rposition(|it| matches!(it.event, Event::Step { .. }))?..];
        matches!(&records[0].event, Event::Step { step } if step.options.purpose == Some(Purpose::Drill))
            .then_some(())?;
        let (out, back) = records.split_at(
            records.iter().position(|it| matches!(it.event, Event::Restore { .. })).unwrap_or(records.len()),
        );
        let ended = |records: &[Record]| {
            records.iter().rev().find_map(|it| {
                if let Event::Ended(summary) = &it.event { Some(summary.clone()) } else { None }
            })
        };
        let all_out = out
            .iter()
            .rfind(|it| matches!(it.event, Event::Done { stage: Stage::Do(_), .. }))
            .map(|it| it.at);
        let (turned, closed) = (
            back.first().map(|it| it.at),
            back.iter().find(|it| matches!(it.event, Event::Closed { .. })).map(|it| it.at),
        );
        let between = |from: Option<Timestamp>, to: Option<Timestamp>| {
            Some(Period(std::time::Duration::from_millis(text::between(from?, to?).as_millis() as u64)))
        };
        let is_back = closed.is_some() && ended(back).is_some_and(|it| it.outcome == Outcome::Done);
        let stopped_by = match ended(out) {
            Some(summary) if summary.outcome == Outcome::Done => None,
            Some(summary) => Some(summary.stopped_by.unwrap_or(summary.outcome.to_string())),
            None => Some("its run has not ended".into()),
        };
        Some(Self {
            passed: is_back && stopped_by.is_none(),
            is_back,
            stopped_by,
            going_out: between(Some(out[0].at), all_out),
            stayed_out: between(all_out, turned),
            coming_back: between(turned, closed),
        })
    }
}

impl fmt::Display for Drill {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.passed { "passed" } else { "FAILED" })?;
        self.stopped_by.iter().try_for_each(|why| write!(f, " ({why})"))?;
        for (what, length) in
            [("out in", self.going_out), ("stayed out for", self.stayed_out), ("back in", self.coming_back)]
        {
            length.iter().try_for_each(|length| write!(f, "; {what} {}", text::about(length.0)))?;
        }
        f.write_str(if self.is_back { "" } else { "; NOT back at the baseline" })
    }
}
