//! The first Ctrl-C or SIGTERM stops the run in good order; the second aborts it. Neither undoes
//! anything. In a roll, the first SIGTERM lets the batch in hand finish.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::{console, exit::Exit};

#[derive(Clone, Default)]
pub struct Signals {
    pub stop: CancellationToken,
    pub wind_down: CancellationToken,
    is_in_a_roll: Arc<AtomicBool>,
    first: Arc<OnceLock<Exit>>,
}

impl From<CancellationToken> for Signals {
    fn from(stop: CancellationToken) -> Self {
        Self { stop, ..Self::default() }
    }
}

impl Signals {
    /// A hang-up is ignored where `survive_hangup`: a watch must outlive its terminal.
    pub fn install(survive_hangup: bool) -> std::io::Result<Self> {
        let signals = Self::default();
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let mut hangup = signal(SignalKind::hangup())?;
        let listener = signals.clone();
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    _ = interrupt.recv() => listener.receive(Exit::Interrupted),
                    _ = terminate.recv() => listener.receive(Exit::Terminated),
                    _ = hangup.recv(), if !survive_hangup => listener.receive(Exit::Terminated),
                }
            }
        });
        Ok(signals)
    }

    pub fn receive(&self, exit: Exit) {
        if self.first.set(exit).is_err() {
            console::abort(
                "aborted; `hafleet changes` shows what is open, and `hafleet resume ID` goes on",
                exit,
            );
        }
        if exit == Exit::Terminated && self.is_in_a_roll.load(Relaxed) {
            &self.wind_down
        } else {
            &self.stop
        }
        .cancel();
    }

    pub fn set_in_a_roll(&self, is_in_a_roll: bool) {
        self.is_in_a_roll.store(is_in_a_roll, Relaxed);
    }

    pub fn received(&self) -> Option<Exit> {
        self.first.get().copied()
    }
}
