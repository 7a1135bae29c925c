//! What `doctor` finds.

use serde::Serialize;

use super::{NodeName, keyword};

keyword!(Severity { Error = "error", Warning = "warning", Ok = "ok" });

keyword!(Topic {
    Reachability = "reachability",
    Login = "login",
    Route = "route",
    Level = "level",
    Version = "version",
    Master = "master-socket",
    OldWorkers = "old-workers",
    Pins = "pins",
    Agents = "agent-managed",
    Backends = "backends",
    Hooks = "hooks",
    Discovery = "discovery",
    Store = "store",
    Prometheus = "prometheus",
    Approvals = "approvals",
    Pool = "pool",
    Touches = "touches",
    Notify = "notify",
    Alertmanager = "alertmanager",
});

#[derive(Debug, Clone, Serialize)]
pub struct Diagnosis {
    pub severity: Severity,
    pub topic: Topic,
    pub finding: String,
    pub fix: Option<&'static str>,
    pub nodes: Vec<NodeName>,
}
