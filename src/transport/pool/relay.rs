//! A relay to one of HAProxy's sockets that outlives its borrowers. The pool counts the lines that go up and the prompts
//! that come down, and lends it again only when they are as many. So no borrower ever gets another's reply.

use std::{io, time::Duration};

use bytes::{Bytes, BytesMut};
use futures::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    haproxy::prompt_length,
    transport::{Login, Pipe},
};

/// Every borrower begins so. It switches the prompt on, and off again.
const GREETING: &[u8] = b"prompt\n";
/// A worker and a master both know it, and it changes nothing.
const HARMLESS: &[u8] = b"show cli level\n";
/// Longer than a prompt and any line that matters.
const LINE_START: usize = 64;

/// What has been said on a connection.
#[derive(Default)]
pub struct Talk {
    /// The first bytes that were sent, until they are known to be the greeting or not.
    opening: Vec<u8>,
    asked: usize,
    answered: usize,
    is_in_mid_line: bool,
    line: Vec<u8>,
    is_a_master: bool,
    pub worker: Option<u32>,
    is_stopping: bool,
}

impl Talk {
    pub fn has_answered(&self) -> bool {
        self.answered > 0
    }

    /// Returns what to pass on, which on a relay that has been used has no greeting.
    pub fn send(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.asked += bytes.iter().filter(|byte| **byte == b'\n').count();
        // Spaces only carry acknowledgements.
        self.is_in_mid_line =
            bytes.iter().rfind(|byte| **byte != b' ').map_or(self.is_in_mid_line, |last| *last != b'\n');
        let (opening, rest) = bytes.split_at(bytes.len().min(GREETING.len() - self.opening.len()));
        self.opening.extend(opening);
        match self.has_answered() && !opening.is_empty() {
            true if self.opening == GREETING => [HARMLESS, rest].concat(),
            true if self.opening.len() < GREETING.len() => Vec::new(),
            true => [&self.opening, rest].concat(),
            false => bytes.into(),
        }
    }

    pub fn hear(&mut self, bytes: &[u8]) {
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.line.extend(part.iter().take(LINE_START - self.line.len()));
            if let Some(length) = prompt_length(&self.line) {
                (self.answered, self.is_a_master) = (self.answered + 1, self.line.starts_with(b"master"));
                self.line.drain(..length);
            }
            if part.ends_with(b"\n") {
                let pid = self
                    .line
                    .strip_prefix(b"Pid: ")
                    .and_then(|pid| str::from_utf8(pid).ok()?.trim().parse().ok());
                self.worker = pid.or(self.worker);
                self.is_stopping |= self.line == b"Stopping: 1\n";
                self.line.clear();
            }
        }
    }
}

pub struct Relay {
    pub pipe: Pipe,
    pub talk: Talk,
    /// The connection that carries it.
    pub login: Login,
}

impl Relay {
    pub fn new(pipe: Pipe, login: Login) -> Self {
        Self { pipe, talk: Talk::default(), login }
    }

    /// Whether it has neither ended, nor said anything that nobody asked for.
    pub fn is_quiet(&mut self) -> bool {
        self.pipe.reader.read_u8().now_or_never().is_none()
    }

    /// Waits for the replies that are due. It is `None` unless the next borrower can have it.
    pub async fn at_rest(mut self, limit: Duration) -> Option<Self> {
        if self.talk.opening != GREETING || self.talk.is_in_mid_line {
            return None;
        }
        let due = async {
            while self.talk.answered < self.talk.asked {
                self.talk.hear(&read(&mut self.pipe.reader).await.ok()??);
            }
            Some(())
        };
        tokio::time::timeout(limit, due).await.ok()??;
        self.talk.opening.clear();
        (self.talk.answered == self.talk.asked && !self.talk.is_stopping).then_some(self)
    }

    /// Asks whether the worker is still the current one, since a connection keeps an old one alive. That also keeps HAProxy from hanging up.
    pub async fn check(mut self, limit: Duration) -> Option<Self> {
        let lines =
            self.talk.send(&[GREETING, if self.talk.is_a_master { b"" } else { b"show info\n" }].concat());
        tokio::time::timeout(limit, self.pipe.writer.write_all(&lines)).await.ok()?.ok()?;
        self.at_rest(limit).await
    }
}

/// `None` at the end of the stream.
pub async fn read(from: &mut crate::haproxy::Reader) -> io::Result<Option<Bytes>> {
    let mut data = BytesMut::with_capacity(16 << 10);
    Ok((from.read_buf(&mut data).await? > 0).then(|| data.freeze()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a second borrower's greeting becomes, if the relay is lent again after this exchange.
    async fn after(sent: &[&str], heard: &[&str]) -> Option<String> {
        let (ours, _theirs) = tokio::io::duplex(64);
        let mut relay = Relay::new(Pipe::of(ours), Login::default());
        sent.iter().for_each(|part| assert_eq!(relay.talk.send(part.as_bytes()), part.as_bytes()));
        heard.iter().for_each(|part| relay.talk.hear(part.as_bytes()));
        let mut talk = relay.at_rest(Duration::from_secs(1)).await?.talk;
        String::from_utf8([talk.send(b"pro"), talk.send(b"mpt\nshow stat\n")].concat()).ok()
    }

    #[tokio::test(start_paused = true)]
    async fn it_is_lent_again_only_when_every_line_has_had_its_answer_from_a_current_worker() {
        let lent = Some("show cli level\nshow stat\n".into());
        assert_eq!(
            after(&["prom", "pt\nshow info\n", " "], &["\n>", " Pid: 7\nStopping: 0\n\n> "]).await,
            lent
        );
        assert_eq!(after(&["prompt\nshow proc\n"], &["\nmaster> a > b\n\nmast", "er> "]).await, lent);
        assert_eq!(after(&["prompt\nshow info\n"], &["\n> Pid: 7\n"]).await, None);
        assert_eq!(after(&["prompt\nset server a/b st"], &["\n> "]).await, None);
        assert_eq!(after(&["prompt\nshow info\n"], &["\n> Stopping: 1\n\n> "]).await, None);
        assert_eq!(after(&["show info\n"], &["\n> "]).await, None);
    }
}
