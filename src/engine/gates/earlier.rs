//! The machines of a roll's earlier batches. A release can go bad a while after it has passed its gate.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};

use super::errors::{self, Rise};
use super::mute::Exchanges;
use crate::{
    change::Change,
    decide::idle,
    model::{Admin, Answers, Gates, NodeName, ProxyName, RowId, Snapshot, text},
};

/// There may be hundreds, and each is looked at in every batch. So it takes this percentage of errors to fail one.
const MOSTLY: f64 = 50.0;

/// The rows that the roll has returned on the node, with those that track them, unless they were failing before it.
pub fn rows(change: &Change, node: &NodeName, snapshot: &Snapshot) -> BTreeSet<RowId> {
    let holds = change.holds_on(node).into_iter().flat_map(|holds| holds.states());
    let returned = holds
        .filter(|(_, hold)| hold.want.admin() == Admin::Ready && !hold.is_live() && !hold.before.failing);
    idle::with_trackers(&returned.map(|(id, _)| id.clone()).collect(), snapshot)
}

#[derive(Default)]
pub struct Earlier {
    /// Each row's answers since they were last good.
    windows: BTreeMap<RowId, Answers>,
    /// On each node, those that should serve and are down.
    down: BTreeMap<NodeName, BTreeSet<RowId>>,
    exchanges: Exchanges,
}

impl Earlier {
    pub fn count(&mut self, node: &NodeName, rows: &BTreeSet<RowId>, then: &Snapshot, now: &Snapshot) {
        if then.worker == now.worker {
            self.exchanges.count_servers(node, rows, &BTreeSet::new(), then, now);
        }
        let mut down = BTreeSet::new();
        let up = LazyCell::new(|| {
            BTreeSet::from_iter(now.rows.iter().filter(|(_, row)| row.usable()).map(|(id, _)| &id.server))
        });
        for (id, row) in rows.iter().filter_map(|id| Some((id, now.rows.get(id)?))) {
            let before = then.rows.get(id).filter(|_| then.worker == now.worker);
            let new = before.map_or_else(Answers::default, |before| row.answers.since(before.answers));
            if !row.would_serve() {
                self.windows.remove(id);
            } else if new.responses > 0 {
                let window = self.windows.entry(id.clone()).or_default();
                *window = *window + new;
            }
            // A database that has changed its role is up in its other pool.
            if row.would_serve() && !row.usable() && !up.contains(&id.server) {
                down.insert(id.clone());
            }
        }
        self.down.insert(node.clone(), down);
    }

    /// What is wrong with them, if anything.
    pub fn judge(&mut self, usual: impl Fn(&ProxyName) -> Answers, limits: &Gates) -> Option<String> {
        self.windows.retain(|_, window| window.error_share() >= MOSTLY);
        self.exchanges.forget_the_good();
        let failing = self
            .windows
            .iter()
            .filter(|(id, window)| errors::rise(**window, usual(&id.backend), limits) == Rise::Sure);
        let failing = failing
            .map(|(id, window)| format!("{id} answers {:.0}% of requests with errors", window.error_share()));
        let failing = failing.chain(self.exchanges.mute_servers().map(|(id, how)| format!("{id} {how}")));
        let is_down_on_most =
            |id: &&RowId| self.down.values().filter(|down| down.contains(id)).count() * 2 > self.down.len();
        let down = BTreeSet::from_iter(self.down.values().flatten().filter(is_down_on_most));
        let all = Vec::from_iter(failing.chain(down.iter().map(|id| format!("{id} fails its check"))));
        (!all.is_empty()).then(|| {
            format!("since its batch has passed, {}; --allow failed-gate accepts that", text::some_of(all, 2))
        })
    }
}
