//! Plain data that every other module shares. Nothing here does I/O.

mod answers;
mod argv;
mod capacity;
mod clock;
mod command;
mod config;
mod diagnosis;
pub mod entry;
mod event;
mod filter;
mod footprint;
mod hold;
mod hooks;
mod instruction;
mod keyword;
mod name;
mod node;
mod operator;
mod pin;
mod policy;
mod processes;
mod quantity;
pub mod range;
mod roll;
mod row;
mod runbook;
mod sample;
mod settings;
mod snapshot;
mod step;
pub mod text;
mod weight;

pub use answers::{Answers, Load};
pub use argv::Argv;
pub use capacity::Capacity;
pub use clock::Clock;
pub use command::{CLI_TIMEOUT, Command, Reply};
pub use config::{BackendConfig, Config, Loads, ServerConfig};
pub use diagnosis::{Diagnosis, Severity, Topic};
pub use entry::{EntryAsk, EntryCondition, EntryId, EntryIntent, Place, TableKind, Tables, Values};
pub use event::{
    Cause, Closure, Doubt, Event, FailedVerify, Holder, HolderRole, Milestone, Notice, Outcome, Part, Record,
    SocketDoubt, Summary, Verification,
};
pub use filter::{AddressFilter, Glob, NodeFilter, RowFilter, RowPattern, Words};
pub use footprint::Footprint;
pub use hold::{Field, HoldId, Intent, Value};
pub use hooks::Hooks;
pub use instruction::{Batch, Instruction, Job, JobKind};
pub(crate) use keyword::{keyword, serde_as_text};
pub use name::{ChangeId, FleetName, Host, NodeName, ProxyName, Role, RowId, ServerName, Zone};
pub use node::{Hook, Node, PodId, Socket, Via};
pub use operator::{Control, Touch};
pub use pin::{LetGo, Pin, Pins, Saved, StartsAs};
pub use policy::{Gates, Guards, Shutdown};
pub use processes::{ProcessList, Processes, Strays};
pub use quantity::{Amount, Period, WaveSizes};
pub use roll::{Identity, Release, Roll, RollKind, RunEnd, RunMark, Target};
pub use row::{Admin, AdminBits, Agent, AgentWord, Check, DnsName, Health, Row, RowCondition, Weighting};
pub use runbook::{Action, AppliedPlan, Approval, RollOrder, Runbook, RunbookStep, StepState, Title};
pub use sample::{Flow, Sample};
pub use settings::{RowSettings, RuntimeState};
pub use snapshot::{Frontend, Observation, OddRow, Oddity, Snapshot, Stat, Worker, release_of};
pub use step::{Ask, Guard, Options, Stage, Step, StepKind, StepNo};
pub use weight::{HEAVIEST, Ramp, RampPoint, TrafficShare, Weight};

/// Why a piece of text is not a value of one of the model's types.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);
