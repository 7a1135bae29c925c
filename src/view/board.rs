//! The live state of a process, folded for the screen and the metrics.

use std::collections::{BTreeMap, VecDeque};

use jiff::Timestamp;

use crate::{
    decide::entries::are_as_asked,
    events::{Activity, GateState, NodeNews, RunNews, Update},
    model::{
        Admin, ChangeId, EntryId, Event, FleetName, Node, NodeName, Notice, Observation, ProxyName, Role,
        RowId, Title, Touch, Values, Zone, text,
    },
};

const LOG_LENGTH: usize = 2000;

#[derive(Debug, Clone)]
pub struct NodeView {
    pub zone: Zone,
    pub role: Role,
    pub activity: Activity,
    pub observation: Option<Observation>,
    /// The last time that the node answered.
    pub seen: Option<Timestamp>,
    /// What each change wants of the node's rows.
    pub wanted: BTreeMap<ChangeId, Vec<(RowId, Admin)>>,
    /// A change has shut the node down, so silence from HAProxy is right.
    pub shut_down: bool,
    pub rows_held: usize,
    pub rows_wanted: usize,
    /// Wanted rows that the last read showed otherwise.
    pub rows_off: usize,
    /// The weights that each change has set, a ramp's too.
    pub weights: BTreeMap<ChangeId, Vec<(RowId, u32)>>,
    /// Those that the last read showed otherwise.
    pub weights_off: usize,
    /// The same for the entries of maps and ACLs.
    pub entries: BTreeMap<ChangeId, Vec<(EntryId, Values)>>,
    pub entries_off: usize,
    pub sessions: u64,
    /// Requests a second: on the wanted rows, on the rest of their backends, on the whole node.
    pub rates: [u64; 3],
    /// Backends none of whose servers takes new requests.
    pub empty_backends: Vec<ProxyName>,
    pub reloads: u64,
    pub repairs: u64,
    pub exposure_ms: u64,
    pub alarm: Option<String>,
}

/// How a node is doing, worst first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    Failed,
    Unheld,
    Unknown,
    Working,
    Waiting,
    /// Nothing is held on it, and a backend has no server left.
    NoServer,
    Stopped,
    Held,
    Done,
    Serving,
}

impl NodeView {
    pub fn weights_held(&self) -> usize {
        self.weights.values().map(Vec::len).sum()
    }

    pub fn entries_held(&self) -> usize {
        self.entries.values().map(Vec::len).sum()
    }

    fn hear(&mut self, news: NodeNews) {
        match news {
            NodeNews::Doing(activity) => self.activity = activity,
            NodeNews::Answered(at) => self.seen = Some(at),
            NodeNews::Observed(observation, at) => {
                self.seen = match self.observation.insert(observation) {
                    Observation::Up(snapshot) => Some(snapshot.at),
                    Observation::Stopped(_) => Some(at),
                    Observation::Unknown(_) => self.seen,
                };
                self.tally();
            }
            NodeNews::Wanted(change, wanted) => {
                self.wanted.insert(change.clone(), wanted.states);
                self.entries.insert(change.clone(), wanted.entries);
                self.weights.insert(change, wanted.weights);
                self.shut_down = wanted.shut_down;
                self.tally();
            }
            NodeNews::NothingWanted | NodeNews::NotInvolved => {
                (self.wanted, self.weights, self.entries, self.shut_down) = Default::default();
                self.tally();
            }
            NodeNews::Alarm(alarm) => self.alarm = alarm,
        }
    }

