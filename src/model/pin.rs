//! Holds as they go into HAProxy's server-state file.

use std::collections::BTreeSet;

use super::{Admin, RowId};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pin {
    pub row: RowId,
    pub state: Admin,
    /// The format has no value for "leave the port alone".
    pub port: u16,
    pub mute_agent: bool,
    /// The config disables the server, and it is to serve all the same.
    pub enables: bool,
    /// With the configured weight, without which HAProxy ignores it.
    pub weight: Option<(u32, u32)>,
}

/// What a change wants of a file. Its pins of any other row are evidence of a hold that its journal
/// has lost, and stay.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pins {
    pub held: Vec<Pin>,
    pub dropped: BTreeSet<RowId>,
    /// Dropped too. A site that dumps its states into the file copies our holds into lines of its
    /// own, which would bring the hold back, so those lines lose it.
    pub ready: BTreeSet<RowId>,
}

impl Pins {
    /// Whether a file that has been given `earlier` needs nothing more for these.
    pub fn follow_from(&self, earlier: &Self) -> bool {
        self.held == earlier.held
            && self.ready.is_subset(&earlier.ready)
            && self.dropped.iter().all(|row| earlier.dropped.contains(row) || earlier.ready.contains(row))
    }
}
