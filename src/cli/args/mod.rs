//! The command line. Its names are a promise to scripts.

mod entries;
mod groups;
mod help;
mod hints;
mod incidents;
mod rolls;
mod runbooks;

use std::{path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand};

use crate::model::{ChangeId, Invalid, NodeName, Period, TrafficShare, Weight};

pub use entries::*;
pub use groups::*;
pub use help::{GROUPS, command};
pub use hints::with_better_hint;
pub use incidents::*;
pub use rolls::*;
pub use runbooks::*;

macro_rules! example {
    ($($line:literal),+) => { concat!("Examples:", $("\n  ", $line),+) };
}

/// Move traffic across a fleet of HAProxy nodes: in paced waves, verified on every node, and
/// held in place through reloads
#[derive(Parser)]
#[command(name = "hafleet", version, after_help = concat!(
    example!("hafleet init > prod.toml", "hafleet -i prod status", "hafleet -i prod maint @canary '*-us-east1-b*' -z b --change CR-1 --watch", "hafleet -i prod restore CR-1"),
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
    /// An inventory file, or a NAME whose NAME.toml is in inventory/, ~/.config/hafleet, this folder or /etc/hafleet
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
    /// Print every row of a plan or status, and not one screen
    #[arg(long, global = true)]
    pub full: bool,
    /// Diagnostics on stderr; twice for every command sent
    #[arg(short, long, global = true, action = clap::ArgAction::Count)]
    pub verbose: u8,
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

fn age(text: &str) -> Result<jiff::Span, &'static str> {
    let span = if text == "0" { Some(jiff::Span::new()) } else { text.parse().ok() };
    // To some an M is a month, and it would be read as a minute.
    span.filter(|it| !it.is_negative() && !text.ends_with('M'))
        .ok_or("it is not an age such as 12h, 90d, 6mo or 2y")
}

fn shares(text: &str) -> Result<std::sync::Arc<[TrafficShare]>, Invalid> {
    const MOST: usize = 100;
    if text.split(',').count() > MOST {
        return Err(Invalid(format!("a shift has at most {MOST} shares")));
    }
    text.split(',').map(str::parse).collect()
}

