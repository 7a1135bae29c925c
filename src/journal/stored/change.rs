//! A change as a new volume carries it over.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;

use super::{Form, Stored};
use crate::{change::*, model::*};

stored_struct! {
    Change {
        id: ChangeId, fleet: FleetName, steps: Vec<StepProgress>, members: BTreeMap<NodeName, Member>,
        restoring: Option<Options>, part: Option<(Part, Options)>, #[serde(default)] to_reapply: BTreeSet<StepNo>,
        job: Option<JobProgress>, #[serde(default)] was_a_job: bool, closed: Option<Closure>,
        load_before: BTreeMap<NodeName, BTreeMap<ProxyName, Load>>, verified: Option<Timestamp>,
        revision: usize, writer: Option<Holder>, cut_short: Vec<Holder>, rolled: Option<Rolled>,
        runbook: Option<RunbookProgress>, #[serde(default)] plans: BTreeSet<String>,
    }
    StepProgress {
        step: Arc<Step>, at: Timestamp, pending: BTreeSet<NodeName>, reached: BTreeSet<NodeName>,
        forgotten: BTreeSet<NodeName>, ended: bool, #[serde(default)] turned_back: bool,
        #[serde(default)] released: BTreeSet<NodeName>, #[serde(default)] restored_in: BTreeSet<(Zone, Role)>,
    }
    Member {
        node: Node, holds: Holds, state_files: BTreeSet<String>, worker: Option<(Worker, Timestamp)>,
        reloads: usize, config_paused: Option<StepNo>, outage: Option<Outage>,
        #[serde(default)] returned: bool, doubt: Option<(Doubt, Timestamp)>,
        #[serde(default)] entries: Entries,
    }
    Hold {
        baseline: Value, want: Value, from: Option<Value>, before: RowCondition, owner: StepNo,
        last_step: StepNo, earlier: Option<(StepNo, Value)>, lifecycle: Lifecycle, passes: bool,
    }
    EntryHold {
        baseline: Values, want: Values, from: Option<Values>, before: EntryCondition, owner: StepNo,
        last_step: StepNo, earlier: Option<(StepNo, Values)>, lifecycle: Lifecycle, passes: bool,
    }
    Outage {
        step: StepNo, by_hook: bool, frontends: Vec<ProxyName>, #[serde(default)] stuck_frontends: Vec<ProxyName>,
        serving: Vec<ProxyName>, runtime: BTreeMap<RowId, RuntimeState>, stop: Option<Stop>,
        state: OutageState, #[serde(default)] stopping_again: bool,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")] disabled_at_boot: bool,
    }
    Stop { pids: Vec<u32>, worker: Option<Worker> }
    JobProgress {
        job: Arc<Job>, position: usize, batches_done: usize, batch_began: StepNo, runs: BTreeMap<String, Run>,
        released: BTreeSet<NodeName>,
    }
    Rolled { roll: Arc<Roll>, releases: BTreeMap<String, Release>, failed_gate: Option<String>, unjudged: BTreeSet<String>, had_traffic: bool, is_undone: bool }
    RunbookProgress { runbook: Arc<Runbook>, done: usize, began: Option<Timestamp>, run: Option<Run>, is_playing: bool, by_hand: BTreeSet<StepNo>, is_given_up: bool }
    Run { target: Target, end: RunEnd, boot: Option<String>, mark: Option<RunMark> }
}

stored_enum! {
    OutageState { Leaving, Stopped, Returning, Joining }
}

impl Stored for Holds {
    type Form = Vec<(RowId, Form<Hold>)>;
    fn store(self) -> Self::Form {
        self.iter().map(|(row, hold)| (row.clone(), hold.clone().store())).collect()
    }
    fn load(form: Self::Form) -> Self {
        Vec::<(RowId, Hold)>::load(form).into_iter().collect()
    }
}

impl Stored for Entries {
    type Form = Form<Vec<(EntryId, EntryHold)>>;
    fn store(self) -> Self::Form {
        Vec::from_iter(self.0).store()
    }
    fn load(form: Self::Form) -> Self {
        Self(Vec::load(form).into_iter().collect())
    }
}
