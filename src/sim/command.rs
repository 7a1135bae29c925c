//! What an operator types. The judge reads the typed form, and the engine its command line.

use serde::{Deserialize, Serialize};

use super::{
    is_default,
    scenario::{NodeId, NodeSpec},
};
use crate::model::{Admin, ChangeId, Period, RowId};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Verb {
    Drain,
    Maint,
    Ready,
    Shutdown,
    Resume,
    Restore,
    Reapply,
    Release,
    Unpin,
    Verify,
    Watch,
    WatchForever,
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
        self == Self::Shutdown || self.target().is_some()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Flag {
    Zone(char),
    Node(NodeId),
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
    /// Goes on holding for this long.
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
    pub fn has(&self, flag: &Flag) -> bool {
        self.flags.contains(flag)
    }

    /// Another command on the same change, polling as often.
    pub fn then(&self, verb: Verb) -> Self {
        let flags = flag!(self, Poll).map(Flag::Poll).into_iter().collect();
        Self { verb, change: self.change.clone(), rows: Vec::new(), flags }
    }

    pub fn selects_node(&self, node: &NodeSpec) -> bool {
        flag!(self, Zone).is_none_or(|zone| zone == node.zone)
            && flag!(self, Node).is_none_or(|id| id == node.id)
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

    pub fn line(&self) -> String {
        let Self { verb, change, rows, flags } = self;
        let rows = rows.join(" ");
        let mut line = match verb {
            Verb::Drain => format!("drain {rows} --change {change}"),
            Verb::Maint => format!("maint {rows} --change {change}"),
            Verb::Ready => format!("ready {rows} --change {change}"),
            Verb::Shutdown => format!("shutdown --change {change}"),
            Verb::Resume => format!("resume {change}"),
            Verb::Restore => format!("restore {change}"),
            Verb::Reapply => format!("reapply {change}"),
            Verb::Release => format!("release {change}"),
            Verb::Unpin => format!("unpin {change}"),
            Verb::Verify => format!("verify {change}"),
            Verb::Watch => format!("watch {change}"),
            Verb::WatchForever => "watch --forever".into(),
        };
        for flag in flags {
            line += &match flag {
                Flag::Zone(zone) => format!(" --zone {zone}"),
                Flag::Node(node) => format!(" --node {node}"),
                Flag::Wave(size) => format!(" --wave {size}"),
                Flag::Interval(pause) => format!(" --interval {pause}"),
                Flag::Rate(rate) => format!(" --rate {rate}"),
                Flag::ParallelZones => " --parallel-zones".into(),
                Flag::MaxFailures(most) => format!(" --max-failures {most}"),
                Flag::Wait(limit) if *verb == Verb::Maint => format!(" --drain {limit}"),
                Flag::Wait(limit) => format!(" --wait {limit}"),
                Flag::CutSessions => " --cut-sessions".into(),
                Flag::Gate => " --gate healthy --gate-timeout 8s".into(),
                Flag::AllowAgents => " --allow agent-managed".into(),
                Flag::AllowDisabled => " --allow config-disabled".into(),
                Flag::AllowAnyShare => " --allow empty-backend --allow concentration".into(),
                Flag::CheckTimeout(limit) => format!(" --check-timeout {limit}"),
                Flag::TakeOver => " --take-over".into(),
                Flag::PauseConfig => " --pause-config".into(),
                Flag::For(length) if *verb == Verb::Watch => format!(" --for {length}"),
                Flag::For(length) => format!(" --watch --for {length}"),
                Flag::Poll(every) => format!(" --poll {every}"),
                Flag::Ponders(_) => String::new(),
            };
        }
        if flag!(self, Ponders).is_none() {
            line += " --yes";
        }
        line
    }
}
