//! The commands that hafleet runs on a node, and their text for sh.
//!
//! Whatever is run with sudo has fixed arguments, so that sudoers can name it exactly.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::quote;
use crate::model::Socket;
use crate::model::{Holder, Hook, NodeName};

/// Names one run on one node in the process list, for as long as a command of it can still act.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunTag(String);

impl RunTag {
    pub fn new(holder: &Holder, node: &NodeName) -> Self {
        Self(format!("hafleet-run-{}-{}-{node}-writes", holder.pid, holder.since.as_millisecond()))
    }
}

impl fmt::Display for RunTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum NodeCommand {
    /// Prints a line with the file's checksum, then the file, then a dot. Fails as `cat` does.
    ReadFile { path: String },
    /// Makes the file if it is missing, and replaces it if it still has `checksum`, keeping its
    /// owner and mode. Either way it prints the file as `ReadFile` does.
    SwapFile { path: String, checksum: String, text: String, by: RunTag },
    /// Prints what the hook prints, and exits as it does.
    Hook { hook: Hook, script: String, variables: Vec<(String, String)>, by: RunTag },
    /// The same for a hook that only looks, and so may outlive its run.
    AskHook { hook: Hook, script: String, variables: Vec<(String, String)> },
    /// Prints `PID PPID STATE ARGUMENTS` of every process.
    ListProcesses,
    /// The same between two lists of the socket's listeners, or nothing if only one HAProxy listens on it. A pool that has found `worker` alone looks again only `afresh`.
    ListRivals { socket: Socket, worker: u32, afresh: bool },
    /// Prints the lines of that worker's config files that `haproxy::config` reads, and when each was written.
    /// Unless it is asked `afresh`, a pool may answer as it did for that worker before.
    ReadConfig { pid: u32, afresh: bool },
    /// Prints the seconds since the machine booted, as its first word.
    Uptime,
    /// Prints a word that differs from one boot to the next.
    BootId,
    /// A script of `doctor`'s, which only looks.
    Inspect(String),
}

/// For diagnostics. A hook's text and variables may hold secrets, and are left out.
impl fmt::Display for NodeCommand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ReadFile { path } => write!(f, "read {path}"),
            Self::SwapFile { path, .. } => write!(f, "replace {path}"),
            Self::ReadConfig { pid, .. } => write!(f, "read the config of {pid}"),
            Self::Hook { hook, .. } | Self::AskHook { hook, .. } => write!(f, "hook {hook}"),
            Self::ListProcesses
            | Self::ListRivals { .. }
            | Self::Uptime
            | Self::BootId
            | Self::Inspect(_) => f.write_str(&self.script("").line),
        }
    }
}

const PS: &str = "COLUMNS=4096 ps -A -o pid= -o ppid= -o stat= -o args=";

/// For `grep -E`. The other lines may hold secrets, and stay on the node.
const CONFIG_LINES: &str = "^[[:space:]]*(global|defaults|frontend|backend|listen|peers|ring|\\.if|\\.endif|zero-warning|grace|close-spread-time|\
    stats[[:space:]]+socket|server-state-(file|base)|load-server-state-from-file|(default-|use-)?server(-template)?|stick|use_backend[[:space:]]+[^[:space:]]*map[^[:space:]]*|\
    (no[[:space:]]+)?option[[:space:]]+allbackups)([[:space:]#]|$)";

pub(super) struct Script {
    pub line: String,
    pub input: String,
    /// It prints a byte once it is running, and acts only on input that is sent after that.
    pub awaits_go: bool,
}

