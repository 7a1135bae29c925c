//! The built-in gate: what has been moved must not answer more errors, or queue more, than before the
//! step. It catches servers that pass their checks and fail their requests.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    time::Duration,
};

use jiff::Timestamp;

use super::earlier::Earlier;
use super::followed::{Followed, has_traffic};
use super::mute::{Exchanges, Mute};
use super::{
    GateFailure, Kind,
    errors::{self, Rise},
};
use crate::{
    decide::verdict::traffic,
    model::{
        Answers, Gates, Glob, Node, NodeName, Observation, ProxyName, Row, RowId, Snapshot, Target, text,
    },
};

/// After a failure, a subject is cleared only by this many responses (or as many as failed it). A roll waits for as many
/// of each machine's, for up to `THOROUGH_WINDOWS`.
pub const EVIDENCE: u64 = 20;
const THOROUGH_WINDOWS: u32 = 5;
/// How many times `max_wait` a roll waits for a machine whose turn has not come.
const WAITS_FOR_A_TURN: u32 = 3;

/// What is judged. Backends and servers are summed over the nodes.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Backend(ProxyName),
    /// One that has returned, whose errors the others would dilute.
    Server(RowId),
    /// The frontends of one that has returned, which also count the 503s that reach no backend.
    Node(NodeName),
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Backend(name) => name.fmt(f),
            Self::Server(row) => row.fmt(f),
            Self::Node(name) => name.fmt(f),
        }
    }
}

fn at_frontends(snapshot: &Snapshot, ignored: &[Glob]) -> Answers {
    snapshot.frontends.iter().filter(|(name, _)| !Glob::any(ignored, *name)).map(|(_, it)| it.answers).sum()
}

/// The verdict of a gate that has not failed.
#[derive(Debug, PartialEq, Eq)]
pub enum Judged {
    Passed,
    NoTraffic,
    /// More requests are needed to judge these by.
    Wanting(String),
    /// They are needed, and have not come.
    TooLittle(String),
}

#[derive(Default)]
pub struct ErrorGate {
    /// Each server or node that has returned has to answer some requests. That is so in a roll.
    pub wants_evidence: bool,
    /// The nodes have never left the rotation, so their clients have no reason to stay away.
    pub in_rotation: bool,
    /// The roll has met traffic, perhaps in an earlier run of it.
    pub had_traffic: bool,
    /// The batch has failed before, so silence does not pass it.
    pub has_failed: bool,
    /// The nodes that were in use just before the batch left the rotation.
    pub shared_traffic: BTreeSet<NodeName>,
    /// The roll is being undone, so its backends still have bad machines.
    pub is_undoing: bool,
    /// A backend may be empty until a later stage returns its rows.
    pub is_restoring: bool,
    /// The operator accepts machines that have failed since their batch.
    pub ignores_earlier: bool,
    /// The batch has passed, and no more of its requests are waited for.
    pub has_passed: bool,
    /// Those that a roll returns. They are judged in whichever rows they turn up.
    pub machines: Vec<Target>,
    earlier: Earlier,
    exchanges: Exchanges,
    followed: BTreeMap<NodeName, Followed>,
    /// Answers not judged yet.
    windows: BTreeMap<Subject, Answers>,
    /// All responses so far.
    seen: BTreeMap<Subject, u64>,
    /// Why each has failed, and how many responses it takes to judge it again.
    failing: BTreeMap<Subject, (String, u64)>,
}

impl ErrorGate {
    /// Counts the node's responses from its mark on.
    pub fn follow(&mut self, mut new: Followed) {
        new.expects_traffic = new.expects_traffic.or(self.had_traffic.then_some(new.mark.at));
        if let Some(known) = self.followed.remove(&new.node.name) {
            new.before.extend(known.before);
            new.returned.extend(known.returned);
            (new.mark, new.before_it_left) = (known.mark, known.before_it_left.or(new.before_it_left));
        }
        self.followed.insert(new.node.name.clone(), new);
    }

    pub fn follows(&self, node: &NodeName) -> bool {
        self.followed.contains_key(node)
    }

    pub fn nodes(&self) -> Vec<Node> {
        self.followed.values().map(|followed| followed.node.clone()).collect()
    }

    /// Those of them that have returned, and have had no request since.
    pub fn deserted(&self) -> Vec<Node> {
        let is_deserted = |it: &&Followed| {
            it.before_it_left.is_some() && !it.has_served && self.shared_traffic.contains(&it.node.name)
        };
        self.followed.values().filter(is_deserted).map(|it| it.node.clone()).collect()
    }

