//! The weights that give a shift's rows their share of each backend.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    change::{Change, Hold},
    model::{
        Admin, Field, HEAVIEST, NodeName, ProxyName, Row, RowId, Snapshot, Step, TrafficShare, Weighting,
    },
};

/// How far the share may be from what was asked for.
const TOLERANCE: f64 = 0.01;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unsteerable {
    #[error("{0} is a backup, to which no weight sends traffic")]
    Backup(RowId),
    #[error("weights do not steer the requests of {0}: {1}")]
    Weightless(ProxyName, &'static str),
    #[error("none of the named servers of {0} is in service")]
    NobodyNamed(ProxyName),
    #[error("no other server of {0} is in service with a weight, to take the rest")]
    NobodyElse(ProxyName),
    #[error("the nearest share that weights can give in {0} is {1}")]
    TooCoarse(ProxyName, TrafficShare),
    #[error("the named servers get {is} of {backend}, not {wanted}")]
    Off { backend: ProxyName, is: TrafficShare, wanted: TrafficShare },
}

/// One of a backend's active servers.
#[derive(Debug, Clone, Copy)]
struct Server {
    is_named: bool,
    /// It gets requests if it has a weight.
    counts: bool,
    weight: u32,
}

/// A shift on one node.
pub struct Shifting<'a> {
    change: &'a Change,
    step: &'a Step,
    node: &'a NodeName,
    snapshot: &'a Snapshot,
    wanted: TrafficShare,
}

fn counts(row: &Row) -> bool {
    row.bits.effective() == Admin::Ready && !row.bits.unresolved() && row.health.takes_traffic()
}

impl<'a> Shifting<'a> {
    /// `None` unless the step is a shift.
    pub fn of(
        change: &'a Change,
        step: &'a Step,
        node: &'a NodeName,
        snapshot: &'a Snapshot,
    ) -> Option<Self> {
        Some(Self { change, step, node, snapshot, wanted: step.shift? })
    }

    fn named_by(&self, step: &'a Step) -> impl Iterator<Item = (&'a RowId, &'a Row)> {
        self.snapshot.rows.iter().filter(|(id, row)| step.rows.matches(id, row.address()))
    }

