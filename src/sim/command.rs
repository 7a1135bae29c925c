//! What an operator types. The judge reads the typed form, and the engine its command line.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{
    haproxy::Origin,
    is_default,
    scenario::{NodeId, NodeSpec},
};
use crate::model::{Admin, ChangeId, Field, Period, RowId, Value, Weight, text};

/// Commands run in its folder, so that has to exist.
pub const RUNBOOK: &str = "/runbook.toml";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Verb {
    Drain,
    Maint,
    Ready,
    Weight,
    /// `map` or `acl`, as its `Flag::Entry` says.
    Entry,
    Shutdown,
    Roll,
    RollNodes,
    Drill,
    Resume,
    Restore,
    Reapply,
    Release,
    Unpin,
    Verify,
    Watch,
    WatchForever,
    Apply,
    /// These three are only steps of a runbook: its `run`, `confirm` and `wait`.
    Script,
    Question,
    Pause,
}

impl Verb {
    /// The state to which a step of rows takes them.
    pub fn target(self) -> Option<Admin> {
        match self {
            Self::Drain => Some(Admin::Drain),
            Self::Maint => Some(Admin::Maint),
            Self::Ready => Some(Admin::Ready),
            _ => None,
        }
    }

    pub fn is_step(self) -> bool {
        matches!(self, Self::Shutdown | Self::Weight | Self::Entry) || self.target().is_some()
    }

    pub fn is_job(self) -> bool {
        matches!(self, Self::Roll | Self::RollNodes | Self::Drill)
    }

    pub fn takes_rows(self) -> bool {
        matches!(self, Self::Weight | Self::Roll | Self::Drill) || self.target().is_some()
    }
}

/// What a roll's command does to its machine or node.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, strum::Display, strum::EnumString)]
pub enum Release {
    Good,
    /// It passes its checks, and answers every request with a 500, or as a node with a 503.
    Bad,
    /// The command fails the first time.
    Flaky,
    /// The node reboots.
    Kernel,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Deploy {
    pub release: Release,
    pub takes: Period,
}

impl Deploy {
    /// Ends the command of a node that is to reload, and not to restart.
    pub const HITLESS: &str = ":reload";

    /// Finds the command in the line that hafleet has made of it.
    pub fn within(line: &str) -> Option<Self> {
        let mut words = line.split_once("deploy:")?.1.split(|c: char| !c.is_alphanumeric());
        Some(Self {
            release: words.next()?.parse().ok()?,
            takes: Period(Duration::from_millis(words.next()?.parse().ok()?)),
        })
    }
}

/// What is asked of the key `kN` in the map, which is table 0, or in the ACL. With no value it is deleted.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub table: usize,
    pub key: u8,
    pub value: Option<u8>,
}

impl Entry {
    pub fn key(self) -> String {
        format!("k{}", self.key)
    }

    pub fn value(self) -> Option<String> {
        self.value.map(|value| if self.table == 0 { format!("v{value}") } else { String::new() })
    }

