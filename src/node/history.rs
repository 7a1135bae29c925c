//! What a connection remembers of a node's workers.

use std::{collections::VecDeque, sync::Arc};

use tokio::time::Instant;

use crate::model::{Cause, Snapshot, Worker};

const MOST_REMEMBERED: usize = 16;

#[derive(Clone)]
pub struct LastRead {
    pub snapshot: Arc<Snapshot>,
    pub asked: Instant,
    pub answered: Instant,
    /// When the whole node was last asked for. Any later read had only some backends.
    pub whole_asked: Instant,
}

#[derive(Default)]
pub struct History {
    /// While nothing has cast doubt on it.
    pub last: Option<LastRead>,
    /// The workers that we saw go, newest first, and how each went.
    gone: VecDeque<(Worker, Cause)>,
    /// When the newest of them went.
    pub went: Option<Instant>,
    /// A worker whose backends could not be read one by one.
    pub only_whole: Option<Worker>,
}

impl History {
    pub fn how_it_went(&self, worker: Worker) -> Option<Cause> {
        self.gone.iter().find(|(gone, _)| *gone == worker).map(|(_, cause)| *cause)
    }

    pub fn goes(&mut self, worker: Worker, cause: Cause) {
        (self.last, self.went) = (None, Some(Instant::now()));
        self.gone.truncate(MOST_REMEMBERED);
        self.gone.push_front((worker, cause));
    }

    /// No worker followed the last one at once, so that was no reload.
    pub fn found_stopped(&mut self) {
        self.gone.front_mut().into_iter().for_each(|(_, cause)| *cause = Cause::Restart);
    }

    /// A master hangs up alike for a reload and for a stop, and says afterwards which it was.
    pub fn found_reloaded(&mut self, successor: Worker) {
        let replaced = self.gone.front_mut().filter(|(gone, _)| *gone != successor);
        replaced.into_iter().for_each(|(_, cause)| *cause = Cause::Reload);
    }

    /// Only the connection had gone.
    pub fn found_again(&mut self, worker: Worker) {
        self.gone.retain(|(gone, _)| *gone != worker);
    }
}
