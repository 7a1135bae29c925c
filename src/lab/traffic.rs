//! Clients: a steady stream of requests, one connection each.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::Semaphore,
    time::MissedTickBehavior,
};
use tokio_util::task::AbortOnDropHandle;

const MOST_IN_FLIGHT: usize = 64;

pub struct Traffic {
    /// Served, and failed.
    counts: Arc<[AtomicU64; 2]>,
    _clients: AbortOnDropHandle<()>,
}

impl Traffic {
    pub(super) fn start(runtime: &tokio::runtime::Handle, ports: Vec<u16>, requests_a_second: u32) -> Self {
        let counts = Arc::<[AtomicU64; 2]>::default();
        let (shared, room) = (counts.clone(), Arc::new(Semaphore::new(MOST_IN_FLIGHT)));
        let clients = runtime.spawn(async move {
            let mut ticks = tokio::time::interval(Duration::from_secs(1) / requests_a_second);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
            for port in ports.into_iter().cycle() {
                ticks.tick().await;
                let (counts, place) = (shared.clone(), room.clone().acquire_owned().await);
                tokio::spawn(async move {
                    let served = matches!(
                        tokio::time::timeout(Duration::from_secs(20), request(port)).await,
                        Ok(Ok(true))
                    );
                    counts[usize::from(!served)].fetch_add(1, Relaxed);
                    drop(place);
                });
            }
        });
        Self { counts, _clients: AbortOnDropHandle::new(clients) }
    }

    pub fn served(&self) -> u64 {
        self.counts[0].load(Relaxed)
    }

    pub fn failed(&self) -> u64 {
        self.counts[1].load(Relaxed)
    }

    /// Returns the requests served and failed.
    pub fn stop(self) -> (u64, u64) {
        (self.served(), self.failed())
    }
}

async fn request(port: u16) -> io::Result<bool> {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).await?;
    stream.write_all(b"GET / HTTP/1.1\r\nhost: lab\r\nconnection: close\r\n\r\n").await?;
    let mut response = Vec::new();
    stream.read_to_end(&mut response).await?;
    Ok(response.starts_with(b"HTTP/1.1 200"))
}