    /// How much longer traffic has to be watched before it can be judged. With none, not at all.
    pub fn too_soon(&self, window: Duration, now: Timestamp) -> Duration {
        let newest = self.followed.values().filter(|it| it.is_in_use()).map(|it| it.mark.at).max();
        newest.map_or(Duration::ZERO, |mark| window.saturating_sub(text::between(mark, now)))
    }

    /// Counts what has been answered since the marks. Returns what is in service, and the nodes in use that have a new worker.
    fn count(
        &mut self,
        ignored: &[Glob],
        observations: &BTreeMap<NodeName, Observation>,
    ) -> (BTreeSet<Subject>, Vec<NodeName>) {
        let (mut in_service, mut replaced) = (BTreeSet::new(), Vec::new());
        self.exchanges.forget_the_good();
        for (name, followed) in &mut self.followed {
            let Some(now) = observations.get(name).and_then(Observation::snapshot) else { continue };
            let was_in_use = followed.is_in_use();
            let mark = std::mem::replace(&mut followed.mark, now.clone());
            // A new worker's counters may begin at 0, or at whatever a `stats-file` has kept.
            let is_new = mark.worker != now.worker;
            if is_new && was_in_use {
                followed.expects_traffic = Some(now.at);
                replaced.push(name.clone());
            }
            if is_new || now.rows.values().any(|row| row.name.is_some()) {
                let is_theirs = |(id, row): &(&RowId, &Row)| self.machines.iter().any(|it| it.is_in(id, row));
                followed.returned.extend(now.rows.iter().filter(is_theirs).map(|(id, _)| id.clone()));
            }
            let total = |it: &Snapshot| it.rows.values().map(|row| row.total_sessions).sum::<u64>();
            followed.has_served |= !is_new && total(now) > total(&mark);
            if !is_new {
                self.exchanges.count_servers(name, &followed.returned, &followed.returned, &mark, now);
                followed
                    .before_it_left
                    .iter()
                    .for_each(|before| self.exchanges.count_node(name, before, &mark, now));
            }
            self.earlier.count(name, &followed.earlier, &mark, now);
            // A backend that has been emptied on purpose answers 503 on purpose.
            let serving = || now.rows.iter().filter(|(_, row)| row.would_serve());
            let backends = BTreeSet::from_iter(
                serving()
                    .filter(|(id, row)| {
                        !self.is_restoring || row.usable() || followed.has_got_back(&id.backend)
                    })
                    .map(|(id, _)| &id.backend)
                    .filter(|it| followed.before.contains_key(it) && !self.is_undoing),
            );
            let backends = backends.into_iter().filter_map(|it| {
                Some((
                    Subject::Backend(it.clone()),
                    now.backends.get(it)?.answers(),
                    mark.backends.get(it).map(|it| it.answers()),
                ))
            });
            let servers = serving().filter(|(id, _)| followed.returned.contains(id));
            let servers = servers.map(|(id, row)| {
                (Subject::Server(id.clone()), row.answers, mark.rows.get(id).map(|it| it.answers))
            });
            let node = followed.before_it_left.iter().map(|_| {
                (Subject::Node(name.clone()), at_frontends(now, ignored), Some(at_frontends(&mark, ignored)))
            });
            for (subject, answers, counted) in backends.chain(servers).chain(node) {
                let new =
                    if is_new { Answers::default() } else { answers.since(counted.unwrap_or_default()) };
                let window = self.windows.entry(subject.clone()).or_default();
                *window = *window + new;
                *self.seen.entry(subject.clone()).or_default() += new.responses;
                in_service.insert(subject);
            }
        }
        (in_service, replaced)
    }

    fn usual(&self, subject: &Subject, limits: &Gates, ignored: &[Glob]) -> Answers {
        match subject {
            Subject::Backend(backend) | Subject::Server(RowId { backend, .. }) => {
                let before = self.followed.values().filter_map(|it| it.before.get(backend).copied());
                let usual = errors::usual(before, limits);
                // Discovery reloads HAProxy for every machine, which leaves no past. The other machines show what is usual.
                let others = self.followed.values().flat_map(|it| {
                    let rows = it.mark.backend(backend).filter(|(id, _)| !it.returned.contains(id));
                    rows.map(|(_, row)| row.answers)
                });
                let has_no_past = usual.responses < errors::SHORTEST_HISTORY;
                if has_no_past && self.wants_evidence && !self.is_undoing {
                    usual + others.sum()
                } else {
                    usual
                }
            }
            Subject::Node(name) => {
                self.followed[name].before_it_left.iter().map(|it| at_frontends(it, ignored)).sum()
            }
        }
    }

