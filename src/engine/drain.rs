//! Waits for sessions to end. Idle means none open or queued, on any worker, and none new.

use std::time::Duration;

use tokio::time::Instant;

use super::{keeper::NodeReconciler, master::Signal, reconcile::Freshness};
use crate::{
    haproxy::Command,
    model::{Period, RowId, Snapshot, Worker, text},
    node::Failure,
};

/// A sticky client's session is rarely caught open, so rows count as idle only after this long
/// without a new one.
const QUIET: Duration = Duration::from_secs(2);
const SAY_EVERY: Duration = Duration::from_secs(5);

/// One look at what is being waited for.
pub struct Usage {
    pub worker: Worker,
    pub open: u64,
    /// `None` if old workers cannot be counted.
    pub on_old_workers: Option<u64>,
    pub total: u64,
    /// How long HAProxy itself says that nothing new has come.
    pub unused_for: Duration,
}

impl NodeReconciler {
    /// Sessions that old workers have on the rows; `None` without a master socket.
    pub(super) async fn old_sessions(&self, rows: &[RowId]) -> Result<Option<u64>, Failure> {
        // Until the next reload, old workers only go.
        let current = self.link.last().map(|snapshot| snapshot.worker.pid);
        if matches!(&*self.master.borrow(), Signal::Running(_, seen) if seen.old_workers.is_empty() && seen.workers.first() == current.as_ref())
        {
            return Ok(Some(0));
        }
        let on_rows = |stats: Vec<crate::haproxy::parse::Stat>| {
            stats
                .iter()
                .flat_map(|stat| rows.iter().filter_map(|id| stat.rows.get(id)))
                .map(|row| row.sessions)
                .sum()
        };
        Ok(self.link.old_workers().await?.map(on_rows))
    }

    /// Sessions on the rows at the last read.
    pub(super) fn sessions(&self, rows: &[RowId]) -> u64 {
        self.link.last().map_or(0, |snapshot| usage_of(rows, &snapshot, None).open)
    }

    /// Polls `measure` until it shows idleness. Returns what remains if the time runs out.
    pub(super) async fn wait_for_idle<F>(
        &self,
        limit: Period,
        quiet: Duration,
        measure: impl Fn() -> F,
    ) -> Result<Option<String>, Failure>
    where
        F: Future<Output = Result<Usage, Failure>>,
    {
        let started = Instant::now();
        let (mut last, mut last_new, mut said) = (None, started, None::<(Instant, u64)>);
        let mut arrived = 0;
        loop {
            let usage = measure().await?;
            let earlier = last.replace((usage.worker, usage.total));
            if let Some((worker, total)) = earlier.filter(|earlier| *earlier != (usage.worker, usage.total)) {
                arrived +=
                    if worker == usage.worker { usage.total.saturating_sub(total) } else { usage.total };
                last_new = Instant::now();
            }
            let open = usage.open + usage.on_old_workers.unwrap_or(0);
            let is_quiet = last_new.elapsed().max(usage.unused_for) >= quiet;
            if open == 0 && is_quiet {
                return Ok(None);
            }
            let mut remains =
                Vec::from_iter((open > 0).then(|| format!("{} open", text::count(open as usize, "session"))));
            remains.extend(
                usage
                    .on_old_workers
                    .filter(|old| *old > 0)
                    .map(|old| format!("{old} of them on old workers")),
            );
            remains.extend(
                (!is_quiet && arrived > 0)
                    .then(|| format!("{arrived} new since the wait began (sticky clients, or probes)")),
            );
            let remains =
                if remains.is_empty() { "not quiet for long enough".into() } else { remains.join(", ") };
            if started.elapsed() >= limit.0 {
                let uncounted =
                    if usage.on_old_workers.is_none() { "; old workers are not counted" } else { "" };
                return Ok(Some(format!("not idle after {limit}: {remains}{uncounted}")));
            }
            self.working(format!("draining: {remains}"));
            if open > 0 && said.is_none_or(|(at, shown)| shown != open && at.elapsed() > SAY_EVERY) {
                said = Some((Instant::now(), open));
                self.duty.cx.sink.progress(Some(&self.node().name), format!("waiting: {remains}"));
            }
            self.duty
                .sleep(self.duty.cx.poll.max(started.elapsed() / 20).min(Duration::from_secs(1)))
                .await?;
        }
    }

    /// Returns what remains, if the time runs out and the sessions are not to be cut.
    pub(super) async fn wait_for_rows(
        &self,
        rows: &[RowId],
        limit: Period,
        cut: bool,
    ) -> Result<Option<String>, Failure> {
        let measure = || async {
            let snapshot = self.converge(Freshness::Fresh).await?.snapshot;
            Ok(usage_of(rows, &snapshot, self.old_sessions(rows).await?))
        };
        let Some(remains) = self.wait_for_idle(limit, QUIET.min(limit.0 / 2), measure).await? else {
            return Ok(None);
        };
        self.duty.note(self.node(), if cut { format!("{remains}; cutting them") } else { remains.clone() });
        if !cut {
            return Ok(Some(remains));
        }
        let snapshot = self.converge(Freshness::Recent).await?.snapshot;
        self.duty.ledger.permit().await?;
        self.link.apply(&snapshot, &Vec::from_iter(rows.iter().cloned().map(Command::CutSessions))).await?;
        if let Some(mut master) = self.link.master().await? {
            master.cut_old_sessions(rows).await?;
        }
        // Cutting ends what is open; it does not stop sticky clients from coming back to a DRAIN.
        let after = self.wait_for_idle(Period::secs(3), Duration::from_secs(1), measure).await?;
        Ok(after.map(|remains| format!("sessions were cut, but the rows are {remains}")))
    }
}

fn usage_of(rows: &[RowId], snapshot: &Snapshot, on_old_workers: Option<u64>) -> Usage {
    let rows = || rows.iter().filter_map(|id| snapshot.rows.get(id));
    // `lastsess` counts whole seconds, so it may be up to one ahead.
    let unused = |row: &crate::model::Row| {
        row.idle_for.map_or(Duration::MAX, |idle| idle.saturating_sub(Duration::from_secs(1)))
    };
    Usage {
        worker: snapshot.worker,
        open: rows().map(|row| row.sessions).sum(),
        on_old_workers,
        total: rows().map(|row| row.total_sessions).sum(),
        unused_for: rows().map(unused).min().unwrap_or(Duration::MAX),
    }
}
