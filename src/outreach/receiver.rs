//! The command and the webhook of `[notify]`. Each has a queue of its own, so neither waits for the other.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use reqwest::{
    Method, RequestBuilder, StatusCode,
    header::{CONTENT_TYPE, RETRY_AFTER},
};
use rustix::fs::Access;
use tokio::{process::Command, sync::mpsc, time::Instant};
use tokio_util::sync::CancellationToken;

use super::Complaint;
use crate::{
    http::{Endpoint, TIMEOUT},
    latest::Latest,
    model::{Argv, text},
    transport::run_program,
    view::notify::{Happening, Message},
};

/// How long a repair waits for others to share its message.
const GATHERING: Duration = Duration::from_secs(1);

pub const LONGEST_WAIT: Duration = Duration::from_secs(60);
const MOST_TRIES: usize = 6;

enum Sent {
    Taken,
    /// It was turned away, and can be sent again after this long.
    TooSoon(Duration),
}

pub enum Receiver {
    Command { argv: Argv, folder: PathBuf },
    Webhook(Box<Endpoint>),
}

impl Receiver {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Command { .. } => "the notify command",
            Self::Webhook(_) => "the webhook",
        }
    }

    /// Neither's reply is repeated, since it may quote the URL.
    async fn send(&self, message: &Message) -> Result<Sent, String> {
        let line = text::without_passwords(
            serde_json::to_string(message).map_err(|error| error.to_string())? + "\n",
        );
        match self {
            Self::Command { argv, folder } => {
                let mut command = Command::new(argv.program());
                command.args(argv.arguments()).current_dir(folder);
                let ran = run_program(command, line.as_bytes(), TIMEOUT).await;
                match ran.map_err(|error| error.to_string())?.status() {
                    Some(0) => Ok(Sent::Taken),
                    Some(status) => Err(format!("it exited {status}")),
                    None => Err("a signal ended it".into()),
                }
            }
            Self::Webhook(endpoint) => {
                let fill =
                    |request: RequestBuilder| request.header(CONTENT_TYPE, "application/json").body(line);
                let reply = endpoint.send(Method::POST, |_| {}, fill).await?;
                let asked =
                    reply.headers().get(RETRY_AFTER).and_then(|it| it.to_str().ok()?.trim().parse().ok());
                match reply.status() {
                    status if status.is_success() => Ok(Sent::Taken),
                    StatusCode::TOO_MANY_REQUESTS => {
                        Ok(Sent::TooSoon(Duration::from_secs(asked.unwrap_or(1)).min(LONGEST_WAIT)))
                    }
                    status => Err(format!("it answered {status}")),
                }
            }
        }
    }

    /// Until the queue is closed and empty. A message that fails is not sent again: it may have arrived.
    pub async fn deliver(
        self,
        mut queue: mpsc::Receiver<Message>,
        closing: CancellationToken,
        complaint: Complaint,
        next_try: Arc<Latest<Option<Instant>>>,
    ) {
        while let Some(first) = queue.recv().await {
            if first.event == Happening::Repair {
                closing.run_until_cancelled(tokio::time::sleep(GATHERING)).await;
            }
            let mut batch = vec![first];
            while let Ok(next) = queue.try_recv() {
                if !batch.last_mut().is_some_and(|last| last.absorb(&next)) {
                    batch.push(next);
                }
            }
            let mut left = batch.into_iter().map(Message::worded).peekable();
            while let Some(message) = left.next() {
                for tries in 1..=MOST_TRIES {
                    match self.send(&message).await {
                        Ok(Sent::Taken) => {}
                        Ok(Sent::TooSoon(_)) if tries == MOST_TRIES => {
                            complaint.make("it goes on answering 429")
                        }
                        Ok(Sent::TooSoon(wait)) => {
                            next_try.set(Some(Instant::now() + wait));
                            tokio::time::sleep(wait).await;
                            // A command that has ended waits only for its last message.
                            if !closing.is_cancelled() || (left.peek().is_none() && queue.is_empty()) {
                                continue;
                            }
                        }
                        Err(why) => complaint.make(&why),
                    }
                    break;
                }
            }
        }
    }

    /// What can be learnt without telling anybody anything.
    pub async fn probe(&self, search_path: &[PathBuf]) -> Result<&'static str, String> {
        match self {
            Self::Command { argv, .. } => {
                let runs = |file: &Path| file.is_file() && rustix::fs::access(file, Access::EXEC_OK).is_ok();
                let program = Path::new(argv.program());
                (program.is_absolute() && runs(program)
                    || search_path.iter().any(|it| runs(&it.join(program))))
                .then_some("can be run; it was not")
                .ok_or_else(|| format!("{} is missing or not executable", program.display()))
            }
            Self::Webhook(endpoint) => {
                let front_door = |url: &mut reqwest::Url| {
                    url.set_path("/");
                    url.set_query(None);
                };
                endpoint.send(Method::HEAD, front_door, |request| request).await?;
                Ok("has a server that answers; nothing was posted, so its secret is untested")
            }
        }
    }
}
