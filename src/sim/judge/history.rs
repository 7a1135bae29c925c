//! What one node and each of its rows have been, and who made them so.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    model::{Admin, RowId},
    sim::{
        haproxy::{Lines, Origin, RowState, Server, Worker},
        trace::Pid,
    },
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Author {
    Run(Pid),
    Colleague,
    Agent,
    /// A worker started with it, from the config or the state file, or stopped.
    Worker,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sample {
    pub own: RowState,
    pub effective: Admin,
    pub configured: u32,
    pub disabled: bool,
    pub is_slot: bool,
    pub origin: Option<Origin>,
}

#[derive(Debug)]
pub struct Entry {
    pub at: Duration,
    pub by: Author,
    /// `None` while no running worker has the row.
    pub sample: Option<Sample>,
}

#[derive(Default)]
pub struct History {
    rows: BTreeMap<RowId, Vec<Entry>>,
    /// When HAProxy last stopped, and who stopped it, unless it runs.
    pub down: Option<(Duration, Option<Pid>)>,
    /// When it last ran after a stop.
    pub came_up: Duration,
    /// When a worker last came or went by no act of hafleet's.
    pub replaced: Duration,
    /// When its link was last cut, frozen or slow, or its worker hung.
    pub disturbed: Duration,
    /// When each worker read its files, and when it came up.
    pub loads: Vec<(Duration, Duration)>,
    /// What its current worker has had in the map and the ACL, and since when.
    pub tables: Vec<(Duration, Lines)>,
    /// When the state file last lost its pins by no act of hafleet's.
    pub wiped: Duration,
    pub inventory_edited: Duration,
    pub config_edited: bool,
    /// When the node was last taken out of rotation, and by whom.
    pub left: Option<(Duration, Pid)>,
}

fn sample(server: &Server) -> Option<Sample> {
    (!server.dormant).then(|| Sample {
        own: server.state(),
        effective: server.effective(),
        configured: server.line.weight,
        disabled: server.line.disabled,
        is_slot: server.line.slot,
        origin: server.origin,
    })
}

impl History {
    fn add(&mut self, row: &RowId, entry: Entry) {
        if !self.rows.contains_key(row) {
            let absent = Entry { at: Duration::ZERO, by: Author::Worker, sample: None };
            self.rows.insert(row.clone(), Vec::from_iter((!entry.at.is_zero()).then_some(absent)));
        }
        let entries = self.rows.get_mut(row).expect("it was just added");
        if entries.last().is_none_or(|last| last.sample != entry.sample) {
            entries.push(entry);
        }
    }

    pub fn row_changed(&mut self, row: &RowId, worker: &Worker, by: Author, at: Duration) {
        for place in
            worker.servers.find(row).into_iter().flat_map(|place| worker.servers.with_trackers(place))
        {
            let server = &worker.servers[place];
            self.add(&server.line.row, Entry { at, by, sample: sample(server) });
        }
    }

    pub fn worker_changed(&mut self, worker: Option<&Worker>, at: Duration) {
        let gone = self.rows.keys().filter(|row| worker.is_none_or(|it| it.servers.find(row).is_none()));
        for row in gone.cloned().collect::<Vec<_>>() {
            self.add(&row, Entry { at, by: Author::Worker, sample: None });
        }
        for server in worker.iter().flat_map(|worker| &worker.servers.all) {
            self.add(&server.line.row, Entry { at, by: Author::Worker, sample: sample(server) });
        }
    }

    pub fn rows(&self) -> impl Iterator<Item = &RowId> {
        self.rows.keys()
    }

    /// Every entry that has been in force at `time` or later.
    pub fn since(&self, row: &RowId, time: Duration) -> &[Entry] {
        let entries = self.rows.get(row).map_or(&[][..], Vec::as_slice);
        &entries[entries.partition_point(|entry| entry.at < time).saturating_sub(1)..]
    }

    pub fn now(&self, row: &RowId) -> Option<Sample> {
        self.rows.get(row)?.last()?.sample
    }

    /// Whether the row has been so, or gone, at some moment since `time`.
    pub fn has_been(&self, row: &RowId, time: Duration, so: impl Fn(Sample) -> bool) -> bool {
        self.since(row, time).iter().any(|entry| entry.sample.is_none_or(&so))
    }

    pub fn present_since(&self, row: &RowId, time: Duration) -> bool {
        !self.has_been(row, time, |_| false)
    }

    /// How often a colleague or an agent has changed the row since `time`.
    pub fn meddlings(&self, row: &RowId, time: Duration) -> usize {
        let meddled =
            |entry: &&Entry| entry.at >= time && matches!(entry.by, Author::Colleague | Author::Agent);
        self.since(row, time).iter().filter(meddled).count()
    }

    /// The entries from `time` on in which a colleague or an agent has changed the row's state, and not only its weight.
    pub fn states_set_by_others(&self, row: &RowId, time: Duration) -> impl Iterator<Item = &Entry> {
        let state = |entry: &Entry| entry.sample.map(|it| it.own.admin);
        let changes = self.since(row, time).windows(2).filter(move |it| state(&it[0]) != state(&it[1]));
        changes.map(|it| &it[1]).filter(|it| matches!(it.by, Author::Colleague | Author::Agent))
    }

    pub fn down_ever_since(&self, time: Duration) -> bool {
        self.down.is_some_and(|(since, _)| since < time)
    }
}
