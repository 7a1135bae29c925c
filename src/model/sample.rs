//! The traffic between two reads of a node.

use std::{iter::Sum, ops::AddAssign, sync::Arc};

use super::{Row, RowId, Snapshot, text};

/// HAProxy's time columns are the mean of this many sessions, and then a moving average with that window.
const AVERAGED: f64 = 512.0;

#[derive(Debug, Clone)]
pub struct Sample {
    /// Of the same worker, since a reload starts the counters again, or from a file.
    earlier: Option<Arc<Snapshot>>,
    pub later: Arc<Snapshot>,
}

/// Each is for one second.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Flow {
    pub requests: f64,
    pub responses: f64,
    pub errors: f64,
    /// What the requests have waited for their servers, in all.
    pub waited_ms: f64,
}

impl Flow {
    /// From 0 to 1.
    pub fn error_share(self) -> f64 {
        if self.errors > 0.0 { (self.errors / self.responses).min(1.0) } else { 0.0 }
    }

    pub fn latency_ms(self) -> Option<f64> {
        (self.requests > 0.0).then(|| self.waited_ms / self.requests)
    }
}

impl AddAssign for Flow {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.responses += other.responses;
        self.errors += other.errors;
        self.waited_ms += other.waited_ms;
    }
}

impl Sum for Flow {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        let mut sum = Self::default();
        all.for_each(|flow| sum += flow);
        sum
    }
}

impl Sample {
    pub fn new(earlier: Option<Arc<Snapshot>>, later: Arc<Snapshot>) -> Self {
        Self { earlier: earlier.filter(|it| it.worker == later.worker && it.at < later.at), later }
    }

    /// Otherwise only the rates of HAProxy's last second are known, and no errors.
    pub fn has_two_reads(&self) -> bool {
        self.earlier.is_some()
    }

    /// The worker's own clock leaves the network's delays out.
    fn seconds(&self) -> Option<f64> {
        let earlier = self.earlier.as_ref()?;
        let by_its_clock = self.later.uptime.checked_sub(earlier.uptime).filter(|it| !it.is_zero());
        Some(by_its_clock.unwrap_or_else(|| text::between(earlier.at, self.later.at)).as_secs_f64())
    }

    /// How much `counter` has grown in a second.
    pub fn rate(&self, counter: impl Fn(&Snapshot) -> Option<u64>) -> Option<f64> {
        let grown = counter(&self.later)?.checked_sub(counter(self.earlier.as_ref()?)?)?;
        Some(grown as f64 / self.seconds()?)
    }

    pub fn flow(&self, id: &RowId, row: &Row) -> Flow {
        let then = self.earlier.as_ref().and_then(|it| it.rows.get(id));
        let then = then.filter(|it| it.total_sessions <= row.total_sessions);
        let Some((then, seconds)) = then.zip(self.seconds()) else {
            let requests = row.rate as f64;
            return Flow { requests, waited_ms: requests * row.latency_ms as f64, ..Flow::default() };
        };
        let requests = (row.total_sessions - then.total_sessions) as f64 / seconds;
        let answers = row.answers.since(then.answers);
        let hangs = answers.responses == 0 && then.sessions > 0 && row.sessions > then.sessions;
        Flow {
            requests,
            responses: answers.responses as f64 / seconds,
            errors: answers.errors as f64 / seconds,
            waited_ms: requests * latency_between(then, row).max(if hangs { seconds * 1000.0 } else { 0.0 }),
        }
    }

    /// The later read, with each row's measured rate.
    pub fn measured(&self) -> Snapshot {
        let mut snapshot = Snapshot::clone(&self.later);
        for (id, row) in &mut snapshot.rows {
            row.measured_rate = Some(self.flow(id, row).requests);
        }
        snapshot
    }
}

/// The average takes hundreds of requests to show a change. How far it has moved tells what the latest ones took.
fn latency_between(then: &Row, now: &Row) -> f64 {
    let (before, after) = (then.answers.responses as f64, now.answers.responses as f64);
    let in_the_mean = before.min(AVERAGED) / after.clamp(1.0, AVERAGED);
    let kept = in_the_mean * (1.0 - 1.0 / AVERAGED).powf((after - before.max(AVERAGED)).max(0.0));
    let moved = now.latency_ms as f64 - then.latency_ms as f64;
    // Both are whole milliseconds, so a move of one says nothing.
    if kept >= 1.0 || moved.abs() <= 1.0 {
        return now.latency_ms as f64;
    }
    (then.latency_ms as f64 + (moved - moved.signum()) / (1.0 - kept)).max(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::Answers, testing::row};

    #[test]
    fn a_server_that_has_just_become_slow_shows_its_present_latency() {
        let at =
            |responses, latency_ms| Row { answers: Answers { responses, errors: 0 }, latency_ms, ..row(1) };
        // 20 requests of 500 ms each, after 100 and after 100,000 of 10 ms.
        for (then, now) in [(at(100, 10), at(120, 92)), (at(100_000, 10), at(100_020, 29))] {
            assert!((450.0..550.0).contains(&latency_between(&then, &now)));
        }
        assert_eq!(latency_between(&at(100_000, 10), &at(100_001, 11)), 11.0);
    }
}