    /// Recomputes the counts after `observation` or `wanted` changed, so that drawing stays cheap.
    pub fn tally(&mut self) {
        let wanted: BTreeMap<_, _> = self.wanted.values().flatten().map(|(row, want)| (row, *want)).collect();
        self.rows_wanted = wanted.len();
        self.rows_held = wanted.values().filter(|want| **want != Admin::Ready).count();
        (self.rows_off, self.sessions, self.rates) = (0, 0, [0; 3]);
        self.empty_backends.clear();
        (self.weights_off, self.entries_off) = (0, 0);
        let Some(snapshot) = self.observation.as_ref().and_then(Observation::snapshot) else { return };
        self.weights_off = self
            .weights
            .values()
            .flatten()
            .filter(|(id, weight)| snapshot.rows.get(id).is_some_and(|row| row.weight != *weight))
            .count();
        let is_off = |(id, want): &&(EntryId, Values)| {
            snapshot
                .tables
                .as_ref()
                .and_then(|it| it.found.get(id))
                .is_some_and(|it| !are_as_asked(&it.values, want))
        };
        self.entries_off = self.entries.values().flatten().filter(is_off).count();
        let is_empty = |name: &&ProxyName| !snapshot.backend(name).any(|(_, row)| row.usable());
        self.empty_backends.extend(snapshot.backends_with_servers().filter(is_empty).cloned());
        let backends: std::collections::BTreeSet<_> = wanted.keys().map(|row| &row.backend).collect();
        for (id, row) in &snapshot.rows {
            match wanted.get(id) {
                Some(want) => {
                    let now = row.bits.effective();
                    self.rows_off += usize::from(now < *want || (*want == Admin::Ready && now != *want));
                    self.sessions += row.sessions;
                    self.rates[0] += row.rate;
                }
                None if backends.contains(&id.backend) => self.rates[1] += row.rate,
                None => {}
            }
            self.rates[2] += row.rate;
        }
        if wanted.is_empty() {
            self.sessions = snapshot.rows.values().map(|row| row.sessions).sum();
        }
    }
}

/// The header's facts.
#[derive(Debug, Clone, Default)]
pub struct RunView {
    pub title: String,
    /// Waves begun, and waves in all; `None` outside a rollout.
    pub wave: Option<(usize, usize)>,
    pub interval: std::time::Duration,
    pub next_wave: Option<Timestamp>,
    /// Failures have stopped the waves; the run ends then unless the operator retries.
    pub giving_up: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub gate: GateState,
    pub paused: bool,
    /// A roll's batches that are done, and how many there are.
    pub batches: Option<(usize, usize)>,
    /// A runbook's steps, and how many of them are done.
    pub steps: Option<(Vec<Title>, usize)>,
}

#[derive(Debug, Clone)]
pub struct Board {
    pub fleet: FleetName,
    pub started: Timestamp,
    /// Data older than this says nothing about a node.
    pub stale_after: std::time::Duration,
    pub run: RunView,
    pub nodes: BTreeMap<NodeName, NodeView>,
    /// The open changes that this process attends or stands by for, with their deadlines.
    pub changes: BTreeMap<ChangeId, Option<Timestamp>>,
    pub store_error: Option<String>,
    pub headroom: Option<f64>,
    pub touch: Option<Touch>,
    pub log: VecDeque<Notice>,
    /// How many came before the log's first.
    pub events_dropped: u64,
}

impl Board {
    pub fn new(fleet: FleetName, started: Timestamp) -> Self {
        Self {
            fleet,
            started,
            stale_after: std::time::Duration::from_secs(4),
            run: RunView::default(),
            nodes: BTreeMap::new(),
            changes: BTreeMap::new(),
            store_error: None,
            headroom: None,
            touch: None,
            log: VecDeque::new(),
            events_dropped: 0,
        }
    }

    pub fn view(&mut self, node: &Node) -> &mut NodeView {
        self.entry(node.name.clone(), node.zone.clone(), node.role.clone())
    }

    fn entry(&mut self, name: NodeName, zone: Zone, role: Role) -> &mut NodeView {
        self.nodes.entry(name).or_insert_with(|| NodeView {
            zone,
            role,
            activity: Activity::Watched,
            observation: None,
            seen: None,
            wanted: BTreeMap::new(),
            shut_down: false,
            rows_held: 0,
            rows_wanted: 0,
            rows_off: 0,
            weights: BTreeMap::new(),
            weights_off: 0,
            entries: BTreeMap::new(),
            entries_off: 0,
            sessions: 0,
            rates: [0; 3],
            empty_backends: Vec::new(),
            reloads: 0,
            repairs: 0,
            exposure_ms: 0,
            alarm: None,
        })
    }

