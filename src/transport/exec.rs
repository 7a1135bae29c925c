//! A node that is reached through the operator's own command, such as `kubectl exec -i POD --`.
//!
//! Some such commands pass their arguments on as they are, and others join them for a shell to
//! split again. So the only argument is `sh`, which means the same to both, and the script goes
//! down its input.

use std::{sync::Arc, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::Command,
    sync::Semaphore,
};

use super::{
    Exit, Output, Pipe, TransportError,
    process::{self, NotStarted, Terminal},
    quote, within,
};
use crate::model::Argv;

/// Such commands are heavy while they start, and an API server limits each client.
pub const STARTING_AT_ONCE: usize = 16;
const END_MARK: &str = "\n--hafleet-ends-- ";

pub struct Client {
    pub argv: Argv,
    pub starts: Arc<Semaphore>,
    pub start_limit: Duration,
}

impl Client {
    /// Returns once the script runs. Until then sh may read ahead, and would swallow the script's input.
    pub async fn start(&self, script: &str) -> Result<Pipe, TransportError> {
        let program = self.argv.program();
        let failed = |cause: String| TransportError::Exec { program: program.into(), cause };
        let _turn = self.starts.acquire().await;
        let mut command = Command::new(program);
        command.args(self.argv.arguments()).arg("sh");
        let mut pipe =
            process::spawn(command, true, Terminal::Detached).map_err(|error| failed(error.to_string()))?;
        // In braces, a line that is cut short is a syntax error, and none of it runs.
        let line = format!("{{ exec {}; }}\n", process::marked(&format!("echo; {script}")));
        let started = async {
            let _ = pipe.writer.write_all(line.as_bytes()).await;
            pipe.reader.read_u8().await
        };
        match within(self.start_limit, format!("starting `{program}`"), started).await? {
            Ok(_) => Ok(pipe),
            Err(error) => Err(failed(match error.downcast::<NotStarted>() {
                Ok(ended) if !ended.said.is_empty() => ended.said,
                _ => "it ended before sh ran on the node; does it pass its input on (-i)?".into(),
            })),
        }
    }
}

/// A stream that is cut can still exit 0. So the node prints the script's status last, and only that counts.
pub fn with_end_mark(script: &str) -> String {
    format!("sh -c {}; s=$?; printf '{}%s\\n' $s; exit $s", quote(script), END_MARK.replace('\n', r"\n"))
}

pub fn before_end_mark(printed: &[u8]) -> &[u8] {
    &printed[..memchr::memmem::find(printed, END_MARK.as_bytes()).unwrap_or(printed.len())]
}

/// What a script [`with_end_mark`] did. It has no status if its mark did not arrive whole.
pub fn by_end_mark(Output { stdout, failure }: Output) -> Output {
    let marked = stdout
        .rsplit_once(END_MARK)
        .and_then(|(printed, rest)| Some((printed, rest.split_once('\n')?.0.parse::<i32>().ok()?)));
    let status = marked.map(|(_, status)| status);
    let stderr = failure.map(|exit| exit.stderr).unwrap_or_default();
    Output {
        failure: (status != Some(0)).then_some(Exit { status, stderr }),
        stdout: marked.map_or(stdout.as_str(), |(printed, _)| printed).into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::process::Start;

    async fn run_through(wrapper: &str, script: &str) -> Result<Output, TransportError> {
        let argv = serde_json::from_value(serde_json::json!(["sh", "-c", wrapper, "wrapper"])).unwrap();
        let limit = Duration::from_secs(60);
        let client = Client { argv, starts: Arc::new(Semaphore::new(1)), start_limit: limit };
        let pipe = client.start(&with_end_mark(script)).await?;
        process::finish(pipe, Start::AtOnce, b"input", limit, None).await.map(by_end_mark)
    }

    #[tokio::test]
    async fn arguments_may_be_passed_on_or_joined_and_the_status_is_the_nodes() {
        for wrapper in ["exec \"$@\"", "exec sh -c \"$*\"", "echo Welcome; \"$@\"; exit 0", "\"$@\"; exit 9"]
        {
            for status in [0, 3] {
                let output =
                    run_through(wrapper, &format!("printf \"it's \"; cat; exit {status}")).await.unwrap();
                assert_eq!(
                    (output.status(), output.stdout.as_str()),
                    (Some(status), "it's input"),
                    "{wrapper}"
                );
            }
        }
    }

    #[tokio::test]
    async fn a_stream_that_is_cut_at_any_byte_and_exits_0_has_no_status() {
        let whole = format!("--hafleet-begins--\n\nsaid{END_MARK}10\n").len();
        for bytes in 0..=whole {
            let ran =
                run_through(&format!("\"$@\" | stdbuf -o0 head -c {bytes}"), "printf said; exit 10").await;
            assert_eq!(
                ran.ok().and_then(|output| output.status()),
                (bytes == whole).then_some(10),
                "{bytes}"
            );
        }
    }
}
