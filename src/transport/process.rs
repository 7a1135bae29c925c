//! A running command as a [`Pipe`]. If it fails, the stream ends in an error that carries its
//! status and what it said, so that whoever reads learns the cause.

use std::{io, process::Stdio, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::Command,
    sync::mpsc,
};
use tokio_util::io::StreamReader;

use super::deploy::Printed;
use super::{Pipe, TransportError, relay, within};
use crate::{haproxy::Reader, model::text};

/// Printed before a script's own output, to set it apart from what a login profile prints.
const MARK: &str = "--hafleet-begins--";
const STDERR_MARK: &str = "--hafleet-errors--";
const MOST_KEPT: usize = 4096;
const LARGEST_OUTPUT: u64 = 64 << 20;
const SUDO_REFUSALS: &[&str] = &[
    "a password is required",
    "a terminal is required",
    "must have a tty",
    "is not allowed to execute",
    "is not in the sudoers file",
];

/// `text` as one word of a POSIX shell. A NUL, which no word can hold, is dropped.
pub fn quote(text: &str) -> String {
    shlex::try_quote(&text.replace('\0', "")).unwrap_or_default().into_owned()
}

/// A command line that runs `script` in sh, whatever the login shell is.
pub fn marked(script: &str) -> String {
    // No quoting carries a line break through both csh and sh.
    let script = match script.contains('\n') {
        true => format!("eval \"$(printf %b {})\"", quote(&script.replace('\\', r"\\").replace('\n', r"\n"))),
        false => script.into(),
    };
    // In this order, a login that joins the two streams leaves no mark in the output.
    format!("sh -c {}", quote_for_any_shell(&format!("echo {STDERR_MARK} >&2; echo {MARK}; {script}")))
}

/// One word to sh, csh and fish alike. Within single quotes csh still reads `!` and fish `\`.
fn quote_for_any_shell(line: &str) -> String {
    let letter = |c: char| match c {
        '\'' | '\\' | '!' => format!(r"'\{c}'"),
        '\0' => String::new(),
        c => c.into(),
    };
    format!("'{}'", line.chars().map(letter).collect::<String>())
}

/// The script never ran: the login failed, or a profile or a forced command ended it.
#[derive(Debug, thiserror::Error)]
#[error("the command did not start{}: {said}", status.map(|it| format!(" (exit status {it})")).unwrap_or_default())]
pub struct NotStarted {
    status: Option<i32>,
    /// The last lines of what was printed instead.
    pub said: String,
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub struct Exit {
    pub status: Option<i32>,
    /// What the command itself wrote, without the login's noise.
    pub stderr: String,
}

impl Exit {
    /// Whether a stream's error proves that nothing listens on the socket.
    pub fn is_refusal(error: &io::Error) -> bool {
        error.get_ref().and_then(|inner| inner.downcast_ref()).is_some_and(Self::refused)
    }

    fn said(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.stderr.contains(phrase))
    }

    pub fn socat_missing(&self) -> bool {
        self.said(&["socat: not found", "socat: command not found"])
    }

    /// The relay ran, and found nobody behind the socket.
    fn refused(&self) -> bool {
        relay::could_not_connect(&self.stderr, &["Connection refused", "No such file or directory"])
    }
}

impl std::fmt::Display for Exit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // kubectl adds a line of its own after the command's.
        let telling =
            |line: &&str| !line.trim().is_empty() && !line.starts_with("command terminated with exit");
        let last = self.stderr.lines().rfind(telling).unwrap_or_default();
        // socat begins its lines with a time and a pid, which would keep like errors apart.
        let said = last.split_once("] E ").map_or(last, |(_, cause)| cause);
        if self.socat_missing() {
            write!(
                f,
                "the node has no program to reach the socket with (socat, an nc that has -U, or perl); \
                 install socat or netcat-openbsd on the node"
            )
        } else if self.said(SUDO_REFUSALS) {
            // perl's whole program would be repeated.
            let said = said.split(" -MIO::").next().unwrap_or(said);
            write!(f, "sudo wants a password or does not allow the command ({said}); add a NOPASSWD rule")
        } else if relay::could_not_connect(&self.stderr, &["Permission denied"]) {
            write!(
                f,
                "permission denied on the socket ({said}); set `sudo = true`, or give the socket a group"
            )
        } else {
            match self.status {
                Some(status) => write!(f, "exit status {status}: {said}"),
                None => write!(f, "the command was cut off before it ended {said}"),
            }
        }
    }
}

/// What a stream has carried before its mark, while the mark is still awaited.
struct Preamble(Option<Vec<u8>>);