#[derive(Subcommand)]
pub enum Command {
    /// Show each server's state, grouped by the nodes that agree
    #[command(after_help = example!("hafleet -i prod status '*-us-east1-b*' -z b", "hafleet -i prod status --health", "hafleet -i prod status --live"))]
    Status {
        /// SERVER, BACKEND/SERVER or @group: whole names or globs
        #[arg(value_name = "PATTERN")]
        patterns: Vec<String>,
        #[command(flatten)]
        addresses: Addresses,
        /// Show where each row points
        #[arg(long = "addresses")]
        show_addresses: bool,
        /// Keep looking, on the live screen
        #[arg(long)]
        live: bool,
        /// Requests a second, errors, latency, queue and headroom for each server, worst first
        #[arg(long, conflicts_with_all = ["live", "show_addresses"])]
        health: bool,
        /// The time between the two reads of --health
        #[arg(long, requires = "health", default_value = "2s", value_name = "TIME", value_parser = between::<100, 600_000>)]
        sample: Duration,
        #[command(flatten)]
        select: Select,
    },
    /// Stop new requests to servers; open and sticky sessions go on
    #[command(after_help = example!("hafleet -i prod drain web/web-1 --wait 5m"))]
    Drain {
        #[command(flatten)]
        rows: Rows,
        /// Wait this long for the rows to be idle; exit 4 if they are not
        #[arg(long, value_name = "TIME")]
        wait: Option<Period>,
    },
    /// Take servers out of service
    #[command(after_help = example!("hafleet -i prod maint @canary '*-us-east1-b*' -z b --change CR-1 --drain 2m --watch"))]
    Maint {
        #[command(flatten)]
        rows: Rows,
        /// DRAIN first, and wait this long for the rows to be idle
        #[arg(long, value_name = "TIME")]
        drain: Option<Period>,
    },
    /// Take servers out on every node at once, with no wave and no gate
    #[command(after_help = example!("hafleet -i prod evacuate 'web-17' --reason 'serves 500s' --yes"))]
    Evacuate(EvacuateArgs),
    /// Return servers to service, each once it has passed a health check
    #[command(visible_alias = "up", after_help = example!("hafleet -i prod ready web/web-1 --wave 1,25%"))]
    Ready {
        #[command(flatten)]
        rows: Rows,
    },
    /// Set servers' weights
    #[command(after_help = example!("hafleet -i prod weight 50% 'web/web-1' --change CR-3", "hafleet -i prod weight 20 @canary"))]
    Weight {
        /// A weight, or a share of the configured weight
        #[arg(value_name = "N[%]")]
        weight: Weight,
        #[command(flatten)]
        rows: Rows,
    },
    /// Give servers a share of their backends' traffic
    #[command(mut_arg("ramp", |it| it.hide(true)), after_help = example!("hafleet -i prod shift 1%,25%,100% 'web/green-*' --change CR-4 --ramp-interval 5m"))]
    Shift {
        /// A share, or a list that is gone through --ramp-interval apart
        #[arg(value_name = "N%[,N%...]", value_parser = shares, allow_hyphen_values = true)]
        shares: std::sync::Arc<[TrafficShare]>,
        #[command(flatten)]
        rows: Rows,
    },
    /// Set, delete or show a map's entries
    #[command(subcommand, after_help = example!("hafleet -i prod map set routes.map shop.example.com green --change CR-5 --on-gate-failure back", "hafleet -i prod map show routes.map"))]
    Map(MapCommand),
    /// Add, delete or show an ACL's values
    #[command(subcommand, after_help = example!("hafleet -i prod acl add blocked.acl 192.0.2.7 --change CR-6 --wave 100%", "hafleet -i prod acl show blocked.acl"))]
    Acl(AclCommand),
    /// Deploy to machines in batches: take out, run a command here, return
    #[command(mut_args(rolls::own_defaults), mut_args(rolls::defaults_of_machines), after_help = example!("hafleet -i prod roll 'web-*' --batch 1,25% --run 'ssh $HAFLEET_ADDRESS sudo deploy' --undo-run 'ssh $HAFLEET_ADDRESS sudo rollback'"))]
    Roll(RollArgs),
    /// Upgrade HAProxy nodes in waves: leave the rotation, run a command there, join it
    #[command(mut_args(rolls::own_defaults), after_help = example!("hafleet -i prod roll-nodes -z b --wave 1,25% --run 'sudo apt-get install -y haproxy'"))]
    RollNodes(RollNodesArgs),
    /// Rehearse: take servers out, run the gates for a time, and restore
    #[command(mut_arg("length", |length| length.required(true).help("How long to stay out")), after_help = example!("hafleet -i prod drill @canary '*-us-east1-b*' -z b --for 10m --gate-query 'job:error_ratio < 0.01'"))]
    Drill {
        /// DRAIN first, and wait this long for the rows to be idle
        #[arg(long, value_name = "TIME")]
        drain: Option<Period>,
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
        lock: Lock,
        #[command(flatten)]
        holding: Holding,
    },
    /// Check each step of a runbook against the live fleet (read only)
    #[command(after_help = example!("hafleet -i prod plan rebuild-zone.toml --change CR-1 --set zone=b --out CR-1.plan"))]
    Plan(PlanArgs),
    /// Show a saved plan, and add an SSH signature to it
    #[command(after_help = example!("hafleet -i prod approve CR-1.plan --key ~/.ssh/id_ed25519_sk.pub"))]
    Approve {
        plan: PathBuf,
        /// A private key, or a public one whose private half is in the agent
        #[arg(long)]
        key: PathBuf,
    },
    /// Run a saved plan or a runbook
    #[command(after_help = example!("hafleet -i prod apply CR-1.plan", "hafleet -i prod apply rebuild-zone.toml --change CR-1 --set zone=b"))]
    Apply(ApplyArgs),
    /// Finish a run that was interrupted, and repair holds that have lapsed
    #[command(after_help = example!("hafleet -i prod resume CR-1", "hafleet -i prod resume CR-1 --confirm look"))]
    Resume(ResumeArgs),
    /// Restore what was there before a change, last step first
    #[command(after_help = example!("hafleet -i prod restore CR-1 --node haproxy-main-01", "hafleet -i prod restore CR-1 --wave 1,25% --gate-query 'job:error_ratio < bool 0.01'"))]
    Restore(RestoreArgs),
    /// Take out again what a restore has returned: the same steps, in their order
    #[command(after_help = example!("hafleet -i prod reapply CR-1 --wave 100% --interval 0"))]
    Reapply {
        id: ChangeId,
        #[command(flatten)]
        run: Run,
    },
    /// Exit 0 if the fleet is as the change wants it, else 4 (read only)
    #[command(after_help = example!("hafleet -i prod verify CR-1", "hafleet -i prod verify CR-1 --holding --no-traffic '*-us-east1-b*' && terraform apply"))]
    Verify {
        #[arg(required_unless_present_any = ["no_traffic", "at"])]
        id: Option<ChangeId>,
        /// The change must hold all that its steps asked for: a restored or unfinished one fails
        #[arg(long, requires = "id")]
        holding: bool,
        /// No such server may take new requests or have a session, on any node of the fleet
        #[arg(long, value_name = "PATTERN")]
        no_traffic: Vec<String>,
        #[command(flatten)]
        addresses: Addresses,
    },
    /// Close a change and remove its pins; the states stay
    #[command(after_help = example!("hafleet -i prod release CR-1", "hafleet -i prod release CR-1 --node haproxy-main-07"))]
    Release {
        id: ChangeId,
        /// Only release this node, which is gone for good
        #[arg(long = "node", value_name = "NAME")]
        nodes: Vec<NodeName>,
        #[command(flatten)]
        lock: Lock,
        /// Say what would be done, and write nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Remove pins that no journal accounts for; the states stay
    #[command(after_help = example!("hafleet -i prod unpin CR-1 --dry-run", "hafleet -i prod unpin CR-1 -z b"))]
    Unpin {
        id: ChangeId,
        #[command(flatten)]
        select: Select,
        /// Say what would be done, and write nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// List the open changes, and the latest of the others
    #[command(after_help = example!("hafleet -i prod changes", "hafleet -i prod changes --page 2"))]
    Changes {
        /// Show older changes, 20 a page
        #[arg(long, default_value = "1", value_name = "N")]
        page: std::num::NonZeroUsize,
        /// List every change
        #[arg(long, conflicts_with = "page")]
        all: bool,
    },
    /// One timeline over all changes: when, who, what and why
    #[command(after_help = example!("hafleet -i prod log --since 1h", "hafleet -i prod log --since 30d 'web-17'"))]
    Log {
        /// Only what has moved these rows: SERVER, BACKEND/SERVER or @group
        #[arg(value_name = "PATTERN")]
        patterns: Vec<String>,
        /// How much history to show, such as 90m or 7d
        #[arg(long, default_value = "1d", value_name = "AGE", value_parser = age, allow_hyphen_values = true)]
        since: jiff::Span,
    },
    /// Delete closed changes, with their evidence
    #[command(after_help = example!("hafleet -i prod prune --older-than 90d"))]
    Prune {
        /// Those whose last record is older than this, such as 90d or 2y
        #[arg(long, value_name = "AGE", value_parser = age)]
        older_than: jiff::Span,
        /// Say what would be done, and write nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Print a change's evidence as Markdown
    #[command(after_help = example!("hafleet -i prod report CR-1"))]
    Report { id: ChangeId },
    /// Move a change from the state folder into the inventory's etcd
    #[command(after_help = example!("hafleet -i prod migrate CR-1"))]
    Migrate { id: ChangeId },
    /// Log in once, and keep the connections for later commands
    #[command(after_help = example!("hafleet -i prod pool --for 8h --detach", "hafleet -i prod pool --stop"))]
    Pool(Pool),
    /// Check all that a run needs: nodes, hooks and services (read only)
    #[command(after_help = example!("hafleet -i prod doctor -z b"))]
    Doctor(Select),
    /// List the inventory's nodes
    #[command(after_help = example!("hafleet -i prod nodes --role main"))]
    Nodes(Select),
    /// Look at this machine or at some hosts, and print an inventory
    #[command(after_help = example!("hafleet init > lb.toml", "hafleet init 'lb-[01-04]' > prod.toml"))]
    Init(Init),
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
    /// Write man pages, shell completions and schemas into a folder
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
                | Self::Evacuate(_)
                | Self::Shutdown { .. }
                | Self::Watch { .. }
                | Self::Apply(_)
                | Self::Resume(_)
                | Self::Restore(_)
                | Self::Weight { .. }
                | Self::Shift { .. }
                | Self::Map(MapCommand::Set { .. } | MapCommand::Del { .. })
                | Self::Acl(AclCommand::Add { .. } | AclCommand::Del { .. })
                | Self::Roll(_)
                | Self::RollNodes(_)
                | Self::Drill { .. }
                | Self::Reapply { .. }
                | Self::SetServerState(_)
        )
    }
}
