//! A drill's outcome and times, from its records.

use std::fmt;

use jiff::Timestamp;
use serde::Serialize;

use crate::model::{Event, JobKind, Period, Record, Stage, text};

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
        let records = &records[records.iter().rposition(|it| matches!(it.event, Event::Job { .. }))?..];
        let Event::Job { job } = &records[0].event else { return None };
        let steps = records.iter().filter(|it| matches!(it.event, Event::Step { .. })).count();
        let way_back = job.way_back().filter(|_| job.kind == JobKind::Drill && steps == 1)?;
        let (out, back) = records.split_at(
            records.iter().position(|it| matches!(it.event, Event::Restore { .. })).unwrap_or(records.len()),
        );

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
        let last_verdict = back
            .iter()
            .rev()
            .find_map(|it| if let Event::Ended(summary) = &it.event { Some(summary) } else { None });
        let is_back = closed.is_some() && last_verdict.is_some_and(|it| it.problems.is_empty());
        let stopped_by = records.iter().find_map(|it| match &it.event {
            Event::GivenUp { why } => Some(Some(why.clone())),
            Event::Position { next } if *next >= way_back => Some(None),
            _ => None,
        });
        let stopped_by = stopped_by.unwrap_or(Some("its run has not ended".into()));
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
        for (what, length) in [
            ("out in", self.going_out),
            ("stayed out for", self.stayed_out),
            ("returned in", self.coming_back),
        ] {
            length.iter().try_for_each(|length| write!(f, "; {what} {}", text::about(length.0)))?;
        }
        f.write_str(if self.is_back { "" } else { "; NOT restored to the baseline" })
    }
}
