//! Holds as they go into HAProxy's server-state file.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use super::{Admin, DnsName, RowId};

/// The health that a line gives its server. The format cannot leave that alone, and HAProxy warns of one
/// that differs from the config's, which `zero-warning` makes fatal.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum StartsAs {
    Down,
    /// Up until a check fails, as with no line. Only a server that serves may be given this.
    Unchecked,
    #[default]
    Up,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pin {
    pub row: RowId,
    pub state: Admin,
    pub starts_as: StartsAs,
    /// The state stands in for another hold. It is given an age, by which it can be told from a colleague's.
    pub stands_in: bool,
    /// The format has no value for "leave the port alone".
    pub port: u16,
    /// The machine that DNS has put in the slot.
    pub slot: Option<(IpAddr, Arc<DnsName>)>,
    pub mute_agent: bool,
    /// The config disables the server, and it is to serve all the same.
    pub enables: bool,
    /// With the configured weight, without which HAProxy ignores it.
    pub weight: Option<(u32, u32)>,
}

impl Pin {
    /// One that holds nothing.
    pub fn new(row: RowId, port: u16) -> Self {
        let (state, starts_as) = (Admin::Ready, StartsAs::Up);
        Self {
            row,
            state,
            starts_as,
            stands_in: false,
            port,
            slot: None,
            mute_agent: false,
            enables: false,
            weight: None,
        }
    }
}

/// The fields of a row that a change lets go of, as it leaves them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LetGo {
    pub state: Option<Admin>,
    /// Its check fails.
    pub is_down: bool,
    pub weight: Option<u32>,
    pub agent: bool,
}

/// What a change wants of a file. Its pins of any other row are evidence of a hold that its journal
/// has lost, and stay.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pins {
    pub held: Vec<Pin>,
    /// The other slots of a held slot's template. Without their addresses, DNS deals them all anew.
    pub neighbours: Vec<Pin>,
    pub dropped: BTreeSet<RowId>,
    /// A site that dumps its states into the file copies our holds into lines of its own, which would
    /// bring them back. So those lines lose them too.
    pub let_go: BTreeMap<RowId, LetGo>,
}

impl Pins {
    /// Whether a file that has been given `earlier` needs nothing more for these.
    pub fn follow_from(&self, earlier: &Self) -> bool {
        let was_let_go = |(row, now): (&RowId, &LetGo)| {
            earlier.let_go.get(row).is_some_and(|then| {
                now.state.is_none_or(|it| then.state == Some(it))
                    && now.weight.is_none_or(|it| then.weight == Some(it))
                    && now.agent <= then.agent
            })
        };
        (&self.held, &self.neighbours) == (&earlier.held, &earlier.neighbours)
            && self.dropped.is_subset(&earlier.dropped)
            && self.let_go.iter().all(was_let_go)
    }
}

/// The rows that a state file has a line of the site's own for, each with the state that it saves.
pub type Saved = BTreeMap<RowId, Admin>;
