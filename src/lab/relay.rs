//! A network link on loopback that can be slow, and can be cut.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::{mpsc, watch},
    time::Instant,
};

pub struct Relay {
    pub port: u16,
    cut: watch::Sender<()>,
    connections: Arc<AtomicUsize>,
}

impl Relay {
    pub fn start(runtime: &tokio::runtime::Handle, to: u16, round_trip: Duration) -> io::Result<Self> {
        let listener = super::ports::listen(runtime)?;
        let relay = Self {
            port: listener.local_addr()?.port(),
            cut: watch::Sender::default(),
            connections: Arc::default(),
        };
        let (cut, connections) = (relay.cut.clone(), relay.connections.clone());
        runtime.spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                connections.fetch_add(1, Relaxed);
                let mut cut = cut.subscribe();
                tokio::spawn(async move {
                    tokio::time::sleep(round_trip).await; // TCP's own handshake
                    let far = TcpStream::connect(("127.0.0.1", to)).await?;
                    near.set_nodelay(true).and(far.set_nodelay(true))?;
                    let ((near_in, near_out), (far_in, far_out)) = (near.into_split(), far.into_split());
                    let both = futures::future::join(
                        carry(near_in, far_out, round_trip / 2),
                        carry(far_in, near_out, round_trip / 2),
                    );
                    tokio::select! { _ = both => {}, _ = cut.changed() => {} }
                    io::Result::Ok(())
                });
            }
        });
        Ok(relay)
    }

    /// Drops the connections that are open now.
    pub fn cut(&self) {
        self.cut.send_replace(());
    }

    /// How many have been made.
    pub fn connections(&self) -> usize {
        self.connections.load(Relaxed)
    }
}

async fn carry(mut from: OwnedReadHalf, mut to: OwnedWriteHalf, delay: Duration) {
    let (line, mut arriving) = mpsc::unbounded_channel();
    let read = async move {
        let mut buffer = vec![0; 65_536];
        while let Ok(length @ 1..) = from.read(&mut buffer).await {
            let _ = line.send((Instant::now() + delay, buffer[..length].to_vec()));
        }
    };
    let write = async move {
        while let Some((due, bytes)) = arriving.recv().await {
            if due > Instant::now() {
                tokio::time::sleep_until(due).await;
            }
            if to.write_all(&bytes).await.is_err() {
                break;
            }
        }
    };
    tokio::join!(read, write);
}
