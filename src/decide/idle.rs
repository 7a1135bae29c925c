//! Whether rows or frontends are idle: nothing open or queued on any worker, and nothing new.

use std::{collections::BTreeSet, fmt, sync::Arc, time::Duration};

use crate::model::{Frontend, Glob, ProxyName, Row, RowId, Snapshot, Stat, Worker, text};

/// The workers that a reload has left behind.
#[derive(Debug, Clone)]
pub enum OldWorkers {
    Counted(Arc<[Stat]>),
    /// This many are running, and there is no master socket through which they would tell.
    Uncounted(usize),
    /// The master socket did not answer.
    Unseen(String),
    /// Nothing can tell whether there are any.
    Unknowable,
}

impl OldWorkers {
    pub fn none() -> Self {
        Self::Counted([].into())
    }

    pub fn stats(&self) -> &[Stat] {
        if let Self::Counted(stats) = self { stats } else { &[] }
    }
}

/// Stands for every `log-forward` section among the frontends that are ignored.
const LOG_FORWARD: &str = "log-forward";

/// What is to be idle.
#[derive(Debug, Clone)]
pub enum Subject {
    /// With the rows that track them, whose sessions are on the same machines.
    Rows(BTreeSet<RowId>),
    FrontendsBut(Vec<Glob>),
}

/// One worker's counters for a subject.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Usage {
    pub worker: Worker,
    pub open: u64,
    pub total: u64,
    /// How long HAProxy itself says that nothing new has come.
    unused_for: Duration,
}

/// `rows`, and every row that tracks one of them.
pub fn with_trackers(rows: &BTreeSet<RowId>, snapshot: &Snapshot) -> BTreeSet<RowId> {
    let trackers = snapshot
        .rows
        .iter()
        .filter(|(id, row)| row.tracks.is_some() && snapshot.chain(id).any(|(it, _)| rows.contains(it)));
    trackers.map(|(id, _)| id).chain(rows).cloned().collect()
}

impl Subject {
    pub fn usage(&self, snapshot: &Snapshot) -> Usage {
        let worker = snapshot.worker;
        match self {
            Self::Rows(ids) => {
                let rows: Vec<_> =
                    with_trackers(ids, snapshot).iter().filter_map(|id| snapshot.rows.get(id)).collect();
                // `lastsess` counts whole seconds, so it may be up to one ahead.
                let unused = |row: &&Row| {
                    row.idle_for.map_or(Duration::MAX, |idle| idle.saturating_sub(Duration::from_secs(1)))
                };
                Usage {
                    worker,
                    open: rows.iter().map(|row| row.sessions).sum(),
                    total: rows.iter().map(|row| row.total_sessions).sum(),
                    unused_for: rows.iter().map(unused).min().unwrap_or(Duration::MAX),
                }
            }
            Self::FrontendsBut(ignored) => {
                let sum =
                    |count: fn(&Frontend) -> u64| clients(ignored, &snapshot.frontends).map(count).sum();
                Usage {
                    worker,
                    open: sum(|it| it.sessions),
                    total: sum(|it| it.total_sessions)
                        + if Glob::any(ignored, LOG_FORWARD) { 0 } else { snapshot.logs_received },
                    unused_for: Duration::ZERO,
                }
            }
        }
    }

    /// Whether an old worker has had something new within `length`, on a connection that it kept or accepted.
    pub fn is_used_on(&self, old: &OldWorkers, snapshot: &Snapshot, length: Duration) -> bool {
        old.stats().iter().any(|stat| match self {
            Self::Rows(ids) => with_trackers(ids, snapshot)
                .iter()
                .filter_map(|id| stat.rows.get(id))
                .any(|row| row.was_used_within(length)),
            Self::FrontendsBut(ignored) => clients(ignored, &stat.frontends).any(|it| it.open && it.rate > 0),
        })
    }

