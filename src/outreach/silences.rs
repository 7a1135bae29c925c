//! One silence for each node that has an outage.
//!
//! The journal says which those are, and Alertmanager which silences a change has, by their author.
//! So whichever process attends a change renews and ends what another began. Events only say when to look.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::StreamExt;
use jiff::Timestamp;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{
    Complaint,
    alertmanager::{Api, Cluster, Matcher, Silence},
};
use crate::{
    change::Change,
    inventory::{Alertmanager, Inventory, placeholders},
    journal::Catalog,
    latest::lock,
    model::{ChangeId, Clock, Event, FleetName, Host, Milestone, Node, Notice, range, text},
};

const RETRY_AFTER: Duration = Duration::from_secs(5);
/// Alertmanager moves a start in the past up to its own present, so its clock may lag this much.
const BACKDATED: Duration = Duration::from_secs(600);
const CALLS_AT_ONCE: usize = 8;

/// Why a change is looked at.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Interest {
    /// Without an outage, Alertmanager need not be asked.
    Attended,
    MayHaveSilences,
}

enum Call {
    Post(Silence),
    End(String),
}

pub struct Silencer {
    cluster: Cluster,
    settings: Alertmanager,
    fleet: FleetName,
    /// Hosts that run several nodes, whose name therefore stands for none of them.
    shared_hosts: BTreeSet<Host>,
    catalog: Catalog,
    clock: Clock,
    changes: Mutex<BTreeMap<ChangeId, Interest>>,
    wake: Notify,
    /// What the operator should know of the silences that the last look left in place.
    parting_words: Mutex<Vec<String>>,
}

impl Silencer {
    pub fn new(
        inventory: &Inventory,
        settings: &Alertmanager,
        cluster: Cluster,
        catalog: Catalog,
        clock: Clock,
    ) -> Self {
        let mut hosts = BTreeSet::new();
        let shared = inventory.nodes.values().map(|node| &node.host).filter(|host| !hosts.insert(*host));
        Self {
            cluster,
            settings: settings.clone(),
            fleet: inventory.name.clone(),
            shared_hosts: shared.cloned().collect(),
            catalog,
            clock,
            changes: Mutex::default(),
            wake: Notify::new(),
            parting_words: Mutex::default(),
        }
    }

    pub fn hear(&self, notice: &Notice) {
        let interest = match &notice.record.event {
            Event::Milestone { milestone: Milestone::Leaving { .. } | Milestone::InRotation, .. }
            | Event::Closed { .. }
            | Event::Restored { .. }
            | Event::Forgotten { .. }
            | Event::Departed { .. } => Interest::MayHaveSilences,
            Event::Taken { .. } | Event::Step { .. } => Interest::Attended,
            _ => return,
        };
        if let Some(id) = &notice.change {
            self.keep(id.clone(), interest);
            self.wake.notify_one();
        }
    }

    fn keep(&self, id: ChangeId, interest: Interest) {
        lock(&self.changes).entry(id).and_modify(|known| *known = interest.max(*known)).or_insert(interest);
    }

    /// The last look begins after `closing`, so it has heard everything.
    pub async fn run(self: Arc<Self>, closing: CancellationToken, complaint: Complaint) {
        loop {
            let (last, mut pause) = (closing.is_cancelled(), self.settings.lease.0 / 3);
            let changes = std::mem::take(&mut *lock(&self.changes));
            if let Err(why) = self.look(&changes).await {
                complaint.make(&why);
                changes.into_iter().for_each(|(id, interest)| self.keep(id, interest));
                pause = pause.min(RETRY_AFTER);
            }
            if last {
                return;
            }
            closing.run_until_cancelled(tokio::time::timeout(pause, self.wake.notified())).await;
        }
    }

    pub fn parting_words(&self) -> Vec<String> {
        lock(&self.parting_words).clone()
    }

