//! What a rebooted node would serve before hafleet can reach it again.
//!
//! systemd starts HAProxy before anybody can log in. So a hold survives a reboot only if it is pinned, or if HAProxy
//! stays stopped until the node has left the rotation again.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    change::Member,
    model::{Admin, Config, Hook, Hooks, Loads, RowId, RuntimeState, text},
};

/// Folders that a boot may empty.
const VOLATILE: [&str; 4] = ["/run/", "/var/run/", "/dev/shm/", "/tmp/"];

/// Rows that HAProxy would start with another state or weight than they must have.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "after the reboot, {} would take traffic until hafleet has logged in; pin holds in a `state_file` that \
     outlasts a boot, or give the hooks `leave_rotation` and `disable_at_boot`",
    text::some_of(.0, 3)
)]
pub struct Exposed(BTreeSet<RowId>);

impl Exposed {
    /// `members` are the node in each open change, and `runtime` is what people have set by hand.
    pub fn of(
        members: &[&Member],
        runtime: &BTreeMap<RowId, RuntimeState>,
        config: Option<&Config>,
    ) -> Option<Self> {
        let loads = |row: &RowId| {
            config.is_none_or(|it| {
                it.state_file.is_some() && it.backend(&row.backend).is_none_or(|it| it.loads != Loads::No)
            })
        };
        let mut rows = BTreeSet::new();
        for member in members {
            let file = member.node.state_file.as_ref();
            let is_kept = file.is_some_and(|file| !VOLATILE.iter().any(|folder| file.starts_with(folder)));
            let out = member.holds.states().iter().filter(|(_, hold)| hold.is_out());
            let held =
                out.chain(member.holds.weights().filter(|(_, hold)| hold.is_live())).map(|(row, _)| row);
            rows.extend(held.filter(|row| !(is_kept && loads(row))).cloned());
        }
        let is_out = |it: &RuntimeState| {
            !it.config_disabled && (it.settings.admin > Some(Admin::Ready) || it.settings.weight == Some(0))
        };
        rows.extend(runtime.iter().filter(|(_, it)| is_out(it)).map(|(row, _)| row.clone()));
        (!rows.is_empty()).then_some(Self(rows))
    }

    /// Whether no client can come between HAProxy's start and the return of its holds.
    pub fn is_covered_by(hooks: &Hooks) -> bool {
        hooks.has(Hook::DisableAtBoot) && hooks.has(Hook::LeaveRotation)
    }
}
