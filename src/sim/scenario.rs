//! All that decides a simulation, as data. Any item of any list can be left out, which is how a
//! failure is shrunk.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    command::{Command, Verb, flag},
    fault::Fault,
    haproxy::{Backend, Version},
    is_default,
};
use crate::model::{NodeName, Period, RowId};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Scenario {
    /// Decides the jitter of every link, and so the order of what happens at once.
    pub jitter: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub site: Vec<SiteTrait>,
    pub nodes: Vec<NodeSpec>,
    pub backends: Vec<Backend>,
    /// What each operator does, one act after another. They all work at once.
    pub operators: Vec<Vec<Act>>,
    /// A service, started again whenever it ends.
    #[serde(default, skip_serializing_if = "is_default")]
    pub watcher: Option<Act>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum SiteTrait {
    /// The store is slower, and a dead process's lease outlives it.
    Etcd,
    /// There are no rotation hooks, so a shutdown disables frontends.
    NoRotationHooks,
    /// The guards have their defaults. Otherwise they allow nearly everything.
    Guarded,
    /// Each backend gets 500 requests a second on each node, and not 10.
    Busy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeId(pub u16);

impl NodeId {
    pub fn named(name: &NodeName) -> Self {
        Self(name.as_ref()[1..].parse().expect("simulated nodes are numbered"))
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "n{}", self.0)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeSpec {
    pub id: NodeId,
    pub zone: char,
    pub version: Version,
    pub round_trip: Period,
    #[serde(default, skip_serializing_if = "is_default")]
    pub traits: Vec<NodeTrait>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum NodeTrait {
    MasterSocket,
    Pins,
    PinsMaps,
    /// Its unit writes `show servers state` over the state file at each reload.
    DumpsState,
    Grace,
    /// One frontend listens on `abns@`.
    AbstractSocket,
    /// One frontend has no `bind`.
    UnboundFrontend,
    /// Its binary is not called haproxy.
    Enterprise,
    /// Somebody paused config management before the scenario began.
    ConfigPaused,
    /// It is not in the inventory until a fault lists it.
    Unlisted,
}

impl NodeSpec {
    pub fn has(&self, wanted: NodeTrait) -> bool {
        self.traits.contains(&wanted)
    }
}

/// One command, and what goes wrong around it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Act {
    /// The pause before it.
    pub after: Period,
    pub command: Command,
    /// How often the operator resumes or repeats it while it fails.
    #[serde(default, skip_serializing_if = "is_default")]
    pub retries: u8,
    #[serde(default, skip_serializing_if = "is_default")]
    pub faults: Vec<(When, Fault)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum When {
    /// This long after the act began, even if it is over by then.
    After(Period),
    /// When the act has made this many journal records durable, and has not yet heard so.
    Record(usize),
}

impl Scenario {
    /// Whether HAProxy would load the config, and hafleet the inventory and every command line.
    pub fn is_sound(&self) -> bool {
        let lines = || self.backends.iter().flat_map(|backend| &backend.servers);
        let checked = |row: &RowId| lines().any(|line| line.row == *row && line.check.is_some());
        let complete = |command: &Command| {
            usize::from(!command.rows.is_empty()) + usize::from(!command.addresses().is_empty())
                == usize::from(command.verb.takes_rows())
                && (command.verb == Verb::Weight)
                    == (flag!(command, To).is_some() || flag!(command, Share).is_some())
                && matches!(command.verb, Verb::Roll | Verb::RollNodes | Verb::Script)
                    == flag!(command, Run).is_some()
                && (!matches!(command.verb, Verb::Watch | Verb::Drill | Verb::Pause)
                    || flag!(command, For).is_some())
                && (command.verb != Verb::Shutdown || flag!(command, Zone).is_some())
                && (command.verb == Verb::Apply) != command.steps.is_empty()
        };
        let commands = self.operators.iter().flatten().map(|act| &act.command);
        self.nodes.iter().any(|node| !node.has(NodeTrait::Unlisted))
            && lines().filter_map(|line| line.track.as_ref()).all(checked)
            && lines().all(|line| line.slot || line.origin.is_some())
            && commands.flat_map(|it| it.steps.iter().chain([it])).all(complete)
    }
}

/// JSON, with whatever fits on one line.
impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&lay_out(&serde_json::to_value(self).map_err(|_| fmt::Error)?, 0))
    }
}

fn lay_out(value: &Value, indent: usize) -> String {
    let whole = value.to_string();
    let (ends, items): (_, Vec<_>) = match value {
        _ if indent + whole.len() <= 120 => return whole,
        Value::Array(items) => (['[', ']'], items.iter().map(|item| lay_out(item, indent + 1)).collect()),
        Value::Object(fields) => {
            let field = |(name, value)| format!("{name:?}: {}", lay_out(value, indent + 1));
            (['{', '}'], fields.iter().map(field).collect())
        }
        _ => return whole,
    };
    let margin = " ".repeat(indent);
    format!("{}\n{margin} {}\n{margin}{}", ends[0], items.join(&format!(",\n{margin} ")), ends[1])
}