    fn line(self) -> String {
        let verb = if self.value.is_some() { ["set", "add"][self.table] } else { "del" };
        let (kind, file) = [("map", "routes.map"), ("acl", "blocked.acl")][self.table];
        format!("{kind} {verb} {file} {} {}", self.key(), self.value().unwrap_or_default())
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Flag {
    Entry(Entry),
    Zone(char),
    Node(NodeId),
    Address(Origin),
    /// The value of `weight`.
    To(Weight),
    /// Makes `weight` a `shift` to this percentage.
    Share(u8),
    /// The shift goes by way of 10%.
    Climb,
    /// Makes `maint` an `evacuate`.
    AtOnce,
    Run(Deploy),
    Batch(usize),
    /// `--batch 1,50%`.
    CanaryFirst,
    /// `--undo-run`, with a good release.
    Undo(Period),
    HoldOnFailure,
    /// `--check`, which passes or does not.
    Check(bool),
    /// `--in-rotation`, with a command that reloads.
    InRotation,
    ByAddress,
    Ramp,
    Soak(Period),
    TurnBack,
    Wave(usize),
    Interval(Period),
    Rate(u32),
    ParallelZones,
    MaxFailures(usize),
    /// `--wait`, or `--drain` on `maint`.
    Wait(Period),
    CutSessions,
    Gate,
    AllowAgents,
    AllowDisabled,
    /// Overrides the guards on where the traffic goes.
    AllowAnyShare,
    CheckTimeout(Period),
    PauseConfig,
    TakeOver,
    /// Goes on holding for this long, as a watch or a drill.
    For(Period),
    Poll(Period),
    /// Instead of `--yes`: the operator takes this long over the prompt.
    Ponders(Period),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Command {
    pub verb: Verb,
    pub change: ChangeId,
    /// `SERVER` or `BACKEND/SERVER`, where a name may end in `*`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rows: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub flags: Vec<Flag>,
    /// The runbook of an `apply`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub steps: Vec<Command>,
}

/// The value of a command's first flag of this kind.
macro_rules! flag {
    ($command:expr, $kind:ident) => {
        $command.flags.iter().find_map(|flag| match flag {
            $crate::sim::command::Flag::$kind(value) => Some(*value),
            _ => None,
        })
    };
}
pub(super) use flag;

impl Command {
    pub fn new(verb: Verb, change: &ChangeId, rows: Vec<String>, flags: Vec<Flag>) -> Self {
        Self { verb, change: change.clone(), rows, flags, steps: Vec::new() }
    }

    pub fn has(&self, flag: &Flag) -> bool {
        self.flags.contains(flag)
    }

    /// Another command on the same change, polling as often.
    pub fn then(&self, verb: Verb) -> Self {
        let flags = flag!(self, Poll).map(Flag::Poll).into_iter().collect();
        Self::new(verb, &self.change, Vec::new(), flags)
    }

    pub fn selects_node(&self, node: &NodeSpec) -> bool {
        flag!(self, Zone).is_none_or(|zone| zone == node.zone)
            && (flag!(self, Node).is_none() || self.has(&Flag::Node(node.id)))
    }

    /// What a step makes of its rows.
    pub fn value(&self) -> Option<Value> {
        self.verb.target().map(Value::State).or(flag!(self, To).map(Value::Weight))
    }

    pub fn field(&self) -> Option<Field> {
        self.value().map(Value::field).or(flag!(self, Share).map(|_| Field::Weight))
    }

    pub fn addresses(&self) -> Vec<Origin> {
        self.flags
            .iter()
            .filter_map(|flag| if let Flag::Address(origin) = flag { Some(*origin) } else { None })
            .collect()
    }

    /// The engine's own matching is among the things judged, so it is not used here.
    pub fn selects_row(&self, row: &RowId) -> bool {
        let fits = |pattern: &str, name: &str| {
            pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start))
        };
        self.rows.iter().any(|pattern| {
            let (backend, server) = pattern.split_once('/').unwrap_or(("*", pattern));
            fits(backend, row.backend.as_ref()) && fits(server, row.server.as_ref())
        })
    }

    /// The text of its runbook.
    pub fn runbook(&self) -> String {
        let step = |(step, number): (&Self, usize)| {
            let (key, text) = match (step.verb, flag!(step, Run), flag!(step, For)) {
                (Verb::Script, Some(Deploy { release, takes }), _) => {
                    ("run", format!("deploy:{release}:{}", takes.0.as_millis()))
                }
                (Verb::Pause, _, Some(length)) => ("wait", length.to_string()),
                (Verb::Script | Verb::Pause | Verb::Question, ..) => ("confirm", "Go on?".into()),
                _ => {
                    let line = step.line();
                    let names_the_change = |word: &&str| ["--change", step.change.as_ref()].contains(word);
                    ("do", text::join(line.split(' ').filter(|word| !names_the_change(word)), " "))
                }
            };
            format!("[[steps]]\nname = \"step{number}\"\n{key} = {text:?}\n")
        };
        format!("name = \"r\"\n{}", String::from_iter(self.steps.iter().zip(1..).map(step)))
    }

    pub fn line(&self) -> String {
        let Self { verb, change, rows, flags, .. } = self;
        let rows = rows.join(" ");
        let mut line = match verb {
            Verb::Drain => format!("drain {rows} --change {change}"),
            Verb::Maint if self.has(&Flag::AtOnce) => format!("evacuate {rows} --change {change}"),
            Verb::Maint => format!("maint {rows} --change {change}"),
            Verb::Ready => format!("ready {rows} --change {change}"),
            Verb::Shutdown => format!("shutdown --change {change}"),
            Verb::Weight if flag!(self, To).is_none() => {
                let first = if self.has(&Flag::Climb) { "10%," } else { "" };
                let share = flag!(self, Share).unwrap_or_default();
                format!("shift {first}{share}% {rows} --change {change} --ramp-interval 700ms")
            }
            Verb::Weight => {
                format!("weight {} {rows} --change {change}", flag!(self, To).unwrap_or(Weight::CONFIGURED))
            }
            Verb::Entry => {
                format!("{} --change {change}", flag!(self, Entry).map(Entry::line).unwrap_or_default())
            }
            Verb::Roll => format!("roll {rows} --change {change}"),
            Verb::RollNodes => format!("roll-nodes --change {change}"),
            Verb::Drill => format!("drill {rows} --change {change}"),
            Verb::Resume => format!("resume {change}"),
            Verb::Restore => format!("restore {change}"),
            Verb::Reapply => format!("reapply {change}"),
            Verb::Release => format!("release {change}"),
            Verb::Unpin => format!("unpin {change}"),
            Verb::Verify => format!("verify {change}"),
            Verb::Watch => format!("watch {change}"),
            Verb::WatchForever => "watch --forever".into(),
            Verb::Apply => format!("apply {RUNBOOK} --change {change}"),
            Verb::Script | Verb::Question | Verb::Pause => unreachable!("{verb:?} is no command"),
        };
        let how = if self.has(&Flag::InRotation) { Deploy::HITLESS } else { "" };
        for flag in flags {
            line += &match flag {
                Flag::Zone(zone) => format!(" --zone {zone}"),
                Flag::Node(node) => format!(" --node {node}"),
                Flag::Address(origin) => format!(" --address {origin}"),
                Flag::Run(Deploy { release, takes }) => {
                    let reboot =
                        if *release == Release::Kernel { " --reboot --allow reboot-leak" } else { "" };
                    format!(" --run deploy:{release}:{}{how} --run-timeout 90s{reboot}", takes.0.as_millis())
                }
                Flag::Batch(size) => format!(" --batch {size}"),
                Flag::CanaryFirst => " --batch 1,50%".into(),
                Flag::Undo(takes) => format!(" --undo-run deploy:Good:{}{how}", takes.0.as_millis()),
                Flag::HoldOnFailure => " --on-gate-failure hold".into(),
                Flag::Check(passes) => format!(" --check config:{passes}"),
                Flag::InRotation => " --in-rotation".into(),
                Flag::ByAddress => " --by address".into(),
                Flag::Ramp => " --ramp 10%,50% --ramp-interval 700ms".into(),
                Flag::Soak(length) => format!(" --soak {length}"),
                Flag::TurnBack => " --on-gate-failure back".into(),
                Flag::Wave(size) => format!(" --wave {size}"),
                Flag::Interval(pause) => format!(" --interval {pause}"),
                Flag::Rate(rate) => format!(" --rate {rate}"),
                Flag::ParallelZones => " --parallel-zones".into(),
                Flag::MaxFailures(most) => format!(" --max-failures {most}"),
                Flag::Wait(limit) if matches!(verb, Verb::Maint | Verb::Roll | Verb::Drill) => {
                    format!(" --drain {limit}")
                }
                Flag::Wait(limit) => format!(" --wait {limit}"),
                Flag::CutSessions => " --cut-sessions".into(),
                Flag::Gate if self.has(&Flag::TurnBack) => " --gate healthy".into(),
                Flag::Gate => " --gate healthy --gate-timeout 8s".into(),
                Flag::AllowAgents => " --allow agent-managed".into(),
                Flag::AllowDisabled => " --allow config-disabled".into(),
                Flag::AllowAnyShare => {
                    " --allow empty-backend,concentration,min-servers,failing-check,failed-gate".into()
                }
                Flag::CheckTimeout(limit) => format!(" --check-timeout {limit}"),
                Flag::TakeOver => " --take-over".into(),
                Flag::PauseConfig => " --pause-config".into(),
                Flag::For(length) if matches!(verb, Verb::Watch | Verb::Drill) => format!(" --for {length}"),
                Flag::For(length) => format!(" --watch --for {length}"),
                Flag::Poll(every) => format!(" --poll {every}"),
                Flag::Ponders(_)
                | Flag::Entry(_)
                | Flag::To(_)
                | Flag::Share(_)
                | Flag::Climb
                | Flag::AtOnce => String::new(),
            };
        }
        if flag!(self, Ponders).is_none() {
            line += " --yes";
        }
        line
    }
}
