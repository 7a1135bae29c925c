//! `--rate`: how many nodes may be released a second.

use std::{num::NonZeroU32, time::Duration};

use governor::{
    Quota, RateLimiter,
    clock::Clock,
    middleware::NoOpMiddleware,
    state::{InMemoryState, NotKeyed},
};
use tokio::time::Instant;

/// A sleep may last this much longer than was asked.
const TIMER_SLACK: Duration = Duration::from_millis(2);

/// governor's own clocks go on while tests and the simulation have paused tokio's.
struct TokioClock(Instant);

impl Clock for TokioClock {
    type Instant = Duration;

    fn now(&self) -> Duration {
        self.0.elapsed()
    }
}

pub struct Rate(RateLimiter<NotKeyed, InMemoryState, TokioClock, NoOpMiddleware<Duration>>);

impl Rate {
    /// The only burst is what makes up for the timer's rounding.
    pub fn new(per_second: NonZeroU32) -> Self {
        let burst = NonZeroU32::MIN.saturating_add((TIMER_SLACK * per_second.get()).as_secs() as u32);
        let quota = Quota::per_second(per_second).allow_burst(burst);
        Self(RateLimiter::direct_with_clock(quota, TokioClock(Instant::now())))
    }

    /// governor's `until_ready` would sleep in real time.
    pub async fn next_turn(&self) {
        while let Err(not_yet) = self.0.check() {
            tokio::time::sleep(not_yet.wait_time_from(self.0.clock().now())).await;
        }
    }
}
