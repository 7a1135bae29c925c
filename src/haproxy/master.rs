//! The master socket: the only view of old workers, and the earliest sign of a reload.

use std::time::Duration;

use super::{ProtocolError, Reader, Writer, frame::Framed, parse};
use crate::model::RowId;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Processes {
    pub master: u32,
    pub reloads: u32,
    /// The last reload failed.
    pub failed: bool,
    pub workers: Vec<u32>,
    pub old_workers: Vec<u32>,
}

pub struct Master(Framed);

impl Master {
    pub async fn open(reader: Reader, writer: Writer, timeout: Duration) -> Result<Self, ProtocolError> {
        let mut master = Self(Framed::new(reader, writer, timeout));
        master.ask("prompt").await?;
        Ok(master)
    }

    async fn ask(&mut self, command: &str) -> Result<String, ProtocolError> {
        Ok(self.0.exchange(&format!("{command}\n"), 1).await?.concat())
    }

    pub async fn processes(&mut self) -> Result<Processes, ProtocolError> {
        parse::processes(&self.ask("show proc").await?)
    }

    /// The statistics of every old worker that is still running. After a failed reload HAProxy
    /// 3.4 lists the `current` one among them.
    pub async fn old_workers(&mut self, current: Option<u32>) -> Result<Vec<parse::Stat>, ProtocolError> {
        let mut stats = Vec::new();
        for pid in self.processes().await?.old_workers.into_iter().filter(|pid| Some(*pid) != current) {
            // A worker that is exiting stops answering a moment before it leaves the list.
            for tries_left in (0..4).rev() {
                match parse::stat(&self.ask(&format!("@!{pid} show stat")).await?) {
                    Ok(stat) => stats.push(stat),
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

    /// Old workers refuse `shutdown sessions server`, so their sessions are ended one by one.
    pub async fn cut_old_sessions(&mut self, rows: &[RowId]) -> Result<(), ProtocolError> {
        for pid in self.processes().await?.old_workers {
            let listing = self.ask(&format!("@!{pid} show sess")).await?;
            for (session, _) in parse::sessions(&listing).filter(|(_, row)| rows.contains(row)) {
                self.ask(&format!("@!{pid} shutdown session {session:#x}")).await?;
            }
        }
        Ok(())
    }

    /// Resolves when the master re-executes itself, which it does first in every reload.
    pub async fn closed(&mut self) {
        self.0.closed().await;
    }
}
