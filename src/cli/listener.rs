//! Passes the engine's updates on to the board, the console and the outreach.

use std::{
    sync::{Arc, Mutex},
    task::Poll,
};

use futures::StreamExt;

use super::console::Console;
use crate::{
    events::{Update, Updates},
    latest::lock,
    outreach::Outreach,
    view::Board,
};

pub struct Listener {
    updates: Mutex<Updates>,
    pub board: Arc<Mutex<Board>>,
    outreach: Arc<Outreach>,
}

impl Listener {
    /// Listens until the engine or the console has gone.
    pub fn start(console: &Arc<Console>, updates: Updates, board: Board, outreach: Arc<Outreach>) {
        let listener = Self { updates: updates.into(), board: Arc::new(board.into()), outreach };
        console.listener.get_or_init(|| listener);
        let console = Arc::downgrade(console);
        tokio::spawn(std::future::poll_fn(move |cx| {
            let Some(console) = console.upgrade() else { return Poll::Ready(()) };
            let Some(listener) = console.listener.get() else { return Poll::Ready(()) };
            let mut updates = lock(&listener.updates);
            while let Some(update) = std::task::ready!(updates.poll_next_unpin(cx)) {
                listener.pass_on(&console, update);
            }
            Poll::Ready(())
        }));
    }

    /// Passes on what is waiting, so that it is printed before what the command prints next.
    pub fn catch_up(&self, console: &Console) {
        // Whoever has the lock is doing just that.
        let Ok(mut updates) = self.updates.try_lock() else { return };
        while let Ok(update) = updates.as_mut().try_recv() {
            self.pass_on(console, update);
        }
    }

    fn pass_on(&self, console: &Console, update: Update) {
        if let Update::Notice(notice) = &update {
            console.event(notice);
            self.outreach.hear(notice);
        }
        lock(&self.board).fold(update);
    }
}
