//! The inventory's commands for a node, and those that stand in where it gives none.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use super::{Hook, Period};

const STOP: &str = "$HAFLEET_SUDO systemctl stop haproxy";
const START: &str = "$HAFLEET_SUDO systemctl start haproxy";

macro_rules! drop_in {
    () => {
        "/etc/systemd/system/haproxy.service.d/hafleet-reboot.conf"
    };
}

/// The unit starts only while a file in /run is there, which is until the next boot. Unlike `systemctl disable`,
/// that also stops config management from starting it, and has no earlier setting to remember.
const DISABLE_AT_BOOT: &str = concat!(
    "$HAFLEET_SUDO systemctl cat haproxy >/dev/null && $HAFLEET_SUDO touch /run/hafleet-this-boot && ",
    "$HAFLEET_SUDO mkdir -p /etc/systemd/system/haproxy.service.d && ",
    "printf '[Unit]\\nConditionPathExists=/run/hafleet-this-boot\\n' | $HAFLEET_SUDO tee ",
    drop_in!(),
    " >/dev/null && sync"
);
const ENABLE_AT_BOOT: &str =
    concat!("$HAFLEET_SUDO rm -f ", drop_in!(), " && sync && $HAFLEET_SUDO systemctl daemon-reload");

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Hooks {
    /// Exits 0 if config management is paused, and 1 if it is not. Any other status is a failure.
    #[serde(deserialize_with = "question")]
    config_is_paused: Option<String>,
    /// Pauses config management. It needs `resume_config`.
    pause_config: Option<String>,
    /// Resumes config management.
    resume_config: Option<String>,
    /// Makes the outer balancer stop using the node. It needs `join_rotation`. Without it, the node's frontends are disabled.
    leave_rotation: Option<String>,
    /// Makes the outer balancer use the node again.
    join_rotation: Option<String>,
    /// Stops HAProxy. Default: `systemctl stop haproxy`.
    stop: Option<String>,
    /// Starts HAProxy. Default: `systemctl start haproxy`.
    start: Option<String>,
    /// Keeps HAProxy from starting at the next boot. It needs `enable_at_boot`. Default: a systemd drop-in, unless you give `start`.
    disable_at_boot: Option<String>,
    /// Lets HAProxy start again, now and at boot.
    enable_at_boot: Option<String>,
    /// How long each hook may take.
    pub timeout: Period,
}

impl Default for Hooks {
    fn default() -> Self {
        Self {
            config_is_paused: None,
            pause_config: None,
            resume_config: None,
            leave_rotation: None,
            join_rotation: None,
            stop: None,
            start: None,
            disable_at_boot: None,
            enable_at_boot: None,
            timeout: Period::secs(120),
        }
    }
}

/// sh's `!` turns every failure into a yes, so here it only swaps 0 and 1.
fn question<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let script = String::deserialize(input)?;
    let is_one_pipeline = |it: &&str| ![";", "&&", "||", "\n"].iter().any(|operator| it.contains(operator));
    Ok(Some(match script.trim().strip_prefix("! ").filter(is_one_pipeline) {
        Some(opposite) => format!("{opposite}\ns=$?; exit $((s > 1 ? s : 1 - s))"),
        None => script,
    }))
}

impl Hooks {
    /// While this file is on a node, the default `disable_at_boot` is in force.
    pub const BOOT_DROP_IN: &str = drop_in!();

    /// What the inventory gives, unless that only spells out the default.
    pub fn own(&self, hook: Hook) -> Option<&str> {
        let given = match hook {
            Hook::ConfigIsPaused => &self.config_is_paused,
            Hook::PauseConfig => &self.pause_config,
            Hook::ResumeConfig => &self.resume_config,
            Hook::LeaveRotation => &self.leave_rotation,
            Hook::JoinRotation => &self.join_rotation,
            Hook::Stop => &self.stop,
            Hook::Start => &self.start,
            Hook::DisableAtBoot => &self.disable_at_boot,
            Hook::EnableAtBoot => &self.enable_at_boot,
            Hook::Run => &None,
        };
        given.as_deref().filter(|script| *script != format!("systemctl {hook} haproxy"))
    }

    pub fn script(&self, hook: Hook) -> Option<&str> {
        // A site that starts HAProxy in a way of its own may have no such unit.
        let has_the_unit = || self.own(Hook::Start).is_none();
        self.own(hook).or_else(|| match hook {
            Hook::Stop => Some(STOP),
            Hook::Start => Some(START),
            Hook::DisableAtBoot => has_the_unit().then_some(DISABLE_AT_BOOT),
            Hook::EnableAtBoot => has_the_unit().then_some(ENABLE_AT_BOOT),
            _ => None,
        })
    }

    pub fn has(&self, hook: Hook) -> bool {
        self.script(hook).is_some()
    }
}
