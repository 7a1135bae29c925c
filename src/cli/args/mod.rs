//! The command line. Its names are a promise to scripts.

use std::{net::SocketAddr, num::NonZeroU32, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand};

use crate::{
    inventory::{Field, Format},
    model::{Admin, ChangeId, FleetName, Guard, NodeName, Options, Period, WaveSizes},
};

macro_rules! example {
    ($($line:literal),+) => { concat!("Examples:", $("\n  ", $line),+) };
}

/// Move traffic across a fleet of HAProxy nodes: in paced waves, verified on every node, and
/// held in place through reloads
#[derive(Parser)]
#[command(name = "hafleet", version, after_help = concat!(
    example!("hafleet demo", "hafleet -i prod status", "hafleet -i prod maint @canary '*-us-east1-b*' -z b --change CR-1 --watch", "hafleet -i prod restore CR-1"),
    "\n\nExit: 0 done and read back, 1 internal error, 2 bad usage or inventory, 3 refused (nothing changed), \
     4 incomplete, 5 held by another change or run, 130 or 143 interrupted"
))]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// An inventory file, or a NAME found as inventory/NAME.toml or in the config folder
    #[arg(short, long, global = true, env = "HAFLEET_INVENTORY")]
    pub inventory: Option<PathBuf>,
    /// Where changes are kept [default: the XDG state folder]
    #[arg(long, global = true, env = "HAFLEET_STATE_DIR", value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// Keep changes in the state folder even if the inventory names etcd (for emergencies)
    #[arg(long, global = true)]
    pub local_store: bool,
    /// Skip the prompt, and nothing else
    #[arg(short, long, global = true)]
    pub yes: bool,
    /// JSON: one document for reads, one event a line for runs
    #[arg(long, global = true)]
    pub json: bool,
    /// Log lines instead of the live screen
    #[arg(long, global = true)]
    pub plain: bool,
    /// How often to look at each node's worker
    #[arg(long, global = true, default_value = "200ms", value_name = "TIME", value_parser = between::<10, 10_000>)]
    pub poll: Duration,
    /// How long a node may stay silent
    #[arg(long, global = true, default_value = "5s", value_name = "TIME", value_parser = between::<100, 600_000>)]
    pub timeout: Duration,
}

fn between<const LEAST_MS: u64, const MOST_MS: u64>(text: &str) -> Result<Duration, String> {
    let (least, most) = (Period(Duration::from_millis(LEAST_MS)), Period(Duration::from_millis(MOST_MS)));
    let period: Period = text.parse().map_err(|error| format!("{error}"))?;
    (least..=most).contains(&period).then_some(period.0).ok_or(format!("it must be from {least} to {most}"))
}

