//! What a change wants of one field of one row, and what it found there.

use std::collections::BTreeMap;

use crate::model::{
    Admin, Agent, Field, HoldId, Intent, Row, RowCondition, RowId, Stage, StepNo, Value, keyword,
};

keyword!(Lifecycle {
    Live = "live",
    /// On its way to the baseline; `Restored` once that is read back.
    Restoring = "restoring",
    Restored = "restored",
    /// Somebody else changed it, so the change has left it.
    Left = "left",
    /// Let go as it was: by `release`, or by an adhoc step that asks for nothing unusual.
    Released = "released",
});

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Hold<V = Value, C = RowCondition> {
    pub baseline: V,
    pub want: V,
    /// Where the field is coming from, until what is wanted has been read back.
    pub from: Option<V>,
    pub before: C,
    /// The step whose undoing restores the field: the first that touched it.
    pub owner: StepNo,
    pub last_step: StepNo,
    /// The step that had the field before that one, and what it wanted.
    pub earlier: Option<(StepNo, V)>,
    pub lifecycle: Lifecycle,
    /// It is let go to another change, which answers for it from then on.
    pub passes: bool,
}

/// The lifecycle, which is the same whatever is held.
impl<V: Clone, C: Clone> Hold<V, C> {
    /// What `intent` makes of the `live` hold before it.
    pub(super) fn following<K>(
        stage: Stage,
        intent: &Intent<K, V, C>,
        live: Option<&Self>,
        lets_go: bool,
    ) -> Self {
        let step = intent.back_to.unwrap_or(stage.step());
        let step_before = |hold: &Self| {
            if hold.last_step == step {
                hold.earlier.clone()
            } else {
                Some((hold.last_step, hold.want.clone()))
            }
        };
        Self {
            baseline: intent.baseline.clone(),
            want: intent.to.clone(),
            from: Some(intent.from.clone()),
            before: intent.before.clone(),
            owner: live.map_or(step, |hold| hold.owner),
            last_step: step,
            earlier: live.filter(|_| intent.back_to.is_none() && !lets_go).and_then(step_before),
            lifecycle: if lets_go { Lifecycle::Restoring } else { Lifecycle::Live },
            passes: intent.passes,
        }
    }

    pub fn is_live(&self) -> bool {
        matches!(self.lifecycle, Lifecycle::Live | Lifecycle::Restoring)
    }

    /// It is live, and has been read back.
    pub fn is_confirmed(&self) -> bool {
        self.is_live() && self.from.is_none()
    }

    /// What is wanted has been read back. A hold that `ends` with that is let go as it is.
    pub(super) fn settle(&mut self, ends: bool) {
        self.from = None;
        match self.lifecycle {
            Lifecycle::Restoring => self.lifecycle = Lifecycle::Restored,
            Lifecycle::Live if ends => self.lifecycle = Lifecycle::Released,
            _ => {}
        }
    }

    pub fn standing(&self) -> Hold<(), ()> {
        let Self { owner, last_step, lifecycle, passes, .. } = *self;
        let (from, earlier) = (self.from.as_ref().map(drop), self.earlier.as_ref().map(|it| (it.0, ())));
        Hold { baseline: (), want: (), from, before: (), owner, last_step, earlier, lifecycle, passes }
    }
}

impl Hold {
    pub fn intended(stage: Stage, intent: &Intent, earlier: Option<&Self>) -> Self {
        let by_a_step = intent.field().is_set_by_steps();
        let is_undone = matches!(stage, Stage::Undo(_)) && intent.back_to.is_none();
        let lets_go = intent.passes || if by_a_step { is_undone } else { intent.to == intent.baseline };
        Self::following(stage, intent, earlier.filter(|hold| hold.is_live() && by_a_step), lets_go)
    }

    /// The stage and the intent that would make the hold again, still to be read back.
    pub fn as_intent(&self, row: &RowId) -> (Stage, Intent) {
        let from = if self.field() == Field::State && !self.disables_again() {
            Value::State(self.strictest())
        } else {
            self.from.unwrap_or(self.want)
        };
        let stage = if self.lifecycle == Lifecycle::Restoring {
            Stage::Undo(self.owner)
        } else {
            Stage::Do(self.last_step)
        };
        (
            stage,
            Intent { passes: self.passes, ..Intent::new(row, self.before, self.baseline, from, self.want) },
        )
    }

    pub fn field(&self) -> Field {
        self.want.field()
    }

    /// The strictest state that this change may have put the row in.
    pub fn strictest(&self) -> Admin {
        self.want.admin().max(self.from.map_or(Admin::Ready, Value::admin))
    }