    fn is_in_use(&self, subject: &Subject) -> bool {
        match subject {
            Subject::Backend(backend) | Subject::Server(RowId { backend, .. }) => {
                self.followed.values().any(|followed| {
                    followed.before.contains_key(backend)
                        && (followed.is_expecting()
                            || followed.mark.backend(backend).any(|(_, row)| has_traffic(row)))
                })
            }
            Subject::Node(name) => self.followed[name].is_in_use(),
        }
    }

    /// Whether a machine or node that a roll has returned has yet to give `enough` responses. A backup that stands by never will.
    fn is_untried(&self, subject: &Subject, enough: u64) -> bool {
        match subject {
            _ if self.has_passed => false,
            Subject::Node(_) if self.wants_evidence => self.seen[subject] < enough,
            Subject::Server(id) if self.wants_evidence => {
                let tracks_it = |other: &RowId| {
                    self.followed.values().any(|it| it.mark.chain(other).any(|(tracked, _)| tracked == id))
                };
                let its = self.seen.iter().filter(|(other, _)| matches!(other, Subject::Server(it) if it.server == id.server || tracks_it(it)));
                its.map(|(_, seen)| seen).sum::<u64>() < enough
                    && self.followed.values().any(|it| {
                        it.mark.rows.get(id).is_some_and(|row| traffic::is_active(id, row, &it.mark))
                    })
            }
            _ => false,
        }
    }

    /// A server that returns goes to the back of each node's round robin. So it is not passed over before the nodes have gone round.
    fn awaits_its_turn(&self, subject: &Subject, limits: &Gates) -> bool {
        let Subject::Server(id) = subject else { return false };
        let round: usize = self
            .followed
            .values()
            .map(|it| it.mark.backend(&id.backend).filter(|(_, row)| row.usable()).count())
            .sum();
        self.is_untried(subject, limits.min_errors)
            && self
                .seen
                .get(&Subject::Backend(id.backend.clone()))
                .is_some_and(|seen| *seen < 2 * round as u64)
    }

    /// Why one that has answered nothing, by the end of the wait, has failed.
    fn is_dumb(&self, subject: &Subject, limits: &Gates) -> Option<String> {
        match subject {
            Subject::Server(_) | Subject::Node(_) if self.has_failed && self.had_traffic => Some(format!(
                "{subject} has failed before, and has answered no request since; --allow failed-gate accepts that"
            )),
            Subject::Server(id) => {
                let open: u64 = self
                    .followed
                    .values()
                    .filter_map(|it| it.mark.rows.get(id))
                    .map(|row| row.sessions)
                    .sum();
                (open >= limits.min_errors && self.is_in_use(subject))
                    .then(|| format!("{id} has {open} requests open, and has answered none"))
            }
            Subject::Node(name) if self.in_rotation => {
                let before = self.followed[name].before_it_left.as_ref()?;
                // A new worker has had no time to show a rate.
                let least = if before.uptime > Duration::from_secs(2) { 2 } else { 1 };
                let rate: u64 = before.rows.values().map(|row| row.rate).sum();
                (rate >= least)
                    .then(|| format!("{name} was getting requests, and has had none since its command"))
            }
            _ => None,
        }
    }

    fn grown_queues(&self, limits: &Gates) -> impl Iterator<Item = String> {
        let all = self.followed.iter().flat_map(|(name, it)| {
            it.before.iter().map(move |(backend, before)| (name, it, backend, before.queue))
        });
        all.filter_map(|(name, followed, backend, before)| {
            let now = followed.mark.backends.get(backend)?.queue;
            (now > before + limits.max_queue_rise)
                .then(|| format!("the queue of {backend} on {name} has grown from {before} to {now}"))
        })
    }

