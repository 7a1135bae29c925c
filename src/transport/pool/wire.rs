//! What a command and the pool say to each other. Each stream or command has a connection of its own.
//!
//! Frames have a length and hold JSON. Once a socket is `Opened`, the command sends plain bytes, and
//! the pool sends frames of data, then an empty one, then how the stream ended.

use std::sync::Mutex;
use std::{io, path::PathBuf, time::Duration};

use bytes::{Bytes, BytesMut};
use futures::{SinkExt, StreamExt};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::io::AsyncWriteExt;
use tokio_util::{
    codec::{FramedRead, FramedWrite, LengthDelimitedCodec},
    io::StreamReader,
};

use super::Terms;
use super::relay::{self, Talk};
use crate::latest::lock;
use crate::transport::deploy::Printed;
use crate::{
    haproxy::{Reader, Writer},
    model::{Node, Period, Socket, Touch},
    transport::{Exit, NodeCommand, Output, Pipe, Route},
};

/// A pool outlives an upgrade. Raise this when a message, or a script that one stands for, changes.
pub const PROTOCOL: u32 = 3;
/// How often a pool that is at work says so.
pub const HEARTBEAT: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
pub enum Request {
    Describe,
    Stop,
    /// Nothing that acts is sent before this has been answered, so a pool that hangs holds no write.
    Borrow {
        protocol: u32,
        node: Box<Node>,
        ssh_config: Option<PathBuf>,
    },
    /// `known` is the route on which HAProxy has answered this command.
    Open {
        socket: Socket,
        known: Option<Route>,
        idle_limit: Option<Duration>,
    },
    Run {
        command: NodeCommand,
        limit: Duration,
        aloud: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Terms(Terms),
    Working(Option<Touch>),
    Printed(Vec<u8>),
    Lent,
    Declined(Declined),
    Opened(Route),
    Ran(Output),
    NotListening,
    TimedOut { what: String, after: Period },
    Failed(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, thiserror::Error)]
pub enum Declined {
    #[error("it was not started for the node")]
    NotPooled,
    #[error("it was started by another version of hafleet")]
    OtherVersion,
    #[error("the inventory has changed since it was started")]
    EntryChanged,
    #[error("it has no connection, and cannot log in")]
    NoLogin,
    #[error("it has ended, or does not answer")]
    Gone,
}

/// Why a stream ended, in as much detail as a reader looks at.
#[derive(Serialize, Deserialize)]
enum StreamEnd {
    Closed,
    Reset,
    Exited(Exit),
    Failed(String),
}

pub struct Wire {
    pub incoming: Incoming,
    pub outgoing: Outgoing,
}

pub struct Incoming(FramedRead<Reader, LengthDelimitedCodec>);
pub struct Outgoing(FramedWrite<Writer, LengthDelimitedCodec>);

impl Wire {
    pub fn new(pipe: Pipe) -> Self {
        let mut frames = LengthDelimitedCodec::builder();
        frames.max_frame_length(1 << 30);
        Self {
            incoming: Incoming(frames.new_read(pipe.reader)),
            outgoing: Outgoing(frames.new_write(pipe.writer)),
        }
    }

    /// Waits for as long as the pool shows that it is at work.
    pub async fn ask(
        &mut self,
        request: &Request,
        timeout: Duration,
        touch: impl Fn(Option<Touch>),
        mut printed: Option<Printed<'_>>,
    ) -> io::Result<Reply> {
        let silence = timeout.max(HEARTBEAT * 4);
        tokio::time::timeout(silence, self.outgoing.send(request)).await??;
        loop {
            match tokio::time::timeout(silence, self.incoming.receive()).await?? {
                Reply::Working(awaited) => touch(awaited),
                Reply::Printed(bytes) => printed.iter_mut().for_each(|printed| printed(&bytes)),
                reply => return Ok(reply),
            }
        }
    }

    /// The command's end of an opened stream.
    pub fn into_stream(self) -> Pipe {
        let data =
            futures::stream::try_unfold(self.incoming, async |mut incoming| match incoming.frame().await? {
                data if !data.is_empty() => Ok(Some((data, incoming))),
                _ => match incoming.receive().await? {
                    StreamEnd::Closed => Ok(None),
                    StreamEnd::Reset => Err(io::ErrorKind::ConnectionReset.into()),
                    StreamEnd::Exited(exit) => Err(io::Error::other(exit)),
                    StreamEnd::Failed(cause) => Err(io::Error::other(cause)),
                },
            });
        Pipe {
            reader: Box::new(StreamReader::new(data.fuse().boxed())),
            writer: self.outgoing.0.into_inner(),
        }
    }

    /// The pool's end: joins the command to `far` until either side ends. Returns whether it was the command.
    pub async fn carry(self, far: &mut Pipe, talk: &mut Talk) -> io::Result<bool> {
        let (mut from_command, mut outgoing, talk) =
            (self.incoming.0.into_inner(), self.outgoing, Mutex::new(talk));
        let up = async {
            while let Ok(Some(data)) = relay::read(&mut from_command).await {
                let data = lock(&talk).send(&data);
                // A failed write ends in a failed read, which knows the cause.
                let _ = far.writer.write_all(&data).await;
            }
        };
        let down = async {
            let end = loop {
                match relay::read(&mut far.reader).await {
                    Ok(None) => break StreamEnd::Closed,
                    Ok(Some(data)) => {
                        lock(&talk).hear(&data);
                        outgoing.0.send(data).await?
                    }
                    Err(error) if error.kind() == io::ErrorKind::ConnectionReset => break StreamEnd::Reset,
                    Err(error) => {
                        let exit = error.downcast();
                        break exit
                            .map_or_else(|other| StreamEnd::Failed(other.to_string()), StreamEnd::Exited);
                    }
                }
            };
            outgoing.0.send(Bytes::new()).await?;
            outgoing.send(&end).await
        };
        tokio::select! { biased; () = up => Ok(true), ended = down => ended.map(|()| false) }
    }
}

impl Incoming {
    async fn frame(&mut self) -> io::Result<BytesMut> {
        let gone = || io::Error::other("the connection to the pool was lost");
        self.0.next().await.ok_or_else(gone)?
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        Ok(serde_json::from_slice(&self.frame().await?)?)
    }

    /// Resolves when the other side, which has nothing more to say, has gone.
    pub async fn closed(&mut self) {
        self.0.next().await;
    }
}

impl Outgoing {
    pub async fn send_printed(&mut self, unsent: &Mutex<Vec<u8>>) -> io::Result<()> {
        let bytes = std::mem::take(&mut *lock(unsent));
        if bytes.is_empty() { Ok(()) } else { self.send(&Reply::Printed(bytes)).await }
    }

    pub async fn send(&mut self, message: &(impl Serialize + Sync)) -> io::Result<()> {
        self.0.send(Bytes::from(serde_json::to_vec(message)?)).await
    }
}
