//! Arguments that several commands share.

use std::{collections::BTreeSet, net::SocketAddr, num::NonZeroU32, path::PathBuf};

use clap::Args;

use super::Folder;
use crate::{
    engine::UnknownRun,
    inventory::{Field, Format},
    model::{
        AddressFilter, Admin, ChangeId, FleetName, Guard, Options, Period, Ramp, Socket, Title, WaveSizes,
        keyword,
    },
};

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
pub struct Pool {
    /// How long to keep the connections
    #[arg(long = "for", default_value = "8h", value_name = "TIME", value_parser = super::between::<1000, 604_800_000>)]
    pub length: std::time::Duration,
    /// Return once the connections are up, and keep them in the background
    #[arg(long)]
    pub detach: bool,
    /// End the pool that is running
    #[arg(long, conflicts_with_all = ["length", "detach", "zones", "roles", "names"])]
    pub stop: bool,
    #[command(flatten)]
    pub select: Select,
}

#[derive(Args)]
pub struct Lock {
    /// Take the change from a holder that hangs; that one writes nothing more
    #[arg(long, requires = "id")]
    pub take_over: bool,
}

#[derive(Args)]
pub struct Addresses {
    /// Only rows that point here: IP, IP:PORT or CIDR. It narrows the PATTERNs, or stands without one
    #[arg(long = "address", value_name = "ADDRESS", value_delimiter = ',')]
    pub at: Vec<AddressFilter>,
}

#[derive(Args)]
pub struct Rows {
    /// SERVER, BACKEND/SERVER or @group: whole names or globs, never substrings
    #[arg(value_name = "PATTERN", required_unless_present = "at")]
    pub patterns: Vec<String>,
    #[command(flatten)]
    pub addresses: Addresses,
    #[command(flatten)]
    pub step: StepArgs,
}

#[derive(Args, Default)]
pub struct Joining {
    /// The change that the step joins [default: adhoc; for a roll, a drill or an evacuation, a new one]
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
    /// Change the zones side by side, and not one after another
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
    /// Go on running the gates this long after the last wave
    #[arg(long, value_name = "TIME")]
    pub soak: Option<Period>,
    /// `hold` stops the run. `back` undoes it: at once, unless --gate-timeout is given [default: hold]
    #[arg(long, value_name = "WHAT")]
    pub on_gate_failure: Option<OnGateFailure>,
    /// A returning server takes these shares of its weight first, such as 10%,50%
    #[arg(long, value_name = "SHARES", value_delimiter = ',', value_parser = share)]
    pub ramp: Vec<u32>,
    /// How long each share lasts, with the gates running [default: 60s]
    #[arg(long, value_name = "TIME")]
    pub ramp_interval: Option<Period>,
    /// Override one guard, by the word that its refusal gives
    #[arg(long, value_name = "GUARD", value_delimiter = ',')]
    pub allow: Vec<Guard>,
    /// Print the plan and write nothing, here or on the nodes
    #[arg(long)]
    pub dry_run: bool,
    /// Stay after the run, and repair the holds that a reload wipes
    #[arg(long, help_heading = "Holding")]
    pub watch: bool,
    #[command(flatten)]
    pub holding: Holding,
}

keyword!(OnGateFailure { Hold = "hold", Back = "back" });

fn share(text: &str) -> Result<u32, String> {
    let share = text
        .trim()
        .strip_suffix('%')
        .and_then(|number| number.parse().ok())
        .filter(|share| (1..=100).contains(share));
    share.ok_or("a share is from 1% to 100%, with the sign".into())
}

impl Run {
    fn ramp_over(&self, base: Option<Ramp>) -> Option<Ramp> {
        let interval =
            self.ramp_interval.or(base.as_ref().map(|ramp| ramp.interval)).unwrap_or(Ramp::INTERVAL);
        let given = BTreeSet::from_iter(self.ramp.iter().copied().filter(|share| *share < 100));
        let shares = if self.ramp.is_empty() { base?.shares } else { Vec::from_iter(given) };
        (!shares.is_empty()).then_some(Ramp { shares, interval })
    }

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
            soak: self.soak.or(base.soak),
            back_after: match self.on_gate_failure {
                Some(OnGateFailure::Back) => self.gate_timeout.or(Some(Period::secs(0))),
                Some(OnGateFailure::Hold) => None,
                None => base.back_after,
            },
            ramp: self.ramp_over(base.ramp),
            after: base.after.map(|own| self.ramp_interval.unwrap_or(own)),
            ..base
        }
    }
}

