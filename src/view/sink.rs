//! The engine's one outlet. Nothing here waits, so no view can slow a repair.

use std::sync::{Mutex, PoisonError};

use crate::{
    model::{ChangeId, Clock, Event, Node, NodeName, Notice, Record},
    view::{Board, NodeView},
};

pub struct EventSink {
    pub clock: Clock,
    board: std::sync::Arc<Mutex<Board>>,
    listener: Box<dyn Fn(Notice) + Send + Sync>,
}

impl EventSink {
    /// `listener` gets every event, and must not block.
    pub fn new(
        clock: Clock,
        board: std::sync::Arc<Mutex<Board>>,
        listener: impl Fn(Notice) + Send + Sync + 'static,
    ) -> Self {
        Self { clock, board, listener: Box::new(listener) }
    }

    pub fn board<T>(&self, edit: impl FnOnce(&mut Board) -> T) -> T {
        edit(&mut self.board.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn view(&self, node: &Node, edit: impl FnOnce(&mut NodeView)) {
        self.board(|board| edit(board.view(node)));
    }

    pub fn publish(&self, change: Option<&ChangeId>, record: Record) {
        let notice = Notice { change: change.cloned(), record };
        self.board(|board| board.apply(&notice));
        (self.listener)(notice);
    }

    /// Shows an event without recording it.
    pub fn show(&self, event: Event) {
        self.publish(None, Record { at: self.clock.now(), event });
    }

    pub fn progress(&self, node: Option<&NodeName>, text: impl Into<String>) {
        self.show(Event::Progress { node: node.cloned(), text: text.into() });
    }

    pub fn alarm(&self, node: Option<&NodeName>, text: impl Into<String>) {
        self.show(Event::Alarm { node: node.cloned(), text: text.into() });
    }
}
