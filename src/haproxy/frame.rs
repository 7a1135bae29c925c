//! Prompt framing: one command a line, and every reply ends in a prompt. It is the only way to
//! batch commands that works the same from HAProxy 2.6 to 3.4.

use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::ProtocolError;
use crate::model::Period;

pub type Reader = Box<dyn AsyncRead + Send + Unpin>;
pub type Writer = Box<dyn AsyncWrite + Send + Unpin>;

const LARGEST_REPLY: usize = 64 << 20;
/// A peer that trickles bytes is cut off after this many timeouts.
const PATIENCE: u32 = 12;

pub struct Framed {
    reader: Reader,
    writer: Writer,
    replies: Replies,
    timeout: Duration,
    nudges: usize,
}

impl Framed {
    pub fn new(reader: Reader, writer: Writer, timeout: Duration) -> Self {
        Self { reader, writer, replies: Replies::default(), timeout, nudges: 0 }
    }

    /// sshd holds the rest of a reply back until its first part is acknowledged (Nagle), and a
    /// silent receiver delays that by 40 ms. So a partial reply is answered with a space, which
    /// carries the acknowledgement and only indents the next command.
    pub fn nudge(&mut self) {
        self.nudges = 8;
    }

    /// Sends `count` lines and returns their replies. HAProxy stops reading while its replies
    /// lie unread, so both happen at once.
    pub async fn exchange(&mut self, lines: &str, count: usize) -> Result<Vec<String>, ProtocolError> {
        lines.lines().for_each(|line| tracing::trace!("> {line}"));
        let Self { reader, writer, replies, timeout, nudges } = self;
        let partial = tokio::sync::Notify::new();
        let write = async {
            // A failed write ends in a failed read, which knows the cause.
            let _ = writer.write_all(lines.as_bytes()).await;
            let _ = writer.flush().await;
            let nudge = async {
                for _ in 0..*nudges {
                    partial.notified().await;
                    let _ = writer.write_all(b" ").await;
                }
                std::future::pending::<()>().await;
            };
            let _ = tokio::time::timeout(*timeout * PATIENCE, nudge).await;
        };
        let read = async {
            let mut answered = Vec::with_capacity(count);
            let mut begun = false;
            while answered.len() < count {
                if let Some(reply) = replies.next() {
                    answered.push(reply);
                    continue;
                }
                if std::mem::replace(&mut begun, true) {
                    partial.notify_one();
                }
                replies.make_room()?;
                let more = tokio::time::timeout(*timeout, reader.read_buf(&mut replies.buffer));
                if more.await.map_err(|_| ProtocolError::Silent(Period(*timeout)))?? == 0 {
                    return Err(ProtocolError::Closed);
                }
            }
            replies.compact();
            replies.buffer.shrink_to_fit();
            Ok(answered)
        };
        tokio::select! {
            biased;
            () = write => Err(ProtocolError::Silent(Period(*timeout * PATIENCE))),
            answered = read => answered,
        }
    }

    /// Resolves when the other side closes the connection.
    pub async fn closed(&mut self) {
        while self.reader.read_u8().await.is_ok() {}
    }
}

/// Splits a byte stream at its prompts, looking at each byte once.
#[derive(Default)]
struct Replies {
    buffer: Vec<u8>,
    reply_start: usize,
    line_start: usize,
    searched: usize,
}

impl Replies {
    fn next(&mut self) -> Option<String> {
        loop {
            if let Some(length) = prompt_length(&self.buffer[self.line_start..]) {
                let reply = &self.buffer[self.reply_start..self.line_start];
                // The strict check is many times as fast.
                let reply = str::from_utf8(reply).map_or_else(|_| String::from_utf8_lossy(reply), Into::into);
                let reply = reply.trim_matches('\n').to_owned();
                self.line_start += length;
                (self.reply_start, self.searched) = (self.line_start, self.line_start);
                return Some(reply);
            }
            let Some(end) = memchr::memchr(b'\n', &self.buffer[self.searched..]) else {
                self.searched = self.buffer.len();
                return None;
            };
            self.line_start = self.searched + end + 1;
            self.searched = self.line_start;
        }
    }

    fn compact(&mut self) {
        let used = std::mem::take(&mut self.reply_start);
        self.buffer.drain(..used);
        self.line_start -= used;
        self.searched -= used;
    }

    fn make_room(&mut self) -> Result<(), ProtocolError> {
        self.compact();
        if self.buffer.len() > LARGEST_REPLY {
            return Err(ProtocolError::TooLarge);
        }
        self.buffer.reserve(4096);
        Ok(())
    }
}

/// A worker prompts with `> `; the master with `master> ` or `master[ReloadFailed]> `.
pub fn prompt_length(line: &[u8]) -> Option<usize> {
    let prompts: [&[u8]; 3] = [b"> ", b"master> ", b"master[ReloadFailed]> "];
    prompts.into_iter().find(|prompt| line.starts_with(prompt)).map(<[u8]>::len)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{VERSIONS, reply};

    fn split(bytes: &[u8], chunk: usize) -> Vec<String> {
        let mut replies = Replies::default();
        let mut out = Vec::new();
        for piece in bytes.chunks(chunk) {
            replies.make_room().unwrap();
            replies.buffer.extend(piece);
            out.extend(std::iter::from_fn(|| replies.next()));
        }
        out
    }

    #[test]
    fn captured_pipelines_split_into_their_replies() {
        for version in VERSIONS {
            let replies = split(reply(version, "prompt-pipeline.raw").as_bytes(), 1);
            assert_eq!(replies[..4], ["", "", "No such server.", "No such backend."], "{version}");
            assert_eq!((replies.len(), replies[4].lines().count()), (5, 5), "{version}");
        }
    }

    #[tokio::test]
    async fn an_endless_reply_is_refused_and_a_cut_one_is_not_a_reply() {
        let framed =
            |reader: Reader| Framed::new(reader, Box::new(tokio::io::sink()), Duration::from_secs(60));
        let endless = framed(Box::new(tokio::io::repeat(b'x'))).exchange("a\n", 1).await;
        assert!(matches!(endless, Err(ProtocolError::TooLarge)));
        let cut = framed(Box::new(&b"half a reply\n"[..])).exchange("a\n", 1).await;
        assert!(matches!(cut, Err(ProtocolError::Closed)));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn replies_do_not_depend_on_how_bytes_arrive(text in "(\n|> |>|master|a| ){0,60}", chunk in 1..9usize) {
            prop_assert_eq!(split(text.as_bytes(), chunk), split(text.as_bytes(), 1000));
        }
    }
}