impl Preamble {
    /// The part of `data` that follows the mark.
    fn skip(&mut self, mark: &str, data: Bytes) -> Option<Bytes> {
        let Some(seen) = &mut self.0 else { return Some(data) };
        seen.extend(&data);
        let mark = format!("{mark}\n");
        let Some(at) = memchr::memmem::find(seen, mark.as_bytes()) else {
            seen.drain(..seen.len().saturating_sub(MOST_KEPT));
            return None;
        };
        let rest = seen.split_off(at + mark.len());
        self.0 = None;
        Some(rest.into())
    }
}

/// The sending side of a command's output.
pub struct Pump {
    out: mpsc::Sender<io::Result<Bytes>>,
    before_stdout: Preamble,
    before_stderr: Preamble,
    stderr: Vec<u8>,
}

impl Pump {
    pub fn new(marked: bool) -> (Self, Reader) {
        let (out, mut output) = mpsc::channel(4);
        let preamble = || Preamble(marked.then(Vec::new));
        let pump = Self { out, before_stdout: preamble(), before_stderr: preamble(), stderr: Vec::new() };
        (pump, Box::new(StreamReader::new(futures::stream::poll_fn(move |cx| output.poll_recv(cx)))))
    }

    pub async fn stdout(&mut self, data: Bytes) {
        if let Some(data) = self.before_stdout.skip(MARK, data) {
            let _ = self.out.send(Ok(data)).await;
        }
    }

    pub fn stderr(&mut self, data: &[u8]) {
        self.stderr
            .extend(self.before_stderr.skip(STDERR_MARK, Bytes::copy_from_slice(data)).unwrap_or_default());
        self.stderr.drain(..self.stderr.len().saturating_sub(MOST_KEPT));
    }

    /// Resolves when nobody reads any more.
    pub async fn abandoned(&self) {
        self.out.closed().await;
    }

    pub async fn end(self, status: Option<i32>) {
        let error = match self.before_stdout.0 {
            Some(instead) => {
                let noise = [instead, self.before_stderr.0.unwrap_or_default()].join(&b'\n');
                let noise = String::from_utf8_lossy(&noise);
                let lines: Vec<_> = noise.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
                let said = text::join(&lines[lines.len().saturating_sub(2)..], " ");
                io::Error::other(NotStarted { status, said })
            }
            None if status == Some(0) => return,
            None => io::Error::other(Exit { status, stderr: String::from_utf8_lossy(&self.stderr).into() }),
        };
        let _ = self.out.send(Err(error)).await;
    }
}

/// Whether a child may ask questions on the terminal. One that may not gets a process group of
/// its own, so that Ctrl-C does not reach it and its descendants can be ended with it.
#[derive(PartialEq, Eq)]
pub enum Terminal {
    Shared,
    Detached,
}

pub fn spawn(command: Command, marked: bool, terminal: Terminal) -> Result<Pipe, TransportError> {
    spawn_with_pid(command, marked, terminal).map(|(pipe, _)| pipe)
}

pub fn spawn_with_pid(
    mut command: Command,
    marked: bool,
    terminal: Terminal,
) -> Result<(Pipe, Option<rustix::process::Pid>), TransportError> {
    if terminal == Terminal::Detached {
        command.process_group(0);
    }
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let failed = |cause: String| TransportError::Command(format!("cannot start a command: {cause}"));
    let mut child = command.spawn().map_err(|error| failed(error.to_string()))?;
    let (Some(stdin), Some(mut stdout), Some(mut stderr)) =
        (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        return Err(failed("it has no pipes".into()));
    };
    let group = child.id().and_then(|pid| rustix::process::Pid::from_raw(pid.cast_signed()));
    let (mut pump, reader) = Pump::new(marked);
    tokio::spawn(async move {
        let (mut out, mut err) = ([0; 8192], [0; 1024]);
        let (mut out_open, mut err_open, mut status) = (true, true, None);
        while out_open || err_open || status.is_none() {
            tokio::select! {
                biased;
                () = pump.abandoned() => {
                    if let Some(group) = group.filter(|_| terminal == Terminal::Detached && status.is_none()) {
                        let _ = rustix::process::kill_process_group(group, rustix::process::Signal::KILL);
                    }
                    return;
                }
                read = stdout.read(&mut out), if out_open => match read {
                    Ok(length @ 1..) => pump.stdout(Bytes::copy_from_slice(&out[..length])).await,
                    _ => out_open = false,
                },
                read = stderr.read(&mut err), if err_open => match read {
                    Ok(length @ 1..) => pump.stderr(&err[..length]),
                    _ => err_open = false,
                },
                exit = child.wait(), if status.is_none() => status = Some(exit.ok().and_then(|exit| exit.code())),
                // A daemon that the command started may keep the pipes open for ever.
                () = tokio::time::sleep(Duration::from_millis(100)), if status.is_some() => break,
            }
        }
        pump.end(status.flatten()).await;
    });
    Ok((Pipe { reader, writer: Box::new(stdin) }, group))
}