#[derive(Subcommand)]
pub enum Command {
    /// Show rows, grouped by the nodes that agree
    #[command(after_help = example!("hafleet -i prod status '*-us-east1-b*' -z b", "hafleet -i prod status --live"))]
    Status {
        /// SERVER, BACKEND/SERVER or @group: whole names or globs
        #[arg(value_name = "PATTERN")]
        patterns: Vec<String>,
        /// Keep looking, on the live screen
        #[arg(long)]
        live: bool,
        #[command(flatten)]
        select: Select,
    },
    /// Stop new requests to rows; open and sticky sessions go on
    #[command(after_help = example!("hafleet -i prod drain web/web-1 --wait 5m"))]
    Drain {
        #[command(flatten)]
        rows: Rows,
        /// Wait this long for the rows to be idle; exit 4 if they are not
        #[arg(long, value_name = "TIME")]
        wait: Option<Period>,
    },
    /// Take rows out of service
    #[command(after_help = example!("hafleet -i prod maint @canary '*-us-east1-b*' -z b --change CR-1 --drain 2m --watch"))]
    Maint {
        #[command(flatten)]
        rows: Rows,
        /// DRAIN first, and wait this long for the rows to be idle
        #[arg(long, value_name = "TIME")]
        drain: Option<Period>,
    },
    /// Return rows to service, each once it has passed a health check
    #[command(visible_alias = "up", after_help = example!("hafleet -i prod ready web/web-1 --wave 1,25%"))]
    Ready {
        #[command(flatten)]
        rows: Rows,
    },
    /// Take a zone's nodes out of rotation and stop HAProxy on them
    #[command(mut_arg("zones", |zones| zones.required(true)), after_help = example!("hafleet -i prod shutdown -z b --change CR-2 --watch"))]
    Shutdown {
        /// How long each node may take to become idle [default: 10m]
        #[arg(long, value_name = "TIME")]
        wait: Option<Period>,
        #[command(flatten)]
        step: StepArgs,
    },
    /// Keep the holds of a change, or of every open change, in place
    #[command(after_help = example!("hafleet -i prod watch CR-1 --for 6h", "hafleet -i prod watch --forever --metrics 127.0.0.1:9877"))]
    Watch {
        id: Option<ChangeId>,
        /// Keep running while nothing is held, and hold new changes as they come
        #[arg(long)]
        forever: bool,
        #[command(flatten)]
        holding: Holding,
    },
    /// Finish an interrupted rollout or restore, from live state
    #[command(after_help = example!("hafleet -i prod resume CR-1"))]
    Resume {
        id: ChangeId,
        /// Replaces the step's --wait or --drain
        #[arg(long, alias = "drain", value_name = "TIME")]
        wait: Option<Period>,
        #[command(flatten)]
        run: Run,
    },
    /// Put back what was there before a change, last step first
    #[command(after_help = example!("hafleet -i prod restore CR-1 --wave 1,25% --gate-query 'job:error_ratio < bool 0.01'"))]
    Restore {
        id: ChangeId,
        /// Recorded with the restore
        #[arg(long, default_value = "", hide_default_value = true, value_name = "TEXT")]
        reason: String,
        #[command(flatten)]
        run: Run,
    },
    /// Exit 0 if the fleet is as the change wants it, else 4 (read only)
    #[command(after_help = example!("hafleet -i prod verify CR-1"))]
    Verify { id: ChangeId },
    /// Close a change and remove its pins, leaving the states as they are
    #[command(after_help = example!("hafleet -i prod release CR-1", "hafleet -i prod release CR-1 --node haproxy-main-07"))]
    Release {
        id: ChangeId,
        /// Only let go of this node, which is gone for good
        #[arg(long = "node", value_name = "NAME")]
        nodes: Vec<NodeName>,
        /// Say what would be done, and write nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Remove a change's pins that its journal does not account for, leaving the states as they are
    #[command(after_help = example!("hafleet -i prod unpin CR-1 --dry-run", "hafleet -i prod unpin CR-1 -z b"))]
    Unpin {
        id: ChangeId,
        #[command(flatten)]
        select: Select,
        /// Say what would be done, and write nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// List the changes
    #[command(after_help = example!("hafleet -i prod changes"))]
    Changes,
    /// Print a change's evidence as Markdown
    #[command(after_help = example!("hafleet -i prod report CR-1"))]
    Report { id: ChangeId },
    /// Move a change from the state folder into the inventory's etcd
    #[command(after_help = example!("hafleet -i prod migrate CR-1"))]
    Migrate { id: ChangeId },
    /// Check that every node can be reached and controlled (read only)
    #[command(after_help = example!("hafleet -i prod doctor -z b"))]
    Doctor(Select),
    /// List the inventory's nodes
    #[command(after_help = example!("hafleet -i prod nodes --role main"))]
    Nodes(Select),
    /// Turn another tool's node list into an inventory
    #[command(after_help = concat!(
        "A FIELD is a dotted path (labels.zone), a /pattern/ on the node's name, or =value.\n\n",
        example!("hafleet import gcloud instances.json --name prod --role-from '/^haproxy-([a-z]+)-/'", "hafleet import hosts list.txt --zone-from =us-east1-b")
    ))]
    Import(Import),
    /// Count rows by role and status, as the old script did
    #[command(after_help = example!("hafleet get-server-state -z b prod cny"))]
    GetServerState {
        #[command(flatten)]
        old: OldScript,
        /// Matches anywhere in BACKEND/SERVER
        filter: Option<String>,
    },
    /// Set rows' state node by node, as the old script did
    #[command(after_help = example!("hafleet set-server-state -z b -s 60 prod drain cny"))]
    SetServerState(SetServerState),
    /// Watch a zone being drained, repaired and restored on a local fleet
    #[command(after_help = example!("hafleet demo"))]
    Demo,
    /// Keep a local fleet up for practice, until Ctrl-C
    #[command(after_help = example!("hafleet lab --nodes 77 --ssh"))]
    Lab {
        /// How many HAProxy nodes to start
        #[arg(long, default_value = "12", value_parser = clap::value_parser!(u16).range(1..=2000))]
        nodes: u16,
        /// Put an sshd on each node, behind a bastion
        #[arg(long)]
        ssh: bool,
        /// Give each node a state file
        #[arg(long)]
        pins: bool,
    },
    /// Write man pages and shell completions into a folder
    #[command(after_help = example!("hafleet manuals target/assets"))]
    Manuals { folder: PathBuf },
}