    /// `ignored` are the frontends that have no clients. Once it has `waited` long enough, it judges by what there is.
    pub fn judge(
        &mut self,
        limits: &Gates,
        ignored: &[Glob],
        observations: &BTreeMap<NodeName, Observation>,
        waited: Duration,
    ) -> Result<Judged, GateFailure> {
        if !observations.is_empty()
            && observations.values().all(|observation| matches!(observation, Observation::Unknown(_)))
        {
            return Err(String::from("none of the nodes already moved can be read").into());
        }
        let may_wait = waited < limits.max_wait.0;
        let may_wait_for_a_turn = waited < limits.max_wait.0 * WAITS_FOR_A_TURN;
        let wanted = if waited < limits.window.0 * THOROUGH_WINDOWS {
            EVIDENCE.max(limits.min_errors)
        } else {
            limits.min_errors
        };
        let (in_service, replaced) = self.count(ignored, observations);
        let (mut awaited, mut untried) =
            (Vec::from_iter(replaced.iter().filter(|_| may_wait).map(ToString::to_string)), Vec::new());
        for subject in in_service {
            let (window, usual) = (self.windows[&subject], self.usual(&subject, limits, ignored));
            let rise = errors::rise(window, usual, limits);
            let mute = self.exchanges.is_mute(&subject);
            let is_suspect = match rise {
                _ if mute != Mute::No && self.wants_evidence && !self.has_passed => true,
                Rise::None | Rise::Sure => false,
                Rise::Slight => self.wants_evidence && (window.errors > 1 || usual.errors == 0),
                Rise::Possible | Rise::Likely => self.wants_evidence || window.errors >= limits.min_errors,
            };
            let can_wait = (is_suspect || self.is_untried(&subject, wanted))
                && (may_wait || (may_wait_for_a_turn && self.awaits_its_turn(&subject, limits)))
                && self.is_in_use(&subject);
            // One that has failed before has no benefit of the doubt.
            let fails_again = self.has_failed
                && !self.has_passed
                && rise != Rise::None
                && window.errors * 2 > window.responses;
            let failure = if rise == Rise::Sure
                || ((rise == Rise::Likely || fails_again) && is_suspect && !can_wait)
            {
                let (now, before) = (window.error_share(), usual.error_share());
                Some(format!(
                    "{subject} answers {now:.0}% of requests with errors, against {before:.0}% before the step"
                ))
            } else if let (Mute::Surely(how), _) | (Mute::Likely(how), true) = (mute, is_suspect && !can_wait)
            {
                Some(format!("{subject} {how}"))
            } else {
                (!can_wait && self.is_untried(&subject, 1)).then(|| self.is_dumb(&subject, limits)).flatten()
            };
            if let Some(why) = failure {
                self.windows.remove(&subject);
                self.failing.insert(subject, (why, window.responses.clamp(1, EVIDENCE)));
                continue;
            }
            if rise == Rise::None
                && window.responses >= self.failing.get(&subject).map_or(0, |(_, needed)| *needed)
            {
                self.windows.remove(&subject);
                self.failing.remove(&subject);
            }
            if can_wait {
                awaited.push(subject.to_string());
            } else if is_suspect || self.is_untried(&subject, limits.min_errors) {
                untried.push(subject.to_string());
            }
        }
        let before = |backend: &ProxyName| {
            errors::usual(self.followed.values().filter_map(|it| it.before.get(backend).copied()), limits)
        };
        if let Some(why) = self.earlier.judge(before, limits).filter(|_| !self.ignores_earlier)
            && self.failing.keys().all(|it| matches!(it, Subject::Backend(_)))
        {
            return Err(GateFailure { why, kind: Kind::Earlier });
        }
        if !self.failing.is_empty() {
            let is_explained = |subject: &Subject| matches!(subject, Subject::Backend(name) if self.failing.keys().any(|it| matches!(it, Subject::Server(id) if id.backend == *name)));
            let why = text::some_of(
                self.failing.iter().filter(|(it, _)| !is_explained(it)).map(|(_, (why, _))| why),
                2,
            );
            return Err(GateFailure { why, kind: Kind::Errors });
        }
        let queues = Vec::from_iter(self.grown_queues(limits));
        Ok(match () {
            () if !queues.is_empty() => {
                return Err(GateFailure { why: text::some_of(queues, 2), kind: Kind::Definite });
            }
            () if !awaited.is_empty() => Judged::Wanting(text::some_of(BTreeSet::from_iter(awaited), 3)),
            () if self.seen.values().all(|seen| *seen == 0) => Judged::NoTraffic,
            () if !untried.is_empty() => Judged::TooLittle(text::some_of(untried, 3)),
            () => Judged::Passed,
        })
    }
}

#[cfg(test)]
mod tests;
