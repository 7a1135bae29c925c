//! Channels on a pooled connection: forwarded sockets and commands.

use std::time::Duration;

use futures::{FutureExt, TryFutureExt};
use russh::{Channel, ChannelMsg, client::Msg};

use super::{Remote, Session};
use crate::{
    model::Socket,
    transport::{Pipe, TransportError, process::Pump, within},
};

const MOST_CONNECTIONS: usize = 4;
const CLOSES_WITHIN: Duration = Duration::from_secs(2);

/// A channel that was opened for somebody who has stopped waiting. russh would leave it open for as
/// long as the connection, where it takes one of sshd's sessions or of a master's ten connections.
struct Unclaimed(Option<Channel<Msg>>);

impl Drop for Unclaimed {
    fn drop(&mut self) {
        if let Some((channel, runtime)) = self.0.take().zip(tokio::runtime::Handle::try_current().ok()) {
            runtime.spawn(async move { channel.close().await });
        }
    }
}

impl Remote {
    /// `None` if the server refuses the channel. A connection that has died unnoticed is
    /// replaced once.
    async fn open<F>(
        &self,
        index: usize,
        open: impl Fn(Session) -> F,
    ) -> Result<Option<Channel<Msg>>, TransportError>
    where
        F: Future<Output = Result<Channel<Msg>, russh::Error>> + Send + 'static,
    {
        let mut replaced = false;
        loop {
            let session = self.session(index).await?;
            let opening = tokio::spawn(open(session.clone()).map_ok(|channel| Unclaimed(Some(channel))));
            let opened = within(self.pool.settings.timeout, "opening an ssh channel", opening).await?;
            match opened.unwrap_or(Err(russh::Error::Disconnect)) {
                Ok(mut channel) => return Ok(channel.0.take()),
                Err(russh::Error::ChannelOpenFailure(_)) => return Ok(None),
                Err(error) => {
                    self.discard(&session).await;
                    if std::mem::replace(&mut replaced, true) {
                        return Err(TransportError::connect(self.name(), error));
                    }
                }
            }
        }
    }

    /// Sends a few empty packets while a socket is being opened again after a reload. They carry
    /// the acknowledgements that sshd waits for before it sends another channel's reply (Nagle).
    pub fn hurry(&self) {
        let Some(session) = self.hop.state.try_lock().ok().and_then(|state| state.sessions.first().cloned())
        else {
            return;
        };
        if session.primed.initialized() {
            return;
        }
        tokio::spawn(async move {
            for pause in [1, 1, 2, 2, 3, 3, 4, 4] {
                tokio::time::sleep(Duration::from_millis(pause)).await;
                let _ = session.send_keepalive(false).await;
            }
        });
    }

    /// Runs `true` once on the host and on each bastion, where that is allowed. sshd holds small replies
    /// back (Nagle) until a connection has run a command, which can double every round trip.
    pub async fn prime(&self) {
        let first = self.hop.state.lock().await.sessions.first().cloned();
        let way = std::iter::successors(first, |session| Some(session.through.as_ref()?.1.clone()));
        let prime = async |session: Session| {
            let run = async {
                let mut opened = Unclaimed(session.channel_open_session().await.ok());
                let channel = opened.0.as_mut()?;
                channel.exec(true, "true").await.ok()?;
                while let ChannelMsg::WindowAdjusted { .. } = channel.wait().await? {}
                Some(())
            };
            let limit = self.pool.settings.timeout;
            session.primed.get_or_init(|| tokio::time::timeout(limit, run).map(drop)).await;
        };
        futures::future::join_all(way.map(prime)).await;
    }

    pub async fn forward(&self, socket: &Socket) -> Result<Option<Pipe>, TransportError> {
        let channel = self.open(0, |session| forward(session, socket.clone()));
        Ok(channel.await?.map(|channel| pipe_of(channel, false)))
    }

    async fn open_session(&self) -> Result<Channel<Msg>, TransportError> {
        for index in 0..MOST_CONNECTIONS {
            // sshd frees a closed channel's place a moment later; another login may cost a touch.
            for pause in [0, 20, 100] {
                tokio::time::sleep(Duration::from_millis(pause)).await;
                if let Some(channel) =
                    self.open(index, |session| async move { session.channel_open_session().await }).await?
                {
                    return Ok(channel);
                }
            }
        }
        Err(TransportError::Command("sshd refuses to run commands; see its MaxSessions".into()))
    }

    pub async fn exec(&self, line: &str) -> Result<Pipe, TransportError> {
        let channel = self.open_session().await?;
        channel.exec(true, line).await.map_err(|error| TransportError::Command(error.to_string()))?;
        Ok(pipe_of(channel, true))
    }
}

fn pipe_of(mut channel: Channel<Msg>, is_a_command: bool) -> Pipe {
    let writer = Box::new(Box::pin(channel.make_writer()));
    let (mut pump, reader) = Pump::new(is_a_command);
    tokio::spawn(async move {
        let (mut status, mut ended, mut closed) = ((!is_a_command).then_some(0), false, false);
        while !(closed || (ended && status.is_some())) {
            let message =
                tokio::select! { message = channel.wait() => message, () = pump.abandoned() => break };
            match message {
                Some(ChannelMsg::Data { data }) => pump.stdout(data).await,
                Some(ChannelMsg::ExtendedData { data, .. }) => pump.stderr(&data),
                Some(ChannelMsg::ExitStatus { exit_status }) => status = i32::try_from(exit_status).ok(),
                Some(ChannelMsg::Eof) => ended = true,
                Some(ChannelMsg::Close) | None => closed = true,
                Some(ChannelMsg::Failure) => break,
                Some(_) => {}
            }
        }
        futures::future::join(let_go(channel), pump.end(status)).await;
    });
    Pipe { reader, writer }
}

/// A dropped channel stays open, and counts against MaxSessions. But russh 0.67 keeps an entry for as long as the
/// connection for each that we close first, so the server is given the time to.
async fn let_go(mut channel: Channel<Msg>) {
    let _ = channel.eof().await;
    let closed = async { while !matches!(channel.wait().await, Some(ChannelMsg::Close) | None) {} };
    if tokio::time::timeout(CLOSES_WITHIN, closed).await.is_err() {
        let _ = channel.close().await;
    }
}

async fn forward(session: Session, socket: Socket) -> Result<Channel<Msg>, russh::Error> {
    match socket {
        Socket::Unix(path) => session.channel_open_direct_streamlocal(path).await,
        Socket::Tcp { host, port } => {
            session.channel_open_direct_tcpip(host.as_ref(), port.into(), "127.0.0.1", 0).await
        }
    }
}
