//! Trying again after a fault that may pass.

use std::time::Duration;

use tokio::time::Instant;

use super::NodeError;

/// For a look, where somebody is waiting for the answer: four tries at most.
pub async fn briefly<T, F: Future<Output = Result<T, NodeError>>>(
    timeout: Duration,
    work: impl Fn() -> F,
) -> Result<T, NodeError> {
    let started = Instant::now();
    for pause in [100, 300, 600] {
        match work().await {
            Err(error) if error.may_pass() && started.elapsed() < timeout => {
                tokio::time::sleep(Duration::from_millis(pause)).await
            }
            result => return result,
        }
    }
    work().await
}

/// For a run, which outlasts a cut link or a restart of HAProxy.
pub struct Patience {
    limit: Duration,
    first_fault: Option<Instant>,
}

impl Patience {
    pub fn new(timeout: Duration) -> Self {
        Self { limit: timeout * 2, first_fault: None }
    }

    /// The pause before the next try, or `None` to give up.
    pub fn after(&mut self, error: &NodeError) -> Option<Duration> {
        let lasted = self.first_fault.get_or_insert_with(Instant::now).elapsed();
        (error.may_pass() && !error.needs_a_person() && lasted < self.limit)
            .then(|| (lasted / 2).clamp(Duration::from_millis(50), Duration::from_secs(1)))
    }
}
