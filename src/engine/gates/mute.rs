//! Failures for which HAProxy counts no error: TCP connections that are closed with no answer or left hanging, and hardly anything but 4xx.
//! Each can be normal, so a server is compared with its neighbours, and a node with its own past.

use std::collections::{BTreeMap, BTreeSet};

use super::built_in::Subject;
use super::errors::{self, Rise};
use crate::model::{Answers, Gates};
use crate::model::{Frontend, NodeName, ProxyName, Row, RowId, Snapshot, text};

/// How many connections have to go unanswered, if their clients have spoken and if not. A probe says nothing either.
const AFTER_REQUESTS: u64 = 5;
const AFTER_SILENCE: u64 = 20;
/// A worker that was young when the roll began has had few requests to show what is usual.
const SHORTEST_PAST: u64 = 3;
/// Connections hang once the usual ones would have come and gone this often.
const TURNOVERS: u64 = 4;
/// One good response in this many, or fewer, is no answer: it may be a probe's or a static file.
const FEW_GOOD: u64 = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mute {
    No,
    Perhaps,
    /// Enough to fail by, once the wait for an answer is over.
    Likely(&'static str),
    Surely(&'static str),
}

/// In TCP, `asked` and `answered` are the bytes of the connections that have ended.
#[derive(Clone, Copy, Default)]
struct Counts {
    begun: u64,
    ended: u64,
    asked: u64,
    answered: u64,
}

impl Counts {
    fn of_http(responses: u64, refusals: u64) -> Self {
        Self { begun: responses, ended: responses, asked: 0, answered: responses.saturating_sub(refusals) }
    }

    fn of_row(row: &Row) -> Self {
        match row.bytes {
            Some((asked, answered)) => Self {
                begun: row.total_sessions,
                ended: row.total_sessions.saturating_sub(row.sessions),
                asked,
                answered,
            },
            None => Self { begun: row.total_sessions, ..Self::of_http(row.answers.responses, row.refusals) },
        }
    }

    fn of_frontend(frontend: &Frontend) -> Self {
        Self::of_http(frontend.answers.responses, frontend.refusals)
    }

    fn with(self, other: Self, join: fn(u64, u64) -> u64) -> Self {
        Self {
            begun: join(self.begun, other.begun),
            ended: join(self.ended, other.ended),
            asked: join(self.asked, other.asked),
            answered: join(self.answered, other.answered),
        }
    }

    fn plus(self, other: Self) -> Self {
        self.with(other, u64::saturating_add)
    }

    fn since(self, then: Self) -> Self {
        self.with(then, u64::saturating_sub)
    }
}

/// Since it last answered well.
#[derive(Default)]
struct Tally {
    is_tcp: bool,
    has_answered: bool,
    own: Counts,
    usual: Counts,
    /// The usual connections that have begun and ended since its first began, and those that are open on each node.
    turned: u64,
    open: BTreeMap<NodeName, u64>,
    /// More of those come and go in one look than are open.
    is_brisk: bool,
}

impl Tally {
    fn answers(&self) -> bool {
        self.own.answered > if self.is_tcp { 0 } else { self.own.ended / FEW_GOOD }
    }

    fn begin_again_if_it_answers(&mut self) {
        if self.answers() {
            *self = Self { has_answered: true, ..Self::default() };
        }
    }

    fn judge(&self) -> Mute {
        let Self { own, usual, turned, .. } = *self;
        let (open, others_answer) =
            (self.open.values().sum::<u64>(), usual.answered > 0 && usual.answered * 2 >= usual.ended);
        let is_behind = others_answer && usual.ended >= AFTER_SILENCE && own.ended >= AFTER_SILENCE;
        let has_a_past = others_answer && usual.ended >= SHORTEST_PAST && own.ended >= AFTER_SILENCE;
        let refused =
            |it: Counts| Answers { responses: it.ended, errors: it.ended.saturating_sub(it.answered) };
        let is_beyond_chance = || errors::rise(refused(own), refused(usual), &Gates::default()) == Rise::Sure;
        let is_unheard = own.asked > 0 && !self.has_answered;
        match () {
            () if self.answers() || own.begun == 0 => Mute::No,
            () if has_a_past && !self.is_tcp && is_beyond_chance() => {
                Mute::Surely("answers hardly anything but 4xx")
            }
            () if self.is_tcp && (is_behind || (is_unheard && own.ended >= AFTER_REQUESTS)) => {
                Mute::Surely("closes its connections without an answer")
            }
            () if own.ended == 0
                && own.begun >= AFTER_SILENCE
                && turned >= AFTER_SILENCE.max(open * TURNOVERS) =>
            {
                Mute::Surely("leaves its connections hanging")
            }
            () if is_unheard
                || (others_answer && (own.ended > 0 || (self.is_brisk && !self.has_answered))) =>
            {
                Mute::Perhaps
            }
            () => Mute::No,
        }
    }
}

/// Some services, such as syslog, never answer.
fn ever_answers(backend: &ProxyName, snapshot: &Snapshot) -> bool {
    snapshot.backend(backend).any(|(_, row)| row.bytes.is_none_or(|(_, ever)| ever > row.total_sessions))
}

fn gained(id: &RowId, then: &Snapshot, now: &Snapshot) -> Counts {
    then.rows
        .get(id)
        .zip(now.rows.get(id))
        .map_or_else(Counts::default, |(then, now)| Counts::of_row(now).since(Counts::of_row(then)))
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Frontend(ProxyName),
    Backend(ProxyName),
}

/// What returned servers and nodes have exchanged with their clients. Each count is between two reads of one worker.
#[derive(Default)]
pub struct Exchanges {
    servers: BTreeMap<RowId, Tally>,
    nodes: BTreeMap<NodeName, BTreeMap<Part, Tally>>,
}

impl Exchanges {
    /// Each of the `judged` rows is compared with all others of its backend but the `batch`.
    pub fn count_servers(
        &mut self,
        node: &NodeName,
        judged: &BTreeSet<RowId>,
        batch: &BTreeSet<RowId>,
        then: &Snapshot,
        now: &Snapshot,
    ) {
        let backends = BTreeSet::from_iter(judged.iter().map(|id| &id.backend));
        for backend in backends.into_iter().filter(|it| ever_answers(it, now)) {
            let others = || now.backend(backend).filter(|(id, _)| !batch.contains(id));
            let all = others().map(|(id, _)| gained(id, then, now)).fold(Counts::default(), Counts::plus);
            let all_open: u64 = others().map(|(_, row)| row.sessions).sum();
            for (id, row) in now.backend(backend).filter(|(id, _)| judged.contains(id)) {
                let own = gained(id, then, now);
                let (usual, open) = if batch.contains(id) {
                    (all, all_open)
                } else {
                    (all.since(own), all_open - row.sessions)
                };
                let (tally, turned) =
                    (self.servers.entry(id.clone()).or_default(), usual.begun.min(usual.ended));
                tally.turned += if tally.own.begun > 0 { turned } else { 0 };
                tally.open.insert(node.clone(), open);
                (tally.is_tcp, tally.is_brisk) = (row.bytes.is_some(), tally.is_brisk || turned > open);
                // An earlier batch has answered before.
                tally.has_answered |= !batch.contains(id);
                (tally.own, tally.usual) = (tally.own.plus(own), tally.usual.plus(usual));
            }
        }
    }

    /// The servers that surely fail, and how.
    pub fn mute_servers(&self) -> impl Iterator<Item = (&RowId, &'static str)> {
        self.servers.iter().filter_map(|(id, tally)| {
            if let Mute::Surely(how) = tally.judge() { Some((id, how)) } else { None }
        })
    }

    /// `before` is from before the node left.
    pub fn count_node(&mut self, node: &NodeName, before: &Snapshot, then: &Snapshot, now: &Snapshot) {
        let parts = self.nodes.entry(node.clone()).or_default();
        for (name, usual) in &before.frontends {
            let Some((then, now)) = then.frontends.get(name).zip(now.frontends.get(name)) else { continue };
            let tally = parts.entry(Part::Frontend(name.clone())).or_default();
            (tally.own, tally.usual) = (
                tally.own.plus(Counts::of_frontend(now).since(Counts::of_frontend(then))),
                Counts::of_frontend(usual),
            );
        }
        let is_tcp = |name: &&ProxyName| {
            before.backend(name).any(|(_, row)| row.bytes.is_some()) && ever_answers(name, before)
        };
        for name in before.backends.keys().filter(is_tcp) {
            let (tally, rows) = (parts.entry(Part::Backend(name.clone())).or_default(), || {
                before.backend(name).map(|(_, row)| row)
            });
            let expected = rows().map(|row| row.rate).sum::<u64>() * text::between(then.at, now.at).as_secs();
            tally.turned += if tally.own.begun > 0 { expected } else { 0 };
            tally.open.insert(node.clone(), rows().map(|row| row.sessions).sum());
            tally.is_brisk |= expected > tally.open[node];
            (tally.is_tcp, tally.usual) =
                (true, rows().map(Counts::of_row).fold(Counts::default(), Counts::plus));
            tally.own = now.backend(name).map(|(id, _)| gained(id, then, now)).fold(tally.own, Counts::plus);
        }
    }

    /// Before each look, so that what has gone well does not hide what follows.
    pub fn forget_the_good(&mut self) {
        self.servers
            .values_mut()
            .chain(self.nodes.values_mut().flat_map(BTreeMap::values_mut))
            .for_each(Tally::begin_again_if_it_answers);
    }

    pub fn is_mute(&self, subject: &Subject) -> Mute {
        // A node's past says less than a server's neighbours: its only clients may be probes and scanners just now.
        let in_the_end = |tally: &Tally| match tally.judge() {
            Mute::Surely(why) if tally.own.asked == 0 && tally.own.ended > 0 => Mute::Likely(why),
            other => other,
        };
        match subject {
            Subject::Server(id) => self.servers.get(id).map(Tally::judge),
            Subject::Node(name) => {
                self.nodes.get(name).and_then(|parts| parts.values().map(in_the_end).max())
            }
            Subject::Backend(_) => None,
        }
        .unwrap_or(Mute::No)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_is_a_failure_only_where_it_is_not_usual() {
        let counts = |[begun, ended, asked, answered]: [u64; 4]| Counts { begun, ended, asked, answered };
        for (what, is_tcp, own, usual, open, fails) in [
            ("hanging", true, [25, 0, 0, 0], [50, 50, 900, 900], 1, true),
            ("a pool of long connections", true, [25, 0, 0, 0], [50, 50, 900, 900], 400, false),
            ("clients that leave a backup", true, [100, 0, 0, 0], [0, 100, 900, 900], 0, false),
            ("closing", true, [5, 5, 90, 0], [0; 4], 0, true),
            ("probes", true, [30, 30, 0, 0], [60, 60, 0, 0], 0, false),
            ("404", false, [20, 20, 0, 0], [40, 40, 0, 39], 0, true),
            ("404 but for a probe", false, [30, 30, 0, 2], [60, 60, 0, 60], 0, true),
            ("404 after a short past", false, [20, 20, 0, 0], [4, 4, 0, 4], 0, true),
            ("a scanner", false, [20, 20, 0, 0], [40, 40, 0, 3], 0, false),
        ] {
            let (own, usual, open) = (counts(own), counts(usual), [("lb".parse().unwrap(), open)].into());
            let tally =
                Tally { is_tcp, own, usual, turned: usual.begun.min(usual.ended), open, ..Tally::default() };
            assert_eq!(matches!(tally.judge(), Mute::Surely(_)), fails, "{what}");
        }
    }
}