    async fn look(&self, interests: &BTreeMap<ChangeId, Interest>) -> Result<(), String> {
        lock(&self.parting_words).clear();
        if interests.is_empty() {
            return Ok(());
        }
        let known = futures::future::try_join_all(interests.keys().map(|id| self.catalog.named(id))).await;
        let mut changes = Vec::new();
        for known in known
            .map_err(|error| error.to_string())?
            .into_iter()
            .flatten()
            .filter(|it| it.key.fleet == self.fleet)
        {
            let change = known.change.map_err(|error| error.to_string())?;
            if interests[&change.id] == Interest::MayHaveSilences || out(&change).next().is_some() {
                changes.push(change);
            }
        }
        if changes.is_empty() {
            return Ok(());
        }
        let now = self.clock.now();
        self.cluster.reach_all(|api| self.bring_in_line(api, &changes, now)).await?;
        for change in changes.iter().filter(|change| out(change).next().is_some()) {
            self.keep(change.id.clone(), Interest::MayHaveSilences);
            lock(&self.parting_words).push(self.how_long(change, now));
        }
        Ok(())
    }

    async fn bring_in_line(&self, api: &Api, changes: &[Arc<Change>], now: Timestamp) -> Result<(), String> {
        let present = api.silences().await?;
        let calls = Vec::from_iter(changes.iter().flat_map(|change| self.calls(change, &present, now)));
        let make = |call| async move {
            match call {
                Call::Post(silence) => api.post(&silence).await,
                Call::End(id) => api.end(&id).await,
            }
        };
        let made = futures::stream::iter(calls).map(make).buffer_unordered(CALLS_AT_ONCE);
        made.collect::<Vec<_>>().await.into_iter().collect()
    }

    /// The time that the operator has stated, if that is further off than a lease.
    fn stated_end(&self, change: &Change, now: Timestamp) -> Option<Timestamp> {
        change.expires().filter(|stated| *stated > now + self.settings.lease.0)
    }

    /// What brings the change's silences in line with its outages.
    fn calls(&self, change: &Change, present: &[Silence], now: Timestamp) -> Vec<Call> {
        let (author, lease) = (format!("hafleet {} {}", self.fleet, change.id), self.settings.lease.0);
        let mut ours = Vec::from_iter(present.iter().filter(|silence| silence.created_by == author));
        let ends_at = self.stated_end(change, now).unwrap_or(now + lease);
        let mut calls = Vec::new();
        for node in out(change) {
            let matchers = vec![self.matcher(node)];
            match ours.iter().position(|silence| silence.matchers == matchers).map(|at| ours.remove(at)) {
                // One that somebody has made longer stays so.
                Some(silence) if silence.ends_at + lease / 4 > ends_at => {}
                Some(silence) => calls.push(Call::Post(Silence { ends_at, ..silence.clone() })),
                None => calls.push(Call::Post(Silence {
                    id: None,
                    matchers,
                    starts_at: now - BACKDATED,
                    ends_at,
                    created_by: author.clone(),
                    comment: format!(
                        "{} is out of service in {}{}",
                        node.name,
                        change.id,
                        text::because(change.reason())
                    ),
                })),
            }
        }
        calls.extend(ours.into_iter().filter_map(|silence| silence.id.clone()).map(Call::End));
        calls
    }

    /// Alertmanager anchors the expression at both ends.
    fn matcher(&self, node: &Node) -> Matcher {
        let (name, host) = (regex::escape(node.name.as_ref()), regex::escape(node.host.as_ref()));
        let pattern = match &self.settings.node_pattern {
            Some(pattern) => pattern,
            None if name == host || self.shared_hosts.contains(&node.host) => "{name}(:[0-9]+)?",
            None => "({name}|{host})(:[0-9]+)?",
        };
        Matcher {
            name: self.settings.node_label.clone(),
            value: placeholders::fill(pattern, &name, &host),
            is_regex: true,
        }
    }

    fn how_long(&self, change: &Change, now: Timestamp) -> String {
        let nodes = range::fold(out(change).map(|node| &node.name));
        match self.stated_end(change, now) {
            Some(end) => format!("alerts for {nodes} are silenced until {}", text::utc(end)),
            None => format!(
                "alerts for {nodes} are silenced for at most {} more, unless a watcher of {} renews that; \
                 `shutdown --expires TIME` states a longer time",
                self.settings.lease, change.id
            ),
        }
    }
}

fn out(change: &Change) -> impl Iterator<Item = &Node> {
    change.members.values().filter(|member| member.outage.is_some()).map(|member| &member.node)
}
