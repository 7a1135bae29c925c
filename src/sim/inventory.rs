//! The inventory file as it is just now.

use std::fmt::Write;

use super::{
    scenario::{NodeTrait, SiteTrait},
    state::State,
};

pub const MASTER_SOCKET: &str = "/run/haproxy-master.sock";
pub const STATE_FILE: &str = "/var/lib/haproxy/state";

const ALWAYS: &str = r#"name = "sim"
[gates]
window = "200ms"
max_wait = "3s"
[shutdown]
ignore_frontends = ["health"]
quiet_for = "2s"
[hooks]
timeout = "30s"
config_is_paused = "is-paused"
pause_config = "pause"
resume_config = "resume"
"#;
const ROTATION_HOOKS: &str = "leave_rotation = \"leave\"\njoin_rotation = \"join\"\n";
const LAX_GUARDS: &str =
    "[guards]\nmay_empty = [\"*\"]\nmax_share_growth = 100000\nmin_nodes_up = 0\nmin_servers_up = 0\n";

impl State {
    pub fn inventory(&self) -> String {
        if self.now < self.inventory_broken_until {
            return "name = ".into();
        }
        let mut text = String::from(ALWAYS);
        text.extend((!self.site.contains(&SiteTrait::NoRotationHooks)).then_some(ROTATION_HOOKS));
        text.extend((!self.site.contains(&SiteTrait::Guarded)).then_some(LAX_GUARDS));
        for machine in self.fleet.machines.values().filter(|machine| machine.listed) {
            let (spec, host) = (&machine.spec, machine.host());
            let _ = writeln!(
                text,
                "[[nodes]]\nname = \"{}\"\nzone = \"{}\"\nhost = \"{host}\"",
                spec.id, spec.zone
            );
            if spec.has(NodeTrait::MasterSocket) {
                let _ = writeln!(text, "master_socket = \"{MASTER_SOCKET}\"");
            }
            text.extend(spec.has(NodeTrait::PinsMaps).then_some("pin_maps = true\n"));
            if machine.state_file_listed {
                let _ = writeln!(text, "state_file = \"{STATE_FILE}\"");
            }
        }
        text
    }
}