impl Command {
    /// Whether its output is a stream of events.
    pub fn streams(&self) -> bool {
        matches!(
            self,
            Self::Drain { .. }
                | Self::Maint { .. }
                | Self::Ready { .. }
                | Self::Shutdown { .. }
                | Self::Watch { .. }
                | Self::Resume { .. }
                | Self::Restore { .. }
                | Self::SetServerState(_)
        )
    }
}

#[derive(Args, Default)]
#[command(next_help_heading = "Which nodes (repeatable; globs allowed)")]
pub struct Select {
    /// A zone, or its last part: b is the one zone that ends in -b
    #[arg(short = 'z', long = "zone", value_name = "ZONE")]
    pub zones: Vec<String>,
    /// A role
    #[arg(long = "role", value_name = "ROLE")]
    pub roles: Vec<String>,
    /// A name or a range, such as lb-[01-04]
    #[arg(long = "node", value_name = "NODE")]
    pub names: Vec<String>,
}

#[derive(Args)]
pub struct Rows {
    /// SERVER, BACKEND/SERVER or @group: whole names or globs, never substrings
    #[arg(value_name = "PATTERN", required = true)]
    pub patterns: Vec<String>,
    #[command(flatten)]
    pub step: StepArgs,
}

#[derive(Args, Default)]
pub struct Joining {
    /// The change that the step joins [default: adhoc]
    #[arg(long, value_name = "ID")]
    pub change: Option<ChangeId>,
    /// Recorded with the step, and given to hooks
    #[arg(long, default_value = "", hide_default_value = true, value_name = "TEXT")]
    pub reason: String,
}

#[derive(Args, Default)]
pub struct StepArgs {
    #[command(flatten)]
    pub joining: Joining,
    /// Flag the change as overdue after this long; nothing is undone
    #[arg(long, value_name = "TIME")]
    pub expires: Option<Period>,
    /// Run the pause_config hook on each node first; restore undoes it
    #[arg(long)]
    pub pause_config: bool,
    #[command(flatten)]
    pub select: Select,
    #[command(flatten)]
    pub run: Run,
}

#[derive(Args, Default)]
#[command(next_help_heading = "Pace and safety")]
pub struct Run {
    /// Nodes a wave: a count, a share of the zone, or a list whose last entry repeats [default: 25%]
    #[arg(long, value_name = "SIZES")]
    pub wave: Option<WaveSizes>,
    /// The pause between waves [default: 60s]
    #[arg(long, value_name = "TIME")]
    pub interval: Option<Period>,
    /// At most this many nodes changed a second in each zone [default: 100]
    #[arg(long, value_name = "N")]
    pub rate: Option<NonZeroU32>,
    /// Roll zones side by side instead of one after another
    #[arg(long)]
    pub parallel_zones: bool,
    /// Failed or unreachable nodes to tolerate; the run still exits 4 [default: 0]
    #[arg(long, value_name = "N")]
    pub max_failures: Option<usize>,
    /// When a wait runs out, end the sessions that are still open
    #[arg(long)]
    pub cut_sessions: bool,
    /// How long a returning server has to pass its health check [default: 30s]
    #[arg(long, value_name = "TIME")]
    pub check_timeout: Option<Period>,
    /// A command that must exit 0 before each wave
    #[arg(long = "gate", value_name = "CMD")]
    pub gates: Vec<String>,
    /// A query that must hold for every series before each wave
    #[arg(long = "gate-query", value_name = "PROMQL")]
    pub gate_queries: Vec<String>,
    /// How long to retry a failing gate [default: 5m]
    #[arg(long, value_name = "TIME")]
    pub gate_timeout: Option<Period>,
    /// Override one guard: empty-backend, concentration, agent-managed, config-disabled, min-nodes or second-zone
    #[arg(long, value_name = "GUARD", value_delimiter = ',')]
    pub allow: Vec<Guard>,
    /// Print the plan and write nothing, here or on the nodes
    #[arg(long)]
    pub dry_run: bool,
    /// Go on holding after the rollout
    #[arg(long, help_heading = "Holding")]
    pub watch: bool,
    #[command(flatten)]
    pub holding: Holding,
}

