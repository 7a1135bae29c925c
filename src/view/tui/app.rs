//! What the screen itself remembers: the cursor, the filter, the overlays, the traffic's past.

use std::{collections::VecDeque, fmt};

use super::{flows::Flows, traffic::History};
use crate::model::NodeName;

/// What a login or a runbook is waiting for.
pub struct Question {
    pub text: String,
    pub wants: Wants,
    pub answer: tokio::sync::oneshot::Sender<String>,
}

pub enum Wants {
    /// A passphrase or a code.
    Secret,
    /// After any other word the question stays. If it closed, the letters of the next try would steer the run.
    OneOf(Vec<String>),
}

impl Wants {
    pub(super) fn takes(&self, typed: &str) -> bool {
        match self {
            Self::Secret => true,
            Self::OneOf(words) => words.contains(&typed.trim().to_lowercase()),
        }
    }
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

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Page {
    #[default]
    Nodes,
    Backends,
    Events,
}

impl Page {
    pub fn next(self) -> Self {
        match self {
            Self::Nodes => Self::Backends,
            Self::Backends => Self::Events,
            Self::Events => Self::Nodes,
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum NodeOrder {
    #[default]
    Trouble,
    Name,
    Sessions,
    Reloads,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum BackendOrder {
    #[default]
    Trouble,
    Requests,
    Errors,
    Sessions,
    Name,
}

impl fmt::Display for NodeOrder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for BackendOrder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Default)]
pub struct App {
    pub colour: bool,
    /// Nothing is being held by this process, so quitting needs no warning.
    pub read_only: bool,
    pub(super) mode: Mode,
    pub(super) page: Page,
    pub(super) node_order: NodeOrder,
    pub(super) backend_order: BackendOrder,
    pub(super) filter: String,
    /// The cursor follows a node, not a line, as the order changes. With none it stays on top.
    pub(super) selected: Option<NodeName>,
    /// The operator has moved the cursor; until then trouble stays in view.
    pub(super) moved: bool,
    /// Lines to move the cursor by when the table is next laid out.
    pub(super) pending_move: isize,
    pub(super) first_line: usize,
    pub(super) first_backend_line: usize,
    /// The scrollback's top line: an event, and a line of it. With none it follows the newest.
    pub(super) first_event: Option<(u64, usize)>,
    pub(super) questions: VecDeque<Question>,
    pub(super) typed: String,
    pub(super) stopping: bool,
    pub(super) history: History,
    pub(super) flows: Flows,
}

impl App {
    pub fn new(colour: bool, read_only: bool) -> Self {
        Self { colour, read_only, ..Self::default() }
    }

    /// A filter for one page's names would empty another.
    pub(super) fn turn_to(&mut self, page: Page) {
        (self.page, self.filter, self.pending_move) = (page, String::new(), 0);
    }

    /// Sorts the page by its next order, and goes to its top.
    pub(super) fn sort(&mut self) {
        match self.page {
            Page::Nodes => {
                (self.selected, self.moved) = (None, false);
                self.node_order = match self.node_order {
                    NodeOrder::Trouble => NodeOrder::Name,
                    NodeOrder::Name => NodeOrder::Sessions,
                    NodeOrder::Sessions => NodeOrder::Reloads,
                    NodeOrder::Reloads => NodeOrder::Trouble,
                };
            }
            Page::Backends => {
                self.first_backend_line = 0;
                self.backend_order = match self.backend_order {
                    BackendOrder::Trouble => BackendOrder::Requests,
                    BackendOrder::Requests => BackendOrder::Errors,
                    BackendOrder::Errors => BackendOrder::Sessions,
                    BackendOrder::Sessions => BackendOrder::Name,
                    BackendOrder::Name => BackendOrder::Trouble,
                };
            }
            Page::Events => {}
        }
    }
}
