//! The pool's socket, in memory. It goes with the process that listens on it.

use std::io;

use async_trait::async_trait;
use futures::{StreamExt, channel::mpsc, stream::BoxStream};

use super::state::Sim;
use crate::transport::{Pipe, pool::PoolSocket};

pub struct SimPoolSocket(pub Sim);

#[async_trait]
impl PoolSocket for SimPoolSocket {
    async fn connect(&self) -> io::Result<Option<Pipe>> {
        let Some(pool) = self.0.lock().pool.clone() else { return Ok(None) };
        let (ours, theirs) = tokio::io::duplex(64 << 10);
        Ok(pool.unbounded_send(Pipe::of(theirs)).ok().map(|()| Pipe::of(ours)))
    }

    fn listen(&self) -> io::Result<BoxStream<'static, Pipe>> {
        let (mut state, (borrowers, accepted)) = (self.0.lock(), mpsc::unbounded());
        if state.pool.as_ref().is_some_and(|pool| !pool.is_closed()) {
            return Err(io::ErrorKind::AddrInUse.into());
        }
        state.pool = Some(borrowers);
        Ok(accepted.boxed())
    }

    fn last_pid(&self) -> Option<u32> {
        None
    }
}