    /// Those in which it names a row, until a later shift gets there.
    fn backends(&self) -> BTreeSet<&'a ProxyName> {
        let of = |step| BTreeSet::from_iter(self.named_by(step).map(|(id, _)| &id.backend));
        let later = self.change.live_steps().filter(|it| {
            it.step.number > self.step.number && it.step.shift.is_some() && it.reached.contains(self.node)
        });
        later.fold(of(self.step), |left, it| &left - &of(&it.step))
    }

    fn active(&self, backend: &'a ProxyName) -> impl Iterator<Item = (&'a RowId, &'a Row)> {
        self.snapshot.backend(backend).filter(|(_, row)| !row.backup)
    }

    fn servers(&self, backend: &'a ProxyName, weight: impl Fn(&RowId, &Row) -> u32) -> Vec<Server> {
        let server = |(id, row): (&RowId, &Row)| Server {
            is_named: self.step.rows.matches(id, row.address()),
            // A weight of 0 may be pinned as a state, which a new worker has until it is put right.
            counts: counts(row) || self.is_unweighed(id),
            weight: weight(id, row),
        };
        self.active(backend).map(server).collect()
    }

    fn is_unweighed(&self, id: &RowId) -> bool {
        self.change.members.get(self.node).is_some_and(|it| super::pins::stands_in(id, it, self.snapshot))
    }

    /// The latest step that has given the row a weight of its own.
    fn weighing(&self, id: &RowId, row: &Row) -> Option<&'a Step> {
        let mut steps =
            self.change.live_steps().filter(|it| it.step.weight.is_some() && it.includes(self.node));
        steps.rfind(|it| it.step.selects(self.node, id, row.address())).map(|it| &*it.step)
    }

    /// The row's weight with no shift.
    fn unshifted(&self, id: &RowId, row: &Row) -> u32 {
        let hold = self.change.holds_on(self.node).and_then(|it| it.live(id, Field::Weight));
        let given = self.weighing(id, row).and_then(|it| it.weight).map(|it| it.of(row.configured_weight));
        given.or_else(|| hold?.baseline.weight(row.configured_weight)).unwrap_or(row.weight)
    }

    fn solve(&self, backend: &'a ProxyName) -> Result<Vec<u32>, Unsteerable> {
        let name = || backend.clone();
        let backup = self
            .snapshot
            .backend(backend)
            .find(|(id, it)| it.backup && self.step.rows.matches(id, it.address()));
        backup.map_or(Ok(()), |(id, _)| Err(Unsteerable::Backup(id.clone())))?;
        let (servers, share) =
            (self.servers(backend, |id, row| self.unshifted(id, row)), self.wanted.fraction());
        let deaf = self.active(backend).find_map(|(_, row)| match row.weighting {
            Weighting::Connections => Some("`balance leastconn` goes by the open connections"),
            Weighting::Keys => Some("a hash shares out its keys, however busy each is"),
            other => other.objection(1),
        });
        match deaf.filter(|_| 0.0 < share && share < 1.0) {
            Some(why) => return Err(Unsteerable::Weightless(name(), why)),
            None if share > 0.0 && !servers.iter().any(|it| it.is_named && it.counts) => {
                return Err(Unsteerable::NobodyNamed(name()));
            }
            None if share < 1.0 && !servers.iter().any(|it| !it.is_named && it.counts && it.weight > 0) => {
                return Err(Unsteerable::NobodyElse(name()));
            }
            None => {}
        }
        let weights = weights_for(&servers, share);
        match share_of(&servers, &weights) {
            given if (given - share).abs() > TOLERANCE => {
                Err(Unsteerable::TooCoarse(name(), TrafficShare::near(given)))
            }
            _ => Ok(weights),
        }
    }

    /// The rows whose weights are the step's to set.
    pub fn rows(&self) -> BTreeSet<&'a RowId> {
        let is_ours = |(id, row): &(&RowId, &Row)| {
            self.weighing(id, row).is_none_or(|it| it.number < self.step.number)
                && !self.step.except_rows.get(self.node).is_some_and(|it| it.contains(id))
        };
        self.backends().into_iter().flat_map(|it| self.active(it)).filter(is_ours).map(|(id, _)| id).collect()
    }

    /// A backend that cannot be steered has none.
    pub fn weights(&self) -> BTreeMap<&'a RowId, u32> {
        let of_backend = |it| self.active(it).map(|(id, _)| id).zip(self.solve(it).unwrap_or_default());
        self.backends().into_iter().flat_map(of_backend).collect()
    }

    /// The share that the weights will give in each backend.
    pub fn shares(&self) -> Result<Vec<(&'a ProxyName, TrafficShare)>, Unsteerable> {
        let of_backend = |backend| {
            let share = share_of(&self.servers(backend, |_, row| row.weight), &self.solve(backend)?);
            Ok((backend, TrafficShare::near(share)))
        };
        self.backends().into_iter().map(of_backend).collect()
    }

    /// Whether the share cannot be given in a backend of which the change itself keeps a server out.
    pub fn contradicts_its_change(&self) -> bool {
        let is_held_out = |(id, _): (&RowId, &Row)| super::sharing::is_out_in(self.change, self.node, id);
        self.backends().into_iter().any(|it| self.solve(it).is_err() && self.active(it).any(is_held_out))
    }

    /// A server that gets less than its weight says, for now.
    pub fn in_slow_start(&self) -> Option<&'a RowId> {
        let mut all = self.backends().into_iter().flat_map(|it| self.active(it));
        let matters = 0.0 < self.wanted.fraction() && self.wanted.fraction() < 1.0;
        all.find(|(_, row)| matters && counts(row) && row.throttled_weight.is_some()).map(|(id, _)| id)
    }

    /// The hold, if a later step has set the field. While a runbook plays, only its own steps may mean to move the share.
    fn moved_since(&self, id: &RowId, field: Field) -> Option<&'a Hold> {
        let playing = self.change.runbook().filter(|it| it.is_playing);
        self.change.holds_on(self.node)?.live(id, field).filter(|hold| {
            hold.last_step > self.step.number
                && playing.is_none_or(|it| !it.by_hand.contains(&hold.last_step))
        })
    }

    /// Where the weights as they are give another share, and the states that later steps have set do not explain that.
    pub fn misses(&self) -> Vec<Unsteerable> {
        let is_reweighed = |backend: &&'a ProxyName| {
            self.active(backend).any(|(id, _)| self.moved_since(id, Field::Weight).is_some())
        };
        // It may have served at the shift or not. One that was returned, and does not serve, explains nothing.
        let is_moved = |(id, row): (&RowId, &Row)| {
            let mut holds =
                [id].into_iter().chain(&row.tracks).filter_map(|it| self.moved_since(it, Field::State));
            holds.any(|hold| hold.is_out() || counts(row))
        };
        let miss = |backend: &'a ProxyName| {
            let servers = self.servers(backend, |_, row| row.throttled_weight.unwrap_or(row.weight));
            let weights = Vec::from_iter(servers.iter().map(|it| it.weight));
            let in_favour_of = |named: bool| {
                let all = servers.iter().zip(self.active(backend).map(is_moved));
                let counted = all.map(|(it, moved)| Server {
                    counts: if moved { it.is_named == named } else { it.counts },
                    ..*it
                });
                share_of(&Vec::from_iter(counted), &weights)
            };
            let explained = in_favour_of(false) - TOLERANCE..=in_favour_of(true) + TOLERANCE;
            (!explained.contains(&self.wanted.fraction())).then(|| Unsteerable::Off {
                backend: backend.clone(),
                is: TrafficShare::near(share_of(&servers, &weights)),
                wanted: self.wanted,
            })
        };
        // A new config may have taken the named servers from a backend whose others are held.
        let weights = self.change.holds_on(self.node).into_iter().flat_map(|it| it.of(Field::Weight));
        let held = weights.filter(|(id, it)| {
            it.last_step == self.step.number
                && !it.is_leaving()
                && it.is_live()
                && self.snapshot.rows.contains_key(*id)
        });
        let mut backends = self.backends();
        backends.extend(held.map(|(id, _)| &id.backend));
        backends.into_iter().filter(|it| !is_reweighed(it)).filter_map(miss).collect()
    }
}

