//! Loopback ports that no other lab uses, even while the process on one is stopped.

use std::{
    io,
    net::TcpListener,
    ops::Range,
    sync::{Mutex, PoisonError},
};

/// Below the ports that the kernel hands out.
const BLOCKS: Range<u16> = 170..500;
const BLOCK: u16 = 64;

/// A block belongs to whoever listens on its first port.
#[derive(Default)]
pub struct Ports(Mutex<(Vec<TcpListener>, Range<u16>)>);

impl Ports {
    pub fn take(&self) -> io::Result<u16> {
        let (claims, free) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let bind = |port| TcpListener::bind(("127.0.0.1", port)).ok();
        for _ in 0..10_000 {
            // Connecting, unlike binding, leaves nothing for a forked child to keep open.
            if let Some(port) = free.find(|port| std::net::TcpStream::connect(("127.0.0.1", *port)).is_err())
            {
                return Ok(port);
            }
            let first = fastrand::u16(BLOCKS) * BLOCK;
            if let Some(claim) = bind(first) {
                claims.push(claim);
                *free = first + 1..first + BLOCK;
            }
        }
        Err(io::Error::other("no loopback port is free"))
    }
}

pub(super) fn listen(runtime: &tokio::runtime::Handle) -> io::Result<tokio::net::TcpListener> {
    let _inside = runtime.enter();
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    socket.listen(4096)
}
