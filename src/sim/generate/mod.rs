//! Makes a scenario from a seed.
//!
//! Each scenario has only some kinds of fault, at a density of its own. With every kind at once
//! few runs would get far, and a fault that needs calm around it would never be met.

mod entries;
mod faults;
mod fleet;
mod incidents;
mod operators;
mod runbooks;

use std::time::Duration;

use super::scenario::{Scenario, SiteTrait};
use crate::model::Period;

pub fn generate(seed: u64) -> Scenario {
    let mut dice = Dice(fastrand::Rng::with_seed(seed));
    let theme = dice.weighted(&[
        (Theme::Mixed, 36),
        (Theme::Healthy, 5),
        (Theme::Races, 7),
        (Theme::LateWrites, 15),
        (Theme::DyingServers, 4),
        (Theme::Crowds, 6),
        (Theme::Releases, 8),
        (Theme::Pairs, 5),
        (Theme::NewConfigs, 5),
        (Theme::DyingJobs, 3),
        (Theme::Upgrades, 4),
        (Theme::WaysBack, 3),
    ]);
    let site = dice.some([
        (SiteTrait::Etcd, 35),
        (SiteTrait::NoRotationHooks, 30),
        (
            SiteTrait::Guarded,
            match theme {
                Theme::Pairs => 100,
                Theme::Crowds => 60,
                _ => 15,
            },
        ),
        (SiteTrait::Busy, if theme == Theme::Releases { 100 } else { 20 }),
    ]);
    let (nodes, backends) = fleet::generate(theme, &mut dice);
    let mut scenario = Scenario { jitter: seed, site, nodes, backends, operators: Vec::new(), watcher: None };
    operators::add(&mut scenario, theme, &mut dice);
    faults::add(&mut scenario, theme, &mut dice);
    operators::vary_restores(&mut scenario, &mut dice);
    incidents::shift_some(&mut scenario, &mut dice);
    let evacuator = incidents::evacuator(&scenario, &mut dice);
    runbooks::write_some(&mut scenario, &mut dice);
    scenario.operators.extend(evacuator);
    entries::add(&mut scenario, &mut dice);
    scenario
}

/// What a scenario leans towards.
#[derive(Clone, Copy, PartialEq)]
enum Theme {
    Mixed,
    /// One operator, and only routine faults.
    Healthy,
    /// Drains, and a colleague who comes between their reads and their writes.
    Races,
    LateWrites,
    DyingServers,
    /// Many operators on few rows.
    Crowds,
    /// Rolls on a busy site, often of a bad release.
    Releases,
    /// A backend of two servers, and two operators who begin at once with one each.
    Pairs,
    /// Weights and rolls on DNS slots, while the config changes.
    NewConfigs,
    /// Rolls that die under their commands, and are restored.
    DyingJobs,
    /// A roll of nodes, beside weights and ramps.
    Upgrades,
    /// Restores of a part and then of the rest, which a gate turns back.
    WaysBack,
}

struct Dice(fastrand::Rng);

impl Dice {
    fn chance(&mut self, percent: u32) -> bool {
        self.0.u32(..100) < percent
    }

    fn number(&mut self, range: std::ops::RangeInclusive<usize>) -> usize {
        // Not `usize`, whose draws differ with the machine's word.
        self.0.u32(*range.start() as u32..=*range.end() as u32) as usize
    }

    fn pick<T: Clone>(&mut self, items: &[T]) -> T {
        items[self.number(0..=items.len() - 1)].clone()
    }

    /// Each item with its own chance, in percent.
    fn some<T>(&mut self, items: impl IntoIterator<Item = (T, u32)>) -> Vec<T> {
        items.into_iter().filter(|(_, percent)| self.chance(*percent)).map(|(item, _)| item).collect()
    }

    fn weighted<T: Clone>(&mut self, items: &[(T, usize)]) -> T {
        let mut left = self.number(1..=items.iter().map(|(_, weight)| weight).sum());
        let reached = |(_, weight): &&(T, usize)| {
            left = left.saturating_sub(*weight);
            left == 0
        };
        items.iter().find(reached).expect("the draw is within the sum").0.clone()
    }

    /// Between two numbers of milliseconds, with each doubling as likely as the next.
    fn period(&mut self, least: usize, most: usize) -> Period {
        let low = least << self.number(0..=(most / least).ilog2() as usize);
        millis(self.number(low..=(low * 2).min(most)))
    }
}

fn millis(count: usize) -> Period {
    Period(Duration::from_millis(count as u64))
}
