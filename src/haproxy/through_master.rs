//! A worker's commands by way of the master socket, which passes each on over a connection of its own.

use super::{ProtocolError, frame::Framed, parse};
use crate::model::release_of;

/// HAProxy 2.4.0 dies when its master is sent a long batch. Before 2.5 a master may also have several
/// workers (nbproc), each with states of its own.
const OLDEST: (u32, u32) = (2, 6);

#[derive(Default)]
pub struct ThroughMaster {
    /// The worker that answered first. Later commands name it, so that none that was planned for
    /// it can reach its successor.
    worker: Option<u32>,
    pub reloads: u32,
}

impl ThroughMaster {
    /// Returns whether the socket is at admin level.
    pub async fn greet(&mut self, framed: &mut Framed) -> Result<bool, ProtocolError> {
        let replies = framed.exchange("prompt\nshow proc\nshow cli level\n", 3).await?;
        self.reloads = parse::processes(&replies[1])?.reloads;
        let info = parse::info(&self.ask(framed, "show info\n").await?.concat())?;
        if release_of(&info.version) < OLDEST {
            return Err(ProtocolError::MasterTooOld(info.version));
        }
        self.worker = Some(info.worker.pid);
        Ok(replies[2].trim().ends_with("admin"))
    }

    pub async fn ask(&self, framed: &mut Framed, lines: &str) -> Result<Vec<String>, ProtocolError> {
        let to = self.worker.map_or("@1".into(), |pid| format!("@!{pid}"));
        let addressed: String = lines.lines().flat_map(|line| [&to, " ", line, "\n"]).collect();
        let replies = framed.exchange(&addressed, lines.lines().count()).await?;
        let is_gone = |reply: &String| {
            ["Can't find the target PID", "Can't connect to the target CLI"]
                .iter()
                .any(|it| reply.starts_with(it))
        };
        if replies.iter().any(is_gone) { Err(ProtocolError::Closed) } else { Ok(replies) }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::testing::reply;

    async fn greeting(info: &str) -> Result<bool, ProtocolError> {
        let said =
            ["", &reply("2.6.12", "master-show-proc.txt"), "admin", info].map(|it| format!("{it}\nmaster> "));
        let reader = Box::new(std::io::Cursor::new(said.concat()));
        let mut framed = Framed::new(reader, Box::new(tokio::io::sink()), Duration::from_secs(1));
        ThroughMaster::default().greet(&mut framed).await
    }

    #[tokio::test]
    async fn a_master_that_is_too_old_or_has_no_worker_is_sent_no_command() {
        let info = reply("2.6.12", "show-info.txt");
        assert!(greeting(&info).await.unwrap());
        let old = greeting(&info.replace("Version: 2.6.12", "Version: 2.4.0")).await;
        assert!(matches!(old, Err(ProtocolError::MasterTooOld(_))));
        assert!(matches!(greeting("Can't connect to the target CLI!").await, Err(ProtocolError::Closed)));
    }
}