    /// Whether it may have the row out of service.
    pub fn is_out(&self) -> bool {
        self.is_live() && self.strictest() != Admin::Ready
    }

    /// Whether it keeps a row in service that the config disables.
    pub fn enables(&self) -> bool {
        self.lifecycle == Lifecycle::Live
            && (self.baseline, self.want) == (Value::State(Admin::Maint), Value::State(Admin::Ready))
            && self.before.config_disabled
    }

    /// Whether it is taking such a row out again, as the config has it.
    pub fn disables_again(&self) -> bool {
        self.lifecycle == Lifecycle::Restoring
            && (self.from, self.want) == (Some(Value::State(Admin::Ready)), Value::State(Admin::Maint))
            && self.before.config_disabled
    }

    /// Whether a config has disabled the row since the hold began.
    pub fn finds_newly_disabled(&self, row: &Row) -> bool {
        row.bits.own() == Admin::Maint && row.bits.config_disabled() && !self.before.config_disabled
    }

    /// Whether a reload could undo it.
    pub fn is_held(&self) -> bool {
        if self.field() == Field::State { self.is_out() || self.enables() } else { self.is_live() }
    }

    /// On its way back into service, which takes fresh evidence of its health.
    pub fn is_returning(&self) -> bool {
        self.is_out() && self.want.admin() == Admin::Ready
    }

    /// Whether it has yet to loosen the row's state.
    pub fn is_loosening(&self) -> bool {
        self.is_live() && self.strictest() > self.want.admin()
    }

    /// Whether what is wanted is what the row would have with no hold.
    fn wants_nothing_unusual(&self) -> bool {
        let weight = |value: Value| value.weight(self.before.configured_weight);
        match self.field() {
            Field::State => self.want.admin() == Admin::Ready && !self.enables(),
            Field::Weight => weight(self.want) == weight(self.baseline),
            Field::Ramp | Field::Agent => self.want == self.baseline,
        }
    }

    /// The change is letting the field go: into service, or to its baseline.
    pub fn is_leaving(&self) -> bool {
        let unweighs = self.field() == Field::Weight && self.is_live() && self.wants_nothing_unusual();
        self.is_returning() || self.lifecycle == Lifecycle::Restoring || unweighs
    }

    /// The weight that it wants now. A smaller configured weight never turns a share into 0.
    pub fn weight(&self, configured: u32) -> Option<u32> {
        let was_some = self.want.weight(self.before.configured_weight).is_some_and(|weight| weight > 0);
        self.want.weight(configured).map(|weight| weight.max(u32::from(was_some && configured > 0)))
    }

    /// Whether it was in place and no longer is. A stricter state is no lapse.
    pub fn has_lapsed(&self, row: &Row) -> bool {
        self.is_confirmed()
            && match self.field() {
                Field::State if self.enables() => row.bits.own() == Admin::Maint,
                Field::State => row.bits.own() < self.want.admin(),
                Field::Weight | Field::Ramp => self.weight(row.configured_weight) != Some(row.weight),
                Field::Agent => row.agent == Agent::Enabled,
            }
    }

    fn head_for(&mut self, want: Value, lifecycle: Lifecycle) {
        (self.want, self.from, self.lifecycle, self.passes) = (want, Some(want), lifecycle, false);
    }
}

/// All that a change has had of one node's rows.
#[derive(Debug, Clone, Default)]
pub struct Holds(BTreeMap<Field, BTreeMap<RowId, Hold>>);

impl Holds {
    pub fn of(&self, field: Field) -> &BTreeMap<RowId, Hold> {
        static NONE: BTreeMap<RowId, Hold> = BTreeMap::new();
        self.0.get(&field).unwrap_or(&NONE)
    }

    pub fn states(&self) -> &BTreeMap<RowId, Hold> {
        self.of(Field::State)
    }

    pub fn get(&self, row: &RowId, field: Field) -> Option<&Hold> {
        self.of(field).get(row)
    }

    pub fn live(&self, row: &RowId, field: Field) -> Option<&Hold> {
        self.get(row, field).filter(|hold| hold.is_live())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&RowId, &Hold)> + Clone {
        self.0.values().flatten()
    }

    pub fn all(&self) -> impl Iterator<Item = &Hold> {
        self.0.values().flat_map(BTreeMap::values)
    }

    /// The states and the weights.
    pub fn set_by_steps(&self) -> impl Iterator<Item = (&RowId, &Hold)> + Clone {
        self.states().iter().chain(self.of(Field::Weight))
    }

