//! The command and the webhook of `[notify]`. Each has a queue of its own, so neither waits for the other.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use reqwest::Method;
use rustix::fs::Access;
use tokio::{process::Command, sync::mpsc};
use tokio_util::sync::CancellationToken;

use super::{
    Complaint,
    http::{Endpoint, TIMEOUT},
};
use crate::{
    model::Argv,
    transport::run_program,
    view::notify::{Happening, Message},
};

/// How long a repair waits for others to share its message.
const GATHERING: Duration = Duration::from_secs(1);

pub enum Receiver {
    Command { argv: Argv, folder: PathBuf },
    Webhook(Endpoint),
}

impl Receiver {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Command { .. } => "the notify command",
            Self::Webhook(_) => "the webhook",
        }
    }

    /// Neither's reply is repeated, since it may quote the URL.
    async fn send(&self, message: &Message) -> Result<(), String> {
        match self {
            Self::Command { argv, folder } => {
                let line = serde_json::to_string(message).map_err(|error| error.to_string())? + "\n";
                let mut command = Command::new(argv.program());
                command.args(argv.arguments()).current_dir(folder);
                let ran = run_program(command, line.as_bytes(), TIMEOUT).await;
                match ran.map_err(|error| error.to_string())?.status() {
                    Some(0) => Ok(()),
                    Some(status) => Err(format!("it exited {status}")),
                    None => Err("a signal ended it".into()),
                }
            }
            Self::Webhook(endpoint) => {
                let status =
                    endpoint.send(Method::POST, |_| {}, |request| request.json(message)).await?.status();
                if status.is_success() { Ok(()) } else { Err(format!("it answered {status}")) }
            }
        }
    }

    /// Until the queue is closed and empty. A message that fails is not sent again: it may have arrived.
    pub async fn deliver(
        self,
        mut queue: mpsc::Receiver<Message>,
        closing: CancellationToken,
        complaint: Complaint,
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
            for message in batch {
                self.send(&message.worded()).await.unwrap_or_else(|why| complaint.make(&why));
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
