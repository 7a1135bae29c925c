//! Going into the background. The same command is started again, keeps the terminal for as long as
//! it may have questions, and then lets go of it.

use std::{fs::File, io, process::Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tokio::{io::AsyncReadExt, process::Child};

use super::wiring::Shell;

const MARK: &str = "HAFLEET_DETACHED";

pub fn is_the_one_to_stay() -> bool {
    std::env::var_os(MARK).is_some()
}

/// Returns the other process once it has let go of the terminal, or has ended.
pub async fn start_again(shell: &Shell) -> io::Result<Child> {
    let mut command = tokio::process::Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).env(MARK, "true").stdout(Stdio::piped());
    let mut child = command.spawn()?;
    let (mut stdout, mut printed) = (child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?, String::new());
    if shell.signals.stop.run_until_cancelled(stdout.read_to_string(&mut printed)).await.is_none() {
        let pid = child.id().and_then(|pid| Pid::from_raw(pid.cast_signed()));
        pid.map(|pid| kill_process(pid, Signal::KILL));
    }
    shell.console.out(printed);
    Ok(child)
}

/// From here on nothing waits for this process's output, and no hang-up reaches it.
pub fn leave_terminal() -> io::Result<()> {
    rustix::process::setsid()?;
    let nothing = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&nothing)?;
    rustix::stdio::dup2_stderr(&nothing)?;
    Ok(rustix::stdio::dup2_stdout(&nothing)?)
}
