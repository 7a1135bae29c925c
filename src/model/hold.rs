//! The fields of a row that a change can hold, and what is about to be done to one.

use std::fmt;

use super::{Admin, Agent, RampPoint, Row, RowCondition, RowId, StepNo, Weight, keyword};

keyword!(Field {
    State = "state",
    Weight = "weight",
    /// A share of its weight, which a returning row has in place of the whole.
    Ramp = "ramp",
    /// The agent check, which is off while the state is held.
    Agent = "agent",
});

impl Field {
    /// Two changes are in each other's way if this is the same for their fields.
    pub fn claimed_as(self) -> Self {
        match self {
            Self::State | Self::Agent => Self::State,
            Self::Weight | Self::Ramp => Self::Weight,
        }
    }

    /// Whether steps set it. The other fields follow from a move of the state.
    pub fn is_set_by_steps(self) -> bool {
        self.claimed_as() == self
    }
}

/// What a field is, or is to be. A weight may be a share, which follows the config.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Value {
    State(Admin),
    Weight(Weight),
    Ramp(RampPoint),
    Agent(Agent),
}

impl Value {
    pub fn field(self) -> Field {
        match self {
            Self::State(_) => Field::State,
            Self::Weight(_) => Field::Weight,
            Self::Ramp(_) => Field::Ramp,
            Self::Agent(_) => Field::Agent,
        }
    }

    /// The row's field as it is now.
    pub fn of(field: Field, row: &Row) -> Self {
        match field {
            Field::State => Self::State(row.bits.own()),
            Field::Weight | Field::Ramp => Self::Weight(Weight::Exactly(row.weight)),
            Field::Agent => Self::Agent(row.agent),
        }
    }

    /// The state that it puts a row in. No other field takes a row out.
    pub fn admin(self) -> Admin {
        if let Self::State(admin) = self { admin } else { Admin::Ready }
    }

    /// The weight that it gives a row with this configured weight, if it is one.
    pub fn weight(self, configured: u32) -> Option<u32> {
        match self {
            Self::Weight(weight) => Some(weight.of(configured)),
            Self::Ramp(point) => Some(point.weight(configured)),
            Self::State(_) | Self::Agent(_) => None,
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::State(admin) => f.write_str(admin.label()),
            Self::Weight(weight) => write!(f, "weight {weight}"),
            Self::Ramp(point) => write!(f, "{}% of its weight", point.share),
            Self::Agent(agent) => write!(f, "agent {agent}"),
        }
    }
}

/// One field of one row.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct HoldId {
    pub row: RowId,
    pub field: Field,
}

impl HoldId {
    pub fn new(row: &RowId, field: Field) -> Self {
        Self { row: row.clone(), field }
    }
}

/// What is about to be done to one field of one row, or to an entry.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Intent<K = RowId, V = Value, C = RowCondition> {
    pub row: K,
    /// What the field was before the change.
    pub baseline: V,
    pub before: C,
    /// For a state, the strictest that is ours to lift.
    pub from: V,
    pub to: V,
    /// A later step is being undone, and the field is this one's again.
    pub back_to: Option<StepNo>,
    /// It is let go to another change that holds it too, and not to its baseline.
    pub passes: bool,
}

impl<K: Clone, V, C> Intent<K, V, C> {
    pub fn new(row: &K, before: C, baseline: V, from: V, to: V) -> Self {
        Self { row: row.clone(), baseline, before, from, to, back_to: None, passes: false }
    }
}

impl Intent {
    pub fn field(&self) -> Field {
        self.to.field()
    }

    /// Whether it brings a row back into service.
    pub fn returns(&self) -> bool {
        self.to == Value::State(Admin::Ready) && self.from != self.to
    }
}