    pub fn is_unknown(&self, view: &NodeView, now: Timestamp) -> bool {
        let answered = matches!(
            (&view.observation, view.shut_down),
            (Some(Observation::Up(_)), _) | (Some(Observation::Stopped(_)), true)
        );
        !answered || view.seen.is_none_or(|seen| text::between(seen, now) >= self.stale_after)
    }

    pub fn condition(&self, view: &NodeView, now: Timestamp) -> Condition {
        match (&view.activity, &view.observation) {
            (Activity::Failed(_), _) => Condition::Failed,
            _ if self.is_unknown(view, now) => Condition::Unknown,
            _ if view.alarm.is_some() => Condition::Unheld,
            (Activity::Working(_), _) => Condition::Working,
            (Activity::Waiting, _) => Condition::Waiting,
            (_, Some(Observation::Stopped(_))) => Condition::Stopped,
            _ if view.rows_off + view.weights_off + view.entries_off > 0 || view.shut_down => {
                Condition::Unheld
            }
            (Activity::Done, _) => Condition::Done,
            _ if view.rows_held + view.weights_held() + view.entries_held() > 0 => Condition::Held,
            _ if !view.empty_backends.is_empty() => Condition::NoServer,
            _ => Condition::Serving,
        }
    }

    pub fn fold(&mut self, update: Update) {
        match update {
            Update::Notice(notice) => self.apply(&notice),
            Update::Node { name, news: NodeNews::NotInvolved, .. } => drop(self.nodes.remove(&name)),
            Update::Node { name, zone, role, news } => self.entry(name, zone, role).hear(news),
            Update::Run(news) => self.hear(news),
        }
    }

    fn hear(&mut self, news: RunNews) {
        match news {
            RunNews::Title(title) => self.run.title = title,
            RunNews::Took { change, expires, nodes } => {
                self.changes.insert(change, expires);
                self.nodes.retain(|name, _| nodes.contains(name));
            }
            RunNews::Wave(wave) => self.run.wave = wave,
            RunNews::Interval(interval) => self.run.interval = interval,
            RunNews::NextWaveAt(at) => self.run.next_wave = at,
            RunNews::GivingUpAt(at) => self.run.giving_up = at,
            RunNews::Until(at) => self.run.until = at,
            RunNews::Gate(state) => self.run.gate = state,
            RunNews::Paused(paused) => self.run.paused = paused,
            RunNews::Batches(done, of) => self.run.batches = Some((done, of)),
            RunNews::Steps(all, done) => {
                self.run = RunView { steps: Some((all, done)), paused: self.run.paused, ..RunView::default() }
            }
            RunNews::Watching => {
                self.run.title = "watch".into();
                self.nodes.values_mut().for_each(|view| view.activity = Activity::Watched);
            }
            RunNews::Headroom(headroom) => self.headroom = headroom,
            RunNews::OpenChanges(changes) => self.changes = changes,
            RunNews::StoppedWatching(id) => self.nodes.retain(|_, view| {
                view.weights.remove(&id);
                view.wanted.remove(&id).inspect(|_| view.tally());
                !view.wanted.is_empty()
            }),
            RunNews::StoreError(error) => self.store_error = error,
        }
    }

    pub fn apply(&mut self, notice: &Notice) {
        let mut edit = |node: &NodeName, edit: &dyn Fn(&mut NodeView)| {
            self.nodes.get_mut(node).map(edit);
        };
        match &notice.record.event {
            // It would crowd out what people need to see.
            event if super::event::describe(event).is_none() => return,
            Event::Roll { roll } => self.run.batches = Some((0, roll.batches.len())),
            Event::BatchDone { number, of } => self.run.batches = Some((*number, *of)),
            Event::Departed { node } => drop(self.nodes.remove(node)),
            Event::Reloaded { node, .. } => edit(node, &|view| view.reloads += 1),
            Event::Repaired { node, exposure_ms, .. } => edit(node, &|view| {
                view.repairs += 1;
                view.exposure_ms += exposure_ms;
            }),
            _ => {}
        }
        if self.log.len() == LOG_LENGTH {
            self.log.pop_front();
            self.events_dropped += 1;
        }
        self.log.push_back(notice.clone());
    }
}
