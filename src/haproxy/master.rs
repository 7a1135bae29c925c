//! The master socket: the only view of old workers, and the earliest sign of a reload.

use jiff::Timestamp;

use std::time::Duration;

use super::{ProtocolError, Reader, Writer, frame::Framed, parse};
use crate::model::{Command, Snapshot};
use crate::model::{Processes, RowId, Stat};

pub struct Master {
    framed: Framed,
    /// Every use begins with the list, so it is asked for along with the prompt.
    first_list: Option<String>,
}

impl Master {
    pub async fn open(reader: Reader, writer: Writer, timeout: Duration) -> Result<Self, ProtocolError> {
        let mut framed = Framed::new(reader, writer, timeout);
        let first_list = framed.exchange("prompt\nshow proc\n", 2).await?.pop();
        Ok(Self { framed, first_list })
    }

    async fn ask(&mut self, command: &str) -> Result<String, ProtocolError> {
        Ok(self.framed.exchange(&format!("{command}\n"), 1).await?.concat())
    }

    pub async fn processes(&mut self) -> Result<Processes, ProtocolError> {
        match self.first_list.take() {
            Some(list) => parse::processes(&list),
            None => parse::processes(&self.ask("show proc").await?),
        }
    }

    /// The statistics of every old worker that is still running. After a failed reload HAProxy
    /// 3.4 lists the `current` one among them.
    pub async fn old_workers(
        &mut self,
        listed: Processes,
        current: Option<u32>,
    ) -> Result<Vec<Stat>, ProtocolError> {
        let mut stats = Vec::new();
        for pid in listed.old_workers.into_iter().filter(|pid| Some(*pid) != current) {
            // A worker that is exiting stops answering a moment before it leaves the list.
            for tries_left in (0..4).rev() {
                match parse::stat(&self.ask(&format!("@!{pid} show stat")).await?) {
                    Ok(stat) => stats.push(Stat { pid, ..stat }),
                    Err(_) if !self.processes().await?.old_workers.contains(&pid) => {}
                    Err(error) if tries_left == 0 => return Err(error),
                    Err(_) => {
                        tokio::time::sleep(Duration::from_millis(50)).await;
                        continue;
                    }
                }
                break;
            }
        }
        Ok(stats)
    }

    /// All of one old worker, after `commands`. It takes them only during `grace`. `None` if it has gone.
    pub async fn on_old_worker(
        &mut self,
        pid: u32,
        commands: &[Command],
        at: Timestamp,
    ) -> Result<Option<Snapshot>, ProtocolError> {
        let reads = ["show servers state", "show stat", "show info float"].map(String::from);
        let lines = String::from_iter(
            commands.iter().map(Command::to_string).chain(reads).map(|line| format!("@!{pid} {line}\n")),
        );
        let replies = self.framed.exchange(&lines, commands.len() + 3).await?;
        let [.., state, stat, info] = &replies[..] else { return Ok(None) };
        Ok(parse::info(info).and_then(|info| parse::snapshot(at, info, true, state, stat)).ok())
    }

    /// Old workers refuse `shutdown sessions server`, so their sessions are ended one by one. A master that
    /// lacks the `current` worker may be another HAProxy's.
    pub async fn cut_old_sessions(
        &mut self,
        current: Option<u32>,
        rows: &[RowId],
    ) -> Result<(), ProtocolError> {
        let listed = self.processes().await?;
        for pid in listed.old_workers.iter().filter(|_| current.is_some_and(|it| listed.has(it))) {
            let listing = self.ask(&format!("@!{pid} show sess")).await?;
            for (session, _) in parse::sessions(&listing).filter(|(_, row)| rows.contains(row)) {
                self.ask(&format!("@!{pid} shutdown session {session:#x}")).await?;
            }
        }
        Ok(())
    }

    /// Resolves when the master re-executes itself, which it does first in every reload.
    pub async fn closed(&mut self) {
        self.framed.closed().await;
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_worker_that_stops_answering_before_it_leaves_the_list_is_no_error() {
        let list = |old: &str| {
            format!(
                "#<PID> <type> <reloads> <uptime> <version>\n1 master 1 0d00h00m01s 2.6\n# workers\n3 worker 0 0d00h00m01s 2.6\n# old workers\n{old}"
            )
        };
        let (listed, silent) =
            (list("2 worker 1 0d00h00m09s 2.6\n"), "Can't connect to the target CLI!\n".to_owned());
        let replies = [String::new(), listed.clone(), silent.clone(), listed, silent, list("")];
        let (ours, theirs) = tokio::io::duplex(4096);
        tokio::spawn(async move {
            let mut stream = BufReader::new(theirs);
            for reply in replies {
                stream.read_line(&mut String::new()).await.unwrap();
                stream.write_all(format!("{reply}\nmaster> ").as_bytes()).await.unwrap();
            }
        });
        let (reader, writer) = tokio::io::split(ours);
        let mut master =
            Master::open(Box::new(reader), Box::new(writer), Duration::from_secs(1)).await.unwrap();
        let listed = master.processes().await.unwrap();
        assert!(master.old_workers(listed, Some(3)).await.unwrap().is_empty());
    }
}
