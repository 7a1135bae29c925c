//! What the screen itself remembers: the cursor, the filter, the overlays, the traffic's past.

use std::collections::VecDeque;

use super::traffic::History;
use crate::model::NodeName;

/// A passphrase or a code that a login is waiting for.
pub struct Question {
    pub text: String,
    pub answer: tokio::sync::oneshot::Sender<String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Browsing,
    Filtering,
    /// One node's rows, scrolled by this many.
    Node(usize),
    Help,
    Quitting,
}

#[derive(Default)]
pub struct App {
    pub colour: bool,
    /// Nothing is being held by this process, so quitting needs no warning.
    pub read_only: bool,
    pub(super) mode: Mode,
    pub(super) filter: String,
    /// The cursor follows a node, not a line, as the order changes. With none it stays on top.
    pub(super) selected: Option<NodeName>,
    /// The operator has moved the cursor; until then trouble stays in view.
    pub(super) moved: bool,
    /// Lines to move the cursor by when the table is next laid out.
    pub(super) pending_move: isize,
    pub(super) first_line: usize,
    pub(super) questions: VecDeque<Question>,
    pub(super) typed: String,
    pub(super) stopping: bool,
    pub(super) history: History,
}

impl App {
    pub fn new(colour: bool, read_only: bool) -> Self {
        Self { colour, read_only, ..Self::default() }
    }
}