    /// What is open now. `None` stands for old workers that nobody has looked at.
    pub fn sessions(&self, snapshot: &Snapshot, old: Option<&OldWorkers>) -> Sessions {
        let on = |stat: &Stat| match self {
            Self::Rows(ids) => {
                let mut ids = with_trackers(ids, snapshot);
                // Its config may have had other trackers.
                ids.extend(Vec::from_iter(
                    stat.rows
                        .iter()
                        .filter(|(_, row)| row.tracks.as_ref().is_some_and(|it| ids.contains(it)))
                        .map(|(id, _)| id.clone()),
                ));
                let waiting = ids.iter().map(|id| stat.clients_waiting_for(id)).max().unwrap_or(0);
                waiting + ids.iter().filter_map(|id| stat.rows.get(id)).map(|row| row.sessions).sum::<u64>()
            }
            Self::FrontendsBut(ignored) => clients(ignored, &stat.frontends).map(|it| it.sessions).sum(),
        };
        let old = match old {
            Some(OldWorkers::Counted(stats)) => OldSessions::Counted(stats.iter().map(on).sum()),
            Some(OldWorkers::Uncounted(workers)) => OldSessions::Uncounted(*workers),
            Some(OldWorkers::Unseen(why)) => OldSessions::Unseen(why.clone()),
            Some(OldWorkers::Unknowable) | None => OldSessions::Unknowable,
        };
        Sessions { current: self.usage(snapshot).open, old, new: 0 }
    }
}

fn clients<'a>(
    ignored: &'a [Glob],
    frontends: impl IntoIterator<Item = (&'a ProxyName, &'a Frontend)>,
) -> impl Iterator<Item = &'a Frontend> {
    frontends.into_iter().filter(|(name, _)| !Glob::any(ignored, name)).map(|(_, frontend)| frontend)
}

impl Usage {
    /// Sessions that have come since `earlier`.
    pub fn arrived_since(&self, earlier: &Self) -> u64 {
        if self.worker == earlier.worker { self.total.saturating_sub(earlier.total) } else { self.total }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum OldSessions {
    Counted(u64),
    Uncounted(usize),
    Unseen(String),
    Unknowable,
}

/// What keeps a subject from being idle.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sessions {
    pub current: u64,
    pub old: OldSessions,
    /// Those that have come, and perhaps gone, while it should have been quiet.
    pub new: u64,
}

impl Sessions {
    pub fn open(&self) -> u64 {
        self.current + if let OldSessions::Counted(old) = self.old { old } else { 0 }
    }

    pub fn are_none(&self) -> bool {
        self.open() + self.new == 0 && matches!(self.old, OldSessions::Counted(_) | OldSessions::Unknowable)
    }
}

impl fmt::Display for Sessions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            (self.open() > 0).then(|| format!("{} open", text::count(self.open() as usize, "session"))),
            match &self.old {
                OldSessions::Counted(0) | OldSessions::Unknowable => None,
                OldSessions::Counted(old) => Some(format!("{old} of them on old workers")),
                OldSessions::Uncounted(workers) => Some(format!(
                    "sessions on old workers are unknown: {} running; counting needs master_socket, and HAProxy 2.6 or later",
                    workers
                )),
                OldSessions::Unseen(why) => Some(format!("sessions on old workers are unknown: {why}")),
            },
            (self.new > 0)
                .then(|| format!("{} new since the wait began (sticky clients, or probes)", self.new)),
        ];
        match text::join(parts.into_iter().flatten(), ", ") {
            nothing if nothing.is_empty() => f.write_str("not quiet for long enough"),
            remains => f.write_str(&remains),
        }
    }
}

/// Follows a subject's counters from one look to the next.
#[derive(Debug, Default)]
pub struct Quiet {
    last: Option<Usage>,
    /// When the first look was, or the last that showed something new.
    since: Duration,
    arrived: u64,
}

impl Quiet {
    /// `None` if nothing new has come for `needed`; otherwise how many sessions have since the first look.
    pub fn disturbed(&mut self, usage: Usage, now: Duration, needed: Duration) -> Option<u64> {
        match self.last.replace(usage) {
            Some(last) if (last.worker, last.total) == (usage.worker, usage.total) => {}
            last => {
                (self.since, self.arrived) =
                    (now, self.arrived + last.map_or(0, |last| usage.arrived_since(&last)))
            }
        }
        ((now - self.since).max(usage.unused_for) < needed).then_some(self.arrived)
    }
}