    /// The hold that decides the row's weight now.
    pub fn weight_of(&self, row: &RowId) -> Option<&Hold> {
        self.live(row, Field::Ramp).or(self.live(row, Field::Weight))
    }

    /// The same for every row that has one.
    pub fn weights(&self) -> impl Iterator<Item = (&RowId, &Hold)> {
        let own = self.of(Field::Weight).iter().filter(|(row, _)| self.live(row, Field::Ramp).is_none());
        own.chain(self.of(Field::Ramp)).filter(|(_, hold)| hold.is_live())
    }

    /// Whether something is held that is in the way of another change's `field`.
    pub fn has_held(&self, row: &RowId, field: Field) -> bool {
        match field.claimed_as() {
            Field::Weight => self.weight_of(row).is_some(),
            state => self.get(row, state).is_some_and(Hold::is_held),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.all().next().is_none()
    }

    fn edit(&mut self, row: &RowId, field: Field) -> Option<&mut Hold> {
        self.0.get_mut(&field)?.get_mut(row)
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&RowId, &Hold) -> bool) {
        self.0.values_mut().for_each(|holds| holds.retain(|row, hold| keep(row, hold)));
    }

    pub(super) fn remove(&mut self, row: &RowId, field: Field) {
        self.0.get_mut(&field).map(|holds| holds.remove(row));
    }

    pub(super) fn intend(&mut self, stage: Stage, intent: &Intent) {
        let hold = Hold::intended(stage, intent, self.get(&intent.row, intent.field()));
        self.0.entry(intent.field()).or_default().insert(intent.row.clone(), hold);
        if intent.field() == Field::Weight {
            self.remove(&intent.row, Field::Ramp);
        }
    }

    /// What is wanted has been read back. Nobody restores `adhoc`, so it keeps only what is unusual.
    pub(super) fn settle(&mut self, HoldId { row, field }: &HoldId, adhoc: bool) {
        let Some(hold) = self.edit(row, *field) else { return };
        hold.settle(adhoc && hold.wants_nothing_unusual());
        if hold.lifecycle == Lifecycle::Restored && !field.is_set_by_steps() {
            self.remove(row, *field);
        }
    }

    /// Turns a row that was on its way back into one that is held, still to be read back.
    pub(super) fn keep_out(&mut self, row: &RowId) {
        let Some(state) = self.edit(row, Field::State) else { return };
        let held = state.from.unwrap_or(state.want);
        state.head_for(held, Lifecycle::Live);
        if let Some(agent) =
            self.edit(row, Field::Agent).filter(|it| it.is_live() && held.admin() != Admin::Ready)
        {
            agent.head_for(Value::Agent(Agent::Disabled), Lifecycle::Live);
        }
    }

    /// The field is somebody else's now. A row's agent is still ours to switch on.
    pub(super) fn leave(&mut self, HoldId { row, field }: &HoldId) {
        // What is left of a ramp is the weight that it was to end at.
        if let Some(ramp @ &Hold { want: Value::Ramp(point), .. }) = self.get(row, *field) {
            let whole = Value::Weight(point.full);
            let weight = self.live(row, Field::Weight).cloned().unwrap_or(Hold {
                baseline: whole,
                want: whole,
                ..ramp.clone()
            });
            self.remove(row, Field::Ramp);
            self.0.entry(Field::Weight).or_default().insert(row.clone(), weight);
        }
        self.edit(row, field.claimed_as()).into_iter().for_each(|hold| hold.lifecycle = Lifecycle::Left);
        let is_needed =
            self.live(row, Field::Weight).or(self.live(row, Field::State).filter(|it| it.is_out())).is_some();
        if let Some(agent) = self.edit(row, Field::Agent).filter(|it| it.is_live() && !is_needed) {
            agent.head_for(agent.baseline, Lifecycle::Restoring);
        }
    }

    pub(super) fn release(&mut self) {
        self.0.remove(&Field::Ramp);
        let live = self.0.values_mut().flat_map(BTreeMap::values_mut).filter(|hold| hold.is_live());
        live.for_each(|hold| hold.lifecycle = Lifecycle::Released);
    }
}

impl FromIterator<(RowId, Hold)> for Holds {
    fn from_iter<I: IntoIterator<Item = (RowId, Hold)>>(all: I) -> Self {
        let mut holds = Self::default();
        for (row, hold) in all {
            holds.0.entry(hold.field()).or_default().insert(row, hold);
        }
        holds
    }
}
