//! A connection to one worker. It stays on that worker through a reload, so every exchange ends
//! by asking whether the worker is still the current one.

use std::{fmt::Write, time::Duration};

use jiff::Timestamp;

use super::{Command, ProtocolError, Reader, Writer, frame::Framed, parse};
use crate::model::Snapshot;

/// An open connection keeps a replaced worker alive, so one that we stop using (a frozen
/// process, a prompt left waiting) has to time out. Polls come more often than this.
const HANDSHAKE: &str = "prompt\nset timeout cli 30\nshow cli level\n";
const READ: &str = "show servers state\nshow stat\nshow info float\n";

pub struct Client {
    framed: Framed,
    /// Known once the handshake, which rides along with the first exchange, is answered.
    admin_level: Option<bool>,
}

pub enum Reading {
    Current {
        snapshot: Snapshot,
        /// What HAProxy said against the commands. Silence proves nothing; the snapshot does.
        complaints: Vec<String>,
    },
    /// The worker has been told to stop, so nothing that it says or does counts.
    Stopping,
}

impl Client {
    pub fn new(reader: Reader, writer: Writer, timeout: Duration) -> Self {
        Self { framed: Framed::new(reader, writer, timeout).nudging(), admin_level: None }
    }

    async fn ask(&mut self, lines: &str) -> Result<Vec<String>, ProtocolError> {
        let count = lines.lines().count();
        if self.admin_level.is_some() {
            return self.framed.exchange(lines, count).await;
        }
        let mut replies = self.framed.exchange(&format!("{HANDSHAKE}{lines}"), 3 + count).await?;
        self.admin_level = Some(replies[2].trim().ends_with("admin"));
        Ok(replies.split_off(3))
    }

    pub async fn info(&mut self) -> Result<parse::Info, ProtocolError> {
        parse::info(&self.ask("show info float\n").await?[0])
    }

    /// Whether a stopping worker still accepts clients, which it does only during `grace`.
    pub async fn still_listening(&mut self) -> Result<bool, ProtocolError> {
        let stat = parse::stat(&self.ask("show stat -1 1 -1\n").await?[0])?;
        Ok(stat.frontends.values().any(|frontend| frontend.open))
    }

    /// Sends the commands, if any, and reads the whole worker back, in one round trip.
    pub async fn apply(&mut self, commands: &[Command], at: Timestamp) -> Result<Reading, ProtocolError> {
        let mut lines = String::new();
        for command in commands {
            let _ = writeln!(lines, "{command}");
        }
        let replies = self.ask(&(lines + READ)).await?;
        let (said, read) = replies.split_at(commands.len());
        let info = parse::info(&read[2])?;
        if info.stopping {
            return Ok(Reading::Stopping);
        }
        let snapshot = parse::snapshot(at, info, self.admin_level == Some(true), &read[0], &read[1])?;
        let complaints = (commands.iter().zip(said).filter(|(_, reply)| !reply.is_empty()))
            .map(|(command, reply)| format!("`{command}`: {}", parse::message(reply)))
            .collect();
        Ok(Reading::Current { snapshot, complaints })
    }
}
