//! Starts the programs that may ask a question on the terminal: a ProxyCommand, the system's ssh.
//!
//! Most never do, and run side by side out of Ctrl-C's reach. One that does is stopped by the
//! kernel. It is then started again with the terminal, and so are the later ones, one at a time.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use rustix::process::{Pid, WaitId, WaitIdOptions};
use tokio::{
    process::Command,
    sync::{Mutex, Semaphore},
};

use super::{
    Operator, Pipe, TransportError,
    process::{self, Terminal},
    within,
};

/// Under sshd's LoginGraceTime.
pub const TYPING_LIMIT: Duration = Duration::from_secs(110);
/// How long the first program runs alone. If all were stopped together, a bastion would count
/// that many abandoned logins against this machine.
const HEAD_START: Duration = Duration::from_secs(3);

pub struct Program<'a> {
    pub host: &'a str,
    pub arguments: Vec<std::ffi::OsString>,
    pub marked: bool,
    /// For getting ready, unless somebody has to type.
    pub limit: Duration,
}

pub struct Launcher {
    operator: Arc<dyn Operator>,
    begun: AtomicBool,
    /// Closed once the first program has shown whether it asks.
    first: Semaphore,
    asks: AtomicBool,
    terminal: Mutex<()>,
}

impl Launcher {
    pub fn new(operator: Arc<dyn Operator>) -> Self {
        let (begun, asks, terminal) = Default::default();
        Self { operator, begun, first: Semaphore::new(0), asks, terminal }
    }

    /// The program has the terminal, if it needs it, until `ready` ends.
    pub async fn start<F: Future>(
        &self,
        program: Program<'_>,
        ready: impl Fn(Pipe) -> F,
    ) -> Result<F::Output, TransportError> {
        if self.begun.swap(true, Relaxed) {
            let _ = tokio::time::timeout(HEAD_START, self.first.acquire()).await;
        }
        if !(self.asks.load(Relaxed) && self.may_lend()) {
            let mut command = Command::new(&program.arguments[0]);
            command.args(&program.arguments[1..]);
            let (pipe, pid) = process::spawn_with_pid(command, program.marked, Terminal::Detached)?;
            let outcome = tokio::select! {
                outcome = within(program.limit, "the login", ready(pipe)) => Some(outcome),
                () = ended_if_stopped(pid) => None,
            };
            self.asks.fetch_or(outcome.is_none(), Relaxed);
            self.first.close();
            if let Some(outcome) = outcome {
                return outcome;
            }
        }
        let _turn = self.terminal.lock().await;
        if !self.may_lend() {
            let cause = "ssh or its ProxyCommand has a question, and the terminal is not free; \
                         use an agent, or run in the foreground with --plain";
            return Err(TransportError::Login { host: program.host.into(), cause: cause.into() });
        }
        // ssh leaves ignored signals ignored, so Ctrl-C does not cut a write in flight.
        let mut command = process::shell("trap '' INT HUP; exec \"$@\"");
        command.arg("sh").args(&program.arguments);
        within(TYPING_LIMIT, "the login", ready(process::spawn(command, program.marked, Terminal::Shared)?))
            .await
    }

    /// In the background, a question would stop hafleet along with the program.
    fn may_lend(&self) -> bool {
        let foreground =
            std::fs::File::open("/dev/tty").ok().and_then(|tty| rustix::termios::tcgetpgrp(tty).ok());
        foreground == Some(rustix::process::getpgrp()) && self.operator.lend_terminal()
    }
}

async fn ended_if_stopped(pid: Option<Pid>) {
    let Some(pid) = pid else { return std::future::pending().await };
    let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    while !matches!(rustix::process::waitid(WaitId::Pid(pid), options), Ok(Some(_))) {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    let _ = rustix::process::kill_process_group(pid, rustix::process::Signal::KILL);
}
