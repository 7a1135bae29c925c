//! Everything that can go wrong. `inject` makes it happen.

use serde::{Deserialize, Serialize};

use super::{
    haproxy::{AgentSays, Origin},
    scenario::NodeId,
};
use crate::model::{Admin, Period, RowId};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Fault {
    Node(NodeId, NodeFault),
    /// On every node at once, as when the bastion fails or a deploy reloads the fleet.
    Fleet(NodeFault),
    /// Of the process that the act's operator is running.
    Process(ProcessFault),
    FullDisk(Period),
    StoreOutage(Period),
    GateFails(Period),
    OriginDies(Origin, Period),
    Agent(Origin, AgentSays),
    /// The primary and the replica change roles for this long.
    Failover(Period),
    /// A colleague puts a row in MAINT just after the next drain has read it.
    ColleagueRaces,
    /// The inventory is not valid TOML for this long.
    BrokenInventory(Period),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum NodeFault {
    /// The new worker takes over this long after the master has read its files.
    Reload(Period),
    FailedReload,
    /// HAProxy is down for this long, and then runs even if it was shut down.
    Restart(Period),
    Reboot(Period),
    /// The worker accepts connections and does nothing.
    Hang(Period),
    /// Open connections break, and no new one is made for this long.
    Cut(Period),
    /// Open connections stall and then go on. New ones work.
    Freeze(Period),
    Slow {
        round_trip: Period,
        lasts: Period,
    },
    /// Awaits the next write.
    Snag(Snag),
    /// Awaits the next hook.
    Hook(HookFault),
    /// A sticky client stays for this long.
    Session(RowId, Period),
    ColleagueSets(RowId, Admin),
    ColleagueWeighs(RowId, u32),
    WipeStateFile,
    /// The edit counts from the next reload.
    Config(ConfigEdit),
    Inventory(InventoryEdit),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Snag {
    /// This percentage of the bytes arrives, and the rest after the delay.
    Late(u8, Period),
    /// This percentage of the bytes arrives, and the connection breaks.
    Broken(u8),
    /// A command on the node takes this long, whether or not anybody waits for it.
    Sluggish(Period),
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum HookFault {
    Fails,
    FailsAfterActing,
    /// If it is `stop`, the sockets close and the processes stay for this long.
    Lingers(Period),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ConfigEdit {
    Add(RowId),
    Remove(RowId),
    ToggleDisabled(RowId),
    /// Each DNS slot gets the next one's address.
    MoveSlots,
    Weigh(RowId, u32),
    MovePort,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum InventoryEdit {
    List,
    Unlist,
    DropStateFile,
    /// The node gets another address, and the old one is dead.
    Move,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum ProcessFault {
    Crash,
    /// It crashes with this percentage of its next journal write on disk.
    TornRecord(u8),
    Interrupt,
    Terminate,
    LoseLease,
    /// By this many seconds.
    ClockJump(i32),
}

impl Fault {
    /// Whether it is so ordinary that a run has no excuse to fail over it.
    pub fn is_routine(&self) -> bool {
        let (Self::Node(_, fault) | Self::Fleet(fault)) = self else { return false };
        match fault {
            NodeFault::Reload(_) | NodeFault::FailedReload => true,
            NodeFault::Cut(length) | NodeFault::Freeze(length) | NodeFault::Hang(length) => {
                length.0.as_millis() <= 500
            }
            _ => false,
        }
    }

    /// Whether a reply from a node, or a record of one, may be lost over it.
    pub fn can_lose_words(&self) -> bool {
        use NodeFault::{Cut, Freeze, Hang, Reboot, Slow, Snag};
        match self {
            Self::Node(_, fault) | Self::Fleet(fault) => {
                matches!(
                    fault,
                    Cut(_)
                        | Freeze(_)
                        | Hang(_)
                        | Reboot(_)
                        | Slow { .. }
                        | Snag(_)
                        | NodeFault::Inventory(_)
                )
            }
            Self::Process(_) | Self::FullDisk(_) | Self::StoreOutage(_) => true,
            Self::GateFails(_)
            | Self::OriginDies(..)
            | Self::Agent(..)
            | Self::BrokenInventory(_)
            | Self::Failover(_)
            | Self::ColleagueRaces => false,
        }
    }

    pub fn can_hold_up(&self) -> bool {
        use NodeFault::{Freeze, Hang, Slow, Snag};
        match self {
            Self::Node(_, fault) | Self::Fleet(fault) => {
                matches!(fault, Freeze(_) | Hang(_) | Slow { .. } | Snag(_))
            }
            other => matches!(other, Self::StoreOutage(_)),
        }
    }

    /// The name under which it is counted.
    pub fn kind(&self) -> String {
        let text = match self {
            Self::Node(_, fault) | Self::Fleet(fault) => format!("{fault:?}"),
            Self::Process(fault) => format!("{fault:?}"),
            other => format!("{other:?}"),
        };
        text.chars().take_while(char::is_ascii_alphabetic).collect()
    }
}
