//! A roll's command on this machine: it may print without end, leave a daemon behind, or outlive hafleet.

use std::{process::Stdio, time::Duration};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use tokio::{io::AsyncReadExt, process::Command, time::timeout};

use super::process::shell;

/// How long a command that has timed out has to clean up.
pub const GRACE: Duration = Duration::from_secs(10);
/// How long output is still read once the command has ended. A daemon may never close it.
const LAST_OUTPUT: Duration = Duration::from_millis(100);
const LOOK_EVERY: Duration = Duration::from_millis(200);
/// When nobody reads any more, this goes on reading, so that no writer gets a SIGPIPE.
const RELAY: &str = "cat; exec cat >/dev/null";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeployEnd {
    Exited(i32),
    Killed,
    TimedOut,
    /// It tried to use the terminal, as for a password, and was ended.
    WantedTerminal,
}

pub type Printed<'a> = &'a mut (dyn FnMut(&[u8]) + Send);

pub async fn run(mut command: Command, limit: Duration, printed: Printed<'_>) -> std::io::Result<DeployEnd> {
    let (from_command, to_relay) = std::io::pipe()?;
    let mut relay = shell(RELAY)
        .stdin(from_command)
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()?;
    let mut child = command
        .stdin(Stdio::null())
        .stdout(to_relay.try_clone()?)
        .stderr(to_relay)
        .process_group(0)
        .spawn()?;
    // It has ends of the pipe too.
    drop(command);
    let group = child.id().and_then(|pid| Pid::from_raw(pid.cast_signed()));
    let signal = |signal| group.map(|group| kill_process_group(group, signal));
    let mut output = relay.stdout.take().ok_or(std::io::ErrorKind::BrokenPipe)?;
    let mut read = async || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = output.read(&mut buffer).await {
            printed(&buffer[..length]);
        }
    };
    let read_on = async {
        read().await;
        std::future::pending().await
    };
    let ended = tokio::select! {
        biased;
        ended = timeout(limit, child.wait()) => ended,
        () = stopped_at_the_terminal(group) => {
            signal(Signal::KILL);
            return Ok(DeployEnd::WantedTerminal);
        }
        never = read_on => never,
    };
    let Ok(status) = ended else {
        signal(Signal::TERM);
        let _ = timeout(GRACE, futures::future::join(read(), child.wait())).await;
        signal(Signal::KILL);
        return Ok(DeployEnd::TimedOut);
    };
    let _ = timeout(LAST_OUTPUT, read()).await;
    Ok(status?.code().map_or(DeployEnd::Killed, DeployEnd::Exited))
}

/// The kernel stops a whole background group when one of it reads the terminal, and nothing would wake it.
async fn stopped_at_the_terminal(leader: Option<Pid>) {
    let is_stopped = |pid| {
        let status = waitid(WaitId::Pid(pid), WaitIdOptions::STOPPED | WaitIdOptions::NOHANG).ok().flatten();
        let signal = status.and_then(|it| it.stopping_signal());
        [Signal::TTIN, Signal::TTOU].iter().any(|it| signal == Some(it.as_raw()))
    };
    while !leader.is_some_and(is_stopped) {
        tokio::time::sleep(LOOK_EVERY).await;
    }
}
