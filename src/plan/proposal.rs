//! What a stage would do to one node's rows.

use super::traffic::Overlay;
use crate::{
    change::Change,
    decide::{intents, weights},
    model::{Intent, NodeName, Options, Purpose, Snapshot, Stage, Weighing, Weight},
};

pub struct Proposal<'a> {
    pub stage: Stage,
    pub node: &'a NodeName,
    pub snapshot: &'a Snapshot,
    pub intents: Vec<Intent>,
    pub weighings: Vec<Weighing>,
    /// A weight of 0 is no accident of rounding.
    pub means_zero: bool,
    pub in_a_roll: bool,
}

impl<'a> Proposal<'a> {
    pub fn of(
        change: &Change,
        stage: Stage,
        options: &Options,
        node: &'a NodeName,
        snapshot: &'a Snapshot,
    ) -> Self {
        Self {
            stage,
            node,
            snapshot,
            intents: intents::intents(change, stage, node, snapshot),
            weighings: weights::weighings(change, stage, node, snapshot),
            means_zero: !matches!(change.step(stage.step()).step.weight, Some(Weight::Share(1..))),
            in_a_roll: options.purpose == Some(Purpose::Roll),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.intents.is_empty() && self.weighings.is_empty()
    }

    /// The weighings that change a weight, with the one that the row has now.
    pub fn reweighed(&self) -> impl Iterator<Item = (&Weighing, u32)> {
        self.weighings
            .iter()
            .filter_map(|it| Some((it, self.snapshot.rows.get(&it.row)?.weight)))
            .filter(|(it, now)| it.to != *now)
    }

    pub(super) fn overlay(&self) -> Overlay<'_> {
        Overlay {
            states: self.intents.iter().map(|intent| (&intent.row, intent.to)).collect(),
            weights: self.weighings.iter().map(|weighing| (&weighing.row, weighing.to)).collect(),
        }
    }
}