fn sum_of(servers: &[Server], weights: &[u32], named: bool) -> f64 {
    let counted = servers.iter().zip(weights).filter(|(it, _)| it.counts && it.is_named == named);
    counted.map(|(_, weight)| f64::from(*weight)).sum()
}

fn share_of(servers: &[Server], weights: &[u32]) -> f64 {
    let named = sum_of(servers, weights, true);
    named / (named + sum_of(servers, weights, false)).max(1.0)
}

/// The named servers keep their proportions, and so do the others, which are scaled only if that is needed.
fn weights_for(servers: &[Server], share: f64) -> Vec<u32> {
    let has_none = !servers.iter().any(|it| it.is_named && it.counts && it.weight > 0);
    let base = Vec::from_iter(servers.iter().map(|it| it.weight.max(u32::from(it.is_named && has_none))));
    let scaled = |named: f64, others: f64| {
        let scale = |(it, weight): (&Server, &u32)| match f64::from(*weight)
            * if it.is_named { named } else { others }
        {
            0.0 => 0,
            exact => (exact.round() as u32).clamp(1, HEAVIEST),
        };
        Vec::from_iter(servers.iter().zip(&base).map(scale))
    };
    if share <= 0.0 || share >= 1.0 {
        return scaled(share, 1.0 - share);
    }
    let (named, others) = (sum_of(servers, &base, true), sum_of(servers, &base, false));
    // The others as they come out, since none is rounded below 1.
    let with = |factor: f64| {
        scaled(sum_of(servers, &scaled(0.0, factor), false) * share / (1.0 - share) / named, factor)
    };
    // How much of the traffic goes to another server than it should, with a miss of the share counted most.
    let fault = |weights: &Vec<u32>| {
        let total = sum_of(servers, weights, true) + sum_of(servers, weights, false);
        let astray = servers.iter().zip(&base).zip(weights).filter(|((it, _), _)| it.counts).map(
            |((it, base), now)| {
                let due = f64::from(*base) * if it.is_named { share / named } else { (1.0 - share) / others };
                (f64::from(*now) / total - due).abs()
            },
        );
        let miss = (share_of(servers, weights) - share).abs();
        astray.sum::<f64>() / 10.0 + miss + f64::from(miss > TOLERANCE)
    };
    let good_enough = (share.min(1.0 - share) / 20.0).min(TOLERANCE / 4.0);
    let heaviest = servers.iter().filter(|it| !it.is_named).map(|it| it.weight).max().unwrap_or(1).max(1);
    let mut tops = Vec::from_iter(1..=HEAVIEST);
    tops.sort_by_key(|top| top.abs_diff(heaviest));
    let tries =
        tops.into_iter().map(|top| with(f64::from(top) / f64::from(heaviest))).map(|it| (fault(&it), it));
    let best = tries.clone().find(|(fault, _)| *fault <= good_enough);
    best.or_else(|| tries.min_by(|a, b| a.0.total_cmp(&b.0))).map_or(base.clone(), |(_, weights)| weights)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn servers(named: &[u32], others: &[u32]) -> Vec<Server> {
        let all = named.iter().map(|it| (true, *it)).chain(others.iter().map(|it| (false, *it)));
        all.map(|(is_named, weight)| Server { is_named, counts: true, weight }).collect()
    }

    #[test]
    fn neighbours_are_scaled_only_where_they_must_be() {
        assert_eq!(weights_for(&servers(&[0], &[100, 50]), 0.25), [50, 100, 50]);
        assert_eq!(weights_for(&servers(&[1], &[1, 1]), 0.01), [1, 48, 48]);
        assert_eq!(weights_for(&servers(&[0, 0], &[7]), 1.0), [1, 1, 0]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]
        #[test]
        fn a_share_is_met_within_a_point(
            named in prop::collection::vec(0..=256u32, 1..3),
            others in prop::collection::vec(1..=256u32, 1..20),
            percent in 0..=100u32,
        ) {
            let (servers, share) = (servers(&named, &others), f64::from(percent) / 100.0);
            // The others have a weight of at least 1 each.
            let most = 256.0 / (256 + others.len()) as f64;
            let given = share_of(&servers, &weights_for(&servers, share));
            prop_assert!((given - share).abs() <= TOLERANCE || (share > most && percent < 100), "{given}");
        }
    }
}