pub fn shell(line: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", line]);
    command
}

/// Runs a program on this machine, out of Ctrl-C's reach. It is ended with its children if it
/// takes too long, or is given up.
pub async fn run_program(command: Command, input: &[u8], limit: Duration) -> Result<Output, TransportError> {
    finish(spawn(command, false, Terminal::Detached)?, Start::AtOnce, input, limit, None).await
}

/// A command that has ended.
#[derive(Serialize, Deserialize)]
pub struct Output {
    pub stdout: String,
    pub failure: Option<Exit>,
}

impl Output {
    pub fn status(&self) -> Option<i32> {
        self.failure.as_ref().map_or(Some(0), |exit| exit.status)
    }

    /// The end of what it printed, short enough to record.
    pub fn tail(&self) -> String {
        let said = format!("{}{}", self.stdout, self.failure.as_ref().map_or("", |exit| &exit.stderr));
        let said = said.trim();
        said.chars().skip(said.chars().count().saturating_sub(2000)).collect()
    }

    /// Whether sh or sudo says that it could not start a program, whatever the status is.
    pub fn shows_a_program_did_not_start(&self) -> bool {
        let is_missing = |line: &str| {
            [": not found", ": command not found"].iter().any(|end| line.ends_with(end))
                || line.ends_with(": Permission denied")
        };
        self.tail().lines().any(|line| is_missing(line) || SUDO_REFUSALS.iter().any(|it| line.contains(it)))
    }

    pub fn success(self) -> Result<String, TransportError> {
        self.failure.map_or(Ok(self.stdout), |exit| Err(TransportError::Command(exit.to_string())))
    }
}

/// When a command is given its input.
pub enum Start {
    AtOnce,
    /// After it has printed its first byte, which must come within this time.
    OnceRunning(Duration),
}

/// What it prints goes to `printed` as it comes, if that is given, and then only the end is kept.
pub async fn finish(
    pipe: Pipe,
    start: Start,
    input: &[u8],
    limit: Duration,
    mut printed: Option<Printed<'_>>,
) -> Result<Output, TransportError> {
    let Pipe { mut reader, mut writer } = pipe;
    if let Start::OnceRunning(limit) = start
        && let Err(error) = within(limit, "starting a command", reader.read_u8()).await?
    {
        return Err(TransportError::Command(error.to_string()));
    }
    let feed = async move {
        // A command that does not read its input is judged by its status.
        let _ = writer.write_all(input).await;
        let _ = writer.shutdown().await;
        drop(writer);
        std::future::pending().await
    };
    let mut stdout = Vec::new();
    let read = async {
        let Some(printed) = &mut printed else {
            return reader.take(LARGEST_OUTPUT).read_to_end(&mut stdout).await;
        };
        while let length @ 1.. = reader.read_buf(&mut stdout).await? {
            printed(&stdout[stdout.len() - length..]);
            stdout.drain(..stdout.len().saturating_sub(MOST_KEPT));
        }
        Ok(0)
    };
    let read = async {
        tokio::select! { read = read => read, never = feed => never }
    };
    let failure = match within(limit, "the command", read).await? {
        Ok(length) if length as u64 == LARGEST_OUTPUT => {
            return Err(TransportError::Command("the command printed more than 64 MB".into()));
        }
        Ok(_) => None,
        Err(error) => {
            Some(error.downcast::<Exit>().map_err(|other| TransportError::Command(other.to_string()))?)
        }
    };
    Ok(Output { stdout: String::from_utf8_lossy(&stdout).into(), failure })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_reaches_sh_unchanged_through_every_login_shell() {
        for text in ["it's \"$HOME\" `id` !! !$ \\ \\\\ \\' \\n {a,b} * ~ é %s", "two\nlines \\c \\\n!x"] {
            for shell in ["sh", "bash", "tcsh", "fish"] {
                let (home, line) =
                    (tempfile::tempdir().unwrap(), marked(&format!("printf %s {}", quote(text))));
                let mut command = std::process::Command::new(shell);
                let output = command.env("HOME", home.path()).args(["-c", &line]).output().expect(shell);
                assert_eq!(String::from_utf8_lossy(&output.stdout), format!("{MARK}\n{text}"), "{shell}");
            }
        }
    }
}