#[derive(Args, Default, Clone)]
#[command(next_help_heading = "Holding")]
pub struct Holding {
    /// Watch for this long, then verify once more and exit; nothing is undone
    #[arg(long = "for", value_name = "TIME")]
    pub length: Option<Period>,
    /// Serve Prometheus metrics at this address, such as 127.0.0.1:9877; with 127.0.0.1:9877-9899, at the first free port
    #[arg(long, value_name = "ADDR")]
    pub metrics: Option<MetricsAddress>,
}

#[derive(Clone, Copy)]
pub struct MetricsAddress {
    first: SocketAddr,
    last_port: u16,
}

impl MetricsAddress {
    pub fn candidates(self) -> Vec<SocketAddr> {
        let with_port = |port| {
            let mut address = self.first;
            address.set_port(port);
            address
        };
        (self.first.port()..=self.last_port).map(with_port).collect()
    }
}

impl std::str::FromStr for MetricsAddress {
    type Err = &'static str;
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let read = || {
            let (first, last) =
                text.split_once('-').map_or((text, None), |(first, last)| (first, Some(last)));
            let first: SocketAddr = first.parse().ok()?;
            let last_port = last.map_or(Some(first.port()), |last| last.parse().ok())?;
            (last_port >= first.port()).then_some(Self { first, last_port })
        };
        read().ok_or("it is neither IP:PORT nor IP:FIRST-LAST")
    }
}

#[derive(Args)]
pub struct ResumeArgs {
    pub id: ChangeId,
    /// Replaces the step's --wait or --drain
    #[arg(long, alias = "drain", value_name = "TIME")]
    pub wait: Option<Period>,
    /// For a command whose end is unknown: run it `again`, or take it as `done`
    #[arg(long, value_name = "WHAT")]
    pub unknown_run: Option<UnknownRun>,
    /// Answer yes to the question at which a runbook has stopped
    #[arg(long, value_name = "STEP")]
    pub confirm: Option<Title>,
    #[command(flatten)]
    pub folder: Folder,
    #[command(flatten)]
    pub lock: Lock,
    #[command(flatten)]
    pub run: Run,
}

#[derive(Args)]
pub struct RestoreArgs {
    pub id: ChangeId,
    /// Recorded with the restore
    #[arg(long, default_value = "", hide_default_value = true, value_name = "TEXT")]
    pub reason: String,
    /// For a command whose end is unknown: `done` says that it is not running any more
    #[arg(long, value_name = "WHAT")]
    pub unknown_run: Option<UnknownRun>,
    /// Give a roll up without its --undo-run
    #[arg(long)]
    pub no_undo: bool,
    #[command(flatten)]
    pub folder: Folder,
    #[command(flatten)]
    pub lock: Lock,
    #[command(flatten)]
    pub select: Select,
    #[command(flatten)]
    pub run: Run,
}

#[derive(Args)]
pub struct Import {
    /// knife, ansible, gcloud, aws, consul, pods or hosts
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
    /// For pods: kubectl's context [default: the current one, if it has these pods]
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub context: Option<String>,
}

#[derive(Args)]
pub struct Init {
    /// As for ssh: [USER@]HOST[:PORT], or a range such as lb-[01-04] [default: this machine]
    #[arg(value_name = "HOST")]
    pub hosts: Vec<String>,
    /// HAProxy's admin socket [default: the one in its config]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<Socket>,
    /// An ssh config file, as for ssh -F [default: your own]
    #[arg(long, value_name = "FILE", requires = "hosts")]
    pub ssh_config: Option<PathBuf>,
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
