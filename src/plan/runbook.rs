//! The plan of a whole runbook, and what makes a saved one stale.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::Plan;
use crate::{
    change::{Change, Hold},
    model::{ChangeId, FleetName, Footprint, NodeName, Period, Roll, Title, range},
};

#[derive(Debug, Serialize)]
#[serde(tag = "event", rename = "runbook_plan")]
pub struct RunbookPlan {
    pub fleet: FleetName,
    pub change: ChangeId,
    pub runbook: Title,
    pub params: BTreeMap<String, String>,
    pub steps: Vec<StepPlan>,
}

#[derive(Debug, Serialize)]
pub struct StepPlan {
    pub name: Title,
    pub text: String,
    pub roll: Option<Roll>,
    /// Of its move, or of a roll's first.
    pub plan: Option<Plan>,
    pub refusals: Vec<String>,
    pub warnings: Vec<String>,
    /// Commands and answers come on top.
    pub expected: Period,
    /// What a `restore` after it would undo.
    pub way_back: WayBack,
    #[serde(skip)]
    pub touches: Footprint,
}

impl RunbookPlan {
    pub fn is_refused(&self) -> bool {
        self.steps.iter().any(|step| !step.refusals.is_empty())
    }

    /// The nodes that any step may write to.
    pub fn nodes(&self) -> BTreeSet<&NodeName> {
        self.steps.iter().flat_map(|step| step.touches.node_names()).collect()
    }

    pub fn footprints(&self) -> Vec<Footprint> {
        self.steps.iter().map(|step| step.touches.clone()).collect()
    }

    /// How the steps differ from those of an earlier plan of the same runbook.
    pub fn differences(&self, earlier: &[Footprint]) -> Vec<String> {
        let of_step =
            |(step, earlier): (&StepPlan, _)| {
                let (new, gone) = (step.touches.beyond(earlier), Footprint::beyond(earlier, &step.touches));
                let all = gone.map(|it| ("no longer", it)).chain(new.map(|it| ("now also", it)));
                Vec::from_iter(all.map(|(how, (what, nodes))| {
                    format!("{}: {how} {what} ({})", step.name, range::fold(nodes))
                }))
            };
        self.steps.iter().zip(earlier).flat_map(of_step).collect()
    }
}

#[derive(Debug, Default, PartialEq, Serialize)]
pub struct WayBack {
    pub rows: usize,
    pub weights: usize,
    pub entries: usize,
    pub nodes_down: usize,
    pub config_paused: usize,
    pub nodes: usize,
}

impl WayBack {
    pub fn of(change: &Change) -> Self {
        let members = || change.members.values();
        let is_moved = |hold: &&Hold| hold.is_live() && hold.want != hold.baseline;
        Self {
            rows: members().flat_map(|it| it.holds.states().values()).filter(is_moved).count(),
            weights: members().map(|it| it.holds.weights().count()).sum(),
            entries: members().map(|it| it.entries.live().count()).sum(),
            nodes_down: members().filter(|it| it.outage.is_some()).count(),
            config_paused: members().filter(|it| it.config_paused.is_some()).count(),
            nodes: members().filter(|it| !it.owed().is_empty()).count(),
        }
    }
}
