//! What a stage would do to one node's rows.

use super::traffic::Overlay;
use crate::{
    change::Change,
    decide::{intents, pins},
    model::{Admin, Field, Intent, NodeName, Row, RowId, Snapshot, Stage},
};

#[derive(Clone)]
pub struct Proposal<'a> {
    pub stage: Stage,
    pub node: &'a NodeName,
    pub snapshot: &'a Snapshot,
    pub intents: Vec<Intent>,
    pub purpose: Purpose,
    /// Rows that a pin of a weight of 0 has started out of service. The first pass puts their state right.
    pub unweighed: Vec<&'a RowId>,
}

/// It decides which guards apply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Plain,
    Command,
    Evacuation,
    Shift,
}

impl<'a> Proposal<'a> {
    pub fn of(change: &Change, stage: Stage, node: &'a NodeName, snapshot: &'a Snapshot) -> Self {
        let purpose = match &change.step(stage.step()).step {
            _ if change.evacuates(stage) => Purpose::Evacuation,
            step if step.under_command => Purpose::Command,
            step if step.shift.is_some() => Purpose::Shift,
            _ => Purpose::Plain,
        };
        let unweighed = change.members.get(node).into_iter().flat_map(|member| {
            member.holds.of(Field::Weight).keys().filter(move |id| pins::stands_in(id, member, snapshot))
        });
        let unweighed = unweighed.filter_map(|id| Some(snapshot.rows.get_key_value(id)?.0)).collect();
        Self {
            stage,
            node,
            snapshot,
            intents: intents::intents(change, stage, node, snapshot),
            purpose,
            unweighed,
        }
    }

    pub fn states(&self) -> impl Iterator<Item = &Intent> {
        self.intents.iter().filter(|intent| intent.field() == Field::State)
    }

    /// The intents that set a weight, each with its row and that weight.
    pub fn weights(&self) -> impl Iterator<Item = (&Intent, &Row, u32)> {
        self.intents.iter().filter_map(|intent| {
            let row = self.snapshot.rows.get(&intent.row)?;
            Some((intent, row, intent.to.weight(row.configured_weight)?))
        })
    }

    pub(super) fn overlay(&self) -> Overlay<'_> {
        Overlay {
            failing: self.states().filter(|it| it.before.failing).map(|it| &it.row).collect(),
            states: (self.unweighed.iter().map(|id| (*id, Admin::Ready)))
                .chain(self.states().map(|intent| (&intent.row, intent.to.admin())))
                .collect(),
            weights: self.weights().map(|(intent, _, weight)| (&intent.row, weight)).collect(),
        }
    }
}
