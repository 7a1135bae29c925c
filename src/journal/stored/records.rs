//! What a record is made of.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    num::NonZeroU32,
    ops::Not,
    sync::Arc,
};

use jiff::Timestamp;

use crate::model::*;

stored_struct! {
    Record { at: Timestamp, #[serde(flatten)] event: Event }
    Holder { operator: String, pid: u32, doing: HolderRole, since: Timestamp, takes_over: Option<Timestamp> }
    Node {
        name: NodeName, zone: Zone, role: Role, via: Via, exec: Option<Argv>, host: Host, port: Option<u16>,
        user: Option<Host>, socket: Socket, sudo: bool, master_socket: Option<Socket>,
        state_file: Option<String>, #[serde(default)] ephemeral: bool,
        #[serde(default, skip_serializing_if = "Not::not")] pin_maps: bool,
        pod: Option<PodId>,
    }
    PodId { place: String, uid: Option<String> }
    NodeFilter { zones: Vec<Glob>, roles: Vec<Glob>, names: Vec<Glob> }
    Step { number: StepNo, operator: String, nodes: Vec<Node>, #[serde(flatten)] ask: Ask }
    Ask {
        kind: StepKind, select: NodeFilter, rows: RowFilter, weight: Option<Weight>, options: Options,
        #[serde(skip_serializing_if = "Option::is_none")] shift: Option<TrafficShare>,
        #[serde(skip_serializing_if = "Option::is_none")] entry: Option<EntryAsk>,
        reason: String, expires: Option<Timestamp>, repeats: Option<StepNo>,
        #[serde(default)] except_nodes: BTreeSet<NodeName>,
        #[serde(default)] except_rows: BTreeMap<NodeName, BTreeSet<RowId>>,
        #[serde(default)] under_command: bool,
    }
    Options {
        wave: WaveSizes, interval: Period, rate: NonZeroU32, parallel_zones: bool, max_failures: usize,
        wait: Option<Period>, cut_sessions: bool, check_timeout: Period, gates: Vec<String>,
        gate_queries: Vec<String>, gate_timeout: Period, pause_config: bool, allow: BTreeSet<Guard>,
        soak: Option<Period>, back_after: Option<Period>, ramp: Option<Ramp>,
        #[serde(default, skip_serializing_if = "Not::not")] in_rotation: bool,
        #[serde(default, skip_serializing_if = "Not::not")] reboots: bool,
        #[serde(default, skip_serializing_if = "Not::not")] at_once: bool,
        #[serde(skip_serializing_if = "Option::is_none")] after: Option<Period>,
    }
    Ramp { shares: Vec<u32>, interval: Period }
    RampPoint { full: Weight, share: u32 }
    Roll {
        kind: RollKind, select: NodeFilter, batches: Vec<Vec<Target>>, run: String, run_timeout: Period,
        options: Options, reason: String, undo_run: Option<String>, #[serde(default)] chosen_by: BTreeMap<String, String>,
    }
    Job { kind: JobKind, instructions: Vec<Instruction>, #[serde(default)] undoes: bool }
    Batch { number: usize, of: usize, kind: RollKind, targets: Vec<Target>, command: String, timeout: Period }
    Runbook { name: Title, folder: String, params: BTreeMap<String, String>, steps: Vec<RunbookStep> }
    RunbookStep { name: Title, text: String, action: Action, planned: Option<Footprint> }
    RollOrder { roll: Roll, words: Words, by: Identity, batch: WaveSizes, check: Option<String> }
    AppliedPlan { sha256: Option<String>, author: String, made: Timestamp, shown: Vec<String>, approvals: Vec<Approval> }
    Approval { principal: String, key: String }
    RunMark { host: String, word: String }
    HoldId { row: RowId, field: Field }
    Intent {
        row: RowId, baseline: Value, before: RowCondition, from: Value, to: Value,
        #[serde(skip_serializing_if = "Option::is_none")] back_to: Option<StepNo>,
        #[serde(default, skip_serializing_if = "Not::not")] passes: bool,
    }
    EntryId { kind: TableKind, table: String, key: String }
    EntryAsk { id: EntryId, value: Option<String> }
    EntryIntent {
        row: EntryId, baseline: Values, before: EntryCondition, from: Values, to: Values, back_to: Option<StepNo>,
        passes: bool,
    }
    EntryCondition { worker: Worker, places: Vec<Place>, pinned: bool, in_file: Option<Values> }
    Place { index: usize, next: Option<String> }
    RowCondition {
        #[serde(default, skip_serializing_if = "Not::not")] failing: bool,
        #[serde(default, skip_serializing_if = "Not::not")] config_disabled: bool,
        share: u8, address: Option<SocketAddr>, #[serde(default)] configured_weight: u32,
    }
    RuntimeState { #[serde(flatten)] settings: RowSettings, config_disabled: bool, configured_weight: u32 }
    RowSettings {
        admin: Option<Admin>, weight: Option<u32>, agent: Option<Agent>, #[serde(default)] check_off: bool,
        address: Option<SocketAddr>,
    }
    Worker { pid: u32, started_us: u64 }
    Load { responses: u64, errors: u64, queue: u64, #[serde(skip_serializing_if = "Option::is_none")] lately: Option<Answers> }
    Verification { at: Timestamp, operator: String, asked: String, nodes: usize, found: Option<String> }
    Answers { responses: u64, errors: u64 }
    Doubt { socket: Option<SocketDoubt>, commands: Vec<Holder> }
    SocketDoubt { worker: Worker, uptime_ms: u64 }
    Summary {
        outcome: Outcome, nodes: usize, rows_changed: usize, sessions: u64, old_workers_counted: bool,
        elapsed_ms: u64, stopped_by: Option<String>, #[serde(default)] turns_back: bool,
        problems: BTreeMap<NodeName, String>,
    }
}

stored_enum! {
    Stage { Do(step: StepNo), Undo(step: StepNo) }
    Part { Nodes(nodes: BTreeSet<NodeName>), Steps(steps: BTreeSet<StepNo>) }
    Value { State(state: Admin), Weight(weight: Weight), Ramp(point: RampPoint), Agent(agent: Agent) }
    #[serde(tag = "by")]
    Target {
        Name { server: ServerName, address: Option<IpAddr> },
        Address { address: IpAddr, server: ServerName },
        Node { node: NodeName },
        Step { step: Title },
    }
    #[serde(tag = "action")]
    Action {
        Hold { ask: Box<Ask>, words: Words, expires: Option<Period> },
        Restore { select: Option<NodeFilter>, reason: String, options: Box<Options> },
        Roll { order: Box<RollOrder> },
        Only { instruction: Instruction },
    }
    #[serde(tag = "do")]
    Instruction {
        Hold { asks: Vec<Ask> },
        LetGo { part: Option<Part>, reason: String, options: Box<Options>, gates_waves: bool },
        Finish { options: Vec<(StepNo, Options)> },
        Gate,
        Verify { ends_batch: Option<(usize, usize)> },
        Run { batch: Batch },
        Rest { length: Period },
        Check { holding: bool, no_traffic: Words },
        Command { step: Title, command: String, timeout: Option<Period> },
        Confirm { step: Title, question: String },
        Wait { length: Period },
        Always,
        Watch { length: Option<Period> },
    }
    #[serde(tag = "phase")]
    Milestone {
        PausingConfig, ConfigFoundPaused,
        Leaving { #[serde(default)] in_use: bool, by_hook: bool, frontends: Vec<ProxyName>, serving: Vec<ProxyName>, parked: BTreeMap<RowId, Admin> },
        Stopping { pids: Vec<u32>, worker: Option<Worker>, runtime: Option<BTreeMap<RowId, RuntimeState>> },
        DisablingAtBoot, Stopped, FoundRunning, Starting, Joining,
        CannotReopen { frontends: Vec<ProxyName> },
        InRotation, ConfigResumed, ConfigLeftPaused,
    }
    #[serde(tag = "event")]
    Event {
        Opened { format: u32, id: ChangeId, fleet: FleetName },
        Taken { by: Holder, from: Option<Holder> },
        Step { step: Box<Step> },
        Restore { operator: String, reason: String, options: Options, part: Option<Part> },
        PartRestored { operator: String },
        Override { guard: Guard, detail: String },
        Gate { passed: bool, detail: String, #[serde(skip_serializing_if = "Option::is_none")] unjudged: Option<String> },
        BatchFailed { why: String, #[serde(default, skip_serializing_if = "Not::not")] by_traffic: bool },
        Wave { stage: Stage, zone: Zone, number: usize, of: usize, nodes: Vec<NodeName> },
        Intent { stage: Stage, node: NodeName, worker: Worker, rows: Vec<Intent>, load: BTreeMap<ProxyName, Load> },
        Settled { node: NodeName, holds: Vec<HoldId> },
        EntryIntent { stage: Stage, node: NodeName, worker: Worker, entries: Vec<EntryIntent>, load: BTreeMap<ProxyName, Load> },
        EntrySettled { node: NodeName, entry: EntryId },
        EntryRebased { node: NodeName, entry: EntryId, baseline: Values, before: EntryCondition },
        EntryLeft { node: NodeName, entry: EntryId, found: Values },
        Kept { node: NodeName, rows: Vec<RowId> },
        MovedOn { node: NodeName, holds: Vec<HoldId> },
        Left { node: NodeName, hold: HoldId, found: Value },
        Roll { roll: Box<Roll> },
        Job { job: Arc<Job> },
        Position { next: usize },
        Runbook { runbook: Arc<Runbook>, operator: String, plan: Box<AppliedPlan> },
        RunbookStep { number: usize, of: usize, name: Title, text: String, state: StepState, operator: String },
        Restored { operator: String },
        GivenUp { why: String },
        RunStarted { target: Target, boot: Option<String>, mark: Option<RunMark> },
        RunEnded { target: Target, end: RunEnd, output: String },
        BatchDone { number: usize, of: usize },
        Milestone { step: StepNo, node: NodeName, #[serde(flatten)] milestone: Milestone },
        Hook { node: NodeName, hook: Hook, status: Option<i32>, output: String },
        Done { stage: Stage, node: NodeName, changed: usize, sessions: u64 },
        Failed { stage: Stage, node: NodeName, error: String },
        Newcomer { step: StepNo, node: Node, #[serde(default)] paced: bool },
        Redefined { node: Node },
        Doubt { node: NodeName, #[serde(flatten)] doubt: Doubt },
        RuledOut { node: NodeName },
        Yielded { operator: String },
        Forgotten { node: NodeName, operator: String },
        Departed { node: NodeName },
        Reloaded { node: NodeName, cause: Cause, worker: Worker },
        ReloadFailed { node: NodeName },
        Repaired { node: NodeName, cause: Cause, rows: Vec<RowId>, #[serde(default, skip_serializing_if = "Vec::is_empty")] entries: Vec<EntryId>, exposure_ms: u64 },
        Contested { node: NodeName, row: RowId },
        Lost { node: NodeName, error: String },
        Blind { node: NodeName, from: Timestamp, to: Timestamp },
        Note { node: Option<NodeName>, text: String },
        Alarm { node: Option<NodeName>, text: String },
        Progress { node: Option<NodeName>, text: String },
        Verified { verification: Verification },
        Ended(summary: Summary),
        Closed { how: Closure, operator: String },
    }
}