impl NodeCommand {
    pub(super) fn script(&self, sudo: &str) -> Script {
        let looks = |line: String| Script { line, input: String::new(), awaits_go: false };
        let on_file = |path: &str, steps: &str| {
            format!(
                "set -e; export LC_ALL=C; f={}; [ ! -L \"$f\" ] || f=$(readlink -f \"$f\"); t=$f.hafleet; s='{sudo}'; \
                 load() {{ now=$($s cat \"$f\" && echo .); sum=$(printf %s \"$now\" | cksum); }}; \
                 {steps}; printf '%s\\n%s' \"$sum\" \"$now\"",
                quote(path)
            )
        };
        match self {
            Self::ReadFile { path } => looks(on_file(path, "load")),
            // BusyBox's flock has no time limit of its own.
            Self::SwapFile { path, checksum, text, by } => {
                let steps = format!(
                    "if command -v flock >/dev/null; then exec 9</; flock -n 9 || timeout 20 flock 9; fi; \
                     $s tee -a \"$f\" </dev/null; load; \
                     if [ \"$sum\" = {} ]; then $s cp -p \"$f\" \"$t\"; \
                     printf %s {} | $s tee \"$t\" >/dev/null; $s mv -f \"$t\" \"$f\"; load; fi",
                    quote(checksum),
                    quote(text)
                );
                writes(by, &on_file(path, &steps))
            }
            Self::Hook { hook, script, variables, by } => writes(by, &hook_line(*hook, script, variables)),
            Self::AskHook { hook, script, variables } => looks(hook_line(*hook, script, variables)),
            Self::ListProcesses => looks(PS.into()),
            // Linux lists a listening socket under the name that HAProxy has bound it to, PATH.PID.tmp, whoever has the path now.
            Self::ListRivals { socket, .. } => {
                let path = socket
                    .to_string()
                    .trim_start_matches("/var")
                    .replace(|c: char| !c.is_ascii_alphanumeric() && c != '/', ".");
                let listeners = format!("' 00010000 .* [/var]*{path}[.][0-9]*[.]tmp$' /proc/net/unix");
                looks(format!(
                    "[ \"$(grep -sc {listeners})\" = 1 ] || {{ grep -s {listeners}; {PS}; grep -s {listeners}; true; }}"
                ))
            }
            // HAProxy reads a folder's *.cfg in the C locale's order, and takes files after `--` too.
            Self::ReadConfig { pid, .. } => looks(format!(
                "export LC_ALL=C; set -f; last=; \
                 show() {{ grep -hsE {} \"$1\"; [ $? -le 1 ] && echo && echo hafleet-written $(date -r \"$1\" '+%s %N') && echo hafleet-sum $(cksum <\"$1\") || echo hafleet-unreadable; }}; \
                 for word in $(tr '\\0' ' ' 2>/dev/null </proc/{pid}/cmdline || ps -ww -o args= -p {pid}); do set +f; case $last in -f|--) \
                 case $word in /*) c=$word;; *) c=/proc/{pid}/cwd/$word;; esac; \
                 if [ -d \"$c\" ] && [ -r \"$c\" ]; then for c in \"$c\"/*.cfg; do [ ! -e \"$c\" ] || show \"$c\"; done; else show \"$c\"; fi;; \
                 esac; [ \"$word\" != -dW ] || echo zero-warning; [ \"$last\" = -- ] || last=$word; done",
                quote(CONFIG_LINES)
            )),
            Self::Uptime => looks("cat /proc/uptime".into()),
            Self::BootId => looks("cat /proc/sys/kernel/random/boot_id".into()),
            Self::Inspect(script) => looks(script.clone()),
        }
    }
}

fn hook_line(hook: Hook, script: &str, variables: &[(String, String)]) -> String {
    let exports: String =
        variables.iter().map(|(name, value)| format!("export {name}={}; ", quote(value))).collect();
    let run = format!("sh -c {} {hook} </dev/null", quote(script));
    if hook == Hook::Run { exports + &as_a_deploy(&run) } else { format!("{exports}{run} 2>&1") }
}

/// The status with which `timeout` says that it has ended the command.
pub const TIMED_OUT: i32 = 124;

/// The output goes through a file that has no name, so that neither its size, nor a daemon that keeps it open, nor a lost
/// connection touches the command. Each second 64 KB of it are passed on, and at the end the last 64 KB of the rest. Where
/// there is a `timeout` that can, it ends the command after `HAFLEET_RUN_TIMEOUT` seconds.
fn as_a_deploy(run: &str) -> String {
    format!(
        "t=$(mktemp) || exit; exec 7>\"$t\" 8<\"$t\"; rm -f \"$t\"; limit=; \
         if timeout -k 1 9 true 2>/dev/null; then limit=\"timeout -k {} $HAFLEET_RUN_TIMEOUT\"; fi; \
         (trap 'kill $z; exit' TERM; while kill -0 $$; do sleep 1 >/dev/null & z=$!; wait $z; dd bs=65536 count=1 <&8; done) 2>/dev/null & f=$!; \
         $limit {run} >&7 2>&1 7>&- 8<&-; s=$?; kill $f; wait $f 2>/dev/null; cat <&8 | tail -c 65536; (exit $s)",
        super::deploy::GRACE.as_secs()
    )
}

/// A command that is stuck in a frozen connection must not start long after it was given up. So
/// a tagged shell starts first, and waits ten seconds for `job`: whatever can still act is in the
/// process list. The job ends in a mark, so that input cut short is never run.
fn writes(by: &RunTag, job: &str) -> Script {
    let line = format!(
        ": {by}; (sleep 10; kill $$) >/dev/null 2>&1 & w=$!; echo; job=$(exec cat); kill $w; \
         case $job in *\"#whole\") eval \"$job\";; *) exit 255;; esac"
    );
    Script { line, input: format!("{job}\nexit $? #whole"), awaits_go: true }
}