impl Run {
    /// The flags that were given, over `base`: the defaults, or what a resumed run began with.
    pub fn over(&self, base: Options) -> Options {
        let given_or = |given: &Vec<String>, base| if given.is_empty() { base } else { given.clone() };
        Options {
            wave: self.wave.clone().unwrap_or(base.wave),
            interval: self.interval.unwrap_or(base.interval),
            rate: self.rate.unwrap_or(base.rate),
            parallel_zones: self.parallel_zones || base.parallel_zones,
            max_failures: self.max_failures.unwrap_or(base.max_failures),
            cut_sessions: self.cut_sessions || base.cut_sessions,
            check_timeout: self.check_timeout.unwrap_or(base.check_timeout),
            gates: given_or(&self.gates, base.gates),
            gate_queries: given_or(&self.gate_queries, base.gate_queries),
            gate_timeout: self.gate_timeout.unwrap_or(base.gate_timeout),
            allow: base.allow.into_iter().chain(self.allow.iter().copied()).collect(),
            ..base
        }
    }
}

#[derive(Args, Default)]
#[command(next_help_heading = "Holding")]
pub struct Holding {
    /// Watch for this long, then verify once more and exit; nothing is undone
    #[arg(long = "for", value_name = "TIME")]
    pub length: Option<Period>,
    /// Serve Prometheus metrics at this address, such as 127.0.0.1:9877
    #[arg(long, value_name = "ADDR")]
    pub metrics: Option<SocketAddr>,
}

#[derive(Args)]
pub struct Import {
    /// knife, ansible, gcloud, aws, consul or hosts
    pub format: Format,
    /// [default: standard input]
    pub file: Option<PathBuf>,
    /// The fleet's name
    #[arg(long, default_value = "imported")]
    pub name: FleetName,
    /// Where each node's zone is, if not in the usual places
    #[arg(long, value_name = "FIELD")]
    pub zone_from: Option<Field>,
    /// Where each node's role is
    #[arg(long, value_name = "FIELD")]
    pub role_from: Option<Field>,
    /// Where each node's ssh host is; `name` uses the node's name
    #[arg(long, value_name = "FIELD")]
    pub host_from: Option<Field>,
}

#[derive(Args)]
pub struct OldScript {
    /// The zone's last letter
    #[arg(short = 'z', value_name = "ZONE")]
    pub zone: Option<String>,
    /// The inventory's name
    pub env: PathBuf,
}

#[derive(Args)]
pub struct SetServerState {
    /// Skip the prompt, and nothing else
    #[arg(short = 'f')]
    pub force: bool,
    /// The pause between one node and the next
    #[arg(short = 's', value_name = "SECONDS", default_value = "0")]
    pub seconds: u32,
    #[command(flatten)]
    pub old: OldScript,
    /// ready, drain or maint
    pub state: Admin,
    /// Matches anywhere in BACKEND/SERVER [default: every row]
    pub filter: Option<String>,
    #[command(flatten)]
    pub joining: Joining,
    /// Override one guard
    #[arg(long, value_name = "GUARD", value_delimiter = ',')]
    pub allow: Vec<Guard>,
    /// Print the plan and write nothing
    #[arg(long)]
    pub dry_run: bool,
}
