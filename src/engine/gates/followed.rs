//! A node whose traffic the built-in gate counts, and what has been moved on it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;

use super::earlier;
use crate::{
    change::Change,
    decide::idle,
    model::{Admin, Answers, Load, Node, ProxyName, Row, RowId, Snapshot, Target, text},
};

/// With no request for this long, none is waited for.
const SILENCE: Duration = Duration::from_secs(10);

pub struct Followed {
    pub(super) node: Node,
    pub(super) before: BTreeMap<ProxyName, Load>,
    pub(super) returned: BTreeSet<RowId>,
    /// The backends in which the change still has a row to return.
    pub(super) incomplete: BTreeSet<ProxyName>,
    /// Those of a roll's earlier batches.
    pub(super) earlier: BTreeSet<RowId>,
    /// If the node itself has returned: a read from before it left, or else the first since.
    pub(super) before_it_left: Option<Arc<Snapshot>>,
    /// The read up to which responses have been counted.
    pub(super) mark: Arc<Snapshot>,
    /// It had traffic on an earlier worker, so some is expected until `SILENCE` after this.
    pub(super) expects_traffic: Option<Timestamp>,
    /// One of its servers has had a request since the first mark.
    pub(super) has_served: bool,
}

impl Followed {
    /// Every backend of a node that has moved nothing itself.
    pub fn whole(node: &Node, mark: Arc<Snapshot>) -> Self {
        let (before, returned) = (mark.backends.clone(), BTreeSet::new());
        Self {
            node: node.clone(),
            before,
            returned,
            incomplete: BTreeSet::new(),
            earlier: BTreeSet::new(),
            before_it_left: None,
            mark,
            expects_traffic: None,
            has_served: false,
        }
    }

    /// The backends that the change has moved on the node. `first` is the run's first read of it.
    pub fn rows(
        change: &Change,
        node: &Node,
        mark: Arc<Snapshot>,
        first: Option<&Arc<Snapshot>>,
    ) -> Option<Self> {
        let (before, holds) = change.load_before.get(&node.name).zip(change.holds_on(&node.name))?;
        let returned = holds.states().iter().filter(|(id, hold)| {
            hold.want.admin() == Admin::Ready
                && before.contains_key(&id.backend)
                && change.roll().is_none_or(|job| hold.last_step >= job.batch_began)
        });
        let returned = idle::with_trackers(&returned.map(|(id, _)| id.clone()).collect(), &mark);
        let is_rolling = change.roll().is_some_and(|job| !job.job.undoes);
        let earlier =
            if is_rolling { &earlier::rows(change, &node.name, &mark) - &returned } else { BTreeSet::new() };
        let was_in_use = first.is_some_and(|it| {
            it.worker != mark.worker && is_in_use(it, |backend| before.contains_key(backend))
        });
        let out = holds
            .states()
            .iter()
            .filter(|(_, hold)| hold.is_out() && !hold.is_leaving() && hold.baseline.admin() == Admin::Ready);
        Some(Self {
            before: before.clone(),
            returned,
            incomplete: out.map(|(id, _)| id.backend.clone()).collect(),
            earlier,
            expects_traffic: was_in_use.then_some(mark.at),
            ..Self::whole(node, mark)
        })
    }

    /// The backends in which a roll's `machines` serve, where the config has brought them back and no write has.
    pub fn machines(node: &Node, mark: Arc<Snapshot>, machines: &[Target]) -> Option<Self> {
        let serves =
            |(id, row): &(&RowId, &Row)| row.would_serve() && machines.iter().any(|it| it.is_in(id, row));
        let returned = BTreeSet::from_iter(mark.rows.iter().filter(serves).map(|(id, _)| id.clone()));
        let mut whole = Self { expects_traffic: Some(mark.at), ..Self::whole(node, mark) };
        whole.before.retain(|backend, _| returned.iter().any(|id| id.backend == *backend));
        // The machines' own answers say nothing of what is usual.
        for id in &returned {
            if let Some(load) = whole.before.get_mut(&id.backend) {
                let Answers { responses, errors } = load.answers().since(whole.mark.rows[id].answers);
                (load.responses, load.errors) = (responses, errors);
            }
        }
        (!returned.is_empty()).then_some(Self { returned, ..whole })
    }

    /// A node that is back in rotation.
    pub fn returned(node: &Node, mark: Arc<Snapshot>, first: Option<&Arc<Snapshot>>) -> Self {
        let before_it_left = first.unwrap_or(&mark).clone();
        let mut whole = Self::whole(node, mark);
        // The new worker has no history of its own.
        whole.before.extend(before_it_left.backends.clone());
        let expects_traffic = is_in_use(&before_it_left, |_| true).then_some(whole.mark.at);
        Self { before_it_left: Some(before_it_left), expects_traffic, ..whole }
    }

    /// Whether rows of the backend have returned, and no more are to come.
    pub(super) fn has_got_back(&self, backend: &ProxyName) -> bool {
        self.returned.iter().any(|it| it.backend == *backend) && !self.incomplete.contains(backend)
    }

    pub(super) fn is_expecting(&self) -> bool {
        self.expects_traffic.is_some_and(|since| text::between(since, self.mark.at) < SILENCE)
    }

    /// Whether more requests are to be expected.
    pub(super) fn is_in_use(&self) -> bool {
        self.is_expecting() || is_in_use(&self.mark, |backend| self.before.contains_key(backend))
    }
}

pub fn is_in_use(snapshot: &Snapshot, counts: impl Fn(&ProxyName) -> bool) -> bool {
    snapshot.rows.iter().any(|(id, row)| has_traffic(row) && counts(&id.backend))
}

pub fn has_traffic(row: &Row) -> bool {
    row.idle_for.is_some_and(|idle| idle < SILENCE)
}
